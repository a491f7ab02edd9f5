"""What an initializer gives to a model that is being loaded, if its source cannot be read.

A layer may make a weight of an initializer's result, as in `keras.Variable(initializer(shape))`. The loader
then assigns that weight, and the source is not needed. Or the layer may keep the result and compute with it,
and then no value can stand in. Which of the two it does shows only when the result is used.
"""

from typing import Any, NoReturn, Self

import numpy as np
import tensorflow as tf

from weightsvc._base.errors import WeightsvcError
from weightsvc._checkpoint.boxes import Shape
from weightsvc._checkpoint.dtypes import Array
from weightsvc._frameworks.initializer.call_stack import read_call_stack
from weightsvc._frameworks.keras.load_model import current_load


class UnreadTensor(np.lib.mixins.NDArrayOperatorsMixin):
    """Gives zeros to a weight that the loader assigns. Any other use raises the error of its source."""

    def __init__(self, shape: Shape, dtype: Any, cause: WeightsvcError) -> None:
        self.shape = tf.TensorShape(shape)
        self.dtype = dtype
        self._error = type(cause)(
            "A layer of the loaded model uses a tensor from restore_initializer that is not saved as one of "
            "its weights, so the model needs the initializer's source. Put that back, or have the layer pass "
            f"the initializer to `add_weight` and save the model again. {cause}"
        )
        self._load = current_load.get()
        if self._load is not None:
            self._load.errors.append(self._error)

    def __tf_tensor__(self, dtype: Any = None, name: str | None = None) -> Any:
        stack = read_call_stack()
        if not (stack.in_loader and stack.is_making_loaded_weight):
            raise self._error
        if self._load is not None and self._error in self._load.errors:
            self._load.errors.remove(self._error)
        return tf.zeros(self.shape, dtype or self.dtype)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.__tf_tensor__().numpy(), dtype)

    # All of Python's operators lead here.
    def __array_ufunc__(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise self._error

    def numpy(self) -> Self:
        return self
