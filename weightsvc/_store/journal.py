"""Records as lines in blobs. Blob n starts with record n, and may repeat earlier ones after it."""

import re
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import msgspec
from blake3 import blake3

from weightsvc._base.errors import CorruptionError, FormatError, NotFoundError, UnavailableError
from weightsvc._registry.chunking import DIGEST_BYTES, digest_of
from weightsvc._store.blobs import Blobs

# What a record can say. Stores hold these class and field names, so they never change.


class Event(msgspec.Struct, frozen=True, tag_field="event", tag=str.lower, omit_defaults=True):
    pass


class VersionEvent(Event, frozen=True):
    model: str
    version: int


class Saved(VersionEvent, frozen=True):
    digest: str
    upload: str
    # Where its manifest was written. Healing may have moved that since.
    manifest: str
    created: int
    variables: int
    size: int
    new_size: int
    draft: str | None = None
    parents: tuple[str, ...] = ()


class Deleted(VersionEvent, frozen=True):
    # Those that it had, for `undelete`.
    tags: tuple[str, ...] = ()


class Undeleted(VersionEvent, frozen=True):
    pass


class Purged(VersionEvent, frozen=True):
    """gc may free this deleted version."""


class Numbered(VersionEvent, frozen=True):
    """The numbers up to this one were given out before the journal began."""


class Tagged(Event, frozen=True):
    model: str
    tag: str
    # None where the tag is absent.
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
    """The registry has had a token."""


class Revoked(Event, frozen=True):
    token: str


class Resumed(Event, frozen=True):
    """Records were lost, and `recover` has accepted the rest. This is the hash of those."""

    seal: str


class Record(msgspec.Struct, frozen=True, omit_defaults=True):
    number: int
    # The hash of the record before.
    previous: str
    time: int
    events: tuple[
        Saved
        | Deleted
        | Undeleted
        | Purged
        | Numbered
        | Tagged
        | Abandoned
        | Swept
        | Closed
        | Revoked
        | Resumed,
        ...,
    ]
    actor: str | None = None
    # By which a repeated request is known.
    request: str | None = None


FOLDER = "journal"
# Every so many records a blob repeats them all, so that few blobs hold the whole journal.
RECORDS_PER_SUMMARY = 1000

_HASH_LENGTH = 2 * DIGEST_BYTES
_KEY = re.compile(rf"{FOLDER}/([0-9]{{12}})")
_LOST = b"lost"
_PARALLEL_READS = 16
_decode = msgspec.json.Decoder(Record).decode


class JournalMovedError(UnavailableError):
    """Another record has taken the number, so whatever was decided must be decided again."""


def key_of(number: int) -> str:
    return f"{FOLDER}/{number:012}"


def line_of(record: Record) -> bytes:
    document = msgspec.json.encode(record)
    return b"%s %s" % (digest_of(document).hex().encode(), document)


def hash_in(line: bytes) -> str:
    return line[:_HASH_LENGTH].decode("latin-1")


def record_in(line: object) -> Record | None:
    """Return None if the line is damaged."""
    if not isinstance(line, bytes) or line[: _HASH_LENGTH + 1] != b"%s " % (
        digest_of(document := line[_HASH_LENGTH + 1 :]).hex().encode()
    ):
        return None
    try:
        return _decode(document)
    except msgspec.DecodeError as error:
        raise FormatError(
            f"The journal has a record that is not known: {error}. Upgrade weightsvc."
        ) from None


def write(blobs: Blobs, number: int, lines: Iterable[bytes]) -> None:
    """Create a blob, newest line first. For a new record, this is the commit."""
    blobs.create(key_of(number), data := b"".join(line + b"\n" for line in lines))
    if hash_at(blobs, number) != hash_in(data):
        raise JournalMovedError(f"Others keep changing {blobs.label}. Try again.")


def write_whole(blobs: Blobs, lines: Mapping[int, bytes]) -> None:
    """Create a blob that holds all these, and leave no gap that an older catalog would take for the end."""
    last, present = max(lines), set(numbers_in(blobs))
    for number in range(min(present, default=last), last):
        if number not in present:
            blobs.create(key_of(number), lines.get(number, _LOST) + b"\n")
    write(blobs, last, (lines[number] for number in sorted(lines, reverse=True)))


def hash_at(blobs: Blobs, number: int) -> str | None:
    """Return the hash that a blob starts with, or None if there is no such blob."""
    try:
        blobs.read_into(key_of(number), [(0, memoryview(start := bytearray(_HASH_LENGTH)))])
    except NotFoundError:
        return None
    except CorruptionError:
        return ""
    return hash_in(bytes(start))


def numbers_in(blobs: Blobs) -> list[int]:
    return sorted(int(match[1]) for match in map(_KEY.fullmatch, blobs.sizes(FOLDER)) if match)


def lines_at(blobs: Blobs, number: int) -> dict[int, bytes]:
    """Return a blob's intact lines, by their numbers."""
    try:
        lines = blobs.get(key_of(number)).split(b"\n")
    except NotFoundError:
        return {}
    return {record.number: line for line in lines if (record := record_in(line))}


def read_all(blobs: Blobs, numbers: list[int]) -> dict[int, bytes]:
    """Return every record that these blobs hold intact."""
    lines: dict[int, bytes] = {}
    waiting = list(numbers)
    with ThreadPoolExecutor(_PARALLEL_READS, "weightsvc-journal") as pool:
        while waiting:
            batch: list[int] = []
            while waiting and len(batch) < _PARALLEL_READS:
                if (number := waiting.pop()) not in lines:
                    batch.append(number)
            for found in (map if blobs.is_local else pool.map)(lambda n: lines_at(blobs, n), batch):
                lines.update((number, line) for number, line in found.items() if number not in lines)
    return lines


def left_half_written(blobs: Blobs, position: int) -> list[str]:
    """Return what writers that were killed have left of records that exist by now."""
    keys = (key for key in blobs.sizes(FOLDER) if key.endswith(".partial"))
    return [key for key in keys if (match := _KEY.match(key)) and int(match[1]) < position]


# What a registry holds, by its journal alone.


@dataclass
class Kept:
    """A version that gc may not free."""

    saved: Saved
    author: str | None
    # When it was last made, tagged, untagged, deleted or undeleted.
    touched: int
    # While it is deleted: the record that did it, and the tags that it had.
    deletion: tuple[int, tuple[str, ...]] | None = None
    draft: str | None = None


class State:
    """Records may be missing after a loss, so an event may name a version that is not known."""

    def __init__(self) -> None:
        self.position, self.head = 0, ""
        # Whether each record follows the one before, or was accepted by `recover`.
        self.is_whole = True
        self.versions: dict[tuple[str, int], Kept] = {}
        self.tags: dict[tuple[str, str], int] = {}
        self.numbers: dict[str, int] = {}
        # The uploads that some record explains.
        self.uploads: set[str] = set()
        self.swept: set[str] = set()
        self.revoked: set[str] = set()
        self.is_closed = False
        self._seal = blake3()

    @property
    def seal(self) -> str:
        return self._seal.hexdigest()

    def add(self, line: bytes) -> Record | None:
        if (record := record_in(line)) is None:
            self.is_whole = False
            return None
        self.is_whole &= (record.number, record.previous) == (self.position + 1, self.head)
        for event in record.events:
            self._apply(event, record)
        self.position, self.head = record.number, hash_in(line)
        self._seal.update(self.head.encode())
        return record

    def live(self) -> dict[tuple[str, int], Kept]:
        return {key: kept for key, kept in self.versions.items() if kept.deletion is None}

    def live_tags(self) -> dict[tuple[str, str], int]:
        live = self.live()
        return {(model, tag): number for (model, tag), number in self.tags.items() if (model, number) in live}

    def _apply(self, event: Event, record: Record) -> None:
        match event:
            case VersionEvent():
                self._apply_to_version(event, record)
            case Tagged(model, tag, version, previous):
                self.tags.pop((model, tag), None)
                if version is not None:
                    self.tags[model, tag] = version
                for number in filter(None, (version, previous)):
                    self.numbers[model] = max(self.numbers.get(model, 0), number)
                    if kept := self.versions.get((model, number)):
                        kept.touched = record.time
            case Abandoned(uploads):
                self.uploads.update(uploads)
            case Swept(keys):
                self.swept.update(keys)
            case Closed():
                self.is_closed = True
            case Revoked(token):
                self.revoked.add(token)
                self.is_closed = True
            case Resumed(seal):
                self.is_whole = seal == self.seal

    def _apply_to_version(self, event: VersionEvent, record: Record) -> None:
        key = event.model, event.version
        self.numbers[event.model] = max(self.numbers.get(event.model, 0), event.version)
        if isinstance(event, Saved):
            self.versions[key] = Kept(event, record.actor, event.created, draft=event.draft)
            self.uploads.update((event.upload, event.manifest.partition("/")[2].partition("-")[0]))
        elif isinstance(event, Purged):
            self.versions.pop(key, None)
        elif (kept := self.versions.get(key)) and not isinstance(event, Numbered):
            # A deletion frees the draft's name.
            kept.touched, kept.draft = record.time, None
            kept.deletion = (record.number, event.tags) if isinstance(event, Deleted) else None
