"""The two ways in which gc writes new packs, so that old ones can be deleted.

`repack` copies the live chunks out of packs that are mostly dead. `plan_rewrites` finds live patches whose
bases are dead, and stores them in another form, so that those bases can go. Both end in `make_moves`, which
writes a pack and points the catalog to it.
"""

import functools
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import sqlalchemy as sa

from weightsvc._base.limits import MIB
from weightsvc._registry import patches
from weightsvc._store import layout, packs
from weightsvc._store.blobs import Blobs
from weightsvc._store.catalog import chunk_catalog, schema
from weightsvc._store.catalog.chunk_catalog import Rows, chain_in
from weightsvc._store.catalog.database import upsert
from weightsvc._store.chunk_reads import read_pieces, verified_chunks
from weightsvc._store.packs import EMPTY_PACK_BYTES, SUM_BYTES, Chain, PackEncoder, PackItem, footprint
from weightsvc._store.persistence import Persistence
from weightsvc._store.upkeep.audit import rows_in_pack

NEW_PACK_BYTES = 32 * MIB
# No model has this name, so nobody else can use the upload that gc writes packs under.
_NO_MODEL = ""
# A rewrite must free this share of a chunk's size. Otherwise a gc after each save would rewrite every chunk.
_MIN_GAIN = 1 / 16


class Move(NamedTuple):
    """Chunks to store anew, and the catalog's rows on which that was planned."""

    items: Sequence[PackItem]
    rows: Rows

    @property
    def size(self) -> int:
        return sum(len(item.data) for item in self.items)

    def is_still_valid(self, current: Rows) -> bool:
        """Return whether each chunk of the plan is still in the same pack."""
        return all(
            digest in current and current[digest].pack == row.pack for digest, row in self.rows.items()
        )


def make_moves(persistence: Persistence, moves: Sequence[Move]) -> int:
    """Write the moves as one pack, enter those that are still valid in the catalog, and return its size."""
    if not moves:
        return 0
    # The open upload keeps another gc from taking the new pack for an orphan.
    with persistence.writing() as connection:
        upload = chunk_catalog.begin_upload(connection, _NO_MODEL)
    key = layout.new_key(layout.PACKS, upload)
    pack = PackEncoder(item for move in moves for item in move.items)
    persistence.blobs.put(key, pack)
    with persistence.writing() as connection:
        chunk_catalog.require_upload(connection, _NO_MODEL, upload)
        upsert(connection, schema.packs, [{"key": key, "size": pack.size}])
        current = chunk_catalog.rows_of(connection, [digest for move in moves for digest in move.rows])
        moved = [item.digest for move in moves if move.is_still_valid(current) for item in move.items]
        rows = [{**pack.placements[digest]._asdict(), "pack": key, "damaged": False} for digest in moved]
        upsert(connection, schema.chunks, rows, "pack", "offset", "damaged", "base", "patch_size")
        chunk_catalog.end_upload(connection, upload)
    return pack.size


def mostly_dead_packs(connection: sa.Connection, assumed_dead: set[bytes]) -> dict[str, int]:
    """Return the live bytes of each pack that is more than half dead."""
    live: Counter[str] = Counter()
    columns = schema.chunks.c["digest", "pack", "size", "patch_size"]
    for digest, pack, size, patch_size in connection.execute(sa.select(*columns)):
        if digest not in assumed_dead:
            live[pack] += footprint(patch_size or size)
    mostly_dead = {}
    for pack, size in connection.execute(sa.select(schema.packs).order_by(schema.packs.c.key)):
        if live[pack] == 0 or 2 * live[pack] < size - EMPTY_PACK_BYTES:
            mostly_dead[pack] = live[pack]
    return mostly_dead


def group_for_repacking(live_bytes: Mapping[str, int]) -> list[list[str]]:
    """Group packs, so that the live chunks of each group make a new pack of about NEW_PACK_BYTES."""
    groups = defaultdict(list)
    total = 0
    for pack, size in live_bytes.items():
        total += size
        groups[total // NEW_PACK_BYTES].append(pack)
    return list(groups.values())


def repack(persistence: Persistence, sources: Sequence[str]) -> int:
    """Move the packs' intact chunks into a new pack, and return its size. Damaged ones stay, to be healed."""
    moves = []
    for pack in sources:
        rows = rows_in_pack(persistence, pack)
        chains = [chain_in(rows, digest) for digest, row in rows.items() if row.pack == pack]
        stored_patches = read_pieces(persistence.blobs, [chain[-1] for chain in chains if len(chain) > 1])
        for chain, data in verified_chunks(persistence.blobs, chains):
            # A patch is verified by the chunk that it gives, but is copied as it is.
            stored = stored_patches[chain[-1]] if len(chain) > 1 else data
            if data is None or stored is None:
                continue
            row = rows[chain[-1].digest]
            moves.append(Move([PackItem(row.digest, stored, row.size, row.base)], {row.digest: row}))
    return make_moves(persistence, moves)


def plan_rewrites(blobs: Blobs, rows: Rows, live: Collection[bytes]) -> Iterator[Move]:
    """Yield a move for each tree of patches in which a rewrite frees enough.

    A tree is a plain chunk, its root, with all the patches that build on it. `rows` has the live patches and
    all their bases.
    """
    trees: dict[bytes, dict[bytes, Chain]] = defaultdict(dict)
    for digest in rows:
        chain = chain_in(rows, digest)
        trees[chain[0].digest][digest] = chain
    for root, tree in trees.items():
        dead, on_dead_base = [], []
        for digest, chain in tree.items():
            if digest not in live:
                dead.append(chain)
            elif len(chain) > 1 and chain[-2].digest not in live:
                on_dead_base.append(chain)
        chunk_size = tree[root][0].size
        freed = sum(chain[-1].size for chain in dead + on_dead_base)
        budget = freed - _MIN_GAIN * chunk_size
        # If the root is dead, some other chunk has to be stored plain.
        least_cost = 0 if root in live else chunk_size
        if not on_dead_base or budget <= least_cost:
            continue
        items = _rewrite(blobs, tree, on_dead_base, live)
        move = Move(items, {digest: rows[digest] for digest in tree})
        if items and move.size < budget:
            yield move


def _rewrite(
    blobs: Blobs, tree: Mapping[bytes, Chain], chains: Sequence[Chain], live: Collection[bytes]
) -> list[PackItem]:
    """Return the chunk of each chain in its smallest form that needs no dead base, or [] if any is damaged.

    That form is plain, or a patch of a live chunk with a shorter chain, so no chain grows longer.
    """

    @functools.lru_cache(4)
    def read(digest: bytes) -> memoryview | None:
        [(_, data)] = verified_chunks(blobs, [tree[digest]])
        return data

    items: list[PackItem] = []
    lengths = {digest: len(chain) for digest, chain in tree.items()}
    # The shortest chains go first, so that no chunk becomes a patch of one that is made from it.
    for chain in sorted(chains, key=lambda chain: (len(chain), chain)):
        piece = chain[-1]
        data = read(piece.digest)
        old_patch = read_pieces(blobs, [piece])[piece]
        if data is None or old_patch is None:
            return []
        row_bytes, _ = patches.HEADER.unpack_from(old_patch, SUM_BYTES)
        forms = [packs.plain(piece.digest, data)]
        for base in _candidate_bases(chain, live, items):
            if lengths[base] >= len(chain):
                continue
            base_data = read(base)
            if base_data is not None and (patch := patches.make_patch(base_data, data, row_bytes)):
                forms.append(packs.patched(piece.digest, patch, len(data), base))
        best = min(forms, key=lambda form: len(form.data))
        items.append(best)
        lengths[piece.digest] = lengths[best.base] + 1 if best.base else 1
    return items


def _candidate_bases(chain: Chain, live: Collection[bytes], rewritten: Sequence[PackItem]) -> set[bytes]:
    """Return the nearest live chunk in a chain, and the first and the last that were rewritten so far."""
    live_ancestors = [piece.digest for piece in chain[:-1] if piece.digest in live]
    candidates = set(live_ancestors[-1:])
    if rewritten:
        candidates.update((rewritten[0].digest, rewritten[-1].digest))
    return candidates
