"""A store with a journal, patches and an index, which every later release must open, whole."""

import pytest

import weightsvc
from tests.frozen import format_2 as frozen
from tests.frozen.stores import assert_holds, unpack
from tests.servers import serve_in_thread
from tests.store.operations import files_in, run_recover
from tests.values import assert_same
from weightsvc._registry.backend import Retention
from weightsvc._sources import backend_for

LIVE = [1, *range(3, frozen.STEPS + 1)]


@pytest.fixture(autouse=True)
def unpacked(registry_path):
    unpack(frozen, registry_path)


def assert_whole():
    registry = weightsvc.connect()
    assert [version.number for version in registry.versions("net")] == LIVE
    for number in LIVE:
        assert_holds(f"net:{number}", frozen.values_at(number - 1))
    assert_same(registry.open("net:prod")["table"][[3, 7, 2099]], frozen.table_at(7)[[3, 7, 2099]])
    assert_holds("tuned:1", frozen.values_at(9))
    assert dict(registry.open("tuned:1").files) == frozen.FILES
    assert [(version.author, version.parents) for version in registry.versions("tuned")] == [
        ("ci", ["net:9"])
    ]
    assert registry.open("many:1")["layer_512/bias"][0] == 512
    assert_holds("many:1", frozen.MANY)
    assert backend_for().upkeep.check().damaged == {}


def test_it_holds_what_it_was_frozen_for(registry_path):
    assert any(path.read_bytes().endswith(b"WSVCPTCH") for path in registry_path.glob("packs/*"))
    assert len(list(registry_path.glob("indexes/*"))) == 1
    assert_whole()


def test_it_is_whole_after_gc():
    backend_for().upkeep.collect(Retention(expire_hours=0, keep_days=0, grace=0))
    assert_whole()


def test_a_dry_run_leaves_its_catalog_as_it_is_and_gc_migrates_it(registry_path):
    before, upkeep = files_in(registry_path), backend_for().upkeep
    planned = upkeep.collect(Retention(), dry_run=True)
    assert files_in(registry_path) == before
    for report in (planned, upkeep.collect(Retention())):
        assert (report.purged, [waiting.versions for waiting in report.waiting]) == ([], [["net:2"]])


def test_its_blobs_alone_bring_it_back(registry_path):
    history = weightsvc.connect().history("net")
    (registry_path / "catalog.sqlite").unlink()
    run_recover()
    assert_whole()
    assert weightsvc.connect().history("net") == history


def test_its_history_goes_on():
    registry = weightsvc.connect()
    registry.undelete("net")
    assert_holds("net:2", frozen.values_at(1))
    registry.rollback("net", "prod")
    assert registry.open("net:prod").ref == "net:7"
    assert_holds(registry.save(frozen.values_at(10), "net").ref, frozen.values_at(10))
    assert registry.versions("net")[-1].new_size < frozen.table_at(0).nbytes / 10


def test_its_open_draft_can_be_finished():
    draft = weightsvc.connect().draft("sharded", "open")
    draft.write("table", frozen.SHARDED[2:], (2, 0), frozen.SHARDED.shape)
    assert_same(draft.commit()["table"][...], frozen.SHARDED)


def test_its_tokens_still_hold(registry_path):
    with serve_in_thread(registry_path) as server:
        assert weightsvc.connect(server.url, token=frozen.TOKEN).models() == ["net"]
        assert server.get("/v1/models", authorization=f"Bearer {frozen.REVOKED_TOKEN}").status == 401
