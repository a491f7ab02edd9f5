"""What the layers share: their demands on TensorFlow, and the checks of their settings and input shapes."""

import functools
import numbers
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

import keras
import tensorflow as tf

from weightsvc._base.errors import FormatError, MismatchError, UnavailableError
from weightsvc.ops._arguments import without_autograph

_Call = TypeVar("_Call", bound=Callable[..., Any])


def require_tensorflow_backend(what: str) -> None:
    if (backend := keras.backend.backend()) != "tensorflow":
        raise UnavailableError(
            f"{what} runs on TensorFlow ops, but Keras is using {backend}. "
            "Set KERAS_BACKEND=tensorflow before Keras is imported."
        )


def on_tensorflow(call: _Call) -> _Call:
    """Decorate a `call` that is written in TensorFlow's ops: refuse other back ends, and skip AutoGraph."""

    @functools.wraps(call)
    def checked(layer: Any, *arguments: Any, **keywords: Any) -> Any:
        require_tensorflow_backend(type(layer).__name__)
        return call(layer, *arguments, **keywords)

    return cast(_Call, without_autograph(checked))


def turn_tf32_off() -> None:
    """Make float32 matrix products exact to float32 from now on, in the whole process.

    By default a recent GPU rounds their factors to 10 bits, which is too few to tell near points apart. Any
    layer before a search may feed it, and TensorFlow reads this setting when a product runs and not when it
    is traced. So it cannot be limited to one layer or to one graph.
    """
    tf.config.experimental.enable_tensor_float_32_execution(False)


def checked_count(name: str, value: object) -> int:
    """Return a setting that must be a positive integer."""
    if not isinstance(value, numbers.Integral) or int(value) < 1:
        raise FormatError(f"{name} must be a positive integer, but is {value!r}.")
    return int(value)


def checked_widths(name: str, values: int | Iterable[int]) -> tuple[int, ...]:
    """Return a setting that must be a positive integer or several, as a tuple."""
    listed = values if isinstance(values, Iterable) else [values]
    widths = tuple(checked_count(f"Each of {name}", value) for value in listed)
    if not widths:
        raise FormatError(f"{name} must list at least one width, but is empty.")
    return widths


def points_shape(layer_name: str, input_shape: Any) -> tuple[int | None, ...]:
    """Return the shape of x. Raise unless the inputs are x and its row splits, or a batch."""
    match input_shape:
        case [[points, width], [_] | [_, 1]]:
            return points, width
        case [int() | None, _, _] as shape:
            return tuple(shape)
    raise MismatchError(
        f"{layer_name} takes [x, row_splits] with shapes [V, F] and [events + 1], or a padded or ragged "
        f"batch of shape [B, V, F], but got {input_shape}."
    )


def points_and_splits(inputs: Any) -> tuple[Any, Any]:
    """Return x and its row splits, which for a batch are None."""
    if not isinstance(inputs, list | tuple):
        return inputs, None
    x, row_splits = inputs
    return x, row_splits


def shapes_of(inputs: Any) -> Any:
    """Return the shape of a tensor or the shapes of a list of them, as Keras passes them to `build`."""
    if isinstance(inputs, list | tuple):
        return [tuple(item.shape) for item in inputs]
    return tuple(inputs.shape)


def spec_like(inputs: Any, shape: Any, dtype: str) -> Any:
    """Return a symbolic output, which is ragged if the first input is."""
    if getattr(keras.tree.flatten(inputs)[0], "ragged", False):
        return keras.KerasTensor(shape, dtype, ragged=True)
    return keras.KerasTensor(shape, dtype)
