"""TensorFlow Lite: every tensor that has a constant buffer."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from weightsvc._base.errors import FormatError
from weightsvc._base.limits import MAX_RANK
from weightsvc._base.names import SCALES_SCOPE, name_fault
from weightsvc._checkpoint.dtypes import STRING, Array
from weightsvc._checkpoint.reader import Reader
from weightsvc._formats import placed
from weightsvc._formats.cursor import Cursor, cursor_in
from weightsvc._formats.format import Format
from weightsvc._formats.naming import decode
from weightsvc._io.checksums import MalformedError
from weightsvc._io.files import File, Stretch

ORIGIN = "tflite"
_DTYPES = {
    0: "float32", 1: "float16", 2: "int32", 3: "uint8", 4: "int64", 5: STRING, 6: "bool", 7: "int16",
    8: "complex64", 9: "int8", 10: "float64", 11: "complex128", 12: "uint64", 15: "uint32", 16: "uint16",
    17: "int4", 18: "bfloat16", 19: "int2", 20: "uint4", 21: "float8_e4m3fn", 22: "float8_e5m2",
}  # fmt: skip

# The numbers of the fields, in TFLite's schema.
_SUBGRAPHS, _BUFFERS, _TENSORS = 2, 4, 0
_SHAPE, _TYPE, _BUFFER, _NAME, _QUANTISATION, _SPARSITY, _EXTERNAL_BUFFER = 0, 1, 2, 3, 4, 6, 10
_DATA, _OFFSET, _SIZE = 0, 1, 2
_SCALE, _ZERO_POINT, _DETAILS = 2, 3, 5


class _Table:
    """A FlatBuffers table. The library would need all of the file in memory."""

    def __init__(self, cursor: Cursor, reference: int) -> None:
        self._cursor = cursor
        self._start = reference + cursor.at(reference).number("<I")
        self._slots = self._start - cursor.at(self._start).number("<i")
        self._count = cursor.at(self._slots).number("<H") // 2 - 2

    def position(self, field: int) -> int | None:
        offset = field < self._count and self._cursor.at(self._slots + 4 + 2 * field).number("<H")
        return self._start + offset if offset else None

    def number(self, field: int, layout: str) -> Any:
        at = self.position(field)
        return self._cursor.at(at).number(layout) if at else 0

    def vector(self, field: int, itemsize: int) -> Stretch:
        if (at := self.position(field)) is None:
            return Stretch(self._cursor.file, 0, 0)
        count = self._cursor.at(at + self._cursor.at(at).number("<I")).number("<I")
        return self._cursor.skip(count * itemsize)

    def bytes_of(self, field: int, itemsize: int = 1) -> bytes:
        _, offset, size = self.vector(field, itemsize)
        return self._cursor.at(offset).read(size)

    def table(self, field: int) -> "_Table | None":
        return _Table(self._cursor, at) if (at := self.position(field)) else None

    def references(self, field: int) -> range:
        _, offset, size = self.vector(field, 4)
        return range(offset, offset + size, 4)


class _TfLite(Format):
    def recognises(self, file: File) -> bool:
        return file.peek(4, 4) == b"TFL3"

    def open(self, file: File) -> Reader:
        tensors: dict[str, placed.Tensor] = {}
        scales: list[placed.Tensor] = []
        with placed.parsing(file, "TFLite file"), cursor_in(file) as cursor:
            for place, table, stretch in _constants(cursor):
                key = decode(table.bytes_of(_NAME)) or f"tensor_{place}"
                tensor = _tensor(key, table, stretch)
                # Signatures repeat the tensors that they share, and names need not be distinct.
                if key in tensors and tensors[key] == tensor:
                    continue
                key = f"{key}~{place}" if key in tensors else key
                tensors[key] = tensor._replace(key=key)
                scales += _scales(key, table) if tensor.is_quantised else ()
        if not tensors:
            raise FormatError(f"{file} is a TFLite file that holds no constant tensors.")
        return placed.PlacedReader(str(file), ORIGIN, tensors.values(), [file], hidden=scales)


FORMAT = _TfLite()


def _constants(cursor: Cursor) -> Iterator[tuple[int, _Table, Stretch]]:
    model = _Table(cursor, 0)
    buffers, subgraphs = model.references(_BUFFERS), model.references(_SUBGRAPHS)
    references = (at for subgraph in subgraphs for at in _Table(cursor, subgraph).references(_TENSORS))
    for place, reference in enumerate(references):
        tensor = _Table(cursor, reference)
        if (number := tensor.number(_BUFFER, "<I")) >= max(len(buffers), 1):
            raise MalformedError("a tensor's buffer does not exist")
        stretch = Stretch(cursor.file, 0, 0)
        if buffers:
            buffer = _Table(cursor, buffers[number])
            stretch = buffer.vector(_DATA, 1)
            # Large models keep their values after the tables.
            offset, size = buffer.number(_OFFSET, "<Q"), buffer.number(_SIZE, "<Q")
            if offset > 1:
                stretch = cursor.at(offset).skip(size)
        if stretch.size or tensor.number(_EXTERNAL_BUFFER, "<I"):
            yield place, tensor, stretch


def _tensor(key: str, table: _Table, stretch: Stretch) -> placed.Tensor:
    shape = tuple(np.frombuffer(table.bytes_of(_SHAPE, 4), "<i4")[: MAX_RANK + 1].tolist())
    if (dtype := _DTYPES.get(number := table.number(_TYPE, "<b"))) is None:
        return placed.unreadable(key, shape, f"TFLite's dtype number {number} has no array form")
    if table.position(_SPARSITY):
        return placed.unreadable(key, shape, "it is a sparse tensor")
    if not stretch.size:
        return placed.unreadable(key, shape, "its values lie in an external buffer")
    if dtype == STRING:
        decode_strings = functools.partial(_strings, math.prod(shape))
        return placed.Tensor(key, dtype, shape, placed.Encoded(stretch, decode_strings, stretch.size))
    scaling = table.table(_QUANTISATION)
    is_scaled = scaling is not None and bool(scaling.vector(_SCALE, 4).size or scaling.position(_DETAILS))
    is_quantised = is_scaled and ("int" in dtype or "float8" in dtype)
    values = placed.stored_at(stretch, key, dtype, shape)
    return placed.Tensor(key, dtype, shape, values, is_quantised=is_quantised)


def _scales(key: str, table: _Table) -> Iterator[placed.Tensor]:
    scaling = table.table(_QUANTISATION)
    assert scaling is not None
    for leaf, field, dtype, itemsize in (
        ("scale", _SCALE, "float32", 4),
        ("zero_point", _ZERO_POINT, "int64", 8),
    ):
        file, offset, size = scaling.vector(field, itemsize)
        if size and not name_fault(name := f"{SCALES_SCOPE}/{key}/{leaf}"):
            yield placed.Tensor(name, dtype, (size // itemsize,), placed.Plain(file, offset))


def _strings(count: int, data: bytes) -> Array:
    """Their number, where each starts and the last one ends, and then their bytes."""
    if len(data) < 4 * (count + 2) or int.from_bytes(data[:4], "little") != count:
        raise MalformedError("it has another number of strings than its shape")
    bounds = np.frombuffer(data, "<u4", count + 1, 4).tolist()
    if bounds != sorted(bounds) or bounds[-1] > len(data):
        raise MalformedError("its strings overlap, or are cut short")
    return np.array([data[start:end] for start, end in itertools.pairwise(bounds)], object)
