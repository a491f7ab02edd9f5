"""Makes one back end the one that runs. It does not import TensorFlow."""

import fcntl
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
COMPILED_BACKENDS = ["avx512", "avx2", "baseline", "cuda"]
TENSORFLOW_BACKENDS = [*COMPILED_BACKENDS, "tensorflow"]
TORCH_BACKENDS = [*COMPILED_BACKENDS, "torch"]


def ops_parameters(twin_marks=()):
    """Return the parameters of the fixture `ops`. `twin_marks` are those of TensorFlow's twins."""
    return [
        *(f"tf-{name}" for name in COMPILED_BACKENDS),
        pytest.param("tf-tensorflow", marks=twin_marks),
        *(pytest.param(f"pt-{name}", marks=pytest.mark.slow) for name in TORCH_BACKENDS),
    ]


# Run eagerly, TensorFlow's twins loop in Python. A test of many cases leaves them to `make slow-test`, and
# the default suite compares them with the oracle on the fixed cases beside it.
slow_on_twins = pytest.mark.parametrize("ops", ops_parameters(pytest.mark.slow), indirect=True)


def cap_simd_level(level, monkeypatch):
    flag = {"avx512": "avx512dq"}.get(level, level)
    if level != "baseline" and flag not in Path("/proc/cpuinfo").read_text().split():
        pytest.skip(f"this CPU lacks {level}")
    monkeypatch.setenv("WEIGHTSVC_SIMD", level)


def torch_device(name, monkeypatch):
    """Return the device on which one of PyTorch's back ends runs, or skip the test if it cannot."""
    torch = pytest.importorskip("torch")
    from weightsvc.torch import ops

    if name == "torch":
        return "cpu"
    if name != "cuda":
        cap_simd_level(name, monkeypatch)
    elif not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    device = "cuda" if name == "cuda" else "cpu"
    assert ops.backend(device) == name
    return device


def emulated_library(target):
    """Build a library of ops/check that runs the CUDA kernels on the emulated GPU, and return its path."""
    cmake, build = Path(sys.executable).with_name("cmake"), ROOT / "build" / "emulated"
    build.mkdir(parents=True, exist_ok=True)
    # Tests in other processes share the folder.
    with (build / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        subprocess.run([cmake, "-S", ROOT / "ops", "-B", build, "-DWEIGHTSVC_CUDA=OFF"], check=True)
        subprocess.run([cmake, "--build", build, "--target", target], check=True)
    return build / "check" / f"lib{target}.so"
