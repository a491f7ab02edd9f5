"""Reading a stored version.

`VersionReader` turns requests into reads of chunks, asks the catalog where those chunks lie, and spreads the
reads over threads. A chunk that fails its checksum is looked up again, since gc may have moved it, and is
otherwise reported as damaged.

The server has two shortcuts, which docs/performance.md measures: `read_small` and `cut_at_chunks`.
"""

import contextlib
import itertools
import math
import os
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from weightsvc._base.errors import CorruptionError, NotFoundError, WeightsvcError
from weightsvc._base.limits import MIB
from weightsvc._base.threads import MIN_MEAN_JOB_BYTES, batches
from weightsvc._checkpoint.checkpoint import Variable, checkpoint_of, full_name_of, reader_of
from weightsvc._checkpoint.dtypes import DTYPES, STRING, Array
from weightsvc._checkpoint.reader import Entry, Request
from weightsvc._checkpoint.selection import Selection, shape_of
from weightsvc._registry.access import EVERY_MODEL
from weightsvc._registry.patches import Change
from weightsvc._registry.reading import ChunkRead, ManifestReader, is_run_of_rows, plan_chunk_reads
from weightsvc._store.blobs import Blobs, ByteRange, run_on
from weightsvc._store.catalog import chunk_catalog
from weightsvc._store.chunk_reads import (
    DamagedChunksError,
    LocatedRead,
    are_scattered_rows,
    block_span,
    fetch_chunks,
    read_rows,
    read_spans,
    whole_span,
)
from weightsvc._store.manifests import Loaded
from weightsvc._store.packs import BLOCK_BYTES, SUM_BYTES, Chain, Piece
from weightsvc._store.patching import Patcher
from weightsvc._store.persistence import Persistence

# A job is what one thread reads at once. This much is verified while it is still in the processor's cache.
_JOB_BYTES = 1 * MIB + 64 * 1024
# In a large read, fewer and larger jobs gain more, since threads less often wait for each other in Python.
_LARGE_READ_BYTES, _LARGE_JOB_BYTES = 64 * MIB, 4 * _JOB_BYTES
# The patches of neighbouring chunks lie side by side, so a larger job gets them in one read.
_PATCHED_JOB_BYTES = 4 * MIB
# On remote storage, each request has a cost of its own.
_REMOTE_JOB_BYTES = 8 * MIB
# Locating this many more chunks costs about as much as one more query of the catalog.
_CHUNKS_TO_LOCATE_AHEAD = 256
# A variable of more parts is read by many ranks, and none of them should locate the parts of all the others.
_MAX_PARTS_TO_LOCATE_AHEAD = 32
# A smaller chunk is quicker to read with its neighbours than to send by itself.
_MIN_UNREAD_BYTES = MIB // 8


class VersionReader(ManifestReader):
    def __init__(self, label: str, loaded: Loaded, persistence: Persistence) -> None:
        super().__init__(label, loaded.manifest)
        self._loaded = loaded
        self._persistence = persistence
        self.sources = (f"{persistence.blobs.label}/{label}",)

    @property
    def _blobs(self) -> Blobs:
        return self._persistence.blobs

    def fill(self, wanted: Sequence[tuple[Request, Array]]) -> None:
        reads: list[ChunkRead] = []
        for request, result in wanted:
            if are_scattered_rows(request):
                digests = self.digests_of(request.entry)
                if read_rows(self._blobs, request, digests, self.chains_of, result):
                    continue
            reads += plan_chunk_reads(self.manifest, request, result)
        known = self._loaded.locations
        if unknown := {read.digest: read.entry for read in reads if read.digest not in known}:
            self._locate(unknown)
        self._fetch(reads, known)

    def patches_for(self, changes: Sequence[Change]) -> list[bytes | None]:
        return Patcher(self._persistence, EVERY_MODEL).patches_for(changes, may_compute=False)

    def chains_of(self, entry: Entry, digests: Sequence[bytes]) -> Mapping[bytes, Chain]:
        """Return a mapping that says, at least for these chunks of a variable, where they are stored."""
        if unknown := {digest: entry for digest in digests if digest not in self._loaded.locations}:
            self._locate(unknown)
        return self._loaded.locations

    def _fetch(self, reads: Sequence[ChunkRead], locations: Mapping[bytes, Chain]) -> None:
        size = sum(read.out.nbytes for read in reads)
        if not self._blobs.is_local:
            job_bytes = _REMOTE_JOB_BYTES
        elif size >= _LARGE_READ_BYTES:
            job_bytes = _LARGE_JOB_BYTES
        else:
            job_bytes = _JOB_BYTES
        jobs = list(_group_into_jobs(reads, locations, job_bytes))
        if size < MIN_MEAN_JOB_BYTES * len(reads):
            # Many tiny chunks are mostly work in Python, which threads only slow down.
            size = 0
        run_on(self._blobs, self._run_job, jobs, size)

    def _run_job(self, job: list[LocatedRead]) -> None:
        try:
            fetch_chunks(self._blobs, job)
        except DamagedChunksError as damage:
            # The chunks may have been healed or moved since they were looked up.
            reads = [read for read, _ in job]
            locations = self._locate({read.digest: read.entry for read in reads})
            if all(locations[read.digest] == chain for read, chain in job):
                raise self._record_damage(damage) from None
            self._fetch(reads, locations)

    def _locate(self, needed: Mapping[bytes, Entry]) -> dict[bytes, Chain]:
        """Ask the catalog where chunks lie, and remember it. `needed` gives the variable of each chunk."""
        wanted = set(needed)
        # Readers often go through a version in its order. A first query may be the only one, though.
        first = next(iter(needed.values()), None)
        if self._loaded.locations and first and len(first.parts) <= _MAX_PARTS_TO_LOCATE_AHEAD:
            following = self.manifest.digests_from(first)
            unknown = (digest for digest in following if digest not in self._loaded.locations)
            wanted.update(itertools.islice(unknown, _CHUNKS_TO_LOCATE_AHEAD))
        with self._persistence.reading() as connection:
            locations = chunk_catalog.locate(connection, wanted)
        self._loaded.locations.update(locations)
        for digest, entry in needed.items():
            if digest not in locations:
                raise NotFoundError(
                    f"Cannot read {entry.name!r} in {self.label}: its values are no longer stored. "
                    "Was the version deleted?"
                )
        return locations

    def _record_damage(self, damage: DamagedChunksError) -> CorruptionError:
        """Mark the chunks as damaged, so that a push replaces them, and return the error for the user."""
        # A catalog that cannot be written must not hide the damage itself.
        with contextlib.suppress(WeightsvcError), self._persistence.writing() as connection:
            chunk_catalog.mark(connection, [chain[-1] for _, chain in damage.located], damaged=True)
        first_read, _ = damage.located[0]
        return CorruptionError(
            f"{first_read.entry.name!r} in {self.label} is damaged. {damage} "
            "Push the same weights again to heal it. `weightsvc check` finds any other damage."
        )


def _group_into_jobs(
    reads: Sequence[ChunkRead], locations: Mapping[bytes, Chain], job_bytes: int
) -> Iterator[list[LocatedRead]]:
    """Group reads by the pack of their plain chunks, in the order in which those lie there."""

    def plain_chunk(located: LocatedRead) -> Piece:
        return located[1][0]

    in_order = sorted(((read, locations[read.digest]) for read in reads), key=plain_chunk)
    for _, group in itertools.groupby(in_order, key=lambda located: plain_chunk(located).pack):
        in_pack = list(group)
        has_patches = any(len(chain) > 1 for _, chain in in_pack)
        limit = max(job_bytes, _PATCHED_JOB_BYTES) if has_patches else job_bytes
        yield from batches(in_pack, lambda located: plain_chunk(located).size, limit)


def read_small(
    persistence: Persistence, ref: str, digest: str, name: str, max_bytes: int
) -> tuple[Entry, bytes] | None:
    """Return a variable that is one small, plain chunk, with its verified bytes, if that needs no waiting.

    The manifest, the chunk's location and the chunk itself must all be in memory already. Otherwise, and if
    the chunk is damaged, return None, and leave the read to a `VersionReader`.
    """
    loaded = persistence.manifests.recall(digest, ref)
    if loaded is None or not (persistence.blobs.is_local and hasattr(os, "RWF_NOWAIT")):
        return None
    entry = loaded.manifest.peek(name)
    if entry is None or len(entry.parts) != 1:
        return None
    size = entry.nbytes
    if not size or size > max_bytes:
        return None
    [[chunk_digest]] = loaded.manifest.chunks[entry]
    chain = loaded.locations.get(chunk_digest, ())
    if len(chain) != 1 or chain[0].size != size:
        return None
    data = bytearray(size)
    try:
        damaged = read_spans(_PageCache(persistence.blobs.label), [whole_span(chain[0], memoryview(data))])
    except OSError:
        return None
    return None if damaged else (entry, bytes(data))


class _PageCache:
    """A `PackSource` that raises OSError where the operating system would have to wait for the disk."""

    is_local = True

    def __init__(self, directory: str) -> None:
        self._directory = directory

    def read_into(self, key: str, ranges: Sequence[ByteRange]) -> None:
        descriptor = os.open(f"{self._directory}/{key}", os.O_RDONLY)
        try:
            for offset, buffer in ranges:
                if os.preadv(descriptor, [buffer], offset, os.RWF_NOWAIT) < len(buffer):
                    raise BlockingIOError
        finally:
            os.close(descriptor)


def cut_at_chunks(variable: Variable, selection: Selection) -> Iterator[tuple[Selection, Chain]]:
    """Cut a selection of a stored variable at the borders of its chunks, in C order.

    A cut that is all of a large chunk comes with its chain, so that the server can send a plain one unread.
    The chain of any other cut is empty.
    """
    reader = reader_of(checkpoint_of(variable))
    assert isinstance(reader, VersionReader)
    entry = reader.lookup.find(full_name_of(variable))
    assert entry
    request, shape = Request(entry, selection), shape_of(selection)
    is_large = entry.dtype != STRING and math.prod(shape) * entry.itemsize >= _MIN_UNREAD_BYTES
    # Only where the parts too hold whole rows do the chunks follow each other in C order.
    if not (is_large and is_run_of_rows(request) and all(p.shape[1:] == shape[1:] for p in entry.parts)):
        yield selection, ()
        return
    # The plan needs a result to point into. This one takes no memory.
    placeholder = np.broadcast_to(np.empty((), DTYPES[entry.dtype]), shape)
    reads = sorted(plan_chunk_reads(reader.manifest, request, placeholder), key=lambda read: read.part_offset)
    chains = reader.chains_of(entry, [read.digest for read in reads])
    for read in reads:
        chain = chains[read.digest]
        is_whole = read.out.shape == read.chunk_shape and read.out.nbytes == chain[0].size
        if is_whole and chain[0].size >= _MIN_UNREAD_BYTES:
            yield read.within_variable, chain
        else:
            yield read.within_variable, ()


def stored_sums(blobs: Blobs, pieces: Sequence[Piece]) -> dict[Piece, int]:
    """Return the stored checksums of large pieces, for a client to verify what the server sends unread.

    A piece is left out unless its first block is intact. So a wrong location in the catalog cannot make the
    server send another model's bytes.
    """
    first_blocks = [block_span(piece, range(1), memoryview(bytearray(BLOCK_BYTES))) for piece in pieces]
    damaged = read_spans(blobs, first_blocks)
    sums = {}
    for piece in pieces:
        if piece not in damaged:
            stored = bytearray(SUM_BYTES)
            # gc may have moved the piece since its first block was read.
            with contextlib.suppress(NotFoundError):
                blobs.read_into(piece.pack, [(piece.offset + piece.size, memoryview(stored))])
                sums[piece] = int.from_bytes(stored)
    return sums
