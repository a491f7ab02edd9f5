"""Cutting inputs that hold row splits into batches of whole events."""

import re
from collections.abc import Iterator, Mapping

import numpy as np

from weightsvc._base.errors import MismatchError
from weightsvc._checkpoint.dtypes import Array

_NAMED_AS_SPLITS = re.compile(r"_?row_?splits\Z", re.IGNORECASE)


def rises_from_zero(array: Array) -> bool:
    if array.dtype.kind not in "iu" or array.ndim not in (1, 2) or not 0 < array.size == len(array):
        return False
    values = array.reshape(-1)
    return bool(values[0] == 0 and np.all(values[1:] >= values[:-1]))


def row_splits_among(arrays: Mapping[str, Array]) -> list[Array]:
    """Return the row splits of one batch. Values are asked only if no name tells."""
    named = {name: array for name, array in arrays.items() if _NAMED_AS_SPLITS.search(name)}
    if named:
        return [array.reshape(-1) for array in named.values()]
    return list(Events(arrays).splits.values())


class Events:
    """Row splits go by their name, or else by their values: they rise from 0 to another input's length."""

    def __init__(self, arrays: Mapping[str, Array]) -> None:
        self._arrays = arrays
        lengths = {len(array) for array in arrays.values() if array.ndim}
        self.splits = {
            name: array.reshape(-1)
            for name, array in arrays.items()
            if _NAMED_AS_SPLITS.search(name)
            or (rises_from_zero(array) and array.flat[-1] in lengths - {len(array)})
        }
        for name in self.splits:
            if not rises_from_zero(arrays[name]):
                raise MismatchError(
                    f"{name!r} must hold integers that rise from 0, to say where events start."
                )
        counts = {name: len(splits) - 1 for name, splits in self.splits.items()}
        if len(set(counts.values())) > 1:
            raise MismatchError(f"The row splits differ in their numbers of events: {counts}.")
        self.count = max(counts.values(), default=0)

    def batches(self, size: int) -> Iterator[dict[str, Array]]:
        cuts = {name: self._cuts_of(name) for name in self._arrays if name not in self.splits}
        for first in range(0, max(self.count, 1), size):
            last = min(first + size, self.count)
            yield {
                name: array[first : last + 1] - array[first]
                if name in self.splits
                else array[cuts[name][first] : cuts[name][last]]
                for name, array in self._arrays.items()
            }

    def _cuts_of(self, name: str) -> Array:
        """Return where each event starts in an input that has a row for each hit, or one for each event."""
        rows = len(self._arrays[name]) if self._arrays[name].ndim else None
        fitting = {key: splits for key, splits in self.splits.items() if splits[-1] == rows}
        own = [splits for key, splits in fitting.items() if _NAMED_AS_SPLITS.sub("", key) == name]
        candidates = own or [*fitting.values(), *([np.arange(rows + 1)] if rows == self.count else [])]
        if len({tuple(cuts) for cuts in candidates}) != 1:
            ends = {key: int(splits[-1]) for key, splits in self.splits.items()}
            raise MismatchError(
                f"Cannot tell how to cut {name!r}, of shape {self._arrays[name].shape}, into {self.count} "
                f"events: the row splits end at {ends}."
            )
        return candidates[0]
