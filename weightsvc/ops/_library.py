"""Loads and configures the library of compiled TensorFlow ops."""

import ctypes
import os
import warnings
from pathlib import Path

import tensorflow as tf

from weightsvc._base.environment import installed_name
from weightsvc._base.errors import UnavailableError
from weightsvc._kernels import self_test
from weightsvc._kernels.library import KernelLibrary, find


class Library(KernelLibrary):
    """The loaded library. `ops` has TensorFlow's generated function for each op."""

    def __init__(self, path: Path) -> None:
        try:
            self.ops = tf.load_op_library(str(path))
        except tf.errors.OpError as error:
            raise UnavailableError(f"{path} does not load: {error.message}") from error
        super().__init__(path)
        self.functions.weightsvc_registration_error.restype = ctypes.c_char_p
        self.functions.weightsvc_register_hgcalml_op.restype = ctypes.c_char_p
        self.functions.weightsvc_register_gpu_kernels.restype = ctypes.c_char_p
        if reason := self.functions.weightsvc_registration_error():
            raise UnavailableError(f"TensorFlow refused the ops in {path}: {reason.decode()}")
        self.gpu_fault = self_test.find_fault(self.self_test) if self.has_cuda else None
        # Without GPU kernels, TensorFlow runs the ops of a saved graph on the CPU.
        if self.gpu_fault:
            warnings.warn(
                f"{self.gpu_fault}. Saved graphs will run these ops on the CPU.", RuntimeWarning, stacklevel=2
            )
        elif reason := self.functions.weightsvc_register_gpu_kernels():
            raise UnavailableError(f"TensorFlow refused the GPU kernels in {path}: {reason.decode()}")

    def apply_settings(self) -> None:
        """Pass on the thread count and the SIMD cap, which users may well set after the import."""
        self.functions.weightsvc_set_thread_limit(_intra_op_threads())
        self.apply_simd_cap()

    def set_exp_distances(self, by_default: bool) -> None:
        self.functions.weightsvc_set_exp_distances(by_default)

    def register_hgcalml_op(self, name: str, also_on_gpu: bool) -> None:
        """TensorFlow aborts the process if it knows an op of this name already."""
        if reason := self.functions.weightsvc_register_hgcalml_op(name.encode(), also_on_gpu):
            raise UnavailableError(f"TensorFlow refused the op {name}: {reason.decode()}")


def _intra_op_threads() -> int:
    """Follow TensorFlow: its setting, then its environment variable. Zero means every CPU."""
    from_environment = os.environ.get("TF_NUM_INTRAOP_THREADS", "")
    configured = int(tf.config.threading.get_intra_op_parallelism_threads())
    return configured or (int(from_environment) if from_environment.isdecimal() else 0)


def load() -> Library | UnavailableError:
    """Return the library, or the reason why there is none."""
    if installed_name() != "weightsvc":
        return UnavailableError(
            "weightsvc-lite has no compiled kernels for TensorFlow. To get them, replace it with weightsvc"
        )
    try:
        library = Library(find("libweightsvc_ops.so"))
    except UnavailableError as reason:
        return reason
    library.apply_settings()
    return library
