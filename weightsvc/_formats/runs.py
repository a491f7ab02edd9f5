"""Reading a selection from an array that is stored in C order, in bounded memory."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from weightsvc._base.limits import MIB
from weightsvc._checkpoint.boxes import Box, Shape
from weightsvc._checkpoint.dtypes import Array
from weightsvc._checkpoint.selection import Positions, Selection, gather, overlap, shape_of
from weightsvc._io.files import OpenFile

# The most that is read at once, unless it goes straight into the result.
RUN_BYTES = 1 * MIB
# Reading through a gap of this size costs less than another read.
_GAP_BYTES = 32 * 1024
# Of longer rows, only the wanted stretches are read.
_LONG_ROW_BYTES = 128 * 1024


class Run(NamedTuple):
    """A box whose elements follow each other in C order."""

    box: Box
    # The position of its first element in the flattened array.
    first: int


def read_selection(
    shape: Shape, itemsize: int, selection: Selection, out: Array, read_run: Callable[[Run, Array], None]
) -> None:
    """Fill `out`, given a function that reads a run into a contiguous array of the run's shape."""
    box = _as_box(selection)
    if box is not None and _is_run(box, shape) and out.flags.c_contiguous:
        read_run(_run(box, shape), out)
        return
    for run_box in plan_runs(shape, itemsize, selection):
        wanted = overlap(selection, run_box)
        assert wanted is not None
        target = out[wanted.within_result]
        if shape_of(wanted.within_box) == run_box.shape and target.flags.c_contiguous:
            read_run(_run(run_box, shape), target)
        else:
            scratch = np.empty(run_box.shape, out.dtype)
            read_run(_run(run_box, shape), scratch)
            target[...] = gather(scratch, wanted.within_box)


def read_plain(file: OpenFile, offset: int, shape: Shape, selection: Selection, out: Array) -> None:
    """The same for an array that lies at `offset` just as it does in memory."""

    def read_run(run: Run, target: Array) -> None:
        file.read_into(offset + run.first * out.itemsize, as_bytes(target))

    read_selection(shape, out.itemsize, selection, out, read_run)


def plan_runs(shape: Shape, itemsize: int, selection: Selection) -> Iterator[Box]:
    """Cover a non-empty selection of rank 1 or more with runs of at most RUN_BYTES."""
    row_shape = shape[1:]
    row_bytes = math.prod(row_shape) * itemsize
    if row_shape and row_bytes > _LONG_ROW_BYTES:
        for row in selection[0]:
            for inner in plan_runs(row_shape, itemsize, selection[1:]):
                yield Box((int(row), *inner.offset), (1, *inner.shape))
        return
    for first, last in _group_rows(selection[0], row_bytes):
        yield Box((first, *[0] * len(row_shape)), (last - first + 1, *row_shape))


def _group_rows(rows: Positions, row_bytes: int) -> Iterator[tuple[int, int]]:
    """Yield the first and the last row of each group that is best read at once."""
    max_rows, max_step = max(RUN_BYTES // row_bytes, 1), _GAP_BYTES // row_bytes + 1
    if isinstance(rows, range):
        count = (max_rows - 1) // rows.step + 1 if rows.step <= max_step else 1
        for start in range(0, len(rows), count):
            yield rows[start], rows[start : start + count][-1]
    else:
        ends_group = (np.diff(rows) > max_step) | (np.diff(rows // max_rows) > 0)
        firsts, lasts = rows[np.append(True, ends_group)], rows[np.append(ends_group, True)]
        yield from zip(firsts.tolist(), lasts.tolist(), strict=True)


def _as_box(selection: Selection) -> Box | None:
    if any(positions[-1] - positions[0] >= len(positions) for positions in selection):
        return None
    return Box(tuple(int(positions[0]) for positions in selection), tuple(map(len, selection)))


def _is_run(box: Box, shape: Shape) -> bool:
    first_wide_axis = next((axis for axis, size in enumerate(box.shape) if size > 1), len(shape))
    return box.shape[first_wide_axis + 1 :] == shape[first_wide_axis + 1 :]


def _run(box: Box, shape: Shape) -> Run:
    first = 0
    for offset, size in zip(box.offset, shape, strict=True):
        first = first * size + offset
    return Run(box, first)


def as_bytes(array: Array) -> Array:
    """View a C-contiguous numeric array as a flat uint8 array."""
    assert array.flags.c_contiguous
    return array.reshape(-1).view(np.uint8)
