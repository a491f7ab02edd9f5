"""Gradients against finite differences."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import ml_dtypes
import numpy as np
import tensorflow as tf

from weightsvc._checkpoint.dtypes import Array

Function = Callable[..., list[Any]]

# Up to this many elements of an input are moved one at a time. Random directions cover the rest.
_ELEMENTS = 48
_DIRECTIONS = 4
_SHORTENINGS = 10


def backpropagate(function: Function, inputs: Sequence[Any], upstream: Sequence[Any]) -> list[Any]:
    """Return a dense gradient for each input, or None where it has none."""
    floats = [tensor for tensor in inputs if tensor.dtype.is_floating]
    with tf.GradientTape() as tape:
        tape.watch(floats)
        outputs = [output for output in function(*inputs) if output.dtype.is_floating]
    found = iter(tape.gradient(outputs, floats, list(upstream)) if outputs else [None] * len(floats))
    gradients = [next(found) if tensor.dtype.is_floating else None for tensor in inputs]
    return [None if gradient is None else tf.convert_to_tensor(gradient) for gradient in gradients]


def gradient_fault(
    function: Function, inputs: Sequence[Any], upstream: Sequence[Any], position: int, gradient: Array
) -> str | None:
    """Compare the slopes on both sides of the input with the gradient, which must lie between them.

    So a kink, such as a tie for a maximum, is no fault, and neither is curvature.
    """
    if gradient.shape != tuple(inputs[position].shape):
        return f"has the shape {gradient.shape}, not {tuple(inputs[position].shape)}"
    differences = _Differences(function, _widened(function, inputs), upstream, position)
    tolerance = max(epsilon_of(gradient) ** 0.5, 2 * differences.step)
    gradient = gradient.astype(np.float64)
    for what, direction in _directions(gradient):
        claimed = float(np.sum(gradient * direction))
        low, high, noise = differences.slopes(direction)
        scale = np.abs(gradient).max() * 0.1 + np.linalg.norm(gradient * direction)
        slack = noise + tolerance * scale
        if not low - slack <= claimed <= high + slack:
            return f"is {claimed:.6g} {what}, but finite differences give {(low + high) / 2:.6g}"
    return None


def epsilon_of(array: Array) -> float:
    return float(ml_dtypes.finfo(array.dtype).eps)  # type: ignore[no-untyped-call]


def _widened(function: Function, inputs: Sequence[Any]) -> Sequence[Any]:
    """Differences are far sharper in float64, if the function takes it."""
    wide = [tf.cast(tensor, tf.float64) if tensor.dtype.is_floating else tensor for tensor in inputs]
    try:
        outputs = function(*wide)
    except (TypeError, ValueError, tf.errors.OpError):
        return inputs
    return wide if all(o.dtype == tf.float64 or not o.dtype.is_floating for o in outputs) else inputs


def _directions(gradient: Array) -> Iterator[tuple[str, Array]]:
    if gradient.size == 0:
        return
    random = np.random.default_rng(0)
    largest = np.argsort(-np.nan_to_num(np.abs(gradient), nan=np.inf), axis=None)[: _ELEMENTS // 4]
    for flat in dict.fromkeys([*largest, *random.permutation(gradient.size)[:_ELEMENTS]]):
        direction = np.zeros(gradient.shape)
        direction.flat[flat] = 1
        yield f"at {list(map(int, np.unravel_index(flat, gradient.shape)))}", direction
    for _ in range(_DIRECTIONS if gradient.size > _ELEMENTS else 0):
        yield "along a random direction", random.choice([-1.0, 1.0], gradient.shape)


class _Differences:
    def __init__(self, function: Function, inputs: Sequence[Any], upstream: Sequence[Any], position: int):
        self._function, self._inputs, self._position = function, inputs, position
        self._upstream = [np.asarray(weights, np.float64) for weights in upstream]
        self._value = np.asarray(inputs[position])
        self._epsilon = epsilon_of(self._value)
        self.step = float(self._epsilon**0.5 * 8)
        # In proportion to the values, and so large enough for them to show it.
        self._distance = self.step * float(np.abs(self._value.astype(np.float64)).max(initial=0) or 1)
        self._here = self._terms(self._value)

    def slopes(self, direction: Array) -> tuple[float, float, float]:
        """Return the lowest and highest slope that the two sides allow, and the noise of rounding."""
        # A small element may be moved out of the function's domain, as below 0 for a logarithm.
        for distance in self._distance / 8.0 ** np.arange(_SHORTENINGS):
            sides = [
                (self._terms((self._value + move * direction).astype(self._value.dtype)) - self._here) / move
                for move in (distance, -distance)
            ]
            if np.isfinite(sides).all():
                break
        noise = 4 * self._epsilon * np.linalg.norm(self._here[np.any(sides, axis=0)]) / distance
        # Output by output, since each may have its kink on another side.
        return float(np.min(sides, axis=0).sum()), float(np.max(sides, axis=0).sum()), float(noise)

    def _terms(self, value: Array) -> Array:
        inputs = [tf.constant(value) if at == self._position else old for at, old in enumerate(self._inputs)]
        outputs = [output for output in self._function(*inputs) if output.dtype.is_floating]
        terms = [np.asarray(o, np.float64) * w for o, w in zip(outputs, self._upstream, strict=True)]
        return np.concatenate([term.reshape(-1) for term in terms])
