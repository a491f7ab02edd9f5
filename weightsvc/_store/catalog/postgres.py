"""A catalog in PostgreSQL, which several servers can share. An advisory lock makes writers take turns."""

import contextlib
import functools
import os
import re
import weakref

import sqlalchemy as sa

from weightsvc._base.environment import DATABASE_VARIABLE, missing_extra
from weightsvc._base.errors import FormatError, UnavailableError, WeightsvcError
from weightsvc._base.secret import Secret
from weightsvc._store.catalog.database import LOCK_WAIT_SECONDS, Database

_WRITERS_LOCK = int.from_bytes(b"wsvc")
_TO_READ = ("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ READ ONLY",)
_TO_WRITE = (
    # Each statement must see what the previous writer committed while this one waited for the lock.
    # The idle timeout takes the lock away from a server that has frozen.
    "SET TRANSACTION ISOLATION LEVEL READ COMMITTED; SET LOCAL synchronous_commit = on; "
    f"SET LOCAL lock_timeout = '{LOCK_WAIT_SECONDS}s'; "
    f"SET LOCAL idle_in_transaction_session_timeout = '{LOCK_WAIT_SECONDS // 2}s'; "
    f"SELECT pg_advisory_xact_lock({_WRITERS_LOCK})",
)
# With these, a database that has vanished is noticed within seconds. The URL may override them.
_CONNECTION_DEFAULTS = {"connect_timeout": "5", "tcp_user_timeout": "20000", "keepalives_idle": "10"}
# PgBouncer loses prepared statements. Without an encoding, a SQL_ASCII database gives bytes for text.
_DRIVER_OPTIONS = {"prepare_threshold": None, "client_encoding": "utf8"}
# The SQLSTATE of a missing table, and the class of broken constraints. Only damage causes either.
_DAMAGE_STATES = ("42P01", "23")
# The parameters of a URL that hold a secret, and those that say which database and schema are meant.
_SECRET_PARAMETER = re.compile("password|secret|^scram_")
_PLACE_PARAMETERS = ("host", "hostaddr", "port", "dbname", "service", "options")
_DEFAULT_PORT = 5432

_engines: "weakref.WeakSet[sa.Engine]" = weakref.WeakSet()


def _leave_connections_to_parent() -> None:
    """Drop the pooled connections in a forked child, without closing them: the parent still uses them."""
    for engine in _engines:
        engine.dispose(close=False)


os.register_at_fork(after_in_child=_leave_connections_to_parent)


class PostgresDatabase(Database):
    def __init__(self, address: str | Secret) -> None:
        url = _parse(address.reveal() if isinstance(address, Secret) else address)
        # The URL in the form in which it may be pickled.
        self.address = Secret(_as_text(url), functools.partial(_completed, _as_text(_without_secrets(url))))
        self._has_password = bool(url.password or "password" in url.query)
        label = sa.URL.create("postgresql", host=url.host, port=url.port, database=url.database)
        url = url.set(drivername="postgresql+psycopg", query={**_CONNECTION_DEFAULTS, **url.query})
        try:
            engine = sa.create_engine(
                url, pool_pre_ping=True, pool_size=8, max_overflow=12, connect_args=_DRIVER_OPTIONS
            )
        except ImportError:
            raise missing_extra("PostgreSQL needs a driver", "postgres") from None
        weakref.finalize(self, engine.dispose)
        _engines.add(engine)
        super().__init__(str(label), engine, _TO_READ, _TO_WRITE)

    def lift_time_limit(self, connection: sa.Connection) -> None:
        connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = 0")

    def _explain(self, error: BaseException) -> WeightsvcError:
        message = " ".join(str(error).split())
        state = getattr(error, "sqlstate", None) or ""
        if state.startswith(_DAMAGE_STATES):
            return self.damaged(message)
        if "password" in message and not self._has_password:
            message += f". Give the password in {DATABASE_VARIABLE}. A pickle does not carry it along."
        return UnavailableError(f"Cannot use the catalog {self.label}: {message}")


def _parse(address: str) -> sa.URL:
    with contextlib.suppress(sa.exc.ArgumentError, ValueError):
        url = sa.make_url(address)
        if url.get_backend_name() in ("postgresql", "postgres"):
            return url
    raise FormatError(f"{DATABASE_VARIABLE} must look like postgresql://USER:PASSWORD@HOST/DATABASE.")


def _as_text(url: sa.URL) -> str:
    return url.render_as_string(hide_password=False)


def _without_secrets(url: sa.URL) -> sa.URL:
    query = {name: value for name, value in url.query.items() if not _SECRET_PARAMETER.search(name)}
    return sa.URL.create("postgresql", url.username, None, url.host, url.port, url.database, query)


def _completed(address: str) -> str:
    """Return the environment's URL if it names the same database as one without secrets, and else that one.

    The password thus goes to no other server. Without it, libpq still tries PGPASSWORD and ~/.pgpass.
    """
    own = os.environ.get(DATABASE_VARIABLE, "")
    with contextlib.suppress(FormatError):
        if _place_of(_parse(own)) == _place_of(_parse(address)):
            return own
    return address


def _place_of(url: sa.URL) -> tuple[object, ...]:
    parameters = [url.query.get(name) for name in _PLACE_PARAMETERS]
    return url.host, url.port or _DEFAULT_PORT, url.database, parameters
