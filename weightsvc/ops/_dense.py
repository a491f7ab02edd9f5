"""A dense batch of [events, points, width] as rows and row splits, and back.

The indices of a dense batch count from the start of their event.
"""

from typing import Any

import tensorflow as tf

from weightsvc.ops import _arguments, _checks, _indices


def is_batch(tensor: tf.Tensor) -> bool:
    return bool(tensor.shape.rank == 3)


class Batch:
    """The layout of a tensor [events, points, width], which other tensors of the same points share."""

    def __init__(self, tensor: tf.Tensor, name: str) -> None:
        self._tensor, self._name = tensor, name
        self._static_shape = tensor.shape[:2]
        self._events, self._size = tf.unstack(_indices.shape_of(tensor)[:2])

    @property
    def row_splits(self) -> tf.Tensor:
        return tf.range(_indices.widened(self._events) + 1) * _indices.widened(self._size)

    def rows(self) -> tf.Tensor:
        """Return the batch's own tensor as [events * points, width]."""
        return self._flattened(self._tensor)

    def rows_of(self, values: tf.Tensor, name: str) -> tf.Tensor:
        """Return another tensor as rows, and refuse it unless it has the same events and points."""
        return self._flattened(_checks.with_points_of(self._tensor, self._name, values, name, axes=2))

    def batch_of(self, rows: tf.Tensor) -> tf.Tensor:
        """Cut rows into events again."""

        def reshape(wide: tf.Tensor) -> tf.Tensor:
            batch = tf.reshape(wide, tf.concat([[self._events, self._size], tf.shape(wide)[1:]], 0))
            batch.set_shape([*self._static_shape, *rows.shape[1:]])
            return batch

        return _indices.on_device(reshape, rows)

    def of_queries(self, queries: tf.Tensor, name: str) -> "Batch":
        """Return the layout of a batch that has the same events, and any number of rows in each."""
        return Batch(_checks.with_points_of(self._tensor, self._name, queries, name, axes=1), name)

    def indices_into(self, queries: "Batch", local: tf.Tensor) -> tf.Tensor:
        """Make indices that have a row for each of `queries` count through the whole batch."""
        size, local = _indices.widened(self._size), _indices.widened(local)
        highest = tf.reduce_max(local)
        message = "indices must be below the number of points in an event, but has"
        with tf.control_dependencies([_checks.require(highest < size, message, highest)]):
            return _indices.counted_through(
                local, self._starts_for(queries), size[None], _indices.widened(self._events) * size
            )

    def indices_within(self, queries: "Batch", indices: tf.Tensor) -> tf.Tensor:
        """Make indices that have a row for each of `queries` count from the start of their event."""
        return _indices.shifted(indices, -self._starts_for(queries))

    def neighbourhoods(self, indices: Any) -> tuple["Batch", tf.Tensor]:
        """Return the layout of an argument `indices`, and its values as rows of this batch."""
        indices = _arguments.integers(indices, "indices", [self._static_shape[0], None, None])
        queries = self.of_queries(_indices.widened(indices), "indices")
        return queries, self.indices_into(queries, queries.rows())

    def _flattened(self, values: tf.Tensor) -> tf.Tensor:
        def reshape(wide: tf.Tensor) -> tf.Tensor:
            rows = tf.reshape(wide, [self._events * self._size, tf.shape(wide)[-1]])
            rows.set_shape([self._static_shape.num_elements(), values.shape[-1]])
            return rows

        return _indices.on_device(reshape, values)

    def _starts_for(self, queries: "Batch") -> tf.Tensor:
        """Return, for each row of `queries`, the row of this batch at which its event starts."""
        starts = tf.broadcast_to(self.row_splits[:-1, None], [self._events, queries._size])
        return tf.reshape(starts, [self._events * queries._size])
