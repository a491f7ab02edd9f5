"""`weightsvc serve --first-token`: the admin token with which a container's server starts.

Its secret goes into a private file, since many more people can read a log than should be admins.
"""

import os
from pathlib import Path

import sqlalchemy as sa

from weightsvc import AccessError
from weightsvc._io.local import sync
from weightsvc._registry.access import EVERY_MODEL, Actor, hash_of, local_user, new_secret
from weightsvc._store.catalog import tokens
from weightsvc._store.directories import make_directory, sync_directory
from weightsvc._store.journal import Closed
from weightsvc._store.persistence import Persistence

# The file lies in the registry's directory, even if the catalog and the blobs are elsewhere.
FILE_NAME = "admin-token"


def make_first_token(persistence: Persistence, path: Path) -> None:
    """Make an admin token and write its secret to `path`, unless the registry has a token."""
    secret = new_secret()

    def make(connection: sa.Connection) -> None:
        if not tokens.list_all(connection):
            # The file comes first, so that a crash cannot leave a token whose secret is lost.
            _write_privately(path, secret)
            tokens.create(connection, "first start", "admin", EVERY_MODEL, None, hash_of(secret))
            persistence.record(connection, [Closed()], Actor(local_user()))

    with persistence.reading() as connection:
        if tokens.list_all(connection):
            return
    persistence.change(None, make)


def holds_a_token(persistence: Persistence, path: Path) -> bool:
    """Return whether the file holds the secret of a token that has not been revoked."""
    try:
        secret = path.read_text(errors="replace").strip()
    except OSError:
        return False
    with persistence.reading() as connection:
        token = tokens.find(connection, hash_of(secret))
    return token is not None and not token.revoked


def _write_privately(path: Path, secret: str) -> None:
    try:
        make_directory(path.parent, root=path.parent)
        # A file that is there already may be a link, or be open to others.
        path.unlink(missing_ok=True)
        with os.fdopen(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "w") as file:
            file.write(secret + "\n")
            file.flush()
            sync(file.fileno())
        sync_directory(path.parent)
    except OSError as error:
        raise AccessError(
            f"Cannot write the first token to {path}: {error.strerror}. Give the server a directory that it "
            "can write to with --registry, or set WEIGHTSVC_ADMIN_TOKEN."
        ) from None
