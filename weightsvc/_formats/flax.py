"""flax's msgpack: nested maps whose leaves are arrays, or Python's numbers and texts.

It is parsed here because msgpack's libraries would load every array. This parser only notes where each lies.
It is written only into a model's folder, for a loader that looks for it there.
"""

import re
import struct
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from weightsvc._base.errors import FormatError, LimitError
from weightsvc._base.limits import MAX_HEADER_BYTES, MAX_RANK, MAX_SCOPE_DEPTH
from weightsvc._base.names import join, scopes_of
from weightsvc._checkpoint.checkpoint import Checkpoint, Variable, dtype_of, nbytes_of
from weightsvc._checkpoint.dtypes import STRING, Array, byte_view
from weightsvc._checkpoint.partial import Losses
from weightsvc._checkpoint.reader import Reader
from weightsvc._checkpoint.selection import select_all
from weightsvc._checkpoint.streaming import Progress, Stream
from weightsvc._formats.format import Format, variables_to_write
from weightsvc._formats.headers import Cursor, cursor_in, decode, parsing
from weightsvc._formats.tensors import (
    Encoded,
    Tensor,
    TensorReader,
    in_memory,
    is_numeric,
    stored_at,
    variant,
)
from weightsvc._io.checksums import MalformedError
from weightsvc._io.files import File, Joined, Stretch
from weightsvc._io.local import Output

ORIGIN = "flax"
_HEAD_BYTES = 64 * 1024
# A map that is not empty, and the first byte of a key that is a text or a small number.
_START_OF_MAP = re.compile(rb"(?s)([\x81-\x8f]|\xde..|\xdf....)[\0-\x7f\xa0-\xbf\xd9\xda]")
# An extension that holds a shape, a dtype and bytes, or the text that old Orbax wrote in place of one.
_START_OF_ARRAY = re.compile(
    rb"(?s)[\x01\x03]\x93[\x90-\x9f].{0,80}?[\xa4-\xb3](b?float|u?int|bool|complex)|PLACEHOLDER://"
)
# The types of flax's extensions for an array and for a NumPy scalar.
_ARRAY_EXTENSIONS = (1, 3)
_COMPLEX_EXTENSION = 2
# flax saves an array of over 1 GiB as a map with this key, whose "chunks" are flat pieces of the array.
_CHUNKED = "__msgpack_chunked_array__"
# An extension's length has 32 bits, and its shape and dtype count towards it.
_MAX_WRITTEN_BYTES = 2**32 - 1024

# A value's first byte gives its kind. For these bytes, a number or a length follows in this layout.
_PREFIXED = {
    0xC4: ("bytes", ">B"), 0xC5: ("bytes", ">H"), 0xC6: ("bytes", ">I"), 0xC7: ("extension", ">B"),
    0xC8: ("extension", ">H"), 0xC9: ("extension", ">I"), 0xCA: ("scalar", ">f"), 0xCB: ("scalar", ">d"),
    0xCC: ("scalar", ">B"), 0xCD: ("scalar", ">H"), 0xCE: ("scalar", ">I"), 0xCF: ("scalar", ">Q"),
    0xD0: ("scalar", ">b"), 0xD1: ("scalar", ">h"), 0xD2: ("scalar", ">i"), 0xD3: ("scalar", ">q"),
    0xD9: ("text", ">B"), 0xDA: ("text", ">H"), 0xDB: ("text", ">I"), 0xDC: ("list", ">H"),
    0xDD: ("list", ">I"), 0xDE: ("map", ">H"), 0xDF: ("map", ">I"),
}  # fmt: skip
# These bytes give the number or the length themselves.
_IMMEDIATE: dict[int, tuple[str, Any]] = {
    **{code: ("scalar", code) for code in range(0x80)},
    **{code: ("scalar", code - 0x100) for code in range(0xE0, 0x100)},
    **{0x80 + size: ("map", size) for size in range(16)},
    **{0x90 + size: ("list", size) for size in range(16)},
    **{0xA0 + size: ("text", size) for size in range(32)},
    **{0xD4 + power: ("extension", 1 << power) for power in range(5)},
    0xC0: ("scalar", None), 0xC2: ("scalar", False), 0xC3: ("scalar", True),
}  # fmt: skip
# Both tables the other way round, for writing. False and True are left out, since they equal 0 and 1.
_PREFIXED_CODES = {meaning: code for code, meaning in _PREFIXED.items()}
_IMMEDIATE_CODES = {meaning: code for code, meaning in _IMMEDIATE.items() if type(meaning[1]) is int}


class _Flax(Format):
    def recognises(self, file: File) -> bool:
        if not _START_OF_MAP.match(file.peek(0, 8)):
            return False
        return _START_OF_ARRAY.search(file.peek(0, _HEAD_BYTES)) is not None

    def open(self, file: File) -> Reader:
        with parsing(file, "flax checkpoint"), cursor_in(file) as cursor:
            tree = _read_value(cursor, depth=0)
            if cursor.position < file.size:
                raise MalformedError("it goes on after its end")
            return TensorReader(str(file), ORIGIN, _tensors(file, tree), [file])

    def cannot_hold(self, checkpoint: Checkpoint) -> Losses:
        variables = variables_to_write(checkpoint, ORIGIN)
        maps = scopes_of(variables)
        losses = {}
        for key, variable in variables.items():
            if key in maps:
                losses[variable] = "it is also a scope, and an array in msgpack cannot hold others"
            elif dtype_of(variable) == STRING:
                losses[variable] = "an array in flax's msgpack cannot hold strings"
            elif nbytes_of(variable) > _MAX_WRITTEN_BYTES:
                losses[variable] = "an array in msgpack must be smaller than 4 GiB"
        return losses

    def write(self, checkpoint: Checkpoint, output: Output, on_progress: Progress | None) -> None:
        pieces = list(_pieces_of(_nested(variables_to_write(checkpoint, ORIGIN))))
        variables = [piece for piece in pieces if isinstance(piece, Variable)]
        stream = Stream([(variable, select_all(variable.shape)) for variable in variables], on_progress)
        with output.files(output.name) as [file]:
            for piece in pieces:
                if isinstance(piece, Variable):
                    file.writelines(byte_view(array) for _, array in stream.take())
                else:
                    file.write(piece)


FORMAT = _Flax()


# Reading.


class _Array(NamedTuple):
    # As `_read_value` gave it, and not checked yet.
    shape: Any
    dtype: str
    stretches: list[Stretch]


def _read_value(cursor: Cursor, depth: int) -> Any:
    """Read one value. A list becomes a dict by position, and bytes become the Stretch in which they lie."""
    if depth > MAX_SCOPE_DEPTH:
        raise LimitError(f"{cursor.file} nests its tensors beyond the limit of {MAX_SCOPE_DEPTH} levels.")
    code = cursor.number("B")
    if code in _IMMEDIATE:
        kind, number = _IMMEDIATE[code]
    elif code in _PREFIXED:
        kind, layout = _PREFIXED[code]
        number = cursor.number(layout)
    else:
        raise MalformedError(f"nothing starts at byte {cursor.position - 1}")
    match kind:
        case "scalar":
            return number
        case "text":
            return decode(cursor.read(number))
        case "bytes":
            return cursor.skip(number)
        case "extension":
            return _read_extension(cursor, number, depth)
        case _:
            return _read_members(cursor, number, depth, has_keys=kind == "map")


def _read_members(cursor: Cursor, count: int, depth: int, *, has_keys: bool) -> dict[str, Any] | _Array:
    members: dict[str, Any] = {}
    for position in range(count):
        key = _read_value(cursor, depth + 1) if has_keys else position
        if not isinstance(key, str | int) or str(key) in members:
            raise MalformedError("a key is no text, or is used twice")
        members[str(key)] = _read_value(cursor, depth + 1)
    if _CHUNKED in members:
        return _array_of_chunks(members)
    return members


def _read_extension(cursor: Cursor, size: int, depth: int) -> _Array | complex | None:
    """Read an extension that holds an array or a complex number. Pass over any other, and return None."""
    if cursor.number("B") not in (*_ARRAY_EXTENSIONS, _COMPLEX_EXTENSION):
        cursor.skip(size)
        return None
    end = cursor.position + size
    match _read_value(cursor, depth + 1):
        case {"0": shape, "1": str(dtype), "2": Stretch() as stretch} if cursor.position == end:
            return _Array(shape, dtype, [stretch])
        case {"0": float(real), "1": float(imaginary)} if cursor.position == end:
            return complex(real, imaginary)
    raise MalformedError("an array is not a shape, a dtype and bytes")


def _array_of_chunks(members: dict[str, Any]) -> _Array:
    chunks = _as_list(members.get("chunks"))
    are_arrays = all(isinstance(chunk, _Array) for chunk in chunks)
    if not are_arrays or len({chunk.dtype for chunk in chunks}) != 1:
        raise MalformedError("the pieces of an array do not fit together")
    stretches = [stretch for chunk in chunks for stretch in chunk.stretches]
    return _Array(members.get("shape"), chunks[0].dtype, stretches)


def _as_list(members: Any) -> list[Any]:
    if not isinstance(members, dict):
        raise MalformedError("an array lacks its shape or its pieces")
    return [members.get(str(position)) for position in range(len(members))]


def _tensors(file: File, tree: Any) -> Iterator[Tensor]:
    """Yield the leaves of a tree in the file's order, each under the keys that lead to it."""
    waiting = [("", tree)]
    key_bytes = 0
    while waiting:
        key, node = waiting.pop()
        if isinstance(node, dict):
            key_bytes += len(key) * len(node)
            if key_bytes > MAX_HEADER_BYTES:
                raise LimitError(f"The names in {file} are beyond the limit of {MAX_HEADER_BYTES} bytes.")
            waiting += [(join(key, name), member) for name, member in reversed(node.items())]
        elif isinstance(node, _Array):
            yield _tensor(file, key, node)
        elif isinstance(node, int | float | complex):
            yield in_memory(key, np.array(node))
        elif isinstance(node, str) and node.startswith("PLACEHOLDER://"):
            raise FormatError(
                f"{file} belongs to an Orbax checkpoint in its old layout, which weightsvc does not read. "
                "Restore it with Orbax, and save it again."
            )
        elif isinstance(node, str):
            yield in_memory(key, np.array(node.encode(), object))
        elif isinstance(node, Stretch):
            yield Tensor(key, STRING, (), Encoded(node, _one_string))


def _one_string(data: bytes) -> Array:
    return np.array([data], object)


def _tensor(file: File, key: str, array: _Array) -> Tensor:
    # One axis beyond the limit is kept, so that the limit is what gets reported.
    shape = tuple(_as_list(array.shape)[: MAX_RANK + 1])
    if not all(type(size) is int for size in shape):
        raise MalformedError(f"the shape of {key!r:.200} is not made of numbers")
    if not is_numeric(array.dtype):
        return variant(key, shape, f"its dtype {array.dtype:.40} has no array form")
    if len(array.stretches) == 1:
        [stretch] = array.stretches
    else:
        joined = Joined(file.folder, file.name, array.stretches)
        stretch = Stretch(joined, 0, joined.size)
    return Tensor(key, array.dtype, shape, stored_at(stretch, key, array.dtype, shape, is_packed=False))


# Writing.


def _nested(variables: Mapping[str, Variable]) -> dict[str, Any]:
    """Return the variables in nested dicts, with a level for each segment of their keys."""
    tree: dict[str, Any] = {}
    for key, variable in variables.items():
        *scopes, leaf = key.split("/", MAX_SCOPE_DEPTH)
        members = tree
        for scope in scopes:
            members = members.setdefault(scope, {})
        members[leaf] = variable
    return tree


def _pieces_of(tree: Mapping[str, Any]) -> Iterator[bytes | Variable]:
    """Yield a tree's file piece by piece. A variable stands for the bytes of its values."""
    yield _head("map", len(tree))
    for key, member in tree.items():
        yield _text(key)
        if not isinstance(member, Variable):
            yield from _pieces_of(member)
            continue
        shape = _head("list", len(member.shape)) + b"".join(_head("scalar", size) for size in member.shape)
        start = _head("list", 3) + shape + _text(dtype_of(member)) + _head("bytes", nbytes_of(member))
        yield _head("extension", len(start) + nbytes_of(member)) + bytes(_ARRAY_EXTENSIONS[:1]) + start
        yield member


def _text(text: str) -> bytes:
    encoded = text.encode()
    return _head("text", len(encoded)) + encoded


def _head(kind: str, number: int) -> bytes:
    """Return the start of a value of that kind, given its length or, for a scalar, the number itself."""
    if (kind, number) in _IMMEDIATE_CODES:
        return bytes([_IMMEDIATE_CODES[kind, number]])
    for layout in (">B", ">H", ">I", ">Q"):
        if (kind, layout) in _PREFIXED_CODES and number < 256 ** struct.calcsize(layout):
            return bytes([_PREFIXED_CODES[kind, layout]]) + struct.pack(layout, number)
    raise AssertionError(f"msgpack has no {kind} of {number}.")
