"""Choosing what a chunk is stored as a patch of, and making patches for clients."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import sqlalchemy as sa

from weightsvc._base.errors import CorruptionError
from weightsvc._base.limits import MIB
from weightsvc._base.threads import batches
from weightsvc._checkpoint.dtypes import Array
from weightsvc._registry import patches
from weightsvc._registry.chunking import Chunk, digest_of
from weightsvc._registry.patches import Change, Offer
from weightsvc._store import packs as pack_format
from weightsvc._store.blobs import run_on
from weightsvc._store.catalog import chunk_catalog
from weightsvc._store.chunk_reads import read_pieces, unpatched
from weightsvc._store.packs import SUM_BYTES, Chain, Stored
from weightsvc._store.persistence import Persistence

# A read applies at most this many patches, which together take at most this share of the chunk's size.
MAX_DEPTH, _MAX_LOAD = 6, 0.6
_GROUP_BYTES = 16 * MIB


class _Base(NamedTuple):
    chain: Chain
    # The shortest start of the chain that makes a chunk which the caller may read, as do all longer ones.
    shortest: int


class Patcher:
    """It uses only chunks of the models that match `visible`: a patch's very size tells of its base."""

    def __init__(self, persistence: Persistence, visible: str) -> None:
        self._persistence, self._visible = persistence, visible
        # What `as_stored` has learnt so far.
        self.sketches: dict[bytes, bytes] = {}
        self.patch_sizes: dict[bytes, int] = {}
        self.refused: list[bytes] = []

    def as_stored(self, chunks: Iterable[Chunk]) -> Iterator[Stored]:
        for group in batches(chunks, lambda chunk: MIB if chunk.is_patch else len(chunk.data), _GROUP_BYTES):
            yield from self._stored(group)

    def signatures(self, offers: Sequence[Offer]) -> list[tuple[bytes, bytes] | None]:
        """Return for each the digest of a base that may be near, with its signature."""
        with self._persistence.reading() as connection:
            bases = self._choose(connection, offers)
        found: list[tuple[bytes, bytes] | None] = [None] * len(offers)

        def sign(number: int) -> None:
            if (base := bases[number]) and (data := self._read(base.chain)) is not None:
                row_bytes = offers[number].row_bytes
                signature = patches.signature_of(data.data, row_bytes) if row_bytes else b""
                found[number] = base.chain[-1].digest, signature

        run_on(self._persistence.blobs, sign, range(len(offers)), sum(offer.size for offer in offers))
        return found

    def between(self, changes: Sequence[Change], *, may_compute: bool) -> list[bytes | None]:
        """Return the patch for each change. Unless it is stored as just that, this reads both chunks."""
        with self._persistence.reading() as connection:
            digests = [digest for change in changes for digest in change[:2]]
            readable = chunk_catalog.find_present(connection, digests, self._visible)
            rows = chunk_catalog.rows_of(connection, readable)
        chains = {digest: chunk_catalog.chain_in(rows, digest) for digest in readable}
        found: list[bytes | None] = [None] * len(changes)

        def make(number: int) -> None:
            old, new = chains.get(changes[number].base), chains.get(changes[number].digest)
            if not (old and new and old[0].size == new[0].size and patches.is_patchable(new[0].size)):
                return
            if new[:-1] == old:
                stored = read_pieces(self._persistence.blobs, new[-1:])[new[-1]]
                found[number] = None if stored is None else bytes(stored[SUM_BYTES:])
            elif may_compute and patches.may_be_near(
                rows[old[-1].digest].sketch, rows[new[-1].digest].sketch
            ):
                before, after = self._read(old), self._read(new)
                if before is not None and after is not None:
                    found[number] = patches.make_patch(before.data, after.data, changes[number].row_bytes)

        run_on(self._persistence.blobs, make, range(len(changes)), len(changes) * MIB)
        return found

    def _stored(self, group: Sequence[Chunk]) -> list[Stored]:
        for chunk in group:
            if not chunk.is_patch and patches.is_patchable(len(chunk.data)):
                self.sketches[chunk.digest] = patches.sketch_of(chunk.data)
        stored = {c.digest: pack_format.plain(c.digest, c.data) for c in group if not c.is_patch}
        if not (based := [chunk for chunk in group if chunk.bases]):
            return list(stored.values())
        offers = [
            Offer(c.bases, 0 if c.is_patch else len(c.data), c.row_bytes, self.sketches.get(c.digest, b""))
            for c in based
        ]
        with self._persistence.reading() as connection:
            jobs = [
                (c, base) for c, base in zip(based, self._choose(connection, offers), strict=True) if base
            ]
            existing = chunk_catalog.rows_of(connection, [chunk.digest for chunk, _ in jobs])

        def patch(job: tuple[Chunk, _Base]) -> None:
            chunk, base = job
            before = self._read(base.chain)
            if before is None or (data := self._arrived(chunk, before)) is None:
                return
            stored[chunk.digest] = pack_format.plain(chunk.digest, data)
            if made := self._patched(chunk._replace(data=data), base, before):
                # Counted alike either way, or `new_size` would tell that a hidden model has this chunk.
                self.patch_sizes[chunk.digest] = len(made.data)
                if chunk.digest not in existing:
                    stored[chunk.digest] = made

        run_on(self._persistence.blobs, patch, jobs, sum(base.chain[0].size for _, base in jobs))
        self.refused += [chunk.digest for chunk in group if chunk.digest not in stored]
        return [stored[chunk.digest] for chunk in group if chunk.digest in stored]

    def _choose(self, connection: sa.Connection, offers: Sequence[Offer]) -> list[_Base | None]:
        rows = chunk_catalog.rows_of(connection, [digest for offer in offers for digest in offer.bases])
        readable = chunk_catalog.find_present(connection, list(rows), self._visible)

        def choose(offer: Offer) -> _Base | None:
            for row in (rows[digest] for digest in offer.bases if digest in readable):
                fits = offer.size in (0, row.size) and patches.is_patchable(row.size)
                if fits and patches.may_be_near(offer.sketch, row.sketch):
                    chain = chunk_catalog.chain_in(rows, row.digest)
                    seen = itertools.takewhile(lambda piece: piece.digest in readable, reversed(chain))
                    return _Base(chain, len(chain) + 1 - len(list(seen)))
            return None

        return list(map(choose, offers))

    def _arrived(self, chunk: Chunk, base: Array) -> bytes | memoryview | None:
        """Return the chunk's bytes, unless it came as a patch that does not give them."""
        if not chunk.is_patch:
            return chunk.data
        try:
            patches.apply_patch(chunk.data, data := base.copy())
        except CorruptionError:
            return None
        if digest_of(data.data) != chunk.digest:
            return None
        self.sketches[chunk.digest] = patches.sketch_of(data.data)
        return data.data

    def _patched(self, chunk: Chunk, base: _Base, before: Array) -> Stored | None:
        if (patch := patches.make_patch(before.data, chunk.data, chunk.row_bytes)) is None:
            return None
        chain = base.chain[: max(_length_to_keep(base.chain, len(patch)), base.shortest)]
        if chain != base.chain:
            earlier = self._read(chain)
            patch = None if earlier is None else patches.make_patch(earlier.data, chunk.data, chunk.row_bytes)
        if patch is None or len(chain) > MAX_DEPTH:
            return None
        if len(patch) + sum(piece.size for piece in chain[1:]) > _MAX_LOAD * len(chunk.data):
            return None
        return pack_format.patched(chunk.digest, patch, len(chunk.data), chain[-1].digest)

    def _read(self, chain: Chain) -> Array | None:
        data = unpatched(self._persistence.blobs, chain)
        return None if data is None else np.asarray(data)


def _length_to_keep(chain: Chain, size: int) -> int:
    """A full chain gives up its last patches, until the one before is larger than what replaces them.

    So sizes fall along a chain as in a counter, and each change is stored only a few times.
    """
    length = len(chain)
    while length > MAX_DEPTH or (1 < length < len(chain) and chain[length - 1].size < size):
        length -= 1
        size += chain[length].size
    return length
