"""Checks for TensorFlow ops: weightsvc's, and your own."""

from weightsvc._gnn.check_op import check_op

__all__ = ["check_op"]
