"""The functions of weightsvc.torch.cluster as PyTorch operators, and those that PyTorch Geometric 2.8 calls.

All of a function's work lies inside its operator, since the sizes of its arrays depend on values. Exported
programs hold the names and the signatures, so neither may change.
"""

from typing import Any

import torch
from torch import Tensor

from weightsvc.torch import _clouds
from weightsvc.torch._arguments import refuse
from weightsvc.torch._clouds import from_batch, from_ptr
from weightsvc.torch._registration import operator

_QUERY_ROWS = {"target_to_source": 0, "source_to_target": 1}


# These three tell a compiler the shapes and types of an operator's outputs.


def _some_edges(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty((2, torch.library.get_ctx().new_dynamic_size()), dtype=torch.int64)


def _some_indices(src: Tensor, *_: Any) -> Tensor:
    return src.new_empty(torch.library.get_ctx().new_dynamic_size(), dtype=torch.int64)


def _an_index_for_each(x: Tensor, *_: Any) -> Tensor:
    return x.new_empty(x.shape[:1], dtype=torch.int64)


def _query_row(flow: str) -> int:
    """Return the row of an edge list that holds the queries. The other row holds their neighbours."""
    if flow not in _QUERY_ROWS:
        refuse(f'flow must be "source_to_target" or "target_to_source", but is {flow!r}')
    return _QUERY_ROWS[flow]


@operator(_some_edges)
def knn(
    x: Tensor,
    y: Tensor,
    k: int,
    batch_x: Tensor | None,
    batch_y: Tensor | None,
    cosine: bool,
    batch_size: int | None,
) -> Tensor:
    _clouds.require_positive(k, "k")
    points = from_batch(x, "x", batch_x, "batch_x", batch_size)
    return _clouds.knn_edges(points, from_batch(y, "y", batch_y, "batch_y", batch_size), k, cosine=cosine)


@operator(_some_edges)
def knn_graph(
    x: Tensor, k: int, batch: Tensor | None, loop: bool, flow: str, cosine: bool, batch_size: int | None
) -> Tensor:
    _clouds.require_positive(k, "k")
    cloud = from_batch(x, "x", batch, "batch", batch_size)
    searched = k if loop else min(k, len(x)) + 1
    return _clouds.knn_edges(
        cloud, cloud, searched, cosine=cosine, skips_own_index=not loop, query_row=_query_row(flow)
    )


@operator(_some_edges)
def radius(
    x: Tensor,
    y: Tensor,
    r: float,
    batch_x: Tensor | None,
    batch_y: Tensor | None,
    max_num_neighbors: int,
    batch_size: int | None,
    ignore_same_index: bool,
) -> Tensor:
    points = from_batch(x, "x", batch_x, "batch_x", batch_size)
    queries = from_batch(y, "y", batch_y, "batch_y", batch_size)
    return _clouds.radius_edges(points, queries, r, max_num_neighbors, ignore_same_index)


@operator(_some_edges)
def radius_graph(
    x: Tensor,
    r: float,
    batch: Tensor | None,
    loop: bool,
    max_num_neighbors: int,
    flow: str,
    batch_size: int | None,
) -> Tensor:
    cloud = from_batch(x, "x", batch, "batch", batch_size)
    return _clouds.radius_edges(cloud, cloud, r, max_num_neighbors, not loop, _query_row(flow))


@operator(_some_indices)
def fps(
    src: Tensor,
    batch: Tensor | None,
    ratio: Tensor,
    seed: Tensor | None,
    batch_size: int | None,
    ptr: Tensor | None,
) -> Tensor:
    if src.dim() > 2:
        src = src.flatten(1)
    if ptr is None:
        cloud = from_batch(src, "src", batch, "batch", batch_size)
    else:
        cloud = from_ptr(src, "src", ptr, "ptr")
    return _clouds.farthest_points(cloud, ratio, seed)


@operator(_an_index_for_each)
def nearest(x: Tensor, y: Tensor, batch_x: Tensor | None, batch_y: Tensor | None) -> Tensor:
    return _clouds.nearest_of_each(
        from_batch(x, "x", batch_x, "batch_x"), from_batch(y, "y", batch_y, "batch_y")
    )


# PyTorch Geometric gives row splits in place of batches.


@operator(_some_edges)
def pyg_knn(
    x: Tensor, y: Tensor, ptr_x: Tensor | None, ptr_y: Tensor | None, k: int, cosine: bool, num_workers: int
) -> Tensor:
    _clouds.require_positive(k, "k")
    return _clouds.knn_edges(
        from_ptr(x, "x", ptr_x, "ptr_x"), from_ptr(y, "y", ptr_y, "ptr_y"), k, cosine=cosine
    )


@operator(_some_edges)
def pyg_radius(
    x: Tensor,
    y: Tensor,
    ptr_x: Tensor | None,
    ptr_y: Tensor | None,
    r: float,
    max_num_neighbors: int,
    num_workers: int,
    ignore_same_index: bool,
) -> Tensor:
    points, queries = from_ptr(x, "x", ptr_x, "ptr_x"), from_ptr(y, "y", ptr_y, "ptr_y")
    return _clouds.radius_edges(points, queries, r, max_num_neighbors, ignore_same_index)


@operator(_an_index_for_each)
def pyg_nearest(x: Tensor, y: Tensor, ptr_x: Tensor | None, ptr_y: Tensor | None) -> Tensor:
    return _clouds.nearest_of_each(from_ptr(x, "x", ptr_x, "ptr_x"), from_ptr(y, "y", ptr_y, "ptr_y"))
