"""The kernels behind weightsvc.torch.ops as PyTorch operators, with their gradients.

Exported programs hold the names and the signatures, so neither may change. The callers have checked the
shapes and cast half types to float32. `on_twins` says that the user has asked for stock ops.
"""

from typing import Any

import torch
from torch import Tensor

from weightsvc.torch import _checks
from weightsvc.torch._backend import run
from weightsvc.torch._checks import Splits
from weightsvc.torch._registration import no_second_derivatives, operator

Gradients = tuple[Tensor | None, ...]


def on_host(row_splits: Tensor) -> Splits:
    splits: Splits = row_splits.cpu().numpy()
    return splits


def _empty_like(*tensors: Tensor) -> Any:
    """Return dense tensors of the same shapes. `torch.empty_like` would also copy their strides."""
    empties = tuple(tensor.new_empty(tensor.shape) for tensor in tensors)
    return empties if len(empties) > 1 else empties[0]


def _search_outputs(rows: Tensor, k: int) -> tuple[Tensor, Tensor]:
    return rows.new_empty((rows.shape[0], k)), rows.new_empty((rows.shape[0], k), dtype=torch.int32)


# Searches. The distances come first, because only an operator's first output has a gradient.


@operator(lambda grad, coords, *_: _empty_like(coords), no_second_derivatives)
def select_knn_grad(grad: Tensor, coords: Tensor, indices: Tensor, on_twins: bool) -> Tensor:
    return run("select_knn_grad", grad, coords, indices, on_twins=on_twins)[0]


def _select_knn_backward(grad: Tensor, coords: Tensor, *others: Any) -> Gradients:
    *_, on_twins, indices = others
    return (select_knn_grad(grad, coords, indices, on_twins),)


@operator(lambda coords, k, *_: _search_outputs(coords, k), _select_knn_backward)
def select_knn(
    coords: Tensor, k: int, row_splits: Tensor, max_radius: float, direction: Tensor, on_twins: bool
) -> tuple[Tensor, Tensor]:
    indices, distsq = run(
        "select_knn", coords, k, on_host(row_splits), max_radius, direction, on_twins=on_twins
    )
    return distsq, indices


@operator(lambda grad, coords, queries, *_: _empty_like(coords, queries), no_second_derivatives)
def query_knn_grad(
    grad: Tensor, coords: Tensor, queries: Tensor, indices: Tensor, on_twins: bool
) -> tuple[Tensor, Tensor]:
    of_coords, of_queries = run("query_knn_grad", grad, coords, queries, indices, on_twins=on_twins)
    return of_coords, of_queries


def _query_knn_backward(grad: Tensor, coords: Tensor, queries: Tensor, *others: Any) -> Gradients:
    *_, on_twins, indices = others
    return tuple(query_knn_grad(grad, coords, queries, indices, on_twins))


@operator(lambda coords, queries, k, *_: _search_outputs(queries, k), _query_knn_backward)
def query_knn(
    coords: Tensor,
    queries: Tensor,
    k: int,
    row_splits: Tensor,
    query_splits: Tensor,
    max_radius: float,
    direction: Tensor,
    on_twins: bool,
) -> tuple[Tensor, Tensor]:
    search = coords, k, on_host(row_splits), max_radius, direction
    indices, distsq = run("query_knn", *search, queries, on_host(query_splits), on_twins=on_twins)
    return distsq, indices


# Sums over neighbours.


@operator(lambda indices, points: indices.new_empty(indices.shape, dtype=torch.int64))
def rows_of_batch(indices: Tensor, points: int) -> Tensor:
    """Check indices that count within events of `points` points, and return them as rows of the whole batch.

    `indices` is [events, Q, K], or [Q, K] for one event. All padding becomes -1.
    """
    _checks.require_indices(indices, points)
    rows = indices.long().contiguous()
    if rows.dim() != 3:
        return rows.clamp(min=-1)
    starts = torch.arange(len(rows), device=rows.device)[:, None, None] * points
    return torch.where(rows < 0, -1, rows + starts)


@operator(lambda grad, weights, features, *_: _empty_like(weights, features), no_second_derivatives)
def accumulate_knn_grad(
    grad: Tensor,
    weights: Tensor,
    features: Tensor,
    indices: Tensor,
    mean_and_max: bool,
    on_twins: bool,
    max_columns: Tensor,
) -> tuple[Tensor, Tensor]:
    inputs = grad, weights, features, indices, max_columns, mean_and_max
    of_weights, of_features = run("accumulate_knn_grad", *inputs, on_twins=on_twins)
    return of_weights, of_features


def _accumulate_knn_outputs(
    weights: Tensor, features: Tensor, indices: Tensor, mean_and_max: bool, on_twins: bool
) -> tuple[Tensor, Tensor]:
    rows, width = indices.shape[0], features.shape[1]
    max_width = width if mean_and_max else 0
    out = features.new_empty((rows, width + max_width))
    return out, features.new_empty((rows, max_width), dtype=torch.int32)


@operator(_accumulate_knn_outputs, accumulate_knn_grad)
def accumulate_knn(
    weights: Tensor, features: Tensor, indices: Tensor, mean_and_max: bool, on_twins: bool
) -> tuple[Tensor, Tensor]:
    out, max_columns = run("accumulate_knn", weights, features, indices, mean_and_max, on_twins=on_twins)
    return out, max_columns


def _push_knn_backward(
    grad: Tensor, weights: Tensor, features: Tensor, indices: Tensor, on_twins: bool
) -> Gradients:
    # Pushing is the transpose of accumulate_knn's sum, so that op gives the gradients, but divided by K.
    mean, no_columns = accumulate_knn(weights, grad, indices, False, on_twins)
    of_weights, _ = accumulate_knn_grad(features, weights, grad, indices, False, on_twins, no_columns)
    k = indices.shape[1]
    return of_weights * k, mean * k


@operator(lambda weights, features, *_: _empty_like(features), _push_knn_backward)
def push_knn(weights: Tensor, features: Tensor, indices: Tensor, on_twins: bool) -> Tensor:
    return run("push_knn", weights, features, indices, on_twins=on_twins)[0]


# Object condensation.


@operator(lambda coords, beta, *_: beta.new_empty(beta.shape, dtype=torch.int64))
def condense(
    coords: Tensor,
    beta: Tensor,
    scale: Tensor,
    row_splits: Tensor,
    radius: float,
    min_beta: float,
    on_twins: bool,
) -> Tensor:
    # The kernel is sequential, so it runs on the host wherever its inputs lie.
    points = (each.detach().cpu() for each in (coords, beta, scale))
    [centres] = run("condense", *points, on_host(row_splits), radius, min_beta, on_twins=on_twins)
    return centres.to(coords.device, torch.int64)


@operator(
    lambda grad, targets, sources, charges, *_: _empty_like(targets, sources, charges), no_second_derivatives
)
def repulsion_grad(
    grad: Tensor,
    targets: Tensor,
    sources: Tensor,
    charges: Tensor,
    target_labels: Tensor,
    source_labels: Tensor,
    target_splits: Tensor,
    source_splits: Tensor,
    on_twins: bool,
    target_slopes: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    # With targets and sources swapped, the kernel of `repulsion` gives the gradients of the sources.
    swapped = sources, source_labels, on_host(source_splits), targets, target_labels, on_host(target_splits)
    of_charges, source_slopes = run("repulsion", *swapped, grad, on_twins=on_twins)
    return grad[:, None] * target_slopes, charges[:, None] * source_slopes, of_charges


@operator(lambda targets, *_: (targets.new_empty(targets.shape[:1]), _empty_like(targets)), repulsion_grad)
def repulsion(
    targets: Tensor,
    sources: Tensor,
    charges: Tensor,
    target_labels: Tensor,
    source_labels: Tensor,
    target_splits: Tensor,
    source_splits: Tensor,
    on_twins: bool,
) -> tuple[Tensor, Tensor]:
    """Return the potential at each target, and its slope there. ops/repulsion/problem.h defines them."""
    points = targets, target_labels, on_host(target_splits), sources, source_labels, on_host(source_splits)
    potentials, slopes = run("repulsion", *points, charges, on_twins=on_twins)
    return potentials, slopes


def _find_objects_outputs(*arguments: Tensor) -> tuple[Tensor, ...]:
    *_, objects, row_splits = arguments
    return tuple(
        each.new_empty(each.shape, dtype=torch.int64) for each in (objects, objects, objects, row_splits)
    )


@operator(_find_objects_outputs)
def find_objects(
    coords: Tensor, beta: Tensor, q_min: Tensor, noise_weight: Tensor, objects: Tensor, row_splits: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Check the loss's values, and number the objects through the batch. An event's noise counts as one.

    Returns:
        Each hit's event, each hit's object, each object's hit of the highest beta, and the row splits of the
        objects. The third has an entry for each hit, so that its shape does not depend on values.
    """
    hits = len(coords)
    _checks.require_finite(coords, "coords")
    _checks.require((beta >= 0) & (beta <= 1), beta, "beta", "lie from 0 to 1")
    _checks.require(q_min.isfinite() & (q_min >= 0), q_min, "q_min", "be finite and at least 0")
    _checks.require_finite(noise_weight, "noise_weight")
    _checks.require_row_splits(on_host(row_splits), hits)

    rows, splits = torch.arange(hits, device=coords.device), row_splits.to(coords.device).contiguous()
    event_of_hit = torch.searchsorted(splits, rows, right=True) - 1
    _, small_numbers = torch.unique(objects.clamp(min=-1), return_inverse=True)
    keys, object_of_hit = torch.unique(event_of_hit * hits + small_numbers, return_inverse=True)
    object_splits = torch.searchsorted(keys, torch.arange(len(splits), device=coords.device) * hits)

    highest = beta.new_zeros(hits).scatter_reduce(0, object_of_hit, beta, "amax")
    candidates = torch.where(beta == highest[object_of_hit], rows, hits - 1)
    centre_of_object = torch.full_like(rows, hits - 1).scatter_reduce(0, object_of_hit, candidates, "amin")
    return event_of_hit, object_of_hit, centre_of_object, object_splits.to(row_splits.device)
