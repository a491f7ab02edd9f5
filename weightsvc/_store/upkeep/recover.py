"""Rebuilding a catalog that is lost, stale or damaged."""

import contextlib
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import sqlalchemy as sa

from weightsvc._base.errors import CorruptionError, FormatError, NotFoundError
from weightsvc._registry.access import ROLES, Actor
from weightsvc._store import journal as events
from weightsvc._store import journal as lines
from weightsvc._store import layout
from weightsvc._store.blobs import Blobs
from weightsvc._store.catalog import format_1, journal_catalog, schema, tokens
from weightsvc._store.catalog.database import Database, now, upsert
from weightsvc._store.indexing import rebuild, replayed, upgrade
from weightsvc._store.journal import State
from weightsvc._store.persistence import Persistence
from weightsvc._store.upkeep.audit import StrayManifest, read_strays, stray_keys

# What damaged rows give, in the database or once Python uses them.
_DAMAGE = (CorruptionError, FormatError, sa.exc.SQLAlchemyError, TypeError, ValueError)


@dataclass(frozen=True)
class Stray:
    digest: str
    variables: list[str]
    metadata: dict[str, Any]


@dataclass(frozen=True)
class Recovered:
    models: int
    versions: int
    tags: int
    # The numbers of the records of which no intact copy was found.
    lost_records: list[int]
    # Manifests that no record explains, and the versions that were made of them.
    strays: list[Stray]
    adopted: list[str]
    is_closed: bool
    tokens: int
    # Where the damaged catalog is kept.
    set_aside: str | None


@dataclass
class _Salvage:
    """What could still be read of a catalog that was set aside."""

    tokens: list[dict[str, Any]] = field(default_factory=list)
    lines: list[bytes] = field(default_factory=list)
    place: str | None = None


def recover(
    persistence: Persistence, by: Actor, *, adopt: str | None = None, discard: bool = False
) -> Recovered:
    """Strays become versions of the model `adopt`, or with `discard` are left to gc."""
    blobs, database = persistence.blobs, persistence.database
    try:
        marker = layout.read_marker(blobs)
    except CorruptionError:
        marker = None
    if not (marker or blobs.sizes(layout.MANIFESTS) or lines.numbers_in(blobs)):
        raise NotFoundError(f"There is nothing to recover: {blobs.label} holds no registry.")
    # A record of a newer release is refused here, before anything has been moved.
    lines.lines_at(blobs, max(lines.numbers_in(blobs), default=0))
    try:
        return _recover(blobs, database, marker, _Salvage(), by, adopt, discard)
    except _DAMAGE as error:
        salvage = _salvage(database, marker)
        if (place := database.set_aside()) is None:
            raise CorruptionError(
                f"Cannot rebuild the catalog {database.label} in place. Run this with an empty database. "
                f"{error}"
            ) from error
    salvage.place = place
    return _recover(blobs, database, marker, salvage, by, adopt, discard)


def _recover(
    blobs: Blobs,
    database: Database,
    marker: layout.Marker | None,
    salvage: _Salvage,
    by: Actor,
    adopt: str | None,
    discard: bool,
) -> Recovered:
    database.create()
    with database.writing() as connection:
        _prepare(blobs, database, connection, marker, salvage)
        identity = str(connection.scalar(sa.select(schema.registry.c.id)))
    layout.write_marker(blobs, layout.Marker(layout.STORE_FORMAT, identity))
    with database.writing() as connection:
        database.take_time(connection)
        listed, numbers = blobs.sizes(layout.MANIFESTS), lines.numbers_in(blobs)
        known = _merged(
            lines.read_all(blobs, numbers), salvage.lines + journal_catalog.lines_after(connection, 0)
        )
        state = rebuild(blobs, connection, ordered := [line for _, line in sorted(known.items())])
        last = max([state.position, *numbers])
        lost = [] if state.is_whole and last == state.position else _lost_among(known, last)
        keys = stray_keys(connection, state, listed)
        strays = list({stray.digest: stray for stray in read_strays(blobs, keys)}.values())
        changes: list[Any] = [events.Resumed(state.seal)]
        # Without a whole journal, nobody knows that it never had a token, or which were revoked.
        if tokens.were_ever_made(connection) or lost:
            changes.append(events.Closed())
        if lost:
            changes += [
                events.Revoked(token.id) for token in tokens.list_all(connection) if not token.revoked
            ]
        adopted = _adopting(strays, adopt, state) if adopt else []
        if adopt or discard:
            changes += [*adopted, events.Abandoned(tuple(str(layout.upload_of(key)) for key in keys))]
        line = lines.line_of(events.Record(last + 1, state.head, now(), tuple(changes), by.name))
        if adopted:
            rebuild(blobs, connection, [*ordered, line])
        else:
            journal_catalog.apply(connection, state.add(line), line, {})  # type: ignore[arg-type]
        # With all the others, which heals any that only the catalog had.
        lines.write_whole(blobs, known | {last + 1: line})
        is_closed, count = tokens.were_ever_made(connection), len(tokens.list_all(connection))
    state = replayed([*ordered, line]) if adopted else state
    return Recovered(
        models=len({model for model, _ in state.live()}),
        versions=len(state.live()),
        tags=len(state.live_tags()),
        lost_records=lost,
        strays=[Stray(s.digest, list(s.manifest.lookup.listed), dict(s.manifest.metadata)) for s in strays],
        adopted=[f"{saved.model}:{saved.version}" for saved in adopted],
        is_closed=is_closed,
        tokens=count,
        set_aside=salvage.place,
    )


def _prepare(
    blobs: Blobs,
    database: Database,
    connection: sa.Connection,
    marker: layout.Marker | None,
    salvage: _Salvage,
) -> None:
    """Give the catalog today's tables."""
    if (revision := database.revision_in(connection)) is None:
        database.migrate(connection)
        if marker:
            connection.execute(sa.update(schema.registry).values(id=marker.id))
        upsert(connection, schema.tokens, salvage.tokens)
        # With no journal, it may have had a token. It is closed before a server can use these tables.
        if not (salvage.lines or lines.numbers_in(blobs)):
            connection.execute(sa.update(schema.registry).values(closed=True))
        return
    database.check_integrity(connection)
    if marker is None:
        layout.require_own_packs(blobs, database, connection)
    elif connection.scalar(sa.select(schema.registry.c.id)) != marker.id:
        raise layout.foreign(blobs, database)
    if revision == format_1.REVISION:
        upgrade(blobs, database, connection)
    # Damage to a column's name or default shows nowhere else.
    for table in schema.metadata.sorted_tables:
        connection.execute(sa.select(table).limit(1)).all()


def _lost_among(known: dict[int, bytes], last: int) -> list[int]:
    """A record is lost too where one of another history has taken its place."""
    records = filter(None, map(lines.record_in, known.values()))
    expected = {record.number - 1: record.previous for record in records}
    return [
        number
        for number in range(1, last + 1)
        if number not in known or expected.get(number) not in (None, lines.hash_in(known[number]))
    ]


def _merged(stored: dict[int, bytes], copies: Sequence[bytes]) -> dict[int, bytes]:
    """Add the catalog's copies of records that the storage lacks, unless they are of another history."""
    for line in copies:
        if (record := lines.record_in(line)) and record.number not in stored:
            before = stored.get(record.number - 1)
            if before and record.previous != lines.hash_in(before):
                break
            stored[record.number] = line
    return stored


def _adopting(strays: Sequence[StrayManifest], model: str, state: State) -> list[events.Saved]:
    return [
        events.Saved(
            *(model, number, stray.digest, secrets.token_hex(16), stray.key, now()),
            variables=len(stray.manifest.lookup.listed),
            size=sum(size or 0 for _, _, size in stray.manifest.chunk_sizes()),
            new_size=0,
        )
        for number, stray in enumerate(strays, state.numbers.get(model, 0) + 1)
    ]


def _salvage(database: Database, marker: layout.Marker | None) -> _Salvage:
    """Nothing is taken from another registry's catalog, whose tokens must not open this one."""
    found = _Salvage()
    with contextlib.suppress(*_DAMAGE), database.reading() as connection:
        is_of_format_1 = sa.inspect(connection).has_table("tokens")
        if marker is None or connection.scalar(sa.select(schema.registry.c.id)) != marker.id:
            return found
        if is_of_format_1:
            format_1.read_as_today(connection)
        with contextlib.suppress(*_DAMAGE):
            found.tokens = [
                row._asdict() for row in connection.execute(sa.select(schema.tokens)) if _is_token(row)
            ]
        if not is_of_format_1:
            found.lines = journal_catalog.lines_after(connection, 0)
        elif marker.format == 1:
            found.lines = [
                lines.line_of(events.Record(1, "", now(), tuple(format_1.first_events(connection))))
            ]
    return found


def _is_token(row: sa.Row[Any]) -> bool:
    texts = all(isinstance(text, str) for text in (row.id, row.name, row.models))
    return texts and row.role in ROLES and isinstance(row.hash, bytes) and isinstance(row.created, int)
