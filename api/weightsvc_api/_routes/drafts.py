"""Drafts: many writers, one version."""

import re
from typing import Annotated, Any

from fastapi import APIRouter, Path, Query, Request
from pydantic import BaseModel, Field

from weightsvc import Checkpoint, Draft, FormatError
from weightsvc._base.limits import MAX_RANK, MAX_VARIABLES
from weightsvc._base.names import check_name, check_unreserved
from weightsvc._checkpoint.attachments import check_metadata
from weightsvc._checkpoint.boxes import Shape
from weightsvc._checkpoint.dtypes import DTYPES
from weightsvc._checkpoint.reader import check_size
from weightsvc._formats import npz
from weightsvc._formats.npz import NpzReader
from weightsvc._io.files import File
from weightsvc._registry.backend import DraftPart, Version, Written
from weightsvc._registry.refs import check_draft, check_model, check_tag
from weightsvc_api._access import READ, WRITE, WRITE_BYTES, store_of
from weightsvc_api._bodies import with_body_as_file
from weightsvc_api._routes.common import (
    DEFAULT_PAGE,
    MODEL,
    Cursor,
    Limit,
    ModelName,
    Page,
    number_in,
    page_of,
)
from weightsvc_api._routes.uploads import Digest, Upload

router = APIRouter(tags=["drafts"])

_DRAFT = MODEL + "/drafts/{draft}"
_VARIABLE = _DRAFT + "/variables/{name:path}"

DraftName = Annotated[str, Path(description="The draft's name, spelled like a model's.")]
Offset = Annotated[str | None, Query(description="Where the block starts: `250000,0`.")]


class Commit(BaseModel, extra="forbid"):
    tag: str | None = None
    expect: list[str] = Field(default=[], max_length=MAX_VARIABLES, description="Names that must be there.")
    metadata: dict[str, Any] | None = None


class SentPart(BaseModel):
    upload: str
    part: DraftPart
    digests: list[Digest]
    replace: bool = False


@router.put(_VARIABLE, status_code=204, **WRITE_BYTES)
async def write_part(
    request: Request,
    model: ModelName,
    draft: DraftName,
    name: str,
    offset: Offset = None,
    shape: Annotated[str | None, Query(description="The whole variable's shape: `1000000,128`.")] = None,
    replace: Annotated[bool, Query(description="Allow other bytes for a box that is written.")] = False,
) -> None:
    """Write the .npy array in the body as one part of a variable. This begins the draft if need be."""
    names, place = (check_model(model), check_draft(draft)), (_axes("offset", offset), _axes("shape", shape))
    check_name(name)

    def write(file: File) -> None:
        npz.parse_header(lambda size: file.peek(0, size), "The body")
        block = Checkpoint(NpzReader(str(file), {"array": file}))["array"]
        Draft(store_of(request), *names).write(name, block, *place, replace=replace)

    await with_body_as_file(request, write)


@router.delete(_VARIABLE, status_code=204, **WRITE)
def discard_part(
    request: Request, model: ModelName, draft: DraftName, name: str, offset: Offset = None
) -> None:
    """Forget the part at an offset, or all parts of a variable."""
    store_of(request).drafts.discard(
        check_model(model), check_draft(draft), check_name(name), _axes("offset", offset)
    )


@router.get(_DRAFT, **READ)
def list_parts(
    request: Request, model: ModelName, draft: DraftName, limit: Limit = DEFAULT_PAGE, cursor: Cursor = None
) -> Page[DraftPart]:
    """List what has been written."""
    start = number_in(cursor)
    found = store_of(request).drafts.list_parts(check_model(model), check_draft(draft), start, limit + 1)
    return page_of(found, limit, lambda _: start + limit)


@router.delete(_DRAFT, status_code=204, **WRITE)
def abort_draft(request: Request, model: ModelName, draft: DraftName) -> None:
    """Forget the whole draft."""
    store_of(request).drafts.abort(check_model(model), check_draft(draft))


@router.post(_DRAFT + "/commit", status_code=201, **WRITE)
def commit_draft(
    request: Request,
    model: ModelName,
    draft: DraftName,
    options: Commit | None = None,
    tag: Annotated[str | None, Query(description="The same as `tag` in the body.")] = None,
) -> Version:
    """Publish the draft, if its parts tile every variable. Repeating this returns that same version."""
    options = options or Commit()
    tag = tag if options.tag is None else options.tag
    return store_of(request).drafts.commit(
        check_model(model),
        check_draft(draft),
        None if tag is None else check_tag(tag),
        options.expect,
        None if options.metadata is None else check_metadata(options.metadata),
    )


@router.put(_DRAFT, tags=["client"], **WRITE)
def join_draft(request: Request, model: ModelName, draft: DraftName) -> Upload:
    """Begin the draft unless it exists, and return the upload that takes its chunks."""
    return Upload(id=store_of(request).drafts.join(check_model(model), check_draft(draft)))


@router.post(_DRAFT + "/parts", status_code=204, tags=["client"], **WRITE)
def add_part(request: Request, model: ModelName, draft: DraftName, sent: SentPart) -> None:
    """Add a part whose chunks the draft's upload holds."""
    part = sent.part
    check_unreserved(check_name(part.name))
    if part.dtype not in DTYPES or min((*part.offset, *part.shape, *part.variable_shape), default=0) < 0:
        raise FormatError(f"A part of {part.name!r} needs a known dtype, and no negative offset or extent.")
    check_size(part.name, part.dtype, part.variable_shape)
    written = Written(part, tuple(map(bytes.fromhex, sent.digests)))
    store_of(request).drafts.add(
        check_model(model), check_draft(draft), sent.upload, written, replace=sent.replace
    )


def _axes(what: str, text: str | None) -> Shape | None:
    if text is None:
        return None
    if not re.fullmatch(rf"([0-9]{{1,18}}(, ?[0-9]{{1,18}}){{0,{MAX_RANK}}})?", text):
        raise FormatError(f"`{what}` must list a number for each axis, as in 1000,128, but is {text!r:.80}.")
    return tuple(map(int, text.split(","))) if text else ()
