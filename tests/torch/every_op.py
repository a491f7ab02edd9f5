"""A module that calls every op of weightsvc.torch, with its inputs."""

import torch

from weightsvc.torch import cluster, ops


def inputs(sizes=(5, 0, 30), dtype=torch.float64):
    """Return features that need a gradient, row splits, and the same events as a batch."""
    sizes = torch.tensor(sizes)
    x = torch.rand(int(sizes.sum()), 6, dtype=dtype, generator=torch.Generator().manual_seed(0))
    splits = torch.nn.functional.pad(sizes.cumsum(0), (1, 0))
    return x.requires_grad_(), splits, torch.repeat_interleave(sizes)


class EveryOp(torch.nn.Module):
    def forward(self, x, splits, batch):
        coords, beta = x[:, :3], x[:, 3:4] * 0.9
        indices, distsq = ops.select_knn(coords, 7, splits, max_radius=0.9)
        weights = torch.exp(-distsq)
        found, far = ops.select_knn(coords, 3, splits, queries=x[:, 3:], query_splits=splits)
        dense = torch.stack([x, 1 - x * x])
        local, near = ops.select_knn(dense, 4)
        floats = [
            ops.accumulate_knn(weights, x, indices),
            ops.accumulate_knn(far, x, found, mean_and_max=False),
            ops.accumulate_knn(near, dense, local),
            ops.gather_knn(x, indices, 2),
            ops.gather_knn(dense, local),
            ops.push_knn(weights, x, indices),
            *ops.condensation_loss(coords, beta, (x[:, 4] * 5).long() - 1, splits),
        ]
        integers = [
            indices,
            ops.condense(coords, beta, splits, radius=0.5, min_beta=0.2),
            cluster.knn(coords, x[:, 3:], 3, batch, batch),
            cluster.knn_graph(coords, 3, batch),
            cluster.radius(coords, x[:, 3:], 0.4, batch, batch),
            cluster.radius_graph(coords, 0.4, batch),
            cluster.fps(coords, batch, 0.25, False),
            cluster.nearest(coords, x[:, 3:], batch, batch),
        ]
        return floats, integers


def results(module, x, *others):
    """Return all outputs, and a gradient that depends on each of the floats."""
    floats, integers = module(x, *others)
    return [*floats, *integers, *torch.autograd.grad(sum(each.sin().sum() for each in floats), x)]
