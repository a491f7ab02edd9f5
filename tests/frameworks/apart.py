"""The tests of PyTorch or of JAX, with Keras on it, in a process where TensorFlow cannot be imported.

`PYTHONPATH=build/frameworks python -m tests.frameworks.apart torch [pytest's options]`
"""

import os
import sys
from importlib.machinery import PathFinder
from pathlib import Path

import pytest

LIBRARY = os.environ.get("WEIGHTSVC_TEST_LIBRARY", "tensorflow")
HERE = Path(__file__).parent
# Keras warns that its own recurrent layers drop the mask, though they do use it.
KERAS_ON_ITS_RNN = "ignore:Layer 'rnn':UserWarning"


def only_with(*libraries):
    """Skip the calling module, unless this process tests one of these libraries."""
    if LIBRARY not in libraries:
        pytest.skip(f"This needs {' or '.join(libraries)}: `make slow-test`.", allow_module_level=True)


class WithoutTensorFlow(PathFinder):
    """Finds modules as if TensorFlow and tf-keras were not installed."""

    @classmethod
    def find_spec(cls, name, path=None, target=None):
        return None if name in ("tensorflow", "tf_keras") else super().find_spec(name, path, target)


if __name__ == "__main__":
    library, *options = sys.argv[1:]
    os.environ.update(WEIGHTSVC_TEST_LIBRARY=library, KERAS_BACKEND=library, JAX_PLATFORMS="cpu")
    os.environ.update(JAX_NUM_CPU_DEVICES="4", CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")
    sys.meta_path[sys.meta_path.index(PathFinder)] = WithoutTensorFlow
    paths = [HERE / "test_table.py", HERE / library, HERE / "keras" / "test_backends.py"]
    # Keras turns PyTorch's tensors into arrays in a way that NumPy warns of.
    filters = ["-W", "ignore:__array__:DeprecationWarning", "-W", KERAS_ON_ITS_RNN]
    sys.exit(pytest.main([*map(str, paths), *filters, *options]))
