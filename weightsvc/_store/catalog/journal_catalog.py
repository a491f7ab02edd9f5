"""Applying the journal's records to the catalog, and the queries on its copy of the journal.

`apply` does to the tables what `journal.JournalState` does in memory. `upkeep.audit` compares the two.
"""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec
import sqlalchemy as sa

from weightsvc._registry.backend import HistoryEvent
from weightsvc._store import journal
from weightsvc._store.catalog import chunk_catalog
from weightsvc._store.catalog.database import as_time, in_batches, insert, upsert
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
    versions,
)

# An id in the history is its record's number times this, plus the event's place in the record.
_EVENTS_PER_RECORD = 1 << 24
_ACTIONS = {journal.Saved: "save", journal.Deleted: "delete", journal.Undeleted: "undelete"}
# What is copied when a version is deleted or undeleted.
_SHARED_COLUMNS = [column.name for column in versions.c if column.name in deleted.c]


class ManifestContents(NamedTuple):
    """What the catalog keeps of a manifest."""

    metadata: Mapping[str, Any]
    digests: Collection[bytes]


def apply(
    connection: sa.Connection, record: journal.Record, line: bytes, by_digest: Mapping[str, ManifestContents]
) -> None:
    """Make the changes of a record, and `append` it. `by_digest` describes the manifests that it saves."""
    for event in record.events:
        if isinstance(event, journal.Saved):
            _add_version(connection, event, record.actor, by_digest[event.digest])
        elif isinstance(event, journal.VersionEvent):
            _move_version(connection, event, record.number)
        else:
            _apply_other(connection, event)
    append(connection, record, line)


def append(connection: sa.Connection, record: journal.Record, line: bytes) -> None:
    """Add a record to the history and to the copy of the journal, and make it the head."""
    insert(connection, history, history_rows(record))
    insert(connection, records, [record_row(record, line)])
    connection.execute(sa.update(registry), {"position": record.number, "head": journal.hash_in(line)})


def record_row(record: journal.Record, line: bytes) -> dict[str, Any]:
    return {"number": record.number, "line": line, "request": record.request}


def version_row(saved: journal.Saved, author: str | None, metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Return the columns that the tables of live and of deleted versions share."""
    return {
        "model": saved.model,
        "number": saved.version,
        "digest": saved.digest,
        "upload": saved.upload,
        "manifest": saved.manifest,
        "created": saved.created,
        "variables": saved.variables,
        "size": saved.size,
        "new_size": saved.new_size,
        "metadata": json.dumps(metadata),
        "author": author,
        "parents": json.dumps(saved.parents),
    }


def history_rows(record: journal.Record) -> list[dict[str, Any]]:
    """Return a row of the history for each save, deletion, undeletion and change of a tag in a record."""
    rows = []
    for place, event in enumerate(record.events):
        row = {"id": record.number * _EVENTS_PER_RECORD + place, "actor": record.actor, "time": record.time}
        if isinstance(event, journal.Tagged):
            row |= msgspec.structs.asdict(event)
            row["action"] = "tag" if event.version else "untag"
        elif isinstance(event, journal.Saved | journal.Deleted | journal.Undeleted):
            row |= {"model": event.model, "version": event.version, "action": _ACTIONS[type(event)]}
            row |= {"tag": None, "previous": None, "is_rollback": False}
        else:
            continue
        if isinstance(event, journal.Saved):
            # The first record of an upgraded store tells of versions that were saved long before it.
            row["time"] = event.created
        rows.append(row)
    return rows


def list_history(
    connection: sa.Connection, model: str, tag: str | None, before: int, limit: int | None
) -> dict[int, HistoryEvent]:
    """Return a model's events by their ids, newest first. Unless `before` is 0, only lower ids count."""
    query = sa.select(history).filter_by(model=model)
    if tag:
        query = query.filter_by(tag=tag)
    if before:
        query = query.where(history.c.id < before)
    return {
        row.id: HistoryEvent(
            as_time(row.time), row.actor, row.action, row.version, row.tag, row.previous, row.is_rollback
        )
        for row in connection.execute(query.order_by(history.c.id.desc()).limit(limit))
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


def _add_version(
    connection: sa.Connection, saved: journal.Saved, author: str | None, contents: ManifestContents
) -> None:
    upsert(connection, models, [{"name": saved.model, "last_number": saved.version}], "last_number")
    # The newest copy of a manifest wins, which is what heals a damaged one.
    for table in (versions, deleted):
        connection.execute(sa.update(table).filter_by(digest=saved.digest).values(manifest=saved.manifest))
    insert(connection, versions, [version_row(saved, author, contents.metadata) | {"draft": saved.draft}])
    chunk_catalog.add_uses(connection, saved.model, saved.version, contents.digests)
    chunk_catalog.end_upload(connection, saved.upload)


def _move_version(connection: sa.Connection, event: journal.VersionEvent, record: int) -> None:
    """Delete, undelete or purge a version. `record` is the number of the record that does so."""
    key = {"model": event.model, "number": event.version}

    def row_in(table: sa.Table) -> dict[str, Any]:
        return connection.execute(sa.select(*table.c[*_SHARED_COLUMNS]).filter_by(**key)).one()._asdict()

    match event:
        case journal.Deleted():
            insert(
                connection, deleted, [row_in(versions) | {"record": record, "tags": json.dumps(event.tags)}]
            )
            connection.execute(sa.delete(versions).filter_by(**key))
        case journal.Undeleted():
            insert(connection, versions, [row_in(deleted)])
            connection.execute(sa.delete(deleted).filter_by(**key))
        case journal.Purged():
            connection.execute(sa.delete(deleted).filter_by(**key))


def _apply_other(connection: sa.Connection, event: journal.Event) -> None:
    match event:
        case journal.Tagged(model, tag, None):
            connection.execute(sa.delete(tags).filter_by(model=model, name=tag))
        case journal.Tagged(model, tag, version):
            upsert(connection, tags, [{"model": model, "name": tag, "number": version}], "number")
        case journal.Abandoned(uploads):
            for upload in uploads:
                chunk_catalog.end_upload(connection, upload)
        case journal.Swept(keys):
            for batch in in_batches(keys):
                connection.execute(sa.delete(packs).where(packs.c.key.in_(batch)))
        case journal.Closed():
            connection.execute(sa.update(registry).values(closed=True))
        case journal.Revoked(token):
            connection.execute(sa.update(tokens).filter_by(id=token).values(revoked=True))
