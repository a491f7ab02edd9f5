"""The two ways in which the search compares what the models compute.

Within the models, the frameworks order axes differently, so activations are compared by fingerprints, which
ignore the order of elements. That is only evidence. The proof is in the final outputs, which are compared
element by element. Either way, an error is relative to the largest magnitude in the reference's tensor.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from weightsvc._checkpoint.boxes import Shape
from weightsvc._checkpoint.dtypes import Array

# Rounding errors grow from layer to layer, so an activation may differ by this many times the tolerance.
ACTIVATION_SLACK = 5
# A fused layer computes this many results at once: a gate and a value, or a query, a key and a value.
FUSED_COUNTS = (2, 3)
_QUANTILES = 64


def fingerprint(array: Array) -> Array:
    """Return the array's extremes and quantiles.

    They stay the same if it is transposed or reshaped, and if it is repeated, as by broadcasting.
    """
    ordered = np.sort(array, axis=None)
    middles = (2 * np.arange(_QUANTILES) + 1) * ordered.size // (2 * _QUANTILES)
    return np.asarray(ordered[[0, *middles, -1]], np.float64)


def split_fused(array: Array, count: int) -> list[Array]:
    """Return the `count` results that may lie side by side on the last axis, or [] if none can."""
    if array.ndim == 0 or array.shape[-1] % count != 0:
        return []
    return np.split(array, count, -1)


class Fingerprints:
    """A set of fingerprints, in which the nearest to another can be found."""

    def __init__(self, fingerprints: Iterable[Array]) -> None:
        finite = [each for each in fingerprints if np.isfinite(each).all()]
        self._table = np.array(finite).reshape(-1, _QUANTILES + 2)
        self._scales = np.maximum(np.abs(self._table).max(1), np.finfo(np.float32).tiny)

    def error_of(self, other: Array) -> float:
        """Return the error of a fingerprint against the nearest in the set."""
        if not np.isfinite(other).all():
            return np.inf
        errors = np.abs(self._table - other).max(1) / self._scales
        return float(errors.min(initial=np.inf))


# The keys and positions that lead to an output within what a model returns.
OutputPath = tuple[Any, ...]
Outputs = dict[OutputPath, Array]


def flatten_outputs(returned: Any, arrays_in: Callable[[Any], list[Array]]) -> Outputs:
    """Return the arrays in nested mappings, lists and tuples. `arrays_in` converts a tensor."""

    def leaves(path: OutputPath, value: Any) -> Iterator[tuple[OutputPath, Array]]:
        if isinstance(value, Mapping):
            for key, member in value.items():
                yield from leaves((*path, key), member)
        elif isinstance(value, list | tuple):
            for position, member in enumerate(value):
                yield from leaves((*path, position), member)
        else:
            for array in arrays_in(value):
                yield path, array

    return dict(leaves((), returned))


def output_error(outputs: Outputs, reference: Outputs) -> float:
    """Return the largest error among the Keras model's outputs."""
    return max(output_errors(outputs, reference).values(), default=np.inf)


def output_errors(outputs: Outputs, reference: Outputs) -> dict[OutputPath, float]:
    """Return each output's error against the reference's with the same path, or else against the nearest."""
    errors = {}
    for path, array in outputs.items():
        # A position means nothing if one model returns more outputs than the other, but a key still does.
        has_key = bool(path) and isinstance(path[-1], str)
        is_paired = path in reference and (has_key or len(outputs) == len(reference))
        if is_paired and reference[path].size == array.size:
            errors[path] = _error(array, reference[path])
        else:
            errors[path] = min((_error(array, other) for other in reference.values()), default=np.inf)
    return errors


def _error(found: Array, wanted: Array) -> float:
    """Return the largest error of an element. `wanted` may have its axes in another order."""
    found = found.squeeze().astype(np.float64)
    with np.errstate(all="ignore"):
        differences = [np.abs(found - layout).max() for layout in _layouts_of(wanted, found.shape)]
        errors = np.array(differences) / (np.abs(wanted).max() or 1)
    return float(np.nan_to_num(errors, nan=np.inf, posinf=np.inf).min(initial=np.inf))


def _layouts_of(array: Array, shape: Shape) -> list[Array]:
    """Return the array with its axes in each order that gives it this shape, less its axes of size 1.

    The usual orders are its own, channels last, and batch first. Others count only if none of those fits,
    since a square output that may be transposed at will would let a query and a key change places.
    """
    usual = [array]
    if array.ndim > 2:
        usual += [np.moveaxis(array, 1, -1), array.swapaxes(0, 1)]
    if fitting := [layout.squeeze() for layout in usual if layout.squeeze().shape == shape]:
        return fitting
    array = array.squeeze()
    if sorted(array.shape) != sorted(shape):
        return []
    layouts = map(array.transpose, itertools.permutations(range(array.ndim)))
    return [layout for layout in layouts if layout.shape == shape]
