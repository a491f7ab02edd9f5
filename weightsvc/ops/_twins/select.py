"""select_knn by brute force, one tile of each event's distance matrix at a time."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from weightsvc.ops._arguments import BOTH, ISOLATED, ONLY_HAS_NEIGHBOURS, ONLY_IS_NEIGHBOUR
from weightsvc.ops._checks import nan_unless, require, require_coordinates, require_finite, require_row_splits
from weightsvc.ops._indices import as_int64
from weightsvc.ops._twins.common import columns_of, fold, with_spare_row

_TILE_ROWS = 256
_TILE_COLUMNS = 1024
_MAX_UNROLLED_DIMS = 16


def select_knn(
    coords: tf.Tensor, k: tf.Tensor, row_splits: tf.Tensor, max_radius: tf.Tensor, direction: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    return _search(coords, k, row_splits, max_radius, direction, coords, row_splits, has_queries=False)


def query_knn(*arguments: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Search for other points. After the arguments of select_knn come the queries and their row splits."""
    return _search(*arguments, has_queries=True)


class _Problem(NamedTuple):
    """The arguments of a search. In select_knn, the queries are the points themselves."""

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
        valid = _check(frozen)
        if has_queries:
            with tf.control_dependencies([valid]):
                valid &= _check_queries(frozen)
        with tf.control_dependencies([valid]):
            indices, distsq = _Search(frozen, has_queries).run()
        # Bad input gives the index 0 and not padding: accumulate_knn would skip padding, and lose the NaN.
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


def _check(problem: _Problem) -> tf.Tensor:
    coords, k, row_splits, max_radius, direction, _, _ = problem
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
        self.dtype = coords.dtype
        self.has_queries = has_queries
        self.points = tf.shape(coords, tf.int64)[0]
        self.rows = tf.shape(queries, tf.int64)[0]
        self.tile_rows = min(_TILE_ROWS, queries.shape[0] or _TILE_ROWS)
        self.tile_columns = min(_TILE_COLUMNS, coords.shape[0] or _TILE_COLUMNS)
        self.k = problem.k
        self.coords, self.queries = with_spare_row(coords), with_spare_row(queries)
        self.max_distsq = tf.square(tf.cast(problem.max_radius, self.dtype))
        self.splits = _clamped_splits(problem.row_splits, self.points)
        self.query_splits = _clamped_splits(problem.query_splits, self.rows)
        # An empty `direction` means BOTH for every point, and the spare row needs an entry too.
        direction = tf.concat([as_int64(problem.direction), tf.fill([self.points + 1], as_int64(BOTH))], 0)
        self.has_neighbours = tf.not_equal(direction, ONLY_IS_NEIGHBOUR) & tf.not_equal(direction, ISOLATED)
        self.is_neighbour = tf.not_equal(direction, ONLY_HAS_NEIGHBOURS) & tf.not_equal(direction, ISOLATED)

    def run(self) -> tuple[tf.Tensor, tf.Tensor]:
        """Return the indices and the squared distances."""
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
        """Return the indices and the scores of the k best candidates of one tile's queries."""
        rows = tf.minimum(first_row + tf.range(self.tile_rows, dtype=tf.int64), tf.maximum(self.rows - 1, 0))
        events = tf.searchsorted(self.query_splits, rows, side="right", out_type=tf.int64)
        events = tf.clip_by_value(events, 1, tf.size(self.splits, tf.int64) - 1)
        begins, ends = tf.gather(self.splits, events - 1), tf.gather(self.splits, events)

        def merge_tile(tile: tf.Tensor, best: tuple[tf.Tensor, tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor]:
            best_indices, best_scores = best
            first_column = begins[0] + as_int64(tile) * self.tile_columns
            columns = tf.minimum(first_column + tf.range(self.tile_columns, dtype=tf.int64), self.points)
            same_event = (columns >= begins[:, None]) & (columns < ends[:, None])
            candidates = tf.concat([best_scores, self._scores(rows, columns, same_event)], 1)
            scores, places = tf.math.top_k(candidates, tf.cast(self.k, tf.int32))
            places = as_int64(places)
            # The first k places are the best so far, and the others are this tile's columns.
            kept = tf.gather(best_indices, tf.minimum(places, self.k - 1), batch_dims=1)
            return tf.where(places < self.k, kept, first_column + places - self.k), scores

        shape = [self.tile_rows, self.k]
        tiles = tf.cast((ends[-1] - begins[0] + self.tile_columns - 1) // self.tile_columns, tf.int32)
        return fold(
            tiles, merge_tile, (tf.fill(shape, as_int64(-1)), tf.fill(shape, self._constant(-math.inf)))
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
        """Return the squared distances of a tile, summed axis by axis as in the kernels.

        A matrix product would be faster, but is not exact.
        """
        queries = tf.transpose(tf.gather(self.queries, rows))
        candidates = tf.transpose(tf.gather(self.coords, columns))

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


def _clamped_splits(splits: tf.Tensor, count: tf.Tensor) -> tf.Tensor:
    """Return row splits that are safe to index with even if they are bad. Each end gains an event."""
    return tf.concat([[0], tf.clip_by_value(splits, 0, count), [count]], 0)


def _gradients(
    grad_distsq: tf.Tensor, coords: tf.Tensor, queries: tf.Tensor, indices: tf.Tensor, has_queries: bool
) -> tuple[tf.Tensor, tf.Tensor]:
    """Return the gradients of the points and of the queries, summed one column of neighbours at a time."""
    # Padding is a constant, and so is a point's distance to itself.
    constant = indices < 0
    if not has_queries:
        constant |= tf.equal(indices, tf.range(tf.shape(queries, tf.int64)[0])[:, None])
    grads = columns_of(tf.where(constant, tf.zeros((), coords.dtype), grad_distsq))
    neighbours = columns_of(tf.where(constant, tf.shape(coords, tf.int64)[0], indices))
    padded = with_spare_row(coords)

    def add_column(column: tf.Tensor, totals: tuple[tf.Tensor, tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor]:
        of_coords, of_queries = totals
        pull = 2 * grads[column] * (queries - tf.gather_nd(padded, neighbours[column]))
        return tf.tensor_scatter_nd_sub(of_coords, neighbours[column], pull), of_queries + pull

    of_coords, of_queries = fold(
        tf.shape(indices)[1], add_column, (tf.zeros_like(padded), tf.zeros_like(queries))
    )
    return of_coords[:-1], of_queries
