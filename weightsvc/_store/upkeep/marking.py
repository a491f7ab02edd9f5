"""The mark: finding out which chunks and blobs are needed, and until when.

It starts from roots, which are the chunks of versions, of strays and of leases, and follows each patch to its
base. The catalog only chooses among the copies of a chunk. What a copy is, and so which base it needs, is
what its pack's own index says.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from weightsvc._store import layout
from weightsvc._store.catalog.chunk_catalog import Rows, chain_in
from weightsvc._store.chunk_reads import intact_among
from weightsvc._store.packs import Copy, Placement, read_indexes
from weightsvc._store.persistence import Persistence

# Sets of chunks, by the time until which they are needed. That is infinite for what is alive.
Roots = Mapping[float, Collection[bytes]]


class Needed(NamedTuple):
    """The time until which each chunk and each pack is needed. What is absent is dead."""

    chunks: dict[bytes, float]
    packs: dict[str, float]


class StoredChunks:
    """The copies of chunks that the packs' indexes list, and the catalog's choice among them."""

    def __init__(self, persistence: Persistence, rows: Rows) -> None:
        """Read the index of each pack. Raise CorruptionError if a row of the catalog contradicts one."""
        self.rows = rows
        # The chunks whose chosen copy has failed in `verify`.
        self.lacking: set[bytes] = set()
        self._blobs = persistence.blobs
        self._verified: set[bytes] = set()
        self._copies: dict[bytes, list[Copy]] = defaultdict(list)
        # The patches that some copy builds on each chunk.
        self._patches: dict[bytes, set[bytes]] = defaultdict(set)

        sizes = self._blobs.sizes(layout.PACKS)
        packs = {key: size for key, size in sizes.items() if layout.is_finished(key)}
        self._indexed: set[str] = set()
        for pack, index in read_indexes(self._blobs, packs):
            if index is not None:
                self._add_index(pack, index)
        # Any chunk may lie in one of these.
        self._without_index = packs.keys() - self._indexed

        for row in rows.values():
            placement = Placement(row.digest, row.offset, row.size, row.base, row.patch_size)
            if row.pack in self._indexed and Copy(row.pack, placement) not in self._copies[row.digest]:
                raise persistence.database.damaged(f"it contradicts the index of {row.pack}")

    def mark(self, roots: Roots, rows: Rows) -> Needed:
        """Return what the roots need, if the chunks lie where `rows` says."""
        needed = Needed({}, {})
        # The longest need goes first, so the first visit to a chunk or a pack gives its time.
        for until in sorted(roots, reverse=True):
            unvisited = list(roots[until])
            while unvisited:
                digest = unvisited.pop()
                if digest in needed.chunks:
                    continue
                needed.chunks[digest] = until
                for pack, base in self._places_to_keep(digest, rows):
                    needed.packs.setdefault(pack, until)
                    if base is not None:
                        unvisited.append(base)
        return needed

    def verify(self, needed: Collection[bytes], doomed: Collection[str]) -> bool:
        """Read the needed chunks that are in doubt, and return whether that has added any to `lacking`.

        A chunk is in doubt if it shows a sign of damage, or if it may have a copy in a `doomed` blob.
        """
        if self._without_index.isdisjoint(doomed):
            doubtful = self._with_patches(self._suspects(doomed)).intersection(needed)
        else:
            doubtful = set(needed)
        unread = (doubtful & self.rows.keys()) - self._verified
        self._verified |= unread
        failed = unread - intact_among(self._blobs, [chain_in(self.rows, digest) for digest in unread])
        self.lacking |= failed
        return bool(failed)

    def moved_out_of(self, packs: Collection[str]) -> set[bytes]:
        """Return the chunks that have a copy in one of these packs, and whose chosen copy lies elsewhere."""
        moved = set()
        for digest, row in self.rows.items():
            if any(copy.pack in packs and copy.pack != row.pack for copy in self._copies.get(digest, ())):
                moved.add(digest)
        return moved

    def _add_index(self, pack: str, index: Iterable[Placement]) -> None:
        self._indexed.add(pack)
        for placement in index:
            self._copies[placement.digest].append(Copy(pack, placement))
            if placement.base:
                self._patches[placement.base].add(placement.digest)

    def _places_to_keep(self, digest: bytes, rows: Rows) -> list[tuple[str, bytes | None]]:
        """Return the pack and the base of a chunk's chosen copy. Failing that, any copy may be needed."""
        row = rows.get(digest)
        if row and digest not in self.lacking:
            return [(row.pack, row.base)]
        places = [(pack, placement.base) for pack, placement in self._copies.get(digest, ())]
        places += [(pack, None) for pack in self._without_index]
        if row:
            places.append((row.pack, row.base))
        return places

    def _suspects(self, doomed: Collection[str]) -> set[bytes]:
        """Return the chunks that have a copy in a doomed pack, and those with a sign of damage."""
        suspects = set()
        for digest, copies in self._copies.items():
            if any(copy.pack in doomed for copy in copies):
                suspects.add(digest)
        for row in self.rows.values():
            has_lost_its_base = row.base is not None and row.base not in self.rows
            if row.damaged or row.pack not in self._indexed or has_lost_its_base:
                suspects.add(row.digest)
        return suspects

    def _with_patches(self, digests: Iterable[bytes]) -> set[bytes]:
        """Return the chunks together with all the patches that build on them."""
        found = set(digests)
        unvisited = list(found)
        while unvisited:
            patches = self._patches.get(unvisited.pop(), set()) - found
            found |= patches
            unvisited += patches
        return found
