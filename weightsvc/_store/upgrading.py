"""Upgrading what an earlier release has stored: a catalog with older tables, or a store with no journal.

Format 1 has no journal. Nor has a backup of any format that was made as the manual of format 1 says, from the
catalog, the packs and the manifests. Only for these does a write take records from the catalog.
"""

import sqlalchemy as sa

from weightsvc._store import journal
from weightsvc._store.blobs import Blobs
from weightsvc._store.catalog import format_1, journal_catalog, schema
from weightsvc._store.catalog.database import Database
from weightsvc._store.reducer import JournalState, replay


def upgrade_catalog(blobs: Blobs, database: Database, connection: sa.Connection) -> None:
    """Migrate a catalog to the current tables. One of format 1 gets a first record that says what it holds.

    That record goes only into the catalog. `begin_journal` stores it once the migration is committed, and so
    has shut out any process of format 1.
    """
    if database.revision_in(connection) != format_1.REVISION:
        database.migrate(connection)
        return
    database.check_integrity(connection)
    database.migrate(connection)
    if journal.numbers_in(blobs):
        # The catalog is a backup from before the upgrade. The follower will fill it from the journal.
        journal_catalog.clear(connection)
        return
    record = format_1.first_record(connection)
    if record.events:
        state = replay([journal.line_of(record)])
        # The catalog has the models, the versions and the tags already.
        rows = journal_catalog.rows_of(state)
        del rows[schema.history], rows[schema.records]
        journal_catalog.store(connection, state, before=rows)


def begin_journal(blobs: Blobs, state: JournalState) -> None:
    """Give a storage that has no journal the catalog's records, replayed into `state`, in a single blob."""
    journal.write(blobs, state.position, reversed(journal.in_order(state.lines)))
