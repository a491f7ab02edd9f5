"""What a tf.Module holds, as tf.train.Checkpoint sees it.

That is its variables, by their paths of attributes, and two kinds of other state: an optimizer's slots, and
the tensors of stateful objects such as mutable tables. `save` stores both as hidden variables, whose names
end as TensorFlow's own keys do, so one piece of code restores them from a version and from a checkpoint.
"""

import functools
import warnings
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from weightsvc._base.errors import FormatError
from weightsvc._base.names import RESERVED_SCOPE, abridge, join
from weightsvc._checkpoint.checkpoint import (
    Checkpoint,
    Variable,
    dtype_of,
    full_name_of,
    label_of,
    scope_of,
    variables_by_key,
    whole_of,
)
from weightsvc._checkpoint.dtypes import VARIANT, Array
from weightsvc._formats.tensorflow.object_graph import ATTRIBUTES
from weightsvc._frameworks.tensorflow import private as tf_private
from weightsvc._frameworks.tensorflow.tensors import to_tensor, value_of
from weightsvc._restore.framework import OtherState, StateToAssign
from weightsvc._restore.model import LiveModel, LiveVariable
from weightsvc._restore.plan import Plan
from weightsvc._restore.scopes import Address

STATE_SCOPE = f"{RESERVED_SCOPE}/tensorflow"
# In TensorFlow's key of a slot, this stands between the variable and the optimizer.
SLOT_MARK = "/.OPTIMIZER_SLOT/"

_VARIABLE_TYPES = (tf.Variable, keras.Variable, *tf_private.SHARDED_TYPES)

# What a module holds beside its variables, each with its path of attributes.
Objects = Sequence[tuple[str, Any]]
# For each source, its slots and other state by their keys.
_StoredState = Mapping[Checkpoint, Mapping[str, Variable]]


class _Slot(NamedTuple):
    """What an optimizer keeps for one variable, such as Adam's "m"."""

    variable: LiveVariable
    optimizer_path: str
    kind: str
    live: Any


def require_eager(what: object) -> None:
    """Raise a FormatError if TensorFlow is building a graph."""
    if not tf.executing_eagerly():
        raise FormatError(
            f"Cannot save or restore a {type(what).__name__} while a graph is being built: it would happen "
            "once, not when the graph runs. Do it outside tf.function, or use restore_initializer."
        )


def by_attribute_path(root: Any, scope: str = "") -> Iterator[tuple[str, Any]]:
    """Yield all that a module holds, each with its path, breadth first as tf.train.Checkpoint names them.

    A variable comes once for each object that holds it, and anything else only once.
    """
    waiting = deque([(scope, root)])
    # Keeping what was seen prevents its id from being used again.
    seen = {id(root): root}
    while waiting:
        scope, parent = waiting.popleft()
        for attribute, child in tf_private.children_of(parent).items():
            path = join(scope, attribute)
            if isinstance(child, _VARIABLE_TYPES):
                if not (attribute == "save_counter" and isinstance(parent, tf.train.Checkpoint)):
                    yield path, child
            elif id(child) not in seen:
                seen[id(child)] = child
                waiting.append((path, child))
                yield path, child


def state_to_save(objects: Objects, model: LiveModel) -> dict[str, Array]:
    """Return the slots and other state among the objects, under the names of hidden variables."""
    state = {}
    for slot in _slots_in(objects, model):
        state[f"{slot.variable.name}{SLOT_MARK}{slot.optimizer_path}/{slot.kind}"] = value_of(slot.live)
    unsaved = []
    for path, stateful in _stateful_among(objects):
        tensors = tf_private.state_tensors_of(stateful)
        if any(tensor.dtype == tf.variant for tensor in tensors.values()):
            unsaved.append(path)
        else:
            state |= {f"{path}{ATTRIBUTES}{key}": tensor.numpy() for key, tensor in tensors.items()}
    if unsaved:
        warnings.warn(
            f"The state of {abridge(unsaved)} has no array form, and is not saved. tf.train.Checkpoint keeps "
            "it.",
            stacklevel=6,
        )
    return {f"{STATE_SCOPE}/{name}": value for name, value in state.items()}


def plan_module_state(objects: Objects, plan: Plan) -> OtherState:
    """Return the slots and other state to restore, with a warning that names what cannot be."""
    if not (_optimizers_among(objects) or _stateful_among(objects)):
        return OtherState()
    stored = {source: _state_in(source) for source in plan.scope.sources}
    slots, missing_slots = _plan_slots(objects, plan, stored)
    states, missing_states = _plan_stateful_objects(objects, plan, stored)
    missing = missing_slots + missing_states
    if not missing:
        return OtherState(slots + states)
    sources = " and ".join(map(label_of, plan.scope.sources))
    return OtherState(slots + states, [f"Not restored from {sources}: {abridge(missing)}."])


def _plan_slots(objects: Objects, plan: Plan, stored: _StoredState) -> tuple[list[StateToAssign], list[str]]:
    """Return the slots to restore, and a phrase for each that cannot be."""
    matches = {match.target: match for match in plan.matched if not match.move}
    to_assign, missing = [], []
    for slot in _slots_in(objects, plan.model):
        match = matches.get(slot.variable)
        optimizer = plan.scope.locate(slot.optimizer_path) if match else None
        if match is None or optimizer is None:
            continue
        # `save` starts a slot's key with its variable's name, and TensorFlow with its path of attributes.
        starts = full_name_of(match.stored), match.stored.key.partition(ATTRIBUTES)[0]
        keys = (f"{start}{SLOT_MARK}{_full_path(optimizer)}/{slot.kind}" for start in starts)
        value = next(filter(None, map(stored[optimizer.checkpoint].get, keys)), None)
        if value is not None and (value.shape, dtype_of(value)) == (slot.live.shape, slot.live.dtype.name):
            to_assign.append(StateToAssign([value], functools.partial(_assign_slot, slot.live)))
        else:
            missing.append(f"the slot {slot.kind} of {slot.variable.name}")

    taken = {state.stored[0] for state in to_assign}
    for path, _ in _optimizers_among(objects):
        optimizer = plan.scope.locate(path) if plan.scope.locates_scopes else None
        if optimizer is None:
            continue
        mark = f"{SLOT_MARK}{_full_path(optimizer)}/"
        if any(mark in key and value not in taken for key, value in stored[optimizer.checkpoint].items()):
            missing.append(f"slots that {path} has not made yet (it makes them at its first step)")
    return to_assign, missing


def _plan_stateful_objects(
    objects: Objects, plan: Plan, stored: _StoredState
) -> tuple[list[StateToAssign], list[str]]:
    """Return the states of tables and the like to restore, and a phrase for each that cannot be."""
    to_assign, missing = [], []
    for path, stateful in _stateful_among(objects):
        address = plan.scope.locate(path)
        if address is None:
            continue
        prefix = f"{_full_path(address)}{ATTRIBUTES}"
        there = {key: value for key, value in stored[address.checkpoint].items() if key.startswith(prefix)}
        tensors = tf_private.state_tensors_of(stateful)
        # The stored key of each of the object's tensors ends in that tensor's name.
        values = {}
        for name in tensors:
            for key, value in there.items():
                if key.endswith(name):
                    values[name] = value
        dtypes = {name: dtype_of(value) for name, value in values.items() if dtype_of(value) != VARIANT}
        if tensors and dtypes == {name: tensor.dtype.name for name, tensor in tensors.items()}:
            assign = functools.partial(_assign_state, stateful, list(values))
            to_assign.append(StateToAssign(list(values.values()), assign))
        else:
            missing.append(f"the state of {path}")
    return to_assign, missing


def _assign_slot(slot: Any, arrays: list[Array]) -> None:
    slot.assign(to_tensor(arrays[0]))


def _assign_state(stateful: Any, names: list[str], arrays: list[Array]) -> None:
    tf_private.restore_state(stateful, dict(zip(names, map(to_tensor, arrays), strict=True)))


def _optimizers_among(objects: Objects) -> Objects:
    """Return the optimizers that keep slots. Newer ones hold ordinary variables instead."""
    return [(path, held) for path, held in objects if hasattr(held, "get_slot_names")]


def _stateful_among(objects: Objects) -> Objects:
    return [(path, held) for path, held in objects if tf_private.has_own_state(held)]


def _slots_in(objects: Objects, model: LiveModel) -> Iterator[_Slot]:
    for path, optimizer in _optimizers_among(objects):
        for kind in optimizer.get_slot_names():
            for variable in model.variables:
                try:
                    live = optimizer.get_slot(variable.first_shard, kind)
                except (KeyError, AttributeError):
                    continue
                if live is not None:
                    yield _Slot(variable, path, kind, live)


def _full_path(address: Address) -> str:
    """Return an address's name in the whole checkpoint, even if the source is a scope of that."""
    return join(scope_of(address.checkpoint), address.name)


def _state_in(source: Checkpoint) -> dict[str, Variable]:
    """Return a source's slots and other state by TensorFlow's keys, whether that or `save` wrote them."""
    state = {}
    for variable in variables_by_key(whole_of(source)).values():
        key = full_name_of(variable).removeprefix(f"{STATE_SCOPE}/")
        if SLOT_MARK in key or ATTRIBUTES in key:
            state[key] = variable
    return state
