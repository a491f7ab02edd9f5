"""A drop-in for the searches and the sampling of torch_cluster, with its signatures.

Where its code for CPUs and for GPUs differ, this does what the latter does. The lower index wins every tie.
A `batch` is a sorted vector with the number of each point's event, and neighbours never cross events.
`batch_size` only has to lie above those numbers. `num_workers` is ignored: threads follow
`torch.set_num_threads`. TorchScript compiles the searches and the sampling.
"""

import contextlib
import importlib
import importlib.machinery
import importlib.util
import sys
from collections.abc import Callable
from types import ModuleType

import torch
from torch import Tensor

# Importing _cluster_operators registers the operators under torch.ops.weightsvc that are called below.
from weightsvc.torch import _arguments, _cluster_operators

__all__ = ["fps", "install", "knn", "knn_graph", "nearest", "radius", "radius_graph"]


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
    # The seed is drawn here, because a compiler may assume that an operator depends only on its arguments.
    seed = torch.randint(1 << 62, (), device="cpu") if random_start else None
    return torch.ops.weightsvc.fps(src, batch, ratios, seed, batch_size, splits)


def nearest(x: Tensor, y: Tensor, batch_x: Tensor | None = None, batch_y: Tensor | None = None) -> Tensor:
    """Return for each point of `x` the index of the nearest in `y`."""
    return torch.ops.weightsvc.nearest(x, y, batch_x, batch_y)


# Installing these functions where other code looks for torch_cluster and for pyg-lib.

# The release of torch_cluster whose signatures are followed, and its modules with their functions.
_TORCH_CLUSTER_VERSION = "1.6.3"
_TORCH_CLUSTER_MODULES: dict[str, list[Callable[..., Tensor]]] = {
    "fps": [fps],
    "knn": [knn, knn_graph],
    "nearest": [nearest],
    "radius": [radius, radius_graph],
}

# The operators that are defined in this library last as long as this object does.
_PYG_LIBRARY = torch.library.Library("pyg", "FRAGMENT")


def install() -> None:
    """Make PyTorch Geometric and `import torch_cluster` use these functions, for the rest of the process.

    Whatever a real torch_cluster or pyg-lib provides stays as it is. It may be called more than once, and
    before or after PyTorch Geometric is imported.
    """
    # PyTorch Geometric looks for torch_cluster as it is imported, so it is imported first. If it found ours,
    # release 2.7 would ask for functions that ours lacks, and 2.8 would warn that it is not needed.
    has_pyg = importlib.util.find_spec("torch_geometric") is not None
    pyg = importlib.import_module("torch_geometric") if has_pyg else None
    torch_cluster = _provide_torch_cluster()
    if pyg is None:
        return
    if hasattr(pyg.typing, "WITH_KNN"):
        _provide_pyg_operators(pyg)
    elif not pyg.typing.WITH_TORCH_CLUSTER:
        _patch_older_pyg(pyg, torch_cluster)


def _provide_torch_cluster() -> ModuleType:
    """Return the real torch_cluster if it loads, and else put a package of our functions in its place."""
    # A torch_cluster that was built for another PyTorch or CUDA fails with OSError or RuntimeError.
    with contextlib.suppress(ImportError, OSError, RuntimeError):
        return importlib.import_module("torch_cluster")
    package = _new_module("torch_cluster", is_package=True)
    vars(package)["__version__"] = _TORCH_CLUSTER_VERSION
    for module_name, functions in _TORCH_CLUSTER_MODULES.items():
        module = _new_module(f"torch_cluster.{module_name}")
        for function in functions:
            setattr(module, function.__name__, function)
            setattr(package, function.__name__, function)
    return package


def _new_module(name: str, is_package: bool = False) -> ModuleType:
    """Return an empty module that `import` finds under this name."""
    spec = importlib.machinery.ModuleSpec(name, None, origin=__name__, is_package=is_package)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    return module


def _provide_pyg_operators(pyg: ModuleType) -> None:
    """Define the operators of pyg-lib that PyTorch Geometric calls from release 2.8 on.

    It calls torch.ops.pyg.knn if its flag WITH_KNN is set, and so on, and reads those flags at each call.
    """

    def pyg_fps(src: Tensor, ptr: Tensor, ratio: float, random_start: bool) -> Tensor:
        return fps(src, ratio=ratio, random_start=random_start, ptr=ptr)

    pair = "Tensor x, Tensor y, Tensor? ptr_x, Tensor? ptr_y"
    operators = {
        "knn": (f"{pair}, int k, bool cosine, int num_workers", _cluster_operators.pyg_knn),
        "radius": (
            f"{pair}, float r, int max_num_neighbors, int num_workers, bool ignore_same_index",
            _cluster_operators.pyg_radius,
        ),
        "fps": ("Tensor src, Tensor ptr, float ratio, bool random_start", pyg_fps),
        "nearest": (pair, _cluster_operators.pyg_nearest),
    }
    for name, (parameters, function) in operators.items():
        if not hasattr(torch.ops.pyg, name):
            _PYG_LIBRARY.define(f"{name}({parameters}) -> Tensor", tags=[torch.Tag.pt2_compliant_tag])
            _PYG_LIBRARY.impl(name, function, "CompositeImplicitAutograd")
        setattr(pyg.typing, f"WITH_{name.upper()}", True)


def _patch_older_pyg(pyg: ModuleType, torch_cluster: ModuleType) -> None:
    """Set the names that the modules of PyTorch Geometric up to 2.7 import from torch_cluster, if found."""
    pyg.nn.pool.torch_cluster = torch_cluster
    pyg.nn.conv.edge_conv.knn = pyg.nn.conv.gravnet_conv.knn = torch_cluster.knn
    pyg.nn.conv.x_conv.knn_graph = torch_cluster.knn_graph
    pyg.typing.WITH_TORCH_CLUSTER_BATCH_SIZE = True
