"""What the embedded and the remote reader of a stored version share: its manifest, and the plan of a read."""

import operator
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from weightsvc._checkpoint.boxes import Box, Shape
from weightsvc._checkpoint.dtypes import Array, allocate
from weightsvc._checkpoint.reader import Entry, Reader, Request
from weightsvc._checkpoint.selection import Selection, select_all, shape_of, shifted
from weightsvc._registry.chunking import ChunkGrid
from weightsvc._registry.manifest import Digests, Manifest
from weightsvc._registry.patches import Change


class ManifestReader(Reader):
    """A reader of a stored version. Its subclasses know where the chunks lie."""

    def __init__(self, label: str, manifest: Manifest) -> None:
        # `Reader.__init__` would need all entries at once, and so make a lazy manifest fetch the whole.
        self.label = label
        self.manifest = manifest
        self.lookup = manifest.lookup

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
                yield Box(tuple(map(operator.add, part.offset, box.offset)), box.shape), digest


class ChunkRead(NamedTuple):
    """What to take from one chunk, and where in a result to put it."""

    entry: Entry
    digest: bytes
    chunk_shape: Shape
    within_chunk: Selection
    out: Array
    # Where the chunk's part starts in the variable, and where the chunk starts in that part.
    part_offset: Shape
    chunk_offset: Shape

    @property
    def within_variable(self) -> Selection:
        return shifted(shifted(self.within_chunk, self.chunk_offset), self.part_offset)


def plan_chunk_reads(manifest: Manifest, request: Request, result: Array) -> Iterator[ChunkRead]:
    """Yield a read for each chunk that a request touches. Together they fill `result`."""
    entry, selection = request
    digests = manifest.chunks[entry]
    # Most variables are one chunk, and most reads want all of it.
    if len(digests) == len(digests[0]) == 1 and result.shape == entry.shape:
        origin = entry.parts[0].offset
        yield ChunkRead(entry, digests[0][0], entry.shape, selection, result, origin, origin)
        return
    if len(digests) == 1 and result.shape == entry.shape:
        origin = entry.parts[0].offset
        for box, digest in zip(ChunkGrid(entry.shape, entry.itemsize).runs(), digests[0], strict=True):
            out = result[tuple(map(slice, box.offset, map(operator.add, box.offset, box.shape)))]
            yield ChunkRead(entry, digest, box.shape, select_all(box.shape), out, origin, box.offset)
        return
    for part_number, in_part in entry.overlaps(selection):
        part = entry.parts[part_number]
        part_result = result[in_part.within_result]
        for number, box, in_chunk in ChunkGrid(part.shape, entry.itemsize).overlaps(in_part.within_box):
            digest, out = digests[part_number][number], part_result[in_chunk.within_result]
            yield ChunkRead(entry, digest, box.shape, in_chunk.within_box, out, part.offset, box.offset)


def is_run_of_rows(request: Request) -> bool:
    """Return whether a request asks for consecutive, whole rows. A whole variable counts, a scalar too."""
    entry, selection = request
    if not selection:
        return True
    rows = selection[0]
    return isinstance(rows, range) and rows.step == 1 and shape_of(selection[1:]) == entry.shape[1:]
