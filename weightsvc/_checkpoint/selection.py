"""Selections: the one form in which readers are asked for data.

A selection lists the wanted positions on each axis, strictly rising, and stands for their cross product. So
`(range(10, 20), np.array([3, 7]))` is columns 3 and 7 of ten rows, and its result has the shape (10, 2).
Because positions rise, whatever a box of the variable contributes to the result is a box of the result.

The first half of this file computes with selections. The second half turns a NumPy index into one.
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

_ALL = slice(None)
_REVERSED = slice(None, None, -1)


class Overlap(NamedTuple):
    """What a box contributes to a selection."""

    # The selected positions that lie in the box, counted from the box's offset.
    within_box: Selection
    # Where their values go in the result, as a NumPy index. It ends in an Ellipsis, so that it gives a view
    # even of a scalar.
    within_result: tuple[Any, ...]


def select_all(shape: Shape) -> Selection:
    return tuple(map(range, shape))


def select_box(box: Box) -> Selection:
    return tuple(range(start, start + size) for start, size in zip(*box, strict=True))


def shape_of(selection: Selection) -> Shape:
    return tuple(map(len, selection))


def size_of(selection: Selection) -> int:
    """Return the number of selected elements."""
    return math.prod(map(len, selection))


def overlap(selection: Selection, box: Box) -> Overlap | None:
    """Return what the box contributes to the selection, or None if no selected element lies in it."""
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


def _count_below(positions: Positions, bound: int) -> int:
    if isinstance(positions, range):
        return len(range(positions.start, min(bound, positions.stop), positions.step))
    return int(positions.searchsorted(bound))


def shifted(selection: Selection, offset: Shape) -> Selection:
    """Return the selection with `offset` added to its positions."""
    moved: list[Positions] = []
    for positions, distance in zip(selection, offset, strict=True):
        if isinstance(positions, range):
            moved.append(range(positions.start + distance, positions.stop + distance, positions.step))
        else:
            moved.append(positions + distance)
    return tuple(moved)


def gather(array: Array, selection: Selection) -> Array:
    """Return the selected elements of an array. That is a view of it if every axis has a range."""
    slices = [
        slice(positions.start, positions.stop, positions.step) if isinstance(positions, range) else _ALL
        for positions in selection
    ]
    result = array[(*slices, ...)]
    # Given several lists at once, NumPy would pair their positions up instead of crossing them.
    for axis, positions in enumerate(selection):
        if not isinstance(positions, range):
            index: tuple[Any, ...] = (*[_ALL] * axis, positions)
            result = result[index]
    return result


def cut(shape: Shape, max_elements: int) -> tuple[int, int]:
    """Return the axis and the step at which to cut an array into contiguous pieces of bounded size.

    A piece has one position of each earlier axis, up to `step` positions of that axis, and all of the later
    axes. The array must have at least one axis. A registry's chunks are cut in this way, so stored data
    depends on the result.
    """
    axis = len(shape) - 1
    elements_per_position = 1
    while axis > 0 and elements_per_position * shape[axis] <= max_elements:
        elements_per_position *= shape[axis]
        axis -= 1
    return axis, max_elements // elements_per_position


def split(selection: Selection, max_elements: int) -> Iterator[Selection]:
    """Yield selections of at most `max_elements` whose results, joined in C order, are this one's result."""
    if size_of(selection) <= max_elements:
        yield selection
        return
    shape = shape_of(selection)
    axis, step = cut(shape, max_elements)
    for leading in itertools.product(*map(range, shape[:axis])):
        head = [selection[earlier][at : at + 1] for earlier, at in enumerate(leading)]
        for start in range(0, shape[axis], step):
            yield (*head, selection[axis][start : start + step], *selection[axis + 1 :])


# From a NumPy index to a selection.


class ResolvedIndex(NamedTuple):
    """A NumPy index in two steps: what to read, and what to do with the array that was read."""

    selection: Selection
    # An index that drops, adds, reverses and reorders. NumPy applies it, so its rules are kept exactly.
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
    """Return the result of an index, given its `finish` and what was read. It is always a C-ordered array."""
    return np.asarray(array[finish], order="C")


def _resolve(items: tuple[Any, ...], shape: Shape, unindexed_axes: int) -> ResolvedIndex:
    selection = list(select_all(shape))
    finish: list[Any] = []
    axis = 0
    for item in items:
        if item is None:
            finish.append(None)
        elif item is ...:
            finish.append(...)
            axis += unindexed_axes
        else:
            selection[axis], finishing_item = _resolve_axis(item, shape[axis], axis)
            finish.append(finishing_item)
            axis += 1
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
    """Return the positions to read for one item of an index, and the item that NumPy then applies."""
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
    """Return an integer, a list of integers or a mask as an array of positions, which may be negative."""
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
    is_forward = positions.step > 0
    if is_forward:
        low, high, least_high = item.start, item.stop, -size
    else:
        low, high, least_high = item.stop, item.start, -size - 1
    # For a slice that lies wholly outside the axis, NumPy returns nothing, which would hide a mistake.
    # One that only reaches beyond the axis is clipped, as in NumPy.
    lies_after = low is not None and operator.index(low) > size
    lies_before = high is not None and operator.index(high) < least_high
    if lies_after or lies_before:
        text = ":".join("" if bound is None else str(bound) for bound in (item.start, item.stop))
        raise SelectionError(f"the slice {text} lies outside axis {axis} of size {size}")
    if not positions:
        return range(0), _ALL
    if len(positions) == 1:
        return range(positions[0], positions[0] + 1), _ALL
    if is_forward:
        return positions, _ALL
    return positions[::-1], _REVERSED
