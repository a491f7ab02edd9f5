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
from weightsvc._frameworks.keras.variables import present_value
from weightsvc._restore.framework import Extras
from weightsvc._restore.model import LiveModel

# The error with which the model failed to give a config, if it did.
WHY_NO_CONFIG = f"{KERAS_SCOPE}/why_no_config"
SEEDS_SCOPE = f"{KERAS_SCOPE}/seeds"
STATE_SCOPE = f"{KERAS_SCOPE}/state"
# The names of the back end's own variables, for which Keras's loader has no place.
UNTRACKED = f"{KERAS_SCOPE}/untracked"
# What `load_model` cannot bring back, and so warns of.
NOT_KEPT = f"{KERAS_SCOPE}/not_kept"


def keras_state(root: Any, model: LiveModel) -> Extras:
    """Return all that `save` stores of a model or a layer beside the values of its variables."""
    if not isinstance(root, keras.Layer):
        return Extras(hidden=entries_for(dict(_tf_keras_state(root)) | _not_kept(root), hidden=True))
    with tempfile.TemporaryDirectory() as directory:
        written = keras_private.save_state(root, directory)
        hidden_values: dict[str, Any] = dict(_assets_in(directory)) | _not_kept(root)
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
            value = present_value(value)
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


def variables_of_optimizer(optimizer: Any) -> list[Any]:
    """Return an optimizer's variables. There are none for None, or for an optimizer's mere name."""
    variables = getattr(optimizer, "variables", [])
    # In Keras 2's older optimizers it is a method.
    return list(variables() if callable(variables) else variables)


def _not_kept(root: Any) -> dict[str, str]:
    """Return the hidden variable that lists what training needs to resume but cannot be stored, if any."""
    optimizer = getattr(root, "optimizer", None)
    if optimizer is None or isinstance(optimizer, str):
        return {}
    optimizer = getattr(optimizer, "inner_optimizer", optimizer)
    lost = []
    if keras_private.has_decay_exclusions(optimizer):
        lost.append(
            "no config holds exclude_from_weight_decay, so compile with a new optimizer, and restore with "
            "optimizer=True"
        )
    if isinstance(root, keras.Layer):
        trained = keras_private.trained_variables_of(optimizer)
        if trained and set(map(id, trained)) != set(map(id, root.trainable_variables)):
            lost.append(
                "layers were frozen or thawed after the optimizer was built, so its state does not fit"
            )
    elif any(_is_seeded(layer) for _, layer in layers_under(root)):
        lost.append(
            "tf-keras keeps no state of its seeded dropout and noise layers, whose sequences start again"
        )
    return {NOT_KEPT: json.dumps(lost)} if lost else {}


def _is_seeded(layer: Any) -> bool:
    return derives_from(layer, "BaseRandomLayer") and getattr(layer, "seed", None) is not None


def _tf_keras_state(root: Any) -> Iterator[tuple[str, Any]]:
    """Yield the hidden variables of a tf-keras model. Its optimizer's and its vocabularies are numbered."""
    try:
        yield TF_KERAS_CONFIG, json.dumps(sys.modules["tf_keras"].saving.serialize_keras_object(root))
    except (NotImplementedError, TypeError, ValueError) as error:
        yield WHY_NO_CONFIG, str(error)
    for number, variable in enumerate(variables_of_optimizer(getattr(root, "optimizer", None))):
        yield f"{STATE_SCOPE}/optimizer/{number}", present_value(variable)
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
