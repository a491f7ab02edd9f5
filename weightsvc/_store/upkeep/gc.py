"""Reclaiming space beside pushes and readers. docs/storage.md says why each step is safe."""

import contextlib
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from weightsvc._base.errors import CorruptionError, DiskFullError, NotFoundError
from weightsvc._base.names import suggest
from weightsvc._base.threads import batches
from weightsvc._registry.access import Actor
from weightsvc._registry.backend import Collected, Retention
from weightsvc._registry.chunking import digest_of
from weightsvc._store import journal as events
from weightsvc._store import journal as lines
from weightsvc._store import layout
from weightsvc._store.catalog import chunk_catalog, schema
from weightsvc._store.catalog.database import VALUES_PER_QUERY, in_batches, now
from weightsvc._store.catalog.schema import (
    chunks,
    deleted,
    leases,
    models,
    packs,
    uploads,
    uses,
    versions,
)
from weightsvc._store.chunk_reads import intact_among, read_pieces
from weightsvc._store.indexing import indexes_of
from weightsvc._store.journal import State
from weightsvc._store.packs import Placement, footprint, piece_in
from weightsvc._store.persistence import Persistence
from weightsvc._store.upkeep.audit import advance, audit, kept_versions, manifest_of, read_strays, stray_keys
from weightsvc._store.upkeep.repacking import (
    NEW_PACK_BYTES,
    groups,
    make_moves,
    mostly_dead,
    plan_rewrites,
    repack,
)

# What a gc lets go of: old versions, deleted ones, and uploads that have gone idle.


_HOUR = 3600 * 10**6
_UPLOAD_HOURS, _DRAFT_HOURS = 24, 7 * 24


class Losses(NamedTuple):
    deleted: list[tuple[str, int]]
    purged: list[tuple[str, int]]
    uploads: list[Any]

    def as_events(self) -> list[Any]:
        return [
            *(events.Deleted(*key) for key in self.deleted),
            *(events.Purged(*key) for key in self.purged),
            *([events.Abandoned(tuple(upload.id for upload in self.uploads))] if self.uploads else []),
        ]


def losses_of(connection: sa.Connection, state: State, retention: Retention) -> Losses:
    def is_idle(upload: sa.Row[Any]) -> bool:
        usual = _DRAFT_HOURS if upload.draft else _UPLOAD_HOURS
        return bool(
            now() - upload.touched
            > (usual if retention.expire_hours is None else retention.expire_hours) * _HOUR
        )

    def may_go(key: tuple[str, int]) -> bool:
        is_recent = (
            retention.keep_days and now() - state.versions[key].touched < retention.keep_days * 24 * _HOUR
        )
        return retention.model in (None, key[0]) and not is_recent

    begun = [u for u in connection.execute(sa.select(uploads)) if retention.model in (None, u.model)]
    if retention.model and retention.model not in state.numbers and not begun:
        raise NotFoundError(
            f"No model {retention.model!r} in the registry.{suggest(retention.model, state.numbers)}"
        )
    by_model = defaultdict(list)
    for key in sorted(state.live()):
        by_model[key[0]].append(key)
    old = (
        [key for keys in by_model.values() for key in keys[: -retention.keep_last]]
        if retention.keep_last
        else []
    )
    tagged = {(model, number) for (model, _), number in state.tags.items()}
    deleted = [key for key in old if key not in tagged and may_go(key)]
    purged = [key for key, kept in state.versions.items() if kept.deletion and may_go(key)]
    # With `keep_days`, what is deleted now can be undeleted for as long.
    return Losses(deleted, purged + ([] if retention.keep_days else deleted), list(filter(is_idle, begun)))


# Proving from the blobs themselves that those which the catalog does not name are dead.


def still_needed(
    persistence: Persistence, orphans: Mapping[str, int], versions: Collection[Any], of_strays: set[bytes]
) -> tuple[set[str], set[str]]:
    """Return the orphans that have the only good copy of something: for a version, and perhaps for one."""
    blobs, finished = (
        persistence.blobs,
        {key: size for key, size in orphans.items() if layout.is_finished(key)},
    )
    packs = {key: size for key, size in finished.items() if key.startswith(layout.PACKS)}
    inside: dict[bytes, list[tuple[str, Placement]]] = defaultdict(list)
    for pack, index in indexes_of(blobs, packs):
        for placement in index or ():
            inside[placement.digest].append((pack, placement))

    used: set[bytes] = set()
    unreadable = set()
    for version in {(version.digest, version.manifest): version for version in versions}.values():
        try:
            if manifest := manifest_of(persistence, version):
                used.update(manifest.digests() if inside else ())
        except CorruptionError:
            unreadable.add(version.digest)
    for_versions = {
        key
        for key in finished.keys() - packs.keys()
        if unreadable and _digest_at(persistence, key) in unreadable
    }

    base_of = _bases_by_blobs(persistence) if inside else {}
    used, of_strays = (chunk_catalog.with_bases(each, base_of) & inside.keys() for each in (used, of_strays))
    with persistence.reading() as connection:
        # A catalog that was rebuilt without a manifest does not know its chunks, so any may be one.
        is_unknown = chunk_catalog.locate(connection, [bytes.fromhex(digest) for digest in unreadable])
        wanted = set(inside) if is_unknown else used | of_strays
        elsewhere = chunk_catalog.locate(connection, wanted).values()
    wanted -= intact_among(blobs, [c for c in elsewhere if not any(piece.pack in orphans for piece in c)])
    for_strays: set[str] = set()
    for digest in wanted:
        for pack, placement in inside[digest]:
            piece = piece_in(pack, placement)
            if placement.base:
                # Its base may be lost, so it is no proof against the catalog. But that may yet be healed.
                for_strays.update([pack] if read_pieces(blobs, [piece])[piece] is not None else [])
            elif pack not in (holders := for_versions if digest in used else for_strays):
                holders.update([pack] if intact_among(blobs, [(piece,)]) else [])
    return for_versions, for_strays


def _bases_by_blobs(persistence: Persistence) -> dict[bytes, bytes]:
    """Return what each patch applies to, by the index of the pack in which the catalog places it."""
    with persistence.reading() as connection:
        base_of = chunk_catalog.bases_by_patch(connection)
        pack_of = {
            row.digest: row.pack for row in connection.execute(sa.select(*schema.chunks.c["digest", "pack"]))
        }
        sizes = {key: size for key, size in connection.execute(sa.select(schema.packs)) if size}
    for pack, index in indexes_of(persistence.blobs, sizes):
        base_of.update(
            (at.digest, at.base) for at in index or () if at.base and pack_of.get(at.digest, pack) == pack
        )
    return base_of


def _digest_at(persistence: Persistence, key: str) -> str | None:
    try:
        return digest_of(persistence.blobs.get(key)).hex()
    except NotFoundError:
        return None


# So few that SQLite's rollback journal fits in the reserve.
_ROWS_ON_A_FULL_DISK = 32
_PROOF_ATTEMPTS = 3
_UNHELD = (
    ~sa.exists().where(uses.c.digest == chunks.c.digest),
    ~sa.exists().where(leases.c.digest == chunks.c.digest),
)
_IS_NO_BASE = ~sa.exists().where(chunks.alias("patches").c.base == chunks.c.digest)
# For each model: the chunks that it no longer uses, as of its last number.
_Released = dict[str, tuple[list[bytes], int]]


def collect(persistence: Persistence, retention: Retention, dry_run: bool, by: Actor) -> Collected:
    if dry_run:
        return _Collector(persistence, retention, by).foresee()
    collector = None
    try:
        # This upgrades a store of format 1, so that the audit is of its journal.
        with persistence.writing():
            pass
        (collector := _Collector(persistence, retention, by)).run(is_full=False)
    except DiskFullError:
        persistence.release_reserve()
        with persistence.writing():
            pass
        (collector := collector or _Collector(persistence, retention, by)).run(is_full=True)
    with contextlib.suppress(DiskFullError):
        persistence.keep_reserve()
    return collector.report()


class _Collector:
    def __init__(self, persistence: Persistence, retention: Retention, by: Actor) -> None:
        self._persistence, self._retention, self._by = persistence, retention, by
        self._state = audit(persistence)
        self._losses = Losses([], [], [])
        self._chunks = self._repacked = self._freed = 0
        self._rows = VALUES_PER_QUERY
        listed = persistence.blobs.sizes(layout.MANIFESTS)
        with persistence.reading() as connection:
            advance(persistence, connection, self._state)
            self._strays = stray_keys(connection, self._state, listed)
        self._of_strays = {
            d for stray in read_strays(persistence.blobs, self._strays) for d in stray.manifest.digests()
        }

    def report(self) -> Collected:
        refs = [f"{model}:{number}" for model, number in self._losses.deleted]
        drafts = [f"{upload.model}/{upload.draft}" for upload in self._losses.uploads if upload.draft]
        return Collected(refs, drafts, self._chunks, self._repacked, max(self._freed, 0), len(self._strays))

    def run(self, *, is_full: bool) -> None:
        self._rows = _ROWS_ON_A_FULL_DISK if is_full else VALUES_PER_QUERY
        losses = self._persistence.change(None, self._let_go)
        for so_far, more in zip(self._losses, losses, strict=True):
            so_far.extend(more)
        self._forget_chunks(self._find_released(()))
        # Before the rewriting and the repacking, which need room.
        self._delete_orphans()
        has_rewritten = not is_full and self._rewrite()
        with self._persistence.reading() as connection:
            sparse = {pack: live for pack, live in mostly_dead(connection, set()).items() if live}
        for group in (
            [[pack] for pack in sorted(sparse, key=sparse.__getitem__)] if is_full else groups(sparse)
        ):
            self._freed -= repack(self._persistence, group)
            self._repacked += len(group)
            if is_full:
                self._delete_orphans()
        if sparse or has_rewritten:
            self._delete_orphans()

    def foresee(self) -> Collected:
        with self._persistence.reading() as connection:
            advance(self._persistence, connection, self._state)
            self._losses = losses_of(connection, self._state, self._retention)
        found = self._find_released(set(self._losses.purged))
        released = {(digest, model) for model, (digests, _) in found.items() for digest in digests}
        ended = {upload.id for upload in self._losses.uploads}
        with self._persistence.reading() as connection:
            held = self._held(connection, released, ended)
            stored = set(connection.scalars(sa.select(chunks.c.digest)))
            base_of = chunk_catalog.bases_by_patch(connection)
            rows = chunk_catalog.rows_of(connection, held & base_of.keys())
        rewritten = {}
        for item in (
            item for move in plan_rewrites(self._persistence.blobs, rows, held) for item in move.items
        ):
            rewritten[item.digest] = footprint(len(item.data))
            del base_of[item.digest]
            base_of |= {item.digest: item.base} if item.base else {}
        garbage = stored - chunk_catalog.with_bases(held, base_of)
        with self._persistence.reading() as connection:
            sparse = mostly_dead(connection, garbage | rewritten.keys())
        orphans, kept = self._orphans(self._losses, sparse)
        unnamed = {key: size for key, size in orphans.items() if key not in sparse}
        spared = set().union(*still_needed(self._persistence, unnamed, kept, self._of_strays))
        self._chunks, self._repacked = len(garbage), sum(map(bool, sparse.values()))
        self._freed = sum(size for key, size in orphans.items() if key not in spared)
        self._freed -= sum(sparse.values()) + sum(rewritten.values())
        return self.report()

    def _let_go(self, connection: sa.Connection) -> Losses:
        advance(self._persistence, connection, self._state)
        losses = losses_of(connection, self._state, self._retention)
        self._persistence.record(connection, losses.as_events(), self._by)
        return losses

    def _find_released(self, assumed_purged: Collection[tuple[str, int]]) -> _Released:
        released = {}
        with self._persistence.reading() as connection:
            names = connection.scalars(sa.select(models.c.name)).all()
        for model in names:
            with self._persistence.reading() as connection:
                last = connection.execute(sa.select(models.c.last_number).filter_by(name=model)).scalar_one()
                kept = kept_versions(connection, model=model)
                used = set(connection.scalars(sa.select(uses.c.digest).filter_by(model=model)))
            needed: set[bytes] = set()
            try:
                for version in (v for v in kept if (model, v.number) not in assumed_purged):
                    if manifest := manifest_of(self._persistence, version):
                        needed.update(manifest.digests())
            except CorruptionError:
                # Nobody knows what that version needs, so its model keeps everything. `check` reports it.
                continue
            if not needed <= used:
                raise self._persistence.database.damaged(f"it lacks chunks that {model!r} uses")
            released[model] = sorted(used - needed), last
        return released

    def _forget_chunks(self, released: _Released) -> None:
        for model, (digests, last_number) in released.items():
            for batch in in_batches(digests, self._rows):
                with self._persistence.writing() as connection:
                    # A version that was committed since has raised the number.
                    unchanged = uses.c.digest.in_(batch), uses.c.last_number <= last_number
                    connection.execute(sa.delete(uses).filter_by(model=model).where(*unchanged))
        with self._persistence.reading() as connection:
            garbage = set(connection.scalars(sa.select(chunks.c.digest).where(*_UNHELD))) - self._of_strays
            base_of = chunk_catalog.bases_by_patch(connection)
        # Patches go before their bases.
        while level := garbage.difference(base_of.values()):
            for batch in in_batches(sorted(level), self._rows):
                with self._persistence.writing() as connection:
                    dead = chunks.c.digest.in_(batch), *_UNHELD, _IS_NO_BASE
                    self._chunks += connection.execute(sa.delete(chunks).where(*dead)).rowcount
            garbage -= level
            base_of = {digest: base for digest, base in base_of.items() if digest not in level}

    def _rewrite(self) -> bool:
        """Free the chunks that are kept only as bases, where that pays. Return whether it did."""
        with self._persistence.reading() as connection:
            if not (patches := chunk_catalog.bases_by_patch(connection).keys()):
                return False
            held = self._held(connection, (), ())
            rows = chunk_catalog.rows_of(connection, held & patches)
        moves = plan_rewrites(self._persistence.blobs, rows, held)
        packed = batches(moves, lambda move: sum(len(item.data) for item in move.items), NEW_PACK_BYTES)
        if written := sum(make_moves(self._persistence, group) for group in packed):
            self._freed -= written
            self._forget_chunks({})
        return bool(written)

    def _held(
        self, connection: sa.Connection, released: Collection[tuple[bytes, str]], ended: Collection[str]
    ) -> set[bytes]:
        """Return the chunks that are needed for their own sake, but for those uses and uploads."""
        used = connection.execute(sa.select(uses.c.digest, uses.c.model))
        leased = connection.execute(sa.select(leases.c.digest, leases.c.upload))
        return self._of_strays.union(
            (digest for digest, model in used if (digest, model) not in released),
            (digest for digest, upload in leased if upload not in ended),
        )

    def _delete_orphans(self) -> None:
        orphans = self._proven_dead()
        for batch in in_batches(list(orphans), self._rows):
            for key in self._persistence.change(None, lambda connection: self._sweep(connection, batch)):  # noqa: B023
                self._persistence.blobs.delete(key)
                self._freed += orphans[key]
        for key in lines.left_half_written(self._persistence.blobs, self._state.position):
            self._persistence.blobs.delete(key)

    def _proven_dead(self) -> dict[str, int]:
        for _ in range(_PROOF_ATTEMPTS):
            orphans, kept = self._orphans(Losses([], [], []), ())
            if not orphans:
                break
            for_versions, for_strays = still_needed(self._persistence, orphans, kept, self._of_strays)
            if not for_versions:
                return {key: size for key, size in orphans.items() if key not in for_strays}
            with self._persistence.reading() as connection:
                position = self._state.position
                advance(self._persistence, connection, self._state)
            # Otherwise another gc may have moved or freed what was looked for.
            if position == self._state.position:
                raise self._persistence.database.damaged(
                    f"it does not know that {min(for_versions)} is needed"
                )
        return {}

    def _orphans(self, assumed: Losses, assumed_gone: Collection[str]) -> tuple[dict[str, int], list[Any]]:
        """Return the blobs that nothing refers to and whose upload is over, and the versions of then."""
        blobs = self._persistence.blobs
        # Listed first, so that the catalog is read after the upload of each has begun.
        sizes = blobs.sizes(layout.PACKS) | blobs.sizes(layout.MANIFESTS) | blobs.sizes(layout.INDEXES)
        purged = set(assumed.purged)
        with self._persistence.reading() as connection:
            advance(self._persistence, connection, self._state)
            kept = [v for v in kept_versions(connection) if (v.model, v.number) not in purged]
            in_use = sa.select(packs.c.key).where(sa.exists().where(chunks.c.pack == packs.c.key))
            needed = set(connection.scalars(in_use)).difference(assumed_gone)
            needed.update((version.manifest for version in kept), stray_keys(connection, self._state, sizes))
            needed.update([layout.index_key(key) for key in needed if key.startswith(layout.MANIFESTS)])
            spared = {None, *connection.scalars(sa.select(uploads.c.id))} - {u.id for u in assumed.uploads}
        return {
            k: size for k, size in sizes.items() if k not in needed and layout.upload_of(k) not in spared
        }, kept

    def _sweep(self, connection: sa.Connection, keys: Sequence[str]) -> list[str]:
        """Record them, and return those to delete. A rebuild of the catalog may have taken some into use."""
        columns = chunks.c.pack, versions.c.manifest, deleted.c.manifest
        taken = {
            key for c in columns for key in connection.scalars(sa.select(c).where(c.in_(keys)).distinct())
        }
        if dead := [key for key in keys if key not in taken]:
            self._persistence.record(connection, [events.Swept(tuple(dead))], self._by)
        return dead
