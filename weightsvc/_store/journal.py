"""The journal: a numbered record of each change, from which the catalog can be rebuilt.

A `Record` holds the events of one change and the hash of the record before it. It is stored as a line: its
own hash, a space, and its JSON. Blob n starts with the line of record n, and may have other lines after
it. `reducer` says what each event does.
"""

import itertools
import re
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import msgspec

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


def find_faults(blobs: Blobs, numbers: list[int], lines: Mapping[int, bytes], resumed_at: int) -> list[int]:
    """Return the numbers of the blobs that are missing, or hold anything else than these lines.

    `numbers` are those that the journal has. The blobs before `resumed_at` do not count, since `recover` has
    repeated their records in that one.
    """
    known = set(lines.values())

    def is_faulty(number: int) -> bool:
        try:
            *found, rest = blobs.get(key_of(number)).split(b"\n")
        except NotFoundError:
            return True
        return bool(rest) or found[:1] != [lines.get(number)] or not known.issuperset(found)

    # The journal of a restored backup may begin with any number.
    first = max(min(numbers, default=1), resumed_at)
    last = min(max(numbers, default=0), max(lines, default=0))
    expected = range(first, last + 1)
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
