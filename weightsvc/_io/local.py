"""Reading and writing the directories and files of this machine.

Another program may replace a file at any time, so `LocalFile` checks after each read that it is unchanged.
`Output` and `new_directory` write under a temporary name, so that a result appears whole or not at all.
"""

import contextlib
import errno
import fcntl
import os
import secrets
import shutil
import stat
import tempfile
import weakref
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path
from typing import IO, BinaryIO

from weightsvc._base.errors import CorruptionError, FormatError, from_os_error
from weightsvc._base.limits import MIB
from weightsvc._base.names import name_fault
from weightsvc._checkpoint.dtypes import Array
from weightsvc._io import hub_cache
from weightsvc._io.files import File, Folder, OpenFile, describe_read

# macOS refuses to read 2 GiB at once.
_MAX_READ_BYTES = 1 << 30
# A ref or a URL that is tried as a path may fail in any of these ways.
_NO_SUCH_PATH = frozenset({errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.EINVAL, errno.ELOOP})

_files_seen: ContextVar[list[Path] | None] = ContextVar("files_seen", default=None)


def can_read_at_once(size: int) -> bool:
    return size <= _MAX_READ_BYTES


def read_at(descriptor: int, buffer: memoryview, offset: int) -> int:
    """Read into `buffer` from `offset`, and return the number of bytes, which may be fewer than fit."""
    return os.preadv(descriptor, [buffer[:_MAX_READ_BYTES]], offset)


def sync(descriptor: int) -> None:
    """Make a file's data survive a power cut. On macOS, fsync alone leaves it in the drive's cache."""
    if hasattr(fcntl, "F_FULLFSYNC"):
        try:
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
        except OSError:
            pass  # Network file systems have no F_FULLFSYNC.
        else:
            return
    os.fsync(descriptor)


def expand_user(text: str | os.PathLike[str]) -> Path:
    """Expand a leading "~". Unlike Path.expanduser, leave a name such as "~backup.h5" alone."""
    return Path(os.path.expanduser(text))  # noqa: PTH111


def folder_and_name(path: Path) -> tuple[Folder, str]:
    return LocalFolder(path.parent), path.name


@contextlib.contextmanager
def noting_files() -> Iterator[list[Path]]:
    """Yield a list that gets the path of every file of this machine that is found within the block."""
    paths: list[Path] = []
    token = _files_seen.set(paths)
    try:
        yield paths
    finally:
        _files_seen.reset(token)


class LocalFolder(Folder):
    def __init__(self, path: Path) -> None:
        self._path = path

    def names(self) -> list[str]:
        try:
            return sorted(path.name for path in self._path.iterdir())
        except OSError as error:
            raise from_os_error(error, f"open {self}") from None

    def open(self, name: str) -> File | Folder | None:
        path = self._path / name
        try:
            status = path.stat()
        except ValueError:  # The text holds a NUL, which no path can.
            return None
        except OSError as error:
            if error.errno in _NO_SUCH_PATH:
                return None
            raise from_os_error(error, f"open {path}") from None
        if stat.S_ISDIR(status.st_mode):
            return LocalFolder(path)
        # Opening a pipe would block for ever.
        if not stat.S_ISREG(status.st_mode):
            raise FormatError(
                f"{path} is not a regular file. Weights are read out of order, so they need one."
            )
        return LocalFile(path, status)

    def label_of(self, name: str) -> str:
        return str(self._path / name)

    def parent(self) -> Folder:
        return LocalFolder(self._path.absolute().parent)

    def link_target(self, name: str) -> tuple[Folder, str] | None:
        path = self._path / name
        if not os.path.islink(path):  # noqa: PTH114 (never raises)
            return None
        return folder_and_name(path.parent / path.readlink())

    def real_path(self) -> str:
        return os.path.realpath(self._path)

    def url(self) -> str:
        return str(self._path.absolute())

    def not_fetched(self) -> list[str]:
        expected = hub_cache.files_of_commit(self.real_path()) or []
        return [path for path in expected if not self.file(path)]

    def __str__(self) -> str:
        return str(self._path)


class LocalFile(File):
    """A file on this machine, which holds no descriptor or lock between reads.

    So a checkpoint may have any number of files, nothing leaks, and a training job can still overwrite its
    own output, which the next read then reports.
    """

    def __init__(self, path: Path, status: os.stat_result) -> None:
        super().__init__(LocalFolder(path.parent), path.name, status.st_size)
        self._label, self._absolute, self._status = str(path), path.absolute(), status
        if (seen := _files_seen.get()) is not None:
            seen.append(self._absolute)

    def __str__(self) -> str:
        return self._label

    @contextlib.contextmanager
    def reading(self, variable: str | None = None) -> Iterator[OpenFile]:
        doing = describe_read(self, variable)
        try:
            with self._absolute.open("rb", buffering=0) as stream:
                file = _OpenLocalFile(stream.fileno(), doing, self._status)
                try:
                    yield file
                finally:
                    # This also runs after a failed read, since a change is the better explanation.
                    file.check_unchanged()
        except OSError as error:
            raise from_os_error(error, doing) from None

    def peek(self, offset: int, size: int) -> bytes:
        try:
            with self._absolute.open("rb", buffering=0) as file:
                return os.pread(file.fileno(), size, offset)
        except OSError as error:
            raise from_os_error(error, f"read {self}") from None


class _OpenLocalFile(OpenFile):
    def __init__(self, descriptor: int, doing: str, first_seen: os.stat_result) -> None:
        self._descriptor = descriptor
        self._first_seen = first_seen
        self.size = first_seen.st_size
        self.doing = doing

    def read_into(self, offset: int, buffer: Array) -> None:
        while buffer.size:
            count = read_at(self._descriptor, buffer.data, offset) if offset < self.size else 0
            if count == 0:
                raise CorruptionError(f"Cannot {self.doing}: the file ends before byte {offset}.")
            offset, buffer = offset + count, buffer[count:]

    def stream(self) -> BinaryIO:
        return os.fdopen(self._descriptor, "rb", closefd=False)

    def check_unchanged(self) -> None:
        now, before = os.fstat(self._descriptor), self._first_seen
        if (now.st_ino, now.st_size, now.st_mtime_ns) != (before.st_ino, before.st_size, before.st_mtime_ns):
            raise CorruptionError(
                f"Cannot {self.doing}: the file has changed since it was opened. Open it again."
            )


# Writing.


class Output:
    """The path to which a format writes. It may add files beside that. `str` gives what messages call it.

    `check_replaceable` is called with each existing file that would be replaced, and may raise.
    """

    def __init__(self, path: Path, check_replaceable: Callable[[Path], None] = lambda path: None) -> None:
        self._path, self.name = path, path.name
        self._check_replaceable = check_replaceable

    @contextlib.contextmanager
    def files(self, *names: str) -> Iterator[list[BinaryIO]]:
        """Yield a seekable file for each name. They take those names, in order, once all are written."""
        paths = [self._path.with_name(name) for name in names]
        for path in filter(os.path.isfile, paths):
            self._check_replaceable(path)
        with _replacing(*paths) as partials, contextlib.ExitStack() as stack:
            yield [stack.enter_context(partial.open("w+b")) for partial in partials]

    def scratch(self) -> IO[bytes]:
        """Return a nameless file on the same disk, since the temporary directory may be too small."""
        return tempfile.TemporaryFile(dir=Path(os.path.realpath(self._path)).parent)

    def __str__(self) -> str:
        return str(self._path)


def link_or_copy(file: Path, new_path: Path) -> None:
    """Give a file a second name, which takes no space where the file system has hard links."""
    try:
        new_path.hardlink_to(file)
    except OSError:
        with file.open("rb") as source, Output(new_path).files(new_path.name) as [copy]:
            shutil.copyfileobj(source, copy)


@contextlib.contextmanager
def new_directory(path: Path) -> Iterator[Path]:
    """Yield a temporary directory, which takes the place of an absent or empty one once it is filled."""
    target = Path(os.path.realpath(path))
    try:
        if target.exists() and (not target.is_dir() or any(target.iterdir())):
            raise FormatError(f"Cannot write the folder {path}: it exists, and is not an empty directory.")
        # A mount point cannot be replaced, and the current directory must not be, since a shell may be in it.
        # These are filled from a temporary directory within them.
        must_stay = target.is_mount() or target == Path.cwd()
        if must_stay:
            partial = target / _partial_name()
        else:
            # Missing parents are made last, so that a failure leaves none.
            partial = next(parent for parent in target.parents if parent.exists()) / _partial_name()
        try:
            partial.mkdir()
            if target.exists():
                shutil.copymode(target, partial)
            yield partial
            if must_stay:
                for entry in list(partial.iterdir()):
                    entry.replace(target / entry.name)
            else:
                target.parent.mkdir(parents=True, exist_ok=True)
                partial.replace(target)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
    except OSError as error:
        raise from_os_error(error, f"write {path}") from error


@contextlib.contextmanager
def _replacing(*paths: Path) -> Iterator[list[Path]]:
    """Yield temporary paths, which take the place of `paths`, in order, once all are written."""
    # A link stays, and the file that it points to is replaced.
    targets = [Path(os.path.realpath(path)) for path in paths]
    for target in targets:
        if target.exists() and not target.is_file():
            raise FormatError(f"Cannot write {target}: it exists, and is not a regular file.")
    target_of = {target.with_name(_partial_name()): target for target in targets}
    try:
        overwriting = [partial for partial, target in target_of.items() if target.exists()]
        for partial in target_of:
            # What takes the place of a private file must never be readable by others.
            partial.touch(0o600 if partial in overwriting else 0o666)
        yield list(target_of)
        for partial in target_of:
            with partial.open("rb") as file:
                sync(file.fileno())
        for partial in overwriting:
            # Some file systems have no permissions to set.
            with contextlib.suppress(OSError):
                shutil.copymode(target_of[partial], partial)
        for partial, target in target_of.items():
            partial.replace(target)
    except OSError as error:
        raise from_os_error(error, f"write {paths[-1]}") from error
    finally:
        for partial in target_of:
            with contextlib.suppress(OSError):
                partial.unlink()


def _partial_name() -> str:
    return f".weightsvc-{secrets.token_hex(6)}.partial"


# Copying a Folder to a temporary directory, for a library that reads only directories.


def temporary_copy(folder: Folder, owner: object) -> str:
    """Return the path of a copy that lives as long as `owner`."""
    try:
        directory = tempfile.mkdtemp(prefix="weightsvc-")
        weakref.finalize(owner, _remove, directory, os.getpid())
        for name, file in folder.files().items():
            # A name such as "../x", which an archive may hold, would lead out of the directory.
            if name_fault(name):
                continue
            path = Path(directory, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            with file.reading() as source, source.stream() as stream, path.open("xb") as copy:
                shutil.copyfileobj(stream, copy, 16 * MIB)
    except OSError as error:
        raise from_os_error(error, f"copy {folder} to the temporary directory") from None
    return directory


def _remove(directory: str, creator_pid: int) -> None:
    # A forked child must leave the directory to its parent.
    if os.getpid() == creator_pid:
        shutil.rmtree(directory, ignore_errors=True)
