"""Graph network ops for TensorFlow. Importing this registers them, so that saved models load."""

from weightsvc._base import needs_tensorflow as _needs_tensorflow  # noqa: F401
from weightsvc.ops._accumulate import accumulate_knn
from weightsvc.ops._backend import backend, using
from weightsvc.ops._condensation_loss import condensation_loss
from weightsvc.ops._condense import condense
from weightsvc.ops._gather import gather_knn
from weightsvc.ops._push import push_knn
from weightsvc.ops._select import select_knn

__all__ = [
    "accumulate_knn",
    "backend",
    "condensation_loss",
    "condense",
    "gather_knn",
    "push_knn",
    "select_knn",
    "using",
]
