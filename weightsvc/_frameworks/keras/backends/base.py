"""The interface of a back end. Its default methods use only Keras 3's own functions."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import keras

from weightsvc._base.errors import FormatError
from weightsvc._checkpoint.checkpoint import Variable
from weightsvc._checkpoint.dtypes import Array
from weightsvc._frameworks.keras import private as keras_private
from weightsvc._restore.framework import Assignments, Framework, ProcessGroup

# How far the rounding of float32 may move a value, relative to the largest value of its tensor.
ROUNDING = 1e-5
# A function that runs a layer. It takes one nested structure of tensors and plain values.
Run = Callable[[Any], Any]


class Backend(ABC):
    """How to make, assign and compare tensors, and how to run a layer, in one library."""

    # What a layer raises on inputs that do not suit it.
    errors: tuple[type[Exception], ...] = (ValueError, TypeError, IndexError, RuntimeError)
    # Whether another thread may use what `process_group` gives while training goes on.
    has_own_channel = True
    # Whether `process_group` finds the processes before their first step, when some may be minutes behind.
    can_meet_before_training = True

    @abstractmethod
    def to_tensor(self, array: Array) -> Any:
        """Return a tensor with the array's values. It may share memory, so the caller must not change it."""

    def to_value(self, array: Array) -> Any:
        """Return the tensor to assign to a variable that holds the array's dtype."""
        return self.to_tensor(array)

    @abstractmethod
    def is_eager(self, values: Any) -> bool:
        """Return whether this structure of tensors has values now, and is not merely being traced."""

    @abstractmethod
    def full_precision(self) -> AbstractContextManager[Any]:
        """Return a context without TF32, in which a GPU does not round the factors of products to 10 bits."""

    def traced(self, run: Run) -> Run | None:
        """Return `run` traced into a graph, as `predict` would trace it, or None if it would not."""
        return None

    def assign(self, variable: Any, tensor: Any) -> None:
        variable.assign(tensor)

    def beside(self, weights: Sequence[Any]) -> AbstractContextManager[Any]:
        """Return a context that makes new tensors, such as a slot's zeros, where these weights lie."""
        return nullcontext()

    def stager_for(self, variable: Any) -> Callable[[Variable], Any] | None:
        """Return what sends a stored variable to the process that has this one, or None if this process does.

        `to_value` takes that function's result in place of an array.
        """
        return None

    def process_group(self, framework: Framework, model: Any, verb: str) -> ProcessGroup | None:
        """Return the processes that "save", "save during fit" or "restore" together, if there are several."""
        return None

    def is_spare_copy(self, model: Any) -> bool:
        """Tell whether another process has all of the model too, and saves it during `fit`."""
        return False

    def joined(self, values: Assignments) -> Assignments:
        """Join the shards of each variable that takes them all in one assignment."""
        return values

    def set_mask(self, tensor: Any, mask: Any) -> None:
        keras_private.set_mask(tensor, mask)

    def as_tensors(self, structure: Any) -> Any:
        """Return a nested structure with each of its arrays converted to a tensor."""
        return self.pack(structure, [self._as_tensor(item) for item in self.flatten(structure)])

    def _as_tensor(self, value: Any) -> Any:
        return value if keras.ops.is_tensor(value) else keras.ops.convert_to_tensor(value)

    def flatten(self, structure: Any, *, expand_ragged: bool = False) -> list[Any]:
        """Return the leaves of a nested structure, and with `expand_ragged` the components of ragged ones."""
        return list(keras.tree.flatten(structure))

    def pack(self, structure: Any, items: list[Any]) -> Any:
        """Undo `flatten`: return the items, nested as `structure` is."""
        return keras.tree.pack_sequence_as(structure, items)

    def ragged(self, values: Any, row_splits: Any) -> Any:
        """Return a ragged tensor, which only TensorFlow has."""
        raise FormatError("The probe has ragged tensors. Verify it with KERAS_BACKEND=tensorflow.")

    def recorded_if_near(self, output: Any, recorded: Any) -> Any:
        """Return `recorded` if `output` differs from it only by float32's rounding, and else `output`."""
        if not (_is_float32_tensor(output) and _is_float32_tensor(recorded)):
            return output
        if tuple(output.shape) != tuple(recorded.shape) or 0 in output.shape:
            return output
        margin = ROUNDING * keras.ops.max(keras.ops.abs(recorded))
        is_near = keras.ops.all(keras.ops.abs(output - recorded) <= margin)
        return keras.ops.where(is_near, recorded, output)


def _is_float32_tensor(value: Any) -> bool:
    return bool(keras.ops.is_tensor(value) and keras.backend.standardize_dtype(value.dtype) == "float32")
