"""`optimizer=True`, which restores the state of a compiled Keras model's optimizer.

An optimizer's variables have no names to go by. Keras's files list them in the order of the model's weights,
so the weights must have been restored whole and in that order. An optimizer makes its variables only when it
is built. The plan is therefore checked on a copy, and the real one is built only if the restore goes ahead.
"""

import re
from collections.abc import Mapping
from typing import Any

from weightsvc._base.errors import MismatchError
from weightsvc._base.names import abridge, join
from weightsvc._checkpoint.checkpoint import (
    Checkpoint,
    Variable,
    dtype_of,
    label_of,
    scope_of,
    variables_by_key,
    whole_of,
)
from weightsvc._checkpoint.dtypes import Array, cast_array
from weightsvc._formats.keras.keras3 import state_tree_of
from weightsvc._formats.tensorflow.object_graph import ATTRIBUTES, Node, node_at, object_graph_of
from weightsvc._frameworks.keras import private as keras_private
from weightsvc._frameworks.keras.backends import backend_of, is_on_tensorflow
from weightsvc._frameworks.keras.configs import optimizer_config_of
from weightsvc._frameworks.keras.state import STATE_SCOPE, variables_of_optimizer
from weightsvc._frameworks.keras.variables import live_dtype
from weightsvc._restore.framework import StateToAssign
from weightsvc._restore.matching import Match
from weightsvc._restore.plan import Plan

# The key of an optimizer's variable in a .keras file or in a version, with its number.
_NUMBERED_KEY = re.compile(rf"(?:optimizer[/\\]vars|{re.escape(STATE_SCOPE)}/optimizer)/(\d+)")
# The key of an optimizer's variable in any format.
_ANY_KEY = re.compile(r"(^|/)optimizer(_weights)?/")

# The matches that are not resized, by the id of each shard.
_Matches = Mapping[int, Match]


def has_optimizer_state(source: Checkpoint) -> bool:
    """Tell whether a source holds an optimizer's variables. A scope of a checkpoint holds none."""
    return not scope_of(source) and any(map(_ANY_KEY.search, variables_by_key(source)))


def plan_optimizer(root: Any, plan: Plan) -> StateToAssign:
    """Return the optimizer's stored variables and how to assign them, or raise a MismatchError."""
    source = plan.scope.sources[0]
    matches = {
        id(shard): match for match in plan.matched if not match.move for shard in match.target.shards.values()
    }
    graph = object_graph_of(source)
    if fault := _fault_of_weights(root, plan, matches, graph):
        raise _refusal(plan, fault)

    def stored_for(optimizer: Any) -> list[Variable]:
        if graph:
            return _stored_by_graph(optimizer, root, plan, matches, graph)
        return _stored_by_number(source)

    trial = keras_private.built_copy_of(root.optimizer, root.trainable_variables)
    stored = stored_for(trial)
    if fault := _fault_of_optimizer(trial, stored, source):
        raise _refusal(plan, fault)

    def assign(arrays: list[Array]) -> None:
        keras_private.build_optimizer(root.optimizer, root.trainable_variables)
        values = dict(zip(stored, arrays, strict=True))
        for live, variable in zip(
            variables_of_optimizer(root.optimizer), stored_for(root.optimizer), strict=True
        ):
            value = values[variable]
            if dtype_of(variable) != live_dtype(live):
                value = cast_array(value, live_dtype(live), live.name)
            live.assign(backend_of(root).to_tensor(value))

    return StateToAssign(stored, assign)


def _refusal(plan: Plan, reason: str) -> MismatchError:
    return MismatchError(
        f"Cannot restore the optimizer of {plan.model.label} from {label_of(plan.scope.sources[0])}: "
        f"{reason}. Nothing was changed. Without optimizer=True it starts afresh."
    )


def _fault_of_weights(root: Any, plan: Plan, matches: _Matches, graph: list[Node]) -> str | None:
    """Say why no optimizer's state can be restored along with this plan, or return None if one can."""
    source = plan.scope.sources[0]
    if getattr(root, "optimizer", None) is None:
        return "the model is not compiled"
    if unmatched := [weight.name for weight in root.trainable_variables if id(weight) not in matches]:
        return f"{abridge(unmatched)} would not be restored as stored"
    if len(plan.scope.sources) > 1 or any(match.value.layout for match in matches.values()):
        return "its weights come from several sources, or are reordered"
    if not has_optimizer_state(whole_of(source)):
        return "the source has no optimizer state"
    if graph and not is_on_tensorflow(root):
        return "its state goes by TensorFlow's object graph, which needs KERAS_BACKEND=tensorflow"
    # A matcher that follows a file's structure has compared the order. Otherwise the listing shows it.
    has_structure = bool(graph) or state_tree_of(source) is not None
    if not plan.is_in_order or not (has_structure or _is_in_listed_order(root, matches, source)):
        return "its state goes by the order of the layers, and the model has them in another"
    return None


def _is_in_listed_order(root: Any, matches: _Matches, source: Checkpoint) -> bool:
    places = {stored: place for place, stored in enumerate(source.values())}
    # The model's own weights are listed apart from those of its layers.
    own = set(map(id, keras_private.own_weights_of(root)))
    of_layers = [weight for weight in root.trainable_variables if id(weight) not in own]
    order = [places[matches[id(weight)].stored] for weight in of_layers]
    return order == sorted(order)


def _fault_of_optimizer(optimizer: Any, stored: list[Variable], source: Checkpoint) -> str | None:
    """Say how a built optimizer differs from the one that was saved, or return None if the two fit."""
    variables = variables_of_optimizer(optimizer)
    if len(variables) != len(stored):
        return f"it has {len(variables)} variables, but {len(stored)} were saved, so it is another optimizer"
    for live, variable in zip(variables, stored, strict=True):
        dtypes = {live_dtype(live), dtype_of(variable)}
        # The back ends count steps in integers of different widths.
        if tuple(live.shape) != variable.shape or not (len(dtypes) == 1 or dtypes == {"int32", "int64"}):
            return f"{live.name!r} has the shape {tuple(live.shape)}, but what was saved is {variable!r}"
    config = optimizer_config_of(whole_of(source))
    if isinstance(config, dict):
        saved_class = str(config["class_name"]).rpartition(">")[2]
        inner = getattr(optimizer, "inner_optimizer", optimizer)
        if saved_class not in (type(optimizer).__name__, type(inner).__name__):
            return f"it is {type(optimizer).__name__}, but {saved_class} was saved"
    return None


def _stored_by_number(source: Checkpoint) -> list[Variable]:
    """Return the optimizer's variables in one of Keras's files or in a version, in their order."""
    stored = variables_by_key(source)
    numbered = {}
    for key, variable in stored.items():
        if match := _NUMBERED_KEY.fullmatch(key):
            numbered[int(match[1])] = variable
    if numbered:
        return [numbered[number] for number in sorted(numbered)]
    # An .h5 file does not number them, but lists them in order.
    return [variable for key, variable in stored.items() if key.startswith("optimizer_weights/")]


def _stored_by_graph(
    optimizer: Any, root: Any, plan: Plan, matches: _Matches, graph: list[Node]
) -> list[Variable]:
    """Return what a TensorFlow checkpoint has for the optimizer's variables, in their order."""
    from weightsvc._frameworks.keras.matchers.by_object_graph import variables_along
    from weightsvc._frameworks.tensorflow.modules import SLOT_MARK

    source = plan.scope.sources[0]
    model_address = plan.scope.locate("") if plan.scope.locates_scopes else None
    model_path = join(scope_of(source), model_address.name if model_address else "")
    # A tf.train.Checkpoint may hold the optimizer beside the model.
    start = node_at(graph, f"{model_path}/optimizer") or node_at(graph, "optimizer") or 0
    found = {id(each.live): each.node.variable for each in variables_along(optimizer, graph, start)}

    # Keras 2's older optimizers keep slots, which are stored under their weights and not in the graph.
    if hasattr(optimizer, "get_slot_names"):
        slots = {}
        for key, variable in variables_by_key(source).items():
            weight_path, mark, rest = key.partition(SLOT_MARK)
            if mark:
                kind = rest.partition(ATTRIBUTES)[0].rpartition("/")[2]
                slots[weight_path, kind] = variable
        for kind in optimizer.get_slot_names():
            for weight in root.trainable_variables:
                weight_path = matches[id(weight)].stored.key.partition(ATTRIBUTES)[0]
                found[id(optimizer.get_slot(weight, kind))] = slots.get((weight_path, kind))
    return list(filter(None, (found.get(id(live)) for live in variables_of_optimizer(optimizer))))
