"""The callback for the Trainer of transformers."""

import importlib.util

from weightsvc._base.errors import MissingPackageError

if importlib.util.find_spec("transformers") is None:
    raise MissingPackageError("This SaveVersion needs transformers. Add it with `pip install transformers`.")

from weightsvc._frameworks.trainers.of_transformers import SaveVersion

__all__ = ["SaveVersion"]
