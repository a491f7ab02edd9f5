"""The loop and the padded layouts that several twins use."""

from collections.abc import Callable
from typing import TypeVar

import tensorflow as tf

State = TypeVar("State")


def with_spare_row(values: tf.Tensor) -> tf.Tensor:
    """Append a row of zeros, for padding to point at. XLA cannot gather from an empty array either."""
    # Not tf.pad, which for int64 has no GPU kernel.
    zeros = tf.zeros(tf.concat([[1], tf.shape(values)[1:]], 0), values.dtype)
    return tf.concat([values, tf.ensure_shape(zeros, [1, *values.shape[1:]])], 0)


def columns_of(matrix: tf.Tensor) -> tf.Tensor:
    """Lay out [V, K] as [K + 1, V, 1], so that indexing with a column's number gives a contiguous [V, 1]."""
    return with_spare_row(tf.transpose(matrix))[:, :, None]


def fold(count: tf.Tensor, step: Callable[[tf.Tensor, State], State], initial: State) -> State:
    """Return the state after `state = step(i, state)` for each i below `count`.

    The steps run one at a time, so that only one step's temporary tensors are in memory.
    """

    def advance(i: tf.Tensor, state: State) -> tuple[tf.Tensor, State]:
        # Static shapes may be partly unknown, and a loop insists that they stay as they began.
        stepped = tf.nest.map_structure(
            lambda new, old: tf.ensure_shape(new, old.shape), step(i, state), state
        )
        return i + 1, stepped

    final: State
    _, final = tf.while_loop(
        lambda i, _: i < count, advance, (tf.constant(0), initial), parallel_iterations=1
    )
    return final
