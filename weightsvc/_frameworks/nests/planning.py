"""Walking the nest that is to be restored, to decide for each part where its new value comes from.

A model goes through its own framework. An array or a tensor is matched by name, as a model's variables are.
The state of an object, and a plain value, are whatever the source has in their place.
"""

import copy
import math
import sys
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from weightsvc._base.errors import FormatError, MismatchError
from weightsvc._base.libraries import is_instance
from weightsvc._base.names import join, relative_to
from weightsvc._checkpoint.checkpoint import Checkpoint
from weightsvc._checkpoint.derived import with_slashes
from weightsvc._checkpoint.nests import ABSENT, Leaf, nest_of, variables_of
from weightsvc._frameworks.nests.leaves import HostLeaf, Shard
from weightsvc._frameworks.nests.objects import (
    accessors_of,
    advice_on,
    class_of,
    difference_from,
    is_optimizer,
    is_optimizer_state,
    parameters_of,
)
from weightsvc._frameworks.nests.stored import (
    PLAIN_KINDS,
    StoredPart,
    nest_from_names,
    stored_class,
    stored_part,
)
from weightsvc._frameworks.nests.walking import framework_of_model
from weightsvc._frameworks.plain_values import check_depth, is_array, special_for, step_for
from weightsvc._restore.framework import Framework
from weightsvc._restore.model import LiveModel, LiveVariable
from weightsvc._restore.scopes import Address, Scope, ScopeRule

_SCALARS = (bool, int, float, complex, str, bytes, np.generic)

# Returns a part of the new tree, once everything has been restored.
Builder = Callable[[], Any]


class Model(NamedTuple):
    name: str
    framework: Framework
    what: Any


@dataclass
class Filled:
    """An object or a plain value that gets what the source has."""

    name: str
    address: Address
    part: StoredPart
    # The value that is replaced.
    live: Any
    # The object that loads the value, if there is one.
    holder: Any = None
    # Set when the part has been read.
    value: Any = None


class NestPlan:
    """The parts of a nest, by how each is restored. Making it changes nothing, and reads no tensor."""

    def __init__(self, tree: Any, source: Checkpoint, scope: Scope) -> None:
        self.models: list[Model] = []
        self.filled: list[Filled] = []
        self.loose: dict[str, LiveVariable] = {}
        self.skipped: list[str] = []
        # Objects and plain values that the source lacks, or that do not fit, each with the details.
        self.missing: dict[str, str] = {}
        self.mismatched: dict[str, str] = {}
        # The keys of `scope`. They are checked later, when the names of the nest are known.
        self.scope_keys: list[str] = []
        if isinstance(scope, Mapping):
            self.scope_keys = [key.strip("/") for key in scope if isinstance(key, str)]
        self.rule = ScopeRule(scope, source, LiveModel("the nest given", [], stateful=self.scope_keys))
        # The names of all parts that are no loose leaves.
        self.other_names: list[str] = []
        self._ids_of_trained: set[int] = set()
        self.build = self._visit(tree, "", 0)

    def update_trained_tensors(self) -> None:
        """Update loose tensors in place if an optimizer holds them, since it would not train new ones."""
        for variable in self.loose.values():
            leaf = variable.first_shard.leaf
            if is_instance(leaf.value, "torch", "Tensor") and id(leaf.given) in self._ids_of_trained:
                leaf.move_into_given()

    def _visit(self, node: Any, name: str, depth: int) -> Builder:
        check_depth(depth)
        if is_array(node):
            return self._add_loose(node, name)
        if framework := framework_of_model(node):
            if not framework.is_in_place:
                raise FormatError(f"{name!r} is a pytree of JAX. Restore it with a call of its own.")
            self.models.append(Model(name, framework, node))
            self.other_names.append(name)
            return lambda: node
        if not isinstance(node, _SCALARS) and accessors_of(node):
            self._add_object(node, name)
            return lambda: node
        if (name or is_optimizer_state(node)) and (builder := self._as_the_source_has_it(node, name)):
            return builder
        if isinstance(node, Mapping):
            return self._visit_mapping(node, name, depth)
        if isinstance(node, list | tuple):
            steps = getattr(node, "_fields", map(str, range(len(node))))
            items = [
                self._visit(item, join(name, step), depth + 1) for step, item in zip(steps, node, strict=True)
            ]
            make: Any = getattr(node, "_make", type(node))
            return lambda: make(item() for item in items)
        if isinstance(node, _SCALARS):
            return self._add_loose(node, name)
        self.other_names.append(name)
        if node is None or (callable(node) and hasattr(getattr(node, "func", node), "__name__")):
            return lambda: node
        if not (name and _is_plain(node)):
            raise FormatError(
                f"{name or 'The root'!r} in the nest given is a {type(node).__name__}, which is no array, no "
                f"plain value, and has no `state_dict` and `load_state_dict`.{advice_on(node)}"
            )
        if address := self._locate(name):
            self.missing[name] = f"no {address.name!r}"
        return lambda: node

    def _visit_mapping(self, mapping: Mapping[Any, Any], name: str, depth: int) -> Builder:
        items = {
            key: self._visit(value, join(name, step_for(key, position)), depth + 1)
            for position, (key, value) in enumerate(mapping.items())
        }
        if name and self._is_left_to_source(mapping, name) and (address := self.rule.locate(name)):
            # A mapping of plain values, such as a log, may have gained keys.
            stored = nest_of(address.checkpoint, address.name)
            for position, key in enumerate(stored if isinstance(stored, dict) else ()):
                if key not in items:
                    step = step_for(key, position)
                    inner = address._replace(name=join(address.name, step))
                    items[key] = self._add_plain(None, join(name, step), inner, stored[key])

        def build() -> Any:
            values = {key: item() for key, item in items.items()}
            if not isinstance(mapping, MutableMapping):
                return values
            made = copy.copy(mapping)
            for key, value in values.items():
                made[key] = value
            return made

        return build

    def _add_loose(self, value: Any, name: str) -> Builder:
        if not name:
            raise FormatError("A lone array has no name. Put it in a dict.")
        if is_instance(value, "torch", "Tensor"):
            from weightsvc._frameworks.nests.tensors import TensorLeaf

            leaf: HostLeaf = TensorLeaf(value, with_slashes(name))
        elif isinstance(value, (np.ndarray, *_SCALARS)):
            leaf = HostLeaf(value, name)
        else:
            raise FormatError(
                f"{name!r} is a {type(value).__name__}. `restore` assigns to variables in place."
            )
        if leaf.name in self.loose:
            raise MismatchError(f"In the nest given, several leaves are called {leaf.name!r}.")
        if shards := {box: Shard(leaf, box) for box in leaf.boxes()}:
            self.loose[leaf.name] = LiveVariable([leaf.name], leaf.shape, leaf.dtype, shards)
        return lambda: leaf.value

    def _add_object(self, what: Any, name: str) -> None:
        self.other_names.append(name)
        if is_optimizer(what):
            self._ids_of_trained.update(map(id, parameters_of(what)))
        accessors, address = accessors_of(what), self._locate(name)
        if accessors is None or address is None:
            return
        live = accessors.get()
        stored = nest_of(address.checkpoint, address.name)
        if stored is ABSENT:
            stored = nest_from_names(address, live, "tensor")
        if stored is ABSENT:
            # An object such as a disabled GradScaler has no state to miss.
            if live is not None and not (isinstance(live, Mapping) and not live):
                self.missing[name] = f"no {address.name!r}"
            return
        part = stored_part(stored, address, live)
        ours, theirs = class_of(what), stored_class(address)
        if ours and theirs and ours != theirs:
            self.mismatched[name] = f"its class is {ours}, and the source's is {theirs}"
        elif difference := difference_from(what, live, part.nest, part.variables):
            self.mismatched[name] = difference
        else:
            self._add_filled(Filled(name, address, part, live, what))

    def _as_the_source_has_it(self, node: Any, name: str) -> Builder | None:
        """Return the builder of a value that the source decides. Return None if it goes by its members."""
        if not self._is_left_to_source(node, name):
            return None
        address = self.rule.locate(name)
        if address is None:
            return None
        stored = nest_of(address.checkpoint, address.name)
        has_no_form = node is None or (isinstance(node, Mapping | list | tuple) and not node)
        if stored is ABSENT and (has_no_form or is_optimizer_state(node)):
            stored = nest_from_names(address, node, "tensor" if "torch" in sys.modules else "array")
        if is_optimizer_state(node) and not is_optimizer_state(stored):
            self.other_names.append(name)
            self.missing[name] = f"no state of an optimizer at {address.name!r}"
            return lambda: node
        if stored is ABSENT or not (has_no_form or _may_replace(stored, node, address)):
            return None
        return self._add_plain(node, name, address, stored)

    def _is_left_to_source(self, node: Any, name: str) -> bool:
        if not self.rule.locates_scopes and isinstance(node, Mapping | list | tuple) and node:
            return is_optimizer_state(node)
        if any(relative_to(key, name) for key in self.scope_keys):
            return False
        return is_optimizer_state(node) or _is_plain(node)

    def _add_plain(self, node: Any, name: str, address: Address, stored: Any) -> Builder:
        self.other_names.append(name)
        filled = Filled(name, address, stored_part(stored, address, node), node, value=node)
        self._add_filled(filled)
        if (
            hasattr(node, "_make")
            and isinstance(filled.part.nest, tuple)
            and len(filled.part.nest) == len(node)
        ):
            return lambda: node._make(filled.value)
        if isinstance(node, defaultdict) and isinstance(filled.part.nest, dict):
            return lambda: defaultdict(node.default_factory, filled.value)
        return lambda: filled.value

    def _add_filled(self, filled: Filled) -> None:
        if filled.part.foreign:
            kind = filled.part.foreign[0]
            self.missing[filled.name] = (
                f"the source has a {kind} there, which only its own code could rebuild"
            )
        else:
            self.filled.append(filled)

    def _locate(self, name: str) -> Address | None:
        address = self.rule.locate(name)
        if address is None:
            self.skipped.append(name)
        return address


def _is_plain(node: Any, depth: int = 0) -> bool:
    """Tell whether a value holds no array, no model and no other object."""
    check_depth(depth)
    if isinstance(node, Mapping):
        return all(_is_plain(item, depth + 1) for item in node.values())
    if isinstance(node, list | tuple | set | frozenset | deque):
        return all(_is_plain(item, depth + 1) for item in node)
    return node is None or isinstance(node, (*_SCALARS, bytearray)) or special_for(node) is not None


def _may_replace(stored: Any, node: Any, address: Address) -> bool:
    """Tell whether a stored value takes the place of a plain one as a whole. Otherwise names decide."""
    if is_optimizer_state(node):
        return True
    if type(node) in (int, float) and isinstance(stored, Leaf) and stored.kind in ("tensor", "scalar"):
        # A best score starts as 0, and by the time of saving it is a tensor or one of NumPy's scalars.
        return math.prod(variables_of(stored, address.checkpoint)[stored].shape) == 1
    if isinstance(stored, Leaf) and (stored.kind not in PLAIN_KINDS or isinstance(node, np.generic)):
        return False
    if isinstance(node, Mapping):
        # Keys of text name what the program needs. Other keys, such as a scheduler's milestones, are data.
        return isinstance(stored, dict) and (
            isinstance(node, Counter) or not any(isinstance(k, str) for k in node)
        )
    return not isinstance(stored, dict)
