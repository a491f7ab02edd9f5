"""Restoring the optimizers that a tf.Module holds, also before their first step.

The variables that an optimizer has made are restored like any other. This module restores the rest, as
tf.train.Checkpoint does. Slots, which older optimizers keep for each variable, are made at once. Any other
variable waits in a stand-in, and TensorFlow copies that when the optimizer makes the real one. Until then the
stand-in counts as the optimizer's variable, so that `save` stores it.
"""

import functools
import inspect
import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from weightsvc._base.names import abridge, relative_to, scopes_of
from weightsvc._checkpoint.boxes import Box
from weightsvc._checkpoint.checkpoint import Checkpoint, Variable, aliases_of, dtype_of, full_name_of
from weightsvc._checkpoint.selection import gather, select_box
from weightsvc._formats.tensorflow.object_graph import (
    ATTRIBUTES,
    SLOT_MARK,
    attributes_in,
    object_graph_of,
    object_path,
)
from weightsvc._frameworks.optimizer_names import is_stock_name, plain_name
from weightsvc._frameworks.tensorflow import private as tf_private
from weightsvc._frameworks.tensorflow.modules import Objects, full_path_of, stored_by_path
from weightsvc._frameworks.tensorflow.parameter_servers import placement_of
from weightsvc._frameworks.tensorflow.tensors import Staged, assign_staged, shards_of, to_tensor
from weightsvc._restore.framework import OtherState, StateToAssign
from weightsvc._restore.model import LiveModel, LiveVariable
from weightsvc._restore.plan import Plan
from weightsvc._restore.scopes import Address


class Slot(NamedTuple):
    """What an optimizer keeps for one variable, such as Adam's "m"."""

    variable: LiveVariable
    kind: str
    # The slot of each of the variable's shards.
    shards: dict[Box, Any]


def optimizers_among(objects: Objects) -> Objects:
    """Return the optimizers, without those that another one wraps."""
    optimizers: list[tuple[str, Any]] = []
    for path, held in objects:
        is_optimizer = hasattr(held, "apply_gradients") or _is_of_sonnet(held)
        if is_optimizer and not any(relative_to(path, outer) for outer, _ in optimizers):
            optimizers.append((path, held))
    return optimizers


def may_make_variables(optimizer: Any) -> bool:
    """Tell whether an optimizer's next step may add to its variables."""
    if _is_of_sonnet(optimizer):
        return not any(
            isinstance(child, list) and child for child in tf_private.children_of(optimizer).values()
        )
    return not tf_private.is_built(optimizer)


def slots_of(optimizer: Any, model: LiveModel) -> Iterator[Slot]:
    """Yield the slots that an object has made. Only older optimizers have any."""
    if not (hasattr(optimizer, "get_slot_names") and hasattr(optimizer, "get_slot")):
        return
    for kind in optimizer.get_slot_names():
        for variable in model.variables:
            try:
                shards = {box: optimizer.get_slot(shard, kind) for box, shard in variable.shards.items()}
            except (KeyError, AttributeError):
                continue
            if all(shard is not None for shard in shards.values()):
                yield Slot(variable, kind, shards)


def plan_optimizer_state(path: str, optimizer: Any, plan: Plan) -> OtherState:
    """Return the slots of an optimizer and the variables that it has yet to make, or why they do not fit."""
    address = plan.scope.locate(path)
    if address is None:
        return OtherState()
    waiting = _variables_to_make(address, plan) if may_make_variables(optimizer) else {}
    slots = _stored_slots(address, plan) if hasattr(optimizer, "get_slot_names") else {}
    own_names = _own_names_in(address.checkpoint)
    fault = (
        _fault_of_kind(optimizer, [own_names[stored] for stored in (*waiting, *slots.values())])
        or _fault_of_slots(optimizer, slots, plan)
        or _fault_of_positions(waiting, own_names, plan)
    )
    if fault:
        return OtherState(missing=[(path, fault)])
    to_assign = []
    for (variable, kind), stored in slots.items():
        assign = functools.partial(_assign_slot, optimizer, variable, kind)
        to_assign.append(_state_beside(variable, stored, assign))
    by_shape = {variable.shape: variable for variable in plan.model.variables if variable.shape}
    for stored, attributes in waiting.items():
        defer = functools.partial(_defer, optimizer, attributes, own_names[stored])
        to_assign.append(_state_beside(by_shape.get(stored.shape), stored, defer))
    return OtherState(to_assign)


def _state_beside(
    weight: LiveVariable | None, stored: Variable, assign: Callable[[list[Any]], object]
) -> StateToAssign:
    """Return how to restore state of a weight's shape, which goes to the weight's servers if it has any."""
    placement = placement_of(_tf_shards_of(weight)) if weight else None
    if placement is None:
        return StateToAssign([stored], assign)
    return StateToAssign([stored], assign, read=lambda: [placement.stage_stored(stored)])


def _tf_shards_of(variable: LiveVariable) -> list[Any]:
    return [each for box in sorted(variable.shards) for each in shards_of(variable.shards[box])]


def _is_of_sonnet(optimizer: object) -> bool:
    """Tell whether it is an optimizer of Sonnet, or a module with the same `apply(updates, parameters)`."""
    if isinstance(optimizer, getattr(sys.modules.get("sonnet"), "Optimizer", ())):
        return True
    apply = getattr(type(optimizer), "apply", None)
    return inspect.isfunction(apply) and {"updates", "parameters"} <= set(inspect.signature(apply).parameters)


def _variables_to_make(optimizer: Address, plan: Plan) -> dict[Variable, list[str]]:
    """Return the optimizer's stored variables that nothing has taken, each with its attributes from there."""
    scope = full_path_of(optimizer)
    depth = len(scope.split("/")) if scope else 0
    listed = set(optimizer.checkpoint.values())
    waiting = {}
    for stored in plan.unused:
        path = object_path(stored.key)
        is_variable = ATTRIBUTES not in path and SLOT_MARK not in path
        if is_variable and relative_to(path, scope) and stored in listed:
            waiting[stored] = attributes_in(stored.key)[depth:]
    return waiting


def _stored_slots(optimizer: Address, plan: Plan) -> dict[tuple[LiveVariable, str], Variable]:
    """Return the stored slots by variable and kind. A resized variable's slots start afresh."""
    variables = {}
    for match in plan.matched:
        if not match.move:
            # A slot's key starts with its variable's path, or in older versions with its name.
            variables[full_name_of(match.stored)] = variables[object_path(match.stored.key)] = match.target
    slots = {}
    for path, stored in stored_by_path(optimizer.checkpoint).items():
        variable_path, _, kind = path.partition(f"{SLOT_MARK}{full_path_of(optimizer)}/")
        if kind and variable_path in variables:
            slots[variables[variable_path], kind] = stored
    return slots


def _own_names_in(source: Checkpoint) -> Mapping[Variable, str]:
    """Return the names that a source's variables were made with, or "" where it does not tell."""
    names = defaultdict(str, {stored: alias for stored in source.values() for alias in aliases_of(stored)})
    names.update((node.variable, node.own_name) for node in object_graph_of(source) if node.variable)
    return names


def _fault_of_kind(optimizer: Any, stored_names: Sequence[str]) -> str | None:
    """Say so if the stored variables are named after another stock optimizer than this one."""
    kind = type(getattr(optimizer, "inner_optimizer", optimizer)).__name__
    ours = kind.lower().removesuffix("optimizer")
    scopes = [scope.rpartition("/")[2] for scope in scopes_of(stored_names)]
    theirs = {plain_name(scope) for scope in scopes if is_stock_name(scope)}
    if is_stock_name(ours) and theirs and ours not in theirs:
        return f"it is {kind}, but the stored state is that of {abridge(sorted(theirs))}"
    return None


def _fault_of_slots(
    optimizer: Any, stored_slots: Mapping[tuple[LiveVariable, str], Variable], plan: Plan
) -> str | None:
    """Say which slot of a restored variable the source lacks, or has in another shape."""
    restored = {match.target for match in plan.matched if not match.move}
    for variable, kind, _ in slots_of(optimizer, plan.model):
        if variable in restored and (variable, kind) not in stored_slots:
            return f"the source lacks its slot {kind!r} of {variable.name!r}"
    for (variable, kind), stored in stored_slots.items():
        if (stored.shape, dtype_of(stored)) != (variable.shape, variable.dtype):
            return f"its slot {kind!r} of {variable.name!r} is stored as {dtype_of(stored)} {stored.shape}"
    return None


def _fault_of_positions(
    waiting: Mapping[Variable, list[str]], own_names: Mapping[Variable, str], plan: Plan
) -> str | None:
    """Say why variables that the optimizer only numbers might go to the wrong weights.

    They are numbered in the order of the weights, so both sides must have the same weights.
    """
    numbered = [stored for stored, attributes in waiting.items() if attributes[-1].isdigit()]
    if not numbered:
        return None
    restored = {match.target for match in plan.matched if not (match.move or match.value.layout)}
    others = [
        each.name for each in plan.model.variables if each not in restored and each.first_shard.trainable
    ]
    if others:
        return f"its state goes by the order of the weights, and {abridge(others)} would not be as stored"

    def flat_name(stored: Variable) -> str:
        return own_names[stored].replace("/", "_")

    # Such a variable has the shape of its weight, and the weight's name within its own.
    for weight in plan.unused:
        if weight not in waiting and flat_name(weight):
            for stored in numbered:
                if stored.shape == weight.shape and flat_name(weight) in flat_name(stored):
                    return f"its state goes by the order of the weights, and the model lacks {weight.name!r}"
    return None


def _assign_slot(optimizer: Any, variable: LiveVariable, kind: str, arrays: list[Any]) -> None:
    if isinstance(arrays[0], Staged):
        slots = [tf_private.make_slot(optimizer, shard, kind) for shard in _tf_shards_of(variable)]
        assign_staged(slots, arrays[0])
        return
    for box, shard in variable.shards.items():
        values = np.asarray(gather(arrays[0], select_box(box)))
        tf_private.make_slot(optimizer, shard, kind).assign(to_tensor(values))


def _defer(optimizer: Any, attributes: Sequence[str], own_name: str, arrays: list[Any]) -> None:
    tensors = arrays[0].tensors if isinstance(arrays[0], Staged) else [to_tensor(arrays[0])]
    if len(tensors) == 1:
        stand_in = tf_private.plain_variable(tensors[0], own_name or None)
    else:
        name = own_name or "Variable"
        shards = [tf_private.plain_variable(each, f"{name}/part_{n}") for n, each in enumerate(tensors)]
        stand_in = tf_private.sharded_variable(shards)
    tf_private.defer(optimizer, attributes, stand_in)
