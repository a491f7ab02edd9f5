"""Dense and ragged batches of events as the rows and row splits that the kernels take, and back.

A dense batch is a tensor [events, points, width], and a ragged one a RaggedTensor [events, (points), width].
The indices in a batch are local: they count from the start of their event. The indices of the kernels are
global: they count the rows of all events.
"""

from typing import Any

import tensorflow as tf

from weightsvc.ops import _arguments, _checks, _indices


def is_dense_batch(tensor: tf.Tensor) -> bool:
    return bool(tensor.shape.rank == 3)


class DenseBatch:
    """The layout of a tensor [events, points, width], which other tensors of the same points share."""

    def __init__(self, tensor: tf.Tensor, name: str) -> None:
        self._tensor = tensor
        self._name = name
        self._static_shape = tensor.shape[:2]
        self._events, self._event_size = tf.unstack(_indices.shape_of(tensor)[:2])

    @property
    def row_splits(self) -> tf.Tensor:
        return tf.range(_indices.as_int64(self._events) + 1) * _indices.as_int64(self._event_size)

    def rows(self) -> tf.Tensor:
        """Return the batch's own tensor as [events * points, width]."""
        return self._flattened(self._tensor)

    def rows_of(self, values: tf.Tensor, name: str) -> tf.Tensor:
        """Return another tensor as rows, and refuse it unless it has the same events and points."""
        return self._flattened(_checks.with_leading_axes_of(self._tensor, self._name, values, name, axes=2))

    def batch_of(self, rows: tf.Tensor) -> tf.Tensor:
        """Cut rows into events again."""

        def reshape(values: tf.Tensor) -> tf.Tensor:
            batch = tf.reshape(values, tf.concat([[self._events, self._event_size], tf.shape(values)[1:]], 0))
            batch.set_shape([*self._static_shape, *rows.shape[1:]])
            return batch

        return _indices.via_int64(reshape, rows)

    def of_queries(self, queries: tf.Tensor, name: str) -> "DenseBatch":
        """Return the layout of a batch that has the same events, and any number of rows in each."""
        return DenseBatch(_checks.with_leading_axes_of(self._tensor, self._name, queries, name, axes=1), name)

    def to_global(self, queries: "DenseBatch", local: tf.Tensor) -> tf.Tensor:
        """Turn local indices into this batch, with a row for each of `queries`, into global ones."""
        size = _indices.as_int64(self._event_size)
        local = _indices.as_int64(local)
        highest = tf.reduce_max(local)
        message = "indices must be below the number of points in an event, but has"
        with tf.control_dependencies([_checks.require(highest < size, message, highest)]):
            points = _indices.as_int64(self._events) * size
            return _indices.global_indices(local, self._starts_for(queries), size[None], points)

    def to_local(self, queries: "DenseBatch", indices: tf.Tensor) -> tf.Tensor:
        """Turn global indices into this batch, with a row for each of `queries`, into local ones."""
        return _indices.shifted(indices, -self._starts_for(queries))

    def neighbourhoods(self, indices: Any) -> tuple["DenseBatch", tf.Tensor]:
        """Check the argument `indices` of an op, and return its layout and its rows as global indices."""
        indices = _arguments.integers(indices, "indices", [self._static_shape[0], None, None])
        queries = self.of_queries(_indices.as_int64(indices), "indices")
        return queries, self.to_global(queries, queries.rows())

    def _flattened(self, batch: tf.Tensor) -> tf.Tensor:
        def reshape(values: tf.Tensor) -> tf.Tensor:
            rows = tf.reshape(values, [self._events * self._event_size, tf.shape(values)[-1]])
            rows.set_shape([self._static_shape.num_elements(), batch.shape[-1]])
            return rows

        return _indices.via_int64(reshape, batch)

    def _starts_for(self, queries: "DenseBatch") -> tf.Tensor:
        """Return, for each row of `queries`, the row of this batch at which its event starts."""
        starts = tf.broadcast_to(self.row_splits[:-1, None], [self._events, queries._event_size])
        return tf.reshape(starts, [self._events * queries._event_size])


def ragged_rows(batch: Any, name: str) -> tf.Tensor:
    """Return the rows of all events of an argument that must be a ragged batch."""
    if not isinstance(batch, tf.RaggedTensor):
        _arguments.refuse(
            f"{name} must be a RaggedTensor like the other arguments, but is {type(batch).__name__}"
        )
    rows = batch.values
    if not isinstance(rows, tf.RaggedTensor):
        return rows
    # By default, tf.ragged.constant makes the last axis ragged too.
    widths = rows.row_lengths()
    is_even = tf.reduce_all(tf.equal(widths, widths[:1]))
    with tf.control_dependencies([_checks.require(is_even, f"{name} must be equally wide in every row")]):
        return tf.identity(rows.to_tensor(shape=[None, batch.shape[-1]]))


def ragged_to_global(points: tf.RaggedTensor, indices: Any) -> tf.Tensor:
    """Turn a ragged batch of local indices into a matrix of rows of `points.values`."""
    local = ragged_rows(indices, "indices")
    event_of_row = _event_of_each_row(indices)
    is_alike = tf.equal(indices.nrows(tf.int64), points.nrows(tf.int64))
    with tf.control_dependencies([_checks.require(is_alike, "indices must have as many events as features")]):
        starts = tf.gather(points.row_starts(), event_of_row)
        sizes = tf.gather(points.row_lengths(), event_of_row)
    return _indices.global_indices(local, starts, sizes, points.row_splits[-1])


def ragged_to_local(points: tf.RaggedTensor, queries: tf.RaggedTensor, indices: tf.Tensor) -> tf.RaggedTensor:
    """Turn a matrix of rows of `points.values` into a batch of local indices, laid out like `queries`."""
    starts = tf.gather(points.row_starts(), _event_of_each_row(queries))
    return queries.with_values(_indices.shifted(indices, -starts))


def require_same_events(
    batch: tf.RaggedTensor, name: str, other: tf.RaggedTensor, other_name: str
) -> tf.Tensor:
    """Assert that two ragged batches have the same row splits, as `_checks.require` does."""
    splits = _indices.as_int64(batch.row_splits)
    other_splits = _indices.as_int64(other.row_splits)
    has_same_length = tf.equal(tf.size(splits), tf.size(other_splits))
    shorter = tf.minimum(tf.size(splits), tf.size(other_splits))
    has_same_values = tf.reduce_all(tf.equal(splits[:shorter], other_splits[:shorter]))
    return _checks.require(
        has_same_length & has_same_values, f"{name} must have the row splits of {other_name}"
    )


def _event_of_each_row(batch: tf.RaggedTensor) -> tf.Tensor:
    # Not `value_rowids`, which builds a mask of events by points, and does that on the host.
    return _indices.event_of_each(tf.range(batch.row_splits[-1]), batch.row_splits)
