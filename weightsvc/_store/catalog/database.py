"""The database under the catalog: its transactions, its migrations and its errors.

`Database` has what SQLite and PostgreSQL share. The functions after it help to write queries for both.
"""

import contextlib
import json
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, TypeVar

import sqlalchemy as sa

from weightsvc._base.errors import CorruptionError, FormatError, WeightsvcError
from weightsvc._base.threads import no_fork
from weightsvc._store.catalog.schema import REVISION

T = TypeVar("T")

# Follows a sentence about a catalog that cannot be used.
RECOVER_ADVICE = "`weightsvc recover` rebuilds it from the blobs."
LOCK_WAIT_SECONDS = 60
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
VALUES_PER_QUERY = 900
_MIGRATIONS = Path(__file__).with_name("migrations")

# Alembic keeps its context in globals, so only one thread may migrate at a time.
_migrating = threading.Lock()


class Database(ABC):
    """A database whose writers take turns, and whose readers each see a snapshot."""

    def __init__(
        self, label: str, engine: sa.Engine, to_read: Sequence[str], to_write: Sequence[str]
    ) -> None:
        # The path or URL, for messages. It holds no password.
        self.label = label
        self._engine = engine
        # The statements that open each kind of transaction.
        self._to_read, self._to_write = to_read, to_write

    def reading(self) -> contextlib.AbstractContextManager[sa.Connection]:
        return self._transaction(self._to_read)

    def writing(self) -> contextlib.AbstractContextManager[sa.Connection]:
        return self._transaction(self._to_write)

    def stamp(self) -> Hashable:
        """Return a value that changes whenever the catalog does, or None if there is none. It never waits."""
        return None

    def check_integrity(self, connection: sa.Connection) -> None:  # noqa: B027
        """Raise CorruptionError if the database's own files are damaged, where it can tell."""

    def lift_time_limit(self, connection: sa.Connection) -> None:  # noqa: B027
        """Let this write transaction stay idle while it waits for the storage, however long that takes."""

    def create(self) -> None:  # noqa: B027
        """Create the empty database, unless its administrator has to do that."""

    def private_copy(self) -> "Database | None":
        """Return a copy that this process can write to, if one can be made."""
        return None

    def set_aside(self) -> str | None:
        """Move a damaged catalog out of the way and return where it is, or None if it cannot be moved."""
        return None

    def close(self) -> None:
        self._engine.dispose()

    def revision(self) -> str | None:
        """Return the last migration that was applied, or None if the catalog is missing or empty."""
        with self.reading() as connection:
            return self.revision_in(connection)

    def migrate(self, connection: sa.Connection) -> None:
        from alembic import command
        from alembic.config import Config

        config = Config()
        config.set_main_option("script_location", str(_MIGRATIONS).replace("%", "%%"))
        config.attributes["connection"] = connection
        with _migrating:
            command.upgrade(config, REVISION)

    def revision_in(self, connection: sa.Connection) -> str | None:
        if not sa.inspect(connection).has_table("alembic_version"):
            return None
        return self.check_revision(connection.scalar(sa.text("SELECT version_num FROM alembic_version")))

    def check_revision(self, revision: str | None) -> str | None:
        """Return the revision, or raise FormatError if this release does not know it."""
        known = [str(number) for number in range(1, int(REVISION) + 1)]
        if revision is not None and revision not in known:
            raise FormatError(
                f"The catalog {self.label} has revision {revision!r}, but this weightsvc knows revisions up "
                f"to {REVISION}. Upgrade weightsvc. If no newer one has used it: {RECOVER_ADVICE}"
            )
        return revision

    def damaged(self, how: object) -> CorruptionError:
        """Return the error that says how the catalog is damaged, and how to repair it."""
        return CorruptionError(f"The catalog {self.label} is damaged: {how}. {RECOVER_ADVICE}")

    @contextlib.contextmanager
    def _transaction(self, opening: Sequence[str]) -> Iterator[sa.Connection]:
        """Open a transaction with these statements, and turn the driver's errors into ours."""
        try:
            # A child that is forked now would inherit SQLite's record of the lock, and wait for it for ever.
            with no_fork(), self._engine.begin() as connection:
                self._begin(connection, opening)
                yield connection
        # SQLite quotes a damaged schema in its message, which Python then fails to decode.
        except (sa.exc.DBAPIError, sa.exc.TimeoutError, UnicodeDecodeError) as error:
            raise self._explain(getattr(error, "orig", error)) from error
        except (json.JSONDecodeError, sa.exc.NoResultFound) as error:
            raise self.damaged(f"a row is garbled or missing ({error})") from error

    def _begin(self, connection: sa.Connection, opening: Sequence[str]) -> None:
        for statement in opening:
            connection.exec_driver_sql(statement)

    @abstractmethod
    def _explain(self, error: BaseException) -> WeightsvcError:
        """Return our error for one of the driver's."""


def upsert(connection: sa.Connection, table: sa.Table, rows: Sequence[dict[str, Any]], *updated: str) -> None:
    """Insert rows. Where the primary key is taken, set the `updated` columns and leave the rest."""
    if not rows:
        return
    # Both dialects have this statement, and an engine has imported its own.
    statement = getattr(sa.dialects, connection.dialect.name).insert(table)
    if updated:
        new_values = {name: statement.excluded[name] for name in updated}
        statement = statement.on_conflict_do_update(index_elements=list(table.primary_key), set_=new_values)
    else:
        statement = statement.on_conflict_do_nothing()
    connection.execute(statement, rows)


def insert(connection: sa.Connection, table: sa.Table, rows: Sequence[Mapping[str, Any]]) -> None:
    if rows:
        connection.execute(sa.insert(table), rows)


def in_batches(values: Sequence[T], size: int = VALUES_PER_QUERY) -> Iterator[Sequence[T]]:
    """Cut the values of an IN clause to a length that every database takes."""
    for start in range(0, len(values), size):
        yield values[start : start + size]


def now() -> int:
    """Return the time in microseconds since 1970, as the catalog and the journal keep it."""
    return time.time_ns() // 1000


def as_time(microseconds: int) -> datetime:
    """Turn a time from the catalog into a datetime."""
    try:
        return EPOCH + timedelta(microseconds=microseconds)
    except (OverflowError, TypeError):
        raise CorruptionError(
            f"The catalog is damaged: it has {microseconds!r:.80} in place of a time. {RECOVER_ADVICE}"
        ) from None
