"""GGUF, as one file or split into several.

A file is a list of settings, a list of tensors, and then their values. A quantised tensor is read as the
bytes of its blocks, as the gguf package gives it, and its type is kept beside it as scales are. Short
settings become metadata. The others, such as the vocabulary, become hidden variables.
"""

import functools
import math
import re
import struct
from typing import Any, NamedTuple

import numpy as np

from weightsvc._base.errors import CorruptionError, FormatError, LimitError
from weightsvc._base.limits import MAX_RANK, MAX_VARIABLES
from weightsvc._base.names import GGUF_SCOPE, SCALES_SCOPE
from weightsvc._checkpoint.boxes import Shape
from weightsvc._checkpoint.dtypes import ITEMSIZES, STRING, dtype_name
from weightsvc._checkpoint.reader import Reader
from weightsvc._formats.format import Format
from weightsvc._formats.headers import Cursor, cursor_in, decode, parsing
from weightsvc._formats.shards import file_named_by
from weightsvc._formats.tensors import (
    Encoded,
    Plain,
    Tensor,
    TensorReader,
    decode_prefixed_strings,
    hidden_name,
    in_memory,
    stored_at,
    variant,
)
from weightsvc._io.checksums import MalformedError
from weightsvc._io.files import File, Stretch

ORIGIN = "gguf"
_MAGIC = b"GGUF"
# The groups are the stem, the number of files and the suffix.
_SPLIT_NAME = re.compile(r"(.+)-[0-9]{5}-of-([0-9]{5})(\.gguf)", re.IGNORECASE)
_DEFAULT_ALIGNMENT = 32

# The types of tensors, by their numbers.
_DTYPES = {
    0: "float32", 1: "float16", 24: "int8", 25: "int16", 26: "int32", 27: "int64", 28: "float64",
    30: "bfloat16",
}  # fmt: skip
# For each quantised type, how many elements and how many bytes one block has.
_BLOCKS = {
    2: (32, 18), 3: (32, 20), 6: (32, 22), 7: (32, 24), 8: (32, 34), 9: (32, 40), 10: (256, 84),
    11: (256, 110), 12: (256, 144), 13: (256, 176), 14: (256, 210), 15: (256, 292), 16: (256, 66),
    17: (256, 74), 18: (256, 98), 19: (256, 50), 20: (32, 18), 21: (256, 110), 22: (256, 82), 23: (256, 136),
    29: (256, 56), 34: (256, 54), 35: (256, 66), 39: (32, 17), 40: (64, 36), 41: (128, 18),
    42: (64, 18),
}  # fmt: skip

# The types of settings, by their numbers.
_SCALAR_LAYOUTS = {
    0: "<B", 1: "<b", 2: "<H", 3: "<h", 4: "<I", 5: "<i", 6: "<f", 7: "<?", 10: "<Q", 11: "<q", 12: "<d",
}  # fmt: skip
_TEXT, _ARRAY = 8, 9
_MAX_ARRAY_DEPTH = 8
_TEXT_LENGTH_BYTES = 8
# Only so many short settings become metadata, which has a limit of its own.
_MAX_SETTINGS = 256
_MAX_SETTING_LENGTH = 256


class _List(NamedTuple):
    """A setting that is an array, whose elements have not been read."""

    element_type: int
    length: int
    elements: Stretch


class _Header(NamedTuple):
    settings: dict[str, Any]
    tensors: list[Tensor]
    # The type of each quantised tensor, without which its blocks cannot be decoded.
    block_types: list[Tensor]


class _Gguf(Format):
    joins_numbered_shards = True

    def recognises(self, file: File) -> bool:
        return file.peek(0, len(_MAGIC)) == _MAGIC

    def main_file(self, file: File) -> File:
        if split := _SPLIT_NAME.fullmatch(file.name):
            return file.folder.file(f"{split[1]}-00001-of-{split[2]}{split[3]}") or file
        return file

    def open(self, file: File) -> Reader:
        settings, tensors, block_types = _read_header(file)
        later_files = _later_files(file, settings)
        for number, later in enumerate(later_files, 1):
            header = _read_header(later)
            if header.settings.get("split.no") != number:
                raise CorruptionError(f"{later} is not part {number + 1} of {file}.")
            tensors += header.tensors
            block_types += header.block_types
        if len(tensors) != settings.get("split.tensors.count", len(tensors)):
            raise CorruptionError(f"The parts of {file} are from different splits. Copy them again.")
        of_model = {key: value for key, value in settings.items() if not key.startswith("split.")}
        metadata = _metadata(of_model)
        hidden = [_hidden_setting(key, value) for key, value in of_model.items() if key not in metadata]
        return TensorReader(str(file), ORIGIN, tensors, [file, *later_files], metadata, hidden + block_types)


FORMAT = _Gguf()


def _later_files(file: File, settings: dict[str, Any]) -> list[File]:
    """Return the other files of a split model. Raise unless `file` is the first, and named as such."""
    count = settings.get("split.count")
    if not isinstance(count, int) or count <= 1:
        return []
    split = _SPLIT_NAME.fullmatch(file.name)
    if settings.get("split.no") or not split:
        raise FormatError(
            f"{file} is one of {count} parts. Copy them all, with their names, such as "
            f"NAME-00001-of-{count:05}.gguf."
        )
    names = (f"{split[1]}-{number:05}-of-{count:05}{split[3]}" for number in range(2, count + 1))
    return [file_named_by(file, name, "a part of it", follow_links=True) for name in names]


def _metadata(settings: dict[str, Any]) -> dict[str, Any]:
    """Return the settings that are short, and that JSON can hold."""
    metadata = {}
    for key, value in settings.items():
        is_json = not isinstance(value, _List) and (not isinstance(value, float) or math.isfinite(value))
        is_short = len(key) + len(str(value)) <= _MAX_SETTING_LENGTH
        if is_json and is_short:
            metadata[key] = value
        if len(metadata) == _MAX_SETTINGS:
            break
    return metadata


def _hidden_setting(key: str, value: Any) -> Tensor:
    name = hidden_name(GGUF_SCOPE, key)
    if isinstance(value, str):
        return in_memory(name, np.array(value.encode(), object))
    if not isinstance(value, _List):
        return in_memory(name, np.array(value))
    if value.element_type == _TEXT:
        decode_texts = functools.partial(decode_prefixed_strings, _TEXT_LENGTH_BYTES)
        return Tensor(name, STRING, (value.length,), Encoded(value.elements, decode_texts))
    if value.element_type not in _SCALAR_LAYOUTS:
        return variant(name, (value.length,), "it is a list of lists")
    dtype = dtype_name(np.dtype(_SCALAR_LAYOUTS[value.element_type]))
    return Tensor(name, dtype, (value.length,), Plain(value.elements.file, value.elements.offset))


def _read_header(file: File) -> _Header:
    with parsing(file, "GGUF file"), cursor_in(file) as cursor:
        _check_version(cursor)
        tensor_count = cursor.number("<Q")
        setting_count = cursor.number("<Q")
        if max(tensor_count, setting_count) > MAX_VARIABLES:
            raise LimitError(f"{file} holds more than the limit of {MAX_VARIABLES} variables or settings.")

        settings = {}
        for _ in range(setting_count):
            key = _read_text(cursor)
            settings[key] = _read_setting(cursor, type_number=cursor.number("<I"))
        listed = []
        for _ in range(tensor_count):
            key, shape = _read_text(cursor), _read_shape(cursor)
            type_number, offset = cursor.number("<I"), cursor.number("<Q")
            listed.append((key, shape, type_number, offset))

        alignment = settings.get("general.alignment", _DEFAULT_ALIGNMENT)
        if not isinstance(alignment, int) or alignment < 1:
            raise MalformedError("its alignment is no positive number")
        padding = -cursor.position % alignment
        data_start = cursor.position + padding
        tensors = [
            _tensor(file, key, shape, type_number, data_start + offset)
            for key, shape, type_number, offset in listed
        ]
    block_types = [
        in_memory(hidden_name(SCALES_SCOPE, key.replace(".", "/"), "ggml_type"), np.array(number, np.int32))
        for key, _, number, _ in listed
        if number in _BLOCKS
    ]
    return _Header(settings, tensors, block_types)


def _check_version(cursor: Cursor) -> None:
    if cursor.read(len(_MAGIC)) != _MAGIC:
        raise MalformedError("it lacks its signature")
    version = cursor.number("<I")
    if version not in (2, 3):
        is_big_endian = version != 0 and version & 0xFFFF == 0
        what = "is big-endian" if is_big_endian else f"has version {version}"
        raise FormatError(f"{cursor.file} {what}, and weightsvc reads little-endian GGUF 2 and 3.")


def _tensor(file: File, key: str, shape: Shape, type_number: int, offset: int) -> Tensor:
    name = key.replace(".", "/")
    if type_number in _DTYPES:
        dtype = _DTYPES[type_number]
    elif type_number in _BLOCKS:
        block_elements, block_bytes = _BLOCKS[type_number]
        if not shape or shape[-1] % block_elements:
            raise MalformedError(f"the rows of {key!r:.200} are not made of whole blocks")
        dtype = "uint8"
        shape = (*shape[:-1], shape[-1] // block_elements * block_bytes)
    else:
        return variant(key, shape, f"GGUF's type number {type_number} is not known", name)
    values = stored_at(Stretch(file, offset, math.prod(shape) * ITEMSIZES[dtype]), key, dtype, shape)
    return Tensor(key, dtype, shape, values, name, is_quantised=type_number in _BLOCKS)


def _read_shape(cursor: Cursor) -> Shape:
    rank = cursor.number("<I")
    if rank > MAX_RANK:
        raise LimitError(f"A tensor in {cursor.file} has {rank} axes; the limit is {MAX_RANK}.")
    # The file lists the innermost axis first.
    return struct.unpack(f"<{rank}Q", cursor.read(8 * rank))[::-1]


def _read_text(cursor: Cursor) -> str:
    return decode(cursor.read(cursor.number("<Q")))


def _read_setting(cursor: Cursor, type_number: int, depth: int = 0) -> Any:
    """Read a setting's value. Pass over an array, such as a vocabulary, and return where it lies."""
    if type_number in _SCALAR_LAYOUTS:
        return cursor.number(_SCALAR_LAYOUTS[type_number])
    if type_number == _TEXT:
        return _read_text(cursor)
    if type_number != _ARRAY or depth > _MAX_ARRAY_DEPTH:
        raise MalformedError("a setting has a type that is not known")
    element_type, count = cursor.number("<I"), cursor.number("<Q")
    start = cursor.position
    if element_type in _SCALAR_LAYOUTS:
        cursor.skip(count * struct.calcsize(_SCALAR_LAYOUTS[element_type]))
    elif element_type == _TEXT:
        for _ in range(count):
            cursor.skip(cursor.number("<Q"))
    else:
        for _ in range(count):
            _read_setting(cursor, element_type, depth + 1)
    return _List(element_type, count, Stretch(cursor.file, start, cursor.position - start))
