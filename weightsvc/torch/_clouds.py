"""Point clouds as torch_cluster and PyTorch Geometric pass them, and the searches and sampling in them.

Those libraries tell the events of points by a `batch`, which has each point's event number, or by a `ptr`,
which is row splits. `from_batch` and `from_ptr` turn either into a `Cloud`, which the other functions take.
"""

import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from weightsvc.torch import _arguments, _checks
from weightsvc.torch._arguments import ArgumentError, refuse
from weightsvc.torch._backend import run
from weightsvc.torch._checks import Splits

_Numbers = np.ndarray[Any, np.dtype[np.int64]]


@dataclass(frozen=True)
class Cloud:
    """Points and their events. Empty events are not listed, so a large event number costs nothing."""

    # The caller's name for the points.
    name: str
    # [V, D], float32 or float64.
    points: Tensor
    # The rising numbers of the events that have points, and their row splits.
    events: _Numbers
    splits: Splits
    # The caller's name for a batch or a ptr that was left out.
    missing_batch: str | None = None

    def splits_over(self, events: _Numbers) -> Splits:
        """Return the row splits for a rising list of events that includes all of this cloud's."""
        return np.append(self.splits[np.searchsorted(self.events, events)], len(self.points))


def from_batch(
    points: Tensor, name: str, batch: Tensor | None, batch_name: str, size: int | None = None
) -> Cloud:
    """Return the cloud of points whose events are in a vector of numbers, which all lie below `size`."""
    points = _coordinates(points, name)
    if batch is None:
        return _one_event(points, name, batch_name)
    batch = _arguments.checked(batch, batch_name, _arguments.FLOATS + _arguments.INTEGERS, points.shape[:1])
    if batch.is_floating_point():
        _checks.require(batch == batch.long(), batch, batch_name, "hold whole numbers")
    batch = batch.long()
    events, sizes = (each.cpu().numpy() for each in torch.unique_consecutive(batch, return_counts=True))
    if (events[1:] < events[:-1]).any():
        refuse(f"{batch_name} must be sorted, but is not")
    if len(events) and events[0] < 0:
        refuse(f"{batch_name} must not be negative, but starts with {events[0]}")
    if len(events) and size is not None and events[-1] >= size:
        refuse(f"batch_size must be above every number in {batch_name}, up to {events[-1]}, but is {size}")
    return Cloud(name, points, events, np.append(0, np.cumsum(sizes)))


def from_ptr(points: Tensor, name: str, ptr: Tensor | None, ptr_name: str) -> Cloud:
    """Return the cloud of points whose events are given by row splits."""
    points = _coordinates(points, name)
    if ptr is None:
        return _one_event(points, name, ptr_name)
    splits = _arguments.checked(ptr, ptr_name, _arguments.INTEGERS, [None]).long().cpu().numpy()
    _checks.require_row_splits(splits, len(points), ptr_name)
    events = np.flatnonzero(np.diff(splits))
    return Cloud(name, points, events, np.append(splits[events], len(points)))


def _one_event(points: Tensor, name: str, batch_name: str) -> Cloud:
    """Return the cloud of points that came without a batch or a ptr."""
    if not len(points):
        return Cloud(name, points, events=np.arange(0), splits=np.array([0]))
    return Cloud(name, points, np.array([0]), np.array([0, len(points)]), missing_batch=batch_name)


def _coordinates(points: Tensor, name: str) -> Tensor:
    """Return points as the kernels take them. A vector has one dimension, and integers become float64."""
    points = points.detach()
    if points.dim() == 1:
        points = points[:, None]
    points = _arguments.checked(points, name, _arguments.FLOATS + _arguments.INTEGERS, [None, None])
    if points.shape[1] == 0:
        refuse(f"{name} must have at least one column, but has none")
    dtype = _arguments.at_least_float32(points.dtype) if points.is_floating_point() else torch.float64
    return points.to(dtype).contiguous()


def knn_edges(
    points: Cloud,
    queries: Cloud,
    k: int,
    *,
    cosine: bool = False,
    skips_own_index: bool = False,
    query_row: int = 0,
) -> Tensor:
    """Return the edges from each query to its nearest points. ops/edge_list/problem.h has the options."""
    if not cosine:
        return _search("knn_edges", points, queries, k, skips_own_index, query_row)
    # Among unit vectors, the nearest is the one at the smallest angle.
    unit_points, point_rows = _directions(points)
    if queries is points:
        unit_queries, query_rows = unit_points, point_rows
    else:
        unit_queries, query_rows = _directions(queries)
    edges = _search("knn_edges", unit_points, unit_queries, k, skips_own_index, query_row)
    edges[query_row] = query_rows[edges[query_row]]
    edges[1 - query_row] = point_rows[edges[1 - query_row]]
    return edges


def _directions(cloud: Cloud) -> tuple[Cloud, Tensor]:
    """Return the unit vectors of the points that are not all zeros, and the rows that those came from."""
    _checks.require_finite(cloud.points, cloud.name)
    largest = cloud.points.abs().amax(1, keepdim=True)
    rows = largest[:, 0].nonzero()[:, 0]
    # The points are scaled first, so that no square overflows, and those on one ray stay an exact tie.
    scaled = cloud.points[rows] / largest[rows]
    splits = np.searchsorted(rows.cpu().numpy(), cloud.splits)
    return replace(cloud, points=scaled / scaled.norm(dim=1, keepdim=True), splits=splits), rows


def radius_edges(
    points: Cloud, queries: Cloud, r: float, max_num_neighbors: int, skips_own_index: bool, query_row: int = 0
) -> Tensor:
    _checks.require_radius(r, "r")
    require_positive(max_num_neighbors, "max_num_neighbors")
    return _search("radius_edges", points, queries, max_num_neighbors, skips_own_index, query_row, r)


def nearest_of_each(queries: Cloud, points: Cloud) -> Tensor:
    """Return for each query the index of its nearest point."""
    edges = knn_edges(points, queries, 1)
    if edges.shape[1] < len(queries.points):
        lacking = np.setdiff1d(queries.events, points.events)[0]
        refuse(f"{points.name} must have a point in each event of {queries.name}, but has none in {lacking}")
    return edges[1].clone()


def require_positive(value: int, name: str) -> None:
    if value < 1:
        refuse(f"{name} must be at least 1, but is {value}")


def _search(op: str, points: Cloud, queries: Cloud, *options: int | float) -> Tensor:
    """Run one of the kernels that return edges, on the events that either cloud has."""
    coords, others = points.points, queries.points
    if not len(coords) or not len(others):
        return coords.new_empty((2, 0), dtype=torch.int64)
    _arguments.floats(others, queries.name, [None, coords.shape[1]], coords)
    events = np.union1d(points.events, queries.events)
    missing_batch = points.missing_batch or queries.missing_batch
    if missing_batch and events[-1] > 0:
        refuse(f"{missing_batch} must be given, since the other points have several events")
    if coords.dtype != others.dtype:
        coords, others = coords.double(), others.double()
    with _errors_naming(coords=points.name, queries=queries.name):
        return run(op, coords, points.splits_over(events), others, queries.splits_over(events), *options)[0]


def farthest_points(cloud: Cloud, ratio: Tensor, seed: Tensor | None) -> Tensor:
    """Return the indices of a farthest-point sample of each event. With a seed, each starts at random."""
    ratio = ratio.detach().cpu().flatten()
    if not ((ratio > 0) & (ratio <= 1)).all():
        refuse(f"ratio must lie above 0 and be at most 1, but is {ratio.squeeze().tolist()}")
    if len(ratio) != 1:
        if len(cloud.events) and cloud.events[-1] >= len(ratio):
            refuse(f"ratio must have one value or one for each event, but has none for {cloud.events[-1]}")
        ratio = ratio[cloud.events]
    # torch_cluster multiplies in the type of the points. So 7% of 100 are 7 in float32, and 8 in float64.
    sizes, dtype = np.diff(cloud.splits), cloud.points.dtype
    wanted = (torch.from_numpy(sizes).to(dtype) * ratio.to(dtype)).ceil().long().numpy()
    sample_splits = np.append(0, np.cumsum(np.clip(wanted, 1, sizes)))
    first_picks = np.zeros_like(sizes) if seed is None else np.random.default_rng(int(seed)).integers(sizes)
    with _errors_naming(coords=cloud.name):
        return run("sample_farthest", cloud.points, cloud.splits, sample_splits, first_picks)[0]


@contextlib.contextmanager
def _errors_naming(**callers_names: str) -> Iterator[None]:
    """Put the caller's names for its arguments into the errors of a kernel, which has names of its own."""
    try:
        yield
    except ArgumentError as error:
        message = re.sub("|".join(callers_names), lambda found: callers_names[found[0]], str(error))
        raise ArgumentError(message) from None
