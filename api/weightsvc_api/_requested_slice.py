"""The part of a variable that `?slice=` and `?rows=` ask for, read in the order asked for."""

import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from weightsvc import FormatError, LimitError, Variable
from weightsvc._checkpoint.checkpoint import read_whole
from weightsvc._checkpoint.dtypes import Array
from weightsvc._checkpoint.selection import Positions, resolve_index, size_of, split

MAX_ROWS = 10_000

_NUMBER = r"\s*-?[0-9]{1,30}\s*"
_INTEGER = re.compile(_NUMBER)
_SLICE = re.compile(rf"({_NUMBER})?:({_NUMBER})?(?::({_NUMBER})?)?")


class RequestedSlice:
    def __init__(self, variable: Variable, slice_text: str | None, rows: str | list[int] | None) -> None:
        self.variable, self.shape = variable, variable.shape
        self._is_whole = slice_text is None and rows is None
        # Per axis, the positions in the answer's order. Unlike a selection's, they may fall or repeat.
        self._axes: tuple[Positions, ...] = tuple(map(range, self.shape))
        if not self._is_whole:
            index = _parse_index(slice_text, rows, len(self.shape))
            selection, finish = resolve_index(index, self.shape, variable.name)
            self._axes = tuple(map(_in_order, selection, finish))
            self.shape = tuple(
                len(axis) for axis, item in zip(self._axes, finish, strict=False) if not isinstance(item, int)
            )
        self.size = math.prod(self.shape)

    def read(self) -> Array:
        return self.variable[tuple(map(_as_index, self._axes))].reshape(self.shape)

    def batches(self, max_elements: int, first: int, end: int) -> Iterator[tuple[int, Array]]:
        """Yield flat arrays that cover the elements from `first` to `end`, each after its position."""
        if self._is_whole and end > 0 and self.size <= max_elements:
            yield 0, read_whole([self.variable])[0].reshape(-1)
            return
        position = 0
        for cut in split(self._axes, max_elements):
            if position >= end:
                return
            if position + size_of(cut) > first:
                yield position, self.variable[tuple(map(_as_index, cut))].reshape(-1)
            position += size_of(cut)


def _parse_index(slice_text: str | None, rows: str | list[int] | None, rank: int) -> tuple[Any, ...]:
    """Return an index with an item for every axis."""
    items = [_parse_item(text.strip()) for text in slice_text.split(",")] if slice_text else []
    at = items.index(...) if ... in items else len(items)
    unnamed_axes = rank - len(items) + (... in items)
    items[at : at + 1] = [slice(None)] * unnamed_axes
    if ... in items:
        raise FormatError("`slice` can hold only one '...'.")
    if rows is not None:
        if items and items[0] != slice(None):
            raise FormatError(
                "`rows` selects along the first axis, so `slice` must start with ':', as in :,:16."
            )
        items[:1] = [_parse_rows(rows)]
    return tuple(items)


def _parse_item(text: str) -> Any:
    if text == "...":
        return ...
    if _INTEGER.fullmatch(text):
        return int(text)
    if match := _SLICE.fullmatch(text):
        return slice(*(None if bound is None else int(bound) for bound in match.groups()))
    raise FormatError(
        f"{text!r:.80} in `slice` is not an integer, START:STOP[:STEP] or '...'. Try 0:100,:16."
    )


def _parse_rows(given: str | list[int]) -> list[int]:
    rows = given.split(",") if given and isinstance(given, str) else given
    if len(rows) > MAX_ROWS:
        raise LimitError(f"`rows` lists {len(rows)} rows; the limit is {MAX_ROWS}. Ask in several requests.")
    for row in rows:
        if isinstance(row, str) and not _INTEGER.fullmatch(row):
            raise FormatError(f"{row!r:.80} in `rows` is not an integer. Try 3,99,7.")
    return list(map(int, rows))


def _in_order(positions: Positions, finish: Any) -> Positions:
    if isinstance(finish, int):
        return positions
    ordered: Positions = positions[finish]
    return ordered


def _as_index(positions: Positions) -> Any:
    if isinstance(positions, np.ndarray):
        return positions
    if not positions:
        return slice(0)
    stop = positions[-1] + (1 if positions.step > 0 else -1)
    return slice(positions[0], None if stop < 0 else stop, positions.step)
