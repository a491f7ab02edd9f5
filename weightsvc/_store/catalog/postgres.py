"""A catalog in PostgreSQL, which replicas share."""

import os
import weakref

import sqlalchemy as sa

from weightsvc._base.environment import DATABASE_VARIABLE, missing_extra
from weightsvc._base.errors import FormatError, UnavailableError, WeightsvcError
from weightsvc._store.catalog.database import LOCK_WAIT_SECONDS, Database

_WRITERS_LOCK = int.from_bytes(b"wsvc")
_TO_READ = ("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ READ ONLY",)
_TO_WRITE = (
    # Each statement must see what the last holder of the lock wrote. A replica that freezes loses the lock.
    "SET TRANSACTION ISOLATION LEVEL READ COMMITTED; SET LOCAL synchronous_commit = on; "
    f"SET LOCAL lock_timeout = '{LOCK_WAIT_SECONDS}s'; "
    f"SET LOCAL idle_in_transaction_session_timeout = '{LOCK_WAIT_SECONDS // 2}s'; "
    f"SELECT pg_advisory_xact_lock({_WRITERS_LOCK})",
)
# So that a database that has vanished is noticed within seconds. The URL may set others.
_CONNECTION_DEFAULTS = {"connect_timeout": "5", "tcp_user_timeout": "20000", "keepalives_idle": "10"}
# PgBouncer loses prepared statements. Without an encoding, a SQL_ASCII database gives bytes for text.
_FOR_THE_DRIVER = {"prepare_threshold": None, "client_encoding": "utf8"}

_engines: "weakref.WeakSet[sa.Engine]" = weakref.WeakSet()


def _leave_connections_to_parent() -> None:
    for engine in _engines:
        engine.dispose(close=False)


os.register_at_fork(after_in_child=_leave_connections_to_parent)


class PostgresDatabase(Database):
    def __init__(self, text: str) -> None:
        try:
            url = sa.make_url(text)
        except (sa.exc.ArgumentError, ValueError):
            url = None
        if url is None or url.get_backend_name() not in ("postgresql", "postgres"):
            raise FormatError(f"{DATABASE_VARIABLE} must look like postgresql://USER:PASSWORD@HOST/DATABASE.")
        label = sa.URL.create("postgresql", host=url.host, port=url.port, database=url.database)
        url = url.set(drivername="postgresql+psycopg", query={**_CONNECTION_DEFAULTS, **url.query})
        try:
            engine = sa.create_engine(
                url, pool_pre_ping=True, pool_size=8, max_overflow=12, connect_args=_FOR_THE_DRIVER
            )
        except ImportError:
            raise missing_extra("PostgreSQL needs a driver", "postgres") from None
        weakref.finalize(self, engine.dispose)
        _engines.add(engine)
        super().__init__(str(label), engine, _TO_READ, _TO_WRITE)

    def take_time(self, connection: sa.Connection) -> None:
        connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = 0")

    def _explain(self, error: BaseException) -> WeightsvcError:
        # No such table, or a broken constraint.
        if (getattr(error, "sqlstate", None) or "").startswith(("42P01", "23")):
            return self.damaged(" ".join(str(error).split()))
        return UnavailableError(f"Cannot use the catalog {self.label}: {' '.join(str(error).split())}")
