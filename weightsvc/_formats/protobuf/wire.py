"""Walking a message in its file. The library would load all of it, and a graph may take gigabytes."""

import contextlib
from collections.abc import Iterator
from typing import BinaryIO

from weightsvc._base.errors import LimitError
from weightsvc._base.limits import MAX_GRAPH_FIELDS, MAX_HEADER_BYTES, MAX_RANK
from weightsvc._formats.naming import decode
from weightsvc._formats.tensorflow.encoding import read_varint
from weightsvc._io.checksums import MalformedError
from weightsvc._io.files import File, Stretch

VARINT, DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
_MAX_VARINT_BYTES = 10
_WINDOW_BYTES = 8 * 1024


@contextlib.contextmanager
def root_message(file: File) -> Iterator["Message"]:
    """Messages are valid within this, and raise MalformedError."""
    with file.reading() as source, source.stream() as stream:
        yield Message(_Source(file, stream), Stretch(file, 0, file.size))


class _Source:
    def __init__(self, file: File, stream: BinaryIO) -> None:
        self._file, self._stream = file, stream
        self._fields_left, self._bytes_left = MAX_GRAPH_FIELDS, MAX_HEADER_BYTES
        self._start, self._window = 0, b""

    def field_at(self, offset: int) -> tuple[int, int, int]:
        """Return a field's tag, its number or length, and the offset after those."""
        self._fields_left -= 1
        if self._fields_left < 0:
            raise LimitError(f"{self._file} has more than the limit of {MAX_GRAPH_FIELDS} fields.")
        tag, at = read_varint(self._window_at(offset, 2 * _MAX_VARINT_BYTES), offset - self._start)
        if tag < 8 or tag & 7 not in (VARINT, DELIMITED, *_FIXED_BYTES):
            raise MalformedError(f"no field starts at byte {offset}")
        value, at = (_FIXED_BYTES[tag & 7], at) if tag & 7 in _FIXED_BYTES else read_varint(self._window, at)
        return tag, value, self._start + at

    def bytes_of(self, stretch: Stretch) -> bytes:
        _, offset, size = stretch
        self._bytes_left -= size
        if self._bytes_left < 0:
            raise LimitError(f"The names in {self._file} are beyond the limit of {MAX_HEADER_BYTES} bytes.")
        return self._window_at(offset, size)[offset - self._start : offset - self._start + size]

    def _window_at(self, offset: int, size: int) -> bytes:
        if offset < self._start or min(offset + size, self._file.size) > self._start + len(self._window):
            self._stream.seek(offset)
            self._start, self._window = offset, self._stream.read(max(size, _WINDOW_BYTES))
        return self._window


class Message:
    """One level of a message, by the numbers of its fields. Where one is wanted, the last counts."""

    def __init__(self, source: _Source, stretch: Stretch) -> None:
        self._source, self.stretch = source, stretch
        self._numbers: dict[int, list[int]] = {}
        self._stretches: dict[int, list[Stretch]] = {}
        file, at, end = stretch.file, stretch.offset, stretch.offset + stretch.size
        while at < end:
            tag, value, at = source.field_at(at)
            if tag & 7 == VARINT:
                self._numbers.setdefault(tag >> 3, []).append(_signed(value))
            else:
                self._stretches.setdefault(tag >> 3, []).append(Stretch(file, at, value))
                at += value
        if at > end:
            raise MalformedError(
                "it is cut short" if end == file.size else "a field is longer than its message"
            )

    def number(self, field: int) -> int:
        return self._numbers.get(field, [0])[-1]

    def sizes(self, field: int) -> tuple[int, ...]:
        """Return a shape, packed or not. Beyond the limit on axes it is cut off."""
        sizes = list(self._numbers.get(field, ()))
        for stretch in self.stretches(field):
            packed, at = self._source.bytes_of(stretch), 0
            while at < len(packed) and len(sizes) <= MAX_RANK:
                size, at = read_varint(packed, at)
                sizes.append(_signed(size))
        return tuple(sizes[: MAX_RANK + 1])

    def stretches(self, field: int) -> list[Stretch]:
        return self._stretches.get(field, [])

    def texts(self, field: int) -> list[str]:
        return [decode(self._source.bytes_of(stretch)) for stretch in self.stretches(field)]

    def text(self, field: int) -> str:
        return "".join(self.texts(field)[-1:])

    def messages(self, field: int) -> Iterator["Message"]:
        return (Message(self._source, stretch) for stretch in self.stretches(field))

    def message(self, field: int) -> "Message":
        """An absent one is empty."""
        return Message(self._source, (self.stretches(field) or [self.stretch._replace(size=0)])[-1])


def _signed(value: int) -> int:
    return (value + 2**63) % 2**64 - 2**63
