"""The three ways to hand a layer several events, each turned into rows of points and back.

The events may be concatenated as [V, F] with row splits, padded to [B, V, F], or in a RaggedTensor. A layer
asks `layout_of` for the `Layout` of its input, flattens its inputs to rows, and unflattens its results.
"""

from typing import Any

import tensorflow as tf

from weightsvc.ops import _batches, _checks, _indices, gather_knn
from weightsvc.ops._arguments import BOTH, ISOLATED


def layout_of(x: Any, mask: Any, row_splits: Any = None) -> "Layout":
    """Return the layout of `x`. `mask` is None, or booleans in the shape of `x` without its last axis."""
    if isinstance(x, tf.RaggedTensor):
        return _Ragged(x, mask)
    if _batches.is_dense_batch(x):
        return _Padded(x, mask)
    return Layout(x, mask, row_splits)


class Layout:
    """Concatenated events, which the ops take as they are. Subclasses convert the other layouts to this one.

    Masked points keep their rows, so that shapes stay static for XLA. They are nobody's neighbours, and
    their rows hold zeros, or -1 for indices.
    """

    def __init__(self, x: Any, mask: Any, row_splits: Any) -> None:
        self._x = x
        self.row_splits = row_splits
        # [V, 1]: which points are not masked.
        self.kept = None
        # The argument of select_knn that keeps masked points out of the search.
        self.direction = None
        if mask is not None:
            self.kept = self._to_rows(mask[..., None], "mask")
            self.direction = tf.where(self.kept[:, 0], BOTH, ISOLATED)

    def flatten(self, values: Any, name: str) -> Any:
        """Return an input that has a row for each point as [V, width]. Errors call it `name`."""
        return self._masked(self._to_rows(values, name), 0)

    def unflatten(self, rows: Any) -> Any:
        """Return a result of [V, width] in the layout of x."""
        return self._from_rows(self._masked(rows, 0))

    def flatten_indices(self, indices: Any) -> Any:
        """Return a graph that was found elsewhere as [V, K], without the edges to or from masked points."""
        indices = self._indices_to_rows(indices)
        if self.kept is None:
            return indices
        is_kept = gather_knn(tf.cast(self.kept, tf.float32), indices, fill=1)[:, :, 0]
        return tf.where(tf.equal(is_kept, 0), _indices.as_int64(-1), indices)

    def unflatten_indices(self, indices: Any) -> Any:
        """Return a graph of [V, K] in the layout of x. In a batch, indices count from their event's start."""
        return self._indices_from_rows(_indices.via_int64(lambda wide: self._masked(wide, -1), indices))

    def _masked(self, rows: Any, filler: int) -> Any:
        if self.kept is None:
            return rows
        return tf.where(self.kept, rows, tf.constant(filler, rows.dtype))

    # A subclass overrides the four methods below.

    def _to_rows(self, values: Any, name: str) -> Any:
        if values is self._x:
            return values
        return _checks.with_leading_axes_of(self._x, "x", values, name, axes=1)

    def _from_rows(self, rows: Any) -> Any:
        return rows

    def _indices_to_rows(self, indices: Any) -> Any:
        return self._masked(self._to_rows(_indices.as_int64(indices), "indices"), -1)

    def _indices_from_rows(self, indices: Any) -> Any:
        return indices


class _Ragged(Layout):
    def __init__(self, x: Any, mask: Any) -> None:
        super().__init__(x, mask, x.row_splits)

    def _to_rows(self, values: Any, name: str) -> Any:
        rows = _batches.ragged_rows(values, name)
        if values is self._x:
            return rows
        with tf.control_dependencies([_batches.require_same_events(values, name, self._x, "x")]):
            return _indices.via_int64(tf.identity, rows)

    def _from_rows(self, rows: Any) -> Any:
        return self._x.with_values(rows)

    def _indices_to_rows(self, indices: Any) -> Any:
        local = self._masked(_indices.as_int64(self._to_rows(indices, "indices")), -1)
        return _batches.ragged_to_global(self._x, self._x.with_values(local))

    def _indices_from_rows(self, indices: Any) -> Any:
        return _batches.ragged_to_local(self._x, self._x, indices)


class _Padded(Layout):
    def __init__(self, x: Any, mask: Any) -> None:
        self._batch = _batches.DenseBatch(x, "x")
        super().__init__(x, mask, self._batch.row_splits)

    def _to_rows(self, values: Any, name: str) -> Any:
        if values is self._x:
            return self._batch.rows()
        return self._batch.rows_of(values, name)

    def _from_rows(self, rows: Any) -> Any:
        return self._batch.batch_of(rows)

    def _indices_to_rows(self, indices: Any) -> Any:
        return self._batch.to_global(self._batch, super()._indices_to_rows(indices))

    def _indices_from_rows(self, indices: Any) -> Any:
        return self._from_rows(self._batch.to_local(self._batch, indices))
