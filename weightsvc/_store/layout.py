"""What makes a directory a registry, and the names of the files in it."""

import json
import secrets
from pathlib import Path

from weightsvc._core.errors import CorruptionError, FormatError, NotFoundError, from_os_error
from weightsvc._store.blobs import Blobs, make_directory
from weightsvc._store.database import Database
from weightsvc._store.schema import REVISION

STORE_FORMAT = 1
MARKER = "weightsvc.json"
CATALOG = "catalog.sqlite"


def new_key(folder: str, upload: str) -> str:
    """Name a blob after its upload. No name is used twice, so no deletion can race with a write."""
    return f"{folder}/{upload}-{secrets.token_hex(4)}"


def prepare(root: Path, blobs: Blobs, database: Database, *, create: bool) -> bool:
    """Make the registry ready for use. Return False if there is none and none is to be created."""
    try:
        if root.exists() and not root.is_dir():
            raise FormatError(f"{root} is a file. A registry is a directory or an http(s) URL.")
        is_marked = _check_marker(root, blobs)
        if not is_marked and not create and not database.path.exists():
            return False
        make_directory(root)
        revision = database.revision() if database.path.exists() else None
    except OSError as error:
        raise from_os_error(error, f"use the registry {root}") from error
    # The marker is written last, so an empty catalog beside it is a loss and not a fresh start.
    if is_marked and revision is None:
        raise CorruptionError(f"The catalog {database.path} is missing or empty. Restore it from a backup.")
    if revision != REVISION:
        database.migrate()
    if not is_marked:
        blobs.put(MARKER, [json.dumps({"format": STORE_FORMAT}).encode() + b"\n"])
    return True


def _check_marker(root: Path, blobs: Blobs) -> bool:
    try:
        marker = blobs.get(MARKER)
    except NotFoundError:
        return False
    try:
        found = json.loads(marker)["format"]
    except (KeyError, TypeError, ValueError):
        raise CorruptionError(f"{root / MARKER} does not give the registry's format.") from None
    if found != STORE_FORMAT:
        raise FormatError(
            f"The registry {root} has format {found!r}, but this weightsvc knows format {STORE_FORMAT}. "
            "Upgrade weightsvc."
        )
    return True
