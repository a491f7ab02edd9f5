"""The twins of `condense`, of the repulsion within `condensation_loss`, and of `local_group`."""

import math
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from weightsvc.ops._checks import (
    require,
    require_coordinates,
    require_finite,
    require_indices,
    require_row_splits,
    require_rows,
)
from weightsvc.ops._indices import event_of_each
from weightsvc.ops._twins.common import fold, with_spare_row

# What `condense` returns for bad input under XLA, since integers have no NaN.
_INVALID = -2

_Tensors = tuple[tf.Tensor, ...]


def condense(
    coords: tf.Tensor,
    beta: tf.Tensor,
    scale: tf.Tensor,
    row_splits: tf.Tensor,
    radius: tf.Tensor,
    min_beta: tf.Tensor,
) -> tf.Tensor:
    """Find one centre at a time, and compare it with every hit."""
    coords, beta, scale = map(tf.stop_gradient, (coords, beta, scale))
    valid = (
        require_coordinates(coords)
        & require_rows(beta, "beta", coords)
        & require_finite(beta, "beta")
        & require_rows(scale, "scale", coords)
        & require(
            tf.reduce_all(tf.math.is_finite(scale) & (scale >= 0)), "scale must be finite and at least 0"
        )
        & require_row_splits(row_splits, coords)
        & require(radius >= 0, "radius must be at least 0, but is", radius)
        & require(~tf.math.is_nan(min_beta), "min_beta must be a number, but is nan")
    )
    with tf.control_dependencies([valid]):
        events = with_spare_row(event_of_each(coords, row_splits))
        can_lead = with_spare_row(valid & (beta > tf.cast(min_beta, beta.dtype)))
        max_distsq = with_spare_row(tf.square(tf.cast(radius, scale.dtype) * scale))
        axes = tf.transpose(with_spare_row(coords))
        beta = with_spare_row(beta)
    rows = tf.range(tf.size(beta))

    def claim(centres: tf.Tensor) -> list[tf.Tensor]:
        """Make the best free hit a centre, and give it the free hits that are near it."""
        is_free = centres < 0
        scores = tf.where(can_lead & is_free, beta, tf.constant(-math.inf, beta.dtype))
        # argmax does not promise the first among equals.
        centre = tf.reduce_min(tf.where(tf.equal(scores, tf.reduce_max(scores)), rows, tf.size(rows)))
        distsq = fold(
            tf.shape(axes)[0],
            lambda axis, total: total + tf.square(axes[axis] - axes[axis, centre]),
            tf.zeros_like(beta),
        )
        is_near = (distsq <= max_distsq[centre]) & tf.equal(events, events[centre])
        claimed = tf.where(is_free & (is_near | tf.equal(rows, centre)), centre, centres)
        return [tf.ensure_shape(claimed, centres.shape)]

    [centres] = tf.while_loop(
        lambda centres: tf.reduce_any(can_lead & (centres < 0)), claim, [tf.zeros_like(rows) - 1]
    )
    return tf.where(valid, centres[:-1], _INVALID)


def repulsion(
    hits: tf.Tensor,
    hit_labels: tf.Tensor,
    hit_splits: tf.Tensor,
    objects: tf.Tensor,
    object_labels: tf.Tensor,
    object_splits: tf.Tensor,
    charges: tf.Tensor,
) -> tf.Tensor:
    """Return the potential at each hit. Round n adds the nth object of every event."""
    events = event_of_each(hits, hit_splits)
    begins, ends = tf.gather(object_splits, events), tf.gather(object_splits, events + 1)
    rounds = tf.cast(tf.reduce_max(with_spare_row(ends - begins)), tf.int32)
    spare = tf.shape(objects, tf.int64)[0]

    def forward(
        hits: tf.Tensor, objects: tf.Tensor, charges: tf.Tensor
    ) -> tuple[tf.Tensor, Callable[..., Any]]:
        hits = tf.stop_gradient(hits)
        objects, charges = (with_spare_row(tf.stop_gradient(values)) for values in (objects, charges))
        labels, zero = with_spare_row(object_labels), tf.zeros((), hits.dtype)

        def pairs(number: tf.Tensor) -> _Tensors:
            """Return each hit's object in this round, their overlap max(0, 1 - distance), and its slope."""
            partners = begins + tf.cast(number, tf.int64)
            partners = tf.where(partners < ends, partners, spare)
            gaps = hits - tf.gather(objects, partners)
            distances = tf.sqrt(tf.reduce_sum(tf.square(gaps), 1))
            repels = (distances < 1) & tf.not_equal(tf.gather(labels, partners), hit_labels)
            slopes = tf.where((repels & (distances > 0))[:, None], -gaps / distances[:, None], zero)
            return partners, tf.where(repels, 1 - distances, zero), slopes

        def add_potentials(number: tf.Tensor, total: tf.Tensor) -> tf.Tensor:
            partners, overlaps, _ = pairs(number)
            return total + tf.gather(charges, partners) * overlaps

        def backward(grad: tf.Tensor) -> _Tensors:
            def add_gradients(number: tf.Tensor, sums: _Tensors) -> _Tensors:
                grad_hits, grad_objects, grad_charges = sums
                partners, overlaps, slopes = pairs(number)
                pushes = (grad * tf.gather(charges, partners))[:, None] * slopes
                return (
                    grad_hits + pushes,
                    grad_objects - tf.math.unsorted_segment_sum(pushes, partners, spare + 1),
                    grad_charges + tf.math.unsorted_segment_sum(grad * overlaps, partners, spare + 1),
                )

            zeros = tuple(map(tf.zeros_like, (hits, objects, charges)))
            grad_hits, grad_objects, grad_charges = fold(rounds, add_gradients, zeros)
            return grad_hits, grad_objects[:-1], grad_charges[:-1]

        return fold(rounds, add_potentials, tf.zeros_like(hit_labels, hits.dtype)), backward

    return tf.custom_gradient(forward)(hits, objects, charges)


def local_group(
    score: tf.Tensor, indices: tf.Tensor, row_splits: tf.Tensor, threshold: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor, tf.Tensor]:
    """Find the groups in rounds that treat all hits at once.

    A hit is a seed unless an earlier seed takes it. The first round assumes that every hit is a seed. Each
    round settles at least the first hit that is still in doubt, and in practice a few dozen settle all.
    """
    points, k = tf.unstack(tf.shape(indices))
    rows = tf.range(points)
    starts_with_itself = (k > 0) & tf.reduce_all(tf.equal(indices[:, :1], rows[:, None]))
    valid = (
        require_finite(score, "score")
        & require_row_splits(row_splits, score)
        & require_rows(indices, "indices", score)
        & require_indices(indices, score)
        & require(starts_with_itself, "indices must start each row with the point itself")
    )
    with tf.control_dependencies([valid]):
        by_score = tf.argsort(score, direction="DESCENDING", stable=True)
        events = tf.gather(event_of_each(score, row_splits), by_score)
        order = tf.gather(by_score, tf.argsort(events, stable=True))

    # From here on, hits are numbered by their rank in the order of visiting. `reachable` lists the hits that
    # each one may take as a seed. An edge that takes nothing leads to a spare rank after the last.
    ranks = tf.math.invert_permutation(order)
    may_take = (indices >= 0) & ((score >= threshold)[:, None] | tf.equal(tf.range(k), 0))
    reachable = tf.gather(tf.where(may_take, tf.gather(ranks, tf.maximum(indices, 0)), points), order)

    def first_seed_reaching(is_seed: tf.Tensor) -> tf.Tensor:
        """Return for each hit the earliest seed that may take it, or the hit itself if that is earlier."""
        seeds = tf.broadcast_to(tf.where(is_seed, rows, points)[:, None], [points, k])
        return tf.minimum(tf.math.unsorted_segment_min(seeds, reachable, points + 1)[:-1], rows)

    _, seed_of_hit = tf.while_loop(
        lambda before, now: tf.reduce_any(tf.not_equal(before, now)),
        lambda _, now: (now, tf.ensure_shape(first_seed_reaching(tf.equal(now, rows)), rows.shape)),
        (rows - 1, rows),
    )
    is_seed = tf.equal(seed_of_hit, rows)
    seeds_before = tf.pad(tf.cumsum(tf.cast(is_seed, tf.int32)), [[1, 0]])
    seed_of_neighbour = tf.gather(tf.pad(seed_of_hit, [[0, 1]], constant_values=-1), reachable)
    is_member = tf.equal(seed_of_neighbour, rows[:, None])
    members = _packed(indices, _without_repeats(indices, tf.gather(is_member, ranks)))
    return (
        tf.concat([rows[:, None], members[:, 1:]], 1),
        _packed(order[None], is_seed[None])[0],
        tf.gather(seeds_before, tf.gather(seed_of_hit, ranks)),
        tf.gather(seeds_before, row_splits),
    )


def _without_repeats(indices: tf.Tensor, keep: tf.Tensor) -> tf.Tensor:
    """Keep only the first column where a row lists a hit twice. No two rows keep the same hit."""
    columns = tf.broadcast_to(tf.range(tf.shape(indices)[1]), tf.shape(indices))
    first = tf.math.unsorted_segment_min(columns, tf.where(keep, indices, -1), tf.shape(indices)[0])
    return keep & tf.equal(tf.gather(first, tf.maximum(indices, 0)), columns)


def _packed(hits: tf.Tensor, keep: tf.Tensor) -> tf.Tensor:
    """Move the kept hits of each row to its left, and pad the rest."""
    kept_first = tf.argsort(tf.cast(~keep, tf.int32), stable=True)
    return tf.gather(tf.where(keep, hits, -1), kept_first, batch_dims=1)
