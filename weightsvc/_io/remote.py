"""What a kind of place implements. Its errors give only the cause, and the caller says what was tried."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterator

import numpy as np
from cachetools import LRUCache

from weightsvc._base.errors import AccessError, CorruptionError, UnauthenticatedError, WeightsvcError
from weightsvc._base.limits import MIB
from weightsvc._base.threads import ProcessLock
from weightsvc._checkpoint.dtypes import Array
from weightsvc._io.files import File, Folder, OpenFile

Segments = tuple[str, ...]

# Fetching this much takes hardly longer than fetching a byte.
BLOCK_BYTES = 64 * 1024


class Blob(ABC):
    """One version of a file's bytes. It can be pickled, and works after a fork."""

    size: int
    # Its first block, if that came with the size.
    head = b""
    # Whether it lies on this machine's disk, where caching gains nothing.
    is_local = False

    @abstractmethod
    def fetch(self, offset: int, buffer: Array) -> None:
        """Fill a flat uint8 array from within the file, or raise `changed()`."""


class Host(ABC):
    """A server, a bucket or a repository, for the length of one `open`."""

    # Without listings, any name may be a folder.
    can_list = True
    # S3 refuses a name that is absent, unless the caller may also list the bucket.
    refuses_absent_names = True

    @abstractmethod
    def blob(self, path: Segments) -> Blob | None:
        """Return None if there is no such file."""

    @abstractmethod
    def names(self, path: Segments) -> list[str]:
        """Return what a folder holds directly, or nothing if there is no such folder."""

    @abstractmethod
    def label(self, path: Segments) -> str:
        """Return its URL, with no secret in it."""

    def url(self, path: Segments) -> str | None:
        """Return the URL by which other libraries can read a folder."""
        return None


def changed() -> CorruptionError:
    return CorruptionError("the file has changed since it was opened. Open it again.")


@contextlib.contextmanager
def explained(doing: str) -> Iterator[None]:
    try:
        yield
    except WeightsvcError as error:
        raise type(error)(f"Cannot {doing}: {error}") from None


# Formats make many small reads, and each would be a round trip. So files are fetched in blocks.


_CACHE_BYTES = 64 * MIB
# A read of this size pays for its round trip, and would only push others out of the cache.
_DIRECT_BYTES = 2 * MIB
# A request that breaks is repeated whole.
_REQUEST_BYTES = 32 * MIB


class Blocks:
    """The blocks that one checkpoint's files have used last."""

    def __init__(self) -> None:
        self._cache: LRUCache[tuple[Blob, int], bytes] = LRUCache(_CACHE_BYTES // BLOCK_BYTES)
        self._lock = ProcessLock()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Blocks, ()

    def read_into(self, blob: Blob, offset: int, buffer: Array, ahead: int) -> None:
        """If anything must be fetched, `ahead` more bytes come with it."""
        if blob.is_local or buffer.size >= _DIRECT_BYTES:
            for at in range(0, buffer.size, _REQUEST_BYTES):
                blob.fetch(offset + at, buffer[at : at + _REQUEST_BYTES])
            return
        end = offset + buffer.size
        numbers = range(offset // BLOCK_BYTES, -(-end // BLOCK_BYTES))
        with self._lock:
            held = {number: self._cache.get((blob, number)) for number in numbers}
        if 0 in held and blob.head:
            held[0] = blob.head
        if missing := [number for number, block in held.items() if block is None]:
            last = missing[-1] + (ahead // BLOCK_BYTES if missing[-1] == numbers[-1] else 0)
            held |= self._fetch(blob, missing[0], last)
        joined = np.frombuffer(b"".join(held[number] or b"" for number in numbers), np.uint8)
        buffer[:] = joined[offset % BLOCK_BYTES :][: buffer.size]

    def _fetch(self, blob: Blob, first: int, last: int) -> dict[int, bytes]:
        start = first * BLOCK_BYTES
        data = np.empty(min((last + 1) * BLOCK_BYTES, blob.size) - start, np.uint8)
        blob.fetch(start, data)
        blocks = {
            first + at // BLOCK_BYTES: data[at : at + BLOCK_BYTES].tobytes()
            for at in range(0, data.size, BLOCK_BYTES)
        }
        with self._lock:
            self._cache.update(((blob, number), block) for number, block in blocks.items())
        return blocks


# Folder and File over a Host, in few round trips.


_MAX_READ_AHEAD_BYTES = 8 * MIB


class _Seen:
    """Each name is asked for once, so it stays the same file however often a format looks for it."""

    def __init__(self, host: Host) -> None:
        self.host, self.blocks = host, Blocks()
        self._blobs: dict[Segments, Blob | None] = {}
        self._names: dict[Segments, list[str]] = {}

    def blob(self, path: Segments) -> Blob | None:
        if path not in self._blobs:
            with explained(f"open {self.host.label(path)}"):
                self._blobs.setdefault(path, self.host.blob(path))
        return self._blobs[path]

    def names(self, path: Segments) -> list[str]:
        if path not in self._names:
            with explained(f"list {self.host.label(path)}"):
                self._names.setdefault(path, sorted(set(self.host.names(path))))
        return self._names[path]


def folder_on(host: Host, path: Segments) -> "RemoteFolder":
    return RemoteFolder(_Seen(host), path)


class RemoteFolder(Folder):
    """`file` and `folder` raise if the host fails: to take that for absence could lose a shard."""

    def __init__(self, seen: _Seen, path: Segments) -> None:
        self._seen, self._host, self._path = seen, seen.host, path

    def names(self) -> list[str]:
        return list(self._seen.names(self._path))

    def open(self, name: str) -> File | Folder | None:
        return self._file(name) or (self._folder(name) if self._host.can_list else None)

    def file(self, name: str) -> File | None:
        try:
            return self._file(name)
        except AccessError as error:
            if isinstance(error, UnauthenticatedError) or not self._host.refuses_absent_names:
                raise
            return None

    def folder(self, name: str) -> Folder | None:
        try:
            return self._folder(name)
        except AccessError:
            # It cannot be listed, but its files may still be read by name.
            return RemoteFolder(self._seen, self._path_of(name) or ())

    def label_of(self, name: str) -> str:
        return self._host.label((*self._path, *_segments(name)))

    def parent(self) -> Folder | None:
        return RemoteFolder(self._seen, self._path[:-1]) if self._path else None

    def url(self) -> str | None:
        return self._host.url(self._path)

    def __str__(self) -> str:
        return self._host.label(self._path)

    def _file(self, name: str) -> File | None:
        path = self._path_of(name)
        if not path or (blob := self._seen.blob(path)) is None:
            return None
        return _RemoteFile(RemoteFolder(self._seen, path[:-1]), path[-1], blob, self._seen.blocks)

    def _folder(self, name: str) -> Folder | None:
        path = self._path_of(name)
        if path is None or (self._host.can_list and not self._seen.names(path)):
            return None
        return RemoteFolder(self._seen, path)

    def _path_of(self, name: str) -> Segments | None:
        segments = _segments(name)
        return None if ".." in segments or "\0" in name else (*self._path, *segments)


def _segments(name: str) -> list[str]:
    return [segment for segment in name.split("/") if segment not in ("", ".")]


class _RemoteFile(File):
    def __init__(self, folder: Folder, name: str, blob: Blob, blocks: Blocks) -> None:
        super().__init__(folder, name, blob.size)
        self._blob, self._blocks = blob, blocks

    @contextlib.contextmanager
    def reading(self, variable: str | None = None) -> Iterator[OpenFile]:
        doing = f"read {self}" if variable is None else f"read {variable!r} from {self}"
        yield _OpenRemoteFile(self._blob, self._blocks, doing)

    def peek(self, offset: int, size: int) -> bytes:
        buffer = np.empty(max(min(size, self.size - offset), 0), np.uint8)
        with self.reading() as file:
            file.read_into(offset, buffer)
        return buffer.tobytes()


class _OpenRemoteFile(OpenFile):
    def __init__(self, blob: Blob, blocks: Blocks, doing: str) -> None:
        self._blob, self._blocks, self.size, self.doing = blob, blocks, blob.size, doing
        # The stretch that has been read in order.
        self._start = self._end = 0

    def read_into(self, offset: int, buffer: Array) -> None:
        if not buffer.size:
            return
        if offset < 0 or offset + buffer.size > self.size:
            raise CorruptionError(f"Cannot {self.doing}: the file ends before byte {offset + buffer.size}.")
        if not self._start <= offset <= self._end:
            self._start = offset
        self._end = offset + buffer.size
        # Checksums and inflaters go on in small steps. This wastes at most a quarter when they stop.
        ahead = min(max(offset - self._start, 0) // 4, _MAX_READ_AHEAD_BYTES)
        with explained(self.doing):
            self._blocks.read_into(self._blob, offset, buffer, ahead)
