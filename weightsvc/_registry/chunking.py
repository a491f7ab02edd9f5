"""How a part of a variable is cut into chunks, and how a chunk is named.

This belongs to the stored format. Manifests list only digests, so a change would make them unreadable.
"""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from blake3 import blake3

from weightsvc._base.limits import MIB
from weightsvc._checkpoint.boxes import Box, Shape, whole
from weightsvc._checkpoint.selection import Overlap, Positions, Selection, cut, overlap

CHUNK_BYTES = 1 * MIB
DIGEST_BYTES = 32


class Chunk(NamedTuple):
    """A chunk on its way into a registry."""

    digest: bytes
    data: bytes | memoryview
    # The digests of the chunks at its place in earlier versions, with the likeliest base first.
    bases: tuple[bytes, ...] = ()
    # The size of its rows, or 0 if it has none.
    row_bytes: int = 0
    # Whether `data` is a patch of its one base, as a client may send it.
    is_patch: bool = False


def digest_of(data: bytes | memoryview) -> bytes:
    return blake3(data).digest()


class ChunkGrid:
    """The chunks of one part: boxes that are contiguous in C order, numbered in that order.

    One axis is cut into steps. A chunk has one position on each axis before that one, and all positions on
    each axis after it. The chunks that share their positions on the earlier axes are a line.
    """

    def __init__(self, shape: Shape, itemsize: int) -> None:
        self._shape = shape
        size = math.prod(shape)
        # The elements of a full chunk, and the number of chunks.
        self.max_elements = size
        self.count = min(size, 1)
        if size * itemsize > CHUNK_BYTES:
            self._axis, self._step = cut(shape, CHUNK_BYTES // itemsize)
            self._per_line = -(-shape[self._axis] // self._step)
            self.max_elements = self._step * math.prod(shape[self._axis + 1 :])
            self.count = math.prod(shape[: self._axis]) * self._per_line

    def runs(self, max_chunks: int = 1) -> Iterator[Box]:
        """Yield, in order, boxes of up to `max_chunks` chunks. Only the last chunk of a box can be short."""
        if self.count == 1:
            yield whole(self._shape)
        elif self.count:
            for line in itertools.product(*map(range, self._shape[: self._axis])):
                for place in range(0, self._per_line, max_chunks):
                    yield self._box(line, place, max_chunks)

    def overlaps(self, selection: Selection) -> Iterator[tuple[int, Box, Overlap]]:
        """Yield the number and box of each chunk that a non-empty selection touches, and its overlap."""
        if self.count == 1:
            yield 0, whole(self._shape), Overlap(selection, (...,))
            return
        places = self._places(selection[self._axis])
        for line in itertools.product(*(map(int, positions) for positions in selection[: self._axis])):
            line_number = 0
            for position, size in zip(line, self._shape, strict=False):
                line_number = line_number * size + position
            for place in places:
                box = self._box(line, place, 1)
                if found := overlap(selection, box):
                    yield line_number * self._per_line + place, box, found

    def _places(self, positions: Positions) -> range | list[int]:
        """Return the numbers, within a line, of the chunks that hold these positions of the cut axis."""
        if isinstance(positions, range) and positions.step <= self._step:
            return range(positions[0] // self._step, positions[-1] // self._step + 1)
        places: list[int] = np.unique(np.asarray(positions) // self._step).tolist()
        return places

    def _box(self, line: Shape, place: int, chunks: int) -> Box:
        """Return the box of up to `chunks` chunks, from the one with the number `place` in a line."""
        start = place * self._step
        length = min(chunks * self._step, self._shape[self._axis] - start)
        rest = self._shape[self._axis + 1 :]
        return Box((*line, start, *(0,) * len(rest)), (*(1,) * len(line), length, *rest))
