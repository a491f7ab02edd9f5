"""flax's msgpack: nested maps whose leaves are arrays. msgpack's libraries would load every array."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from weightsvc._base.errors import FormatError, LimitError
from weightsvc._base.limits import MAX_HEADER_BYTES, MAX_RANK, MAX_SCOPE_DEPTH
from weightsvc._base.names import join
from weightsvc._checkpoint.dtypes import ITEMSIZES, STRING, VARIANT
from weightsvc._checkpoint.reader import Reader
from weightsvc._formats import placed
from weightsvc._formats.cursor import Cursor, cursor_in
from weightsvc._formats.format import Format
from weightsvc._formats.naming import decode
from weightsvc._io.checksums import MalformedError
from weightsvc._io.files import File, Joined, Stretch

ORIGIN = "flax"
_HEAD_BYTES = 64 * 1024
_MAP = re.compile(rb"(?s)([\x81-\x8f]|\xde..|\xdf....)[\0-\x7f\xa0-\xbf\xd9\xda]")
# An extension that holds a shape, a dtype and bytes; or what old Orbax wrote in place of one.
_LEAF = re.compile(
    rb"(?s)[\x01\x03]\x93[\x90-\x9f].{0,80}?[\xa4-\xb3](b?float|u?int|bool|complex)|PLACEHOLDER://"
)
_ARRAY_EXTENSIONS = (1, 3)
_CHUNKED = "__msgpack_chunked_array__"

# By their first byte: what follows it, and the layout of its number or length.
_CODES = {
    0xC4: ("bytes", ">B"), 0xC5: ("bytes", ">H"), 0xC6: ("bytes", ">I"), 0xC7: ("extension", ">B"),
    0xC8: ("extension", ">H"), 0xC9: ("extension", ">I"), 0xCA: ("number", ">f"), 0xCB: ("number", ">d"),
    0xCC: ("number", ">B"), 0xCD: ("number", ">H"), 0xCE: ("number", ">I"), 0xCF: ("number", ">Q"),
    0xD0: ("number", ">b"), 0xD1: ("number", ">h"), 0xD2: ("number", ">i"), 0xD3: ("number", ">q"),
    0xD9: ("text", ">B"), 0xDA: ("text", ">H"), 0xDB: ("text", ">I"), 0xDC: ("list", ">H"),
    0xDD: ("list", ">I"), 0xDE: ("map", ">H"), 0xDF: ("map", ">I"),
    **{code: ("number", code) for code in range(0x80)},
    **{code: ("number", code - 0x100) for code in range(0xE0, 0x100)},
    **{0x80 + size: ("map", size) for size in range(16)},
    **{0x90 + size: ("list", size) for size in range(16)},
    **{0xA0 + size: ("text", size) for size in range(32)},
    **{0xD4 + power: ("extension", 1 << power) for power in range(5)},
    0xC0: ("number", None), 0xC2: ("number", False), 0xC3: ("number", True),
}  # fmt: skip


class _Array(NamedTuple):
    shape: Any
    dtype: str
    stretches: list[Stretch]


class _Flax(Format):
    def recognises(self, file: File) -> bool:
        return bool(_MAP.match(file.peek(0, 8)) and _LEAF.search(file.peek(0, _HEAD_BYTES)))

    def open(self, file: File) -> Reader:
        with placed.parsing(file, "flax checkpoint"), cursor_in(file) as cursor:
            tree = _read(cursor, 0)
            if cursor.position < file.size:
                raise MalformedError("it goes on after its end")
            return placed.PlacedReader(str(file), ORIGIN, _tensors(file, tree), [file])


FORMAT = _Flax()


def _read(cursor: Cursor, depth: int) -> Any:
    """Lists become maps from their positions, and bytes the stretch in which they lie."""
    if depth > MAX_SCOPE_DEPTH:
        raise LimitError(f"{cursor.file} nests its tensors beyond the limit of {MAX_SCOPE_DEPTH} levels.")
    if (code := cursor.number("B")) not in _CODES:
        raise MalformedError(f"nothing starts at byte {cursor.position - 1}")
    kind, given = _CODES[code]
    size: Any = cursor.number(given) if isinstance(given, str) else given
    match kind:
        case "text":
            return decode(cursor.read(size))
        case "bytes":
            return cursor.skip(size)
        case "extension":
            return _extension(cursor, size, depth)
        case "map" | "list":
            members = {}
            for place in range(size):
                key = _read(cursor, depth + 1) if kind == "map" else place
                if not isinstance(key, str | int) or str(key) in members:
                    raise MalformedError("a key is no text, or is used twice")
                members[str(key)] = _read(cursor, depth + 1)
            return _joined(members) if _CHUNKED in members else members
    return size


def _extension(cursor: Cursor, size: int, depth: int) -> _Array | None:
    if cursor.number("B") not in _ARRAY_EXTENSIONS:
        cursor.skip(size)
        return None
    end = cursor.position + size
    match _read(cursor, depth + 1):
        case {"0": shape, "1": str(dtype), "2": Stretch() as stretch} if cursor.position == end:
            return _Array(shape, dtype, [stretch])
    raise MalformedError("an array is not a shape, a dtype and bytes")


def _joined(members: dict[str, Any]) -> _Array:
    """An array of over 1 GiB is saved as flat pieces."""
    pieces = _in_order(members.get("chunks"))
    if not pieces or not all(
        isinstance(piece, _Array) and piece.dtype == pieces[0].dtype for piece in pieces
    ):
        raise MalformedError("the pieces of an array do not fit together")
    return _Array(members.get("shape"), pieces[0].dtype, [at for piece in pieces for at in piece.stretches])


def _in_order(members: Any) -> list[Any]:
    if not isinstance(members, dict):
        raise MalformedError("an array lacks its shape or its pieces")
    return [members.get(str(place)) for place in range(len(members))]


def _tensors(file: File, tree: Any) -> Iterator[placed.Tensor]:
    waiting, key_bytes = [("", tree)], 0
    while waiting:
        key, node = waiting.pop()
        if isinstance(node, dict):
            if (key_bytes := key_bytes + len(key) * len(node)) > MAX_HEADER_BYTES:
                raise LimitError(f"The names in {file} are beyond the limit of {MAX_HEADER_BYTES} bytes.")
            waiting += [(join(key, name), member) for name, member in reversed(node.items())]
        elif isinstance(node, _Array):
            yield _tensor(file, key, node)
        elif isinstance(node, str) and node.startswith("PLACEHOLDER://"):
            raise FormatError(
                f"{file} belongs to an Orbax checkpoint in its old layout, which weightsvc does not read. "
                "Restore it with Orbax, and save it again."
            )


def _tensor(file: File, key: str, array: _Array) -> placed.Tensor:
    shape, dtype = tuple(_in_order(array.shape)[: MAX_RANK + 1]), array.dtype
    if not all(type(size) is int for size in shape):
        raise MalformedError(f"the shape of {key!r:.200} is not made of numbers")
    if dtype not in ITEMSIZES or dtype in (STRING, VARIANT):
        return placed.unreadable(key, shape, f"its dtype {dtype:.40} has no array form")
    joined = Joined(file.folder, file.name, array.stretches)
    stretch = array.stretches[0] if len(array.stretches) == 1 else Stretch(joined, 0, joined.size)
    # These are NumPy's bytes, so even the smallest types take one each.
    values = placed.stored_at(stretch, key, "uint8" if dtype in placed.PACKED_BITS else dtype, shape)
    return placed.Tensor(key, dtype, shape, values)
