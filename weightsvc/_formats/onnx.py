"""ONNX: a graph's initializers, with their values inside it or in files beside it."""

import functools
import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from weightsvc._base.errors import FormatError, LimitError
from weightsvc._checkpoint.dtypes import DTYPES, ITEMSIZES, STRING, Array
from weightsvc._checkpoint.reader import Reader
from weightsvc._formats import placed
from weightsvc._formats.format import Format
from weightsvc._formats.neighbours import named_by
from weightsvc._formats.protobuf.wire import DELIMITED, VARINT, Message, root_message
from weightsvc._formats.tensorflow.encoding import read_varint
from weightsvc._io.checksums import MalformedError
from weightsvc._io.files import File, Stretch

ORIGIN = "onnx"
_DTYPES = {
    1: "float32", 2: "uint8", 3: "int8", 4: "uint16", 5: "int16", 6: "int32", 7: "int64", 8: STRING,
    9: "bool", 10: "float16", 11: "float64", 12: "uint32", 13: "uint64", 14: "complex64", 15: "complex128",
    16: "bfloat16", 17: "float8_e4m3fn", 18: "float8_e4m3fnuz", 19: "float8_e5m2", 20: "float8_e5m2fnuz",
    21: "uint4", 22: "int4", 23: "float4_e2m1fn", 24: "float8_e8m0fnu", 25: "uint2", 26: "int2",
}  # fmt: skip
# For each dtype, the number and the type of the list that holds it where there is no raw data.
_LISTS = {
    **dict.fromkeys(("float32", "complex64"), (4, "fixed32")),
    **dict.fromkeys(("float64", "complex128"), (10, "fixed64")),
    **dict.fromkeys(("uint32", "uint64"), (11, "uint64")),
    "int64": (7, "int64"),
    STRING: (6, "bytes"),
}
_LIST_OF_OTHERS = (5, "int32")

# The numbers of the fields, in ONNX's messages.
_GRAPH = 7
_NODES, _INITIALIZERS, _SPARSE_INITIALIZERS = 1, 5, 15
_INPUTS, _OUTPUTS, _OP, _ATTRIBUTES = 1, 2, 4, 5
_TENSOR, _SUBGRAPH, _SUBGRAPHS = 5, 6, 11
_DIMS, _DTYPE, _SEGMENT, _NAME, _RAW, _EXTERNAL, _LOCATION = 1, 2, 3, 8, 9, 13, 14
_SPARSE_VALUES, _SPARSE_DIMS = 1, 3
_KEY, _VALUE = 1, 2

_QUANTISING_OP = re.compile(r"[Qq]uantiz|^QLinear|^Q[A-Z]|Integer|NBits|Bnb4")
_MAX_FIELDS_BEFORE_GRAPH = 16
_MAX_DEPTH = 32


class _Onnx(Format):
    def recognises(self, file: File) -> bool:
        """It has no signature, but starts with the number of its IR, and soon comes to its graph."""
        if not re.match(rb"\x08[\x02-\x1f]", file.peek(0, 2)):
            return False
        offset = 2
        for _ in range(_MAX_FIELDS_BEFORE_GRAPH):
            try:
                tag, at = read_varint(head := file.peek(offset, 20), 0)
                value, at = read_varint(head, at)
            except MalformedError:
                break
            if tag == _GRAPH << 3 | DELIMITED:
                return True
            offset += at + (0 if tag & 7 == VARINT else value)
            if tag < 16 or tag & 7 not in (VARINT, DELIMITED) or offset >= file.size:
                break
        return False

    def open(self, file: File) -> Reader:
        with placed.parsing(file, "ONNX file"), root_message(file) as model:
            contents = _Contents(file)
            contents.add(model.message(_GRAPH))
        return placed.PlacedReader(str(file), ORIGIN, contents.weights(), contents.files.values())


FORMAT = _Onnx()


class _Contents:
    def __init__(self, file: File) -> None:
        self._file, self.files = file, {"": file}
        self._initializers: dict[str, placed.Tensor] = {}
        self._constants: dict[str, placed.Tensor] = {}
        self._quantised_inputs: set[str] = set()

    def add(self, graph: Message, depth: int = 0) -> None:
        if depth > _MAX_DEPTH:
            raise LimitError(f"{self._file} nests graphs beyond the limit of {_MAX_DEPTH} levels.")
        for tensor in graph.messages(_INITIALIZERS):
            _put(self._initializers, self._tensor(tensor.text(_NAME), tensor))
        for sparse in graph.messages(_SPARSE_INITIALIZERS):
            key, shape = sparse.message(_SPARSE_VALUES).text(_NAME), sparse.sizes(_SPARSE_DIMS)
            _put(self._initializers, placed.unreadable(key, shape, "it is a sparse tensor"))
        for node in graph.messages(_NODES):
            if _QUANTISING_OP.search(op := node.text(_OP)):
                self._quantised_inputs.update(node.texts(_INPUTS))
            for attribute in node.messages(_ATTRIBUTES):
                if op == "Constant" and attribute.stretches(_TENSOR):
                    _put(self._constants, self._tensor(node.text(_OUTPUTS), attribute.message(_TENSOR)))
                for inner in (*attribute.messages(_SUBGRAPH), *attribute.messages(_SUBGRAPHS)):
                    self.add(inner, depth + 1)

    def weights(self) -> Iterator[placed.Tensor]:
        """Some exporters write no initializers, and keep the weights in Constant nodes."""
        if self._initializers:
            placed.warn_of_weights(f"Constant nodes in {self._file}", self._constants.values())
        if not (self._initializers or self._constants):
            raise FormatError(f"{self._file} is an ONNX file that holds no tensors.")
        for key, tensor in (self._initializers or self._constants).items():
            # An embedding reaches its dequantisation only through a Gather.
            is_narrow = ITEMSIZES[tensor.dtype] == 1 and tensor.dtype != "bool"
            is_input = key in self._quantised_inputs and "int" in tensor.dtype
            is_quantised = is_input or (is_narrow and bool(self._quantised_inputs))
            yield tensor._replace(name=key.replace(".", "/").strip("/"), is_quantised=is_quantised)

    def _tensor(self, key: str, tensor: Message) -> placed.Tensor:
        shape, dtype = tensor.sizes(_DIMS), _DTYPES.get(tensor.number(_DTYPE))
        if dtype is None:
            return placed.unreadable(
                key, shape, f"ONNX's dtype number {tensor.number(_DTYPE)} has no array form"
            )
        if tensor.stretches(_SEGMENT):
            return placed.unreadable(key, shape, "it is a segment of a tensor")
        field, kind = _LISTS.get(dtype, _LIST_OF_OTHERS)
        raw = tensor.stretches(_RAW)
        if tensor.number(_LOCATION):
            raw = [self._external(key, tensor)]
        elif not raw and kind.startswith("fixed") and len(tensor.stretches(field)) == 1:
            raw = tensor.stretches(field)
        if raw and dtype != STRING:
            return placed.Tensor(key, dtype, shape, placed.stored_at(raw[-1], key, dtype, shape))
        decode = functools.partial(_decode, dtype, math.prod(shape))
        return placed.Tensor(key, dtype, shape, placed.Encoded(tensor.stretch, decode))

    def _external(self, key: str, tensor: Message) -> Stretch:
        fields = {pair.text(_KEY): pair.text(_VALUE) for pair in tensor.messages(_EXTERNAL)}
        if not (name := fields.get("location", "")) or name not in self.files:
            self.files[name] = named_by(self._file, name, f"{key!r:.200}")
        offset, length = fields.get("offset") or "0", fields.get("length")
        if not all(re.fullmatch("[0-9]{1,19}", number) for number in (offset, length or "0")):
            raise MalformedError(f"the offset or length of {key!r:.200} is no number")
        file = self.files[name]
        if int(offset) + int(length or 0) > file.size:
            raise MalformedError(f"{file} is cut short")
        return Stretch(file, int(offset), int(length) if length else file.size - int(offset))


def _put(tensors: dict[str, placed.Tensor], tensor: placed.Tensor) -> None:
    """The branches of an If may use one name."""
    key = tensor.key if tensor.key not in tensors else f"{tensor.key}~{len(tensors)}"
    tensors[key] = tensor._replace(key=key)


@functools.cache
def _list_message(field: int, kind: str) -> Any:
    from weightsvc._formats.protobuf.declared import declare

    return declare({"Tensor": {"values": (field, [kind])}})["Tensor"]


def _decode(dtype: str, count: int, data: bytes) -> Array:
    from google.protobuf.message import DecodeError

    field, kind = _LISTS.get(dtype, _LIST_OF_OTHERS)
    try:
        values = _list_message(field, kind).FromString(data).values
        flat = np.array(values, object if dtype == STRING else kind.replace("fixed", "uint"))
        if dtype != STRING and not kind.startswith("fixed"):
            # Each holds the bits of one element, or one byte of packed ones.
            flat = flat.astype(f"u{ITEMSIZES[dtype]}")
        if bits := placed.PACKED_BITS.get(dtype):
            flat = placed.unpack(flat, bits)[:count]
        flat = flat.view(DTYPES[dtype])
    except (DecodeError, ValueError):
        raise MalformedError("its values cannot be parsed") from None
    if flat.size != count:
        raise MalformedError(f"it lists {flat.size} values for {count} elements")
    return flat
