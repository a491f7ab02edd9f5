"""The tables that hold the journal's state, and the queries on the history and on the copy of the journal.

This module does not know what an event does. It moves rows between the tables and a `JournalState`:

- A write loads the rows that its record names, adds the record to that state, and stores what has changed.
- A rebuild replays the whole journal, and stores all the rows.
- An audit loads all the rows, and compares them with those of a replay.
"""

import json
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import sqlalchemy as sa

from weightsvc._base.errors import CorruptionError
from weightsvc._registry.backend import HistoryEvent
from weightsvc._store import journal
from weightsvc._store.catalog import chunk_catalog
from weightsvc._store.catalog.database import RECOVER_ADVICE, as_time, in_batches, insert, upsert
from weightsvc._store.catalog.schema import (
    chunks,
    deleted,
    history,
    models,
    packs,
    records,
    registry,
    tags,
    tokens,
    uploads,
    uses,
    versions,
)
from weightsvc._store.reducer import JournalState, VersionState

# The rows of some tables. A row is a tuple of its table's columns, of which the primary key comes first.
Rows = dict[sa.Table, set[tuple[Any, ...]]]

# The tables that follow from the journal. Each comes after those that it refers to.
TABLES = (models, versions, deleted, tags, history, records)


class ManifestContents(NamedTuple):
    """What the catalog keeps of a manifest."""

    metadata: Mapping[str, Any]
    digests: Collection[bytes]


def apply(
    connection: sa.Connection, record: journal.Record, line: bytes, by_digest: Mapping[str, ManifestContents]
) -> None:
    """Make the changes of the record that follows the head. `by_digest` has the manifests that it saves."""
    state = _load_for(connection, record)
    before = rows_of(state)
    known = set(state.versions)
    state.add(line)
    if state.displaced:
        raise CorruptionError(f"The catalog is damaged: it would give a number out twice. {RECOVER_ADVICE}")
    new = [version for key, version in state.versions.items() if key not in known]
    store(connection, state, before)
    for version in new:
        contents = by_digest[version.digest]
        chunk_catalog.add_uses(connection, version.model, version.number, contents.digests)
        _share_manifest(connection, version, contents)
    for batch in in_batches(list(state.swept)):
        connection.execute(sa.delete(packs).where(packs.c.key.in_(batch)))


def _share_manifest(connection: sa.Connection, new: VersionState, contents: ManifestContents) -> None:
    """Give every version with the digest of a new one its copy of the manifest, which heals a damaged one."""
    from_manifest = {"manifest": new.manifest, "metadata": json.dumps(contents.metadata)}
    # If a rebuild could not read the manifest, it has entered the manifest's digest in place of the chunks.
    stand_ins = sa.select(uses.c.model).filter_by(digest=bytes.fromhex(new.digest))
    lacking_uses = connection.scalars(stand_ins).all()
    for table in (versions, deleted):
        connection.execute(sa.update(table).filter_by(digest=new.digest).values(from_manifest))
        for model in lacking_uses:
            if connection.scalar(sa.select(table.c.number).filter_by(model=model, digest=new.digest)):
                last_number = connection.scalars(sa.select(models.c.last_number).filter_by(name=model)).one()
                chunk_catalog.add_uses(connection, model, last_number, contents.digests)


def _load_for(connection: sa.Connection, record: journal.Record) -> JournalState:
    """Return the catalog's state before a record, with only the models, versions and tags that it names."""
    numbers: dict[str, set[int]] = defaultdict(set)
    state = JournalState()
    state.position, state.head = record.number - 1, record.previous
    for event in record.events:
        if isinstance(event, journal.VersionEvent):
            numbers[event.model].add(event.version)
        elif isinstance(event, journal.Tagged):
            if event.version:
                numbers[event.model].add(event.version)
            query = sa.select(tags.c.number).filter_by(model=event.model, name=event.tag)
            if number := connection.scalar(query):
                state.tags[event.model, event.tag] = number
                numbers[event.model].add(number)
    for model, its_numbers in numbers.items():
        last_number = connection.scalar(sa.select(models.c.last_number).filter_by(name=model))
        if last_number is not None:
            state.last_numbers[model] = last_number
        for table in (versions, deleted):
            for batch in in_batches(list(its_numbers)):
                query = sa.select(table).where(table.c.model == model, table.c.number.in_(batch))
                for row in connection.execute(query):
                    state.versions[model, row.number] = VersionState(**row._asdict())
    return state


def rows_of(state: JournalState) -> Rows:
    """Return the rows that stand for a state."""
    rows: Rows = {
        models: set(state.last_numbers.items()),
        versions: set(),
        deleted: set(),
        tags: {(model, tag, number) for (model, tag), number in state.live_tags().items()},
        history: set(state.history),
        records: {(number, line, state.requests.get(number)) for number, line in state.lines.items()},
    }
    row_in = {table: attrgetter(*table.c.keys()) for table in (versions, deleted)}
    for version in state.versions.values():
        table = deleted if version.deletion else versions
        rows[table].add(row_in[table](version))
    return rows


def store(connection: sa.Connection, state: JournalState, before: Rows) -> None:
    """Write the rows in which a state differs from the rows `before`, and make its last record the head."""
    after = rows_of(state)
    for table in TABLES:
        existing = before.get(table, set())
        _write_rows(connection, table, after[table] - existing, may_exist=bool(existing))
    for table in reversed(TABLES):
        if before.get(table):
            _delete_rows(connection, table, before[table], but_for=after[table])
    connection.execute(sa.update(registry), {"position": state.position, "head": state.head})

    # Tokens and uploads exist in the catalog alone. The journal only says when they end.
    if state.is_closed:
        connection.execute(sa.update(registry).values(closed=True))
    for batch in in_batches(list(state.revoked_tokens)):
        connection.execute(sa.update(tokens).where(tokens.c.id.in_(batch)).values(revoked=True))
    for batch in in_batches(list(state.ended_uploads)):
        for upload in connection.scalars(sa.select(uploads.c.id).where(uploads.c.id.in_(batch))).all():
            chunk_catalog.end_upload(connection, upload)


def _write_rows(
    connection: sa.Connection, table: sa.Table, rows: Collection[tuple[Any, ...]], *, may_exist: bool
) -> None:
    names = table.c.keys()
    # In the order of their keys, the database takes many rows far quicker.
    for batch in in_batches(sorted(rows)):
        values = [dict(zip(names, row, strict=True)) for row in batch]
        if may_exist:
            upsert(connection, table, values, *names[len(table.primary_key) :])
        else:
            insert(connection, table, values)


def _delete_rows(
    connection: sa.Connection,
    table: sa.Table,
    rows: Collection[tuple[Any, ...]],
    but_for: Collection[tuple[Any, ...]],
) -> None:
    """Delete those of the rows whose key no row in `but_for` has."""
    names = table.primary_key.columns.keys()
    keys = {row[: len(names)] for row in rows} - {row[: len(names)] for row in but_for}
    if keys:
        by_key = sa.delete(table).filter_by(**{name: sa.bindparam(name) for name in names})
        connection.execute(by_key, [dict(zip(names, key, strict=True)) for key in keys])


def clear(connection: sa.Connection) -> None:
    """Empty the tables that follow from the journal, and the uses of chunks, which refer to them."""
    for table in (uses, *reversed(TABLES)):
        connection.execute(sa.delete(table))


def list_history(
    connection: sa.Connection, model: str, tag: str | None, before: int, limit: int | None
) -> dict[int, HistoryEvent]:
    """Return a model's events by position, newest first. Unless `before` is 0, only earlier ones count.

    The oldest has the position 1. Unlike an event's id, its position tells nothing of other models' changes.
    """
    position = sa.func.row_number().over(order_by=history.c.id).label("position")
    of_model = sa.select(history, position).filter_by(model=model)
    if tag:
        of_model = of_model.filter_by(tag=tag)
    events = of_model.subquery()
    query = sa.select(events).order_by(events.c.position.desc()).limit(limit)
    if before:
        query = query.where(events.c.position < before)
    return {
        row.position: HistoryEvent(
            as_time(row.time), row.actor, row.action, row.version, row.tag, row.previous, row.is_rollback
        )
        for row in connection.execute(query)
    }


def next_number(connection: sa.Connection, model: str) -> int:
    """Return the number of a model's next version.

    It follows the larger of the model's counter and its last save, so one damaged row cannot reuse a number.
    """
    counter = connection.scalar(sa.select(models.c.last_number).filter_by(name=model))
    saves = sa.select(history.c.version).filter_by(model=model, action="save")
    last_saved = connection.scalar(saves.order_by(history.c.id.desc()).limit(1))
    return 1 + max(int(counter or 0), int(last_saved or 0))


def keys_in_use(connection: sa.Connection, keys: Sequence[str]) -> set[str]:
    """Return those of the blobs that hold a chunk or a version's manifest. No record may sweep them."""
    in_use: set[str] = set()
    for column in (chunks.c.pack, versions.c.manifest, deleted.c.manifest):
        in_use.update(connection.scalars(sa.select(column).where(column.in_(keys)).distinct()))
    return in_use


def lines_after(connection: sa.Connection, position: int) -> list[bytes]:
    """Return the catalog's copies of the lines after record `position`, in their order."""
    query = sa.select(records.c.line).where(records.c.number > position).order_by(records.c.number)
    return list(connection.scalars(query))


def record_for(connection: sa.Connection, request: str | None) -> journal.Record | None:
    """Return the record that an earlier attempt of this request has made, if there is one."""
    if not request:
        return None
    return journal.record_in(connection.scalar(sa.select(records.c.line).filter_by(request=request)))
