"""Reading a selection from an array in a file, with few reads and in bounded memory.

An array in C order is read in runs: boxes whose elements lie side by side in the file. Rows that are close
together share a run, and the unwanted elements between them are dropped in memory. `read_strided` does the
same job for PyTorch's views, which may have any strides.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from weightsvc._base.limits import MIB
from weightsvc._checkpoint.boxes import Box, Shape
from weightsvc._checkpoint.dtypes import Array, as_bytes
from weightsvc._checkpoint.selection import Positions, Selection, gather, overlap, shape_of
from weightsvc._io.files import OpenFile

# The most that is read at once, unless it goes straight into the result.
RUN_BYTES = 1 * MIB
# Reading through a gap of this size costs less than another read.
_GAP_BYTES = 32 * 1024
# A row longer than this is not read whole: only the wanted stretches of it are.
_LONG_ROW_BYTES = 128 * 1024


class Run(NamedTuple):
    """A box whose elements follow each other in C order."""

    box: Box
    # The position of its first element in the flattened array.
    first: int


def read_plain(file: OpenFile, offset: int, shape: Shape, selection: Selection, out: Array) -> None:
    """Fill `out` with a selection of an array that lies at `offset` just as it would in memory."""

    def read_run(run: Run, target: Array) -> None:
        file.read_into(offset + run.first * out.itemsize, as_bytes(target))

    read_selection(shape, out.itemsize, selection, out, read_run)


def read_selection(
    shape: Shape, itemsize: int, selection: Selection, out: Array, read_run: Callable[[Run, Array], None]
) -> None:
    """Fill `out` with a selection, given a function that reads one run into a contiguous array."""
    box = _as_box(selection)
    if box is not None and _is_run(box, shape) and out.flags.c_contiguous:
        read_run(_run_of(box, shape), out)
        return
    for run_box in _plan_runs(shape, itemsize, selection):
        run = _run_of(run_box, shape)
        wanted = overlap(selection, run_box)
        assert wanted is not None
        target = out[wanted.within_result]
        if shape_of(wanted.within_box) == run_box.shape and target.flags.c_contiguous:
            read_run(run, target)
        else:
            scratch = np.empty(run_box.shape, out.dtype)
            read_run(run, scratch)
            target[...] = gather(scratch, wanted.within_box)


def _plan_runs(shape: Shape, itemsize: int, selection: Selection) -> Iterator[Box]:
    """Cover a non-empty selection of rank 1 or more with runs of at most RUN_BYTES."""
    row_shape = shape[1:]
    row_bytes = math.prod(row_shape) * itemsize
    if row_shape and row_bytes > _LONG_ROW_BYTES:
        for row in selection[0]:
            for inner in _plan_runs(row_shape, itemsize, selection[1:]):
                yield Box((int(row), *inner.offset), (1, *inner.shape))
        return
    row_offset = (0,) * len(row_shape)
    for first, last in _group_rows(selection[0], row_bytes):
        yield Box((first, *row_offset), (last - first + 1, *row_shape))


def _group_rows(rows: Positions, row_bytes: int) -> Iterator[tuple[int, int]]:
    """Yield the first and the last row of each group that is best read at once."""
    max_rows = max(RUN_BYTES // row_bytes, 1)
    max_step = _GAP_BYTES // row_bytes + 1
    if isinstance(rows, range):
        per_group = (max_rows - 1) // rows.step + 1 if rows.step <= max_step else 1
        for start in range(0, len(rows), per_group):
            group = rows[start : start + per_group]
            yield group[0], group[-1]
    else:
        # A group ends at a wide gap, and at each multiple of `max_rows`.
        ends_group = (np.diff(rows) > max_step) | (np.diff(rows // max_rows) > 0)
        firsts = rows[np.append(True, ends_group)]
        lasts = rows[np.append(ends_group, True)]
        yield from zip(firsts.tolist(), lasts.tolist(), strict=True)


def _as_box(selection: Selection) -> Box | None:
    """Return the box that a selection fills, or None if it skips positions."""
    if any(positions[-1] - positions[0] >= len(positions) for positions in selection):
        return None
    return Box(tuple(int(positions[0]) for positions in selection), tuple(map(len, selection)))


def _is_run(box: Box, shape: Shape) -> bool:
    """Tell whether a box is contiguous: after its first axis that is longer than 1, it spans the array."""
    for axis, size in enumerate(box.shape):
        if size > 1:
            return box.shape[axis + 1 :] == shape[axis + 1 :]
    return True


def _run_of(box: Box, shape: Shape) -> Run:
    first = 0
    for offset, size in zip(box.offset, shape, strict=True):
        first = first * size + offset
    return Run(box, first)


def read_strided(
    file: OpenFile, offset: int, shape: Shape, strides: Shape, selection: Selection, out: Array
) -> None:
    """Fill `out` with a selection of a strided array. `offset` is in bytes, and `strides` in elements."""
    # Most views are only transposed. With its axes sorted by stride, such a view is in C order.
    axes = sorted(range(len(shape)), key=lambda axis: -strides[axis])
    sorted_shape = tuple(shape[axis] for axis in axes)
    if _is_in_c_order(sorted_shape, tuple(strides[axis] for axis in axes)):
        read_plain(file, offset, sorted_shape, tuple(selection[axis] for axis in axes), out.transpose(axes))
    else:
        _read_scattered(file, offset, strides, selection, out)


def _is_in_c_order(shape: Shape, strides: Shape) -> bool:
    return all(size == 1 or strides[axis] == math.prod(shape[axis + 1 :]) for axis, size in enumerate(shape))


def _read_scattered(file: OpenFile, offset: int, strides: Shape, selection: Selection, out: Array) -> None:
    """Read from the first wanted element to the last, and pick the wanted ones. Halve what is too large."""
    axes = list(zip(selection, strides, strict=True))
    spans = [int(positions[-1] - positions[0]) * stride for positions, stride in axes]
    spans_too_much = sum(spans) * out.itemsize > RUN_BYTES
    if spans_too_much or out.nbytes > RUN_BYTES:
        axis = int(np.argmax(spans if spans_too_much else out.shape))
        middle = out.shape[axis] // 2
        earlier_axes = (slice(None),) * axis
        for half in (slice(middle), slice(middle, None)):
            selected = (*selection[:axis], selection[axis][half], *selection[axis + 1 :])
            _read_scattered(file, offset, strides, selected, out[(*earlier_axes, half)])
        return
    first = sum(int(positions[0]) * stride for positions, stride in axes)
    elements = file.read(offset + first * out.itemsize, (sum(spans) + 1) * out.itemsize).view(out.dtype)
    distances = [(np.asarray(positions) - positions[0]) * stride for positions, stride in axes]
    out[...] = elements[sum(np.ix_(*distances))]
