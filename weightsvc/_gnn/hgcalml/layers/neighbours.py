"""Layers that find, prune and read the neighbours of each hit."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import keras
import tensorflow as tf

from weightsvc import ops
from weightsvc._frameworks.keras.integer_outputs import Meaning, indices_into, same_as
from weightsvc._gnn.hgcalml.layers.base import HgcalmlLayer
from weightsvc._gnn.layers.messages import weights_for
from weightsvc.ops._indices import after_a_column_of_zeros, padded_with_first_column, widened


class KNN(HgcalmlLayer):
    """The original's approximate search is exact on a CPU. There the radius only sets bins."""

    SETTINGS: ClassVar = {"K": ..., "radius": -1.0, "use_approximate_knn": False}
    IDLE_SETTINGS = ("min_bins",)

    @classmethod
    def unsupported(cls, settings: Mapping[str, Any]) -> list[str]:
        return (
            []
            if settings["use_approximate_knn"] or isinstance(settings["radius"], int | float)
            else ["radius"]
        )

    def apply(self, coords: Any, row_splits: Any) -> Any:
        if not self.use_approximate_knn:
            radius = float(self.radius) if self.radius > 0 else None
            return ops.select_knn(coords, self.K + 1, row_splits, max_radius=radius)
        indices, distsq = ops.select_knn(coords, self.K + 1, row_splits)
        return padded_with_first_column(indices), distsq

    def meaning_of_output(self, number: int, inputs: list[Any], outputs: list[Any]) -> Meaning:
        return indices_into(outputs[0])


class RecalcDistances(HgcalmlLayer):
    def apply(self, coords: Any, indices: Any) -> Any:
        return _distsq(coords, coords, indices)


class SortAndSelectNeighbours(HgcalmlLayer):
    SETTINGS: ClassVar = {"K": ..., "radius": -1.0}
    IDLE_SETTINGS = ("sort",)

    def apply(self, distsq: Any, indices: Any) -> Any:
        dtype, indices = indices.dtype, widened(indices)
        keys = tf.where(indices < 0, tf.constant(math.inf, distsq.dtype), distsq)[:, 1:]
        # Among equals, top_k puts the lower index first.
        order = after_a_column_of_zeros(widened(tf.math.top_k(-keys, tf.shape(keys)[1]).indices) + 1)
        order = tf.ensure_shape(order, indices.shape)[:, : self.K if self.K > 0 else None]
        distsq, indices = (tf.gather(values, order, batch_dims=1) for values in (distsq, indices))
        if self.radius > 0:
            # As in the original, the radius is not squared.
            is_far = distsq > self.radius
            distsq, indices = (
                tf.where(is_far, tf.zeros_like(distsq), distsq),
                tf.where(is_far, widened(-1), indices),
            )
        return distsq, tf.cast(indices, dtype)

    def meaning_of_output(self, number: int, inputs: list[Any], outputs: list[Any]) -> Meaning:
        return same_as(inputs[1])


class EdgeCreator(HgcalmlLayer):
    SETTINGS: ClassVar = {"addself": False}

    def apply(self, indices: Any, features: Any) -> Any:
        return features[:, None] - ops.gather_knn(
            features, indices if self.addself else widened(indices)[:, 1:], -1
        )


class EdgeSelector(HgcalmlLayer):
    SETTINGS: ClassVar = {"threshold": 0.5}

    def apply(self, score: Any, indices: Any) -> Any:
        wide = widened(indices)
        others = tf.where(score[:, :, 0] < self.threshold, widened(-1), wide[:, 1:])
        return tf.cast(tf.concat([wide[:, :1], others], 1), indices.dtype)

    def meaning_of_output(self, number: int, inputs: list[Any], outputs: list[Any]) -> Meaning:
        return same_as(inputs[1])


class GroupScoreFromEdgeScores(HgcalmlLayer):
    def apply(self, score: Any, indices: Any) -> Any:
        is_kept = tf.cast(widened(indices)[:, 1:, None] >= 0, score.dtype)
        return tf.reduce_sum(is_kept * score, 1) / (tf.reduce_sum(is_kept, 1) + 1)


class AccumulateNeighbours(HgcalmlLayer):
    SETTINGS: ClassVar = {"mode": "meanmax"}
    # What each mode joins. A "share" is the sum over K, padding included.
    _PARTS: ClassVar[Mapping[str, tuple[str, ...]]] = {
        **{part: (part,) for part in ("sum", "mean", "min", "max")},
        "meanmax": ("mean", "max"),
        "minmeanmax": ("min", "mean", "max"),
        "gnlike": ("share", "max"),
    }

    @classmethod
    def unsupported(cls, settings: Mapping[str, Any]) -> list[str]:
        return [] if str(settings["mode"]) in cls._PARTS else ["mode"]

    def apply(self, features: Any, indices: Any) -> Any:
        weights, wanted = tf.cast(widened(indices) >= 0, features.dtype), self._PARTS[self.mode]
        parts = dict(
            zip(("share", "max"), tf.split(ops.accumulate_knn(weights, features, indices), 2, 1), strict=True)
        )
        parts["sum"] = parts["share"] * tf.cast(tf.shape(weights)[1], features.dtype)
        parts["mean"] = tf.math.divide_no_nan(parts["sum"], tf.reduce_sum(weights, 1, keepdims=True))
        if "min" in wanted:
            parts["min"] = -tf.split(ops.accumulate_knn(-weights, features, indices), 2, 1)[1]
        return tf.concat([parts[part] for part in wanted], 1)


class MultiAttentionGravNetAdd(HgcalmlLayer):
    """Each kernel averages over the neighbours as they are seen from a learned point beside the hit."""

    SETTINGS: ClassVar = {"n_attention_kernels": ...}

    def build(self, input_shape: Any) -> None:
        self.shifts = [
            keras.layers.Dense(input_shape[2][-1], "tanh", name=str(number), dtype=self.dtype_policy)
            for number in range(self.n_attention_kernels)
        ]
        for shift in self.shifts:
            shift.build(input_shape[0])

    def apply(self, features: Any, passed: Any, coords: Any, indices: Any) -> Any:
        distances = (_distsq(coords + shift(features), coords, indices) for shift in self.shifts)
        means = [ops.accumulate_knn(weights_for(d), passed, indices, mean_and_max=False) for d in distances]
        return tf.concat(means, 1)


def _distsq(origins: Any, coords: Any, indices: Any) -> Any:
    """As in the original, padding lies at the origin of the coordinates."""
    return tf.reduce_sum(tf.square(ops.gather_knn(coords, indices) - origins[:, None]), 2)
