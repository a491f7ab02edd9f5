"""A summary of one variable's values, in two passes and bounded memory."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from weightsvc._base.errors import FormatError
from weightsvc._checkpoint.checkpoint import (
    Variable,
    dtype_of,
    itemsize_of,
)
from weightsvc._checkpoint.dtypes import STRING, Array
from weightsvc._checkpoint.selection import select_all
from weightsvc._checkpoint.streaming import Stream

_Marks = list[list[Literal["nan", "infinite"] | None]]

_BINS = 64
_CELLS = 64
_BATCH_ELEMENTS = 1 << 19


@dataclass(frozen=True)
class Statistics:
    """Of the finite values, but for the counts. Complex numbers count by their magnitude."""

    count: int
    zeros: int
    nan: int
    infinite: int
    min: float | None = None
    max: float | None = None
    mean: float | None = None
    std: float | None = None
    # Counts in bins of equal width from min to max.
    histogram: list[int] | None = None
    # The value of the largest magnitude in each cell of a grid. Columns are the last axis, rows all others.
    heat_map: list[list[float | None]] | None = None
    # The same grid, if any cell holds NaN or else an infinity.
    not_finite: _Marks | None = None


def statistics_of(variable: Variable) -> Statistics:
    if dtype_of(variable) == STRING:
        raise FormatError(f"{variable.name!r} holds strings, which have no statistics.")
    count, zeros, nan, infinite = math.prod(variable.shape), 0, 0, 0
    low, high, grid = math.inf, -math.inf, _Grid(variable)
    for values in _slabs(variable):
        zeros += int(np.count_nonzero(values == 0))
        nan, infinite = nan + int(np.isnan(values).sum()), infinite + int(np.isinf(values).sum())
        finite = values[np.isfinite(values)]
        low, high = float(finite.min(initial=low)), float(finite.max(initial=high))
        grid.add(values)
    marks = grid.marks() if nan or infinite else None
    if low > high:
        return Statistics(count, zeros, nan, infinite, not_finite=marks)

    # Moved into [-1, 1], sums neither overflow nor lose a small spread around a large mean.
    middle = low / 2 + high / 2
    reach = max(high - middle, middle - low) or 1.0
    total = squares = 0.0
    histogram = np.zeros(_BINS, np.int64)
    for values in _slabs(variable):
        scaled = (values[np.isfinite(values)] - middle) / reach
        total, squares = total + float(scaled.sum()), squares + float(scaled @ scaled)
        histogram += np.bincount(
            np.clip((scaled + 1) * (_BINS / 2), 0, _BINS - 1).astype(np.intp), minlength=_BINS
        )
    mean = total / (count - nan - infinite)
    std = math.sqrt(max(squares / (count - nan - infinite) - mean**2, 0)) * reach
    return Statistics(
        count,
        zeros,
        nan,
        infinite,
        low,
        high,
        middle + mean * reach,
        std,
        histogram.tolist(),
        grid.cells(),
        marks,
    )


def _slabs(variable: Variable) -> Iterator[Array]:
    max_bytes = _BATCH_ELEMENTS * itemsize_of(variable)
    for _, array in Stream([(variable, select_all(variable.shape))], max_bytes=max_bytes).take():
        with np.errstate(all="ignore"):
            values = (np.abs(array) if array.dtype.kind == "c" else array).astype(np.float64).reshape(-1)
        yield values


class _Grid:
    """Extremes, since the mean of many weights is near zero everywhere."""

    def __init__(self, variable: Variable) -> None:
        self._columns = variable.shape[-1] if variable.shape else 1
        self._rows = math.prod(variable.shape[:-1])
        self._shape = min(self._rows, _CELLS), min(self._columns, _CELLS)
        self._lows, self._highs = np.full(self._shape, np.inf).ravel(), np.full(self._shape, -np.inf).ravel()
        self._has_nan, self._has_infinite = np.zeros((2, self._lows.size), bool)
        self._position = 0

    def add(self, values: Array) -> None:
        rows, columns = np.divmod(self._position + np.arange(values.size), self._columns)
        self._position += values.size
        cells = (
            rows * self._shape[0] // self._rows * self._shape[1] + columns * self._shape[1] // self._columns
        )
        self._has_nan[cells[np.isnan(values)]] = self._has_infinite[cells[np.isinf(values)]] = True
        is_finite = np.isfinite(values)
        np.minimum.at(self._lows, cells[is_finite], values[is_finite])
        np.maximum.at(self._highs, cells[is_finite], values[is_finite])

    def marks(self) -> _Marks:
        marks = np.full(self._lows.size, None)
        marks[self._has_infinite] = "infinite"
        marks[self._has_nan] = "nan"
        return list(marks.reshape(self._shape).tolist())

    def cells(self) -> list[list[float | None]]:
        extremes = np.where(-self._lows > self._highs, self._lows, self._highs).reshape(self._shape)
        return [[value if math.isfinite(value) else None for value in row] for row in extremes.tolist()]
