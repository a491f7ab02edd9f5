"""What makes a catalog and a blob storage one registry, and the names of its blobs."""

import json
import re
import secrets
from typing import NamedTuple

import sqlalchemy as sa

from weightsvc._base.errors import CorruptionError, FormatError, NotFoundError
from weightsvc._store.blobs import Blobs
from weightsvc._store.catalog import schema
from weightsvc._store.catalog.database import ADVICE, Database
from weightsvc._store.journal import numbers_in

STORE_FORMAT = 2
MARKER = "weightsvc.json"
# Deleted when the disk is full, so that `rm` and `gc` can still write.
RESERVE = "reserve"
CATALOG = "catalog.sqlite"
PACKS, MANIFESTS, INDEXES = "packs", "manifests", "indexes"

_KEY = re.compile(rf"(?:{PACKS}|{MANIFESTS}|{INDEXES})/([0-9a-f]{{32}})-[0-9a-f]{{8}}(\.[0-9a-f]+\.partial)?")


def new_key(folder: str, upload: str) -> str:
    """Name a blob after its upload. No name is used twice, so no deletion can race with a write."""
    return f"{folder}/{upload}-{secrets.token_hex(4)}"


def index_key(manifest_key: str) -> str:
    return INDEXES + manifest_key.removeprefix(MANIFESTS)


def upload_of(key: str) -> str | None:
    """Return None for a blob that is not ours."""
    return match[1] if (match := _KEY.fullmatch(key)) else None


def is_finished(key: str) -> bool:
    return upload_of(key) is not None and not key.endswith(".partial")


class Marker(NamedTuple):
    format: int
    id: str


def read_marker(blobs: Blobs) -> Marker | None:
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
    blobs.put(MARKER, [json.dumps(marker._asdict()).encode() + b"\n"])
    return marker


def prepare(blobs: Blobs, database: Database, *, create: bool) -> Marker | None:
    """Return None if there is no registry and none is to be created."""
    marker = read_marker(blobs)
    # Listed before the catalog is asked, since another process may be creating both.
    is_in_use = marker or blobs.sizes(MANIFESTS) or numbers_in(blobs)
    if database.revision() is None:
        # The catalog is made first, so that this is a loss and not a fresh start.
        if is_in_use:
            raise CorruptionError(
                f"The catalog {database.label} is missing or empty, but {blobs.label} holds a registry. "
                f"{ADVICE}"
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
        revision, identity = (
            database.revision_in(connection),
            connection.scalar(sa.select(schema.registry.c.id)),
        )
    return write_marker(blobs, Marker(1 if revision == "1" else STORE_FORMAT, str(identity)))


def require_own_packs(blobs: Blobs, database: Database, connection: sa.Connection) -> None:
    """For a storage that has no marker to tell."""
    if (pack := connection.scalar(sa.select(schema.packs.c.key).limit(1))) and pack not in blobs.sizes(PACKS):
        raise foreign(blobs, database)


def foreign(blobs: Blobs, database: Database) -> FormatError:
    return FormatError(
        f"The catalog {database.label} belongs to another storage than {blobs.label}. If both are the right "
        f"ones: {ADVICE}"
    )
