"""Folder and File for places behind a URL, read in few round trips.

Each kind of place implements two small interfaces: a `Host` finds and lists files, and `RemoteBytes` fetches
ranges of one. `folder_on` builds a Folder on them, which asks for each name once and serves small reads from
a cache of blocks. A place's errors give only the cause, and this module adds what was being done.
"""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterator

import numpy as np
from cachetools import LRUCache

from weightsvc._base.errors import AccessError, CorruptionError, UnauthenticatedError, WeightsvcError
from weightsvc._base.limits import MIB
from weightsvc._base.threads import ProcessLock
from weightsvc._checkpoint.dtypes import Array
from weightsvc._io.files import File, Folder, OpenFile, describe_read

# A path, split at its slashes.
Segments = tuple[str, ...]

# Fetching this much takes hardly longer than fetching a byte.
BLOCK_BYTES = 64 * 1024
_CACHE_BYTES = 64 * MIB
# A read of this size pays for its round trip, and would only push other blocks out of the cache.
_MIN_UNCACHED_BYTES = 2 * MIB
# Longer reads are split, because a request that breaks off is repeated whole.
_MAX_REQUEST_BYTES = 32 * MIB
_MAX_READ_AHEAD_BYTES = 8 * MIB


class RemoteBytes(ABC):
    """One version of a file's bytes. It can be pickled, and works after a fork."""

    size: int
    # The file's first block, if that came in the same answer as the size.
    first_block = b""
    # Whether the bytes lie on this machine's disk, where caching gains nothing.
    is_local = False

    @abstractmethod
    def fetch(self, offset: int, buffer: Array) -> None:
        """Fill a flat uint8 array from within the file, or raise `file_changed()`."""

    def check_unchanged(self) -> None:
        """Ask the host again, and raise `file_changed()` if it has another version now."""
        if self.size:
            self.fetch(0, np.empty(1, np.uint8))


class Host(ABC):
    """A web server, a bucket or a repository, for the length of one `open`."""

    # Without listings, any name may be a folder.
    can_list = True
    # S3 refuses a name that is absent, unless the caller may also list the bucket.
    refuses_absent_names = True

    @abstractmethod
    def find(self, path: Segments) -> RemoteBytes | None:
        """Return a file's present version, or None if there is no such file."""

    @abstractmethod
    def names(self, path: Segments) -> list[str]:
        """Return what a folder holds directly, or nothing if there is no such folder."""

    @abstractmethod
    def label(self, path: Segments) -> str:
        """Return the URL that messages show for a path. It has no secret in it."""

    def url(self, path: Segments) -> str | None:
        """Return the URL by which other libraries can read a folder, if they can."""
        return None

    def not_fetched(self, path: Segments) -> list[str]:
        """Return the paths in a folder that cannot be found because only a partial copy is at hand."""
        return []


def file_changed() -> CorruptionError:
    return CorruptionError("the file has changed since it was opened. Open it again.")


@contextlib.contextmanager
def explained(doing: str) -> Iterator[None]:
    """Put "Cannot `doing`:" before the message of an error of ours, and keep its type."""
    try:
        yield
    except WeightsvcError as error:
        raise type(error)(f"Cannot {doing}: {error}") from None


def folder_on(host: Host, path: Segments) -> Folder:
    return _RemoteFolder(_HostCache(host), path)


class _HostCache:
    """What a host has answered during one `open`, which all of its folders share.

    Each name is asked for once, so it stays the same file however often a format looks for it.
    """

    def __init__(self, host: Host) -> None:
        self.host = host
        self.blocks = _BlockCache()
        self._files: dict[Segments, RemoteBytes | None] = {}
        self._names: dict[Segments, list[str]] = {}

    def find(self, path: Segments) -> RemoteBytes | None:
        if path not in self._files:
            with explained(f"open {self.host.label(path)}"):
                self._files.setdefault(path, self.host.find(path))
        return self._files[path]

    def names(self, path: Segments) -> list[str]:
        if path not in self._names:
            with explained(f"list {self.host.label(path)}"):
                self._names.setdefault(path, sorted(set(self.host.names(path))))
        return self._names[path]

    def paths_found(self) -> list[Segments]:
        return [path for path, content in self._files.items() if content]


class _RemoteFolder(Folder):
    """`file` and `folder` raise if the host fails, since taking a failure for absence could lose a shard."""

    def __init__(self, cache: _HostCache, path: Segments) -> None:
        self._cache = cache
        self._host = cache.host
        self._path = path
        self.can_list = cache.host.can_list

    def names(self) -> list[str]:
        return list(self._cache.names(self._path))

    def open(self, name: str) -> File | Folder | None:
        if file := self._file(name):
            return file
        return self._folder(name) if self._host.can_list else None

    def file(self, name: str) -> File | None:
        try:
            return self._file(name)
        except UnauthenticatedError:
            raise
        except AccessError:
            if self._host.refuses_absent_names:
                return None
            raise

    def folder(self, name: str) -> Folder | None:
        try:
            return self._folder(name)
        except AccessError:
            # The folder may not be listed, but its files may still be read by name.
            return _RemoteFolder(self._cache, self._path_of(name) or ())

    def label_of(self, name: str) -> str:
        return self._host.label((*self._path, *_segments(name)))

    def parent(self) -> Folder | None:
        return _RemoteFolder(self._cache, self._path[:-1]) if self._path else None

    def url(self) -> str | None:
        return self._host.url(self._path)

    def not_fetched(self) -> list[str]:
        return self._host.not_fetched(self._path)

    def files_found(self) -> list[File]:
        if self.can_list:
            return []
        return [file for path in self._cache.paths_found() if (file := self._file_at(path))]

    def __str__(self) -> str:
        return self._host.label(self._path)

    def _file(self, name: str) -> File | None:
        path = self._path_of(name)
        return self._file_at(path) if path else None

    def _file_at(self, path: Segments) -> File | None:
        content = self._cache.find(path)
        if content is None:
            return None
        return _RemoteFile(_RemoteFolder(self._cache, path[:-1]), path[-1], content, self._cache.blocks)

    def _folder(self, name: str) -> Folder | None:
        path = self._path_of(name)
        if path is None or (self._host.can_list and not self._cache.names(path)):
            return None
        return _RemoteFolder(self._cache, path)

    def _path_of(self, name: str) -> Segments | None:
        """Return the path of a name in this folder, or None if the name leads out of it or holds a NUL."""
        segments = _segments(name)
        if ".." in segments or "\0" in name:
            return None
        return (*self._path, *segments)


def _segments(name: str) -> list[str]:
    return [segment for segment in name.split("/") if segment not in ("", ".")]


class _RemoteFile(File):
    def __init__(self, folder: Folder, name: str, content: RemoteBytes, blocks: "_BlockCache") -> None:
        super().__init__(folder, name, content.size)
        self._content = content
        self._blocks = blocks

    @contextlib.contextmanager
    def reading(self, variable: str | None = None) -> Iterator[OpenFile]:
        yield _OpenRemoteFile(self._content, self._blocks, describe_read(self, variable))

    def check_unchanged(self) -> None:
        with explained(f"read {self}"):
            self._content.check_unchanged()


class _OpenRemoteFile(OpenFile):
    def __init__(self, content: RemoteBytes, blocks: "_BlockCache", doing: str) -> None:
        self._content = content
        self._blocks = blocks
        self.size = content.size
        self.doing = doing
        # The range that the latest reads have covered with no gap.
        self._sequence_start = self._sequence_end = 0

    def read_into(self, offset: int, buffer: Array) -> None:
        if not buffer.size:
            return
        end = offset + buffer.size
        if offset < 0 or end > self.size:
            raise CorruptionError(f"Cannot {self.doing}: the file ends before byte {end}.")
        if not self._sequence_start <= offset <= self._sequence_end:
            self._sequence_start = offset
        self._sequence_end = end
        # Checksums and inflaters read on in small steps. Reading ahead by a quarter of what they have read
        # saves round trips, and wastes at most that quarter when they stop.
        ahead = min(max(offset - self._sequence_start, 0) // 4, _MAX_READ_AHEAD_BYTES)
        with explained(self.doing):
            self._blocks.read_into(self._content, offset, buffer, ahead)


class _BlockCache:
    """The blocks that one checkpoint's files have used last.

    Formats make many small reads, each of which would otherwise be a round trip. A pickled cache is empty.
    """

    def __init__(self) -> None:
        self._blocks: LRUCache[tuple[RemoteBytes, int], bytes] = LRUCache(_CACHE_BYTES // BLOCK_BYTES)
        self._lock = ProcessLock()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _BlockCache, ()

    def read_into(self, content: RemoteBytes, offset: int, buffer: Array, ahead: int) -> None:
        """Fill `buffer` from `offset` on. If its last block is fetched, `ahead` more bytes come with it."""
        if content.is_local or buffer.size >= _MIN_UNCACHED_BYTES:
            for at in range(0, buffer.size, _MAX_REQUEST_BYTES):
                content.fetch(offset + at, buffer[at : at + _MAX_REQUEST_BYTES])
            return
        numbers = range(offset // BLOCK_BYTES, (offset + buffer.size - 1) // BLOCK_BYTES + 1)
        blocks = self._cached(content, numbers)
        if missing := [number for number in numbers if number not in blocks]:
            last = missing[-1]
            if last == numbers[-1]:
                last += ahead // BLOCK_BYTES
            blocks |= self._fetch(content, missing[0], last)
        joined = b"".join(blocks[number] for number in numbers)
        buffer[:] = np.frombuffer(joined, np.uint8, buffer.size, offset % BLOCK_BYTES)

    def _cached(self, content: RemoteBytes, numbers: range) -> dict[int, bytes]:
        blocks = {0: content.first_block} if content.first_block else {}
        with self._lock:
            for number in numbers:
                if block := self._blocks.get((content, number)):
                    blocks[number] = block
        return blocks

    def _fetch(self, content: RemoteBytes, first: int, last: int) -> dict[int, bytes]:
        """Fetch and keep the blocks from `first` to `last`, or to the file's end, in one request."""
        start = first * BLOCK_BYTES
        data = np.empty(min((last + 1) * BLOCK_BYTES, content.size) - start, np.uint8)
        content.fetch(start, data)
        blocks = {}
        for number, at in enumerate(range(0, data.size, BLOCK_BYTES), first):
            blocks[number] = data[at : at + BLOCK_BYTES].tobytes()
        with self._lock:
            for number, block in blocks.items():
                self._blocks[content, number] = block
        return blocks
