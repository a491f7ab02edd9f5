"""Chooses between the compiled ops and their twins of stock TensorFlow ops.

The twins run if the user asks for them, with an op's `backend` argument or in a `using` block. They also run,
with a warning, under XLA and on a device that the kernels cannot use. Every op asks `runs_compiled`.
"""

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
from weightsvc._kernels.library import built_without_cuda, warn_of_fallback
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
    _trace_functions_per_choice()
    token = _chosen.set(backend)
    try:
        yield
    finally:
        _chosen.reset(token)


@functools.cache
def _trace_functions_per_choice() -> None:
    """Make every tf.function keep one trace for each choice of back end.

    The first `using` block calls this, so that a program without one runs on an unchanged TensorFlow.
    """
    trace_by(_chosen)


def check_choice(choice: Choice) -> None:
    if choice not in (None, "tensorflow"):
        raise FormatError(f'backend is {choice!r}. Pass "tensorflow", or None for the fastest available.')


def runs_compiled(choice: Choice, *, on_host: bool = False) -> bool:
    """Return whether one call of an op runs its compiled kernel. Warn if the twins run unasked.

    `on_host` is for the sequential ops, which run on the CPU whatever the current device is.
    """
    check_choice(choice)
    _refuse_onnx()
    if "tensorflow" in (choice, _chosen.get()):
        return False
    if in_xla():
        warnings.warn(_UNDER_XLA, RuntimeWarning, stacklevel=2)
        return False
    device = Device("CPU", 0) if on_host else _current_device()
    if reason := why_not_compiled(device):
        warn_of_fallback("TensorFlow", reason)
        return False
    return True


def _refuse_onnx() -> None:
    """Raise if an ONNX exporter is tracing this op.

    tf2onnx only logs the ops that it does not know, and writes a file that no runtime loads.
    """
    if tf.executing_eagerly():
        return
    callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    if any(module.startswith(_ONNX_EXPORTERS) for module in callers):
        raise UnavailableError(
            "weightsvc's graph ops cannot be exported to ONNX, which has no operators for them. Export a "
            'SavedModel: inside `with weightsvc.ops.using("tensorflow")` it holds only stock ops, '
            "and runs without weightsvc."
        )


def why_not_compiled(device: Device) -> str | None:
    """Return why the compiled kernels cannot run on a device, or None if they can."""
    if isinstance(_compiled.LIBRARY, UnavailableError):
        return str(_compiled.LIBRARY)
    if device.kind == "CPU":
        return None
    if device.kind != "GPU":
        return (
            f'weightsvc has no compiled kernels for a {device.kind}. To use them, run under tf.device("CPU")'
        )
    if not _compiled.LIBRARY.has_cuda:
        return built_without_cuda()
    if device.number >= gpu_count():
        return f"TensorFlow sees no {device}"
    return _compiled.LIBRARY.gpu_fault


def gpu_count() -> int:
    # Listing logical devices starts TensorFlow's runtime, after which its threads cannot be set.
    if not tf.config.get_visible_devices("GPU"):
        return 0
    return len(tf.config.list_logical_devices("GPU"))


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
    """Return the device on which TensorFlow would place an op here."""
    if not gpu_count():
        return Device("CPU", 0)
    # A new tensor shows the enclosing tf.device. With none, TensorFlow prefers the GPU.
    spec = tf.DeviceSpec.from_string(tf.identity(0.0).device)
    return Device(spec.device_type or "GPU", spec.device_index or 0)
