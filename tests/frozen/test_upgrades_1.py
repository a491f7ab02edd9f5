"""The upgrade from format 1: in PostgreSQL, with a stale catalog, and with a manifest that has no index."""

import json
import shutil

import psycopg
import pytest
import sqlalchemy as sa

import weightsvc
from tests.frozen import upgrades_1 as frozen
from tests.frozen.stores import assert_holds, unpack
from tests.store.operations import run_recover
from weightsvc._registry.backend import Retention
from weightsvc._sources import backend_for


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    directory = tmp_path_factory.mktemp("frozen")
    unpack(frozen, directory)
    return directory


def assert_format_1_is_shut_out():
    """Check that a process of the first release can neither start nor, if it is running, change anything."""
    persistence = backend_for().persistence
    assert json.loads(persistence.blobs.get("weightsvc.json"))["format"] == 2
    with persistence.reading() as connection:
        assert not {"versions", "tags", "tokens"} & set(sa.inspect(connection).get_table_names())


@pytest.mark.slow
def test_a_registry_in_postgres_and_s3_is_read_and_then_upgraded(stores, shared_persistence, monkeypatch):
    for name, value in shared_persistence.items():
        monkeypatch.setenv(name, value)
    with psycopg.connect(shared_persistence["WEIGHTSVC_DATABASE_URL"]) as connection:
        connection.execute((stores / "postgres.sql").read_text())
    blobs = backend_for().persistence.blobs
    for path in (stores / "postgres").rglob("*"):
        if path.is_file():
            blobs.put(path.relative_to(stores / "postgres").as_posix(), [path.read_bytes()])

    registry = weightsvc.connect()
    assert [(event.action, event.version) for event in registry.history("net")] == [("save", 2), ("save", 1)]
    assert [(version.author, version.parents) for version in registry.versions("net")] == [(None, [])] * 2
    registry.delete("net:1")
    assert_format_1_is_shut_out()
    registry.undelete("net:1")
    assert [weightsvc.open(f"net:{selector}")["w"][...] for selector in (1, "prod")] == [1, 2]
    assert registry.save({"w": 3}, "net").ref == "net:3"
    assert len(backend_for().upkeep.list_tokens()) == 1


def test_a_deletion_upgrades_a_directory_and_can_be_undone(stores, registry_path):
    shutil.copytree(stores / "crashes", registry_path)
    registry = weightsvc.connect()
    values = registry.open("net:3").read()
    registry.delete("net:3")
    assert_format_1_is_shut_out()
    registry.undelete("net:3")
    assert_holds("net:3", values)


def test_versions_that_a_stale_catalog_lacks_are_spared_and_offered(stores, registry_path):
    shutil.copytree(stores / "stale", registry_path)
    done = backend_for().upkeep.collect(Retention(expire_hours=0, grace=0))
    assert (done.strays, done.freed) == (1, 0)
    offered = run_recover(adopt="found")
    assert [manifest.metadata for manifest in offered.strays] == [{"step": 9}]
    assert offered.adopted == ["found:1"]
    assert backend_for().upkeep.collect(Retention(expire_hours=0, grace=0)).strays == 0
    assert [weightsvc.open(ref)["w"][...] for ref in ("net:1", "found:1")] == [1, 2]


def test_a_large_manifest_without_an_index_is_read(stores, registry_path):
    shutil.copytree(stores / "many", registry_path)
    assert weightsvc.open("net:1")["layer_512/bias"][0] == 512
    assert_holds("net:1", frozen.MANY)
