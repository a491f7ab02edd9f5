"""gather_knn."""

from typing import Any

import tensorflow as tf

from weightsvc.ops import _arguments, _checks, _dense, _indices, _ragged


@_arguments.unconverted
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
            _ragged.rows_of(features, "features"), _ragged.indices_into(features, indices), fill
        )
        return indices.with_values(rows)
    features = _arguments.dense(features, "features")
    if _dense.is_batch(features):
        points = _dense.Batch(features, "features")
        queries, indices = points.neighbourhoods(indices)
        return queries.batch_of(gather_knn(points.rows(), indices, fill))
    features = _arguments.numbers(features, "features", [None, None])
    indices = _indices.widened(_arguments.integers(indices, "indices", [None, None]))
    fill = _arguments.numbers(fill, "fill", [], features.dtype)
    if fill.dtype.is_floating and features.dtype.is_integer:
        _arguments.refuse("fill must be an integer like features")

    def gather(table: tf.Tensor) -> tf.Tensor:
        valid = _checks.require_indices(indices, table)
        rows = tf.where(valid, tf.maximum(indices, -1) + 1, 0)
        filler = tf.cast(fill, table.dtype)
        filler = _checks.nan_unless(valid, filler) if table.dtype.is_floating else filler
        padded = tf.concat([tf.fill([1, tf.shape(table)[1]], filler), table], 0)
        # Its gradient is dense. That of tf.gather is not, and makes TensorFlow warn.
        return tf.gather_nd(tf.ensure_shape(padded, [None, table.shape[1]]), rows[:, :, None])

    return _indices.on_device(gather, features)
