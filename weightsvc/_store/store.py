"""The embedded registry. The server is a thin layer over this class."""

import contextlib
import json
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from weightsvc._core.backend import Model, Version
from weightsvc._core.checkpoint import Checkpoint
from weightsvc._core.chunking import Chunk, digest_of
from weightsvc._core.errors import ConflictError, FormatError, NotFoundError, UnavailableError, WeightsvcError
from weightsvc._core.manifest import Manifest, accept_manifest
from weightsvc._store import chunk_catalog, layout, version_catalog
from weightsvc._store.blobs import DirectoryBlobs
from weightsvc._store.chunk_catalog import Lease
from weightsvc._store.database import Database
from weightsvc._store.manifests import Manifests
from weightsvc._store.packs import PackEncoder
from weightsvc._store.version_reader import VersionReader


class Store:
    """Implements `Backend` on a directory, which the first write creates."""

    def __init__(self, root: Path) -> None:
        self._root = root.absolute()
        self._blobs = DirectoryBlobs(self._root)
        self._database = Database(self._root / layout.CATALOG)
        self._manifests = Manifests(self._blobs)
        self._is_ready = False

    @property
    def location(self) -> str:
        return str(self._root)

    def prepare(self, *, create: bool) -> bool:
        """Check the format and migrate the catalog, once. Return whether the registry exists."""
        if not self._is_ready:
            self._is_ready = layout.prepare(self._root, self._blobs, self._database, create=create)
        return self._is_ready

    def ping(self) -> None:
        """Raise unless the catalog and the storage both answer."""
        try:
            self._blobs.get(layout.MARKER)
            self.list_models(limit=1)
        except WeightsvcError as error:
            raise UnavailableError(str(error)) from error

    def list_models(self, after: str = "", limit: int | None = None) -> list[Model]:
        if not self.prepare(create=False):
            return []
        with self._database.reading() as connection:
            return version_catalog.list_models(connection, after, limit)

    def list_versions(self, model: str, after: int = 0, limit: int | None = None) -> list[Version]:
        with self._reading(model) as connection:
            return version_catalog.list_versions(connection, model, after, limit)

    def resolve(self, model: str, selector: str) -> Version:
        with self._reading(model) as connection:
            return _describe(connection, version_catalog.find(connection, model, selector))

    def open_version(self, model: str, selector: str) -> Checkpoint:
        with self._reading(model) as connection:
            row = version_catalog.find(connection, model, selector)
        ref = f"{model}:{row.number}"
        manifest = self._manifests.load(row.manifest, row.digest, ref)
        return Checkpoint(VersionReader(ref, manifest, self._blobs, self._database), ref, row.digest)

    def read_manifest(self, model: str, selector: str) -> tuple[Version, bytes]:
        with self._reading(model) as connection:
            row = version_catalog.find(connection, model, selector)
            version = _describe(connection, row)
        return version, self._manifests.read(row.manifest, row.digest, f"{model}:{row.number}")

    def set_tag(self, model: str, tag: str, selector: str) -> Version:
        with self._writing(model) as connection:
            row = version_catalog.find(connection, model, selector)
            version_catalog.set_tag(connection, model, tag, row.number)
            return _describe(connection, row)

    def remove_tag(self, model: str, tag: str) -> None:
        with self._writing(model) as connection:
            version_catalog.remove_tag(connection, model, tag)

    def delete_version(self, model: str, selector: str, *, force: bool) -> None:
        with self._writing(model) as connection:
            number = version_catalog.find(connection, model, selector, only_one=True).number
            version_catalog.delete(connection, model, number, force=force)

    def delete_model(self, model: str, *, force: bool) -> None:
        with self._writing(model) as connection:
            version_catalog.delete(connection, model, None, force=force)

    def begin_upload(self, model: str) -> str:
        self.prepare(create=True)
        with self._writing(model) as connection:
            return chunk_catalog.begin_upload(connection, model)

    def missing_chunks(self, model: str, upload: str, digests: Sequence[bytes]) -> list[bytes]:
        with self._writing(model) as connection:
            chunk_catalog.touch_upload(connection, model, upload)
            present = chunk_catalog.lease_present(connection, upload, digests)
        return [digest for digest in digests if digest not in present]

    def put_chunks(self, model: str, upload: str, chunks: Iterable[Chunk]) -> None:
        """Store chunks as one pack. The caller vouches for their digests."""
        with self._writing(model) as connection:
            chunk_catalog.touch_upload(connection, model, upload)
        key, pack = layout.new_key("packs", upload), PackEncoder(chunks)
        self._blobs.put(key, pack)
        with self._writing(model) as connection:
            chunk_catalog.touch_upload(connection, model, upload)
            chunk_catalog.add_pack(connection, upload, key, pack.size, pack.placements.values())

    def commit_upload(self, model: str, upload: str, manifest: bytes, tag: str | None) -> Version:
        accepted = accept_manifest(manifest)
        digest = digest_of(manifest).hex()
        with self._writing(model) as connection:
            if earlier := _earlier_commit(connection, model, upload, digest):
                return earlier
            leases = chunk_catalog.intact_leases(connection, upload)
        size, used = _account_for_chunks(accepted, leases)
        key = layout.new_key("manifests", upload)
        self._blobs.put(key, [manifest])
        with self._writing(model) as connection:
            if earlier := _earlier_commit(connection, model, upload, digest):
                return earlier
            number = version_catalog.add(
                connection,
                model,
                digest=digest,
                upload=upload,
                manifest=key,
                variables=len(accepted.lookup.listed),
                size=size,
                new_size=sum(leases[chunk].size for chunk in used if leases[chunk].sent),
                metadata=json.dumps(accepted.metadata),
            )
            chunk_catalog.end_upload(connection, upload, model, number, used)
            if tag is not None:
                version_catalog.set_tag(connection, model, tag, number)
            return _describe(connection, version_catalog.find(connection, model, str(number)))

    def _reading(self, model: str) -> contextlib.AbstractContextManager[sa.Connection]:
        self._require_registry(model)
        return self._database.reading()

    def _writing(self, model: str) -> contextlib.AbstractContextManager[sa.Connection]:
        self._require_registry(model)
        return self._database.writing()

    def _require_registry(self, model: str) -> None:
        if not self.prepare(create=False):
            raise NotFoundError(f"No model {model!r}: nothing has been pushed to {self._root} yet.")


def _describe(connection: sa.Connection, row: sa.Row[Any]) -> Version:
    return version_catalog.describe(connection, [row])[0]


def _earlier_commit(connection: sa.Connection, model: str, upload: str, digest: str) -> Version | None:
    """Return the version that an upload has already become, or else check that it is still open."""
    row = version_catalog.made_by(connection, model, upload)
    if row is None:
        chunk_catalog.touch_upload(connection, model, upload)
        return None
    if row.digest != digest:
        raise ConflictError(f"This upload has already become {model}:{row.number}, with other contents.")
    return _describe(connection, row)


def _account_for_chunks(manifest: Manifest, leases: Mapping[bytes, Lease]) -> tuple[int, set[bytes]]:
    """Check that the upload holds every chunk of the manifest. Return their total size and digests."""
    total, used = 0, set()
    for entry, digest, size in manifest.chunk_sizes():
        lease = leases.get(digest)
        if lease is None:
            raise ConflictError(f"A chunk of {entry.name!r} was not uploaded, or is damaged. Push again.")
        if size not in (None, lease.size):
            raise FormatError(
                f"A chunk of {entry.name!r} has {lease.size} bytes, but its shape needs {size}."
            )
        total += lease.size
        used.add(digest)
    return total, used
