"""The two ways in which gc writes new packs, so that old ones can be deleted.

`plan_repacking` takes the live chunks out of packs that are mostly dead. `plan_rewrites` finds live patches
whose bases are dead, and chooses another form for them, so that those bases can go. Both return moves, and
`make_moves` writes those as a pack and points the catalog to it.
"""

import functools
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from weightsvc._base.limits import MIB
from weightsvc._registry import patches
from weightsvc._store import layout, packs
from weightsvc._store.blobs import Blobs
from weightsvc._store.catalog import chunk_catalog, schema
from weightsvc._store.catalog.chunk_catalog import Row, Rows, chain_in
from weightsvc._store.catalog.database import upsert
from weightsvc._store.chunk_reads import intact_among, read_pieces, verified_chunks
from weightsvc._store.packs import EMPTY_PACK_BYTES, SUM_BYTES, Chain, PackEncoder, PackItem, footprint
from weightsvc._store.persistence import Persistence
from weightsvc._store.upkeep.audit import rows_in_pack

NEW_PACK_BYTES = 32 * MIB
# No model has this name, so nobody else can use the upload that gc writes packs under.
_NO_MODEL = ""
# Stands for the new pack in the rows of a move, since that pack has no key yet.
_PLANNED_PACK = "planned"
# A rewrite must free this share of a chunk's size. Otherwise a gc after each save would rewrite every chunk.
_MIN_GAIN = 1 / 16


class Move(NamedTuple):
    """The rows that some chunks shall get in a new pack, and the rows on which that was planned."""

    new_rows: Sequence[Row]
    old_rows: Rows

    @property
    def size(self) -> int:
        """The bytes that it adds to the new pack."""
        return sum(map(_footprint_of, self.new_rows))

    def is_still_valid(self, current: Rows) -> bool:
        """Return whether each chunk of the plan is still in the same pack."""
        return all(
            digest in current and current[digest].pack == row.pack for digest, row in self.old_rows.items()
        )


def rows_after(rows: Rows, moves: Iterable[Move]) -> Rows:
    """Return the catalog's rows as they are once the moves are made."""
    return {**rows, **{row.digest: row for move in moves for row in move.new_rows}}


def make_moves(persistence: Persistence, moves: Sequence[Move]) -> int:
    """Write the moves as one pack, enter those that are still valid in the catalog, and return its size.

    A damaged chunk stays where it is, to be healed.
    """
    blobs = persistence.blobs
    involved = {digest for move in moves for digest in move.old_rows}
    with persistence.reading() as connection:
        rows = chunk_catalog.rows_of(connection, involved)
    moves = [move for move in moves if move.is_still_valid(rows)]
    items = list(_read_items(blobs, rows, {row.digest: row for move in moves for row in move.new_rows}))
    if not items:
        return 0
    # The open upload keeps another gc from taking the new pack for dead.
    with persistence.writing() as connection:
        upload = chunk_catalog.begin_upload(connection, _NO_MODEL)
    key = layout.new_key(layout.PACKS, upload)
    pack = PackEncoder(items)
    blobs.put(key, pack)

    # The old copies may be deleted next, so the new ones are read back first.
    for digest, placement in pack.placements.items():
        rows[digest] = rows[digest]._replace(**placement._asdict(), pack=key, damaged=False)
    intact = intact_among(blobs, [chain_in(rows, digest) for digest in pack.placements])
    with persistence.writing() as connection:
        chunk_catalog.require_upload(connection, _NO_MODEL, upload)
        upsert(connection, schema.packs, [{"key": key, "size": pack.size}])
        current = chunk_catalog.rows_of(connection, involved)
        moved = []
        for move in moves:
            digests = [row.digest for row in move.new_rows]
            if move.is_still_valid(current) and intact.issuperset(digests):
                moved += [rows[digest]._asdict() for digest in digests]
        upsert(connection, schema.chunks, moved, "pack", "offset", "damaged", "base", "patch_size")
        chunk_catalog.end_upload(connection, upload)
    return pack.size


def repack(persistence: Persistence, sources: Sequence[str]) -> int:
    """Move all intact chunks of these packs into a new pack, and return its size."""
    moves = []
    for pack in sources:
        moves += [_copy_of(row) for row in rows_in_pack(persistence, pack).values() if row.pack == pack]
    return make_moves(persistence, moves)


def plan_repacking(rows: Rows, live: Collection[bytes], sizes: Mapping[str, int]) -> dict[str, list[Move]]:
    """Return the moves for each pack that has live chunks, but is more than half dead.

    `sizes` has the size of each pack that may be repacked.
    """
    live_rows = defaultdict(list)
    for digest, row in rows.items():
        if digest in live and row.pack in sizes:
            live_rows[row.pack].append(row)
    moves = {}
    for pack, kept in sorted(live_rows.items()):
        if 2 * sum(map(_footprint_of, kept)) < sizes[pack] - EMPTY_PACK_BYTES:
            moves[pack] = [_copy_of(row) for row in kept]
    return moves


def _copy_of(row: Row) -> Move:
    return Move([row._replace(pack=_PLANNED_PACK)], {row.digest: row})


def _footprint_of(row: Row) -> int:
    return footprint(row.patch_size or row.size)


def _read_items(blobs: Blobs, rows: Rows, wanted: Rows) -> Iterator[PackItem]:
    """Read the chunks by their `rows`, and yield each intact one in the form that `wanted` gives it."""
    chains = [chain_in(rows, digest) for digest in wanted]
    old_patches = read_pieces(blobs, [chain[-1] for chain in chains if len(chain) > 1])
    for chain, data in verified_chunks(blobs, chains):
        if data is None:
            continue
        digest = chain[-1].digest
        base = wanted[digest].base
        if base is None:
            yield packs.plain(digest, data)
            continue
        old_patch = old_patches[chain[-1]]
        if old_patch is None:
            continue
        if base == rows[digest].base:
            yield PackItem(digest, old_patch, len(data), base)
            continue
        [(_, base_data)] = verified_chunks(blobs, [chain_in(rows, base)])
        if item := _patch_anew(digest, data, old_patch, base, base_data):
            yield item


def _patch_anew(
    digest: bytes, data: memoryview, old_patch: memoryview, base: bytes, base_data: memoryview | None
) -> PackItem | None:
    """Return a chunk as a patch of another base, or None if that base is damaged or too different."""
    if base_data is None:
        return None
    row_bytes, _ = patches.HEADER.unpack_from(old_patch, SUM_BYTES)
    patch = patches.make_patch(base_data, data, row_bytes)
    return packs.patched(digest, patch, len(data), base) if patch else None


def plan_rewrites(
    blobs: Blobs, rows: Rows, live: Collection[bytes], put_off: Collection[bytes]
) -> Iterator[Move]:
    """Yield a move for each tree of patches in which a rewrite frees enough.

    A tree is a plain chunk, its root, with all the patches that build on it and that a live chunk needs.
    The trees whose roots are in `put_off` stay as they are.
    """
    base_of = {digest: row.base for digest, row in rows.items() if row.base}
    trees: dict[bytes, dict[bytes, Chain]] = defaultdict(dict)
    for digest in sorted(chunk_catalog.with_bases(base_of.keys() & live, base_of) & rows.keys()):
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
        if root in put_off or not on_dead_base or budget <= least_cost:
            continue
        items = _rewrite(blobs, tree, on_dead_base, live)
        if items and sum(len(item.data) for item in items) < budget:
            new_rows = []
            for digest, data, _, base in items:
                patch_size = len(data) if base else None
                new_rows.append(rows[digest]._replace(pack=_PLANNED_PACK, base=base, patch_size=patch_size))
            yield Move(new_rows, {digest: rows[digest] for digest in tree})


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
        forms = [packs.plain(piece.digest, data)]
        for base in _candidate_bases(chain, live, items):
            if lengths[base] >= len(chain):
                continue
            if form := _patch_anew(piece.digest, data, old_patch, base, read(base)):
                forms.append(form)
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
