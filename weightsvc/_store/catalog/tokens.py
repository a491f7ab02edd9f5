"""The catalog's queries on tokens. It keeps only the hash of a token's secret."""

import secrets
from datetime import datetime, timedelta
from typing import Any

import sqlalchemy as sa

from weightsvc._base.errors import ConflictError, FormatError, NotFoundError
from weightsvc._base.limits import MAX_LABEL_LENGTH
from weightsvc._registry.access import Role, Token, check_pattern
from weightsvc._store.catalog.database import EPOCH, as_time, now
from weightsvc._store.catalog.schema import tokens


def create(
    connection: sa.Connection, name: str, role: Role, models: str, expires: datetime | None, hashed: bytes
) -> Token:
    """Add a token and return it. If one has this hash already, as on a retry, return that one."""
    if earlier := find(connection, hashed):
        if (earlier.name, earlier.role, earlier.models, earlier.expires) != (name, role, models, expires):
            raise ConflictError(
                f"The token {earlier.id} has this secret and other settings. Use a new secret."
            )
        return earlier
    if not name.isprintable() or len(name) > MAX_LABEL_LENGTH:
        raise FormatError(
            f"A token's name is up to {MAX_LABEL_LENGTH} printable characters, not {name!r:.200}."
        )
    expiry = _checked_expiry(expires)
    token_id = secrets.token_hex(6)
    connection.execute(
        sa.insert(tokens).values(
            id=token_id,
            hash=hashed,
            name=name,
            role=role,
            models=check_pattern(models),
            created=now(),
            expires=expiry,
            revoked=False,
        )
    )
    return by_id(connection, token_id)


def _checked_expiry(expires: datetime | None) -> int | None:
    """Return the time as the catalog keeps it. Raise FormatError if it is past, or too far ahead."""
    if expires is None:
        return None
    microseconds = (expires - EPOCH) // timedelta(microseconds=1)
    if expires.year >= datetime.max.year or microseconds <= now():
        raise FormatError(f"A token must expire in the future, and before the year 9999, not at {expires}.")
    return microseconds


def find(connection: sa.Connection, hashed: bytes) -> Token | None:
    """Return the token whose secret has this hash, even if it is revoked or has expired."""
    row = connection.execute(sa.select(tokens).filter_by(hash=hashed)).first()
    return None if row is None else _token(row)


def list_all(connection: sa.Connection) -> list[Token]:
    return list(map(_token, connection.execute(sa.select(tokens).order_by(tokens.c.created, tokens.c.id))))


def were_ever_made(connection: sa.Connection) -> bool:
    """Return whether the registry has ever had a token.

    Revoked and lost tokens count, so that neither a revocation nor a loss opens the server to everybody.
    """
    # All columns are selected, since format 1 has none called "closed".
    is_closed = connection.exec_driver_sql("SELECT * FROM registry").one()._asdict().get("closed")
    return bool(is_closed) or connection.scalar(sa.select(tokens.c.id).limit(1)) is not None


def by_id(connection: sa.Connection, token_id: str) -> Token:
    row = None
    # PostgreSQL refuses some characters, such as NUL, even in a query.
    if token_id.isalnum():
        row = connection.execute(sa.select(tokens).filter_by(id=token_id)).first()
    if row is None:
        # The message does not repeat the id, in case it is a secret that was given by mistake.
        raise NotFoundError("No token has that id. `weightsvc token list` shows the ids.")
    return _token(row)


def _token(row: sa.Row[Any]) -> Token:
    expires = None if row.expires is None else as_time(row.expires)
    return Token(row.id, row.name, row.role, row.models, as_time(row.created), expires, row.revoked)
