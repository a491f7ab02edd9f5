"""What gc, check and recover share: comparing the catalog with the journal, and going through what is stored.

They run beside pushes and beside each other. So the functions here allow for a version that is purged or
healed while they read it.
"""

import contextlib
import json
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import sqlalchemy as sa

from weightsvc._base.errors import CorruptionError, FormatError, NotFoundError
from weightsvc._registry.chunking import digest_of
from weightsvc._registry.manifest import Manifest, decode_manifest
from weightsvc._store import journal, layout
from weightsvc._store.blobs import Blobs
from weightsvc._store.catalog import chunk_catalog, format_1, journal_catalog, schema, tokens
from weightsvc._store.catalog.database import RECOVER_ADVICE
from weightsvc._store.follower import require_unbroken
from weightsvc._store.journal import JournalState
from weightsvc._store.persistence import Persistence

# Sets of rows, by the name that an error gives to their table.
_Tables = dict[str, set[tuple[Any, ...]]]


def audit(persistence: Persistence) -> JournalState:
    """Return what the journal says, and raise CorruptionError if the catalog says anything else."""
    database = persistence.database
    last_record = persistence.last_record()
    with persistence.reading() as connection:
        database.check_integrity(connection)
        head = persistence.head_in(connection)
        if head is None:
            lines = [journal.line_of(format_1.first_record(connection))]
        else:
            lines = journal_catalog.lines_after(connection, 0)
        found = _tables_in_catalog(connection)
        valid_tokens = set(connection.scalars(sa.select(schema.tokens.c.id).where(~schema.tokens.c.revoked)))
        is_closed = tokens.were_ever_made(connection)

    state = journal.replay(lines)
    if head is not None:
        require_unbroken(database, state, head)
    if state.position < last_record:
        raise CorruptionError(f"The journal of {persistence.blobs.label} has lost a record. {RECOVER_ADVICE}")
    for name, expected in _tables_in_journal(state).items():
        if found[name] != expected:
            raise database.damaged(f"its {name} are not those of the journal")
    if valid_tokens & state.revoked_tokens:
        raise database.damaged("it accepts a token that was revoked")
    if state.is_closed and not is_closed:
        raise database.damaged("it has forgotten that the registry had a token")
    return state


def _tables_in_catalog(connection: sa.Connection) -> _Tables:
    def rows(*columns: Any) -> set[tuple[Any, ...]]:
        return set(map(tuple, connection.execute(sa.select(*columns))))

    return {
        "versions": rows(*schema.versions.c["model", "number", "digest"]),
        "deleted versions": rows(*schema.deleted.c["model", "number", "digest", "record", "tags"]),
        "tags": rows(*schema.tags.c),
        "numbers": rows(*schema.models.c),
    }


def _tables_in_journal(state: JournalState) -> _Tables:
    live: set[tuple[Any, ...]] = set()
    deleted: set[tuple[Any, ...]] = set()
    for (model, number), version in state.versions.items():
        row = model, number, version.saved.digest
        if version.deletion is None:
            live.add(row)
        else:
            deleted.add((*row, version.deletion.record, json.dumps(version.deletion.tags)))
    return {
        "versions": live,
        "deleted versions": deleted,
        "tags": {(model, tag, number) for (model, tag), number in state.live_tags().items()},
        "numbers": set(state.last_numbers.items()),
    }


def advance(persistence: Persistence, connection: sa.Connection, state: JournalState) -> None:
    """Add to the state of an earlier `audit` the records that have been written since."""
    head = persistence.head_in(connection)
    if head is None:
        return
    for line in journal_catalog.lines_after(connection, state.position):
        state.add(line)
    require_unbroken(persistence.database, state, head)


class StoredVersion(NamedTuple):
    """A version, with the digest and the key of its manifest."""

    model: str
    number: int
    digest: str
    manifest: str

    @property
    def ref(self) -> str:
        return f"{self.model}:{self.number}"


def live_versions(connection: sa.Connection) -> list[StoredVersion]:
    return _versions_in(connection, schema.versions)


def unpurged_versions(connection: sa.Connection, **columns: object) -> list[StoredVersion]:
    """Return the live and the deleted versions, or those of them whose columns have the given values."""
    live = _versions_in(connection, schema.versions, **columns)
    return live + _versions_in(connection, schema.deleted, **columns)


def _versions_in(connection: sa.Connection, table: sa.Table, **columns: object) -> list[StoredVersion]:
    query = sa.select(*table.c[*StoredVersion._fields]).filter_by(**columns)
    rows = connection.execute(query.order_by(table.c.model, table.c.number))
    return [StoredVersion._make(row) for row in rows]


def manifest_of(persistence: Persistence, version: StoredVersion) -> Manifest | None:
    """Read a manifest from the storage, past any cache. Return None if the version was purged meanwhile."""
    try:
        return decode_manifest(persistence.manifests.read(version.manifest, version.digest, version.ref))
    except CorruptionError:
        with persistence.reading() as connection:
            current = unpurged_versions(connection, model=version.model, number=version.number)
        if not current:
            return None
        if current[0] == version:
            raise
    # A push has healed the manifest, which put it into another blob.
    return manifest_of(persistence, current[0])


def rows_in_pack(persistence: Persistence, pack: str) -> dict[bytes, chunk_catalog.Row]:
    """Return the rows of the chunks that the catalog places in a pack, and of their bases."""
    with persistence.reading() as connection:
        digests = connection.scalars(sa.select(schema.chunks.c.digest).filter_by(pack=pack))
        return chunk_catalog.rows_of(connection, digests)


class UnexplainedManifest(NamedTuple):
    """A manifest that no record and no open upload accounts for. It may be that of a lost version."""

    key: str
    digest: str
    manifest: Manifest


def unexplained_keys(connection: sa.Connection, state: JournalState, listed: Collection[str]) -> list[str]:
    """Return the keys of the unexplained manifests among the listed blobs.

    List the blobs before the transaction begins, so that it knows the upload of each.
    """
    known_uploads = state.ended_uploads.union(connection.scalars(sa.select(schema.uploads.c.id)))
    known_keys = state.swept.union(version.manifest for version in unpurged_versions(connection))
    manifests = [key for key in listed if key.startswith(layout.MANIFESTS) and layout.is_finished(key)]
    return sorted(
        key for key in manifests if key not in known_keys and layout.upload_of(key) not in known_uploads
    )


def read_unexplained(blobs: Blobs, keys: Collection[str]) -> Iterator[UnexplainedManifest]:
    """Yield the manifests with these keys, but for those that are damaged or gone."""
    for key in keys:
        with contextlib.suppress(FormatError, NotFoundError):
            data = blobs.get(key)
            yield UnexplainedManifest(key, digest_of(data).hex(), decode_manifest(data))
