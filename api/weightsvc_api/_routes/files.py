"""Files in and out, for curl: a whole version as one safetensors file, and the files that a version holds."""

from typing import Annotated

from fastapi import Path, Query, Request, Response
from pydantic import BaseModel, Field
from starlette.concurrency import run_in_threadpool

from weightsvc import Checkpoint, FormatError
from weightsvc._checkpoint.attachments import no_such_file
from weightsvc._checkpoint.checkpoint import files_of, nbytes_of
from weightsvc._formats.fitting import fit
from weightsvc._formats.safetensors import FORMAT as SAFETENSORS
from weightsvc._formats.safetensors import as_one_file
from weightsvc._formats.virtual_files import VirtualFile
from weightsvc._io.files import File
from weightsvc._registry.backend import Version
from weightsvc._registry.push import push
from weightsvc._registry.refs import check_model, check_tag
from weightsvc_api._access import READ, WRITE_BYTES, store_of
from weightsvc_api._bodies import BINARY_CONTENT, with_body_as_file
from weightsvc_api._responses import answer, attachment_headers, cache_headers, representation_of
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
    new_router,
    number_in,
    open_version,
    page_of,
)

router = new_router("models")

_Partial = Annotated[
    bool, Query(description="Leave out what cannot be carried. By default that is an error.")
]


@router.post(MODEL + "/versions", status_code=201, **WRITE_BYTES)
async def push_file(
    request: Request,
    model: ModelName,
    tag: Annotated[str | None, Query(description="A tag to move to it.")] = None,
    partial: _Partial = False,
) -> Version:
    """Store the safetensors file in the body as a new version."""
    check_model(model)
    if tag is not None:
        check_tag(tag)

    def store(file: File) -> Version:
        if not SAFETENSORS.recognises(file):
            raise FormatError(
                "The body is not a safetensors file. Send one with `curl --data-binary @FILE`, "
                "or push any other format with `weightsvc push`."
            )
        checkpoint = Checkpoint(SAFETENSORS.open_shards("the body", {file: []}))
        return push(checkpoint, store_of(request), model, tag, partial=partial)

    return await with_body_as_file(request, store)


@router.head(VERSION + "/export", include_in_schema=False, **READ)
@router.get(
    VERSION + "/export",
    response_class=Response,
    responses={200: {"content": BINARY_CONTENT}, **RANGED},
    **READ,
)
async def export_version(
    request: Request,
    model: ModelName,
    version: Selector,
    scope: Annotated[str, Query(description="Only what lies under this scope, without that prefix.")] = "",
    partial: _Partial = False,
) -> Response:
    """Download a version as one safetensors file."""
    checkpoint = await open_version(request, model, version)

    def plan() -> VirtualFile:
        fitted, _ = fit(checkpoint.scope(scope), SAFETENSORS, partial=partial)
        return as_one_file(fitted)

    file = await run_in_threadpool(plan)
    file_name = str(checkpoint.ref).replace(":", "-") + ".safetensors"
    headers = cache_headers(checkpoint.digest, file.head)
    headers["Content-Disposition"] = f'attachment; filename="{file_name}"'
    return await answer(request, representation_of(file), headers)


class StoredFile(BaseModel):
    path: str
    size: int = Field(description="In bytes.")


@router.get(VERSION + "/files", **READ)
async def list_files(
    request: Request, model: ModelName, version: Selector, limit: Limit = DEFAULT_PAGE, cursor: Cursor = None
) -> Page[StoredFile]:
    """List what belongs to the model beside its weights, such as its config and tokenizer."""
    files = await run_in_threadpool(files_of, await open_version(request, model, version))
    start = number_in(cursor)
    paths = list(files)[start : start + limit + 1]
    found = [StoredFile(path=path, size=nbytes_of(files[path])) for path in paths]
    return page_of(found, limit, lambda _: start + limit)


@router.head(VERSION + "/files/{path:path}", include_in_schema=False, **READ)
@router.get(
    VERSION + "/files/{path:path}",
    response_class=Response,
    responses={200: {"content": BINARY_CONTENT}, **RANGED},
    **READ,
)
async def get_file(
    request: Request,
    model: ModelName,
    version: Selector,
    path: Annotated[str, Path(description="The file's path, with its slashes.")],
) -> Response:
    """Download one of a version's files."""
    checkpoint = await open_version(request, model, version)
    files = await run_in_threadpool(files_of, checkpoint)
    if path not in files:
        raise no_such_file(path, files, str(checkpoint.ref))
    file = files[path]
    headers = cache_headers(checkpoint.digest, path.encode()) | attachment_headers(path)
    return await answer(request, representation_of(VirtualFile(b"", [file])), headers)
