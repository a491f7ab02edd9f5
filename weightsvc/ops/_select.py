"""select_knn."""

import math
from typing import Any

import tensorflow as tf

from weightsvc._frameworks.tensorflow import observing
from weightsvc.ops import _arguments, _backend, _compiled, _dense, _ragged, _twins


@_arguments.unconverted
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
    if isinstance(coords, tf.RaggedTensor):
        if row_splits is not None or query_splits is not None:
            _arguments.refuse("row_splits and query_splits must be left out, since coords is a RaggedTensor")
        return _select_in_ragged(coords, k, queries, direction, max_radius=max_radius, backend=backend)
    coords = _arguments.dense(coords, "coords")
    if _dense.is_batch(coords):
        if row_splits is not None or query_splits is not None:
            _arguments.refuse(
                "row_splits and query_splits must be left out, since coords is a batch [B, V, D]"
            )
        return _select_in_dense(coords, k, queries, direction, max_radius=max_radius, backend=backend)
    coords = _arguments.coordinates(coords)
    k = _arguments.integers(k, "k", [])
    static_k = tf.get_static_value(k)
    if static_k is not None and not 1 <= static_k <= tf.int32.max:
        _arguments.refuse(f"k must be from 1 to {tf.int32.max}, but is {static_k}")

    queried = _queried(queries, query_splits, coords, row_splits)
    kernels = _compiled if _backend.runs_compiled(backend) else _twins
    points = _arguments.widen(coords)
    indices, distsq = (kernels.query_knn if queried else kernels.select_knn)(
        points,
        tf.cast(k, tf.int64),
        _arguments.row_splits(row_splits, coords),
        _arguments.number(math.inf if max_radius is None else max_radius, "max_radius"),
        _direction(direction, coords),
        *queried,
    )
    origins = queried[0] if queried else points
    for result in (indices, distsq):
        result.set_shape([origins.shape[0], static_k])
    if observe := observing.observer.get():
        indices, distsq = observe(points, origins, indices, distsq)
    return indices, tf.cast(distsq, coords.dtype)


def _queried(queries: Any, query_splits: Any, coords: tf.Tensor, row_splits: Any) -> tuple[tf.Tensor, ...]:
    if queries is None:
        if query_splits is not None:
            _arguments.refuse("query_splits must come with queries")
        return ()
    if (row_splits is None) != (query_splits is None):
        _arguments.refuse("query_splits and row_splits must be given together, or neither")
    queries = _arguments.floats(queries, "queries", [None, coords.shape[1]], dtype_hint=coords.dtype)
    if queries.dtype != coords.dtype:
        _arguments.refuse(f"queries must be {coords.dtype.name} like coords, but is {queries.dtype.name}")
    return _arguments.widen(queries), _arguments.row_splits(query_splits, queries, "query_splits")


def _select_in_ragged(
    coords: tf.RaggedTensor, k: Any, queries: Any, direction: Any, **options: Any
) -> tuple[tf.RaggedTensor, tf.RaggedTensor]:
    if queries is not None:
        options |= {"queries": _ragged.rows_of(queries, "queries"), "query_splits": queries.row_splits}
    if direction is not None:
        options["direction"] = _ragged.rows_of(direction, "direction")
    indices, distsq = select_knn(_ragged.rows_of(coords, "coords"), k, coords.row_splits, **options)
    origins = coords if queries is None else queries
    return _ragged.indices_within(coords, origins, indices), origins.with_values(distsq)


def _select_in_dense(
    coords: tf.Tensor, k: Any, queries: Any, direction: Any, **options: Any
) -> tuple[tf.Tensor, tf.Tensor]:
    points = origins = _dense.Batch(coords, "coords")
    events, size, width = coords.shape
    if queries is not None:
        queries = _arguments.floats(queries, "queries", [events, None, width], dtype_hint=coords.dtype)
        origins = points.of_queries(queries, "queries")
        options |= {"queries": origins.rows(), "query_splits": origins.row_splits}
    if direction is not None:
        direction = _arguments.integers(direction, "direction", [events, size])
        options["direction"] = points.rows_of(tf.cast(direction, tf.int64)[:, :, None], "direction")[:, 0]
    indices, distsq = select_knn(points.rows(), k, points.row_splits, **options)
    return origins.batch_of(points.indices_within(origins, indices)), origins.batch_of(distsq)


def _direction(direction: Any, coords: tf.Tensor) -> tf.Tensor:
    if direction is None:
        return tf.zeros([0], tf.int32)
    direction = _arguments.integers(direction, "direction", [coords.shape[0]])
    # Clipped, or a large int64 could wrap around to one of the three values that mean something.
    return tf.cast(tf.clip_by_value(direction, -1, 3), tf.int32)
