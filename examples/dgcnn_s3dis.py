"""Restore DGCNN from its authors' file, and label the points of a room. It needs PyTorch, but no TensorFlow.

    python examples/dgcnn_s3dis.py model_6.t7 blocks.npz

The weights are in the repository antao97/dgcnn.pytorch, under pretrained/semseg_s3dis/. The blocks are
`points` [blocks, points, 9], with x, y, z, r, g, b and then x, y, z as fractions of the room. They may have
`logits` to compare.
"""

import collections
import sys

import numpy as np
import torch
from torch import nn

import weightsvc
from weightsvc.torch import ops

NEIGHBOURS = 20
CLASSES = "ceiling floor wall beam column window door table chair sofa bookcase board clutter"


class DGCNN(nn.Module):
    """Its attributes have the file's names. The file has each batch norm twice, so this class does too."""

    def __init__(self):
        super().__init__()
        on_edges = [(18, 64), (64, 64), (128, 64), (64, 64), (128, 64)]
        on_points = [(192, 1024), (1216, 512), (512, 256)]
        for number, (inputs, width) in enumerate(on_edges + on_points, 1):
            is_on_edges = number <= len(on_edges)
            convolution = (nn.Conv2d if is_on_edges else nn.Conv1d)(inputs, width, 1, bias=False)
            norm = (nn.BatchNorm2d if is_on_edges else nn.BatchNorm1d)(width)
            self.add_module(f"bn{number}", norm)
            self.add_module(f"conv{number}", nn.Sequential(convolution, norm, nn.LeakyReLU(0.2)))
        self.conv9 = nn.Conv1d(256, 13, 1, bias=False)

    def forward(self, points):
        a = convolve_edges(points, points[:, :, 6:], self.conv1, self.conv2)
        b = convolve_edges(a, a, self.conv3, self.conv4)
        c = convolve_edges(b, b, self.conv5)
        local = torch.cat([a, b, c], 2).mT
        whole = self.conv6(local).amax(2, keepdim=True).expand(-1, -1, local.shape[2])
        return self.conv9(self.conv8(self.conv7(torch.cat([whole, local], 1)))).mT


def convolve_edges(features, coords, *convolutions):
    """Convolve the edges to each point's nearest in `coords`, itself included, and pool the results."""
    indices, _ = ops.select_knn(coords.detach(), NEIGHBOURS)
    neighbours = ops.gather_knn(features, indices)
    own = features[:, :, None].expand_as(neighbours)
    edges = torch.cat([neighbours - own, own], 3).permute(0, 3, 1, 2)
    for convolution in convolutions:
        edges = convolution(edges)
    return edges.amax(3).mT


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    model = DGCNN()
    # The authors saved it through DataParallel, which puts everything under "module".
    weightsvc.restore(model, sys.argv[1], "module")
    with np.load(sys.argv[2]) as arrays, torch.no_grad():
        logits = model.eval()(torch.from_numpy(arrays["points"])).numpy()
        for labels in np.array(CLASSES.split())[logits.argmax(axis=2)]:
            print(dict(collections.Counter(labels.tolist()).most_common()))
        if "logits" in arrays:
            print(f"The logits differ by at most {np.abs(logits - arrays['logits']).max():.1e}")
