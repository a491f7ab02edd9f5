"""TensorFlow Lite: every tensor that has a constant buffer, and the scales of the quantised ones.

A model is a tree of FlatBuffers tables. They are walked in the file, since the library would need all of the
file in memory.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from weightsvc._base.errors import FormatError
from weightsvc._base.limits import MAX_RANK
from weightsvc._base.names import SCALES_SCOPE
from weightsvc._checkpoint.dtypes import ITEMSIZES, STRING, Array
from weightsvc._checkpoint.reader import Reader
from weightsvc._formats.format import Format
from weightsvc._formats.headers import Cursor, cursor_in, decode, parsing
from weightsvc._formats.tensors import (
    Encoded,
    Plain,
    Tensor,
    TensorReader,
    hidden_name,
    in_memory,
    stored_at,
    stored_bytes,
    variant,
)
from weightsvc._io.checksums import MalformedError
from weightsvc._io.files import File, Stretch

ORIGIN = "tflite"
_DTYPES = {
    0: "float32", 1: "float16", 2: "int32", 3: "uint8", 4: "int64", 5: STRING, 6: "bool", 7: "int16",
    8: "complex64", 9: "int8", 10: "float64", 11: "complex128", 12: "uint64", 15: "uint32", 16: "uint16",
    17: "int4", 18: "bfloat16", 19: "int2", 20: "uint4", 21: "float8_e4m3fn", 22: "float8_e5m2",
}  # fmt: skip

# The numbers of the fields, with a line for each table in TFLite's schema.
_SUBGRAPHS, _BUFFERS = 2, 4  # Model
_TENSORS = 0  # SubGraph
_SHAPE, _TYPE, _BUFFER, _NAME, _QUANTISATION, _SPARSITY, _EXTERNAL_BUFFER = 0, 1, 2, 3, 4, 6, 10  # Tensor
_DATA, _OFFSET, _SIZE = 0, 1, 2  # Buffer
_SCALE, _ZERO_POINT, _DETAILS, _AXIS = 2, 3, 5, 6  # QuantizationParameters

# The name, the field and the dtype of each vector that is kept beside a quantised tensor.
_SCALE_VECTORS = (("scale", _SCALE, "float32"), ("zero_point", _ZERO_POINT, "int64"))


class _TfLite(Format):
    def recognises(self, file: File) -> bool:
        return file.peek(4, 4) == b"TFL3"

    def open(self, file: File) -> Reader:
        tensors: dict[str, Tensor] = {}
        scales: list[Tensor] = []
        with parsing(file, "TFLite file"), cursor_in(file) as cursor:
            for position, table, stretch in _constants(cursor):
                key = decode(table.bytes_of(_NAME)) or f"tensor_{position}"
                tensor = _tensor(key, table, stretch)
                # Each signature lists again the tensors that it shares with another.
                if tensors.get(key) == tensor:
                    continue
                # Different tensors may have one name.
                if key in tensors:
                    key = f"{key}~{position}"
                tensors[key] = tensor._replace(key=key)
                if tensor.is_quantised:
                    scales += _scales(key, table)
        if not tensors:
            raise FormatError(f"{file} is a TFLite file that holds no constant tensors.")
        return TensorReader(str(file), ORIGIN, tensors.values(), [file], hidden=scales)


FORMAT = _TfLite()


class _Table:
    """A FlatBuffers table, whose fields are asked for by number.

    A reference is the position of a 32-bit distance to what it refers to. A table starts with the distance
    back to its vtable, which has two sizes and then the 16-bit offset of each field, or 0 if it is absent.
    """

    def __init__(self, cursor: Cursor, reference: int) -> None:
        self._cursor = cursor
        self._start = self._follow(reference)
        vtable = self._start - cursor.at(self._start).number("<i")
        self._offsets_start = vtable + 4
        self._field_count = (cursor.at(vtable).number("<H") - 4) // 2

    def position(self, field: int) -> int | None:
        """Return where a field lies in the file, or None if it is absent."""
        if field >= self._field_count:
            return None
        offset: int = self._cursor.at(self._offsets_start + 2 * field).number("<H")
        return self._start + offset if offset else None

    def number(self, field: int, layout: str) -> Any:
        position = self.position(field)
        return 0 if position is None else self._cursor.at(position).number(layout)

    def vector(self, field: int, itemsize: int) -> Stretch:
        """Return where the items of a vector lie. An absent vector is empty."""
        position = self.position(field)
        if position is None:
            return Stretch(self._cursor.file, 0, 0)
        count = self._cursor.at(self._follow(position)).number("<I")
        return self._cursor.skip(count * itemsize)

    def bytes_of(self, field: int, itemsize: int = 1) -> bytes:
        vector = self.vector(field, itemsize)
        return self._cursor.at(vector.offset).read(vector.size)

    def table(self, field: int) -> "_Table | None":
        position = self.position(field)
        return None if position is None else _Table(self._cursor, position)

    def references(self, field: int) -> range:
        """Return a reference to each table in a vector of tables."""
        vector = self.vector(field, 4)
        return range(vector.offset, vector.offset + vector.size, 4)

    def _follow(self, reference: int) -> int:
        distance: int = self._cursor.at(reference).number("<I")
        return reference + distance


def _constants(cursor: Cursor) -> Iterator[tuple[int, _Table, Stretch]]:
    """Yield each tensor that has values: its position among all tensors, its table, and where they lie."""
    model = _Table(cursor, 0)
    buffers = model.references(_BUFFERS)
    subgraphs = (_Table(cursor, reference) for reference in model.references(_SUBGRAPHS))
    references = itertools.chain.from_iterable(subgraph.references(_TENSORS) for subgraph in subgraphs)
    for position, reference in enumerate(references):
        table = _Table(cursor, reference)
        stretch = _buffer_content(cursor, buffers, table.number(_BUFFER, "<I"))
        if stretch.size or table.number(_EXTERNAL_BUFFER, "<I"):
            yield position, table, stretch


def _buffer_content(cursor: Cursor, buffers: range, number: int) -> Stretch:
    # Buffer 0 is the empty one, which a model without constants need not list.
    if number == 0 and not buffers:
        return Stretch(cursor.file, 0, 0)
    if number >= len(buffers):
        raise MalformedError("a tensor's buffer does not exist")
    buffer = _Table(cursor, buffers[number])
    # A large model keeps its values after the tables. The offsets 0 and 1 mean that they are not there.
    offset, size = buffer.number(_OFFSET, "<Q"), buffer.number(_SIZE, "<Q")
    if offset > 1:
        return cursor.at(offset).skip(size)
    return buffer.vector(_DATA, 1)


def _tensor(key: str, table: _Table, stretch: Stretch) -> Tensor:
    # One axis beyond the limit is kept, so that the limit is what gets reported.
    shape = tuple(np.frombuffer(table.bytes_of(_SHAPE, 4), "<i4")[: MAX_RANK + 1].tolist())
    dtype_number = table.number(_TYPE, "<b")
    if dtype_number not in _DTYPES:
        return variant(key, shape, f"TFLite's dtype number {dtype_number} has no array form")
    if table.position(_SPARSITY):
        return variant(key, shape, "it is a sparse tensor")
    if not stretch.size:
        return variant(key, shape, "its values lie in an external buffer")
    dtype = _DTYPES[dtype_number]
    if dtype == STRING:
        decode_strings = functools.partial(_decode_strings, math.prod(shape))
        return Tensor(key, dtype, shape, Encoded(stretch, decode_strings, string_bytes=stretch.size))
    is_quantised = _has_scales(table) and ("int" in dtype or "float8" in dtype)
    # The interpreter accepts a buffer that is longer than its tensor, and some converters pad theirs.
    used = stretch._replace(size=min(stretch.size, stored_bytes(dtype, shape)))
    return Tensor(key, dtype, shape, stored_at(used, key, dtype, shape), is_quantised=is_quantised)


def _has_scales(table: _Table) -> bool:
    quantisation = table.table(_QUANTISATION)
    if quantisation is None:
        return False
    return quantisation.vector(_SCALE, 4).size > 0 or quantisation.position(_DETAILS) is not None


def _scales(key: str, table: _Table) -> Iterator[Tensor]:
    """Yield the scales, the zero points and the axis of a quantised tensor, named as hidden variables."""
    quantisation = table.table(_QUANTISATION)
    assert quantisation is not None
    for leaf, field, dtype in _SCALE_VECTORS:
        file, offset, size = quantisation.vector(field, ITEMSIZES[dtype])
        if count := size // ITEMSIZES[dtype]:
            yield Tensor(hidden_name(SCALES_SCOPE, key, leaf), dtype, (count,), Plain(file, offset))
    if quantisation.vector(_SCALE, 4).size > 4:
        axis = np.array(quantisation.number(_AXIS, "<i"), np.int64)
        yield in_memory(hidden_name(SCALES_SCOPE, key, "axis"), axis)


def _decode_strings(count: int, data: bytes) -> Array:
    """Decode a buffer of strings: their number, where each starts and the last ends, and then their bytes."""
    if len(data) < 4 * (count + 2) or int.from_bytes(data[:4], "little") != count:
        raise MalformedError("it has another number of strings than its shape")
    bounds = np.frombuffer(data, "<u4", count + 1, offset=4).tolist()
    if bounds != sorted(bounds) or bounds[-1] > len(data):
        raise MalformedError("its strings overlap, or are cut short")
    return np.array([data[start:end] for start, end in itertools.pairwise(bounds)], object)
