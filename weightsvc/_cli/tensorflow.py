"""Starting TensorFlow, or Keras on any back end, for the verbs that run a model."""

import importlib.util
import os
import sys
import tempfile
from typing import TYPE_CHECKING, Any

from weightsvc._base.errors import NotFoundError, UnavailableError

if TYPE_CHECKING:
    from weightsvc._checkpoint.checkpoint import Checkpoint

_STDERR = 2


def import_tensorflow_quietly(by_way_of: str = "tensorflow") -> None:
    """Keep TensorFlow's start-up notices off the screen, unless it fails or TF_CPP_MIN_LOG_LEVEL is set."""
    if by_way_of == "tensorflow" or not importlib.util.find_spec(by_way_of):
        from weightsvc._base import needs_tensorflow  # noqa: F401

    if "TF_CPP_MIN_LOG_LEVEL" in os.environ:
        return
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    # Some are written before it reads that setting.
    with tempfile.TemporaryFile() as notices, os.fdopen(os.dup(_STDERR), "wb") as screen:
        os.dup2(notices.fileno(), _STDERR)
        try:
            importlib.import_module(by_way_of)
            if tf := sys.modules.get("tensorflow"):
                tf.config.list_physical_devices()
        except BaseException:
            notices.seek(0)
            screen.write(notices.read())
            raise
        finally:
            sys.stderr.flush()
            os.dup2(screen.fileno(), _STDERR)


def import_keras_quietly() -> None:
    try:
        import_tensorflow_quietly("keras")
        importlib.import_module("keras")
    except ImportError as error:
        raise UnavailableError(
            f"Running a model needs Keras and a back end: {error}. Install TensorFlow, or set KERAS_BACKEND "
            "to jax or torch."
        ) from error


def load_stored_model(checkpoint: "Checkpoint", modules: list[str] | None) -> Any:
    import_keras_quietly()
    from weightsvc._calls.load_model import load_model

    # As `python -m` would find them.
    sys.path += [""] if modules else []
    for module in modules or ():
        try:
            importlib.import_module(module)
        except ImportError as error:
            raise NotFoundError(f"Cannot import {module!r}: {error}.") from None
    return load_model(checkpoint, compile=False)
