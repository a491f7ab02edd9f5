"""A store that the first release wrote, which every later one must open, whole."""

import json

import numpy as np
import pytest

import weightsvc
from tests.cli.commands import run_cli
from tests.frozen import format_1 as frozen
from tests.frozen.stores import assert_holds, unpack
from tests.servers import serve_in_thread
from tests.store.operations import files_in
from tests.values import assert_same
from weightsvc._registry.backend import Retention
from weightsvc._sources import backend_for


@pytest.fixture(autouse=True)
def unpacked(registry_path):
    unpack(frozen, registry_path)


def test_its_versions_read_as_they_were_saved_also_after_gc():
    for verb in ("check", "gc"):
        run_cli(verb)
        for ref in ("net:1", "net:prod", f"net@{frozen.FIRST_DIGEST}"):
            assert_holds(ref, frozen.FIRST)
        assert_holds("net:latest", frozen.SECOND)
        assert_holds("sharded:1", {"table": frozen.SHARDED})
    assert weightsvc.open("net:1").metadata == frozen.METADATA
    assert weightsvc.open("sharded:1")["table"].parts == frozen.SHARDED_PARTS
    assert_same(weightsvc.open("net:1")["embedding/table"][1040:1060], frozen.TABLE[1040:1060])


def test_a_push_shares_its_chunks_and_skips_the_deleted_number():
    again = weightsvc.save(frozen.FIRST, "net", metadata=frozen.METADATA)
    assert (again.ref, again.digest) == ("net:4", frozen.FIRST_DIGEST)
    assert weightsvc.connect().versions("net")[-1].new_size == 0


def test_its_open_draft_can_be_finished():
    draft = weightsvc.connect().draft("sharded", "open")
    draft.write("table", frozen.SHARDED[2:] + 100, (2, 0), frozen.SHARDED.shape)
    assert_same(draft.commit()["table"][...], frozen.SHARDED + 100)


def test_its_token_still_holds(registry_path):
    with serve_in_thread(registry_path) as server:
        assert server.get("/v1/models").status == 401
        assert weightsvc.connect(server.url, token=frozen.TOKEN).models() == ["net"]


def test_its_keras_model_loads_with_optimizer_and_probe():
    model = weightsvc.load_model("keras:1")
    np.testing.assert_array_equal(model(frozen.KERAS_INPUT), frozen.KERAS_INPUT @ frozen.KERAS_KERNEL)
    assert int(model.optimizer.iterations) == 1
    assert list(weightsvc.verify(model, "keras:1").layers) == ["dense", "(output)"]
    assert weightsvc.verify(model, "keras:1").ok


def test_reading_changes_nothing_and_the_first_write_upgrades(registry_path):
    before, registry = files_in(registry_path), weightsvc.connect()
    listed = registry.versions("net")
    assert_holds("net:prod", frozen.FIRST)
    assert [event.version for event in registry.history("net")] == [2, 1]
    assert backend_for().upkeep.check().damaged == {}
    backend_for().upkeep.collect(Retention(keep_last=1, grace=0), dry_run=True)
    assert files_in(registry_path) == before
    registry.tag("sharded:1", "new")
    assert json.loads((registry_path / "weightsvc.json").read_text())["format"] == 2
    # The journal now has everything, so the old catalog can be put back, or the catalog be lost.
    catalog = registry_path / "catalog.sqlite"
    catalog.write_bytes(before[catalog])
    assert (registry.versions("net"), registry.open("sharded:new").ref) == (listed, "sharded:1")
    catalog.unlink()
    assert "none is left" in run_cli("recover").stdout
    assert registry.versions("net") == listed
    assert registry.save({"w": 1}, "net").ref == "net:4"


@pytest.mark.parametrize("is_lost", [False, True])
def test_its_catalog_is_recovered_as_far_as_it_can_be(registry_path, is_lost):
    catalog = registry_path / "catalog.sqlite"
    catalog.write_bytes(
        b"" if is_lost else catalog.read_bytes().replace(b"ON chunks (pack)", b"ON chunks (size)")
    )
    assert "weightsvc recover" in run_cli("gc", status=1).stderr
    done = json.loads(run_cli("recover", "--adopt", "found", "--json").stdout)
    assert (done["is_closed"], done["tokens"]) == (True, 0 if is_lost else 1)
    assert_holds(f"found@{frozen.FIRST_DIGEST}" if is_lost else "net:prod", frozen.FIRST)
