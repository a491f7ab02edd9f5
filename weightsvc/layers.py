"""Keras layers. Importing this registers everything that a saved model may refer to."""

from weightsvc._layers.gravnet import GravNet

__all__ = ["GravNet"]
