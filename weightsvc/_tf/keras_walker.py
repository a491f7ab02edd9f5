"""Naming the variables of a Keras 3 model by the chain of its layers' names."""

import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from weightsvc._core.dtypes import Array
from weightsvc._core.errors import FormatError, MismatchError
from weightsvc._core.names import abridge, join
from weightsvc._tf.model import Model, ModelVariable
from weightsvc._tf.tensors import to_array

# What Keras calls a weight that was given no name. The number depends on all that the process built before.
_AUTOMATIC_NAME = re.compile(r"(keras_)?variable(_\d+)?")
_HOW_TO_BUILD = "Call it once on an input, or give it a keras.Input, so that its variables exist."


class _KerasVariable(ModelVariable):
    def __init__(self, weight: Any, owners: dict[str, Any]) -> None:
        super().__init__(list(owners), tuple(weight.shape), weight.dtype)
        self._weight = weight
        self._owners = owners

    def position(self, name: str) -> tuple[str, frozenset[str]] | None:
        # Only the layer knows the order in which it writes: a quantized Dense has one of its own.
        written: dict[str, Any] = {}
        self._owners[name].save_own_variables(written)
        leaf = next((leaf for leaf, value in written.items() if value is self._weight), None)
        return None if leaf is None else (leaf, frozenset(written))

    def read(self) -> Array:
        return to_array(tf.convert_to_tensor(self._weight.value))

    def assign(self, tensor: Any) -> None:
        self._weight.assign(tensor)
        for layer in self._owners.values():
            # It computes with copies of its weights, and would go on using the old ones.
            if isinstance(layer, keras.layers.Normalization):
                layer.finalize_state()


def walk_keras(root: Any) -> Model:
    label = f"{type(root).__name__} {root.name!r}"
    if keras.backend.backend() != "tensorflow":
        raise FormatError(f"{label} runs on {keras.backend.backend()}; set KERAS_BACKEND=tensorflow.")
    layers = list(_layers_under(root, "", ()))
    unbuilt = [scope for scope, layer in layers if _awaits_build(layer) and not (scope and layer.weights)]
    if unbuilt and not root.built:
        raise MismatchError(f"{label} is not built. {_HOW_TO_BUILD}")
    variables = _name_weights(layers, label)
    if not variables:
        raise MismatchError(f"{label} has no variables. If it should have, it is not built. {_HOW_TO_BUILD}")
    return Model(label, variables, unbuilt)


def _layers_under(layer: Any, scope: str, ancestors: tuple[int, ...]) -> Iterator[tuple[str, Any]]:
    yield scope, layer
    ancestors = (*ancestors, id(layer))
    # Only models have a public list of their layers.
    for child in layer._flatten_layers(include_self=False, recursive=False):
        if id(child) not in ancestors:
            yield from _layers_under(child, join(scope, child.name), ancestors)


def _awaits_build(layer: Any) -> bool:
    return not layer.built and type(layer).build not in (keras.Layer.build, keras.Model.build)


def _own_weights(layer: Any) -> Iterator[tuple[str, Any]]:
    # These lists keep their order when a layer is frozen, which `trainable_weights` does not.
    weights = {id(weight): weight for weight in layer._trainable_variables + layer._non_trainable_variables}
    for position, weight in enumerate(weights.values()):
        yield (str(position) if _AUTOMATIC_NAME.fullmatch(weight.name) else weight.name), weight


def _name_weights(layers: list[tuple[str, Any]], label: str) -> list[ModelVariable]:
    found: dict[int, tuple[Any, dict[str, Any]]] = {}
    for scope, layer in layers:
        for leaf, weight in _own_weights(layer):
            found.setdefault(id(weight), (weight, {}))[1][join(scope, leaf)] = layer
    claims = Counter(name for _, owners in found.values() for name in owners)
    variables: list[ModelVariable] = []
    clashes: dict[str, None] = {}
    for weight, owners in found.values():
        if unique := {name: layer for name, layer in owners.items() if claims[name] == 1}:
            variables.append(_KerasVariable(weight, unique))
        else:
            clashes[next(iter(owners))] = None
    if clashes:
        raise MismatchError(
            f"In {label}, several variables are called {abridge(list(clashes))}. "
            "Give the layers or weights that lie side by side different names."
        )
    return variables
