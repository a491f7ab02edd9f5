"""Every private name of Keras 3 and tf-keras that weightsvc uses, each behind a function or a constant.

A release of either may move any of them. tests/frameworks/test_private.py then says which one it was.
"""

import contextlib
import copy
import functools
import importlib
import itertools
import json
import re
import traceback
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from pathlib import Path
from types import FrameType
from typing import Any

import keras
import numpy as np
from keras.src import backend
from keras.src.backend.common import global_state, masking
from keras.src.legacy.saving import json_utils, saving_options, saving_utils
from keras.src.saving import saving_lib, serialization_lib
from keras.src.trainers import data_adapters
from keras.src.utils import tracking

from weightsvc._base.names import join
from weightsvc._frameworks.keras.kinds import is_keras_model, is_variable, shards_in

# Layers and their variables.


def sublayers_of(layer: Any) -> list[Any]:
    """Return a layer's direct sublayers, without the metrics, which tf-keras counts as layers."""
    children = layer._flatten_layers(include_self=False, recursive=False)
    return [child for child in children if not hasattr(child, "merge_state")]


def plain_modules_of(layer: Any) -> list[Any]:
    """Return the tf.Modules that a tf-keras layer holds and that are no layers."""
    return [part for part in layer._flatten_modules(False, False) if not hasattr(part, "_trainable_weights")]


def own_weights_of(layer: Any) -> list[Any]:
    """Return a layer's weights without those of its sublayers, in an order that freezing does not change."""
    if isinstance(layer, keras.Layer):
        return [*layer._trainable_variables, *layer._non_trainable_variables]
    return [*layer._trainable_weights, *layer._non_trainable_weights]


def ever_trainable_weights_of(layer: Any) -> list[Any]:
    """Return what a layer's `trainable_variables` would be if nothing in it were frozen."""
    below = [weight for child in sublayers_of(layer) for weight in ever_trainable_weights_of(child)]
    if isinstance(layer, keras.Layer):
        weights = [*layer._trainable_variables, *below]
    elif is_keras_model(layer):
        weights = [*below, *layer._trainable_weights]
    else:
        weights = [*layer._trainable_weights, *below]
    # A layer may also train what it holds in other ways, such as in a tf.Module.
    listed = layer.trainable_variables if layer.built else []
    if set(map(id, weights)) <= set(map(id, listed)):
        return list(listed)
    return list({id(weight): weight for weight in (*weights, *listed)}.values())


def numbered_weights_of(layer: Any) -> dict[str, Any]:
    """Return what a .keras file holds of a layer, by number. A quantized Dense has an order of its own."""
    saves_as_stock = layer.save_own_variables.__module__.startswith(("keras.", "tf_keras."))
    if saves_as_stock and not isinstance(layer, keras.Layer):
        return {str(number): weight for number, weight in enumerate(own_weights_of(layer))}
    written: dict[str, Any] = {}
    layer.save_own_variables(written)
    if getattr(layer, "lora_enabled", False):
        # The layer has written a copy of its kernel, with the adapter merged in.
        written["0"] = layer._embeddings if isinstance(layer, keras.layers.Embedding) else layer._kernel
    if saves_as_stock:
        return written
    return {key: _weight_behind(value, layer) for key, value in written.items()}


def _weight_behind(value: Any, layer: Any) -> Any:
    """Return the weight of which a user's `save_own_variables` has written this copy.

    Return the value itself if it is no array, or if no weight or several weights are equal to it.
    """
    if not isinstance(value, np.ndarray | np.generic):
        return value
    equal = [weight for weight in own_weights_of(layer) if np.array_equal(value, weight)]
    return equal[0] if len(equal) == 1 else value


def seed_states_of(layer: Any) -> list[Any]:
    """Return the variables of a Keras 3 layer's own seed generators."""
    return [generator.state for generator in getattr(layer, "_seed_generators", ())]


def trainable_when_compiled(model: Any) -> MutableMapping[Any, bool]:
    """Return whether each layer of a tf-keras model was trainable at `compile`, which `fit` goes by."""
    flags: MutableMapping[Any, bool] = getattr(model, "_compiled_trainable_state", {})
    return flags


def random_state_of(layer: Any) -> Any:
    """Return the state of a random layer of tf-keras: a generator's variable, the next seed, or None."""
    random = layer._random_generator
    generator = getattr(random, "_generator", None)
    return random._seed if generator is None else generator.state


def set_random_state(layer: Any, value: Any) -> None:
    """Give a random layer of tf-keras the value of what `random_state_of` returned."""
    random = layer._random_generator
    if value.shape:
        random._rng_type = random.RNG_STATEFUL
        random._maybe_init()
        random._generator.reset(value)
    else:
        random._seed = int(value)


def declared_shape_of(variable: Any) -> tuple[int, ...] | None:
    """Return the shape of a Keras 3 variable that is still being made, if it has one by now."""
    return getattr(variable, "_shape", None)


def has_value(variable: Any) -> bool:
    """Return whether a Keras 3 variable has a value. It has none while `fit` on JAX has taken that."""
    return variable._value is not None


def sync_state(model: Any) -> None:
    """Bring a model's variables up to date. On JAX, `fit` keeps the values to itself until it is asked."""
    if hasattr(model, "jax_state_sync"):
        model.jax_state_sync()


# Optimizers.


def is_legacy(optimizer: Any) -> bool:
    """Return whether it is one of tf-keras's legacy optimizers, which make each slot when they need it."""
    return hasattr(optimizer, "get_slot_names")


def optimizers_in(optimizer: Any) -> list[Any]:
    """Return an optimizer and those within it, which it scales the loss for or hands some weights to."""
    inner = [optimizer.inner_optimizer] if hasattr(optimizer, "inner_optimizer") else []
    inner += getattr(optimizer, "optimizers", ())
    return [optimizer, *(each for child in inner for each in optimizers_in(child))]


def variables_of_optimizer(optimizer: Any) -> list[Any]:
    """Return an optimizer's variables. There are none for None, or for an optimizer's mere name.

    The slots of a weight's shards come as one variable, so the list is the same however it is sharded.
    """
    variables = getattr(optimizer, "variables", [])
    # In Keras 2's older optimizers it is a method.
    variables = list(variables() if callable(variables) else variables)
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    if not is_legacy(inner):
        return variables
    # These list a slot for each shard. In the place of a sharded weight's slot, they keep the weight itself.
    joined: dict[int, Any] = {}
    for slots in inner._slots.values():
        for kind, weight in slots.items():
            if shards_in(weight)[0] is not weight:
                slot = inner.get_slot(weight, kind)
                joined |= dict.fromkeys(map(id, shards_in(slot)), slot)
    listed = [joined.get(id(variable), variable) for variable in variables]
    return list({id(variable): variable for variable in listed}.values())


def named_variables_of(optimizer: Any) -> dict[str, Any]:
    """Return the variables that an optimizer holds in attributes, as a TensorFlow checkpoint names them.

    Some are not among its `variables`: Nadam's product, and in tf-keras the learning rate and the loss scale.
    """
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    if is_legacy(inner):
        held = dict(inner._trackable_children())
    else:
        held = dict(vars(inner))
    if getattr(optimizer, "dynamic", False):
        held["loss_scale/current_loss_scale"] = optimizer._loss_scale.current_loss_scale
        held["loss_scale/good_steps"] = optimizer.dynamic_counter
    return {name: value for name, value in held.items() if is_variable(value)}


def is_built(optimizer: Any) -> bool:
    """Return whether an optimizer has made its state."""
    if isinstance(optimizer, keras.Optimizer):
        return bool(optimizer.built)
    inner = getattr(optimizer, "inner_optimizer", optimizer)
    if is_legacy(inner):
        return bool(inner._hypers_created and inner.variables())
    return bool(getattr(inner, "_built", False))


def build_optimizer(optimizer: Any, variables: list[Any]) -> None:
    """Make an optimizer create its state for these variables, unless it has done so already."""
    if is_legacy(optimizer):
        optimizer._create_all_weights(variables)
    elif not is_built(optimizer):
        optimizer.build(variables)


def built_copy_of(optimizer: Any, variables: list[Any]) -> Any:
    """Return an optimizer like this one that is built for the variables, and leave this one as it is."""
    # A legacy optimizer can have its step, and still lack its slots.
    if is_built(optimizer) and (not is_legacy(optimizer) or optimizer.get_slot_names()):
        return optimizer
    duplicate = _copy_of_optimizer(optimizer)
    build_optimizer(duplicate, variables)
    return duplicate


def _copy_of_optimizer(optimizer: Any) -> Any:
    """Copy all that building an optimizer may add to: its containers, inner optimizers and helper objects.

    Variables, functions and the back end's objects are shared. A plain `deepcopy` would not do: Keras copies
    an optimizer through its config, which a user's optimizer or schedule may not have.
    """
    # For `deepcopy`: what stands in for each object, which is itself or a copy that is still empty.
    stand_ins: dict[int, Any] = {}
    originals = []
    waiting, seen = [optimizer], set()
    while waiting:
        value = waiting.pop()
        # A Tracker only refers to its optimizer's lists, and `deepcopy` copies it rightly.
        if id(value) in seen or isinstance(value, tracking.Tracker):
            continue
        seen.add(id(value))
        if isinstance(value, dict):
            waiting += [*value.keys(), *value.values()]
        elif isinstance(value, list | tuple | set):
            waiting += value
        elif type(value).__name__ == "TrackableReference":
            # This is how TensorFlow lists an object's children for a checkpoint.
            waiting.append(value.ref)
        elif _may_change_in_building(value):
            stand_ins[id(value)] = object.__new__(type(value))
            originals.append(value)
            waiting += vars(value).values()
        else:
            stand_ins[id(value)] = value
    for original in originals:
        vars(stand_ins[id(original)]).update(copy.deepcopy(dict(vars(original)), stand_ins))
    return stand_ins[id(optimizer)]


def _may_change_in_building(value: Any) -> bool:
    """Tell whether a value is an optimizer, or an ordinary object of Keras or of the user that one holds."""
    if hasattr(value, "apply_gradients"):
        return True
    kind: Any = type(value)
    is_of_back_end = kind.__module__.partition(".")[0] in ("tensorflow", "torch", "jax", "jaxlib", "numpy")
    is_variable_or_layer = hasattr(value, "assign") or hasattr(value, "trainable_weights")
    is_ordinary = kind.__new__ is object.__new__ and hasattr(value, "__dict__")
    return is_ordinary and not is_of_back_end and not is_variable_or_layer


def excluded_from_decay(optimizer: Any, weights: list[Any]) -> list[Any]:
    """Return those of the weights that `exclude_from_weight_decay` was given, as variables or by name."""
    if not hasattr(optimizer, "_exclude_from_weight_decay"):
        return []
    if isinstance(optimizer, keras.Optimizer):
        pattern = optimizer._exclude_from_weight_decay_pattern
        patterns = [pattern] if pattern else []
    else:
        patterns = optimizer._exclude_from_weight_decay_names
    keys = set(optimizer._exclude_from_weight_decay)
    return [
        weight
        for weight in weights
        if optimizer._var_key(weight) in keys or any(re.search(each, weight.name) for each in patterns)
    ]


def trained_weights_of(optimizer: Any, weights: list[Any]) -> list[Any]:
    """Return those of the weights that an optimizer was built for, in the order of its state."""
    if not is_built(optimizer):
        return []
    if isinstance(optimizer, keras.Optimizer):
        places = optimizer._trainable_variables_indices
    else:
        optimizer = getattr(optimizer, "inner_optimizer", optimizer)
        if is_legacy(optimizer):
            return _weights_with_slots(optimizer, weights)
        places = optimizer._index_dict
    trained = [weight for weight in weights if optimizer._var_key(weight) in places]
    return sorted(trained, key=lambda weight: places[optimizer._var_key(weight)])


def _weights_with_slots(optimizer: Any, weights: list[Any]) -> list[Any]:
    """Return the weights for which a legacy optimizer has made slots, in the order in which it did."""
    places = {id(variable): place for place, variable in enumerate(optimizer.variables())}
    trained = {}
    for kind in optimizer.get_slot_names()[:1]:
        for weight in weights:
            with contextlib.suppress(KeyError):
                trained[places[id(optimizer.get_slot(weight, kind))]] = weight
    return [trained[place] for place in sorted(trained)]


# Running a model.


def mask_of(tensor: Any) -> Any:
    return masking.get_keras_mask(tensor)


def set_mask(tensor: Any, mask: Any) -> None:
    masking.set_keras_mask(tensor, mask)


def run_without_values(function: Callable[[Any], object], inputs: Any) -> None:
    """Trace a function of a nest of KerasTensors on the back end, which changes no variable."""
    backend.compute_output_spec(function, inputs)


def batches_in(data: Any) -> tuple[Iterator[Any], int | None]:
    """Return the batches of a dataset or a generator as `predict` reads them, and their number if known."""
    if isinstance(data, Iterator):
        # Keras takes bare inputs from a dataset, but only tuples from a generator.
        data = (batch if isinstance(batch, tuple) else (batch,) for batch in data)
    adapter = data_adapters.get_data_adapter(data)
    return iter(adapter.get_tf_dataset()), adapter.num_batches


# The graph of a functional model. Each symbolic tensor knows the call that gave it, in `_keras_history`.


def is_symbolic(value: Any) -> bool:
    """Return whether it is a tensor in the graph of a functional model."""
    return hasattr(value, "_keras_history")


def maker_of(tensor: Any) -> Any:
    """Return the layer or operation that gave a symbolic tensor."""
    return tensor._keras_history[0]


def inputs_behind(tensor: Any) -> list[Any]:
    """Return the symbolic inputs of the call that gave a symbolic tensor, flat."""
    layer, node, _ = tensor._keras_history
    return [
        item for item in keras.tree.flatten(layer._inbound_nodes[node].input_tensors) if is_symbolic(item)
    ]


def layers_after(layer: Any) -> list[Any]:
    """Return the layers and operations that were called on a layer's symbolic outputs."""
    return [getattr(node, "operation", None) or node.layer for node in layer._outbound_nodes]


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


def nested_inputs_of(model: Any) -> Any:
    """Return a functional model's inputs, in the structure in which it takes them."""
    if hasattr(model, "_inputs_struct"):
        return model._inputs_struct
    return getattr(model, "_nested_inputs", model.inputs)


def nested_outputs_of(model: Any) -> Any:
    """Return the symbolic outputs of a functional model of Keras 3, as it nests them."""
    return getattr(model, "_outputs_struct", model.outputs)


# Recognising Keras on the call stack.

# The module whose functions export a model to ONNX.
ONNX_EXPORTER = "keras.src.export.onnx"
# Functions that go on to assign every weight of the model that they build.
_LOADERS = re.compile(
    r"keras/src/.*saving/(saving_lib\.py:(_load_model_from_(fileobj|dir)|load_model)"
    r"|.*(legacy_h5_format|hdf5_format)\.py:load_model_from_hdf5|legacy/saved_model/load\.py:load)\Z"
)
# Functions that build a model again from a config or from another model, with or without its weights.
_REBUILDERS = ("deserialize_keras_object", "from_config", "clone_model")


def is_loader(file: str, function: str) -> bool:
    """Return whether this function of Keras builds a model and then assigns every weight of it."""
    return _LOADERS.search(f"{file}:{function}") is not None


def is_rebuilding_model() -> bool:
    """Return whether the caller runs inside the loading or the cloning of a model."""
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_name in _REBUILDERS:
            # A model's class may have a `from_config` of its own. That of any other class builds afresh.
            owner = frame.f_locals.get("cls")
            is_of_a_layer = isinstance(owner, type) and issubclass(owner, keras.Layer)
            if is_of_a_layer or frame.f_globals.get("__name__", "").startswith("keras."):
                return True
    return False


def may_get_validation_metrics(callback: Any) -> bool:
    """Return False if the running `fit` will surely give a callback no validation metrics.

    Keras tells its callbacks nothing of that, so it is read from the arguments of Keras's own `fit`. Such
    metrics may also come from a user's callback that runs earlier at the end of an epoch.
    """
    for frame, _ in traceback.walk_stack(None):
        if frame.f_code.co_name == "fit" and _is_of_keras(frame.f_globals.get("__name__")):
            # By now Keras has turned `validation_split` into `validation_data`.
            if frame.f_locals.get("validation_data", True) is not None:
                return True
            callbacks = frame.f_locals["callbacks"].callbacks
            earlier = itertools.takewhile(lambda other: other is not callback, callbacks)
            hooks = [other.on_epoch_end for other in earlier if type(other) is not type(callback)]
            return not all(_is_of_keras(getattr(hook, "__module__", None)) for hook in hooks)
    return True


def _is_of_keras(module_name: str | None) -> bool:
    return (module_name or "").startswith(("keras.", "tf_keras."))


def coordinator_of(model: Any) -> Any:
    """Return the ClusterCoordinator on which a running `fit` of tf-keras schedules its steps, or None."""
    return getattr(model, "_cluster_coordinator", None)


def is_making_variable() -> bool:
    """Return whether the caller runs inside a method of a Keras 3 variable, as its initializer does."""
    frames = (frame for frame, _ in traceback.walk_stack(None))
    return any(isinstance(frame.f_locals.get("self"), keras.Variable) for frame in frames)


def arguments_of_call(frame: FrameType) -> list[Any]:
    """Return the arguments in a frame of a layer's `__call__`. tf-keras has moved the first to `inputs`."""
    return [frame.f_locals.get(name) for name in ("inputs", "args", "kwargs")]


def is_deferred_initialization(file: str, function: str) -> bool:
    """Return whether this is the function in which Keras 3 initializes the variables that it has put off."""
    return function == "initialize_all_variables" and "keras" in file


def deferred_variables_in(frame: FrameType) -> list[Any]:
    """Return Keras's own list of the variables that it has put off, from a frame that initializes them."""
    return frame.f_locals.get("collection") or []


# Saving and loading, without a file.


def config_of(model: Any) -> str:
    """Return the model's config, as the JSON that a .keras file holds."""
    return str(saving_lib._serialize_model_as_json(model)[0])


def rebuild(config: Mapping[str, Any], custom_objects: Mapping[str, Any]) -> Any:
    """Rebuild a model in safe mode from the config that a .keras file holds, without compiling it."""
    return saving_lib._model_from_config(json.dumps(config), custom_objects, compile=False, safe_mode=True)


def compile_from_config(model: Any, config: Any, custom_objects: Mapping[str, Any], **options: Any) -> None:
    """Compile a model in safe mode from its `compile_config`.

    Unless the model's class has its own way to do so, `compile` also gets the options, and the optimizer is
    left unbuilt.
    """
    if isinstance(model, keras.Layer):
        library, serialization = keras, serialization_lib
    else:
        library = importlib.import_module("tf_keras")
        serialization = importlib.import_module("tf_keras.src.saving.serialization_lib")
    kind = type(model)
    is_as_stock = kind.compile is library.Model.compile
    with library.saving.custom_object_scope(dict(custom_objects)), serialization.SafeModeScope(True):
        if is_as_stock and kind.compile_from_config is library.Model.compile_from_config:
            model.compile(**library.saving.deserialize_keras_object(config), **options)
        else:
            model.compile_from_config(config)


def rebuild_from_h5(config: str, custom_objects: Mapping[str, Any]) -> Any:
    """Rebuild a model in safe mode from the config that an .h5 file holds."""
    with saving_options.keras_option_scope(use_legacy_config=True), serialization_lib.SafeModeScope(True):
        return saving_utils.model_from_config(json_utils.decode(config), _with_registered(custom_objects))


def compile_from_h5(model: Any, training_config: str, custom_objects: Mapping[str, Any]) -> None:
    """Compile a model of Keras 3 from the training config that an .h5 file holds."""
    config = json_utils.decode(training_config)
    model.compile(**saving_utils.compile_args_from_training_config(config, _with_registered(custom_objects)))


def compile_tf_keras(model: Any, training_config: str, custom_objects: Mapping[str, Any]) -> None:
    """Compile a model of tf-keras from the training config that a SavedModel or an .h5 file holds."""
    from tf_keras.src.saving.legacy import saving_utils as tf_keras_saving_utils

    config = json_utils.decode(training_config)
    arguments = tf_keras_saving_utils.compile_args_from_training_config(config, custom_objects)
    model.compile(**arguments, from_serialized=True)


def _with_registered(custom_objects: Mapping[str, Any]) -> dict[str, Any]:
    """Return the custom objects with the registered ones, which the loader for .h5 files does not look up."""
    in_scope = global_state.get_global_attribute("custom_objects_scope_dict") or {}
    return {**keras.saving.get_custom_objects(), **in_scope, **custom_objects}


class SavedState(saving_lib.H5IOStore):  # type: ignore[misc]
    """Takes the place of the weights file while Keras 3 saves or loads, and holds the values in memory.

    As in that file, a path such as "layers/dense" leads to a layer, and a key such as "0" to a value.
    """

    def __init__(self, names: Mapping[str, str | None] | None = None) -> None:
        # The name of the layer at each path.
        self.names = dict(names or {})
        # The values at each path, by key.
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
            for key, value in values.items():
                yield f"{join(path, 'vars')}/{key}", value


class _AssetsIn(saving_lib.DiskIOStore):  # type: ignore[misc]
    """Takes the place of Keras 3's store of assets, and keeps them in an existing directory."""

    def __init__(self, directory: str) -> None:
        self._directory = directory

    def make(self, path: str) -> str:
        folder = Path(self._directory, path)
        folder.mkdir(parents=True, exist_ok=True)
        return str(folder)

    get = make

    def has_path(self, path: str) -> bool:
        return Path(self._directory, path).exists()


def save_state(root: Any, assets_directory: str | None) -> SavedState:
    """Return what Keras 3 would write of a model, which is mostly the live variables themselves."""
    state = SavedState()
    assets = _AssetsIn(assets_directory) if assets_directory else None
    with contextlib.ExitStack() as undoing:
        # Keras makes a sample optimizer on the way, whose variables would wait for all other processes.
        undoing.callback(keras.distribution.set_distribution, keras.distribution.distribution())
        keras.distribution.set_distribution(None)
        for optimizer in _optimizers_with_stock_saving(root):
            # Keras's own method reads each variable whole, which fails if other processes hold its shards.
            vars(optimizer)["save_own_variables"] = functools.partial(_store_variables, optimizer)
            undoing.callback(vars(optimizer).pop, "save_own_variables")
        saving_lib._save_state(root, state, assets, "", visited_saveables=set())
    return state


def _optimizers_with_stock_saving(root: Any) -> list[Any]:
    """Return each optimizer of a model on JAX that leaves the saving of its variables to Keras."""
    if keras.backend.backend() != "jax":
        return []
    held = [value for layer in root._flatten_layers() for value in vars(layer).values()]
    found = {
        id(each): each for one in held if isinstance(one, keras.Optimizer) for each in optimizers_in(one)
    }
    stock = keras.Optimizer.save_own_variables
    return [each for each in found.values() if getattr(each.save_own_variables, "__func__", None) is stock]


def _store_variables(optimizer: Any, store: dict[str, Any]) -> None:
    for number, variable in enumerate(optimizer.variables):
        store[str(number)] = variable


def load_state(root: Any, state: SavedState, assets_directory: str | None) -> None:
    """Let each layer take its state back in its own way. Raises ValueError for those that cannot."""
    failed: set[int] = set()
    errors: dict[int, Any] = {}
    assets = _AssetsIn(assets_directory) if assets_directory else None
    saving_lib._load_state(
        root, state, assets, "", visited_saveables=set(), failed_saveables=failed, error_msgs=errors
    )
    if failed:
        saving_lib._raise_loading_failure(errors)
