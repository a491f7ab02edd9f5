"""Protocol buffers, as ONNX and TensorFlow use them.

Small messages are parsed by the protobuf library, with classes from `declare`. A graph may take gigabytes,
and the library would load all of it, so `Message` walks a large message where it lies in its file.
"""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, BinaryIO

from weightsvc._base.errors import LimitError
from weightsvc._base.limits import MAX_GRAPH_FIELDS, MAX_HEADER_BYTES, MAX_RANK
from weightsvc._formats.headers import decode
from weightsvc._io.checksums import MalformedError
from weightsvc._io.files import File, Stretch

# Maps the name of a field to its number and its type. A type inside a list is that of a repeated field.
Fields = Mapping[str, tuple[int, str | list[str]]]
_PACKAGE = "weightsvc"

# The wire types, which say how a field is encoded. The two of fixed size map to that size.
VARINT, DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}
# The most that precedes a field's content: a tag and a length, of up to 10 bytes each.
FIELD_HEAD_BYTES = 20
_MAX_VARINT_BITS = 64
_WINDOW_BYTES = 8 * 1024


def declare(messages: Mapping[str, Fields]) -> dict[str, Any]:
    """Return a class for each message, by its name. The classes are made now, in a pool of their own.

    Generated code would be tied to one release of protobuf, where TensorFlow's releases need different ones,
    and its names would clash with TensorFlow's own.
    """
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    constants = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="weightsvc.proto", package=_PACKAGE)
    for message_name, fields in messages.items():
        message = file.message_type.add(name=message_name)
        for name, (number, type_name) in fields.items():
            field = message.field.add(name=name, number=number, label=constants.LABEL_OPTIONAL)
            if isinstance(type_name, list):
                field.label = constants.LABEL_REPEATED
                [type_name] = type_name
            if type_name in messages:
                field.type = constants.TYPE_MESSAGE
                field.type_name = f".{_PACKAGE}.{type_name}"
            else:
                field.type = constants.Type.Value(f"TYPE_{type_name.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.AddSerializedFile(file.SerializeToString())
    return {
        name: message_factory.GetMessageClass(pool.FindMessageTypeByName(f"{_PACKAGE}.{name}"))
        for name in messages
    }


def varint(value: int) -> bytes:
    """Encode a natural number in groups of 7 bits, lowest first. Each byte but the last has its top bit."""
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    encoded.append(value)
    return bytes(encoded)


def read_varint(data: bytes, position: int) -> tuple[int, int]:
    """Return the number at `position`, and the position after it."""
    value = shift = 0
    while position < len(data) and shift < _MAX_VARINT_BITS:
        byte = data[position]
        position += 1
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value, position
        shift += 7
    raise MalformedError("a number has no end")


@contextlib.contextmanager
def root_message(file: File) -> Iterator["Message"]:
    """Open a file as one message. Its methods work until the block ends, and raise MalformedError."""
    with file.reading() as source, source.stream() as stream:
        yield Message(_FieldReader(file, stream), Stretch(file, 0, file.size))


class Message:
    """One level of a message in a file, whose fields are asked for by number.

    As in the library, an absent field has its default, and if a single field is repeated the last counts.
    """

    def __init__(self, reader: "_FieldReader", stretch: Stretch) -> None:
        self.stretch = stretch
        self._reader = reader
        self._numbers: dict[int, list[int]] = {}
        self._stretches: dict[int, list[Stretch]] = {}
        file, position, size = stretch
        end = position + size
        while position < end:
            field, wire_type, value, position = reader.field_at(position)
            if wire_type == VARINT:
                self._numbers.setdefault(field, []).append(_signed(value))
            else:
                self._stretches.setdefault(field, []).append(Stretch(file, position, value))
                position += value
        if position > end:
            if end == file.size:
                raise MalformedError("it is cut short")
            raise MalformedError("a field is longer than its message")

    def number(self, field: int) -> int:
        return self._numbers.get(field, [0])[-1]

    def shape(self, field: int) -> tuple[int, ...]:
        """Return a list of sizes, packed or not. It is cut off one beyond the limit on axes."""
        sizes = list(self._numbers.get(field, ()))
        for stretch in self.stretches(field):
            packed, position = self._reader.bytes_of(stretch), 0
            while position < len(packed) and len(sizes) <= MAX_RANK:
                size, position = read_varint(packed, position)
                sizes.append(_signed(size))
        return tuple(sizes[: MAX_RANK + 1])

    def stretches(self, field: int) -> list[Stretch]:
        """Return where each value of a field lies, without reading it."""
        return self._stretches.get(field, [])

    def texts(self, field: int) -> list[str]:
        return [decode(self._reader.bytes_of(stretch)) for stretch in self.stretches(field)]

    def text(self, field: int) -> str:
        texts = self.texts(field)
        return texts[-1] if texts else ""

    def messages(self, field: int) -> Iterator["Message"]:
        return (Message(self._reader, stretch) for stretch in self.stretches(field))

    def message(self, field: int) -> "Message":
        stretches = self.stretches(field)
        return Message(self._reader, stretches[-1] if stretches else self.stretch._replace(size=0))


class _FieldReader:
    """Reads the fields of all messages in a file through one buffer, and counts them against the limits."""

    def __init__(self, file: File, stream: BinaryIO) -> None:
        self._file = file
        self._stream = stream
        self._fields_left = MAX_GRAPH_FIELDS
        self._bytes_left = MAX_HEADER_BYTES
        self._window = b""
        self._window_start = 0

    def field_at(self, offset: int) -> tuple[int, int, int, int]:
        """Return a field's number, its wire type, its value or else its length, and the offset after that."""
        self._fields_left -= 1
        if self._fields_left < 0:
            raise LimitError(f"{self._file} has more than the limit of {MAX_GRAPH_FIELDS} fields.")
        position = self._load(offset, FIELD_HEAD_BYTES)
        tag, position = read_varint(self._window, position)
        field, wire_type = divmod(tag, 8)
        if field and wire_type in (VARINT, DELIMITED):
            value, position = read_varint(self._window, position)
        elif field and wire_type in _FIXED_BYTES:
            value = _FIXED_BYTES[wire_type]
        else:
            raise MalformedError(f"no field starts at byte {offset}")
        return field, wire_type, value, self._window_start + position

    def bytes_of(self, stretch: Stretch) -> bytes:
        self._bytes_left -= stretch.size
        if self._bytes_left < 0:
            raise LimitError(f"The names in {self._file} are beyond the limit of {MAX_HEADER_BYTES} bytes.")
        position = self._load(stretch.offset, stretch.size)
        return self._window[position : position + stretch.size]

    def _load(self, offset: int, size: int) -> int:
        """Make the window cover a range of the file, and return where that range starts in the window."""
        end = min(offset + size, self._file.size)
        if offset < self._window_start or end > self._window_start + len(self._window):
            self._stream.seek(offset)
            self._window = self._stream.read(max(size, _WINDOW_BYTES))
            self._window_start = offset
        return offset - self._window_start


def _signed(value: int) -> int:
    """Read a varint as a 64-bit number in two's complement."""
    return (value + 2**63) % 2**64 - 2**63
