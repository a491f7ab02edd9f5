"""What `save` stores of a Keras model beside its weights: its config, optimizer, vocabularies and seeds.

All of it becomes hidden variables, from which `load_model` rebuilds the model. For Keras 3 they are laid out
as a .keras file is, so that a version can be exported as one.
"""

import dataclasses
import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras

from weightsvc._base.names import (
    ASSETS_SCOPE,
    FILES_SCOPE,
    KERAS_LAYOUT,
    KERAS_SCOPE,
    MODEL_CONFIG,
    TF_KERAS_CONFIG,
)
from weightsvc._checkpoint.memory import entries_for
from weightsvc._formats.keras import keras3
from weightsvc._frameworks.keras import private as keras_private
from weightsvc._frameworks.keras.kinds import derives_from, is_variable
from weightsvc._frameworks.keras.layers import layers_under, untracked_variables
from weightsvc._frameworks.keras.optimizer import generation_of, optimizers_of
from weightsvc._frameworks.keras.saved_optimizer import RECORDS_SCOPE, STATE_SCOPE, UNLISTED_SCOPE
from weightsvc._frameworks.keras.variables import present_value, value_to_save
from weightsvc._restore.framework import Extras
from weightsvc._restore.model import LiveModel

# The error with which the model failed to give a config, if it did.
WHY_NO_CONFIG = f"{KERAS_SCOPE}/why_no_config"
SEEDS_SCOPE = f"{KERAS_SCOPE}/seeds"
# The names of the back end's own variables, for which Keras's loader has no place.
UNTRACKED = f"{KERAS_SCOPE}/untracked"
# For each layer of a tf-keras model, if any was frozen or thawed after `compile`.
TRAINABLE_WHEN_COMPILED = f"{KERAS_SCOPE}/trainable_when_compiled"
# Only older versions have this. It lists in sentences what their `save` could not store.
NOT_KEPT = f"{KERAS_SCOPE}/not_kept"


def keras_state(root: Any, model: LiveModel) -> Extras:
    """Return all that `save` stores of a model or a layer beside the values of its variables."""
    if not isinstance(root, keras.Layer):
        values = dict(_tf_keras_state(root)) | dict(_optimizer_extras(root, model))
        return Extras(hidden=entries_for(values, hidden=True))
    with tempfile.TemporaryDirectory() as directory:
        written = keras_private.save_state(root, directory)
        hidden_values: dict[str, Any] = dict(_assets_in(directory)) | dict(_optimizer_extras(root, model))
    hidden_values[f"{FILES_SCOPE}/metadata.json"] = json.dumps({"keras_version": keras.__version__})
    hidden_values[KERAS_LAYOUT] = keras3.encode_layout(written.names)
    for number, seed in enumerate(seeds_of(root)):
        hidden_values[f"{SEEDS_SCOPE}/{number}"] = present_value(seed)
    try:
        hidden_values[MODEL_CONFIG] = keras_private.config_of(root)
    except (NotImplementedError, TypeError, ValueError) as error:
        hidden_values[WHY_NO_CONFIG] = str(error)

    listed = {id(shard): variable for variable in model.variables for shard in variable.shards.values()}
    if untracked := untracked_of(root):
        hidden_values[UNTRACKED] = json.dumps([listed[id(variable)].name for variable in untracked])

    # What Keras would write is either one of the model's variables, which then gets Keras's key, or other
    # state, such as an optimizer's, which becomes a hidden variable with that key.
    hidden = entries_for(hidden_values, hidden=True)
    keys = {}
    for key, value in written.by_key():
        variable = listed.get(id(value))
        if variable is not None and variable not in keys:
            keys[variable] = key
            continue
        if is_variable(value) or keras.ops.is_tensor(value):
            value = value_to_save(value)
        [(entry, arrays)] = entries_for({f"{STATE_SCOPE}/{key}": value}, hidden=True).items()
        hidden[dataclasses.replace(entry, key=key)] = arrays
    return Extras(keys, keras3.ORIGIN, hidden=hidden)


def seeds_of(root: Any) -> list[Any]:
    """Return the states of the random layers. Keras does not save them, but dropout needs them to resume."""
    return [state for _, layer in layers_under(root) for state in keras_private.seed_states_of(layer)]


def untracked_of(root: Any) -> list[Any]:
    """Return the back end's own variables in all layers, which Keras does not list as weights."""
    return [variable for _, layer in layers_under(root) for _, variable in untracked_variables(layer)]


def lookup_layers(root: Any) -> list[Any]:
    """Return the layers that have a vocabulary."""
    return [layer for _, layer in layers_under(root) if derives_from(layer, "IndexLookup")]


def random_layers(root: Any) -> list[Any]:
    """Return the dropout layers, noise layers and the like of a tf-keras model."""
    return [layer for _, layer in layers_under(root) if derives_from(layer, "BaseRandomLayer")]


def _optimizer_extras(root: Any, model: LiveModel) -> Iterator[tuple[str, Any]]:
    """Yield as hidden variables what neither an optimizer's config nor its list of variables holds."""
    optimizers = optimizers_of(root)
    if not optimizers:
        return
    names = {id(shard): variable.name for variable in model.variables for shard in variable.shards.values()}
    weights = [weight for weight in keras_private.ever_trainable_weights_of(root) if id(weight) in names]

    def names_of(some: list[Any]) -> list[str]:
        return list(dict.fromkeys(names[id(weight)] for weight in some))

    for attribute, optimizer in optimizers.items():
        listed = set(map(id, keras_private.variables_of_optimizer(optimizer)))
        for name, variable in keras_private.named_variables_of(optimizer).items():
            if id(variable) not in listed:
                yield f"{UNLISTED_SCOPE}/{attribute}/{name}", present_value(variable)
        record = {
            "class": type(getattr(optimizer, "inner_optimizer", optimizer)).__name__,
            "generation": generation_of(optimizer).name,
            "trained": names_of(keras_private.trained_weights_of(optimizer, weights)),
            "excluded_from_decay": [
                names_of(keras_private.excluded_from_decay(each, weights))
                for each in keras_private.optimizers_in(optimizer)
            ],
        }
        yield f"{RECORDS_SCOPE}/{attribute}", json.dumps(record)


def _tf_keras_config(root: Any) -> str:
    serialize = sys.modules["tf_keras"].saving.serialize_keras_object
    config = serialize(root)
    arguments = config.get("compile_config") or {}
    # The config has what `compile` was given. That may be a mere name, which says nothing of later changes,
    # and it lacks the loss scale that `compile` adds.
    if "optimizer" in arguments:
        arguments["optimizer"] = serialize(root.optimizer)
    return json.dumps(config)


def _tf_keras_seeds(root: Any) -> Iterator[tuple[str, Any]]:
    """Yield the state of each random layer. What an op keeps within a graph cannot be read."""
    for number, layer in enumerate(random_layers(root)):
        seed = keras_private.random_state_of(layer)
        if seed is not None:
            yield f"{SEEDS_SCOPE}/{number}", present_value(seed) if is_variable(seed) else seed


def _tf_keras_state(root: Any) -> Iterator[tuple[str, Any]]:
    """Yield the hidden variables of a tf-keras model. Its optimizer's and its vocabularies are numbered."""
    try:
        yield TF_KERAS_CONFIG, _tf_keras_config(root)
    except (NotImplementedError, TypeError, ValueError) as error:
        yield WHY_NO_CONFIG, str(error)
    for attribute, optimizer in optimizers_of(root).items():
        for number, variable in enumerate(keras_private.variables_of_optimizer(optimizer)):
            yield f"{STATE_SCOPE}/{attribute}/{number}", value_to_save(variable)
    yield from _tf_keras_seeds(root)
    layers = [layer for _, layer in layers_under(root)]
    flags = [keras_private.trainable_when_compiled(root).get(layer, layer.trainable) for layer in layers]
    if getattr(root, "optimizer", None) and flags != [layer.trainable for layer in layers]:
        yield TRAINABLE_WHEN_COMPILED, json.dumps(flags)
    with tempfile.TemporaryDirectory() as directory:
        for number, layer in enumerate(lookup_layers(root)):
            folder = Path(directory, str(number))
            folder.mkdir()
            layer.save_assets(str(folder))
        yield from _assets_in(directory)


def _assets_in(directory: str) -> Iterator[tuple[str, bytes]]:
    """Yield each file that layers have written into a directory, as a hidden variable."""
    for file in filter(Path.is_file, sorted(Path(directory).rglob("*"))):
        yield f"{ASSETS_SCOPE}/{file.relative_to(directory)}", file.read_bytes()
