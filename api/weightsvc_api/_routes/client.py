"""The routes that only our own client needs. docs/rest.md describes their binary bodies.

To read, the client fetches a version's manifest, or single variables of it, and then asks for any number of
slices at once. To push, it opens an upload, asks which chunks are missing, sends those, and commits a
manifest.
"""

import gzip
from collections.abc import Iterator
from typing import IO, Annotated, Any

from fastapi import Depends, Header, Path, Query, Request, Response
from pydantic import BaseModel, Field, TypeAdapter, ValidationError
from starlette.concurrency import run_in_threadpool

from weightsvc import FormatError, LimitError, Variable
from weightsvc._base.limits import MAX_CHUNK_BYTES, MAX_MANIFEST_BYTES, MAX_RANK, MAX_VARIABLE_BYTES
from weightsvc._base.names import check_name, check_unreserved
from weightsvc._checkpoint.dtypes import DTYPES
from weightsvc._checkpoint.reader import check_size
from weightsvc._checkpoint.streaming import Wanted
from weightsvc._registry import patches, protocol
from weightsvc._registry.backend import DraftPart, Version, Written
from weightsvc._registry.chunking import Chunk, digest_of
from weightsvc._registry.protocol import BINARY_TYPE, JSON_TYPE, Buffers
from weightsvc._registry.refs import check_draft, check_model, check_selector, check_tag
from weightsvc_api._access import READ, WRITE, WRITE_BYTES, persistence_of, store_of
from weightsvc_api._bodies import BINARY_CONTENT, spooled_body
from weightsvc_api._connections import FILE_SENDER
from weightsvc_api._frames import Frames
from weightsvc_api._responses import stream
from weightsvc_api._routes.common import (
    DRAFT,
    MODEL,
    VERSION,
    DraftName,
    ModelName,
    Selector,
    new_router,
    open_version,
)

router = new_router("client")

_UPLOAD = MODEL + "/uploads/{upload}"
_DIGEST_PATTERN = "^[0-9a-f]{64}$"
_COMPRESSED_FROM_BYTES = 64 * 1024
_PATCHES_AT_ONCE = 32

_Digest = Annotated[str, Field(pattern=_DIGEST_PATTERN)]
_RowBytes = Annotated[int, Field(ge=0, le=patches.MAX_ROW_BYTES, description="0 if the chunk has no rows.")]
_Position = Annotated[int, Field(ge=0, le=2 * MAX_VARIABLE_BYTES)]
_UploadId = Annotated[str, Path(pattern="^[0-9a-f]{32}$")]

# Keyword arguments for a route that returns its own Response.
_ANSWERS_JSON: dict[str, Any] = {"response_class": Response, "responses": {200: {"content": {JSON_TYPE: {}}}}}
_ANSWERS_BYTES: dict[str, Any] = {"response_class": Response, "responses": {200: {"content": BINARY_CONTENT}}}


async def _require_protocol(
    weightsvc_protocol: Annotated[str | None, Header(description=f"Must be `{protocol.PROTOCOL}`.")] = None,
) -> None:
    """Refuse a client that states no protocol. `ProtocolCheck` has refused one that states another."""
    if weightsvc_protocol is None:
        raise protocol.mismatch(None, str(protocol.PROTOCOL))


def _in_our_protocol(access: dict[str, Any]) -> dict[str, Any]:
    """Return the keyword arguments of a role, for a route whose bodies depend on the protocol."""
    return {**access, "dependencies": [*access["dependencies"], Depends(_require_protocol)]}


_READ, _WRITE, _WRITE_BYTES = map(_in_our_protocol, (READ, WRITE, WRITE_BYTES))


# Reading.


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
    unread: bool = Field(
        default=False, description="Large chunks may be sent unread, for the client alone to verify."
    )


class Change(BaseModel):
    base: _Digest
    digest: _Digest
    row_bytes: _RowBytes


class Changes(BaseModel):
    changes: list[Change] = Field(max_length=protocol.MAX_PATCH_ITEMS)


@router.get(VERSION + "/manifest", **_ANSWERS_JSON, **READ)
def get_manifest(request: Request, model: ModelName, version: Selector) -> Response:
    """Fetch the manifest, byte for byte. Its BLAKE3 hash is the version's digest."""
    _, digest, manifest = store_of(request).read_manifest(check_model(model), check_selector(version))
    headers = {"Weightsvc-Digest": digest, "Vary": "Accept-Encoding"}
    if len(manifest) >= _COMPRESSED_FROM_BYTES and "gzip" in request.headers.get("accept-encoding", ""):
        manifest = gzip.compress(manifest, 1)
        headers["Content-Encoding"] = "gzip"
    return Response(manifest, headers=headers, media_type=JSON_TYPE)


@router.get(VERSION + "/lookup", **_ANSWERS_JSON, **READ)
def look_up(
    request: Request,
    model: ModelName,
    version: Selector,
    name: Annotated[str | None, Query(description="A variable's name, key or alias.")] = None,
) -> Response:
    """Fetch one variable of the manifest, or null. With no name, fetch the manifest without its variables."""
    digest, data = store_of(request).look_up(check_model(model), check_selector(version), name)
    headers = {"Weightsvc-Digest": digest, protocol.EXCERPT_HEADER: protocol.excerpt_sum(digest, name, data)}
    return Response(data, headers=headers, media_type=JSON_TYPE)


@router.post(VERSION + "/read", **_ANSWERS_BYTES, **_READ)
async def read_many(request: Request, model: ModelName, version: Selector, body: Reads) -> Response:
    """Read slices of many variables, as checksummed frames."""
    checkpoint = await open_version(request, model, version)
    file_sender = request.scope.get(FILE_SENDER) if body.unread else None

    def plan() -> Frames:
        wanted = [_checked(checkpoint[read.name], read) for read in body.reads]
        return Frames(wanted, persistence_of(request).blobs, may_send_unread=file_sender is not None)

    frames = await run_in_threadpool(plan)
    return await stream(iter(frames), 200, frames.headers(), file_sender if frames.has_file_parts else None)


def _checked(variable: Variable, read: Read) -> Wanted:
    axes: list[range | list[int]] = []
    for axis in read.selection:
        if isinstance(axis, Steps):
            axes.append(range(axis.start, axis.stop, axis.step))
        else:
            axes.append(axis)
    return variable, protocol.check_selection(axes, read.name, variable.shape)


@router.post(VERSION + "/patches", **_ANSWERS_BYTES, **_READ)
async def read_patches(request: Request, model: ModelName, version: Selector, body: Changes) -> Response:
    """Read how chunks differ from others that the client holds. The token must be able to read both."""
    await open_version(request, model, version)
    changes = [
        patches.Change(bytes.fromhex(change.base), bytes.fromhex(change.digest), change.row_bytes)
        for change in body.changes
    ]

    def batches() -> Iterator[Buffers]:
        for start in range(0, len(changes), _PATCHES_AT_ONCE):
            buffers: Buffers = []
            for found in store_of(request).patches_for(changes[start : start + _PATCHES_AT_ONCE]):
                patch = found or b""
                buffers += protocol.PATCH_HEADER.pack(len(patch)), patch
            yield protocol.join_small(buffers)

    return await stream(batches(), 200, {"Content-Type": BINARY_TYPE})


# Pushing.


class Upload(BaseModel):
    id: str


class Digests(BaseModel):
    digests: list[_Digest] = Field(max_length=protocol.MAX_BATCH_ITEMS)


class Offer(BaseModel):
    bases: list[_Digest] = Field(max_length=protocol.MAX_BASES)
    size: int = Field(ge=patches.MIN_PATCHED_BYTES, le=patches.MAX_PATCHED_BYTES)
    row_bytes: _RowBytes
    sketch: str = Field(pattern=_DIGEST_PATTERN, description="A sample of the chunk.")


class Offers(BaseModel):
    offers: list[Offer] = Field(max_length=protocol.MAX_PATCH_ITEMS)


class SentPart(BaseModel):
    upload: str
    part: DraftPart
    digests: list[_Digest]
    replace: bool = False


@router.post(MODEL + "/uploads", status_code=201, **_WRITE)
def begin_upload(request: Request, model: ModelName) -> Upload:
    """Start a push. Nothing of it is visible before its commit."""
    return Upload(id=store_of(request).begin_upload(check_model(model)))


@router.post(_UPLOAD + "/missing", **_WRITE)
def find_missing_chunks(request: Request, model: ModelName, upload: _UploadId, offer: Digests) -> Digests:
    """Say which of these chunks must be sent. The others are kept for this upload."""
    offered = list(map(bytes.fromhex, offer.digests))
    missing = store_of(request).missing_chunks(check_model(model), upload, offered)
    return Digests(digests=[digest.hex() for digest in missing])


@router.post(_UPLOAD + "/signatures", **_ANSWERS_BYTES, **_WRITE)
def get_signatures(request: Request, model: ModelName, upload: _UploadId, body: Offers) -> Response:
    """For each chunk, name a base that it may be near to, with a hash of every few of its rows."""
    offers = []
    for offer in body.offers:
        bases = list(map(bytes.fromhex, offer.bases))
        row_bytes = offer.row_bytes if patches.is_row_size(offer.row_bytes, offer.size) else 0
        offers.append(patches.Offer(bases, offer.size, row_bytes, bytes.fromhex(offer.sketch)))
    answer = bytearray()
    for found in store_of(request).signatures(check_model(model), upload, offers):
        base, signature = found or (protocol.NO_BASE, b"")
        answer += protocol.SIGNATURE_HEADER.pack(base, len(signature)) + signature
    return Response(bytes(answer), media_type=BINARY_TYPE)


@router.post(_UPLOAD + "/chunks", **_WRITE_BYTES)
async def send_chunks(request: Request, model: ModelName, upload: _UploadId) -> Digests:
    """Verify and store chunks, each sent whole or as a patch. The answer lists those to send with no base."""
    check_model(model)
    async with spooled_body(request, protocol.MAX_UPLOAD_BODY_BYTES) as body:
        refused = await run_in_threadpool(store_of(request).put_chunks, model, upload, _chunks_in(body))
    return Digests(digests=[digest.hex() for digest in refused])


def _chunks_in(body: IO[bytes]) -> Iterator[Chunk]:
    """Yield the chunks of a body. Whole ones are verified here, and patches once they are applied."""
    with_base = 0
    while header := body.read(protocol.CHUNK_HEADER.size):
        if len(header) < protocol.CHUNK_HEADER.size:
            raise FormatError("The body ends inside the header of a chunk.")
        digest, base, row_bytes, is_patch, size = protocol.CHUNK_HEADER.unpack(header)
        bases = () if base == protocol.NO_BASE else (base,)
        if is_patch and not bases:
            raise FormatError(f"The chunk {digest.hex()} is sent as a patch, but names no base.")
        with_base += len(bases)
        if with_base > protocol.MAX_PATCH_ITEMS:
            raise LimitError(f"A request may hold {protocol.MAX_PATCH_ITEMS} chunks that name a base.")
        max_size = patches.MAX_PATCHED_BYTES if bases else MAX_CHUNK_BYTES
        if not 0 < size <= max_size:
            raise LimitError(f"A chunk has {size} bytes; it must have from 1 to {max_size}.")
        data = body.read(size)
        if len(data) < size or (not is_patch and digest_of(data) != digest):
            raise FormatError(f"The chunk {digest.hex()} does not match its digest: it changed on its way.")
        yield Chunk(digest, data, bases, row_bytes, is_patch)


@router.post(_UPLOAD + "/commit", status_code=201, **_WRITE_BYTES)
async def commit_upload(
    request: Request,
    model: ModelName,
    upload: _UploadId,
    digest: Annotated[str, Query(pattern=_DIGEST_PATTERN, description="The BLAKE3 hash of the body.")],
    tag: str | None = None,
    parents: Annotated[str, Query(description="A JSON list of refs, paths and URLs.")] = "[]",
) -> Version:
    """Publish the manifest in the body as a new version. Repeating this returns that same version."""
    check_model(model)
    if tag is not None:
        check_tag(tag)
    try:
        listed_parents = TypeAdapter(list[str]).validate_json(parents)
    except ValidationError:
        raise FormatError("`parents` must be a JSON list of strings.") from None

    def commit(body: IO[bytes]) -> Version:
        manifest = body.read()
        if digest_of(manifest).hex() != digest:
            raise FormatError("The manifest does not match its digest: it changed on its way. Push again.")
        return store_of(request).commit_upload(model, upload, manifest, tag, listed_parents)

    async with spooled_body(request, MAX_MANIFEST_BYTES) as body:
        return await run_in_threadpool(commit, body)


@router.put(DRAFT, **_WRITE)
def join_draft(request: Request, model: ModelName, draft: DraftName) -> Upload:
    """Begin the draft unless it exists, and return the upload that takes its chunks."""
    return Upload(id=store_of(request).drafts.join(check_model(model), check_draft(draft)))


@router.post(DRAFT + "/parts", status_code=204, **_WRITE)
def add_part(request: Request, model: ModelName, draft: DraftName, sent: SentPart) -> None:
    """Add a part whose chunks the draft's upload holds."""
    part = sent.part
    check_unreserved(check_name(part.name))
    if part.dtype not in DTYPES or min((*part.offset, *part.shape, *part.variable_shape), default=0) < 0:
        raise FormatError(f"A part of {part.name!r} needs a known dtype, and no negative offset or extent.")
    check_size(part.name, part.dtype, part.variable_shape)
    written = Written(part, tuple(map(bytes.fromhex, sent.digests)))
    drafts = store_of(request).drafts
    drafts.add(check_model(model), check_draft(draft), sent.upload, written, replace=sent.replace)
