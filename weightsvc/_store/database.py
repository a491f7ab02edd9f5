"""The database under the catalog: transactions, migrations and errors."""

import contextlib
import sqlite3
import threading
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypeVar

import sqlalchemy as sa
from sqlalchemy.dialects import sqlite

from weightsvc._core.errors import AccessError, CorruptionError, FormatError, UnavailableError, WeightsvcError
from weightsvc._store.schema import REVISION

T = TypeVar("T")

_LOCK_WAIT_SECONDS = 60
_VALUES_PER_QUERY = 900
_MIGRATIONS = Path(__file__).with_name("migrations")

# Alembic keeps its context in globals.
_migrating = threading.Lock()


class Database:
    """Writers take turns, so a write transaction never has to reckon with another."""

    def __init__(self, path: Path) -> None:
        self.path = path
        # Connecting is cheap, and without a pool no connection is left open or inherited by a fork.
        self._engine = sa.create_engine("sqlite://", creator=self._connect, poolclass=sa.NullPool)

    def reading(self) -> contextlib.AbstractContextManager[sa.Connection]:
        return self._transaction("BEGIN")

    def writing(self) -> contextlib.AbstractContextManager[sa.Connection]:
        return self._transaction("PRAGMA foreign_keys = ON", "PRAGMA synchronous = EXTRA", "BEGIN IMMEDIATE")

    def revision(self) -> str | None:
        with self.reading() as connection:
            return self._revision(connection)

    def migrate(self) -> None:
        from alembic import command
        from alembic.config import Config

        config = Config()
        config.set_main_option("script_location", str(_MIGRATIONS).replace("%", "%%"))
        with _migrating, self.writing() as connection:
            if self._revision(connection) != REVISION:
                config.attributes["connection"] = connection
                command.upgrade(config, REVISION)

    def _revision(self, connection: sa.Connection) -> str | None:
        if not sa.inspect(connection).has_table("alembic_version"):
            return None
        revision: str | None = connection.scalar(sa.text("SELECT version_num FROM alembic_version"))
        if revision is not None and not (revision.isdecimal() and int(revision) <= int(REVISION)):
            raise FormatError(
                f"The catalog {self.path} has revision {revision}, but this weightsvc knows "
                f"revisions up to {REVISION}. Upgrade weightsvc."
            )
        return revision

    def _connect(self) -> sqlite3.Connection:
        # The journal stays in its default mode: WAL corrupts a catalog that hosts share over NFS.
        return sqlite3.connect(self.path, timeout=_LOCK_WAIT_SECONDS, isolation_level=None)

    @contextlib.contextmanager
    def _transaction(self, *opening: str) -> Iterator[sa.Connection]:
        try:
            with self._engine.begin() as connection:
                for statement in opening:
                    connection.exec_driver_sql(statement)
                yield connection
        except sa.exc.DatabaseError as error:
            raise self._explain(error.orig) from error

    def _explain(self, error: BaseException | None) -> WeightsvcError:
        code = getattr(error, "sqlite_errorname", "")
        if code.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")):
            return CorruptionError(f"The catalog {self.path} is damaged: {error}. Restore it from a backup.")
        if code.startswith(("SQLITE_READONLY", "SQLITE_PERM")):
            return AccessError(f"Cannot change the catalog {self.path}: {error}.")
        return UnavailableError(f"Cannot use the catalog {self.path}: {error}.")


def upsert(table: sa.Table, *updated: str) -> sa.Insert:
    """Insert rows. Where the primary key is taken, set the `updated` columns and leave the rest."""
    statement = sqlite.insert(table)
    if not updated:
        return statement.on_conflict_do_nothing()
    new_values = {name: statement.excluded[name] for name in updated}
    return statement.on_conflict_do_update(index_elements=list(table.primary_key), set_=new_values)


def in_batches(values: Sequence[T]) -> Iterator[Sequence[T]]:
    """Cut the values of an IN clause to a length that every database takes."""
    for start in range(0, len(values), _VALUES_PER_QUERY):
        yield values[start : start + _VALUES_PER_QUERY]


def now() -> int:
    return time.time_ns() // 1000
