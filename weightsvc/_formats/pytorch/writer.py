"""Writing what `torch.save` would, without PyTorch and with a few tensors in memory at a time.

The pickle comes first, and refers to each tensor's storage by a number. It uses only the calls and opcodes
that `torch.save` uses for the same values, so `torch.load` takes it with `weights_only` where it took those.
"""

import math
import pickle
import re
import struct
import warnings
import zipfile
from collections import Counter, OrderedDict, deque
from collections.abc import Iterable
from typing import Any

from weightsvc._base.errors import FormatError
from weightsvc._base.names import abridge
from weightsvc._checkpoint.checkpoint import (
    Checkpoint,
    Variable,
    dtype_of,
    full_name_of,
    label_of,
    nbytes_of,
    whole_of,
)
from weightsvc._checkpoint.dtypes import byte_view
from weightsvc._checkpoint.nests import (
    ABSENT,
    Foreign,
    Leaf,
    Special,
    as_kind,
    has_plain_values,
    leaves_of,
    nest_of,
    read_nest,
)
from weightsvc._checkpoint.partial import Losses
from weightsvc._checkpoint.selection import select_all
from weightsvc._checkpoint.streaming import Progress, Stream
from weightsvc._formats.format import is_from
from weightsvc._formats.pytorch.reader import ORIGIN
from weightsvc._formats.pytorch.state_dicts import TENSOR_KINDS, came_from_pytorch, variables_by_torch_key
from weightsvc._io.local import Output

_PROTOCOL = 2
# The dtypes that have a class of storage, such as FloatStorage. The others lie in a storage of bytes.
_STORAGE_KINDS = {
    "float64": "Double", "float32": "Float", "float16": "Half", "bfloat16": "BFloat16", "bool": "Bool",
    "int64": "Long", "int32": "Int", "int16": "Short", "int8": "Char", "uint8": "Byte",
    "complex128": "ComplexDouble", "complex64": "ComplexFloat",
}  # fmt: skip
_DTYPES = {
    *_STORAGE_KINDS, "uint16", "uint32", "uint64",
    "float8_e4m3fn", "float8_e5m2", "float8_e8m0fnu", "float8_e4m3fnuz", "float8_e5m2fnuz",
}  # fmt: skip
_QUANTISED_KINDS = {"int8": "QInt8", "uint8": "QUInt8", "int32": "QInt32"}
_DTYPE_NAME = re.compile(r"bool|(q?u?int|b?float|complex|bits)[0-9]\w*", re.ASCII)
# `torch.load(mmap=True)` uses the storages where they lie, so each starts at a multiple of this.
_ALIGNMENT = 64
# A member's header, apart from its name and its padding: the fixed part, zip64's field and the padding's tag.
_HEADER_BYTES = 30 + 20 + 4
_PADDING_TAG = b"FB"


def nest_to_write(checkpoint: Checkpoint) -> Any:
    """Return the stored nest if it is PyTorch's or has plain values, and else a state_dict of tensors."""
    nest = nest_of(checkpoint)
    if nest is not ABSENT and (came_from_pytorch(checkpoint) or has_plain_values(nest)):
        return nest
    by_key = variables_by_torch_key(checkpoint, ORIGIN)
    leaves = {key: Leaf(full_name_of(variable)) for key, variable in by_key.items()}
    if is_from(checkpoint, ORIGIN):
        return _nested_by_slashes(leaves) or leaves
    dotted = {key.replace("/", "."): leaf for key, leaf in leaves.items()}
    return dotted if len(dotted) == len(leaves) else leaves


def _nested_by_slashes(leaves: dict[str, Leaf]) -> dict[str, Any] | None:
    """Return the dicts that the slashes in a file's keys stand for, or None if the keys contradict those."""
    root: dict[str, Any] = {}
    for key, leaf in leaves.items():
        *path, last = key.split("/")
        inner = root
        for step in path:
            inner = inner.setdefault(step, {})
            if isinstance(inner, Leaf):
                return None
        if inner.setdefault(last, leaf) is not leaf:
            return None
    return root


def losses_of(checkpoint: Checkpoint) -> Losses:
    """Return the variables that have no place in the nest, or a dtype that PyTorch lacks."""
    whole = whole_of(checkpoint)
    why = "it was part of an object that only its own code could rebuild"
    unplaced = dict.fromkeys(checkpoint.values(), why)
    losses = {}
    for leaf in leaves_of(nest_to_write(checkpoint)):
        if isinstance(leaf, Leaf) and leaf.name in whole:
            variable = whole[leaf.name]
            unplaced.pop(variable, None)
            if leaf.kind in TENSOR_KINDS and dtype_of(variable) not in _DTYPES:
                losses[variable] = f"PyTorch has no dtype {dtype_of(variable)}"
    return unplaced | losses


def write(checkpoint: Checkpoint, output: Output, on_progress: Progress | None) -> None:
    """Write the checkpoint in the zip layout."""
    nest = nest_to_write(checkpoint)
    if classes := {leaf.class_name for leaf in leaves_of(nest) if isinstance(leaf, Foreign)}:
        warnings.warn(
            f"{output} lacks the objects of {label_of(checkpoint)} that only their own code could rebuild: "
            f"{abridge(sorted(classes))}.",
            stacklevel=2,
        )
    pickler = _Pickler(whole_of(checkpoint))
    pickled = pickle.PROTO + bytes([_PROTOCOL]) + pickler.code_for(nest) + pickle.STOP
    stream = Stream([(variable, select_all(variable.shape)) for variable in pickler.storages], on_progress)
    with output.files(output.name) as [file], zipfile.ZipFile(file, "w") as archive:
        _add_member(archive, file.tell(), "data.pkl", [pickled])
        _add_member(archive, file.tell(), "byteorder", [b"little"])
        for key in pickler.storages.values():
            _add_member(archive, file.tell(), f"data/{key}", (byte_view(each) for _, each in stream.take()))
        _add_member(archive, file.tell(), "version", [b"3\n"])


def _add_member(
    archive: zipfile.ZipFile, offset: int, name: str, pieces: Iterable[bytes | memoryview]
) -> None:
    """Append a member, whose header starts at `offset` and is padded so that its content is aligned."""
    info = zipfile.ZipInfo(f"archive/{name}")
    padding = -(offset + _HEADER_BYTES + len(info.filename)) % _ALIGNMENT
    info.extra = _PADDING_TAG + struct.pack("<H", padding) + bytes(padding)
    with archive.open(info, "w", force_zip64=True) as member:
        for piece in pieces:
            member.write(piece)


class _Pickler:
    """Turns a nest into opcodes. Python's own pickler cannot name a function that it has not imported."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        # The key of each variable that is a tensor. Tied tensors share one.
        self.storages: dict[Variable, str] = {}

    def code_for(self, node: Any) -> bytes:
        """Return the opcodes that put a node's value on the stack."""
        if self._is_left_out(node):
            return pickle.NONE
        if isinstance(node, Leaf):
            return self._leaf(node)
        if isinstance(node, Special):
            return self._special(node)
        if isinstance(node, dict):
            return self._mapping(node)
        if not isinstance(node, tuple | list | set | frozenset | deque):
            return _plain(node)
        items = pickle.MARK + b"".join(map(self.code_for, node))
        if isinstance(node, tuple):
            return items + pickle.TUPLE
        as_list = pickle.EMPTY_LIST + items + pickle.APPENDS
        if isinstance(node, list):
            return as_list
        if isinstance(node, deque):
            return _call("collections.deque", as_list, _plain(node.maxlen))
        return _call(f"__builtin__.{type(node).__name__}", as_list)

    def _is_left_out(self, node: Any) -> bool:
        """Tell whether a node is a foreign object, or a variable that `partial` has left out."""
        if isinstance(node, Special) and node.kind != "namespace":
            return any(self._is_left_out(part) for part in leaves_of(node.value))
        return isinstance(node, Foreign) or (isinstance(node, Leaf) and node.name not in self._checkpoint)

    def _mapping(self, mapping: dict[Any, Any]) -> bytes:
        # A key that is missing makes its reader fail, where None might pass for the value.
        kept = [pair for pair in mapping.items() if not any(map(self._is_left_out, pair))]
        pairs = b"".join(self.code_for(key) + self.code_for(value) for key, value in kept)
        filling = pickle.MARK + pairs + pickle.SETITEMS
        if isinstance(mapping, Counter):
            return _call("collections.Counter", pickle.EMPTY_DICT + filling)
        if not isinstance(mapping, OrderedDict):
            return pickle.EMPTY_DICT + filling
        code = _call("collections.OrderedDict") + filling
        if attributes := vars(mapping):
            code += self.code_for(attributes) + pickle.BUILD
        return code

    def _special(self, special: Special) -> bytes:
        match special.kind, special.value:
            # Any other name might be that of a function, which a stored nest must not put into a pickle.
            case "torch.dtype", str(name) if _DTYPE_NAME.fullmatch(name):
                return _global(f"torch.{name}")
            case "torch.device" | "torch.Size", value:
                return _call(special.kind, self.code_for(value))
            case "namespace", dict(attributes):
                return _call("argparse.Namespace") + self.code_for(attributes) + pickle.BUILD
            case "io.BytesIO", (bytes(content), int(position)):
                return _call("_io.BytesIO") + self.code_for((content, position, None)) + pickle.BUILD
            case "torch.quantised", {"int_repr": Leaf(), "scale": Leaf(), "zero_point": Leaf()}:
                return self._quantised(special.value)
            case str(layout), {"size": Leaf() as size, **parts} if layout.startswith("torch.sparse_"):
                shape = _call("torch.Size", self.code_for(tuple(self._numbers(size))))
                layout_code = _call("torch.serialization._get_layout", _plain(layout))
                data = _tuple(*map(self.code_for, parts.values()), shape)
                return _call("torch._utils._rebuild_sparse_tensor", layout_code, data)
            case str(kind), _ if not kind.startswith("torch."):
                return _plain(read_nest(special, self._checkpoint))
        raise FormatError(
            f"Cannot write {special!r:.200} of {label_of(self._checkpoint)}. Nothing was written."
        )

    def _quantised(self, parts: dict[str, Leaf]) -> bytes:
        integers = self._checkpoint[parts["int_repr"].name]
        if dtype_of(integers) not in _QUANTISED_KINDS:
            raise FormatError(f"{integers.name!r} is {dtype_of(integers)}, which no quantised tensor holds.")
        scaling = parts["scale"], parts["zero_point"]
        if "axis" in parts:
            axis = _plain(self._numbers(parts["axis"]))
            scheme = _tuple(_global("torch.per_channel_affine"), *map(self.code_for, scaling), axis)
        else:
            numbers = [_plain(self._numbers(leaf)) for leaf in scaling]
            scheme = _tuple(_global("torch.per_tensor_affine"), *numbers)
        view = self._view(integers, _QUANTISED_KINDS[dtype_of(integers)])
        return _call("torch._utils._rebuild_qtensor", view, scheme, _plain(False), _NO_HOOKS)

    def _numbers(self, leaf: Leaf) -> Any:
        return self._checkpoint[leaf.name][...].tolist()

    def _leaf(self, leaf: Leaf) -> bytes:
        variable = self._checkpoint[leaf.name]
        if leaf.kind == "tensor":
            return self._tensor(variable, leaf.requires_grad)
        if leaf.kind == "parameter":
            arguments = self._tensor(variable, False), _plain(leaf.requires_grad), _NO_HOOKS
            return _call("torch._utils._rebuild_parameter", *arguments)
        return _plain(as_kind(variable[...], leaf))

    def _tensor(self, variable: Variable, requires_grad: bool) -> bytes:
        kind = _STORAGE_KINDS.get(dtype_of(variable))
        arguments = self._view(variable, kind), _plain(requires_grad), _NO_HOOKS
        if kind:
            return _call("torch._utils._rebuild_tensor_v2", *arguments)
        return _call("torch._utils._rebuild_tensor_v3", *arguments, _global(f"torch.{dtype_of(variable)}"))

    def _view(self, variable: Variable, kind: str | None) -> bytes:
        """Return four arguments: a storage of that kind or of bytes, an offset, a shape and strides."""
        shape = variable.shape
        if kind:
            storage_class, count = f"torch.{kind}Storage", math.prod(shape)
        else:
            storage_class, count = "torch.storage.UntypedStorage", nbytes_of(variable)
        key = self.storages.setdefault(variable, str(len(self.storages)))
        storage = _tuple(_plain("storage"), _global(storage_class), _plain(key), _plain("cpu"), _plain(count))
        strides = tuple(math.prod(size or 1 for size in shape[axis + 1 :]) for axis in range(len(shape)))
        return storage + pickle.BINPERSID + _plain(0) + _plain(shape) + _plain(strides)


def _plain(value: Any) -> bytes:
    """Return Python's own pickle of a value, without the opcodes that start and end it."""
    return pickle.dumps(value, _PROTOCOL)[2:-1]


def _global(name: str) -> bytes:
    module, _, attribute = name.rpartition(".")
    return pickle.GLOBAL + f"{module}\n{attribute}\n".encode()


def _tuple(*items: bytes) -> bytes:
    return pickle.MARK + b"".join(items) + pickle.TUPLE


def _call(function: str, *arguments: bytes) -> bytes:
    return _global(function) + _tuple(*arguments) + pickle.REDUCE


_NO_HOOKS = _call("collections.OrderedDict")
