"""Holding the catalog to the journal, before anything is deleted on its word."""

import contextlib
import json
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import sqlalchemy as sa

from weightsvc._base.errors import CorruptionError, FormatError, NotFoundError
from weightsvc._registry.chunking import digest_of
from weightsvc._registry.manifest import Manifest, decode_manifest
from weightsvc._store import journal as events
from weightsvc._store import journal as lines
from weightsvc._store import layout
from weightsvc._store.blobs import Blobs
from weightsvc._store.catalog import chunk_catalog, format_1, journal_catalog
from weightsvc._store.catalog.database import ADVICE, now
from weightsvc._store.catalog.schema import chunks, deleted, models, tags, tokens, uploads, versions
from weightsvc._store.catalog.tokens import were_ever_made
from weightsvc._store.indexing import require_whole
from weightsvc._store.journal import State
from weightsvc._store.persistence import Persistence


def audit(persistence: Persistence) -> State:
    """Return what the journal says. Raise CorruptionError if the catalog says anything else."""
    database, state = persistence.database, State()
    last = persistence.last_record()
    with persistence.reading() as connection:
        database.check_integrity(connection)
        if head := persistence.head_in(connection):
            held = journal_catalog.lines_after(connection, 0)
        else:
            held = [lines.line_of(events.Record(1, "", now(), tuple(format_1.first_events(connection))))]
        found = {
            "versions": _rows(connection, *versions.c["model", "number", "digest"]),
            "deleted versions": _rows(connection, *deleted.c["model", "number", "digest", "record", "tags"]),
            "tags": _rows(connection, *tags.c),
            "numbers": _rows(connection, *models.c),
        }
        valid = set(connection.scalars(sa.select(tokens.c.id).where(~tokens.c.revoked)))
        is_closed = were_ever_made(connection)
    for line in held:
        state.add(line)
    if head:
        require_whole(database, state, head)
    if state.position < last:
        raise CorruptionError(f"The journal of {persistence.blobs.label} has lost a record. {ADVICE}")
    expected = {
        "versions": {(*key, kept.saved.digest) for key, kept in state.live().items()},
        "deleted versions": {
            (*key, kept.saved.digest, kept.deletion[0], json.dumps(kept.deletion[1]))
            for key, kept in state.versions.items()
            if kept.deletion
        },
        "tags": {(*key, number) for key, number in state.live_tags().items()},
        "numbers": set(state.numbers.items()),
    }
    for what in (what for what in found if found[what] != expected[what]):
        raise database.damaged(f"its {what} are not those of the journal")
    if valid & state.revoked:
        raise database.damaged("it has a token that was revoked")
    if state.is_closed and not is_closed:
        raise database.damaged("it has forgotten that it had a token")
    return state


def advance(persistence: Persistence, connection: sa.Connection, state: State) -> None:
    """Add what has been recorded since."""
    if head := persistence.head_in(connection):
        for line in journal_catalog.lines_after(connection, state.position):
            state.add(line)
        require_whole(persistence.database, state, head)


def _rows(connection: sa.Connection, *columns: Any) -> set[tuple[Any, ...]]:
    return set(map(tuple, connection.execute(sa.select(*columns))))


# Going through all that is stored, while others change it.


VERSIONS, DELETED = (
    sa.select(*table.c["model", "number", "digest", "manifest"]).order_by(table.c.model, table.c.number)
    for table in (versions, deleted)
)


def kept_versions(connection: sa.Connection, **which: Any) -> list[Any]:
    """Those that are deleted count until gc has purged them."""
    return [row for query in (VERSIONS, DELETED) for row in connection.execute(query.filter_by(**which))]


def manifest_of(persistence: Persistence, version: Any) -> Manifest | None:
    """Read it from storage, past any cache. Return None if the version has been purged meanwhile."""
    try:
        label = f"{version.model}:{version.number}"
        return decode_manifest(persistence.manifests.read(version.manifest, version.digest, label))
    except CorruptionError:
        with persistence.reading() as connection:
            again = next(iter(kept_versions(connection, model=version.model, number=version.number)), None)
        if again == version:
            raise
        return None if again is None else manifest_of(persistence, again)


def rows_in(persistence: Persistence, pack: str) -> dict[bytes, Any]:
    """Return the rows of the chunks that the catalog places in a pack, and of their bases."""
    with persistence.reading() as connection:
        return chunk_catalog.rows_of(
            connection, connection.scalars(sa.select(chunks.c.digest).filter_by(pack=pack))
        )


# Manifests that no record and no upload explains. Each may be a version whose record or catalog was lost.


class StrayManifest(NamedTuple):
    key: str
    digest: str
    manifest: Manifest


def stray_keys(connection: sa.Connection, state: State, listed: Collection[str]) -> list[str]:
    """The blobs must have been listed first, so that the catalog is read after each one's upload began."""
    explained = state.uploads.union(connection.scalars(sa.select(uploads.c.id)))
    used = state.swept.union(version.manifest for version in kept_versions(connection))
    manifests = (key for key in listed if key.startswith(layout.MANIFESTS) and layout.is_finished(key))
    return sorted(key for key in manifests if key not in used and layout.upload_of(key) not in explained)


def read_strays(blobs: Blobs, keys: Collection[str]) -> Iterator[StrayManifest]:
    """Those that are damaged are left out."""
    for key in keys:
        with contextlib.suppress(FormatError, NotFoundError):
            yield StrayManifest(key, digest_of(data := blobs.get(key)).hex(), decode_manifest(data))
