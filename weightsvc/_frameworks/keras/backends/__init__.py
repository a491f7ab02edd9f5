"""What differs between Keras on TensorFlow, on JAX and on PyTorch.

base.py has the interface, and each other module implements it for one library. `backend_of` imports only the
module for the library in use, so the other two need not be installed.
"""

import importlib
from typing import Any

import keras

from weightsvc._base.errors import UnavailableError
from weightsvc._frameworks.keras.backends.base import Backend
from weightsvc._frameworks.keras.kinds import is_tf_keras_layer

_KNOWN = ("tensorflow", "jax", "torch")


def is_on_tensorflow(model: Any = None) -> bool:
    """Return whether the model runs on TensorFlow: if it is of tf-keras, or if Keras 3 uses that back end."""
    return is_tf_keras_layer(model) or keras.backend.backend() == "tensorflow"


def backend_of(model: Any) -> Backend:
    """Return the back end on which a model runs, or for None that of Keras 3."""
    name = "tensorflow" if is_on_tensorflow(model) else keras.backend.backend()
    if name not in _KNOWN:
        raise UnavailableError(f"Keras runs on {name}. Set KERAS_BACKEND to one of {', '.join(_KNOWN)}.")
    backend: Backend = importlib.import_module(f"{__name__}.{name}").BACKEND
    return backend
