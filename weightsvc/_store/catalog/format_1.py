"""Catalogs of format 1, which have no journal.

Reading must not change a store, so such a catalog is read through `read_as_format_2`. The first write
upgrades it, and begins the journal with `first_record`.
"""

from typing import Any

import sqlalchemy as sa

from weightsvc._store import journal
from weightsvc._store.catalog.database import now
from weightsvc._store.catalog.schema import models, tags, tokens, versions

REVISION = "1"

# The tables of format 2, as queries on those of format 1. Unlike views, these need no write.
_TABLES = """WITH
versions_2 AS (SELECT *, CAST(NULL AS TEXT) AS author, CAST(NULL AS TEXT) AS parents FROM versions),
chunks AS (
  SELECT *, CAST(NULL AS BYTEA) AS base, CAST(NULL AS BIGINT) AS patch_size, CAST(NULL AS BYTEA) AS sketch
  FROM {schema}chunks),
tags_2 AS (SELECT * FROM tags),
tokens_2 AS (SELECT * FROM tokens),
deleted AS (SELECT *, 0 AS record, '[]' AS tags FROM versions_2 WHERE 0 = 1),
history AS (
  SELECT model, number AS id, created AS time, author AS actor, 'save' AS action, number AS version,
    author AS tag, CAST(NULL AS BIGINT) AS previous, 0 = 1 AS is_rollback
  FROM versions_2)
"""


def read_as_format_2(connection: sa.Connection) -> None:
    """Make each SELECT on this connection see the tables of format 2."""
    # Without "main.", SQLite would take the query `chunks` to select from itself.
    tables = _TABLES.format(schema="main." if connection.dialect.name == "sqlite" else "")

    @sa.event.listens_for(connection, "before_cursor_execute", retval=True)
    def with_tables(_: Any, cursor: Any, statement: str, parameters: Any, *rest: Any) -> tuple[str, Any]:
        if statement.startswith("SELECT"):
            return tables + statement, parameters
        return statement, parameters


def first_record(connection: sa.Connection) -> journal.Record:
    """Return a record whose events lead from an empty registry to what the catalog holds."""
    events: list[journal.AnyEvent] = []
    for row in connection.execute(sa.select(models)):
        events.append(journal.Numbered(row.name, row.last_number))
    for row in connection.execute(sa.select(versions).order_by(versions.c.model, versions.c.number)):
        saved = journal.Saved(
            model=row.model,
            version=row.number,
            digest=row.digest,
            upload=row.upload,
            manifest=row.manifest,
            created=row.created,
            variables=row.variables,
            size=row.size,
            new_size=row.new_size,
            draft=row.draft,
        )
        events.append(saved)
    for row in connection.execute(sa.select(tags)):
        events.append(journal.Tagged(row.model, row.name, row.number, previous=None))
    all_tokens = connection.execute(sa.select(tokens.c.id, tokens.c.revoked)).all()
    if all_tokens:
        events.append(journal.Closed())
    events += [journal.Revoked(token.id) for token in all_tokens if token.revoked]
    return journal.Record(number=1, previous="", time=now(), events=tuple(events))
