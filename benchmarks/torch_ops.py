"""The graph ops on the CPU, through PyTorch, against their peers: `python -m benchmarks.torch_ops`.

It needs PyTorch and PyTorch Geometric. The parts that race torch_cluster run only if that is installed.
"""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any
from unittest import mock

import numpy as np
import torch
from pykdtree.kdtree import KDTree
from torch import Tensor

from benchmarks.race import print_header, print_row, race, run_parts
from weightsvc.torch import cluster, ops

HAS_TORCH_CLUSTER = importlib.util.find_spec("torch_cluster") is not None


def graph(rounds: int) -> None:
    x, k = torch.rand(100_000, 4), 40

    def check(results: dict[str, Any]) -> None:
        neighbours, points = results["ours"]
        distances = (x[neighbours] - x[points]).norm(dim=1).view(-1, k)
        np.testing.assert_allclose(distances, results["peer"][0][:, 1:], rtol=1e-4)

    contenders = {
        "ours": lambda: cluster.knn_graph(x, k),
        "peer": lambda: KDTree(x.numpy()).query(x.numpy(), k + 1),
    }
    seconds = race(contenders, check, rounds)
    print_row("`knn_graph`, 100,000 points, D=4, k=40", seconds["ours"], "pykdtree", seconds["peer"])


def product_and_topk(x: Tensor, k: int) -> Any:
    """Search as DGCNN's authors do."""
    squares = x.square().sum(2, keepdim=True)
    return (2 * (x @ x.mT) - squares - squares.mT).topk(k)


def dense(rounds: int) -> None:
    def check(results: dict[str, Any]) -> None:
        np.testing.assert_allclose(results["ours"][1], -results["peer"].values, atol=1e-3)

    for shape, k in (([8, 2048, 3], 20), ([8, 1024, 64], 20), ([128, 128, 128], 16)):
        x = torch.randn(shape)
        contenders = {
            "ours": functools.partial(ops.select_knn, x, k),
            "peer": functools.partial(product_and_topk, x, k),
        }
        seconds = race(contenders, check, rounds)
        print_row(f"`select_knn`, {shape}, k={k}", seconds["ours"], "a product with `topk`", seconds["peer"])


def race_torch_cluster(
    work: str, call: Callable[[Any], Any], same: Callable[[Any, Any], bool], rounds: int
) -> None:
    """Time `call(module)` with our module and with torch_cluster."""
    import torch_cluster

    def check(results: dict[str, Any]) -> None:
        assert same(results["ours"], results["peer"])

    seconds = race({"ours": lambda: call(cluster), "peer": lambda: call(torch_cluster)}, check, rounds)
    print_row(work, seconds["ours"], "torch_cluster", seconds["peer"])


def functions(rounds: int) -> None:
    x = torch.rand(20_000, 3)
    y = x[::4].contiguous()

    # torch_cluster's CPU code gives a query's neighbours in another order, and keeps other ones at the cap.
    def same_edges(ours: Tensor, theirs: Tensor) -> bool:
        return torch.equal(ours.unique(dim=1), theirs.unique(dim=1))

    def same_counts(ours: Tensor, theirs: Tensor) -> bool:
        return torch.equal(ours[0], theirs[0])

    for work, call, same in (
        ("`knn`, k=16, for all", lambda module: module.knn(x, x, 16), same_edges),
        ("`knn`, k=16, for a quarter", lambda module: module.knn(x, y, 16), same_edges),
        ("`radius`, r=0.05, for all", lambda module: module.radius(x, x, 0.05), same_edges),
        ("`radius`, r=0.05, for a quarter", lambda module: module.radius(x, y, 0.05), same_edges),
        ("`radius`, r=0.1, for all", lambda module: module.radius(x, x, 0.1), same_counts),
        ("`radius`, r=0.1, for a quarter", lambda module: module.radius(x, y, 0.1), same_counts),
        ("`fps` of a quarter", lambda module: module.fps(x, None, 0.25, False), torch.equal),
    ):
        race_torch_cluster(f"{work} of 20,000 points", call, same, rounds)


def training(rounds: int) -> None:
    cluster.install()
    from torch_geometric import nn as pyg

    def step(layer: torch.nn.Module, module: Any) -> Tensor:
        """Run a training step whose search is `module.knn`.

        PyTorch Geometric 2.8 cannot use torch_cluster, so both contenders are put in place of its operator.
        """
        layer.zero_grad()
        with mock.patch.object(
            torch.ops.pyg, "knn", lambda x, y, *_: module.knn(x, y, layer.k, batch, batch)
        ):
            loss = layer(features, batch).square().mean()
        loss.backward()
        return loss.detach()

    features, batch = torch.randn(16 * 1024, 64), torch.arange(16).repeat_interleave(1024)
    for layer in (pyg.DynamicEdgeConv(pyg.MLP([128, 64, 64]), 20), pyg.GravNetConv(64, 64, 4, 64, 40)):
        work = f"a training step of {type(layer).__name__}, 16 events of 1,024, k={layer.k}"
        race_torch_cluster(work, functools.partial(step, layer), torch.allclose, rounds)


if __name__ == "__main__":
    torch.manual_seed(0)
    print_header(f"{ops.backend()} kernels", f"PyTorch {torch.__version__}")
    parts = [graph, dense]
    if HAS_TORCH_CLUSTER:
        parts += [functions, training]
    run_parts(__doc__, *parts)
