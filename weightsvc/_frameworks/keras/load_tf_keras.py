"""Rebuilding a model in tf-keras: one that `save` took from it, or a Keras 2 file that Keras 3 cannot run."""

import contextlib
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tf_keras

from weightsvc._base.errors import MismatchError
from weightsvc._base.names import MODEL_CONFIG, SAVED_MODEL_METADATA, TF_KERAS_CONFIG, abridge
from weightsvc._checkpoint.checkpoint import Checkpoint, label_of
from weightsvc._formats.exporting import is_from
from weightsvc._formats.keras import keras2
from weightsvc._formats.keras.keras3 import state_tree_of
from weightsvc._frameworks.keras import private as keras_private
from weightsvc._frameworks.keras import state
from weightsvc._frameworks.keras.configs import TRAINING_CONFIG, json_in
from weightsvc._frameworks.keras.framework import FRAMEWORK
from weightsvc._frameworks.keras.keras2_config import refuse_code
from weightsvc._frameworks.keras.layers import walk_layers
from weightsvc._frameworks.keras.loading import assign_all, numbered, unpacked, warn_of_fresh_optimizer
from weightsvc._frameworks.keras.optimizer import has_optimizer_state
from weightsvc._frameworks.keras.pairing.by_state_path import layers_along
from weightsvc._restore.pairing import Pairing
from weightsvc._restore.restore import restore_into


def from_version(checkpoint: Checkpoint, custom_objects: Any, compile: bool) -> Any:
    config = json_in(checkpoint, TF_KERAS_CONFIG)
    config["compile_config"] = config.get("compile_config") if compile else None
    refuse_code(config, label_of(checkpoint), custom_objects)
    model = tf_keras.saving.deserialize_keras_object(config, custom_objects, safe_mode=True)
    with unpacked(checkpoint) as assets:
        for number, layer in enumerate(state.lookup_layers(model)):
            layer.load_assets(str(assets / str(number)))
    # By position, since layers without a name get other numbers in every build.
    names = [variable.name for variable in walk_layers(model).variables]
    if len(names) != len(checkpoint):
        raise MismatchError(
            f"The rebuilt model has {len(names)} variables, but {len(checkpoint)} were saved."
        )
    restore_into(FRAMEWORK, model, checkpoint, dict(zip(names, checkpoint, strict=True)).get)
    if compile and len(values := numbered(checkpoint, f"{state.STATE_SCOPE}/optimizer")) > 1:
        keras_private.build_optimizer(model.optimizer, model.trainable_variables)
        assign_all(
            state.optimizer_variables(model), values, "optimizer variables (compile=False leaves them out)"
        )
    return model


def from_file(checkpoint: Checkpoint, custom_objects: Any, compile: bool) -> Any:
    if is_from(checkpoint, keras2.ORIGIN):
        return _from_h5(checkpoint, custom_objects, compile)
    is_archive = MODEL_CONFIG in checkpoint
    config = json_in(checkpoint, MODEL_CONFIG if is_archive else SAVED_MODEL_METADATA)
    if not compile:
        config = {**config, "compile_config": None, "training_config": None}
    refuse_code(config, label_of(checkpoint), custom_objects)
    if is_archive:
        model = tf_keras.saving.deserialize_keras_object(config, custom_objects, safe_mode=True)
        _load_assets(model, checkpoint)
    else:
        graph = {key: config[key] for key in ("class_name", "config")}
        model = tf_keras.models.model_from_json(json.dumps(graph), custom_objects)
        if adapted := [layer.name for layer in state.lookup_layers(model) if layer.input_vocabulary is None]:
            raise MismatchError(f"the vocabulary of {abridge(adapted)} is only in its graph")
        if training := config.get("training_config"):
            keras_private.compile_tf_keras(model, json.dumps(training), custom_objects)
    if model.weights:
        restore_into(FRAMEWORK, model, checkpoint, None)
    if model.weights and model.optimizer is not None and has_optimizer_state(checkpoint):
        with _or_afresh():
            restore_into(FRAMEWORK, model, checkpoint, None, optimizer=True)
    return model


def _from_h5(checkpoint: Checkpoint, custom_objects: Any, compile: bool) -> Any:
    """Through a file, since only tf-keras's loader converts the weights of every older release."""
    configs = [json_in(checkpoint, MODEL_CONFIG), json_in(checkpoint, TRAINING_CONFIG) if compile else None]
    refuse_code(configs, label_of(checkpoint), custom_objects)
    with tempfile.TemporaryDirectory(prefix="weightsvc-") as directory:
        checkpoint.export(path := Path(directory, "model.h5"))
        return tf_keras.models.load_model(str(path), custom_objects, compile=compile)


def _load_assets(model: Any, checkpoint: Checkpoint) -> None:
    tree = state_tree_of(checkpoint)
    with unpacked(checkpoint) as assets:
        for layer, path in layers_along(model, tree, "", Pairing()) if tree else ():
            if (assets / path).is_dir() and hasattr(layer, "load_assets"):
                layer.load_assets(str(assets / path))


@contextlib.contextmanager
def _or_afresh() -> Iterator[None]:
    try:
        yield
    except MismatchError as error:
        warn_of_fresh_optimizer(error)
