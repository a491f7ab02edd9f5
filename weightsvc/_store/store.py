"""The embedded registry's entry point. The server is a thin layer over it.

`Store` answers queries from the catalog. It makes a change by deciding on events and recording them. A push
is `begin_upload`, then `missing_chunks` and `put_chunks` for each batch, and then `commit_upload`.
`StoreUpkeep` has the tokens, and leads to gc and check.
"""

import contextlib
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import datetime
from typing import Any, TypeVar

import sqlalchemy as sa

from weightsvc._base.errors import (
    CorruptionError,
    NotFoundError,
    PreconditionError,
    UnavailableError,
    WeightsvcError,
)
from weightsvc._base.names import suggest
from weightsvc._checkpoint.checkpoint import Checkpoint
from weightsvc._registry.access import (
    EVERY_MODEL,
    Actor,
    Role,
    Token,
    hash_of,
    local_user,
    matches,
    new_secret,
)
from weightsvc._registry.backend import Checked, Collected, HistoryEvent, Model, Retention, Version
from weightsvc._registry.chunking import Chunk
from weightsvc._registry.manifest import Manifest, accept_manifest, encode_manifest, encode_variable
from weightsvc._registry.patches import Change, Offer
from weightsvc._registry.refs import check_parents
from weightsvc._store import journal, layout
from weightsvc._store.catalog import chunk_catalog, journal_catalog, tokens, version_catalog
from weightsvc._store.packs import PackEncoder
from weightsvc._store.patching import Patcher
from weightsvc._store.persistence import Persistence
from weightsvc._store.publishing import Drafts, publish
from weightsvc._store.upkeep.check import check, check_chunks
from weightsvc._store.upkeep.gc import collect
from weightsvc._store.version_reader import VersionReader
from weightsvc._store.visibility import as_shown

T = TypeVar("T")
# A precondition on a tag. It is given the tag's version number, or None, and raises to refuse the change.
CheckTag = Callable[[int | None], None]
# Returns the events of a change, given the catalog under its write lock.
_Decide = Callable[[sa.Connection], list[journal.AnyEvent]]
# Returns what the caller is told of a change, given the catalog just after it, and its events.
_Answer = Callable[[sa.Connection, Sequence[journal.AnyEvent]], list[Version]]


class Store:
    """Implements `Backend` for one caller, whose changes are recorded as made `by` it.

    Listings, suggestions and deduplication reveal only the models that match the pattern `visible`.
    """

    def __init__(self, persistence: Persistence, visible: str = EVERY_MODEL, by: Actor | None = None) -> None:
        self.persistence, self._by = persistence, by or Actor(local_user())
        self.drafts = Drafts(persistence, visible, self._by)
        self.upkeep = StoreUpkeep(persistence, self._by)
        self._visible = visible

    @property
    def location(self) -> str:
        return self.persistence.blobs.label

    def ping(self) -> None:
        """Raise unless the catalog and the storage both answer."""
        try:
            self.persistence.blobs.get(layout.MARKER)
            self.list_models(limit=1)
        except WeightsvcError as error:
            raise UnavailableError(str(error)) from error

    def list_models(self, after: str = "", limit: int | None = None) -> list[Model]:
        if not self.persistence.prepare(create=False):
            return []
        with self.persistence.reading() as connection:
            names = [name for name in self._model_names(connection) if name > after]
            return version_catalog.describe_models(connection, names[:limit])

    def list_versions(self, model: str, after: int = 0, limit: int | None = None) -> list[Version]:
        with self._reading(model) as connection:
            found = version_catalog.list_versions(connection, model, after, limit)
        return list(map(self._shown, found))

    def page_of_versions(
        self, model: str, after: int, limit: int, max_bytes: int
    ) -> tuple[list[Version], bool]:
        """Return a page of versions, and whether more follow. `max_bytes` limits its metadata and parents."""
        with self._reading(model) as connection:
            count, has_more = version_catalog.count_within(connection, model, after, limit, max_bytes)
            found = version_catalog.list_versions(connection, model, after, count)
        return list(map(self._shown, found)), has_more

    def resolve(self, model: str, selector: str) -> Version:
        with self._reading(model) as connection:
            row = version_catalog.find(connection, model, selector)
            return self._shown(version_catalog.describe_one(connection, row))

    def open_version(self, model: str, selector: str) -> Checkpoint:
        def load(row: sa.Row[Any], ref: str) -> Checkpoint:
            loaded = self.persistence.manifests.load(row.manifest, row.digest, ref, row.variables)
            return Checkpoint(VersionReader(ref, loaded, self.persistence), ref, row.digest)

        return self._with_manifest(model, selector, load)

    def look_up(self, model: str, selector: str, name: str | None) -> tuple[str, bytes]:
        """Return a version's digest, and one variable of its manifest.

        With no name, it returns the manifest without its variables instead.
        """

        def load(row: sa.Row[Any], ref: str) -> tuple[str, bytes]:
            manifest = self.persistence.manifests.load(row.manifest, row.digest, ref, row.variables).manifest
            if name is None:
                return row.digest, encode_manifest(Manifest({}, manifest.metadata, manifest.origin))
            entry = manifest.lookup.find(name)
            if entry is None:
                return row.digest, b"null"
            return row.digest, encode_variable(entry, manifest.chunks[entry])

        return self._with_manifest(model, selector, load)

    def read_manifest(self, model: str, selector: str) -> tuple[int, str, bytes]:
        """Return a version's number, digest and manifest."""

        def load(row: sa.Row[Any], ref: str) -> tuple[int, str, bytes]:
            return row.number, row.digest, self.persistence.manifests.read(row.manifest, row.digest, ref)

        return self._with_manifest(model, selector, load)

    def history(self, model: str, tag: str | None = None) -> list[HistoryEvent]:
        return list(self.page_of_history(model, tag).values())

    def page_of_history(
        self, model: str, tag: str | None, before: int = 0, limit: int | None = None
    ) -> dict[int, HistoryEvent]:
        """Return a page of `history` by the events' positions. The next page lies `before` the last one."""
        with self._reading(model) as connection:
            found = journal_catalog.list_history(connection, model, tag, before, limit)
            # An empty page is an error only if the model has no history at all.
            if not found and not journal_catalog.list_history(connection, model, None, 0, 1):
                raise version_catalog.NoSuchModelError
            return found

    def set_tag(
        self,
        model: str,
        tag: str,
        selector: str,
        *,
        if_at: int | None = None,
        is_rollback: bool = False,
        check_present: CheckTag | None = None,
    ) -> Version:
        def decide(connection: sa.Connection) -> list[journal.AnyEvent]:
            number = version_catalog.find(connection, model, selector).number
            present = version_catalog.number_of_tag(connection, model, tag)
            if if_at not in (None, present or 0):
                raise unexpected_tag_error(tag, present)
            if check_present:
                check_present(present)
            return version_catalog.events_to_tag(connection, model, tag, number, is_rollback=is_rollback)

        def answer(connection: sa.Connection, events: Sequence[journal.AnyEvent]) -> list[Version]:
            # The selector may have moved since a request's first attempt, so the event decides.
            moved_to = (str(event.version) for event in events if isinstance(event, journal.Tagged))
            row = version_catalog.find(connection, model, next(moved_to, selector))
            return version_catalog.describe(connection, [row])

        return self._change(model, decide, answer, even_if_full=is_rollback)[0]

    def remove_tag(self, model: str, tag: str, check_present: CheckTag | None = None) -> None:
        def decide(connection: sa.Connection) -> list[journal.AnyEvent]:
            if check_present:
                check_present(version_catalog.number_of_tag(connection, model, tag))
            return version_catalog.events_to_untag(connection, model, tag)

        self._change(model, decide, even_if_full=True)

    def delete_version(self, model: str, selector: str, *, force: bool) -> None:
        def decide(connection: sa.Connection) -> list[journal.AnyEvent]:
            number = version_catalog.find(connection, model, selector, only_one=True).number
            return version_catalog.events_to_delete(connection, model, number, force=force)

        self._change(model, decide, even_if_full=True)

    def delete_model(self, model: str, *, force: bool) -> None:
        def decide(connection: sa.Connection) -> list[journal.AnyEvent]:
            return version_catalog.events_to_delete(connection, model, None, force=force)

        self._change(model, decide, even_if_full=True)

    def undelete(self, model: str, selector: str | None) -> list[Version]:
        def decide(connection: sa.Connection) -> list[journal.AnyEvent]:
            return version_catalog.events_to_undelete(connection, model, selector)

        def answer(connection: sa.Connection, events: Sequence[journal.AnyEvent]) -> list[Version]:
            numbers = {event.version for event in events if isinstance(event, journal.Undeleted)}
            first, last = min(numbers), max(numbers)
            listed = version_catalog.list_versions(connection, model, first - 1, last - first + 1)
            return [version for version in listed if version.number in numbers]

        return self._change(model, decide, answer, even_if_full=True)

    def begin_upload(self, model: str) -> str:
        self.persistence.prepare(create=True)
        with self.persistence.writing() as connection:
            return chunk_catalog.begin_upload(connection, model)

    def missing_chunks(self, model: str, upload: str, digests: Sequence[bytes]) -> list[bytes]:
        # Most batches of a first push find nothing to lease, and so need not wait for the disk.
        with self.persistence.reading(model) as connection:
            chunk_catalog.require_upload(connection, model, upload)
            present = chunk_catalog.find_present(connection, digests, self._visible)
        if present:
            # The sender may delete its own copy next, so a chunk is read before it is reported as present.
            check_chunks(self.persistence, list(present))
            with self.persistence.writing(model) as connection:
                chunk_catalog.require_upload(connection, model, upload)
                chunk_catalog.touch_upload(connection, upload)
                present = chunk_catalog.lease(connection, upload, list(present))
        return [digest for digest in digests if digest not in present]

    def signatures(
        self, model: str, upload: str, offers: Sequence[Offer]
    ) -> list[tuple[bytes, bytes] | None]:
        with self.persistence.reading(model) as connection:
            chunk_catalog.require_upload(connection, model, upload)
        return Patcher(self.persistence, self._visible).signatures(offers)

    def patches_for(self, changes: Sequence[Change]) -> list[bytes | None]:
        return Patcher(self.persistence, self._visible).patches_for(changes, may_compute=True)

    def put_chunks(self, model: str, upload: str, chunks: Iterable[Chunk]) -> list[bytes]:
        """Store chunks as one pack, and return the digests of those that must be sent again, plain.

        The caller has verified the digest of each plain chunk. That of a patch is verified here.
        """
        with self.persistence.reading(model) as connection:
            chunk_catalog.require_upload(connection, model, upload)
        self.persistence.keep_reserve()
        patcher = Patcher(self.persistence, self._visible)
        key = layout.new_key(layout.PACKS, upload)
        pack = PackEncoder(patcher.as_stored(chunks))
        self.persistence.blobs.put(key, pack)
        with self.persistence.writing(model) as connection:
            chunk_catalog.require_upload(connection, model, upload)
            chunk_catalog.touch_upload(connection, upload)
            unusable = chunk_catalog.add_pack(
                connection,
                upload,
                key,
                pack.size,
                pack.placements.values(),
                patcher.sketches,
                patcher.patch_sizes,
            )
        return patcher.refused + unusable

    def commit_upload(
        self, model: str, upload: str, manifest: bytes, tag: str | None, parents: Sequence[str] = ()
    ) -> Version:
        accepted, parents = accept_manifest(manifest), check_parents(parents)
        version = publish(self.persistence, model, upload, accepted, manifest, tag, self._by, parents)
        return self._shown(version)

    def _with_manifest(self, model: str, selector: str, load: Callable[[sa.Row[Any], str], T]) -> T:
        """Call `load` with a version's row and ref, and again if its manifest has moved meanwhile."""
        failed_key = None
        while True:
            with self._reading(model) as connection:
                row = version_catalog.find(connection, model, selector)
            try:
                return load(row, f"{model}:{row.number}")
            except CorruptionError:
                # Since the lookup, gc may have taken the blob of a version that was deleted or healed.
                if row.manifest == failed_key:
                    raise
                failed_key = row.manifest

    def _model_names(self, connection: sa.Connection) -> list[str]:
        return [name for name in version_catalog.model_names(connection) if matches(name, self._visible)]

    def _shown(self, version: Version) -> Version:
        return as_shown(version, self._visible)

    def _change(
        self, model: str, decide: _Decide, answer: _Answer = lambda *_: [], *, even_if_full: bool
    ) -> list[Version]:
        """Record the events that `decide` returns, and return the versions that `answer` finds for them.

        Both run in one transaction, so a later deletion cannot make a change that was made seem refused.
        A repeated request changes nothing, and is answered from the events of its first attempt. Only a
        change that frees space or undoes a mistake is made `even_if_full`, so that others do not use up the
        reserve.
        """
        by = self._by
        if even_if_full:
            by = Actor(by.name, by.request or secrets.token_hex(16))

        def change(connection: sa.Connection) -> list[Version]:
            with self._explaining_missing_model(model, connection):
                if earlier := journal_catalog.record_for(connection, by.request):
                    events: Sequence[journal.AnyEvent] = earlier.events
                else:
                    events = decide(connection)
                    self.persistence.record(connection, events, by)
                return list(map(self._shown, answer(connection, events)))

        if even_if_full:
            return self.persistence.change_even_if_full(model, change)
        return self.persistence.change(model, change)

    @contextlib.contextmanager
    def _reading(self, model: str) -> Iterator[sa.Connection]:
        with self.persistence.reading(model) as connection, self._explaining_missing_model(model, connection):
            yield connection

    @contextlib.contextmanager
    def _explaining_missing_model(self, model: str, connection: sa.Connection) -> Iterator[None]:
        """Turn NoSuchModelError into a NotFoundError that suggests `undelete` or a visible model."""
        try:
            yield
        except version_catalog.NoSuchModelError:
            hint = version_catalog.hint_at_undelete(connection, model, None)
            if not hint:
                hint = suggest(model, self._model_names(connection))
            raise NotFoundError(f"No model {model!r} in the registry.{hint}") from None


class StoreUpkeep:
    """Implements `Upkeep`."""

    def __init__(self, persistence: Persistence, by: Actor) -> None:
        self._persistence, self._by = persistence, by

    def collect(self, retention: Retention, *, dry_run: bool = False) -> Collected:
        return collect(self._persistence, retention, dry_run, self._by)

    def check(self) -> Checked:
        return check(self._persistence)

    def create_token(self, name: str, role: Role, models: str, expires: datetime | None) -> tuple[Token, str]:
        secret = new_secret()
        return self.add_token(name, role, models, expires, hash_of(secret)), secret

    def add_token(self, name: str, role: Role, models: str, expires: datetime | None, hashed: bytes) -> Token:
        """Add a token whose secret has this hash. The first token closes the registry."""

        def add(connection: sa.Connection) -> Token:
            is_first = not tokens.were_ever_made(connection)
            token = tokens.create(connection, name, role, models, expires, hashed)
            if is_first:
                self._persistence.record(connection, [journal.Closed()], self._by)
            return token

        self._persistence.prepare(create=True)
        return self._persistence.change(None, add)

    def list_tokens(self) -> list[Token]:
        if not self._persistence.prepare(create=False):
            return []
        with self._persistence.reading() as connection:
            return tokens.list_all(connection)

    def revoke_token(self, token_id: str) -> Token:
        def revoke(connection: sa.Connection) -> Token:
            if not tokens.by_id(connection, token_id).revoked:
                self._persistence.record(connection, [journal.Revoked(token_id)], self._by)
            return tokens.by_id(connection, token_id)

        return self._persistence.change_even_if_full(None, revoke)


def reopen(persistence: Persistence, ref: str, digest: str) -> Checkpoint | None:
    """Open a version again without the catalog, if its manifest is still in memory."""
    loaded = persistence.manifests.recall(digest, ref)
    return None if loaded is None else Checkpoint(VersionReader(ref, loaded, persistence), ref, digest)


def unexpected_tag_error(tag: str, number: int | None) -> PreconditionError:
    present = "does not exist" if number is None else f"is at version {number}"
    return PreconditionError(f"The tag {tag!r} {present}, which is not what the request expected.")
