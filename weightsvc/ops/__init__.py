"""K-nearest-neighbour ops for TensorFlow. Importing this registers them, so that saved models load."""

from weightsvc.ops._accumulate import accumulate_knn
from weightsvc.ops._backend import backend
from weightsvc.ops._select import select_knn

__all__ = ["accumulate_knn", "backend", "select_knn"]
