"""Implements `Upkeep` for an embedded registry."""

from datetime import datetime

import sqlalchemy as sa

from weightsvc._registry.access import Actor, Role, Token, hash_of, new_secret
from weightsvc._registry.backend import Checked, Collected, Retention
from weightsvc._store import journal as events
from weightsvc._store.catalog import tokens
from weightsvc._store.persistence import Persistence
from weightsvc._store.upkeep.check import check
from weightsvc._store.upkeep.gc import collect


class StoreUpkeep:
    def __init__(self, persistence: Persistence, by: Actor) -> None:
        self._persistence, self._by = persistence, by

    def collect(
        self,
        keep_last: int | None,
        expire_hours: float | None,
        dry_run: bool,
        keep_days: float | None = None,
        model: str | None = None,
    ) -> Collected:
        return collect(
            self._persistence, Retention(keep_last, expire_hours, keep_days, model), dry_run, self._by
        )

    def check(self) -> Checked:
        return check(self._persistence)

    def create_token(self, name: str, role: Role, models: str, expires: datetime | None) -> tuple[Token, str]:
        return self.add_token(name, role, models, expires, hash_of(secret := new_secret())), secret

    def add_token(self, name: str, role: Role, models: str, expires: datetime | None, hashed: bytes) -> Token:
        def add(connection: sa.Connection) -> Token:
            closing = [] if tokens.were_ever_made(connection) else [events.Closed()]
            token = tokens.create(connection, name, role, models, expires, hashed)
            self._persistence.record(connection, closing, self._by)
            return token

        self._persistence.prepare(create=True)
        return self._persistence.change(None, add)

    def list_tokens(self) -> list[Token]:
        if not self._persistence.prepare(create=False):
            return []
        with self._persistence.reading() as connection:
            return tokens.list_all(connection)

    def revoke_token(self, token_id: str) -> Token:
        def revoke(connection: sa.Connection) -> Token:
            if not tokens.by_id(connection, token_id).revoked:
                self._persistence.record(connection, [events.Revoked(token_id)], self._by)
            return tokens.by_id(connection, token_id)

        return self._persistence.change(None, revoke)
