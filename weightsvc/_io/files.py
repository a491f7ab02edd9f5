"""Folder and File. A directory, an archive or any other place implements both."""

import bisect
import contextlib
import io
import itertools
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any, BinaryIO, NamedTuple

import numpy as np

from weightsvc._base.errors import CorruptionError, LimitError, WeightsvcError
from weightsvc._base.limits import FREE_EXPANSION_BYTES, MAX_EXPANSION
from weightsvc._checkpoint.dtypes import Array

_MAX_LINK_HOPS = 40


class Folder(ABC):
    """A name may lead through further folders, with slashes. As text, a folder is what messages call it."""

    # Whether it was packed as one file, so that all in it belongs together.
    is_archive = False

    @abstractmethod
    def names(self) -> list[str]:
        """List what it holds directly, sorted."""

    @abstractmethod
    def open(self, name: str) -> "File | Folder | None":
        """Return None if nothing has that name. Raise if something has, but cannot be used."""

    @abstractmethod
    def label_of(self, name: str) -> str:
        """Return what messages call a name, whether or not it exists."""

    def parent(self) -> "Folder | None":
        """Return the folder that holds it, where that is known."""
        return None

    def link_target(self, name: str) -> "tuple[Folder, str] | None":
        """If the name is a symbolic link, return where it points, whether or not something is there."""
        return None

    def real_path(self) -> str:
        """Return the one spelling of its place, with every link followed."""
        return str(self)

    def url(self) -> str | None:
        """Return an absolute path or an object store's URL, by which another library can reach it."""
        return None

    def file(self, name: str) -> "File | None":
        """Return the file of that name, or None for anything else. Only a host that fails makes it raise."""
        with suppress(WeightsvcError):
            return found if isinstance(found := self.open(name), File) else None
        return None

    def folder(self, name: str) -> "Folder | None":
        """The same for a folder."""
        with suppress(WeightsvcError):
            return found if isinstance(found := self.open(name), Folder) else None
        return None

    def files(self) -> dict[str, "File"]:
        """Return its files at any depth, by their paths within it. Links to folders are not followed."""
        found = {}
        for name in self.names():
            if file := self.file(name):
                found[name] = file
            elif (inner := self.folder(name)) and not self.link_target(name):
                found |= {f"{name}/{path}": file for path, file in inner.files().items()}
        return found

    def link_chain(self, name: str) -> Iterator[tuple["Folder", str]]:
        """Yield the name itself, and then each place that its links lead through."""
        place: tuple[Folder, str] | None = self, name
        for _ in range(_MAX_LINK_HOPS):
            if place is None:
                return
            yield place
            place = place[0].link_target(place[1])


class File(ABC):
    """A file as it was when first seen. As text it is what messages call it, and equal texts are one file."""

    def __init__(self, folder: Folder, name: str, size: int) -> None:
        self.folder, self.name, self.size = folder, name, size

    @abstractmethod
    def reading(self, variable: str | None = None) -> AbstractContextManager["OpenFile"]:
        """Open it for ranged reads, which any number of threads may do. Errors name `variable`."""

    @abstractmethod
    def peek(self, offset: int, size: int) -> bytes:
        """Return up to `size` bytes to recognise it by. They may be unverified, or still being written."""

    def real_folder(self) -> Folder:
        """Return the folder in which it lies once every link is followed."""
        return list(self.folder.link_chain(self.name))[-1][0]

    def __str__(self) -> str:
        return self.folder.label_of(self.name)

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, File) and str(self) == str(other))

    def __hash__(self) -> int:
        return hash(self.name)


class OpenFile(ABC):
    """A file for the length of one read."""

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
        return io.BufferedReader(_Cursor(self))


class _Cursor(io.RawIOBase):
    def __init__(self, source: OpenFile) -> None:
        self._source, self._position = source, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._source.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        wanted = np.frombuffer(buffer, np.uint8)[: max(self._source.size - self._position, 0)]
        if wanted.size:
            self._source.read_into(self._position, wanted)
        self._position += wanted.size
        return wanted.size


def check_expansion(file: File, unpacked: int) -> None:
    if unpacked > max(FREE_EXPANSION_BYTES, MAX_EXPANSION * file.size):
        raise LimitError(
            f"{file} unpacks from {file.size} to {unpacked} bytes; the limit is {MAX_EXPANSION} times. "
            "If it is no zip bomb, save it without compression."
        )


def split_suffix(name: str) -> tuple[str, str]:
    """Return a name's stem, and its last suffix in lower case."""
    stem, suffix = os.path.splitext(name)  # noqa: PTH122
    return stem, suffix.lower()


# A file that is made of stretches of other files.


class Stretch(NamedTuple):
    file: File
    offset: int
    size: int


class Joined(File):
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
        """Yield where a range of it lies, as far as it reaches."""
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
        self.doing = f"read {joined}" if variable is None else f"read {variable!r} from {joined}"

    def read_into(self, offset: int, buffer: Array) -> None:
        if offset + buffer.size > self.size:
            raise CorruptionError(f"Cannot {self.doing}: it ends before byte {offset + buffer.size}.")
        for file, at, count in self._joined.within(offset, buffer.size):
            with file.reading(self._variable) as source:
                source.read_into(at, buffer[:count])
            buffer = buffer[count:]
