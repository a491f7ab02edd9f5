"""A registry's catalog and blob storage, opened together."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import sqlalchemy as sa

from weightsvc._base.errors import AccessError, DiskFullError, FormatError, NotFoundError, UnavailableError
from weightsvc._base.limits import MIB
from weightsvc._registry.access import Actor
from weightsvc._store import journal as events
from weightsvc._store import journal as lines
from weightsvc._store import layout
from weightsvc._store.blobs import Blobs, DirectoryBlobs
from weightsvc._store.catalog import format_1, journal_catalog, version_catalog
from weightsvc._store.catalog.database import Database, now
from weightsvc._store.catalog.journal_catalog import Contents
from weightsvc._store.catalog.schema import registry
from weightsvc._store.catalog.sqlite import SqliteDatabase
from weightsvc._store.indexing import Follower, Head
from weightsvc._store.manifests import Manifests

T = TypeVar("T")

_ATTEMPTS = 8
_RESERVE_BYTES = 1 * MIB


class Persistence:
    """Each URL that is given takes the place of that half of the directory. The first write creates both."""

    def __init__(self, root: Path, database_url: str | None = None, storage_url: str | None = None) -> None:
        root = root.absolute()
        if os.path.isfile(root):  # noqa: PTH113 (never raises)
            raise FormatError(f"{root} is a file. A registry is a directory or an http(s) URL.")
        self.blobs: Blobs = DirectoryBlobs(root)
        self.database: Database = SqliteDatabase(root / layout.CATALOG)
        if storage_url:
            from weightsvc._store.s3 import S3Blobs

            self.blobs = S3Blobs(storage_url)
        if database_url:
            from weightsvc._store.catalog.postgres import PostgresDatabase

            self.database = PostgresDatabase(database_url)
        self._arguments = root, database_url, storage_url
        # Not a method: that cycle would keep parsed manifests in memory after their last use.
        self.manifests = Manifests(self.blobs, functools.partial(_manifest_key, self._arguments))
        self._follower: Follower | None = None
        # For reading, while the catalog is behind and cannot be written.
        self._private: Database | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Persistence, self._arguments

    def prepare(self, *, create: bool) -> bool:
        """Check the format, once. Return whether the registry exists."""
        if self._follower is None and (marker := layout.prepare(self.blobs, self.database, create=create)):
            self._follower = Follower(self.blobs, marker)
        return self._follower is not None

    @contextlib.contextmanager
    def reading(self, model: str | None = None) -> Iterator[sa.Connection]:
        """The catalog has every change that was acknowledged before. Format 1 is left as it is."""
        follower = self._require(model)
        with self.database.reading() as connection:
            head = follower.head_of(self.database, connection)
            if follower.is_current(self.database, head, to_write=False):
                if head is None:
                    format_1.read_as_today(connection)
                self._private = None
                yield connection
                return
        with self._caught_up(follower).reading() as connection:
            yield connection

    def writing(self, model: str | None = None) -> contextlib.AbstractContextManager[sa.Connection]:
        return _current(self._require(model), self.database, to_write=True)

    def change(self, model: str | None, decide: Callable[[sa.Connection], T]) -> T:
        """Call a function that may `record`, again if another record gets there first."""
        for _ in range(_ATTEMPTS - 1):
            with contextlib.suppress(lines.JournalMovedError), self.writing(model) as connection:
                return decide(connection)
        with self.writing(model) as connection:
            return decide(connection)

    def record(
        self,
        connection: sa.Connection,
        changes: Sequence[Any],
        by: Actor,
        contents: Mapping[str, Contents] | None = None,
    ) -> None:
        """Make changes. Creating the record's blob is the commit, whatever becomes of the transaction."""
        if not changes:
            return
        follower = self._require(None)
        position, head = connection.execute(sa.select(registry.c.position, registry.c.head)).one()
        record = events.Record(position + 1, head, now(), tuple(changes), by.name, by.request)
        journal_catalog.apply(connection, record, line := lines.line_of(record), contents or {})
        is_summary = record.number % lines.RECORDS_PER_SUMMARY == 0
        held = (
            journal_catalog.lines_after(connection, record.number - lines.RECORDS_PER_SUMMARY)
            if is_summary
            else [line]
        )
        follower.confirm(None, False)
        lines.write(self.blobs, record.number, reversed(held))
        follower.confirm(Head(record.number, lines.hash_in(line)), True)

    def head_in(self, connection: sa.Connection) -> Head | None:
        return self._require(None).head_of(self.database, connection)

    def last_record(self) -> int:
        """Return the number at which the journal ends. No later transaction is trusted to be before it."""
        last = max(lines.numbers_in(self.blobs), default=0)
        self._require(None).distrust_before(last)
        return last

    def keep_reserve(self) -> None:
        if self.blobs.is_local:
            try:
                self.blobs.read_into(layout.RESERVE, [])
            except NotFoundError:
                # Random, or a file system that compresses would keep no room.
                self.blobs.put(layout.RESERVE, [os.urandom(_RESERVE_BYTES)])

    def release_reserve(self) -> None:
        self.blobs.delete(layout.RESERVE)

    def _caught_up(self, follower: Follower) -> Database:
        try:
            with _current(follower, database := self._private or self.database, to_write=False):
                return database
        except (AccessError, DiskFullError):
            if self._private or (copy := self.database.private_copy()) is None:
                raise
        with _current(follower, copy, to_write=False):
            self._private = copy
            return copy

    def _require(self, model: str | None) -> Follower:
        self.prepare(create=False)
        if self._follower is None:
            lacking = "No registry" if model is None else f"No model {model!r}"
            raise NotFoundError(f"{lacking}: nothing has been pushed to {self.blobs.label} yet.")
        return self._follower


def _manifest_key(arguments: tuple[Path, str | None, str | None], digest: str) -> str | None:
    with Persistence(*arguments).reading() as connection:
        return version_catalog.manifest_key(connection, digest)


@contextlib.contextmanager
def _current(follower: Follower, database: Database, *, to_write: bool) -> Iterator[sa.Connection]:
    """Hold the write lock of a catalog that agrees with the journal. Each step there is committed."""
    for _ in range(_ATTEMPTS):
        with database.writing() as connection:
            head = follower.head_of(database, connection)
            if follower.is_current(database, head, to_write=to_write):
                yield connection
                return
            follower.step(database, connection, head, to_write=to_write)
    raise UnavailableError(f"The catalog {database.label} cannot catch up. Does another write to its blobs?")
