"""Making gc's plan, which is plain data. Nothing here changes the registry, so this is also the dry run."""

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import sqlalchemy as sa

from weightsvc._base.errors import CorruptionError
from weightsvc._registry.backend import Collected, Retention, Waiting
from weightsvc._registry.manifest import decode_manifest
from weightsvc._store import journal, layout
from weightsvc._store.catalog import schema
from weightsvc._store.catalog.chunk_catalog import Row, Rows
from weightsvc._store.catalog.database import as_time
from weightsvc._store.persistence import Persistence
from weightsvc._store.reducer import JournalState, VersionKey
from weightsvc._store.upkeep.audit import (
    StoredVersion,
    advance,
    chunks_by_owner,
    read_unexplained,
    unexplained_keys,
    unpurged_versions,
)
from weightsvc._store.upkeep.marking import Needed, StoredChunks
from weightsvc._store.upkeep.repacking import Move, plan_repacking, plan_rewrites, rows_after
from weightsvc._store.upkeep.retention import (
    ALIVE,
    NEVER,
    Expired,
    Schedule,
    find_expired,
    name_of_deletion,
)

_ATTEMPTS = 5
_MINUTE = 60 * 10**6


class Released(NamedTuple):
    """The chunks that a model no longer uses, as found when its last version had this number."""

    model: str
    digests: list[bytes]
    last_number: int


@dataclass
class Plan:
    """All that one run of gc does, in the order in which it does it."""

    expired: Expired
    # The versions to purge, each with the record that deleted it, or None if this run deletes it.
    purged: dict[VersionKey, int | None] = field(default_factory=dict)
    # The rows to remove from the table `dead`, since their things are gone or have come alive again.
    ended_waits: list[str] = field(default_factory=list)
    released: list[Released] = field(default_factory=list)
    dead_chunks: list[bytes] = field(default_factory=list)
    rewrites: list[Move] = field(default_factory=list)
    # The moves that take the live chunks out of each pack that is mostly dead.
    repacked: dict[str, list[Move]] = field(default_factory=dict)
    # The sizes of the blobs to delete, by key.
    swept: dict[str, int] = field(default_factory=dict)
    # The files that killed writers have left in the journal's folder.
    half_written: list[str] = field(default_factory=list)
    # What begins its wait.
    newly_dead_versions: list[VersionKey] = field(default_factory=list)
    newly_dead_blobs: list[str] = field(default_factory=list)

    # These are only reported.
    waiting: list[Waiting] = field(default_factory=list)
    damaged: list[str] = field(default_factory=list)
    strays: int = 0

    def report(self) -> Collected:
        written = sum(move.size for moves in (self.rewrites, *self.repacked.values()) for move in moves)
        return Collected(
            versions=[f"{model}:{number}" for model, number in self.expired.versions],
            drafts=[draft for draft in self.expired.uploads.values() if draft],
            chunks=len(self.dead_chunks),
            repacked=len(self.repacked),
            freed=max(sum(self.swept.values()) - written, 0),
            strays=self.strays,
            purged=[f"{model}:{number}" for model, number in self.purged],
            waiting=self.waiting,
            damaged=self.damaged,
        )


def make_plan(
    persistence: Persistence, state: JournalState, retention: Retention, *, is_disk_full: bool = False
) -> Plan:
    """Return what gc should do now. `state` is that of an audit, and is advanced here."""
    for _ in range(_ATTEMPTS):
        planner = _Planner(persistence, state, retention, is_disk_full)
        plan = planner.plan()
        if not planner.has_seen_damage():
            break
        # What looks like damage may be a blob that another gc has deleted meanwhile.
        swept_before = len(state.swept)
        with persistence.reading() as connection:
            advance(persistence, connection, state)
        if len(state.swept) == swept_before:
            break
    return plan


class _Catalog:
    """What gc needs of the catalog, as one transaction sees it."""

    def __init__(self, persistence: Persistence, connection: sa.Connection) -> None:
        self.versions = {(each.model, each.number): each for each in unpurged_versions(connection)}
        rows = map(Row._make, connection.execute(sa.select(*schema.chunks.c[*Row._fields])))
        self.rows = {row.digest: row for row in rows}
        self.uses = chunks_by_owner(connection, schema.uses.c.model)
        self.uploads = set(connection.scalars(sa.select(schema.uploads.c.id)))
        self.leases = chunks_by_owner(connection, schema.leases.c.upload)
        self.found_dead: dict[str, int] = {}
        # A dry run may read a catalog of an earlier revision, which has no such table.
        head = persistence.head_in(connection)
        if head and not head.has_old_tables:
            self.found_dead = {row.name: row.since for row in connection.execute(sa.select(schema.dead))}


class _Planner:
    """One attempt at a plan. Making it reads the catalog, the manifests and the packs' indexes."""

    def __init__(
        self, persistence: Persistence, state: JournalState, retention: Retention, is_disk_full: bool
    ) -> None:
        self._persistence, self._state = persistence, state
        # A move takes room, which comes back only once the old pack is deleted.
        self._may_rewrite = not is_disk_full
        self._may_repack = not (is_disk_full and retention.grace)
        blobs = persistence.blobs
        # The blobs are listed before the catalog is read, so that it knows the upload of each.
        self._sizes = blobs.sizes(layout.PACKS) | blobs.sizes(layout.MANIFESTS) | blobs.sizes(layout.INDEXES)
        with persistence.reading() as connection:
            advance(persistence, connection, state)
            self._expired = find_expired(connection, state, retention)
            self._strays = unexplained_keys(connection, state, self._sizes)
            self._catalog = _Catalog(persistence, connection)
        self._schedule = Schedule(state, retention, self._catalog.found_dead)
        self._stored = StoredChunks(persistence, self._catalog.rows)
        self._open_uploads = self._catalog.uploads.difference(self._expired.uploads)

        # The time until which each version, and each manifest with its index, is needed.
        self._times: dict[VersionKey, float] = {}
        self._manifests: dict[str, float] = {}
        self._roots: dict[float, set[bytes]] = defaultdict(set)
        self._chunks_by_model: dict[str, set[bytes]] = defaultdict(set)
        # The chunks of the versions and the uploads that no earlier gc has found dead.
        self._lately_used: set[bytes] = set()
        self._unreadable: set[VersionKey] = set()
        self._unreadable_strays = set(self._strays)
        self._add_versions()
        self._add_strays_and_leases()

    def has_seen_damage(self) -> bool:
        return bool(self._unreadable or self._unreadable_strays or self._stored.lacking)

    def plan(self) -> Plan:
        """Return a plan that relies on no chunk that is in doubt and has not been read."""
        while True:
            plan, needed = self._draw_up()
            if not self._stored.verify(needed.chunks, plan.swept):
                return plan

    def _add_versions(self) -> None:
        to_delete = set(self._expired.versions)
        for key, version in sorted(self._state.versions.items()):
            is_dead = version.deletion is not None or key in to_delete
            until = self._times[key] = self._schedule.time_for_version(version) if is_dead else ALIVE
            if until <= self._schedule.now:
                continue
            stored = self._catalog.versions[key]
            self._keep_manifest(stored.manifest, until)
            digests = self._chunks_of(stored)
            if digests is None:
                self._unreadable.add(key)
                continue
            if not digests <= self._catalog.uses[stored.model]:
                raise self._persistence.database.damaged(f"it lacks chunks that {stored.model!r} uses")
            self._roots[until] |= digests
            self._chunks_by_model[stored.model] |= digests
            if is_dead and name_of_deletion(version) not in self._schedule.found_dead:
                self._lately_used |= digests

    def _add_strays_and_leases(self) -> None:
        for key in self._strays:
            self._keep_manifest(key, ALIVE)
        for stray in read_unexplained(self._persistence.blobs, self._strays):
            self._roots[ALIVE].update(stray.manifest.digests())
            self._unreadable_strays.remove(stray.key)
        for upload, digests in self._catalog.leases.items():
            if upload in self._open_uploads:
                self._roots[ALIVE] |= digests
            else:
                self._lately_used |= digests

    def _keep_manifest(self, manifest: str, until: float) -> None:
        for key in (manifest, layout.index_key(manifest)):
            self._manifests[key] = max(until, self._manifests.get(key, 0))

    def _chunks_of(self, version: StoredVersion) -> set[bytes] | None:
        """Return a version's chunks, or None if its manifest is damaged or gone. No cache is asked."""
        try:
            data = self._persistence.manifests.read(version.manifest, version.digest, version.ref)
        except CorruptionError:
            return None
        return set(decode_manifest(data).digests())

    def _draw_up(self) -> tuple[Plan, Needed]:
        """Return the plan for the damage that is known so far, and what is needed once it is executed."""
        now, rows = self._schedule.now, self._catalog.rows
        plan = Plan(self._expired, damaged=self._damaged_versions(), strays=len(self._strays))
        # Nobody knows what an unreadable manifest lists, so every blob is needed for as long as its version.
        all_needed_until = max((self._times[key] for key in self._unreadable), default=0)
        if plan.damaged:
            all_needed_until = NEVER

        before = needed = self._stored.mark(self._roots, rows)
        if all_needed_until <= now:
            if self._may_repack:
                needed = self._plan_moves(plan, before)
            plan.dead_chunks = sorted(rows.keys() - needed.chunks.keys())
            for model, used in self._catalog.uses.items():
                if unused := used - self._chunks_by_model[model]:
                    plan.released.append(Released(model, sorted(unused), self._state.last_numbers[model]))
            plan.half_written = journal.half_written_before(self._persistence.blobs, self._state.position)

        # A pack waits anew if something has used it since it was found dead.
        in_use = set(self._stored.mark({ALIVE: self._lately_used}, rows).packs)
        in_use.update(pack for pack, until in before.packs.items() if until != needed.packs.get(pack))
        self._schedule_all(plan, needed.packs | self._manifests, in_use, all_needed_until)
        return plan, needed

    def _damaged_versions(self) -> list[str]:
        """Return the live versions that lack their manifest or a chunk, and the unreadable strays."""
        lacking = self._stored.lacking & self._roots[ALIVE]
        damaged = []
        for key, until in self._times.items():
            version = self._catalog.versions[key]
            if until != ALIVE:
                continue
            if key in self._unreadable or (lacking and lacking.intersection(self._chunks_of(version) or ())):
                damaged.append(version.ref)
        return damaged + sorted(self._unreadable_strays)

    def _plan_moves(self, plan: Plan, needed: Needed) -> Needed:
        """Add the rewrites and the repacking to the plan, and return what is needed after them.

        The chunks of deleted versions stay where they are, so that a version and its packs wait side by side.
        """
        horizon = self._schedule.horizon
        rows: Rows = self._catalog.rows
        live = set().union(*(digests for until, digests in self._roots.items() if until > horizon))
        if self._may_rewrite:
            # While the packs of one rewrite wait, the next is put off. Otherwise a nightly gc would keep
            # a plain copy for each night of the grace.
            put_off = self._stored.moved_out_of(self._schedule.still_in_grace())
            plan.rewrites = list(plan_rewrites(self._persistence.blobs, rows, live, put_off))
        if plan.rewrites:
            rows = rows_after(rows, plan.rewrites)
            needed = self._stored.mark(self._roots, rows)

        to_keep = {digest for digest, until in needed.chunks.items() if until > horizon}
        closed = {key: size for key, size in self._sizes.items() if self._is_left_to_gc(key)}
        plan.repacked = plan_repacking(rows, to_keep - self._stored.lacking, closed)
        if plan.repacked:
            rows = rows_after(rows, itertools.chain(*plan.repacked.values()))
            needed = self._stored.mark(self._roots, rows)
        return needed

    def _is_left_to_gc(self, key: str) -> bool:
        """Return whether a blob's upload is over. A blob without one is a file of somebody else's."""
        upload = layout.upload_of(key)
        return upload is not None and upload not in self._open_uploads

    def _schedule_all(
        self, plan: Plan, needed: Mapping[str, float], in_use: Collection[str], all_needed_until: float
    ) -> None:
        """Enter each dead version and blob in the plan: to be freed now, or to wait.

        A blob waits out a grace of its own, whatever the mark says. So it outlasts a mark that is wrong.
        """
        schedule = self._schedule
        still_waiting = set()
        versions_by_time: dict[float, list[str]] = defaultdict(list)
        sizes_by_time: dict[float, int] = defaultdict(int)

        for key, until in self._times.items():
            version = self._state.versions[key]
            if until == ALIVE:
                continue
            if until <= schedule.now and not plan.damaged:
                plan.purged[key] = version.deletion
                continue
            if name_of_deletion(version) in schedule.found_dead:
                still_waiting.add(name_of_deletion(version))
            else:
                plan.newly_dead_versions.append(key)
            if not plan.damaged:
                versions_by_time[_next_minute(until)].append(version.ref)

        for blob, size in sorted(self._sizes.items()):
            if needed.get(blob) == ALIVE or not self._is_left_to_gc(blob):
                continue
            is_newly_dead = blob in in_use or blob not in schedule.found_dead
            end_of_grace = schedule.time_for_blob(blob, is_newly_dead=is_newly_dead)
            until = max(end_of_grace, needed.get(blob, 0), all_needed_until)
            if until <= schedule.now:
                plan.swept[blob] = size
            else:
                sizes_by_time[_next_minute(until)] += size
            if not is_newly_dead:
                still_waiting.add(blob)
            elif blob not in plan.swept:
                plan.newly_dead_blobs.append(blob)

        plan.ended_waits = sorted(self._catalog.found_dead.keys() - still_waiting)
        for until in sorted(versions_by_time.keys() | sizes_by_time.keys()):
            if until < NEVER:
                plan.waiting.append(
                    Waiting(as_time(int(until)), versions_by_time[until], sizes_by_time[until])
                )


def _next_minute(moment: float) -> int:
    return math.ceil(moment / _MINUTE) * _MINUTE
