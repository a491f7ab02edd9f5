import pytest
import tensorflow as tf

import weightsvc.ops
from tests.ops import bindings
from tests.ops.devices import TENSORFLOW_BACKENDS, cap_simd_level, ops_parameters, torch_device


def tensorflow_device(name, monkeypatch):
    """Return the device on which a back end runs, or skip the test if it cannot."""
    if name == "tensorflow":
        return None
    if name != "cuda":
        cap_simd_level(name, monkeypatch)
    elif not tf.config.list_physical_devices("GPU"):
        pytest.skip("there is no GPU")
    device = "GPU:0" if name == "cuda" else "CPU:0"
    assert weightsvc.ops.backend(device) == name
    return device


@pytest.fixture(params=TENSORFLOW_BACKENDS)
def backend(request, monkeypatch):
    """Make each of TensorFlow's back ends in turn the one that runs, and give its `backend` argument."""
    with tf.device(tensorflow_device(request.param, monkeypatch)):
        yield "tensorflow" if request.param == "tensorflow" else None


@pytest.fixture(params=ops_parameters())
def ops(request, monkeypatch):
    """The ops of each framework, on each of its back ends."""
    framework, name = request.param.split("-")
    twins = name if name in ("tensorflow", "torch") else None
    if framework == "tf":
        return bindings.TensorFlow(twins, tensorflow_device(name, monkeypatch))
    device = torch_device(name, monkeypatch)
    return bindings.PyTorch(twins, device)
