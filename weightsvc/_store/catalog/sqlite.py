"""A catalog in a SQLite file. The file's lock makes writers take turns."""

import contextlib
import os
import shutil
import sqlite3
import tempfile
import threading
import weakref
from collections.abc import Hashable, Sequence
from functools import cache, cached_property
from pathlib import Path

import sqlalchemy as sa

from weightsvc._base.errors import (
    AccessError,
    CorruptionError,
    DiskFullError,
    UnavailableError,
    WeightsvcError,
    from_os_error,
)
from weightsvc._store.blobs import FULL_DISK_ADVICE
from weightsvc._store.catalog import schema
from weightsvc._store.catalog.database import LOCK_WAIT_SECONDS, RECOVER_ADVICE, Database, now
from weightsvc._store.directories import make_directory, share_with_group, sync_directory

_TO_WRITE = ("PRAGMA foreign_keys = ON", "PRAGMA fullfsync = ON", "BEGIN IMMEDIATE")
_DAMAGE_CODES = ("SQLITE_CORRUPT", "SQLITE_NOTADB", "SQLITE_ERROR", "SQLITE_CONSTRAINT", "SQLITE_MISMATCH")
_SCHEMA_QUERIES = (
    'SELECT t.name, c.name, c.type, c."notnull", c.pk FROM sqlite_master t, pragma_table_info(t.name) c',
    'SELECT t.name, k."from", k."table", k."to" FROM sqlite_master t, pragma_foreign_key_list(t.name) k',
    'SELECT t.name, i.name, i."unique", c.seqno, c.name FROM sqlite_master t, pragma_index_list(t.name) i, '
    "pragma_index_info(i.name) c WHERE i.origin = 'c'",
)
_STORED_TYPES = {"BIGINT": "integer", "INTEGER": "integer", "BOOLEAN": "integer", "BLOB": "blob"}


class SqliteDatabase(Database):
    def __init__(self, path: Path) -> None:
        self._path = path
        # For `stamp`: a connection that stays open, and the inode that it has open.
        self._watcher: sqlite3.Connection | None = None
        self._watched_inode = 0
        self._watching = threading.Lock()
        # Connecting is cheap, and without a pool no connection is left open or inherited by a fork.
        engine = sa.create_engine("sqlite://", creator=lambda: self._connect("rw"), poolclass=sa.NullPool)
        super().__init__(str(path), engine, ["BEGIN"], _TO_WRITE)

    def writing(self) -> contextlib.AbstractContextManager[sa.Connection]:
        return self._transaction([f"PRAGMA synchronous = {self._synchronous}", *self._to_write])

    @cached_property
    def _synchronous(self) -> str:
        """EXTRA also syncs the directory after a commit, and fails where a directory cannot be synced."""
        # Any other fault of the directory is for the transaction to report.
        with contextlib.suppress(OSError):
            if not sync_directory(self._path.parent):
                return "FULL"
        return "EXTRA"

    def revision(self) -> str | None:
        try:
            return super().revision() if self._path.exists() else None
        except OSError as error:
            raise from_os_error(error, f"use the catalog {self._path}") from error

    def create(self) -> None:
        try:
            make_directory(self._path.parent, self._path.parent)
            self._connect("rwc").close()
            share_with_group(self._path, self._path.parent)
        except OSError as error:
            raise from_os_error(error, f"create the registry {self._path.parent}") from error
        except sqlite3.Error as error:
            raise self._explain(error) from error

    def stamp(self) -> Hashable:
        with self._watching:
            try:
                # The file may have been replaced, by `mv` or by `cp`.
                status = self._path.stat()
                if self._watcher is None or self._watched_inode != status.st_ino:
                    self.close()
                    self._watcher, self._watched_inode = self._connect("rw", timeout=0), status.st_ino
                version = self._watcher.execute("PRAGMA data_version").fetchall()[0][0]
                return status.st_ino, status.st_ctime_ns, version
            except (OSError, sqlite3.Error, UnicodeDecodeError):
                return None

    def check_integrity(self, connection: sa.Connection) -> None:
        verdict = connection.exec_driver_sql("PRAGMA integrity_check(1)").scalar()
        if verdict != "ok":
            raise self.damaged(verdict)
        if row := connection.exec_driver_sql("PRAGMA foreign_key_check").first():
            table, _, parent, _ = row
            raise self.damaged(f"a row of the table {table} refers to a missing row of {parent}")
        # SQLite's checks accept a damaged schema, as long as it parses.
        if not _intact_schema(self.revision_in(connection)) <= _schema_in(connection):
            raise self.damaged("its tables have been altered")
        # SQLite also lets a column hold a value of any type.
        if table := _table_with_a_wrong_type(connection):
            raise self.damaged(f"a value in the table {table} has the wrong type")

    def private_copy(self) -> Database:
        directory = tempfile.mkdtemp(prefix="weightsvc-")
        copy = SqliteDatabase(Path(directory, self._path.name))
        weakref.finalize(copy, _remove, directory, os.getpid())
        copy.label = self.label
        copy._path.touch(0o600)
        with self.reading() as connection, contextlib.closing(copy._connect("rw")) as target:
            try:
                connection.connection.backup(target)
            except sqlite3.Error as error:
                raise self._explain(error) from error
        return copy

    def set_aside(self) -> str:
        kept = f"{self._path}.damaged-{now()}"
        try:
            for suffix in ("-journal", ""):
                with contextlib.suppress(FileNotFoundError):
                    Path(f"{self._path}{suffix}").rename(kept + suffix)
        except OSError as error:
            raise from_os_error(error, f"move the catalog {self._path}") from error
        return kept

    def close(self) -> None:
        if self._watcher:
            self._watcher.close()
            self._watcher = None

    def _begin(self, connection: sa.Connection, opening: Sequence[str]) -> None:
        """Wait for the lock for as long as others keep committing, as when hundreds of ranks save at once."""
        while True:
            changed = self._time_of_change()
            try:
                return super()._begin(connection, opening)
            except sa.exc.OperationalError as error:
                is_busy = getattr(error.orig, "sqlite_errorname", "").startswith("SQLITE_BUSY")
                if not is_busy or self._time_of_change() == changed:
                    raise

    def _time_of_change(self) -> int | None:
        try:
            return self._path.stat().st_mtime_ns
        except OSError:
            return None

    def _connect(self, mode: str, timeout: float = LOCK_WAIT_SECONDS) -> sqlite3.Connection:
        # SQLite keeps its rollback journal, since WAL mode corrupts a catalog that hosts share over NFS.
        address = f"{self._path.as_uri()}?mode={mode}"
        return sqlite3.connect(
            address, timeout=timeout, isolation_level=None, check_same_thread=False, uri=True
        )

    def _explain(self, error: BaseException) -> WeightsvcError:
        code = getattr(error, "sqlite_errorname", "")
        # Our statements are right, so a table or a constraint that disagrees has been damaged.
        if not code or code.startswith(_DAMAGE_CODES):
            return self.damaged(error)
        if code.startswith("SQLITE_CANTOPEN") and not os.path.lexists(self._path):
            return CorruptionError(f"The catalog {self.label} is missing. {RECOVER_ADVICE}")
        if code.startswith(("SQLITE_READONLY", "SQLITE_PERM")):
            return AccessError(f"Cannot change the catalog {self.label}: {error}.")
        message = f"Cannot use the catalog {self.label}: {error}."
        if code == "SQLITE_FULL":
            return DiskFullError(f"{message} {FULL_DISK_ADVICE}")
        return UnavailableError(message)


def _schema_in(connection: sa.Connection) -> set[tuple[object, ...]]:
    """Return the database's columns, references and indexes, in a form that can be compared."""
    return {tuple(row) for query in _SCHEMA_QUERIES for row in connection.exec_driver_sql(query)}


def _table_with_a_wrong_type(connection: sa.Connection) -> str | None:
    """Return the name of a table in which a value has another type than its column, if there is one."""
    quote = connection.dialect.identifier_preparer.quote_identifier
    for table in sa.inspect(connection).get_table_names():
        columns = connection.exec_driver_sql("SELECT name, type FROM pragma_table_info(?)", (table,))
        is_wrong = " OR ".join(
            f"typeof({quote(name)}) NOT IN ('null', '{_STORED_TYPES.get(declared, 'text')}')"
            for name, declared in columns
        )
        if connection.exec_driver_sql(f"SELECT 1 FROM {quote(table)} WHERE {is_wrong} LIMIT 1").first():
            return table
    return None


@cache
def _intact_schema(revision: str | None) -> set[tuple[object, ...]]:
    """Return what `_schema_in` gives for an undamaged catalog, or nothing for one of format 1."""
    if revision in (None, "1"):
        return set()
    tables = list(schema.metadata.sorted_tables)
    if revision == "2":
        tables.remove(schema.dead)
    with sa.create_engine("sqlite://", poolclass=sa.NullPool).connect() as connection:
        schema.metadata.create_all(connection, tables)
        return _schema_in(connection)


def _remove(directory: str, owner: int) -> None:
    """Remove a private copy, unless this process is a fork of the one that made and still uses it."""
    if os.getpid() == owner:
        shutil.rmtree(directory, ignore_errors=True)
