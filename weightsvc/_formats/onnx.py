"""ONNX: the initializers and the constants of a graph, of its subgraphs and of the model's functions.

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
from weightsvc._base.names import CONSTANTS_SCOPE
from weightsvc._checkpoint.dtypes import DTYPES, ITEMSIZES, STRING, Array
from weightsvc._checkpoint.reader import Reader
from weightsvc._formats.format import Format
from weightsvc._formats.headers import parsing, read_header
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
    hidden_name,
    in_memory,
    stored_at,
    unpack,
    variant,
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
_IR_VERSION, _GRAPH, _FUNCTIONS = 1, 7, 25  # ModelProto
_NODES, _INITIALIZERS, _SPARSE_INITIALIZERS = 1, 5, 15  # GraphProto
_FUNCTION_NAME, _FUNCTION_NODES, _DEFAULT_ATTRIBUTES = 1, 7, 11  # FunctionProto
_INPUTS, _OUTPUTS, _OP, _ATTRIBUTES, _DOMAIN = 1, 2, 4, 5, 7  # NodeProto
_ATTRIBUTE_NAME, _TENSOR, _SUBGRAPH, _SUBGRAPHS, _SPARSE_TENSOR, _KIND = 1, 5, 6, 11, 22, 20  # AttributeProto
_DIMS, _DTYPE, _SEGMENT, _NAME, _RAW, _EXTERNAL_DATA, _IS_EXTERNAL = 1, 2, 3, 8, 9, 13, 14  # TensorProto
_SPARSE_VALUES, _SPARSE_INDICES, _SPARSE_DIMS = 1, 2, 3  # SparseTensorProto
_KEY, _VALUE = 1, 2  # StringStringEntryProto

# For each kind of attribute that is a list: its dtype, and the number and the type of its field.
_LIST_ATTRIBUTES = {6: ("float32", 7, "float"), 7: ("int64", 8, "int64"), 8: ("object", 9, "bytes")}
# The lists among the attributes of these ops are values, such as coefficients, trees and vocabularies.
_OPS_WITH_LISTS, _DOMAIN_WITH_LISTS = ("Constant", "TfIdfVectorizer"), "ai.onnx.ml"
# From this many elements on, integers are probably values, and not a shape or a list of axes.
_MANY_INTEGERS = 1024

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
            for function in model.messages(_FUNCTIONS):
                contents.add_function(function)
        listed, hidden = contents.listed_and_hidden()
        return TensorReader(
            str(file), ORIGIN, listed, [file, *contents.external_files.values()], hidden=hidden
        )


FORMAT = _Onnx()


class _Contents:
    """Collects the tensors of a model's graphs."""

    def __init__(self, file: File) -> None:
        self.external_files: dict[str, File] = {}
        self._file = file
        self._initializers: dict[str, Tensor] = {}
        self._constants: dict[str, Tensor] = {}
        # The tensors and lists that are attributes of other ops than Constant.
        self._attributes: dict[str, Tensor] = {}
        self._inputs_of_quantising_ops: set[str] = set()
        self._sparse_keys: set[str] = set()

    def add_graph(self, graph: Message, depth: int = 0) -> None:
        if depth > _MAX_GRAPH_DEPTH:
            raise LimitError(f"{self._file} nests graphs beyond the limit of {_MAX_GRAPH_DEPTH} levels.")
        for message in graph.messages(_INITIALIZERS):
            _add(self._initializers, self._tensor(message.text(_NAME), message))
        for sparse in graph.messages(_SPARSE_INITIALIZERS):
            for component in self._components(sparse.message(_SPARSE_VALUES).text(_NAME), sparse):
                _add(self._initializers, component)
        for node in graph.messages(_NODES):
            self._add_node(node, "", depth)

    def add_function(self, function: Message) -> None:
        """Add the constants of a function. Its names are its own, so they go under the function's name."""
        prefix = function.text(_FUNCTION_NAME) + "/"
        for attribute in function.messages(_DEFAULT_ATTRIBUTES):
            for tensor in self._tensors_in(
                prefix + attribute.text(_ATTRIBUTE_NAME), attribute, with_lists=False
            ):
                _add(self._attributes, tensor)
        for node in function.messages(_FUNCTION_NODES):
            self._add_node(node, prefix, depth=0)

    def listed_and_hidden(self) -> tuple[list[Tensor], list[Tensor]]:
        """Return the tensors that may be weights, and the constants that are only a part of the graph."""
        listed = dict(self._initializers)
        hidden: dict[str, Tensor] = {}
        for constant in self._constants.values():
            # Without initializers, the exporter has kept all the weights in Constant nodes.
            if not self._initializers or self._may_be_weight(constant):
                _add(listed, constant)
            else:
                _add(hidden, constant._replace(key=hidden_name(CONSTANTS_SCOPE, constant.key.strip("/"))))
        for attribute in self._attributes.values():
            _add(listed, attribute)
        if not listed:
            raise FormatError(f"{self._file} is an ONNX file that holds no tensors.")
        named = [
            tensor._replace(name=key.replace(".", "/").strip("/"), is_quantised=self._is_quantised(tensor))
            for key, tensor in listed.items()
        ]
        return named, list(hidden.values())

    def _add_node(self, node: Message, prefix: str, depth: int) -> None:
        op = node.text(_OP)
        if _QUANTISING_OP.search(op):
            self._inputs_of_quantising_ops.update(prefix + name for name in node.texts(_INPUTS))
        with_lists = op in _OPS_WITH_LISTS or node.text(_DOMAIN) == _DOMAIN_WITH_LISTS
        output = prefix + node.text(_OUTPUTS)
        for attribute in node.messages(_ATTRIBUTES):
            if op == "Constant":
                for tensor in self._tensors_in(output, attribute, with_lists=True):
                    _add(self._constants, tensor)
            # The attribute of ConstantOfShape is the one number with which it fills its output.
            elif op != "ConstantOfShape":
                key = f"{output}/{attribute.text(_ATTRIBUTE_NAME)}"
                for tensor in self._tensors_in(key, attribute, with_lists=with_lists):
                    _add(self._attributes, tensor)
            for subgraph in (*attribute.messages(_SUBGRAPH), *attribute.messages(_SUBGRAPHS)):
                self.add_graph(subgraph, depth + 1)

    def _tensors_in(self, key: str, attribute: Message, *, with_lists: bool) -> Iterator[Tensor]:
        """Yield the tensor that an attribute holds, or the components of a sparse one."""
        if attribute.stretches(_TENSOR):
            yield self._tensor(key, attribute.message(_TENSOR))
        elif attribute.stretches(_SPARSE_TENSOR):
            yield from self._components(key, attribute.message(_SPARSE_TENSOR))
        elif with_lists and attribute.number(_KIND) in _LIST_ATTRIBUTES:
            dtype, field, field_type = _LIST_ATTRIBUTES[attribute.number(_KIND)]
            serialised = read_header(*attribute.stretch, f"{key!r:.200} in {self._file}")
            yield in_memory(key, np.array(_parse_list(field, field_type, serialised), dtype))

    def _components(self, key: str, sparse: Message) -> list[Tensor]:
        """Return what a sparse tensor consists of. Nothing gets its own key, since nothing is the whole."""
        components = [
            self._tensor(f"{key}/indices", sparse.message(_SPARSE_INDICES)),
            self._tensor(f"{key}/values", sparse.message(_SPARSE_VALUES)),
            in_memory(f"{key}/size", np.array(sparse.shape(_SPARSE_DIMS), np.int64)),
        ]
        self._sparse_keys.update(component.key for component in components)
        return components

    def _may_be_weight(self, constant: Tensor) -> bool:
        """Tell a constant from the graph's shapes, axes and single numbers, such as an epsilon."""
        if constant.key in self._inputs_of_quantising_ops or constant.key in self._sparse_keys:
            return True
        count = math.prod(constant.shape)
        if constant.dtype in ("int32", "int64"):
            return count >= _MANY_INTEGERS
        return count > 1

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
    field, field_type = _LIST_FIELDS.get(dtype, _DEFAULT_LIST_FIELD)
    values = _parse_list(field, field_type, data)
    try:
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
    except ValueError:
        raise MalformedError("its values cannot be parsed") from None
    if flat.size != count:
        raise MalformedError(f"it lists {flat.size} values for {count} elements")
    return flat


def _parse_list(field: int, field_type: str, data: bytes) -> Any:
    """Return the values of a repeated field in a serialised message."""
    from google.protobuf.message import DecodeError

    try:
        return _message_with_list(field, field_type).FromString(data).values
    except DecodeError:
        raise MalformedError("a list of values cannot be parsed") from None


@functools.cache
def _message_with_list(field: int, field_type: str) -> Any:
    """Return a message class that has only this repeated field, as `values`."""
    return declare({"Tensor": {"values": (field, [field_type])}})["Tensor"]
