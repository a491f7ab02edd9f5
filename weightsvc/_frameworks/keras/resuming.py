"""The part of `load_model` that lets training go on: it gives optimizers and the seeds their state back.

What cannot be brought back is refused. `compile=False` then still gives the model with its weights.
"""

from collections.abc import Iterator, Mapping
from typing import Any

from weightsvc._base.errors import MismatchError
from weightsvc._base.names import join, relative_to
from weightsvc._checkpoint.checkpoint import Checkpoint, Variable, hidden_variables, label_of, read_whole
from weightsvc._frameworks.keras import private as keras_private
from weightsvc._frameworks.keras import state
from weightsvc._frameworks.keras.configs import json_in
from weightsvc._frameworks.keras.layers import layers_under, walk_layers
from weightsvc._frameworks.keras.optimizer import MisfitError, generation_of, optimizers_of, plan_state
from weightsvc._frameworks.keras.saved_optimizer import (
    RECORDS_SCOPE,
    SavedOptimizer,
    numbered_by_attribute,
    saved_optimizer_in,
)


def cannot_resume(checkpoint: Checkpoint, reason: str) -> MismatchError:
    return MismatchError(
        f"Training cannot go on from {label_of(checkpoint)} as it was: {reason}. With compile=False you get "
        "the model and its weights. Once you have compiled it, `restore` with optimizer=True restores an "
        "optimizer that fits."
    )


def require_exclusions_were_kept(checkpoint: Checkpoint) -> None:
    """Raise for an older version whose optimizer had exclusions from weight decay, which it does not hold."""
    if any("exclude_from_weight_decay" in note for note in json_in(checkpoint, state.NOT_KEPT)):
        raise cannot_resume(
            checkpoint, "the release that saved it did not keep what `exclude_from_weight_decay` was given"
        )


def resume_optimizers(model: Any, checkpoint: Checkpoint, names: Mapping[str, str] | None = None) -> None:
    """Give the optimizers of a model that was just rebuilt and compiled their exclusions and their state.

    Args:
        names: The stored name of each of the model's variables. Only a TensorFlow checkpoint needs them.
    """
    attributes = list(optimizers_of(model))
    # A model with a `compile` of its own lacks the optimizers that it was given there.
    for attribute, (first, *_) in numbered_by_attribute(checkpoint).items():
        starts_with_step = not first.shape and first.dtype.kind == "i"
        if starts_with_step and getattr(model, attribute, None) is None:
            attributes.append(attribute)
    weights = _weights_by_stored(model, checkpoint, names) if attributes else {}
    for attribute in attributes:
        _resume_optimizer(model, attribute, checkpoint, weights)


def _resume_optimizer(
    model: Any, attribute: str, checkpoint: Checkpoint, weights: Mapping[Variable, list[Any]]
) -> None:
    optimizer = getattr(model, attribute, None)
    saved = saved_optimizer_in(checkpoint, attribute, "", generation_of(optimizer))
    if saved.is_empty:
        return
    stored_weights = {id(shard): stored for stored, shards in weights.items() for shard in shards}
    _exclude_from_weight_decay(optimizer, attribute, checkpoint, weights)

    misfits = []
    for trained in _weights_it_may_have_trained(model, optimizer, saved, weights):
        try:
            planned = plan_state(model, attribute, trained, saved, stored_weights)
        except MisfitError as misfit:
            misfits.append(misfit)
        else:
            planned.assign(planned.read() if planned.read else read_whole(planned.stored))
            return
    if not saved.has_trained():
        return
    if optimizer is None:
        raise cannot_resume(
            checkpoint,
            f"Keras does not rebuild its {attribute}. A model with a `compile` of its own needs "
            "`get_compile_config` and `compile_from_config` for that",
        )
    raise cannot_resume(checkpoint, f"the state of its {attribute} does not fit, since {misfits[0]}")


def _weights_by_stored(
    model: Any, checkpoint: Checkpoint, names: Mapping[str, str] | None
) -> dict[Variable, list[Any]]:
    """Return the shards of the weight that each stored variable has become, where that is known."""
    if not model.weights:
        return {}
    variables = walk_layers(model).variables
    if names:
        return {
            checkpoint[names[each.name]]: list(each.shards.values())
            for each in variables
            if each.name in names
        }
    # `save` lists the variables in the model's order. Their names may have other numbers in each build.
    has_record = any(relative_to(each.name, RECORDS_SCOPE) for each in hidden_variables(checkpoint))
    if has_record and len(checkpoint) == len(variables):
        return {
            stored: list(each.shards.values())
            for stored, each in zip(checkpoint.values(), variables, strict=True)
        }
    return {}


def _exclude_from_weight_decay(
    optimizer: Any, attribute: str, checkpoint: Checkpoint, weights: Mapping[Variable, list[Any]]
) -> None:
    excluded = json_in(checkpoint, join(RECORDS_SCOPE, attribute)).get("excluded_from_decay", [])
    if optimizer is None or not any(excluded):
        return
    optimizers = keras_private.optimizers_in(optimizer)
    if not weights or len(optimizers) != len(excluded):
        raise cannot_resume(checkpoint, "its exclusions from weight decay do not fit the rebuilt model")
    for each, names in zip(optimizers, excluded, strict=True):
        wanted = [shard for name in names for shard in weights[checkpoint[name]]]
        present = keras_private.excluded_from_decay(
            each, [shard for shards in weights.values() for shard in shards]
        )
        if set(map(id, wanted)) == set(map(id, present)):
            continue
        if keras_private.is_built(each):
            raise cannot_resume(
                checkpoint,
                "the model's own `compile_from_config` builds the optimizer without its exclusions from "
                "weight decay",
            )
        each.exclude_from_weight_decay(var_list=wanted)


def _weights_it_may_have_trained(
    model: Any, optimizer: Any, saved: SavedOptimizer, weights: Mapping[Variable, list[Any]]
) -> Iterator[list[Any]]:
    if saved.trained and all(stored in weights for stored in saved.trained):
        yield [shard for stored in saved.trained for shard in weights[stored]]
        return
    ever_trainable = keras_private.ever_trainable_weights_of(model)
    # The model's own `compile_from_config` may have built it.
    if built_for := keras_private.trained_weights_of(optimizer, ever_trainable):
        yield built_for
        return
    yield list(model.trainable_variables)
    # Layers may have been frozen after the optimizer was built.
    yield ever_trainable


def resume_tf_keras_layers(model: Any, checkpoint: Checkpoint) -> None:
    """Let the random layers of a tf-keras model go on where they were, and the same layers be trained."""
    if flags := json_in(checkpoint, state.TRAINABLE_WHEN_COMPILED):
        layers = [layer for _, layer in layers_under(model)]
        keras_private.trainable_when_compiled(model).update(zip(layers, flags, strict=True))
    for number, layer in enumerate(state.random_layers(model)):
        if stored := checkpoint.get(f"{state.SEEDS_SCOPE}/{number}"):
            keras_private.set_random_state(layer, stored[...])
