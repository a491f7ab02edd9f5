"""The compiled ops again, made of stock TensorFlow ops: for XLA, for export, and as the fallback.

Each twin takes what its function in `_compiled` takes, and follows the same rules. Loops keep the memory
bounded. Gradients are written out, because automatic ones would keep the tensors of every iteration.
"""

from weightsvc.ops._twins.accumulate import accumulate_knn, push_knn
from weightsvc.ops._twins.condensation import condense, local_group, repulsion
from weightsvc.ops._twins.select import query_knn, select_knn

__all__ = ["accumulate_knn", "condense", "local_group", "push_knn", "query_knn", "repulsion", "select_knn"]
