"""Applying the journal's records to the catalog. Each function runs in its caller's transaction."""

import json
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import msgspec
import sqlalchemy as sa

from weightsvc._registry.backend import HistoryEvent
from weightsvc._store import journal as events
from weightsvc._store.catalog import chunk_catalog
from weightsvc._store.catalog.database import as_time, in_batches, insert, upsert
from weightsvc._store.catalog.schema import (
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
from weightsvc._store.journal import hash_in, record_in

_EVENTS_PER_RECORD = 1 << 24
_ACTIONS = {events.Saved: "save", events.Deleted: "delete", events.Undeleted: "undelete"}
_SHARED_COLUMNS = [column.name for column in versions.c if column.name in deleted.c]


class Contents(NamedTuple):
    """What the catalog keeps of a manifest."""

    metadata: Mapping[str, Any]
    digests: Collection[bytes]


def apply(
    connection: sa.Connection, record: events.Record, line: bytes, by_digest: Mapping[str, Contents]
) -> None:
    """`by_digest` describes the manifests that the record saves."""
    for event in record.events:
        if isinstance(event, events.Saved):
            _add_version(connection, event, record.actor, by_digest[event.digest])
        elif isinstance(event, events.VersionEvent):
            _move_version(connection, event, record.number)
        else:
            _apply_other(connection, event)
    note(connection, record, line)


def note(connection: sa.Connection, record: events.Record, line: bytes) -> None:
    """Keep a record whose changes have been made."""
    insert(connection, history, list(history_of(record)))
    insert(connection, records, [{"number": record.number, "line": line, "request": record.request}])
    connection.execute(sa.update(registry), {"position": record.number, "head": hash_in(line)})


def row_of(saved: events.Saved, author: str | None, metadata: Mapping[str, Any]) -> dict[str, Any]:
    names = ("model", "digest", "upload", "manifest", "created", "variables", "size", "new_size")
    texts = {"metadata": json.dumps(metadata), "parents": json.dumps(saved.parents)}
    return {"number": saved.version, "author": author, **texts, **{n: getattr(saved, n) for n in names}}


def history_of(record: events.Record) -> Iterator[dict[str, Any]]:
    for place, event in enumerate(record.events):
        row = {"id": record.number * _EVENTS_PER_RECORD + place, "actor": record.actor, "time": record.time}
        if isinstance(event, events.Tagged):
            yield row | msgspec.structs.asdict(event) | {"action": "tag" if event.version else "untag"}
        elif isinstance(event, events.VersionEvent) and type(event) in _ACTIONS:
            row |= {"model": event.model, "version": event.version, "action": _ACTIONS[type(event)]}
            # The first record tells of versions that were saved long before.
            row["time"] = getattr(event, "created", record.time)
            yield row | {"tag": None, "previous": None, "is_rollback": False}


def list_history(
    connection: sa.Connection, model: str, tag: str | None, before: int, limit: int | None
) -> dict[int, HistoryEvent]:
    """Return the events by their ids, newest first."""
    query = sa.select(history).filter_by(model=model, **({"tag": tag} if tag else {}))
    query = query.where(history.c.id < before) if before else query
    rows = connection.execute(query.order_by(history.c.id.desc()).limit(limit))
    return {id: HistoryEvent(as_time(time), *rest) for _, id, time, *rest in rows}


def next_number(connection: sa.Connection, model: str) -> int:
    """By two witnesses, so that damage to one does not give a number out again."""
    saves = sa.select(history.c.version).filter_by(model=model, action="save").order_by(history.c.id.desc())
    queries = sa.select(models.c.last_number).filter_by(name=model), saves.limit(1)
    return 1 + max(int(connection.scalar(query) or 0) for query in queries)


def lines_after(connection: sa.Connection, position: int) -> list[bytes]:
    query = sa.select(records.c.line).where(records.c.number > position).order_by(records.c.number)
    return list(connection.scalars(query))


def record_for(connection: sa.Connection, request: str | None) -> events.Record | None:
    """Return what an earlier attempt of a request has done."""
    return (
        record_in(connection.scalar(sa.select(records.c.line).filter_by(request=request)))
        if request
        else None
    )


def _add_version(
    connection: sa.Connection, saved: events.Saved, author: str | None, contents: Contents
) -> None:
    upsert(connection, models, [{"name": saved.model, "last_number": saved.version}], "last_number")
    # The newest copy of a manifest wins, which is what heals a damaged one.
    for table in (versions, deleted):
        connection.execute(sa.update(table).filter_by(digest=saved.digest).values(manifest=saved.manifest))
    insert(connection, versions, [row_of(saved, author, contents.metadata) | {"draft": saved.draft}])
    chunk_catalog.add_uses(connection, saved.model, saved.version, contents.digests)
    chunk_catalog.end_upload(connection, saved.upload)


def _move_version(connection: sa.Connection, event: events.VersionEvent, record: int) -> None:
    key = {"model": event.model, "number": event.version}
    source, target = (versions, deleted) if isinstance(event, events.Deleted) else (deleted, versions)
    if not isinstance(event, events.Purged):
        row = connection.execute(sa.select(*source.c[*_SHARED_COLUMNS]).filter_by(**key)).one()._asdict()
        if isinstance(event, events.Deleted):
            row |= {"record": record, "tags": json.dumps(event.tags)}
        insert(connection, target, [row])
    connection.execute(sa.delete(source).filter_by(**key))


def _apply_other(connection: sa.Connection, event: events.Event) -> None:
    match event:
        case events.Tagged(model, tag, None):
            connection.execute(sa.delete(tags).filter_by(model=model, name=tag))
        case events.Tagged(model, tag, version):
            upsert(connection, tags, [{"model": model, "name": tag, "number": version}], "number")
        case events.Abandoned(uploads):
            for upload in uploads:
                chunk_catalog.end_upload(connection, upload)
        case events.Swept(keys):
            for batch in in_batches(keys):
                connection.execute(sa.delete(packs).where(packs.c.key.in_(batch)))
        case events.Closed():
            connection.execute(sa.update(registry).values(closed=True))
        case events.Revoked(token):
            connection.execute(sa.update(tokens).filter_by(id=token).values(revoked=True))
