"""A frozen GraphDef, alone or as a SavedModel without variables. Its weights are its Const nodes.

Those inside one of its functions are named under that function. A constant's values are either raw bytes, or
a list in a field that depends on the dtype. A list that is too short has its last value repeated.
"""

import functools
import itertools
import math
import re
from typing import Any

import numpy as np

from weightsvc._base.errors import FormatError
from weightsvc._base.limits import MAX_RANK
from weightsvc._base.names import abridge, join
from weightsvc._checkpoint.boxes import Shape
from weightsvc._checkpoint.dtypes import DTYPES, ITEMSIZES, STRING, VARIANT, Array
from weightsvc._checkpoint.reader import Reader
from weightsvc._formats.format import Format
from weightsvc._formats.headers import parsing
from weightsvc._formats.protobuf import Message, root_message
from weightsvc._formats.tensorflow.dtypes import DTYPES_BY_NUMBER, LIST_FIELDS, QUANTISED_NUMBERS
from weightsvc._formats.tensors import Encoded, Plain, Tensor, TensorReader, stored_at, variant
from weightsvc._io.checksums import MalformedError
from weightsvc._io.files import File, Folder, Stretch

ORIGIN = "graphdef"
SAVED_MODEL = "saved_model.pb"
# A graph has no signature, but it starts with a node, that node's name, and the first letter of its op.
_START = re.compile(
    rb"(?s)\n[\x80-\xff]{0,4}[\0-\x7f]\n[\x80-\xff]?[\0-\x7f][\w.][\w./>-]*\x12[\x01-\x7f][A-Z_]"
)
_HEAD_BYTES = 2048
VARIABLE_OPS = ("Variable", "VariableV2", "VarHandleOp")

# The numbers of the fields, with a line for each of TensorFlow's messages.
_META_GRAPHS = 2  # SavedModel
_GRAPH = 2  # MetaGraphDef
_NODES, _LIBRARY = 1, 2  # GraphDef
_FUNCTIONS = 1  # FunctionDefLibrary
_SIGNATURE, _FUNCTION_NODES = 1, 3  # FunctionDef
_FUNCTION_NAME = 1  # OpDef
_NAME, _OP, _ATTRIBUTES = 1, 2, 5  # NodeDef
_KEY, _VALUE = 1, 2  # An entry of a map
_SHAPE_VALUE, _TENSOR = 7, 8  # AttrValue
_DTYPE, _SHAPE, _CONTENT, _FLOATS, _DOUBLES, _STRINGS = 1, 2, 4, 5, 6, 8  # TensorProto
_DIMENSIONS = 2  # TensorShapeProto
_SIZE = 1  # TensorShapeProto.Dim

# A packed list in one of these fields has the same bytes as an array.
_PACKED_LISTS = {"float32": _FLOATS, "float64": _DOUBLES}
# The numbers in these lists are not the values, but the values' bits as integers of this type.
_BITS_IN_LISTS = {"floats": "u4", "float_pairs": "u4", "doubles": "u8", "double_pairs": "u8", "halves": "u2"}


class _Frozen(Format):
    def recognises(self, file: File) -> bool:
        return _START.match(file.peek(0, _HEAD_BYTES)) is not None

    def open(self, file: File) -> Reader:
        with parsing(file, "GraphDef"), root_message(file) as graph:
            constants, variables = _read_graph(graph)
        if variables and not _has_weights(constants):
            names = abridge([variable.key for variable in variables])
            raise FormatError(
                f"{file} is a graph that is not frozen: the values of {names} lie in a checkpoint. Give the "
                "path of that."
            )
        return TensorReader(str(file), ORIGIN, [*constants, *variables], [file])

    def recognises_folder(self, folder: Folder) -> bool:
        file = folder.file(SAVED_MODEL)
        if file is None or folder.file("variables/variables.index"):
            return False
        ops = set()
        try:
            with root_message(file) as saved_model:
                for meta_graph in saved_model.messages(_META_GRAPHS):
                    ops |= {node.text(_OP) for node in meta_graph.message(_GRAPH).messages(_NODES)}
        except MalformedError:
            return False
        return bool(ops) and ops.isdisjoint(VARIABLE_OPS)

    def open_folder(self, folder: Folder) -> Reader:
        file = folder.file(SAVED_MODEL)
        assert file is not None
        with parsing(file, "SavedModel"), root_message(file) as saved_model:
            first_meta_graph = next(saved_model.messages(_META_GRAPHS))
            constants, _ = _read_graph(first_meta_graph.message(_GRAPH))
        # A computation that never had weights still has constants, such as axes. Those are no variables.
        if not _has_weights(constants):
            constants = []
        return TensorReader(str(folder), ORIGIN, constants, [file])


FORMAT = _Frozen()


def _has_weights(constants: list[Tensor]) -> bool:
    """Tell whether any constant looks like a weight: an array of floats that is not one repeated value."""
    for tensor in constants:
        is_real_valued = tensor.is_quantised or "float" in tensor.dtype
        if is_real_valued and isinstance(tensor.values, Plain) and math.prod(tensor.shape) > 1:
            return True
    return False


def _read_graph(graph: Message) -> tuple[list[Tensor], list[Tensor]]:
    """Return a graph's constants, also those inside its functions, and its variables as variants."""
    constants, variables = [], []
    for node in graph.messages(_NODES):
        op = node.text(_OP)
        if op == "Const":
            constants.append(_constant(node))
        elif op in VARIABLE_OPS:
            variables.append(_variable(node))
    for function in graph.message(_LIBRARY).messages(_FUNCTIONS):
        scope = function.message(_SIGNATURE).text(_FUNCTION_NAME)
        for node in function.messages(_FUNCTION_NODES):
            if node.text(_OP) == "Const":
                constants.append(_constant(node, scope))
    return constants, variables


def _variable(node: Message) -> Tensor:
    sizes = _sizes_in(_attribute_of(node, "shape").message(_SHAPE_VALUE))
    # A size that the graph leaves open is negative.
    shape = tuple(max(size, 0) for size in sizes)
    return variant(node.text(_NAME), shape, "it is a variable, whose value lies in a checkpoint")


def _constant(node: Message, scope: str = "") -> Tensor:
    key, tensor = join(scope, node.text(_NAME)), _attribute_of(node, "value").message(_TENSOR)
    shape = _sizes_in(tensor.message(_SHAPE))
    dtype_number = tensor.number(_DTYPE)
    dtype = DTYPES_BY_NUMBER.get(dtype_number, VARIANT)
    if dtype == VARIANT:
        return variant(key, shape, f"TensorFlow's dtype number {dtype_number} has no array form")

    count = math.prod(shape)
    raw = _raw_bytes(tensor, dtype, count)
    if raw and dtype == STRING:
        return variant(key, shape, "its strings are in an encoding of TensorFlow's runtime")
    if raw:
        values = stored_at(raw, key, dtype, shape, is_packed=False)
    else:
        strings = tensor.stretches(_STRINGS)
        repeated_bytes = max(count - len(strings), 0) * strings[-1].size if strings else 0
        values = Encoded(tensor.stretch, functools.partial(decode_list, dtype, count), repeated_bytes)
    return Tensor(key, dtype, shape, values, is_quantised=dtype_number in QUANTISED_NUMBERS)


def _attribute_of(node: Message, name: str) -> Message:
    """Return the AttrValue that a node has under this name."""
    for attribute in node.messages(_ATTRIBUTES):
        if attribute.text(_KEY) == name:
            return attribute.message(_VALUE)
    raise MalformedError(f"the node {node.text(_NAME)!r:.200} has no {name}")


def _sizes_in(shape: Message) -> Shape:
    # One axis beyond the limit is kept, so that the limit is what gets reported.
    dimensions = itertools.islice(shape.messages(_DIMENSIONS), MAX_RANK + 1)
    return tuple(dimension.number(_SIZE) for dimension in dimensions)


def _raw_bytes(tensor: Message, dtype: str, count: int) -> Stretch | None:
    """Return where all of a tensor's elements lie side by side, or None if they have to be decoded."""
    if content := [stretch for stretch in tensor.stretches(_CONTENT) if stretch.size]:
        return content[-1]
    if dtype in _PACKED_LISTS:
        listed = tensor.stretches(_PACKED_LISTS[dtype])
        if len(listed) == 1 and listed[0].size == count * ITEMSIZES[dtype]:
            return listed[0]
    return None


def decode_list(dtype: str, count: int, data: bytes) -> Array:
    """Return the values that a serialised tensor lists. An empty list stands for zeros, or empty strings."""
    from google.protobuf.message import DecodeError

    from weightsvc._formats.tensorflow.messages import TensorValues

    try:
        flat = _listed_values(TensorValues.FromString(data), dtype)
    except (DecodeError, ValueError):
        raise MalformedError("its values cannot be parsed") from None
    if flat.size > count:
        raise MalformedError(f"it lists {flat.size} values for {count} elements")
    if flat.size == 0:
        return np.full(1, b"" if dtype == STRING else 0, DTYPES[dtype])
    return flat


def _listed_values(tensor: Any, dtype: str) -> Array:
    element = DTYPES[dtype]
    # The floats of one byte are listed as bytes.
    if dtype not in LIST_FIELDS:
        return np.frombuffer(tensor.float8s, element)
    field = LIST_FIELDS[dtype]
    listed = getattr(tensor, field)
    if dtype == STRING:
        return np.array(listed, object)
    is_signed = field in ("ints", "longs", "halves")
    numbers = np.array(listed, np.int64 if is_signed else np.uint64)
    return numbers.astype(_BITS_IN_LISTS.get(field, element)).view(element)
