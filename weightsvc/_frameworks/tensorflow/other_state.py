"""What tf.train.Checkpoint saves of a module beside its variables: optimizer slots, tables and the like."""

import warnings
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from weightsvc._base.names import RESERVED_SCOPE, abridge, join
from weightsvc._checkpoint.checkpoint import (
    Variable,
    dtype_of,
    full_name_of,
    label_of,
    scope_of,
    variables_by_key,
    whole_of,
)
from weightsvc._checkpoint.dtypes import VARIANT, Array
from weightsvc._frameworks.tensorflow import private as tf_private
from weightsvc._frameworks.tensorflow.tensors import to_tensor
from weightsvc._frameworks.values import value_of
from weightsvc._restore.framework import Carried
from weightsvc._restore.model import LiveModel, derives_from
from weightsvc._restore.plan import Plan
from weightsvc._restore.scopes import ScopeRule

STATE_SCOPE = f"{RESERVED_SCOPE}/tensorflow"
_SLOT = "/.OPTIMIZER_SLOT/"


def state_to_save(model: LiveModel) -> dict[str, Array]:
    """Return it under hidden names, which end as TensorFlow's own do."""
    inside = _objects_in(model)
    state = {f"{v.name}{_SLOT}{path}/{kind}": value_of(slot) for v, path, kind, slot in _slots(inside, model)}
    lost = []
    for path, holder in _holders(inside):
        tensors = tf_private.state_tensors_of(holder)
        if any(tensor.dtype == tf.variant for tensor in tensors.values()):
            lost.append(path)
        else:
            state |= {f"{path}/.ATTRIBUTES/{key}": tensor.numpy() for key, tensor in tensors.items()}
    if lost:
        warnings.warn(
            f"The state of {abridge(lost)} has no array form, and is not saved. tf.train.Checkpoint keeps "
            "it.",
            stacklevel=6,
        )
    return {f"{STATE_SCOPE}/{name}": value for name, value in state.items()}


def carry_state(plan: Plan, rule: ScopeRule) -> Iterator[Carried]:
    if not (inside := _objects_in(plan.model)):
        return
    stored = {source: _state_in(source) for source in rule.sources}
    left: list[str] = []
    matches = {match.target: match for match in plan.matched if not match.move}
    taken = set()
    for variable, path, kind, slot in _slots(inside, plan.model):
        if (match := matches.get(variable)) and (at := rule.locate(path)):
            place = join(scope_of(at.checkpoint), at.name)
            names = (full_name_of(match.stored), match.stored.key.partition("/.ATTRIBUTES/")[0])
            found = (stored[at.checkpoint].get(f"{name}{_SLOT}{place}/{kind}") for name in names)
            value = next(filter(None, found), None)
            if value is not None and (value.shape, dtype_of(value)) == (slot.shape, slot.dtype.name):
                taken.add(value)
                yield Carried([value], lambda arrays, slot=slot: slot.assign(to_tensor(arrays[0])))  # type: ignore[misc]
            else:
                left.append(f"the slot {kind} of {variable.name}")
    for path, holder in inside:
        at = rule.locate(path) if rule.locates_scopes and hasattr(holder, "get_slot_names") else None
        if at:
            within = f"{_SLOT}{join(scope_of(at.checkpoint), at.name)}/"
            if any(within in name and value not in taken for name, value in stored[at.checkpoint].items()):
                left.append(f"slots that {path} has not made yet (it makes them at its first step)")
    for path, holder in _holders(inside):
        if (at := rule.locate(path)) is None:
            continue
        prefix = f"{join(scope_of(at.checkpoint), at.name)}/.ATTRIBUTES/"
        there = {name: value for name, value in stored[at.checkpoint].items() if name.startswith(prefix)}
        tensors = tf_private.state_tensors_of(holder)
        values = {key: v for key in tensors for name, v in there.items() if name.endswith(key)}
        dtypes = {key: dtype_of(value) for key, value in values.items() if dtype_of(value) != VARIANT}
        if tensors and dtypes == {key: tensor.dtype.name for key, tensor in tensors.items()}:
            yield Carried(list(values.values()), _restorer(holder, list(values)))
        else:
            left.append(f"the state of {path}")
    if left:
        sources = " and ".join(map(label_of, rule.sources))
        plan.warnings.append(f"Not restored from {sources}: {abridge(left)}.")


def _restorer(holder: Any, keys: list[str]) -> Any:
    return lambda arrays: tf_private.restore_state(
        holder, dict(zip(keys, map(to_tensor, arrays), strict=True))
    )


def _objects_in(model: LiveModel) -> list[tuple[str, Any]]:
    """Return the optimizers, and those with a state of their own."""
    inside = model.objects
    # A lookup layer's tables are a vocabulary, or counts that `adapt` has finished with.
    lookups = tuple(f"{path}/" for path, held in inside if derives_from(held, "IndexLookup"))
    return [
        (path, held)
        for path, held in inside
        if not path.startswith(lookups)
        and (hasattr(held, "get_slot_names") or tf_private.has_own_state(held))
    ]


def _holders(inside: list[tuple[str, Any]]) -> list[tuple[str, Any]]:
    return [(path, held) for path, held in inside if tf_private.has_own_state(held)]


def _slots(inside: list[tuple[str, Any]], model: LiveModel) -> Iterator[tuple[Any, str, str, Any]]:
    for path, optimizer in inside:
        for kind in optimizer.get_slot_names() if hasattr(optimizer, "get_slot_names") else ():
            for variable in model.variables:
                try:
                    slot = optimizer.get_slot(variable.first_shard, kind)
                except (KeyError, AttributeError):
                    continue
                if slot is not None:
                    yield variable, path, kind, slot


def _state_in(source: Any) -> dict[str, Variable]:
    """By their names in a TensorFlow checkpoint, whether that or `save` wrote them."""
    named = (
        (full_name_of(v).removeprefix(f"{STATE_SCOPE}/"), v)
        for v in variables_by_key(whole_of(source)).values()
    )
    return {name: value for name, value in named if _SLOT in name or "/.ATTRIBUTES/" in name}
