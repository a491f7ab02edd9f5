"""Working on matrices of indices.

On a GPU, TensorFlow slices, compares and adds int32 on the host, and even asks there for its shape. Casts
and int64 stay on the device, so whatever has an entry for each edge is widened first.
"""

from collections.abc import Callable

import tensorflow as tf


def widened(indices: tf.Tensor) -> tf.Tensor:
    return tf.cast(indices, tf.int64)


def on_device(change: Callable[[tf.Tensor], tf.Tensor], values: tf.Tensor) -> tf.Tensor:
    """Return `change(values)`, for values of any type."""
    return tf.cast(change(widened(values)), tf.int32) if values.dtype == tf.int32 else change(values)


def shape_of(values: tf.Tensor) -> tf.Tensor:
    """Return `tf.shape(values)`, for values of any type."""
    return tf.shape(widened(values) if values.dtype == tf.int32 else values)


def after_a_column_of_zeros(wide: tf.Tensor) -> tf.Tensor:
    """tf.pad has no GPU kernel for int64."""
    return tf.concat([tf.zeros([tf.shape(wide)[0], 1], wide.dtype), wide], 1)


def padded_with_first_column(indices: tf.Tensor) -> tf.Tensor:
    return on_device(lambda wide: tf.where(wide < 0, wide[:, :1], wide), indices)


def shifted(indices: tf.Tensor, offsets: tf.Tensor) -> tf.Tensor:
    """Add an offset to each row, but not to padding."""
    return on_device(lambda wide: tf.where(wide < 0, wide, wide + widened(offsets)[:, None]), indices)


def counted_through(indices: tf.Tensor, starts: tf.Tensor, sizes: tf.Tensor, points: tf.Tensor) -> tf.Tensor:
    """From indices that count from their event's start to rows of the whole batch.

    An index beyond its event would reach into the next. It becomes one that the ops refuse.
    """
    indices = widened(indices)
    is_beyond = indices >= widened(sizes)[:, None]
    return tf.where(is_beyond, tf.maximum(indices, widened(points)), shifted(indices, starts))
