"""What the readers of a stored version have in common, wherever its chunks lie."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from weightsvc._checkpoint.boxes import Box, Shape
from weightsvc._checkpoint.dtypes import Array, allocate
from weightsvc._checkpoint.reader import Entry, Reader, Request
from weightsvc._checkpoint.selection import Selection, select_all, shape_of
from weightsvc._registry.chunking import ChunkGrid
from weightsvc._registry.manifest import Digests, Manifest
from weightsvc._registry.patches import Change


class ManifestReader(Reader):
    def __init__(self, label: str, manifest: Manifest) -> None:
        # The manifest may be lazy, so what Reader would be given is asked of it only when it is needed.
        self.label, self.manifest, self.lookup = label, manifest, manifest.lookup

    @property
    def entries(self) -> Sequence[Entry]:  # type: ignore[override]
        return self.manifest.entries

    @property
    def metadata(self) -> Mapping[str, Any]:  # type: ignore[override]
        return self.manifest.metadata

    @property
    def origin(self) -> str | None:  # type: ignore[override]
        return self.manifest.origin

    def digests_of(self, entry: Entry) -> Digests:
        """Return the digests of each part's chunks, without fetching the whole manifest."""
        return self.manifest.chunks[entry]

    @abstractmethod
    def fill(self, wanted: Sequence[tuple[Request, Array]]) -> None:
        """Put the verified values of each request into its array."""

    @abstractmethod
    def patches_for(self, changes: Sequence[Change]) -> list[bytes | None]:
        """Return a patch for each change, where that saves reading. The caller verifies the result."""

    def read(self, requests: Sequence[Request]) -> list[Array]:
        results = [allocate(shape_of(selection), entry.dtype) for entry, selection in requests]
        self.fill(list(zip(requests, results, strict=True)))
        return results

    def chunks_of(self, entry: Entry) -> Iterator[tuple[Box, bytes]]:
        for part, digests in zip(entry.parts, self.digests_of(entry), strict=True):
            for box, digest in zip(ChunkGrid(part.shape, entry.itemsize).runs(), digests, strict=True):
                yield Box(tuple(map(sum, zip(part.offset, box.offset, strict=True))), box.shape), digest


# Planning a read: which chunks it needs.


class ChunkRead(NamedTuple):
    """What to take from one chunk, and where in a result to put it."""

    entry: Entry
    digest: bytes
    chunk_shape: Shape
    within_chunk: Selection
    out: Array
    # Where the chunk starts in the variable, as the sum of these two.
    part_offset: Shape
    chunk_offset: Shape


def plan_chunk_reads(manifest: Manifest, request: Request, result: Array) -> Iterator[ChunkRead]:
    entry, selection = request
    parts = manifest.chunks[entry]
    # Most variables are one chunk, and most reads want all of it.
    if len(parts) == len(parts[0]) == 1 and result.shape == entry.shape:
        origin = entry.parts[0].offset
        yield ChunkRead(entry, parts[0][0], entry.shape, selection, result, origin, origin)
        return
    for part, in_part in entry.overlaps(selection):
        digests = parts[part]
        out = result[in_part.within_result]
        grid = ChunkGrid(entry.parts[part].shape, entry.itemsize)
        if _is_run_of_whole_rows(in_part.within_box, entry.parts[part].shape, grid):
            yield from _chunk_reads_of_rows(entry, part, digests, in_part.within_box, out, grid)
            continue
        for number, box, (within, cut) in grid.overlaps(in_part.within_box):
            yield ChunkRead(
                entry, digests[number], box.shape, within, out[cut], entry.parts[part].offset, box.offset
            )


def _is_run_of_whole_rows(selection: Selection, shape: Shape, grid: ChunkGrid) -> bool:
    if not selection or not isinstance(rows := selection[0], range) or rows.step != 1:
        return False
    return shape_of(selection[1:]) == shape[1:] and math.prod(shape[1:]) <= grid.max_elements


def _chunk_reads_of_rows(
    entry: Entry, part: int, digests: Sequence[bytes], selection: Selection, out: Array, grid: ChunkGrid
) -> Iterator[ChunkRead]:
    """The commonest large read, at a fraction of the general plan's cost."""
    part_offset, (height, *row_shape) = entry.parts[part]
    step, origin, columns = (
        grid.max_elements // math.prod(row_shape),
        (0,) * len(row_shape),
        select_all(tuple(row_shape)),
    )
    first, end = int(selection[0][0]), int(selection[0][-1]) + 1
    for top in range(first // step * step, end, step):
        low, high = max(first, top), min(end, top + step)
        shape, within = (min(step, height - top), *row_shape), (range(low - top, high - top), *columns)
        yield ChunkRead(
            entry,
            digests[top // step],
            shape,
            within,
            out[low - first : high - first],
            part_offset,
            (top, *origin),
        )
