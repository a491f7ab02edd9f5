"""The journal: a numbered record of each change, from which the catalog can be rebuilt.

A `Record` holds the events of one change and the hash of the record before it. It is stored as a line: its
own hash, a space, and its JSON. Blob n starts with the line of record n, and may repeat earlier lines after
it. `JournalState` replays lines into what the registry holds.
"""

import re
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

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
    """Create the blob of the last of these records, and repeat all the others in it.

    Each gap in the journal is filled first, since an older catalog would take a gap for the journal's end.
    """
    last, present = max(lines), set(numbers_in(blobs))
    for number in range(min(present, default=last), last):
        if number not in present:
            blobs.create(key_of(number), lines.get(number, _LOST) + b"\n")
    write(blobs, last, reversed(in_order(lines)))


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


class Deletion(NamedTuple):
    """The number of the record that deleted a version, and the tags that the version had."""

    record: int
    tags: tuple[str, ...]


@dataclass
class VersionState:
    """What the journal says of a version that is live, or deleted but not yet purged."""

    saved: Saved
    author: str | None
    # When it was last saved, tagged, untagged, deleted or undeleted.
    touched: int
    deletion: Deletion | None = None
    # The name of the draft that it was committed from, while it still owns that name.
    draft: str | None = None


class JournalState:
    """What a registry holds according to the lines that have been added, in their order.

    Records may be lost, so an event may name a version that is not known.
    """

    def __init__(self) -> None:
        # The number and the hash of the last record.
        self.position, self.head = 0, ""
        # Whether each record follows the one before it, or was accepted by `recover`.
        self.is_unbroken = True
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
        self._seal = blake3()

    @property
    def seal(self) -> str:
        """The hash of all the records so far, as a `Resumed` event holds it."""
        return self._seal.hexdigest()

    def add(self, line: bytes) -> Record | None:
        """Apply a line and return its record, or return None if the line is damaged."""
        record = record_in(line)
        if record is None:
            self.is_unbroken = False
            return None
        if record.number != self.position + 1 or record.previous != self.head:
            self.is_unbroken = False
        for event in record.events:
            self._apply(event, record)
        self.position, self.head = record.number, hash_in(line)
        self._seal.update(self.head.encode())
        return record

    def live_versions(self) -> dict[VersionKey, VersionState]:
        return {key: version for key, version in self.versions.items() if version.deletion is None}

    def live_tags(self) -> dict[tuple[str, str], int]:
        """Return the tags that are on live versions. After a loss of records, some may not be."""
        live = self.live_versions()
        return {(model, tag): number for (model, tag), number in self.tags.items() if (model, number) in live}

    def _apply(self, event: Event, record: Record) -> None:
        match event:
            case VersionEvent():
                self._apply_to_version(event, record)
            case Tagged():
                self._apply_to_tag(event, record)
            case Abandoned(uploads):
                self.ended_uploads.update(uploads)
            case Swept(keys):
                self.swept.update(keys)
            case Closed():
                self.is_closed = True
            case Revoked(token):
                self.revoked_tokens.add(token)
                self.is_closed = True
            case Resumed(seal):
                self.is_unbroken = seal == self.seal

    def _apply_to_version(self, event: VersionEvent, record: Record) -> None:
        key = event.model, event.version
        self._note_number(*key)
        version = self.versions.get(key)
        match event:
            case Saved():
                self.versions[key] = VersionState(event, record.actor, event.created, draft=event.draft)
                # The manifest's key is "manifests/UPLOAD-RANDOM". That is another upload than the event's if
                # the manifest was healed in format 1, or was adopted by `recover`.
                manifest_upload = event.manifest.partition("/")[2].partition("-")[0]
                self.ended_uploads.update((event.upload, manifest_upload))
            case Purged():
                self.versions.pop(key, None)
            case Deleted() if version:
                # A deletion frees the draft's name, and an undeletion does not take it back.
                version.touched, version.draft = record.time, None
                version.deletion = Deletion(record.number, event.tags)
            case Undeleted() if version:
                version.touched, version.draft = record.time, None
                version.deletion = None

    def _apply_to_tag(self, event: Tagged, record: Record) -> None:
        self.tags.pop((event.model, event.tag), None)
        if event.version is not None:
            self.tags[event.model, event.tag] = event.version
        for number in filter(None, (event.version, event.previous)):
            self._note_number(event.model, number)
            if version := self.versions.get((event.model, number)):
                version.touched = record.time

    def _note_number(self, model: str, number: int) -> None:
        self.last_numbers[model] = max(self.last_numbers.get(model, 0), number)


def replay(lines: Iterable[bytes]) -> JournalState:
    """Return the state that these lines lead to."""
    state = JournalState()
    for line in lines:
        state.add(line)
    return state
