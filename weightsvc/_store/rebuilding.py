"""Filling the catalog anew from the blobs.

The journal gives the versions, the tags and the history. The manifests give the chunks that each model uses,
and the packs' own indexes say where those lie. Tokens and open uploads are in no blob, so they are kept.
"""

import json
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from functools import cache
from typing import Any

import sqlalchemy as sa

from weightsvc._base.errors import NotFoundError
from weightsvc._registry.chunking import digest_of
from weightsvc._registry.manifest import decode_manifest
from weightsvc._store import layout
from weightsvc._store.blobs import Blobs
from weightsvc._store.catalog import chunk_catalog, journal_catalog, schema
from weightsvc._store.catalog.database import insert
from weightsvc._store.catalog.journal_catalog import ManifestContents
from weightsvc._store.chunk_reads import intact_among
from weightsvc._store.packs import Chain, Copy, Placement, piece_in, read_indexes, salvage_index
from weightsvc._store.reducer import JournalState, replay

# Where the catalog places a chunk that no pack holds. The chunk counts as damaged, so a push heals it.
_NOWHERE = f"{layout.PACKS}/lost"


def rebuild(
    blobs: Blobs, connection: sa.Connection, lines: Sequence[bytes], doubted: Collection[bytes] = ()
) -> JournalState:
    """Make the catalog say what these lines of the journal say, and return their state.

    The `doubted` chunks are read before a copy of them is chosen.
    """
    state = replay(lines)
    used = _read_manifests(blobs, state)
    journal_catalog.clear(connection)
    # What this catalog took for dead may have been in use since, so every wait begins anew.
    connection.execute(sa.delete(schema.dead))
    journal_catalog.store(connection, state, before={})
    _replace_chunks(blobs, connection, set().union(*used.values()), state.swept, doubted)
    for model, digests in used.items():
        chunk_catalog.add_uses(connection, model, state.last_numbers[model], digests)
    return state


def read_contents(blobs: Blobs, key: str, digest: str) -> ManifestContents | None:
    """Return what the catalog keeps of a manifest, or None if the blob is absent or has another digest."""
    data = _read_or_empty(blobs, key)
    if digest_of(data).hex() != digest:
        return None
    manifest = decode_manifest(data)
    return ManifestContents(manifest.metadata, set(manifest.digests()))


def _read_manifests(blobs: Blobs, state: JournalState) -> dict[str, set[bytes]]:
    """Give each version its metadata and its manifest's present key. Return the chunks of each model."""
    used: dict[str, set[bytes]] = defaultdict(set)
    keys_by_digest = cache(lambda: _manifest_keys_by_digest(blobs, state.swept))
    for version in list(state.versions.values()):
        key, contents = version.manifest, None
        if key not in state.swept:
            contents = read_contents(blobs, key, version.digest)
        if contents is None:
            # A push may have healed the manifest, which put it into another blob.
            key = keys_by_digest().get(version.digest, key)
            contents = read_contents(blobs, key, version.digest)
        if contents is None:
            # The manifest's own digest stands in for its chunks, which tells gc that they are unknown.
            contents = ManifestContents({}, [bytes.fromhex(version.digest)])
        used[version.model].update(contents.digests)
        metadata = json.dumps(contents.metadata)
        state.versions[version.model, version.number] = version._replace(manifest=key, metadata=metadata)
    return used


def _manifest_keys_by_digest(blobs: Blobs, swept: Collection[str]) -> dict[str, str]:
    keys = _usable_blobs(blobs, layout.MANIFESTS, swept)
    return {digest_of(_read_or_empty(blobs, key)).hex(): key for key in keys}


def _usable_blobs(blobs: Blobs, folder: str, swept: Collection[str]) -> dict[str, int]:
    """Return the sizes of a folder's finished blobs, but for those that gc is about to delete."""
    sizes = blobs.sizes(folder)
    return {key: size for key, size in sizes.items() if layout.is_finished(key) and key not in swept}


def _read_or_empty(blobs: Blobs, key: str) -> bytes:
    try:
        return blobs.get(key)
    except NotFoundError:
        return b""


def _replace_chunks(
    blobs: Blobs,
    connection: sa.Connection,
    used: set[bytes],
    swept: Collection[str],
    doubted: Collection[bytes],
) -> None:
    """Fill the tables of packs and chunks anew, for the chunks that are used or leased, and their bases."""
    old_leases = connection.execute(sa.select(schema.leases)).all()
    old_rows = {row.digest: row for row in connection.execute(sa.select(schema.chunks))}
    pack_sizes = _usable_blobs(blobs, layout.PACKS, swept=())
    swept_sizes = {key: size for key, size in pack_sizes.items() if key in swept}
    unswept_sizes = {key: size for key, size in pack_sizes.items() if key not in swept}
    copies, suspects = _find_copies(blobs, unswept_sizes, old_rows.values())
    leases = [lease for lease in old_leases if lease.digest in copies]
    wanted = used.union(lease.digest for lease in leases)
    suspects.update(doubted)
    suspects.update(digest for digest, row in old_rows.items() if row.damaged)
    chosen, intact = _CopyChooser(blobs, copies, suspects).choose(wanted)
    if swept_sizes and not used <= intact:
        # A swept pack is the last resort. It may have come back from a backup, or with a merged copy.
        for digest, more in _find_copies(blobs, swept_sizes, old_rows.values())[0].items():
            copies[digest] = copies.get(digest, []) + more
            suspects.add(digest)
        fallback, found = _CopyChooser(blobs, copies, suspects).choose(wanted)
        chosen = fallback | {digest: chosen[digest] for digest in intact}
        intact |= found

    base_of = {digest: copy.placement.base for digest, copy in chosen.items() if copy.placement.base}
    rows = []
    for digest in chunk_catalog.with_bases(wanted, base_of):
        pack, placement = chosen[digest]
        if placement.base and digest in intact:
            # No sum covers this size in a salvaged row, but a patch gives as many bytes as its base has.
            placement = placement._replace(size=_plain_size(chosen, digest))
        sketch = old_rows[digest].sketch if digest in old_rows else None
        rows.append({**placement._asdict(), "pack": pack, "damaged": digest not in intact, "sketch": sketch})
    for table in (schema.leases, schema.chunks, schema.packs):
        connection.execute(sa.delete(table))
    packs = {str(row["pack"]) for row in rows}
    insert(connection, schema.packs, [{"key": key, "size": pack_sizes.get(key, 0)} for key in packs])
    insert(connection, schema.chunks, rows)
    insert(connection, schema.leases, [lease._asdict() for lease in leases])


def _plain_size(chosen: Mapping[bytes, Copy], digest: bytes) -> int:
    placement = chosen[digest].placement
    return _plain_size(chosen, placement.base) if placement.base else placement.size


def _find_copies(
    blobs: Blobs, pack_sizes: Mapping[str, int], old_rows: Iterable[sa.Row[Any]]
) -> tuple[dict[bytes, list[Copy]], set[bytes]]:
    """Return every copy of each chunk, and the chunks that have a copy in a pack with a damaged index.

    Those copies come last. They are found by the catalog's old rows, and in what remains of the index.
    """
    copies: dict[bytes, list[Copy]] = defaultdict(list)
    without_index: dict[str, list[Placement]] = {}
    for pack, index in read_indexes(blobs, pack_sizes):
        if index is None:
            without_index[pack] = []
            continue
        for placement in index:
            copies[placement.digest].append(Copy(pack, placement))
    for row in old_rows:
        if row.pack in without_index:
            placement = Placement(row.digest, row.offset, row.size, row.base, row.patch_size)
            without_index[row.pack].append(placement)
    doubtful = set()
    for pack, placements in without_index.items():
        for placement in dict.fromkeys(placements + salvage_index(blobs, pack)):
            copies[placement.digest].append(Copy(pack, placement))
            doubtful.add(placement.digest)
    return dict(copies), doubtful


class _CopyChooser:
    """Chooses one copy of each chunk, an intact one where there is one.

    The packs may hold A as a patch of B, and also B as a patch of A. A patch is chosen only after its base,
    so the chosen copies form no cycle.
    """

    def __init__(self, blobs: Blobs, copies: Mapping[bytes, list[Copy]], suspects: Collection[bytes]) -> None:
        self._blobs, self._copies = blobs, copies
        # The chunks that the old catalog had marked as damaged, or that no intact index vouches for.
        self._suspects = suspects
        self._waiting: set[bytes] = set()
        self._chosen: dict[bytes, Copy] = {}
        # The chain of each chosen chunk. A plain copy has the base None, whose chain is empty.
        self._chains: dict[bytes | None, Chain] = {None: ()}

    def choose(self, wanted: set[bytes]) -> tuple[dict[bytes, Copy], set[bytes]]:
        """Return a copy of each wanted chunk and of each possible base, and which of those are intact."""
        self._waiting = self._with_possible_bases(wanted)
        self._choose_where(self._is_intact)
        intact = set(self._chosen)
        # Damaged chunks, and the patches of damaged or lost ones, are kept, since a push may heal them.
        self._mark_lost([digest for digest in self._waiting if digest not in self._copies])
        self._choose_where(lambda chain: True)
        self._mark_lost(list(self._waiting))
        return self._chosen, intact

    def _with_possible_bases(self, wanted: set[bytes]) -> set[bytes]:
        found, unvisited = set(wanted), list(wanted)
        while unvisited:
            for copy in self._copies.get(unvisited.pop(), ()):
                base = copy.placement.base
                if base and base not in found:
                    found.add(base)
                    unvisited.append(base)
        return found

    def _choose_where(self, is_acceptable: Callable[[Chain], bool]) -> None:
        """Give each waiting chunk its first acceptable copy.

        The first round takes plain copies, and each later round the patches of what the round before has
        chosen.
        """
        bases = set(self._chains)
        while bases:
            for digest in self._waiting:
                for copy in self._copies.get(digest, ()):
                    if copy.placement.base not in bases:
                        continue
                    chain = (*self._chains[copy.placement.base], piece_in(copy.pack, copy.placement))
                    if is_acceptable(chain):
                        self._chosen[digest], self._chains[digest] = copy, chain
                        break
            bases = {digest for digest in self._waiting if digest in self._chosen}
            self._waiting.difference_update(bases)

    def _mark_lost(self, digests: Iterable[bytes]) -> None:
        for digest in digests:
            self._chosen[digest] = Copy(_NOWHERE, Placement(digest, 0, 0))
            self._chains[digest] = ()
            self._waiting.remove(digest)

    def _is_intact(self, chain: Chain) -> bool:
        """Return whether a copy is intact. It is read only if there is a reason to doubt that."""
        digest = chain[-1].digest
        # A second copy may have been made to heal the first.
        if len(self._copies[digest]) == 1 and digest not in self._suspects:
            return True
        return bool(intact_among(self._blobs, [chain]))
