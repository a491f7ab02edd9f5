"""PyTorch and JAX, each in a process of its own, and what passes between those and TensorFlow."""

import importlib.util
import os
import subprocess
import sys

import pytest

import weightsvc
from tests.frameworks.apart import HERE, KERAS_ON_ITS_RNN
from tests.frameworks.keras import travelling

pytestmark = pytest.mark.slow


def run(library, *arguments, **settings):
    """Run Python with these arguments and environment variables, if the library is installed."""
    if importlib.util.find_spec(library) is None:
        if os.environ.get("WEIGHTSVC_TEST_EVERYTHING"):
            pytest.fail(f"This needs {library}.")
        pytest.skip(f"This needs {library}.")
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=HERE.parents[1],
        env=os.environ | settings,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.filterwarnings(KERAS_ON_ITS_RNN)
@pytest.mark.parametrize("library", ["torch", "jax"])
def test_without_tensorflow(library, tmp_path):
    registry = weightsvc.connect(tmp_path / "between")
    travelling.send(registry, "from-tensorflow")
    travelling.send_what_needs_tensorflow(registry)
    options = ["-q", "-p", "no:cacheprovider", "--basetemp", str(tmp_path / "apart")]
    run(
        library,
        "-m",
        "tests.frameworks.apart",
        library,
        *options,
        WEIGHTSVC_TEST_BETWEEN=tmp_path / "between",
    )
    travelling.receive(registry, f"from-{library}")


def test_tensorflow_is_left_alone_though_it_is_installed_and_can_follow():
    code = """
import sys, jax, numpy, torch, weightsvc
module, x = torch.nn.Linear(2, 2), torch.ones(1, 2)
saved = weightsvc.save(module, "net", probe={"": (x, module(x))})
weightsvc.restore(module, saved)
tree, _ = weightsvc.restore_tree({"bias": jax.numpy.zeros(2)}, saved)
weightsvc.save(tree, "tree")
assert not {"tensorflow", "keras"} & set(sys.modules)
import tensorflow as tf
weightsvc.restore(variables := {"bias": tf.Variable([0.0, 0.0])}, "tree:1")
assert variables["bias"].numpy().tolist() == module.bias.tolist()
"""
    run("torch", "-c", code)
