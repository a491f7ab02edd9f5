"""A frozen GraphDef, alone or as a SavedModel without variables. Its weights are its Const nodes."""

import contextlib
import functools
import itertools
import math
import re
import warnings

import numpy as np

from weightsvc._base.errors import FormatError
from weightsvc._base.limits import MAX_RANK
from weightsvc._base.names import abridge
from weightsvc._checkpoint.dtypes import DTYPES, ITEMSIZES, STRING, VARIANT, Array
from weightsvc._checkpoint.reader import Reader
from weightsvc._formats import placed
from weightsvc._formats.format import Format
from weightsvc._formats.protobuf.wire import Message, root_message
from weightsvc._formats.tensorflow.dtypes import DTYPES_BY_NUMBER, QUANTISED_NUMBERS
from weightsvc._io.checksums import MalformedError
from weightsvc._io.files import File, Folder

ORIGIN = "graphdef"
_SAVED_MODEL = "saved_model.pb"
# The first node, its name, and its op.
_START = re.compile(
    rb"(?s)\n[\x80-\xff]{0,4}[\0-\x7f]\n[\x80-\xff]?[\0-\x7f][\w.][\w./>-]*\x12[\x01-\x7f][A-Z_]"
)
_HEAD_BYTES = 2048
_VARIABLE_OPS = ("Variable", "VariableV2", "VarHandleOp")

# The numbers of the fields, in TensorFlow's messages.
_META_GRAPHS, _GRAPH, _NODES = 2, 2, 1
_LIBRARY, _FUNCTIONS, _FUNCTION_NODES = 2, 1, 3
_NAME, _OP, _ATTRIBUTES = 1, 2, 5
_KEY, _VALUE, _TENSOR = 1, 2, 8
_DTYPE, _SHAPE, _CONTENT, _STRINGS, _DIMENSIONS, _SIZE = 1, 2, 4, 8, 2, 1
# For each dtype, the list that holds it where there is no content, and the type of that list's bits.
_LISTS = {
    "float32": ("floats", "u4"), "float64": ("doubles", "u8"), "complex64": ("float_pairs", "u4"),
    "complex128": ("double_pairs", "u8"), "float16": ("halves", "u2"), "bfloat16": ("halves", "u2"),
    "int64": ("longs", "i8"), "uint32": ("uints", "u4"), "uint64": ("ulongs", "u8"), "bool": ("bools", "?"),
    STRING: ("strings", "O"),
}  # fmt: skip
_PACKED_LISTS = {"float32": 5, "float64": 6}


class _Frozen(Format):
    def recognises(self, file: File) -> bool:
        return _START.match(file.peek(0, _HEAD_BYTES)) is not None

    def open(self, file: File) -> Reader:
        with placed.parsing(file, "GraphDef"), root_message(file) as graph:
            constants, variables = _contents(graph)
            _warn_of_functions(graph)
        if variables and not _has_weights(constants):
            raise FormatError(
                f"{file} is a graph that is not frozen: the values of {abridge(variables)} lie in a "
                "checkpoint. Give the path of that."
            )
        if variables:
            warnings.warn(f"{file} lacks the values of its variables {abridge(variables)}.", stacklevel=2)
        return placed.PlacedReader(str(file), ORIGIN, constants, [file])

    def recognises_folder(self, folder: Folder) -> bool:
        if (file := folder.file(_SAVED_MODEL)) and not folder.file("variables/variables.index"):
            with contextlib.suppress(MalformedError), root_message(file) as saved:
                graphs = [meta.message(_GRAPH) for meta in saved.messages(_META_GRAPHS)]
                nodes = [node.text(_OP) for graph in graphs for node in graph.messages(_NODES)]
                return bool(nodes) and set(nodes).isdisjoint(_VARIABLE_OPS)
        return False

    def open_folder(self, folder: Folder) -> Reader:
        file = folder.file(_SAVED_MODEL)
        assert file is not None
        with placed.parsing(file, "SavedModel"), root_message(file) as saved:
            constants, _ = _contents(graph := next(saved.messages(_META_GRAPHS)).message(_GRAPH))
            _warn_of_functions(graph)
        # Otherwise it is no frozen network, but a computation that never had weights.
        return placed.PlacedReader(str(folder), ORIGIN, constants if _has_weights(constants) else (), [file])


FORMAT = _Frozen()


def _has_weights(constants: list[placed.Tensor]) -> bool:
    return any(
        (tensor.is_quantised or "float" in tensor.dtype)
        and isinstance(tensor.values, placed.Plain)
        and math.prod(tensor.shape) > 1
        for tensor in constants
    )


def _contents(graph: Message) -> tuple[list[placed.Tensor], list[str]]:
    """Return its constants, and the names of its variables."""
    constants: list[placed.Tensor] = []
    variables = []
    for node in graph.messages(_NODES):
        if (op := node.text(_OP)) == "Const":
            constants.append(_constant(node.text(_NAME), _value_of(node)))
        elif op in _VARIABLE_OPS:
            variables.append(node.text(_NAME))
    return constants, variables


def _warn_of_functions(graph: Message) -> None:
    functions = graph.message(_LIBRARY).messages(_FUNCTIONS)
    nodes = (node for function in functions for node in function.messages(_FUNCTION_NODES))
    tensors = (_constant(node.text(_NAME), _value_of(node)) for node in nodes if node.text(_OP) == "Const")
    placed.warn_of_weights(f"Constants inside functions in {graph.stretch.file}", tensors)


def _value_of(node: Message) -> Message:
    for attribute in node.messages(_ATTRIBUTES):
        if attribute.text(_KEY) == "value":
            return attribute.message(_VALUE).message(_TENSOR)
    raise MalformedError(f"the constant {node.text(_NAME)!r:.200} has no value")


def _constant(key: str, tensor: Message) -> placed.Tensor:
    dimensions = itertools.islice(tensor.message(_SHAPE).messages(_DIMENSIONS), MAX_RANK + 1)
    shape, number = tuple(dimension.number(_SIZE) for dimension in dimensions), tensor.number(_DTYPE)
    if (dtype := DTYPES_BY_NUMBER.get(number, VARIANT)) == VARIANT:
        return placed.unreadable(key, shape, f"TensorFlow's dtype number {number} has no array form")
    count = math.prod(shape)
    content = [stretch for stretch in tensor.stretches(_CONTENT) if stretch.size]
    listed = tensor.stretches(_PACKED_LISTS.get(dtype, 0))
    if content and dtype == STRING:
        return placed.unreadable(key, shape, "its strings are in an encoding of TensorFlow's runtime")
    if not content and len(listed) == 1 and listed[0].size == count * ITEMSIZES[dtype]:
        content = listed
    if content:
        # Unlike other formats, TensorFlow gives the smallest types a byte each.
        values = placed.stored_at(content[-1], key, "uint8" if dtype in placed.PACKED_BITS else dtype, shape)
    else:
        strings = tensor.stretches(_STRINGS)
        repeated = (count - len(strings)) * strings[-1].size if strings else 0
        values = placed.Encoded(tensor.stretch, functools.partial(_decode, dtype, count), max(repeated, 0))
    return placed.Tensor(key, dtype, shape, values, is_quantised=number in QUANTISED_NUMBERS)


def _decode(dtype: str, count: int, data: bytes) -> Array:
    from google.protobuf.message import DecodeError

    from weightsvc._formats.tensorflow.messages import TensorValues

    field, bits = _LISTS.get(dtype, ("ints", DTYPES[dtype]))
    try:
        tensor = TensorValues.FromString(data)
        if "float8" in dtype or "float4" in dtype:
            flat = np.frombuffer(tensor.float8s, DTYPES[dtype])
        else:
            wide = {STRING: "O", "int64": "i8"}.get(dtype, "i8" if field in ("ints", "halves") else "u8")
            flat = np.array(getattr(tensor, field), wide).astype(bits).view(DTYPES[dtype])
    except (DecodeError, ValueError):
        raise MalformedError("its values cannot be parsed") from None
    if flat.size > count:
        raise MalformedError(f"it lists {flat.size} values for {count} elements")
    return flat if flat.size else np.full(1, b"" if dtype == STRING else 0, DTYPES[dtype])
