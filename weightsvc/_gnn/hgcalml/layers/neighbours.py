"""Layers that find, prune and read the neighbours of each hit."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import keras
import tensorflow as tf

from weightsvc import ops
from weightsvc._frameworks.keras.event_batches import Meaning, indices_into, same_as
from weightsvc._gnn.hgcalml.layers.base import REQUIRED, HgcalmlLayer
from weightsvc._gnn.layers.message_passing import distance_weights
from weightsvc.ops._indices import as_int64, padded_with_first_column, with_leading_zero_column


class KNN(HgcalmlLayer):
    """Returns the indices and the squared distances of each hit itself and of its K nearest neighbours.

    With `use_approximate_knn`, the original is still exact on a CPU, but pads with the hit's own index and
    uses the radius only to size its bins. This layer does the same on any device.
    """

    SETTINGS: ClassVar = {"K": REQUIRED, "radius": -1.0, "use_approximate_knn": False}
    IGNORED_SETTINGS = ("min_bins",)

    @classmethod
    def unsupported(cls, settings: Mapping[str, Any]) -> list[str]:
        # A radius of "dynamic" is learned, which we can ignore only where the radius limits nothing.
        if settings["use_approximate_knn"] or isinstance(settings["radius"], int | float):
            return []
        return ["radius"]

    def apply(self, coords: Any, row_splits: Any) -> Any:
        if not self.use_approximate_knn:
            radius = float(self.radius) if self.radius > 0 else None
            return ops.select_knn(coords, self.K + 1, row_splits, max_radius=radius)
        indices, distsq = ops.select_knn(coords, self.K + 1, row_splits)
        return padded_with_first_column(indices), distsq

    def meaning_of_output(self, number: int, inputs: list[Any], outputs: list[Any]) -> Meaning:
        return indices_into(outputs[0])


class RecalcDistances(HgcalmlLayer):
    """Returns the squared distances to the given neighbours, in other coordinates."""

    def apply(self, coords: Any, indices: Any) -> Any:
        return _distsq(coords, coords, indices)


class SortAndSelectNeighbours(HgcalmlLayer):
    """Sorts the neighbours by distance, and keeps K columns. Those beyond `radius` become padding."""

    SETTINGS: ClassVar = {"K": REQUIRED, "radius": -1.0}
    IGNORED_SETTINGS = ("sort",)

    def apply(self, distsq: Any, indices: Any) -> Any:
        dtype = indices.dtype
        indices = as_int64(indices)
        # The hit itself stays first, and padding goes last.
        keys = tf.where(indices < 0, tf.constant(math.inf, distsq.dtype), distsq)[:, 1:]
        # Among equals, top_k puts the lower index first.
        order_of_others = as_int64(tf.math.top_k(-keys, tf.shape(keys)[1]).indices) + 1
        order = tf.ensure_shape(with_leading_zero_column(order_of_others), indices.shape)
        if self.K > 0:
            order = order[:, : self.K]
        distsq = tf.gather(distsq, order, batch_dims=1)
        indices = tf.gather(indices, order, batch_dims=1)
        if self.radius > 0:
            # As in the original, the radius is not squared.
            is_far = distsq > self.radius
            distsq = tf.where(is_far, tf.zeros_like(distsq), distsq)
            indices = tf.where(is_far, as_int64(-1), indices)
        return distsq, tf.cast(indices, dtype)

    def meaning_of_output(self, number: int, inputs: list[Any], outputs: list[Any]) -> Meaning:
        return same_as(inputs[1])


class EdgeCreator(HgcalmlLayer):
    """Returns each hit's features minus those of each neighbour. The features of padding count as -1."""

    SETTINGS: ClassVar = {"addself": False}

    def apply(self, indices: Any, features: Any) -> Any:
        if not self.addself:
            indices = as_int64(indices)[:, 1:]
        return features[:, None] - ops.gather_knn(features, indices, fill=-1)


class EdgeSelector(HgcalmlLayer):
    """Turns the neighbours whose edge scores below the threshold into padding."""

    SETTINGS: ClassVar = {"threshold": 0.5}

    def apply(self, score: Any, indices: Any) -> Any:
        wide = as_int64(indices)
        others = tf.where(score[:, :, 0] < self.threshold, as_int64(-1), wide[:, 1:])
        return tf.cast(tf.concat([wide[:, :1], others], 1), indices.dtype)

    def meaning_of_output(self, number: int, inputs: list[Any], outputs: list[Any]) -> Meaning:
        return same_as(inputs[1])


class GroupScoreFromEdgeScores(HgcalmlLayer):
    """Returns the sum of the scores of a hit's edges, divided by their number plus one."""

    def apply(self, score: Any, indices: Any) -> Any:
        is_kept = tf.cast(as_int64(indices)[:, 1:, None] >= 0, score.dtype)
        return tf.reduce_sum(is_kept * score, 1) / (tf.reduce_sum(is_kept, 1) + 1)


class AccumulateNeighbours(HgcalmlLayer):
    """Reduces the features of each hit's neighbours, without weights, in the ways that `mode` names."""

    SETTINGS: ClassVar = {"mode": "meanmax"}
    # The reductions that each mode concatenates. "mean_over_k" counts padding as zeros, and "mean" skips it.
    _PARTS: ClassVar[Mapping[str, tuple[str, ...]]] = {
        **{part: (part,) for part in ("sum", "mean", "min", "max")},
        "meanmax": ("mean", "max"),
        "minmeanmax": ("min", "mean", "max"),
        "gnlike": ("mean_over_k", "max"),
    }

    @classmethod
    def unsupported(cls, settings: Mapping[str, Any]) -> list[str]:
        return [] if str(settings["mode"]) in cls._PARTS else ["mode"]

    def apply(self, features: Any, indices: Any) -> Any:
        wanted = self._PARTS[self.mode]
        weights = tf.cast(as_int64(indices) >= 0, features.dtype)
        mean_over_k, highest = tf.split(ops.accumulate_knn(weights, features, indices), 2, 1)
        total = mean_over_k * tf.cast(tf.shape(weights)[1], features.dtype)
        mean = tf.math.divide_no_nan(total, tf.reduce_sum(weights, 1, keepdims=True))
        parts = {"mean_over_k": mean_over_k, "max": highest, "sum": total, "mean": mean}
        if "min" in wanted:
            _, highest_negated = tf.split(ops.accumulate_knn(-weights, features, indices), 2, 1)
            parts["min"] = -highest_negated
        return tf.concat([parts[part] for part in wanted], 1)


class MultiAttentionGravNetAdd(HgcalmlLayer):
    """Averages the neighbours' `passed` features once for each attention kernel.

    Each kernel learns a point beside the hit, and weighs the neighbours by their distance from that point.
    """

    SETTINGS: ClassVar = {"n_attention_kernels": REQUIRED}

    def build(self, input_shape: Any) -> None:
        features_shape, coords_shape = input_shape[0], input_shape[2]
        self.shifts = [
            keras.layers.Dense(coords_shape[-1], "tanh", name=str(number), dtype=self.dtype_policy)
            for number in range(self.n_attention_kernels)
        ]
        for shift in self.shifts:
            shift.build(features_shape)

    def apply(self, features: Any, passed: Any, coords: Any, indices: Any) -> Any:
        means = []
        for shift in self.shifts:
            weights = distance_weights(_distsq(coords + shift(features), coords, indices))
            means.append(ops.accumulate_knn(weights, passed, indices, mean_and_max=False))
        return tf.concat(means, 1)


def _distsq(starts: Any, coords: Any, indices: Any) -> Any:
    """Return the squared distances from each of `starts` to its neighbours among `coords`.

    As in the original, padding counts as a neighbour whose coordinates are zero.
    """
    return tf.reduce_sum(tf.square(ops.gather_knn(coords, indices) - starts[:, None]), 2)
