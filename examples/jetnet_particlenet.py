"""Restore JetNet's ParticleNet from its authors' file, and tag jets.

It is plain PyTorch Geometric code, and runs on weightsvc's kernels with neither torch_cluster nor pyg-lib.

    python examples/jetnet_particlenet.py pnet_state_dict.pt jets.npz

The weights are in the repository jet-net/JetNet, under jetnet/evaluation/fpnd_resources/jetnet/30_particles/.
A version such as http://127.0.0.1:8470/particlenet:prod does as well. The jets are `jets`
[jets, particles, 3], with eta, phi and pt, and may have `logits` to compare.
"""

import sys

import numpy as np
import torch
from torch import nn
from torch_geometric.nn import EdgeConv, global_mean_pool

import weightsvc
from weightsvc.torch import cluster

cluster.install()

from torch_cluster import knn_graph  # noqa: E402

NEIGHBOURS = 16


class EdgeNetwork(nn.Module):
    def __init__(self, inputs, width):
        super().__init__()
        self.model = nn.Sequential()
        for before in (2 * inputs, width, width):
            self.model.extend([nn.Linear(before, width), nn.BatchNorm1d(width), nn.ReLU()])

    def forward(self, edges):
        return self.model(edges)


class ParticleNet(nn.Module):
    """Its attributes have the file's names. The file has each edge network twice, so this class does too."""

    def __init__(self):
        super().__init__()
        self.edge_nets = nn.ModuleList([EdgeNetwork(3, 64), EdgeNetwork(67, 128), EdgeNetwork(195, 256)])
        self.edge_convs = nn.ModuleList(EdgeConv(network, aggr="mean") for network in self.edge_nets)
        self.fc1 = nn.Sequential(nn.Linear(451, 256), nn.ReLU())
        self.fc2 = nn.Linear(256, 5)

    def forward(self, jets):
        batch = torch.arange(len(jets), device=jets.device).repeat_interleave(jets.shape[1])
        x = jets.flatten(0, 1)
        for number, convolution in enumerate(self.edge_convs):
            # The first block finds neighbours in the detector, and the others in what has been learnt.
            edges = knn_graph(x if number else x[:, :2], NEIGHBOURS, batch)
            x = torch.cat([convolution(x, edges), x], 1)
        return self.fc2(self.fc1(global_mean_pool(x, batch)))


if len(sys.argv) != 3:
    sys.exit(__doc__)
model = ParticleNet()
weightsvc.restore(model, sys.argv[1])
with np.load(sys.argv[2]) as arrays, torch.no_grad():
    logits = model.eval()(torch.from_numpy(arrays["jets"])).numpy()
    print("Classes:", logits.argmax(axis=1))
    if "logits" in arrays:
        print(f"The logits differ by at most {np.abs(logits - arrays['logits']).max():.1e}")
