"""`weightsvc gc`: freeing space while pushes and reads go on.

After an audit of the catalog, `planning` makes a plan, and this module executes it. The registry may have
changed since, so each step checks its part again under the catalog's write lock. docs/storage.md says why
each is safe.

1. It records the versions that it deletes or purges, and the uploads that it abandons.
2. It drops the catalog's rows for the chunks that nothing needs, and deletes the blobs whose wait is over.
3. It moves live chunks into new packs. With no grace, it then repeats step 2 for the old packs.
4. It notes what it has found dead for the first time.
"""

import contextlib
import dataclasses
import itertools
import secrets
from collections.abc import Sequence
from functools import partial

import sqlalchemy as sa

from weightsvc._base.errors import DiskFullError, UnavailableError
from weightsvc._base.threads import batches
from weightsvc._registry.access import Actor
from weightsvc._registry.backend import Collected, Retention
from weightsvc._store import journal
from weightsvc._store.catalog import chunk_catalog, journal_catalog
from weightsvc._store.catalog.database import VALUES_PER_QUERY, in_batches, upsert
from weightsvc._store.catalog.schema import chunks, dead, leases, records, uses
from weightsvc._store.persistence import Persistence
from weightsvc._store.upkeep.audit import advance, audit
from weightsvc._store.upkeep.planning import Plan, make_plan
from weightsvc._store.upkeep.repacking import NEW_PACK_BYTES, Move, make_moves
from weightsvc._store.upkeep.retention import find_expired, name_of_deletion, start_of_wait

# On a full disk a transaction changes this few rows, so that SQLite's rollback journal fits in the reserve.
_ROWS_ON_A_FULL_DISK = 32
_ATTEMPTS = 8

# Deletes the rows of chunks that no model uses, no upload has leased and no patch builds on.
_DROP_UNNEEDED = sa.delete(chunks).where(
    ~sa.exists().where(uses.c.digest == chunks.c.digest),
    ~sa.exists().where(leases.c.digest == chunks.c.digest),
    ~sa.exists().where(chunks.alias("patches").c.base == chunks.c.digest),
)


def collect(persistence: Persistence, retention: Retention, dry_run: bool, by: Actor) -> Collected:
    """Run gc, and report what it removed. A dry run only makes the plan, and reports that."""
    if dry_run:
        return make_plan(persistence, audit(persistence), retention).report()
    # Any write upgrades an older store, so that the audit is of its journal.
    persistence.change_even_if_full(None, lambda connection: None)
    # By the request's id, the report finds the records of earlier attempts too.
    collector = _Collector(persistence, retention, Actor(by.name, by.request or secrets.token_hex(16)))
    plan = collector.run()
    with contextlib.suppress(DiskFullError):
        persistence.keep_reserve()
    return collector.report(plan)


class _OutdatedPlanError(Exception):
    """Something that the plan takes away has been tagged, undeleted or used since."""


class _Collector:
    """One run of gc, with its counts. Making it audits the catalog."""

    def __init__(self, persistence: Persistence, retention: Retention, by: Actor) -> None:
        self._persistence, self._retention, self._by = persistence, retention, by
        self._state = audit(persistence)
        self._is_disk_full = False
        self._dropped_chunks = self._repacked_packs = self._freed_bytes = 0

    def run(self) -> Plan:
        """Make a plan and execute it, and return it. An outdated plan or a full disk calls for another."""
        for _ in range(_ATTEMPTS):
            plan = make_plan(self._persistence, self._state, self._retention, is_disk_full=self._is_disk_full)
            try:
                with self._persistence.using_reserve() if self._is_disk_full else contextlib.nullcontext():
                    self._execute(plan)
            except _OutdatedPlanError:
                continue
            except DiskFullError:
                if self._is_disk_full:
                    raise
                self._is_disk_full = True
            else:
                return plan
        raise UnavailableError("The versions that gc would delete keep changing. Run it again.")

    def report(self, plan: Plan) -> Collected:
        """Return the plan's report, with what was really removed in place of what was planned."""
        query = sa.select(records.c.line).filter_by(request=self._by.request).order_by(records.c.number)
        with self._persistence.reading() as connection:
            made = filter(None, map(journal.record_in, connection.scalars(query).all()))
        versions, purged, drafts = [], [], list[str]()
        for event in itertools.chain.from_iterable(record.events for record in made):
            match event:
                case journal.Deleted(model, number):
                    versions.append(f"{model}:{number}")
                case journal.Purged(model, number):
                    purged.append(f"{model}:{number}")
                case journal.Abandoned():
                    drafts += event.drafts
        return dataclasses.replace(
            plan.report(),
            versions=versions,
            purged=purged,
            drafts=drafts,
            chunks=self._dropped_chunks,
            repacked=self._repacked_packs,
            freed=max(self._freed_bytes, 0),
        )

    def _execute(self, plan: Plan) -> None:
        self._persistence.change(None, partial(self._record_removals, plan))
        self._end_waits(plan.ended_waits)
        self._drop_uses(plan)
        dead_chunks, blobs = set(plan.dead_chunks), dict(plan.swept)
        # This comes before the moves, which need room.
        self._sweep(dead_chunks, blobs)
        groups = self._group_moves(plan)
        for moves in groups:
            self._freed_bytes -= make_moves(self._persistence, moves)
            if self._is_disk_full or moves is groups[-1]:
                self._sweep(dead_chunks, blobs)
        self._repacked_packs += len(plan.repacked)
        for key in plan.half_written:
            self._persistence.blobs.delete(key)
        self._begin_waits(plan)

    @property
    def _rows_per_transaction(self) -> int:
        return _ROWS_ON_A_FULL_DISK if self._is_disk_full else VALUES_PER_QUERY

    def _record_removals(self, plan: Plan, connection: sa.Connection) -> None:
        """Record the plan's deletions, purges and abandoned uploads, or raise if one is no longer right."""
        advance(self._persistence, connection, self._state)
        versions, uploads = plan.expired
        if versions or uploads:
            expired = find_expired(connection, self._state, self._retention)
            if not (set(versions) <= set(expired.versions) and uploads.keys() <= expired.uploads.keys()):
                raise _OutdatedPlanError
        events: list[journal.AnyEvent] = [journal.Deleted(*key) for key in versions]
        for key, deletion in plan.purged.items():
            # If the version is gone, another gc has purged it.
            if version := self._state.versions.get(key):
                if version.deletion != deletion:
                    raise _OutdatedPlanError
                events.append(journal.Purged(*key))
        if uploads:
            events.append(journal.Abandoned(tuple(uploads), tuple(filter(None, uploads.values()))))
        self._persistence.record(connection, events, self._by)

    def _end_waits(self, names: Sequence[str]) -> None:
        for batch in in_batches(names, self._rows_per_transaction):
            with self._persistence.writing() as connection:
                connection.execute(sa.delete(dead).where(dead.c.name.in_(batch)))

    def _begin_waits(self, plan: Plan) -> None:
        """Note the time for what is newly dead. This comes last, since a pack is in use until its move."""
        if not (plan.newly_dead_versions or plan.newly_dead_blobs):
            return
        with self._persistence.reading() as connection:
            advance(self._persistence, connection, self._state)
        names = list(plan.newly_dead_blobs)
        for key in plan.newly_dead_versions:
            version = self._state.versions.get(key)
            if version and version.deletion:
                names.append(name_of_deletion(version))
        since = start_of_wait(self._state)
        for batch in in_batches(names, self._rows_per_transaction):
            with self._persistence.writing() as connection:
                upsert(connection, dead, [{"name": name, "since": since} for name in batch])

    def _drop_uses(self, plan: Plan) -> None:
        for model, digests, last_number in plan.released:
            # A version that was committed since has raised the number in the uses of its chunks.
            not_renewed = sa.delete(uses).filter_by(model=model).where(uses.c.last_number <= last_number)
            for batch in in_batches(digests, self._rows_per_transaction):
                with self._persistence.writing() as connection:
                    connection.execute(not_renewed.where(uses.c.digest.in_(batch)))

    def _group_moves(self, plan: Plan) -> list[list[Move]]:
        """Return the moves for each new pack. Rewrites go first, since they rely on their bases' places."""
        if self._is_disk_full:
            # The pack that needs the least room goes first, and each makes room for the next.
            return sorted(plan.repacked.values(), key=lambda moves: sum(move.size for move in moves))
        moves = itertools.chain(plan.rewrites, *plan.repacked.values())
        return list(batches(moves, lambda move: move.size, NEW_PACK_BYTES))

    def _sweep(self, dead_chunks: set[bytes], blobs: dict[str, int]) -> None:
        """Drop these chunks and delete these blobs. Those that are still in use stay in the two arguments."""
        # Each round drops the chunks that are no bases, which may free their bases for the next.
        while dead_chunks and self._drop_chunks(dead_chunks):
            pass
        for batch in in_batches(list(blobs), self._rows_per_transaction):
            for key in self._persistence.change(None, partial(self._record_sweep, batch)):
                self._persistence.blobs.delete(key)
                self._freed_bytes += blobs.pop(key)

    def _drop_chunks(self, digests: set[bytes]) -> bool:
        """Drop those of the chunks that nothing needs, also from the set. Return whether there were any."""
        count = len(digests)
        for batch in in_batches(sorted(digests), self._rows_per_transaction):
            with self._persistence.writing() as connection:
                dropped = connection.execute(_DROP_UNNEEDED.where(chunks.c.digest.in_(batch))).rowcount
                digests -= set(batch) - chunk_catalog.rows_of(connection, batch).keys()
            self._dropped_chunks += dropped
        return len(digests) < count

    def _record_sweep(self, keys: Sequence[str], connection: sa.Connection) -> list[str]:
        """Return those of the blobs that the catalog does not use, and record that they will be deleted."""
        in_use = journal_catalog.keys_in_use(connection, keys)
        unused = [key for key in keys if key not in in_use]
        if unused:
            self._persistence.record(connection, [journal.Swept(tuple(unused))], self._by)
        return unused
