"""Drafts, in which many writers make one version: the routes for curl, which sends .npy files."""

import re
from typing import Annotated, Any

from fastapi import Query, Request
from pydantic import BaseModel, Field

from weightsvc import Checkpoint, Draft, FormatError
from weightsvc._base.limits import MAX_RANK, MAX_VARIABLES
from weightsvc._base.names import check_name
from weightsvc._checkpoint.attachments import check_metadata
from weightsvc._checkpoint.boxes import Shape
from weightsvc._formats import npz
from weightsvc._formats.npz import NpzReader
from weightsvc._io.files import File
from weightsvc._registry.backend import DraftPart, Version
from weightsvc._registry.refs import check_draft, check_model, check_tag
from weightsvc_api._access import READ, WRITE, WRITE_BYTES, store_of
from weightsvc_api._bodies import with_body_as_file
from weightsvc_api._routes.common import (
    DEFAULT_PAGE,
    DRAFT,
    Cursor,
    DraftName,
    Limit,
    ModelName,
    Page,
    new_router,
    number_in,
    page_of,
)

router = new_router("drafts")

_VARIABLE = DRAFT + "/variables/{name:path}"

Offset = Annotated[str | None, Query(description="Where the block starts: `250000,0`.")]


class Commit(BaseModel, extra="forbid"):
    tag: str | None = None
    expect: list[str] | None = Field(
        default=None,
        max_length=MAX_VARIABLES,
        description="Names that must be there. By default, those of the model's latest version.",
    )
    metadata: dict[str, Any] | None = None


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
    check_model(model)
    check_draft(draft)
    check_name(name)
    block_offset, variable_shape = _parse_axes("offset", offset), _parse_axes("shape", shape)

    def write(file: File) -> None:
        # This refuses a body that is no .npy file in plainer words than the reader would.
        npz.parse_header(lambda size: file.peek(0, size), "The body")
        block = Checkpoint(NpzReader(str(file), {"array": file}))["array"]
        Draft(store_of(request), model, draft).write(
            name, block, block_offset, variable_shape, replace=replace
        )

    await with_body_as_file(request, write)


@router.delete(_VARIABLE, status_code=204, **WRITE)
def discard_part(
    request: Request, model: ModelName, draft: DraftName, name: str, offset: Offset = None
) -> None:
    """Forget the part at an offset, or all parts of a variable."""
    store_of(request).drafts.discard(
        check_model(model), check_draft(draft), check_name(name), _parse_axes("offset", offset)
    )


@router.get(DRAFT, **READ)
def list_parts(
    request: Request, model: ModelName, draft: DraftName, limit: Limit = DEFAULT_PAGE, cursor: Cursor = None
) -> Page[DraftPart]:
    """List what has been written."""
    start = number_in(cursor)
    found = store_of(request).drafts.list_parts(check_model(model), check_draft(draft), start, limit + 1)
    return page_of(found, limit, lambda _: start + limit)


@router.delete(DRAFT, status_code=204, **WRITE)
def abort_draft(request: Request, model: ModelName, draft: DraftName) -> None:
    """Forget the whole draft."""
    store_of(request).drafts.abort(check_model(model), check_draft(draft))


@router.post(DRAFT + "/commit", status_code=201, **WRITE)
def commit_draft(
    request: Request,
    model: ModelName,
    draft: DraftName,
    options: Commit | None = None,
    tag: Annotated[str | None, Query(description="The same as `tag` in the body.")] = None,
) -> Version:
    """Publish the draft, if its parts tile every variable. Repeating this returns that same version."""
    options = options or Commit()
    if options.tag is not None:
        tag = options.tag
    if tag is not None:
        check_tag(tag)
    metadata = None if options.metadata is None else check_metadata(options.metadata)
    drafts = store_of(request).drafts
    return drafts.commit(check_model(model), check_draft(draft), tag, options.expect, metadata)


def _parse_axes(parameter: str, text: str | None) -> Shape | None:
    """Return the numbers in a text such as "1000,128". A scalar's text is empty."""
    if text is None:
        return None
    if not re.fullmatch(rf"([0-9]{{1,18}}(, ?[0-9]{{1,18}}){{0,{MAX_RANK}}})?", text):
        raise FormatError(
            f"`{parameter}` must list a number for each axis, as in 1000,128, but is {text!r:.80}."
        )
    return tuple(map(int, text.split(","))) if text else ()
