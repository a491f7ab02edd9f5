"""Destruction waits: gc frees nothing before its grace is over, whatever clocks and catalogs say."""

import dataclasses
import errno
import os
import time
from datetime import UTC, datetime, timedelta

import pytest

import weightsvc
from tests.cli.commands import run_cli
from tests.registry.tables import pack_bytes, save_all, versions_of_rows
from tests.store.operations import files_in, run_recover
from tests.store.test_gc import assert_holds, weights
from tests.values import assert_same
from weightsvc._base.limits import GRACE_DAYS
from weightsvc._registry.backend import Retention
from weightsvc._sources import backend_for
from weightsvc._store.upkeep import planning

START = datetime(2040, 1, 1, tzinfo=UTC)


@pytest.fixture
def go_to_day(monkeypatch):
    """Stop the clock at START, and return a function that sets it to so many days later."""

    def go_to_day(day):
        seconds = int(START.timestamp() + day * 86400)
        monkeypatch.setattr(time, "time", lambda: seconds)
        monkeypatch.setattr(time, "time_ns", lambda: seconds * 10**9)

    go_to_day(0)
    return go_to_day


@pytest.fixture
def gc_on_day(go_to_day):
    def gc_on_day(day, **options):
        go_to_day(day)
        return backend_for().upkeep.collect(Retention(**options))

    return gc_on_day


@pytest.fixture
def local(go_to_day):
    """The default registry, in which net:1 is deleted and net:2 shares one of its four chunks."""
    registry = weightsvc.connect()
    registry.save(weights(1, 2, 3, 4), "net")
    registry.save(weights(1), "net")
    registry.delete("net:1")
    return registry


def test_a_version_and_its_packs_wait_side_by_side(registry, blobs, upkeep, go_to_day):
    registry.save(weights(1, 2, 3, 4), "net")
    registry.save(weights(1), "net")
    go_to_day(10)
    planned, done = (upkeep.collect(Retention(keep_last=1), dry_run=is_dry) for is_dry in (True, False))
    assert done == planned
    assert (done.versions, done.purged, done.repacked, done.freed) == (["net:1"], [], 1, 0)
    [waiting] = done.waiting
    assert (waiting.until, waiting.versions) == (START + timedelta(days=17), ["net:1"])

    go_to_day(16.99)
    assert upkeep.collect(Retention()) == dataclasses.replace(done, versions=[], repacked=0)
    go_to_day(17)
    done = upkeep.collect(Retention())
    assert (done.purged, done.freed, done.waiting) == (["net:1"], waiting.size, [])
    assert pack_bytes(blobs) < 101_000
    assert_holds(registry.open("net:2"), 1)


@pytest.mark.slow
def test_patches_are_rewritten_at_once_and_their_bases_can_be_undeleted(gc_on_day):
    registry, tables = weightsvc.connect(), versions_of_rows(4, rows=200, share=0.05)
    save_all(registry, tables)
    gc_on_day(0, keep_last=1)
    assert gc_on_day(6).freed == 0
    registry.undelete("net")
    for number, table in enumerate(tables, 1):
        assert_same(registry.open(f"net:{number}")["table"][...], table)
    gc_on_day(6, keep_last=1)
    gc_on_day(13)
    assert pack_bytes(backend_for().persistence.blobs) < 1.01 * tables[0].nbytes


@pytest.mark.slow
def test_a_nightly_gc_does_not_keep_a_plain_copy_for_each_night(gc_on_day):
    registry, tables = weightsvc.connect(), versions_of_rows(40, rows=200, share=0.08)
    sizes = []
    for day in range(20):
        save_all(registry, tables[2 * day : 2 * day + 2])
        gc_on_day(day, keep_last=2)
        sizes.append(pack_bytes(backend_for().persistence.blobs))
    assert max(sizes) < (1 + GRACE_DAYS) * tables[0].nbytes
    assert_same(registry.open("net:latest")["table"][...], tables[-1])


def test_the_verb_says_what_goes_when_and_a_dry_run_starts_no_wait(local, go_to_day, registry_path):
    before = files_in(registry_path)
    planned = run_cli("gc", "--dry-run").stdout
    assert "Until then, `weightsvc undelete` can bring back net:1." in planned
    assert "will free" not in planned
    assert run_cli("gc", "--dry-run", "--grace", 0).stdout.startswith("Would free net:1 for good\n")
    assert files_in(registry_path) == before
    go_to_day(30)
    said = run_cli("gc")
    assert ("A gc after 2040-02-0" in said.stdout, said.stderr) == (True, "")
    go_to_day(32)
    assert run_cli("gc", "--grace", 1.5).stdout.startswith("Freed net:1 for good\n")
    run_cli("gc", "--grace", "nan", status=2)


def test_a_full_disk_names_the_gc_that_does_not_wait(local, monkeypatch):
    def refuse(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr("weightsvc._store.blobs.sync", refuse)
    with pytest.raises(weightsvc.UnavailableError, match=r"No space left.*`weightsvc gc --grace 0`"):
        local.save(weights(5), "net")


@pytest.mark.parametrize(
    "how",
    ["undeleted", *(pytest.param(how, marks=pytest.mark.slow) for how in ("pushed again", "in a draft"))],
)
def test_what_comes_alive_and_dies_again_waits_anew(how, local, gc_on_day, go_to_day, registry_path):
    [pack] = registry_path.glob("packs/*")
    gc_on_day(0)
    go_to_day(6)
    if how == "undeleted":
        local.delete(f"net:{local.undelete('net:1')[0].number}")
    elif how == "pushed again":
        local.delete(local.save(weights(2), "other").ref)
    else:
        local.draft("net", "d").write("w2", weights(2)["w2"])
    assert gc_on_day(7, expire_hours=1).purged == ([] if how == "undeleted" else ["net:1"])
    gc_on_day(13.9)
    assert pack.exists()
    gc_on_day(14)
    assert not pack.exists()


@pytest.mark.slow
def test_a_pack_that_gc_has_rewritten_waits_and_stands_in_for_the_new_one(local, gc_on_day, registry_path):
    [old] = registry_path.glob("packs/*")
    gc_on_day(0)
    [new] = set(registry_path.glob("packs/*")) - {old}
    new.write_bytes(new.read_bytes().replace(weights(1)["w1"][:4].tobytes(), bytes(16)))
    assert gc_on_day(7).damaged == ["net:2"]
    run_recover()
    assert_holds(local.open("net:2"), 1)


def test_the_blobs_of_a_live_version_outlast_a_mark_that_is_wrong(local, gc_on_day, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(planning._Planner, "_add_versions", lambda planner: None)
        for day in (100, 106):
            assert gc_on_day(day).freed == 0
    run_recover()
    assert_holds(local.open("net:2"), 1)


@pytest.mark.parametrize("fate", ["lost", "put back"])
@pytest.mark.slow
def test_no_other_catalog_shortens_the_wait(fate, local, gc_on_day, go_to_day, registry_path):
    catalog = registry_path / "catalog.sqlite"
    gc_on_day(0)
    old = catalog.read_bytes()
    go_to_day(6)
    if fate == "lost":
        catalog.unlink()
        run_recover()
    else:
        local.undelete("net:1")
        local.delete("net:1")
        catalog.write_bytes(old)
    assert (gc_on_day(8).purged, gc_on_day(14).purged, gc_on_day(15).purged) == ([], [], ["net:1"])


def test_a_slow_clock_shortens_neither_the_grace_nor_keep_days(local, gc_on_day, go_to_day):
    go_to_day(20)
    local.save(weights(5), "other")
    go_to_day(-30)
    local.delete("net:2")
    gc_on_day(-30)
    assert gc_on_day(26).purged == []
    assert gc_on_day(26, grace=0, keep_days=7).purged == ["net:1"]


@pytest.mark.slow
def test_no_grace_frees_at_once_after_a_clock_was_far_ahead(local, gc_on_day, go_to_day):
    go_to_day(3000)
    local.tag("net:2", "prod")
    assert [waiting.until for waiting in gc_on_day(0).waiting] == [START + timedelta(days=3007)]
    assert "Check the clocks" in run_cli("gc", "--dry-run").stderr
    assert gc_on_day(0, grace=0).freed > 300_000


@pytest.mark.slow
def test_keep_days_and_a_gc_of_another_model_do_not_prolong_the_wait(local, gc_on_day):
    local.save(weights(5), "other")
    gc_on_day(0, keep_days=7)
    assert gc_on_day(3, model="other").purged == []
    done = gc_on_day(7, keep_days=7)
    assert (done.purged, done.waiting) == (["net:1"], [])


def test_a_draft_with_parts_goes_only_when_asked(gc_on_day):
    weightsvc.connect().draft("net", "written").write("w", 1)
    backend_for().drafts.join("net", "empty")
    assert gc_on_day(1000).drafts == ["net/empty"]
    assert gc_on_day(1000, expire_hours=24).drafts == ["net/written"]
