"""Planning a read: which chunks it needs, and which blocks of each. No I/O."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from weightsvc._core.boxes import Shape
from weightsvc._core.chunking import ChunkGrid
from weightsvc._core.dtypes import Array
from weightsvc._core.entry import Entry
from weightsvc._core.manifest import Manifest
from weightsvc._core.reader import Request
from weightsvc._core.selection import Selection
from weightsvc._store.packs import BLOCK_BYTES, block_count


class Piece(NamedTuple):
    """What one chunk contributes to a result."""

    entry: Entry
    digest: bytes
    chunk_shape: Shape
    within_chunk: Selection
    out: Array


def plan_pieces(manifest: Manifest, request: Request, result: Array) -> Iterator[Piece]:
    entry, selection = request
    for part, in_part in entry.overlaps(selection):
        digests = manifest.chunks[entry][part]
        out = result[in_part.within_result]
        grid = ChunkGrid(entry.parts[part].shape, entry.itemsize)
        for number, shape, in_chunk in grid.overlaps(in_part.within_box):
            yield Piece(entry, digests[number], shape, in_chunk.within_box, out[in_chunk.within_result])


def touched_blocks(shape: Shape, itemsize: int, selection: Selection) -> list[range]:
    """Return the runs of a chunk's blocks that hold the elements of a non-empty selection."""
    strides = [math.prod(shape[axis + 1 :]) * itemsize for axis in range(len(shape))]
    # The selection is `starts` copies of a stretch of bytes that skips no whole block.
    starts = np.zeros(1, np.int64)
    stretch = itemsize
    for positions, stride in zip(reversed(selection), reversed(strides), strict=True):
        first, span = int(positions[0]) * stride, int(positions[-1] - positions[0]) * stride
        is_dense = isinstance(positions, range) and positions.step * stride - stretch < BLOCK_BYTES
        if span < BLOCK_BYTES or (is_dense and len(starts) == 1):
            starts += first
            stretch += span
        else:
            starts = np.add.outer(np.asarray(positions) * stride, starts).reshape(-1)
    if len(starts) == 1:
        return [range(int(starts[0]) // BLOCK_BYTES, block_count(int(starts[0]) + stretch))]
    firsts, ends = starts // BLOCK_BYTES, -(-(starts + stretch) // BLOCK_BYTES)
    opens_run = np.append(True, firsts[1:] > ends[:-1])
    closes_run = np.append(opens_run[1:], True)
    return list(map(range, firsts[opens_run].tolist(), ends[closes_run].tolist()))
