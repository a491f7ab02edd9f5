"""`optimizer=True`. Every Keras file lists an optimizer's variables in the order of the model's weights."""

import re
from collections.abc import Iterator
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
from weightsvc._checkpoint.dtypes import cast_array
from weightsvc._formats.keras.keras3 import state_tree_of
from weightsvc._formats.tensorflow.object_graph import node_at, object_graph_of
from weightsvc._frameworks.keras import private as keras_private
from weightsvc._frameworks.keras.backends import backend_of, is_on_tensorflow
from weightsvc._frameworks.keras.configs import optimizer_config_of
from weightsvc._frameworks.keras.state import STATE_SCOPE, optimizer_variables
from weightsvc._frameworks.tensorflow.variables import live_dtype
from weightsvc._restore.framework import Carried
from weightsvc._restore.plan import Plan
from weightsvc._restore.scopes import ScopeRule

_NUMBERED = re.compile(rf"(?:optimizer[/\\]vars|{re.escape(STATE_SCOPE)}/optimizer)/(\d+)")
_ELSEWHERE = re.compile(r"(^|/)optimizer(_weights)?/")


def has_optimizer_state(source: Checkpoint) -> bool:
    return not scope_of(source) and any(map(_ELSEWHERE.search, variables_by_key(source)))


def carry_optimizer(root: Any, plan: Plan, rule: ScopeRule) -> Carried:
    def refuse(reason: str) -> MismatchError:
        return MismatchError(
            f"Cannot restore the optimizer of {plan.model.label} from {label_of(rule.sources[0])}: {reason}. "
            "Nothing was changed. Without optimizer=True it starts afresh."
        )

    if getattr(root, "optimizer", None) is None:
        raise refuse("the model is not compiled")
    source = rule.sources[0]
    matches = {id(shard): m for m in plan.matched if not m.move for shard in m.target.shards.values()}
    if fresh := [w.name for w in root.trainable_variables if id(w) not in matches]:
        raise refuse(f"{abridge(fresh)} would not be restored as stored")
    if len(rule.sources) > 1 or any(match.layout.reordering for match in matches.values()):
        raise refuse("its weights come from several sources, or are reordered")
    if not has_optimizer_state(whole_of(source)):
        raise refuse("the source has no optimizer state")
    graph = object_graph_of(source)
    if graph and not is_on_tensorflow(root):
        raise refuse("its state goes by TensorFlow's object graph, which needs KERAS_BACKEND=tensorflow")
    is_by_listing = not graph and state_tree_of(source) is None
    if not plan.is_in_order or (is_by_listing and not _is_in_listed_order(root, matches, source)):
        raise refuse("its state goes by the order of the layers, and the model has them in another")

    keras_private.build_optimizer(root.optimizer, root.trainable_variables)
    ours = optimizer_variables(root)
    theirs = list(_by_graph(root, ours, graph, matches, rule) if graph else _by_number(source))
    if len(ours) != len(theirs):
        raise refuse(f"it has {len(ours)} variables, but {len(theirs)} were saved; is it the same optimizer?")
    for live, stored in zip(ours, theirs, strict=True):
        dtypes = {live_dtype(live), dtype_of(stored)}
        # The back ends count steps in integers of different widths.
        if tuple(live.shape) != stored.shape or not (len(dtypes) == 1 or dtypes == {"int32", "int64"}):
            raise refuse(f"{live.name!r} has the shape {tuple(live.shape)}, but what was saved is {stored!r}")
    both = root.optimizer, getattr(root.optimizer, "inner_optimizer", None)
    if (saved := _stored_class(source)) not in (None, *(type(each).__name__ for each in both)):
        raise refuse(f"it is {type(root.optimizer).__name__}, but {saved} was saved")

    def assign(arrays: list[Any]) -> None:
        for live, array in zip(ours, arrays, strict=True):
            fitting = (
                array
                if array.dtype.name == live_dtype(live)
                else cast_array(array, live_dtype(live), live.name)
            )
            live.assign(backend_of(root).to_tensor(fitting))

    return Carried(theirs, assign)


def _stored_class(source: Checkpoint) -> str | None:
    config = optimizer_config_of(whole_of(source))
    return str(config["class_name"]).rpartition(">")[2] if isinstance(config, dict) else None


def _is_in_listed_order(root: Any, matches: dict[int, Any], source: Checkpoint) -> bool:
    places = {stored: place for place, stored in enumerate(source.values())}
    own = set(map(id, keras_private.own_weights_of(root)))
    order = [places[matches[id(w)].stored] for w in root.trainable_variables if id(w) not in own]
    return order == sorted(order)


def _by_number(source: Checkpoint) -> list[Variable]:
    stored = variables_by_key(source)
    numbered = {
        int(match[1]): variable for key, variable in stored.items() if (match := _NUMBERED.fullmatch(key))
    }
    in_h5 = [variable for key, variable in stored.items() if key.startswith("optimizer_weights/")]
    return [numbered[number] for number in sorted(numbered)] or in_h5


def _by_graph(
    root: Any, ours: list[Any], graph: Any, matches: dict[int, Any], rule: ScopeRule
) -> Iterator[Variable]:
    from weightsvc._frameworks.tensorflow.by_object_graph import variables_along

    source, optimizer = rule.sources[0], root.optimizer
    at = rule.locate("") if rule.locates_scopes else None
    scope = join(scope_of(source), at.name if at else "").strip("/")
    # A tf.train.Checkpoint may hold the optimizer beside the model.
    start = node_at(graph, f"{scope}/optimizer") or node_at(graph, "optimizer")
    found = {id(each.live): each.node.variable for each in variables_along(optimizer, graph, start or 0)}
    slots = {
        (key.partition("/.OPTIMIZER_SLOT/")[0], key.split("/")[-3]): variable
        for key, variable in variables_by_key(source).items()
        if "/.OPTIMIZER_SLOT/" in key
    }
    for kind in optimizer.get_slot_names() if hasattr(optimizer, "get_slot_names") else ():
        for weight in root.trainable_variables:
            path = matches[id(weight)].stored.key.partition("/.ATTRIBUTES/")[0]
            found[id(optimizer.get_slot(weight, kind))] = slots.get((path, kind))
    return filter(None, (found.get(id(variable)) for variable in ours))
