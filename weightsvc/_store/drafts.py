"""Drafts: uploads that have a name, and that keep their parts in the catalog until they are committed."""

import contextlib
import itertools
import json
from collections.abc import Mapping, Sequence
from typing import Any

import sqlalchemy as sa

from weightsvc._base.errors import ConflictError, MismatchError, NotFoundError
from weightsvc._checkpoint.boxes import Box, Shape, describe, whole
from weightsvc._checkpoint.reader import Entry
from weightsvc._registry.access import Actor
from weightsvc._registry.backend import DraftPart, Version, Written, assemble, check_fits, written_in
from weightsvc._registry.chunking import DIGEST_BYTES
from weightsvc._registry.manifest import Manifest, check_variable, encode_manifest
from weightsvc._store import journal as events
from weightsvc._store.catalog import chunk_catalog, version_catalog
from weightsvc._store.catalog.database import upsert
from weightsvc._store.catalog.schema import draft_parts, uploads, versions
from weightsvc._store.persistence import Persistence
from weightsvc._store.publishing import account_for_chunks, publish

_COMMIT_ATTEMPTS = 5


class _ChangedError(Exception):
    pass


class Drafts:
    def __init__(self, persistence: Persistence, by: Actor) -> None:
        self._persistence, self._by = persistence, by

    def join(self, model: str, draft: str) -> str:
        self._persistence.prepare(create=True)
        with self._persistence.writing() as connection:
            if version := _committed(connection, model, draft):
                return str(version.upload)
            upload = connection.scalar(sa.select(uploads.c.id).filter_by(model=model, draft=draft))
            return upload or chunk_catalog.begin_upload(connection, model, draft)

    def add(self, model: str, draft: str, upload: str, written: Written, *, replace: bool) -> None:
        part = written.part
        check_fits(part)
        block = Entry(part.name, part.name, part.dtype, part.shape, (whole(part.shape),))
        check_variable(block, [written.digests])
        with self._persistence.writing(model) as connection:
            if not (version := _committed(connection, model, draft)):
                if _open(connection, model, draft).id != upload:
                    raise NotFoundError(f"{_label(model, draft)} was aborted, and begun anew. Join it again.")
                leases = chunk_catalog.intact_leases(connection, upload, written.digests)
                account_for_chunks(Manifest({block: [written.digests]}, {}, None).chunk_sizes(), leases)
                _add(connection, upload, written, replace, _label(model, draft))
                return
        manifest = self._manifest_of(version)
        if (entry := manifest.lookup.listed.get(part.name)) is None or written not in written_in(
            manifest, entry
        ):
            raise _closed(version, f"{part.name!r} {describe(Box(part.offset, part.shape))} differs from it")

    def list_parts(self, model: str, draft: str, after: int = 0, limit: int | None = None) -> list[DraftPart]:
        with self._persistence.reading(model) as connection:
            if not (version := _committed(connection, model, draft)):
                query = _parts_of(_open(connection, model, draft).id).offset(after).limit(limit)
                return [_written(row).part for row in connection.execute(query)]
        manifest = self._manifest_of(version)
        return [item.part for entry in manifest.entries for item in written_in(manifest, entry)][after:][
            :limit
        ]

    def discard(self, model: str, draft: str, name: str, offset: Shape | None) -> None:
        with self._persistence.writing(model) as connection:
            upload = _open(connection, model, draft).id
            where = {"upload": upload, "name": name} | (
                {} if offset is None else {"offset": json.dumps(offset)}
            )
            if not connection.execute(sa.delete(draft_parts).filter_by(**where)).rowcount:
                place = "" if offset is None else f" at {offset}"
                raise NotFoundError(f"{_label(model, draft)} has no part of {name!r}{place}.")
            chunk_catalog.touch_upload(connection, model, upload, is_edit=True)

    def abort(self, model: str, draft: str) -> None:
        def abandon(connection: sa.Connection) -> None:
            self._persistence.record(
                connection, [events.Abandoned((_open(connection, model, draft).id,))], self._by
            )

        self._persistence.change(model, abandon)

    def commit(
        self,
        model: str,
        draft: str,
        tag: str | None,
        expect: Sequence[str],
        metadata: Mapping[str, Any] | None,
    ) -> Version:
        attempts = itertools.count()
        while True:
            with self._persistence.reading(model) as connection:
                if version := _committed(connection, model, draft):
                    break
                if next(attempts) == _COMMIT_ATTEMPTS:
                    raise ConflictError(
                        f"{_label(model, draft)} keeps changing. Commit once its writers have finished."
                    )
                seen = _open(connection, model, draft)
                written = list(map(_written, connection.execute(_parts_of(seen.id))))
            manifest = assemble(written, metadata or {}, expect, f"the draft {draft!r} of {model!r}")

            def unchanged(connection: sa.Connection, edits: int = seen.edits) -> str:
                if _open(connection, model, draft).edits != edits:
                    raise _ChangedError
                return draft

            with contextlib.suppress(_ChangedError):
                encoded = encode_manifest(manifest)
                publish(
                    self._persistence, model, seen.id, manifest, encoded, tag, self._by, draft_of=unchanged
                )
        return self._confirm(version, tag, expect, metadata)

    def _confirm(
        self, version: sa.Row[Any], tag: str | None, expect: Sequence[str], metadata: Mapping[str, Any] | None
    ) -> Version:
        """Check a commit against the version that its draft has become, perhaps by another's commit."""
        if metadata is not None and metadata != json.loads(version.metadata):
            raise _closed(version, "its metadata differs")
        if absent := [name for name in expect if name not in self._manifest_of(version).lookup.listed]:
            raise _closed(version, f"it lacks {absent[0]!r}")

        def move_tag(connection: sa.Connection) -> Version:
            # A late retry must not take the tag back from a newer version.
            if tag and (version_catalog.number_of_tag(connection, version.model, tag) or 0) < version.number:
                moves = version_catalog.tagging(connection, version.model, tag, version.number)
                self._persistence.record(connection, moves, self._by)
            return version_catalog.describe_one(connection, version)

        return self._persistence.change(None, move_tag)

    def _manifest_of(self, version: sa.Row[Any]) -> Manifest:
        label = f"{version.model}:{version.number}"
        return self._persistence.manifests.load(version.manifest, version.digest, label).manifest


def _add(connection: sa.Connection, upload: str, written: Written, replace: bool, label: str) -> None:
    part, offset = written.part, json.dumps(written.part.offset)
    of_variable = _parts_of(upload).filter_by(name=part.name)
    if row := connection.execute(of_variable.where(draft_parts.c.offset != offset).limit(1)).first():
        other = _written(row).part
        if (other.dtype, other.variable_shape) != (part.dtype, part.variable_shape):
            raise MismatchError(
                f"{label} has {part.name!r} as {other.dtype} of shape {other.variable_shape}, not as "
                f"{part.dtype} of shape {part.variable_shape}. To start it again, discard it."
            )
    row = connection.execute(of_variable.filter_by(offset=offset)).first()
    is_edit = row is None or _written(row) != written
    if row is not None and is_edit and not replace:
        raise ConflictError(
            f"{label} holds other values for {part.name!r} "
            f"{describe(Box(part.offset, _written(row).part.shape))}, "
            "perhaps from an earlier run. Pass replace=True, or use a new draft."
        )
    values = {
        "dtype": part.dtype,
        "shape": json.dumps(part.shape),
        "variable_shape": json.dumps(part.variable_shape),
        "digests": b"".join(written.digests),
    }
    upsert(
        connection, draft_parts, [{"upload": upload, "name": part.name, "offset": offset, **values}], *values
    )
    chunk_catalog.touch_upload(connection, None, upload, is_edit=is_edit)


def _committed(connection: sa.Connection, model: str, draft: str) -> sa.Row[Any] | None:
    return connection.execute(sa.select(versions).filter_by(model=model, draft=draft)).first()


def _open(connection: sa.Connection, model: str, draft: str) -> sa.Row[Any]:
    if row := connection.execute(sa.select(uploads).filter_by(model=model, draft=draft)).first():
        return row
    if version := _committed(connection, model, draft):
        raise _closed(version, "cannot change")
    raise NotFoundError(
        f"No draft {draft!r} of {model!r}: it was never begun, or was aborted, or has expired."
    )


def _parts_of(upload: str) -> sa.Select[Any]:
    return sa.select(draft_parts).filter_by(upload=upload).order_by(draft_parts.c.name, draft_parts.c.offset)


def _written(row: sa.Row[Any]) -> Written:
    _, name, offset, dtype, shape, variable_shape, digests = tuple(row)
    shapes = map(tuple, json.loads(f"[{offset},{shape},{variable_shape}]"))
    starts = range(0, len(digests), DIGEST_BYTES)
    return Written(DraftPart(name, dtype, *shapes), tuple(digests[at : at + DIGEST_BYTES] for at in starts))


def _label(model: str, draft: str) -> str:
    return f"The draft {draft!r} of {model!r}"


def _closed(version: sa.Row[Any], fault: str) -> ConflictError:
    return ConflictError(
        f"{_label(version.model, version.draft)} was committed as {version.model}:{version.number}, and "
        f"{fault}. "
        "Use a new draft."
    )
