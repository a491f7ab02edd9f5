"""The ops that group the hits of a detector, which are its points, into objects.

Object condensation (Kieseler 2020) trains a network with `condensation_loss`, and collects the objects from
its outputs with `condense`. `local_group` is not public: it is the op behind HGCalML's NeighbourGroups.
"""

from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from weightsvc.ops import _arguments, _backend, _checks, _compiled, _twins
from weightsvc.ops._indices import event_of_each


@_arguments.without_autograph
def condense(
    coords: Any,
    beta: Any,
    row_splits: Any = None,
    *,
    radius: float | tf.Tensor,
    min_beta: float | tf.Tensor,
    scale: Any = None,
    backend: _backend.Choice = None,
) -> tf.Tensor:
    """Cluster hits around those of the highest beta, as object condensation does at inference.

    In each event, the free hit of the highest beta becomes a centre, and takes every free hit within
    `radius` of it. That repeats while a free hit has a beta above `min_beta`. The lower index wins a tie.

    Args:
        coords: Finite floats, [V, D].
        beta: Finite floats, [V] or [V, 1].
        row_splits: Where each event starts, and then V. By default all hits are one event.
        radius: It is not squared, and is inclusive.
        min_beta: It is exclusive.
        scale: Floats from 0 up, [V] or [V, 1]. A centre reaches as far as `radius` times its scale.
        backend: "tensorflow" to use stock ops only.

    Returns:
        For each hit the index of its centre, or -1: int32, [V].

    Raises:
        tf.errors.InvalidArgumentError: An argument is bad. Under XLA, bad values give -2 throughout instead.
    """
    coords = _arguments.at_least_float32(_arguments.coordinates(coords))
    beta = _arguments.for_each_point(beta, "beta", coords)
    scale = tf.ones_like(beta) if scale is None else _arguments.for_each_point(scale, "scale", coords)
    splits = _arguments.row_splits(row_splits, coords)
    radius = _arguments.number(radius, "radius")
    min_beta = _arguments.number(min_beta, "min_beta")
    kernels = _compiled if _backend.runs_compiled(backend, on_host=True) else _twins
    centres = kernels.condense(coords, beta, scale, splits, radius, min_beta)
    centres.set_shape(coords.shape[:1])
    return centres


@_arguments.without_autograph
def condensation_loss(
    coords: Any,
    beta: Any,
    objects: Any,
    row_splits: Any = None,
    *,
    q_min: float | tf.Tensor = 0.1,
    noise_weight: float | tf.Tensor = 1.0,
    backend: _backend.Choice = None,
) -> tuple[tf.Tensor, tf.Tensor]:
    """Return the two losses of object condensation (Kieseler 2020), with no array of hits by objects.

    A hit's charge is `q = atanh(beta)**2 + q_min`, and an object's centre is its hit of the highest beta, the
    lower index among equals. With `r` the distance between a hit and a centre, and 0 for a mean over nothing:

    - `L_V` is the mean over hits of the sum over centres of `q_hit * q_centre` times `r**2` for the hit's own
      object, and times `max(0, 1 - r)` for any other.
    - `L_beta` is the mean of `1 - beta` over centres, plus `noise_weight` times the mean beta of the noise.

    Args:
        coords: Finite floats, [V, D].
        beta: Floats from 0 to 1, [V] or [V, 1]. A saturated sigmoid's 1 gets the charge of the float below
            it.
        objects: Integers, [V] or [V, 1]: each hit's object, by any number within its event. Negative is
            noise.
        row_splits: Where each event starts, and then V. By default all hits are one event.
        q_min: The charge of a hit whose beta is 0.
        noise_weight: The factor of the noise's mean beta in `L_beta`.
        backend: "tensorflow" to use stock ops only.

    Returns:
        `L_V` and `L_beta`, each [events], in float64 if `coords` is and otherwise in float32. There are
        gradients with respect to `coords` and `beta`.

    Raises:
        tf.errors.InvalidArgumentError: An argument is bad. Under XLA, bad values give NaN instead.
    """
    coords = _arguments.at_least_float32(_arguments.coordinates(coords))
    beta = _arguments.for_each_point(beta, "beta", coords)
    objects = _arguments.integers(_arguments.as_vector(objects), "objects", coords.shape[:1])
    splits = _arguments.row_splits(row_splits, coords)
    q_min = _arguments.number(q_min, "q_min")
    noise_weight = _arguments.number(noise_weight, "noise_weight")
    kernels = _compiled if _backend.runs_compiled(backend) else _twins

    valid = _require_loss_inputs(coords, beta, objects, splits, q_min, noise_weight)
    with tf.control_dependencies([valid]):
        coords, beta, objects, splits = map(tf.identity, (coords, beta, objects, splits))
    hits = _Hits(beta, objects, splits)
    below_one = 1 - np.finfo(beta.dtype.as_numpy_dtype).epsneg
    charges = tf.square(tf.atanh(tf.minimum(beta, below_one))) + tf.cast(q_min, beta.dtype)

    centres = tf.gather(coords, hits.centre_of_object)
    centre_charges = tf.where(hits.is_real_object, tf.gather(charges, hits.centre_of_object), 0)
    distsq = tf.reduce_sum(tf.square(coords - tf.gather(centres, hits.objects)), 1)
    attraction = tf.gather(centre_charges, hits.objects) * distsq

    # Only the repulsion takes every pair of a hit and an object, so only it has a kernel. The unused
    # entries at the end of the arrays over objects form one more event, which has no hits.
    hit_splits = tf.concat([splits, splits[-1:]], 0)
    object_splits = tf.concat([hits.object_splits, splits[-1:]], 0)
    repulsion = kernels.repulsion(
        coords, hits.objects, hit_splits, centres, hits.rows, object_splits, centre_charges
    )

    potential_loss = hits.mean(charges * (attraction + repulsion), tf.ones_like(hits.is_noise))
    beta_loss = hits.mean(1 - beta, hits.is_centre) + noise_weight * hits.mean(beta, hits.is_noise)
    return (
        _checks.nan_unless(valid, tf.cast(potential_loss, coords.dtype)),
        _checks.nan_unless(valid, tf.cast(beta_loss, coords.dtype)),
    )


def _require_loss_inputs(
    coords: tf.Tensor,
    beta: tf.Tensor,
    objects: tf.Tensor,
    row_splits: tf.Tensor,
    q_min: tf.Tensor,
    noise_weight: tf.Tensor,
) -> tf.Tensor:
    return (
        _checks.require_coordinates(coords)
        & _checks.require_rows(beta, "beta", coords)
        & _checks.require(tf.reduce_all((beta >= 0) & (beta <= 1)), "beta must lie from 0 to 1")
        & _checks.require_rows(objects, "objects", coords)
        & _checks.require_row_splits(row_splits, coords)
        & _checks.require(tf.math.is_finite(q_min) & (q_min >= 0), "q_min must be finite and at least 0")
        & _checks.require_finite(noise_weight, "noise_weight")
    )


class _Hits:
    """Which object each hit belongs to, and which hit is each object's centre.

    Objects are numbered through the batch, and an event's noise counts as one that is not real. Arrays over
    objects have as many entries as there are hits, so that XLA knows their shape. The last ones are unused.
    """

    def __init__(self, beta: tf.Tensor, objects: tf.Tensor, row_splits: tf.Tensor) -> None:
        beta = tf.stop_gradient(beta)
        count = tf.size(beta)
        self._events = event_of_each(beta, row_splits)
        self._event_count = tf.size(row_splits) - 1
        self.rows = tf.range(count)
        self.is_noise = objects < 0

        # The user's numbers may be huge, so they are made smaller than `count` before the event is added.
        small_numbers = tf.unique(tf.maximum(objects, -1), tf.int64).idx
        # tf.unique numbers values as they first appear, so an event's objects follow each other.
        self.objects = tf.unique(self._events * tf.cast(count, tf.int64) + small_numbers).idx

        highest_beta = tf.gather(tf.math.unsorted_segment_max(beta, self.objects, count), self.objects)
        candidates = tf.where(tf.equal(beta, highest_beta), self.rows, count)
        centres = tf.math.unsorted_segment_min(candidates, self.objects, count)
        self.centre_of_object = tf.minimum(centres, count - 1)
        self.is_real_object = (centres < count) & ~tf.gather(self.is_noise, self.centre_of_object)

        # One hit is the highest of each object, so counting these hits counts the objects.
        is_highest = tf.equal(tf.gather(centres, self.objects), self.rows)
        self.is_centre = is_highest & ~self.is_noise
        objects_before = tf.pad(tf.cumsum(tf.cast(is_highest, tf.int64)), [[1, 0]])
        self.object_splits = tf.gather(objects_before, row_splits)

    def mean(self, values: tf.Tensor, among: tf.Tensor) -> tf.Tensor:
        """Return each event's mean over the hits for which `among` is true, or 0 if there are none."""
        return self._sum(tf.where(among, values, 0)) / tf.maximum(self._sum(among), 1)

    def _sum(self, values: tf.Tensor) -> tf.Tensor:
        # float32 would lose half its digits in a sum over 100,000 hits.
        return tf.math.unsorted_segment_sum(tf.cast(values, tf.float64), self._events, self._event_count)


class Groups(NamedTuple):
    """The result of `local_group`."""

    # [V, K]: each hit itself, then the hits that it took as a seed, then -1.
    members: tf.Tensor
    # [groups]: the seed of each group, in the order of visiting.
    seeds: tf.Tensor
    # [V]: the number of each hit's group.
    groups: tf.Tensor
    # Where each event's groups start, and then their number.
    row_splits: tf.Tensor


@_arguments.without_autograph
def local_group(
    score: Any, indices: Any, row_splits: Any, threshold: Any, *, backend: _backend.Choice = None
) -> Groups:
    """Group each hit with its free neighbours, visiting the hits of each event by falling score.

    A hit that is still free seeds the next group. If its score reaches `threshold`, it takes the free hits
    in its row of `indices`, which starts with the hit itself. Among equal scores, the lower index is first.
    """
    score = _arguments.at_least_float32(_arguments.floats(_arguments.as_vector(score), "score", [None]))
    indices = _arguments.integers(indices, "indices", [score.shape[0], None])
    splits = _arguments.row_splits(row_splits, score)
    threshold = tf.cast(_arguments.number(threshold, "threshold"), score.dtype)
    if indices.dtype != tf.int32:
        # A plain cast could wrap a large int64 around to a valid index.
        indices = tf.saturate_cast(indices, tf.int32)
    kernels = _compiled if _backend.runs_compiled(backend, on_host=True) else _twins
    members, seeds, groups, group_splits = kernels.local_group(score, indices, splits, threshold)
    members.set_shape(indices.shape)
    return Groups(members, seeds[: group_splits[-1]], groups, group_splits)
