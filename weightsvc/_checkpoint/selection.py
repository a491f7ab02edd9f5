"""Selections: the one form in which readers are asked for data.

A selection gives, for each axis, the strictly rising positions wanted, and means their cross product.
Because positions rise, whatever a box contributes to the result is again a box of the result.
"""

import itertools
import math
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from weightsvc._base.errors import SelectionError
from weightsvc._checkpoint.boxes import Box, Shape
from weightsvc._checkpoint.dtypes import Array

Positions = range | NDArray[np.int64]
Selection = tuple[Positions, ...]


class Overlap(NamedTuple):
    """What a box contributes to a selection."""

    within_box: Selection
    # Indexes the result. It ends in an Ellipsis, so that it gives a view of a scalar too.
    within_result: tuple[Any, ...]


def select_all(shape: Shape) -> Selection:
    return tuple(map(range, shape))


def select_box(box: Box) -> Selection:
    return tuple(range(start, start + size) for start, size in zip(*box, strict=True))


def shape_of(selection: Selection) -> Shape:
    return tuple(map(len, selection))


def size_of(selection: Selection) -> int:
    return math.prod(map(len, selection))


def overlap(selection: Selection, box: Box) -> Overlap | None:
    within_box: list[Positions] = []
    within_result = []
    for positions, start, size in zip(selection, *box, strict=True):
        first, end = _count_below(positions, start), _count_below(positions, start + size)
        if first == end:
            return None
        inside = positions[first:end]
        if isinstance(inside, range):
            within_box.append(range(inside[0] - start, inside[-1] - start + 1, inside.step))
        else:
            within_box.append(inside - start)
        within_result.append(slice(first, end))
    return Overlap(tuple(within_box), (*within_result, ...))


def shifted(selection: Selection, offset: Shape) -> Selection:
    return tuple(
        range(axis.start + by, axis.stop + by, axis.step) if isinstance(axis, range) else axis + by
        for axis, by in zip(selection, offset, strict=True)
    )


def gather(array: Array, selection: Selection) -> Array:
    """Apply a selection to an array. The result is a view unless the selection lists positions."""
    slices = (slice(p.start, p.stop, p.step) if isinstance(p, range) else slice(None) for p in selection)
    result = array[(*slices, ...)]
    for axis, positions in enumerate(selection):
        if not isinstance(positions, range):
            index: tuple[Any, ...] = (*[slice(None)] * axis, positions)
            result = result[index]
    return result


def cut(shape: Shape, max_elements: int) -> tuple[int, int]:
    """Choose how to cut a shape of rank 1 or more into runs that are contiguous in C order.

    Returns the axis to cut and the step along it. Axes before it are taken one position at a time.
    """
    axis, row = len(shape) - 1, 1
    while axis > 0 and row * shape[axis] <= max_elements:
        row *= shape[axis]
        axis -= 1
    return axis, max_elements // row


def split(selection: Selection, max_elements: int) -> Iterator[Selection]:
    """Cut a selection into ones of bounded size whose results, laid end to end, are its result."""
    if size_of(selection) <= max_elements:
        yield selection
        return
    shape = shape_of(selection)
    axis, step = cut(shape, max_elements)
    for leading in itertools.product(*map(range, shape[:axis])):
        head = [selection[earlier][at : at + 1] for earlier, at in enumerate(leading)]
        for start in range(0, shape[axis], step):
            yield (*head, selection[axis][start : start + step], *selection[axis + 1 :])


def _count_below(positions: Positions, bound: int) -> int:
    if isinstance(positions, range):
        return len(range(positions.start, min(bound, positions.stop), positions.step))
    return int(positions.searchsorted(bound))


# NumPy indexing, as a selection to read and an index that NumPy then applies to what was read.


_ALL = slice(None)
_REVERSED = slice(None, None, -1)


class ResolvedIndex(NamedTuple):
    selection: Selection
    # Drops, adds, reverses and reorders axes. Leaving that to NumPy keeps its rules exactly.
    finish: tuple[Any, ...]


def resolve_index(index: object, shape: Shape, name: str) -> ResolvedIndex:
    """Resolve what stands between the brackets of `variable[...]`. `name` is for error messages."""
    items = index if isinstance(index, tuple) else (index,)
    indexed_axes = sum(item is not None and item is not ... for item in items)
    try:
        if indexed_axes > len(shape):
            raise SelectionError(f"{indexed_axes} indices are too many")
        if sum(item is ... for item in items) > 1:
            raise SelectionError("an index can hold only one '...'")
        return _resolve(items, shape, len(shape) - indexed_axes)
    except SelectionError as error:
        raise SelectionError(f"Cannot index {name!r} of shape {shape}: {error}.") from None


def apply_finish(array: Array, finish: tuple[Any, ...]) -> Array:
    """Turn what was read into the indexed result: always an array, with its strides in C order."""
    return np.asarray(array[finish], order="C")


def _resolve(items: tuple[Any, ...], shape: Shape, unindexed_axes: int) -> ResolvedIndex:
    selection = list(select_all(shape))
    finish: list[Any] = []
    axis = 0
    for item in items:
        if item is ...:
            axis += unindexed_axes
        elif item is not None:
            selection[axis], item = _resolve_axis(item, shape[axis], axis)
            axis += 1
        finish.append(item)
    lists = [item.shape for item in finish if isinstance(item, np.ndarray)]
    try:
        np.broadcast_shapes(*lists)
    except ValueError:
        raise SelectionError(f"index lists of shapes {lists} do not broadcast together") from None
    # With an Ellipsis, NumPy returns a 0-d array where it would return a scalar.
    if not any(item is ... for item in finish):
        finish.append(...)
    return ResolvedIndex(tuple(selection), tuple(finish))


def _resolve_axis(item: Any, size: int, axis: int) -> tuple[Positions, Any]:
    if isinstance(item, slice):
        return _resolve_slice(item, size, axis)
    wanted = _as_positions(item, size, axis)
    outside = wanted[(wanted < -size) | (wanted >= size)]
    if outside.size:
        raise SelectionError(f"index {outside.flat[0]} is out of range for axis {axis} of size {size}")
    wanted = wanted.astype(np.int64)
    wanted = np.where(wanted < 0, wanted + size, wanted)
    if wanted.ndim == 0:
        return range(int(wanted), int(wanted) + 1), 0
    positions, order = np.unique(wanted, return_inverse=True)
    return positions, order.reshape(wanted.shape)


def _as_positions(item: Any, size: int, axis: int) -> Array:
    unusable = SelectionError(f"{item!r:.80} is not an integer, a slice or a list of integers")
    try:
        wanted = np.asarray(item)
    except (TypeError, ValueError):
        raise unusable from None
    if wanted.dtype == bool and wanted.ndim == 1:
        if len(wanted) != size:
            raise SelectionError(f"a mask of {len(wanted)} values does not fit axis {axis} of size {size}")
        return np.flatnonzero(wanted)
    if wanted.size == 0:
        return np.empty(wanted.shape, np.int64)
    # Python integers beyond 64 bits come as objects.
    if wanted.dtype.kind in "iu" or all(type(value) is int for value in wanted.flat):
        return wanted
    raise unusable


def _resolve_slice(item: slice, size: int, axis: int) -> tuple[Positions, slice]:
    try:
        positions = range(*item.indices(size))
    except (TypeError, ValueError):
        raise SelectionError(f"{item} needs integer bounds and a step other than 0") from None
    low, high = (item.start, item.stop) if positions.step > 0 else (item.stop, item.start)
    # NumPy would return nothing here, which for weights hides a mistake. A mere overhang is clipped.
    if (low is not None and operator.index(low) > size) or (
        high is not None and operator.index(high) < -size - (positions.step < 0)
    ):
        text = ":".join("" if bound is None else str(bound) for bound in (item.start, item.stop))
        raise SelectionError(f"the slice {text} lies outside axis {axis} of size {size}")
    if len(positions) <= 1:
        return (range(positions[0], positions[0] + 1) if positions else range(0)), _ALL
    return (positions, _ALL) if positions.step > 0 else (positions[::-1], _REVERSED)
