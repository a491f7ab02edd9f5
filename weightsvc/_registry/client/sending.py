"""Sending chunks to a server, as patches where that is shorter.

The client has no copy of the earlier versions. So it names the chunks that a new one may be near to, the
server answers with a hash of every few rows of one of them, and the client sends the rows whose hashes
differ.
"""

import io
from collections.abc import Iterable, Iterator, Sequence

from urllib3 import BaseHTTPResponse

from weightsvc._base.limits import MIB
from weightsvc._io.http import BrokenAnswerError
from weightsvc._registry import patches, protocol
from weightsvc._registry.chunking import Chunk
from weightsvc._registry.client.transport import Transport

# A request takes no further chunk once its body has this size.
_BODY_BYTES = 48 * MIB


def send_chunks(http: Transport, upload_path: str, chunks: Sequence[Chunk]) -> list[bytes]:
    """Send chunks to an upload, and return the digests that the server wants again with no base."""
    candidates = [chunk for chunk in chunks if chunk.bases]
    with_base: dict[bytes, Chunk] = {}
    for start in range(0, len(candidates), protocol.MAX_PATCH_ITEMS):
        offered = candidates[start : start + protocol.MAX_PATCH_ITEMS]
        with_base |= _agree_on_bases(http, upload_path, offered)

    to_send = (with_base.get(chunk.digest) or Chunk(chunk.digest, chunk.data) for chunk in chunks)
    refused: set[str] = set()
    for batch in _split_into_requests(to_send):
        body = protocol.join_small(buffer for chunk in batch for buffer in protocol.encode_chunk(chunk))
        answer = http.send("POST", f"{upload_path}/chunks", http.read_json, body=body)
        refused.update(http.field_of(answer, "digests"))
    return [digest for digest in with_base if digest.hex() in refused]


def _agree_on_bases(http: Transport, upload_path: str, chunks: Sequence[Chunk]) -> dict[bytes, Chunk]:
    """Return, by digest, the chunks for which the server has a base. Each names that base alone."""

    def receive(response: BaseHTTPResponse) -> dict[bytes, Chunk]:
        answer = io.BytesIO(response.read())
        with_base = {}
        for chunk in chunks:
            header = answer.read(protocol.SIGNATURE_HEADER.size)
            if len(header) < protocol.SIGNATURE_HEADER.size:
                raise BrokenAnswerError("the answer ended early")
            base, size = protocol.SIGNATURE_HEADER.unpack(header)
            signature = answer.read(min(size, MIB))
            if base in chunk.bases:
                with_base[chunk.digest] = _based_on(chunk, base, signature)
        return with_base

    offers = [
        {
            "bases": [base.hex() for base in chunk.bases],
            "size": len(chunk.data),
            "row_bytes": chunk.row_bytes,
            "sketch": patches.sketch_of(chunk.data).hex(),
        }
        for chunk in chunks
    ]
    return http.post_json(f"{upload_path}/signatures", {"offers": offers}, receive)


def _based_on(chunk: Chunk, base: bytes, signature: bytes) -> Chunk:
    """Return the chunk as a patch of its changed rows, or else whole, for the server to make the patch."""
    if chunk.row_bytes and (patch := patches.patch_by_signature(signature, chunk.data, chunk.row_bytes)):
        return chunk._replace(bases=(base,), data=patch, is_patch=True)
    return chunk._replace(bases=(base,))


def _split_into_requests(chunks: Iterable[Chunk]) -> Iterator[list[Chunk]]:
    batch: list[Chunk] = []
    size = bases = 0
    for chunk in chunks:
        if size >= _BODY_BYTES or bases == protocol.MAX_PATCH_ITEMS:
            yield batch
            batch = []
            size = bases = 0
        batch.append(chunk)
        size += protocol.CHUNK_HEADER.size + len(chunk.data)
        bases += len(chunk.bases)
    if batch:
        yield batch
