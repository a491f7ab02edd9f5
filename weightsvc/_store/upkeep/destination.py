"""The place that a backup goes to: whether it may be used, and its journal, its catalog and its notes."""

import contextlib
import os
import stat
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import msgspec
import sqlalchemy as sa

from weightsvc._base.errors import (
    ConflictError,
    CorruptionError,
    FormatError,
    NotFoundError,
    from_os_error,
)
from weightsvc._base.threads import MAX_THREADS, run_on_threads
from weightsvc._io.local import expand_user
from weightsvc._registry.chunking import digest_of
from weightsvc._store import journal, layout
from weightsvc._store.blobs import Blobs, DirectoryBlobs
from weightsvc._store.catalog import format_1, journal_catalog, schema
from weightsvc._store.catalog.database import Database, now
from weightsvc._store.catalog.sqlite import SqliteDatabase
from weightsvc._store.rebuilding import rebuild
from weightsvc._store.reducer import JournalState
from weightsvc._store.upkeep.copying import put_beside_others

# The lines of a journal, by the numbers of their records.
Lines = Mapping[int, bytes]

_NOTES = f"{layout.BACKUPS}/notes"
# In microseconds, as the journal keeps times.
_DAY = 24 * 3600 * 10**6
_NOT_OWNER = stat.S_IRWXG | stat.S_IRWXO
_ADVICE = "Back up to an empty directory or prefix."


class Notes(msgspec.Struct):
    """What one backup tells the next. Without them, each pack is read again and each wait starts anew."""

    # The packs that were intact when they were last read, with the longest unread first.
    verified: list[str] = []
    # When a backup first found that the source had freed a blob, by the blob's key.
    dead_since: dict[str, int] = {}


class History(NamedTuple):
    """The records that a destination has."""

    # The numbers of its journal's blobs, and the intact lines in them.
    numbers: list[int]
    stored: Lines
    # The lines in its catalog, of which some may be in no blob.
    copied: Lines

    @property
    def position(self) -> int:
        return max([0, *self.numbers, *self.stored])


class Destination:
    """A directory or an S3 prefix. A directory has its own SQLite catalog, and a prefix has none."""

    def __init__(self, location: str, source: Blobs) -> None:
        self._source = source
        self._root: Path | None = None
        self._database: Database | None = None
        self.blobs: Blobs
        if location.startswith("s3://"):
            from weightsvc._store.s3 import S3Blobs

            self.blobs = S3Blobs(location, "DESTINATION")
        elif "://" in location or not location:
            raise FormatError(
                "A backup goes to a directory or to s3://BUCKET/PREFIX. To copy a version to a server, use "
                "`weightsvc push --from`."
            )
        else:
            self._root = expand_user(location).absolute()
            if os.path.isfile(self._root):  # noqa: PTH113 (Path.is_file raises for a path that may not be read)
                raise FormatError(f"{self._root} is a file. {_ADVICE}")
            self.blobs = DirectoryBlobs(self._root)
            self._database = SqliteDatabase(self._root / layout.CATALOG)
        if _full_name(self.blobs).startswith(_full_name(source)):
            raise FormatError(f"{self.blobs.label} is the registry itself, or lies inside it. {_ADVICE}")

    @contextlib.contextmanager
    def narrowed_umask(self) -> Iterator[None]:
        """Within this, no new file is more open than the backup's directory, which starts as private."""
        closed = _NOT_OWNER
        with contextlib.suppress(OSError):
            if self._root and (self._root / layout.MARKER).exists():
                closed &= ~self._root.stat().st_mode
        previous = os.umask(_NOT_OWNER)
        os.umask(previous | closed)
        try:
            yield
        finally:
            os.umask(previous)

    def history(self) -> History:
        numbers = journal.numbers_in(self.blobs)
        copied: list[bytes] = []
        with contextlib.suppress(CorruptionError):
            if self._database and self._database.revision() not in (None, format_1.REVISION):
                with self._database.reading() as connection:
                    copied = journal_catalog.lines_after(connection, 0)
        return History(numbers, journal.read_all(self.blobs, numbers), journal.lines_by_number(copied))

    def claim(self, identity: str, history: History, lines: Lines) -> None:
        """Give the destination the source's marker. Raise unless it is empty or an earlier copy."""
        wanted = layout.Marker(layout.STORE_FORMAT, identity)
        is_ours = bool(history.stored) and all(lines.get(n) == line for n, line in history.stored.items())
        try:
            marker = layout.read_marker(self.blobs)
        except CorruptionError:
            if not is_ours:
                raise
            marker = None
        if is_ours and (marker is None or marker.id != identity):
            # The records prove whose backup this is, so the marker is damaged.
            marker = layout.write_marker(self.blobs, wanted)
        if marker is None and self._is_empty():
            self._make_private()
            self.blobs.create(layout.MARKER, wanted.encode())
        # Another backup may have begun meanwhile.
        marker = marker or layout.read_marker(self.blobs)
        if marker is None:
            raise ConflictError(f"{self.blobs.label} is not empty, and holds no backup. {_ADVICE}")
        if marker.id != identity:
            raise ConflictError(
                f"{self.blobs.label} holds another registry than {self._source.label}, with a history of its "
                f"own. {_ADVICE}"
            )
        if marker.format == 1:
            raise self._format_1_error()
        self._require_earlier_copy(history, lines)

    def mend_journal(self, history: History, state: JournalState) -> list[str]:
        """Write the journal's damaged blobs again from the source's `state`, and return their keys."""
        # Each record gets a blob of its own before any blob loses the records that it repeats.
        self._fill_journal(state.lines, range(1, history.position + 1))
        lost = {number for number in history.numbers if number in state.lines} - history.stored.keys()
        faulty = sorted(
            lost.union(journal.find_faults(self.blobs, history.numbers, state.lines, state.resumed_at))
        )
        for number in faulty:
            put_beside_others(self.blobs, journal.key_of(number), [journal.blob_of(number, state.lines)])
        return list(map(journal.key_of, faulty))

    def extend_journal(self, history: History, state: JournalState) -> bool:
        """Store the records that are new since `history`. Return False if another writer came first.

        The next blob holds all the new lines, and creating it is the commit. So the backup never stops at a
        record in between, where a version may be live that the source has freed since.
        """
        self.blobs.create(layout.backup_key(state.position), b"")
        numbers = range(history.position + 1, state.position + 1)
        if not numbers:
            return True
        new = [number for number in numbers if number in state.lines]
        first, last = journal.key_of(numbers[0]), journal.key_of(numbers[-1])
        data = journal.blob_of(numbers[0], state.lines, new)
        self.blobs.create(first, data)
        if self.blobs.get(first) != data:
            return False
        self._fill_journal(state.lines, numbers[1:-1])
        # The last blob repeats them too, so that few reads give the whole journal.
        self.blobs.create(last, journal.blob_of(numbers[-1], state.lines, new))
        return True

    def rebuild_catalog(self, identity: str, doubted: Collection[bytes]) -> None:
        """Make the catalog of a directory say what its blobs say. A damaged one is set aside."""
        if self._database is None:
            return
        try:
            self._rebuild(self._database, identity, doubted)
        except CorruptionError:
            self._database.set_aside()
            self._rebuild(self._database, identity, doubted)

    def packs_marked_damaged(self) -> set[str]:
        """Return the packs in which a `check` of the destination has found damage."""
        with contextlib.suppress(CorruptionError):
            if self._database and self._database.revision():
                marked = sa.select(schema.chunks.c.pack).where(schema.chunks.c.damaged)
                with self._database.reading() as connection:
                    return set(connection.scalars(marked))
        return set()

    def read_notes(self) -> Notes:
        with contextlib.suppress(NotFoundError, msgspec.DecodeError):
            checksum, _, document = self.blobs.get(_NOTES).partition(b" ")
            if checksum == digest_of(document).hex().encode():
                return msgspec.json.decode(document, type=Notes)
        return Notes()

    def write_notes(self, notes: Notes) -> None:
        document = msgspec.json.encode(notes)
        put_beside_others(self.blobs, _NOTES, [digest_of(document).hex().encode(), b" ", document])

    def free(self, dead_since: dict[str, int], swept: Collection[str], grace_days: float) -> int:
        """Delete the swept blobs that have waited long enough, drop their times, and return their bytes."""
        due = []
        for key, since in dead_since.items():
            if key in swept and max(now() - since, 0) >= grace_days * _DAY:
                due.append(key)
        sizes = self.sizes() if due else {}
        for key in due:
            self.blobs.delete(key)
            del dead_since[key]
        return sum(sizes.get(key, 0) for key in due)

    def clear_leftovers(self, swept: Collection[str]) -> None:
        """Delete the half-written files of killed backups, but none whose blob may still be on its way."""
        keys = {*self.sizes(), *self.blobs.sizes(layout.BACKUPS), *self.blobs.sizes(journal.FOLDER)}
        for key in keys:
            blob = key.partition(".")[0]
            if key.endswith(".partial") and (blob in keys or blob in swept):
                self.blobs.delete(key)

    def sizes(self) -> dict[str, int]:
        """Return the size of each pack, manifest and index."""
        blobs = self.blobs
        return blobs.sizes(layout.PACKS) | blobs.sizes(layout.MANIFESTS) | blobs.sizes(layout.INDEXES)

    def _is_empty(self) -> bool:
        sizes = self.blobs.sizes("")
        if not self.blobs.is_local:
            # Empty objects stand for folders, or have served to try the store.
            return not any(sizes.values())
        return all(key == "/lost+found" or key.startswith(f"/{layout.MARKER}.") for key in sizes)

    def _make_private(self) -> None:
        """Shut other users out of a directory. Who may read the source says nothing about them."""
        if self._root is None:
            return
        try:
            self._root.mkdir(stat.S_IRWXU, parents=True, exist_ok=True)
            if self._root.stat().st_mode & _NOT_OWNER:
                self._root.chmod(stat.S_IRWXU)
        except OSError as error:
            raise from_os_error(error, f"make {self._root} a directory that only you may use") from error

    def _require_earlier_copy(self, history: History, lines: Lines) -> None:
        label, last = self.blobs.label, max(lines, default=0)
        theirs = [*history.stored.items(), *history.copied.items()]
        if differing := [n for n, line in theirs if n <= last and lines.get(n) != line]:
            record = journal.record_in(history.stored.get(1))
            if min(differing) == 1 and record and isinstance(record.events[0], journal.Numbered):
                raise self._format_1_error()
            raise ConflictError(
                f"{label} has a history of its own: from record {min(differing)} on, it differs from "
                f"{self._source.label}. {_ADVICE}"
            )
        if (position := max([history.position, *history.copied])) > last:
            raise ConflictError(
                f"{label} has a history of its own: it is at record {position}, and {self._source.label} "
                f"only at {last}. A backup cannot go back in time. {_ADVICE}"
            )

    def _format_1_error(self) -> ConflictError:
        return ConflictError(
            f"{self.blobs.label} is a copy of a registry of format 1, which has no journal that a backup "
            f"could continue. {_ADVICE}"
        )

    def _fill_journal(self, lines: Lines, numbers: range) -> None:
        """Create those of the journal's blobs with these numbers that are missing."""

        def create(number: int) -> None:
            self.blobs.create(journal.key_of(number), journal.blob_of(number, lines))

        missing = sorted(set(numbers).difference(journal.numbers_in(self.blobs)))
        run_on_threads(create, missing, MAX_THREADS)

    def _rebuild(self, database: Database, identity: str, doubted: Collection[bytes]) -> None:
        layout.create_catalog(database, layout.Marker(layout.STORE_FORMAT, identity))
        with database.writing() as connection:
            database.check_integrity(connection)
            if connection.scalar(sa.select(schema.registry.c.id)) != identity:
                raise database.damaged("it has another registry's id")
            database.migrate(connection)
            # The journal is read under the catalog's lock, since another backup may have gone further.
            lines = journal.read_all(self.blobs, journal.numbers_in(self.blobs))
            rebuild(self.blobs, connection, journal.in_order(lines), doubted)


def _full_name(blobs: Blobs) -> str:
    """Return where a storage is, with symbolic links resolved and a slash at the end."""
    return (os.path.realpath(blobs.label) if blobs.is_local else blobs.label).rstrip("/") + "/"
