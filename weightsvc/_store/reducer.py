"""The reducer: the only code that says what an event of the journal does to a registry.

`JournalState` holds plain rows in dicts, and `add` applies one record to them. The catalog keeps the same
rows in SQL, and `catalog.journal_catalog` moves them to and fro.
"""

import json
from collections.abc import Iterable
from typing import Any, NamedTuple

from blake3 import blake3

from weightsvc._store.journal import (
    Abandoned,
    AnyEvent,
    Closed,
    Deleted,
    Numbered,
    Purged,
    Record,
    Resumed,
    Revoked,
    Saved,
    Swept,
    Tagged,
    Undeleted,
    hash_in,
    record_in,
)

# An id in the history is its record's number times this, plus the event's place in the record.
_EVENTS_PER_RECORD = 1 << 24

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
