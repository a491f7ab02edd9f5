"""Checks the kernels on a device through PyTorch, up to whole networks, and times them: `make gpu-check`.

It needs only NumPy and PyTorch. PyTorch Geometric's layers are checked if that is installed. The networks get
their trained weights if WEIGHTSVC_TEST_DATA names a folder with them, and random ones otherwise. With the CPU
as its device it takes every step too, on fewer points.
"""

import argparse
import contextlib
import copy
import importlib.util
import itertools
import os
import statistics
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from dgcnn_s3dis import DGCNN
from torch import Tensor, nn

from weightsvc import UnavailableError
from weightsvc._kernels.library import FallbackWarning
from weightsvc.torch import _compiled, cluster, ops

# A check's name, and a function that raises if it fails.
Check = tuple[str, Callable[[], None]]

# Events, points in each, dimensions, k.
SEARCHES = [
    (1, 20_000, 4, 40),
    (1, 100_000, 4, 40),
    (1, 100_000, 6, 64),
    (1, 100_000, 4, 128),
    (1, 1_000_000, 4, 40),
    (64, 1500, 4, 40),
    (8, 2048, 3, 20),
    (8, 1024, 64, 20),
    (8, 4096, 64, 20),
    (128, 128, 128, 16),
]
FEATURES = 64


def random(*shape: int) -> Tensor:
    return torch.rand(shape, generator=torch.Generator().manual_seed(sum(shape)))


def scaled_for(device: torch.device, events: int, points: int) -> tuple[int, int]:
    """Return a size that a CPU gets through in seconds, and a GPU's unchanged."""
    return (min(events, 4), min(points, 2500)) if device.type == "cpu" else (events, points)


def outputs_and_gradients(
    work: Callable[..., Any], inputs: list[Tensor], device: torch.device
) -> list[Tensor]:
    """Run `work` on a device, and return its outputs and the gradients of its inputs and parameters."""
    parameters = []
    if isinstance(work, nn.Module):
        work = copy.deepcopy(work).to(device)
        parameters = list(work.parameters())
    inputs = arriving_late(inputs, device)
    sources = [each.requires_grad_() for each in inputs if each.is_floating_point()] + parameters
    outputs = work(*inputs)
    outputs = list(outputs) if isinstance(outputs, tuple) else [outputs]
    if losses := [(each * random(*each.shape).to(each)).sum() for each in outputs if each.requires_grad]:
        outputs += torch.autograd.grad(sum(losses), sources, materialize_grads=True)
    return [each.detach().cpu() for each in outputs]


def compare_with_cpu(work: Callable[..., Any], inputs: list[Tensor], device: torch.device) -> None:
    """Require the same integers as the CPU's kernels give, and floats that differ by rounding alone.

    Those kernels themselves are compared with their twins of stock ops.
    """
    with on_stock_ops() if device.type == "cpu" else contextlib.nullcontext():
        expected = outputs_and_gradients(work, inputs, torch.device("cpu"))
    with on_a_side_stream(device):
        seen = outputs_and_gradients(work, inputs, device)
    for ours, wanted in zip(seen, expected, strict=True):
        tolerance = 0.0
        if wanted.is_floating_point():
            tolerance = (1e-4 if wanted.dtype == torch.float32 else 1e-9) * max(float(wanted.abs().max()), 1)
        torch.testing.assert_close(ours, wanted, rtol=0, atol=tolerance)


@contextlib.contextmanager
def on_stock_ops() -> Iterator[None]:
    with mock.patch.object(_compiled, "LIBRARY", UnavailableError("It is hidden")), warnings.catch_warnings():
        warnings.simplefilter("ignore", FallbackWarning)
        yield


def on_a_side_stream(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    return torch.cuda.stream(torch.cuda.Stream(device)) if device.type == "cuda" else contextlib.nullcontext()


def arriving_late(tensors: list[Tensor], device: torch.device) -> list[Tensor]:
    """Return copies that are queued behind slow work. A kernel on another stream reads them too early."""
    uploaded = [each.to(device) for each in tensors]
    if device.type == "cuda":
        busy = torch.ones(8192, 8192, device=device)
        torch.mm(busy, busy)
    return [each.clone() for each in uploaded]


def kernel_checks(device: torch.device) -> Iterator[Check]:
    def check(name: str, work: Callable[..., Any], *inputs: Tensor) -> Check:
        return name, partial(compare_with_cpu, work, list(inputs), device)

    for *size, dims, k in SEARCHES:
        shape = (*scaled_for(device, *size), dims)
        yield check(f"select_knn, {list(shape)}, k={k}", lambda x, k=k: ops.select_knn(x, k), random(*shape))

    _, points = scaled_for(device, 1, 100_000)
    splits = [0, 7, 7, 1500, points]
    batch = torch.arange(4).repeat_interleave(torch.tensor(splits).diff())
    x, weights, features, beta = (random(points, width) for width in (3, 40, FEATURES, 1))
    lattice, objects = (x * 8).round(), (weights[:, 0] * 50).long() - 5
    indices, _ = ops.select_knn(x, 40, splits)
    yield check("select_knn, with ties", lambda x: ops.select_knn(x, 81, splits, max_radius=2), lattice)
    yield check("select_knn, identical points", lambda x: ops.select_knn(x, 40), torch.ones(points, 3))
    yield check("select_knn, with queries", lambda x, y: ops.select_knn(x, 40, queries=y), x, 1 - x[::2])
    yield check("gather_knn", ops.gather_knn, x, indices)
    yield check("accumulate_knn", ops.accumulate_knn, weights, features, indices)
    yield check("push_knn", ops.push_knn, weights, features, indices)
    yield check("accumulate_knn, few shared neighbours", ops.accumulate_knn, weights, features, indices % 50)
    yield check("condense", lambda x, beta: ops.condense(x, beta, splits, radius=0.2, min_beta=0.5), x, beta)
    yield check(
        "condensation_loss", lambda *hits: ops.condensation_loss(*hits, splits), x, 0.9 * beta, objects
    )
    # Reading a batch waits for the stream, so only a call without one shows a kernel that starts too early.
    yield check("knn_graph, one event", lambda x: cluster.knn_graph(x, 8), x)
    yield check("radius_graph, one event", lambda x: cluster.radius_graph(x, 0.05), x)
    yield check("fps, one event", lambda x: cluster.fps(x, None, 0.01, False), x)
    for name, cloud in (("", x), (", with ties", lattice / 8)):
        yield check(f"knn{name}", lambda x, batch: cluster.knn(x, 1 - x, 16, batch, batch), cloud, batch)
        yield check(f"knn_graph{name}", lambda x, batch: cluster.knn_graph(x, 40, batch), cloud, batch)
        yield check(
            f"radius{name}", lambda x, batch: cluster.radius(x, 1 - x, 0.1, batch, batch), cloud, batch
        )
        yield check(
            f"radius_graph{name}", lambda x, batch: cluster.radius_graph(x, 0.25, batch), cloud, batch
        )
        yield check(f"fps{name}", lambda x, batch: cluster.fps(x, batch, 0.05, False), cloud, batch)
        yield check(f"nearest{name}", lambda x, batch: cluster.nearest(x, 1 - x, batch, batch), cloud, batch)


class ParticleNet(nn.Module):
    """The network of examples/jetnet_particlenet.py, without PyTorch Geometric."""

    def __init__(self) -> None:
        super().__init__()
        self.edge_nets = nn.ModuleList()
        for inputs, width in ((3, 64), (67, 128), (195, 256)):
            units = (
                [nn.Linear(n, width), nn.BatchNorm1d(width), nn.ReLU()] for n in (2 * inputs, width, width)
            )
            self.edge_nets.append(nn.ModuleDict({"model": nn.Sequential(*itertools.chain(*units))}))
        self.fc1, self.fc2 = nn.Sequential(nn.Linear(451, 256), nn.ReLU()), nn.Linear(256, 5)

    def forward(self, jets: Tensor) -> Tensor:
        batch, x = (
            torch.arange(len(jets), device=jets.device).repeat_interleave(jets.shape[1]),
            jets.flatten(0, 1),
        )
        for number, network in enumerate(self.edge_nets):
            others, own = cluster.knn_graph(x if number else x[:, :2], 16, batch)
            edges = network["model"](torch.cat([x[own], x[others] - x[own]], 1))
            sums = edges.new_zeros(len(x), edges.shape[1]).index_add(0, own, edges)
            x = torch.cat([sums / own.bincount()[:, None], x], 1)
        return self.fc2(self.fc1(x.unflatten(0, jets.shape[:2]).mean(1)))


def network_checks(device: torch.device) -> Iterator[Check]:
    data = os.environ.get("WEIGHTSVC_TEST_DATA")
    for network, inputs, file, inputs_name in (
        (ParticleNet(), random(8, 30, 3), "jetnet_particlenet/pnet_state_dict.pt", "jets"),
        (DGCNN(), random(2, 256, 9), "dgcnn_s3dis/model_6.t7", "points"),
    ):
        name = type(network).__name__
        if data:
            path = Path(data, "gnn", file)
            stored = torch.load(path, map_location="cpu", weights_only=True)
            stored = {key.removeprefix("module."): value for key, value in stored.items()}
            network.load_state_dict({key: stored[key] for key in network.state_dict()})
            with np.load(path.with_name("reference.npz")) as reference:
                given, logits = (torch.from_numpy(reference[key]) for key in (inputs_name, "logits"))
            yield f"{name}, its authors' logits", partial(compare_logits, network, given, logits, device)
        # In float64, so that no rounding in the layers before a search changes its result.
        yield (
            f"{name}, a training step",
            partial(compare_with_cpu, Trained(network), [inputs.double()], device),
        )


def compare_logits(network: nn.Module, inputs: Tensor, expected: Tensor, device: torch.device) -> None:
    with torch.no_grad():
        logits = copy.deepcopy(network).to(device).eval()(inputs.to(device))
    torch.testing.assert_close(logits.cpu().double(), expected, rtol=0, atol=1e-4)


class Trained(nn.Module):
    """Takes one step of training on its inputs, and then returns the network's outputs for them."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = copy.deepcopy(network).double().train()

    def forward(self, inputs: Tensor) -> Tensor:
        self.network(inputs.detach()).square().mean().backward()
        torch.optim.SGD(self.parameters(), lr=1e-3).step()
        return self.network(inputs)


def pyg_checks(device: torch.device) -> Iterator[Check]:
    if importlib.util.find_spec("torch_geometric") is None:
        print("PyTorch Geometric is not installed, so its layers are not checked.")
        return
    cluster.install()
    from torch_geometric import nn as pyg

    class SetAbstraction(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.convolution = pyg.PointNetConv(nn.Linear(11, 16), add_self_loops=False)

        def forward(self, x: Tensor, pos: Tensor, batch: Tensor) -> Tensor:
            picks = pyg.fps(pos, batch, 0.25, random_start=False)
            edges = pyg.radius(pos, pos[picks], 0.2, batch, batch[picks])
            return self.convolution((x, x[picks]), (pos, pos[picks]), edges.flip(0))

    x, pos = random(3000, 8).double(), random(3000, 3).double()
    batch = (torch.arange(3000) >= 500).long()
    for layer, inputs in (
        (pyg.GravNetConv(8, 16, 4, 16, k=20), [x, batch]),
        (pyg.DynamicEdgeConv(nn.Linear(16, 16), k=20), [x, batch]),
        (pyg.XConv(8, 16, dim=3, kernel_size=8, dilation=2), [x, pos, batch]),
        (SetAbstraction(), [x, pos, batch]),
    ):
        yield type(layer).__name__, partial(compare_with_cpu, layer.double(), inputs, device)


def milliseconds(work: Callable[[], Any], device: torch.device) -> float:
    """Return the median time of a few runs, after one that warms up."""
    times = []
    for _ in range(6):
        start = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times[1:])


def cdist_and_topk(x: Tensor, k: int) -> None:
    queries_at_once = max(2**28 // (x.shape[0] * x.shape[1]), 1)
    for queries in x.split(queries_at_once, dim=1):
        torch.cdist(queries, x).topk(k, largest=False)


def gather_and_pool(weights: Tensor, features: Tensor, indices: Tensor) -> Tensor:
    """Compute accumulate_knn for a dense batch in PyTorch's own ops."""
    events = torch.arange(len(indices), device=indices.device)[:, None, None]
    messages = features[events, indices] * weights[..., None]
    return torch.cat([messages.mean(2), messages.amax(2)], 2)


def with_gradients(work: Callable[..., Tensor], *inputs: Tensor) -> None:
    output = work(*inputs)
    torch.autograd.grad(output, [each for each in inputs if each.requires_grad], output)


def print_search_times(shape: tuple[int, int, int], k: int, device: torch.device) -> None:
    x = random(*shape).to(device)
    indices, _ = ops.select_knn(x, k)
    weights, features = (random(*shape[:2], n).to(device).requires_grad_() for n in (k, FEATURES))
    graph = (weights, features, indices)
    cells = [f"{list(shape)}, k={k}"]
    for work, peer in (
        (partial(ops.select_knn, x, k), partial(cdist_and_topk, x, k)),
        (
            partial(with_gradients, ops.accumulate_knn, *graph),
            partial(with_gradients, gather_and_pool, *graph),
        ),
    ):
        ours = milliseconds(work, device)
        # On a million points the peers would take minutes, or more memory than most cards have.
        ratio = f"{milliseconds(peer, device) / ours:.1f}x" if shape[1] <= 100_000 else ""
        cells += [f"{ours:.2f} ms", ratio]
    print("|", " | ".join(cells), "|", flush=True)


def print_times(device: torch.device) -> None:
    print(
        "\n| points | select_knn | cdist with topk | accumulate_knn with gradients | indexing and pooling |"
    )
    print("| --- |" + " --: |" * 4)
    for *size, dims, k in SEARCHES:
        print_search_times((*scaled_for(device, *size), dims), k, device)
    x = random(scaled_for(device, 1, 20_000)[1], 3).to(device)
    print(f"\n| on {len(x):,} points | time |\n| --- | --: |")
    for name, work in {
        "knn_graph, k=16": lambda: cluster.knn_graph(x, 16),
        "radius_graph, r=0.07": lambda: cluster.radius_graph(x, 0.07),
        "fps, a quarter": lambda: cluster.fps(x, ratio=0.25),
    }.items():
        print(f"| {name} | {milliseconds(work, device):.2f} ms |")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cuda")
    device = parser.parse_args().device
    torch.manual_seed(0)
    # By default cuDNN's convolutions use TF32, which has too few digits for the reference logits.
    torch.backends.cudnn.allow_tf32 = False
    card = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    print(f"{card}, PyTorch {torch.__version__}, {ops.backend(device)} kernels")
    if ops.backend(device) == "torch":
        ops.select_knn(torch.zeros(1, 1, device=device), 1)  # Its warning tells the reason.
        print("FAILED: the compiled kernels do not run on this device.")
        return 1

    failures = 0
    for name, check in itertools.chain(kernel_checks(device), network_checks(device), pyg_checks(device)):
        try:
            check()
            print(f"ok: {name}", flush=True)
        except Exception:
            failures += 1
            print(f"FAILED: {name}\n{traceback.format_exc()}", flush=True)
    print_times(device)
    print(f"\n{failures} checks failed." if failures else "\nAll checks passed.")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
