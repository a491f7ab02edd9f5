"""Variables of Keras 3 on JAX that lie on several processes, as `keras.distribution` makes them.

Each process reads and assigns only the boxes on its own devices. This module is imported only on JAX.
"""

from collections.abc import Mapping
from typing import Any

import jax
import keras

from weightsvc._checkpoint.boxes import Box
from weightsvc._checkpoint.checkpoint import Variable, read_selections
from weightsvc._checkpoint.dtypes import Array
from weightsvc._checkpoint.memory import checkpoint_from_entries
from weightsvc._checkpoint.reader import Entry
from weightsvc._checkpoint.selection import select_box
from weightsvc._frameworks.jax.leaves import Leaf
from weightsvc._frameworks.keras import private as keras_private
from weightsvc._frameworks.nests.leaves import Shard


class GlobalLeaf(Leaf):
    """The global array of a variable, or a global tensor that a layer saves in a variable's place."""

    def __init__(self, variable: Any) -> None:
        super().__init__(_array_of(variable), getattr(variable, "path", "tensor"))
        self.variable = variable

    def shards(self) -> dict[Box, Shard]:
        return {box: Shard(self, box) for box in self.boxes()}

    def as_stored(self) -> Variable:
        """Return a copy of this process's shards, as a variable that has only those parts."""
        boxes = tuple(sorted(self.boxes()))
        entry = Entry("value", "value", self.dtype, self.shape, boxes)
        return checkpoint_from_entries(self.name, {entry: [self.read(box) for box in boxes]})[entry.name]

    def read_from(self, stored: Variable) -> Any:
        """Return a stored variable as an array that is sharded like this one. Only own slices are read."""
        boxes = self.boxes()
        arrays = read_selections([(stored, select_box(box)) for box in boxes])
        return self.made_of(dict(zip(boxes, arrays, strict=True)))

    def made_of(self, arrays: Mapping[Box, Array]) -> Any:
        # A variable may have been made with 64 bits in a block that has ended since.
        with jax.enable_x64(True):
            return super().made_of(arrays)


def is_global(variable: Any) -> bool:
    """Tell whether a variable or a tensor has shards or copies in other processes."""
    array = _array_of(variable)
    return isinstance(array, jax.Array) and not array.is_fully_addressable


def _array_of(variable: Any) -> Any:
    if not isinstance(variable, keras.Variable):
        return variable
    return variable.value if keras_private.has_value(variable) else None


def global_arrays_in(what: Any) -> list[Any]:
    """Return the global arrays among the variables of a layer, or in a collection of variables."""
    variables = what.variables if isinstance(what, keras.Layer) else keras.tree.flatten(what)
    return [_array_of(variable) for variable in variables if is_global(variable)]
