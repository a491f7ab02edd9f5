"""Folder, File and OpenFile: the interfaces through which formats read, wherever the bytes lie.

A Folder finds Files by name. A File holds no descriptor or connection, and `reading` opens it for the length
of one read. `Joined` makes one File of ranges of others.
"""

import bisect
import contextlib
import io
import itertools
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from weightsvc._base.errors import CorruptionError, LimitError, WeightsvcError
from weightsvc._base.limits import FREE_EXPANSION_BYTES, MAX_EXPANSION
from weightsvc._checkpoint.dtypes import Array

_MAX_LINK_HOPS = 40


class Folder(ABC):
    """A place that holds files and further folders. `str` gives what messages call it.

    A name may have slashes, to lead through further folders.
    """

    # Whether it was packed as one file, so that all in it belongs together.
    is_archive = False
    # Whether `names` tells what it holds. If not, files are found only by asking for each name.
    can_list = True

    @abstractmethod
    def names(self) -> list[str]:
        """Return the names of what the folder holds directly, sorted."""

    @abstractmethod
    def open(self, name: str) -> "File | Folder | None":
        """Return what has that name, or None. Raise if something has it, but cannot be used."""

    @abstractmethod
    def label_of(self, name: str) -> str:
        """Return what messages call a name, whether or not it exists."""

    def parent(self) -> "Folder | None":
        """Return the folder that holds this one, where that is known."""
        return None

    def link_target(self, name: str) -> "tuple[Folder, str] | None":
        """Return where a symbolic link points, even if nothing is there, or None if the name is no link."""
        return None

    def real_path(self) -> str:
        """Return the folder's canonical path, with every link followed."""
        return str(self)

    def url(self) -> str | None:
        """Return an absolute path or an object store's URL, by which other libraries reach the folder."""
        return None

    def not_fetched(self) -> list[str]:
        """Return the paths of the files that belong here but are absent, if this is a copy that can tell."""
        return []

    def files_found(self) -> list["File"]:
        """Return the files that a web server has given so far, in order. Other places return none.

        A web server sends a file's bytes as soon as the file is found, so each may be from another moment.
        """
        return []

    def file(self, name: str) -> "File | None":
        """Return the file of that name, or None for anything else. Only a host that fails makes it raise."""
        found = self._open_if_usable(name)
        return found if isinstance(found, File) else None

    def folder(self, name: str) -> "Folder | None":
        """Return the folder of that name, or None for anything else. It raises as seldom as `file`."""
        found = self._open_if_usable(name)
        return found if isinstance(found, Folder) else None

    def files(self) -> dict[str, "File"]:
        """Return its files at any depth, by their paths within it. Links to folders are not followed."""
        found = {}
        for name in self.names():
            if file := self.file(name):
                found[name] = file
                continue
            inner = self.folder(name)
            if inner and not self.link_target(name):
                found |= {f"{name}/{path}": file for path, file in inner.files().items()}
        return found

    def link_chain(self, name: str) -> Iterator[tuple["Folder", str]]:
        """Yield the name itself, and then each place that its links lead through."""
        place: tuple[Folder, str] | None = self, name
        for _ in range(_MAX_LINK_HOPS):
            if place is None:
                return
            yield place
            folder, name = place
            place = folder.link_target(name)

    def _open_if_usable(self, name: str) -> "File | Folder | None":
        try:
            return self.open(name)
        except WeightsvcError:
            return None


class File(ABC):
    """A file as it was when first seen. `str` gives what messages call it, and also decides equality."""

    def __init__(self, folder: Folder, name: str, size: int) -> None:
        self.folder, self.name, self.size = folder, name, size

    @abstractmethod
    def reading(self, variable: str | None = None) -> AbstractContextManager["OpenFile"]:
        """Open the file for ranged reads, which any number of threads may do. Errors name `variable`."""

    def peek(self, offset: int, size: int) -> bytes:
        """Return up to `size` bytes by which to recognise the file's format.

        They may be unverified, or still being written, since a subclass may skip those checks for speed.
        """
        with self.reading() as file:
            return file.read(min(offset, self.size), max(min(size, self.size - offset), 0)).tobytes()

    def check_unchanged(self) -> None:
        """Raise CorruptionError if the file is no longer as it was first seen."""
        with self.reading():
            pass

    def real_folder(self) -> Folder:
        """Return the folder in which the file lies once every link is followed."""
        *_, (folder, _name) = self.folder.link_chain(self.name)
        return folder

    def __str__(self) -> str:
        return self.folder.label_of(self.name)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, File) and str(self) == str(other))

    def __hash__(self) -> int:
        return hash(self.name)


class OpenFile(ABC):
    """A file that is open for reading, until the `with` block of `File.reading` ends."""

    size: int
    # Completes "Cannot ...", and names the file and the variable.
    doing: str

    @abstractmethod
    def read_into(self, offset: int, buffer: Array) -> None:
        """Fill a flat uint8 array. Raise CorruptionError if the file is too short, damaged or changed."""

    def read(self, offset: int, size: int) -> Array:
        buffer = np.empty(size, np.uint8)
        self.read_into(offset, buffer)
        return buffer

    def stream(self) -> BinaryIO:
        """Return a seekable file object, for a library that needs one."""
        return io.BufferedReader(_RawStream(self))


class _RawStream(io.RawIOBase):
    def __init__(self, source: OpenFile) -> None:
        self._source, self._position = source, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._source.size}
        self._position = origins[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        wanted = np.frombuffer(buffer, np.uint8)[: max(self._source.size - self._position, 0)]
        if wanted.size:
            self._source.read_into(self._position, wanted)
        self._position += wanted.size
        return wanted.size


def describe_read(file: File, variable: str | None) -> str:
    """Return the text for `OpenFile.doing`."""
    return f"read {file}" if variable is None else f"read {variable!r} from {file}"


def check_expansion(file: File, unpacked: int) -> None:
    """Raise LimitError if `unpacked` bytes are so many for the file's size that it may be a zip bomb."""
    if unpacked > max(FREE_EXPANSION_BYTES, MAX_EXPANSION * file.size):
        raise LimitError(
            f"{file} unpacks from {file.size} to {unpacked} bytes; the limit is {MAX_EXPANSION} times. "
            "If it is no zip bomb, save it without compression."
        )


def split_suffix(name: str) -> tuple[str, str]:
    """Return a name's stem, and its last suffix in lower case."""
    stem, suffix = os.path.splitext(name)  # noqa: PTH122
    return stem, suffix.lower()


class Stretch(NamedTuple):
    """A range of bytes in a file."""

    file: File
    offset: int
    size: int


class Joined(File):
    """A file whose bytes are stretches of other files, one after another."""

    def __init__(self, folder: Folder, name: str, stretches: Sequence[Stretch]) -> None:
        self._stretches = stretches
        self._starts = list(itertools.accumulate((stretch.size for stretch in stretches), initial=0))
        super().__init__(folder, name, self._starts[-1])

    @contextlib.contextmanager
    def reading(self, variable: str | None = None) -> Iterator[OpenFile]:
        yield _OpenJoined(self, variable)

    def peek(self, offset: int, size: int) -> bytes:
        return b"".join(file.peek(at, count) for file, at, count in self.within(offset, size))

    def within(self, offset: int, size: int) -> Iterator[Stretch]:
        """Yield the stretches that hold a range of this file, up to its end."""
        end = min(offset + size, self.size)
        while offset < end:
            number = bisect.bisect_right(self._starts, offset) - 1
            file, start, _ = self._stretches[number]
            count = min(end, self._starts[number + 1]) - offset
            yield Stretch(file, start + offset - self._starts[number], count)
            offset += count


class _OpenJoined(OpenFile):
    def __init__(self, joined: Joined, variable: str | None) -> None:
        self._joined, self._variable, self.size = joined, variable, joined.size
        self.doing = describe_read(joined, variable)

    def read_into(self, offset: int, buffer: Array) -> None:
        if offset + buffer.size > self.size:
            raise CorruptionError(f"Cannot {self.doing}: it ends before byte {offset + buffer.size}.")
        for file, at, count in self._joined.within(offset, buffer.size):
            with file.reading(self._variable) as source:
                source.read_into(at, buffer[:count])
            buffer = buffer[count:]
