"""One version from the shares of several writers."""

import contextlib
import sqlite3

import numpy as np
import pytest
import sqlalchemy as sa

import weightsvc
from tests.values import assert_same, counting
from weightsvc import MismatchError, UnavailableError
from weightsvc._checkpoint.boxes import Box
from weightsvc._checkpoint.memory import checkpoint_from_entries
from weightsvc._checkpoint.reader import Entry
from weightsvc._registry.backend import Retention
from weightsvc._registry.shares import begin_upload, commit_shares, send_share
from weightsvc._sources import backend_for
from weightsvc._store.catalog.sqlite import SqliteDatabase

TABLE = counting(10, 4)


def rows_of(table, start, end):
    box = Box((start, 0), (end - start, table.shape[1]))
    entry = Entry("table", "the.table", str(table.dtype), table.shape, (box,), ("alias",))
    return checkpoint_from_entries("a rank", {entry: [table[start:end]]})


def save_rows(backend, table, *spans, **options):
    upload = begin_upload(backend, "net")
    shares = [send_share(backend, upload, rows_of(table, *span)) for span in spans]
    return commit_shares(backend, upload, shares, "prod", **options)


def test_shares_become_one_version_without_their_empty_or_repeated_parts(place, registry):
    spans = (6, 10), (10, 10), (0, 6), (6, 10)
    version = save_rows(backend_for(place.location), TABLE, *spans, metadata={"step": 3})
    assert (version.tags, version.metadata, version.size) == (["prod"], {"step": 3}, TABLE.nbytes)
    table = registry.open("net:prod")["alias"]
    assert (table.key, table.parts) == ("the.table", [((0, 0), (6, 4)), ((6, 0), (4, 4))])
    assert_same(table[...], TABLE)


@pytest.mark.slow
def test_a_share_is_stored_as_patches_of_the_last_version(place, registry):
    backend = backend_for(place.location)
    table = np.random.default_rng(0).random((12_000, 64), np.float32)
    spans = (0, 5000), (5000, 12_000)
    assert save_rows(backend, table, *spans).new_size == table.nbytes
    assert save_rows(backend, table, *spans).new_size == 0
    table[[7, 4999, 5000, 11_000]] = 0
    assert 0 < save_rows(backend, table, *spans).new_size < table.nbytes / 100
    assert_same(registry.open("net:prod")["table"][...], table)


@pytest.mark.slow
def test_a_save_that_lost_a_writer_leaves_nothing_that_the_next_one_takes(place, registry, upkeep):
    backend = backend_for(place.location)
    lost = begin_upload(backend, "net")
    stale = send_share(backend, lost, rows_of(TABLE + 100, 0, 6))
    with pytest.raises(MismatchError, match=r"no part covers \[6:10, 0:4\]"):
        commit_shares(backend, lost, [stale], None)
    upload = begin_upload(backend, "net")
    last = send_share(backend, upload, rows_of(TABLE, 6, 10))
    with pytest.raises(MismatchError, match="for another save"):
        commit_shares(backend, upload, [stale, last], None)
    assert registry.models() == []

    commit_shares(backend, upload, [send_share(backend, upload, rows_of(TABLE, 0, 6)), last], None)
    assert upkeep.collect(Retention(expire_hours=0, grace=0)).chunks == 1
    assert_same(registry.open("net:1")["table"][...], TABLE)


@pytest.mark.slow
@pytest.mark.parametrize("exists", [False, True])
def test_a_writer_with_another_registry_is_refused_even_if_it_has_nothing_to_send(place, tmp_path, exists):
    if exists:
        weightsvc.connect(tmp_path / "own").save({"step": 1}, "net")
    upload = begin_upload(backend_for(place.location), "net")
    with pytest.raises(MismatchError, match="All ranks must use one registry"):
        send_share(backend_for(tmp_path / "own"), upload, checkpoint_from_entries("a rank", {}))
    assert (tmp_path / "own").exists() == exists


def test_a_writer_waits_for_the_catalog_only_while_others_keep_committing(tmp_path, monkeypatch):
    monkeypatch.setattr(SqliteDatabase._connect, "__defaults__", (0.03,))
    database = SqliteDatabase(tmp_path / "catalog.sqlite")
    database.create()
    waits = []
    with contextlib.closing(sqlite3.connect(database.label, isolation_level=None)) as other:
        other.executescript("CREATE TABLE turns (number); BEGIN IMMEDIATE")
        with pytest.raises(UnavailableError, match="locked"), database.writing():
            pass

        @sa.event.listens_for(database._engine, "handle_error")
        def take_another_turn(context):
            waits.append(context)
            other.execute("INSERT INTO turns VALUES (1)")
            other.execute("COMMIT")
            if len(waits) < 3:
                other.execute("BEGIN IMMEDIATE")

        with database.writing():
            assert len(waits) == 3
