"""What the layers do alike with their settings and their symbolic inputs."""

import numbers
from collections.abc import Iterable
from typing import Any

import keras

from weightsvc._base.errors import FormatError, MismatchError


def positive(name: str, value: object) -> int:
    if not isinstance(value, numbers.Integral) or int(value) < 1:
        raise FormatError(f"{name} must be a positive integer, but is {value!r}.")
    return int(value)


def positives(name: str, values: int | Iterable[int]) -> tuple[int, ...]:
    listed = values if isinstance(values, Iterable) else [values]
    if not (checked := tuple(positive(f"Each of {name}", value) for value in listed)):
        raise FormatError(f"{name} must list at least one width, but is empty.")
    return checked


def points_shape(layer_name: str, input_shape: Any) -> tuple[int | None, ...]:
    """Return the shape of x, which comes with row splits or as a batch."""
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
    """Return x and its row splits. A batch has none."""
    x, row_splits = inputs if isinstance(inputs, list | tuple) else (inputs, None)
    return x, row_splits


def shapes_of(inputs: Any) -> Any:
    return [tuple(item.shape) for item in inputs] if isinstance(inputs, list | tuple) else tuple(inputs.shape)


def spec_like(inputs: Any, shape: Any, dtype: str) -> Any:
    """Return a symbolic output, which is ragged if the first input is."""
    if getattr(keras.tree.flatten(inputs)[0], "ragged", False):
        return keras.KerasTensor(shape, dtype, ragged=True)
    return keras.KerasTensor(shape, dtype)
