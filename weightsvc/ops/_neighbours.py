"""The ops on nearest neighbours: `select_knn` finds them, and the others move features along those edges.

An op that gets a dense or a ragged batch turns it into rows, computes on those, and makes a batch again.
"""

import math
from typing import Any

import tensorflow as tf

from weightsvc._frameworks.tensorflow import observing
from weightsvc.ops import _arguments, _backend, _batches, _checks, _compiled, _indices, _twins


@_arguments.without_autograph
def select_knn(
    coords: Any,
    k: int | tf.Tensor,
    row_splits: Any = None,
    *,
    queries: Any = None,
    query_splits: Any = None,
    max_radius: float | tf.Tensor | None = None,
    direction: Any = None,
    backend: _backend.Choice = None,
) -> tuple[Any, Any]:
    """Find each point's nearest neighbours, exactly.

    Args:
        coords: Finite floats, [V, D]. Or a batch, which is a dense [B, V, D] or a RaggedTensor,
            [B, (V), D], and needs no row splits. Then `queries`, `direction` and the results are batches of
            the same kind, and indices count from the start of their event.
        k: The length of a row of the result. Without `queries`, it counts the point itself.
        row_splits: Where each event starts, and then V. Neighbours never cross events. By default
            all points are one event.
        queries: Other points, [Q, D], whose neighbours among `coords` are wanted. The results are then
            [Q, k], and have no column for the point itself.
        query_splits: The row splits of `queries`, for the same events.
        max_radius: Neighbours lie at this distance or nearer. It is not squared.
        direction: Integers, [V]. A point with 0 is only a neighbour, with 1 only has neighbours,
            with 2 neither, and with any other value both.
        backend: "tensorflow" to use stock ops only.

    Returns:
        `indices` (int32) and `distsq` (the type of `coords`), both [V, k]. A row starts with the
        point itself and rises by squared distance; the lower index wins a tie. Short rows are padded
        with index -1 at distance 0. `distsq` has a gradient with respect to `coords` and `queries`.

    Raises:
        tf.errors.InvalidArgumentError: An argument is bad. Under XLA, bad values give NaN instead.
    """
    options: dict[str, Any] = {"max_radius": max_radius, "backend": backend}
    has_splits = row_splits is not None or query_splits is not None
    if isinstance(coords, tf.RaggedTensor):
        if has_splits:
            _arguments.refuse("row_splits and query_splits must be left out, since coords is a RaggedTensor")
        return _select_in_ragged(coords, k, queries, direction, **options)
    coords = _arguments.dense(coords, "coords")
    if _batches.is_dense_batch(coords):
        if has_splits:
            _arguments.refuse(
                "row_splits and query_splits must be left out, since coords is a batch [B, V, D]"
            )
        return _select_in_dense(coords, k, queries, direction, **options)
    return _select_in_rows(coords, k, row_splits, queries, query_splits, direction, **options)


def _select_in_rows(
    coords: tf.Tensor,
    k: Any,
    row_splits: Any,
    queries: Any,
    query_splits: Any,
    direction: Any,
    *,
    max_radius: Any,
    backend: _backend.Choice,
) -> tuple[tf.Tensor, tf.Tensor]:
    """Do `select_knn` on rows with row splits."""
    coords = _arguments.coordinates(coords)
    k = _arguments.integers(k, "k", [])
    static_k = tf.get_static_value(k)
    if static_k is not None and not 1 <= static_k <= tf.int32.max:
        _arguments.refuse(f"k must be from 1 to {tf.int32.max}, but is {static_k}")

    if queries is not None:
        queries, query_splits = _checked_queries(queries, query_splits, coords, row_splits)
    elif query_splits is not None:
        _arguments.refuse("query_splits must come with queries")

    kernels = _compiled if _backend.runs_compiled(backend) else _twins
    points = _arguments.at_least_float32(coords)
    search = (
        points,
        tf.cast(k, tf.int64),
        _arguments.row_splits(row_splits, coords),
        _arguments.number(math.inf if max_radius is None else max_radius, "max_radius"),
        _arguments.directions(direction, coords),
    )
    if queries is None:
        queries = points
        indices, distsq = kernels.select_knn(*search)
    else:
        indices, distsq = kernels.query_knn(*search, queries, query_splits)
    for result in (indices, distsq):
        result.set_shape([queries.shape[0], static_k])
    # Rounding may settle a near tie either way, so `save` records a model's searches for `verify`.
    if observe := observing.observer.get():
        indices, distsq = observe(points, queries, indices, distsq)
    return indices, tf.cast(distsq, coords.dtype)


def _checked_queries(
    queries: Any, query_splits: Any, coords: tf.Tensor, row_splits: Any
) -> tuple[tf.Tensor, tf.Tensor]:
    """Return the queries and their row splits as the kernels take them."""
    if (row_splits is None) != (query_splits is None):
        _arguments.refuse("query_splits and row_splits must be given together, or neither")
    queries = _arguments.floats(queries, "queries", [None, coords.shape[1]], dtype_hint=coords.dtype)
    if queries.dtype != coords.dtype:
        _arguments.refuse(f"queries must be {coords.dtype.name} like coords, but is {queries.dtype.name}")
    return _arguments.at_least_float32(queries), _arguments.row_splits(query_splits, queries, "query_splits")


def _select_in_ragged(
    coords: tf.RaggedTensor, k: Any, queries: Any, direction: Any, **options: Any
) -> tuple[tf.RaggedTensor, tf.RaggedTensor]:
    result_layout = coords
    if queries is not None:
        options |= {"queries": _batches.ragged_rows(queries, "queries"), "query_splits": queries.row_splits}
        result_layout = queries
    if direction is not None:
        rows = _batches.ragged_rows(direction, "direction")
        valid = _batches.require_same_events(direction, "direction", coords, "coords")
        with tf.control_dependencies([valid]):
            options["direction"] = tf.identity(rows)
    indices, distsq = select_knn(_batches.ragged_rows(coords, "coords"), k, coords.row_splits, **options)
    return _batches.ragged_to_local(coords, result_layout, indices), result_layout.with_values(distsq)


def _select_in_dense(
    coords: tf.Tensor, k: Any, queries: Any, direction: Any, **options: Any
) -> tuple[tf.Tensor, tf.Tensor]:
    points = result_layout = _batches.DenseBatch(coords, "coords")
    events, size, width = coords.shape
    if queries is not None:
        queries = _arguments.floats(queries, "queries", [events, None, width], dtype_hint=coords.dtype)
        result_layout = points.of_queries(queries, "queries")
        options |= {"queries": result_layout.rows(), "query_splits": result_layout.row_splits}
    if direction is not None:
        direction = _arguments.integers(direction, "direction", [events, size])
        options["direction"] = points.rows_of(_indices.as_int64(direction)[:, :, None], "direction")[:, 0]
    indices, distsq = select_knn(points.rows(), k, points.row_splits, **options)
    return result_layout.batch_of(points.to_local(result_layout, indices)), result_layout.batch_of(distsq)


@_arguments.without_autograph
def gather_knn(features: Any, indices: Any, fill: Any = 0) -> Any:
    """Return each neighbour's features: `features[indices]`, [Q, K, F]. It is made of stock ops.

    Args:
        features: Numbers, [V, F].
        indices: Rows of `features`, [Q, K]. A negative index is padding. Both may be batches instead,
            dense or ragged, as in `select_knn`.
        fill: The number that stands at padding.

    Raises:
        tf.errors.InvalidArgumentError: An argument is bad. Under XLA, a bad index gives NaN instead, or for
            integers `fill`.
    """
    if isinstance(features, tf.RaggedTensor):
        rows = gather_knn(
            _batches.ragged_rows(features, "features"), _batches.ragged_to_global(features, indices), fill
        )
        return indices.with_values(rows)
    features = _arguments.dense(features, "features")
    if _batches.is_dense_batch(features):
        points = _batches.DenseBatch(features, "features")
        queries, indices = points.neighbourhoods(indices)
        return queries.batch_of(gather_knn(points.rows(), indices, fill))
    features = _arguments.numbers(features, "features", [None, None])
    indices = _indices.as_int64(_arguments.integers(indices, "indices", [None, None]))
    fill = _arguments.numbers(fill, "fill", [], features.dtype)
    if fill.dtype.is_floating and features.dtype.is_integer:
        _arguments.refuse("fill must be an integer like features")

    def gather(table: tf.Tensor) -> tf.Tensor:
        valid = _checks.require_indices(indices, table)
        # The table gets a first row of filler. Padding leads there, and so do all indices if one is bad.
        rows = tf.where(valid, tf.maximum(indices, -1) + 1, 0)
        filler = tf.cast(fill, table.dtype)
        if table.dtype.is_floating:
            filler = _checks.nan_unless(valid, filler)
        padded = tf.concat([tf.fill([1, tf.shape(table)[1]], filler), table], 0)
        # The gradient of tf.gather_nd is dense. That of tf.gather is not, and makes TensorFlow warn.
        return tf.gather_nd(tf.ensure_shape(padded, [None, table.shape[1]]), rows[:, :, None])

    return _indices.via_int64(gather, features)


@_arguments.without_autograph
def accumulate_knn(
    weights: Any, features: Any, indices: Any, *, mean_and_max: bool = True, backend: _backend.Choice = None
) -> Any:
    """Reduce the weighted features of each point's neighbours, with no [Q, K, F] array in between.

    Args:
        weights: Floats, [Q, K]. They multiply the features as they are.
        features: Floats of the same type, [V, F].
        indices: Rows of `features`, [Q, K]. A negative index is padding. All three may be batches
            instead, dense or ragged, as in `select_knn`.
        mean_and_max: False for the mean alone.
        backend: "tensorflow" to use stock ops only.

    Returns:
        `[sum(w * f) / K, max(w * f)]`, of shape [Q, 2 * F]. Padding counts in K, but is otherwise
        skipped; a row of only padding gives zeros. The last column wins a tie for the max, and takes
        its whole gradient. There are gradients with respect to `weights` and `features`.

    Raises:
        tf.errors.InvalidArgumentError: An argument is bad. Under XLA, bad values give NaN instead.
    """
    if isinstance(features, tf.RaggedTensor):
        rows = (
            _batches.ragged_rows(weights, "weights"),
            _batches.ragged_rows(features, "features"),
            _batches.ragged_to_global(features, indices),
        )
        with tf.control_dependencies([_batches.require_same_events(weights, "weights", indices, "indices")]):
            return indices.with_values(accumulate_knn(*rows, mean_and_max=mean_and_max, backend=backend))
    features = _arguments.dense(features, "features")
    if _batches.is_dense_batch(features):
        points = _batches.DenseBatch(features, "features")
        indices = _arguments.dense(indices, "indices")
        queries, rows_of_indices = points.neighbourhoods(indices)
        weights = _arguments.floats(weights, "weights", indices.shape, dtype_hint=features.dtype)
        rows = queries.rows_of(weights, "weights"), points.rows(), rows_of_indices
        return queries.batch_of(accumulate_knn(*rows, mean_and_max=mean_and_max, backend=backend))
    return accumulate_with_columns(weights, features, indices, mean_and_max=mean_and_max, backend=backend)[0]


def accumulate_with_columns(
    weights: Any, features: Any, indices: Any, *, mean_and_max: bool, backend: _backend.Choice
) -> tuple[tf.Tensor, tf.Tensor]:
    """Return what `accumulate_knn` does for matrices, and the column of `indices` that gave each max.

    The columns are int32 or int64, [Q, F], with -1 in a row of only padding. For the mean alone they are
    [Q, 0].
    """
    weights, features, indices = _arguments.neighbourhoods(weights, features, indices, is_square=False)
    kernels = _compiled if _backend.runs_compiled(backend) else _twins
    out, max_columns = kernels.accumulate_knn(
        _arguments.at_least_float32(weights), _arguments.at_least_float32(features), indices, mean_and_max
    )
    rows = indices.shape[0] or weights.shape[0]
    width = features.shape[1]
    if mean_and_max:
        out.set_shape([rows, None if width is None else 2 * width])
        max_columns.set_shape([rows, width])
    else:
        out.set_shape([rows, width])
        max_columns.set_shape([rows, 0])
    return tf.cast(out, features.dtype), max_columns


@_arguments.without_autograph
def push_knn(weights: Any, features: Any, indices: Any, *, backend: _backend.Choice = None) -> tf.Tensor:
    """Add to each point's neighbours: `out[indices[v, k]] += weights[v, k] * features[v]`.

    Args:
        weights: Floats, [V, K].
        features: Floats of the same type, [V, F].
        indices: Rows of the result, [V, K]. A negative index is padding, and is skipped.
        backend: "tensorflow" to use stock ops only.

    Returns:
        The sums, [V, F]. There are gradients with respect to `weights` and `features`.

    Raises:
        tf.errors.InvalidArgumentError: An argument is bad. Under XLA, bad values give NaN instead.
    """
    weights, features, indices = _arguments.neighbourhoods(weights, features, indices, is_square=True)
    kernels = _compiled if _backend.runs_compiled(backend) else _twins
    out = kernels.push_knn(
        _arguments.at_least_float32(weights), _arguments.at_least_float32(features), indices
    )
    out.set_shape(features.shape)
    return tf.cast(out, features.dtype)
