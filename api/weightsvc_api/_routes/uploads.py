"""What the Python client pushes with: offer chunks, send the missing ones, and commit a manifest."""

import struct
from collections.abc import Iterator
from typing import IO, Annotated, Any

from fastapi import APIRouter, Path, Query, Request, Response
from pydantic import BaseModel, Field, TypeAdapter, ValidationError
from starlette.concurrency import run_in_threadpool

from weightsvc import FormatError, LimitError
from weightsvc._base.limits import MAX_CHUNK_BYTES, MAX_MANIFEST_BYTES
from weightsvc._registry import patches, protocol
from weightsvc._registry.backend import Version
from weightsvc._registry.chunking import Chunk, digest_of
from weightsvc._registry.refs import check_model, check_tag
from weightsvc_api._access import BINARY, WRITE, WRITE_BYTES, store_of
from weightsvc_api._bodies import spooled_body
from weightsvc_api._routes.common import MODEL, ModelName

router = APIRouter(tags=["client"])

_UPLOAD = MODEL + "/uploads/{upload}"
_DIGEST = "^[0-9a-f]{64}$"

Digest = Annotated[str, Field(pattern=_DIGEST)]
RowBytes = Annotated[int, Field(ge=0, le=patches.MAX_ROW_BYTES, description="0 if it has no rows.")]
UploadId = Annotated[str, Path(pattern="^[0-9a-f]{32}$")]


class Upload(BaseModel):
    id: str
    takes: list[str] = Field(
        default=["parents"], description="What its commit takes that not all servers do."
    )


class Digests(BaseModel):
    digests: list[Digest] = Field(max_length=protocol.MAX_BATCH_ITEMS)


class Offer(BaseModel):
    bases: list[Digest] = Field(max_length=protocol.MAX_BASES)
    size: int = Field(ge=patches.MIN_PATCHED_BYTES, le=patches.MAX_PATCHED_BYTES)
    row_bytes: RowBytes
    sketch: str = Field(pattern=_DIGEST, description="A sample of the chunk.")


class Offers(BaseModel):
    offers: list[Offer] = Field(max_length=protocol.MAX_PATCH_ITEMS)


@router.post(MODEL + "/uploads", status_code=201, **WRITE)
def begin_upload(request: Request, model: ModelName) -> Upload:
    """Start a push. Nothing of it is visible before its commit."""
    return Upload(id=store_of(request).begin_upload(check_model(model)))


@router.post(_UPLOAD + "/missing", **WRITE)
def find_missing_chunks(request: Request, model: ModelName, upload: UploadId, offer: Digests) -> Digests:
    """Say which of these chunks must be sent. The others are kept for this upload."""
    offered = list(map(bytes.fromhex, offer.digests))
    missing = store_of(request).missing_chunks(check_model(model), upload, offered)
    return Digests(digests=[digest.hex() for digest in missing])


@router.post(_UPLOAD + "/chunks", status_code=204, **WRITE_BYTES)
async def send_chunks(request: Request, model: ModelName, upload: UploadId) -> None:
    """Store chunks. Each follows its BLAKE3 digest and its size, and is verified."""
    check_model(model)
    async with spooled_body(request, protocol.MAX_UPLOAD_BODY_BYTES) as body:
        await run_in_threadpool(store_of(request).put_chunks, model, upload, _verified_chunks(body))


@router.post(_UPLOAD + "/signatures", response_class=Response, responses={200: {"content": BINARY}}, **WRITE)
def get_signatures(request: Request, model: ModelName, upload: UploadId, body: Offers) -> Response:
    """For each chunk, name a base that it may be near to, with a hash of every few of its rows."""
    offers = [
        patches.Offer(
            list(map(bytes.fromhex, offer.bases)),
            offer.size,
            offer.row_bytes if patches.is_row_size(offer.row_bytes, offer.size) else 0,
            bytes.fromhex(offer.sketch),
        )
        for offer in body.offers
    ]
    found = (each or (b"", b"") for each in store_of(request).signatures(check_model(model), upload, offers))
    frames = (protocol.SIGNATURE_HEADER.pack(base, len(signature)) + signature for base, signature in found)
    return Response(b"".join(frames), media_type="application/octet-stream")


@router.post(_UPLOAD + "/patches", **WRITE_BYTES)
async def send_patches(request: Request, model: ModelName, upload: UploadId) -> Digests:
    """Store chunks that name a base, each sent whole or as a patch. The answer lists those to send plain."""
    check_model(model)
    async with spooled_body(request, protocol.MAX_UPLOAD_BODY_BYTES) as body:
        refused = await run_in_threadpool(store_of(request).put_chunks, model, upload, _based_chunks(body))
    return Digests(digests=[digest.hex() for digest in refused])


@router.post(_UPLOAD + "/commit", status_code=201, **WRITE_BYTES)
async def commit_upload(
    request: Request,
    model: ModelName,
    upload: UploadId,
    digest: Annotated[str, Query(pattern=_DIGEST, description="The BLAKE3 hash of the body.")],
    tag: str | None = None,
    parents: Annotated[str, Query(description="A JSON list of refs, paths and URLs.")] = "[]",
) -> Version:
    """Publish the manifest in the body as a new version. Repeating this returns that same version."""
    check_model(model)
    tag = None if tag is None else check_tag(tag)
    try:
        named = TypeAdapter(list[str]).validate_json(parents)
    except ValidationError:
        raise FormatError("`parents` must be a JSON list of strings.") from None

    def commit(body: IO[bytes]) -> Version:
        manifest = body.read()
        if digest_of(manifest).hex() != digest:
            raise FormatError("The manifest does not match its digest: it changed on its way. Push again.")
        return store_of(request).commit_upload(model, upload, manifest, tag, named)

    async with spooled_body(request, MAX_MANIFEST_BYTES) as body:
        return await run_in_threadpool(commit, body)


def _verified_chunks(body: IO[bytes]) -> Iterator[Chunk]:
    for (digest,), data in _frames(body, protocol.CHUNK_HEADER, MAX_CHUNK_BYTES):
        yield _verified(Chunk(digest, data))


def _based_chunks(body: IO[bytes]) -> Iterator[Chunk]:
    """A patch is verified once it has been applied."""
    frames = _frames(body, protocol.BASED_HEADER, patches.MAX_PATCHED_BYTES)
    for count, ((digest, base, row_bytes, is_patch), data) in enumerate(frames):
        if count == protocol.MAX_PATCH_ITEMS:
            raise LimitError(f"A request may hold {protocol.MAX_PATCH_ITEMS} chunks that name a base.")
        chunk = Chunk(digest, data, (base,), row_bytes, is_patch)
        yield chunk if is_patch else _verified(chunk)


def _frames(body: IO[bytes], layout: struct.Struct, max_size: int) -> Iterator[tuple[list[Any], bytes]]:
    while header := body.read(layout.size):
        if len(header) < layout.size:
            raise FormatError("The body ends inside the header of a chunk.")
        *fields, size = layout.unpack(header)
        if not 0 < size <= max_size:
            raise LimitError(f"A chunk has {size} bytes; it must have from 1 to {max_size}.")
        if len(data := body.read(size)) < size:
            raise _changed(fields[0])
        yield fields, data


def _verified(chunk: Chunk) -> Chunk:
    if digest_of(chunk.data) != chunk.digest:
        raise _changed(chunk.digest)
    return chunk


def _changed(digest: bytes) -> FormatError:
    return FormatError(f"The chunk {digest.hex()} does not match its digest: it changed on its way.")
