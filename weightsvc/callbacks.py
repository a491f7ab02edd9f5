"""Keras callbacks."""

from weightsvc._tf.save_version import SaveVersion

__all__ = ["SaveVersion"]
