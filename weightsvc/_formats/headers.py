"""Reading the header of an untrusted file, as JSON or as binary fields, within the limits on its size.

A header is whatever describes a file's tensors. A parser that finds it broken raises MalformedError with a
clause such as "it is cut short", and `parsing` turns that into an error that names the file.
"""

import contextlib
import json
import struct
from collections.abc import Iterator
from typing import Any, BinaryIO

from weightsvc._base.errors import CorruptionError, LimitError
from weightsvc._base.limits import MAX_GRAPH_FIELDS, MAX_HEADER_BYTES
from weightsvc._io.checksums import MalformedError
from weightsvc._io.files import File, Stretch

_COPY_AGAIN = "Copy the file again."


@contextlib.contextmanager
def parsing(place: object, kind: str) -> Iterator[None]:
    """Turn a MalformedError into a CorruptionError that calls `place` a damaged file of that kind."""
    try:
        yield
    except MalformedError as fault:
        raise CorruptionError(f"{place} is a damaged {kind}: {fault}. Copy it again.") from None


def decode(raw: bytes) -> str:
    """Decode a name from a file. Bytes that are not UTF-8 become escapes, so no name is refused."""
    return raw.decode(errors="backslashreplace")


def read_header(file: File, offset: int, size: int, what: str) -> bytes:
    """Return a range of a file, or raise if it is larger than a header may be. Errors call it `what`."""
    if size > MAX_HEADER_BYTES:
        raise LimitError(f"{what} has {size} bytes; the limit is {MAX_HEADER_BYTES}.")
    with file.reading() as source:
        return source.read(offset, size).tobytes()


def read_whole(file: File, what: str | None = None) -> bytes:
    """Return all of a file that holds no values, such as an index or a config."""
    return read_header(file, 0, file.size, what or str(file))


def parse_json(text: bytes, what: str, advice: str = _COPY_AGAIN) -> Any:
    """Parse JSON, and refuse a repeated key. Errors call the text `what`."""
    # An empty list or object takes three bytes in the file, and twenty times that in memory.
    if text.count(b"[") + text.count(b"{") > MAX_GRAPH_FIELDS:
        raise LimitError(f"{what} has more than the limit of {MAX_GRAPH_FIELDS} lists and objects.")
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)
    except RecursionError:
        raise LimitError(f"{what} is nested too deeply.") from None
    except ValueError as error:
        raise CorruptionError(f"{what} is not valid JSON: {error}. {advice}") from None


def parse_object(text: bytes | str, what: str, advice: str = _COPY_AGAIN) -> dict[str, Any]:
    """Parse JSON that must be an object. An error starts with `what`, and ends with `advice`."""
    if isinstance(text, str):
        text = text.encode(errors="surrogatepass")
    document = parse_json(text, what, advice)
    if not isinstance(document, dict):
        raise CorruptionError(f"{what} is not a JSON object. {advice}")
    return document


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields = dict(pairs)
    if len(fields) < len(pairs):
        seen: set[str] = set()
        for key, _ in pairs:
            if key in seen:
                raise ValueError(f"it has {key!r:.200} twice")
            seen.add(key)
    return fields


class Cursor:
    """A position in a binary file, which reads advance. Going beyond the file's end raises MalformedError."""

    def __init__(self, file: File, stream: BinaryIO) -> None:
        self.file = file
        self.position = 0
        self._stream = stream
        self._reads_left = MAX_GRAPH_FIELDS
        self._bytes_left = MAX_HEADER_BYTES

    def at(self, position: int) -> "Cursor":
        """Move to a position, and return this cursor."""
        self.position = position
        return self

    def skip(self, size: int) -> Stretch:
        """Pass over `size` bytes without reading them, and return where they lie."""
        if self.position < 0 or size < 0 or self.position + size > self.file.size:
            raise MalformedError("it is cut short, or points beyond its end")
        self.position += size
        return Stretch(self.file, self.position - size, size)

    def read(self, size: int) -> bytes:
        offset = self.skip(size).offset
        self._reads_left -= 1
        self._bytes_left -= size
        if self._reads_left < 0 or self._bytes_left < 0:
            raise LimitError(
                f"{self.file} describes its tensors beyond the limit of {MAX_GRAPH_FIELDS} fields or "
                f"{MAX_HEADER_BYTES} bytes."
            )
        self._stream.seek(offset)
        data = self._stream.read(size)
        if len(data) < size:
            raise MalformedError("it is cut short")
        return data

    def number(self, layout: str) -> Any:
        """Read one value, whose layout is given in the notation of `struct`."""
        return struct.unpack(layout, self.read(struct.calcsize(layout)))[0]


@contextlib.contextmanager
def cursor_in(file: File) -> Iterator[Cursor]:
    with file.reading() as source, source.stream() as stream:
        yield Cursor(file, stream)
