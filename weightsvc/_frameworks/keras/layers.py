"""Walking a model of Keras 3 or tf-keras, and naming its variables by the chain of their layers' names."""

import gc
import re
import sys
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import keras

from weightsvc._base.errors import MismatchError
from weightsvc._base.libraries import is_instance
from weightsvc._base.names import join
from weightsvc._frameworks.keras import private as keras_private
from weightsvc._frameworks.keras.backends import is_on_tensorflow
from weightsvc._frameworks.keras.kinds import (
    AUTOMATIC_NAME,
    derives_from,
    is_keras_layer,
    is_keras_model,
    is_lookup,
)
from weightsvc._frameworks.keras.variables import NamedVariable, identity_of, join_shards, own_name
from weightsvc._restore.model import LiveModel

# The name of a Normalization's mean or variance, in Keras 3 and in tf-keras.
_STATISTIC = re.compile(r"(.*/)?(mean|variance)(:0)?")
_HOW_TO_BUILD = "Call it once on an input, or give it a keras.Input, so that its variables exist."


def walk_layers(root: Any) -> LiveModel:
    """Return the variables of a built model or layer. Their names leave out the root's own."""
    label = f"{type(root).__name__} {root.name!r}"
    keras_private.sync_state(root)
    layers = list(layers_under(root))
    unbuilt = [scope for scope, layer in layers if _awaits_build(layer) and not (scope and layer.weights)]
    if unbuilt and not root.built:
        raise MismatchError(f"{label} is not built. {_HOW_TO_BUILD}")
    found = []
    for scope, layer in layers:
        for leaf, weight in (*_own_weights(layer), *untracked_variables(layer)):
            found.append(NamedVariable(join(scope, leaf), weight, layer))
    variables = join_shards(found, label)
    if not variables:
        raise MismatchError(f"{label} has no variables. If it should have, it is not built. {_HOW_TO_BUILD}")
    return LiveModel(label, variables, unbuilt, layers, [path for path, _ in tables_in(layers)])


def tables_in(layers: Iterable[tuple[str, Any]]) -> list[tuple[str, Any]]:
    """Return each of TensorFlow's mutable tables that the user's own layers hold, with its scope."""
    tables: dict[int, tuple[str, Any]] = {}
    for scope, layer in layers:
        is_users_own = not type(layer).__module__.startswith(("keras.", "tf_keras."))
        if is_users_own and is_on_tensorflow(layer) and not is_lookup(layer):
            lookup = sys.modules["tensorflow"].lookup.experimental
            for path, table in tf_objects_of(layer, (lookup.MutableHashTable, lookup.DenseHashTable)):
                # TensorFlow's own lists of what an object tracks have names like this.
                if not path.startswith(("_self_", "_obj_reference_counts")):
                    tables.setdefault(id(table), (join(scope, path), table))
    return list(tables.values())


def layers_under(layer: Any, scope: str = "", ancestors: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Yield a layer and all within it, each with its scope. A shared layer comes once for each path to it."""
    yield scope, layer
    ancestors = (*ancestors, id(layer))
    for child in keras_private.sublayers_of(layer):
        if id(child) not in ancestors:
            yield from layers_under(child, join(scope, child.name), ancestors)


def untracked_variables(layer: Any) -> Iterator[tuple[str, Any]]:
    """Yield the back end's own variables in a Keras 3 layer, which Keras does not list as weights."""
    is_users_own = not type(layer).__module__.startswith("keras.")
    if not isinstance(layer, keras.Layer) or not (is_users_own or derives_from(layer, "TorchModuleWrapper")):
        return
    tracked = {id(weight.value) for weight in layer.variables}
    found: Iterable[tuple[str, Any]] = _torch_tensors_of(layer).items()
    if is_on_tensorflow():
        found = tf_objects_of(layer, sys.modules["tensorflow"].Variable)
    for path, variable in found:
        if id(variable) not in tracked:
            yield path, variable


def refresh_normalizations(model: LiveModel, assigned: Iterable[Any]) -> None:
    """Make Normalization layers use newly assigned weights.

    They compute with copies of their weights, and so do the functions that a model has traced.
    """
    statistics = {id(each) for each in assigned if _STATISTIC.fullmatch(str(getattr(each, "name", "")))}
    if not statistics:
        return
    # A variable does not know its layer, so for variables that came alone, all live layers are searched.
    layers = [layer for _, layer in model.layers] or _all_live_layers()
    stale = [
        layer
        for layer in layers
        if derives_from(layer, "Normalization") and statistics.intersection(map(id, layer.weights))
    ]
    for layer in stale:
        layer.finalize_state()
    stale_ids = set(map(id, stale))
    forget_traces(
        layer
        for layer in layers
        if is_keras_model(layer) and any(id(inner) in stale_ids for _, inner in layers_under(layer))
    )


def _all_live_layers() -> list[Any]:
    """Return the built layers of this process."""
    tf_keras = sys.modules.get("tf_keras")
    bases = (keras.Layer, tf_keras.layers.Layer) if tf_keras else (keras.Layer,)
    # Unlike `isinstance`, this runs no code of the objects, some of which are proxies.
    layers = [each for each in gc.get_objects() if issubclass(type(each), bases)]
    return [layer for layer in layers if getattr(layer, "built", False)]


def forget_traces(layers: Iterable[Any]) -> None:
    """Make the models among some layers trace their functions again, which keep old constants."""
    for layer in layers:
        if is_keras_model(layer):
            layer.train_function = layer.test_function = layer.predict_function = None


def _awaits_build(layer: Any) -> bool:
    """Tell whether a layer has a `build` of its own that has not run."""
    inherits_build = type(layer).build.__qualname__ in ("Layer.build", "Model.build")
    return not layer.built and not inherits_build


def _own_weights(layer: Any) -> Iterator[tuple[str, Any]]:
    """Yield the weights of a layer without those of its sublayers, each with the last part of its name."""
    if is_lookup(layer):
        # What tf-keras lists there has no fixed shape. lookups.py saves and restores it.
        return
    listed = keras_private.own_weights_of(layer)
    if not isinstance(layer, keras.Layer):
        for module in keras_private.plain_modules_of(layer):
            listed += module.variables
    # tf-keras also lists as a weight any lookup table that a layer holds.
    weights = [(weight, own_name(weight)) for weight in listed if hasattr(weight, "assign")]
    # The shards of one variable count once.
    names = {identity_of(weight): name for weight, name in weights}
    positions = {identity: position for position, identity in enumerate(names)}
    name_counts = Counter(names.values())
    leaf_counts = Counter(name.rpartition("/")[2] for name in names.values())
    torch_keys = {id(tensor): key for key, tensor in _torch_tensors_of(layer).items()}
    for weight, name in weights:
        leaf = name.rpartition("/")[2]
        if torch_keys and id(weight.value) in torch_keys:
            leaf = torch_keys[id(weight.value)]
        elif AUTOMATIC_NAME.fullmatch(leaf) or name_counts[name] > 1:
            leaf = str(positions[identity_of(weight)])
        elif leaf_counts[leaf] > 1:
            # A layer that wraps a SavedModel adopts the variables of many layers.
            leaf = name
        yield leaf, weight


def _torch_tensors_of(layer: Any) -> dict[str, Any]:
    """Return a layer's parameters and buffers on PyTorch, by the keys that Keras's files give them."""
    if not is_instance(layer, "torch.nn", "Module"):
        return {}
    is_wrapper = derives_from(layer, "TorchModuleWrapper")
    module = layer.module if is_wrapper else layer
    tensors = [*module.named_parameters(recurse=is_wrapper), *module.named_buffers(recurse=is_wrapper)]
    persistent = module.state_dict() if tensors else {}
    return {key: tensor for key, tensor in tensors if key in persistent}


def tf_objects_of(layer: Any, kind: Any) -> Iterator[tuple[str, Any]]:
    """Yield a layer's attributes of a class of TensorFlow, also those in modules, lists and mappings."""
    import tensorflow as tf

    from weightsvc._frameworks.tensorflow.modules import by_attribute_path

    waiting = deque(vars(layer).items())
    seen = set()
    while waiting:
        path, held = waiting.popleft()
        if isinstance(held, kind):
            yield path, held
        elif isinstance(held, tf.Module) and (isinstance(layer, keras.Layer) or not is_keras_layer(held)):
            waiting += (pair for pair in by_attribute_path(held, path) if isinstance(pair[1], kind))
        elif isinstance(held, list | tuple | Mapping) and id(held) not in seen:
            seen.add(id(held))
            items = held.items() if isinstance(held, Mapping) else enumerate(held)
            waiting += ((f"{path}/{key}", item) for key, item in items if isinstance(key, str | int))
