"""From an upload's chunks to a version: first the manifest, and then one record."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import sqlalchemy as sa

from weightsvc._base.errors import ConflictError, FormatError
from weightsvc._checkpoint.reader import Entry
from weightsvc._registry.access import Actor
from weightsvc._registry.backend import Version
from weightsvc._registry.chunking import digest_of
from weightsvc._registry.manifest import Manifest
from weightsvc._store import journal as events
from weightsvc._store import layout
from weightsvc._store.catalog import chunk_catalog, journal_catalog, version_catalog
from weightsvc._store.catalog.chunk_catalog import Lease
from weightsvc._store.catalog.database import now
from weightsvc._store.catalog.journal_catalog import Contents
from weightsvc._store.persistence import Persistence


def publish(
    persistence: Persistence,
    model: str,
    upload: str,
    manifest: Manifest,
    encoded: bytes,
    tag: str | None,
    by: Actor,
    parents: Sequence[str] = (),
    draft_of: Callable[[sa.Connection], str | None] = lambda _: None,
) -> Version:
    """`draft_of` names the draft that this commits, or raises if that has changed meanwhile."""
    digest = digest_of(encoded).hex()
    with persistence.reading(model) as connection:
        if earlier := _earlier_commit(connection, model, upload, digest):
            return earlier
        leases = chunk_catalog.intact_leases(connection, upload)
    size, used = account_for_chunks(manifest.chunk_sizes(), leases)
    key = layout.new_key(layout.MANIFESTS, upload)
    persistence.manifests.write(key, digest, manifest, encoded)

    def commit(connection: sa.Connection) -> Version:
        if earlier := _earlier_commit(connection, model, upload, digest):
            return earlier
        number = journal_catalog.next_number(connection, model)
        new_size = sum(leases[chunk].new_size for chunk in used)
        saved = events.Saved(
            *(model, number, digest, upload, key, now(), len(manifest.lookup.listed), size, new_size),
            draft=draft_of(connection),
            parents=tuple(parents),
        )
        tagged = version_catalog.tagging(connection, model, tag, number) if tag else []
        persistence.record(connection, [saved, *tagged], by, {digest: Contents(manifest.metadata, used)})
        return version_catalog.describe_one(connection, version_catalog.find(connection, model, str(number)))

    return persistence.change(model, commit)


def _earlier_commit(connection: sa.Connection, model: str, upload: str, digest: str) -> Version | None:
    """Return the version that an upload has already become, or else check that it is still open."""
    row = version_catalog.made_by(connection, model, upload)
    if row is None:
        chunk_catalog.require_upload(connection, model, upload)
        return None
    if row.digest != digest:
        raise ConflictError(f"This upload has already become {model}:{row.number}, with other contents.")
    return version_catalog.describe_one(connection, row)


def account_for_chunks(
    needed: Iterable[tuple[Entry, bytes, int | None]], leases: Mapping[bytes, Lease]
) -> tuple[int, set[bytes]]:
    """Check that the upload holds every chunk that is needed. Return their total size and digests."""
    total, used = 0, set()
    for entry, digest, size in needed:
        lease = leases.get(digest)
        if lease is None:
            raise ConflictError(f"A chunk of {entry.name!r} was not uploaded, or is damaged. Send it again.")
        if size not in (None, lease.size):
            raise FormatError(
                f"A chunk of {entry.name!r} has {lease.size} bytes, but its shape needs {size}."
            )
        total += lease.size
        used.add(digest)
    return total, used
