"""A summary of one variable's values, which the server's web page shows.

The variable is read twice, in bounded memory. The first pass finds its range, counts special values and fills
the heat map. The second needs that range, for the histogram, the mean and the standard deviation.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np

from weightsvc._base.errors import FormatError
from weightsvc._checkpoint.boxes import Shape
from weightsvc._checkpoint.checkpoint import Variable, dtype_of, itemsize_of
from weightsvc._checkpoint.dtypes import STRING, Array
from weightsvc._checkpoint.selection import select_all
from weightsvc._checkpoint.streaming import Stream

_NotFiniteMap = list[list[Literal["nan", "infinite"] | None]]

_HISTOGRAM_BINS = 64
_MAX_CELLS_PER_SIDE = 64
_BATCH_ELEMENTS = 1 << 19


@dataclass(frozen=True)
class Statistics:
    """A summary of a variable's values, in which a complex number counts as its magnitude.

    The figures from `min` to `heat_map` cover the finite values, and are None if there are none.
    """

    count: int
    zeros: int
    nan: int
    infinite: int
    min: float | None = None
    max: float | None = None
    mean: float | None = None
    std: float | None = None
    # The counts in bins of equal width from min to max.
    histogram: list[int] | None = None
    # A grid over the variable, with the value of the largest magnitude in each cell.
    heat_map: list[list[float | None]] | None = None
    # The same grid, saying which cells hold NaN or else an infinity. It is None if all values are finite.
    not_finite: _NotFiniteMap | None = None


def statistics_of(variable: Variable) -> Statistics:
    if dtype_of(variable) == STRING:
        raise FormatError(f"{variable.name!r} holds strings, which have no statistics.")
    count = math.prod(variable.shape)
    zeros = nan = infinite = 0
    low, high = math.inf, -math.inf
    heat_map = _HeatMap(variable.shape)
    for values in _read_as_floats(variable):
        zeros += int(np.count_nonzero(values == 0))
        nan += int(np.isnan(values).sum())
        infinite += int(np.isinf(values).sum())
        finite = values[np.isfinite(values)]
        low = float(finite.min(initial=low))
        high = float(finite.max(initial=high))
        heat_map.add(values)

    not_finite = heat_map.not_finite() if nan or infinite else None
    if nan + infinite == count:
        return Statistics(count, zeros, nan, infinite, not_finite=not_finite)
    mean, std, histogram = _distribution(variable, low, high)
    extremes = heat_map.extremes()
    return Statistics(count, zeros, nan, infinite, low, high, mean, std, histogram, extremes, not_finite)


def _distribution(variable: Variable, low: float, high: float) -> tuple[float, float, list[int]]:
    """Return the mean, standard deviation and histogram of the finite values, given their range."""
    # The values are scaled into [-1, 1], where sums neither overflow nor lose a small spread of large values.
    middle = low / 2 + high / 2
    radius = max(high - middle, middle - low) or 1.0
    count = 0
    total = sum_of_squares = 0.0
    histogram = np.zeros(_HISTOGRAM_BINS, np.int64)
    for values in _read_as_floats(variable):
        scaled = (values[np.isfinite(values)] - middle) / radius
        count += scaled.size
        total += float(scaled.sum())
        sum_of_squares += float(scaled @ scaled)
        bins = np.clip((scaled + 1) * (_HISTOGRAM_BINS / 2), 0, _HISTOGRAM_BINS - 1).astype(np.intp)
        histogram += np.bincount(bins, minlength=_HISTOGRAM_BINS)
    mean = total / count
    variance = max(sum_of_squares / count - mean**2, 0)
    return middle + mean * radius, math.sqrt(variance) * radius, histogram.tolist()


def _read_as_floats(variable: Variable) -> Iterator[Array]:
    """Yield all values in C order, as vectors of float64. A complex number becomes its magnitude."""
    max_bytes = _BATCH_ELEMENTS * itemsize_of(variable)
    for _, array in Stream([(variable, select_all(variable.shape))], max_bytes=max_bytes).take():
        with np.errstate(all="ignore"):
            real = np.abs(array) if array.dtype.kind == "c" else array
            values = real.astype(np.float64).reshape(-1)
        yield values


class _HeatMap:
    """A coarse grid over a variable, seen as a matrix whose columns are its last axis.

    Each cell keeps its extremes and not its mean, since the mean of many weights is near zero everywhere.
    """

    def __init__(self, shape: Shape) -> None:
        self._rows = math.prod(shape[:-1])
        self._columns = shape[-1] if shape else 1
        self._grid = min(self._rows, _MAX_CELLS_PER_SIDE), min(self._columns, _MAX_CELLS_PER_SIDE)
        cell_count = math.prod(self._grid)
        self._lows = np.full(cell_count, np.inf)
        self._highs = np.full(cell_count, -np.inf)
        self._has_nan = np.zeros(cell_count, bool)
        self._has_infinite = np.zeros(cell_count, bool)
        self._values_added = 0

    def add(self, values: Array) -> None:
        """Enter the variable's next values in C order."""
        rows, columns = np.divmod(self._values_added + np.arange(values.size), self._columns)
        self._values_added += values.size
        grid_rows, grid_columns = self._grid
        cells = (rows * grid_rows // self._rows) * grid_columns + columns * grid_columns // self._columns

        self._has_nan[cells[np.isnan(values)]] = True
        self._has_infinite[cells[np.isinf(values)]] = True
        is_finite = np.isfinite(values)
        np.minimum.at(self._lows, cells[is_finite], values[is_finite])
        np.maximum.at(self._highs, cells[is_finite], values[is_finite])

    def extremes(self) -> list[list[float | None]]:
        """Return each cell's finite value of the largest magnitude, or None if it has no finite value."""
        extremes = np.where(-self._lows > self._highs, self._lows, self._highs).reshape(self._grid)
        return [[value if math.isfinite(value) else None for value in row] for row in extremes.tolist()]

    def not_finite(self) -> _NotFiniteMap:
        """Return a label for each cell: "nan", "infinite" or None. A cell that holds both is "nan"."""
        labels = np.full(self._lows.size, None)
        labels[self._has_infinite] = "infinite"
        labels[self._has_nan] = "nan"
        return list(labels.reshape(self._grid).tolist())
