"""Layers that go on with fewer hits, and bring the results back to all of them.

NeighbourGroups and NoiseFilter choose hits, and SelectFromIndices takes their rows. The first two also return
a step back, which MultiBackScatterOrGather follows. A step is either a pair of the former number of hits and
the indices of the chosen ones, to scatter by, or the number of each former hit's group, to gather by.
"""

from collections.abc import Mapping
from typing import Any, ClassVar

import keras
import tensorflow as tf

from weightsvc._frameworks.keras.event_batches import COUNT, ROW_SPLITS, Meaning, indices_into, same_as
from weightsvc._gnn.hgcalml.layers.base import REQUIRED, HgcalmlLayer
from weightsvc.ops import _arguments, _checks
from weightsvc.ops._condensation import local_group


class NeighbourGroups(HgcalmlLayer):
    """Groups hits around those of the highest score, as `local_group` does.

    Returns the members of each hit's group, the seeds, the step back, and the row splits of the seeds.
    """

    SETTINGS: ClassVar = {"return_backscatter": True}
    # The threshold in the config is only where training began.
    IGNORED_SETTINGS = (
        "threshold",
        "initial_threshold",
        "purity_min_target",
        "efficiency_min_target",
        "thresh_viscosity",
    )

    def build(self, input_shape: Any) -> None:
        half = keras.initializers.Constant(0.5)
        self.threshold = self.add_weight(name="threshold", shape=(), initializer=half, trainable=False)

    def apply(self, score: Any, indices: Any, row_splits: Any) -> Any:
        threshold = tf.convert_to_tensor(self.threshold.value)
        found = local_group(tf.clip_by_value(score, 0, 1), indices, row_splits, threshold)
        seeds = found.seeds[:, None]
        back = [tf.shape(score)[0], seeds] if self.return_backscatter else found.groups[:, None]
        return found.members, seeds, back, found.row_splits

    def meaning_of_output(self, number: int, inputs: list[Any], outputs: list[Any]) -> Meaning:
        of_hits, of_groups = indices_into(outputs[0]), indices_into(outputs[1])
        back = [COUNT, of_hits] if self.return_backscatter else [of_groups]
        return [of_hits, of_hits, *back, ROW_SPLITS][number]


class NoiseFilter(HgcalmlLayer):
    """Returns the indices of the hits that score above the threshold, their row splits, and the step back."""

    SETTINGS: ClassVar = {"threshold": REQUIRED, "return_backscatter": REQUIRED}

    @classmethod
    def unsupported(cls, settings: Mapping[str, Any]) -> list[str]:
        return [] if settings["return_backscatter"] else ["return_backscatter"]

    def apply(self, score: Any, row_splits: Any) -> Any:
        row_splits = _arguments.row_splits(row_splits, score)
        with tf.control_dependencies([_checks.require_row_splits(row_splits, score)]):
            is_kept = score[:, 0] > self.threshold
        kept = tf.cast(tf.where(is_kept), tf.int32)
        kept_before = tf.pad(tf.cumsum(tf.cast(is_kept, tf.int32)), [[1, 0]])
        return kept, tf.gather(kept_before, row_splits), [tf.shape(score)[0], tf.identity(kept)]

    def meaning_of_output(self, number: int, inputs: list[Any], outputs: list[Any]) -> Meaning:
        of_hits = indices_into(inputs[0])
        return [of_hits, ROW_SPLITS, COUNT, of_hits][number]


class SelectFromIndices(HgcalmlLayer):
    """Takes the rows that its first input lists from each of its other inputs."""

    def apply(self, selection: Any, *values: Any) -> Any:
        selected = [tf.gather(x, selection[:, 0]) for x in values]
        return selected[0] if len(selected) == 1 else selected

    def meaning_of_output(self, number: int, inputs: list[Any], outputs: list[Any]) -> Meaning:
        return same_as(inputs[number + 1])


class MultiBackScatterOrGather(HgcalmlLayer):
    """Follows the steps back, the last first. Hits that a step has dropped get `default`."""

    SETTINGS: ClassVar = {"default": 0.0}

    def apply(self, x: Any, steps: Any) -> Any:
        for step in reversed(steps):
            if isinstance(step, list | tuple):
                hit_count, selection = step
                x = self._scattered(x, hit_count, selection)
            else:
                x = tf.gather(x, step[:, 0])
        return x

    def _scattered(self, x: Any, hit_count: Any, selection: Any) -> Any:
        defaults = tf.fill(tf.concat([[hit_count], tf.shape(x)[1:]], 0), tf.cast(self.default, x.dtype))
        return tf.ensure_shape(tf.tensor_scatter_nd_update(defaults, selection, x), [None, *x.shape[1:]])
