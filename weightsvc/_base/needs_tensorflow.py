"""A package that needs TensorFlow imports this first, so that a light install is told how to get it."""

import importlib.util

from weightsvc._base.errors import MissingPackageError

if not all(map(importlib.util.find_spec, ("tensorflow", "keras"))):
    raise MissingPackageError(
        "This needs TensorFlow and Keras, which weightsvc-lite leaves out. Add them with `pip install "
        "tensorflow`. For its compiled KNN ops too, uninstall weightsvc-lite and install weightsvc."
    )
