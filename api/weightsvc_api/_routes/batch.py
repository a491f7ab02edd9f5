"""What the Python client reads with: a version's manifest, and then any number of slices at once."""

import gzip
from collections.abc import Iterator
from typing import Annotated

from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel, Field
from starlette.concurrency import run_in_threadpool

from weightsvc import Variable
from weightsvc._base.limits import MAX_RANK, MAX_VARIABLE_BYTES
from weightsvc._checkpoint.streaming import Wanted
from weightsvc._registry import patches, protocol
from weightsvc._registry.refs import check_model, check_selector
from weightsvc_api._access import BINARY, READ, persistence_of, store_of
from weightsvc_api._frames import Frames
from weightsvc_api._routes.common import VERSION, ModelName, Selector, recall_version
from weightsvc_api._routes.uploads import Digest, RowBytes
from weightsvc_api._sendfile import SENDFILE
from weightsvc_api._streaming import Buffers, coalesced, stream

router = APIRouter(tags=["client"])

_COMPRESSED_FROM_BYTES = 64 * 1024
_PATCHES_AT_ONCE = 32

_Position = Annotated[int, Field(ge=0, le=2 * MAX_VARIABLE_BYTES)]


class Steps(BaseModel):
    start: _Position
    stop: _Position
    step: Annotated[int, Field(ge=1, le=MAX_VARIABLE_BYTES)]


class Read(BaseModel):
    name: str
    selection: list[Steps | list[_Position]] = Field(
        max_length=MAX_RANK, description="For each axis, the rising positions wanted."
    )


class Reads(BaseModel):
    reads: list[Read] = Field(max_length=protocol.MAX_BATCH_ITEMS)


class Change(BaseModel):
    base: Digest
    digest: Digest
    row_bytes: RowBytes


class Changes(BaseModel):
    changes: list[Change] = Field(max_length=protocol.MAX_PATCH_ITEMS)


@router.get(
    VERSION + "/manifest",
    response_class=Response,
    responses={200: {"content": {"application/json": {}}}},
    **READ,
)
def get_manifest(request: Request, model: ModelName, version: Selector) -> Response:
    """Fetch the manifest, byte for byte. Its BLAKE3 hash is the version's digest."""
    number, digest, manifest = store_of(request).read_manifest(check_model(model), check_selector(version))
    headers = {"Weightsvc-Version": str(number), "Weightsvc-Digest": digest, "Vary": "Accept-Encoding"}
    if len(manifest) >= _COMPRESSED_FROM_BYTES and "gzip" in request.headers.get("accept-encoding", ""):
        manifest, headers["Content-Encoding"] = gzip.compress(manifest, 1), "gzip"
    return Response(manifest, headers=headers, media_type="application/json")


@router.get(
    VERSION + "/lookup",
    response_class=Response,
    responses={200: {"content": {"application/json": {}}}},
    **READ,
)
def look_up(
    request: Request,
    model: ModelName,
    version: Selector,
    name: Annotated[str | None, Query(description="A variable's name, key or alias.")] = None,
) -> Response:
    """Fetch one variable of the manifest, or null. With no name, fetch the manifest without its variables."""
    digest, data = store_of(request).look_up(check_model(model), check_selector(version), name)
    headers = {"Weightsvc-Digest": digest, protocol.EXCERPT_HEADER: protocol.excerpt_sum(digest, name, data)}
    return Response(data, headers=headers, media_type="application/json")


@router.post(VERSION + "/read", response_class=Response, responses={200: {"content": BINARY}}, **READ)
async def read_many(request: Request, model: ModelName, version: Selector, body: Reads) -> Response:
    """Read slices of many variables, as checksummed frames."""

    checkpoint = await recall_version(request, model, version)
    blobs, sender = persistence_of(request).blobs, request.scope.get(SENDFILE)
    directory = (
        blobs.label if sender and blobs.is_local and protocol.SEEDED_HEADER in request.headers else None
    )
    frames = await run_in_threadpool(
        lambda: Frames([_checked(checkpoint[read.name], read) for read in body.reads], directory)
    )
    return await stream(iter(frames), 200, frames.headers(), sender if frames.is_seeded else None)


@router.post(VERSION + "/patches", response_class=Response, responses={200: {"content": BINARY}}, **READ)
async def read_patches(request: Request, model: ModelName, version: Selector, body: Changes) -> Response:
    """Read how chunks differ from others that the client holds. The token must be able to read both."""
    await recall_version(request, model, version)
    changes = [
        patches.Change(bytes.fromhex(c.base), bytes.fromhex(c.digest), c.row_bytes) for c in body.changes
    ]

    def frames() -> Iterator[Buffers]:
        for start in range(0, len(changes), _PATCHES_AT_ONCE):
            found = store_of(request).patches_for(changes[start : start + _PATCHES_AT_ONCE])
            yield coalesced(
                p for each in found for p in (protocol.PATCH_HEADER.pack(len(each or b"")), each or b"")
            )

    return await stream(frames(), 200, {"Content-Type": "application/octet-stream"})


def _checked(variable: Variable, read: Read) -> Wanted:
    axes = [range(a.start, a.stop, a.step) if isinstance(a, Steps) else a for a in read.selection]
    return variable, protocol.check_selection(axes, read.name, variable.shape)
