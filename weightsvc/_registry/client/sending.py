"""Sending chunks to a server: only their changed rows, where it has a chunk that they are near to."""

import io
from collections.abc import Iterable, Iterator, Sequence

from urllib3 import BaseHTTPResponse

from weightsvc._base.errors import NotFoundError
from weightsvc._base.limits import MIB
from weightsvc._registry import patches, protocol
from weightsvc._registry.chunking import Chunk
from weightsvc._registry.client.records import field_of
from weightsvc._registry.client.transport import BrokenAnswerError, Transport, is_no_route

_BODY_BYTES = 48 * MIB
_SEND_BYTES = 64 * 1024


class ChunkSender:
    def __init__(self, http: Transport) -> None:
        self._http, self._takes_patches = http, True

    def send(self, upload: str, chunks: Sequence[Chunk]) -> list[bytes]:
        """`upload` is its path. Return the digests that the server wants again, with no base."""
        based = [chunk for chunk in chunks if chunk.bases]
        near: dict[bytes, Chunk] = {}
        for start in range(0, len(based), protocol.MAX_PATCH_ITEMS):
            near |= self._near(upload, based[start : start + protocol.MAX_PATCH_ITEMS])
        plain = (
            (protocol.CHUNK_HEADER.pack(c.digest, len(c.data)), c.data)
            for c in chunks
            if c.digest not in near
        )
        for body in _bodies(plain, len(chunks)):
            self._http.send("POST", f"{upload}/chunks", self._http.read_json, body=body)
        framed = (
            (protocol.BASED_HEADER.pack(c.digest, c.bases[0], c.row_bytes, c.is_patch, len(c.data)), c.data)
            for c in near.values()
        )
        refused: set[str] = set()
        for body in _bodies(framed, protocol.MAX_PATCH_ITEMS):
            answer = self._http.send("POST", f"{upload}/patches", self._http.read_json, body=body)
            refused.update(field_of(self._http, answer, "digests"))
        return [digest for digest in near if digest.hex() in refused]

    def _near(self, upload: str, chunks: Sequence[Chunk]) -> dict[bytes, Chunk]:
        """Return those for which the server has a base, as patches if that is shorter."""

        def receive(response: BaseHTTPResponse) -> dict[bytes, Chunk]:
            answer, near = io.BytesIO(response.read()), {}
            for chunk in chunks:
                if (
                    len(header := answer.read(protocol.SIGNATURE_HEADER.size))
                    < protocol.SIGNATURE_HEADER.size
                ):
                    raise BrokenAnswerError("the answer ended early")
                base, size = protocol.SIGNATURE_HEADER.unpack(header)
                signature = answer.read(min(size, MIB))
                if base in chunk.bases:
                    patch = chunk.row_bytes and patches.patch_by_signature(
                        signature, chunk.data, chunk.row_bytes
                    )
                    near[chunk.digest] = chunk._replace(
                        data=patch or chunk.data, bases=(base,), is_patch=bool(patch)
                    )
            return near

        offers = [
            {
                "bases": [base.hex() for base in chunk.bases],
                "size": len(chunk.data),
                "row_bytes": chunk.row_bytes,
                "sketch": patches.sketch_of(chunk.data).hex(),
            }
            for chunk in chunks
        ]
        try:
            return (
                self._http.exchange(f"{upload}/signatures", {"offers": offers}, receive)
                if self._takes_patches
                else {}
            )
        except NotFoundError as error:
            if not is_no_route(error):
                raise
        self._takes_patches = False
        return {}


def _bodies(
    frames: Iterable[tuple[bytes, bytes | memoryview]], max_frames: int
) -> Iterator[list[bytes | memoryview]]:
    """Small pieces are joined, since each costs a system call."""
    body: list[bytes | memoryview] = []
    small, size, count = bytearray(), 0, 0
    for header, data in frames:
        if size >= _BODY_BYTES or count == max_frames:
            yield [*body, bytes(small)]
            body, small, size, count = [], bytearray(), 0, 0
        small += header
        size, count = size + len(header) + len(data), count + 1
        if len(data) < _SEND_BYTES:
            small += data
        else:
            body += [bytes(small), data]
            small.clear()
    if size:
        yield [*body, bytes(small)]
