"""Reading the values of a version on a server.

`RemoteReader` asks for any number of slices in one request, and receives the frames of the answer straight
into the arrays that it returns. `CachedReader` puts the disk cache in front of it.
"""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from urllib3 import BaseHTTPResponse

from weightsvc._base.errors import CorruptionError
from weightsvc._base.limits import MIB
from weightsvc._base.threads import batches, run_on_threads
from weightsvc._checkpoint.dtypes import STRING, Array, byte_view, strings_from_bytes, to_bytes
from weightsvc._checkpoint.reader import Entry, Request
from weightsvc._checkpoint.selection import size_of, split
from weightsvc._io.http import BrokenAnswerError
from weightsvc._registry import protocol
from weightsvc._registry.chunking import digest_of
from weightsvc._registry.client.cache import Cache
from weightsvc._registry.client.transport import Transport, error_from_problem
from weightsvc._registry.manifest import Manifest
from weightsvc._registry.patches import MAX_PATCHED_BYTES, Change
from weightsvc._registry.reading import ChunkRead, ManifestReader, is_run_of_rows, plan_chunk_reads

# A read of more than _MIN_REQUEST_BYTES is spread over the connections, since one thread cannot take in all
# that a server sends. No request exceeds _MAX_REQUEST_BYTES, since a broken connection repeats all of it.
_CONNECTIONS = 2
_MIN_REQUEST_BYTES, _MAX_REQUEST_BYTES = 32 * MIB, 512 * MIB
# The most positions of one axis that a slice lists one by one.
_MAX_LISTED_POSITIONS = 500_000
_MAX_STRING_FRAME_BYTES = 1024 * MIB
# How much is written to the disk cache at once. Other processes wait meanwhile.
_CACHE_WRITE_BYTES = 64 * MIB


class _Slice(NamedTuple):
    """One item of a batch read."""

    # The JSON that asks for it.
    encoded: bytes
    entry: Entry
    # The flat part of a result that it fills.
    out: Array


class _StoredChecksumError(Exception):
    """A chunk that the server sent unread fails its checksum: it is damaged, or changed on its way."""


class RemoteReader(ManifestReader):
    def __init__(self, label: str, manifest: Manifest, transport: Transport, version_path: str) -> None:
        super().__init__(label, manifest)
        self.sources = (label,)
        self._http = transport
        self._version_path = version_path

    def fill(self, wanted: Sequence[tuple[Request, Array]]) -> None:
        total = sum(out.nbytes for _, out in wanted)
        request_bytes = min(max(-(-total // _CONNECTIONS), _MIN_REQUEST_BYTES), _MAX_REQUEST_BYTES)
        slices: list[_Slice] = []
        # A strided array cannot be received in place, so it is filled from a contiguous one.
        copies = []
        for request, out in wanted:
            target = out
            if not out.flags.c_contiguous:
                target = np.empty(out.shape, out.dtype)
                copies.append((target, out))
            slices += _slices_of(request, target, request_bytes)
        run_on_threads(self._fetch, list(_group_into_requests(slices, request_bytes)), _CONNECTIONS)
        for target, out in copies:
            out[...] = target

    def patches_for(self, changes: Sequence[Change]) -> list[bytes | None]:
        patches: list[bytes | None] = []
        for start in range(0, len(changes), protocol.MAX_PATCH_ITEMS):
            patches += self._fetch_patches(changes[start : start + protocol.MAX_PATCH_ITEMS])
        return patches

    def _fetch(self, slices: Sequence[_Slice]) -> None:
        try:
            self._request_frames(slices, unread=True)
        except _StoredChecksumError:
            # When the server reads the bytes itself, it can tell damage from a fault on the way.
            self._request_frames(slices, unread=False)

    def _request_frames(self, slices: Sequence[_Slice], *, unread: bool) -> None:
        def receive(response: BaseHTTPResponse) -> None:
            answer = _Answer(response)
            for _, entry, out in slices:
                filled = 0
                while filled < len(out):
                    filled += _receive_frame(answer, entry, out[filled:], may_be_unread=unread)
            answer.finish(protocol.PADDING_BYTES)

        reads = b",".join(each.encoded for each in slices)
        body = b'{"unread":%b,"reads":[%b]}' % (json.dumps(unread).encode(), reads)
        self._http.send("POST", f"{self._version_path}/read", receive, None, [body], protocol.JSON_TYPE)

    def _fetch_patches(self, changes: Sequence[Change]) -> list[bytes | None]:
        def receive(response: BaseHTTPResponse) -> list[bytes | None]:
            answer, patches = _Answer(response), []
            for _ in changes:
                [size] = protocol.PATCH_HEADER.unpack(answer.read(protocol.PATCH_HEADER.size))
                if size > MAX_PATCHED_BYTES:
                    raise BrokenAnswerError("a patch has the wrong size")
                patches.append(bytes(answer.read(size)) or None)
            answer.finish(0)
            return patches

        listed = [
            {"base": change.base.hex(), "digest": change.digest.hex(), "row_bytes": change.row_bytes}
            for change in changes
        ]
        return self._http.post_json(f"{self._version_path}/patches", {"changes": listed}, receive)


def _slices_of(request: Request, result: Array, max_bytes: int) -> Iterator[_Slice]:
    """Cut a request so that neither an answer, nor the positions that ask for it, grow too long."""
    if not result.size:
        return
    entry, selection = request
    max_elements, row_elements = max_bytes // entry.itemsize, 1
    for positions in reversed(selection):
        if not isinstance(positions, range) and len(positions) > _MAX_LISTED_POSITIONS:
            max_elements = min(max_elements, row_elements * _MAX_LISTED_POSITIONS)
        row_elements *= len(positions)
    rest = result.reshape(-1)
    for cut in split(selection, max_elements):
        read = {"name": entry.name, "selection": protocol.encode_selection(cut)}
        yield _Slice(json.dumps(read, separators=(",", ":")).encode(), entry, rest[: size_of(cut)])
        rest = rest[size_of(cut) :]


def _group_into_requests(slices: Iterable[_Slice], answer_bytes: int) -> Iterator[list[_Slice]]:
    """Group slices within the server's limits. A request takes no more once its answer has `answer_bytes`."""
    batch: list[_Slice] = []
    asked = answered = 0
    for each in slices:
        is_too_long = asked + len(each.encoded) > protocol.MAX_JSON_BODY_BYTES // 2
        if batch and (is_too_long or answered >= answer_bytes or len(batch) == protocol.MAX_BATCH_ITEMS):
            yield batch
            batch = []
            asked = answered = 0
        batch.append(each)
        asked += len(each.encoded)
        answered += each.out.nbytes
    if batch:
        yield batch


class _Answer:
    """The body of an answer, received with no copy.

    urllib3's `readinto` goes through a copy, so this reads from the standard library's response within it. No
    other code touches urllib3's private state. So pyproject.toml allows no release newer than CI's.
    """

    def __init__(self, response: BaseHTTPResponse) -> None:
        self._response = response
        self._body: Any = response
        # If a proxy has compressed the answer, urllib3 must decode it.
        if "Content-Encoding" not in response.headers:
            self._body = response._original_response  # type: ignore[attr-defined]

    def read(self, size: int) -> memoryview:
        return self.read_into(memoryview(bytearray(size)))

    def read_into(self, buffer: memoryview) -> memoryview:
        filled = 0
        while filled < len(buffer):
            count = self._body.readinto(buffer[filled:])
            if not count:
                raise BrokenAnswerError("the answer ended early")
            filled += count
        return buffer

    def finish(self, padding: int) -> None:
        """Read to the very end, or the next request on this connection would get the rest as its answer."""
        if len(self._body.read(padding + 1)) > padding:
            raise BrokenAnswerError("the answer is longer than what was asked for")
        # urllib3 has not seen the bytes go by. Unless it is told, it closes the connection.
        self._response.length_remaining = 0


def _receive_frame(answer: _Answer, entry: Entry, out: Array, *, may_be_unread: bool) -> int:
    """Fill the start of `out` from the next frame, verify it, and return how many elements that was."""
    count, size, checksum, seed = protocol.FRAME_HEADER.unpack(answer.read(protocol.FRAME_HEADER.size))
    if count == protocol.PROBLEM_FRAME:
        error = error_from_problem(bytes(answer.read(min(size, protocol.PADDING_BYTES))))
        raise error or BrokenAnswerError("a frame is garbled")
    is_strings = entry.dtype == STRING
    has_right_size = size <= _MAX_STRING_FRAME_BYTES if is_strings else size == count * out.itemsize
    if not (has_right_size and 0 < count <= len(out)):
        raise BrokenAnswerError(f"a frame of {entry.name!r} has the wrong size")
    data = answer.read(size) if is_strings else answer.read_into(byte_view(out[:count]))
    if protocol.checksum(data, seed) != checksum:
        # Only a stored checksum has a seed.
        if seed and may_be_unread:
            raise _StoredChecksumError
        raise BrokenAnswerError(f"the bytes of {entry.name!r} changed on their way")
    if is_strings:
        out[:count] = strings_from_bytes(data, (count,))
    return int(count)


class CachedReader(ManifestReader):
    """Keeps whole variables and consecutive rows in the disk cache, by chunk. Other reads pass it by."""

    def __init__(self, remote: RemoteReader, cache: Cache, server: str) -> None:
        super().__init__(remote.label, remote.manifest)
        self.sources = remote.sources
        self._remote = remote
        self._cache = cache
        self._server = server

    def fill(self, wanted: Sequence[tuple[Request, Array]]) -> None:
        reads: list[ChunkRead] = []
        uncached = []
        for request, result in wanted:
            if is_run_of_rows(request):
                reads += plan_chunk_reads(self.manifest, request, result)
            else:
                uncached.append((request, result))
        absent = self._fill_from_cache(reads)
        self._remote.fill(uncached + [(Request(r.entry, r.within_variable), r.out) for r in absent])
        for batch in batches(absent, lambda read: read.out.size * read.entry.itemsize, _CACHE_WRITE_BYTES):
            self._cache.put([self._cache_item(read) for read in batch])

    def patches_for(self, changes: Sequence[Change]) -> list[bytes | None]:
        return self._remote.patches_for(changes)

    def _fill_from_cache(self, reads: Sequence[ChunkRead]) -> list[ChunkRead]:
        """Fill the reads that the cache has, and return the others."""
        if not reads:
            return []
        absent = dict(enumerate(reads))
        for position, data in self._cache.get([self._key(read) for read in reads]):
            read = absent.pop(position)
            if read.entry.dtype == STRING:
                read.out[...] = strings_from_bytes(data, read.out.shape)
            else:
                read.out[...] = np.frombuffer(data, read.out.dtype).reshape(read.out.shape)
        return list(absent.values())

    def _key(self, read: ChunkRead) -> bytes:
        if read.out.shape == read.chunk_shape:
            return read.digest
        # Part of a chunk cannot be checked against its digest, so it is kept apart for each server.
        part = self._server, read.entry.dtype, read.chunk_shape, read.within_chunk
        return read.digest + repr(part).encode()

    def _cache_item(self, read: ChunkRead) -> tuple[bytes, memoryview]:
        """Return the key and the bytes to keep. A whole chunk is checked against its digest first."""
        key, data = self._key(read), to_bytes(read.out)
        if key == read.digest and digest_of(data) != key:
            raise CorruptionError(
                f"What the server sent for {read.entry.name!r} in {self.label} does not match its digest."
            )
        return key, data
