"""Arithmetic on matrices of neighbour indices, in which a negative index is padding.

On a GPU, TensorFlow slices, compares and adds int32 on the host, and even asks there for its shape. Casts
and int64 stay on the device, so any tensor with an entry for each edge is cast to int64 first.
"""

from collections.abc import Callable

import tensorflow as tf


def as_int64(indices: tf.Tensor) -> tf.Tensor:
    return tf.cast(indices, tf.int64)


def via_int64(function: Callable[[tf.Tensor], tf.Tensor], values: tf.Tensor) -> tf.Tensor:
    """Return `function(values)`. Values of int32 go through it as int64, and are then cast back."""
    if values.dtype == tf.int32:
        return tf.cast(function(as_int64(values)), tf.int32)
    return function(values)


def shape_of(values: tf.Tensor) -> tf.Tensor:
    """Return `tf.shape(values)`, without a copy to the host if the values are int32."""
    return tf.shape(as_int64(values) if values.dtype == tf.int32 else values)


def event_of_each(points: tf.Tensor, row_splits: tf.Tensor) -> tf.Tensor:
    """Return the number of the event that each row of `points` lies in, as int64."""
    rows = tf.range(tf.shape(points, tf.int64)[0])
    return tf.searchsorted(as_int64(row_splits), rows, side="right", out_type=tf.int64) - 1


def with_leading_zero_column(matrix: tf.Tensor) -> tf.Tensor:
    # Not tf.pad, which for int64 has no GPU kernel.
    return tf.concat([tf.zeros([tf.shape(matrix)[0], 1], matrix.dtype), matrix], 1)


def padded_with_first_column(indices: tf.Tensor) -> tf.Tensor:
    """Replace the padding in each row with that row's first index, which is the point itself."""
    return via_int64(lambda wide: tf.where(wide < 0, wide[:, :1], wide), indices)


def shifted(indices: tf.Tensor, offsets: tf.Tensor) -> tf.Tensor:
    """Add an offset to each row, but not to padding."""
    return via_int64(lambda wide: tf.where(wide < 0, wide, wide + as_int64(offsets)[:, None]), indices)


def global_indices(local: tf.Tensor, starts: tf.Tensor, sizes: tf.Tensor, points: tf.Tensor) -> tf.Tensor:
    """Turn indices that count from their event's start into rows of the whole batch.

    `starts` and `sizes` describe the event of each row, and `points` counts the points of all events. An
    index beyond its event would reach into the next, so it becomes one beyond the batch, which ops refuse.
    """
    local = as_int64(local)
    is_beyond = local >= as_int64(sizes)[:, None]
    return tf.where(is_beyond, tf.maximum(local, as_int64(points)), shifted(local, starts))
