"""What an initializer gives to a model that is being loaded, if its source cannot be read.

A layer may make a weight of an initializer's result, as in `keras.Variable(initializer(shape) * 2)`. The
loader then assigns that weight, and the source is not needed. Or the layer may keep the result and compute
with it, and then no value can stand in. Which of the two it does shows only when the result is used.

The result of arithmetic on an unread tensor is unread too. TensorFlow's ops need a real tensor, so they get
NaN, but only within `weightsvc.load_model`, which can check afterwards that the layer has kept none of it.
"""

import math
from collections.abc import Mapping
from typing import Any, NoReturn

import keras
import numpy as np
import tensorflow as tf

from weightsvc._base.errors import WeightsvcError
from weightsvc._checkpoint.boxes import Shape
from weightsvc._checkpoint.dtypes import Array
from weightsvc._frameworks.initializer.call_stack import read_call_stack
from weightsvc._frameworks.initializer.layers_around import layers_in
from weightsvc._frameworks.keras import kinds
from weightsvc._frameworks.keras.load_model import current_load


class FailedRead:
    """An initializer's failure to read its source, and what has become of the tensor that it gave instead."""

    def __init__(self, cause: WeightsvcError, owner: Any) -> None:
        self.error = type(cause)(
            "A layer of the loaded model uses a tensor from restore_initializer that is not saved as one of "
            "its weights, so the model needs the initializer's source. Put that back. If the layer only "
            f"computes a weight's first value from the tensor, use weightsvc.load_model. {cause}"
        )
        self.has_become_weight = False
        self.has_become_nan = False
        self._owner = owner
        self._load = current_load.get()
        if self._load is not None:
            self._load.checks.append(self._raise_if_needed)

    @property
    def is_checked_later(self) -> bool:
        is_loading = self._load is not None and self._load is current_load.get()
        return is_loading and kinds.is_keras_layer(self._owner)

    def _raise_if_needed(self) -> None:
        if self.has_become_nan:
            is_needed = any(_may_be_unread(vars(layer)) for layer in layers_in(self._owner))
        else:
            is_needed = not self.has_become_weight
        if is_needed:
            raise self.error


def _may_be_unread(held: Any) -> bool:
    """Tell whether something that a loaded layer holds may have been computed from the NaN that it got."""
    if isinstance(held, Mapping):
        return any(map(_may_be_unread, held.values()))
    if isinstance(held, list | tuple):
        return any(map(_may_be_unread, held))
    if isinstance(held, keras.Variable | tf.Variable):
        return tf.as_dtype(held.dtype).is_floating and bool(np.isnan(held.numpy()).any())
    if isinstance(held, float):
        return math.isnan(held)
    # A tensor need not show the NaN, as after a comparison.
    return isinstance(held, UnreadTensor | tf.Tensor | np.ndarray | np.generic)


class UnreadTensor(np.lib.mixins.NDArrayOperatorsMixin):
    """Gives zeros to a weight that the loader assigns, and raises where the model would compute with it."""

    def __init__(self, shape: Shape, dtype: Any, reads: list[FailedRead]) -> None:
        self.shape = tf.TensorShape(shape)
        self.dtype = dtype
        self._reads = reads

    def __tf_tensor__(self, dtype: Any = None, name: str | None = None) -> Any:
        stack = read_call_stack()
        if stack.in_loader and stack.is_making_loaded_weight:
            for read in self._reads:
                read.has_become_weight = True
            return tf.zeros(self.shape, dtype or self.dtype)
        return tf.cast(self._as_nan(), dtype or self.dtype)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.__tf_tensor__().numpy(), dtype)

    def numpy(self) -> Any:
        return self._as_nan() if self._may_become_nan else self

    # All of Python's operators lead here.
    def __array_ufunc__(self, function: Any, method: str, *operands: Any, **keywords: Any) -> "UnreadTensor":
        if method != "__call__" or keywords or not read_call_stack().in_loader:
            raise self._reads[0].error
        with np.errstate(all="ignore"):
            result = function(*map(self._as_ones, operands))
        dtype = tf.bool if result.dtype == bool else self.dtype
        reads = [read for each in operands if isinstance(each, UnreadTensor) for read in each._reads]
        return UnreadTensor(result.shape, dtype, reads)

    def __getitem__(self, index: Any) -> "UnreadTensor":
        if not read_call_stack().in_loader:
            raise self._reads[0].error
        return UnreadTensor(self._as_ones(self)[index].shape, self.dtype, self._reads)

    def __bool__(self) -> NoReturn:
        raise self._reads[0].error

    def _as_ones(self, operand: Any) -> Array:
        """Return an array with the shape of an operand, from which NumPy works out that of the result."""
        return np.broadcast_to(np.ones((), self.dtype.as_numpy_dtype), tuple(np.shape(operand)))

    @property
    def _may_become_nan(self) -> bool:
        return all(read.is_checked_later for read in self._reads) and self.dtype.is_floating

    def _as_nan(self) -> Array:
        if not self._may_become_nan:
            raise self._reads[0].error
        for read in self._reads:
            read.has_become_nan = True
        return np.full(tuple(self.shape), np.nan, self.dtype.as_numpy_dtype)
