"""Finding the Keras layers around a new variable, in a model that is still being built."""

import gc
from functools import cached_property
from typing import Any

from weightsvc._base.names import join
from weightsvc._frameworks.initializer.call_stack import CallStack
from weightsvc._frameworks.keras import kinds
from weightsvc._frameworks.keras import private as keras_private
from weightsvc._frameworks.keras.layers import layers_under


class LayersAround:
    """The Keras layers that hold a new variable or lie beside it, as far as they exist by now."""

    def __init__(self, stack: CallStack) -> None:
        self._stack = stack
        # The layers that hold the variable, from the outermost in. The last one owns it.
        self.chain = [
            owner for owner in reversed(stack.owners) if kinds.is_keras_layer(owner) and is_constructed(owner)
        ]
        if self.chain and stack.deferred_variables and not stack.in_add_weight:
            # Keras has put off the initialization, so the layer that made the variable has returned.
            self.chain += _layers_down_to(stack.keras_variable, self.chain[-1]) or []

    @property
    def top(self) -> Any:
        """The outermost layer of the chain, apart from a model, whose name a file leaves out."""
        is_in_model = len(self.chain) > 1 and kinds.is_keras_model(self.chain[0])
        return self.chain[1] if is_in_model else self.chain[0]

    @property
    def has_whole_model(self) -> bool:
        """Whether the chain starts at a model that has its layers. tf-keras adds a layer once it is built."""
        if self.top is self.chain[0]:
            return False
        return any(layer is self.top for layer in keras_private.sublayers_of(self.chain[0]))

    @cached_property
    def scopes(self) -> list[tuple[str, Any]]:
        """Each layer of the chain with its scope, which leaves out an outermost model as `restore` does."""
        scopes, scope = [], ""
        for layer in self.chain:
            if layer is not self.chain[0] or not kinds.is_keras_model(layer):
                scope = join(scope, layer.name)
            scopes.append((scope, layer))
        return scopes

    @cached_property
    def behind(self) -> list[Any]:
        """The layers of a functional model from which the inputs of the chain's layers were computed."""
        return list(filter(kinds.is_keras_layer, layers_behind(self._stack.symbolic_inputs(self.chain))))

    def inputs_of(self, layer: Any) -> list[Any]:
        """Return the symbolic tensors on which a layer of the chain is being called."""
        return self._stack.symbolic_inputs([layer])

    def _parent_of(self, layer: Any) -> Any:
        """Return the layer that holds one of the chain, or None for the outermost."""
        place = next(place for place, each in enumerate(self.chain) if each is layer)
        return self.chain[place - 1] if place else None

    def in_order_with(self, layer: Any) -> list[Any]:
        """Return a layer of the chain and the nearest ones of its class that run before and after it."""
        parent = self._parent_of(layer)
        if kinds.derives_from(parent, "Sequential") and layer in parent.layers:
            alike = [each for each in parent.layers if type(each) is type(layer)]
            return alike[max(alike.index(layer) - 1, 0) : alike.index(layer) + 2]
        earlier = [each for each in layers_behind(self.inputs_of(layer)) if type(each) is type(layer)]
        return [*earlier[:1], layer]

    def siblings_of(self, layer: Any) -> list[Any]:
        """Return the other layers that lie directly in the same model or layer as one of the chain."""
        parent = self._parent_of(layer)
        siblings = [] if parent is None else keras_private.sublayers_of(parent)
        # A functional model is made only after its layers, also by the `__init__` of a subclass.
        if not any(each is layer for each in siblings):
            siblings = _with_all_after(self.behind)
        return [each for each in siblings if each is not layer and kinds.is_keras_layer(each)]


def _layers_down_to(variable: Any, layer: Any) -> list[Any] | None:
    """Return the layers within `layer` that lead to a Keras 3 variable, or None if it is not in there."""
    if any(weight is variable for weight in keras_private.own_weights_of(layer)):
        return []
    # The variable's path usually names the way, which saves a search of the whole model.
    segments = variable.path.split("/")
    for child in sorted(keras_private.sublayers_of(layer), key=lambda child: child.name not in segments):
        rest = _layers_down_to(variable, child)
        if rest is not None:
            return [child, *rest]
    return None


def _with_all_after(layers: list[Any]) -> list[Any]:
    """Return the layers, and all those that compute with their symbolic outputs."""
    found: dict[int, Any] = {}
    waiting = list(layers)
    while waiting:
        layer = waiting.pop()
        if id(layer) not in found:
            found[id(layer)] = layer
            waiting += keras_private.layers_after(layer)
    return list(found.values())


def layers_behind(tensors: list[Any]) -> list[Any]:
    """Return all the layers from which symbolic tensors were computed, back to the model's inputs."""
    layers: dict[int, Any] = {}
    waiting = list(tensors)
    while waiting:
        tensor = waiting.pop()
        layer = keras_private.maker_of(tensor)
        if id(layer) not in layers:
            layers[id(layer)] = layer
            waiting += keras_private.inputs_behind(tensor)
    return list(layers.values())


def layers_in(layer: Any) -> list[Any]:
    """Return a layer and all layers within it."""
    if not is_constructed(layer):
        return [layer]
    return [each for _, each in layers_under(layer)]


def is_constructed(layer: Any) -> bool:
    """Tell whether Keras's `__init__` has run. A subclass may build a whole graph of layers before that."""
    return hasattr(layer, "name") and hasattr(layer, "built")


def unbuilt_layers(kind: type) -> list[Any]:
    """Return the layers of a class that are made but not built. This searches all objects of the process."""
    layers: list[Any] = [each for each in gc.get_objects() if type(each) is kind]
    return [layer for layer in layers if is_constructed(layer) and not layer.built]


def outside_models(parts: list[Any]) -> list[Any]:
    """Return those layers and modules that no Keras model holds.

    A layer does not refer to its model, so this searches all objects of the process for models.
    """
    if not parts:
        return []
    models = [each for each in gc.get_objects() if kinds.is_model_class(type(each))]
    # A model that is itself one of the parts is still being called, and may be a layer of a larger one.
    held = {id(layer) for model in models for layer in layers_in(model)[1:]}
    return [part for part in parts if id(part) not in held]
