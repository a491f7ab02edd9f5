"""Planning a read: which chunks it needs."""

from collections.abc import Iterator
from typing import NamedTuple

from weightsvc._core.boxes import Shape
from weightsvc._core.chunking import ChunkGrid
from weightsvc._core.dtypes import Array
from weightsvc._core.entry import Entry
from weightsvc._core.manifest import Manifest
from weightsvc._core.reader import Request
from weightsvc._core.selection import Selection


class Piece(NamedTuple):
    """What one chunk contributes to a result."""

    entry: Entry
    digest: bytes
    chunk_shape: Shape
    within_chunk: Selection
    out: Array
    # Where the chunk starts in the variable, as the sum of these two.
    part_offset: Shape
    chunk_offset: Shape


def plan_pieces(manifest: Manifest, request: Request, result: Array) -> Iterator[Piece]:
    entry, selection = request
    parts = manifest.chunks[entry]
    # Most variables are one chunk, and most reads want all of it.
    if len(parts) == len(parts[0]) == 1 and result.shape == entry.shape:
        origin = entry.parts[0].offset
        yield Piece(entry, parts[0][0], entry.shape, selection, result, origin, origin)
        return
    for part, in_part in entry.overlaps(selection):
        digests = parts[part]
        out = result[in_part.within_result]
        grid = ChunkGrid(entry.parts[part].shape, entry.itemsize)
        for number, box, (within, share) in grid.overlaps(in_part.within_box):
            yield Piece(
                entry, digests[number], box.shape, within, out[share], entry.parts[part].offset, box.offset
            )
