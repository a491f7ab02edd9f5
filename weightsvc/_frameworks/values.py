"""Reading any library's tensor or variable, without importing a library that the program has not."""

import sys
from typing import Any

import numpy as np

from weightsvc._base.libraries import is_instance
from weightsvc._checkpoint.dtypes import Array


def value_of(value: Any) -> Array:
    """Return all elements of a tensor or a variable, as an array that later training does not change."""
    if is_instance(value, "keras", "Variable"):
        value = value.value
    if is_instance(value, "torch", "Tensor"):
        from weightsvc._frameworks.torch.tensors import whole_value_of

        return whole_value_of(value)
    tf = sys.modules.get("tensorflow")
    if tf and (
        tf.is_tensor(value) or isinstance(value, tf.Variable) or hasattr(value, "is_sharded_variable")
    ):
        from weightsvc._frameworks.tensorflow import tensors

        return tensors.value_of(value)
    # This is a copy, since a training step of JAX may take the buffer over.
    return np.array(value)
