"""A back end. The defaults are in Keras 3's own terms."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import keras

from weightsvc._base.errors import FormatError
from weightsvc._checkpoint.dtypes import Array

# How far rounding may move a value, relative to the largest.
ROUNDING = 1e-5
# Takes a structure of tensors and plain values.
Run = Callable[[Any], Any]


class Backend(ABC):
    # What a layer raises on inputs that do not suit it.
    errors: tuple[type[Exception], ...] = (ValueError, TypeError, IndexError, RuntimeError)

    @abstractmethod
    def to_tensor(self, array: Array) -> Any:
        """It may take over `array`, which the caller must not change."""

    @abstractmethod
    def is_eager(self, values: Any) -> bool:
        """Whether this structure of tensors has values now, and is not merely being traced."""

    @abstractmethod
    def full_precision(self) -> AbstractContextManager[Any]:
        """On a GPU, float32 products are rounded to 10 bits unless that is turned off."""

    def traced(self, run: Run) -> Run | None:
        """Return `run` as `predict` would trace it, if it would."""
        return None

    def assign(self, variable: Any, tensor: Any) -> None:
        variable.assign(tensor)

    def as_input(self, value: Any) -> Any:
        return value if keras.ops.is_tensor(value) else keras.ops.convert_to_tensor(value)

    def flatten(self, structure: Any, *, with_pieces: bool = False) -> list[Any]:
        """The pieces are those of a ragged tensor."""
        return list(keras.tree.flatten(structure))

    def pack(self, structure: Any, items: list[Any]) -> Any:
        return keras.tree.pack_sequence_as(structure, items)

    def as_inputs(self, structure: Any) -> Any:
        return self.pack(structure, list(map(self.as_input, self.flatten(structure))))

    def ragged(self, values: Any, row_splits: Any) -> Any:
        raise FormatError("The probe has ragged tensors. Verify it with KERAS_BACKEND=tensorflow.")

    def recorded_if_near(self, output: Any, recorded: Any) -> Any:
        """Return `recorded` if `output` differs from it only by the rounding of float32."""
        ops, both = keras.ops, (output, recorded)
        if not all(ops.is_tensor(x) and keras.backend.standardize_dtype(x.dtype) == "float32" for x in both):
            return output
        if tuple(output.shape) != tuple(recorded.shape) or 0 in output.shape:
            return output
        is_near = ops.all(ops.abs(output - recorded) <= ROUNDING * ops.max(ops.abs(recorded)))
        return ops.where(is_near, recorded, output)
