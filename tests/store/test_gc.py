"""What gc frees and what it spares, also while pushes and reads go on."""

import dataclasses
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import weightsvc
from tests.cli.commands import run_cli
from tests.registry.tables import save_all, versions_of_rows
from tests.store.operations import run_recover
from tests.store.test_crashes import fill, small_disk
from tests.values import assert_same, counting, flip_bit
from weightsvc import NotFoundError
from weightsvc._registry.access import Actor
from weightsvc._registry.backend import Retention
from weightsvc._registry.chunking import digest_of
from weightsvc._sources import backend_for
from weightsvc._store.blobs import DirectoryBlobs
from weightsvc._store.store import Store
from weightsvc._store.upkeep import gc, planning, repacking

__all__ = ["small_disk"]


def weights(*numbers):
    return {f"w{number}": counting(25_000, start=number) for number in numbers}


def stored_bytes(blobs):
    return sum((blobs.sizes("packs") | blobs.sizes("manifests")).values())


def assert_holds(checkpoint, *numbers):
    for name, value in weights(*numbers).items():
        assert_same(checkpoint[name][...], value)


def test_it_frees_what_a_dry_run_says_and_readers_follow_the_repacked_chunks(registry, blobs, upkeep):
    registry.save(weights(1, 2, 3, 4), "net")
    registry.save(weights(5, 6, 7), "net")
    survivor = registry.save(weights(1, 5, 6), "other")
    assert_holds(survivor, 1, 5, 6)
    registry.delete("net")
    before, predicted = stored_bytes(blobs), upkeep.collect(Retention(grace=0), dry_run=True)
    assert stored_bytes(blobs) == before
    done = upkeep.collect(Retention(grace=0))
    assert (done.chunks, done.repacked, done.freed) == (4, 1, before - stored_bytes(blobs))
    assert done == dataclasses.replace(predicted, freed=pytest.approx(predicted.freed, abs=200))
    assert 400_000 < stored_bytes(blobs) < 402_000
    assert_holds(survivor, 1, 5, 6)
    assert upkeep.collect(Retention(grace=0)).freed == 0
    registry.delete("other")
    upkeep.collect(Retention(grace=0))
    assert stored_bytes(blobs) == 0
    with pytest.raises(NotFoundError):
        survivor.read()


def test_keep_last_spares_what_is_tagged(registry, upkeep):
    for number, target in enumerate(["net", "net:prod", "net", "net", "net", "short"]):
        registry.save(weights(number), target)
    assert upkeep.collect(Retention(keep_last=2, grace=0), dry_run=True).versions == ["net:1", "net:3"]
    assert len(registry.versions("net")) == 5
    assert upkeep.collect(Retention(keep_last=2, grace=0)).chunks == 2
    assert [version.number for version in registry.versions("net")] == [2, 4, 5]


def test_keep_last_spares_the_version_that_a_rollback_needs():
    registry = weightsvc.connect()
    for number, target in enumerate(["net:prod", "net:prod", "net:prod", "net:prod", "net:old", "net"]):
        registry.save({"w": number}, target)
    registry.untag("net", "old")
    registry.rollback("net", "prod")
    assert backend_for().upkeep.collect(Retention(keep_last=1, grace=0)).purged == ["net:1", "net:4", "net:5"]
    assert registry.rollback("net", "prod").number == 2


@pytest.mark.parametrize("change", ["undelete", "tag"])
@pytest.mark.slow
def test_a_plan_is_made_anew_if_a_version_that_it_frees_is_wanted_again(change, monkeypatch):
    registry, execute = weightsvc.connect(), gc._Collector._execute
    for number in (1, 2):
        registry.save(weights(number), "net")
    if change == "undelete":
        registry.delete("net:1")

    def change_first(*arguments):
        monkeypatch.setattr(gc._Collector, "_execute", execute)
        if change == "undelete":
            registry.undelete("net:1")
        else:
            registry.tag("net:1", "prod")
        execute(*arguments)

    monkeypatch.setattr(gc._Collector, "_execute", change_first)
    done = backend_for().upkeep.collect(Retention(keep_last=1 if change == "tag" else None, grace=0))
    assert (done.purged, done.freed) == ([], 0)
    assert_holds(registry.open("net:1"), 1)


def test_a_repeated_request_reports_what_its_first_attempt_removed():
    registry = weightsvc.connect()
    for number in (1, 2):
        registry.save({"w": number}, "net")
    registry.draft("net", "d").write("w", 3)
    upkeep = Store(backend_for().persistence, by=Actor("admin", "the request")).upkeep
    for _ in range(2):
        done = upkeep.collect(Retention(keep_last=1, expire_hours=0, grace=0))
        assert (done.versions, done.purged, done.drafts) == (["net:1"], ["net:1"], ["net/d"])


@pytest.mark.parametrize("way_out", ["heal", pytest.param("delete", marks=pytest.mark.slow)])
def test_nothing_is_freed_while_a_live_version_lacks_a_chunk(way_out, registry_path):
    registry, upkeep = weightsvc.connect(), backend_for().upkeep
    registry.save(weights(1), "net")
    [lost] = registry_path.glob("packs/*")
    registry.save(weights(2), "other")
    registry.delete("other")
    lost.unlink()
    said = run_cli("gc", "--grace", 0)
    assert said.stdout.startswith("Freed 0 B")
    assert re.search("'net:1'.* heal them, or delete them", said.stderr)
    assert_holds(registry.open(f"other:{registry.undelete('other')[0].number}"), 2)
    registry.delete("other")
    if way_out == "heal":
        registry.save(weights(1), "net")
    else:
        registry.delete("net")
    done = upkeep.collect(Retention(grace=0))
    assert (done.damaged, "other:1" in done.purged, done.freed > 100_000) == ([], True, True)


@pytest.mark.slow
def test_a_pack_without_an_index_goes_only_if_every_version_reads_whole(registry_path):
    registry, upkeep = weightsvc.connect(), backend_for().upkeep
    registry.save(weights(1), "other")
    [dead] = registry_path.glob("packs/*")
    registry.save(weights(2), "net")
    [live] = set(registry_path.glob("packs/*")) - {dead}
    registry.delete("other")
    flip_bit(dead, dead.stat().st_size - 30)
    flip_bit(live, 100)
    assert (upkeep.collect(Retention(grace=0)).damaged, dead.exists()) == (["net:1"], True)
    flip_bit(live, 100)
    assert (upkeep.collect(Retention(grace=0)).damaged, dead.exists()) == ([], False)


def test_a_stray_keeps_the_bases_of_its_patches(registry_path):
    tables = versions_of_rows(2, rows=100)
    save_all(weightsvc.connect(), tables)
    for lost in ("journal/000000000002", "catalog.sqlite"):
        (registry_path / lost).unlink()
    run_recover()
    weightsvc.connect().delete("net")
    done = backend_for().upkeep.collect(Retention(grace=0))
    assert (done.purged, done.strays) == (["net:1"], 1)
    run_recover(adopt="found")
    assert_same(weightsvc.open("found:1")["table"][...], tables[1])


@pytest.mark.parametrize("is_mended", [True, False])
def test_an_unreadable_stray_stops_gc_until_it_is_mended_or_discarded(registry_path, is_mended):
    weightsvc.save(weights(1), "net")
    older = set(registry_path.glob("manifests/*"))
    weightsvc.save(weights(2), "net")
    (stray,) = set(registry_path.glob("manifests/*")) - older
    for lost in ("journal/000000000002", "catalog.sqlite"):
        (registry_path / lost).unlink()
    flip_bit(stray, 0)
    assert list(run_recover(adopt="found").lost) == [f"manifests/{stray.name}"]
    done = backend_for().upkeep.collect(Retention(grace=0))
    assert (done.freed, done.damaged) == (0, [f"manifests/{stray.name}"])
    if is_mended:
        flip_bit(stray, 0)
        assert run_recover(adopt="found").adopted == ["found:1"]
        assert_holds(weightsvc.open("found:1"), 2)
    else:
        assert not run_recover(discard=True).lost
        assert backend_for().upkeep.collect(Retention(grace=0)).freed > 100_000


@pytest.mark.slow
def test_a_new_pack_that_does_not_read_back_replaces_nothing(registry_path, monkeypatch):
    weightsvc.save(weights(1, 2, 3), "net")
    weightsvc.save(weights(1), "net")
    put = DirectoryBlobs.put

    def put_damaged(blobs, key, pieces):
        put(blobs, key, pieces)
        flip_bit(registry_path / key, 100)

    monkeypatch.setattr(DirectoryBlobs, "put", put_damaged)
    backend_for().upkeep.collect(Retention(keep_last=1, grace=0))
    assert_holds(weightsvc.open("net:2"), 1)


def test_drafts_keep_their_chunks_until_they_expire(registry, blobs, upkeep):
    for name in ("kept", "abandoned"):
        registry.draft("net", name).write("w1", weights(1)["w1"] + (name != "kept"))
    assert upkeep.collect(Retention(grace=0)).freed == 0
    kept = registry.draft("net", "kept").commit()
    assert upkeep.collect(Retention(expire_hours=0, grace=0)).drafts == ["net/abandoned"]
    assert stored_bytes(blobs) < 101_000
    assert_holds(kept, 1)


def test_garbage_that_a_push_was_told_not_to_send_stays(place, registry, upkeep):
    registry.save(weights(1), "net")
    registry.delete("net")
    backend = backend_for(place.location)
    digest = digest_of(weights(1)["w1"].tobytes())
    assert backend.missing_chunks("net", backend.begin_upload("net"), [digest]) == []
    assert upkeep.collect(Retention(grace=0)).chunks == 0


@pytest.mark.parametrize(
    ("owner", "step"),
    [
        *((gc._Collector, step) for step in ("_execute", "_drop_uses", "_drop_chunks", "_begin_waits")),
        *((planning, step) for step in ("unexplained_keys", "StoredChunks", "plan_repacking")),
        *((repacking, step) for step in ("verified_chunks", "PackEncoder")),
    ],
)
def test_a_push_that_reuses_garbage_between_any_two_steps(owner, step, monkeypatch):
    weightsvc.save(weights(1, 2, 3, 4), "net")
    weightsvc.save(weights(1), "net")
    weightsvc.connect().delete("net:1")
    real, pushes = getattr(owner, step), []

    def interrupted(*arguments):
        # The push has a thread, since in one of the steps it has to wait for gc's read transaction to end.
        pushes.append(threading.Thread(target=weightsvc.save, args=(weights(2), "net")))
        pushes[-1].start()
        pushes[-1].join(0.5 if step == "unexplained_keys" else 60)
        return real(*arguments)

    monkeypatch.setattr(owner, step, interrupted)
    backend_for().upkeep.collect(Retention(grace=0))
    for push in pushes:
        push.join()
    assert_holds(weightsvc.open("net:3"), 2)
    assert backend_for().upkeep.check().damaged == {}


@pytest.mark.slow
def test_beside_pushes_deletions_and_readers(registry, upkeep):
    steady, finished = registry.save(weights(0), "steady"), threading.Event()

    def churn(model):
        for number in range(6):
            version = registry.save(weights(0, 1 + number % 3, 5, 6), model)
            assert_holds(version, 0, 1 + number % 3, 5, 6)
            registry.delete(version.ref)

    def repeat(work):
        while not finished.is_set():
            work()

    with ThreadPoolExecutor(6) as pool:
        chores = [lambda: upkeep.collect(Retention(grace=0))] * 2 + [lambda: assert_holds(steady, 0)]
        background = [pool.submit(repeat, chore) for chore in chores]
        try:
            list(pool.map(churn, "abc"))
        finally:
            finished.set()
        for future in background:
            future.result()
    assert upkeep.check().damaged == {}


def test_files_that_are_not_ours_are_left_alone(registry_path):
    weightsvc.save(weights(1), "net")
    (registry_path / "packs" / "notes.txt").write_text("mine")
    assert backend_for().upkeep.collect(Retention(expire_hours=0, grace=0)).freed == 0


@pytest.mark.slow
def test_the_reserve_serves_one_change_after_another_on_a_disk_that_is_kept_full(small_disk):
    registry, upkeep = weightsvc.connect(), backend_for().upkeep
    for numbers in ((1, 2, 3), (1,), (4,)):
        registry.save(weights(*numbers), "net:prod")
    token, _ = upkeep.create_token("leaked", "write", "*", None)
    for change in (
        lambda: upkeep.revoke_token(token.id).revoked,
        lambda: registry.rollback("net", "prod").number == 2,
        lambda: registry.delete("net:1") is None,
        lambda: upkeep.collect(Retention()).waiting,
        lambda: upkeep.collect(Retention(grace=0)).freed > 200_000,
    ):
        fill(small_disk)
        assert change()
    assert_holds(registry.open("net:prod"), 1)
