"""`weightsvc gc`: freeing space while pushes and reads go on.

After an audit of the catalog, gc takes these steps. docs/storage.md says why each is safe.

1. It records what has expired: old versions, deleted versions and idle uploads.
2. It drops the catalog's rows for the chunks that nothing needs any more.
3. It deletes the orphans, which are the blobs that the catalog no longer refers to.
4. It rewrites the patches of dead bases, repacks the packs that are mostly dead, and deletes orphans again.
"""

import contextlib
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import sqlalchemy as sa

from weightsvc._base.errors import CorruptionError, DiskFullError, NotFoundError
from weightsvc._base.names import suggest
from weightsvc._base.threads import batches
from weightsvc._registry.access import Actor
from weightsvc._registry.backend import Collected, Retention
from weightsvc._store import journal, layout
from weightsvc._store.catalog import chunk_catalog, journal_catalog
from weightsvc._store.catalog.database import VALUES_PER_QUERY, in_batches, now
from weightsvc._store.catalog.schema import chunks, leases, models, packs, uploads, uses
from weightsvc._store.journal import JournalState, VersionKey
from weightsvc._store.packs import footprint
from weightsvc._store.persistence import Persistence
from weightsvc._store.upkeep.audit import (
    StoredVersion,
    advance,
    audit,
    manifest_of,
    read_unexplained,
    unexplained_keys,
    unpurged_versions,
)
from weightsvc._store.upkeep.orphans import find_needed
from weightsvc._store.upkeep.repacking import (
    NEW_PACK_BYTES,
    group_for_repacking,
    make_moves,
    mostly_dead_packs,
    plan_rewrites,
    repack,
)

# In microseconds, as the catalog keeps times.
_HOUR = 3600 * 10**6
# How long a push and a draft may be idle, by default.
_UPLOAD_HOURS, _DRAFT_HOURS = 24, 7 * 24
# On a full disk a transaction changes this few rows, so that SQLite's rollback journal fits in the reserve.
_ROWS_ON_A_FULL_DISK = 32
_PROOF_ATTEMPTS = 3

# Conditions on a row of `chunks`.
_IS_UNUSED = ~sa.exists().where(uses.c.digest == chunks.c.digest)
_IS_UNLEASED = ~sa.exists().where(leases.c.digest == chunks.c.digest)
_IS_NO_BASE = ~sa.exists().where(chunks.alias("patches").c.base == chunks.c.digest)


def collect(persistence: Persistence, retention: Retention, dry_run: bool, by: Actor) -> Collected:
    """Run gc, and report what it removed. A dry run changes nothing, and reports what gc would remove."""
    if dry_run:
        return _Collector(persistence, retention, by).dry_run()
    collector = None
    try:
        _upgrade(persistence)
        collector = _Collector(persistence, retention, by)
        collector.run(is_disk_full=False)
    except DiskFullError:
        with persistence.using_reserve():
            _upgrade(persistence)
            # The same collector goes on, so that its report includes what it has removed so far.
            collector = collector or _Collector(persistence, retention, by)
            collector.run(is_disk_full=True)
    with contextlib.suppress(DiskFullError):
        persistence.keep_reserve()
    return collector.report()


def _upgrade(persistence: Persistence) -> None:
    """Upgrade a store of format 1, as any write transaction does, so that the audit is of its journal."""
    with persistence.writing():
        pass


@dataclass
class _Expired:
    """The versions to delete, the versions to purge, and the rows of the uploads to abandon."""

    deleted: list[VersionKey] = field(default_factory=list)
    purged: list[VersionKey] = field(default_factory=list)
    uploads: list[sa.Row[Any]] = field(default_factory=list)

    def extend(self, more: "_Expired") -> None:
        self.deleted += more.deleted
        self.purged += more.purged
        self.uploads += more.uploads

    def as_events(self) -> list[journal.AnyEvent]:
        events: list[journal.AnyEvent] = [journal.Deleted(*key) for key in self.deleted]
        events += [journal.Purged(*key) for key in self.purged]
        if self.uploads:
            events.append(journal.Abandoned(tuple(upload.id for upload in self.uploads)))
        return events


def _find_expired(connection: sa.Connection, state: JournalState, retention: Retention) -> _Expired:
    """Return the versions and the uploads that `retention` no longer keeps."""

    def is_in_scope(model: str) -> bool:
        return retention.model is None or model == retention.model

    def may_go(key: VersionKey) -> bool:
        age = now() - state.versions[key].touched
        if retention.keep_days and age < retention.keep_days * 24 * _HOUR:
            return False
        return is_in_scope(key[0])

    open_uploads = [row for row in connection.execute(sa.select(uploads)) if is_in_scope(row.model)]
    if retention.model and retention.model not in state.last_numbers and not open_uploads:
        hint = suggest(retention.model, state.last_numbers)
        raise NotFoundError(f"No model {retention.model!r} in the registry.{hint}")
    deleted = [key for key in _old_untagged_versions(state, retention.keep_last) if may_go(key)]
    purged = [key for key, version in state.versions.items() if version.deletion and may_go(key)]
    # With `keep_days`, a version that is deleted now can be undeleted for that long.
    if not retention.keep_days:
        purged += deleted
    return _Expired(deleted, purged, [row for row in open_uploads if _is_idle(row, retention.expire_hours)])


def _old_untagged_versions(state: JournalState, keep_last: int | None) -> list[VersionKey]:
    """Return the live versions that have no tag, and are not among the last `keep_last` of their model."""
    if not keep_last:
        return []
    by_model = defaultdict(list)
    for model, number in sorted(state.live_versions()):
        by_model[model].append((model, number))
    tagged = {(model, number) for (model, _), number in state.tags.items()}
    older = []
    for versions in by_model.values():
        older += versions[:-keep_last]
    return [version for version in older if version not in tagged]


def _is_idle(upload: sa.Row[Any], hours: float | None) -> bool:
    if hours is None:
        hours = _DRAFT_HOURS if upload.draft else _UPLOAD_HOURS
    return bool(now() - upload.touched > hours * _HOUR)


class _Released(NamedTuple):
    """The chunks that a model no longer uses, as found when its last version had this number."""

    model: str
    digests: list[bytes]
    last_number: int


class _Orphans(NamedTuple):
    """The sizes of the orphans by key, and the versions that the catalog had when they were found."""

    sizes: dict[str, int]
    versions: list[StoredVersion]


class _Collector:
    """One run of gc, with its counts. Making it audits the catalog."""

    def __init__(self, persistence: Persistence, retention: Retention, by: Actor) -> None:
        self._persistence, self._retention, self._by = persistence, retention, by
        self._state = audit(persistence)
        self._expired = _Expired()
        self._dropped_chunks = self._repacked_packs = self._freed_bytes = 0
        self._rows_per_transaction = VALUES_PER_QUERY
        listed = persistence.blobs.sizes(layout.MANIFESTS)
        with persistence.reading() as connection:
            advance(persistence, connection, self._state)
            self._unexplained_keys = unexplained_keys(connection, self._state, listed)
        # An unexplained manifest may be that of a lost version, so its chunks are spared.
        self._unexplained_chunks: set[bytes] = set()
        for unexplained in read_unexplained(persistence.blobs, self._unexplained_keys):
            self._unexplained_chunks.update(unexplained.manifest.digests())

    def run(self, *, is_disk_full: bool) -> None:
        self._rows_per_transaction = _ROWS_ON_A_FULL_DISK if is_disk_full else VALUES_PER_QUERY
        self._expired.extend(self._persistence.change(None, self._record_expired))
        self._drop_uses(self._find_released(()))
        self._drop_dead_chunks()
        # This comes before the rewriting and the repacking, which need room.
        self._delete_orphans()
        has_rewritten = not is_disk_full and self._rewrite_patches()
        has_repacked = self._repack(is_disk_full=is_disk_full)
        if has_rewritten or has_repacked:
            self._delete_orphans()

    def dry_run(self) -> Collected:
        """Report what `run` would remove. Each step assumes the outcome of those before it."""
        with self._persistence.reading() as connection:
            advance(self._persistence, connection, self._state)
            self._expired = _find_expired(connection, self._state, self._retention)
        dead, rewritten = self._predict_chunks()
        with self._persistence.reading() as connection:
            repacked = mostly_dead_packs(connection, dead | rewritten.keys())
        orphans = self._find_orphans(self._expired, repacked)
        to_prove = {key: size for key, size in orphans.sizes.items() if key not in repacked}
        needed = find_needed(self._persistence, to_prove, orphans.versions, self._unexplained_chunks)
        spared = needed.surely | needed.perhaps

        deleted_bytes = sum(size for key, size in orphans.sizes.items() if key not in spared)
        written_bytes = sum(repacked.values()) + sum(rewritten.values())
        self._freed_bytes = deleted_bytes - written_bytes
        self._dropped_chunks = len(dead)
        self._repacked_packs = sum(1 for live_bytes in repacked.values() if live_bytes)
        return self.report()

    def report(self) -> Collected:
        return Collected(
            versions=[f"{model}:{number}" for model, number in self._expired.deleted],
            drafts=[f"{upload.model}/{upload.draft}" for upload in self._expired.uploads if upload.draft],
            chunks=self._dropped_chunks,
            repacked=self._repacked_packs,
            freed=max(self._freed_bytes, 0),
            strays=len(self._unexplained_keys),
        )

    def _predict_chunks(self) -> tuple[set[bytes], dict[bytes, int]]:
        """Return the chunks that `run` would drop, and the new sizes of the patches that it would rewrite."""
        released = self._find_released(set(self._expired.purged))
        dropped_uses = {(digest, model) for model, digests, _ in released for digest in digests}
        abandoned = {upload.id for upload in self._expired.uploads}
        with self._persistence.reading() as connection:
            live = self._live_chunks(connection, dropped_uses, abandoned)
            stored = set(connection.scalars(sa.select(chunks.c.digest)))
            base_of = chunk_catalog.bases_by_patch(connection)
            rows = chunk_catalog.rows_of(connection, live & base_of.keys())
        rewritten = {}
        for move in plan_rewrites(self._persistence.blobs, rows, live):
            for item in move.items:
                rewritten[item.digest] = footprint(len(item.data))
                if item.base:
                    base_of[item.digest] = item.base
                else:
                    del base_of[item.digest]
        return stored - chunk_catalog.with_bases(live, base_of), rewritten

    def _record_expired(self, connection: sa.Connection) -> _Expired:
        advance(self._persistence, connection, self._state)
        expired = _find_expired(connection, self._state, self._retention)
        self._persistence.record(connection, expired.as_events(), self._by)
        return expired

    def _find_released(self, assumed_purged: Collection[VersionKey]) -> list[_Released]:
        """Return for each model the chunks that the catalog lists for it, but none of its manifests do."""
        released = []
        with self._persistence.reading() as connection:
            names = connection.scalars(sa.select(models.c.name)).all()
        for model in names:
            with self._persistence.reading() as connection:
                last = connection.execute(sa.select(models.c.last_number).filter_by(name=model)).scalar_one()
                versions = unpurged_versions(connection, model=model)
                used = set(connection.scalars(sa.select(uses.c.digest).filter_by(model=model)))
            remaining = [version for version in versions if (model, version.number) not in assumed_purged]
            try:
                needed = self._chunks_of(remaining)
            except CorruptionError:
                # Nobody knows what that version needs, so its model keeps everything. `check` reports it.
                continue
            if not needed <= used:
                raise self._persistence.database.damaged(f"it lacks chunks that {model!r} uses")
            released.append(_Released(model, sorted(used - needed), last))
        return released

    def _chunks_of(self, versions: Sequence[StoredVersion]) -> set[bytes]:
        digests: set[bytes] = set()
        for version in versions:
            manifest = manifest_of(self._persistence, version)
            if manifest is not None:
                digests.update(manifest.digests())
        return digests

    def _drop_uses(self, released: Sequence[_Released]) -> None:
        for model, digests, last_number in released:
            # A version that was committed since has raised the number in the uses of its chunks.
            not_renewed = sa.delete(uses).filter_by(model=model).where(uses.c.last_number <= last_number)
            for batch in in_batches(digests, self._rows_per_transaction):
                with self._persistence.writing() as connection:
                    connection.execute(not_renewed.where(uses.c.digest.in_(batch)))

    def _drop_dead_chunks(self) -> None:
        """Drop the rows of the chunks that no model uses, no upload has leased and no patch builds on."""
        with self._persistence.reading() as connection:
            unused = set(connection.scalars(sa.select(chunks.c.digest).where(_IS_UNUSED, _IS_UNLEASED)))
            base_of = chunk_catalog.bases_by_patch(connection)
        unused -= self._unexplained_chunks
        # A push may have come to need a chunk since, so the deletion checks everything again.
        still_dead = sa.delete(chunks).where(_IS_UNUSED, _IS_UNLEASED, _IS_NO_BASE)
        # Each round drops the chunks that are no bases, which may free their bases for the next.
        while dead := unused.difference(base_of.values()):
            for batch in in_batches(sorted(dead), self._rows_per_transaction):
                with self._persistence.writing() as connection:
                    result = connection.execute(still_dead.where(chunks.c.digest.in_(batch)))
                    self._dropped_chunks += result.rowcount
            unused -= dead
            base_of = {digest: base for digest, base in base_of.items() if digest not in dead}

    def _live_chunks(
        self,
        connection: sa.Connection,
        assumed_dropped: Collection[tuple[bytes, str]] = (),
        assumed_abandoned: Collection[str] = (),
    ) -> set[bytes]:
        """Return the chunks that are needed for their own sake, and not only as bases.

        A dry run names the uses, as (digest, model), and the uploads that it assumes to be gone.
        """
        live = set(self._unexplained_chunks)
        used = connection.execute(sa.select(uses.c.digest, uses.c.model))
        live.update(digest for digest, model in used if (digest, model) not in assumed_dropped)
        leased = connection.execute(sa.select(leases.c.digest, leases.c.upload))
        live.update(digest for digest, upload in leased if upload not in assumed_abandoned)
        return live

    def _rewrite_patches(self) -> bool:
        """Free the chunks that are kept only as bases, where that pays. Return whether it did."""
        with self._persistence.reading() as connection:
            patches = chunk_catalog.bases_by_patch(connection).keys()
            if not patches:
                return False
            live = self._live_chunks(connection)
            rows = chunk_catalog.rows_of(connection, live & patches)
        moves = plan_rewrites(self._persistence.blobs, rows, live)
        written_bytes = 0
        for group in batches(moves, lambda move: move.size, NEW_PACK_BYTES):
            written_bytes += make_moves(self._persistence, group)
        if not written_bytes:
            return False
        self._freed_bytes -= written_bytes
        self._drop_dead_chunks()
        return True

    def _repack(self, *, is_disk_full: bool) -> bool:
        """Move the live chunks out of the packs that are mostly dead. Return whether there were any."""
        with self._persistence.reading() as connection:
            mostly_dead = mostly_dead_packs(connection, set())
        live_bytes = {pack: size for pack, size in mostly_dead.items() if size}
        if is_disk_full:
            # The pack that needs the least room goes first, and each makes room for the next.
            groups = [[pack] for pack in sorted(live_bytes, key=live_bytes.__getitem__)]
        else:
            groups = group_for_repacking(live_bytes)
        for group in groups:
            self._freed_bytes -= repack(self._persistence, group)
            self._repacked_packs += len(group)
            if is_disk_full:
                self._delete_orphans()
        return bool(groups)

    def _delete_orphans(self) -> None:
        """Delete the orphans that are proven dead, each after a record has announced that."""
        blobs = self._persistence.blobs
        sizes = self._dead_orphans()
        for batch in in_batches(list(sizes), self._rows_per_transaction):
            for key in self._persistence.change(None, partial(self._record_sweep, batch)):
                blobs.delete(key)
                self._freed_bytes += sizes[key]
        for key in journal.half_written_before(blobs, self._state.position):
            blobs.delete(key)

    def _dead_orphans(self) -> dict[str, int]:
        """Return the sizes of the orphans that may be deleted. Raise if a version needs an orphan."""
        for _ in range(_PROOF_ATTEMPTS):
            orphans = self._find_orphans(_Expired(), ())
            if not orphans.sizes:
                break
            needed = find_needed(self._persistence, orphans.sizes, orphans.versions, self._unexplained_chunks)
            if not needed.surely:
                return {key: size for key, size in orphans.sizes.items() if key not in needed.perhaps}
            position = self._state.position
            with self._persistence.reading() as connection:
                advance(self._persistence, connection, self._state)
            # If there is a new record, another gc may have moved or freed what the proof looked for.
            if self._state.position == position:
                raise self._persistence.database.damaged(
                    f"it does not know that {min(needed.surely)} is needed"
                )
        return {}

    def _find_orphans(self, assumed_expired: _Expired, assumed_repacked: Collection[str]) -> _Orphans:
        """Return the blobs that the catalog does not refer to, and whose upload is over."""
        blobs = self._persistence.blobs
        # The blobs are listed before the catalog is read, so that it knows the upload of each.
        sizes = blobs.sizes(layout.PACKS) | blobs.sizes(layout.MANIFESTS) | blobs.sizes(layout.INDEXES)
        purged = set(assumed_expired.purged)
        with self._persistence.reading() as connection:
            advance(self._persistence, connection, self._state)
            versions = [v for v in unpurged_versions(connection) if (v.model, v.number) not in purged]
            with_chunks = sa.select(packs.c.key).where(sa.exists().where(chunks.c.pack == packs.c.key))
            used_packs = set(connection.scalars(with_chunks)).difference(assumed_repacked)
            manifests = {version.manifest for version in versions}
            manifests.update(unexplained_keys(connection, self._state, sizes))
            open_uploads = set(connection.scalars(sa.select(uploads.c.id)))
        open_uploads -= {upload.id for upload in assumed_expired.uploads}
        referred_to = used_packs | manifests | {layout.index_key(key) for key in manifests}

        def is_orphan(key: str) -> bool:
            upload = layout.upload_of(key)
            # A blob without an upload is a file that somebody else has put there.
            return key not in referred_to and upload is not None and upload not in open_uploads

        return _Orphans({key: size for key, size in sizes.items() if is_orphan(key)}, versions)

    def _record_sweep(self, keys: Sequence[str], connection: sa.Connection) -> list[str]:
        """Record that these blobs are about to be deleted, and return the keys that were recorded."""
        # A rebuild of the catalog may have taken some into use since the proof.
        in_use = journal_catalog.keys_in_use(connection, keys)
        dead = [key for key in keys if key not in in_use]
        if dead:
            self._persistence.record(connection, [journal.Swept(tuple(dead))], self._by)
        return dead
