"""Reading a stored version."""

import contextlib
import itertools
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from weightsvc._base.errors import CorruptionError, NotFoundError, WeightsvcError
from weightsvc._base.limits import MIB
from weightsvc._base.threads import MIN_MEAN_JOB_BYTES, batches
from weightsvc._base.waiting import about_to_wait
from weightsvc._checkpoint.boxes import Shape
from weightsvc._checkpoint.checkpoint import Variable, checkpoint_of, full_name_of, reader_of
from weightsvc._checkpoint.dtypes import DTYPES, STRING, Array
from weightsvc._checkpoint.reader import Entry, Request
from weightsvc._checkpoint.selection import Selection, shape_of, shifted
from weightsvc._registry.access import EVERY_MODEL
from weightsvc._registry.patches import Change
from weightsvc._registry.reading import ChunkRead, ManifestReader, plan_chunk_reads
from weightsvc._store import packs as pack_format
from weightsvc._store.blobs import Blobs, run_on
from weightsvc._store.catalog import chunk_catalog
from weightsvc._store.chunk_reads import (
    DamagedChunksError,
    Located,
    are_scattered_rows,
    fetch_chunks,
    read_rows,
)
from weightsvc._store.manifests import Loaded
from weightsvc._store.packs import BLOCK_BYTES, SUM_BYTES, Chain, Piece, sum_of
from weightsvc._store.patching import Patcher
from weightsvc._store.persistence import Persistence

# Small enough to be verified while it is still in the processor's cache.
_JOB_BYTES = 1 * MIB + 64 * 1024
# The patches of neighbouring chunks lie side by side, and are read at once.
_PATCHED_JOB_BYTES = 4 * MIB
# There each request has a cost of its own.
_REMOTE_JOB_BYTES = 8 * MIB
_MANIFEST_BYTES_PER_LOOKUP = 50_000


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
            digests = self.digests_of(request.entry)
            if not (
                are_scattered_rows(request)
                and read_rows(self._blobs, request, digests, self.chains_of, result)
            ):
                reads += plan_chunk_reads(self.manifest, request, result)
        known = self._loaded.locations
        if unknown := {read.digest: read.entry for read in reads if read.digest not in known}:
            self._locate(unknown)
        self._fetch(reads, known)

    def patches_for(self, changes: Sequence[Change]) -> list[bytes | None]:
        return Patcher(self._persistence, EVERY_MODEL).between(changes, may_compute=False)

    def chains_of(self, entry: Entry, digests: Sequence[bytes]) -> Mapping[bytes, Chain]:
        if unknown := {digest: entry for digest in digests if digest not in self._loaded.locations}:
            self._locate(unknown)
        return self._loaded.locations

    def _fetch(self, reads: Sequence[ChunkRead], locations: Mapping[bytes, Chain]) -> None:
        jobs = _jobs(reads, locations, _JOB_BYTES if self._blobs.is_local else _REMOTE_JOB_BYTES)
        size = sum(read.out.nbytes for read in reads)
        # A job of many tiny chunks is mostly Python, which threads only slow down.
        run_on(self._blobs, self._run, list(jobs), size if size >= MIN_MEAN_JOB_BYTES * len(reads) else 0)

    def _run(self, job: list[Located]) -> None:
        try:
            fetch_chunks(self._blobs, job)
        except DamagedChunksError as damage:
            # The chunks may have been healed or moved since they were looked up.
            reads = [read for read, _ in job]
            locations = self._locate({read.digest: read.entry for read in reads})
            if all(locations[read.digest] == location for read, location in job):
                raise self._report(damage) from None
            self._fetch(reads, locations)

    def _locate(self, needed: Mapping[bytes, Entry]) -> dict[bytes, Chain]:
        about_to_wait()
        wanted = set(needed)
        self._loaded.lookups += 1
        # Once single lookups have cost about as much as one of everything, more are likely to follow.
        if self._loaded.lookups == 2 + self._loaded.stored_size // _MANIFEST_BYTES_PER_LOOKUP:
            wanted.update(self.manifest.digests())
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

    def _report(self, damage: DamagedChunksError) -> CorruptionError:
        # A read-only catalog must not hide the damage itself.
        with contextlib.suppress(WeightsvcError), self._persistence.writing() as connection:
            chunk_catalog.mark(connection, [chain[-1] for _, chain in damage.located], damaged=True)
        return CorruptionError(
            f"{damage.located[0][0].entry.name!r} in {self.label} is damaged. {damage} "
            "Push the same weights again to heal it. `weightsvc check` finds any other damage."
        )


def _jobs(reads: Sequence[ChunkRead], locations: Mapping[bytes, Chain], size: int) -> Iterator[list[Located]]:
    """Group reads by the pack of their plain bytes, in the order in which they lie there."""
    located = sorted(((read, locations[read.digest]) for read in reads), key=lambda pair: pair[1])
    for _, in_pack in itertools.groupby(located, key=lambda pair: pair[1][0].pack):
        pairs = list(in_pack)
        is_patched = any(len(chain) > 1 for _, chain in pairs)
        yield from batches(pairs, lambda pair: pair[1][0].size, max(size, _PATCHED_JOB_BYTES * is_patched))


# Reading a variable that is one small chunk. Planning such a read would take longer than making it.


class SmallVariable(NamedTuple):
    name: str
    dtype: str
    shape: Shape
    data: bytes


def read_small(
    persistence: Persistence, ref: str, digest: str, name: str, max_bytes: int
) -> SmallVariable | None:
    """Return None unless its place is in memory and its bytes there are intact. A reader does the rest."""
    loaded = persistence.manifests.recall(digest, ref)
    if loaded is None or (entry := loaded.manifest.lookup.find(name)) is None:
        return None
    parts, size = loaded.manifest.chunks[entry], entry.nbytes
    if not size or size > max_bytes or not len(parts) == len(parts[0]) == 1:
        return None
    chain = loaded.locations.get(chunk := parts[0][0], ())
    if len(chain) != 1 or (place := chain[0]).size != size or place.offset < 0:
        return None
    stored = memoryview(bytearray(size + SUM_BYTES))
    try:
        persistence.blobs.read_into(place.pack, [(place.offset, stored)])
    except WeightsvcError:
        return None
    if sum_of(chunk, stored[:size]) != stored[size:]:
        return None
    return SmallVariable(entry.name, entry.dtype, entry.shape, bytes(stored[:size]))


# Chunks that the server passes on unread, with their stored sums, for our client alone to verify.


# A smaller chunk is quicker to read with its neighbours.
_MIN_BYTES = MIB // 8


def cut_at_chunks(variable: Variable, selection: Selection) -> Iterator[tuple[Selection, Piece | None]]:
    """Cut a selection, in C order. A cut that is all of a large, plain chunk comes with its place."""
    reader = reader_of(checkpoint_of(variable))
    entry = reader.lookup.find(full_name_of(variable))
    assert entry
    assert isinstance(reader, VersionReader)
    shape = shape_of(selection)
    is_large = entry.dtype != STRING and math.prod(shape) * entry.itemsize >= _MIN_BYTES
    is_run = is_large and isinstance(rows := selection[0], range) and rows.step == 1
    if not (
        is_run and all(each[1:] == entry.shape[1:] for each in (shape, *(part.shape for part in entry.parts)))
    ):
        yield selection, None
        return
    nothing = np.broadcast_to(np.empty((), DTYPES[entry.dtype]), shape)
    reads = sorted(
        plan_chunk_reads(reader.manifest, Request(entry, selection), nothing), key=lambda r: r.part_offset
    )
    chains = reader.chains_of(entry, [read.digest for read in reads])
    for read in reads:
        chain = chains[read.digest]
        is_whole = read.out.shape == read.chunk_shape and read.out.nbytes == chain[0].size >= _MIN_BYTES
        cut = shifted(shifted(read.within_chunk, read.chunk_offset), read.part_offset)
        yield cut, chain[0] if is_whole and len(chain) == 1 else None


def stored_sum(descriptor: int, piece: Piece) -> int | None:
    """Return None unless its first block is intact, so that a wrong place gives away no other model."""
    sums = os.pread(descriptor, 2 * SUM_BYTES, piece.offset + piece.size)
    first = memoryview(os.pread(descriptor, BLOCK_BYTES, piece.offset))
    return (
        int.from_bytes(sums[:SUM_BYTES])
        if pack_format.sum_of(piece.seed, first, 0) == sums[SUM_BYTES:]
        else None
    )
