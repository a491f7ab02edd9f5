"""Reading the header of a binary format, within the limits."""

import contextlib
import struct
from collections.abc import Iterator
from typing import Any, BinaryIO

from weightsvc._base.errors import LimitError
from weightsvc._base.limits import MAX_GRAPH_FIELDS, MAX_HEADER_BYTES
from weightsvc._io.checksums import MalformedError
from weightsvc._io.files import File, Stretch


class Cursor:
    """A position in a file. Going beyond its end raises MalformedError."""

    def __init__(self, file: File, stream: BinaryIO) -> None:
        self.file, self.position, self._stream = file, 0, stream
        self._reads_left, self._bytes_left = MAX_GRAPH_FIELDS, MAX_HEADER_BYTES

    def at(self, position: int) -> "Cursor":
        self.position = position
        return self

    def skip(self, size: int) -> Stretch:
        if self.position < 0 or size < 0 or self.position + size > self.file.size:
            raise MalformedError("it is cut short, or points beyond its end")
        self.position += size
        return Stretch(self.file, self.position - size, size)

    def read(self, size: int) -> bytes:
        offset = self.skip(size).offset
        self._reads_left, self._bytes_left = self._reads_left - 1, self._bytes_left - size
        if min(self._reads_left, self._bytes_left) < 0:
            raise LimitError(
                f"{self.file} describes its tensors beyond the limit of {MAX_GRAPH_FIELDS} fields or "
                f"{MAX_HEADER_BYTES} bytes."
            )
        self._stream.seek(offset)
        if len(data := self._stream.read(size)) < size:
            raise MalformedError("it is cut short")
        return data

    def number(self, layout: str) -> Any:
        """Read one value in the notation of `struct`."""
        return struct.unpack(layout, self.read(struct.calcsize(layout)))[0]


@contextlib.contextmanager
def cursor_in(file: File) -> Iterator[Cursor]:
    with file.reading() as source, source.stream() as stream:
        yield Cursor(file, stream)
