"""The embedded registry. The server is a thin layer over this class."""

import contextlib
import dataclasses
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeVar

import sqlalchemy as sa

from weightsvc._base.errors import (
    CorruptionError,
    DiskFullError,
    NotFoundError,
    PreconditionError,
    UnavailableError,
    WeightsvcError,
)
from weightsvc._base.names import suggest
from weightsvc._checkpoint.checkpoint import Checkpoint
from weightsvc._registry.access import EVERY_MODEL, Actor, local_user, matches
from weightsvc._registry.backend import HistoryEvent, Model, Version
from weightsvc._registry.chunking import Chunk
from weightsvc._registry.manifest import Manifest, accept_manifest, encode_manifest, encode_variable
from weightsvc._registry.patches import Change, Offer
from weightsvc._registry.refs import check_parents, model_in
from weightsvc._store import layout
from weightsvc._store.catalog import chunk_catalog, journal_catalog, version_catalog
from weightsvc._store.drafts import Drafts
from weightsvc._store.packs import PackEncoder
from weightsvc._store.patching import Patcher
from weightsvc._store.persistence import Persistence
from weightsvc._store.publishing import publish
from weightsvc._store.upkeep.check import check_chunks
from weightsvc._store.upkeep.store_upkeep import StoreUpkeep
from weightsvc._store.version_reader import VersionReader

T = TypeVar("T")
# It is told the number that a tag has now, and may raise.
CheckTag = Callable[[int | None], None]
_Decide = Callable[[sa.Connection], list[Any]]


class Store:
    """Implements `Backend`. Lists, suggestions and dedup reveal only the models that match `visible`."""

    keeps_parents = True

    def __init__(self, persistence: Persistence, visible: str = EVERY_MODEL, by: Actor | None = None) -> None:
        self.persistence, self._by = persistence, by or Actor(local_user())
        self.drafts = Drafts(persistence, self._by)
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
            return list(map(self._as_seen, version_catalog.list_versions(connection, model, after, limit)))

    def page_of_versions(
        self, model: str, after: int, limit: int, max_bytes: int
    ) -> tuple[list[Version], bool]:
        """Also say whether more follow. `max_bytes` is for their metadata and parents."""
        with self._reading(model) as connection:
            count, has_more = version_catalog.count_within(connection, model, after, limit, max_bytes)
            found = version_catalog.list_versions(connection, model, after, count)
        return list(map(self._as_seen, found)), has_more

    def resolve(self, model: str, selector: str) -> Version:
        with self._reading(model) as connection:
            row = version_catalog.find(connection, model, selector)
            return self._as_seen(version_catalog.describe_one(connection, row))

    def open_version(self, model: str, selector: str) -> Checkpoint:
        def load(row: sa.Row[Any], ref: str) -> Checkpoint:
            loaded = self.persistence.manifests.load(row.manifest, row.digest, ref, row.variables)
            return Checkpoint(VersionReader(ref, loaded, self.persistence), ref, row.digest)

        return self._with_manifest(model, selector, load)

    def look_up(self, model: str, selector: str, name: str | None) -> tuple[str, bytes]:
        """Return a version's digest, and from its manifest one variable, or with no name all the rest."""

        def load(row: sa.Row[Any], ref: str) -> tuple[str, bytes]:
            manifest = self.persistence.manifests.load(row.manifest, row.digest, ref, row.variables).manifest
            if name is None:
                return row.digest, encode_manifest(Manifest({}, manifest.metadata, manifest.origin))
            entry = manifest.lookup.find(name)
            return row.digest, encode_variable(entry, manifest.chunks[entry]) if entry else b"null"

        return self._with_manifest(model, selector, load)

    def read_manifest(self, model: str, selector: str) -> tuple[int, str, bytes]:
        """Return a version's number, digest and manifest."""
        read = self.persistence.manifests.read
        return self._with_manifest(
            model, selector, lambda row, ref: (row.number, row.digest, read(row.manifest, row.digest, ref))
        )

    def history(self, model: str, tag: str | None = None) -> list[HistoryEvent]:
        return list(self.history_by_id(model, tag).values())

    def history_by_id(
        self, model: str, tag: str | None, before: int = 0, limit: int | None = None
    ) -> dict[int, HistoryEvent]:
        with self._reading(model) as connection:
            found = journal_catalog.list_history(connection, model, tag, before, limit)
            if not (found or journal_catalog.list_history(connection, model, None, 0, 1)):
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
        def decide(connection: sa.Connection) -> list[Any]:
            number = version_catalog.find(connection, model, selector).number
            present = version_catalog.number_of_tag(connection, model, tag)
            if if_at not in (None, present or 0):
                raise unexpected_tag(tag, present)
            if check_present:
                check_present(present)
            targets.append(number)
            return version_catalog.tagging(connection, model, tag, number, is_rollback=is_rollback)

        targets: list[int] = []
        made = self._change(model, decide, self._by)
        return self.resolve(model, str(made[0].version if made else targets[-1]))

    def remove_tag(self, model: str, tag: str, check_present: CheckTag | None = None) -> None:
        def decide(connection: sa.Connection) -> list[Any]:
            if check_present:
                check_present(version_catalog.number_of_tag(connection, model, tag))
            return version_catalog.untagging(connection, model, tag)

        self._change_on_any_disk(model, decide)

    def delete_version(self, model: str, selector: str, *, force: bool) -> None:
        def decide(connection: sa.Connection) -> list[Any]:
            number = version_catalog.find(connection, model, selector, only_one=True).number
            return version_catalog.deleting(connection, model, number, force=force)

        self._change_on_any_disk(model, decide)

    def delete_model(self, model: str, *, force: bool) -> None:
        self._change_on_any_disk(
            model, lambda connection: version_catalog.deleting(connection, model, None, force=force)
        )

    def undelete(self, model: str, selector: str | None) -> list[Version]:
        made = self._change(
            model, lambda connection: version_catalog.undeleting(connection, model, selector), self._by
        )
        numbers = {event.version for event in made}
        return [
            version
            for version in self.list_versions(model, min(numbers) - 1, max(numbers) - min(numbers) + 1)
            if version.number in numbers
        ]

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
            # The pusher may delete its own copy next, so the catalog's word is not enough.
            check_chunks(self.persistence, list(present))
            with self.persistence.writing(model) as connection:
                chunk_catalog.touch_upload(connection, model, upload)
                present = chunk_catalog.lease(connection, upload, list(present))
        return [digest for digest in digests if digest not in present]

    def signatures(
        self, model: str, upload: str, offers: Sequence[Offer]
    ) -> list[tuple[bytes, bytes] | None]:
        with self.persistence.reading(model) as connection:
            chunk_catalog.require_upload(connection, model, upload)
        return Patcher(self.persistence, self._visible).signatures(offers)

    def patches_for(self, changes: Sequence[Change]) -> list[bytes | None]:
        return Patcher(self.persistence, self._visible).between(changes, may_compute=True)

    def put_chunks(self, model: str, upload: str, chunks: Iterable[Chunk]) -> list[bytes]:
        """Store chunks as one pack. The caller vouches for the digests of those that are no patches."""
        with self.persistence.reading(model) as connection:
            chunk_catalog.require_upload(connection, model, upload)
        self.persistence.keep_reserve()
        patcher = Patcher(self.persistence, self._visible)
        key, pack = layout.new_key(layout.PACKS, upload), PackEncoder(patcher.as_stored(chunks))
        self.persistence.blobs.put(key, pack)
        with self.persistence.writing(model) as connection:
            chunk_catalog.touch_upload(connection, model, upload)
            return patcher.refused + chunk_catalog.add_pack(
                connection,
                upload,
                key,
                pack.size,
                pack.placements.values(),
                patcher.sketches,
                patcher.patch_sizes,
            )

    def commit_upload(
        self, model: str, upload: str, manifest: bytes, tag: str | None, parents: Sequence[str] = ()
    ) -> Version:
        accepted, parents = accept_manifest(manifest), check_parents(parents)
        return self._as_seen(
            publish(self.persistence, model, upload, accepted, manifest, tag, self._by, parents)
        )

    def _with_manifest(self, model: str, selector: str, load: Callable[[sa.Row[Any], str], T]) -> T:
        failed = None
        while True:
            with self._reading(model) as connection:
                row = version_catalog.find(connection, model, selector)
            try:
                return load(row, f"{model}:{row.number}")
            except CorruptionError:
                # Since the lookup, gc may have taken the blob of a version that was deleted or healed.
                if row.manifest == failed:
                    raise
                failed = row.manifest

    def _model_names(self, connection: sa.Connection) -> list[str]:
        return [name for name in version_catalog.model_names(connection) if matches(name, self._visible)]

    def _as_seen(self, version: Version) -> Version:
        if self._visible == EVERY_MODEL:
            return version
        seen = [p for p in version.parents if (model := model_in(p)) is None or matches(model, self._visible)]
        return dataclasses.replace(version, parents=seen)

    def _change(self, model: str, decide: _Decide, by: Actor) -> Sequence[Any]:
        """Return the events, which for a repeated request are those of its first attempt."""

        def change(connection: sa.Connection) -> Sequence[Any]:
            if earlier := journal_catalog.record_for(connection, by.request):
                return earlier.events
            with self._naming(model, connection):
                self.persistence.record(connection, made := decide(connection), by)
            return made

        return self.persistence.change(model, change)

    def _change_on_any_disk(self, model: str, decide: _Decide) -> None:
        # The first attempt may fail after its record is written.
        by = Actor(self._by.name, self._by.request or secrets.token_hex(16))
        try:
            self._change(model, decide, by)
        except DiskFullError:
            self.persistence.release_reserve()
            self._change(model, decide, by)

    @contextlib.contextmanager
    def _reading(self, model: str) -> Iterator[sa.Connection]:
        with self.persistence.reading(model) as connection, self._naming(model, connection):
            yield connection

    @contextlib.contextmanager
    def _naming(self, model: str, connection: sa.Connection) -> Iterator[None]:
        try:
            yield
        except version_catalog.NoSuchModelError:
            hint = version_catalog.hint_at_undelete(connection, model, None) or suggest(
                model, self._model_names(connection)
            )
            raise NotFoundError(f"No model {model!r} in the registry.{hint}") from None


def reopen(persistence: Persistence, ref: str, digest: str) -> Checkpoint | None:
    """Open a version again without the catalog, if its manifest is still in memory."""
    loaded = persistence.manifests.recall(digest, ref)
    return None if loaded is None else Checkpoint(VersionReader(ref, loaded, persistence), ref, digest)


def unexpected_tag(tag: str, number: int | None) -> PreconditionError:
    present = "does not exist" if number is None else f"is at version {number}"
    return PreconditionError(f"The tag {tag!r} {present}, which is not what the request expected.")
