"""Every private name of Keras 3 and tf-keras that we use.

tests/frameworks/test_private.py says which one has moved.
"""

import json
import re
import traceback
from collections.abc import Iterator, Mapping
from pathlib import Path
from types import FrameType
from typing import Any

import keras
import numpy as np
from keras.src.backend.common import masking
from keras.src.legacy.saving import json_utils, saving_options, saving_utils
from keras.src.saving import saving_lib, serialization_lib
from keras.src.trainers import data_adapters

from weightsvc._base.names import join
from weightsvc._frameworks.values import value_of

ONNX_EXPORTER = "keras.src.export.onnx"

# Functions that go on to assign every weight of the model that they build.
_LOADERS = re.compile(
    r"keras/src/.*saving/(saving_lib\.py:(_load_model_from_(fileobj|dir)|load_model)"
    r"|.*(legacy_h5_format|hdf5_format)\.py:load_model_from_hdf5|legacy/saved_model/load\.py:load)\Z"
)
# Functions that build a model again from a config or from another model, with or without its weights.
_REBUILDERS = ("deserialize_keras_object", "from_config", "clone_model")


def sublayers_of(layer: Any) -> list[Any]:
    """Only models have a public list of their layers. In tf-keras a metric is a layer too."""
    children = layer._flatten_layers(include_self=False, recursive=False)
    return [child for child in children if not hasattr(child, "merge_state")]


def own_weights_of(layer: Any) -> list[Any]:
    """They keep their order when a layer is frozen, which `trainable_weights` does not."""
    if isinstance(layer, keras.Layer):
        return [*layer._trainable_variables, *layer._non_trainable_variables]
    return [*layer._trainable_weights, *layer._non_trainable_weights]


def numbered_weights_of(layer: Any) -> dict[str, Any]:
    """Return what a .keras file holds of a layer, by number. A quantized Dense has an order of its own."""
    is_as_stock = layer.save_own_variables.__module__.startswith(("keras.", "tf_keras."))
    if is_as_stock and not isinstance(layer, keras.Layer):
        return {str(number): weight for number, weight in enumerate(own_weights_of(layer))}
    written: dict[str, Any] = {}
    layer.save_own_variables(written)
    if getattr(layer, "lora_enabled", False):
        # It has written its kernel with the adapter merged in.
        written["0"] = layer._embeddings if isinstance(layer, keras.layers.Embedding) else layer._kernel
    return written if is_as_stock else {key: _origin_of(value, layer) for key, value in written.items()}


def _origin_of(value: Any, layer: Any) -> Any:
    """A user's `save_own_variables` may write copies, in any order. Equal weights cannot be told apart."""
    weights = own_weights_of(layer) if isinstance(value, np.ndarray | np.generic) else []
    equal = [weight for weight in weights if np.array_equal(value, value_of(weight))]
    return equal[0] if len(equal) == 1 else value


def build_optimizer(optimizer: Any, variables: list[Any]) -> None:
    if hasattr(optimizer, "get_slot_names"):
        optimizer._create_all_weights(variables)
    elif not isinstance(optimizer, keras.Optimizer):
        getattr(optimizer, "inner_optimizer", optimizer).build(variables)
    elif not optimizer.built:
        optimizer.build(variables)


def has_decay_exclusions(optimizer: Any) -> bool:
    """Whether `exclude_from_weight_decay` was called."""
    return bool(
        getattr(optimizer, "_exclude_from_weight_decay", None)
        or getattr(optimizer, "_exclude_from_weight_decay_pattern", None)
        or getattr(optimizer, "_exclude_from_weight_decay_names", None)
    )


def trained_variables_of(optimizer: Any) -> list[Any]:
    """Return the variables that a Keras 3 optimizer was built for."""
    return list(optimizer._trainable_variables)


def plain_modules_of(layer: Any) -> list[Any]:
    """Return the tf.Modules that a tf-keras layer holds and that are no layers."""
    return [part for part in layer._flatten_modules(False, False) if not hasattr(part, "_trainable_weights")]


def seed_states_of(layer: Any) -> list[Any]:
    return [generator.state for generator in getattr(layer, "_seed_generators", ())]


def has_value(variable: Any) -> bool:
    """A variable has none before it is initialized, nor while `fit` on JAX has taken it."""
    return variable._value is not None


def sync_state(model: Any) -> None:
    """On JAX, `fit` keeps the values apart from the variables until it is asked for them."""
    if hasattr(model, "jax_state_sync"):
        model.jax_state_sync()


def mask_of(tensor: Any) -> Any:
    return masking.get_keras_mask(tensor)


def set_mask(tensor: Any, mask: Any) -> None:
    masking.set_keras_mask(tensor, mask)


def is_symbolic(value: Any) -> bool:
    return hasattr(value, "_keras_history")


def maker_of(tensor: Any) -> Any:
    """Return the layer that gave a symbolic tensor."""
    return tensor._keras_history[0]


def inputs_behind(tensor: Any) -> list[Any]:
    """Return the symbolic tensors on which its maker was called to give it."""
    layer, node, _ = tensor._keras_history
    return list(filter(is_symbolic, keras.tree.flatten(layer._inbound_nodes[node].input_tensors)))


def arguments_behind(tensor: Any) -> tuple[Any, dict[str, Any]]:
    """Return the arguments and the keywords of the call that gave a symbolic tensor of Keras 3."""
    layer, node, _ = tensor._keras_history
    arguments = layer._inbound_nodes[node].arguments
    return arguments.args, arguments.kwargs


def outputs_beside(tensor: Any) -> list[Any]:
    """Return all outputs of the call that gave a symbolic tensor, flat."""
    layer, node, _ = tensor._keras_history
    return list(keras.tree.flatten(layer._inbound_nodes[node].output_tensors))


def output_number_of(tensor: Any) -> int:
    """Return the place of a symbolic tensor among the flat outputs of its call."""
    return int(tensor._keras_history[2])


def symbolic_inputs_of(layer: Any) -> list[Any]:
    """Return the symbolic tensors of all its calls."""
    return list(
        filter(is_symbolic, keras.tree.flatten([node.input_tensors for node in layer._inbound_nodes]))
    )


def nested_inputs_of(model: Any) -> Any:
    """Return a functional model's inputs, in the structure in which it takes them."""
    return getattr(model, "_inputs_struct", getattr(model, "_nested_inputs", model.inputs))


def nested_outputs_of(model: Any) -> Any:
    """Return the symbolic outputs of a functional model of Keras 3, as it nests them."""
    return getattr(model, "_outputs_struct", model.outputs)


def declared_shape_of(variable: Any) -> tuple[int, ...] | None:
    """Return the shape of a Keras 3 variable that is still being made, if it has one by now."""
    return getattr(variable, "_shape", None)


def is_loader(file: str, function: str) -> bool:
    return _LOADERS.search(f"{file}:{function}") is not None


def is_rebuilding_model() -> bool:
    """Whether the caller runs inside the loading or the cloning of a model."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_name in _REBUILDERS:
            # A model's class may have a `from_config` of its own. That of any other class builds afresh.
            owner = frame.f_locals.get("cls")
            is_of_a_layer = isinstance(owner, type) and issubclass(owner, keras.Layer)
            if is_of_a_layer or frame.f_globals.get("__name__", "").startswith("keras."):
                return True
    return False


def batches_in(data: Any) -> tuple[Iterator[Any], int | None]:
    """Return the batches of a dataset or a generator as `predict` reads them, and their number if known."""
    if isinstance(data, Iterator):
        # Keras takes bare inputs from a dataset, but only tuples from a generator.
        data = (batch if isinstance(batch, tuple) else (batch,) for batch in data)
    adapter = data_adapters.get_data_adapter(data)
    return iter(adapter.get_tf_dataset()), adapter.num_batches


def is_deferred_initialization(file: str, function: str) -> bool:
    return function == "initialize_all_variables" and "keras" in file


def deferred_variables_in(frame: FrameType) -> list[Any]:
    """Return Keras's own list of the variables that it has put off, from a frame that initializes them."""
    return frame.f_locals.get("collection") or []


def config_of(model: Any) -> str:
    """Return the JSON that a .keras file holds."""
    return str(saving_lib._serialize_model_as_json(model)[0])


def rebuild(config: Mapping[str, Any], custom_objects: Mapping[str, Any], compile: bool) -> Any:
    return saving_lib._model_from_config(json.dumps(config), custom_objects, compile, True)


def rebuild_from_h5(config: str, custom_objects: Mapping[str, Any]) -> Any:
    """Rebuild in safe mode from the config that an .h5 file holds."""
    with saving_options.keras_option_scope(use_legacy_config=True), serialization_lib.SafeModeScope(True):
        return saving_utils.model_from_config(json_utils.decode(config), _with_registered(custom_objects))


def compile_from_h5(model: Any, training_config: str, custom_objects: Mapping[str, Any]) -> None:
    config, objects = json_utils.decode(training_config), _with_registered(custom_objects)
    model.compile(**saving_utils.compile_args_from_training_config(config, objects))


def compile_tf_keras(model: Any, training_config: str, custom_objects: Mapping[str, Any]) -> None:
    from tf_keras.src.saving.legacy import saving_utils as of_tf_keras

    config = json_utils.decode(training_config)
    model.compile(**of_tf_keras.compile_args_from_training_config(config, custom_objects))


def _with_registered(custom_objects: Mapping[str, Any]) -> dict[str, Any]:
    from keras.src.backend.common import global_state

    in_scope = global_state.get_global_attribute("custom_objects_scope_dict") or {}
    return {**keras.saving.get_custom_objects(), **in_scope, **custom_objects}


class SavedState(saving_lib.H5IOStore):  # type: ignore[misc]
    """Takes the place of the file while Keras saves or loads. A path leads to a layer, a key to a weight."""

    def __init__(self, names: Mapping[str, str | None] | None = None) -> None:
        # The name of the layer at each path.
        self.names = dict(names or {})
        self.values: dict[str, dict[str, Any]] = {}

    def __bool__(self) -> bool:
        return True

    def make(self, path: str, metadata: Mapping[str, str] | None = None) -> dict[str, Any]:
        self.names[path] = (metadata or {}).get("name")
        return self.values.setdefault(path, {})

    def get(self, path: str) -> dict[str, Any]:
        return self.values.get(path, {})

    def has_path(self, path: str) -> bool:
        return any(f"{known}/".startswith(f"{path}/") for known in self.names)

    def by_key(self) -> Iterator[tuple[str, Any]]:
        """Yield each value with its path in Keras's HDF5 files."""
        for path, values in self.values.items():
            yield from ((f"{join(path, 'vars')}/{leaf}", value) for leaf, value in values.items())


class _AssetsIn(saving_lib.DiskIOStore):  # type: ignore[misc]
    def __init__(self, directory: str) -> None:
        self._directory = directory

    def make(self, path: str) -> str:
        (folder := Path(self._directory, path)).mkdir(parents=True, exist_ok=True)
        return str(folder)

    get = make

    def has_path(self, path: str) -> bool:
        return Path(self._directory, path).exists()


def save_state(root: Any, assets_directory: str | None) -> SavedState:
    """Return what Keras 3 would write: mostly the live variables themselves."""
    state = SavedState()
    saving_lib._save_state(root, state, assets_directory and _AssetsIn(assets_directory), "", set())
    return state


def load_state(root: Any, state: SavedState, assets_directory: str | None) -> None:
    """Let each layer take its state back in its own way. Raises ValueError for those that cannot."""
    failed: set[int] = set()
    errors: dict[int, Any] = {}
    assets = assets_directory and _AssetsIn(assets_directory)
    saving_lib._load_state(
        root, state, assets, "", visited_saveables=set(), failed_saveables=failed, error_msgs=errors
    )
    if failed:
        saving_lib._raise_loading_failure(errors)
