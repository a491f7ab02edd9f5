"""Finding the tensors in a pickle that `torch.save` wrote.

This module walks the dicts, lists and tuples that give each tensor its key. calls.py reads the tensors.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from weightsvc._base.errors import FormatError, LimitError
from weightsvc._base.limits import (
    MAX_HEADER_BYTES,
    MAX_NAME_BYTES,
    MAX_PICKLE_OPCODES,
    MAX_SCOPE_DEPTH,
    MAX_VARIABLES,
)
from weightsvc._base.names import join
from weightsvc._formats.pytorch.calls import (
    Components,
    PickledTensor,
    Storage,
    attributes_of,
    is_tensor_data,
    parse_storage,
    parse_tensor,
    unreadable,
)
from weightsvc._formats.pytorch.pickles import PERSISTENT, PickledObject, name_of
from weightsvc._io.checksums import MalformedError

_MAPPING_CLASSES = ("collections.OrderedDict", "collections.defaultdict")
# Plain values that older protocols write as calls. They are left out without a warning, as numbers are.
_PLAIN_VALUES = ("_codecs.encode", "__builtin__.set", "builtins.set", "__builtin__.bytes", "torch.Size")
# The functions by which NumPy rebuilds an array, whose module has moved between its releases.
_ARRAY_FACTORY = re.compile(r"numpy\._?core\.(multiarray\._reconstruct|numeric\._frombuffer)")
_WHY_NO_ARRAY = "it is a pickled NumPy array, and only PyTorch's tensors are read"
# The key of a tensor that was saved alone, in no container.
_BARE_TENSOR_KEY = "tensor"
_MAX_KEY_LENGTH = 2 * MAX_NAME_BYTES


class Contents(NamedTuple):
    # By the keys of the containers around each, joined with slashes.
    tensors: dict[str, PickledTensor | Components]
    storages: dict[str, Storage]
    # The keys of the tensors that have further tensors or arrays as attributes, which are not read.
    with_attributes: list[str]
    # The classes of the objects that are left out.
    other_classes: list[str]


def contents_of(root: Any, label: object) -> Contents:
    """Find the tensors below the root of a pickle. Raise if one is inside an object that is no container."""
    found = _find_values(root)
    walk = _Walk(label, found)
    walk.run(root)
    return Contents(walk.tensors, found.storages, walk.with_attributes, list(walk.other_classes))


class _Found(NamedTuple):
    # The ids of all objects from which a tensor's data can be reached, and the same for NumPy's arrays.
    leading_to_tensors: set[int]
    leading_to_arrays: set[int]
    storages: dict[str, Storage]


def _find_values(root: Any) -> _Found:
    parents: dict[int, list[int]] = defaultdict(list)
    storages: dict[str, Storage] = {}
    tensors: list[int] = []
    arrays: list[int] = []
    waiting = [root]
    while waiting:
        node = waiting.pop()
        if is_tensor_data(node):
            tensors.append(id(node))
            if node.factory is PERSISTENT:
                storage = parse_storage(node)
                storages[storage.key] = storage
        elif _is_array(node):
            arrays.append(id(node))
        for child in _children_of(node):
            if isinstance(child, PickledObject | tuple):
                if id(child) not in parents:
                    waiting.append(child)
                parents[id(child)].append(id(node))
    return _Found(_with_ancestors(tensors, parents), _with_ancestors(arrays, parents), storages)


def _with_ancestors(nodes: list[int], parents: Mapping[int, list[int]]) -> set[int]:
    ancestors: set[int] = set()
    waiting = list(nodes)
    while waiting:
        node = waiting.pop()
        if node not in ancestors:
            ancestors.add(node)
            waiting += parents.get(node, ())
    return ancestors


def _is_array(node: Any) -> bool:
    return isinstance(node, PickledObject) and _ARRAY_FACTORY.fullmatch(name_of(node.factory)) is not None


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

    def __init__(self, label: object, found: _Found) -> None:
        self.tensors: dict[str, PickledTensor | Components] = {}
        self.with_attributes: list[str] = []
        self.other_classes: dict[str, None] = {}
        self._label = label
        self._found = found
        self._members_seen = 0
        self._key_bytes = 0

    def run(self, root: Any) -> None:
        visited_without_tensors: set[int] = set()
        waiting = [("", 0, root)]
        while waiting:
            key, depth, node = waiting.pop()
            if id(node) in visited_without_tensors:
                continue
            if not self._has_values(node):
                visited_without_tensors.add(id(node))
            elif depth > MAX_SCOPE_DEPTH:
                raise LimitError(
                    f"{self._label} nests its tensors beyond the limit of {MAX_SCOPE_DEPTH} levels."
                )

            members = self._members_of(node)
            if members is not None:
                waiting += self._to_visit(key, depth + 1, members)
            elif self._has_tensor(node):
                self._add_tensor(key, node)
            elif _is_array(node):
                self._add(key, unreadable(_WHY_NO_ARRAY))
            elif isinstance(node, PickledObject) and name_of(node.factory) not in _PLAIN_VALUES:
                self.other_classes[name_of(node.factory) or "an object"] = None

    def _has_tensor(self, node: Any) -> bool:
        return id(node) in self._found.leading_to_tensors

    def _has_values(self, node: Any) -> bool:
        """Tell whether a tensor or one of NumPy's arrays can be reached from the node."""
        return self._has_tensor(node) or id(node) in self._found.leading_to_arrays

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
                member_key = join(key, name) if self._has_values(member) else ""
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
        tensor = parse_tensor(node)
        if tensor is None:
            class_name = name_of(node.factory) or "Python object"
            where = f", at {key!r:.200}" if key else ""
            raise FormatError(
                f"{self._label} has tensors inside a {class_name:.100}{where}. Only running its code could "
                "tell them, and weightsvc runs none. Save a `state_dict()`."
            )
        self._add(key, tensor)
        if any(map(self._has_values, attributes_of(node))):
            self.with_attributes.append(key or _BARE_TENSOR_KEY)

    def _add(self, key: str, tensor: PickledTensor | Components) -> None:
        key = key or _BARE_TENSOR_KEY
        if key in self.tensors:
            raise FormatError(f"Two tensors in {self._label} have the key {key!r:.200}.")
        self.tensors[key] = tensor
        if isinstance(tensor, Mapping):
            # Any number of tensors may share one long list of scales.
            self._members_seen += sum(
                math.prod(each.shape) for each in tensor.values() if isinstance(each, np.ndarray)
            )
            self._check_limits()


def _key_as_text(key: Any, position: int) -> str:
    """Return a text or a number as text. Any other key is replaced by its position in the container."""
    if isinstance(key, str):
        # A pickle's text may hold lone surrogates, which no name can.
        return key[:_MAX_KEY_LENGTH].encode(errors="backslashreplace").decode()
    if isinstance(key, int | float) and -(2**64) < key < 2**64:
        return str(key)
    return str(position)
