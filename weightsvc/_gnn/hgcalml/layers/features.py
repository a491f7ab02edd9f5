"""Layers that treat each hit by itself, or together with its event."""

from collections.abc import Mapping
from typing import Any, ClassVar

import tensorflow as tf

from weightsvc._frameworks.keras.event_batches import ROW_SPLITS, Meaning
from weightsvc._gnn.hgcalml.layers.base import REQUIRED, HgcalmlLayer
from weightsvc.ops import _arguments, _checks
from weightsvc.ops._indices import event_of_each, via_int64


class PassThrough(HgcalmlLayer):
    """Stands for a loss, a plot or a metric. It needs only its first input, and returns it."""

    def apply(self, first: Any, *others: Any) -> Any:
        return first


class StopGradient(HgcalmlLayer):
    def apply(self, x: Any, *others: Any) -> Any:
        return tf.stop_gradient(x) if x.dtype.is_floating else x


class CastRowSplits(HgcalmlLayer):
    """Turns the column of row splits that HGCalML's files hold into a vector of int32."""

    def apply(self, row_splits: Any) -> Any:
        if row_splits.dtype.is_integer:
            row_splits = _arguments.saturated_int64(row_splits)
        # A plain cast could wrap a large int64 around to a valid value.
        return tf.saturate_cast(row_splits[:, 0], tf.int32)

    def meaning_of_output(self, number: int, inputs: list[Any], outputs: list[Any]) -> Meaning:
        return ROW_SPLITS


class SelectFeatures(HgcalmlLayer):
    SETTINGS: ClassVar = {"index_left": REQUIRED, "index_right": REQUIRED}

    def apply(self, x: Any) -> Any:
        return via_int64(lambda values: values[..., self.index_left : self.index_right], x)


class RemoveSelfRef(HgcalmlLayer):
    """Drops the first column of neighbours, which is the hit itself."""

    def apply(self, x: Any) -> Any:
        return via_int64(lambda values: values[:, 1:], x)


class Slice(HgcalmlLayer):
    """Keras 2's SlicingOpLambda. An item of `index` is an integer, None, "..." or [start, stop, step]."""

    SETTINGS: ClassVar = {"index": REQUIRED}

    def apply(self, x: Any) -> Any:
        index: list[Any] = []
        for item in self.index:
            if isinstance(item, list):
                index.append(slice(*item))
            elif item == "...":
                index.append(Ellipsis)
            else:
                index.append(item)
        return via_int64(lambda values: values[tuple(index)], x)


class ScalarMultiply(HgcalmlLayer):
    SETTINGS: ClassVar = {"factor": REQUIRED}

    def apply(self, x: Any) -> Any:
        return x * self.factor


class ElementScaling(HgcalmlLayer):
    """Multiplies each feature by a learned factor."""

    def build(self, input_shape: Any) -> None:
        shape = (*[1] * (len(input_shape) - 1), input_shape[-1])
        self.scales = self.add_weight(name="scales", shape=shape, initializer="ones")

    def apply(self, x: Any) -> Any:
        return x * self.scales


class ProcessFeatures(HgcalmlLayer):
    """Mirrors one end cap of the detector onto the other, and standardises the ten features of a hit."""

    SETTINGS: ClassVar = {"newformat": True}
    # Each feature's mean and standard deviation. Trained weights depend on them.
    _SCALES: ClassVar[Mapping[str, tuple[float, float]]] = {
        "energy": (0.0395022651, 0.16587503),
        "eta": (2.46088736, 0.36627547),
        "is_track": (0, 1),
        "theta": (1.56797723, 1.39035478),
        "r": (354.114793, 22.55941696),
        "x": (0, 50),
        "y": (0, 50),
        "z": (347.267313, 21.75297722),
        "time": (-0.373342582, 1.89301789),
        "hit_radius": (0.761663214, 0.14808707),
    }

    @classmethod
    def unsupported(cls, settings: Mapping[str, Any]) -> list[str]:
        return [] if settings["newformat"] else ["newformat"]

    def apply(self, x: Any) -> Any:
        hit = dict(zip(self._SCALES, tf.unstack(x, len(self._SCALES), axis=1), strict=True))
        hit["eta"], hit["z"] = tf.abs(hit["eta"]), tf.abs(hit["z"])
        hit["theta"] = 2 * tf.atan(tf.exp(-hit["eta"]))
        mean, deviation = tf.unstack(tf.constant(list(self._SCALES.values()), x.dtype), axis=1)
        return (tf.stack(list(hit.values()), 1) - mean) / deviation


class GooeyBatchNorm(HgcalmlLayer):
    """A batch normalisation with no learned scale or offset. At inference it uses its stored statistics."""

    SETTINGS: ClassVar = {"epsilon": 1e-4, "variance_only": False}
    IGNORED_SETTINGS = (
        *("viscosity", "max_viscosity", "fluidity_decay", "soften_update"),
        *("soft_mean", "soft_mean_hardness", "soft_mean_turn_on"),
    )

    def build(self, input_shape: Any) -> None:
        shape = (1, *input_shape[1:])
        self.mean = self.add_weight(name="mean", shape=shape, initializer="zeros", trainable=False)
        # In spite of its name, it holds a standard deviation.
        self.variance = self.add_weight(name="variance", shape=shape, initializer="ones", trainable=False)
        self.viscosity = self.add_weight(name="viscosity", shape=(), initializer="ones", trainable=False)

    def apply(self, x: Any) -> Any:
        scaled = tf.math.divide_no_nan(x - self.mean, self.variance + self.epsilon)
        return scaled + self.mean if self.variance_only else scaled


class CreateTruthSpectatorWeights(HgcalmlLayer):
    """Gives a hit the weight `1 - minimum` if its spectator value lies above the threshold, and else 0."""

    SETTINGS: ClassVar = {"threshold": REQUIRED, "minimum": REQUIRED, "active": REQUIRED}

    def apply(self, spectator: Any, truth_index: Any) -> Any:
        if not self.active:
            return tf.identity(spectator)
        return tf.cast(spectator > self.threshold, spectator.dtype) * (1 - self.minimum)


class RaggedGlobalExchange(HgcalmlLayer):
    """Puts the mean, the min and the max of its event's features before those of each hit."""

    def apply(self, x: Any, row_splits: Any) -> Any:
        row_splits = _arguments.row_splits(row_splits, x)
        with tf.control_dependencies([_checks.require_row_splits(row_splits, x)]):
            events = event_of_each(x, row_splits)
        reductions = (
            tf.math.unsorted_segment_mean,
            tf.math.unsorted_segment_min,
            tf.math.unsorted_segment_max,
        )
        summaries = tf.concat([reduce(x, events, tf.size(row_splits) - 1) for reduce in reductions], 1)
        return tf.concat([tf.gather(summaries, events), x], 1)
