"""Rebuilding a Keras model from a checkpoint that holds its config, without running code from the file.

`load_keras_model` chooses one of these ways, by who wrote the checkpoint:

    written by                              rebuilt in
    Keras 3, as a file or through `save`    Keras 3
    tf-keras, through `save`                tf-keras
    Keras 2, as an .h5 or a .keras file     Keras 3 with an adapted config, or tf-keras if that fails
    Keras 2, as a SavedModel                tf-keras

Each way builds the layers from the config, and then assigns the weights, vocabularies and optimizer state.
tf-keras is optional and slow to import, so it is imported only for a model that needs it.
"""

import contextlib
import importlib
import importlib.util
import json
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from contextvars import ContextVar
from pathlib import Path
from typing import Any, NamedTuple

import keras

from weightsvc._base.errors import FormatError, MismatchError, UnavailableError, WeightsvcError, from_os_error
from weightsvc._base.names import (
    MODEL_CONFIG,
    SAVED_MODEL_METADATA,
    TF_KERAS_CONFIG,
    abridge,
    join,
    relative_to,
)
from weightsvc._checkpoint import derived
from weightsvc._checkpoint.checkpoint import (
    Checkpoint,
    dtype_of,
    hidden_variables,
    label_of,
    read_whole,
    variables_by_key,
)
from weightsvc._checkpoint.dtypes import Array
from weightsvc._checkpoint.expressions import Stored
from weightsvc._checkpoint.memory import checkpoint_from_values
from weightsvc._formats.format import is_from
from weightsvc._formats.keras import keras2
from weightsvc._formats.keras.archive import files_beside_weights
from weightsvc._formats.keras.keras3 import state_tree_of
from weightsvc._formats.keras.writing import keras3_variables, layout_of
from weightsvc._frameworks.keras import private as keras_private
from weightsvc._frameworks.keras import state
from weightsvc._frameworks.keras.backends import backend_of, is_on_tensorflow
from weightsvc._frameworks.keras.configs import (
    TRAINING_CONFIG,
    configs_in,
    json_in,
    mappings_in,
    writer_version_of,
)
from weightsvc._frameworks.keras.framework import FRAMEWORK
from weightsvc._frameworks.keras.keras2_config import adapt_to_keras3, adapt_training_to_keras3, refuse_code
from weightsvc._frameworks.keras.kinds import is_convolution
from weightsvc._frameworks.keras.layers import walk_layers
from weightsvc._frameworks.keras.matchers.by_state_path import layers_along
from weightsvc._frameworks.keras.old_layouts import MAYBE_MIRRORED, is_from_theano, may_be_mirrored, mirrored
from weightsvc._frameworks.keras.optimizer import optimizers_of
from weightsvc._frameworks.keras.resuming import (
    cannot_resume,
    require_exclusions_were_kept,
    resume_optimizers,
    resume_tf_keras_layers,
)
from weightsvc._frameworks.keras.saved_optimizer import numbered_by_attribute
from weightsvc._frameworks.keras.tables import fill_tables
from weightsvc._frameworks.keras.variables import live_dtype
from weightsvc._frameworks.values import value_of
from weightsvc._restore.restore import restore_into


class Load(NamedTuple):
    """What the loading of a model and the `restore_initializer`s in that model tell each other."""

    # Whether the source also has values for the tf.Variables in Keras 3 layers.
    assigns_tf_variables: bool
    # A function for each tensor that an initializer could not read. It raises if the model needs that tensor.
    checks: list[Callable[[], None]]


# It is set while a model is being rebuilt, which tells an initializer that every weight will be assigned.
current_load: ContextVar[Load | None] = ContextVar("current_load", default=None)

# What Keras raises for a config that it cannot build.
_CONFIG_ERRORS = (TypeError, ValueError, ImportError, LookupError, AttributeError, NotImplementedError)
_SAVED_MODEL_ADVICE = (
    "tf-keras's own load_model also reads the graphs of a SavedModel, but may run code from it, so use it "
    "only on one that you trust."
)


def load_keras_model(checkpoint: Checkpoint, custom_objects: dict[str, Any], compile: bool) -> Any:
    """Return the rebuilt model, or raise an error of ours that says why Keras cannot rebuild it."""
    label = label_of(checkpoint)
    is_saved_model = SAVED_MODEL_METADATA in checkpoint
    advice = f" {_SAVED_MODEL_ADVICE}" if is_saved_model else ""
    _require_config(checkpoint, advice)
    if doubted := [name for name, stored in checkpoint.items() if may_be_mirrored(stored)]:
        raise MismatchError(f"Cannot load {label}: {doubted[0]!r} has {MAYBE_MIRRORED}.")
    if compile:
        require_exclusions_were_kept(checkpoint)
    load = Load(assigns_tf_variables=state.UNTRACKED in checkpoint, checks=[])
    token = current_load.set(load)
    try:
        with _raising_errors_of(load):
            model = _rebuild(checkpoint, custom_objects, compile)
        fill_tables(model, checkpoint)
        if is_from_theano(checkpoint):
            _mirror_kernels(model)
    except MismatchError as error:
        if not is_saved_model:
            raise
        raise FormatError(
            f"{label} cannot be rebuilt from its config: {error}\n{_SAVED_MODEL_ADVICE}"
        ) from error
    except WeightsvcError:
        raise
    except _CONFIG_ERRORS as error:
        raise FormatError(
            f"Keras cannot rebuild {label}. Pass your own classes in `custom_objects`, or build the model "
            "and call weightsvc.restore. Code in a file is never run, as in Keras's safe mode."
            f"{advice} Keras says: {_root_cause(error)}"
        ) from error
    except OSError as error:
        raise from_os_error(error, f"unpack {label} in {tempfile.gettempdir()}") from error
    finally:
        current_load.reset(token)
    _refuse_narrowed_weights(model, checkpoint)
    return model


@contextlib.contextmanager
def _raising_errors_of(load: Load) -> Iterator[None]:
    """Raise an initializer's error when the block ends, also in place of Keras's own wrapping of it."""
    try:
        yield
    finally:
        for check in load.checks:
            check()


def _require_config(checkpoint: Checkpoint, advice: str) -> None:
    if MODEL_CONFIG in checkpoint or any(config.get("config") for config in configs_in(checkpoint)):
        return
    reason = ""
    if state.WHY_NO_CONFIG in checkpoint:
        reason = f" Keras could not make one: {checkpoint[state.WHY_NO_CONFIG][...].item().decode()}"
    raise FormatError(
        f"{label_of(checkpoint)} has no Keras config. Build the model and call weightsvc.restore."
        f"{reason}{advice}"
    )


def _rebuild(checkpoint: Checkpoint, custom_objects: dict[str, Any], compile: bool) -> Any:
    """Choose among the ways that the module's docstring lists."""
    if TF_KERAS_CONFIG in checkpoint:
        tf_keras = _import_tf_keras(checkpoint, "it was saved from tf-keras")
        return _version_in_tf_keras(tf_keras, checkpoint, custom_objects, compile)
    if MODEL_CONFIG not in checkpoint:
        tf_keras = _import_tf_keras(checkpoint, "it is a SavedModel of Keras 2")
        return _saved_model_in_tf_keras(tf_keras, checkpoint, custom_objects, compile)

    is_h5 = is_from(checkpoint, keras2.ORIGIN)
    in_keras3 = _h5_in_keras3 if is_h5 else _archive_in_keras3
    in_tf_keras = _h5_in_tf_keras if is_h5 else _archive_in_tf_keras
    config = json_in(checkpoint, MODEL_CONFIG)
    if not _is_older_than_keras3(checkpoint, is_h5):
        return in_keras3(checkpoint, config, custom_objects, compile)
    try:
        adapt_to_keras3(config)
        return in_keras3(checkpoint, config, custom_objects, compile)
    except (*_CONFIG_ERRORS, MismatchError, UnavailableError) as error:
        reason = f"it is of Keras 2, and Keras 3 says: {_root_cause(error)}"
    return in_tf_keras(_import_tf_keras(checkpoint, reason), checkpoint, custom_objects, compile)


def _is_older_than_keras3(checkpoint: Checkpoint, is_h5: bool) -> bool:
    version = writer_version_of(checkpoint)
    # Only the oldest releases did not write their version into an .h5 file.
    return version.startswith(("1.", "2.")) or (is_h5 and not version)


def _import_tf_keras(checkpoint: Checkpoint, reason: str) -> Any:
    if importlib.util.find_spec("tf_keras") is None:
        raise FormatError(
            f"Loading {label_of(checkpoint)} needs tf-keras (`pip install tf-keras`), since {reason}"
        )
    return importlib.import_module("tf_keras")


def _root_cause(error: BaseException) -> str:
    """Return the message of the first error in a chain. Keras wraps it in others that quote whole configs."""
    while True:
        if error.__cause__ is not None:
            error = error.__cause__
        elif error.__context__ is not None and not error.__suppress_context__:
            error = error.__context__
        else:
            return str(error)[:500]


def _mirror_kernels(model: Any) -> None:
    """Flip the kernels of convolutions that were trained on Theano, which applies them mirrored."""
    if not model.weights:
        return
    for variable in walk_layers(model).variables:
        if len(variable.shape) > 2 and is_convolution(variable.owners[variable.name]):
            kernel = checkpoint_from_values({"kernel": value_of(variable.first_shard)})["kernel"]
            variable.first_shard.assign(derived.value_of(mirrored(Stored(kernel))))


def _refuse_narrowed_weights(model: Any, checkpoint: Checkpoint) -> None:
    """Raise if JAX has kept only 32 bits of stored floats, or of stored integers that need more."""
    if is_on_tensorflow(model) or keras.backend.backend() != "jax":
        return
    narrow_types = {weight.dtype: live_dtype(weight) for weight in model.weights}
    narrowed = []
    for name, stored in checkpoint.items():
        narrow = narrow_types.get(dtype_of(stored), dtype_of(stored))
        if narrow == dtype_of(stored):
            continue
        if stored.dtype.kind not in "iu" or (stored[...].astype(narrow) != stored[...]).any():
            narrowed.append(name)
    if narrowed:
        raise MismatchError(
            f"In {label_of(checkpoint)}, {abridge(narrowed)} have 64 bits, of which JAX would keep 32. Set "
            "JAX_ENABLE_X64=1, or build the model and call weightsvc.restore with cast=True."
        )


# Rebuilding in Keras 3.


def _archive_in_keras3(checkpoint: Checkpoint, config: Any, custom_objects: Any, compile: bool) -> Any:
    """Rebuild from a .keras file, or from a version that `save` took from Keras 3 in the same layout."""
    _add_loss_scaling(config, checkpoint)
    model = keras_private.rebuild(config, custom_objects)
    if compile and config.get("compile_config"):
        arguments, is_older = config["compile_config"], _is_older_than_keras3(checkpoint, is_h5=False)
        if is_older:
            adapt_training_to_keras3(arguments, custom_objects)
        # If Keras 3 scaled the loss, the arguments say so by now.
        keras_private.compile_from_config(model, arguments, custom_objects, auto_scale_loss=is_older)
    resumed = optimizers_of(model) if compile else {}
    if compile:
        resume_optimizers(model, checkpoint)
    saved = _read_saved_state(checkpoint, resumed, with_optimizer=compile)
    with _unpacked_assets(checkpoint) as assets:
        keras_private.load_state(model, saved, str(assets))

    # The rest is what `save` stores beyond that which Keras's own loader knows.
    _separate_lora_adapters(model, checkpoint, compile)
    seeds = _hidden_values_under(state.SEEDS_SCOPE, checkpoint)
    if seeds:
        _assign_all(state.seeds_of(model), seeds, "seed generators")
    if state.UNTRACKED in checkpoint:
        values = [checkpoint[name][...] for name in json_in(checkpoint, state.UNTRACKED)]
        _assign_all(state.untracked_of(model), values, "plain variables")
    return model


def _read_saved_state(
    checkpoint: Checkpoint, optimizers: Mapping[str, Any], with_optimizer: bool
) -> keras_private.SavedState:
    """Return the checkpoint's values as Keras's loader expects to find them in a file.

    The optimizers have their state already, so that loader finds their own variables for them.
    """
    numbered = numbered_by_attribute(checkpoint)
    resumed = {variable for attribute in optimizers for variable in numbered.get(attribute, ())}
    variables = {}
    for key, variable in keras3_variables(checkpoint).items():
        is_wanted = with_optimizer or not key.startswith("optimizer/")
        if "/vars/" in f"/{key}" and is_wanted and variable not in resumed:
            variables[key] = variable
    saved = keras_private.SavedState(layout_of(checkpoint)["layers"])
    for key, value in zip(variables, read_whole(variables.values()), strict=True):
        path, _, leaf = f"/{key}".rpartition("/vars/")
        # Some releases of Keras 2 wrote a model's layers under this other name.
        path = path.removeprefix("/").replace("_layer_checkpoint_dependencies", "layers")
        saved.values.setdefault(path, {})[leaf] = value
    for attribute, optimizer in optimizers.items():
        for number, variable in enumerate(keras_private.variables_of_optimizer(optimizer)):
            saved.values.setdefault(attribute, {})[str(number)] = variable
    return saved


def _add_loss_scaling(config: dict[str, Any], checkpoint: Checkpoint) -> None:
    """Put into the config the LossScaleOptimizer that `compile` added under a global float16 policy."""
    if "optimizer/inner_optimizer" not in layout_of(checkpoint)["layers"]:
        return
    optimizer = (config.get("compile_config") or {}).get("optimizer")
    if not optimizer:
        return
    if not isinstance(optimizer, dict):
        optimizer = keras.optimizers.serialize(keras.optimizers.get(optimizer))
    elif "inner_optimizer" in optimizer["config"]:
        return
    config["compile_config"]["optimizer"] = {
        "module": "keras.optimizers",
        "class_name": "LossScaleOptimizer",
        "config": {"name": "loss_scale_optimizer", "inner_optimizer": optimizer},
    }


def _separate_lora_adapters(model: Any, checkpoint: Checkpoint, compile: bool) -> None:
    """Give each LoRA layer its own kernel and adapter back, which `save` stores apart.

    Keras's loader has given the layer the two merged, and has zeroed the adapter.
    """
    if not any(name.rpartition("/")[2].startswith("lora_") for name in checkpoint):
        return
    variables = walk_layers(model).variables
    layers = [variable.owners[variable.name] for variable in variables]
    if not any(getattr(layer, "lora_enabled", False) for layer in layers):
        return
    if len(checkpoint) == len(variables):
        stored = dict(zip(variables, checkpoint.values(), strict=True))
    else:
        # In a file that such a version was exported to, the kernels and adapters have their names as keys.
        by_key = variables_by_key(checkpoint)
        names = _names_when_saved([variable.name for variable in variables], model, checkpoint)
        stored = {each: by_key[name] for each, name in zip(variables, names, strict=True) if name in by_key}
    if all(each in stored for each in variables if each.name.rpartition("/")[2].startswith("lora_")):
        _assign_all([variable.first_shard for variable in stored], read_whole(stored.values()), "weights")
    elif compile:
        raise cannot_resume(checkpoint, "its LoRA adapters are merged into the kernels")


def _names_when_saved(names: Sequence[str], model: Any, checkpoint: Checkpoint) -> list[str]:
    """Return the names that variables had in the saved model, whose nameless layers had other numbers."""
    saved_layers = layout_of(checkpoint)["layers"]
    layers = keras_private.save_state(model, None).names
    renamed = {name: saved_layers.get(path) for path, name in layers.items()}
    return ["/".join(renamed.get(segment) or segment for segment in name.split("/")) for name in names]


def _h5_in_keras3(checkpoint: Checkpoint, config: Any, custom_objects: Any, compile: bool) -> Any:
    """Rebuild from an .h5 file, which lists the weights of each layer in a group of that layer's name."""
    # Before that release, safe mode did not cover the Lambda layers of such files.
    if tuple(map(int, keras.__version__.split(".")[:2])) < (3, 12):
        raise UnavailableError("Rebuilding a Keras 2 file safely needs Keras 3.12 or later.")
    model = keras_private.rebuild_from_h5(json.dumps(config), custom_objects)
    layout = layout_of(checkpoint)

    def values_in(group: str) -> list[Array]:
        return read_whole(checkpoint[f"{group}/{name}"] for name in layout["weight_names"].get(group, ()))

    for layer in model.layers:
        weights = [*layer.trainable_weights, *layer.non_trainable_weights]
        _assign_all(weights, values_in(join(layout["root"], layer.name)), f"weights in {layer.name!r}")
        if weights and hasattr(layer, "finalize_state"):
            layer.finalize_state()
    own_values = values_in(join(layout["root"], "top_level_model_weights"))
    _assign_all(keras_private.own_weights_of(model), own_values, "weights of its own")

    if compile and TRAINING_CONFIG in checkpoint:
        training_config = json_in(checkpoint, TRAINING_CONFIG)
        adapt_training_to_keras3(training_config, custom_objects)
        keras_private.compile_from_h5(model, json.dumps(training_config), custom_objects)
        resume_optimizers(model, checkpoint)
    return model


# Rebuilding in tf-keras. Its own safe mode has gaps, so each way calls `refuse_code` first.


def _version_in_tf_keras(tf_keras: Any, checkpoint: Checkpoint, custom_objects: Any, compile: bool) -> Any:
    """Rebuild from a version that `save` took from tf-keras."""
    model = _from_tf_keras_config(tf_keras, checkpoint, TF_KERAS_CONFIG, custom_objects, compile)
    with _unpacked_assets(checkpoint) as assets:
        for number, layer in enumerate(state.lookup_layers(model)):
            layer.load_assets(str(assets / str(number)))

    # Variables are matched by position, since layers without a name get other numbers in every build.
    names = [variable.name for variable in walk_layers(model).variables]
    _require_equal_counts(names, checkpoint, "variables")
    stored_names = dict(zip(names, checkpoint, strict=True))
    restore_into(FRAMEWORK, model, checkpoint, stored_names.get)

    if compile:
        resume_optimizers(model, checkpoint)
        resume_tf_keras_layers(model, checkpoint)
    return model


def _archive_in_tf_keras(tf_keras: Any, checkpoint: Checkpoint, custom_objects: Any, compile: bool) -> Any:
    model = _from_tf_keras_config(tf_keras, checkpoint, MODEL_CONFIG, custom_objects, compile)
    tree = state_tree_of(checkpoint)
    if tree:
        with _unpacked_assets(checkpoint) as assets:
            for layer, path, _ in layers_along(model, tree, ""):
                if (assets / path).is_dir() and hasattr(layer, "load_assets"):
                    layer.load_assets(str(assets / path))
    _restore_with_optimizer(model, checkpoint, compile)
    return model


def _saved_model_in_tf_keras(
    tf_keras: Any, checkpoint: Checkpoint, custom_objects: Any, compile: bool
) -> Any:
    """Rebuild from the config in a SavedModel's metadata. Its graphs are never loaded."""
    config = _config_for_tf_keras(checkpoint, SAVED_MODEL_METADATA, custom_objects, compile)
    architecture = {"class_name": config["class_name"], "config": config["config"]}
    model = tf_keras.models.model_from_json(json.dumps(architecture), custom_objects)
    adapted = [layer.name for layer in state.lookup_layers(model) if layer.input_vocabulary is None]
    if adapted:
        raise MismatchError(f"the vocabulary of {abridge(adapted)} is only in its graph")
    if config.get("training_config"):
        keras_private.compile_tf_keras(model, json.dumps(config["training_config"]), custom_objects)
    _restore_with_optimizer(model, checkpoint, compile=bool(config.get("training_config")))
    return model


def _h5_in_tf_keras(tf_keras: Any, checkpoint: Checkpoint, custom_objects: Any, compile: bool) -> Any:
    """Rebuild through a file, since only tf-keras's loader converts the weights of every older release."""
    configs = [json_in(checkpoint, MODEL_CONFIG)]
    if compile:
        configs.append(json_in(checkpoint, TRAINING_CONFIG))
    refuse_code(configs, label_of(checkpoint), custom_objects)
    with tempfile.TemporaryDirectory(prefix="weightsvc-") as directory:
        path = Path(directory, "model.h5")
        # What a file cannot get back, such as an attribute that is a reference, Keras does not read.
        checkpoint.export(path, partial=True)
        model = tf_keras.models.load_model(str(path), custom_objects, compile=False)
    # That loader would start the optimizer afresh if its state did not fit.
    if compile and TRAINING_CONFIG in checkpoint:
        keras_private.compile_tf_keras(model, json.dumps(configs[-1]), custom_objects)
        resume_optimizers(model, checkpoint)
    return model


def _from_tf_keras_config(
    tf_keras: Any, checkpoint: Checkpoint, name: str, custom_objects: Any, compile: bool
) -> Any:
    """Build and compile the model whose config is the hidden variable `name`, but not its optimizer."""
    config = _config_for_tf_keras(checkpoint, name, custom_objects, compile)
    compile_config = config.pop("compile_config", None)
    model = tf_keras.saving.deserialize_keras_object(config, custom_objects, safe_mode=True)
    if compile_config:
        keras_private.compile_from_config(model, compile_config, custom_objects)
    return model


def _config_for_tf_keras(checkpoint: Checkpoint, name: str, custom_objects: Any, compile: bool) -> Any:
    """Return a stored config that is safe to build, without its training part unless `compile` is set."""
    config = json_in(checkpoint, name)
    if not compile:
        config = {**config, "compile_config": None, "training_config": None}
    refuse_code(config, label_of(checkpoint), custom_objects)
    return config


def _restore_with_optimizer(model: Any, checkpoint: Checkpoint, compile: bool) -> None:
    if not model.weights:
        return
    _, report = restore_into(FRAMEWORK, model, checkpoint, None)
    if compile:
        resume_optimizers(model, checkpoint, report.restored)


# What both libraries need.


@contextlib.contextmanager
def _unpacked_assets(checkpoint: Checkpoint) -> Iterator[Path]:
    """Yield a temporary directory with the assets, such as vocabularies, which layers read only as files."""
    with tempfile.TemporaryDirectory(prefix="weightsvc-") as directory:
        for name, content in files_beside_weights(checkpoint):
            path = Path(directory, name)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content)
        yield Path(directory, "assets")


def _hidden_values_under(scope: str, checkpoint: Checkpoint) -> list[Array]:
    return read_whole(stored for stored in hidden_variables(checkpoint) if relative_to(stored.name, scope))


def _assign_all(variables: Sequence[Any], values: Sequence[Array], what: str) -> None:
    """Assign the values to the variables by position. `what` names the variables in an error."""
    _require_equal_counts(variables, values, what)
    for variable, value in zip(variables, values, strict=True):
        if hasattr(variable, "assign"):
            variable.assign(value)
        else:
            # It is a plain tensor, such as a parameter of PyTorch.
            backend = backend_of(None)
            backend.assign(variable, backend.to_tensor(value))


def _require_equal_counts(rebuilt: Sized, saved: Sized, what: str) -> None:
    if len(rebuilt) != len(saved):
        raise MismatchError(f"The rebuilt model has {len(rebuilt)} {what}, but {len(saved)} were saved.")


# Loading on JAX or PyTorch, where our classes that are written in TensorFlow cannot be imported.


class RestoreInitializer(keras.initializers.Initializer):  # type: ignore[misc]
    """Stands in for the class of this name, and keeps its config. The loader then assigns the weights."""

    def __init__(self, **config: Any) -> None:
        self._config = config

    def __call__(self, shape: Any, dtype: Any = None) -> Any:
        if current_load.get() is None or not keras_private.is_making_variable():
            raise UnavailableError("restore_initializer needs KERAS_BACKEND=tensorflow. Use `restore`.")
        return keras.ops.zeros(shape, dtype)

    def get_config(self) -> dict[str, Any]:
        return dict(self._config)


def stand_ins_for(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the custom objects for loading without TensorFlow. Raise if the model needs TensorFlow."""
    initializer_name = "weightsvc>RestoreInitializer"
    if keras.saving.get_registered_object(initializer_name) is None:
        keras.saving.register_keras_serializable("weightsvc")(RestoreInitializer)
    names = {str(item.get("registered_name")) for item in mappings_in(configs_in(checkpoint))}
    ours = sorted(name for name in names if name.startswith("weightsvc>"))
    lacking = [name for name in ours if keras.saving.get_registered_object(name) is None]
    if lacking:
        raise UnavailableError(
            f"{label_of(checkpoint)} has {abridge(lacking)}, which run on TensorFlow ops, but "
            f"Keras is using {keras.backend.backend()}. Set KERAS_BACKEND=tensorflow."
        )
    return {"RestoreInitializer": keras.saving.get_registered_object(initializer_name)}
