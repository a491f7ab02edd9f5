"""Moving the live chunks out of packs that are mostly dead."""

import functools
import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import sqlalchemy as sa

from weightsvc._base.limits import MIB
from weightsvc._registry import patches
from weightsvc._store import layout
from weightsvc._store import packs as pack_format
from weightsvc._store.blobs import Blobs
from weightsvc._store.catalog import chunk_catalog
from weightsvc._store.catalog.chunk_catalog import Rows, chain_in
from weightsvc._store.catalog.database import upsert
from weightsvc._store.catalog.schema import chunks, packs
from weightsvc._store.chunk_reads import read_pieces, verified_chunks
from weightsvc._store.packs import EMPTY_PACK_BYTES, SUM_BYTES, Chain, PackEncoder, Stored, footprint
from weightsvc._store.persistence import Persistence
from weightsvc._store.upkeep.audit import rows_in

NEW_PACK_BYTES = 32 * MIB
# No model has this name, so nobody else can use the upload that gc writes packs under.
_NO_MODEL = ""


class Move(NamedTuple):
    """Chunks in a new form or place. It is made only if the rows that it was planned on are unchanged."""

    items: Sequence[Stored]
    rows: chunk_catalog.Rows


def mostly_dead(connection: sa.Connection, garbage: set[bytes]) -> dict[str, int]:
    """Return the live bytes of each pack that is over half dead."""
    live: Counter[str] = Counter()
    for digest, pack, size, patch in connection.execute(
        sa.select(*chunks.c["digest", "pack", "size", "patch_size"])
    ):
        live[pack] += 0 if digest in garbage else footprint(patch or size)
    stored = connection.execute(sa.select(packs).order_by(packs.c.key))
    return {
        key: live[key] for key, size in stored if not live[key] or 2 * live[key] < size - EMPTY_PACK_BYTES
    }


def groups(live_bytes: dict[str, int]) -> Iterator[list[str]]:
    placed = zip(live_bytes, itertools.accumulate(live_bytes.values()), strict=True)
    for _, group in itertools.groupby(placed, lambda item: item[1] // NEW_PACK_BYTES):
        yield [pack for pack, _ in group]


def repack(persistence: Persistence, sources: Sequence[str]) -> int:
    """Move the packs' intact chunks into a new one, and return its size. Damaged ones stay, to be healed."""
    moves = []
    for pack in sources:
        rows = rows_in(persistence, pack)
        chains = [chunk_catalog.chain_in(rows, digest) for digest, row in rows.items() if row.pack == pack]
        patches = read_pieces(persistence.blobs, [chain[-1] for chain in chains if len(chain) > 1])
        for chain, data in verified_chunks(persistence.blobs, chains):
            row = rows[chain[-1].digest]
            if data is not None and (stored := patches.get(chain[-1], data)) is not None:
                moves.append(Move([Stored(row.digest, stored, row.size, row.base)], {row.digest: row}))
    return make_moves(persistence, moves)


def make_moves(persistence: Persistence, moves: Sequence[Move]) -> int:
    """Write them as one pack, and return its size."""
    if not moves:
        return 0
    with persistence.writing() as connection:
        upload = chunk_catalog.begin_upload(connection, _NO_MODEL)
    key, pack = (
        layout.new_key(layout.PACKS, upload),
        PackEncoder(item for move in moves for item in move.items),
    )
    persistence.blobs.put(key, pack)
    with persistence.writing() as connection:
        chunk_catalog.require_upload(connection, _NO_MODEL, upload)
        upsert(connection, packs, [{"key": key, "size": pack.size}])
        now = chunk_catalog.rows_of(connection, [digest for move in moves for digest in move.rows])
        placed = [
            pack.placements[item.digest]
            for move in moves
            if all(digest in now and now[digest].pack == row.pack for digest, row in move.rows.items())
            for item in move.items
        ]
        rows = [{**at._asdict(), "pack": key, "damaged": False} for at in placed]
        upsert(connection, chunks, rows, "pack", "offset", "damaged", "base", "patch_size")
        chunk_catalog.end_upload(connection, upload)
    return pack.size


# Rewriting the patches of chunks that no version uses any more, so that those can go.


# As a share of the chunk's size. For less, a gc after each save would write every chunk again.
_MIN_GAIN = 1 / 16


def plan_rewrites(blobs: Blobs, rows: Rows, held: Collection[bytes]) -> Iterator[Move]:
    """`rows` has the patches that are held, and all their bases. Yield a move for each family that gains."""
    families: dict[bytes, dict[bytes, Chain]] = defaultdict(dict)
    for digest in rows:
        chain = chain_in(rows, digest)
        families[chain[0].digest][digest] = chain
    for root, family in families.items():
        dead = [chain for digest, chain in family.items() if digest not in held]
        # The shortest first, so that none becomes a patch of what is made from it.
        loose = sorted(
            (c for digest, c in family.items() if digest in held and len(c) > 1 and c[-2].digest not in held),
            key=lambda chain: (len(chain), chain),
        )
        size = family[root][0].size
        budget = sum(chain[-1].size for chain in dead + loose) - _MIN_GAIN * size
        if loose and budget > (0 if root in held else size):
            items = _rewritten(blobs, family, loose, held)
            if items and sum(len(item.data) for item in items) < budget:
                yield Move(items, {digest: rows[digest] for digest in family})


def _rewritten(
    blobs: Blobs, family: Mapping[bytes, Chain], loose: list[Chain], held: Collection[bytes]
) -> list[Stored]:
    """Return nothing if any is damaged. No chain grows longer."""

    @functools.lru_cache(4)
    def read(digest: bytes) -> memoryview | None:
        return next(verified_chunks(blobs, [family[digest]]))[1]

    items: list[Stored] = []
    lengths = {digest: len(chain) for digest, chain in family.items()}
    for chain in loose:
        digest = chain[-1].digest
        if (data := read(digest)) is None or (old := read_pieces(blobs, chain[-1:])[chain[-1]]) is None:
            return []
        row_bytes = patches.HEADER.unpack_from(old, SUM_BYTES)[0]
        ancestors = [piece.digest for piece in chain[:-1] if piece.digest in held]
        forms = [pack_format.plain(digest, data)]
        for base in {*ancestors[-1:], *(item.digest for item in items[:1] + items[-1:])}:
            before = read(base) if lengths[base] < len(chain) else None
            if before is not None and (patch := patches.make_patch(before, data, row_bytes)):
                forms.append(pack_format.patched(digest, patch, len(data), base))
        items.append(best := min(forms, key=lambda form: len(form.data)))
        lengths[digest] = lengths[best.base] + 1 if best.base else 1
    return items
