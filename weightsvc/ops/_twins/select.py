"""select_knn by brute force, one tile of each event's distance matrix at a time."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from weightsvc.ops._checks import nan_unless, require, require_coordinates, require_finite, require_row_splits
from weightsvc.ops._indices import widened
from weightsvc.ops._twins.common import columns_of, fold, with_spare_row

_TILE_ROWS = 256
_TILE_COLUMNS = 1024
_MAX_UNROLLED_DIMS = 16

_ONLY_IS_NEIGHBOUR, _ONLY_HAS_NEIGHBOURS, _ISOLATED, _BOTH = range(4)


def select_knn(
    coords: tf.Tensor, k: tf.Tensor, row_splits: tf.Tensor, max_radius: tf.Tensor, direction: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    return _search(coords, k, row_splits, max_radius, direction, coords, row_splits, has_queries=False)


def query_knn(*arguments: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """After the arguments of select_knn come the queries and their row splits."""
    return _search(*arguments, has_queries=True)


class _Problem(NamedTuple):
    coords: tf.Tensor
    k: tf.Tensor
    row_splits: tf.Tensor
    max_radius: tf.Tensor
    direction: tf.Tensor
    queries: tf.Tensor
    query_splits: tf.Tensor


def _search(*arguments: tf.Tensor, has_queries: bool) -> tuple[tf.Tensor, tf.Tensor]:
    def forward(*arguments: tf.Tensor) -> tuple[Any, Callable[..., Any]]:
        given = _Problem(*arguments)
        frozen = given._replace(
            coords=tf.stop_gradient(given.coords), queries=tf.stop_gradient(given.queries)
        )
        valid = _check(*frozen[:5])
        if has_queries:
            with tf.control_dependencies([valid]):
                valid &= _check_queries(frozen)
        with tf.control_dependencies([valid]):
            indices, distsq = _Search(frozen, has_queries).run()
        # Not padding, which accumulate_knn would skip, and so lose the NaN.
        indices = tf.where(valid, indices, 0)

        def backward(_: None, grad_distsq: tf.Tensor) -> _Problem:
            grads = _gradients(grad_distsq, given.coords, given.queries, indices, has_queries)
            of_coords, of_queries = (nan_unless(valid, grad) for grad in grads)
            return _Problem(of_coords, None, None, None, None, of_queries, None)

        return (indices, nan_unless(valid, distsq)), backward

    indices, distsq = tf.custom_gradient(forward)(*arguments)
    return tf.cast(indices, tf.int32), distsq


def _check_queries(problem: _Problem) -> tf.Tensor:
    width, splits = tf.shape(problem.queries)[1], problem.query_splits
    return (
        require(
            tf.equal(width, tf.shape(problem.coords)[1]),
            "queries must have the columns of coords, but has",
            width,
        )
        & require_finite(problem.queries, "queries")
        & require(
            tf.equal(tf.size(splits), tf.size(problem.row_splits)),
            "query_splits must have as many events as row_splits",
        )
        & require_row_splits(splits, problem.queries, "query_splits")
    )


def _check(
    coords: tf.Tensor, k: tf.Tensor, row_splits: tf.Tensor, max_radius: tf.Tensor, direction: tf.Tensor
) -> tf.Tensor:
    points, directions = tf.shape(coords)[0], tf.size(direction)
    return (
        require_coordinates(coords)
        & require((k >= 1) & (k <= tf.int32.max), f"k must be from 1 to {tf.int32.max}, but is", k)
        & require_row_splits(row_splits, coords)
        & require(max_radius >= 0, "max_radius must be at least 0, but is", max_radius)
        & require(
            tf.equal(directions, 0) | tf.equal(directions, points),
            "direction must have one entry for each point, but has",
            directions,
        )
    )


class _Search:
    """Ranks candidates by a score that top_k maximises; top_k gives a tie to the earlier column.

    A point scores 1 for itself, a neighbour minus its squared distance, and anything else minus infinity.
    Every gather is clamped, because under XLA this also runs on input that failed its checks.
    """

    def __init__(self, problem: _Problem, has_queries: bool) -> None:
        coords, queries = problem.coords, problem.queries
        self.dtype, self.has_queries = coords.dtype, has_queries
        self.points, self.rows = (tf.shape(each, tf.int64)[0] for each in (coords, queries))
        self.tile_rows = min(_TILE_ROWS, queries.shape[0] or _TILE_ROWS)
        self.tile_columns = min(_TILE_COLUMNS, coords.shape[0] or _TILE_COLUMNS)
        self.k = problem.k
        self.coords, self.queries = with_spare_row(coords), with_spare_row(queries)
        self.max_distsq = tf.square(tf.cast(problem.max_radius, self.dtype))
        self.splits, self.query_splits = (
            tf.concat([[0], tf.clip_by_value(splits, 0, count), [count]], 0)
            for splits, count in ((problem.row_splits, self.points), (problem.query_splits, self.rows))
        )
        direction = tf.concat([widened(problem.direction), tf.fill([self.points + 1], widened(_BOTH))], 0)
        self.has_neighbours = tf.not_equal(direction, _ONLY_IS_NEIGHBOUR) & tf.not_equal(direction, _ISOLATED)
        self.is_neighbour = tf.not_equal(direction, _ONLY_HAS_NEIGHBOURS) & tf.not_equal(direction, _ISOLATED)

    def run(self) -> tuple[tf.Tensor, tf.Tensor]:
        blocks = tf.map_fn(
            self._search_rows,
            tf.range(0, tf.maximum(self.rows, 1), self.tile_rows),
            fn_output_signature=(tf.int64, self.dtype),
            parallel_iterations=1,
        )
        # XLA holds a size that it learns only at run time as int32, and cannot reshape or slice to another.
        rows, k = tf.cast(self.rows, tf.int32), tf.cast(self.k, tf.int32)
        indices, scores = (tf.reshape(block, [-1, k])[:rows] for block in blocks)
        found = scores >= self.dtype.min
        distsq = tf.where(tf.equal(scores, self.dtype.min), self._constant(math.inf), -scores)
        return tf.where(found, indices, -1), tf.where(found & (scores < 0), distsq, self._constant(0))

    def _search_rows(self, first_row: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        rows = tf.minimum(first_row + tf.range(self.tile_rows, dtype=tf.int64), tf.maximum(self.rows - 1, 0))
        events = tf.searchsorted(self.query_splits, rows, side="right", out_type=tf.int64)
        events = tf.clip_by_value(events, 1, tf.size(self.splits, tf.int64) - 1)
        begins, ends = tf.gather(self.splits, events - 1), tf.gather(self.splits, events)

        def merge_tile(tile: tf.Tensor, best: tuple[tf.Tensor, tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor]:
            first_column = begins[0] + widened(tile) * self.tile_columns
            columns = tf.minimum(first_column + tf.range(self.tile_columns, dtype=tf.int64), self.points)
            same_event = (columns >= begins[:, None]) & (columns < ends[:, None])
            candidates = tf.concat([best[1], self._scores(rows, columns, same_event)], 1)
            scores, places = tf.math.top_k(candidates, tf.cast(self.k, tf.int32))
            places = widened(places)
            kept = tf.gather(best[0], tf.minimum(places, self.k - 1), batch_dims=1)
            return tf.where(places < self.k, kept, first_column + places - self.k), scores

        shape = [self.tile_rows, self.k]
        tiles = tf.cast((ends[-1] - begins[0] + self.tile_columns - 1) // self.tile_columns, tf.int32)
        return fold(
            tiles, merge_tile, (tf.fill(shape, widened(-1)), tf.fill(shape, self._constant(-math.inf)))
        )

    def _scores(self, rows: tf.Tensor, columns: tf.Tensor, same_event: tf.Tensor) -> tf.Tensor:
        distsq = self._distances(rows, columns)
        allowed = tf.gather(self.is_neighbour, columns) & same_event & (distsq <= self.max_distsq)
        # A distance that overflowed must still beat a point that is not allowed.
        scores = tf.maximum(-distsq, self.dtype.min)
        if self.has_queries:
            return tf.where(allowed, scores, self._constant(-math.inf))
        allowed &= tf.gather(self.has_neighbours, rows)[:, None]
        scores = tf.where(allowed, scores, self._constant(-math.inf))
        return tf.where(tf.equal(rows[:, None], columns), self._constant(1), scores)

    def _distances(self, rows: tf.Tensor, columns: tf.Tensor) -> tf.Tensor:
        """Sum axis by axis, as the kernels do. A matrix product would be faster, but is not exact."""
        queries, candidates = (
            tf.transpose(tf.gather(self.queries, rows)),
            tf.transpose(tf.gather(self.coords, columns)),
        )

        def add_axis(axis: int | tf.Tensor, distsq: tf.Tensor) -> tf.Tensor:
            return distsq + tf.square(queries[axis][:, None] - candidates[axis])

        distsq = tf.zeros([self.tile_rows, self.tile_columns], self.dtype)
        dims = self.coords.shape[1]
        if dims is None or dims > _MAX_UNROLLED_DIMS:
            return fold(tf.shape(self.coords)[1], add_axis, distsq)
        for axis in range(dims):
            distsq = add_axis(axis, distsq)
        return distsq

    def _constant(self, value: float) -> tf.Tensor:
        return tf.constant(value, self.dtype)


def _gradients(
    grad_distsq: tf.Tensor, coords: tf.Tensor, queries: tf.Tensor, indices: tf.Tensor, has_queries: bool
) -> tuple[tf.Tensor, tf.Tensor]:
    # Padding is a constant, and so is a point's distance to itself.
    constant = indices < 0
    if not has_queries:
        constant |= tf.equal(indices, tf.range(tf.shape(queries, tf.int64)[0])[:, None])
    grads = columns_of(tf.where(constant, tf.zeros((), coords.dtype), grad_distsq))
    neighbours = columns_of(tf.where(constant, tf.shape(coords, tf.int64)[0], indices))
    padded = with_spare_row(coords)

    def add_column(column: tf.Tensor, totals: tuple[tf.Tensor, tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor]:
        pull = 2 * grads[column] * (queries - tf.gather_nd(padded, neighbours[column]))
        return tf.tensor_scatter_nd_sub(totals[0], neighbours[column], pull), totals[1] + pull

    of_coords, of_queries = fold(
        tf.shape(indices)[1], add_column, (tf.zeros_like(padded), tf.zeros_like(queries))
    )
    return of_coords[:-1], of_queries
