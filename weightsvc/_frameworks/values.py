"""The value of any library's tensor or variable, with no library imported that the program has not."""

import sys
from typing import Any

import numpy as np

from weightsvc._checkpoint.dtypes import Array


def is_instance(value: object, library: str, kind: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(library), kind, ()))


def value_of(value: Any) -> Array:
    """Return all of it. Later training does not change the array."""
    if is_instance(value, "keras", "Variable"):
        from weightsvc._frameworks.keras.variables import tensor_in

        value = tensor_in(value)
    if is_instance(value, "torch", "Tensor"):
        from weightsvc._frameworks.torch.tensors import whole_value_of

        return whole_value_of(value)
    if (tf := sys.modules.get("tensorflow")) and (tf.is_tensor(value) or isinstance(value, tf.Variable)):
        from weightsvc._frameworks.tensorflow import tensors

        return tensors.value_of(value)
    # A copy, since a training step of JAX may take the buffer over.
    return np.array(value)
