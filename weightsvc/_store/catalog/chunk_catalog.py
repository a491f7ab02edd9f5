"""The catalog's queries on chunks and uploads.

An upload is a push or a draft that is still open. It has a lease on each chunk that it sent or was told not
to send, and gc spares leased chunks. When the upload becomes a version, its model's uses of the chunks take
the place of the leases.
"""

import secrets
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from weightsvc._base.errors import UploadClosedError
from weightsvc._registry.access import EVERY_MODEL, matches
from weightsvc._store.catalog.database import in_batches, now, upsert
from weightsvc._store.catalog.schema import chunks, draft_parts, leases, packs, uploads, uses
from weightsvc._store.packs import Chain, Piece, Placement, piece_in


class Lease(NamedTuple):
    size: int
    # What the chunk adds to the version's `new_size`: nothing if it was stored already.
    new_size: int


class Row(NamedTuple):
    """A row of the table of chunks. Its fields are far quicker to access than those of SQLAlchemy's rows."""

    digest: bytes
    pack: str
    offset: int
    size: int
    damaged: bool
    base: bytes | None
    patch_size: int | None
    sketch: bytes | None


# Rows of the table of chunks, by digest.
Rows = Mapping[bytes, Row]
# No push makes a chain nearly this long. The limit ends a cycle in a damaged catalog.
_MAX_CHAIN = 64
# This bounds the memory that the parameters of one statement take.
_ROWS_PER_INSERT = 10_000


_WANTED = chunks.c.digest.in_(sa.bindparam("digests", expanding=True))
_ROWS = sa.select(*chunks.c[*Row._fields]).where(_WANTED)
_INTACT = sa.select(chunks.c.digest).where(_WANTED, ~chunks.c.damaged)
# The models that use each chunk, and those that have it leased.
_WITH_MODELS = (
    _INTACT.add_columns(uses.c.model).join(uses),
    _INTACT.add_columns(uploads.c.model).join_from(chunks, leases).join(uploads),
)


def _for_digests(connection: sa.Connection, query: sa.Select[Any], digests: Sequence[bytes]) -> list[Any]:
    """Run a query that has the parameter `digests` on any number of digests."""
    rows: list[Any] = []
    # In the order of the index, neighbours share its pages.
    for batch in in_batches(sorted(digests)):
        rows += connection.execute(query, {"digests": batch}).all()
    return rows


def rows_of(connection: sa.Connection, digests: Iterable[bytes]) -> dict[bytes, Row]:
    """Return the rows of those chunks that are stored, and of their bases, and so on down each chain."""
    rows: dict[bytes, Row] = {}
    wanted = set(digests)
    while wanted:
        found = list(map(Row._make, _for_digests(connection, _ROWS, list(wanted))))
        rows.update((row.digest, row) for row in found)
        wanted = {row.base for row in found if row.base is not None} - rows.keys()
    return rows


def chain_in(rows: Rows, digest: bytes) -> Chain:
    """Return the pieces that make a chunk: a plain chunk, and then the patches to apply to it.

    If the rows are broken, the chain is one piece at the offset -1, which every read reports as damaged.
    """
    row = rows[digest]
    chain = [piece_in(row.pack, row)]
    while row.base is not None:
        if row.base not in rows or len(chain) > _MAX_CHAIN or not isinstance(row.patch_size, int):
            return (Piece(row.pack, -1, 0, digest, digest),)
        row = rows[row.base]
        chain.append(piece_in(row.pack, row))
    return tuple(reversed(chain))


def locate(connection: sa.Connection, digests: Collection[bytes]) -> dict[bytes, Chain]:
    """Return the chain of each of those chunks that are stored."""
    rows = rows_of(connection, digests)
    return {digest: chain_in(rows, digest) for digest in digests if digest in rows}


def with_bases(digests: Iterable[bytes], base_of: Mapping[bytes, bytes]) -> set[bytes]:
    """Return the chunks together with their bases, and so on down each chain."""
    needed: set[bytes] = set()
    level = set(digests)
    while level:
        needed |= level
        level = {base_of[digest] for digest in level & base_of.keys()} - needed
    return needed


def bases_by_patch(connection: sa.Connection) -> dict[bytes, bytes]:
    query = sa.select(chunks.c.digest, chunks.c.base).where(chunks.c.base.is_not(None))
    return {row.digest: row.base for row in connection.execute(query)}


def mark(connection: sa.Connection, pieces: Collection[Piece], *, damaged: bool) -> None:
    """Set the mark `damaged` of chunks, but not of one that has moved to another pack meanwhile."""
    still_there = chunks.c.digest == sa.bindparam("marked"), chunks.c.pack == sa.bindparam("place")
    if rows := [{"marked": piece.digest, "place": piece.pack} for piece in pieces]:
        connection.execute(sa.update(chunks).where(*still_there).values(damaged=damaged), rows)


def begin_upload(connection: sa.Connection, model: str, draft: str | None = None) -> str:
    upload = secrets.token_hex(16)
    connection.execute(sa.insert(uploads).values(id=upload, model=model, draft=draft, edits=0, touched=now()))
    return upload


def require_upload(connection: sa.Connection, model: str, upload: str) -> None:
    """Raise UploadClosedError unless this upload is open, and belongs to this model."""
    if connection.scalar(sa.select(uploads.c.model).filter_by(id=upload)) != model:
        raise UploadClosedError(f"No open upload {upload!r:.80} for the model {model!r}. Push again.")


def touch_upload(connection: sa.Connection, upload: str, *, is_edit: bool = False) -> None:
    """Note that an upload is active, so that gc does not abandon it. An edit changes a draft's parts."""
    changes = {"touched": now(), "edits": uploads.c.edits + int(is_edit)}
    connection.execute(sa.update(uploads).filter_by(id=upload).values(changes))


def find_present(connection: sa.Connection, digests: Sequence[bytes], visible: str) -> set[bytes]:
    """Return those chunks that are intact, and used or leased by a model that matches `visible`.

    Knowing a digest must not give its bytes to somebody who can read no model that has them.
    """
    if visible == EVERY_MODEL:
        return {row.digest for row in _for_digests(connection, _INTACT, digests)}
    present: set[bytes] = set()
    for query in _WITH_MODELS:
        found = _for_digests(connection, query, digests)
        present.update(digest for digest, model in found if matches(model, visible))
    return present


def lease(connection: sa.Connection, upload: str, digests: Sequence[bytes]) -> set[bytes]:
    """Lease those of the chunks that are still stored and intact, and return their digests."""
    present = find_present(connection, digests, EVERY_MODEL)
    upsert(connection, leases, [{"upload": upload, "digest": digest, "sent": False} for digest in present])
    return present


def add_pack(
    connection: sa.Connection,
    upload: str,
    pack: str,
    size: int,
    placements: Collection[Placement],
    sketches: Mapping[bytes, bytes],
    patch_sizes: Mapping[bytes, int],
) -> list[bytes]:
    """Enter a new pack and its chunks, and lease them to the upload.

    Return the digests of the patches that were not entered, and must be sent again as plain chunks.
    """
    upsert(connection, packs, [{"key": pack, "size": size}])
    # The patches' own chunks and their bases, any of which the catalog may have already.
    linked = [placement.digest for placement in placements if placement.base]
    linked += [placement.base for placement in placements if placement.base]
    known = {row.digest: Row._make(row) for row in _for_digests(connection, _ROWS, linked)}
    refused, chunk_rows, lease_rows = [], [], []
    for placement in placements:
        digest = placement.digest
        if not _is_usable(placement, known):
            refused.append(digest)
            continue
        # The newest plain copy wins, which heals damage. A patch replaces nothing, so none forms a cycle.
        if placement.base is None or digest not in known:
            chunk_rows.append(
                {**placement._asdict(), "pack": pack, "damaged": False, "sketch": sketches.get(digest)}
            )
        lease_rows.append(
            {"upload": upload, "digest": digest, "sent": True, "patch_size": patch_sizes.get(digest)}
        )
    upsert(
        connection, chunks, chunk_rows, "pack", "offset", "size", "damaged", "base", "patch_size", "sketch"
    )
    upsert(connection, leases, lease_rows, "sent", "patch_size")
    return refused


def _is_usable(placement: Placement, known: Rows) -> bool:
    """Return False for a patch whose base is gone or damaged, or whose chunk is stored and awaits healing."""
    if placement.base is None:
        return True
    if placement.digest in known:
        return not known[placement.digest].damaged
    return placement.base in known and not known[placement.base].damaged


def intact_leases(
    connection: sa.Connection, upload: str, among: Sequence[bytes] | None = None
) -> dict[bytes, Lease]:
    """Return an upload's leases on undamaged chunks, by digest: all of them, or those `among` some."""
    query = sa.select(leases.c.digest, chunks.c.size, leases.c.sent, leases.c.patch_size)
    query = query.join_from(leases, chunks).where(leases.c.upload == upload, ~chunks.c.damaged)
    if among is None:
        rows: Iterable[Any] = connection.execute(query)
    else:
        rows = _for_digests(connection, query.where(_WANTED), among)
    found = {}
    for digest, size, was_sent, patch_size in rows:
        stored_size = patch_size or size
        found[digest] = Lease(size, stored_size if was_sent else 0)
    return found


def add_uses(connection: sa.Connection, model: str, number: int, used: Iterable[bytes]) -> None:
    """Note that version `number` of a model uses these chunks."""
    # In the order of the index, each of its pages is written only once.
    for batch in in_batches(sorted(used), _ROWS_PER_INSERT):
        rows = [{"digest": digest, "model": model, "last_number": number} for digest in batch]
        upsert(connection, uses, rows, "last_number")


def end_upload(connection: sa.Connection, upload: str) -> None:
    for table in (leases, draft_parts):
        connection.execute(sa.delete(table).filter_by(upload=upload))
    connection.execute(sa.delete(uploads).filter_by(id=upload))
