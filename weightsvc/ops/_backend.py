"""The one place that chooses between the compiled ops and their TensorFlow twins."""

import contextlib
import functools
import traceback
import warnings
from collections.abc import Iterator
from contextvars import ContextVar
from typing import Literal, NamedTuple

import tensorflow as tf

from weightsvc._base.errors import FormatError, UnavailableError
from weightsvc._frameworks.keras import private as keras_private
from weightsvc._frameworks.tensorflow.private import in_xla, trace_by
from weightsvc.ops import _compiled

Choice = Literal["tensorflow"] | None

# What the innermost `using` block of this thread has chosen.
_chosen: ContextVar[Choice] = ContextVar("backend", default=None)

_ONNX_EXPORTERS = ("tf2onnx.", keras_private.ONNX_EXPORTER)
_UNDER_XLA = (
    "XLA cannot compile weightsvc's kernels, so under jit_compile=True the graph ops run on stock TensorFlow "
    "ops: same results, but many times slower, and a search takes quadratic time. Turn jit_compile off, or "
    'accept that with backend="tensorflow" or weightsvc.ops.using("tensorflow").'
)


class Device(NamedTuple):
    kind: str
    number: int

    def __str__(self) -> str:
        return f"{self.kind}:{self.number}"


def backend(device: str | None = None) -> str:
    """Name what the ops run on: "avx512", "avx2", "baseline", "cuda" or "tensorflow".

    Args:
        device: A TensorFlow device, such as "CPU" or "/GPU:0". By default, the one on which an op
            would be placed here.
    """
    place = _current_device() if device is None else _parse(device)
    if _chosen.get() == "tensorflow" or why_not_compiled(place):
        return "tensorflow"
    return "cuda" if place.kind == "GPU" else _compiled.library().simd_level()


@contextlib.contextmanager
def using(backend: Choice) -> Iterator[None]:
    """Set the back end of every op that this thread traces or runs in the block, layers' ops included.

    A tf.function that was traced outside the block, such as the one behind a model's `predict`, is traced
    again inside it, and goes back to its first trace afterwards. A concrete function and a loaded SavedModel
    cannot be traced again, so they keep the ops that they have.

    Args:
        backend: "tensorflow" to use stock ops only, or None for the fastest available. An op or a layer that
            was itself given `backend="tensorflow"` uses stock ops either way.
    """
    check_choice(backend)
    _tell_tensorflow()
    token = _chosen.set(backend)
    try:
        yield
    finally:
        _chosen.reset(token)


@functools.cache
def _tell_tensorflow() -> None:
    """This waits for the first block, so that a program without one runs on an unchanged TensorFlow."""
    trace_by(_chosen)


def check_choice(choice: Choice) -> None:
    if choice not in (None, "tensorflow"):
        raise FormatError(f'backend is {choice!r}. Pass "tensorflow", or None for the fastest available.')


def runs_compiled(choice: Choice, *, on_host: bool = False) -> bool:
    """Decide for one call, and warn if the twins run although nobody asked for them."""
    check_choice(choice)
    _refuse_onnx()
    if "tensorflow" in (choice, _chosen.get()):
        return False
    if in_xla():
        warnings.warn(_UNDER_XLA, RuntimeWarning, stacklevel=2)
        return False
    if reason := why_not_compiled(Device("CPU", 0) if on_host else _current_device()):
        _warn_once(reason)
    return not reason


def _refuse_onnx() -> None:
    """tf2onnx only logs the ops that it does not know, and writes a file that no runtime loads."""
    if not tf.executing_eagerly():
        callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
        if any(module.startswith(_ONNX_EXPORTERS) for module in callers):
            raise UnavailableError(
                "weightsvc's graph ops cannot be exported to ONNX, which has no operators for them. Export a "
                'SavedModel: inside `with weightsvc.ops.using("tensorflow")` it holds only stock ops, '
                "and runs without weightsvc."
            )


def why_not_compiled(device: Device) -> str | None:
    if isinstance(_compiled.LIBRARY, UnavailableError):
        return str(_compiled.LIBRARY)
    if device.kind == "CPU":
        return None
    if device.kind != "GPU":
        return f'weightsvc has no compiled kernels for a {device.kind}. Under tf.device("CPU") it has'
    if not _compiled.LIBRARY.has_cuda:
        return (
            "weightsvc was built without CUDA. To get its GPU kernels, put nvcc on the PATH and reinstall"
            " weightsvc with pip's --force-reinstall --no-cache-dir"
        )
    if device.number >= gpu_count():
        return f"TensorFlow sees no {device}"
    return _compiled.LIBRARY.gpu_fault


def gpu_count() -> int:
    # Listing logical devices starts TensorFlow's runtime, after which its threads cannot be set.
    return len(tf.config.list_logical_devices("GPU")) if tf.config.get_visible_devices("GPU") else 0


@functools.cache
def _warn_once(reason: str) -> None:
    message = f"The KNN ops are running on stock TensorFlow ops: same results, much slower. {reason}."
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def _parse(device: str) -> Device:
    # TensorFlow's parser knows the short form "GPU:0" but not a bare "GPU".
    try:
        spec = tf.DeviceSpec.from_string(f"{device}:0" if device.isalpha() else device)
    except ValueError:
        spec = tf.DeviceSpec()
    if not spec.device_type:
        raise FormatError(f'device is {device!r}. Pass a TensorFlow device, such as "CPU" or "/GPU:0".')
    return Device(spec.device_type.upper(), spec.device_index or 0)


def _current_device() -> Device:
    if not gpu_count():
        return Device("CPU", 0)
    # A new tensor shows the enclosing tf.device. With none, TensorFlow prefers the GPU.
    spec = tf.DeviceSpec.from_string(tf.identity(0.0).device)
    return Device(spec.device_type or "GPU", spec.device_index or 0)
