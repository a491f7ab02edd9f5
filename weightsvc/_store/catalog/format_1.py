"""Reading a catalog of format 1 as it is, and the record with which its journal begins."""

from typing import Any

import sqlalchemy as sa

from weightsvc._store import journal as events
from weightsvc._store.catalog.schema import models, tags, tokens, versions

REVISION = "1"

# Today's tables, as queries on those of then. Unlike views, these need no write.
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


def read_as_today(connection: sa.Connection) -> None:
    # SQLite would take a table for the query of the same name.
    tables = _TABLES.format(schema="main." if connection.dialect.name == "sqlite" else "")

    @sa.event.listens_for(connection, "before_cursor_execute", retval=True)
    def with_tables(_: Any, cursor: Any, statement: str, parameters: Any, *rest: Any) -> tuple[str, Any]:
        return tables + statement if statement.startswith("SELECT") else statement, parameters


def first_events(connection: sa.Connection) -> list[Any]:
    """Return the events that lead from nothing to what the catalog holds."""
    found: list[Any] = [events.Numbered(*row) for row in connection.execute(sa.select(models))]
    for row in connection.execute(sa.select(versions).order_by(versions.c.model, versions.c.number)):
        found.append(
            events.Saved(
                *(row.model, row.number, row.digest, row.upload, row.manifest),
                *(row.created, row.variables, row.size, row.new_size, row.draft),
            )
        )
    found += [
        events.Tagged(row.model, row.name, row.number, None) for row in connection.execute(sa.select(tags))
    ]
    made = connection.execute(sa.select(tokens.c.id, tokens.c.revoked)).all()
    return found + [events.Closed()] * bool(made) + [events.Revoked(row.id) for row in made if row.revoked]
