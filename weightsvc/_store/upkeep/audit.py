"""What gc, check and recover share: comparing the catalog with the journal, and going through what is stored.

They run beside pushes and beside each other. So the functions here allow for a version that is purged or
healed while they read it.
"""

import contextlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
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
from weightsvc._store.persistence import Persistence
from weightsvc._store.reducer import JournalState, replay

# The columns that follow from the manifests, and not from the journal.
_FROM_MANIFESTS = ("manifest", "metadata")


def audit(persistence: Persistence) -> JournalState:
    """Return what the journal says, and raise CorruptionError if the catalog says anything else.

    It replays the catalog's copy of the journal, which the hashes tie to the last record in the storage.
    """
    database = persistence.database
    last_record = persistence.last_record()
    with persistence.reading() as connection:
        database.check_integrity(connection)
        head = persistence.head_in(connection)
        if head is None:
            # A catalog of format 1 has no journal to disagree with.
            return replay([journal.line_of(format_1.first_record(connection))])
        found = {
            table: _comparable(table, connection.execute(sa.select(table)))
            for table in journal_catalog.TABLES
        }
        valid_tokens = set(connection.scalars(sa.select(schema.tokens.c.id).where(~schema.tokens.c.revoked)))
        is_closed = tokens.were_ever_made(connection)

    state = replay(line for _, line, _ in sorted(found[schema.records]))
    require_unbroken(database, state, head)
    if state.position < last_record:
        raise CorruptionError(f"The journal of {persistence.blobs.label} has lost a record. {RECOVER_ADVICE}")
    for table, expected in journal_catalog.rows_of(state).items():
        if found.pop(table) != _comparable(table, expected):
            raise database.damaged(f"its table {table.name} disagrees with the journal")
    if valid_tokens & state.revoked_tokens:
        raise database.damaged("it accepts a token that was revoked")
    if state.is_closed and not is_closed:
        raise database.damaged("it has forgotten that the registry had a token")
    return state


def _comparable(table: sa.Table, rows: Iterable[Sequence[Any]]) -> set[tuple[Any, ...]]:
    """Return the rows with only the values that the journal decides."""
    if table not in (schema.versions, schema.deleted):
        return set(map(tuple, rows))
    comparable = set()
    for row in rows:
        values = dict(zip(table.c.keys(), row, strict=True))
        # The upgrade from format 1 leaves the parents NULL.
        values["parents"] = values["parents"] or "[]"
        comparable.add(tuple(value for name, value in values.items() if name not in _FROM_MANIFESTS))
    return comparable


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


def chunks_by_owner(connection: sa.Connection, owner: sa.Column[str]) -> defaultdict[str, set[bytes]]:
    """Return the chunks that each model uses, or that each upload has leased, by that table's column."""
    chunks = defaultdict(set)
    for name, digest in connection.execute(sa.select(owner, owner.table.c.digest)):
        chunks[name].add(digest)
    return chunks


def rows_in_pack(persistence: Persistence, pack: str) -> dict[bytes, chunk_catalog.Row]:
    """Return the rows of the chunks that the catalog places in a pack, and of their bases."""
    with persistence.reading() as connection:
        digests = connection.scalars(sa.select(schema.chunks.c.digest).filter_by(pack=pack))
        return chunk_catalog.rows_of(connection, digests)


class UnexplainedManifest(NamedTuple):
    """A stray, which may be the manifest of a lost version."""

    key: str
    digest: str
    manifest: Manifest


def unexplained_keys(connection: sa.Connection, state: JournalState, listed: Collection[str]) -> list[str]:
    """Return the keys of the strays among the listed blobs. gc spares them, and `recover` can adopt them.

    A stray is a manifest that no version has, and that no record and no open upload accounts for. A record of
    another history accounts for nothing. List the blobs before the transaction begins, so that it knows the
    upload of each.
    """
    known_uploads = state.ended_uploads.union(connection.scalars(sa.select(schema.uploads.c.id)))
    in_use = {version.manifest for version in unpurged_versions(connection)}

    def is_stray(key: str) -> bool:
        if not key.startswith(layout.MANIFESTS) or not layout.is_finished(key):
            return False
        if key in in_use or key in state.swept:
            return False
        return key in state.displaced or layout.upload_of(key) not in known_uploads

    return sorted(filter(is_stray, listed))


def read_unexplained(blobs: Blobs, keys: Collection[str]) -> Iterator[UnexplainedManifest]:
    """Yield the manifests with these keys, but for those that are damaged or gone."""
    for key in keys:
        with contextlib.suppress(FormatError, NotFoundError):
            data = blobs.get(key)
            yield UnexplainedManifest(key, digest_of(data).hex(), decode_manifest(data))
