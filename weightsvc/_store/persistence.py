"""A registry's catalog and blob storage, opened together.

All access to the catalog goes through `reading`, `writing` or `change`, which first bring it up to date with
the journal. A change that the journal must keep calls `record` inside `change`.
"""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import sqlalchemy as sa

from weightsvc._base.errors import (
    AccessError,
    CorruptionError,
    DiskFullError,
    FormatError,
    NotFoundError,
    UnavailableError,
)
from weightsvc._base.limits import MIB
from weightsvc._base.secret import Secret
from weightsvc._registry.access import Actor
from weightsvc._store import journal, layout
from weightsvc._store.blobs import Blobs, DirectoryBlobs
from weightsvc._store.catalog import format_1, journal_catalog, version_catalog
from weightsvc._store.catalog.database import Database, now
from weightsvc._store.catalog.journal_catalog import ManifestContents
from weightsvc._store.catalog.schema import registry
from weightsvc._store.catalog.sqlite import SqliteDatabase
from weightsvc._store.follower import Follower, Head
from weightsvc._store.manifests import Manifests

T = TypeVar("T")

_ATTEMPTS = 8
_RESERVE_BYTES = 1 * MIB
# A reserve that no longer fits is put back smaller, by as few of these steps as it takes.
_RESERVE_STEP = 32 * 1024


class Persistence:
    """Both halves of a registry. They lie in the directory `root`, unless a URL says otherwise.

    Nothing is created before the first write.
    """

    def __init__(
        self, root: Path, database_url: str | Secret | None = None, storage_url: str | None = None
    ) -> None:
        root = root.absolute()
        if os.path.isfile(root):  # noqa: PTH113 (Path.is_file raises for a path that may not be read)
            raise FormatError(f"{root} is a file. A registry is a directory or an http(s) URL.")
        self.blobs: Blobs = DirectoryBlobs(root)
        self.database: Database = SqliteDatabase(root / layout.CATALOG)
        if storage_url:
            from weightsvc._store.s3 import S3Blobs

            self.blobs = S3Blobs(storage_url)
        database_address = None
        if database_url:
            from weightsvc._store.catalog.postgres import PostgresDatabase

            self.database = PostgresDatabase(database_url)
            database_address = self.database.address
        self._arguments = root, database_address, storage_url
        # A bound method would form a reference cycle, and keep parsed manifests in memory for longer.
        self.manifests = Manifests(self.blobs, functools.partial(_manifest_key, self._arguments))
        self._follower: Follower | None = None
        # A copy of the catalog to read from, while the real one is behind and cannot be written.
        self._private_copy: Database | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Persistence, self._arguments

    def prepare(self, *, create: bool) -> bool:
        """Return whether the registry exists, after creating it if asked to. Its format is checked once."""
        if self._follower is None:
            marker = layout.prepare(self.blobs, self.database, create=create)
            if marker is not None:
                self._follower = Follower(self.blobs, marker)
        return self._follower is not None

    @contextlib.contextmanager
    def reading(self, model: str | None = None) -> Iterator[sa.Connection]:
        """Open a read transaction that sees every acknowledged change. It does not upgrade format 1.

        `model` is named in the error if the registry does not exist.
        """
        follower = self._require(model)
        with self.database.reading() as connection:
            head = follower.head_of(self.database, connection)
            if follower.is_current(self.database, head, to_write=False):
                if head is None:
                    format_1.read_as_format_2(connection)
                self._private_copy = None
                yield connection
                return
        with self._caught_up(follower).reading() as connection:
            yield connection

    def writing(self, model: str | None = None) -> contextlib.AbstractContextManager[sa.Connection]:
        """Open a write transaction, under the catalog's write lock. It upgrades format 1."""
        return _up_to_date(self._require(model), self.database, to_write=True)

    def change(self, model: str | None, decide: Callable[[sa.Connection], T]) -> T:
        """Call `decide` in a write transaction, and return its result.

        `decide` may call `record`. If another writer's record takes the number, `decide` is called again.
        """
        for _ in range(_ATTEMPTS - 1):
            with contextlib.suppress(journal.JournalMovedError), self.writing(model) as connection:
                return decide(connection)
        with self.writing(model) as connection:
            return decide(connection)

    def change_even_if_full(self, model: str | None, decide: Callable[[sa.Connection], T]) -> T:
        """Like `change`, but use the reserve if the disk is full.

        The first attempt may fail after its record is written, so `decide` must recognise that record.
        """
        try:
            return self.change(model, decide)
        except DiskFullError:
            with self.using_reserve():
                return self.change(model, decide)

    def record(
        self,
        connection: sa.Connection,
        events: Sequence[journal.AnyEvent],
        by: Actor,
        contents: Mapping[str, ManifestContents] | None = None,
    ) -> None:
        """Apply events to the catalog, and write them to the journal as one record.

        Creating the record's blob is the commit, whatever becomes of the transaction afterwards. `contents`
        describes the manifests that the events save, by digest.
        """
        if not events:
            return
        follower = self._require(None)
        position, head = connection.execute(sa.select(registry.c.position, registry.c.head)).one()
        record = journal.Record(position + 1, head, now(), tuple(events), by.name, by.request)
        line = journal.line_of(record)
        journal_catalog.apply(connection, record, line, contents or {})
        if record.number % journal.RECORDS_PER_SUMMARY == 0:
            lines = journal_catalog.lines_after(connection, record.number - journal.RECORDS_PER_SUMMARY)
        else:
            lines = [line]
        # A write that fails may still land, and then the catalog is behind.
        follower.distrust()
        journal.write(self.blobs, record.number, reversed(lines))
        follower.trust(Head(record.number, journal.hash_in(line)))

    def head_in(self, connection: sa.Connection) -> Head | None:
        """Return the last record that the catalog has applied, or None if the catalog is of format 1."""
        return self._require(None).head_of(self.database, connection)

    def last_record(self) -> int:
        """Return the number of the journal's last record. Every later transaction sees that record."""
        last = journal.last_number(self.blobs)
        self._require(None).distrust_before(last)
        return last

    def has_reserve(self, size: int = 1) -> bool:
        """Return whether the storage has a reserve of at least this many bytes."""
        try:
            self.blobs.read_into(layout.RESERVE, [(size - 1, memoryview(bytearray(1)))])
        except (NotFoundError, CorruptionError):
            return False
        return True

    def keep_reserve(self) -> None:
        """Write the reserve of a local registry, if it is missing or has shrunk."""
        if self.blobs.is_local and not self.has_reserve(_RESERVE_BYTES):
            self._write_reserve(_RESERVE_BYTES)

    @contextlib.contextmanager
    def using_reserve(self) -> Iterator[None]:
        """Delete the reserve, and afterwards take back what is left of its room before others do."""
        self.blobs.delete(layout.RESERVE)
        try:
            yield
        finally:
            if self.blobs.is_local:
                for size in range(_RESERVE_BYTES, 0, -_RESERVE_STEP):
                    with contextlib.suppress(DiskFullError):
                        self._write_reserve(size)
                        break

    def _write_reserve(self, size: int) -> None:
        # The bytes are random, or a file system that compresses would keep no room for them.
        self.blobs.put(layout.RESERVE, [os.urandom(size)])

    def _caught_up(self, follower: Follower) -> Database:
        """Return an up-to-date catalog to read: the real one, or a copy if that cannot be written."""
        database = self._private_copy or self.database
        try:
            with _up_to_date(follower, database, to_write=False):
                return database
        except (AccessError, DiskFullError):
            if self._private_copy is not None:
                raise
            copy = self.database.private_copy()
            if copy is None:
                raise
        with _up_to_date(follower, copy, to_write=False):
            self._private_copy = copy
            return copy

    def _require(self, model: str | None) -> Follower:
        """Return the follower, or raise NotFoundError if the registry does not exist."""
        self.prepare(create=False)
        if self._follower is None:
            lacking = "No registry" if model is None else f"No model {model!r}"
            raise NotFoundError(f"{lacking}: nothing has been pushed to {self.blobs.label} yet.")
        return self._follower


def _manifest_key(arguments: tuple[Path, Secret | None, str | None], digest: str) -> str | None:
    with Persistence(*arguments).reading() as connection:
        return version_catalog.manifest_key(connection, digest)


@contextlib.contextmanager
def _up_to_date(follower: Follower, database: Database, *, to_write: bool) -> Iterator[sa.Connection]:
    """Open a write transaction on a catalog that agrees with the journal. Commit each step to get there."""
    for _ in range(_ATTEMPTS):
        with database.writing() as connection:
            head = follower.head_of(database, connection)
            if follower.is_current(database, head, to_write=to_write):
                yield connection
                return
            follower.step(database, connection, head, to_write=to_write)
    raise UnavailableError(
        f"The catalog {database.label} keeps falling behind the journal. Check that no second catalog uses "
        "this storage."
    )
