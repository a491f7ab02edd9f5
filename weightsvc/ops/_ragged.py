"""A RaggedTensor of [events, (points), width] as rows and row splits, and back.

Ragged indices count from the start of their event.
"""

from typing import Any

import tensorflow as tf

from weightsvc.ops import _checks, _indices
from weightsvc.ops._arguments import refuse
from weightsvc.ops._events import event_of_each


def rows_of(batch: Any, name: str) -> tf.Tensor:
    if not isinstance(batch, tf.RaggedTensor):
        refuse(f"{name} must be a RaggedTensor like the other arguments, but is {type(batch).__name__}")
    rows = batch.values
    if not isinstance(rows, tf.RaggedTensor):
        return rows
    # The last axis, too, is ragged in what tf.ragged.constant makes by default.
    lengths = rows.row_lengths()
    is_even = tf.reduce_all(tf.equal(lengths, lengths[:1]))
    with tf.control_dependencies([_checks.require(is_even, f"{name} must be equally wide in every row")]):
        return tf.identity(rows.to_tensor(shape=[None, batch.shape[-1]]))


def indices_into(points: tf.RaggedTensor, indices: Any) -> tf.Tensor:
    """Return ragged indices as rows of `points.values`."""
    local = rows_of(indices, "indices")
    event_of_row = _events_of(indices)
    is_alike = tf.equal(indices.nrows(tf.int64), points.nrows(tf.int64))
    with tf.control_dependencies([_checks.require(is_alike, "indices must have as many events as features")]):
        starts, sizes = (tf.gather(of, event_of_row) for of in (points.row_starts(), points.row_lengths()))
    return _indices.counted_through(local, starts, sizes, points.row_splits[-1])


def indices_within(points: tf.RaggedTensor, queries: tf.RaggedTensor, indices: tf.Tensor) -> tf.RaggedTensor:
    """The reverse, for indices with a row for each of `queries`."""
    return queries.with_values(
        _indices.shifted(indices, -tf.gather(points.row_starts(), _events_of(queries)))
    )


def require_same_events(
    batch: tf.RaggedTensor, name: str, other: tf.RaggedTensor, other_name: str
) -> tf.Tensor:
    ours, theirs = (tf.cast(each.row_splits, tf.int64) for each in (batch, other))
    shared = tf.minimum(tf.size(ours), tf.size(theirs))
    return _checks.require(
        tf.equal(tf.size(ours), tf.size(theirs)) & tf.reduce_all(tf.equal(ours[:shared], theirs[:shared])),
        f"{name} must have the row splits of {other_name}",
    )


def _events_of(batch: tf.RaggedTensor) -> tf.Tensor:
    """`value_rowids` would build a mask of events by points, and do that on the host."""
    return event_of_each(tf.range(batch.row_splits[-1]), batch.row_splits)
