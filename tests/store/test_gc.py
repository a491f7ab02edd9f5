"""What gc frees and what it spares, also while pushes and reads go on."""

import dataclasses
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import weightsvc
from tests.values import assert_same, counting
from weightsvc import NotFoundError
from weightsvc._registry.backend import Retention
from weightsvc._registry.chunking import digest_of
from weightsvc._sources import backend_for
from weightsvc._store.upkeep import gc, repacking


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
        *(
            (gc._Collector, step)
            for step in ("_find_released", "_drop_uses", "_drop_dead_chunks", "_find_orphans")
        ),
        *((gc, step) for step in ("unexplained_keys", "mostly_dead_packs", "find_needed")),
        *((repacking, step) for step in ("verified_chunks", "PackEncoder")),
    ],
)
def test_a_push_that_reuses_garbage_between_any_two_steps(owner, step, monkeypatch):
    weightsvc.save(weights(1, 2, 3, 4), "net")
    weightsvc.save(weights(1), "net")
    weightsvc.connect().delete("net:1")
    real, pushes = getattr(owner, step), []

    def interrupted(*arguments):
        # The push has a thread, since in two of the steps it has to wait for gc's read transaction to end.
        pushes.append(threading.Thread(target=weightsvc.save, args=(weights(2), "net")))
        pushes[-1].start()
        pushes[-1].join(0.5 if step in ("unexplained_keys", "mostly_dead_packs") else 60)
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
