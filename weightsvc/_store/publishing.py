"""Turning an upload into a version.

`publish` ends every push: it checks the manifest against the upload's leases, writes the manifest, and then
writes one record. A draft is an upload with a name, which many writers can join. `Drafts` keeps its parts in
the catalog, and at the commit assembles a manifest from them and publishes that.
"""

import contextlib
import itertools
import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import sqlalchemy as sa

from weightsvc._base.errors import ConflictError, CorruptionError, FormatError, MismatchError, NotFoundError
from weightsvc._checkpoint.boxes import Box, Shape, describe, whole
from weightsvc._checkpoint.reader import Entry
from weightsvc._registry.access import Actor
from weightsvc._registry.backend import (
    DraftPart,
    Expected,
    Version,
    Written,
    assemble,
    check_fits,
    written_in,
)
from weightsvc._registry.chunking import DIGEST_BYTES, digest_of
from weightsvc._registry.manifest import Manifest, check_variable, encode_manifest
from weightsvc._registry.refs import LATEST
from weightsvc._store import journal, layout
from weightsvc._store.catalog import chunk_catalog, journal_catalog, version_catalog
from weightsvc._store.catalog.chunk_catalog import Lease
from weightsvc._store.catalog.database import now, upsert
from weightsvc._store.catalog.journal_catalog import ManifestContents
from weightsvc._store.catalog.schema import draft_parts, history, uploads, versions
from weightsvc._store.persistence import Persistence
from weightsvc._store.visibility import as_shown

_COMMIT_ATTEMPTS = 5


class _SeenDraft(NamedTuple):
    """A draft's name, and its count of edits at the time when its manifest was assembled."""

    name: str
    edits: int


class _DraftChangedError(Exception):
    """A draft's parts changed after its manifest was assembled."""


def publish(
    persistence: Persistence,
    model: str,
    upload: str,
    manifest: Manifest,
    encoded: bytes,
    tag: str | None,
    by: Actor,
    parents: Sequence[str] = (),
    draft: _SeenDraft | None = None,
) -> Version:
    """Make a version of an upload and its manifest. A repeated call returns the same version."""
    digest = digest_of(encoded).hex()

    def earlier_commit(connection: sa.Connection) -> Version | None:
        earlier = _earlier_commit(connection, model, upload, digest)
        # Each writer of a draft may bring a tag of its own, which `Drafts.commit` sets.
        if earlier and not draft:
            _require_same_request(connection, earlier, tag, parents)
        return earlier

    with persistence.reading(model) as connection:
        if earlier := earlier_commit(connection):
            return earlier
        leases = chunk_catalog.intact_leases(connection, upload)
    size, used = _require_chunks(manifest.chunk_sizes(), leases)
    key = layout.new_key(layout.MANIFESTS, upload)
    persistence.manifests.write(key, digest, manifest, encoded)

    def commit(connection: sa.Connection) -> Version:
        if earlier := earlier_commit(connection):
            return earlier
        if draft and _open_draft(connection, model, draft.name).edits != draft.edits:
            raise _DraftChangedError
        number = journal_catalog.next_number(connection, model)
        saved = journal.Saved(
            model=model,
            version=number,
            digest=digest,
            upload=upload,
            manifest=key,
            created=now(),
            variables=len(manifest.lookup.listed),
            size=size,
            new_size=sum(leases[chunk].new_size for chunk in used),
            draft=draft.name if draft else None,
            parents=tuple(parents),
        )
        events: list[journal.AnyEvent] = [saved]
        if tag:
            events += version_catalog.events_to_tag(connection, model, tag, number)
        persistence.record(connection, events, by, {digest: ManifestContents(manifest.metadata, used)})
        return version_catalog.describe_one(connection, version_catalog.find(connection, model, str(number)))

    return persistence.change(model, commit)


def _earlier_commit(connection: sa.Connection, model: str, upload: str, digest: str) -> Version | None:
    """Return the version that an upload has already become, or else check that the upload is still open."""
    row = version_catalog.made_by(connection, model, upload)
    if row is None:
        chunk_catalog.require_upload(connection, model, upload)
        return None
    if row.digest != digest:
        raise ConflictError(f"This upload has already become {model}:{row.number}, with other contents.")
    return version_catalog.describe_one(connection, row)


def _require_same_request(
    connection: sa.Connection, version: Version, tag: str | None, parents: Sequence[str]
) -> None:
    """Raise ConflictError if a repeated commit asks for something that has not been done."""
    become = f"This upload has already become {version.model}:{version.number}"
    if list(parents) != list(version.parents):
        raise ConflictError(f"{become}, with other parents. To record these, push it again.")
    # The tag may have moved on before a retry arrives.
    if tag and not _has_had_tag(connection, version.model, version.number, tag):
        raise ConflictError(f"{become}, without the tag {tag!r}. Set that tag in a request of its own.")


def _require_chunks(
    needed: Iterable[tuple[Entry, bytes, int | None]], leases: Mapping[bytes, Lease]
) -> tuple[int, set[bytes]]:
    """Raise unless each needed chunk is leased, in the right size. Return their total size and digests."""
    total, used = 0, set()
    for entry, digest, size in needed:
        lease = leases.get(digest)
        if lease is None:
            raise ConflictError(f"A chunk of {entry.name!r} was not uploaded, or is damaged. Send it again.")
        if size not in (None, lease.size):
            raise FormatError(
                f"A chunk of {entry.name!r} has {lease.size} bytes, but its shape needs {size}."
            )
        total += lease.size
        used.add(digest)
    return total, used


class Drafts:
    """Implements `DraftBackend`.

    A writer may repeat its calls after another has committed the draft. Such a call succeeds if it agrees
    with the version that the draft has become.
    """

    def __init__(self, persistence: Persistence, visible: str, by: Actor) -> None:
        self._persistence, self._visible, self._by = persistence, visible, by

    def join(self, model: str, draft: str) -> str:
        self._persistence.prepare(create=True)
        with self._persistence.writing() as connection:
            if version := _committed_version(connection, model, draft):
                return str(version.upload)
            upload = connection.scalar(sa.select(uploads.c.id).filter_by(model=model, draft=draft))
            return upload or chunk_catalog.begin_upload(connection, model, draft)

    def add(self, model: str, draft: str, upload: str, written: Written, *, replace: bool) -> None:
        part = written.part
        check_fits(part)
        # A part is checked as if it were a whole variable.
        entry = Entry(part.name, part.name, part.dtype, part.shape, (whole(part.shape),))
        check_variable(entry, [written.digests])
        with self._persistence.writing(model) as connection:
            version = _committed_version(connection, model, draft)
            if version is None:
                if _open_draft(connection, model, draft).id != upload:
                    raise NotFoundError(f"{_label(model, draft)} was aborted, and begun anew. Join it again.")
                leases = chunk_catalog.intact_leases(connection, upload, written.digests)
                _require_chunks(Manifest({entry: [written.digests]}, {}, None).chunk_sizes(), leases)
                _store_part(connection, upload, written, replace, _label(model, draft))
                return
        self._require_part_in(version, written)

    def list_parts(self, model: str, draft: str, after: int = 0, limit: int | None = None) -> list[DraftPart]:
        """Return up to `limit` of the draft's parts, after skipping the first `after`."""
        with self._persistence.reading(model) as connection:
            version = _committed_version(connection, model, draft)
            if version is None:
                query = _select_parts(_open_draft(connection, model, draft).id).offset(after).limit(limit)
                return [_written(row).part for row in connection.execute(query)]
        manifest = self._manifest_of(version)
        parts = [written.part for entry in manifest.entries for written in written_in(manifest, entry)]
        return parts[after:][:limit]

    def discard(self, model: str, draft: str, name: str, offset: Shape | None) -> None:
        with self._persistence.writing(model) as connection:
            upload = _open_draft(connection, model, draft).id
            statement = sa.delete(draft_parts).filter_by(upload=upload, name=name)
            if offset is not None:
                statement = statement.filter_by(offset=json.dumps(offset))
            if not connection.execute(statement).rowcount:
                place = "" if offset is None else f" at {offset}"
                raise NotFoundError(f"{_label(model, draft)} has no part of {name!r}{place}.")
            chunk_catalog.touch_upload(connection, upload, is_edit=True)

    def abort(self, model: str, draft: str) -> None:
        def abandon(connection: sa.Connection) -> None:
            upload = _open_draft(connection, model, draft).id
            self._persistence.record(connection, [journal.Abandoned((upload,))], self._by)

        self._persistence.change(model, abandon)

    def commit(
        self,
        model: str,
        draft: str,
        tag: str | None,
        expect: Sequence[str] | None,
        metadata: Mapping[str, Any] | None,
    ) -> Version:
        # The manifest is assembled outside the write lock, so a writer may change the draft meanwhile. The
        # loop ends when it finds the draft committed, by its own last round or by somebody else.
        for attempt in itertools.count():
            with self._persistence.reading(model) as connection:
                if version := _committed_version(connection, model, draft):
                    break
                if attempt == _COMMIT_ATTEMPTS:
                    raise ConflictError(
                        f"{_label(model, draft)} keeps changing. Commit once its writers have finished."
                    )
                upload = _open_draft(connection, model, draft)
                written = [_written(row) for row in connection.execute(_select_parts(upload.id))]
            expected = self._names_of_latest(model) if expect is None else Expected(expect)
            manifest = assemble(written, metadata or {}, expected, f"the draft {draft!r} of {model!r}")
            encoded, seen = encode_manifest(manifest), _SeenDraft(draft, upload.edits)
            with contextlib.suppress(_DraftChangedError):
                publish(self._persistence, model, upload.id, manifest, encoded, tag, self._by, draft=seen)
        assert version is not None
        return as_shown(self._confirm(version, tag, expect or (), metadata), self._visible)

    def _names_of_latest(self, model: str) -> Expected:
        """Return what a commit expects by default: the listed variables of the model's latest version."""
        try:
            with self._persistence.reading(model) as connection:
                latest = version_catalog.find(connection, model, LATEST)
        except version_catalog.NoSuchModelError:
            return Expected(())
        try:
            return Expected(self._manifest_of(latest).lookup.listed, f"{model}:{latest.number}")
        except CorruptionError as error:
            raise CorruptionError(f"{error} To commit without it, list the names in `expect`.") from None

    def _confirm(
        self, version: sa.Row[Any], tag: str | None, expect: Sequence[str], metadata: Mapping[str, Any] | None
    ) -> Version:
        """Check a commit against the version that the draft has become, and set the commit's tag."""
        if metadata is not None and metadata != json.loads(version.metadata):
            raise _committed_error(version, "its metadata differs")
        for name in expect:
            if name not in self._manifest_of(version).lookup.listed:
                raise _committed_error(version, f"it lacks {name!r}")

        def move_tag(connection: sa.Connection) -> Version:
            if tag and _is_yet_to_be_tagged(connection, version, tag):
                events = version_catalog.events_to_tag(connection, version.model, tag, version.number)
                self._persistence.record(connection, events, self._by)
            return version_catalog.describe_one(connection, version)

        return self._persistence.change(None, move_tag)

    def _require_part_in(self, version: sa.Row[Any], written: Written) -> None:
        """Raise ConflictError unless the committed version has exactly this part."""
        manifest, part = self._manifest_of(version), written.part
        entry = manifest.lookup.listed.get(part.name)
        if entry is None or written not in written_in(manifest, entry):
            box = describe(Box(part.offset, part.shape))
            raise _committed_error(version, f"{part.name!r} {box} differs from it")

    def _manifest_of(self, version: sa.Row[Any]) -> Manifest:
        label = f"{version.model}:{version.number}"
        return self._persistence.manifests.load(version.manifest, version.digest, label).manifest


def _store_part(connection: sa.Connection, upload: str, written: Written, replace: bool, label: str) -> None:
    """Add a part to an open draft, unless it contradicts a part that the draft has already."""
    part, offset = written.part, json.dumps(written.part.offset)
    of_variable = _select_parts(upload).filter_by(name=part.name)
    if row := connection.execute(of_variable.where(draft_parts.c.offset != offset).limit(1)).first():
        other = _written(row).part
        if (other.dtype, other.variable_shape) != (part.dtype, part.variable_shape):
            raise MismatchError(
                f"{label} has {part.name!r} as {other.dtype} of shape {other.variable_shape}, not as "
                f"{part.dtype} of shape {part.variable_shape}. To start it again, discard it."
            )
    row = connection.execute(of_variable.filter_by(offset=offset)).first()
    earlier = None if row is None else _written(row)
    if earlier is not None and earlier != written and not replace:
        raise ConflictError(
            f"{label} holds other values for {part.name!r} {describe(Box(part.offset, earlier.part.shape))}, "
            "perhaps from an earlier run. Pass replace=True, or use a new draft."
        )
    key = {"upload": upload, "name": part.name, "offset": offset}
    values = {
        "dtype": part.dtype,
        "shape": json.dumps(part.shape),
        "variable_shape": json.dumps(part.variable_shape),
        "digests": b"".join(written.digests),
    }
    upsert(connection, draft_parts, [{**key, **values}], *values)
    chunk_catalog.touch_upload(connection, upload, is_edit=earlier != written)


def _is_yet_to_be_tagged(connection: sa.Connection, version: sa.Row[Any], tag: str) -> bool:
    """Return whether a commit may still move its tag to the version that the draft has become.

    A late or repeated commit must neither take the tag back from a newer version, nor undo a rollback.
    """
    if (version_catalog.number_of_tag(connection, version.model, tag) or 0) >= version.number:
        return False
    return not _has_had_tag(connection, version.model, version.number, tag)


def _has_had_tag(connection: sa.Connection, model: str, number: int, tag: str) -> bool:
    moves_here = sa.select(history.c.id).filter_by(model=model, tag=tag, version=number)
    return connection.execute(moves_here.limit(1)).first() is not None


def _committed_version(connection: sa.Connection, model: str, draft: str) -> sa.Row[Any] | None:
    """Return the row of the version that a draft has become, if there is one."""
    return connection.execute(sa.select(versions).filter_by(model=model, draft=draft)).first()


def _open_draft(connection: sa.Connection, model: str, draft: str) -> sa.Row[Any]:
    """Return the row of a draft's upload, or raise if the draft is not open."""
    if row := connection.execute(sa.select(uploads).filter_by(model=model, draft=draft)).first():
        return row
    if version := _committed_version(connection, model, draft):
        raise _committed_error(version, "cannot change")
    raise NotFoundError(
        f"No draft {draft!r} of {model!r}: it was never begun, or was aborted, or has expired."
    )


def _select_parts(upload: str) -> sa.Select[Any]:
    return sa.select(draft_parts).filter_by(upload=upload).order_by(draft_parts.c.name, draft_parts.c.offset)


def _written(row: sa.Row[Any]) -> Written:
    """Decode a row of `draft_parts`."""
    _, name, offset, dtype, shape, variable_shape, digests = tuple(row)
    # A draft may have very many parts, so the three lists are parsed in one call.
    shapes = map(tuple, json.loads(f"[{offset},{shape},{variable_shape}]"))
    starts = range(0, len(digests), DIGEST_BYTES)
    return Written(DraftPart(name, dtype, *shapes), tuple(digests[at : at + DIGEST_BYTES] for at in starts))


def _label(model: str, draft: str) -> str:
    return f"The draft {draft!r} of {model!r}"


def _committed_error(version: sa.Row[Any], fault: str) -> ConflictError:
    return ConflictError(
        f"{_label(version.model, version.draft)} was committed as {version.model}:{version.number}, and "
        f"{fault}. Use a new draft."
    )
