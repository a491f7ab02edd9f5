"""A drop-in for the searches and the sampling of torch_cluster, with its signatures.

Where its code for CPUs and for GPUs differ, this does what the latter does. The lower index wins every tie.
A `batch` is a sorted vector with the number of each point's event, and neighbours never cross events.
`batch_size` only has to lie above those numbers. `num_workers` is ignored: threads follow
`torch.set_num_threads`. TorchScript compiles the searches and the sampling.
"""

import sys

import torch
from torch import Tensor

# Importing _install also registers the operators that are called below.
from weightsvc.torch import _arguments, _install

__all__ = ["fps", "install", "knn", "knn_graph", "nearest", "radius", "radius_graph"]


def install() -> None:
    """Make PyTorch Geometric and `import torch_cluster` use these functions, for the rest of the process.

    Whatever a real torch_cluster or pyg-lib provides stays as it is. It may be called more than once, and
    before or after PyTorch Geometric is imported.
    """
    _install.install(sys.modules[__name__])


def knn(
    x: Tensor,
    y: Tensor,
    k: int,
    batch_x: Tensor | None = None,
    batch_y: Tensor | None = None,
    cosine: bool = False,
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    """Return the edges from each point of `y` to its `k` nearest in `x`, the nearest first.

    The result is [2, E]: row 0 holds indices into `y`, and row 1 indices into `x`. With `cosine`, points are
    compared by their angle, and one that is all zeros has no edges. `batch_size` is the number of events.
    """
    return torch.ops.weightsvc.knn(x, y, k, batch_x, batch_y, cosine, batch_size)


def knn_graph(
    x: Tensor,
    k: int,
    batch: Tensor | None = None,
    loop: bool = False,
    flow: str = "source_to_target",
    cosine: bool = False,
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    """Return the edges between each point and its `k` nearest.

    Without `loop`, it finds k + 1 and drops the point itself, so a point with more duplicates than that may
    keep k + 1. With the default `flow`, row 0 holds the neighbours, and with "target_to_source" row 1 does.
    """
    return torch.ops.weightsvc.knn_graph(x, k, batch, loop, flow, cosine, batch_size)


def radius(
    x: Tensor,
    y: Tensor,
    r: float,
    batch_x: Tensor | None = None,
    batch_y: Tensor | None = None,
    max_num_neighbors: int = 32,
    num_workers: int = 1,
    batch_size: int | None = None,
    ignore_same_index: bool = False,
) -> Tensor:
    """Return the edges from each point of `y` to the points of `x` that are nearer than `r`, by rising index.

    The rows are those of `knn`. Of more than `max_num_neighbors`, those of the lowest indices are kept.
    """
    return torch.ops.weightsvc.radius(
        x, y, r, batch_x, batch_y, max_num_neighbors, batch_size, ignore_same_index
    )


def radius_graph(
    x: Tensor,
    r: float,
    batch: Tensor | None = None,
    loop: bool = False,
    max_num_neighbors: int = 32,
    flow: str = "source_to_target",
    num_workers: int = 1,
    batch_size: int | None = None,
) -> Tensor:
    """Return the edges between each point and those nearer than `r`, as `radius` finds them.

    Without `loop`, the point itself is skipped and does not count. The rows are those of `knn_graph`.
    """
    return torch.ops.weightsvc.radius_graph(x, r, batch, loop, max_num_neighbors, flow, batch_size)


def fps(
    src: Tensor,
    batch: Tensor | None = None,
    ratio: Tensor | float | None = None,
    random_start: bool = True,
    batch_size: int | None = None,
    ptr: Tensor | list[int] | None = None,
) -> Tensor:
    """Return the indices of `ceil(n * ratio)` of each event's n points, by farthest-point sampling.

    They come in the order picked. The first is the event's first point, or with `random_start` one that
    PyTorch's generator picks. `ratio` is 0.5 by default, and may have a value for each event. `ptr`, where
    each event starts and then the number of points, takes the place of `batch`.
    """
    if isinstance(ratio, Tensor):
        ratios = ratio
    elif ratio is None:
        ratios = torch.full((), 0.5, device="cpu")
    else:
        if not torch.jit.is_scripting():
            ratio = _arguments.number(ratio, "ratio")
        ratios = torch.ones((), dtype=torch.float64, device="cpu") * ratio
    splits: Tensor | None = None
    if isinstance(ptr, Tensor):
        splits = ptr
    elif ptr is not None:
        splits = torch.tensor(ptr, device="cpu")
    # Drawn here, so that the operator is a function of its arguments, which a compiler may assume.
    seed = torch.randint(1 << 62, (), device="cpu") if random_start else None
    return torch.ops.weightsvc.fps(src, batch, ratios, seed, batch_size, splits)


def nearest(x: Tensor, y: Tensor, batch_x: Tensor | None = None, batch_y: Tensor | None = None) -> Tensor:
    """Return for each point of `x` the index of the nearest in `y`."""
    return torch.ops.weightsvc.nearest(x, y, batch_x, batch_y)
