"""Checks of values that are made of stock ops, for the twins and for whatever no compiled kernel checks.

Each `require` function asserts a condition when the graph runs, and also returns it as a boolean tensor. XLA
drops assertions, so callers pass that tensor to `nan_unless`, and bad input then gives NaN.
"""

import tensorflow as tf

from weightsvc._frameworks.tensorflow.private import in_xla
from weightsvc.ops._indices import shape_of, via_int64


def require(condition: tf.Tensor, message: str, *seen: tf.Tensor) -> tf.Tensor:
    """Assert a condition, and return it. The error shows `message`, followed by the tensors in `seen`."""
    if in_xla():
        return condition
    with tf.control_dependencies([tf.debugging.Assert(condition, [message, *seen], summarize=8)]):
        return tf.identity(condition)


def nan_unless(valid: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    return tf.where(valid, values, tf.constant(float("nan"), values.dtype))


def require_finite(values: tf.Tensor, name: str) -> tf.Tensor:
    return require(tf.reduce_all(tf.math.is_finite(values)), f"{name} must be finite")


def require_coordinates(coords: tf.Tensor) -> tf.Tensor:
    has_columns = require(tf.shape(coords)[1] > 0, "coords must have at least one column, but has none")
    return has_columns & require_finite(coords, "coords")


def require_rows(values: tf.Tensor, name: str, points: tf.Tensor) -> tf.Tensor:
    rows = tf.shape(values)[0]
    return require(
        tf.equal(rows, tf.shape(points)[0]), f"{name} must have one entry for each point, but has", rows
    )


def with_leading_axes_of(
    other: tf.Tensor, other_name: str, values: tf.Tensor, name: str, *, axes: int
) -> tf.Tensor:
    """Return `values`, behind a check that its first `axes` axes have the extents of those of `other`.

    A reshape alone would take any tensor of the right size, such as a transposed one.
    """
    static = other.shape[:axes]
    if static.is_fully_defined() and values.shape[:axes] == static:
        return values
    expected = shape_of(other)[:axes]

    def checked(wide: tf.Tensor) -> tf.Tensor:
        if in_xla():
            # XLA drops assertions, but it refuses to join tensors whose other axes differ.
            empty_shape = tf.concat([expected, tf.shape(wide)[axes:-1], [0]], 0)
            return tf.concat([wide, tf.zeros(empty_shape, wide.dtype)], -1)
        seen = tf.shape(wide)[:axes]
        message = f"{name} must have the leading axes of {other_name}. Their extents are"
        with tf.control_dependencies([require(tf.reduce_all(seen == expected), message, seen, expected)]):
            return tf.identity(wide)

    result = via_int64(checked, values)
    result.set_shape(values.shape)
    return result


def require_row_splits(row_splits: tf.Tensor, points: tf.Tensor, name: str = "row_splits") -> tf.Tensor:
    is_valid = (
        (tf.size(row_splits) > 0)
        & tf.reduce_all(tf.equal(row_splits[:1], 0))
        & tf.reduce_all(row_splits[1:] >= row_splits[:-1])
        & tf.reduce_all(tf.equal(row_splits[-1:], tf.shape(points, row_splits.dtype)[0]))
    )
    return require(is_valid, f"{name} must rise from 0 to the number of points, but is", row_splits)


def require_indices(indices: tf.Tensor, points: tf.Tensor) -> tf.Tensor:
    highest = tf.reduce_max(indices)
    is_inside = highest < tf.shape(points, indices.dtype)[0]
    return require(is_inside, "indices must be below the number of points, but has", highest)
