"""The interface behind a `Registry`, which the embedded store and the HTTP client each implement.

`Backend` has the versions, tags and uploads. Its `drafts` are a `DraftBackend`, and its `upkeep` has gc,
check and the tokens. The records here are what their methods return. Names have been checked before they get
here.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, Literal, NamedTuple, Protocol

from weightsvc._base.errors import LimitError, MismatchError
from weightsvc._base.limits import GRACE_DAYS, MAX_PARTS, MAX_VARIABLES
from weightsvc._base.names import abridge
from weightsvc._checkpoint.boxes import Box, Shape, describe, tiling_fault
from weightsvc._checkpoint.checkpoint import Checkpoint
from weightsvc._checkpoint.reader import Entry
from weightsvc._registry.access import Role, Token
from weightsvc._registry.chunking import Chunk
from weightsvc._registry.manifest import Manifest


@dataclass(frozen=True)
class Version:
    """One version of a model, as `Registry.versions` lists it."""

    model: str
    number: int
    digest: str
    tags: list[str]
    created: datetime
    # How many variables it lists.
    variables: int
    # The bytes of its values, and how many its push added to the store, where a patch counts as itself.
    size: int
    new_size: int
    metadata: dict[str, Any]
    # A token's name or a local user. None if it was saved before there was a journal.
    author: str | None = None
    # Refs by number, paths or URLs.
    parents: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class HistoryEvent:
    """One change, as `Registry.history` lists it."""

    time: datetime
    actor: str | None
    action: Literal["save", "tag", "untag", "delete", "undelete"]
    # None for `untag`.
    version: int | None
    # For `tag` and `untag`: the tag, and the version that it was at.
    tag: str | None
    previous: int | None
    is_rollback: bool


@dataclass(frozen=True)
class Model:
    """One model, as `weightsvc ls` lists it."""

    name: str
    # How many versions it has, and the number and time of the newest.
    versions: int
    latest: int
    updated: datetime
    tags: dict[str, int]


class Backend(Protocol):
    @property
    def location(self) -> str: ...

    @property
    def drafts(self) -> "DraftBackend": ...

    @property
    def upkeep(self) -> "Upkeep": ...

    def list_models(self) -> list[Model]: ...

    def list_versions(self, model: str) -> list[Version]: ...

    def resolve(self, model: str, selector: str) -> Version: ...

    def open_version(self, model: str, selector: str) -> Checkpoint: ...

    def history(self, model: str, tag: str | None = None) -> list[HistoryEvent]:
        """Return the changes to a model, or to one of its tags, newest first."""

    def set_tag(
        self, model: str, tag: str, selector: str, *, if_at: int | None = None, is_rollback: bool = False
    ) -> Version:
        """Point a tag at a version. `if_at` is the number that the tag must be at, or 0 if it must be new."""

    def remove_tag(self, model: str, tag: str) -> None: ...

    def delete_version(self, model: str, selector: str, *, force: bool) -> None: ...

    def delete_model(self, model: str, *, force: bool) -> None: ...

    def undelete(self, model: str, selector: str | None) -> list[Version]:
        """Bring a deleted version back, or with no selector all that the model's last deletion took."""

    def begin_upload(self, model: str) -> str:
        """Return the id of a new upload. Nothing of it is visible before its commit."""

    def missing_chunks(self, model: str, upload: str, digests: Sequence[bytes]) -> list[bytes]:
        """Return the digests that must be sent. The others are kept for this upload."""

    def put_chunks(self, model: str, upload: str, chunks: Iterable[Chunk]) -> list[bytes]:
        """Store chunks, as patches where a base is near. Return the digests to send again with no base."""

    def commit_upload(
        self, model: str, upload: str, manifest: bytes, tag: str | None, parents: Sequence[str] = ()
    ) -> Version:
        """Publish a version. Repeating the call returns that same version."""


# Upkeep.


class Retention(NamedTuple):
    """What gc may delete. The fields are the options of `weightsvc gc`."""

    keep_last: int | None = None
    expire_hours: float | None = None
    keep_days: float | None = None
    model: str | None = None
    # How many days a version or a blob waits after gc has first found it dead.
    grace: float = GRACE_DAYS


@dataclass(frozen=True)
class Waiting:
    """What the first gc after a certain time will free, if it has the same options."""

    until: datetime
    # The deleted versions, which can be undeleted until then.
    versions: list[str]
    # The bytes of the blobs.
    size: int


@dataclass(frozen=True)
class Collected:
    """What gc removed, or in a dry run would remove."""

    # The versions that it deleted, and the drafts that it dropped.
    versions: list[str]
    drafts: list[str]
    chunks: int
    repacked: int
    freed: int
    # How many manifests it spared because no record of the journal explains them.
    strays: int = 0
    # The versions that it freed for good, so that they can no longer be undeleted.
    purged: list[str] = field(default_factory=list)
    # What it will free later, the earliest first.
    waiting: list[Waiting] = field(default_factory=list)
    # The refs of the live versions that lack a chunk or their manifest, and the keys of unreadable strays.
    # While there is one, gc frees nothing.
    damaged: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Checked:
    """What `check` verified, and the damage that it found."""

    versions: int
    chunks: int
    size: int
    # The variables that damage touches, by version.
    damaged: dict[str, list[str]]
    # The versions whose manifest is damaged, so that nothing of them can be read.
    unreadable: list[str]
    # The records that the journal's blobs lack, or hold otherwise than the catalog does.
    records: list[int] = field(default_factory=list)
    # The packs whose own index is damaged, or disagrees with the catalog.
    packs: list[str] = field(default_factory=list)
    # Those of the damaged and unreadable versions that are deleted, and that gc has not yet freed.
    deleted: list[str] = field(default_factory=list)


class Upkeep(Protocol):
    def collect(self, retention: Retention, *, dry_run: bool = False) -> Collected:
        """Run gc, and report what it removed. A dry run changes nothing, and reports what gc would remove."""

    def check(self) -> Checked: ...

    def create_token(self, name: str, role: Role, models: str, expires: datetime | None) -> tuple[Token, str]:
        """Return the token and its secret."""

    def list_tokens(self) -> list[Token]: ...

    def revoke_token(self, token_id: str) -> Token: ...


# Drafts.

_FAULTS_SHOWN = 20


@dataclass(frozen=True)
class DraftPart:
    """A box that has been written, as `Draft.parts` lists it."""

    name: str
    dtype: str
    offset: Shape
    shape: Shape
    variable_shape: Shape


class Written(NamedTuple):
    """A part of a draft, with the digests of its chunks."""

    part: DraftPart
    digests: tuple[bytes, ...]


class DraftBackend(Protocol):
    def join(self, model: str, draft: str) -> str:
        """Begin the draft unless it exists, and return the upload that takes its chunks."""

    def add(self, model: str, draft: str, upload: str, written: Written, *, replace: bool) -> None: ...

    def list_parts(self, model: str, draft: str) -> list[DraftPart]: ...

    def discard(self, model: str, draft: str, name: str, offset: Shape | None) -> None: ...

    def abort(self, model: str, draft: str) -> None: ...

    def commit(
        self,
        model: str,
        draft: str,
        tag: str | None,
        expect: Sequence[str] | None,
        metadata: Mapping[str, Any] | None,
    ) -> Version: ...


def check_fits(part: DraftPart) -> None:
    """Raise MismatchError unless the part lies within its variable."""
    if not len(part.offset) == len(part.shape) == len(part.variable_shape):
        raise MismatchError(
            f"The block for {part.name!r} has the shape {part.shape}, but the offset {part.offset} and the "
            f"variable's shape {part.variable_shape} do not have as many axes."
        )
    axes = zip(part.offset, part.shape, part.variable_shape, strict=True)
    if any(start + size > end for start, size, end in axes):
        box = describe(Box(part.offset, part.shape))
        raise MismatchError(
            f"The box {box} lies outside {part.name!r}, whose shape is {part.variable_shape}."
        )


class Expected(NamedTuple):
    """The names that a draft must have."""

    names: Collection[str]
    # The version whose names these are, such as "ranker:7", or None if the user listed them.
    taken_from: str | None = None


def assemble(
    written: Iterable[Written], metadata: Mapping[str, Any], expected: Expected, label: str
) -> Manifest:
    """Return the manifest that a draft's parts add up to, or raise MismatchError with all that is amiss."""
    by_name: dict[str, list[Written]] = {}
    for item in sorted(written, key=lambda item: (item.part.name, item.part.offset)):
        by_name.setdefault(item.part.name, []).append(item)
    if len(by_name) > MAX_VARIABLES or any(len(items) > MAX_PARTS for items in by_name.values()):
        raise LimitError(f"{label} is beyond the limit of {MAX_VARIABLES} variables or {MAX_PARTS} parts.")
    chunks: dict[Entry, Sequence[Sequence[bytes]]] = {}
    faults = []
    if not by_name:
        faults.append("nothing has been written")
    if absent := [name for name in expected.names if name not in by_name]:
        faults.append(f"expected, but not written: {abridge(absent, _FAULTS_SHOWN)}")
        if expected.taken_from:
            faults[-1] += (
                f". {expected.taken_from} has them; if they are gone, list the new names in `expect`"
            )
    for name, items in by_name.items():
        first, boxes = items[0].part, tuple(Box(item.part.offset, item.part.shape) for item in items)
        if fault := tiling_fault(first.variable_shape, boxes):
            faults.append(f"{name!r} of shape {first.variable_shape}: {fault}")
        chunks[Entry(name, name, first.dtype, first.variable_shape, boxes)] = [item.digests for item in items]
    if faults:
        if len(faults) > _FAULTS_SHOWN:
            faults[_FAULTS_SHOWN:] = [f"and {len(faults) - _FAULTS_SHOWN} more"]
        listed = "".join(f"\n  {fault}" for fault in faults)
        raise MismatchError(
            f"Cannot commit {label}:{listed}\nIt stays open: write or discard parts, and commit again."
        )
    return Manifest(chunks, metadata, None)


def written_in(manifest: Manifest, entry: Entry) -> list[Written]:
    """Return a committed variable's parts as they were written to its draft."""
    return [
        Written(DraftPart(entry.name, entry.dtype, *box, entry.shape), tuple(digests))
        for box, digests in zip(entry.parts, manifest.chunks[entry], strict=True)
    ]
