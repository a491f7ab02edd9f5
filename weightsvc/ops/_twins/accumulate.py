"""accumulate_knn and its transpose, push_knn, one column of neighbours at a time."""

import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from weightsvc.ops._checks import nan_unless, require, require_indices, require_rows
from weightsvc.ops._indices import as_int64
from weightsvc.ops._twins.common import columns_of, fold, with_spare_row

_Pair = tuple[tf.Tensor, tf.Tensor]


def accumulate_knn(weights: tf.Tensor, features: tf.Tensor, indices: tf.Tensor, mean_and_max: bool) -> _Pair:
    def forward(
        weights: tf.Tensor, features: tf.Tensor, indices: tf.Tensor
    ) -> tuple[_Pair, Callable[..., Any]]:
        valid = _check(weights, features, indices)
        with tf.control_dependencies([valid]):
            edges = _Edges(tf.stop_gradient(weights), tf.stop_gradient(features), indices)
            out, max_columns = edges.mean_and_max() if mean_and_max else edges.mean()

        def backward(grad_out: tf.Tensor, _: None) -> list[tf.Tensor | None]:
            edges = _Edges(weights, features, indices)
            grads = edges.gradients(grad_out, max_columns if mean_and_max else None)
            return [*(nan_unless(valid, grad) for grad in grads), None]

        return (nan_unless(valid, out), max_columns), backward

    out, max_columns = tf.custom_gradient(forward)(weights, features, as_int64(indices))
    return out, max_columns


def push_knn(weights: tf.Tensor, features: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
    def forward(
        weights: tf.Tensor, features: tf.Tensor, indices: tf.Tensor
    ) -> tuple[tf.Tensor, Callable[..., Any]]:
        valid = _check(weights, features, indices) & require_rows(indices, "indices", features)
        with tf.control_dependencies([valid]):
            out = _Edges(tf.stop_gradient(weights), tf.stop_gradient(features), indices).pushed()

        def backward(grad_out: tf.Tensor) -> list[tf.Tensor | None]:
            # The mean is the transpose of pushing, divided by K. So it gives the gradients.
            edges = _Edges(weights, tf.convert_to_tensor(grad_out), indices)
            grad_weights, _ = edges.gradients(features, None)
            grad_features, _ = edges.mean()
            grads = grad_weights, grad_features
            return [*(nan_unless(valid, grad * edges.divisor) for grad in grads), None]

        return nan_unless(valid, out), backward

    return tf.custom_gradient(forward)(weights, features, as_int64(indices))


def _check(weights: tf.Tensor, features: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
    shape = tf.shape(weights)
    is_alike = tf.reduce_all(tf.equal(shape, tf.shape(indices)))
    return require_indices(indices, features) & require(
        is_alike, "weights must have the shape of indices, but has shape", shape
    )


class _Edges:
    """The inputs of one call, by column. Padding has weight zero and leads to a spare row of zeros."""

    def __init__(self, weights: tf.Tensor, features: tf.Tensor, indices: tf.Tensor) -> None:
        self.rows, self.k = tf.unstack(tf.shape(indices))
        self.points = tf.shape(features)[0]
        self.zero = tf.zeros((), features.dtype)
        self.zeros = tf.ensure_shape(
            tf.zeros([self.rows, tf.shape(features)[1]], features.dtype),
            [indices.shape[0], features.shape[1]],
        )
        self.divisor = tf.cast(tf.maximum(self.k, 1), features.dtype)
        spare_row = tf.cast(self.points, indices.dtype)
        self.present = columns_of(indices >= 0)
        self.neighbours = columns_of(tf.where(indices >= 0, tf.minimum(indices, spare_row), spare_row))
        self.weights = columns_of(tf.where(indices >= 0, weights, self.zero))
        self.features = with_spare_row(features)

    def mean(self) -> _Pair:
        """Return the means, and an empty matrix in place of the columns of the maxima."""
        total = fold(self.k, lambda column, total: total + self._products(column), self.zeros)
        return total / self.divisor, tf.zeros([self.rows, 0], tf.int64)

    def mean_and_max(self) -> _Pair:
        """Return the means beside the maxima, and the column that gave each maximum."""

        def add_column(column: tf.Tensor, state: tuple[tf.Tensor, ...]) -> tuple[tf.Tensor, ...]:
            total, maxima, winners = state
            products = self._products(column)
            wins = self.present[column] & ((products >= maxima) | tf.math.is_nan(products))
            return (
                total + products,
                tf.where(wins, products, maxima),
                tf.where(wins, as_int64(column), winners),
            )

        initial = (self.zeros, self.zeros - math.inf, as_int64(self.zeros) - 1)
        total, maxima, winners = fold(self.k, add_column, initial)
        return tf.concat([total / self.divisor, tf.where(winners < 0, self.zero, maxima)], 1), winners

    def pushed(self) -> tf.Tensor:
        """Return the result of push_knn."""

        def add_column(column: tf.Tensor, total: tf.Tensor) -> tf.Tensor:
            shares, neighbours = self.weights[column] * self.features[:-1], self.neighbours[column, :, 0]
            return total + tf.math.unsorted_segment_sum(shares, neighbours, self.points + 1)

        return fold(self.k, add_column, tf.zeros_like(self.features))[:-1]

    def gradients(self, grad_out: tf.Tensor, max_columns: tf.Tensor | None) -> _Pair:
        """Return the gradients of the weights and of the features."""
        if max_columns is None:
            grad_mean, grad_max = grad_out, None
        else:
            grad_mean, grad_max = tf.split(grad_out, 2, axis=1)
        grad_mean /= self.divisor

        def add_column(column: tf.Tensor, grads: _Pair) -> _Pair:
            grad_weights, grad_features = grads
            grad_products = grad_mean
            if max_columns is not None:
                grad_products += tf.where(tf.equal(max_columns, as_int64(column)), grad_max, self.zero)
            grad_products = tf.where(self.present[column], grad_products, self.zero)
            grad_column = tf.reduce_sum(grad_products * self._neighbour_features(column), 1, keepdims=True)
            shares, neighbours = grad_products * self.weights[column], self.neighbours[column, :, 0]
            return (
                tf.tensor_scatter_nd_update(grad_weights, [[column]], with_spare_row(grad_column)[None]),
                grad_features + tf.math.unsorted_segment_sum(shares, neighbours, self.points + 1),
            )

        # The weights' gradient has a spare column and row, as nothing can be scattered into an empty array.
        initial = (tf.zeros([self.k + 1, self.rows + 1, 1], self.zero.dtype), tf.zeros_like(self.features))
        grad_weights, grad_features = fold(self.k, add_column, initial)
        return tf.transpose(grad_weights[:-1, :-1, 0]), grad_features[:-1]

    def _neighbour_features(self, column: tf.Tensor) -> tf.Tensor:
        return tf.gather(self.features, self.neighbours[column, :, 0])

    def _products(self, column: tf.Tensor) -> tf.Tensor:
        return self.weights[column] * self._neighbour_features(column)
