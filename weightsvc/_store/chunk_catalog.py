"""The catalog's queries on chunks and uploads. Each runs in its caller's transaction."""

import secrets
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import sqlalchemy as sa

from weightsvc._core.errors import NotFoundError
from weightsvc._store.database import in_batches, now, upsert
from weightsvc._store.packs import Placement
from weightsvc._store.schema import chunks, leases, packs, uploads, uses


class Location(NamedTuple):
    pack: str
    offset: int
    size: int


class Lease(NamedTuple):
    size: int
    sent: bool


_WANTED = chunks.c.digest.in_(sa.bindparam("digests", expanding=True))
_LOCATE = sa.select(chunks.c.digest, chunks.c.pack, chunks.c.offset, chunks.c.size).where(_WANTED)
_INTACT = sa.select(chunks.c.digest).where(_WANTED, ~chunks.c.damaged)


def locate(connection: sa.Connection, digests: Sequence[bytes]) -> dict[bytes, Location]:
    return {
        digest: Location(pack, offset, size)
        for batch in in_batches(digests)
        for digest, pack, offset, size in connection.execute(_LOCATE, {"digests": batch}).all()
    }


def mark_damaged(connection: sa.Connection, digests: Sequence[bytes], pack: str) -> None:
    """Naming the pack spares a chunk that has been healed meanwhile."""
    for batch in in_batches(digests):
        still_there = sa.update(chunks).where(chunks.c.digest.in_(batch), chunks.c.pack == pack)
        connection.execute(still_there.values(damaged=True))


def begin_upload(connection: sa.Connection, model: str) -> str:
    upload = secrets.token_hex(16)
    connection.execute(sa.insert(uploads), {"id": upload, "model": model, "touched": now()})
    return upload


def touch_upload(connection: sa.Connection, model: str, upload: str) -> None:
    """Note that an upload is alive, or raise if it is not."""
    this_upload = sa.update(uploads).where(uploads.c.id == upload, uploads.c.model == model)
    if not connection.execute(this_upload.values(touched=now())).rowcount:
        raise NotFoundError(f"No open upload {upload!r:.80} for the model {model!r}. Push again.")


def lease_present(connection: sa.Connection, upload: str, digests: Sequence[bytes]) -> set[bytes]:
    """Lease those of the chunks that are stored and intact, and return their digests."""
    present = {
        digest for batch in in_batches(digests) for digest in connection.scalars(_INTACT, {"digests": batch})
    }
    if present:
        rows = [{"upload": upload, "digest": digest, "sent": False} for digest in present]
        connection.execute(upsert(leases), rows)
    return present


def add_pack(
    connection: sa.Connection, upload: str, pack: str, size: int, placements: Collection[Placement]
) -> None:
    connection.execute(sa.insert(packs), {"key": pack, "size": size})
    if placements:
        # The newest copy wins, which is what heals a damaged chunk.
        rows = [{**placement._asdict(), "pack": pack, "damaged": False} for placement in placements]
        connection.execute(upsert(chunks, "pack", "offset", "damaged"), rows)
        rows = [{"upload": upload, "digest": placement.digest, "sent": True} for placement in placements]
        connection.execute(upsert(leases, "sent"), rows)


def intact_leases(connection: sa.Connection, upload: str) -> dict[bytes, Lease]:
    query = sa.select(leases.c.digest, chunks.c.size, leases.c.sent).join_from(leases, chunks)
    rows = connection.execute(query.where(leases.c.upload == upload, ~chunks.c.damaged))
    return {digest: Lease(size, sent) for digest, size, sent in rows}


def end_upload(
    connection: sa.Connection, upload: str, model: str, number: int, used: Iterable[bytes]
) -> None:
    """Hand an upload's chunks over to the version that it became."""
    if rows := [{"digest": digest, "model": model, "last_number": number} for digest in used]:
        connection.execute(upsert(uses, "last_number"), rows)
    connection.execute(sa.delete(leases).where(leases.c.upload == upload))
    connection.execute(sa.delete(uploads).where(uploads.c.id == upload))
