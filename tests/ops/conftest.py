import pytest
import tensorflow as tf

from weightsvc import ops


@pytest.fixture(params=["avx512", "avx2", "baseline", "cuda", "tensorflow"])
def backend(request, monkeypatch):
    """Make each back end in turn the one that runs, and give the `backend` argument that goes with it."""
    if request.param == "tensorflow":
        yield "tensorflow"
        return
    device = "GPU:0" if request.param == "cuda" else "CPU:0"
    if request.param == "cuda" and not tf.config.list_physical_devices("GPU"):
        pytest.skip("there is no GPU")
    if request.param != "cuda":
        monkeypatch.setenv("WEIGHTSVC_SIMD", request.param)
        if not cpu_has(request.param):
            pytest.skip(f"this CPU lacks {request.param}")
    assert ops.backend(device) == request.param
    with tf.device(device):
        yield None


def cpu_has(level):
    with open("/proc/cpuinfo") as cpuinfo:  # noqa: PTH123
        return level == "baseline" or {"avx512": "avx512dq"}.get(level, level) in cpuinfo.read().split()
