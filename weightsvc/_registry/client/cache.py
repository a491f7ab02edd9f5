"""The disk cache: byte strings by key, in one SQLite file that processes share.

It only ever saves work. Whatever goes wrong with it, the bytes come from the server instead. diskcache
would not do: it keeps no checksums, so a flipped bit would become a wrong weight.
"""

import contextlib
import os
import sqlite3
import stat
import time
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from platformdirs import user_cache_path
from xxhash import xxh3_64_digest, xxh3_64_intdigest

from weightsvc._base.environment import CACHE_SIZE_VARIABLE, CACHE_VARIABLE
from weightsvc._base.errors import FormatError
from weightsvc._base.threads import no_fork
from weightsvc._io.local import expand_user

_DEFAULT_BYTES = 10 * 10**9
_LOCK_WAIT_SECONDS = 10
# SQLite quotes a damaged schema in its message, which Python then fails to decode.
_SQLITE_ERRORS = (sqlite3.Error, UnicodeDecodeError)
_CODES_OF_DAMAGE = ("SQLITE_CORRUPT", "SQLITE_NOTADB", "SQLITE_ERROR")
# What an entry takes beside its bytes.
_OVERHEAD_BYTES = 256
# The times of use are in another table than the bytes, or every hit would write those again.
_SCHEMA = f"""
PRAGMA page_size = 16384;
PRAGMA auto_vacuum = FULL;
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS entries (id INTEGER PRIMARY KEY, key BLOB UNIQUE, size INT, used INT, sum BLOB);
CREATE INDEX IF NOT EXISTS by_use ON entries (used);
CREATE TABLE IF NOT EXISTS contents (id INTEGER PRIMARY KEY, data BLOB);
CREATE TABLE IF NOT EXISTS total AS SELECT 0 AS size;
CREATE TRIGGER IF NOT EXISTS added AFTER INSERT ON entries BEGIN
  UPDATE total SET size = size + new.size + {_OVERHEAD_BYTES};
END;
CREATE TRIGGER IF NOT EXISTS removed AFTER DELETE ON entries BEGIN
  UPDATE total SET size = size - old.size - {_OVERHEAD_BYTES};
  DELETE FROM contents WHERE id = old.id;
END;
PRAGMA user_version = 1;
COMMIT;
"""


class Cache:
    def __init__(self, directory: Path, limit: int) -> None:
        self._path = directory / "cache-1.sqlite"
        self._limit = limit
        self._has_warned = False

    def get(self, keys: Sequence[bytes]) -> Iterator[tuple[int, bytes]]:
        """Yield the position of each key that is present and intact, with its bytes."""
        query = "SELECT id, sum, data FROM entries JOIN contents USING (id) WHERE key = ?"
        with self._connected() as connection:
            hits = []
            for position, key in enumerate(keys):
                for entry, expected, data in connection.execute(query, (key,)).fetchall():
                    if isinstance(data, bytes) and _sum(key, data) == expected:
                        hits.append((time.time_ns(), entry))
                        yield position, data
            if hits:
                connection.execute("BEGIN IMMEDIATE")
                connection.executemany("UPDATE entries SET used = ? WHERE id = ?", hits)
                connection.execute("COMMIT")

    def put(self, items: Iterable[tuple[bytes, bytes | memoryview]]) -> None:
        """Store the items, and make room by dropping those that have gone unused the longest."""
        is_over = "SELECT 1 FROM total WHERE size > ?"
        drop_oldest = "DELETE FROM entries WHERE id = (SELECT id FROM entries ORDER BY used LIMIT 1)"
        with self._connected() as connection:
            connection.execute("BEGIN IMMEDIATE")
            for key, data in items:
                room_for_others = self._limit - len(data) - _OVERHEAD_BYTES
                if room_for_others < 0:
                    continue
                connection.execute("DELETE FROM entries WHERE key = ?", (key,))
                while connection.execute(is_over, (room_for_others,)).fetchall():
                    if not connection.execute(drop_oldest).rowcount:
                        break
                row = key, len(data), time.time_ns(), _sum(key, data)
                entry = connection.execute("INSERT INTO entries VALUES (NULL, ?, ?, ?, ?)", row).lastrowid
                connection.execute("INSERT OR REPLACE INTO contents VALUES (?, ?)", (entry, data))
            connection.execute("COMMIT")

    @contextlib.contextmanager
    def _connected(self) -> Iterator[sqlite3.Connection]:
        """Yield a connection, and swallow SQLite's errors. A file that does not open counts as empty."""
        with no_fork(), contextlib.ExitStack() as stack:
            try:
                self._make_private_file()
                connection = sqlite3.connect(self._path, timeout=_LOCK_WAIT_SECONDS, isolation_level=None)
                stack.callback(connection.close)
                connection.execute("PRAGMA synchronous = OFF")
                if not connection.execute("PRAGMA user_version").fetchone()[0]:
                    connection.executescript(_SCHEMA)
            except (OSError, *_SQLITE_ERRORS) as error:
                self._handle_failure(error)
                connection = sqlite3.connect(":memory:", isolation_level=None)
                stack.callback(connection.close)
                connection.executescript(_SCHEMA)
            try:
                yield connection
            except _SQLITE_ERRORS as error:
                self._handle_failure(error)

    def _make_private_file(self) -> None:
        """Create the cache's file, or close it to other users, since it holds what tokens have fetched.

        The directory may be anybody's, so the file itself is private. SQLite gives its journal the same mode.
        """
        self._path.parent.mkdir(0o700, parents=True, exist_ok=True)
        # A file that exists is not opened, since closing it would drop the locks of other threads.
        with contextlib.suppress(FileExistsError):
            self._path.touch(0o600, exist_ok=False)
        if self._path.lstat().st_uid != os.geteuid():
            raise PermissionError("it belongs to another user")
        if self._path.stat().st_mode & (stat.S_IRWXG | stat.S_IRWXO):
            self._path.chmod(0o600)

    def _handle_failure(self, error: Exception) -> None:
        """Delete a damaged cache, so that the next use starts anew. Warn once of a failure that will last."""
        code = getattr(error, "sqlite_errorname", "")
        if isinstance(error, UnicodeDecodeError) or code.startswith(_CODES_OF_DAMAGE):
            with contextlib.suppress(OSError):
                self._path.unlink()
        elif not code.startswith("SQLITE_BUSY") and not self._has_warned:
            self._has_warned = True
            advice = f"Set {CACHE_VARIABLE} to another directory, or to 'off'."
            warnings.warn(
                f"The cache {self._path} cannot be used: {error}. {advice}", RuntimeWarning, stacklevel=2
            )


def configured_cache() -> Cache | None:
    """Return the cache that the environment asks for, or None if it is switched off."""
    place = os.environ.get(CACHE_VARIABLE) or str(user_cache_path("weightsvc", appauthor=False))
    if place.lower() in ("off", "0", "false", "no"):
        return None
    limit = os.environ.get(CACHE_SIZE_VARIABLE) or str(_DEFAULT_BYTES)
    if not (limit.isascii() and limit.isdecimal()):
        raise FormatError(f"{CACHE_SIZE_VARIABLE} is {limit!r:.80}, but must be a number of bytes.")
    return Cache(expand_user(place), int(limit))


def _sum(key: bytes, data: bytes | memoryview) -> bytes:
    """Return an entry's checksum. The key seeds it, so intact bytes under a wrong key fail too."""
    return xxh3_64_digest(data, xxh3_64_intdigest(key))
