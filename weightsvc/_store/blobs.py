"""Blob storage: named, immutable byte strings."""

import contextlib
import errno
import os
import secrets
import stat
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Protocol, TypeVar

from weightsvc._base.errors import CorruptionError, from_os_error
from weightsvc._base.threads import MAX_THREADS, run_all, run_on_threads
from weightsvc._io.local import can_read_at_once, read_at, sync

T = TypeVar("T")
# An offset in a blob, and the buffer to fill from there.
ByteRange = tuple[int, memoryview]

_WRITE_BUFFER_BYTES = 256 * 1024
# Takes the sums and the padding between two chunks. Nothing reads it.
_GAP = memoryview(bytearray(1024))
# The system takes 1,024.
_BUFFERS_PER_READ = 1000


class Blobs(Protocol):
    """A blob that is absent raises NotFoundError, and one that is too short CorruptionError."""

    label: str
    # Whether asking for a blob costs next to nothing.
    is_local: bool

    def put(self, key: str, pieces: Iterable[bytes | memoryview]) -> None:
        """Write a blob whole or not at all. Once this returns, it survives a power cut."""

    def create(self, key: str, data: bytes) -> None:
        """The same, but a blob that exists is left as it is. Reading it back tells whose it is."""

    def get(self, key: str) -> bytes: ...

    def read_into(self, key: str, ranges: Sequence[ByteRange]) -> None: ...

    def sizes(self, folder: str) -> dict[str, int]:
        """List a folder's blobs, those that are half written too."""

    def delete(self, key: str) -> None:
        """Deleting what is absent is no error."""


def run_on(blobs: Blobs, work: Callable[[T], None], jobs: Sequence[T], total_bytes: int) -> None:
    """Jobs on remote storage mostly wait, so more of them run at once than there are cores."""
    if blobs.is_local:
        run_all(work, jobs, total_bytes)
    else:
        run_on_threads(work, jobs, MAX_THREADS)


class DirectoryBlobs:
    is_local = True

    def __init__(self, root: Path) -> None:
        self._root = root
        self.label = str(root)

    def put(self, key: str, pieces: Iterable[bytes | memoryview]) -> None:
        self._write(key, pieces, Path.replace)

    def create(self, key: str, data: bytes) -> None:
        self._write(key, [data], _link)

    def _write(
        self, key: str, pieces: Iterable[bytes | memoryview], name: Callable[[Path, Path], object]
    ) -> None:
        path = self._root / key
        partial = path.with_name(f"{path.name}.{secrets.token_hex(4)}.partial")
        with _explained("write", path):
            make_directory(path.parent)
            try:
                with partial.open("xb", _WRITE_BUFFER_BYTES) as file:
                    share_with_group(partial)
                    file.writelines(pieces)
                    file.flush()
                    sync(file.fileno())
                name(partial, path)
            finally:
                partial.unlink(missing_ok=True)
            _sync_directory(path.parent)

    def get(self, key: str) -> bytes:
        path = self._root / key
        with _explained("read", path):
            return path.read_bytes()

    def read_into(self, key: str, ranges: Sequence[ByteRange]) -> None:
        # Plain reads, because a mapped file that is cut short or unreadable kills the process.
        path = f"{self._root}/{key}"
        with _explained("read", path):
            descriptor = os.open(path, os.O_RDONLY)
            try:
                for start, end, buffers in _runs(ranges):
                    if (
                        not can_read_at_once(end - start)
                        or os.preadv(descriptor, buffers, start) < end - start
                    ):
                        _read_in_turn(descriptor, buffers, start, path)
            finally:
                os.close(descriptor)

    def sizes(self, folder: str) -> dict[str, int]:
        sizes = {}
        with _explained("list", self._root / folder):
            for entry in os.scandir(self._root / folder) if (self._root / folder).exists() else ():
                with contextlib.suppress(FileNotFoundError):
                    sizes[f"{folder}/{entry.name}"] = entry.stat().st_size
        return sizes

    def delete(self, key: str) -> None:
        with _explained("delete", self._root / key):
            (self._root / key).unlink(missing_ok=True)


def _runs(ranges: Sequence[ByteRange]) -> Iterator[tuple[int, int, list[memoryview]]]:
    """Join ranges that nearly touch, since each call has to win the interpreter back from other threads."""
    start = end = 0
    buffers: list[memoryview] = []
    for offset, buffer in ranges:
        if not (buffers and 0 <= offset - end <= len(_GAP) and len(buffers) < _BUFFERS_PER_READ):
            if buffers:
                yield start, end, buffers
            start, buffers = offset, []
        elif offset > end:
            buffers.append(_GAP[: offset - end])
        buffers.append(buffer)
        end = offset + len(buffer)
    if buffers:
        yield start, end, buffers


def _read_in_turn(descriptor: int, buffers: Sequence[memoryview], offset: int, path: str) -> None:
    for buffer in buffers:
        while (count := read_at(descriptor, buffer, offset)) < len(buffer):
            if count == 0:
                raise CorruptionError(f"{path} ends before byte {offset + len(buffer)}.")
            offset, buffer = offset + count, buffer[count:]
        offset += count


def make_directory(path: Path) -> None:
    """Create a directory and its parents, durably."""
    if not path.is_dir():
        make_directory(path.parent)
        path.mkdir(exist_ok=True)
        share_with_group(path)
        _sync_directory(path.parent)


def share_with_group(path: Path) -> None:
    """What is made in a directory that its group may write is the group's too, whatever the umask."""
    around = path.parent.stat()
    # Not in /tmp and the like, which are everybody's.
    if around.st_mode & stat.S_IWGRP and not around.st_mode & stat.S_ISVTX:
        mode = path.stat().st_mode
        with contextlib.suppress(OSError):
            os.chown(path, -1, around.st_gid)
            path.chmod(mode | (stat.S_IRWXG if stat.S_ISDIR(mode) else stat.S_IRGRP | stat.S_IWGRP))


def _link(partial: Path, path: Path) -> None:
    try:
        os.link(partial, path)
    except OSError as error:
        if error.errno not in (errno.EEXIST, errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
            raise
        # Without hard links, only the catalog's lock keeps two writers apart.
        if not path.exists():
            partial.replace(path)


def _sync_directory(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        sync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _explained(verb: str, path: Path | str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise from_os_error(error, f"{verb} {path}") from error
