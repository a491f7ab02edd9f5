"""Finding the tensors in a pickle that `torch.save` wrote.

A tensor is pickled as a call such as `_rebuild_tensor_v2(storage, offset, shape, strides, ...)`. The first
half of this module walks the dicts, lists and tuples around such calls, which give each tensor its key. The
second half reads the calls.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from weightsvc._base.errors import FormatError, LimitError
from weightsvc._base.limits import (
    MAX_HEADER_BYTES,
    MAX_NAME_BYTES,
    MAX_PICKLE_OPCODES,
    MAX_RANK,
    MAX_SCOPE_DEPTH,
    MAX_VARIABLES,
)
from weightsvc._base.names import join
from weightsvc._checkpoint.boxes import Shape
from weightsvc._checkpoint.dtypes import ITEMSIZES, VARIANT
from weightsvc._formats.pytorch.pickles import PERSISTENT, Global, PickledObject, name_of
from weightsvc._formats.tensors import is_numeric
from weightsvc._io.checksums import MalformedError

_MAPPING_CLASSES = ("collections.OrderedDict", "collections.defaultdict")
# Plain values that older protocols write as calls. They are left out without a warning, as numbers are.
_PLAIN_VALUES = ("_codecs.encode", "__builtin__.set", "builtins.set", "__builtin__.bytes", "torch.Size")
# The key of a tensor that was saved alone, in no container.
_BARE_TENSOR_KEY = "tensor"
_MAX_KEY_LENGTH = 2 * MAX_NAME_BYTES

# The functions by which PyTorch rebuilds a tensor from a storage.
_TENSOR_FACTORIES = (
    "torch._utils._rebuild_tensor",
    "torch._utils._rebuild_tensor_v2",
    "torch._utils._rebuild_tensor_v3",
)
# These wrap such a call, to make a Parameter or a tensor with attributes.
_PARAMETER_FACTORIES = ("torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state")
_SUBCLASS_FACTORIES = ("torch._tensor._rebuild_from_type", "torch._tensor._rebuild_from_type_v2")
_MAX_WRAPPERS = 3
# These make tensors that weightsvc lists but cannot read, and this is why.
_UNREADABLE_FACTORIES = {
    "torch._utils._rebuild_qtensor": "it is quantised, and means nothing without its scales",
    "torch._utils._rebuild_sparse_tensor": "it is a sparse tensor",
    "torch._utils._rebuild_nested_tensor": "it is a nested tensor",
    "torch._utils._rebuild_meta_tensor_no_storage": "it was on the meta device, and has no values",
}
# By the name of a storage's class, such as FloatStorage, without its last word.
_STORAGE_DTYPES = {
    "Double": "float64", "Float": "float32", "Half": "float16", "BFloat16": "bfloat16", "Bool": "bool",
    "Long": "int64", "Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8", "Untyped": "uint8",
    "ComplexDouble": "complex128", "ComplexFloat": "complex64",
    "QInt32": "int32", "QInt8": "int8", "QUInt8": "uint8", "QUInt4x2": "uint8", "QUInt2x4": "uint8",
}  # fmt: skip
# Only so many arguments and flags are looked at, since any number of calls may share one long list of them.
_MAX_ARGUMENTS = 8
_MAX_FLAGS = 9


class Storage(NamedTuple):
    key: str
    dtype: str
    # In bytes.
    size: int
    # In the oldest files a storage may be a view of another. This is the byte of that at which it starts.
    start: int


class PickledTensor(NamedTuple):
    dtype: str
    shape: Shape = ()
    storage: Storage | None = None
    # The offset and the strides count elements.
    offset: int = 0
    strides: Shape = ()
    # PyTorch's lazy flags: the tensor is the conjugate, or the negative, of what is stored.
    is_conjugate: bool = False
    is_negative: bool = False
    why_unreadable: str | None = None


class Contents(NamedTuple):
    # By the keys of the containers around each, joined with slashes.
    tensors: dict[str, PickledTensor]
    storages: dict[str, Storage]
    # The classes of the objects that are left out.
    other_classes: list[str]


# The containers around the tensors.


def contents_of(root: Any, label: object) -> Contents:
    """Find the tensors below the root of a pickle. Raise if one is inside an object that is no container."""
    leading_to_tensors, storages = _find_tensor_data(root)
    walk = _Walk(label, leading_to_tensors)
    walk.run(root)
    return Contents(walk.tensors, storages, list(walk.other_classes))


def _find_tensor_data(root: Any) -> tuple[set[int], dict[str, Storage]]:
    """Return the ids of all objects from which a tensor's data can be reached, and the storages by key."""
    parents: dict[int, list[int]] = defaultdict(list)
    storages: dict[str, Storage] = {}
    found: list[int] = []
    waiting = [root]
    while waiting:
        node = waiting.pop()
        if _is_tensor_data(node):
            found.append(id(node))
            if node.factory is PERSISTENT:
                storage = _parse_storage(node)
                storages[storage.key] = storage
        for child in _children_of(node):
            if isinstance(child, PickledObject | tuple):
                if id(child) not in parents:
                    waiting.append(child)
                parents[id(child)].append(id(node))

    ancestors: set[int] = set()
    while found:
        node_id = found.pop()
        if node_id not in ancestors:
            ancestors.add(node_id)
            found += parents[node_id]
    return ancestors, storages


def _children_of(node: Any) -> Iterator[Any]:
    if isinstance(node, tuple):
        yield from node
    elif isinstance(node, PickledObject):
        yield from (node.factory, node.arguments, node.state, *node.items)
        for pair in node.pairs:
            yield from pair


class _Walk:
    """Goes through the containers in order, and collects each tensor under every key that leads to it.

    A pickle may share one container any number of times, so a small one can stand for endless keys. The walk
    therefore counts its work against the limits, and visits only once whatever leads to no tensor.
    """

    def __init__(self, label: object, leading_to_tensors: set[int]) -> None:
        self.tensors: dict[str, PickledTensor] = {}
        self.other_classes: dict[str, None] = {}
        self._label = label
        self._leading_to_tensors = leading_to_tensors
        self._members_seen = 0
        self._key_bytes = 0

    def run(self, root: Any) -> None:
        visited_without_tensors: set[int] = set()
        waiting = [("", 0, root)]
        while waiting:
            key, depth, node = waiting.pop()
            if id(node) in visited_without_tensors:
                continue
            has_tensor = self._has_tensor(node)
            if not has_tensor:
                visited_without_tensors.add(id(node))
            elif depth > MAX_SCOPE_DEPTH:
                raise LimitError(
                    f"{self._label} nests its tensors beyond the limit of {MAX_SCOPE_DEPTH} levels."
                )

            members = self._members_of(node)
            if members is not None:
                waiting += self._to_visit(key, depth + 1, members)
            elif has_tensor:
                self._add_tensor(key, node)
            elif isinstance(node, PickledObject) and name_of(node.factory) not in _PLAIN_VALUES:
                self.other_classes[name_of(node.factory) or "an object"] = None

    def _has_tensor(self, node: Any) -> bool:
        return id(node) in self._leading_to_tensors

    def _members_of(self, node: Any) -> list[tuple[str, Any]] | None:
        """Return a container's members with their keys as text, or None if the node is no plain container."""
        if isinstance(node, tuple):
            return [(str(position), item) for position, item in enumerate(node)]
        if not isinstance(node, PickledObject) or self._has_tensor(node.state):
            return None
        if node.factory is not None and name_of(node.factory) not in _MAPPING_CLASSES:
            return None
        pairs = node.pairs
        match node.arguments:
            # Python 2 passed the pairs of an OrderedDict to its class, as a list of lists.
            case (PickledObject(factory=None, items=listed),):
                if not all(isinstance(pair, PickledObject) and len(pair.items) == 2 for pair in listed):
                    raise MalformedError("a mapping is not made of pairs")
                pairs = [(pair.items[0], pair.items[1]) for pair in listed] + pairs
            # The one argument is the default of a defaultdict.
            case () | (_,) if not self._has_tensor(node.arguments):
                pass
            case _:
                return None
        if any(self._has_tensor(key) for key, _ in pairs):
            return None
        members = [*pairs, *enumerate(node.items)]
        return [(_key_as_text(key, position), value) for position, (key, value) in enumerate(members)]

    def _to_visit(self, key: str, depth: int, members: list[tuple[str, Any]]) -> list[tuple[str, int, Any]]:
        """Return the members that may hold anything, last first, each with its key and its depth."""
        self._members_seen += len(members)
        self._check_limits()
        to_visit = []
        for name, member in reversed(members):
            if isinstance(member, PickledObject | tuple):
                member_key = join(key, name) if self._has_tensor(member) else ""
                self._key_bytes += len(member_key)
                self._check_limits()
                to_visit.append((member_key, depth, member))
        return to_visit

    def _check_limits(self) -> None:
        if (
            self._members_seen > MAX_PICKLE_OPCODES
            or self._key_bytes > MAX_HEADER_BYTES
            or len(self.tensors) > MAX_VARIABLES
        ):
            raise LimitError(
                f"What {self._label} shares expands beyond the limits on variables and their names."
            )

    def _add_tensor(self, key: str, node: PickledObject) -> None:
        tensor = _parse_tensor(node)
        if tensor is None:
            class_name = name_of(node.factory) or "Python object"
            where = f", at {key!r:.200}" if key else ""
            raise FormatError(
                f"{self._label} has tensors inside a {class_name:.100}{where}. Only running its code could "
                "tell them, and weightsvc runs none. Save a `state_dict()`."
            )
        key = key or _BARE_TENSOR_KEY
        if key in self.tensors:
            raise FormatError(f"Two tensors in {self._label} have the key {key!r:.200}.")
        self.tensors[key] = tensor


def _key_as_text(key: Any, position: int) -> str:
    """Return a text or a number as text. Any other key is replaced by its position in the container."""
    if isinstance(key, str):
        # A pickle's text may hold lone surrogates, which no name can.
        return key[:_MAX_KEY_LENGTH].encode(errors="backslashreplace").decode()
    if isinstance(key, int | float) and -(2**64) < key < 2**64:
        return str(key)
    return str(position)


# The calls that rebuild a tensor.


def _is_tensor_data(node: Any) -> bool:
    """Tell whether a node is a storage, or one of the unreadable tensors, which need not have a storage."""
    if not isinstance(node, PickledObject):
        return False
    if node.factory is PERSISTENT:
        return _first_arguments(node.arguments)[:1] == ("storage",)
    return name_of(node.factory) in _UNREADABLE_FACTORIES


def _parse_tensor(node: PickledObject) -> PickledTensor | None:
    """Return the tensor that a call would rebuild, or None if the call makes something else."""
    factory, arguments = _unwrap(node)
    if factory in _UNREADABLE_FACTORIES:
        return PickledTensor(VARIANT, why_unreadable=_UNREADABLE_FACTORIES[factory])
    if factory not in _TENSOR_FACTORIES:
        return None
    match _first_arguments(arguments):
        case (data, int(offset), shape, strides, *rest) if _is_tensor_data(data) and 0 <= offset < 2**63:
            storage, shape, strides = _parse_storage(data), naturals(shape), naturals(strides)
        case _:
            raise MalformedError("a tensor has no storage or offset")
    if len(shape) != len(strides):
        raise MalformedError("a tensor's strides do not fit its shape")

    # Next come `requires_grad` and the hooks. Version 3 then has a dtype, and any version may end in flags.
    optional = iter(rest[2:])
    dtype = dtype_named_by(next(optional, None)) if factory.endswith("_v3") else storage.dtype
    if not is_numeric(dtype):
        return PickledTensor(VARIANT, shape, why_unreadable=f"its dtype {dtype:.40} has no array form")
    last_element = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if 0 not in shape and storage.start + (last_element + 1) * ITEMSIZES[dtype] > storage.size:
        raise MalformedError("a tensor reaches beyond its storage")
    flags = _parse_flags(next(optional, None), dtype)
    return PickledTensor(dtype, shape, storage, offset, strides, "conj" in flags, "neg" in flags)


def _unwrap(node: PickledObject) -> tuple[str, Any]:
    """Return the function's name and the arguments of the call inside any wrappers, such as a Parameter."""
    factory, arguments = name_of(node.factory), node.arguments
    for _ in range(_MAX_WRAPPERS):
        match arguments:
            case (PickledObject() as inner, *_) if factory in _PARAMETER_FACTORIES:
                factory, arguments = name_of(inner.factory), inner.arguments
            case (inner_factory, _, inner_arguments, _) if factory in _SUBCLASS_FACTORIES:
                factory, arguments = name_of(inner_factory), inner_arguments
    return factory, arguments


def _parse_flags(mapping: Any, dtype: str) -> list[Any]:
    """Return the names of the flags that are set."""
    if not isinstance(mapping, PickledObject):
        return []
    flags = [flag for flag, is_set in mapping.pairs[:_MAX_FLAGS] if is_set is True]
    if any(flag not in ("conj", "neg") for flag in flags) or (flags and dtype == "bool"):
        raise MalformedError("a tensor has a flag that is not known")
    return flags


def _parse_storage(node: PickledObject) -> Storage:
    """Parse a persistent id: ("storage", class, key, device, number of elements), and perhaps a view."""
    match _first_arguments(node.arguments):
        case ("storage", Global(class_name), str(key), _, int(count), *view) if 0 <= count < 2**63:
            dtype = _STORAGE_DTYPES.get(class_name.rpartition(".")[2].removesuffix("Storage"))
        case _:
            dtype = None
    if dtype is None:
        raise MalformedError("a storage has no type, key or size that is known")
    first_element = 0
    match view:
        # A view has its own key, its first element and its number of elements.
        case [(_, start, _), *_]:
            [first_element] = naturals((start,))
    return Storage(key, dtype, count * ITEMSIZES[dtype], first_element * ITEMSIZES[dtype])


def _first_arguments(arguments: Any) -> tuple[Any, ...]:
    return arguments[:_MAX_ARGUMENTS] if isinstance(arguments, tuple) else ()


def dtype_named_by(value: Any) -> str:
    """Return the name of a pickled `torch.dtype`, which is weightsvc's name too if it has that dtype."""
    return name_of(value).removeprefix("torch.")


def naturals(value: Any) -> Shape:
    """Return a pickled tuple or `torch.Size` of natural numbers. Raise MalformedError for anything else."""
    # A torch.Size is a call with the tuple as its one argument.
    if isinstance(value, PickledObject) and len(_first_arguments(value.arguments)) == 1:
        [value] = value.arguments
    if isinstance(value, tuple):
        # One axis beyond the limit is kept, so that the limit is what gets reported.
        numbers = value[: MAX_RANK + 1]
        if all(type(number) is int and 0 <= number < 2**63 for number in numbers):
            return numbers
    raise MalformedError("a tensor's shape or strides are not natural numbers")
