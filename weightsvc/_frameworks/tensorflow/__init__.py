"""TensorFlow's own tensors and modules, for the framework in tf_modules.py and for Keras on TensorFlow."""

from weightsvc._base.environment import require_keras

require_keras()
