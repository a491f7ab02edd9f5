"""The catalog's queries on chunks and uploads. Each runs in its caller's transaction."""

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
    # What it counts for in `new_size`.
    new_size: int


class Row(NamedTuple):
    """Of the table of chunks. Its fields are far quicker to get at than those of SQLAlchemy's rows."""

    digest: bytes
    pack: str
    offset: int
    size: int
    damaged: bool
    base: bytes | None
    patch_size: int | None
    sketch: bytes | None


# By digest.
Rows = Mapping[bytes, Row]
# Far beyond what is written, so only a damaged catalog has a longer chain.
_MAX_CHAIN = 64


_WANTED = chunks.c.digest.in_(sa.bindparam("digests", expanding=True))
_ROWS = sa.select(*chunks.c[*Row._fields]).where(_WANTED)
_INTACT = sa.select(chunks.c.digest).where(_WANTED, ~chunks.c.damaged)
_HOLDERS = (
    _INTACT.add_columns(uses.c.model).join(uses),
    _INTACT.add_columns(uploads.c.model).join_from(chunks, leases).join(uploads),
)


def _for_digests(connection: sa.Connection, query: sa.Select[Any], digests: Sequence[bytes]) -> list[Any]:
    return [
        row for batch in in_batches(digests) for row in connection.execute(query, {"digests": batch}).all()
    ]


def rows_of(connection: sa.Connection, digests: Iterable[bytes]) -> dict[bytes, Row]:
    """Return the rows of those chunks that are stored, and of all that they are patches of."""
    rows: dict[bytes, Row] = {}
    wanted = set(digests)
    while wanted:
        found = list(map(Row._make, _for_digests(connection, _ROWS, list(wanted))))
        rows.update((row.digest, row) for row in found)
        wanted = {row.base for row in found if row.base is not None} - rows.keys()
    return rows


def chain_in(rows: Rows, digest: bytes) -> Chain:
    """Where a link is broken, it begins with a piece that lies nowhere, and so reads as damaged."""
    row = rows[digest]
    chain = [piece_in(row.pack, row)]
    while row.base is not None:
        if row.base not in rows or len(chain) > _MAX_CHAIN or not isinstance(row.patch_size, int):
            return (Piece(row.pack, -1, 0, digest, digest),)
        row = rows[row.base]
        chain.append(piece_in(row.pack, row))
    return tuple(reversed(chain))


def locate(connection: sa.Connection, digests: Collection[bytes]) -> dict[bytes, Chain]:
    rows = rows_of(connection, digests)
    return {digest: chain_in(rows, digest) for digest in digests if digest in rows}


def with_bases(digests: Iterable[bytes], base_of: Mapping[bytes, bytes]) -> set[bytes]:
    needed = level = set(digests)
    while level := {base_of[digest] for digest in level & base_of.keys()} - needed:
        needed |= level
    return needed


def bases_by_patch(connection: sa.Connection) -> dict[bytes, bytes]:
    query = sa.select(chunks.c.digest, chunks.c.base).where(chunks.c.base.is_not(None))
    return {row.digest: row.base for row in connection.execute(query)}


def mark(connection: sa.Connection, pieces: Collection[Piece], *, damaged: bool) -> None:
    """Naming the pack spares a chunk that was healed or moved meanwhile."""
    still_there = chunks.c.digest == sa.bindparam("marked"), chunks.c.pack == sa.bindparam("place")
    if rows := [{"marked": piece.digest, "place": piece.pack} for piece in pieces]:
        connection.execute(sa.update(chunks).where(*still_there).values(damaged=damaged), rows)


def begin_upload(connection: sa.Connection, model: str, draft: str | None = None) -> str:
    upload = secrets.token_hex(16)
    connection.execute(sa.insert(uploads).values(id=upload, model=model, draft=draft, edits=0, touched=now()))
    return upload


def require_upload(connection: sa.Connection, model: str, upload: str) -> None:
    if connection.scalar(sa.select(uploads.c.model).filter_by(id=upload)) != model:
        raise UploadClosedError(f"No open upload {upload!r:.80} for the model {model!r}. Push again.")


def touch_upload(connection: sa.Connection, model: str | None, upload: str, *, is_edit: bool = False) -> None:
    """Note that an upload is alive. Given its model, raise if it is not."""
    if model is not None:
        require_upload(connection, model, upload)
    changes = {"touched": now(), "edits": uploads.c.edits + int(is_edit)}
    connection.execute(sa.update(uploads).filter_by(id=upload).values(changes))


def find_present(connection: sa.Connection, digests: Sequence[bytes], visible: str) -> set[bytes]:
    """Knowing a digest must not give its bytes to someone who can read no model that holds them."""
    if visible == EVERY_MODEL:
        return {row.digest for row in _for_digests(connection, _INTACT, digests)}
    holders = (row for query in _HOLDERS for row in _for_digests(connection, query, digests))
    return {digest for digest, model in holders if matches(model, visible)}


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
    """Return the patches that cannot be used, since a base has gone or a damaged copy awaits healing."""
    upsert(connection, packs, [{"key": pack, "size": size}])
    linked = [digest for at in placements if at.base for digest in (at.digest, at.base)]
    known = {row.digest: row for row in _for_digests(connection, _ROWS, linked)}

    def is_usable(at: Placement) -> bool:
        needed = known.get(at.digest) or known.get(at.base)
        return at.base is None or (needed is not None and not needed.damaged)

    usable = list(filter(is_usable, placements))
    # The newest plain copy wins, which heals damage. A patch replaces nothing, so none forms a cycle.
    rows = [
        {**at._asdict(), "pack": pack, "damaged": False, "sketch": sketches.get(at.digest)}
        for at in usable
        if at.base is None or at.digest not in known
    ]
    upsert(connection, chunks, rows, "pack", "offset", "size", "damaged", "base", "patch_size", "sketch")
    rows = [
        {"upload": upload, "digest": at.digest, "sent": True, "patch_size": patch_sizes.get(at.digest)}
        for at in usable
    ]
    upsert(connection, leases, rows, "sent", "patch_size")
    return [at.digest for at in placements if not is_usable(at)]


def intact_leases(
    connection: sa.Connection, upload: str, among: Sequence[bytes] | None = None
) -> dict[bytes, Lease]:
    query = sa.select(leases.c.digest, chunks.c.size, leases.c.sent, leases.c.patch_size)
    query = query.join_from(leases, chunks).where(leases.c.upload == upload, ~chunks.c.damaged)
    rows = (
        connection.execute(query) if among is None else _for_digests(connection, query.where(_WANTED), among)
    )
    return {digest: Lease(size, (patch or size) if sent else 0) for digest, size, sent, patch in rows}


def add_uses(connection: sa.Connection, model: str, number: int, used: Iterable[bytes]) -> None:
    upsert(
        connection,
        uses,
        [{"digest": digest, "model": model, "last_number": number} for digest in used],
        "last_number",
    )


def end_upload(connection: sa.Connection, upload: str) -> None:
    for table in (leases, draft_parts):
        connection.execute(sa.delete(table).filter_by(upload=upload))
    connection.execute(sa.delete(uploads).filter_by(id=upload))
