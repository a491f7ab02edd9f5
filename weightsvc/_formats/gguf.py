"""GGUF, as one file or split. A quantised tensor is the bytes of its blocks, as the gguf package gives it."""

import math
import re
import struct
from typing import Any

from weightsvc._base.errors import CorruptionError, FormatError, LimitError
from weightsvc._base.limits import MAX_RANK, MAX_VARIABLES
from weightsvc._checkpoint.dtypes import ITEMSIZES
from weightsvc._checkpoint.reader import Reader
from weightsvc._formats import placed
from weightsvc._formats.cursor import Cursor, cursor_in
from weightsvc._formats.format import Format
from weightsvc._formats.naming import decode
from weightsvc._formats.neighbours import named_by
from weightsvc._io.checksums import MalformedError
from weightsvc._io.files import File, Stretch

ORIGIN = "gguf"
_MAGIC = b"GGUF"
_SPLIT = re.compile(r"(.+)-[0-9]{5}-of-([0-9]{5})(\.gguf)", re.IGNORECASE)
_DTYPES = {
    0: "float32",
    1: "float16",
    24: "int8",
    25: "int16",
    26: "int32",
    27: "int64",
    28: "float64",
    30: "bfloat16",
}
# The elements and the bytes in one block of each quantised type.
_BLOCKS = {
    2: (32, 18), 3: (32, 20), 6: (32, 22), 7: (32, 24), 8: (32, 34), 9: (32, 40), 10: (256, 84),
    11: (256, 110), 12: (256, 144), 13: (256, 176), 14: (256, 210), 15: (256, 292), 16: (256, 66),
    17: (256, 74), 18: (256, 98), 19: (256, 50), 20: (32, 18), 21: (256, 110), 22: (256, 82), 23: (256, 136),
    29: (256, 56), 34: (256, 54), 35: (256, 66), 39: (32, 17), 40: (64, 36), 41: (128, 18),
}  # fmt: skip
_SCALARS = {
    0: "<B",
    1: "<b",
    2: "<H",
    3: "<h",
    4: "<I",
    5: "<i",
    6: "<f",
    7: "<?",
    10: "<Q",
    11: "<q",
    12: "<d",
}
_TEXT, _ARRAY = 8, 9
_DEFAULT_ALIGNMENT = 32
_MAX_DEPTH = 8
# What becomes metadata, which has a limit of its own.
_MAX_SETTINGS, _MAX_SETTING_LENGTH = 256, 256


class _Gguf(Format):
    def recognises(self, file: File) -> bool:
        return file.peek(0, len(_MAGIC)) == _MAGIC

    def main_file(self, file: File) -> File:
        split = _SPLIT.fullmatch(file.name)
        return (split and file.folder.file(f"{split[1]}-00001-of-{split[2]}{split[3]}")) or file

    def open(self, file: File) -> Reader:
        settings, tensors = _read(file)
        files = [file, *_other_files(file, settings)]
        for number, other in enumerate(files[1:], 1):
            own, held = _read(other)
            if own.get("split.no") != number:
                raise CorruptionError(f"{other} is not part {number + 1} of {file}.")
            tensors += held
        if len(tensors) != settings.get("split.tensors.count", len(tensors)):
            raise CorruptionError(f"The parts of {file} are from different splits. Copy them again.")
        kept = [item for item in settings.items() if _is_kept(*item)]
        return placed.PlacedReader(str(file), ORIGIN, tensors, files, dict(kept[:_MAX_SETTINGS]))


FORMAT = _Gguf()


def _is_kept(key: str, value: Any) -> bool:
    is_finite = not isinstance(value, float) or math.isfinite(value)
    is_short = len(key) + len(str(value)) <= _MAX_SETTING_LENGTH
    return value is not None and is_finite and is_short and not key.startswith("split.")


def _other_files(file: File, settings: dict[str, Any]) -> list[File]:
    count, split = settings.get("split.count"), _SPLIT.fullmatch(file.name)
    if not isinstance(count, int) or count <= 1:
        return []
    if settings.get("split.no") or not split:
        raise FormatError(
            f"{file} is one of {count} parts. Copy them all, with their names, such as "
            f"NAME-00001-of-{count:05}.gguf."
        )
    names = (f"{split[1]}-{number:05}-of-{count:05}{split[3]}" for number in range(2, count + 1))
    return [named_by(file, name, "a part of it", follow_links=True) for name in names]


def _read(file: File) -> tuple[dict[str, Any], list[placed.Tensor]]:
    with placed.parsing(file, "GGUF file"), cursor_in(file) as cursor:
        if cursor.read(len(_MAGIC)) != _MAGIC:
            raise MalformedError("it lacks its signature")
        if (version := cursor.number("<I")) not in (2, 3):
            what = "is big-endian" if version and not version & 0xFFFF else f"has version {version}"
            raise FormatError(f"{file} {what}, and weightsvc reads little-endian GGUF 2 and 3.")
        count, setting_count = cursor.number("<Q"), cursor.number("<Q")
        if max(count, setting_count) > MAX_VARIABLES:
            raise LimitError(f"{file} holds more than the limit of {MAX_VARIABLES} variables or settings.")
        settings = {_text(cursor): _value(cursor, cursor.number("<I")) for _ in range(setting_count)}
        listed = [
            (_text(cursor), _shape(cursor), cursor.number("<I"), cursor.number("<Q")) for _ in range(count)
        ]
        alignment = settings.get("general.alignment", _DEFAULT_ALIGNMENT)
        if not isinstance(alignment, int) or alignment < 1:
            raise MalformedError("its alignment is no positive number")
        start = cursor.position + -cursor.position % alignment
        return settings, [_tensor(file, key, shape, kind, start + at) for key, shape, kind, at in listed]


def _tensor(file: File, key: str, shape: tuple[int, ...], kind: int, offset: int) -> placed.Tensor:
    name, dtype = key.replace(".", "/"), _DTYPES.get(kind, "uint8")
    if kind in _BLOCKS:
        elements, size = _BLOCKS[kind]
        if not shape or shape[-1] % elements:
            raise MalformedError(f"the rows of {key!r:.200} are not made of whole blocks")
        shape = (*shape[:-1], shape[-1] // elements * size)
    elif kind not in _DTYPES:
        return placed.unreadable(key, shape, f"GGUF's type number {kind} is not known", name)
    values = placed.stored_at(Stretch(file, offset, math.prod(shape) * ITEMSIZES[dtype]), key, dtype, shape)
    return placed.Tensor(key, dtype, shape, values, name, is_quantised=kind in _BLOCKS)


def _shape(cursor: Cursor) -> tuple[int, ...]:
    """The file lists the innermost axis first."""
    if (rank := cursor.number("<I")) > MAX_RANK:
        raise LimitError(f"A tensor in {cursor.file} has {rank} axes; the limit is {MAX_RANK}.")
    return struct.unpack(f"<{rank}Q", cursor.read(8 * rank))[::-1]


def _text(cursor: Cursor) -> str:
    return decode(cursor.read(cursor.number("<Q")))


def _value(cursor: Cursor, kind: int, depth: int = 0) -> Any:
    """An array, such as a vocabulary, is passed over."""
    if kind in _SCALARS:
        return cursor.number(_SCALARS[kind])
    if kind == _TEXT:
        return _text(cursor)
    if kind != _ARRAY or depth > _MAX_DEPTH:
        raise MalformedError("a setting has a type that is not known")
    kind, count = cursor.number("<I"), cursor.number("<Q")
    if kind in _SCALARS:
        cursor.skip(count * struct.calcsize(_SCALARS[kind]))
        return None
    for _ in range(count):
        if kind == _TEXT:
            cursor.skip(cursor.number("<Q"))
        else:
            _value(cursor, kind, depth + 1)
    return None
