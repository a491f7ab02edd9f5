"""The compiled ops again, made of stock TensorFlow ops: for XLA, for export, and as the fallback.

They take what the ops take and follow the same rules. Loops keep their memory bounded, and their
gradients are written out because automatic ones would keep every iteration's tensors.
"""

from weightsvc.ops._twins.accumulate import accumulate_knn
from weightsvc.ops._twins.select import select_knn

__all__ = ["accumulate_knn", "select_knn"]
