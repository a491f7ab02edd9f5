"""`weightsvc recover`: rebuilding a catalog that is lost, stale or damaged.

It first tries to rebuild the catalog in place. If the database is too damaged for that, it salvages the
tokens and the copy of the journal, sets the database aside, and rebuilds into a new one.

Unlike the automatic rebuild in `follower`, it accepts a journal that has lost records. It says so in a last
record, whose `Resumed` event makes the journal count as unbroken again.
"""

import contextlib
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import sqlalchemy as sa

from weightsvc._base.errors import CorruptionError, FormatError, NotFoundError
from weightsvc._registry.access import ROLES, Actor
from weightsvc._store import journal, layout
from weightsvc._store.blobs import Blobs
from weightsvc._store.catalog import format_1, journal_catalog, schema, tokens
from weightsvc._store.catalog.database import Database, now, upsert
from weightsvc._store.follower import upgrade_from_format_1
from weightsvc._store.journal import JournalState
from weightsvc._store.persistence import Persistence
from weightsvc._store.rebuilding import rebuild
from weightsvc._store.upkeep.audit import UnexplainedManifest, read_unexplained, unexplained_keys

# The errors that damaged rows cause, in the database or once Python uses their values.
_DAMAGE = (CorruptionError, FormatError, sa.exc.SQLAlchemyError, TypeError, ValueError)


@dataclass(frozen=True)
class ManifestSummary:
    """What a user is shown of a manifest that no record explains."""

    digest: str
    variables: list[str]
    metadata: dict[str, Any]


@dataclass(frozen=True)
class Recovered:
    """The report of `recover`. Its fields are the keys that `--json` prints."""

    models: int
    versions: int
    tags: int
    # The numbers of the records of which no intact copy was found.
    lost_records: list[int]
    # Manifests that no record explains, and the versions that were made of them.
    strays: list[ManifestSummary]
    adopted: list[str]
    # Whether the registry's server asks for a token, and how many tokens there are.
    is_closed: bool
    tokens: int
    # Where the damaged catalog is kept, if it was set aside.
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
    """Rebuild the catalog from the blobs, and report what it now holds.

    Each manifest that no record explains becomes a version of the model `adopt`, or with `discard` is left
    for gc to free. With neither, it is only reported.
    """
    blobs, database = persistence.blobs, persistence.database
    try:
        marker = layout.read_marker(blobs)
    except CorruptionError:
        marker = None
    if not (marker or layout.has_history(blobs)):
        raise NotFoundError(f"There is nothing to recover: {blobs.label} holds no registry.")
    # Decoding the last record refuses the journal of a newer release, before anything has been moved.
    journal.lines_at(blobs, journal.last_number(blobs))
    try:
        return _recover(blobs, database, marker, _Salvage(), by, adopt, discard)
    except _DAMAGE as error:
        salvage = _salvage(database, marker)
        salvage.place = database.set_aside()
        if salvage.place is None:
            raise CorruptionError(
                f"Cannot rebuild the catalog {database.label} in place. Run this with an empty database. "
                f"{error}"
            ) from error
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
    """Rebuild into `database` as it is. This raises one of `_DAMAGE` if the database is too damaged."""
    database.create()
    with database.writing() as connection:
        _prepare_tables(blobs, database, connection, marker, salvage)
        identity = str(connection.scalar(sa.select(schema.registry.c.id)))
    layout.write_marker(blobs, layout.Marker(layout.STORE_FORMAT, identity))
    with database.writing() as connection:
        database.lift_time_limit(connection)
        listed_manifests = blobs.sizes(layout.MANIFESTS)
        numbers = journal.numbers_in(blobs)
        stored = journal.read_all(blobs, numbers)
        lines = _with_copies(stored, salvage.lines + journal_catalog.lines_after(connection, 0))
        state = rebuild(blobs, connection, journal.in_order(lines))
        last = max([state.position, *numbers])
        is_complete = state.is_unbroken and state.position == last
        lost = [] if is_complete else _lost_among(lines, last)

        keys = unexplained_keys(connection, state, listed_manifests)
        unexplained = list({found.digest: found for found in read_unexplained(blobs, keys)}.values())
        adopted = _events_to_adopt(unexplained, adopt, state) if adopt else []
        events: list[journal.AnyEvent] = [journal.Resumed(state.seal)]
        events += _events_for_tokens(connection, has_lost_records=bool(lost))
        events += adopted
        if adopt or discard:
            # This explains the manifests, so gc may free those that no version has.
            events.append(journal.Abandoned(tuple(str(layout.upload_of(key)) for key in keys)))

        record = journal.Record(last + 1, state.head, now(), tuple(events), by.name)
        line = lines[record.number] = journal.line_of(record)
        if adopted:
            # The catalog does not know the chunks of the adopted versions yet.
            state = rebuild(blobs, connection, journal.in_order(lines))
        else:
            state.add(line)
            journal_catalog.apply(connection, record, line, {})
        # The new blob repeats every record, which heals any that only the catalog had.
        journal.write_all(blobs, lines)
        is_closed, token_count = tokens.were_ever_made(connection), len(tokens.list_all(connection))

    live = state.live_versions()
    return Recovered(
        models=len({model for model, _ in live}),
        versions=len(live),
        tags=len(state.live_tags()),
        lost_records=lost,
        strays=[_summary_of(found) for found in unexplained],
        adopted=[f"{saved.model}:{saved.version}" for saved in adopted],
        is_closed=is_closed,
        tokens=token_count,
        set_aside=salvage.place,
    )


def _prepare_tables(
    blobs: Blobs,
    database: Database,
    connection: sa.Connection,
    marker: layout.Marker | None,
    salvage: _Salvage,
) -> None:
    """Give the catalog the current tables. Raise if it is damaged, or is another registry's."""
    revision = database.revision_in(connection)
    if revision is None:
        database.migrate(connection)
        if marker:
            connection.execute(sa.update(schema.registry).values(id=marker.id))
        upsert(connection, schema.tokens, salvage.tokens)
        # With no journal, nobody knows whether the registry had a token. So it is closed at once, before a
        # server can use these tables.
        if not (salvage.lines or journal.numbers_in(blobs)):
            connection.execute(sa.update(schema.registry).values(closed=True))
        return
    database.check_integrity(connection)
    if marker is None:
        layout.require_own_packs(blobs, database, connection)
    elif connection.scalar(sa.select(schema.registry.c.id)) != marker.id:
        raise layout.foreign_catalog_error(blobs, database)
    if revision == format_1.REVISION:
        upgrade_from_format_1(blobs, database, connection)
    # Damage to a column's name or default shows only when the table is read.
    for table in schema.metadata.sorted_tables:
        connection.execute(sa.select(table).limit(1)).all()


def _lost_among(known: dict[int, bytes], last: int) -> list[int]:
    """Return the numbers up to `last` whose record is missing.

    A record counts as missing too where one of another history has taken its place.
    """
    # Each record says which hash the one before it must have.
    expected_hashes = {}
    for line in known.values():
        if record := journal.record_in(line):
            expected_hashes[record.number - 1] = record.previous

    def is_lost(number: int) -> bool:
        if number not in known:
            return True
        return number in expected_hashes and expected_hashes[number] != journal.hash_in(known[number])

    return [number for number in range(1, last + 1) if is_lost(number)]


def _with_copies(stored: dict[int, bytes], copies: Sequence[bytes]) -> dict[int, bytes]:
    """Fill the gaps in the stored lines from a catalog's copies, as long as those are of the same history."""
    lines = dict(stored)
    for line in copies:
        record = journal.record_in(line)
        if record is None or record.number in lines:
            continue
        before = lines.get(record.number - 1)
        if before and record.previous != journal.hash_in(before):
            break
        lines[record.number] = line
    return lines


def _events_for_tokens(connection: sa.Connection, *, has_lost_records: bool) -> list[journal.AnyEvent]:
    """Return the events that keep a closed registry closed.

    A lost record may have closed the registry or revoked any token, so after a loss every token is revoked.
    """
    events: list[journal.AnyEvent] = []
    if tokens.were_ever_made(connection) or has_lost_records:
        events.append(journal.Closed())
    if has_lost_records:
        events += [journal.Revoked(token.id) for token in tokens.list_all(connection) if not token.revoked]
    return events


def _events_to_adopt(
    unexplained: Sequence[UnexplainedManifest], model: str, state: JournalState
) -> list[journal.Saved]:
    """Return the events that make each manifest a new version of `model`."""
    first_number = state.last_numbers.get(model, 0) + 1
    return [
        journal.Saved(
            model=model,
            version=number,
            digest=digest,
            upload=secrets.token_hex(16),
            manifest=key,
            created=now(),
            variables=len(manifest.lookup.listed),
            size=sum(size or 0 for _, _, size in manifest.chunk_sizes()),
            new_size=0,
        )
        for number, (key, digest, manifest) in enumerate(unexplained, first_number)
    ]


def _summary_of(found: UnexplainedManifest) -> ManifestSummary:
    return ManifestSummary(found.digest, list(found.manifest.lookup.listed), dict(found.manifest.metadata))


def _salvage(database: Database, marker: layout.Marker | None) -> _Salvage:
    """Return the tokens and the records that can still be read from a damaged catalog.

    Nothing is taken from another registry's catalog, whose tokens must not open this one.
    """
    found = _Salvage()
    with contextlib.suppress(*_DAMAGE), database.reading() as connection:
        is_of_format_1 = sa.inspect(connection).has_table("tokens")
        if marker is None or connection.scalar(sa.select(schema.registry.c.id)) != marker.id:
            return found
        if is_of_format_1:
            format_1.read_as_format_2(connection)
        with contextlib.suppress(*_DAMAGE):
            rows = connection.execute(sa.select(schema.tokens))
            found.tokens = [row._asdict() for row in rows if _is_token(row)]
        if not is_of_format_1:
            found.lines = journal_catalog.lines_after(connection, 0)
        elif marker.format == 1:
            found.lines = [journal.line_of(format_1.first_record(connection))]
    return found


def _is_token(row: sa.Row[Any]) -> bool:
    """Return whether a row of a damaged catalog still has the types of a token."""
    has_texts = all(isinstance(text, str) for text in (row.id, row.name, row.models))
    return has_texts and row.role in ROLES and isinstance(row.hash, bytes) and isinstance(row.created, int)
