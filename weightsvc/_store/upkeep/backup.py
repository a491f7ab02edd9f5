"""`weightsvc backup`: making a directory or an S3 prefix a copy of a registry, as it was at one record.

It writes as a push does: packs and manifests, then the journal, and then the catalog. So an interrupted
backup leaves the last one as it was. It takes no lock in the source, and changes nothing there.

1. It reads the source's journal, and only then lists the blobs, so these include all that the journal needs.
2. It copies what the backup lacks or has damaged, and reads a share of the older packs again.
3. It works out from the backup's own blobs whether each version is whole. If one is not because gc has moved
   its chunks meanwhile, it starts again. If one is damaged, it names that, and saves all the rest.
4. It stores the new records, and rebuilds the catalog.
5. It deletes the blobs that the source has freed, once they have waited, and if every version is whole.
"""

import contextlib
import threading
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

import msgspec
import sqlalchemy as sa

from weightsvc._base.errors import FormatError, NotFoundError, UnavailableError
from weightsvc._base.limits import MIB
from weightsvc._checkpoint.streaming import Progress
from weightsvc._registry.chunking import digest_of
from weightsvc._registry.manifest import decode_manifest
from weightsvc._store import journal, layout
from weightsvc._store.blobs import Blobs, run_on
from weightsvc._store.catalog import format_1, schema
from weightsvc._store.catalog.database import now
from weightsvc._store.manifests import Manifests
from weightsvc._store.packs import Placement
from weightsvc._store.persistence import Persistence
from weightsvc._store.reducer import JournalState, replay
from weightsvc._store.upkeep.audit import (
    StoredVersion,
    advance,
    audit,
    live_versions,
    rows_in_pack,
    unexplained_keys,
    unpurged_versions,
)
from weightsvc._store.upkeep.copying import (
    CopiedPack,
    PackGoneError,
    PackJob,
    copy_pack,
    put_beside_others,
    read_back_error,
)
from weightsvc._store.upkeep.destination import Destination

_ATTEMPTS = 20
# Each run reads this share of the older packs again, and at least this many bytes.
_REREAD_SHARE, _MIN_REREAD_BYTES = 1 / 16, 256 * MIB


@dataclass(frozen=True)
class BackedUp:
    """The report of `backup`. Its fields are the keys that `--json` prints."""

    destination: str
    # The source's last record, and its live versions then.
    record: int
    versions: int
    # The bytes that were written to the backup, and those that were read from it to verify them.
    copied: int
    verified: int
    # The bytes that the source has freed: those that the backup has now freed too, and those that wait.
    freed: int
    waiting: int
    # The keys of the blobs that were damaged in the backup, and have been written again.
    mended: list[str]
    # The live versions that were found damaged in the source, and those that are not whole in the backup.
    damaged: list[str]
    incomplete: list[str]
    # The deleted versions that are damaged, in the registry or in the backup.
    deleted: list[str]


def back_up(
    source: Persistence,
    location: str,
    grace_days: float,
    on_progress: Progress = lambda done, total: None,
    before: datetime | None = None,
) -> BackedUp:
    """Bring the backup at `location` up to date, or up to the time `before`, and report on it."""
    destination = Destination(location, source.blobs)
    with destination.narrowed_umask():
        return _Backup(source, destination, on_progress).run(grace_days, before)


class _Snapshot(NamedTuple):
    """What the source holds at one record."""

    identity: str
    state: JournalState
    live: list[StoredVersion]
    # The live versions and the deleted ones.
    versions: list[StoredVersion]
    # The keys of the manifests that may be those of lost versions.
    strays: list[str]
    # The chunks that a `check` or a push has found damaged.
    marked: set[bytes]


def _snapshot_of(source: Persistence) -> _Snapshot:
    state = audit(source)
    listed = source.blobs.sizes(layout.MANIFESTS)
    with source.reading() as connection:
        if source.head_in(connection) is None:
            state, strays = _state_of_format_1(connection), []
        else:
            advance(source, connection, state)
            strays = unexplained_keys(connection, state, listed)
        identity = str(connection.scalar(sa.select(schema.registry.c.id)))
        live, versions = live_versions(connection), unpurged_versions(connection)
        marked = set(connection.scalars(sa.select(schema.chunks.c.digest).where(schema.chunks.c.damaged)))
    return _Snapshot(identity, state, live, versions, strays, marked)


def _as_it_was(snapshot: _Snapshot, before: datetime) -> _Snapshot:
    """Return what the source held just before a time. It may have freed some of that since."""
    state = JournalState()
    for line in journal.in_order(snapshot.state.lines):
        record = journal.record_in(line)
        if record and record.time >= before.timestamp() * 10**6:
            break
        state.add(line)
    if not state.position or not state.is_unbroken:
        raise NotFoundError(
            f"The journal does not say what the registry held before {before}. Give a later time."
        )
    # Only the catalog knows where a healed manifest lies.
    keys = {version.ref: version.manifest for version in snapshot.versions}
    live, versions = [], []
    for then in state.versions.values():
        version = StoredVersion(then.model, then.number, then.digest, keys.get(then.ref, then.manifest))
        versions.append(version)
        if then.deletion is None:
            live.append(version)
    return snapshot._replace(state=state, live=live, versions=versions)


def _state_of_format_1(connection: sa.Connection) -> JournalState:
    """Make up a journal for a store that has none. It stays the same for as long as the store does."""
    record = format_1.first_record(connection)
    time = connection.scalar(sa.select(sa.func.max(schema.versions.c.created))) or 0
    line = journal.line_of(msgspec.structs.replace(record, time=time))
    return replay([line] if record.events else [])


class _Faults(NamedTuple):
    """The versions that are not whole, in the source and in the backup."""

    in_source: set[StoredVersion]
    in_backup: set[StoredVersion]


class _Backup:
    """One run of backup, with its counts."""

    def __init__(self, source: Persistence, destination: Destination, on_progress: Progress) -> None:
        self._source, self._destination, self._blobs = source, destination, destination.blobs
        self._on_progress = on_progress
        self._notes = destination.read_notes()
        # The packs that this run has been through.
        self._packs: dict[str, CopiedPack] = {}
        self._has_lost_pack = False
        self._mended: set[str] = set()
        self._copied = self._verified = self._done = self._total = 0
        self._counting = threading.Lock()

    def run(self, grace_days: float, before: datetime | None) -> BackedUp:
        destination, dead_since = self._destination, self._notes.dead_since
        freed = 0
        for _ in range(_ATTEMPTS):
            # The source is read second, so that no other backup can have put the destination ahead of it.
            history = destination.history()
            latest = _snapshot_of(self._source)
            snapshot = _as_it_was(latest, before) if before else latest
            destination.claim(snapshot.identity, history, snapshot.state.lines)
            if dead_since:
                # What earlier runs found dead goes first, since the copy may need its room.
                earlier = replay(journal.in_order(history.stored))
                freed += destination.free(dead_since, _swept_in(earlier), grace_days)
            self._mended.update(destination.mend_journal(history, snapshot.state))
            listed = _finished_packs(self._source.blobs)
            self._copy_packs(listed, leave_out=snapshot.state.swept)
            faults = self._copy_manifests(snapshot)
            if (faults.in_source or faults.in_backup) and self._has_gc_run_since(latest, listed):
                continue
            may_free = not faults.in_backup
            if faults.in_backup:
                # A pack that gc has swept may have the only good copy, and a catalog falls back on it.
                self._copy_packs(listed, leave_out=())
                faults = self._copy_manifests(snapshot)
                may_free = not (faults.in_source or faults.in_backup)
            if destination.extend_journal(history, snapshot.state):
                break
        else:
            raise UnavailableError(
                f"The backup keeps falling behind {self._source.blobs.label}. Try again while fewer runs of "
                "gc and backup go on."
            )
        last_resorts = [pack for key, pack in self._packs.items() if key in snapshot.state.swept]
        doubted = {row.digest for pack in last_resorts for row in pack.in_backup}
        destination.rebuild_catalog(snapshot.identity, doubted)

        # A swept pack that the source still has may be in use there.
        sizes, swept = destination.sizes(), _swept_in(snapshot.state).difference(listed)
        if may_free:
            found = max(now(), snapshot.state.newest_time)
            self._notes.dead_since = {key: dead_since.get(key, found) for key in sizes.keys() & swept}
            freed += destination.free(self._notes.dead_since, swept, grace_days)
        destination.write_notes(self._notes)
        destination.clear_leftovers(swept)
        return BackedUp(
            destination=self._blobs.label,
            record=snapshot.state.position,
            versions=len(snapshot.live),
            copied=self._copied,
            verified=self._verified,
            freed=freed,
            waiting=sum(sizes.get(key, 0) for key in self._notes.dead_since),
            mended=sorted(self._mended),
            damaged=_refs(faults.in_source.intersection(snapshot.live)),
            incomplete=_refs(faults.in_backup.intersection(snapshot.live)),
            deleted=_refs((faults.in_source | faults.in_backup).difference(snapshot.live)),
        )

    def _copy_packs(self, in_source: Mapping[str, int], leave_out: Collection[str]) -> None:
        self._has_lost_pack = False
        in_backup = _finished_packs(self._blobs)
        keys = sorted(key for key in in_source.keys() | in_backup.keys() if key not in leave_out)
        # A pack that an earlier attempt did not find in the source may have been newer than its listing.
        self._packs = {
            key: pack for key, pack in self._packs.items() if pack.in_source and key not in leave_out
        }
        due = self._packs_to_reread({key: in_backup[key] for key in keys if key in in_backup})
        jobs = [
            PackJob(key, in_source.get(key), in_backup.get(key), key in due)
            for key in keys
            if key not in self._packs
        ]
        self._total += sum(map(_bytes_to_read, jobs))
        self._on_progress(self._done, self._total)
        run_on(self._blobs, self._copy_pack, jobs, self._total - self._done)
        read = {key: pack.is_sound for key, pack in self._packs.items() if pack.is_sound is not None}
        unread = [key for key in self._notes.verified if key in self._packs and key not in read]
        self._notes.verified = unread + [key for key, is_sound in read.items() if is_sound]

    def _packs_to_reread(self, sizes: Mapping[str, int]) -> set[str]:
        """Return the backup's packs that are in doubt, and a share of the others: the longest unread."""
        due = (sizes.keys() - set(self._notes.verified)) | self._destination.packs_marked_damaged()
        budget = max(_MIN_REREAD_BYTES, _REREAD_SHARE * sum(sizes.values())) - self._verified
        for key in self._notes.verified:
            if budget <= 0:
                break
            due.add(key)
            budget -= sizes.get(key, 0)
        return due

    def _copy_pack(self, job: PackJob) -> None:
        try:
            pack = copy_pack(self._source.blobs, self._blobs, job, self._rows_in_catalog)
        except PackGoneError:
            self._has_lost_pack = True
            return
        with self._counting:
            self._packs[job.key] = pack
            self._copied += pack.written_bytes
            if pack.is_sound is not None:
                self._verified += pack.written_bytes or job.backup_size or 0
            if pack.written_bytes and job.backup_size is not None:
                self._mended.add(job.key)
            self._done += _bytes_to_read(job)
            self._on_progress(self._done, self._total)

    def _rows_in_catalog(self, pack: str) -> list[Placement]:
        rows = [row for row in rows_in_pack(self._source, pack).values() if row.pack == pack]
        return [Placement(row.digest, row.offset, row.size, row.base, row.patch_size) for row in rows]

    def _copy_manifests(self, snapshot: _Snapshot) -> _Faults:
        """Copy the manifests, and return the versions of which either side lacks the manifest or a chunk."""
        in_source = _whole_chunks(row for pack in self._packs.values() for row in pack.in_source)
        in_source -= snapshot.marked
        in_backup = _whole_chunks(row for pack in self._packs.values() for row in pack.in_backup)
        sharing = defaultdict(list)
        for version in snapshot.versions:
            sharing[version.manifest, version.digest].append(version)
        faults = _Faults(set(), set())

        def copy(job: tuple[str, str]) -> None:
            key, digest = job
            data = _read(self._source.blobs, key)
            if digest_of(data).hex() == digest:
                self._store_manifest(key, data)
            else:
                faults.in_source.update(sharing[job])
                data = _read(self._blobs, key)
                if digest_of(data).hex() != digest:
                    faults.in_backup.update(sharing[job])
                    return
            manifest = decode_manifest(data)
            Manifests(self._blobs, lambda _: None).mend_index(key, digest, key, manifest)
            chunks = set(manifest.digests())
            if not chunks <= in_source:
                faults.in_source.update(sharing[job])
            if not chunks <= in_backup:
                faults.in_backup.update(sharing[job])

        run_on(self._blobs, copy, list(sharing), total_bytes=0)
        for key in snapshot.strays:
            # No record gives the digest of a stray, so the backup's copy is kept as long as it parses.
            if not _is_manifest(_read(self._blobs, key)):
                data = _read(self._source.blobs, key)
                if _is_manifest(data):
                    self._store_manifest(key, data)
        return faults

    def _store_manifest(self, key: str, data: bytes) -> None:
        """Write a manifest to the backup, unless that has it intact."""
        old = _read(self._blobs, key)
        if old != data:
            put_beside_others(self._blobs, key, [data])
            # If the source has freed it meanwhile, another backup may have done so too.
            if _read(self._blobs, key) != data and _read(self._source.blobs, key):
                raise read_back_error(self._blobs, key)
        with self._counting:
            self._verified += len(data)
            if old != data:
                self._copied += len(data)
            if old not in (b"", data):
                self._mended.add(key)

    def _has_gc_run_since(self, snapshot: _Snapshot, packs: Mapping[str, int]) -> bool:
        """Return whether the source may have deleted a blob that the snapshot needs."""
        later = _snapshot_of(self._source)
        if self._has_lost_pack or later.state.swept != snapshot.state.swept:
            return True
        # A store of format 1 records no sweeps.
        has_all_packs = packs.keys() <= _finished_packs(self._source.blobs).keys()
        return not (has_all_packs and set(snapshot.versions) <= set(later.versions))


def _swept_in(state: JournalState) -> set[str]:
    """Return the keys that a journal has swept, and the indexes that only the backup may have of those."""
    return state.swept | {layout.index_key(key) for key in state.swept if key.startswith(layout.MANIFESTS)}


def _refs(versions: Iterable[StoredVersion]) -> list[str]:
    return [version.ref for version in sorted(versions)]


def _finished_packs(blobs: Blobs) -> dict[str, int]:
    return {key: size for key, size in blobs.sizes(layout.PACKS).items() if layout.is_finished(key)}


def _bytes_to_read(job: PackJob) -> int:
    if job.source_size == job.backup_size and not job.is_due:
        return 0
    return job.source_size or job.backup_size or 0


def _whole_chunks(rows: Iterable[Placement]) -> set[bytes]:
    """Return the chunks that these pieces give: the plain ones, and the patches of those, and so on."""
    by_base = defaultdict(list)
    for row in rows:
        by_base[row.base].append(row.digest)
    whole = by_base.pop(None, [])
    # The list grows during the loop, so the loop reaches the patches of patches too.
    for digest in whole:
        whole += by_base.pop(digest, ())
    return set(whole)


def _read(blobs: Blobs, key: str) -> bytes:
    """Return a blob, or no bytes if it is absent."""
    with contextlib.suppress(NotFoundError):
        return blobs.get(key)
    return b""


def _is_manifest(data: bytes) -> bool:
    try:
        decode_manifest(data)
    except FormatError:
        return False
    return True
