"""The one place that chooses between the compiled ops and their TensorFlow twins."""

import functools
import warnings
from typing import Literal

import tensorflow as tf

from weightsvc._core.errors import FormatError, UnavailableError
from weightsvc.ops import _compiled

Choice = Literal["tensorflow"] | None


def backend(device: str | None = None) -> str:
    """Name what the ops run on: "avx512", "avx2", "baseline", "cuda" or "tensorflow".

    Args:
        device: A TensorFlow device, such as "CPU" or "/GPU:0". By default, the one on which an op
            would be placed here.
    """
    device_type = _current_device_type() if device is None else _device_type(device)
    if _why_not_compiled(device_type):
        return "tensorflow"
    return _compiled.library().simd_level()


def check_choice(choice: Choice) -> None:
    if choice not in (None, "tensorflow"):
        raise FormatError(f'backend is {choice!r}. Pass "tensorflow", or None for the fastest available.')


def runs_compiled(choice: Choice) -> bool:
    """Decide for one call, and warn if the twins run although nobody asked for them."""
    check_choice(choice)
    if choice == "tensorflow" or in_xla():
        return False
    if reason := _why_not_compiled(_current_device_type()):
        _warn_once(reason)
    return not reason


def in_xla() -> bool:
    """Whether the caller is being traced for XLA, which cannot compile a custom op."""
    return tf.__internal__.get_enclosing_xla_context() is not None


def _why_not_compiled(device_type: str) -> str | None:
    if isinstance(_compiled.LIBRARY, UnavailableError):
        return str(_compiled.LIBRARY)
    if device_type != "CPU":
        return f'weightsvc has no compiled kernels for a {device_type}. Under tf.device("CPU") it has'
    return None


@functools.cache
def _warn_once(reason: str) -> None:
    message = f"The KNN ops are running on stock TensorFlow ops: same results, much slower. {reason}."
    warnings.warn(message, RuntimeWarning, stacklevel=2)


def _device_type(device: str) -> str:
    # TensorFlow's parser knows the short form "GPU:0" but not a bare "GPU".
    try:
        device_type = tf.DeviceSpec.from_string(f"{device}:0" if device.isalpha() else device).device_type
    except ValueError:
        device_type = None
    if not device_type:
        raise FormatError(f'device is {device!r}. Pass a TensorFlow device, such as "CPU" or "/GPU:0".')
    return str(device_type).upper()


def _current_device_type() -> str:
    if not tf.config.get_visible_devices("GPU"):
        return "CPU"
    # A new tensor shows the enclosing tf.device. With none, TensorFlow prefers the GPU.
    return str(tf.DeviceSpec.from_string(tf.identity(0.0).device).device_type or "GPU")
