"""What both twins need: checks of values, and a loop over the columns of `indices`."""

from collections.abc import Callable
from typing import TypeVar

import tensorflow as tf

from weightsvc.ops._backend import in_xla

State = TypeVar("State")


def require(condition: tf.Tensor, message: str, *seen: tf.Tensor) -> tf.Tensor:
    """Assert a condition, and return it: XLA drops assertions, so the caller must also act on it."""
    if in_xla():
        return condition
    with tf.control_dependencies([tf.debugging.Assert(condition, [message, *seen], summarize=8)]):
        return tf.identity(condition)


def nan_unless(valid: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    return tf.where(valid, values, tf.constant(float("nan"), values.dtype))


def with_spare_row(values: tf.Tensor) -> tf.Tensor:
    """Append a row of zeros, for padding to point at. XLA cannot gather from an empty array either."""
    return tf.pad(values, [[0, 1]] + [[0, 0]] * (values.shape.rank - 1))


def columns_of(matrix: tf.Tensor) -> tf.Tensor:
    """Lay out [V, K] so that indexing with a column gives a contiguous [V, 1]."""
    return with_spare_row(tf.transpose(matrix))[:, :, None]


def fold(count: tf.Tensor, step: Callable[[tf.Tensor, State], State], initial: State) -> State:
    """Apply `step(i, state)` for i below `count`, one at a time so that one set of temporaries is live."""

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
