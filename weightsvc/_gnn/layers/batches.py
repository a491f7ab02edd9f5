"""The three ways to hand a layer several events, each turned into rows of points and back."""

from typing import Any

import tensorflow as tf

from weightsvc.ops import _checks, _dense, _indices, _ragged, gather_knn

_ISOLATED, _BOTH = 2, 3


class Batch:
    """[V, F] and row splits, which is what the ops take. Subclasses convert the other layouts to that.

    Masked points keep their rows, so that shapes stay static for XLA. They are nobody's neighbours, and
    their rows hold zeros, or -1 for indices.
    """

    def __init__(self, x: Any, mask: Any, row_splits: Any) -> None:
        """`mask` is None, or booleans that are laid out like `x` without its last axis."""
        self._x, self.row_splits = x, row_splits
        # [V, 1]: which points are not masked.
        self.kept = None
        # The argument of select_knn that keeps masked points out of the search.
        self.direction = None
        if mask is not None:
            self.kept = self._rows(mask[..., None], "mask")
            self.direction = tf.where(self.kept[:, 0], _BOTH, _ISOLATED)

    def flatten(self, values: Any, name: str) -> Any:
        """Return an input that has a row for each point as [V, width]. Errors call it `name`."""
        return self._masked(self._rows(values, name), 0)

    def unflatten(self, rows: Any) -> Any:
        return self._batch(self._masked(rows, 0))

    def flatten_indices(self, indices: Any) -> Any:
        """Return a graph that was found elsewhere as [V, K], without the edges to or from masked points."""
        indices = self._rows_of_indices(indices)
        if self.kept is None:
            return indices
        is_kept = gather_knn(tf.cast(self.kept, tf.float32), indices, fill=1)[:, :, 0]
        return tf.where(tf.equal(is_kept, 0), _indices.widened(-1), indices)

    def unflatten_indices(self, indices: Any) -> Any:
        return self._batch_of_indices(_indices.on_device(lambda wide: self._masked(wide, -1), indices))

    def _masked(self, rows: Any, filler: int) -> Any:
        return rows if self.kept is None else tf.where(self.kept, rows, tf.constant(filler, rows.dtype))

    def _rows(self, values: Any, name: str) -> Any:
        return values if values is self._x else _checks.with_points_of(self._x, "x", values, name, axes=1)

    def _batch(self, rows: Any) -> Any:
        return rows

    def _rows_of_indices(self, indices: Any) -> Any:
        return self._masked(self._rows(_indices.widened(indices), "indices"), -1)

    def _batch_of_indices(self, indices: Any) -> Any:
        return indices


class _Ragged(Batch):
    def __init__(self, x: Any, mask: Any) -> None:
        super().__init__(x, mask, x.row_splits)

    def _rows(self, values: Any, name: str) -> Any:
        rows = _ragged.rows_of(values, name)
        if values is self._x:
            return rows
        with tf.control_dependencies([_ragged.require_same_events(values, name, self._x, "x")]):
            return _indices.on_device(tf.identity, rows)

    def _batch(self, rows: Any) -> Any:
        return self._x.with_values(rows)

    def _rows_of_indices(self, indices: Any) -> Any:
        local = self._masked(_indices.widened(self._rows(indices, "indices")), -1)
        return _ragged.indices_into(self._x, self._x.with_values(local))

    def _batch_of_indices(self, indices: Any) -> Any:
        return _ragged.indices_within(self._x, self._x, indices)


class _Padded(Batch):
    def __init__(self, x: Any, mask: Any) -> None:
        self._layout = _dense.Batch(x, "x")
        super().__init__(x, mask, self._layout.row_splits)

    def _rows(self, values: Any, name: str) -> Any:
        return self._layout.rows() if values is self._x else self._layout.rows_of(values, name)

    def _batch(self, rows: Any) -> Any:
        return self._layout.batch_of(rows)

    def _rows_of_indices(self, indices: Any) -> Any:
        return self._layout.indices_into(self._layout, super()._rows_of_indices(indices))

    def _batch_of_indices(self, indices: Any) -> Any:
        return self._batch(self._layout.indices_within(self._layout, indices))


def batch_of(x: Any, mask: Any, row_splits: Any = None) -> Batch:
    if isinstance(x, tf.RaggedTensor):
        return _Ragged(x, mask)
    if _dense.is_batch(x):
        return _Padded(x, mask)
    return Batch(x, mask, row_splits)
