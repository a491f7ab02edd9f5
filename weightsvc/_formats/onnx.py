"""ONNX: the initializers of a graph and its subgraphs, or else its Constant nodes.

A tensor's values are raw bytes, a list of numbers in a field that depends on the dtype, or a range of another
file beside the model.
"""

import functools
import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from weightsvc._base.errors import FormatError, LimitError
from weightsvc._checkpoint.dtypes import DTYPES, ITEMSIZES, STRING, Array
from weightsvc._checkpoint.reader import Reader
from weightsvc._formats.format import Format
from weightsvc._formats.headers import parsing
from weightsvc._formats.protobuf import (
    DELIMITED,
    FIELD_HEAD_BYTES,
    VARINT,
    Message,
    declare,
    read_varint,
    root_message,
)
from weightsvc._formats.shards import file_named_by
from weightsvc._formats.tensors import (
    PACKED_BITS,
    Encoded,
    Tensor,
    TensorReader,
    stored_at,
    unpack,
    variant,
    warn_of_weights,
)
from weightsvc._io.checksums import MalformedError
from weightsvc._io.files import File, Stretch

ORIGIN = "onnx"
_DTYPES = {
    1: "float32", 2: "uint8", 3: "int8", 4: "uint16", 5: "int16", 6: "int32", 7: "int64", 8: STRING,
    9: "bool", 10: "float16", 11: "float64", 12: "uint32", 13: "uint64", 14: "complex64", 15: "complex128",
    16: "bfloat16", 17: "float8_e4m3fn", 18: "float8_e4m3fnuz", 19: "float8_e5m2", 20: "float8_e5m2fnuz",
    21: "uint4", 22: "int4", 23: "float4_e2m1fn", 24: "float8_e8m0fnu", 25: "uint2", 26: "int2",
}  # fmt: skip
# For each dtype, the number and the type of the field that lists its values where there are no raw bytes.
# Floats are declared as integers of the same width, which keeps their bits.
_LIST_FIELDS = {
    "float32": (4, "fixed32"), "complex64": (4, "fixed32"),
    "float64": (10, "fixed64"), "complex128": (10, "fixed64"),
    "uint32": (11, "uint64"), "uint64": (11, "uint64"), "int64": (7, "int64"), STRING: (6, "bytes"),
}  # fmt: skip
_DEFAULT_LIST_FIELD = (5, "int32")

# The numbers of the fields, with a line for each of ONNX's messages.
_IR_VERSION, _GRAPH = 1, 7  # ModelProto
_NODES, _INITIALIZERS, _SPARSE_INITIALIZERS = 1, 5, 15  # GraphProto
_INPUTS, _OUTPUTS, _OP, _ATTRIBUTES = 1, 2, 4, 5  # NodeProto
_TENSOR, _SUBGRAPH, _SUBGRAPHS = 5, 6, 11  # AttributeProto
_DIMS, _DTYPE, _SEGMENT, _NAME, _RAW, _EXTERNAL_DATA, _IS_EXTERNAL = 1, 2, 3, 8, 9, 13, 14  # TensorProto
_SPARSE_VALUES, _SPARSE_DIMS = 1, 3  # SparseTensorProto
_KEY, _VALUE = 1, 2  # StringStringEntryProto

# The field _IR_VERSION, with a version that exists or soon may.
_START = re.compile(rb"\x08[\x02-\x1f]")
_MAX_FIELDS_BEFORE_GRAPH = 16
_QUANTISING_OP = re.compile(r"[Qq]uantiz|^QLinear|^Q[A-Z]|Integer|NBits|Bnb4")
_MAX_GRAPH_DEPTH = 32


class _Onnx(Format):
    def recognises(self, file: File) -> bool:
        # A model has no signature, but it starts with its version, and soon comes to its graph.
        if not _START.match(file.peek(0, 2)):
            return False
        offset = 2
        for _ in range(_MAX_FIELDS_BEFORE_GRAPH):
            head = file.peek(offset, FIELD_HEAD_BYTES)
            try:
                tag, head_size = read_varint(head, 0)
                value, head_size = read_varint(head, head_size)
            except MalformedError:
                return False
            field, wire_type = divmod(tag, 8)
            if (field, wire_type) == (_GRAPH, DELIMITED):
                return True
            offset += head_size
            if wire_type == DELIMITED:
                offset += value
            if field <= _IR_VERSION or wire_type not in (VARINT, DELIMITED) or offset >= file.size:
                return False
        return False

    def open(self, file: File) -> Reader:
        contents = _Contents(file)
        with parsing(file, "ONNX file"), root_message(file) as model:
            contents.add_graph(model.message(_GRAPH))
        return TensorReader(str(file), ORIGIN, contents.weights(), [file, *contents.external_files.values()])


FORMAT = _Onnx()


class _Contents:
    """Collects the tensors of a model's graphs."""

    def __init__(self, file: File) -> None:
        self.external_files: dict[str, File] = {}
        self._file = file
        self._initializers: dict[str, Tensor] = {}
        self._constants: dict[str, Tensor] = {}
        self._inputs_of_quantising_ops: set[str] = set()

    def add_graph(self, graph: Message, depth: int = 0) -> None:
        if depth > _MAX_GRAPH_DEPTH:
            raise LimitError(f"{self._file} nests graphs beyond the limit of {_MAX_GRAPH_DEPTH} levels.")
        for message in graph.messages(_INITIALIZERS):
            _add(self._initializers, self._tensor(message.text(_NAME), message))
        for sparse in graph.messages(_SPARSE_INITIALIZERS):
            key, shape = sparse.message(_SPARSE_VALUES).text(_NAME), sparse.shape(_SPARSE_DIMS)
            _add(self._initializers, variant(key, shape, "it is a sparse tensor"))
        for node in graph.messages(_NODES):
            op = node.text(_OP)
            if _QUANTISING_OP.search(op):
                self._inputs_of_quantising_ops.update(node.texts(_INPUTS))
            for attribute in node.messages(_ATTRIBUTES):
                if op == "Constant" and attribute.stretches(_TENSOR):
                    _add(self._constants, self._tensor(node.text(_OUTPUTS), attribute.message(_TENSOR)))
                for subgraph in (*attribute.messages(_SUBGRAPH), *attribute.messages(_SUBGRAPHS)):
                    self.add_graph(subgraph, depth + 1)

    def weights(self) -> Iterator[Tensor]:
        """Yield the initializers. If there are none, the exporter kept the weights in Constant nodes."""
        if self._initializers:
            warn_of_weights(f"Constant nodes in {self._file}", self._constants.values())
            weights = self._initializers
        elif self._constants:
            weights = self._constants
        else:
            raise FormatError(f"{self._file} is an ONNX file that holds no tensors.")
        for key, tensor in weights.items():
            name = key.replace(".", "/").strip("/")
            yield tensor._replace(name=name, is_quantised=self._is_quantised(tensor))

    def _is_quantised(self, tensor: Tensor) -> bool:
        if tensor.key in self._inputs_of_quantising_ops and "int" in tensor.dtype:
            return True
        # An embedding reaches its dequantising op only through a Gather. So in a model that has such ops,
        # every tensor of one-byte numbers counts.
        is_one_byte = ITEMSIZES[tensor.dtype] == 1 and tensor.dtype != "bool"
        return is_one_byte and bool(self._inputs_of_quantising_ops)

    def _tensor(self, key: str, message: Message) -> Tensor:
        shape, dtype_number = message.shape(_DIMS), message.number(_DTYPE)
        if dtype_number not in _DTYPES:
            return variant(key, shape, f"ONNX's dtype number {dtype_number} has no array form")
        if message.stretches(_SEGMENT):
            return variant(key, shape, "it is a segment of a tensor")
        dtype = _DTYPES[dtype_number]
        raw = self._raw_bytes(key, dtype, message)
        if raw and dtype != STRING:
            return Tensor(key, dtype, shape, stored_at(raw, key, dtype, shape))
        decode = functools.partial(_decode_list, dtype, math.prod(shape))
        return Tensor(key, dtype, shape, Encoded(message.stretch, decode))

    def _raw_bytes(self, key: str, dtype: str, message: Message) -> Stretch | None:
        """Return where a tensor's elements lie side by side, or None if they have to be decoded."""
        if message.number(_IS_EXTERNAL):
            return self._external_bytes(key, message)
        if raw := message.stretches(_RAW):
            return raw[-1]
        # A packed list of floats has the same bytes as an array.
        field, field_type = _LIST_FIELDS.get(dtype, _DEFAULT_LIST_FIELD)
        listed = message.stretches(field)
        if field_type.startswith("fixed") and len(listed) == 1:
            return listed[0]
        return None

    def _external_bytes(self, key: str, message: Message) -> Stretch:
        fields = {pair.text(_KEY): pair.text(_VALUE) for pair in message.messages(_EXTERNAL_DATA)}
        name = fields.get("location", "")
        if name not in self.external_files:
            self.external_files[name] = file_named_by(self._file, name, f"{key!r:.200}")
        file = self.external_files[name]
        offset, length = fields.get("offset") or "0", fields.get("length")
        if not all(re.fullmatch("[0-9]{1,19}", number) for number in (offset, length or "0")):
            raise MalformedError(f"the offset or length of {key!r:.200} is no number")
        available = file.size - int(offset)
        size = int(length) if length else available
        if not 0 <= size <= available:
            raise MalformedError(f"{file} is cut short")
        return Stretch(file, int(offset), size)


def _add(tensors: dict[str, Tensor], tensor: Tensor) -> None:
    """Add a tensor by its key, which gets a number if it is taken. Both branches of an If may use a name."""
    if tensor.key in tensors:
        tensor = tensor._replace(key=f"{tensor.key}~{len(tensors)}")
    tensors[tensor.key] = tensor


def _decode_list(dtype: str, count: int, data: bytes) -> Array:
    """Return the `count` elements that a serialised tensor lists, as a flat array."""
    from google.protobuf.message import DecodeError

    field, field_type = _LIST_FIELDS.get(dtype, _DEFAULT_LIST_FIELD)
    try:
        values = _message_with_list(field, field_type).FromString(data).values
        if dtype == STRING:
            flat = np.array(values, object)
        elif field_type.startswith("fixed"):
            flat = np.array(values, field_type.replace("fixed", "uint"))
        else:
            # Each number holds the bits of one element, or one byte of packed elements.
            flat = np.array(values, field_type).astype(f"u{ITEMSIZES[dtype]}")
        if dtype in PACKED_BITS:
            flat = unpack(flat, PACKED_BITS[dtype])[:count]
        flat = flat.view(DTYPES[dtype])
    except (DecodeError, ValueError):
        raise MalformedError("its values cannot be parsed") from None
    if flat.size != count:
        raise MalformedError(f"it lists {flat.size} values for {count} elements")
    return flat


@functools.cache
def _message_with_list(field: int, field_type: str) -> Any:
    """Return a message class that has only this repeated field, as `values`."""
    return declare({"Tensor": {"values": (field, [field_type])}})["Tensor"]
