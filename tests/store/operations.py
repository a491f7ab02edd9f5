"""Short forms of what many tests of the store do to the default registry."""

import contextlib
import sqlite3

from weightsvc._registry.access import Actor
from weightsvc._sources import backend_for
from weightsvc._store.upkeep.recover import recover


def run_recover(**options):
    return recover(backend_for().persistence, Actor("tester"), **options)


def alter_catalog(registry_path, statement, *parameters):
    """Run a statement on the catalog behind the store's back, as damage would change it."""
    with contextlib.closing(sqlite3.connect(registry_path / "catalog.sqlite")) as connection, connection:
        connection.execute(statement, parameters)


def files_in(directory):
    """Return the bytes of every file, to show later that none has changed."""
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}
