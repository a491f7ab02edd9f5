"""A whole version as a safetensors file, in and out, so that curl will do; and the version's own files."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Annotated
from urllib.parse import quote

from fastapi import APIRouter, Path, Query, Request, Response
from pydantic import BaseModel, Field
from starlette.concurrency import run_in_threadpool

from weightsvc import Checkpoint, FormatError
from weightsvc._checkpoint.attachments import no_such_file
from weightsvc._checkpoint.checkpoint import files_of, nbytes_of
from weightsvc._checkpoint.dtypes import byte_view
from weightsvc._checkpoint.streaming import Wanted, plan_batches, read_batch
from weightsvc._formats.safetensors import FORMAT as SAFETENSORS
from weightsvc._formats.safetensors import plan_safetensors
from weightsvc._io.files import File
from weightsvc._registry.backend import Version
from weightsvc._registry.push import push
from weightsvc._registry.refs import check_model, check_tag
from weightsvc_api._access import BINARY, READ, WRITE_BYTES, store_of
from weightsvc_api._bodies import with_body_as_file
from weightsvc_api._conditional import answer, entity_tag, is_known_to_client
from weightsvc_api._representations import BATCH_BYTES, Representation
from weightsvc_api._routes.common import (
    DEFAULT_PAGE,
    MODEL,
    RANGED,
    VERSION,
    Cursor,
    Limit,
    ModelName,
    Page,
    Selector,
    number_in,
    open_version,
    page_of,
    recall_version,
)
from weightsvc_api._streaming import Buffers, coalesced

router = APIRouter(tags=["models"])


@router.post(MODEL + "/versions", status_code=201, **WRITE_BYTES)
async def push_file(
    request: Request,
    model: ModelName,
    tag: Annotated[str | None, Query(description="A tag to move to it.")] = None,
) -> Version:
    """Store the safetensors file in the body as a new version."""
    check_model(model)
    tag = None if tag is None else check_tag(tag)

    def store(file: File) -> Version:
        if not SAFETENSORS.recognises(file):
            raise FormatError(
                "The body is not a safetensors file. Send one with `curl --data-binary @FILE`, "
                "or push any other format with `weightsvc push`."
            )
        return push(
            Checkpoint(SAFETENSORS.open_shards("the body", {file: []})), store_of(request), model, tag
        )

    return await with_body_as_file(request, store)


@router.head(VERSION + "/export", include_in_schema=False, **READ)
@router.get(
    VERSION + "/export", response_class=Response, responses={200: {"content": BINARY}, **RANGED}, **READ
)
async def export_version(
    request: Request,
    model: ModelName,
    version: Selector,
    scope: Annotated[str, Query(description="Only what lies under this scope, without that prefix.")] = "",
) -> Response:
    """Download a version as one safetensors file."""

    def plan() -> tuple[Checkpoint, bytes, list[Wanted]]:
        checkpoint = open_version(request, model, version).scope(scope)
        return checkpoint, *plan_safetensors(checkpoint)

    checkpoint, header, wanted = await run_in_threadpool(plan)
    headers = {
        "ETag": entity_tag(checkpoint.digest, header),
        "Cache-Control": "private, no-cache",
        "Content-Disposition": f'attachment; filename="{str(checkpoint.ref).replace(":", "-")}.safetensors"',
    }
    if is_known_to_client(request, headers["ETag"]):
        return Response(status_code=304, headers=headers)
    size = len(header) + sum(nbytes_of(variable) for variable, _ in wanted)
    body = Representation(
        "application/octet-stream", size, lambda first, end: _read(header, wanted, first, end)
    )
    return await answer(request, body, headers)


class StoredFile(BaseModel):
    path: str
    size: int = Field(description="In bytes.")


@router.get(VERSION + "/files", **READ)
def list_files(
    request: Request, model: ModelName, version: Selector, limit: Limit = DEFAULT_PAGE, cursor: Cursor = None
) -> Page[StoredFile]:
    """List what belongs to the model beside its weights, such as its config and tokenizer."""
    files, start = list(files_of(open_version(request, model, version)).items()), number_in(cursor)
    found = [StoredFile(path=path, size=nbytes_of(file)) for path, file in files[start : start + limit + 1]]
    return page_of(found, limit, lambda _: start + limit)


@router.head(VERSION + "/files/{path:path}", include_in_schema=False, **READ)
@router.get(
    VERSION + "/files/{path:path}",
    response_class=Response,
    responses={200: {"content": BINARY}, **RANGED},
    **READ,
)
async def get_file(
    request: Request,
    model: ModelName,
    version: Selector,
    path: Annotated[str, Path(description="The file's path, with its slashes.")],
) -> Response:
    """Download one of a version's files."""
    checkpoint = await recall_version(request, model, version)
    files = await run_in_threadpool(files_of, checkpoint)
    if (file := files.get(path)) is None:
        raise no_such_file(path, files, str(checkpoint.ref))
    headers = {
        "ETag": entity_tag(checkpoint.digest, path.encode()),
        "Cache-Control": "private, no-cache",
        # A browser must never show it, since it could be a page with a script.
        "Content-Disposition": f"attachment; filename*=UTF-8''{quote(path.rpartition('/')[2], safe='')}",
        "Content-Security-Policy": "sandbox",
        "X-Content-Type-Options": "nosniff",
    }
    if is_known_to_client(request, headers["ETag"]):
        return Response(status_code=304, headers=headers)
    body = Representation(
        "application/octet-stream",
        nbytes_of(file),
        lambda first, end: _read(b"", [(file, (range(first, end),))], 0, end - first),
    )
    return await answer(request, body, headers)


def _read(header: bytes, wanted: Sequence[Wanted], first: int, end: int) -> Iterator[Buffers]:
    lead: Buffers = [header[first:end]] if first < len(header) else []
    position = len(header)
    for batch in plan_batches(wanted, BATCH_BYTES):
        sizes = (cut.nominal_bytes for cut in batch)
        *starts, position = itertools.accumulate(sizes, initial=position)
        if starts[0] >= end:
            break
        if position > first:
            views = zip(starts, map(byte_view, read_batch(batch)), strict=True)
            yield lead + coalesced(view[max(first - at, 0) : max(end - at, 0)] for at, view in views)
            lead = []
    if lead:
        yield lead
