"""Arrays to tensors and back, without a copy where that is safe."""

from typing import Any

import numpy as np
import tensorflow as tf

from weightsvc._checkpoint.dtypes import ALIGNMENT, DTYPES, MIN_ALIGNED_BYTES, Array, aligned_copy, dtype_name

# What both NumPy and TensorFlow can describe to the other. Dtypes are compared, since kinds are ambiguous.
_SHAREABLE = frozenset(
    DTYPES[f"{kind}{bits}"]
    for kind, widths in {"int": (8, 16, 32, 64), "uint": (8, 16, 32, 64), "float": (16, 32, 64)}.items()
    for bits in widths
)
_from_dlpack = tf.experimental.dlpack.from_dlpack


def to_tensor(array: Array) -> Any:
    """Return an eager tensor. It may take over `array`, which the caller must not change."""
    if array.dtype in _SHAREABLE:
        # Even with the copy, this takes a quarter of the time of tf.constant.
        if 0 < array.nbytes < MIN_ALIGNED_BYTES:
            return _from_dlpack(aligned_copy(array).__dlpack__())
        if _can_adopt(array):
            return _from_dlpack(array.__dlpack__())
    with tf.device("CPU:0"):
        if array.dtype == DTYPES["bfloat16"] and _can_adopt(array):
            return tf.bitcast(to_tensor(array.view(np.uint16)), tf.bfloat16)
        return tf.convert_to_tensor(array, dtype_name(array.dtype))


def to_array(tensor: Any) -> Array:
    """Return an eager tensor's value, perhaps as a read-only view that keeps the tensor alive."""
    dtype = DTYPES.get(tensor.dtype.name)
    return np.asarray(tensor if dtype in _SHAREABLE else tensor.numpy(), dtype)


def value_of(variable: Any) -> Array:
    """Return a variable's present value. TensorFlow copies before it writes, so later updates spare it."""
    return to_array(tf.convert_to_tensor(variable))


def _can_adopt(array: Array) -> bool:
    # TensorFlow accepts a misaligned buffer, and then aborts the process at the first op.
    return (
        array.nbytes >= MIN_ALIGNED_BYTES
        and array.flags.c_contiguous
        and array.flags.writeable
        and array.ctypes.data % ALIGNMENT == 0
    )
