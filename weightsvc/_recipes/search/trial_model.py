"""The Keras model during the search: trying weights in it, and interrupting it before each layer."""

import contextlib
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from weightsvc._base.errors import MismatchError
from weightsvc._base.names import abridge
from weightsvc._checkpoint.derived import value_of
from weightsvc._checkpoint.dtypes import DTYPES, Array
from weightsvc._checkpoint.expressions import Expression
from weightsvc._frameworks.keras.kinds import derives_from, is_stock
from weightsvc._frameworks.keras.probe import arrays_in, calls_replaced, state_kept
from weightsvc._recipes.search.comparing import Outputs, flatten_outputs
from weightsvc._restore.framework import Framework
from weightsvc._restore.model import LiveModel, LiveVariable

# For some or all variables of the Keras model: how each is made of the reference's tensors.
Assignment = Mapping[LiveVariable, Expression]


@dataclass(eq=False)
class Layer:
    """A layer whose variables the search decides together.

    That is a Keras layer with weights of its own and none in sublayers. A recurrent or time-distributed layer
    counts as one with its sublayers, because it calls those once for each step.
    """

    name: str
    variables: list[LiveVariable]
    # Variables that belong to no Layer, such as a class token, and first affect the input of this one.
    bare_variables: list[LiveVariable] = field(default_factory=list)


# Calls a layer on its present input, with the weights that it has then, and returns its outputs.
LayerCall = Callable[[], list[Array]]
# Is called with a layer and its inputs, just before the model first calls that layer.
BeforeLayer = Callable[[Layer, list[Array], LayerCall], None]
# Is called before an attention layer, with the Layers in it and a function that runs just that attention
# layer. In each such run, BeforeLayer is called for those Layers again.
BeforeAttention = Callable[[list[Layer], Callable[[], None]], None]


class StopRun(BaseException):
    """Ends a run of the model early. It is not an Exception, because Keras would wrap that in another."""


class TrialModel:
    """A Keras model with one batch of inputs. It keeps the original weights, so that it can be reset."""

    def __init__(self, framework: Framework, model: Any, inputs: Any) -> None:
        self._framework = framework
        self._model = model
        self._inputs = inputs
        # The first call builds a model that has no variables yet.
        self.outputs()
        self._live = framework.walk(model)
        self.label = self._live.label
        self._original = {variable: framework.read(variable.first_shard) for variable in self._live.variables}
        # The expression that each changed variable holds now, or None if it holds something else.
        self._assigned: dict[LiveVariable, Expression | None] = {}
        # Both go by the id of a Keras layer.
        self._layers = _find_layers(self._live)
        self._attention_layers = _find_attention_layers(self._live, list(self._layers.values()))
        # The end of a run counts as a last Layer, whose inputs are the model's outputs.
        self.end = Layer("the output", [])

    def assign(self, assignment: Assignment) -> None:
        """Give the variables their values, unless they already have them."""
        for variable, expression in assignment.items():
            if self._assigned.get(variable) != expression:
                self._write(variable, value_of(expression), expression)

    def reset(self) -> None:
        """Give every variable its original values."""
        for variable in list(self._assigned):
            self._write(variable, self._original[variable])

    def _write(self, variable: LiveVariable, array: Array, expression: Expression | None = None) -> None:
        self._assigned[variable] = expression
        # Assigning looks through all the layers that it is given, so it gets only this variable's.
        submodel = LiveModel(self.label, [variable], layers=list(variable.owners.items()))
        self._framework.assign(self._model, submodel, [(variable.first_shard, array)])

    def outputs(self) -> Outputs:
        """Run the model for inference, and leave its state as it was."""
        with state_kept(self._model):
            return flatten_outputs(self._model(self._inputs, training=False), arrays_in)

    def run(
        self, before_layer: BeforeLayer, before_attention: BeforeAttention | None = None
    ) -> Outputs | None:
        """Run the model with these callbacks. Return its outputs, or None if a callback raised StopRun."""
        visited: set[Layer] = set()

        def intercept_layer(layer: Layer, call: Any) -> Any:
            @functools.wraps(call)
            def intercepted(*arguments: Any, **keywords: Any) -> Any:
                if layer not in visited:
                    visited.add(layer)
                    inputs = arrays_in([arguments, keywords])
                    before_layer(layer, inputs, lambda: arrays_in(call(*arguments, **keywords)))
                return call(*arguments, **keywords)

            return intercepted

        def intercept_attention(inner_layers: list[Layer], call: Any) -> Any:
            @functools.wraps(call)
            def intercepted(*arguments: Any, **keywords: Any) -> Any:
                def run_attention() -> None:
                    visited.difference_update(inner_layers)
                    call(*arguments, **keywords)

                if before_attention and visited.isdisjoint(inner_layers):
                    before_attention(inner_layers, run_attention)
                return call(*arguments, **keywords)

            return intercepted

        def replacement(_name: str, keras_layer: Any) -> Any:
            if layer := self._layers.get(id(keras_layer)):
                return intercept_layer(layer, keras_layer.call)
            if inner_layers := self._attention_layers.get(id(keras_layer)):
                return intercept_attention(inner_layers, keras_layer.call)
            return keras_layer.call

        with contextlib.suppress(StopRun), calls_replaced(self._model, replacement):
            outputs = self.outputs()
            before_layer(self.end, list(outputs.values()), list)
            return outputs
        return None

    def layers_in_order(self) -> list[Layer]:
        """Return the Layers in the order in which they run, with each variable in exactly one. Call it once.

        Raises:
            MismatchError: A variable has no effect on the outputs, so nothing can tell its values.
        """
        layers: list[Layer] = []
        self.run(lambda layer, _inputs, _call: layers.append(layer))
        # A variable that several layers share is decided at the first.
        placed: set[LiveVariable] = set()
        for layer in layers:
            layer.variables = [variable for variable in layer.variables if variable not in placed]
            placed.update(layer.variables)

        without_effect = []
        for variable in self._live.variables:
            if variable in placed:
                continue
            if layer_affected := self._first_layer_affected_by(variable):
                layer_affected.bare_variables.append(variable)
            else:
                without_effect.append(variable.name)
        if without_effect:
            raise MismatchError(
                f"Nothing can tell the values of {abridge(without_effect)}, "
                "on which the outputs do not depend."
            )
        return layers

    def _first_layer_affected_by(self, variable: LiveVariable) -> Layer | None:
        """Return the first Layer whose input depends on the variable. Filling that with NaN shows which."""
        if "float" not in variable.dtype:
            return None
        affected: list[Layer] = []

        def stop_at_nan(layer: Layer, inputs: list[Array], _call: LayerCall) -> None:
            if any(np.isnan(array).any() for array in inputs):
                affected.append(layer)
                raise StopRun

        self._write(variable, np.full(variable.shape, np.nan, DTYPES[variable.dtype]))
        self.run(stop_at_nan)
        self._write(variable, self._original[variable])
        return affected[0] if affected else None


def _find_layers(model: LiveModel) -> dict[int, Layer]:
    """Return the model's Layers, by the id of their Keras layer."""
    layers: dict[int, Layer] = {}
    for scope, keras_layer in model.layers:
        if any(scope.startswith(f"{layer.name}/") for layer in layers.values()):
            continue
        inside = [
            (variable, name)
            for variable in model.variables
            for name in variable.names
            if name.startswith(f"{scope}/")
        ]
        owns_all = all(variable.owners.get(name) is keras_layer for variable, name in inside)
        if inside and (owns_all or derives_from(keras_layer, "RNN", "TimeDistributed")):
            variables = list(dict.fromkeys(variable for variable, _ in inside))
            layers.setdefault(id(keras_layer), Layer(scope, variables))
    return layers


def _find_attention_layers(model: LiveModel, layers: list[Layer]) -> dict[int, list[Layer]]:
    """Return the Layers within each of Keras's own attention layers, by the id of that.

    Those are known to have no state, so it is safe to run one several times within one run of the model.
    """
    return {
        id(keras_layer): [layer for layer in layers if layer.name.startswith(f"{scope}/")]
        for scope, keras_layer in model.layers
        if is_stock(keras_layer) and derives_from(keras_layer, "MultiHeadAttention", "GroupedQueryAttention")
    }
