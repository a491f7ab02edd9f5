"""Taking apart a pickle that `torch.save` wrote: into its tensors, and the nest of plain values around them.

This module walks the containers that give each tensor its key. calls.py reads the tensors, arrays.py NumPy's
arrays, and values.py the rest. A module stands for its state_dict, which modules.py finds.
"""

import math
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from weightsvc._base.errors import FormatError, LimitError
from weightsvc._base.limits import MAX_NAME_BYTES, MAX_PICKLE_OPCODES, MAX_SCOPE_DEPTH
from weightsvc._base.names import join
from weightsvc._checkpoint.dtypes import Array
from weightsvc._checkpoint.memory import as_array
from weightsvc._checkpoint.nests import ABSENT, Foreign, Leaf, Special
from weightsvc._formats.pytorch.arrays import is_array, parse_array
from weightsvc._formats.pytorch.calls import (
    Components,
    PickledTensor,
    Storage,
    attributes_of,
    is_storage,
    is_tensor,
    leaf_for,
    parse_storage,
    parse_tensor,
    unreadable,
)
from weightsvc._formats.pytorch.modules import Modules
from weightsvc._formats.pytorch.pickles import Global, PickledObject, Work, name_of
from weightsvc._formats.pytorch.values import Container, parse_container, parse_value
from weightsvc._io.files import File

# The key of a tensor that was saved alone, in no container.
_BARE_TENSOR_KEY = "tensor"
_MAX_KEY_LENGTH = 2 * MAX_NAME_BYTES
# Lightning keeps a model's arguments under these keys. A module there is a setting, such as the loss. Any
# weights that it adds to the model are in the state_dict.
_SETTINGS_KEYS = ("hyper_parameters", "datamodule_hyper_parameters", "hparams")
# A text counts as one more value for each so many characters.
_CHARACTERS_PER_VALUE = 32
_MAX_VALUES_IN_KEY = 32


class Contents(NamedTuple):
    # By the keys of the containers around each, joined with slashes.
    tensors: dict[str, PickledTensor | Components | Array]
    storages: dict[str, Storage]
    # The containers and plain values, with a Leaf for each tensor. It is ABSENT if it is beyond the limits.
    nest: Any
    # What a copy would lose although it is no variable, by key, each with the reason.
    losses: dict[str, str]
    # The classes of the objects that are left out.
    other_classes: list[str]
    # How many values the nest has, once all that it shares is written out.
    size: int = 0


def contents_of(root: Any, label: object, code: Mapping[str, File]) -> Contents:
    """Take apart the root of a pickle. `code` has the source files of TorchScript, by their paths."""
    leading_to_values, storages = _find_values(root)
    walk = _Walk(Work(label), leading_to_values, code)
    try:
        nest = walk.visit(root, _Place())
    except RecursionError:
        raise LimitError(f"{label} is nested too deeply.") from None
    if walk.size > MAX_PICKLE_OPCODES:
        nest = ABSENT
    return Contents(walk.tensors, storages, nest, walk.losses, list(walk.other_classes), walk.size)


def _find_values(root: Any) -> tuple[set[int], dict[str, Storage]]:
    """Return the ids of all objects from which a tensor or an array can be reached, and the storages."""
    parents: dict[int, list[int]] = defaultdict(list)
    storages: dict[str, Storage] = {}
    values: list[int] = []
    waiting = [root]
    while waiting:
        node = waiting.pop()
        if is_storage(node):
            storage = parse_storage(node)
            storages[storage.key] = storage
        if is_tensor(node) or is_array(node):
            values.append(id(node))
        for child in _children_of(node):
            if isinstance(child, PickledObject | tuple):
                if id(child) not in parents:
                    waiting.append(child)
                parents[id(child)].append(id(node))
    return _with_ancestors(values, parents), storages


def _with_ancestors(nodes: list[int], parents: Mapping[int, list[int]]) -> set[int]:
    ancestors: set[int] = set()
    waiting = list(nodes)
    while waiting:
        node = waiting.pop()
        if node not in ancestors:
            ancestors.add(node)
            waiting += parents.get(node, ())
    return ancestors


def _children_of(node: Any) -> Iterator[Any]:
    if isinstance(node, tuple):
        yield from node
    elif isinstance(node, PickledObject):
        yield from (node.factory, node.arguments, node.state, *node.items)
        for pair in node.pairs:
            yield from pair


class _Place(NamedTuple):
    """Where the walk has found a node."""

    key: str = ""
    depth: int = 0
    is_in_settings: bool = False
    # Whether the node is a value of a state_dict, and so a weight whatever its class is.
    is_weight: bool = False


class _Walk:
    """Goes through the containers in order, and collects each tensor under every key that leads to it.

    A pickle may share one container any number of times, so a small one can stand for endless keys. The walk
    therefore counts its work against the limits, and visits only once whatever leads to no tensor.
    """

    def __init__(self, work: Work, leading_to_values: set[int], code: Mapping[str, File]) -> None:
        self.tensors: dict[str, PickledTensor | Components | Array] = {}
        self.losses: dict[str, str] = {}
        self.other_classes: dict[str, None] = {}
        # How many values the nest has, once all that it shares is written out.
        self.size = 0
        self._work = work
        self._leading_to_values = leading_to_values
        self._modules = Modules(code, work)
        # What each node that leads to no tensor has become, and the size of that, by the node's id.
        self._plain: dict[int, tuple[Any, int]] = {}
        self._ancestors: set[int] = set()

    def visit(self, node: Any, place: _Place) -> Any:
        """Collect the tensors in a node, and return what stands for the node in the nest."""
        if isinstance(node, Global):
            return self._small_value(node)
        if not isinstance(node, PickledObject | tuple):
            self.size += _size_of(node)
            return node
        if id(node) in self._ancestors:
            return self._left_out("a container within itself")
        if id(node) in self._plain:
            value, size = self._plain[id(node)]
            self.size += size
            return value
        if place.depth > MAX_SCOPE_DEPTH:
            if self._has_values(node):
                raise LimitError(
                    f"{self._work.label} nests its tensors beyond the limit of {MAX_SCOPE_DEPTH} levels."
                )
            self.size += MAX_PICKLE_OPCODES
            return None

        size_before = self.size
        self.size += 1
        self._ancestors.add(id(node))
        if is_tensor(node) or is_array(node):
            value = self._tensor(node, place)
        elif container := parse_container(node, self._work):
            value = self._container(node, container, place)
        else:
            value = self._object(node, place)
        self._ancestors.remove(id(node))
        if not self._has_values(node):
            # A size beyond the limit is cut, since sharing can make it astronomical.
            self._plain[id(node)] = value, min(self.size - size_before, MAX_PICKLE_OPCODES + 1)
        return value

    def _has_values(self, node: Any) -> bool:
        """Tell whether a tensor or one of NumPy's arrays can be reached from the node."""
        return id(node) in self._leading_to_values

    def _inner(self, place: _Place, name: str, node: Any, *, is_weight: bool = False) -> _Place:
        """Return the place of a member. Only one that leads to tensors needs a key."""
        key = join(place.key, name) if self._has_values(node) else ""
        self._work.count_bytes(len(key))
        return _Place(key, place.depth + 1, place.is_in_settings or name in _SETTINGS_KEYS, is_weight)

    # Containers.

    def _container(self, node: Any, container: Container, place: _Place) -> Any:
        if any(self._has_values(key) for key, _ in container.pairs):
            return self._unreadable(place, "it is a dict whose keys are tensors or objects that hold some")
        metadata = None
        if container.kind is OrderedDict:
            metadata = self._work.attributes_of(node).get("_metadata")
        members = {}
        for position, (key, member) in enumerate(container.pairs):
            name = _key_as_text(key, position)
            is_weight = metadata is not None or "." in name
            value = self.visit(member, self._inner(place, name, member, is_weight=is_weight))
            if issubclass(container.kind, dict):
                members[self._hashable(key, place, otherwise=name)] = value
            elif container.kind in (set, frozenset) and not self._has_values(node):
                members[position] = self._hashable(member, place, otherwise=Foreign("an object"))
            else:
                members[position] = value

        if container.kind is deque:
            return deque(members.values(), container.max_length)
        if container.kind in (set, frozenset) and self._has_values(node):
            return list(members.values())
        if not issubclass(container.kind, dict):
            return container.kind(members.values())
        mapping: Any = container.kind(members)
        if metadata is not None and not self._has_values(metadata):
            mapping._metadata = self.visit(metadata, self._inner(place, "", metadata))
        return mapping

    def _hashable(self, node: Any, place: _Place, otherwise: Any) -> Any:
        """Return a key or a set's member if it is plain data that is quick to hash, and else `otherwise`."""
        size_before = self.size
        value = self.visit(node, self._inner(place, "", node))
        if isinstance(value, str | bytes):
            return value
        is_small = self.size - size_before <= _MAX_VALUES_IN_KEY
        if not (is_small and _is_plain_key(value)):
            return otherwise
        # As a key, one of NumPy's scalars finds the same item as Python's number does.
        return value.value[0] if isinstance(value, Special) and value.kind == "numpy.scalar" else value

    # Objects.

    def _object(self, node: Any, place: _Place) -> Any:
        class_name = name_of(node.factory) or "Python object"
        if class_name == "argparse.Namespace":
            return Special("namespace", self._attributes(self._work.attributes_of(node), place))
        if not self._has_values(node):
            return self._small_value(node)
        if place.is_in_settings:
            return self._left_out(class_name)
        if self._modules.is_module(node):
            return self._state_dict(node, place)
        if place.is_weight:
            return self._unreadable(place, f"it is a {class_name:.100}, which only its code could rebuild")
        # An object may wrap a model, as a learner or a moving average does.
        foreign = self._left_out(class_name)
        modules = {
            name: value
            for name, value in self._work.attributes_of(node).items()
            if self._has_values(value) and self._modules.is_module(value)
        }
        return self._attributes(modules, place) or foreign

    def _attributes(self, attributes: Mapping[str, Any], place: _Place) -> dict[str, Any]:
        values = {}
        for name, node in attributes.items():
            self.size += _size_of(name)
            values[name] = self.visit(node, self._inner(place, _key_as_text(name, 0), node))
        return values

    def _state_dict(self, module: PickledObject, place: _Place) -> OrderedDict[str, Any]:
        state = OrderedDict()
        for name, node in self._modules.state_dict(module):
            if self._has_values(node):
                value = self.visit(node, self._inner(place, _key_as_text(name, 0), node, is_weight=True))
                # A state_dict has the parameters as plain tensors.
                state[name] = Leaf(value.name) if isinstance(value, Leaf) else value
        return state

    def _small_value(self, node: PickledObject | Global) -> Any:
        value = parse_value(node, self._work)
        if isinstance(value, Foreign):
            return self._left_out(value.class_name)
        self.size += _size_of(value.value if isinstance(value, Special) else value)
        return value

    def _left_out(self, class_name: str) -> Foreign:
        self.other_classes[class_name] = None
        self.size += _size_of(class_name)
        return Foreign(class_name)

    # Tensors.

    def _tensor(self, node: Any, place: _Place) -> Any:
        key = place.key or _BARE_TENSOR_KEY
        if is_array(node):
            return self._array(node, place)
        tensor = parse_tensor(node, self._work)
        self._add(key, tensor)
        if isinstance(tensor, PickledTensor) and tensor.why_unreadable:
            return Foreign("a tensor")
        if any(map(self._has_values, attributes_of(node))):
            self.losses[f"{key}/attributes"] = "a tensor's attributes hold further values"
        if not isinstance(tensor, Components):
            return leaf_for(node, key)
        # Any number of tensors may share one long list of scales.
        arrays = [each for each in tensor.parts.values() if isinstance(each, np.ndarray)]
        self._work.count(sum(math.prod(array.shape) for array in arrays))
        return Special(tensor.kind, {name: Leaf(f"{key}.{name}") for name in tensor.parts})

    def _array(self, node: PickledObject, place: _Place) -> Any:
        key, array = place.key or _BARE_TENSOR_KEY, parse_array(node, self._work)
        if array is None:
            return self._unreadable(place, "it is a NumPy array of something other than numbers or text")
        self._add(key, as_array(key, array))
        if array.dtype.kind not in "OSU":
            return Leaf(key, "array")
        elements = Leaf(key, "python" if array.dtype.kind == "S" else "text")
        return Special("numpy.array", (elements, array.dtype.str))

    def _unreadable(self, place: _Place, why: str) -> Foreign:
        self._add(place.key or _BARE_TENSOR_KEY, unreadable(why))
        return Foreign("a tensor")

    def _add(self, key: str, tensor: PickledTensor | Components | Array) -> None:
        if key in self.tensors:
            raise FormatError(f"Two tensors in {self._work.label} have the key {key!r:.200}.")
        self.tensors[key] = tensor
        # A tensor counts for more than a plain value, since fewer of them are allowed.
        self._work.count(2)


def _size_of(value: Any) -> int:
    """Return for how many values a number, a text or a tuple of those counts."""
    if isinstance(value, str | bytes | bytearray):
        return 1 + len(value) // _CHARACTERS_PER_VALUE
    if isinstance(value, int):
        return 1 + value.bit_length() // 64
    return 1 + sum(map(_size_of, value)) if isinstance(value, tuple) else 1


def _is_plain_key(value: Any) -> bool:
    if isinstance(value, tuple | frozenset):
        return all(map(_is_plain_key, value))
    if isinstance(value, Special):
        return _is_plain_key(value.value)
    # Larger integers could be chosen to collide, and so to slow a dict.
    if isinstance(value, int):
        return abs(value) < 2**64
    return value is None or isinstance(value, str | bytes | float | complex)


def _key_as_text(key: Any, position: int) -> str:
    """Return a text or a number as text. Any other key is replaced by its position in the container."""
    if isinstance(key, str):
        # A pickle's text may hold lone surrogates, which no name can.
        return key[:_MAX_KEY_LENGTH].encode(errors="backslashreplace").decode()
    if isinstance(key, int | float) and -(2**64) < key < 2**64:
        return str(key)
    return str(position)
