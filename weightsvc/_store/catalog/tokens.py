"""The catalog's queries on tokens. Each runs in its caller's transaction."""

import secrets
from datetime import datetime, timedelta
from typing import Any

import sqlalchemy as sa

from weightsvc._base.errors import FormatError, NotFoundError
from weightsvc._base.limits import MAX_LABEL_LENGTH
from weightsvc._registry.access import Role, Token, check_pattern
from weightsvc._store.catalog.database import EPOCH, as_time, now
from weightsvc._store.catalog.schema import tokens


def create(
    connection: sa.Connection, name: str, role: Role, models: str, expires: datetime | None, hashed: bytes
) -> Token:
    """Making a token with the same hash again returns the first."""
    if earlier := find(connection, hashed):
        return earlier
    if not name.isprintable() or len(name) > MAX_LABEL_LENGTH:
        raise FormatError(
            f"A token's name is up to {MAX_LABEL_LENGTH} printable characters, not {name!r:.200}."
        )
    end = None if expires is None else (expires - EPOCH) // timedelta(microseconds=1)
    if expires is not None and (expires.year >= datetime.max.year or (end or 0) <= now()):
        raise FormatError(f"A token must expire in the future, and before the year 9999, not at {expires}.")
    row = {"id": secrets.token_hex(6), "hash": hashed, "name": name, "role": role, "revoked": False}
    connection.execute(
        sa.insert(tokens).values(**row, models=check_pattern(models), created=now(), expires=end)
    )
    return _token(connection.execute(sa.select(tokens).filter_by(id=row["id"])).one())


def find(connection: sa.Connection, hashed: bytes) -> Token | None:
    row = connection.execute(sa.select(tokens).filter_by(hash=hashed)).first()
    return None if row is None else _token(row)


def list_all(connection: sa.Connection) -> list[Token]:
    return list(map(_token, connection.execute(sa.select(tokens).order_by(tokens.c.created, tokens.c.id))))


def were_ever_made(connection: sa.Connection) -> bool:
    """Revoked and lost ones count, so that neither opens the server to all."""
    # Format 1 lacks the column.
    is_closed = connection.exec_driver_sql("SELECT * FROM registry").one()._asdict().get("closed")
    return bool(is_closed) or connection.scalar(sa.select(tokens.c.id).limit(1)) is not None


def by_id(connection: sa.Connection, token_id: str) -> Token:
    row = connection.execute(sa.select(tokens).filter_by(id=token_id)).first() if token_id.isalnum() else None
    # It is not echoed, in case it is a secret that was given by mistake.
    if row is None:
        raise NotFoundError("No token has that id. `weightsvc token list` shows the ids.")
    return _token(row)


def _token(row: sa.Row[Any]) -> Token:
    expires = None if row.expires is None else as_time(row.expires)
    return Token(row.id, row.name, row.role, row.models, as_time(row.created), expires, row.revoked)
