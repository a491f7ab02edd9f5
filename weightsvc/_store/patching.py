"""Deciding which chunks are stored as patches, and making patches for clients.

A push names for each chunk its possible bases: the chunks at its place in earlier versions. `Patcher` picks
one, and stores the chunk as a patch if that is small and keeps the chain short. The patches themselves are
encoded by `_registry.patches`.
"""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import sqlalchemy as sa

from weightsvc._base.errors import CorruptionError
from weightsvc._base.limits import MIB
from weightsvc._base.threads import batches
from weightsvc._checkpoint.dtypes import Array
from weightsvc._registry import patches
from weightsvc._registry.access import EVERY_MODEL
from weightsvc._registry.chunking import Chunk, digest_of
from weightsvc._registry.patches import Change, Offer
from weightsvc._store import packs
from weightsvc._store.blobs import run_on
from weightsvc._store.catalog import chunk_catalog
from weightsvc._store.chunk_reads import read_pieces, unpatched
from weightsvc._store.packs import SUM_BYTES, Chain, PackItem, Piece
from weightsvc._store.persistence import Persistence

# A read applies at most this many patches.
MAX_DEPTH = 6
# Together, the patches of a chain take at most this share of the chunk's size.
_MAX_PATCH_SHARE = 0.6
# So many bytes of a push are patched at a time.
_GROUP_BYTES = 16 * MIB


class Patcher:
    """Makes patches from the chunks of the models that match `visible`.

    It uses no other chunk, because a patch or a signature tells something about its base.
    """

    def __init__(self, persistence: Persistence, visible: str) -> None:
        self._persistence, self._visible = persistence, visible
        # `as_stored` fills these, by digest, for the catalog.
        self.sketches: dict[bytes, bytes] = {}
        self.patch_sizes: dict[bytes, int] = {}
        # The chunks that came as patches which could not be applied. They must be sent again, plain.
        self.refused: list[bytes] = []

    def as_stored(self, chunks: Iterable[Chunk]) -> Iterator[PackItem]:
        """Yield each chunk in the form in which it is to be stored, plain or as a patch."""
        for group in batches(chunks, _size_in_memory, _GROUP_BYTES):
            yield from self._group_as_stored(group)

    def signatures(self, offers: Sequence[Offer]) -> list[tuple[bytes, bytes] | None]:
        """Return for each offer the digest and the signature of a base that may be near, or None.

        With the signature, a client can make a patch without having the base.
        """
        with self._persistence.reading() as connection:
            bases = self._choose_bases(connection, offers)
        found: list[tuple[bytes, bytes] | None] = [None] * len(offers)

        def sign(number: int) -> None:
            base, row_bytes = bases[number], offers[number].row_bytes
            if base is None:
                return
            data = self._read(base)
            if data is not None:
                signature = patches.signature_of(data.data, row_bytes) if row_bytes else b""
                found[number] = base[-1].digest, signature

        run_on(self._persistence.blobs, sign, range(len(offers)), sum(offer.size for offer in offers))
        return found

    def patches_for(self, changes: Sequence[Change], *, may_compute: bool) -> list[bytes | None]:
        """Return for each change the patch from its base to its chunk, or None.

        A stored patch is returned as it is. Any other takes reading both chunks, which needs `may_compute`.
        """
        with self._persistence.reading() as connection:
            digests = [digest for change in changes for digest in (change.base, change.digest)]
            readable = chunk_catalog.find_present(connection, digests, self._visible)
            rows = chunk_catalog.rows_of(connection, readable)
        chains = {digest: chunk_catalog.chain_in(rows, digest) for digest in readable}
        found: list[bytes | None] = [None] * len(changes)

        def make(number: int) -> None:
            change = changes[number]
            old, new = chains.get(change.base), chains.get(change.digest)
            if not old or not new or old[0].size != new[0].size or not patches.is_patchable(new[0].size):
                return
            stored = self._read_patch(new[-1]) if new[:-1] == old else None
            may_be_near = patches.may_be_near(rows[change.base].sketch, rows[change.digest].sketch)
            # How a chunk is stored depends on which model had it first. So a caller who may not read all
            # models gets a stored patch only if computing one would give the same.
            if stored and (self._visible == EVERY_MODEL or (may_be_near and _has_rows(stored, change))):
                found[number] = stored
            elif may_compute and may_be_near:
                before, after = self._read(old), self._read(new)
                if before is not None and after is not None:
                    found[number] = patches.make_patch(before.data, after.data, change.row_bytes)

        run_on(self._persistence.blobs, make, range(len(changes)), len(changes) * MIB)
        return found

    def _group_as_stored(self, group: Sequence[Chunk]) -> list[PackItem]:
        """Return the chunks of a group as they go into a pack, each as a patch or plain."""
        # A chunk that came plain is stored plain, unless a patch of it is made below.
        stored: dict[bytes, PackItem] = {}
        for chunk in group:
            if not chunk.is_patch:
                stored[chunk.digest] = packs.plain(chunk.digest, chunk.data)
                if patches.is_patchable(len(chunk.data)):
                    self.sketches[chunk.digest] = patches.sketch_of(chunk.data)
        with_bases = [chunk for chunk in group if chunk.bases]
        if not with_bases:
            return list(stored.values())
        offers = [self._offer_for(chunk) for chunk in with_bases]
        with self._persistence.reading() as connection:
            bases = self._choose_bases(connection, offers)
            jobs = [(chunk, base) for chunk, base in zip(with_bases, bases, strict=True) if base]
            already_stored = chunk_catalog.rows_of(connection, [chunk.digest for chunk, _ in jobs])

        def patch(job: tuple[Chunk, Chain]) -> None:
            chunk, base = job
            base_data = self._read(base)
            if base_data is None:
                return
            data = self._plain_bytes_of(chunk, base_data)
            if data is None:
                return
            stored[chunk.digest] = packs.plain(chunk.digest, data)
            if chunk.digest in already_stored:
                return
            if patched := self._as_patch(chunk._replace(data=data), base, base_data):
                stored[chunk.digest] = patched
                self.patch_sizes[chunk.digest] = len(patched.data)

        run_on(self._persistence.blobs, patch, jobs, sum(base[0].size for _, base in jobs))
        self.refused += [chunk.digest for chunk in group if chunk.digest not in stored]
        return [stored[chunk.digest] for chunk in group if chunk.digest in stored]

    def _offer_for(self, chunk: Chunk) -> Offer:
        # A chunk that came as a patch has the size of its base, whatever that is.
        size = 0 if chunk.is_patch else len(chunk.data)
        return Offer(chunk.bases, size, chunk.row_bytes, self.sketches.get(chunk.digest, b""))

    def _choose_bases(self, connection: sa.Connection, offers: Sequence[Offer]) -> list[Chain | None]:
        rows = chunk_catalog.rows_of(connection, [digest for offer in offers for digest in offer.bases])
        readable = chunk_catalog.find_present(connection, list(rows), self._visible)
        return [_choose_base(offer, rows, readable) for offer in offers]

    def _plain_bytes_of(self, chunk: Chunk, base: Array) -> bytes | memoryview | None:
        """Return a chunk's plain bytes, or None if it came as a patch that does not give them."""
        if not chunk.is_patch:
            return chunk.data
        data = base.copy()
        try:
            patches.apply_patch(chunk.data, data)
        except CorruptionError:
            return None
        if digest_of(data.data) != chunk.digest:
            return None
        self.sketches[chunk.digest] = patches.sketch_of(data.data)
        return data.data

    def _as_patch(self, chunk: Chunk, base: Chain, base_data: Array) -> PackItem | None:
        """Return a chunk as a patch of its base or of one earlier in that chain, or None if none fits."""
        patch = patches.make_patch(base_data.data, chunk.data, chunk.row_bytes)
        if patch is None:
            return None
        chain = base[: _length_to_keep(base, len(patch))]
        if len(chain) < len(base):
            # A patch of the earlier chunk takes the place of the patches that were cut off.
            earlier = self._read(chain)
            if earlier is None:
                return None
            patch = patches.make_patch(earlier.data, chunk.data, chunk.row_bytes)
        if patch is None:
            return None
        all_patches = len(patch) + sum(piece.size for piece in chain[1:])
        if all_patches > _MAX_PATCH_SHARE * len(chunk.data):
            return None
        return packs.patched(chunk.digest, patch, len(chunk.data), chain[-1].digest)

    def _read_patch(self, piece: Piece) -> bytes | None:
        """Return a stored patch without the sum of its head, or None if it is damaged."""
        stored = read_pieces(self._persistence.blobs, [piece])[piece]
        return None if stored is None else bytes(stored[SUM_BYTES:])

    def _read(self, chain: Chain) -> Array | None:
        """Return the bytes of a chain's chunk, or None if it is damaged."""
        data = unpatched(self._persistence.blobs, chain)
        return None if data is None else np.asarray(data)


def _size_in_memory(chunk: Chunk) -> int:
    """Estimate a chunk's plain size. That of a patch is not known before its base is."""
    return MIB if chunk.is_patch else len(chunk.data)


def _has_rows(patch: bytes, change: Change) -> bool:
    """Return whether a patch consists of rows, of the size that the change names."""
    row_bytes, _ = patches.HEADER.unpack_from(patch)
    return bool(row_bytes) and row_bytes == change.row_bytes


def _choose_base(offer: Offer, rows: chunk_catalog.Rows, readable: set[bytes]) -> Chain | None:
    """Return the chain of an offer's first base that is readable, has the right size and may be near."""
    for digest in offer.bases:
        if digest not in readable:
            continue
        row = rows[digest]
        fits = offer.size in (0, row.size) and patches.is_patchable(row.size)
        if fits and patches.may_be_near(offer.sketch, row.sketch):
            return chunk_catalog.chain_in(rows, digest)
    return None


def _length_to_keep(chain: Chain, size: int) -> int:
    """Return how much of a chain stays before a new patch of `size` bytes.

    When the chain is full, its last patches are merged into the new one, until the patch before them is at
    least as large as their sum. Sizes then fall along the chain, and each change is stored only a few times.
    """
    length = len(chain)
    if length <= MAX_DEPTH:
        return length
    while length > MAX_DEPTH or (length > 1 and chain[length - 1].size < size):
        length -= 1
        size += chain[length].size
    return length
