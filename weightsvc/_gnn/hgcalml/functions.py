# ruff: noqa: N802, N803 (the names are HGCalML's)
"""HGCalML's Python functions, with their original names and arguments, on top of `weightsvc.ops`."""

from typing import Any

import tensorflow as tf

from weightsvc._base.errors import FormatError
from weightsvc.ops import _arguments, condense, push_knn, select_knn
from weightsvc.ops._arguments import (
    BOTH,
    ISOLATED,
    ONLY_HAS_NEIGHBOURS,
    ONLY_IS_NEIGHBOUR,
    refuse,
    without_autograph,
)
from weightsvc.ops._indices import as_int64, event_of_each, padded_with_first_column, with_leading_zero_column
from weightsvc.ops._neighbours import accumulate_with_columns

# For each mask_mode and mask_logic, select_knn's `direction` of a flagged point and of any other point.
_DIRECTIONS = {
    ("acc", "xor"): (ONLY_HAS_NEIGHBOURS, ONLY_IS_NEIGHBOUR),
    ("scat", "xor"): (ONLY_IS_NEIGHBOUR, ONLY_HAS_NEIGHBOURS),
    ("acc", "and"): (BOTH, ISOLATED),
    ("scat", "and"): (BOTH, ISOLATED),
}


def AccumulateKnn(
    distances: Any, features: Any, indices: Any, mean_and_max: bool = True, force_tf: bool = False
) -> tuple[tf.Tensor, tf.Tensor | None]:
    """Return what `AccumulateLinKnn` does for the weights `exp(-distances)`."""
    features = tf.convert_to_tensor(features)
    weights = tf.exp(-tf.convert_to_tensor(distances, dtype_hint=features.dtype))
    return AccumulateLinKnn(weights, features, indices, mean_and_max, force_tf)


@without_autograph
def AccumulateLinKnn(
    weights: Any, features: Any, indices: Any, mean_and_max: bool = True, force_tf: bool = False
) -> tuple[tf.Tensor, tf.Tensor | None]:
    """Return what `accumulate_knn` does, and the vertex that gave each max (None with `force_tf`)."""
    out, columns = accumulate_with_columns(
        weights, features, indices, mean_and_max=mean_and_max, backend="tensorflow" if force_tf else None
    )
    if force_tf:
        return out, None
    if not mean_and_max:
        return out, tf.zeros([0, 0], tf.int32)
    # A row of only padding has the column -1, and names vertex 0.
    vertices = tf.gather(with_leading_zero_column(as_int64(indices)), as_int64(columns) + 1, batch_dims=1)
    return out, tf.cast(vertices, tf.int32)


@without_autograph
def SelectKnn(
    K: int,
    coords: Any,
    row_splits: Any,
    masking_values: Any = None,
    threshold: float = 0.5,
    tf_compatible: bool = False,
    max_radius: float = -1.0,
    mask_mode: str = "none",
    mask_logic: str = "xor",
) -> tuple[tf.Tensor, tf.Tensor]:
    """Return what `select_knn` does. Unlike the original's, the rows are sorted.

    Points whose `masking_values` lie above `threshold` are flagged. With the logic "xor", in the mode "acc"
    flagged points search among the others, and in "scat" the reverse; with "and", flagged among flagged.
    `tf_compatible` pads with the point's own index. A `max_radius` of 0 or less sets no limit.
    """
    if mask_mode not in ("none", "acc", "scat") or mask_logic not in ("xor", "and"):
        raise FormatError(
            f"mask_mode is {mask_mode!r} and mask_logic {mask_logic!r}: expected 'none', 'acc' or 'scat', "
            "and 'xor' or 'and'."
        )
    direction = None
    if mask_mode != "none":
        if masking_values is None:
            refuse(f"masking_values must be given with the mask_mode {mask_mode!r}")
        values = tf.reshape(masking_values, [-1])
        if not values.dtype.is_floating:
            values = tf.cast(values, tf.float32)
        direction = tf.where(values > threshold, *_DIRECTIONS[mask_mode, mask_logic])
    radius = None if max_radius is None or max_radius <= 0 else float(max_radius)
    indices, distsq = select_knn(coords, K, row_splits, max_radius=radius, direction=direction)
    if tf_compatible:
        indices = padded_with_first_column(indices)
    return indices, distsq


@without_autograph
def BinnedSelectKnn(
    K: int,
    coords: Any,
    row_splits: Any,
    direction: Any = None,
    n_bins: Any = None,
    max_bin_dims: int = 3,
    tf_compatible: bool = False,
    max_radius: float | None = None,
    name: str = "",
) -> tuple[tf.Tensor, tf.Tensor]:
    """Return what `select_knn` does. As in the original, `max_radius` and the bins change nothing."""
    if direction is not None:
        direction = tf.reshape(direction, [-1])
        if direction.shape == [0]:
            # The original takes an empty tensor for no direction.
            direction = None
    indices, distsq = select_knn(coords, K, row_splits, direction=direction)
    if tf_compatible:
        indices = padded_with_first_column(indices)
    return indices, distsq


def PushKnn(w: Any, f: Any, nidx: Any) -> tf.Tensor:
    """Return what `push_knn` does."""
    return push_knn(w, f, nidx)


@without_autograph
def BuildCondensates(
    ccoords: Any, betas: Any, row_splits: Any, radius: float = 0.8, min_beta: float = 0.1, dist: Any = None
) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Cluster as `condense` does, with `dist` for its `scale`.

    Returns:
        For each hit the index of its centre, or else `-1 - (where its event starts)`; for each hit 1 if it
        is a centre; and for each event the number of its centres. All are int32.
    """
    # The original squares `dist`, so its sign does not count.
    scale = None if dist is None else tf.abs(dist)
    centres = condense(ccoords, betas, row_splits, radius=radius, min_beta=min_beta, scale=scale)
    splits = tf.cast(_arguments.row_splits(row_splits, centres), tf.int32)
    events = event_of_each(centres, splits)
    is_centre = tf.cast(tf.equal(centres, tf.range(tf.size(centres))), tf.int32)
    counts = tf.math.unsorted_segment_sum(is_centre, events, tf.size(splits) - 1)
    return tf.where(centres < 0, -1 - tf.gather(splits, events), centres), is_centre, counts
