"""The compiled kernels again, made of stock PyTorch ops, for where the library is missing or cannot run.

Each takes and returns what its op in ops/bindings/c/weightsvc.h does, and follows the same rules. Pairs of
points are taken a tile at a time, and neighbours a column at a time, so memory stays bounded.
"""

import itertools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from weightsvc.torch import _checks
from weightsvc.torch._arguments import refuse
from weightsvc.torch._checks import Splits

_PAIRS_PER_TILE = 2**20
_ONLY_IS_NEIGHBOUR, _ONLY_HAS_NEIGHBOURS, _ISOLATED = range(3)


def query_knn(
    coords: Tensor,
    k: int,
    row_splits: Splits,
    max_radius: float,
    direction: Tensor,
    queries: Tensor,
    query_splits: Splits,
) -> tuple[Tensor, Tensor]:
    _check_search(coords, row_splits, queries, query_splits)
    _checks.require_radius(max_radius, "max_radius")
    indices = queries.new_full((len(queries), k), -1, dtype=torch.int32)
    distsq = queries.new_zeros((len(queries), k))
    max_distsq = coords.new_tensor(max_radius).square()
    for rows, event in _tiles(query_splits, row_splits):
        candidates = torch.arange(event.start, event.stop, device=coords.device)
        if len(direction):
            is_neighbour = (direction[event] != _ONLY_HAS_NEIGHBOURS) & (direction[event] != _ISOLATED)
            candidates = candidates[is_neighbour]
        if count := min(k, len(candidates)):
            nearest, columns = _smallest(_distsq(queries[rows], coords[candidates]), count)
            indices[rows, :count] = torch.where(nearest <= max_distsq, candidates[columns], -1)
            distsq[rows, :count] = torch.where(nearest <= max_distsq, nearest, 0)
    return indices, distsq


def select_knn(
    coords: Tensor, k: int, row_splits: Splits, max_radius: float, direction: Tensor
) -> tuple[Tensor, Tensor]:
    indices, distsq = query_knn(coords, k, row_splits, max_radius, direction, coords, row_splits)
    if len(direction):
        has_none = (direction == _ONLY_IS_NEIGHBOUR) | (direction == _ISOLATED)
        indices[has_none], distsq[has_none] = -1, 0
    # The point itself comes first, wherever the search ranked it. If it is absent, the last is dropped.
    own = torch.arange(len(coords), dtype=torch.int32, device=coords.device)[:, None]
    is_past_own = (indices == own).cumsum(1, dtype=torch.int32)[:, :-1] > 0
    other_indices = torch.where(is_past_own, indices[:, 1:], indices[:, :-1])
    other_distsq = torch.where(is_past_own, distsq[:, 1:], distsq[:, :-1])
    return torch.cat([own, other_indices], 1), torch.cat([torch.zeros_like(distsq[:, :1]), other_distsq], 1)


def query_knn_grad(
    grad_distsq: Tensor, coords: Tensor, queries: Tensor, indices: Tensor
) -> tuple[Tensor, Tensor]:
    of_coords, of_queries = coords.new_zeros(coords.shape), queries.new_zeros(queries.shape)
    for column, rows, neighbours in _columns(indices, len(coords)):
        pulls = 2 * grad_distsq[rows, column, None] * (queries[rows] - coords[neighbours])
        of_queries.index_add_(0, rows, pulls)
        of_coords.index_add_(0, neighbours, pulls, alpha=-1)
    return of_coords, of_queries


def select_knn_grad(grad_distsq: Tensor, coords: Tensor, indices: Tensor) -> tuple[Tensor]:
    # A point's distance to itself is a constant. Skipping it keeps out the infinite gradient of a root.
    own = torch.arange(len(coords), device=coords.device)[:, None]
    of_ends, of_starts = query_knn_grad(grad_distsq, coords, coords, torch.where(indices == own, -1, indices))
    return (of_starts + of_ends,)


def accumulate_knn(
    weights: Tensor, features: Tensor, indices: Tensor, mean_and_max: bool
) -> tuple[Tensor, Tensor]:
    total = features.new_zeros((len(indices), features.shape[1]))
    maxima = total.new_zeros(total.shape if mean_and_max else (len(total), 0))
    max_columns = torch.full_like(maxima, -1, dtype=torch.int32)
    for column, rows, neighbours in _columns(indices, len(features)):
        products = weights[rows, column, None] * features[neighbours]
        total[rows] += products
        if mean_and_max:
            wins = (max_columns[rows] < 0) | (products >= maxima[rows]) | products.isnan()
            maxima[rows] = torch.where(wins, products, maxima[rows])
            max_columns[rows] = torch.where(wins, column, max_columns[rows])
    return torch.cat([total / max(indices.shape[1], 1), maxima], 1), max_columns


def accumulate_knn_grad(
    grad_out: Tensor,
    weights: Tensor,
    features: Tensor,
    indices: Tensor,
    max_columns: Tensor,
    mean_and_max: bool,
) -> tuple[Tensor, Tensor]:
    width = features.shape[1]
    of_weights, of_features = weights.new_zeros(weights.shape), features.new_zeros(features.shape)
    for column, rows, neighbours in _columns(indices, len(features)):
        of_products = grad_out[rows, :width] / indices.shape[1]
        if mean_and_max:
            of_products += torch.where(max_columns[rows] == column, grad_out[rows, width:], 0)
        of_weights[rows, column] = (of_products * features[neighbours]).sum(1)
        of_features.index_add_(0, neighbours, of_products * weights[rows, column, None])
    return of_weights, of_features


def push_knn(weights: Tensor, features: Tensor, indices: Tensor) -> tuple[Tensor]:
    out = features.new_zeros(features.shape)
    for column, rows, neighbours in _columns(indices, len(features)):
        out.index_add_(0, neighbours, weights[rows, column, None] * features[rows])
    return (out,)


def repulsion(
    targets: Tensor,
    target_labels: Tensor,
    target_splits: Splits,
    sources: Tensor,
    source_labels: Tensor,
    source_splits: Splits,
    charges: Tensor,
) -> tuple[Tensor, Tensor]:
    potentials, slopes = targets.new_zeros(len(targets)), targets.new_zeros(targets.shape)
    for rows, event in _tiles(target_splits, source_splits):
        distances = _distsq(targets[rows], sources[event]).sqrt()
        repels = (distances < 1) & (target_labels[rows, None] != source_labels[event])
        potentials[rows] = torch.where(repels, charges[event] * (1 - distances), 0).sum(1)
        for axis in range(targets.shape[1]):
            directions = (targets[rows, axis, None] - sources[event, axis]) / distances
            slopes[rows, axis] = -torch.where(repels & (distances > 0), charges[event] * directions, 0).sum(1)
    return potentials, slopes


def condense(
    coords: Tensor, beta: Tensor, scale: Tensor, row_splits: Splits, radius: float, min_beta: float
) -> tuple[Tensor]:
    _checks.require_row_splits(row_splits, len(coords))
    _checks.require_finite(coords, "coords")
    _checks.require_finite(beta, "beta")
    _checks.require(scale.isfinite() & (scale >= 0), scale, "scale", "be finite and at least 0")
    _checks.require_radius(radius, "radius")
    if math.isnan(min_beta):
        refuse("min_beta must be a number, but is nan")
    centres = torch.full_like(beta, -1, dtype=torch.int32)
    max_distsq, can_lead = (coords.new_tensor(radius) * scale).square(), beta > beta.new_tensor(min_beta)
    for begin, end in itertools.pairwise(row_splits.tolist()):
        in_event = centres[begin:end]
        while (candidates := can_lead[begin:end] & (in_event < 0)).any():
            centre = begin + int(torch.where(candidates, beta[begin:end], -math.inf).argmax())
            is_near = _distsq(coords[centre, None], coords[begin:end])[0] <= max_distsq[centre]
            in_event[is_near & (in_event < 0)] = centre
            centres[centre] = centre
    return (centres,)


def knn_edges(
    coords: Tensor,
    row_splits: Splits,
    queries: Tensor,
    query_splits: Splits,
    k: int,
    skips_own_index: bool,
    query_row: int,
) -> tuple[Tensor]:
    _check_search(coords, row_splits, queries, query_splits)
    found = []
    for rows, event in _tiles(query_splits, row_splits):
        _, columns = _smallest(_distsq(queries[rows], coords[event]), min(k, event.stop - event.start))
        own = torch.arange(rows.start, rows.stop, device=coords.device)[:, None]
        edges = torch.stack([own.expand_as(columns), event.start + columns]).flatten(1)
        found.append(edges[:, edges[0] != edges[1]] if skips_own_index else edges)
    return (_joined(found, query_row, coords.device),)


def radius_edges(
    coords: Tensor,
    row_splits: Splits,
    queries: Tensor,
    query_splits: Splits,
    k: int,
    skips_own_index: bool,
    query_row: int,
    radius: float,
) -> tuple[Tensor]:
    _check_search(coords, row_splits, queries, query_splits)
    found = []
    for rows, event in _tiles(query_splits, row_splits):
        is_within = _distsq(queries[rows], coords[event]) < coords.new_tensor(radius * radius)
        if skips_own_index:
            is_within.diagonal(rows.start - event.start).fill_(False)
        is_kept = is_within & (is_within.cumsum(1) <= k)
        found.append(is_kept.nonzero().T + torch.tensor([[rows.start], [event.start]], device=coords.device))
    return (_joined(found, query_row, coords.device),)


def sample_farthest(
    coords: Tensor, row_splits: Splits, sample_splits: Splits, first_picks: Splits
) -> tuple[Tensor]:
    _checks.require_finite(coords, "coords")
    picks = coords.new_empty(int(sample_splits[-1]), dtype=torch.int64)
    for event, (begin, end) in enumerate(itertools.pairwise(row_splits.tolist())):
        points, pick = coords[begin:end], picks.new_tensor([first_picks[event]])
        nearest = points.new_full((1, end - begin), math.inf)
        for turn in range(sample_splits[event], sample_splits[event + 1]):
            picks[turn] = begin + pick[0]
            nearest = torch.minimum(nearest, _distsq(points[pick], points))
            pick = nearest.argmax(1)
    return (picks,)


def _check_search(coords: Tensor, row_splits: Splits, queries: Tensor, query_splits: Splits) -> None:
    _checks.require_row_splits(row_splits, len(coords))
    _checks.require_finite(coords, "coords")
    _checks.require_row_splits(query_splits, len(queries), "query_splits")
    _checks.require_finite(queries, "queries")


def _tiles(query_splits: Splits, row_splits: Splits) -> Iterator[tuple[slice, slice]]:
    """Yield a few queries at a time, each time with all points of their event, if it has any."""
    events = zip(
        itertools.pairwise(query_splits.tolist()), itertools.pairwise(row_splits.tolist()), strict=True
    )
    for (first, last), (begin, end) in events:
        if begin < end:
            step = max(_PAIRS_PER_TILE // (end - begin), 1)
            for row in range(first, last, step):
                yield slice(row, min(row + step, last)), slice(begin, end)


def _distsq(queries: Tensor, points: Tensor) -> Tensor:
    """Return the squared distance of every pair, summed axis by axis as in the kernels.

    A matrix product would be faster, but is not exact.
    """
    distsq = queries.new_zeros((len(queries), len(points)))
    for of_queries, of_points in zip(queries.T, points.T.contiguous(), strict=True):
        gaps = of_queries[:, None] - of_points
        distsq += gaps.mul_(gaps)
    return distsq


def _smallest(values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Return each row's smallest values and their columns. Unlike in `topk`, the lower column wins a tie."""
    last = values.topk(count, largest=False).values[:, -1:]
    is_below, is_tied = values < last, values == last
    room = count - is_below.sum(1, keepdim=True)
    columns = (is_below | (is_tied & (is_tied.cumsum(1) <= room))).nonzero()[:, 1].view(-1, count)
    smallest, order = values.gather(1, columns).sort(stable=True)
    return smallest, columns.gather(1, order)


def _columns(indices: Tensor, points: int) -> Iterator[tuple[int, Tensor, Tensor]]:
    """Yield each column's number, the rows in which it is no padding, and the neighbours there."""
    _checks.require_indices(indices, points)
    for column in range(indices.shape[1]):
        rows = (indices[:, column] >= 0).nonzero()[:, 0]
        yield column, rows, indices[rows, column].long()


def _joined(found: list[Tensor], query_row: int, device: torch.device) -> Tensor:
    """Concatenate edge lists whose row 0 holds the queries, and move those to `query_row`."""
    edges = torch.cat([torch.empty((2, 0), dtype=torch.int64, device=device), *found], 1)
    return edges.flip(0) if query_row else edges
