"""Graph network ops for PyTorch. They have the arguments and the rules of weightsvc.ops, and int64 indices.

A bad argument raises a RuntimeError that names it.
"""

import math
from typing import Any

import torch
from torch import Tensor

from weightsvc.torch import _arguments, _operators
from weightsvc.torch._backend import Choice, asks_for_twins, backend

__all__ = [
    "accumulate_knn",
    "backend",
    "condensation_loss",
    "condense",
    "gather_knn",
    "push_knn",
    "select_knn",
]


def select_knn(
    coords: Tensor,
    k: int,
    row_splits: Any = None,
    *,
    queries: Tensor | None = None,
    query_splits: Any = None,
    max_radius: float | None = None,
    direction: Tensor | None = None,
    backend: Choice = None,
) -> tuple[Tensor, Tensor]:
    """Find each point's nearest neighbours, exactly.

    Args:
        coords: Finite floats, [V, D]. Or a batch of events, [B, V, D]: then `queries`, `direction` and the
            results have that first axis too, and indices count from the start of their event.
        k: The length of a row of the result. Without `queries`, it counts the point itself.
        row_splits: Where each event starts, and then V, like the `ptr` of PyTorch Geometric. Neighbours
            never cross events. By default all points are one event.
        queries: Other points, [Q, D], whose neighbours among `coords` are wanted. The results are then
            [Q, k], and have no column for the point itself.
        query_splits: The row splits of `queries`, for the same events.
        max_radius: Neighbours lie at this distance or nearer. It is not squared.
        direction: Integers, [V]. A point with 0 is only a neighbour, with 1 only has neighbours,
            with 2 neither, and with any other value both.
        backend: "torch" to use stock ops only.

    Returns:
        `indices` and `distsq`, both [V, k]. A row starts with the point itself and rises by squared distance;
        the lower index wins a tie. Short rows are padded with index -1 at distance 0. `distsq` has a gradient
        with respect to `coords` and `queries`.
    """
    coords = _arguments.as_tensor(coords, "coords")
    if coords.dim() == 3:
        if row_splits is not None or query_splits is not None:
            _arguments.refuse("row_splits and query_splits must be left out, since coords is a batch")
        return _select_in_batch(coords, k, queries, direction, max_radius, backend)
    coords, k = _arguments.coordinates(coords), _arguments.count(k, "k")
    splits = _arguments.row_splits(row_splits, coords)
    radius = math.inf if max_radius is None else _arguments.number(max_radius, "max_radius")
    rules = radius, _checked_direction(direction, coords), asks_for_twins(backend)
    if queries is None:
        if query_splits is not None:
            _arguments.refuse("query_splits must come with queries")
        dtype = _arguments.common_type(coords, "coords", coords, "coords")
        distsq, indices = _operators.select_knn(
            coords.to(_arguments.at_least_float32(dtype)), k, splits, *rules
        )
    else:
        if (row_splits is None) != (query_splits is None):
            _arguments.refuse("query_splits and row_splits must be given together, or neither")
        queries = _arguments.floats(queries, "queries", [None, coords.shape[1]], coords)
        query_splits = _arguments.row_splits(query_splits, queries, "query_splits")
        if query_splits.shape[0] != splits.shape[0]:
            _arguments.refuse("query_splits must have as many events as row_splits")
        dtype = _arguments.common_type(coords, "coords", queries, "queries")
        wide = _arguments.at_least_float32(dtype)
        distsq, indices = _operators.query_knn(
            coords.to(wide), queries.to(wide), k, splits, query_splits, *rules
        )
    return indices.long(), distsq.to(dtype)


def _select_in_batch(
    coords: Tensor, k: int, queries: Any, direction: Any, max_radius: float | None, backend: Choice
) -> tuple[Tensor, Tensor]:
    events, points, dims = coords.shape
    rows, query_splits = points, None
    if queries is not None:
        queries = _arguments.floats(queries, "queries", [events, None, dims], coords)
        rows = queries.shape[1]
        queries, query_splits = queries.flatten(0, 1), _arguments.even_splits(events, rows)
    if direction is not None:
        direction = _arguments.integers(direction, "direction", [events, points], coords).flatten()
    indices, distsq = select_knn(
        coords.flatten(0, 1),
        k,
        _arguments.even_splits(events, points),
        queries=queries,
        query_splits=query_splits,
        max_radius=max_radius,
        direction=direction,
        backend=backend,
    )
    starts = torch.arange(events, device=coords.device)[:, None, None] * points
    local_indices = indices.unflatten(0, (events, rows)).sub_(starts).clamp_(min=-1)
    return local_indices, distsq.unflatten(0, (events, rows))


def _checked_direction(direction: Any, coords: Tensor) -> Tensor:
    if direction is None:
        return coords.new_empty(0, dtype=torch.int32)
    direction = _arguments.integers(direction, "direction", coords.shape[:1], coords)
    # Without the clamping, a large int64 could wrap around to one of the values that restrict a point.
    return direction.clamp(-1, 3).int()


def gather_knn(features: Tensor, indices: Tensor, fill: float | Tensor = 0) -> Tensor:
    """Return each neighbour's features: `features[indices]`, [Q, K, F]. It is made of stock ops.

    Args:
        features: Numbers, [V, F].
        indices: Rows of `features`, [Q, K]. A negative index is padding. Both may be batches instead, as in
            `select_knn`.
        fill: The number that stands at padding.
    """
    numbers = _arguments.FLOATS + _arguments.INTEGERS
    features, indices = _checked_graph(features, indices, numbers)
    is_fractional = isinstance(fill, float) or _arguments.as_tensor(fill, "fill").is_floating_point()
    if is_fractional and not features.is_floating_point():
        _arguments.refuse("fill must be an integer like features")
    filler = _arguments.scalar(fill, "fill", features)
    rows = _operators.rows_of_batch(indices, features.shape[-2])
    # Padding leads to a first row that holds the filler.
    table = torch.nn.functional.pad(features.flatten(0, -2), (0, 0, 1, 0))
    table[0] = filler
    return table.index_select(0, rows.flatten() + 1).view(*indices.shape, features.shape[-1])


def accumulate_knn(
    weights: Tensor, features: Tensor, indices: Tensor, *, mean_and_max: bool = True, backend: Choice = None
) -> Tensor:
    """Reduce the weighted features of each point's neighbours, with no [Q, K, F] array in between.

    Args:
        weights: Floats, [Q, K]. They multiply the features as they are.
        features: Floats of the same type, [V, F].
        indices: Rows of `features`, [Q, K]. A negative index is padding. All three may be batches instead, as
            in `select_knn`.
        mean_and_max: False for the mean alone.
        backend: "torch" to use stock ops only.

    Returns:
        `[sum(w * f) / K, max(w * f)]`, of shape [Q, 2 * F]. Padding counts in K, but is otherwise
        skipped; a row of only padding gives zeros. The last column wins a tie for the max, and takes
        its whole gradient. There are gradients with respect to `weights` and `features`.
    """
    features, indices = _checked_graph(features, indices, _arguments.FLOATS)
    weights, features, dtype = _in_compute_type(weights, features, indices)
    rows = _operators.rows_of_batch(indices, features.shape[1]) if indices.dim() == 3 else indices
    flat = (each.flatten(0, -2) for each in (weights, features, rows))
    out, _ = _operators.accumulate_knn(*flat, bool(mean_and_max), asks_for_twins(backend))
    return out.view(*indices.shape[:-1], out.shape[1]).to(dtype)


def push_knn(weights: Tensor, features: Tensor, indices: Tensor, *, backend: Choice = None) -> Tensor:
    """Add to each point's neighbours: `out[indices[v, k]] += weights[v, k] * features[v]`.

    Args:
        weights: Floats, [V, K].
        features: Floats of the same type, [V, F].
        indices: Rows of the result, [V, K]. A negative index is padding, and is skipped.
        backend: "torch" to use stock ops only.

    Returns:
        The sums, [V, F]. There are gradients with respect to `weights` and `features`.
    """
    features = _arguments.floats(features, "features", [None, None])
    indices = _arguments.integers(indices, "indices", [features.shape[0], None], features)
    weights, features, dtype = _in_compute_type(weights, features, indices)
    return _operators.push_knn(weights, features, indices, asks_for_twins(backend)).to(dtype)


def _checked_graph(features: Any, indices: Any, dtypes: tuple[torch.dtype, ...]) -> tuple[Tensor, Tensor]:
    """Check features and the indices into them, which are both matrices or both batches."""
    features = _arguments.as_tensor(features, "features")
    shape = [features.shape[0], None, None] if features.dim() == 3 else [None, None]
    features = _arguments.checked(features, "features", dtypes, shape)
    return features, _arguments.integers(indices, "indices", shape, features)


def _in_compute_type(weights: Any, features: Tensor, indices: Tensor) -> tuple[Tensor, Tensor, torch.dtype]:
    """Return weights and features in the type that the kernels compute in, and the type of the result."""
    weights = _arguments.floats(weights, "weights", indices.shape, features)
    dtype = _arguments.common_type(features, "features", weights, "weights")
    wide = _arguments.at_least_float32(dtype)
    return weights.to(wide), features.to(wide), dtype


def condense(
    coords: Tensor,
    beta: Tensor,
    row_splits: Any = None,
    *,
    radius: float,
    min_beta: float,
    scale: Tensor | None = None,
    backend: Choice = None,
) -> Tensor:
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
        backend: "torch" to use stock ops only.

    Returns:
        For each hit the index of its centre, or -1: [V].
    """
    coords = _arguments.coordinates(coords)
    coords = coords.to(_arguments.at_least_float32(coords.dtype))
    beta = _arguments.for_each_point(beta, "beta", coords)
    scale = torch.ones_like(beta) if scale is None else _arguments.for_each_point(scale, "scale", coords)
    return _operators.condense(
        coords.detach(),
        beta.detach(),
        scale.detach(),
        _arguments.row_splits(row_splits, coords),
        _arguments.number(radius, "radius"),
        _arguments.number(min_beta, "min_beta"),
        asks_for_twins(backend),
    )


def condensation_loss(
    coords: Tensor,
    beta: Tensor,
    objects: Tensor,
    row_splits: Any = None,
    *,
    q_min: float | Tensor = 0.1,
    noise_weight: float | Tensor = 1.0,
    backend: Choice = None,
) -> tuple[Tensor, Tensor]:
    """Return the two losses of object condensation (Kieseler 2020), with no array of hits by objects.

    docs/kernels.md defines the losses.

    Args:
        coords: Finite floats, [V, D].
        beta: Floats from 0 to 1, [V] or [V, 1].
        objects: Integers, [V] or [V, 1]: each hit's object, by any number within its event. Negative is
            noise.
        row_splits: Where each event starts, and then V. By default all hits are one event.
        q_min: The charge of a hit whose beta is 0.
        noise_weight: The factor of the noise's mean beta in the second loss.
        backend: "torch" to use stock ops only.

    Returns:
        The loss of the potentials and that of beta, each [events], in float64 if `coords` is and otherwise
        in float32. There are gradients with respect to `coords` and `beta`.
    """
    coords = _arguments.coordinates(coords)
    coords = coords.to(_arguments.at_least_float32(coords.dtype))
    beta = _arguments.for_each_point(beta, "beta", coords)
    objects = _arguments.integers(
        _arguments.as_vector(objects, "objects", coords), "objects", beta.shape, coords
    )
    splits = _arguments.row_splits(row_splits, coords)
    q_min = _arguments.scalar(q_min, "q_min", coords)
    noise_weight = _arguments.scalar(noise_weight, "noise_weight", coords)

    values = (each.detach() for each in (coords, beta, q_min, noise_weight))
    event_of_hit, object_of_hit, centre_of_object, object_splits = _operators.find_objects(
        *values, objects, splits
    )
    rows, is_noise = torch.arange(coords.shape[0], device=coords.device), objects < 0
    own_centre = centre_of_object[object_of_hit]

    # A saturated sigmoid's 1 gets the charge of the float below it.
    below_one = 1 - torch.finfo(beta.dtype).eps / 2
    charges = torch.atanh(beta.clamp(max=below_one)).square() + q_min
    charges_as_centre = torch.where(is_noise, 0, charges)
    attraction = charges_as_centre[own_centre] * (coords - coords[own_centre]).square().sum(1)
    # Only the repulsion takes every pair of a hit and an object, so only it has a kernel. The unused
    # entries at the end of the arrays over objects form one more event, which has no hits.
    repulsion, _ = _operators.repulsion(
        coords,
        coords[centre_of_object],
        charges_as_centre[centre_of_object],
        object_of_hit.int(),
        rows.int(),
        torch.cat([splits, splits[-1:]]),
        torch.cat([object_splits, splits[-1:]]),
        asks_for_twins(backend),
    )

    def mean(values: Tensor, among: Tensor) -> Tensor:
        """Return each event's mean. float32 would lose half its digits in a sum over 100,000 hits."""
        # The sums have a spare entry, since Inductor cannot compile an index_add into a single one.
        zeros = coords.new_zeros(splits.shape[0], dtype=torch.float64)
        total = zeros.index_add(0, event_of_hit, torch.where(among, values, 0).double())
        count = zeros.index_add(0, event_of_hit, among.double())
        return (total / count.clamp(min=1))[:-1].to(coords.dtype)

    potential_loss = mean(charges * (attraction + repulsion), torch.ones_like(is_noise))
    beta_loss = mean(1 - beta, (own_centre == rows) & ~is_noise) + noise_weight * mean(beta, is_noise)
    return potential_loss, beta_loss
