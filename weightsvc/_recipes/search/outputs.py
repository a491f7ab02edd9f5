"""Comparing what the two models return."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from weightsvc._checkpoint.dtypes import Array

# The keys and positions that lead to an output.
Place = tuple[Any, ...]
Outputs = dict[Place, Array]


def outputs_in(nest: Any, arrays_in: Callable[[Any], list[Array]]) -> Outputs:
    def leaves(place: Place, member: Any) -> Iterator[tuple[Place, Array]]:
        if isinstance(member, Mapping | list | tuple):
            for key, inner in member.items() if isinstance(member, Mapping) else enumerate(member):
                yield from leaves((*place, key), inner)
        else:
            yield from ((place, array) for array in arrays_in(member))

    return dict(leaves((), nest))


def output_errors(ours: Outputs, theirs: Outputs) -> dict[Place, float]:
    """Compare each of ours with the one at its place, or else with the nearest of theirs."""

    def rivals(place: Place, array: Array) -> list[Array]:
        # A position says nothing once one model returns more than the other, or in another order.
        is_named = any(isinstance(key, str) for key in place[-1:])
        is_paired = place in theirs and (is_named or len(ours) == len(theirs))
        return [theirs[place]] if is_paired and theirs[place].size == array.size else list(theirs.values())

    return {
        place: min((_error(array, wanted) for wanted in rivals(place, array)), default=np.inf)
        for place, array in ours.items()
    }


def output_error(ours: Outputs, theirs: Outputs) -> float:
    return max(output_errors(ours, theirs).values(), default=np.inf)


def _error(found: Array, wanted: Array) -> float:
    """Element by element, as it is or with its channels last."""
    layouts = [wanted, np.moveaxis(wanted, 1, -1)] if wanted.ndim > 2 else [wanted]
    found = found.squeeze().astype(np.float64)
    with np.errstate(all="ignore"):
        gaps = [np.abs(found - each).max() for each in map(np.squeeze, layouts) if each.shape == found.shape]
        errors = np.array(gaps) / (np.abs(wanted).max() or 1)
    return float(np.nan_to_num(errors, nan=np.inf, posinf=np.inf).min(initial=np.inf))
