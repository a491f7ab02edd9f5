"""Reading a selection from an array with any strides, in bounded memory."""

import math

import numpy as np

from weightsvc._checkpoint.boxes import Shape
from weightsvc._checkpoint.dtypes import Array
from weightsvc._checkpoint.selection import Selection
from weightsvc._formats.runs import RUN_BYTES, read_plain
from weightsvc._io.files import OpenFile


def read_strided(
    file: OpenFile, offset: int, shape: Shape, strides: Shape, selection: Selection, out: Array
) -> None:
    """`offset` is in bytes, and `strides` are in elements."""
    order = sorted(range(len(shape)), key=lambda axis: -strides[axis])
    sizes = tuple(shape[axis] for axis in order)
    if all(sizes[at] == 1 or strides[axis] == math.prod(sizes[at + 1 :]) for at, axis in enumerate(order)):
        read_plain(file, offset, sizes, tuple(selection[axis] for axis in order), out.transpose(order))
    else:
        _read_scattered(file, offset, strides, selection, out)


def _read_scattered(file: OpenFile, offset: int, strides: Shape, selection: Selection, out: Array) -> None:
    extents = [int(at[-1] - at[0]) * stride for at, stride in zip(selection, strides, strict=True)]
    is_wide = sum(extents) * out.itemsize > RUN_BYTES
    if is_wide or out.nbytes > RUN_BYTES:
        axis = int(np.argmax(extents if is_wide else out.shape))
        middle = out.shape[axis] // 2
        for half in (slice(middle), slice(middle, None)):
            part = (*selection[:axis], selection[axis][half], *selection[axis + 1 :])
            _read_scattered(file, offset, strides, part, out[(*[slice(None)] * axis, half)])
        return
    first = sum(int(at[0]) * stride for at, stride in zip(selection, strides, strict=True))
    span = file.read(offset + first * out.itemsize, (sum(extents) + 1) * out.itemsize).view(out.dtype)
    steps = [(np.asarray(at) - at[0]) * stride for at, stride in zip(selection, strides, strict=True)]
    out[...] = span[sum(np.ix_(*steps))]
