"""Keras layers. Importing this registers everything that a saved model may refer to."""

# The first four imports only register classes with Keras.
from weightsvc._frameworks.initializer import initializer as _initializer  # noqa: F401
from weightsvc._frameworks.keras import keras2_config as _keras2_config  # noqa: F401
from weightsvc._gnn.hgcalml import catalog as _catalog  # noqa: F401
from weightsvc._gnn.hgcalml import model as _model  # noqa: F401
from weightsvc._gnn.layers.edge_conv import EdgeConv
from weightsvc._gnn.layers.gravnet import GravNet
from weightsvc._gnn.layers.message_passing import DistanceWeightedMessagePassing

__all__ = ["DistanceWeightedMessagePassing", "EdgeConv", "GravNet"]
