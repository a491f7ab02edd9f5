"""A library's conversion as expressions, so that it is planned and read like any other value."""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from weightsvc._checkpoint.boxes import Shape
from weightsvc._checkpoint.checkpoint import Variable
from weightsvc._checkpoint.expressions import Ask, Expression, Later
from weightsvc._checkpoint.nests import to_tensor
from weightsvc._checkpoint.selection import Selection, gather, select_all
from weightsvc._frameworks.torch.pretrained.library import Conversion
from weightsvc._frameworks.torch.tensors import dtype_of, value_of


class Converter:
    """A conversion with the variables that it takes. A batch of reads runs it once for all its results."""

    def __init__(self, conversion: Conversion, stored: Mapping[str, Variable]) -> None:
        self.conversion = conversion
        self.inputs = {key: stored[key] for key in conversion.inputs}
        # The batch that has asked for results and has not taken any yet, and what computes them.
        self._open_batch: tuple[Ask, Callable[[], dict[str, Any]]] | None = None
        self._asked: set[str] = set()

    def result_in(self, ask: Ask, key: str) -> Callable[[], Any]:
        """Ask for the inputs, unless this batch has done so. Return how to get the result for a key."""
        if self._open_batch is None or self._open_batch[0] is not ask or key in self._asked:
            arrays = {name: ask(each, select_all(each.shape)) for name, each in self.inputs.items()}
            self._open_batch = ask, functools.cache(functools.partial(self._run, arrays))
            self._asked = set()
        self._asked.add(key)
        results = self._open_batch[1]
        # Each result is let go of at its use, so that they do not pile up beside their copies.
        return lambda: results().pop(key)

    def _run(self, arrays: Mapping[str, Later]) -> dict[str, Any]:
        self._open_batch = None
        with torch.no_grad():
            return dict(self.conversion.function({key: to_tensor(array()) for key, array in arrays.items()}))


@dataclass(frozen=True)
class Result(Expression):
    """One of the tensors that a conversion makes. Any selection of it needs all that the conversion takes."""

    converter: Converter
    key: str

    @property
    def shape(self) -> Shape:
        return tuple(self.converter.conversion.outputs[self.key].shape)

    @property
    def dtype(self) -> str:
        return dtype_of(self.converter.conversion.outputs[self.key])

    def variables(self) -> Iterator[Variable]:
        return iter(self.converter.inputs.values())

    def plan(self, wanted: Selection, ask: Ask) -> Later:
        result = self.converter.result_in(ask, self.key)
        return lambda: gather(value_of(result()), wanted)
