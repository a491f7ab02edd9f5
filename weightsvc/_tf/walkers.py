"""Choosing the walker that names an object's variables."""

import keras
import tensorflow as tf

from weightsvc._core.errors import FormatError
from weightsvc._tf.keras_walker import walk_keras
from weightsvc._tf.model import Model


def walk(what: object) -> Model | None:
    """Name the variables of `what`, or return None if it is no kind of model that we know."""
    if not isinstance(what, keras.Layer):
        return None
    if not tf.executing_eagerly():
        raise FormatError(
            f"Cannot save or restore {what.name!r} while a graph is being built: it would happen once, "
            "not when the graph runs. Do it outside tf.function, or use restore_initializer."
        )
    return walk_keras(what)
