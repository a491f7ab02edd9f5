"""accumulate_knn."""

from typing import Any

import tensorflow as tf

from weightsvc.ops import _arguments, _backend, _compiled, _dense, _ragged, _twins


@_arguments.unconverted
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
            _ragged.rows_of(weights, "weights"),
            _ragged.rows_of(features, "features"),
            _ragged.indices_into(features, indices),
        )
        with tf.control_dependencies([_ragged.require_same_events(weights, "weights", indices, "indices")]):
            return indices.with_values(accumulate_knn(*rows, mean_and_max=mean_and_max, backend=backend))
    features = _arguments.dense(features, "features")
    if _dense.is_batch(features):
        points, indices = _dense.Batch(features, "features"), _arguments.dense(indices, "indices")
        queries, rows_of_indices = points.neighbourhoods(indices)
        weights = _arguments.floats(weights, "weights", indices.shape, dtype_hint=features.dtype)
        rows = queries.rows_of(weights, "weights"), points.rows(), rows_of_indices
        return queries.batch_of(accumulate_knn(*rows, mean_and_max=mean_and_max, backend=backend))
    return accumulate_with_columns(weights, features, indices, mean_and_max=mean_and_max, backend=backend)[0]


def accumulate_with_columns(
    weights: Any, features: Any, indices: Any, *, mean_and_max: bool, backend: _backend.Choice
) -> tuple[tf.Tensor, tf.Tensor]:
    """Also return the column of `indices` that gave each max: [Q, F], -1 in a row of only padding.

    For the mean alone that array is [Q, 0]. It is int32 or int64.
    """
    weights, features, indices = _arguments.neighbourhoods(weights, features, indices, is_square=False)
    rows, width = indices.shape[0] or weights.shape[0], features.shape[1]
    accumulate = _compiled.accumulate_knn if _backend.runs_compiled(backend) else _twins.accumulate_knn
    out, max_columns = accumulate(
        _arguments.widen(weights), _arguments.widen(features), indices, mean_and_max
    )
    out.set_shape([rows, 2 * width if mean_and_max and width else width])
    max_columns.set_shape([rows, width if mean_and_max else 0])
    return tf.cast(out, features.dtype), max_columns
