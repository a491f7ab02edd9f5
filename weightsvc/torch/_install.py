"""Puts weightsvc.torch.cluster where other code looks for torch_cluster and for pyg-lib."""

import importlib
import importlib.machinery
import importlib.util
import sys
from types import ModuleType

import torch
from torch import Tensor

from weightsvc.torch import _cluster_operators

# The release of torch_cluster whose signatures are followed, and its modules with their functions.
_TORCH_CLUSTER_VERSION = "1.6.3"
_TORCH_CLUSTER_MODULES = {
    "fps": ["fps"],
    "knn": ["knn", "knn_graph"],
    "nearest": ["nearest"],
    "radius": ["radius", "radius_graph"],
}

# The operators that are defined here last as long as this object does.
_PYG_LIBRARY = torch.library.Library("pyg", "FRAGMENT")


def install(ours: ModuleType) -> None:
    """Install `ours`, which is weightsvc.torch.cluster, wherever no real package does the job."""
    # PyTorch Geometric looks for torch_cluster as it is imported. If it found ours, release 2.7 would ask it
    # for functions that it lacks, and 2.8 would warn that it is not needed.
    has_pyg = importlib.util.find_spec("torch_geometric") is not None
    pyg = importlib.import_module("torch_geometric") if has_pyg else None
    torch_cluster = _provide_torch_cluster(ours)
    if pyg is None:
        return
    if hasattr(pyg.typing, "WITH_KNN"):
        _provide_pyg_operators(pyg, ours)
    elif not pyg.typing.WITH_TORCH_CLUSTER:
        _hand_to_older_pyg(pyg, torch_cluster)


def _provide_torch_cluster(ours: ModuleType) -> ModuleType:
    try:
        return importlib.import_module("torch_cluster")
    except (ImportError, OSError, RuntimeError):
        # One that was built for another PyTorch or CUDA fails with the last two, and provides nothing.
        pass
    package = _new_module("torch_cluster", is_package=True)
    vars(package)["__version__"] = _TORCH_CLUSTER_VERSION
    for module_name, names in _TORCH_CLUSTER_MODULES.items():
        functions = {name: getattr(ours, name) for name in names}
        vars(_new_module(f"torch_cluster.{module_name}")).update(functions)
        vars(package).update(functions)
    return package


def _new_module(name: str, is_package: bool = False) -> ModuleType:
    spec = importlib.machinery.ModuleSpec(name, None, origin="weightsvc.torch.cluster", is_package=is_package)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    return module


def _provide_pyg_operators(pyg: ModuleType, ours: ModuleType) -> None:
    """From 2.8 on, it calls torch.ops.pyg.knn if WITH_KNN is set, and so on, and reads those flags late."""

    def fps(src: Tensor, ptr: Tensor, ratio: float, random_start: bool) -> Tensor:
        return ours.fps(src, ratio=ratio, random_start=random_start, ptr=ptr)

    pair = "Tensor x, Tensor y, Tensor? ptr_x, Tensor? ptr_y"
    operators = {
        "knn": (f"{pair}, int k, bool cosine, int num_workers", _cluster_operators.pyg_knn),
        "radius": (
            f"{pair}, float r, int max_num_neighbors, int num_workers, bool ignore_same_index",
            _cluster_operators.pyg_radius,
        ),
        "fps": ("Tensor src, Tensor ptr, float ratio, bool random_start", fps),
        "nearest": (pair, _cluster_operators.pyg_nearest),
    }
    for name, (parameters, function) in operators.items():
        if not hasattr(torch.ops.pyg, name):
            _PYG_LIBRARY.define(f"{name}({parameters}) -> Tensor", tags=[torch.Tag.pt2_compliant_tag])
            _PYG_LIBRARY.impl(name, function, "CompositeImplicitAutograd")
        setattr(pyg.typing, f"WITH_{name.upper()}", True)


def _hand_to_older_pyg(pyg: ModuleType, torch_cluster: ModuleType) -> None:
    """Up to 2.7, its modules take what they need from torch_cluster as they are imported."""
    pyg.nn.pool.torch_cluster = torch_cluster
    pyg.nn.conv.edge_conv.knn = pyg.nn.conv.gravnet_conv.knn = torch_cluster.knn
    pyg.nn.conv.x_conv.knn_graph = torch_cluster.knn_graph
    pyg.typing.WITH_TORCH_CLUSTER_BATCH_SIZE = True
