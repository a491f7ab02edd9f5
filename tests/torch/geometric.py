"""PyTorch Geometric's layers on our kernels, beside the same layers on a brute-force graph.

test_install.py runs this with each release of PyTorch Geometric, in a process of its own.
"""

from unittest import mock

import torch
import torch_geometric
from torch import nn
from torch_geometric import nn as pyg
from torch_geometric import transforms
from torch_geometric.data import Data

from tests.torch import brute_force
from weightsvc.torch import _clouds

torch.manual_seed(0)
X, POS = torch.rand(90, 5, dtype=torch.float64), torch.rand(90, 3, dtype=torch.float64)
BATCH = torch.tensor([0, 2, 3]).repeat_interleave(torch.tensor([20, 30, 40]))


class SetAbstraction(nn.Module):
    """PointNet++'s way down to fewer points, and its way back."""

    def __init__(self):
        super().__init__()
        self.convolution = pyg.PointNetConv(nn.Linear(8, 4), add_self_loops=False)

    def forward(self, x, pos, batch):
        picks = pyg.fps(pos, batch, 0.25, random_start=False)
        edges = pyg.radius(pos, pos[picks], 0.5, batch, batch[picks], max_num_neighbors=6)
        coarse = self.convolution((x, x[picks]), (pos, pos[picks]), edges.flip(0))
        return pyg.knn_interpolate(coarse, pos[picks], pos, batch[picks], batch)


def by_brute_force(op, coords, splits, *others):
    """Stand in for the kernels."""

    def batch_of(splits):
        return torch.repeat_interleave(torch.tensor(splits).diff()).numpy()

    if op == "sample_farthest":
        return [torch.tensor(brute_force.fps(coords.numpy(), batch_of(splits), 0.25))]
    queries, query_splits, k, skips_own_index, query_row, *radius = others
    points, batches = (coords.numpy(), queries.numpy()), (batch_of(splits), batch_of(query_splits))
    assert not skips_own_index
    edges = (
        brute_force.radius(*points, *radius, *batches, k) if radius else brute_force.knn(*points, k, *batches)
    )
    return [torch.tensor(edges).flip(0) if query_row else torch.tensor(edges)]


def forward_and_backward(layer, inputs):
    out = layer(*inputs)
    gradients = torch.autograd.grad(out.sin().sum(), list(layer.parameters()))
    assert any(gradient.abs().sum() > 0 for gradient in gradients)
    return out, gradients


def check_layers():
    for layer, inputs in (
        (pyg.GravNetConv(5, 7, 3, 4, k=6), [X, BATCH]),
        (pyg.GravNetConv(5, 7, 3, 4, k=6), [(X, X[:50]), (BATCH, BATCH[:50])]),
        (pyg.DynamicEdgeConv(nn.Linear(10, 7), k=6), [X, BATCH]),
        (pyg.DynamicEdgeConv(nn.Linear(10, 7), k=6), [X]),
        (pyg.XConv(5, 8, dim=3, kernel_size=3, dilation=2), [X, POS, BATCH]),
        (SetAbstraction(), [X, POS, BATCH]),
    ):
        seen = forward_and_backward(layer.double(), inputs)
        with mock.patch.object(_clouds, "run", side_effect=by_brute_force) as stand_in:
            torch.testing.assert_close(seen, forward_and_backward(layer, inputs))
        assert stand_in.called


def check_functions():
    """Their conventions reach us unchanged, also where the second set of points has fewer events."""
    pos, batch = POS.numpy(), BATCH.numpy()
    for seen, expected in (
        (pyg.knn_graph(POS, 4, BATCH), brute_force.knn_graph(pos, 4, batch)),
        (pyg.knn(POS, POS[:30], 4, BATCH, BATCH[:30]), brute_force.knn(pos, pos[:30], 4, batch, batch[:30])),
        (pyg.knn_graph(POS, 4, BATCH.int(), cosine=True), brute_force.knn_graph(pos, 4, batch, cosine=True)),
        (
            pyg.radius_graph(POS, 0.6, BATCH, False, 5),
            brute_force.radius(pos, pos, 0.6, batch, batch, 5, True)[::-1],
        ),
        (pyg.fps(POS, BATCH, 0.5, False), brute_force.fps(pos, batch, 0.5)),
        (pyg.nearest(POS, 1 - POS, BATCH, BATCH), brute_force.knn(1 - pos, pos, 1, batch, batch)[1]),
        (transforms.KNNGraph(4)(Data(pos=POS)).edge_index, brute_force.knn_graph(pos, 4, batch * 0)),
    ):
        assert seen.tolist() == expected.tolist()


def check_compilers():
    layer = pyg.DynamicEdgeConv(nn.Linear(10, 7), k=6).double()
    # From 2.8 on, the layer's own code is no longer valid TorchScript.
    if torch_geometric.__version__.startswith("2.7"):
        torch.testing.assert_close(torch.jit.script(layer)(X, BATCH), layer(X, BATCH))
    torch.testing.assert_close(torch.compile(layer, backend="aot_eager")(X, BATCH), layer(X, BATCH))
