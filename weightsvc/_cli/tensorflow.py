"""Starting TensorFlow for the verbs that run a model."""

import os
import sys
import tempfile

_STDERR = 2


def import_tensorflow_quietly() -> None:
    """Keep TensorFlow's start-up notices off the screen, unless it fails or TF_CPP_MIN_LOG_LEVEL is set."""
    if "TF_CPP_MIN_LOG_LEVEL" in os.environ:
        return
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    # Some are written before it reads that setting.
    with tempfile.TemporaryFile() as notices, os.fdopen(os.dup(_STDERR), "wb") as screen:
        os.dup2(notices.fileno(), _STDERR)
        try:
            import tensorflow as tf

            tf.config.list_physical_devices()
        except BaseException:
            notices.seek(0)
            screen.write(notices.read())
            raise
        finally:
            sys.stderr.flush()
            os.dup2(screen.fileno(), _STDERR)
