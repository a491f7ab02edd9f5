"""Blob storage: immutable byte strings under keys such as "packs/NAME".

`Blobs` is what the store asks of a storage. `DirectoryBlobs` keeps each blob in a file, and `s3.S3Blobs` in
an object.
"""

import contextlib
import errno
import os
import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Protocol, TypeVar

from weightsvc._base.errors import CorruptionError, DiskFullError, NotFoundError, from_os_error
from weightsvc._base.threads import MAX_THREADS, run_all, run_on_threads
from weightsvc._io.local import can_read_at_once, read_at, sync
from weightsvc._store.directories import (
    keep_default_private,
    make_directory,
    share_with_group,
    sync_directory,
)

T = TypeVar("T")
# An offset in a blob, and the buffer to fill from there.
ByteRange = tuple[int, memoryview]

# Follows a sentence about a registry's disk that is full.
FULL_DISK_ADVICE = (
    "Make room on that disk, for example with `weightsvc rm` and then `weightsvc gc --grace 0`."
)

_WRITE_BUFFER_BYTES = 256 * 1024
# Receives the bytes between two ranges that are read in one call. Nothing looks at them.
_GAP = memoryview(bytearray(1024))
# `preadv` takes at most 1,024 buffers.
_BUFFERS_PER_READ = 1000
_PARTIAL_SUFFIX = ".partial"
_NO_HARD_LINKS = {errno.EPERM, errno.EACCES, errno.EMLINK, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS}
_CREATE_ATTEMPTS = 10
_FIRST_PAUSE_SECONDS = 0.005


class Blobs(Protocol):
    """A storage. Reading an absent blob raises NotFoundError, and reading past its end CorruptionError."""

    # The path or URL, for messages.
    label: str
    # Whether asking for a blob costs next to nothing.
    is_local: bool

    def put(self, key: str, pieces: Iterable[bytes | memoryview]) -> None:
        """Write a blob whole or not at all. Once this returns, it survives a power cut."""

    def create(self, key: str, data: bytes) -> None:
        """Like `put`, but leave a blob that exists as it is. Read it back to learn which write won."""

    def get(self, key: str) -> bytes: ...

    def read_into(self, key: str, ranges: Sequence[ByteRange]) -> None:
        """Fill the buffer of each range with the bytes at its offset."""

    def sizes(self, folder: str) -> dict[str, int]:
        """Return the size of each blob in a folder, by key. Half-written blobs are listed too."""

    def delete(self, key: str) -> None:
        """Delete a blob, if it exists."""


def run_on(blobs: Blobs, work: Callable[[T], None], jobs: Sequence[T], total_bytes: int) -> None:
    """Call `work` on each job, on as many threads as suit the storage.

    Jobs on remote storage mostly wait, so more of them run at once than there are cores.
    """
    if blobs.is_local:
        run_all(work, jobs, total_bytes)
    else:
        run_on_threads(work, jobs, MAX_THREADS)


class DirectoryBlobs:
    """Implements `Blobs` with a file for each blob."""

    is_local = True

    def __init__(self, root: Path) -> None:
        keep_default_private(root)
        self._root = root
        self.label = str(root)

    def put(self, key: str, pieces: Iterable[bytes | memoryview]) -> None:
        self._write(key, pieces, Path.replace)

    def create(self, key: str, data: bytes) -> None:
        # Another writer of this key may delete our temporary file. See `_rename_unless_taken`.
        for attempt in range(_CREATE_ATTEMPTS - 1):
            with contextlib.suppress(NotFoundError):
                return self._write(key, [data], _link)
            # Writers in lockstep would stop each other again and again.
            time.sleep(secrets.SystemRandom().uniform(0, _FIRST_PAUSE_SECONDS * 2**attempt))
        return self._write(key, [data], _link)

    def _write(
        self, key: str, pieces: Iterable[bytes | memoryview], give_name: Callable[[Path, Path], object]
    ) -> None:
        """Write and sync a temporary file, and only then let `give_name` give it the name of the blob."""
        path = self._root / key
        partial = path.with_name(f"{path.name}.{secrets.token_hex(4)}{_PARTIAL_SUFFIX}")
        with _explained("write", path):
            make_directory(path.parent, self._root)
            try:
                with partial.open("xb", _WRITE_BUFFER_BYTES) as file:
                    share_with_group(partial, self._root)
                    file.writelines(pieces)
                    file.flush()
                    sync(file.fileno())
                give_name(partial, path)
            finally:
                partial.unlink(missing_ok=True)
            sync_directory(path.parent)

    def get(self, key: str) -> bytes:
        path = self._root / key
        with _explained("read", path):
            return path.read_bytes()

    def read_into(self, key: str, ranges: Sequence[ByteRange]) -> None:
        # The file is not mapped, because a mapped file that is cut short or unreadable kills the process.
        path = f"{self._root}/{key}"
        with _explained("read", path):
            descriptor = os.open(path, os.O_RDONLY)
            try:
                for start, end, buffers in _runs(ranges):
                    size = end - start
                    if not can_read_at_once(size) or os.preadv(descriptor, buffers, start) < size:
                        _read_in_turn(descriptor, buffers, start, path)
            finally:
                os.close(descriptor)

    def sizes(self, folder: str) -> dict[str, int]:
        path = self._root / folder
        sizes = {}
        with _explained("list", path):
            if not path.exists():
                return {}
            for entry in os.scandir(path):
                # Another process may delete or rename the file meanwhile.
                with contextlib.suppress(FileNotFoundError):
                    sizes[f"{folder}/{entry.name}"] = entry.stat().st_size
        return sizes

    def delete(self, key: str) -> None:
        with _explained("delete", self._root / key):
            (self._root / key).unlink(missing_ok=True)


def _runs(ranges: Sequence[ByteRange]) -> Iterator[tuple[int, int, list[memoryview]]]:
    """Join ranges that nearly touch, and yield the start, the end and the buffers of each system call.

    Few calls are quicker, since after each one the thread has to get the interpreter's lock back.
    """
    start = end = 0
    buffers: list[memoryview] = []
    for offset, buffer in ranges:
        can_join = 0 < len(buffers) < _BUFFERS_PER_READ and 0 <= offset - end <= len(_GAP)
        if not can_join:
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
    """Fill the buffers one by one from `offset` on, however little each system call reads."""
    for buffer in buffers:
        while (count := read_at(descriptor, buffer, offset)) < len(buffer):
            if count == 0:
                raise CorruptionError(f"{path} ends before byte {offset + len(buffer)}.")
            offset, buffer = offset + count, buffer[count:]
        offset += count


def _link(partial: Path, path: Path) -> None:
    """Give the file `partial` the name `path`, unless that name is taken."""
    try:
        os.link(partial, path)
    except FileExistsError:
        pass
    except OSError as error:
        if error.errno not in _NO_HARD_LINKS:
            raise
        _rename_unless_taken(partial, path)


def _rename_unless_taken(partial: Path, path: Path) -> None:
    """Do what `_link` does, on a file system without hard links.

    A rename replaces its target, and a writer may stall for any time between its check and its rename. So
    each writer first deletes the temporary files of all others. Of two writers, the one that made its file
    later finds the other's: either renamed, which the check sees, or not yet, and then that rename fails.
    A crash leaves no lock behind.
    """
    for name in os.listdir(path.parent):  # noqa: PTH208 (a Path for each record would be slow)
        if name.startswith(f"{path.name}.") and name.endswith(_PARTIAL_SUFFIX) and name != partial.name:
            path.with_name(name).unlink(missing_ok=True)
    if not path.exists():
        partial.replace(path)


@contextlib.contextmanager
def _explained(verb: str, path: Path | str) -> Iterator[None]:
    """Turn an OSError into our error for it, which says what could not be done to which path."""
    try:
        yield
    except OSError as error:
        explained = from_os_error(error, f"{verb} {path}")
        if isinstance(explained, DiskFullError):
            explained = DiskFullError(f"{explained} {FULL_DISK_ADVICE}")
        raise explained from error
