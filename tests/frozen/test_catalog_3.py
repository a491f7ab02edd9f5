"""A store in which a version and some blobs wait for gc, which every later release must open, whole."""

import time
from datetime import timedelta

import pytest

import weightsvc
from tests.frozen import catalog_3 as frozen
from tests.frozen.stores import assert_holds, unpack
from tests.store.operations import run_recover
from weightsvc._registry.backend import Retention
from weightsvc._sources import backend_for


@pytest.fixture(autouse=True)
def unpacked(registry_path):
    unpack(frozen, registry_path)


@pytest.mark.parametrize(("days", "purged", "packs"), [(6, [], 3), (7, ["net:1"], 1)])
def test_its_wait_goes_on(days, purged, packs, registry_path, monkeypatch):
    moment = frozen.FOUND_DEAD + timedelta(days)
    monkeypatch.setattr(time, "time_ns", lambda: int(moment.timestamp()) * 10**9)
    assert backend_for().upkeep.collect(Retention()).purged == purged
    assert len(list(registry_path.glob("packs/*"))) == packs
    assert_holds("net:2", frozen.SECOND)


def test_its_blobs_alone_bring_it_back(registry_path):
    (registry_path / "catalog.sqlite").unlink()
    run_recover()
    weightsvc.connect().undelete("net")
    assert_holds("net:1", frozen.FIRST)
    assert_holds("net:2", frozen.SECOND)
