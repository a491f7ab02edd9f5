"""What a Keras model has beside its weights: its config, optimizer state, vocabularies and seeds."""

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
from weightsvc._frameworks.keras.kinds import is_variable
from weightsvc._frameworks.keras.layers import layers_under
from weightsvc._frameworks.keras.overlooked import untracked_variables
from weightsvc._frameworks.values import value_of
from weightsvc._restore.framework import Extras
from weightsvc._restore.model import LiveModel, derives_from

WHY_NO_CONFIG = f"{KERAS_SCOPE}/why_no_config"
SEEDS_SCOPE = f"{KERAS_SCOPE}/seeds"
STATE_SCOPE = f"{KERAS_SCOPE}/state"
# The names of the back end's own variables, for which Keras's loader has no place.
UNTRACKED = f"{KERAS_SCOPE}/untracked"
# What `load_model` cannot bring back, and so warns of.
NOT_KEPT = f"{KERAS_SCOPE}/not_kept"


def keras_state(root: Any, model: LiveModel) -> Extras:
    if not isinstance(root, keras.Layer):
        return Extras(hidden=entries_for(dict(_tf_keras_state(root)) | _not_kept(root), hidden=True))
    with tempfile.TemporaryDirectory() as directory:
        weights = keras_private.save_state(root, directory)
        notes: dict[str, Any] = dict(_assets_in(directory)) | _not_kept(root)
    notes[f"{FILES_SCOPE}/metadata.json"] = json.dumps({"keras_version": keras.__version__})
    notes[KERAS_LAYOUT] = keras3.encode_layout(weights.names)
    notes |= {f"{SEEDS_SCOPE}/{number}": value_of(seed) for number, seed in enumerate(seeds_of(root))}
    try:
        notes[MODEL_CONFIG] = keras_private.config_of(root)
    except (NotImplementedError, TypeError, ValueError) as error:
        notes[WHY_NO_CONFIG] = str(error)

    named = {id(shard): variable for variable in model.variables for shard in variable.shards.values()}
    if untracked := untracked_of(root):
        notes[UNTRACKED] = json.dumps([named[id(variable)].name for variable in untracked])
    hidden, keys = entries_for(notes, hidden=True), {}
    for key, value in weights.by_key():
        if id(value) in named and named[id(value)] not in keys:
            keys[named[id(value)]] = key
        else:
            array = value_of(value) if is_variable(value) or keras.ops.is_tensor(value) else value
            [(entry, source)] = entries_for({f"{STATE_SCOPE}/{key}": array}, hidden=True).items()
            hidden[dataclasses.replace(entry, key=key)] = source
    return Extras(keys, keras3.ORIGIN, hidden=hidden)


def _not_kept(root: Any) -> dict[str, str]:
    if (optimizer := getattr(root, "optimizer", None)) is None or isinstance(optimizer, str):
        return {}
    lost, inner = [], getattr(optimizer, "inner_optimizer", optimizer)
    if keras_private.has_decay_exclusions(inner):
        lost.append(
            "no config holds exclude_from_weight_decay, so compile with a new optimizer, and restore with "
            "optimizer=True"
        )
    if isinstance(root, keras.Layer):
        trained = keras_private.trained_variables_of(inner)
        if trained and set(map(id, trained)) != set(map(id, root.trainable_variables)):
            lost.append(
                "layers were frozen or thawed after the optimizer was built, so its state does not fit"
            )
    elif any(
        derives_from(layer, "BaseRandomLayer") and getattr(layer, "seed", None) is not None
        for _, layer in layers_under(root)
    ):
        lost.append(
            "tf-keras keeps no state of its seeded dropout and noise layers, whose sequences start again"
        )
    return {NOT_KEPT: json.dumps(lost)} if lost else {}


def seeds_of(root: Any) -> list[Any]:
    """Keras does not save these, but without them dropout would not go on as it would have."""
    return [state for _, layer in layers_under(root) for state in keras_private.seed_states_of(layer)]


def untracked_of(root: Any) -> list[Any]:
    return [variable for _, layer in layers_under(root) for _, variable in untracked_variables(layer)]


def optimizer_variables(root: Any) -> list[Any]:
    variables = getattr(getattr(root, "optimizer", None), "variables", [])
    return list(variables() if callable(variables) else variables)


def _tf_keras_state(root: Any) -> Iterator[tuple[str, Any]]:
    try:
        yield TF_KERAS_CONFIG, json.dumps(sys.modules["tf_keras"].saving.serialize_keras_object(root))
    except (NotImplementedError, TypeError, ValueError) as error:
        yield WHY_NO_CONFIG, str(error)
    for number, variable in enumerate(optimizer_variables(root)):
        yield f"{STATE_SCOPE}/optimizer/{number}", value_of(variable)
    with tempfile.TemporaryDirectory() as directory:
        for number, layer in enumerate(lookup_layers(root)):
            (folder := Path(directory, str(number))).mkdir()
            layer.save_assets(str(folder))
        yield from _assets_in(directory)


def lookup_layers(root: Any) -> list[Any]:
    return [layer for _, layer in layers_under(root) if derives_from(layer, "IndexLookup")]


def _assets_in(directory: str) -> Iterator[tuple[str, bytes]]:
    for file in filter(Path.is_file, sorted(Path(directory).rglob("*"))):
        yield f"{ASSETS_SCOPE}/{file.relative_to(directory)}", file.read_bytes()
