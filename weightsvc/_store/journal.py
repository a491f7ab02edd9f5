"""The journal: a numbered record of each change, from which the catalog can be rebuilt.

A `Record` holds the events of one change and the hash of the record before it. It is stored as a line: its
own hash, a space, and its JSON. Blob n starts with the line of record n, and may have other lines after
it.

`JournalState` is the only code that says what an event does. The catalog is its rows, kept in SQL.
"""

import itertools
import json
import re
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import msgspec
from blake3 import blake3

from weightsvc._base.errors import CorruptionError, FormatError, NotFoundError, UnavailableError
from weightsvc._registry.chunking import DIGEST_BYTES, digest_of
from weightsvc._store.blobs import Blobs

FOLDER = "journal"
# At each multiple of this, a blob repeats that many records, so that few blobs hold the whole journal.
RECORDS_PER_SUMMARY = 1000

_HASH_LENGTH = 2 * DIGEST_BYTES
_KEY = re.compile(rf"{FOLDER}/([0-9]{{12}})")
# The line of a blob whose record is lost.
_LOST = b"lost"
_PARALLEL_READS = 16
# An id in the history is its record's number times this, plus the event's place in the record.
_EVENTS_PER_RECORD = 1 << 24


class Event(msgspec.Struct, frozen=True, tag_field="event", tag=str.lower, omit_defaults=True):
    """A fact in a record. The names of its subclasses and their fields are stored, so they never change."""


class VersionEvent(Event, frozen=True):
    model: str
    version: int


class Saved(VersionEvent, frozen=True):
    """An upload has become this version."""

    digest: str
    upload: str
    # The blob that its manifest was written to. A push that healed it may have written another since.
    manifest: str
    created: int
    variables: int
    size: int
    new_size: int
    draft: str | None = None
    parents: tuple[str, ...] = ()


class Deleted(VersionEvent, frozen=True):
    """The version is hidden. It can be undeleted until it is purged."""

    # The tags that it had, which `undelete` puts back.
    tags: tuple[str, ...] = ()


class Undeleted(VersionEvent, frozen=True):
    """The deleted version is visible again."""


class Purged(VersionEvent, frozen=True):
    """The deleted version is gone for good, and gc may free its blobs."""


class Numbered(VersionEvent, frozen=True):
    """The numbers up to this one were given out before the journal began."""


class Tagged(Event, frozen=True):
    """A tag was set, moved or removed."""

    model: str
    tag: str
    # Where the tag is now, and where it was. None means that there is no such tag.
    version: int | None
    previous: int | None
    is_rollback: bool = False


class Abandoned(Event, frozen=True):
    """These uploads will never become versions."""

    uploads: tuple[str, ...]
    # The drafts among them, if gc abandoned them. A repeated request reports these again.
    drafts: tuple[str, ...] = ()


class Swept(Event, frozen=True):
    """gc is about to delete these blobs, so nothing may come to need them."""

    keys: tuple[str, ...]


class Closed(Event, frozen=True):
    """The registry has had a token, so its server asks for one from now on."""


class Revoked(Event, frozen=True):
    """The token with this id opens nothing any more."""

    token: str


class Resumed(Event, frozen=True):
    """`recover` has accepted the records before this one, although some may be lost."""

    # A hash of all the accepted records.
    seal: str


AnyEvent = (
    Saved | Deleted | Undeleted | Purged | Numbered | Tagged | Abandoned | Swept | Closed | Revoked | Resumed
)


class Record(msgspec.Struct, frozen=True, omit_defaults=True):
    """One change to the registry. Its events take effect together."""

    number: int
    # The hash of the record before.
    previous: str
    time: int
    events: tuple[AnyEvent, ...]
    actor: str | None = None
    # The id of the request that made the change, by which a retry of that request is recognised.
    request: str | None = None


_decode = msgspec.json.Decoder(Record).decode


class JournalMovedError(UnavailableError):
    """Another record has taken the number, so whatever was decided must be decided again."""


def key_of(number: int) -> str:
    return f"{FOLDER}/{number:012}"


def line_of(record: Record) -> bytes:
    return _with_hash(msgspec.json.encode(record))


def _with_hash(document: bytes) -> bytes:
    return b"%s %s" % (digest_of(document).hex().encode(), document)


def hash_in(line: bytes) -> str:
    return line[:_HASH_LENGTH].decode("latin-1")


def record_in(line: object) -> Record | None:
    """Decode a line, or return None if it is damaged. A damaged catalog may give a value of any type."""
    if not isinstance(line, bytes):
        return None
    document = line[_HASH_LENGTH + 1 :]
    if line != _with_hash(document):
        return None
    try:
        return _decode(document)
    except msgspec.DecodeError as error:
        raise FormatError(
            f"The journal has a record that this weightsvc does not know: {error}. Upgrade weightsvc."
        ) from None


def lines_by_number(lines: Iterable[bytes]) -> dict[int, bytes]:
    """Return the intact lines, by the numbers of their records."""
    return {record.number: line for line in lines if (record := record_in(line))}


def in_order(lines: Mapping[int, bytes]) -> list[bytes]:
    return [lines[number] for number in sorted(lines)]


def write(blobs: Blobs, number: int, lines: Iterable[bytes]) -> None:
    """Create blob `number` from lines, the newest first. For a new record, this is the commit."""
    data = b"".join(line + b"\n" for line in lines)
    blobs.create(key_of(number), data)
    if hash_at(blobs, number) != hash_in(data):
        raise JournalMovedError(f"Other writers keep changing the registry {blobs.label}. Try again.")


def write_all(blobs: Blobs, lines: Mapping[int, bytes]) -> None:
    """Create the blob of the last of these records, and repeat all the others in it."""
    fill_gaps(blobs, lines)
    write(blobs, max(lines), reversed(in_order(lines)))


def blob_of(number: int, lines: Mapping[int, bytes], others: Iterable[int] = ()) -> bytes:
    """Return the blob with this number: its own line, and then those of the `others` records."""
    numbers = [number, *(other for other in others if other != number)]
    return b"".join(lines.get(number, _LOST) + b"\n" for number in numbers)


def fill_gaps(blobs: Blobs, lines: Mapping[int, bytes]) -> None:
    """Create each missing blob before the last of these records. A catalog would take it for the end."""
    last, present = max(lines, default=0), set(numbers_in(blobs))
    for number in range(min(present, default=last), last):
        if number not in present:
            blobs.create(key_of(number), blob_of(number, lines))


def hash_at(blobs: Blobs, number: int) -> str | None:
    """Return the hash that a blob starts with: "" if the blob is too short, and None if it is absent."""
    start = bytearray(_HASH_LENGTH)
    try:
        blobs.read_into(key_of(number), [(0, memoryview(start))])
    except NotFoundError:
        return None
    except CorruptionError:
        return ""
    return hash_in(bytes(start))


def numbers_in(blobs: Blobs) -> list[int]:
    """List the numbers of the journal's blobs, in rising order."""
    return sorted(int(match[1]) for match in map(_KEY.fullmatch, blobs.sizes(FOLDER)) if match)


def last_number(blobs: Blobs) -> int:
    """Return the number of the journal's last blob, or 0 if it has none. This takes a listing."""
    return max(numbers_in(blobs), default=0)


def lines_at(blobs: Blobs, number: int) -> dict[int, bytes]:
    """Return a blob's intact lines, by the numbers of their records."""
    try:
        data = blobs.get(key_of(number))
    except NotFoundError:
        return {}
    return lines_by_number(data.split(b"\n"))


def read_all(blobs: Blobs, numbers: list[int]) -> dict[int, bytes]:
    """Return every intact line of the blobs with these rising numbers.

    The newest blobs are read first, and a blob is skipped if a newer one has repeated its record.
    """
    lines: dict[int, bytes] = {}
    waiting = list(numbers)
    with ThreadPoolExecutor(_PARALLEL_READS, "weightsvc-journal") as pool:
        map_over = map if blobs.is_local else pool.map
        while waiting:
            batch: list[int] = []
            while waiting and len(batch) < _PARALLEL_READS:
                number = waiting.pop()
                if number not in lines:
                    batch.append(number)
            for found in map_over(partial(lines_at, blobs), batch):
                for number, line in found.items():
                    lines.setdefault(number, line)
    return lines


def find_faults(blobs: Blobs, numbers: list[int], state: "JournalState") -> list[int]:
    """Return the numbers of the blobs that are missing, or hold anything else than the lines of `state`.

    `numbers` are those that the journal has. The blobs before the last one that `recover` wrote do not count,
    since that one repeats their records.
    """
    known = set(state.lines.values())

    def is_faulty(number: int) -> bool:
        try:
            *lines, rest = blobs.get(key_of(number)).split(b"\n")
        except NotFoundError:
            return True
        return bool(rest) or lines[:1] != [state.lines.get(number)] or not known.issuperset(lines)

    # The journal of a restored backup may begin with any number.
    first = max(min(numbers, default=1), state.resumed_at)
    expected = range(first, min(max(numbers, default=0), state.position) + 1)
    with ThreadPoolExecutor(_PARALLEL_READS, "weightsvc-journal") as pool:
        map_over = map if blobs.is_local else pool.map
        return list(itertools.compress(expected, map_over(is_faulty, expected)))


def half_written_before(blobs: Blobs, position: int) -> list[str]:
    """Return the keys of the files that killed writers left for records before `position`."""
    keys = []
    for key in blobs.sizes(FOLDER):
        match = _KEY.match(key)
        if match and key.endswith(".partial") and int(match[1]) < position:
            keys.append(key)
    return keys


# A model's name, and the number of one of its versions.
VersionKey = tuple[str, int]


class VersionState(NamedTuple):
    """A version that is live, or deleted but not yet purged. Its fields are the catalog's columns."""

    model: str
    number: int
    digest: str
    upload: str
    manifest: str
    created: int
    variables: int
    size: int
    new_size: int
    author: str | None
    # A JSON list.
    parents: str
    # The name of the draft that it was committed from, while it still owns that name.
    draft: str | None = None
    # If it is deleted: the number of the record that did so, and a JSON list of the tags that it had.
    record: int | None = None
    tags: str | None = None
    # As JSON. No record has the metadata, so whoever fills the catalog takes it from the manifest.
    metadata: str = "{}"
    # When it was last saved, tagged, untagged, deleted or undeleted. The catalog does not keep this. It is
    # the journal's newest time at that record, so a slow clock makes no version seem old.
    touched: int = 0

    @property
    def ref(self) -> str:
        return f"{self.model}:{self.number}"

    @property
    def deletion(self) -> int | None:
        """The number of the record that deleted the version, or None if it is live."""
        return self.record


class HistoryRow(NamedTuple):
    """A save, a deletion, an undeletion or a change of a tag, as the catalog's history keeps it."""

    model: str
    id: int
    time: int
    actor: str | None
    action: str
    version: int | None
    tag: str | None = None
    previous: int | None = None
    is_rollback: bool = False


class JournalState:
    """What a registry holds according to the lines that have been added, in their order.

    Records may be lost, so an event may name a version that is not known. And if two copies of a registry
    were merged, the records of one follow those of the other, and may mean another version by a number.
    """

    def __init__(self) -> None:
        # The number and the hash of the last record, and the latest time that any record has.
        self.position, self.head, self.newest_time = 0, "", 0
        self.lines: dict[int, bytes] = {}
        # The id of the request that made a record, by the record's number.
        self.requests: dict[int, str] = {}
        self.history: list[HistoryRow] = []
        self.versions: dict[VersionKey, VersionState] = {}
        # The version's number, by model and tag.
        self.tags: dict[tuple[str, str], int] = {}
        # The highest number that each model has given out.
        self.last_numbers: dict[str, int] = {}
        # The uploads that became a version or were abandoned.
        self.ended_uploads: set[str] = set()
        # The keys of the blobs that gc has deleted, or is about to delete.
        self.swept: set[str] = set()
        self.revoked_tokens: set[str] = set()
        self.is_closed = False

        # Whether each record follows the one before it, or was accepted by `recover`.
        self.is_unbroken = True
        # The number of the last record in which `recover` accepted the journal, or 0.
        self.resumed_at = 0
        # The versions that were numbered since the journal began, but that no record saves or purges.
        self.unrecorded: set[VersionKey] = set()
        # The versions that a record of another history has replaced or deleted, by their manifests' keys.
        # They stay here until `recover` adopts or discards them.
        self.displaced: dict[str, VersionState] = {}
        # The manifests of the versions that existed when the journal passed from one history to another.
        self._before_merge: set[str] = set()
        self._draft_owners: dict[tuple[str, str], VersionKey] = {}
        self._seal = blake3()

    @property
    def seal(self) -> str:
        """The hash of all the records so far, as a `Resumed` event holds it."""
        return self._seal.hexdigest()

    def add(self, line: bytes) -> None:
        """Apply a line. A damaged line only makes the journal count as broken."""
        record = record_in(line)
        if record is None:
            self.is_unbroken = False
            return
        if record.number != self.position + 1:
            self.is_unbroken = False
        elif record.previous != self.head:
            self.is_unbroken = False
            self._before_merge = {version.manifest for version in self.versions.values()}
        self.newest_time = max(self.newest_time, record.time)
        for place, event in enumerate(record.events):
            self._apply(event, record, record.number * _EVENTS_PER_RECORD + place)
        self.position, self.head = record.number, hash_in(line)
        self.lines[record.number] = line
        if record.request:
            self.requests[record.number] = record.request
        self._seal.update(self.head.encode())

    def live_versions(self) -> dict[VersionKey, VersionState]:
        return {key: version for key, version in self.versions.items() if version.deletion is None}

    def live_tags(self) -> dict[tuple[str, str], int]:
        """Return the tags that are on live versions. After a loss of records, some may not be."""
        live = self.live_versions()
        return {(model, tag): number for (model, tag), number in self.tags.items() if (model, number) in live}

    def _apply(self, event: AnyEvent, record: Record, event_id: int) -> None:
        match event:
            case Tagged(model, tag, number, previous, is_rollback):
                self._move_tag(event)
                action = "tag" if number else "untag"
                self.history.append(
                    HistoryRow(
                        model, event_id, record.time, record.actor, action, number, tag, previous, is_rollback
                    )
                )
            case Saved(model, number):
                self._save(event, record.actor)
                self.history.append(HistoryRow(model, event_id, event.created, record.actor, "save", number))
            case Deleted(model, number, tags):
                self._note_removal(model, number)
                # A deletion frees the draft's name, and an undeletion does not take it back.
                self._touch(model, number, draft=None, record=record.number, tags=json.dumps(tags))
                self.history.append(HistoryRow(model, event_id, record.time, record.actor, "delete", number))
            case Undeleted(model, number):
                self._touch(model, number, draft=None, record=None, tags=None)
                self.history.append(
                    HistoryRow(model, event_id, record.time, record.actor, "undelete", number)
                )
            case Purged(model, number):
                self._note_removal(model, number)
                self._note_number(model, number)
                self.versions.pop((model, number), None)
                self.unrecorded.discard((model, number))
            case Numbered(model, number):
                self.last_numbers[model] = max(self.last_numbers.get(model, 0), number)
            case Abandoned(uploads):
                self.ended_uploads.update(uploads)
                for key in [key for key in self.displaced if _upload_in(key) in uploads]:
                    del self.displaced[key]
            case Swept(keys):
                self.swept.update(keys)
            case Closed():
                self.is_closed = True
            case Revoked(token):
                self.revoked_tokens.add(token)
                self.is_closed = True
            case Resumed(seal):
                self.is_unbroken, self.resumed_at = seal == self.seal, record.number
                self.tags = self.live_tags()
                self._before_merge = set()

    def _save(self, saved: Saved, author: str | None) -> None:
        key = saved.model, saved.version
        self._note_number(*key)
        self.unrecorded.discard(key)
        if loser := self.versions.get(key):
            self.displaced[loser.manifest] = loser
        if saved.draft:
            # An older version still has the draft's name only if its deletion was lost.
            owner = self._draft_owners.get((saved.model, saved.draft))
            if owner in self.versions and self.versions[owner].draft == saved.draft:
                self.versions[owner] = self.versions[owner]._replace(draft=None)
            self._draft_owners[saved.model, saved.draft] = key
        self.versions[key] = VersionState(
            model=saved.model,
            number=saved.version,
            digest=saved.digest,
            upload=saved.upload,
            manifest=saved.manifest,
            created=saved.created,
            variables=saved.variables,
            size=saved.size,
            new_size=saved.new_size,
            author=author,
            parents=json.dumps(saved.parents),
            draft=saved.draft,
            # The first record of an upgraded store tells of versions that were saved long before it.
            touched=self.newest_time if self.position else saved.created,
        )
        # The manifest is another upload's if it was healed in format 1, or was adopted by `recover`.
        self.ended_uploads.update((saved.upload, _upload_in(saved.manifest)))

    def _move_tag(self, event: Tagged) -> None:
        self.tags.pop((event.model, event.tag), None)
        if event.version is not None:
            self.tags[event.model, event.tag] = event.version
        for number in filter(None, (event.version, event.previous)):
            self._touch(event.model, number)

    def _touch(self, model: str, number: int, **changes: Any) -> None:
        """Note that a version was touched, and change its fields, if the version is known."""
        self._note_number(model, number)
        if version := self.versions.get((model, number)):
            self.versions[model, number] = version._replace(touched=self.newest_time, **changes)

    def _note_removal(self, model: str, number: int) -> None:
        """Count a version as displaced if the record that removes it may be of another history."""
        version = self.versions.get((model, number))
        if version and version.manifest in self._before_merge:
            self.displaced[version.manifest] = version

    def _note_number(self, model: str, number: int) -> None:
        last = self.last_numbers.get(model, 0)
        if number > last:
            self.unrecorded.update((model, new) for new in range(last + 1, number + 1))
            self.last_numbers[model] = number


def _upload_in(manifest_key: str) -> str:
    """Return the upload that wrote a manifest, whose key is "manifests/UPLOAD-RANDOM"."""
    return manifest_key.partition("/")[2].partition("-")[0]


def replay(lines: Iterable[bytes]) -> JournalState:
    """Return the state that these lines lead to."""
    state = JournalState()
    for line in lines:
        state.add(line)
    return state
