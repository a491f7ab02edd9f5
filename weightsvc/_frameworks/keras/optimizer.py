"""Restoring the state of a compiled Keras model's optimizer, which saved_optimizer.py finds in a source.

An optimizer's variables have no names to go by. They are listed in the order of the weights that it was built
for, so those must have been restored whole and in that order. An optimizer makes its variables only when it
is built. The plan is therefore checked on a copy, and the real one is built only if the restore goes ahead.
"""

import contextlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import keras

from weightsvc._base.errors import MismatchError
from weightsvc._base.names import abridge, join
from weightsvc._checkpoint.checkpoint import (
    Checkpoint,
    Variable,
    dtype_of,
    label_of,
    scope_of,
    whole_of,
)
from weightsvc._checkpoint.dtypes import Array, cast_array
from weightsvc._formats.keras.keras3 import state_tree_of
from weightsvc._formats.tensorflow.object_graph import object_graph_of
from weightsvc._frameworks.keras import private as keras_private
from weightsvc._frameworks.keras.backends import backend_of, is_on_tensorflow
from weightsvc._frameworks.keras.configs import configs_in, mappings_in
from weightsvc._frameworks.keras.kinds import is_keras_layer, is_keras_model, shards_in
from weightsvc._frameworks.keras.layers import layers_under
from weightsvc._frameworks.keras.saved_optimizer import (
    MAIN,
    Generation,
    SavedOptimizer,
    has_optimizer_state,
    model_in_nest,
    saved_optimizer_in,
)
from weightsvc._frameworks.keras.variables import identity_of, live_dtype
from weightsvc._frameworks.optimizer_names import plain_name
from weightsvc._restore.framework import OtherState, StateToAssign
from weightsvc._restore.matching import Match
from weightsvc._restore.plan import Plan

# The optimizers whose state one of a later generation takes over, since it makes the same steps with it.
_CONTINUED = {
    Generation.LEGACY: {"adadelta", "adam", "adamax", "sgd"},
    Generation.KERAS_2: {"adadelta", "adagrad", "adam", "adamax", "adamw", "ftrl", "lion", "rmsprop", "sgd"},
    Generation.KERAS_3: set(),
}
# The arguments that give an optimizer further slots, which all have the shapes of the weights.
_OPTIONS_WITH_SLOTS = ("amsgrad", "centered", "gradient_accumulation_steps", "use_ema")
_OTHER_ORDER = "its state goes by the order of the layers, and the model has them in another"

# The matches that are not resized, by the id of each shard.
_Matches = Mapping[int, Match]
# The stored variable that each weight is restored from, by the weight's id.
StoredWeights = Mapping[int, Variable]


class MisfitError(MismatchError):
    """An optimizer's state does not fit. The message is a clause, such as "the model is not compiled"."""


def generation_of(optimizer: Any) -> Generation:
    if isinstance(optimizer, keras.Optimizer):
        return Generation.KERAS_3
    return Generation.LEGACY if keras_private.is_legacy(optimizer) else Generation.KERAS_2


def optimizers_of(root: Any) -> dict[str, Any]:
    """Return each optimizer that a model holds, by its attribute."""
    held = vars(root) if is_keras_layer(root) else {}
    return {name: value for name, value in sorted(held.items()) if hasattr(type(value), "apply_gradients")}


# In `restore`.


def plan_optimizers(root: Any, plan: Plan) -> list[StateToAssign]:
    """Return what `optimizer=True` restores, or raise a MismatchError."""
    planned = []
    for attribute, saved in (_saved_optimizers(root, plan) or {MAIN: None}).items():
        try:
            planned.append(_plan_along_with_weights(root, attribute, saved, plan))
        except MisfitError as misfit:
            raise MismatchError(
                f"Cannot restore the {attribute} of {plan.model.label} from "
                f"{label_of(plan.scope.sources[0])}: {misfit}. Nothing was changed. With optimizer=False it "
                "is left as it is."
            ) from None
    return planned


def plan_optimizers_that_fit(root: Any, plan: Plan) -> OtherState:
    """Return what becomes of the optimizers' state without `optimizer=True`, and the report's notes on it."""
    if plan.options.optimizer:
        return OtherState()
    planned, notes = [], []
    for attribute, saved in _saved_optimizers(root, plan).items():
        try:
            _require_resuming(root, attribute, plan)
            planned.append(_plan_along_with_weights(root, attribute, saved, plan))
            notes.append(f"The {attribute} was restored too.")
        except MisfitError as misfit:
            notes.append(f"The source's {attribute} state was left: {misfit}.")
    return OtherState(planned, notes=notes)


def _saved_optimizers(root: Any, plan: Plan) -> dict[str, SavedOptimizer | None]:
    """Return by attribute what the source has for each optimizer, with None for state that cannot be used."""
    source = plan.scope.sources[0]
    found: dict[str, SavedOptimizer | None] = {}
    for attribute, optimizer in optimizers_of(root).items():
        saved = saved_optimizer_in(source, attribute, _model_path(plan), generation_of(optimizer))
        if not saved.is_empty:
            found[attribute] = saved
    if found.keys() - {MAIN}:
        # Such a model may never use the optimizer that `compile` gave it.
        return {attribute: saved for attribute, saved in found.items() if saved and saved.has_trained()}
    if not found and any(has_optimizer_state(whole_of(each)) for each in plan.scope.sources):
        return {MAIN: None}
    return found


def _require_resuming(root: Any, attribute: str, plan: Plan) -> None:
    """Raise a MisfitError unless the restore looks like one that resumes training."""
    source = plan.scope.sources[0]
    if plan.options.optimizer is not None:
        raise MisfitError("optimizer=False was given")
    if not keras_private.is_built(_optimizer_in(root, attribute)):
        raise MisfitError("the model's optimizer is not built. optimizer=True builds and restores it")
    # Only a TensorFlow checkpoint or a nest may hold more than the one model.
    path = _model_path(plan)
    is_part_of_source = path and not (object_graph_of(source) or model_in_nest(source, path))
    if is_part_of_source or len(plan.matched) < len(plan.model.variables):
        raise MisfitError("only a part of a model is restored")


def _optimizer_in(root: Any, attribute: str) -> Any:
    optimizer = getattr(root, attribute, None)
    if not hasattr(optimizer, "apply_gradients"):
        raise MisfitError("the model is not compiled")
    return optimizer


def _model_path(plan: Plan) -> str:
    """Return the scope of the whole source in which the model lies."""
    address = plan.scope.locate("") if plan.scope.locates_scopes else None
    return join(scope_of(plan.scope.sources[0]), address.name if address else "").strip("/")


def _plan_along_with_weights(
    root: Any, attribute: str, saved: SavedOptimizer | None, plan: Plan
) -> StateToAssign:
    source = plan.scope.sources[0]
    optimizer = _optimizer_in(root, attribute)
    matches = {
        id(shard): match for match in plan.matched if not match.move for shard in match.target.shards.values()
    }
    if len(plan.scope.sources) > 1 or any(match.value.layout for match in matches.values()):
        raise MisfitError("its weights come from several sources, or are reordered")
    if saved is None:
        raise MisfitError("the source has no optimizer state that Keras wrote")

    stored_weights = {shard: match.stored for shard, match in matches.items()}
    weights = keras_private.trained_weights_of(optimizer, keras_private.ever_trainable_weights_of(root))
    weights = weights or _weights_to_build_for(root, attribute, saved, stored_weights)
    if unmatched := [weight.name for weight in weights if id(weight) not in matches]:
        raise MisfitError(f"{abridge(unmatched)} would not be restored as stored")
    if saved.trained is None:
        _require_same_order(root, weights, plan, matches)
        _require_none_was_frozen(root, weights, source, matches)
    else:
        _require_same_weights(weights, saved, stored_weights)
    return plan_state(root, attribute, weights, saved, stored_weights)


def _weights_to_build_for(
    root: Any, attribute: str, saved: SavedOptimizer, stored_weights: StoredWeights
) -> list[Any]:
    """Return the trainable weights, with those that were frozen only after the saved optimizer was built."""
    if saved.trained is None:
        return list(root.trainable_variables)
    trained = set(saved.trained)
    weights = keras_private.ever_trainable_weights_of(root)
    wanted = {id(weight) for weight in weights if stored_weights.get(id(weight)) in trained}
    # A legacy optimizer makes the slots of any further weight when it first meets it.
    if attribute == MAIN and saved.generation is not Generation.LEGACY:
        wanted.update(map(id, root.trainable_variables))
    return [weight for weight in weights if id(weight) in wanted]


def _require_same_weights(weights: Sequence[Any], saved: SavedOptimizer, stored: StoredWeights) -> None:
    ours = list(dict.fromkeys(stored[id(weight)] for weight in weights))
    theirs = list(saved.trained or ())
    if differing := set(ours).symmetric_difference(theirs):
        names = sorted(variable.name for variable in differing)
        raise MisfitError(f"only one of the two optimizers trains {abridge(names)}")
    if ours != theirs and saved.slots is None:
        raise MisfitError(_OTHER_ORDER)


def _require_same_order(root: Any, weights: Sequence[Any], plan: Plan, matches: _Matches) -> None:
    """Raise a MisfitError unless the weights lie in the order in which they were saved."""
    source = plan.scope.sources[0]
    if not plan.is_in_order:
        raise MisfitError(_OTHER_ORDER)
    # A matcher that follows a file's structure has compared the order, but not across the keys of `scope`.
    has_structure = bool(object_graph_of(source)) or state_tree_of(source) is not None
    if has_structure and plan.scope.locates_scopes:
        keys = {plan.scope.prefixes_for(matches[id(weight)].wanted.name) for weight in weights}
        if len(keys) == 1:
            return
    places = {stored: place for place, stored in enumerate(source.values())}
    # The model's own weights are listed apart from those of its layers.
    own = set(map(id, keras_private.own_weights_of(root)))
    orders: dict[Any, list[int]] = defaultdict(list)
    for weight in weights:
        match = matches[id(weight)]
        # A file with a structure lists its layers class by class.
        group = (type(match.wanted.owner), match.stored.shape) if has_structure else None
        if id(weight) not in own:
            orders[group].append(places[match.stored])
    if any(order != sorted(order) for order in orders.values()):
        raise MisfitError(_OTHER_ORDER)


def _require_none_was_frozen(
    root: Any, weights: Sequence[Any], source: Checkpoint, matches: _Matches
) -> None:
    """Raise a MisfitError if the optimizer trains a part of the model, and the source's trained another."""
    if len(weights) == len(keras_private.ever_trainable_weights_of(root)):
        return
    is_trainable: dict[str, bool] = defaultdict(bool)
    for item in mappings_in(configs_in(whole_of(source))):
        if "trainable" in item:
            is_trainable[str(item.get("name"))] |= bool(item["trainable"])
    for weight in weights:
        scopes = matches[id(weight)].stored.name.split("/")[:-1]
        layers = [scope for scope in scopes if scope in is_trainable]
        if layers and not is_trainable[layers[-1]]:
            raise MisfitError(f"it trains {layers[-1]!r}, which is frozen in the source")


# In `restore` and in `load_model`.


def plan_state(
    root: Any, attribute: str, weights: Sequence[Any], saved: SavedOptimizer, stored_weights: StoredWeights
) -> StateToAssign:
    """Return how to give the optimizer in an attribute the state of these weights, or raise a MisfitError.

    `stored_weights` is needed only for a source that has `saved.slots`.
    """
    optimizer = _optimizer_in(root, attribute)
    is_on_jax = not is_on_tensorflow(root) and keras.backend.backend() == "jax"
    if is_on_jax and attribute == MAIN and list(map(id, weights)) != list(map(id, root.trainable_variables)):
        raise MisfitError("layers were frozen or thawed after it was built, and on JAX it then cannot train")
    is_across_libraries = (saved.generation is Generation.KERAS_3) != isinstance(optimizer, keras.Optimizer)
    if is_across_libraries and saved.trained is None and _trains_a_models_own_weights(root, weights):
        raise MisfitError("Keras 2 lists a model's own weights after those of its layers, and Keras 3 before")
    backend = backend_of(root)
    with _strategy_scope_of(root), backend.beside(weights):
        trial = keras_private.built_copy_of(optimizer, list(weights))
    pairs = _pairs(trial, weights, saved, stored_weights)
    _require_same_class(trial, saved)

    def assign(arrays: list[Array]) -> None:
        with _strategy_scope_of(root), backend.beside(weights):
            keras_private.build_optimizer(optimizer, list(weights))
        for (live, stored), value in zip(
            _pairs(optimizer, weights, saved, stored_weights), arrays, strict=True
        ):
            if dtype_of(stored) != live_dtype(live):
                value = cast_array(value, live_dtype(live), live.name)
            backend.assign(live, backend.to_value(value))

    all_stored = [stored for _, stored in pairs]
    # A single number is read here, since it may need a cast.
    stagers = [backend.stager_for(live) if stored.shape else None for live, stored in pairs]

    def stage() -> list[Any]:
        return [
            stager(stored) if stager else stored[...]
            for stager, stored in zip(stagers, all_stored, strict=True)
        ]

    if any(stagers):
        return StateToAssign(all_stored, assign, read=stage)
    present = [live for live, _ in pairs] if trial is optimizer else []
    return StateToAssign(all_stored, assign, present)


def _trains_a_models_own_weights(root: Any, weights: Sequence[Any]) -> bool:
    models = [layer for _, layer in layers_under(root) if is_keras_model(layer)]
    own = {id(weight) for model in models for weight in keras_private.own_weights_of(model)}
    return not own.isdisjoint(map(id, weights))


def _strategy_scope_of(root: Any) -> contextlib.AbstractContextManager[Any]:
    """Return the scope in which the variables of a distributed model's optimizer must be made."""
    if not hasattr(root, "distribute_strategy"):
        return contextlib.nullcontext()
    scope: contextlib.AbstractContextManager[Any] = root.distribute_strategy.scope()
    return scope


def _require_same_class(optimizer: Any, saved: SavedOptimizer) -> None:
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    class_name = type(inner).__name__
    # Without a config, the source has at most the optimizer's own name, which its user may have chosen.
    names = [class_name] if saved.config else [class_name, getattr(inner, "name", class_name)]
    if saved.name is not None and plain_name(saved.name) not in map(plain_name, names):
        raise MisfitError(f"it is {class_name}, but {saved.name} was saved")
    for option in _OPTIONS_WITH_SLOTS:
        if option in saved.config and bool(saved.config[option]) != bool(getattr(inner, option, None)):
            raise MisfitError(f"it was saved with {option}={saved.config[option]}")
    for attribute in saved.slot_lists:
        if not getattr(inner, attribute, None) and not _is_plain_sgd(inner):
            raise MisfitError(f"it is another optimizer than the saved one, which has {attribute}")


def _is_plain_sgd(optimizer: Any) -> bool:
    return type(optimizer).__name__ == "SGD" and not optimizer.momentum


def _pairs(
    optimizer: Any, weights: Sequence[Any], saved: SavedOptimizer, stored_weights: StoredWeights
) -> list[tuple[Any, Variable]]:
    """Pair the variables of a built optimizer with the stored ones, or raise a MisfitError."""
    variables = keras_private.variables_of_optimizer(optimizer)
    named = keras_private.named_variables_of(optimizer)
    # What the source lacks of these, such as the learning rate, stays as it is, as in Keras.
    pairs = {id(live): (live, saved.named[name]) for name, live in named.items() if name in saved.named}
    if saved.slots is None:
        shards = [shard for variable in variables for shard in shards_in(variable)]
        if saved.generation is Generation.LEGACY and len(saved.listed) == len(shards) > len(variables):
            # Older versions have a slot for each shard, as these optimizers list them.
            variables = shards
        listed = _listed_like(optimizer, len(set(map(identity_of, weights))), saved)
        if len(listed) != len(variables):
            raise _other_count(len(variables), len(saved.listed))
        pairs |= {id(live): (live, stored) for live, stored in zip(variables, listed, strict=True) if stored}
    else:
        if generation_of(optimizer) is not Generation.LEGACY:
            raise _other_generation(optimizer, saved)
        if set(optimizer.get_slot_names()) != {kind for _, kind in saved.slots}:
            raise MisfitError("it has other slots than were saved, so it is another optimizer")
        whole_slots = {id(shard): variable for variable in variables for shard in shards_in(variable)}
        for kind in optimizer.get_slot_names():
            for weight in weights:
                live = whole_slots[id(optimizer.get_slot(weight, kind))]
                if stored := saved.slots.get((stored_weights[id(weight)], kind)):
                    pairs[id(live)] = (live, stored)
        if lacking := [live.name for live in variables if id(live) not in pairs]:
            raise MisfitError(f"the source lacks its {abridge(lacking)}")
    for live, stored in pairs.values():
        # The generations and the back ends count steps in different types.
        is_counter = not stored.shape and live_dtype(live).startswith("int")
        if tuple(live.shape) != stored.shape or not (is_counter or live_dtype(live) == dtype_of(stored)):
            raise MisfitError(
                f"{live.name!r} is {live_dtype(live)} {tuple(live.shape)}, but what was saved is {stored!r}"
            )
    return list(pairs.values())


def _listed_like(optimizer: Any, weight_count: int, saved: SavedOptimizer) -> list[Variable | None]:
    """Return the saved variables as this optimizer would list them, with None for one that was not kept."""
    generation = generation_of(optimizer)
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    kind = type(inner).__name__.lower()
    listed: list[Variable | None] = list(saved.listed)
    if saved.generation is Generation.LEGACY:
        # Up to Keras 2.2, some optimizers did not list their step, and Adam and SGD listed unused slots.
        if saved.listed and saved.listed[0].shape:
            listed.insert(0, None)
        if kind == "adam" and saved.config.get("amsgrad") is False and len(listed) == 1 + 3 * weight_count:
            del listed[1 + 2 * weight_count :]
        if _is_plain_sgd(inner) and saved.config.get("momentum") == 0:
            del listed[1:]
    if saved.generation is generation:
        return listed

    has_other_loss_scale = generation is Generation.KERAS_3 and inner is not optimizer
    if generation is Generation.LEGACY or has_other_loss_scale or kind not in _CONTINUED[saved.generation]:
        raise _other_generation(optimizer, saved)
    step, slots = listed[:1], listed[1:]
    if saved.generation is Generation.LEGACY and kind != "sgd":
        # The first two kinds of slot now alternate.
        first, second = slots[:weight_count], slots[weight_count : 2 * weight_count]
        if len(first) == len(second):
            slots[: 2 * weight_count] = [slot for pair in zip(first, second, strict=True) for slot in pair]
    if _is_plain_sgd(inner) and not saved.config.get("momentum"):
        # In one generation, SGD keeps momentums even if it does not use them.
        if saved.generation is Generation.KERAS_2:
            slots = slots[: len(slots) - weight_count]
        if generation is Generation.KERAS_2:
            slots += [None] * weight_count
    if generation is Generation.KERAS_3 and "_learning_rate" in keras_private.named_variables_of(inner):
        step.append(None)
    return step + slots


def _other_count(live: int, saved: int) -> MisfitError:
    return MisfitError(
        f"it has {live} variables, but {saved} were saved, so it is another optimizer, or trains other layers"
    )


def _other_generation(optimizer: Any, saved: SavedOptimizer) -> MisfitError:
    return MisfitError(
        f"as {generation_of(optimizer).value} it cannot go on from this state of {saved.generation.value}"
    )
