"""Telling whether two tensors hold the same values, in whatever order."""

from collections.abc import Iterable

import numpy as np

from weightsvc._checkpoint.dtypes import Array

_QUANTILES = 64


def fingerprint(array: Array) -> Array:
    """Its extremes and quantiles. Repeating all values, as broadcasting over a batch does, changes none."""
    ordered = np.sort(array, axis=None)
    places = (2 * np.arange(_QUANTILES) + 1) * ordered.size // (2 * _QUANTILES)
    return np.asarray(ordered[[0, *places, -1]], np.float64)


def sections_of(array: Array, count: int) -> list[Array]:
    """A fused layer lays several results side by side, on the last axis."""
    return np.split(array, count, -1) if array.ndim and array.shape[-1] % count == 0 else []


class Fingerprints:
    def __init__(self, prints: Iterable[Array]) -> None:
        self._table = np.array([each for each in prints if np.isfinite(each).all()]).reshape(
            -1, _QUANTILES + 2
        )
        self._scales = np.maximum(np.abs(self._table).max(1), np.finfo(np.float32).tiny)

    def error_of(self, found: Array) -> float:
        """Return the distance to the nearest, relative to that one's largest magnitude."""
        if not np.isfinite(found).all():
            return np.inf
        return float((np.abs(self._table - found).max(1) / self._scales).min(initial=np.inf))
