"""Making the tests' SQLite catalogs cheaply. For many a test, a new one would take most of its time.

A catalog that is not new, one in PostgreSQL and one in a child process are made as for any user.
"""

import contextlib
import secrets
import sqlite3

import sqlalchemy as sa

from weightsvc._store.catalog import schema
from weightsvc._store.catalog.database import Database
from weightsvc._store.catalog.sqlite import SqliteDatabase


def replay_migrations(patch, directory):
    """Run the migrations once, and give each new catalog the tables and rows that they made."""
    sample = SqliteDatabase(path := directory / "catalog.sqlite")
    sample.create()
    with sample.writing() as connection:
        sample.migrate(connection)
    with contextlib.closing(sqlite3.connect(path)) as made:
        statements = [sql for (sql,) in made.execute("SELECT sql FROM sqlite_master WHERE sql IS NOT NULL")]
        statements += [sql for sql in made.iterdump() if sql.startswith("INSERT")]

    def migrate(database, connection):
        if connection.exec_driver_sql("SELECT count(*) FROM sqlite_master").scalar():
            Database.migrate(database, connection)
            return
        for statement in statements:
            connection.exec_driver_sql(statement)
        connection.execute(sa.update(schema.registry).values(id=secrets.token_hex(16)))

    patch.setattr(SqliteDatabase, "migrate", migrate)


def share_compiled_queries(patch):
    """Compile each query once for all catalogs. SQLAlchemy keeps what it has compiled by dialect."""
    create, compiled = SqliteDatabase.__init__, sa.util.LRUCache(2000)
    with sa.create_engine("sqlite://", poolclass=sa.NullPool).connect() as connection:
        dialect = connection.dialect

    def create_sharing(database, path):
        create(database, path)
        database._engine.dialect = dialect
        database._engine.update_execution_options(compiled_cache=compiled)

    patch.setattr(SqliteDatabase, "__init__", create_sharing)
