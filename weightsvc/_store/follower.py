"""Keeping the catalog in step with the journal.

A change is committed when its record is written, so the catalog can fall behind: the writer was killed, or
somebody put back an old backup. Each transaction therefore asks `Follower.is_current` first. While the answer
is no, it calls `Follower.step`, commits, and asks again. docs/storage.md has a table of the cases.

Records go only from the journal to the catalog here. `upgrading` has the exception, a store with no journal.
"""

import time
from typing import NamedTuple

import sqlalchemy as sa

from weightsvc._base.errors import CorruptionError
from weightsvc._store import journal, layout, upgrading
from weightsvc._store.blobs import Blobs
from weightsvc._store.catalog import chunk_catalog, format_1, journal_catalog, schema
from weightsvc._store.catalog.database import RECOVER_ADVICE, Database, in_batches
from weightsvc._store.catalog.journal_catalog import ManifestContents
from weightsvc._store.journal import Record
from weightsvc._store.rebuilding import read_contents, rebuild
from weightsvc._store.reducer import JournalState, replay

# For this long, remote storage is not asked again about a catalog that has not changed.
_TRUST_SECONDS = 1.0
# Beyond this many records, rebuilding the catalog is quicker than applying each record.
_MAX_RECORDS_TO_APPLY = 100


class Head(NamedTuple):
    """The number and the hash of the last record that a catalog has applied."""

    position: int
    hash: str
    # Whether the catalog lacks a migration. It can be read as it is, and the first write migrates it.
    has_old_tables: bool = False


class _Trust(NamedTuple):
    """A head that was found to be current, and the monotonic time until which that is believed."""

    head: Head | None
    until: float


class Follower:
    """Compares a catalog with the journal in one storage, and updates the catalog if it is behind.

    A head of None stands for a catalog of format 1, which has no journal.
    """

    def __init__(self, blobs: Blobs, marker: layout.Marker) -> None:
        self._blobs, self._marker = blobs, marker
        self._trust: _Trust | None = None
        self._lowest_trusted_position = 0
        # A head that lies beyond the journal's end. It is remembered, since finding that out takes a listing.
        self._head_beyond_journal: Head | None = None

    def head_of(self, database: Database, connection: sa.Connection) -> Head | None:
        """Return the catalog's head, and raise if the catalog is another registry's.

        Each transaction asks again, since a catalog can be replaced at any time.
        """
        row = connection.exec_driver_sql("SELECT * FROM registry, alembic_version").first()
        values = row._asdict() if row else {}
        revision = database.check_revision(values.get("version_num"))
        if revision == format_1.REVISION:
            head = None
        elif isinstance(values.get("position"), int) and isinstance(values.get("head"), str):
            head = Head(values["position"], values["head"], has_old_tables=revision != schema.REVISION)
        else:
            raise database.damaged("it does not say which record of the journal it applied last")
        # With another registry's catalog, gc would take every blob for garbage.
        if values.get("id") != self._marker.id:
            raise layout.foreign_catalog_error(self._blobs, database)
        return head

    def is_current(self, database: Database, head: Head | None, *, to_write: bool) -> bool:
        """Return whether a catalog with this head may be read, or written, without a `step` first."""
        if to_write and (head is None or head.has_old_tables or self._marker.format < layout.STORE_FORMAT):
            return False
        if self._is_trusted(head):
            return True
        if head is None:
            return self._is_still_format_1()
        if self._has_record(head.position + 1):
            return False
        # A writer looks one record further, or it would take the place of a lost record for the end.
        if to_write and self._has_record(head.position + 2):
            return False
        if self._is_in_journal(database, head):
            self.trust(head)
            return True
        if head != self._head_beyond_journal and journal.last_number(self._blobs) > head.position:
            return False
        # The catalog is ahead of the journal. It can be read, but a new record would follow a gap.
        self._head_beyond_journal = head
        return not to_write or head.position == 0

    def step(
        self, database: Database, connection: sa.Connection, head: Head | None, *, to_write: bool
    ) -> None:
        """Mend one difference between the catalog and the storage. The caller commits, and asks again."""
        database.lift_time_limit(connection)
        if head is None or head.has_old_tables:
            upgrading.upgrade_catalog(self._blobs, database, connection)
        elif to_write and self._marker.format < layout.STORE_FORMAT:
            self._marker = layout.write_marker(self._blobs, self._marker._replace(format=layout.STORE_FORMAT))
        elif self._has_record(head.position + 1):
            self._roll_forward(database, connection, head)
        elif journal.last_number(self._blobs) > head.position:
            self._rebuild(database, connection, head)
        elif journal.last_number(self._blobs) == 0:
            # The store was just upgraded, or is a backup without a journal.
            state = replay(journal_catalog.lines_after(connection, 0))
            require_unbroken(database, state, head)
            upgrading.begin_journal(self._blobs, state)
        else:
            # An interrupted backup may have its last records only in an earlier blob.
            stored = journal.read_all(self._blobs, journal.numbers_in(self._blobs))
            if journal.hash_in(stored.get(head.position, b"")) != head.hash:
                raise CorruptionError(
                    f"The journal of {self._blobs.label} lacks its last records, of which the catalog has a "
                    "copy. `weightsvc recover` stores them again."
                )
            journal.write_all(self._blobs, stored)

    def trust(self, head: Head | None) -> None:
        """Assume for a short while that the journal ends at this head, if the storage is remote."""
        if not self._blobs.is_local:
            self._trust = _Trust(head, time.monotonic() + _TRUST_SECONDS)

    def distrust(self) -> None:
        self._trust = None

    def distrust_before(self, position: int) -> None:
        """Never again trust a head before `position` without asking the storage."""
        self._lowest_trusted_position = max(self._lowest_trusted_position, position)

    def _is_trusted(self, head: Head | None) -> bool:
        trust = self._trust
        position = head.position if head else 0
        if trust is None or position < self._lowest_trusted_position:
            return False
        return trust.head == head and time.monotonic() < trust.until

    def _is_still_format_1(self) -> bool:
        """Return False if the storage has been upgraded, so that a catalog of format 1 is an old backup."""
        marker = layout.read_marker(self._blobs) or self._marker
        if marker.format != 1:
            self.distrust()
            return False
        self.trust(None)
        return True

    def _has_record(self, number: int) -> bool:
        return journal.hash_at(self._blobs, number) is not None

    def _is_in_journal(self, database: Database, head: Head) -> bool:
        """Return whether the journal has the head's blob, and raise if that holds another record."""
        if head.position == 0:
            return False
        stored = journal.hash_at(self._blobs, head.position)
        if stored is None:
            return False
        # A record that is only damaged does not contradict the catalog's copy. `check` reports it.
        if stored != head.hash and head.position in journal.lines_at(self._blobs, head.position):
            raise _other_history_error(database)
        return True

    def _roll_forward(self, database: Database, connection: sa.Connection, head: Head) -> None:
        """Apply the records after `head` one by one. Where that cannot be done, rebuild the catalog."""
        for _ in range(_MAX_RECORDS_TO_APPLY):
            number = head.position + 1
            lines = journal.lines_at(self._blobs, number)
            line = lines.get(number, b"")
            record = journal.record_in(line)
            # A blob of a backup may hold later records too, which take effect together with its own.
            if record is None or record.previous != head.hash or max(lines) > number:
                break
            contents = self._contents_for(connection, record)
            if contents is None:
                break
            journal_catalog.apply(connection, record, line, contents)
            head = Head(record.number, journal.hash_in(line))
            if not self._has_record(head.position + 1):
                return
        self._rebuild(database, connection, head)

    def _contents_for(self, connection: sa.Connection, record: Record) -> dict[str, ManifestContents] | None:
        """Return the manifests that a record saves, by digest, or None if it cannot be applied by itself.

        Records do not say where chunks lie. So one can be applied only if this catalog knows the packs as
        the writer's catalog did, which is so after the writer was killed.
        """
        by_digest = {}
        for event in record.events:
            if isinstance(event, journal.Saved):
                contents = read_contents(self._blobs, event.manifest, event.digest)
                if contents is None:
                    return None
                leased = chunk_catalog.intact_leases(connection, event.upload)
                if not leased.keys() >= set(contents.digests):
                    return None
                by_digest[event.digest] = contents
            elif isinstance(event, journal.Swept):
                if any(journal_catalog.keys_in_use(connection, batch) for batch in in_batches(event.keys)):
                    return None
            elif isinstance(event, journal.Numbered | journal.Resumed):
                return None
        return by_digest

    def _rebuild(self, database: Database, connection: sa.Connection, head: Head) -> None:
        """Rebuild the catalog, unless records are lost or contradict it. Only `recover` may accept that."""
        numbers = journal.numbers_in(self._blobs)
        stored = journal.read_all(self._blobs, numbers)
        lines = journal.in_order(stored)
        state = replay(lines)
        if not state.is_unbroken or state.position < max(numbers, default=0):
            raise CorruptionError(
                f"The catalog {database.label} is behind its journal, in which a record is damaged or "
                f"missing. {RECOVER_ADVICE}"
            )
        if head.position in stored and journal.hash_in(stored[head.position]) != head.hash:
            raise _other_history_error(database)
        rebuild(self._blobs, connection, lines)


def require_unbroken(database: Database, state: JournalState, head: Head) -> None:
    """Raise unless the catalog's copy of the journal, replayed into `state`, leads unbroken to `head`."""
    if not state.is_unbroken or (state.position, state.head) != (head.position, head.hash):
        raise database.damaged("its copy of the journal fails its hashes")


def _other_history_error(database: Database) -> CorruptionError:
    return CorruptionError(
        f"The catalog {database.label} has another history than the journal. {RECOVER_ADVICE}"
    )
