"""`load_model`: a Keras model, rebuilt from what `save` or a pushed Keras file stored."""

import importlib.util
import json
import tempfile
import warnings
from typing import Any

import keras

from weightsvc._base.errors import FormatError, MismatchError, UnavailableError, WeightsvcError, from_os_error
from weightsvc._base.names import (
    FILES_SCOPE,
    KERAS_LAYOUT,
    MODEL_CONFIG,
    SAVED_MODEL_METADATA,
    TF_KERAS_CONFIG,
    abridge,
    join,
)
from weightsvc._checkpoint.checkpoint import Checkpoint, label_of, read_whole
from weightsvc._formats.exporting import is_from
from weightsvc._formats.keras import keras2
from weightsvc._formats.keras.writing import keras3_variables, layout_of
from weightsvc._frameworks.keras import private as keras_private
from weightsvc._frameworks.keras import state
from weightsvc._frameworks.keras.configs import TRAINING_CONFIG, configs_in, json_in
from weightsvc._frameworks.keras.keras2_config import adapt_to_keras3
from weightsvc._frameworks.keras.layers import walk_layers
from weightsvc._frameworks.keras.loading import (
    assign_all,
    loading,
    numbered,
    unpacked,
    warn_of_fresh_optimizer,
)
from weightsvc._frameworks.keras.variables import dtype_in
from weightsvc._frameworks.values import value_of
from weightsvc._restore.old_layouts import MIRRORED, is_convolution, is_from_theano

_OF_BAD_CONFIGS = (TypeError, ValueError, ImportError, LookupError, AttributeError, NotImplementedError)
_FROM_GRAPHS = (
    "tf-keras's own load_model also reads the graphs of a SavedModel, but may run code from it, so use it "
    "only on one that you trust."
)


def load_keras_model(checkpoint: Checkpoint, custom_objects: dict[str, Any], compile: bool) -> Any:
    advice = f" {_FROM_GRAPHS}" if SAVED_MODEL_METADATA in checkpoint else ""
    if not (MODEL_CONFIG in checkpoint or any(config.get("config") for config in configs_in(checkpoint))):
        why = checkpoint.get(state.WHY_NO_CONFIG)
        reason = f" Keras could not make one: {why[...].item().decode()}" if why else ""
        raise FormatError(
            f"{label_of(checkpoint)} has no Keras config. Build the model and call weightsvc.restore."
            f"{reason}{advice}"
        )
    try:
        with loading():
            model = _load(checkpoint, custom_objects, compile)
        if is_from_theano(checkpoint):
            _mirror_kernels(model)
    except MismatchError as error:
        if not advice:
            raise
        raise FormatError(
            f"{label_of(checkpoint)} cannot be rebuilt from its config: {error}\n{_FROM_GRAPHS}"
        ) from error
    except WeightsvcError:
        raise
    except _OF_BAD_CONFIGS as error:
        raise FormatError(
            f"Keras cannot rebuild {label_of(checkpoint)}. Pass your own classes in `custom_objects`, or "
            "build the model and call weightsvc.restore. Code in a file is never run, as in Keras's safe "
            f"mode.{advice} Keras says: {_root_cause(error)}"
        ) from error
    except OSError as error:
        raise from_os_error(error, f"unpack {label_of(checkpoint)} in {tempfile.gettempdir()}") from error
    weights = model.weights if isinstance(model, keras.Layer) else ()
    if narrowed := [w.path for w in weights if (w.dtype, dtype_in(w)) == ("float64", "float32")]:
        warnings.warn(f"{abridge(narrowed)} are rounded to float32. Set JAX_ENABLE_X64=1.", stacklevel=3)
    if compile and (lost := json_in(checkpoint, state.NOT_KEPT)):
        warnings.warn(f"Training will not go on exactly as before: {'; '.join(lost)}.", stacklevel=3)
    return model


def _load(checkpoint: Checkpoint, custom_objects: dict[str, Any], compile: bool) -> Any:
    if TF_KERAS_CONFIG in checkpoint:
        return _tf_keras_loader(checkpoint, "it was saved from tf-keras").from_version(
            checkpoint, custom_objects, compile
        )
    reason = "it is a SavedModel of Keras 2"
    if MODEL_CONFIG in checkpoint:
        in_keras3 = _from_h5 if is_from(checkpoint, keras2.ORIGIN) else _from_keras3
        config = json_in(checkpoint, MODEL_CONFIG)
        if not _is_of_keras2(checkpoint):
            return in_keras3(checkpoint, config, custom_objects, compile)
        try:
            adapt_to_keras3(config)
            return in_keras3(checkpoint, config, custom_objects, compile)
        except (*_OF_BAD_CONFIGS, MismatchError, UnavailableError) as error:
            reason = f"it is of Keras 2, and Keras 3 says: {_root_cause(error)}"
    return _tf_keras_loader(checkpoint, reason).from_file(checkpoint, custom_objects, compile)


def _is_of_keras2(checkpoint: Checkpoint) -> bool:
    is_h5 = is_from(checkpoint, keras2.ORIGIN)
    written = json_in(checkpoint, KERAS_LAYOUT if is_h5 else f"{FILES_SCOPE}/metadata.json")
    return str(written.get("keras_version", "1." if is_h5 else "")).startswith(("1.", "2."))


def _tf_keras_loader(checkpoint: Checkpoint, reason: str) -> Any:
    if importlib.util.find_spec("tf_keras") is None:
        raise FormatError(
            f"Loading {label_of(checkpoint)} needs tf-keras (`pip install tf-keras`), since {reason}"
        )
    from weightsvc._frameworks.keras import load_tf_keras

    return load_tf_keras


def _root_cause(error: BaseException) -> str:
    while error.__cause__ or (error.__context__ and not error.__suppress_context__):
        error = error.__cause__ or error.__context__ or error
    return str(error)[:500]


def _from_h5(checkpoint: Checkpoint, config: Any, custom_objects: Any, compile: bool) -> Any:
    # Before that, safe mode did not cover the Lambda layers of such files.
    if tuple(map(int, keras.__version__.split(".")[:2])) < (3, 12):
        raise UnavailableError("Rebuilding a Keras 2 file safely needs Keras 3.12 or later.")
    model = keras_private.rebuild_from_h5(json.dumps(config), custom_objects)
    layout = layout_of(checkpoint)

    def stored_in(group: str) -> list[Any]:
        return read_whole(checkpoint[f"{group}/{name}"] for name in layout["weight_names"].get(group, ()))

    for layer in model.layers:
        weights = [*layer.trainable_weights, *layer.non_trainable_weights]
        assign_all(weights, stored_in(join(layout["root"], layer.name)), f"weights in {layer.name!r}")
        if weights and hasattr(layer, "finalize_state"):
            layer.finalize_state()
    own = stored_in(join(layout["root"], "top_level_model_weights"))
    assign_all(keras_private.own_weights_of(model), own, "weights of its own")
    if compile and (training := checkpoint.get(TRAINING_CONFIG)):
        keras_private.compile_from_h5(model, training[...].item().decode(), custom_objects)
        if values := stored_in("optimizer_weights"):
            model.optimizer.build(model.trainable_variables)
            try:
                model.optimizer.set_weights(values)
            except ValueError as error:
                warn_of_fresh_optimizer(error)
    return model


def _from_keras3(checkpoint: Checkpoint, config: Any, custom_objects: Any, compile: bool) -> Any:
    _keep_loss_scaling(checkpoint, config)
    model = keras_private.rebuild(config, custom_objects, compile)
    saved = keras_private.SavedState(layout_of(checkpoint)["layers"])
    variables = {
        key: variable
        for key, variable in keras3_variables(checkpoint).items()
        if "/vars/" in f"/{key}" and (compile or not key.startswith("optimizer/"))
    }
    for key, value in zip(variables, read_whole(variables.values()), strict=True):
        path, _, leaf = f"/{key}".rpartition("/vars/")
        saved.values.setdefault(path[1:].replace("_layer_checkpoint_dependencies", "layers"), {})[leaf] = (
            value
        )
    _keep_loss_scale(model, saved)
    with unpacked(checkpoint) as assets:
        keras_private.load_state(model, saved, str(assets))
    _keep_adapters(model, checkpoint)
    if seeds := numbered(checkpoint, state.SEEDS_SCOPE):
        assign_all(state.seeds_of(model), seeds, "seed generators")
    if state.UNTRACKED in checkpoint:
        names = json.loads(checkpoint[state.UNTRACKED][...].item())
        assign_all(state.untracked_of(model), [checkpoint[name][...] for name in names], "plain variables")
    return model


def _keep_loss_scaling(checkpoint: Checkpoint, config: dict[str, Any]) -> None:
    """The config omits the wrapper that `compile` added under a global float16 policy."""
    if "optimizer/inner_optimizer" not in layout_of(checkpoint)["layers"]:
        return
    optimizer = (config.get("compile_config") or {}).get("optimizer")
    if optimizer and not (isinstance(optimizer, dict) and "inner_optimizer" in optimizer["config"]):
        inner = (
            optimizer
            if isinstance(optimizer, dict)
            else keras.optimizers.serialize(keras.optimizers.get(optimizer))
        )
        config["compile_config"]["optimizer"] = {
            "module": "keras.optimizers",
            "class_name": "LossScaleOptimizer",
            "config": {"name": "loss_scale_optimizer", "inner_optimizer": inner},
        }


def _mirror_kernels(model: Any) -> None:
    for variable in walk_layers(model).variables if model.weights else ():
        if len(variable.shape) > 2 and is_convolution(variable.owners[variable.name]):
            variable.first_shard.assign(MIRRORED.apply(value_of(variable.first_shard)).copy())


def _keep_adapters(model: Any, checkpoint: Checkpoint) -> None:
    """Keras's loader takes a LoRA layer merged, and zeroes its adapter. `save` also lists the two apart."""
    if not any(name.rpartition("/")[2].startswith("lora_") for name in checkpoint):
        return
    variables, stored = walk_layers(model).variables, list(checkpoint.values())
    if not any(getattr(v.owners[v.name], "lora_enabled", False) for v in variables):
        return
    # A file that such a version was exported to has another order, and the merged kernels too.
    if len(stored) != len(variables):
        if not all(variable.name in checkpoint for variable in variables):
            warnings.warn(f"The LoRA adapters of {label_of(checkpoint)} are merged in.", stacklevel=6)
            return
        stored = [checkpoint[variable.name] for variable in variables]
    assign_all([variable.first_shard for variable in variables], read_whole(stored), "weights")


def _keep_loss_scale(model: Any, saved: keras_private.SavedState) -> None:
    """Keras builds the optimizer within, and leaves the wrapper's own variables to its first step."""
    optimizer = getattr(model, "optimizer", None)
    if (
        isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
        and len(saved.get("optimizer/inner_optimizer")) > 2
    ):
        keras_private.build_optimizer(optimizer, model.trainable_variables)
