"""The keys of a registry's blobs, and the marker that ties its storage to its catalog.

The marker is a small blob with the store's format and an id. The catalog repeats that id, so that a catalog
and a storage of different registries are never used together.
"""

import json
import re
import secrets
from typing import NamedTuple

import sqlalchemy as sa

from weightsvc._base.errors import CorruptionError, FormatError, NotFoundError
from weightsvc._store import journal
from weightsvc._store.blobs import Blobs
from weightsvc._store.catalog import format_1, schema
from weightsvc._store.catalog.database import RECOVER_ADVICE, Database

STORE_FORMAT = 2
MARKER = "weightsvc.json"
# A blob that only takes up room. It is deleted when the disk is full, so that `rm` and `gc` can still write.
RESERVE = "reserve"
CATALOG = "catalog.sqlite"
PACKS, MANIFESTS, INDEXES = "packs", "manifests", "indexes"
# Only a backup has this folder. An empty blob in it is named after the last record of each run.
BACKUPS = "backups"

_KEY = re.compile(rf"(?:{PACKS}|{MANIFESTS}|{INDEXES})/([0-9a-f]{{32}})-[0-9a-f]{{8}}(\.[0-9a-f]+\.partial)?")


def new_key(folder: str, upload: str) -> str:
    """Return a fresh key for a blob of an upload. No key is used twice, so no deletion races with a write."""
    return f"{folder}/{upload}-{secrets.token_hex(4)}"


def index_key(manifest_key: str) -> str:
    """Return the key of a manifest's index."""
    return INDEXES + manifest_key.removeprefix(MANIFESTS)


def upload_of(key: str) -> str | None:
    """Return the upload that wrote a blob, or None if `new_key` did not name the blob."""
    match = _KEY.fullmatch(key)
    return match[1] if match else None


def is_finished(key: str) -> bool:
    """Return whether this is a pack, a manifest or an index that was written to its end."""
    return upload_of(key) is not None and not key.endswith(".partial")


class Marker(NamedTuple):
    format: int
    id: str

    def encode(self) -> bytes:
        return json.dumps(self._asdict()).encode() + b"\n"


def read_marker(blobs: Blobs) -> Marker | None:
    """Return the marker, or None if there is none. Raise if it is damaged or of a newer format."""
    try:
        marker = json.loads(blobs.get(MARKER))
        if marker["format"] in range(1, STORE_FORMAT + 1):
            return Marker(marker["format"], str(marker["id"]))
    except NotFoundError:
        return None
    except (KeyError, TypeError, ValueError):
        raise CorruptionError(
            f"{blobs.label}/{MARKER} does not give the registry's format and id. Run `weightsvc recover`."
        ) from None
    raise FormatError(
        f"The registry {blobs.label} has format {marker['format']!r}, but this weightsvc knows formats up to "
        f"{STORE_FORMAT}. Upgrade weightsvc."
    )


def write_marker(blobs: Blobs, marker: Marker) -> Marker:
    blobs.put(MARKER, [marker.encode()])
    return marker


def prepare(blobs: Blobs, database: Database, *, create: bool) -> Marker | None:
    """Return the registry's marker, which is written here if it is missing.

    If there is no registry, create one if `create` says so, and otherwise return None.
    """
    marker = read_marker(blobs)
    # The storage is asked before the catalog, since another process may be creating both.
    is_in_use = marker is not None or has_history(blobs)
    if database.revision() is None:
        if marker and _is_unchanged_backup(blobs):
            create_catalog(database, marker)
            return marker
        # A new registry gets its catalog before any blob, so blobs without a catalog mean that it was lost.
        if is_in_use:
            raise CorruptionError(
                f"The catalog {database.label} is missing or empty, but {blobs.label} holds a registry. "
                f"{RECOVER_ADVICE}"
            )
        if not create:
            return None
        database.create()
        with database.writing() as connection:
            database.migrate(connection)
    if marker:
        return marker
    with database.reading() as connection:
        require_own_packs(blobs, database, connection)
        revision = database.revision_in(connection)
        identity = connection.scalar(sa.select(schema.registry.c.id))
    store_format = 1 if revision == format_1.REVISION else STORE_FORMAT
    return write_marker(blobs, Marker(store_format, str(identity)))


def create_catalog(database: Database, marker: Marker) -> None:
    """Give a storage an empty catalog, unless it has one. The first transaction fills it from the blobs."""
    database.create()
    with database.writing() as connection:
        if database.revision_in(connection) is None:
            database.migrate(connection)
            connection.execute(sa.update(schema.registry).values(id=marker.id))


def backup_key(position: int) -> str:
    """Return the key of the blob which says that a backup has gone up to this record."""
    return f"{BACKUPS}/{position:012}"


def _is_unchanged_backup(blobs: Blobs) -> bool:
    """Return whether the storage is a backup with no record of its own, so that no catalog has been lost."""
    last = journal.last_number(blobs)
    names = [key.removeprefix(f"{BACKUPS}/") for key in blobs.sizes(BACKUPS)]
    return any(name.isdecimal() and int(name) >= last for name in names)


def has_history(blobs: Blobs) -> bool:
    """Return whether the storage holds a manifest or a record."""
    return bool(blobs.sizes(MANIFESTS) or journal.numbers_in(blobs))


def require_own_packs(blobs: Blobs, database: Database, connection: sa.Connection) -> None:
    """Raise if the storage lacks the catalog's first pack. This stands in for a lost marker."""
    pack = connection.scalar(sa.select(schema.packs.c.key).limit(1))
    if pack and pack not in blobs.sizes(PACKS):
        raise foreign_catalog_error(blobs, database)


def foreign_catalog_error(blobs: Blobs, database: Database) -> FormatError:
    return FormatError(
        f"The catalog {database.label} belongs to another storage than {blobs.label}. If both are the right "
        f"ones: {RECOVER_ADVICE}"
    )
