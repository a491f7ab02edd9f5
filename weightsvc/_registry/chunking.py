"""How a part is cut into chunks. This is part of the store's format: a change would orphan stored data."""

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
    digest: bytes
    data: bytes | memoryview
    # The chunks at its place in earlier versions, the likeliest first, and the size of its rows.
    bases: tuple[bytes, ...] = ()
    row_bytes: int = 0
    # Whether `data` is a patch of its one base, as a client may send it.
    is_patch: bool = False


def digest_of(data: bytes | memoryview) -> bytes:
    return blake3(data).digest()


class ChunkGrid:
    """The chunks of one part: boxes that are contiguous in C order, numbered in that order."""

    def __init__(self, shape: Shape, itemsize: int) -> None:
        self._shape = shape
        size = math.prod(shape)
        self.max_elements = size
        self.count = min(size, 1)
        if size * itemsize > CHUNK_BYTES:
            self._axis, self._step = cut(shape, CHUNK_BYTES // itemsize)
            self._per_line = -(-shape[self._axis] // self._step)
            self.max_elements = self._step * math.prod(shape[self._axis + 1 :])
            self.count = math.prod(shape[: self._axis]) * self._per_line

    def runs(self, max_chunks: int = 1) -> Iterator[Box]:
        """Yield, in order, boxes of up to `max_chunks` chunks. All but a box's last have `max_elements`."""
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
        if isinstance(positions, range) and positions.step <= self._step:
            return range(positions[0] // self._step, positions[-1] // self._step + 1)
        places: list[int] = np.unique(np.asarray(positions) // self._step).tolist()
        return places

    def _box(self, line: Shape, place: int, chunks: int) -> Box:
        start = place * self._step
        length = min(chunks * self._step, self._shape[self._axis] - start)
        rest = self._shape[self._axis + 1 :]
        return Box((*line, start, *(0,) * len(rest)), (*(1,) * len(line), length, *rest))
