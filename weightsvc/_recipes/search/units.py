"""The Keras model as a sequence of decisions: its layers with weights, in the order in which they run."""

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
from weightsvc._frameworks.keras.kinds import is_stock
from weightsvc._frameworks.keras.probe.calls import arrays_in, calls_replaced
from weightsvc._frameworks.keras.probe.state import state_kept
from weightsvc._recipes.search.outputs import Outputs, outputs_in
from weightsvc._restore.framework import Framework
from weightsvc._restore.model import LiveModel, LiveVariable, derives_from

Choice = Mapping[LiveVariable, Expression]
# Is given a unit, its arguments as arrays, and a function that calls it. It runs before the real call.
Visitor = Callable[["Unit", list[Array], Callable[[], list[Array]]], None]
# Is given the units within an attention layer, and a function that runs that layer and visits them anew.
Rehearser = Callable[[list["Unit"], Callable[[], object]], None]


@dataclass(eq=False)
class Unit:
    name: str
    variables: list[LiveVariable]
    # Weights of no such layer, such as a class token, that first bear on this one's input.
    loose: list[LiveVariable] = field(default_factory=list)


class Stop(BaseException):
    """Ends a run early. Keras would wrap an Exception."""


class Subject:
    """The model whose weights are tried out."""

    def __init__(self, framework: Framework, model: Any, inputs: Any) -> None:
        self._framework, self._model, self._inputs = framework, model, inputs
        self.outputs()
        self.live = framework.walk(model)
        self._original = {variable: framework.read(variable.first_shard) for variable in self.live.variables}
        self._holds: dict[LiveVariable, Expression | None] = {}
        self._by_layer = self._units_by_layer()
        # Attention is known to have no state, so it can be run again by itself.
        self._within = {
            id(layer): [unit for unit in self._by_layer.values() if unit.name.startswith(f"{scope}/")]
            for scope, layer in self.live.layers
            if is_stock(layer) and derives_from(layer, "MultiHeadAttention", "GroupedQueryAttention")
        }
        # The end of the run counts as one, for the loose weights that come after every layer.
        self.end = Unit("the output", [])

    def outputs(self) -> Outputs:
        with state_kept(self._model):
            return outputs_in(self._model(self._inputs, training=False), arrays_in)

    def run(self, visit: Visitor, rehearse: Rehearser | None = None) -> Outputs | None:
        """Visit each unit at its first call. Return the model's outputs, unless that raises Stop."""
        visited: set[Unit] = set()

        def replacement(_: str, layer: Any) -> Any:
            call, unit = layer.call, self._by_layer.get(id(layer))
            inner = self._within.get(id(layer), [])

            @functools.wraps(call)
            def visiting(*arguments: Any, **keywords: Any) -> Any:
                if unit and unit not in visited:
                    visited.add(unit)
                    visit(
                        unit,
                        arrays_in([arguments, keywords]),
                        lambda: arrays_in(call(*arguments, **keywords)),
                    )
                return call(*arguments, **keywords)

            @functools.wraps(call)
            def rehearsing(*arguments: Any, **keywords: Any) -> Any:
                def again() -> None:
                    visited.difference_update(inner)
                    call(*arguments, **keywords)

                if rehearse and visited.isdisjoint(inner):
                    rehearse(inner, again)
                return call(*arguments, **keywords)

            return visiting if unit else rehearsing if inner else call

        with contextlib.suppress(Stop), calls_replaced(self._model, replacement):
            outputs = self.outputs()
            visit(self.end, list(outputs.values()), list)
            return outputs
        return None

    def units(self) -> list[Unit]:
        """Return them in order, each with the variables that no earlier one has."""
        units: list[Unit] = []
        self.run(lambda unit, *_: units.append(unit))
        remaining = dict.fromkeys(self.live.variables)
        for unit in units:
            unit.variables = [
                variable for variable in unit.variables if remaining.pop(variable, True) is None
            ]
        if idle := [variable.name for variable in remaining if not self._place_loose(variable)]:
            raise MismatchError(
                f"Nothing can tell the values of {abridge(idle)}, on which the outputs do not depend."
            )
        return units

    def give(self, choice: Choice) -> None:
        for variable, expression in choice.items():
            if self._holds.get(variable) != expression:
                self._assign(variable, value_of(expression), expression)

    def put_back(self) -> None:
        for variable in list(self._holds):
            self._assign(variable, self._original[variable])

    def _assign(self, variable: LiveVariable, array: Array, expression: Expression | None = None) -> None:
        self._holds[variable] = expression
        # Assigning looks through all the layers that it is given.
        around = LiveModel(self.live.label, [variable], layers=list(variable.owners.items()))
        self._framework.assign(self._model, around, [(variable.first_shard, array)])

    def _place_loose(self, variable: LiveVariable) -> bool:
        """A NaN shows where a weight first matters."""

        def look(unit: Unit, arrays: list[Array], _: object) -> None:
            if any(np.isnan(array).any() for array in arrays):
                unit.loose.append(variable)
                raise Stop

        if "float" not in variable.dtype:
            return False
        self._assign(variable, np.full(variable.shape, np.nan, DTYPES[variable.dtype]))
        is_placed = self.run(look) is None
        self._assign(variable, self._original[variable])
        return is_placed

    def _units_by_layer(self) -> dict[int, Unit]:
        """A unit has no weights in other layers, unless it calls those step by step."""
        units: dict[int, Unit] = {}
        for scope, layer in self.live.layers:
            inside = [
                (v, name) for v in self.live.variables for name in v.names if name.startswith(f"{scope}/")
            ]
            is_whole = derives_from(layer, "RNN", "TimeDistributed") or all(
                v.owners.get(name) is layer for v, name in inside
            )
            if inside and is_whole and not any(scope.startswith(f"{unit.name}/") for unit in units.values()):
                units.setdefault(id(layer), Unit(scope, list(dict.fromkeys(v for v, _ in inside))))
        return units
