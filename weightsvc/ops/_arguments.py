"""Converts the ops' arguments to tensors, and refuses at once those whose type or static shape is wrong.

A function that is named after a kind of argument, such as `floats`, returns its value as a checked tensor.
`name` is what errors call the argument, and None in a `shape` allows any extent. `_checks` checks values.
"""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar, cast

import tensorflow as tf

Shape = Sequence[int | None]
_Function = TypeVar("_Function", bound=Callable[..., Any])

# The values of select_knn's `direction`. Any other value means the same as BOTH.
ONLY_IS_NEIGHBOUR, ONLY_HAS_NEIGHBOURS, ISOLATED, BOTH = range(4)

_FLOATS = (tf.float32, tf.float64, tf.float16, tf.bfloat16)
_INTEGERS = (tf.int32, tf.int64)
_ALL_INTEGERS = (*_INTEGERS, tf.int8, tf.int16, tf.uint8, tf.uint16, tf.uint32, tf.uint64)


def without_autograph(function: _Function) -> _Function:
    """Keep AutoGraph out of a function and all that it calls: rewriting them would only cost time."""
    return cast(_Function, tf.autograph.experimental.do_not_convert(function))


def refuse(message: str) -> NoReturn:
    """Raise what a kernel raises, so that one `except` catches bad input whenever it is noticed."""
    raise tf.errors.InvalidArgumentError(None, None, message)


def dense(value: Any, name: str, dtype_hint: tf.DType | None = None) -> tf.Tensor:
    """Convert a value to a tensor. Refuse None, and ragged or sparse tensors."""
    if value is None or isinstance(value, tf.RaggedTensor | tf.SparseTensor):
        refuse(f"{name} must be a dense tensor or an array, but is {type(value).__name__}")
    return tf.convert_to_tensor(value, dtype_hint=dtype_hint)


def floats(value: Any, name: str, shape: Shape, dtype_hint: tf.DType | None = None) -> tf.Tensor:
    return _checked(dense(value, name, dtype_hint), name, _FLOATS, shape)


def integers(value: Any, name: str, shape: Shape) -> tf.Tensor:
    return _checked(dense(value, name), name, _INTEGERS, shape)


def numbers(value: Any, name: str, shape: Shape, dtype_hint: tf.DType | None = None) -> tf.Tensor:
    return _checked(dense(value, name, dtype_hint), name, _FLOATS + _INTEGERS, shape)


def coordinates(value: Any) -> tf.Tensor:
    """Return the argument `coords`: a matrix of floats with at least one column."""
    coords = floats(value, "coords", [None, None])
    if coords.shape[1] == 0:
        refuse("coords must have at least one column, but has none")
    return coords


def number(value: Any, name: str) -> tf.Tensor:
    """Return a scalar as float64."""
    return tf.cast(floats(value, name, [], dtype_hint=tf.float64), tf.float64)


def directions(value: Any, coords: tf.Tensor) -> tf.Tensor:
    """Return the argument `direction` as int32. For None, the kernels take an empty vector."""
    if value is None:
        return tf.zeros([0], tf.int32)
    direction = integers(value, "direction", [coords.shape[0]])
    # Without the clipping, a large int64 could wrap around to one of the values that restrict a point.
    return tf.cast(tf.clip_by_value(direction, -1, BOTH), tf.int32)


def as_vector(value: Any, dtype_hint: tf.DType | None = None) -> tf.Tensor:
    """Convert a value to a tensor, and turn [N, 1] into [N].

    A Dense layer gives a value for each point as such a column, and HGCalML stores row splits as one.
    """
    tensor = tf.convert_to_tensor(value, dtype_hint=dtype_hint)
    if tensor.shape.rank is None:
        return tf.reshape(tensor, tf.shape(tensor)[:1])
    if tensor.shape.rank == 2 and tensor.shape[1] in (1, None):
        return tf.squeeze(tensor, 1)
    return tensor


def for_each_point(value: Any, name: str, coords: tf.Tensor) -> tf.Tensor:
    """Return floats of any type as a vector of the type in which `coords` are computed."""
    dtype = at_least_float32(coords).dtype
    return tf.cast(floats(as_vector(value, dtype), name, coords.shape[:1]), dtype)


def row_splits(value: Any, points: tf.Tensor, name: str = "row_splits") -> tf.Tensor:
    """Return row splits of any integer type as int64. Without any, all points are one event."""
    if value is None:
        return tf.stack([0, tf.shape(points, tf.int64)[0]])
    return saturated_int64(_checked(as_vector(value), name, _ALL_INTEGERS, [None]))


def saturated_int64(values: tf.Tensor) -> tf.Tensor:
    """Cast to int64. A uint64 that is too large becomes the largest int64, and does not wrap around."""
    wide = tf.cast(values, tf.int64)
    if values.dtype == tf.uint64:
        return tf.where(wide < 0, tf.constant(tf.int64.max, tf.int64), wide)
    return wide


def neighbourhoods(
    weights: Any, features: Any, indices: Any, *, is_square: bool
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Return the arguments of a sum over neighbours. With `is_square`, `indices` has a row for each point."""
    features = floats(features, "features", [None, None])
    indices = integers(indices, "indices", [features.shape[0] if is_square else None, None])
    weights = floats(weights, "weights", indices.shape, dtype_hint=features.dtype)
    if weights.dtype != features.dtype:
        refuse(f"weights must be {features.dtype.name} like features, but is {weights.dtype.name}")
    return weights, features, indices


def at_least_float32(tensor: tf.Tensor) -> tf.Tensor:
    """Cast half types to float32. The ops compute in that, and round only their results."""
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
