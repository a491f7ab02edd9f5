"""Converts arguments to tensors, and refuses at once those whose type or static shape is wrong."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar, cast

import tensorflow as tf

Shape = Sequence[int | None]
_Function = TypeVar("_Function", bound=Callable[..., Any])

_FLOATS = (tf.float32, tf.float64, tf.float16, tf.bfloat16)
_INTEGERS = (tf.int32, tf.int64)


def unconverted(function: _Function) -> _Function:
    """Keep AutoGraph out of a function and all that it calls: rewriting them would only cost time."""
    return cast(_Function, tf.autograph.experimental.do_not_convert(function))


def refuse(message: str) -> NoReturn:
    """Raise what a kernel raises, so that one `except` catches bad input whenever it is noticed."""
    raise tf.errors.InvalidArgumentError(None, None, message)


def floats(value: Any, name: str, shape: Shape, dtype_hint: tf.DType | None = None) -> tf.Tensor:
    return _checked(tf.convert_to_tensor(value, dtype_hint=dtype_hint), name, _FLOATS, shape)


def integers(value: Any, name: str, shape: Shape) -> tf.Tensor:
    return _checked(tf.convert_to_tensor(value), name, _INTEGERS, shape)


def widen(tensor: tf.Tensor) -> tf.Tensor:
    """Half types are computed in float32, and only the result is rounded."""
    return tensor if tensor.dtype == tf.float64 else tf.cast(tensor, tf.float32)


def _checked(tensor: tf.Tensor, name: str, dtypes: Sequence[tf.DType], shape: Shape) -> tf.Tensor:
    if tensor.dtype not in dtypes:
        refuse(f"{name} must be {' or '.join(dtype.name for dtype in dtypes)}, but is {tensor.dtype.name}")
    if not tensor.shape.is_compatible_with(shape):
        refuse(f"{name} must have shape {_describe(shape)}, but has shape {_describe(tensor.shape)}")
    if tensor.shape.rank is None:
        return tf.ensure_shape(tensor, [None] * len(shape), name=name)
    return tensor


def _describe(shape: Shape) -> str:
    return f"[{', '.join('?' if extent is None else str(extent) for extent in shape)}]"
