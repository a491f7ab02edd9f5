"""Choosing what runs, and that the choice changes no result."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import weightsvc
from tests.ops import every_kernel
from tests.ops.devices import emulated_library
from tests.ops.test_accumulate_knn import with_gradients
from tests.ops.test_select_knn import with_gradient
from weightsvc._kernels.library import warn_of_fallback
from weightsvc.ops import _backend, _compiled, backend, condense, select_knn
from weightsvc.ops._condensation import local_group

ROOT = Path(__file__).parents[2]


def test_results_are_the_same_bits_on_any_number_of_threads(monkeypatch):
    random = np.random.default_rng(0)
    coords, weights, features, grad = (random.normal(size=(9000, n)).astype("f4") for n in (4, 24, 40, 80))

    def run(threads):
        monkeypatch.setenv("TF_NUM_INTRAOP_THREADS", str(threads))
        with tf.device("CPU"):
            found = with_gradient(coords, weights, 24, [0, 100, 300, 9000])
            return [
                out.numpy().tobytes() for out in (*found, *with_gradients(weights, features, found[0], grad))
            ]

    assert run(1) == run(2) == run(7)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("dims", [3, 64])
@pytest.mark.parametrize("has_denormal_distances", [False, True])
def test_both_frameworks_find_the_same_neighbours(dtype, dims, has_denormal_distances):
    torch = pytest.importorskip("torch")
    # Tenths tie on paper, and nearly tie once they are rounded.
    coords = dtype(np.random.default_rng(0).integers(0, 9, (3000, dims)) / 10)
    if has_denormal_distances:
        coords *= np.sqrt(np.finfo(dtype).smallest_normal) / 16
    arguments = 17, [0, 130, 3000]
    indices, distsq = select_knn(coords, *arguments)
    for choice in (None, "torch"):
        found = weightsvc.torch.ops.select_knn(torch.from_numpy(coords), *arguments, backend=choice)
        np.testing.assert_array_equal(found[0], indices)
        np.testing.assert_array_equal(found[1], distsq)


def test_wrong_settings_are_named(monkeypatch):
    with pytest.raises(weightsvc.FormatError, match="backend is 'cuda'"):
        select_knn([[0.0]], 1, backend="cuda")
    with pytest.raises(weightsvc.FormatError, match="device is 'no such thing'"):
        backend("no such thing")
    monkeypatch.setenv("WEIGHTSVC_SIMD", "mmx")
    with pytest.raises(weightsvc.FormatError, match="WEIGHTSVC_SIMD is 'mmx'"):
        backend("CPU")


@pytest.fixture
def pretended_gpu(monkeypatch):
    monkeypatch.setattr(_backend, "gpu_count", lambda: 1)
    monkeypatch.setattr(_backend, "_current_device", lambda: _backend.Device("GPU", 0))
    monkeypatch.setattr(_compiled.LIBRARY, "has_cuda", True)
    warn_of_fallback.cache_clear()


def ops_in_a_traced_search():
    graph = tf.function(lambda: select_knn([[0.0], [1.0]], 2)).get_concrete_function().graph
    return {op.type for op in graph.get_operations()}


def test_a_gpu_that_passes_its_self_test_runs_the_kernels(pretended_gpu):
    assert "WeightsvcSelectKnn" in ops_in_a_traced_search()
    assert (backend(), backend("GPU"), backend("/GPU:1")) == ("cuda", "cuda", "tensorflow")


@pytest.mark.parametrize("fault", ["wrong gradient", "no CUDA"])
def test_a_gpu_that_cannot_falls_back_and_warns_once(pretended_gpu, monkeypatch, fault):
    if fault == "no CUDA":
        monkeypatch.setattr(_compiled.LIBRARY, "has_cuda", False)
    monkeypatch.setattr(_compiled.LIBRARY, "gpu_fault", fault)
    reason = "built without CUDA" if fault == "no CUDA" else fault
    with pytest.warns(RuntimeWarning, match=reason):
        assert "WeightsvcSelectKnn" not in ops_in_a_traced_search()
    assert select_knn([[0.0], [1.0]], 2)[0].numpy().tolist() == [[0, 1], [1, 0]]
    assert backend() == "tensorflow"


def test_with_cuda_every_parallel_op_has_a_gpu_kernel():
    from tensorflow.python.framework import kernels

    for op in (
        "SelectKnn",
        "SelectKnnGrad",
        "QueryKnn",
        "QueryKnnGrad",
        "AccumulateKnn",
        "AccumulateKnnGrad",
        "PushKnn",
        "Repulsion",
    ):
        devices = {
            kernel.device_type for kernel in kernels.get_registered_kernels_for_op(f"Weightsvc{op}").kernel
        }
        assert devices == ({"CPU", "GPU"} if _compiled.library().has_cuda else {"CPU"})


def test_sequential_ops_run_on_the_host_whatever_the_gpu_can_do(pretended_gpu, monkeypatch):
    monkeypatch.setattr(_compiled.LIBRARY, "has_cuda", False)
    with tf.Graph().as_default() as graph, tf.device("GPU:0"):
        condense([[0.0]], [0.5], radius=1, min_beta=0)
        local_group([0.5], [[0]], None, 0.1)
    placed = {op.type: op.device for op in graph.get_operations() if op.type.startswith("Weightsvc")}
    assert placed == {"WeightsvcCondense": "/device:CPU:0", "WeightsvcLocalGroup": "/device:CPU:0"}


@pytest.mark.slow
def test_tensorflow_drives_the_cuda_kernels_on_the_emulated_gpu(tmp_path):
    # In a process of its own, where it stands in for the real library.
    code = f"""
import ctypes, numpy, tensorflow
from tests.ops.every_kernel import run_every_kernel
library = {str(emulated_library("emulated_ops"))!r}
numpy.savez({str(tmp_path / "results")!r}, **run_every_kernel(tensorflow.load_op_library(library)))
print(ctypes.CDLL(library).weightsvc_emulated_waits())
"""
    waits = int(subprocess.check_output([sys.executable, "-c", code], cwd=ROOT))
    assert waits == 2 * every_kernel.OPS
    with np.load(tmp_path / "results.npz") as emulated:
        for name, expected in every_kernel.run_every_kernel(_compiled.library().ops).items():
            np.testing.assert_allclose(emulated[name], expected, rtol=1e-5, atol=1e-6, err_msg=name)
