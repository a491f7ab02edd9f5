"""Reading a version on a server: any number of slices in one request."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from urllib3 import BaseHTTPResponse

from weightsvc._base.errors import CorruptionError, NotFoundError
from weightsvc._base.limits import MIB
from weightsvc._base.threads import batches, run_on_threads
from weightsvc._checkpoint.dtypes import STRING, Array, byte_view, strings_from_bytes, to_bytes
from weightsvc._checkpoint.reader import Entry, Request
from weightsvc._checkpoint.selection import Selection, shape_of, shifted, size_of, split
from weightsvc._registry import protocol
from weightsvc._registry.chunking import digest_of
from weightsvc._registry.client.cache import Cache
from weightsvc._registry.client.transport import BrokenAnswerError, Transport, error_from_problem, is_no_route
from weightsvc._registry.manifest import Manifest
from weightsvc._registry.patches import MAX_PATCHED_BYTES, Change
from weightsvc._registry.reading import ChunkRead, ManifestReader, plan_chunk_reads

# A broken connection repeats its request, so one request asks for no more than this.
_REQUEST_BYTES = 512 * MIB
# A larger read goes over several connections, since one thread cannot take in all that a server sends.
_CONNECTIONS, _SHARED_FROM_BYTES = 2, 32 * MIB
_LISTED_POSITIONS = 500_000

_MAX_STRING_FRAME_BYTES = 1024 * MIB

# The encoded request for part of a result, and that part as a flat view.
_Item = tuple[bytes, Entry, Array]


class _UnverifiedError(Exception):
    pass


class RemoteReader(ManifestReader):
    def __init__(self, label: str, manifest: Manifest, transport: Transport, version_path: str) -> None:
        super().__init__(label, manifest)
        self._transport, self.sources = transport, (label,)
        self._version = version_path

    def fill(self, wanted: Sequence[tuple[Request, Array]]) -> None:
        """An array that is strided is filled by way of a copy."""
        landings = [out if out.flags.c_contiguous else np.empty(out.shape, out.dtype) for _, out in wanted]
        total = sum(landing.nbytes for landing in landings)
        limit = min(max(-(-total // _CONNECTIONS), _SHARED_FROM_BYTES), _REQUEST_BYTES)
        pairs = zip(wanted, landings, strict=True)
        items = [item for (request, _), to in pairs for item in _items(request, to, limit)]
        run_on_threads(self._fetch, list(_batches(items, limit)), _CONNECTIONS)
        for (_, out), landing in zip(wanted, landings, strict=True):
            if landing is not out:
                out[...] = landing

    def patches_for(self, changes: Sequence[Change]) -> list[bytes | None]:
        def receive(response: BaseHTTPResponse) -> list[bytes | None]:
            found = []
            for _ in batch:
                header = _receive(response, memoryview(bytearray(protocol.PATCH_HEADER.size)))
                if (size := protocol.PATCH_HEADER.unpack(header)[0]) > MAX_PATCHED_BYTES:
                    raise BrokenAnswerError("a patch has the wrong size")
                found.append(bytes(_receive(response, memoryview(bytearray(size)))) or None)
            _finish(response, 0)
            return found

        patches: list[bytes | None] = []
        for start in range(0, len(changes), protocol.MAX_PATCH_ITEMS):
            batch = changes[start : start + protocol.MAX_PATCH_ITEMS]
            listed = [
                {"base": base.hex(), "digest": digest.hex(), "row_bytes": n} for base, digest, n in batch
            ]
            try:
                patches += self._transport.exchange(f"{self._version}/patches", {"changes": listed}, receive)
            except NotFoundError as error:
                if not is_no_route(error):
                    raise
                return [None] * len(changes)
        return patches

    def _fetch(self, batch: Sequence[_Item]) -> None:
        def receive(response: BaseHTTPResponse) -> None:
            for _, entry, out in batch:
                while len(out):
                    out = out[_receive_frame(response, entry, out) :]
            _finish(response, protocol.PADDING_BYTES)

        body = b'{"reads":[' + b",".join(encoded for encoded, _, _ in batch) + b"]}"
        request = "POST", f"{self._version}/read", receive, None, [body], "application/json"
        try:
            self._transport.send(*request, {protocol.SEEDED_HEADER: "1"})
        except _UnverifiedError:
            # The server has not read those bytes. Asked to, it tells damage from a fault on the way.
            self._transport.send(*request)


def _items(request: Request, result: Array, max_bytes: int) -> Iterator[_Item]:
    entry, selection = request
    rest = result.reshape(-1)
    for cut in split(selection, _max_elements(entry, selection, max_bytes)) if rest.size else ():
        read = {"name": entry.name, "selection": protocol.encode_selection(cut)}
        yield json.dumps(read, separators=(",", ":")).encode(), entry, rest[: size_of(cut)]
        rest = rest[size_of(cut) :]


def _max_elements(entry: Entry, selection: Selection, max_bytes: int) -> int:
    """Keep both an answer and the lists of positions that ask for it within bounds."""
    limit, row = max_bytes // entry.itemsize, 1
    for positions in reversed(selection):
        if not isinstance(positions, range) and len(positions) > _LISTED_POSITIONS:
            limit = min(limit, row * _LISTED_POSITIONS)
        row *= len(positions)
    return limit


def _batches(items: Sequence[_Item], max_bytes: int) -> Iterator[list[_Item]]:
    batch: list[_Item] = []
    asked = answered = 0
    for item in items:
        encoded, _, out = item
        asked, answered = asked + len(encoded), answered + out.nbytes
        is_full = asked > protocol.MAX_JSON_BODY_BYTES // 2 or answered - out.nbytes >= max_bytes
        if batch and (is_full or len(batch) == protocol.MAX_BATCH_ITEMS):
            yield batch
            batch, asked, answered = [], len(encoded), out.nbytes
        batch.append(item)
    if batch:
        yield batch


def _receive_frame(response: BaseHTTPResponse, entry: Entry, out: Array) -> int:
    """Fill the start of `out` from the next frame, and return how many elements that was."""
    layout = (
        protocol.SEEDED_FRAME_HEADER if protocol.SEEDED_HEADER in response.headers else protocol.FRAME_HEADER
    )
    count, size, checksum, *seed = layout.unpack(_receive(response, memoryview(bytearray(layout.size))))
    if count == protocol.PROBLEM_FRAME:
        raise error_from_problem(_plain(response).read(min(size, MIB))) or BrokenAnswerError(
            "a garbled frame"
        )
    is_strings = entry.dtype == STRING
    if not 0 < count <= len(out) or (
        size > _MAX_STRING_FRAME_BYTES if is_strings else size != count * out.itemsize
    ):
        raise BrokenAnswerError(f"a frame of {entry.name!r} has the wrong size")
    data = _receive(response, memoryview(bytearray(size)) if is_strings else byte_view(out[:count]))
    if protocol.checksum(data, *seed) != checksum:
        if seed:
            raise _UnverifiedError
        raise BrokenAnswerError(f"the bytes of {entry.name!r} changed on their way")
    if is_strings:
        out[:count] = strings_from_bytes(data, (count,))
    return int(count)


def _plain(response: BaseHTTPResponse) -> Any:
    """Return the standard library's response within urllib3's, whose own `readinto` goes through a copy."""
    inner = getattr(response, "_original_response", None)
    # A proxy may have compressed the answer.
    return response if inner is None or "Content-Encoding" in response.headers else inner


def _finish(response: BaseHTTPResponse, padding: int) -> None:
    """Read to the very end, or the next request on this connection would get the rest as its answer."""
    if len(_plain(response).read(padding + 1)) > padding:
        raise BrokenAnswerError("the answer is longer than what was asked for")


def _receive(response: BaseHTTPResponse, buffer: memoryview) -> memoryview:
    source = _plain(response)
    filled = 0
    while filled < len(buffer):
        if not (count := source.readinto(buffer[filled:])):
            raise BrokenAnswerError("the answer ended early")
        filled += count
    return buffer


# Reading a version on a server through the disk cache.


# Other processes wait while this much is written.
_WRITE_BYTES = 64 * MIB


class CachedReader(ManifestReader):
    """Whole variables and consecutive rows are cached by chunk. Other reads go straight to the server."""

    def __init__(self, remote: RemoteReader, cache: Cache, server: str) -> None:
        super().__init__(remote.label, remote.manifest)
        self._remote, self._cache, self._server = remote, cache, server
        self.sources = remote.sources

    def fill(self, wanted: Sequence[tuple[Request, Array]]) -> None:
        reads: list[ChunkRead] = []
        uncached = []
        for request, result in wanted:
            if _is_run_of_rows(request):
                reads += plan_chunk_reads(self.manifest, request, result)
            else:
                uncached.append((request, result))
        absent = dict(enumerate(reads))
        for position, data in self._cache.get(list(map(self._key, reads))) if reads else ():
            _fill(absent.pop(position), data)
        self._remote.fill(uncached + [(_request_for(read), read.out) for read in absent.values()])
        for batch in batches(absent.values(), lambda read: read.out.size * read.entry.itemsize, _WRITE_BYTES):
            self._cache.put([self._entry_for(read) for read in batch])

    def patches_for(self, changes: Sequence[Change]) -> list[bytes | None]:
        return self._remote.patches_for(changes)

    def _key(self, read: ChunkRead) -> bytes:
        if read.out.shape == read.chunk_shape:
            return read.digest
        # Part of a chunk cannot be checked against its digest, so one server's word is not taken for
        # another's.
        return (
            read.digest + repr((self._server, read.entry.dtype, read.chunk_shape, read.within_chunk)).encode()
        )

    def _entry_for(self, read: ChunkRead) -> tuple[bytes, memoryview]:
        key, data = self._key(read), to_bytes(read.out)
        if key == read.digest and digest_of(data) != key:
            raise CorruptionError(
                f"What the server sent for {read.entry.name!r} in {self.label} does not match its digest."
            )
        return key, data


def _is_run_of_rows(request: Request) -> bool:
    entry, selection = request
    if not selection:
        return True
    return (
        isinstance(selection[0], range)
        and selection[0].step == 1
        and shape_of(selection[1:]) == entry.shape[1:]
    )


def _request_for(read: ChunkRead) -> Request:
    return Request(read.entry, shifted(shifted(read.within_chunk, read.chunk_offset), read.part_offset))


def _fill(read: ChunkRead, data: bytes) -> None:
    if read.entry.dtype == STRING:
        read.out[...] = strings_from_bytes(data, read.out.shape)
    else:
        read.out[...] = np.frombuffer(data, read.out.dtype).reshape(read.out.shape)
