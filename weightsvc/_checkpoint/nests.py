"""What a nest of dicts, lists and tuples holds beside its variables, stored as one hidden variable of JSON.

Here a nest is plain Python data in which a Leaf stands for each variable. So it keeps what names cannot
tell: the types of containers and keys, None, text, and whether a number was a tensor. Rebuilding it calls
only the types that this module lists, so no source can run code.

In the JSON, null, booleans, numbers and text stand for themselves. Anything else is an array that starts
with a tag, as ["tuple", 0.9, 0.999] does.
"""

import argparse
import base64
import dataclasses
import io
import json
import pathlib
import weakref
from collections import Counter, OrderedDict, deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from weightsvc._base.errors import FormatError, LimitError, MissingPackageError
from weightsvc._base.limits import MAX_HEADER_BYTES
from weightsvc._base.names import NEST, join, relative_to
from weightsvc._checkpoint.checkpoint import (
    Checkpoint,
    Variable,
    dtype_of,
    full_name_of,
    label_of,
    nbytes_of,
    read_whole,
    reader_of,
    scope_of,
    whole_of,
)
from weightsvc._checkpoint.dtypes import Array, dtype_name
from weightsvc._checkpoint.memory import Values, checkpoint_from_values, entries_for
from weightsvc._checkpoint.reader import Entry, Reader

# What stands for a nest that is not there, since None may be one.
ABSENT: Any = object()

_MAPPINGS: dict[str, Any] = {"ordered": OrderedDict, "counter": Counter, "dict": dict}
_COLLECTIONS: dict[str, Any] = {"list": list, "tuple": tuple, "set": set, "frozenset": frozenset}
_BYTES: dict[str, Any] = {"bytes": bytes, "bytearray": bytearray}
_COMPRESSED_LAYOUTS = ("torch.sparse_csr", "torch.sparse_csc", "torch.sparse_bsr", "torch.sparse_bsc")
_LEAF_KINDS = ("tensor", "parameter", "array", "scalar", "python", "tuple", "text")
# The attribute in which PyTorch's state_dict keeps the version of each module, by the module's dotted name.
_METADATA = "_metadata"

_nests_read: weakref.WeakKeyDictionary[Reader, Any] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Leaf:
    """The place of a variable."""

    # A name that finds the variable in the whole checkpoint.
    name: str
    # What it was: PyTorch's "tensor" or "parameter", or NumPy's "array" or "scalar". "python" is a number,
    # bytes, or lists of those. "tuple" is a tuple of numbers, and "text" a string or lists of strings.
    kind: str = "tensor"
    requires_grad: bool = False


@dataclass(frozen=True)
class Special:
    """A small value of a library, such as Special("torch.dtype", "float32"). `_made` lists the kinds."""

    kind: str
    value: Any


@dataclass(frozen=True)
class Foreign:
    """The place of an object that only its own code could rebuild."""

    class_name: str


# Storing.


def encode_nest(nest: Any) -> Array:
    """Return the value of the hidden variable that holds a nest."""
    try:
        text = json.dumps(_encoded(nest), separators=(",", ":"))
    except (RecursionError, ValueError):
        raise LimitError("The plain values are nested too deeply, or hold too long an integer.") from None
    if len(text) > MAX_HEADER_BYTES:
        raise LimitError(f"The plain values take over {MAX_HEADER_BYTES} bytes. Store large ones as arrays.")
    return np.frombuffer(text.encode(), np.uint8)


def nest_entries(nest: Any) -> dict[Entry, Values]:
    """Return the hidden entry that holds a nest, with its value."""
    return entries_for({NEST: encode_nest(nest)}, hidden=True)


def nest_for_scope(checkpoint: Checkpoint) -> list[Variable]:
    """Return the hidden variable that a copy of a scope needs to keep its part of the nest, if it has one."""
    scope = scope_of(checkpoint)
    nest = nest_of(checkpoint) if scope else ABSENT
    if nest is ABSENT:
        return []

    def as_the_scope_sees(node: Any) -> Any:
        if not isinstance(node, Leaf):
            return node
        variable = whole_of(checkpoint).get(node.name)
        name = None if variable is None else relative_to(full_name_of(variable), scope)
        if name is None:
            return Foreign("variable outside the scope that was copied")
        return dataclasses.replace(node, name=name)

    encoded = encode_nest(replace_leaves(nest, as_the_scope_sees))
    return [checkpoint_from_values({}, hidden={NEST: encoded})[NEST]]


def _encoded(node: Any) -> Any:
    if node is None or isinstance(node, bool | int | float | str):
        return node
    if isinstance(node, Leaf):
        return ["leaf", node.name, node.kind, node.requires_grad]
    if isinstance(node, Special):
        return ["special", node.kind, _encoded(node.value)]
    if isinstance(node, Foreign):
        return ["foreign", node.class_name]
    if isinstance(node, complex):
        return ["complex", node.real, node.imag]
    if isinstance(node, bytes | bytearray):
        return [_tag_of(node, _BYTES), base64.b64encode(node).decode()]
    if isinstance(node, deque):
        return ["deque", node.maxlen, *map(_encoded, node)]
    if isinstance(node, dict):
        pairs = [[_encoded(key), _encoded(value)] for key, value in node.items()]
        return [_tag_of(node, _MAPPINGS), _encoded(getattr(node, _METADATA, None)), *pairs]
    items = list(map(_encoded, node))
    if isinstance(node, set | frozenset):
        # The order of a set differs between processes, and must not change a version's digest.
        items.sort(key=repr)
    return [_tag_of(node, _COLLECTIONS), *items]


def _tag_of(node: Any, types: Mapping[str, Any]) -> str:
    return next(tag for tag, kind in types.items() if isinstance(node, kind))


# Finding.


def nest_of(checkpoint: Checkpoint, scope: str = "") -> Any:
    """Return the part of a checkpoint's nest that lies at a scope, or ABSENT.

    All callers share the result, so none may change it. `replace_leaves` and `rebuild` return copies.
    """
    reader, variable = reader_of(checkpoint), whole_of(checkpoint).get(NEST)
    if variable is None:
        return ABSENT
    try:
        if reader not in _nests_read:
            if dtype_of(variable) != "uint8" or nbytes_of(variable) > MAX_HEADER_BYTES:
                raise ValueError("it is no short vector of bytes")
            _nests_read[reader] = _decoded(json.loads(variable[...].tobytes()))
        return within(_nests_read[reader], join(scope_of(checkpoint), scope))
    except (TypeError, ValueError, OverflowError, RecursionError) as error:
        raise FormatError(f"Cannot read the plain values of {label_of(checkpoint)}: {error}") from error


def _decoded(data: Any) -> Any:
    match data:
        case None | bool() | int() | float() | str():
            return data
        case ["leaf", str(name), str(kind), bool(requires_grad)] if kind in _LEAF_KINDS:
            return Leaf(name, kind, requires_grad)
        case ["special", str(kind), value]:
            return Special(kind, _decoded(value))
        case ["foreign", str(class_name)]:
            return Foreign(class_name)
        case ["complex", float(real), float(imaginary)]:
            return complex(real, imaginary)
        case ["deque", maxlen, *items]:
            return deque(map(_decoded, items), maxlen)
        case [str(tag), str(text)] if tag in _BYTES:
            return _BYTES[tag](base64.b64decode(text))
        case [str(tag), *items] if tag in _COLLECTIONS:
            return _COLLECTIONS[tag](map(_decoded, items))
        case [str(tag), metadata, *pairs] if tag in _MAPPINGS:
            mapping = _MAPPINGS[tag]({_decoded(key): _decoded(value) for key, value in pairs})
            return _with_metadata(mapping, _decoded(metadata))
    raise ValueError(f"{data!r:.80} is of no known kind")


def within(nest: Any, scope: str) -> Any:
    """Return the part of a nest at a scope, or ABSENT. Dots and slashes count as the same.

    The scope may end within the keys of a state_dict, as "encoder" does in "encoder.bias". The result then
    has those keys without that prefix.
    """
    scope = scope.replace(".", "/")
    if not scope:
        return nest
    if isinstance(nest, list | tuple | deque):
        nest = dict(enumerate(nest))
    if not isinstance(nest, dict):
        return ABSENT
    for key, value in nest.items():
        rest = relative_to(f"{scope}/", str(key).replace(".", "/"))
        if rest is not None and (found := within(value, rest.removesuffix("/"))) is not ABSENT:
            return found
    part = mapping_like(nest, _without_prefix(nest, scope))
    if not part:
        return ABSENT
    metadata = getattr(nest, _METADATA, None)
    if isinstance(metadata, dict):
        return _with_metadata(part, OrderedDict(_without_prefix(metadata, scope)))
    return part


def _without_prefix(mapping: Mapping[Any, Any], scope: str) -> dict[str, Any]:
    """Return the items whose keys are the scope or lie under it, by the rest of each key."""
    return {
        key[len(scope) + 1 :]: value
        for key, value in mapping.items()
        if isinstance(key, str) and f"{key.replace('.', '/')}/".startswith(f"{scope}/")
    }


# Walking.


def mapping_like(mapping: Mapping[Any, Any], items: Mapping[Any, Any]) -> Any:
    """Return the items in the standard type of dict that a mapping is, with that mapping's `_metadata`."""
    kind = next((kind for kind in _MAPPINGS.values() if isinstance(mapping, kind)), dict)
    return _with_metadata(kind(items), getattr(mapping, _METADATA, None))


def _with_metadata(mapping: Any, metadata: Any) -> Any:
    if metadata is not None and isinstance(mapping, OrderedDict):
        setattr(mapping, _METADATA, metadata)
    return mapping


def merge_nests(first: Any, second: Any) -> Any:
    """Return the first nest, with the keys added that only the second one has, at any depth."""
    if isinstance(first, dict) and isinstance(second, dict):
        items = dict(first)
        for key, value in second.items():
            items[key] = merge_nests(items[key], value) if key in items else value
        metadata = merge_nests(getattr(first, _METADATA, None), getattr(second, _METADATA, None))
        return _with_metadata(mapping_like(first, items), metadata)
    if isinstance(first, list | tuple) and isinstance(second, list | tuple) and len(first) == len(second):
        return _COLLECTIONS[_tag_of(first, _COLLECTIONS)](map(merge_nests, first, second))
    return first


def replace_leaves(nest: Any, function: Callable[[Any], Any]) -> Any:
    """Return a copy of a nest in which `function` has replaced each Leaf, Special and Foreign."""
    if isinstance(nest, Special):
        return function(Special(nest.kind, replace_leaves(nest.value, function)))
    if isinstance(nest, Leaf | Foreign):
        return function(nest)
    if isinstance(nest, dict):
        items = {replace_leaves(key, function): replace_leaves(item, function) for key, item in nest.items()}
        metadata = replace_leaves(getattr(nest, _METADATA, None), lambda node: node)
        return _with_metadata(mapping_like(nest, items), metadata)
    if isinstance(nest, bytearray):
        return nest.copy()
    if isinstance(nest, deque):
        return deque([replace_leaves(item, function) for item in nest], nest.maxlen)
    if isinstance(nest, list | tuple | set | frozenset):
        return _COLLECTIONS[_tag_of(nest, _COLLECTIONS)](replace_leaves(item, function) for item in nest)
    return nest


def leaves_of(nest: Any) -> Iterator[Any]:
    """Yield all that a nest holds at any depth, apart from its containers and their keys."""
    if isinstance(nest, dict | list | tuple | set | frozenset | deque):
        for item in nest.values() if isinstance(nest, dict) else nest:
            yield from leaves_of(item)
        return
    yield nest
    if isinstance(nest, Special):
        yield from leaves_of(nest.value)


def has_plain_values(nest: Any) -> bool:
    """Tell whether a nest holds values that are no variables, such as an epoch or a learning rate."""
    if nest is ABSENT:
        return False
    return any(
        leaf is not None and not isinstance(leaf, Leaf | Special | Foreign) for leaf in leaves_of(nest)
    )


# Rebuilding.


def variables_of(nest: Any, checkpoint: Checkpoint) -> dict[Leaf, Variable]:
    """Return the variable for each Leaf of a nest that came from this checkpoint, or from a scope of it."""
    whole = whole_of(checkpoint)
    return {leaf: whole[leaf.name] for leaf in leaves_of(nest) if isinstance(leaf, Leaf)}


def read_nest(nest: Any, checkpoint: Checkpoint, foreign: Callable[[Foreign], Any] = lambda _: None) -> Any:
    """Read the variables of a nest, and return it as `rebuild` does."""
    variables = variables_of(nest, checkpoint)
    return rebuild(nest, dict(zip(variables, read_whole(variables.values()), strict=True)), foreign)


def rebuild(
    nest: Any, arrays: Mapping[Leaf, Array], foreign: Callable[[Foreign], Any] = lambda _: None
) -> Any:
    """Return the values that a nest stands for. Tensors are on the CPU, and keep the memory of the arrays.

    `foreign` returns what takes the place of a foreign object, or raises.
    """
    values = {leaf: as_kind(array, leaf) for leaf, array in arrays.items()}

    def value_for(node: Leaf | Special | Foreign) -> Any:
        if isinstance(node, Leaf):
            return values[node]
        return foreign(node) if isinstance(node, Foreign) else _made(node)

    try:
        return replace_leaves(nest, value_for)
    except (KeyError, TypeError, ValueError, RuntimeError, AttributeError) as error:
        raise FormatError(f"Cannot rebuild the plain values of the source: {error}") from error


def as_kind(array: Array, leaf: Leaf) -> Any:
    """Return an array as the kind of value that a leaf was."""
    try:
        match leaf.kind:
            case "tensor":
                return to_tensor(array).requires_grad_(leaf.requires_grad)
            case "parameter":
                return _torch().nn.Parameter(to_tensor(array), leaf.requires_grad)
            case "scalar":
                return array[()]
            case "python":
                return array.tolist()
            case "tuple":
                return tuple(array.tolist())
            case "text":
                return np.asarray(np.frompyfunc(bytes.decode, 1, 1)(array), object).tolist()
    except (TypeError, ValueError, RuntimeError, AttributeError) as error:
        raise FormatError(f"{leaf.name!r} does not hold values of the kind {leaf.kind!r}: {error}") from error
    return array


def _made(special: Special) -> Any:
    match special.kind, special.value:
        case "torch.dtype", str(name) if isinstance(vars(_torch()).get(name), _torch().dtype):
            return getattr(_torch(), name)
        case "torch.device", str(name):
            return _torch().device(name)
        case "torch.Size", sizes:
            return _torch().Size(sizes)
        case "numpy.dtype", str(name):
            return np.dtype(name)
        case "numpy.array", (elements, str(dtype)):
            return np.array(elements, dtype)
        case "numpy.scalar", (value, str(dtype)):
            return np.array(value, dtype)[()]
        case "torch.quantised", {"int_repr": integers, "scale": scale, "zero_point": zero, "axis": axis}:
            return _torch()._make_per_channel_quantized_tensor(integers, scale, zero, int(axis))
        case "torch.quantised", {"int_repr": integers, "scale": scale, "zero_point": zero}:
            return _torch()._make_per_tensor_quantized_tensor(integers, float(scale), int(zero))
        case "torch.sparse_coo", {"indices": indices, "values": values, "size": size}:
            return _torch().sparse_coo_tensor(indices, values, size.tolist(), check_invariants=True)
        case str(kind), {"size": size, **parts} if kind in _COMPRESSED_LAYOUTS:
            layout = getattr(_torch(), kind.removeprefix("torch."))
            make = _torch().sparse_compressed_tensor
            return make(*parts.values(), size.tolist(), layout=layout, check_invariants=True)
        case "path", str(path):
            return pathlib.Path(path)
        case "namespace", dict(attributes):
            return argparse.Namespace(**attributes)
        case "io.BytesIO", (bytes(content), int(position)) if 0 <= position < 2**63:
            stream = io.BytesIO(content)
            stream.seek(position)
            return stream
    raise ValueError(f"{special!r:.100} is of no known kind")


def to_tensor(array: Array) -> Any:
    """Return a tensor of PyTorch on the CPU, which shares the array's memory if PyTorch can."""
    torch = _torch()
    array = np.require(array, requirements=["C", "A", "W"])
    if array.dtype.isbuiltin == 1:
        return torch.from_numpy(array)
    # PyTorch knows the types of ml_dtypes only by their bits.
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(getattr(torch, dtype_name(array.dtype)))


def _torch() -> Any:
    try:
        import torch
    except ImportError as error:
        raise MissingPackageError(f"These values need PyTorch (`pip install torch`): {error}") from error
    return torch
