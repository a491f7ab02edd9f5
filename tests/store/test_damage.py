"""Damaged bytes are never returned as data, `check` names them, and the same push heals them."""

from pathlib import Path

import pytest

import weightsvc
from tests.cli.commands import run_cli
from tests.registry.tables import versions_of_rows
from tests.store.operations import alter_catalog, run_recover
from tests.values import assert_same, counting
from weightsvc import CorruptionError
from weightsvc._checkpoint.checkpoint import standalone_entry
from weightsvc._registry.backend import Retention
from weightsvc._sources import backend_for
from weightsvc._store.chunk_reads import are_scattered_rows
from weightsvc._store.packs import read_index, salvage_index

TABLE = counting(2000, 256)
PACK_HEADER_BYTES = 64


def spoil(blobs, folder, how, key=None):
    """Damage `key`, or the folder's only blob. `how` is "gone", "cut", or the offset of a bit to flip."""
    if key is None:
        [key] = blobs.sizes(folder)
    data = bytearray(blobs.get(key))
    if how == "gone":
        blobs.delete(key)
    elif how == "cut":
        blobs.put(key, [data[:5]])
    else:
        data[how] ^= 1
        blobs.put(key, [data])


def test_a_flipped_bit_fails_just_the_reads_that_touch_its_block(registry, blobs):
    table = registry.save({"table": TABLE}, "net")["table"]
    spoil(blobs, "packs", PACK_HEADER_BYTES + 100 * 1024)
    for index in (..., 100, [3, 100], slice(None, None, 50), (slice(None), 7)):
        with pytest.raises(CorruptionError, match=r"'table' in net:1 is damaged.*Push the same weights"):
            table[index]
    assert_same(table[:90], TABLE[:90])
    assert_same(table[[3, 500, 1999]], TABLE[[3, 500, 1999]])


# Each kind of damage, and each way to find it, is once in the default suite.
QUICK = {(5000, "the push"), ("cut", "check"), ("gone", "a read")}


@pytest.mark.parametrize(
    ("how", "found_by"),
    [
        pytest.param(how, found_by, marks=() if (how, found_by) in QUICK else pytest.mark.slow)
        for how in (5000, "cut", "gone")
        for found_by in ("a read", "check", "the push")
    ],
)
def test_pushing_the_same_weights_heals(registry, blobs, upkeep, how, found_by):
    first = registry.save({"table": TABLE}, "net")
    [pack] = blobs.sizes("packs")
    registry.save({"copy": TABLE, "other": counting(3)}, "tuned")
    spoil(blobs, "packs", how, pack)
    if found_by == "check":
        assert upkeep.check().damaged == {"net:1": ["table"], "tuned:1": ["copy"]}
        upkeep.collect(Retention(grace=0))
    elif found_by == "a read":
        with pytest.raises(CorruptionError):
            first["table"][4]
    registry.save({"table": TABLE}, "again")
    assert_same(first["table"][...], TABLE)
    assert upkeep.check().damaged == {}


def test_check_finds_a_damaged_sum_that_only_a_slice_would_meet(registry, blobs, upkeep):
    registry.save({"table": TABLE}, "net")
    spoil(blobs, "packs", PACK_HEADER_BYTES + (1 << 20) + 20)
    assert upkeep.check().damaged == {"net:1": ["table"]}


def test_a_damaged_manifest_is_named_spared_by_gc_and_healed(registry, blobs, upkeep):
    registry.save({"table": TABLE}, "net")
    spoil(blobs, "manifests", 40)
    assert upkeep.check().unreadable == ["net:1"]
    assert upkeep.collect(Retention(grace=0)).chunks == 0
    registry.save({"table": TABLE}, "net")
    assert upkeep.check().unreadable == []


def test_a_damaged_manifest_is_not_opened(registry_path):
    weightsvc.save({"table": TABLE}, "net")
    spoil(backend_for().persistence.blobs, "manifests", 40)
    with pytest.raises(CorruptionError, match="manifest of net:1 is damaged"):
        weightsvc.open("net:1")


@pytest.mark.parametrize("columns", [1, 75, 4096])
def test_scattered_rows_are_verified_too(registry, blobs, columns):
    # Rows of 300 bytes straddle blocks, and the last chunk is a single block.
    table = counting((3 << 18) // columns + 1, columns)
    rows = sorted({*range(54, len(table), len(table) // 20), 0, len(table) - 1})
    stored = registry.save({"table": table}, "net")["table"]
    assert are_scattered_rows((standalone_entry(stored), (rows, range(columns))))
    for index in (rows, (rows, slice(None, None, 3)), slice(None, None, len(table) // 20)):
        assert_same(stored[index], table[index])
    spoil(blobs, "packs", PACK_HEADER_BYTES + 55 * columns * 4 - 1)
    with pytest.raises(CorruptionError, match="'table' in net:1 is damaged"):
        stored[rows]


def test_check_and_recover_name_a_deleted_version_that_could_not_be_undeleted():
    weightsvc.save({"w": counting(300)}, "net")
    weightsvc.connect().delete("net")
    spoil(backend_for().persistence.blobs, "packs", "gone")
    assert "net:1 (deleted)" in run_cli("check", status=1).stdout
    assert run_recover().lost == {"net:1": "it is deleted, and it lacks 1 of its 1 chunks"}
    weightsvc.save({"w": counting(300)}, "again")
    assert backend_for().upkeep.check().damaged == {}


def save_a_patch():
    """Save two versions. Return the second's values, and its pack, which has a patch and a plain chunk."""
    blobs = backend_for().persistence.blobs
    first, second = versions_of_rows(2, rows=195, share=0.08)
    weightsvc.save({"table": first}, "net")
    older = blobs.sizes("packs").keys()
    values = {"table": second, "bias": counting(5)}
    weightsvc.save(values, "net")
    [pack] = blobs.sizes("packs").keys() - older
    return values, pack


@pytest.mark.parametrize("how", ["the index is cut off", "a bit is flipped and the catalog lost"])
def test_a_damaged_index_of_a_pack_is_mended_without_loss(registry_path, how):
    values, pack = save_a_patch()
    blobs = backend_for().persistence.blobs
    if how == "the index is cut off":
        blobs.put(pack, [blobs.get(pack)[:-150]])
    else:
        spoil(blobs, "packs", -30, pack)
    said = run_cli("check", status=1).stdout
    assert pack in said
    assert "weightsvc recover" in said
    if how != "the index is cut off":
        (registry_path / "catalog.sqlite").unlink()
    done = run_recover()
    assert (done.mended_packs, done.lost) == ([pack], {})
    assert "All is intact" in run_cli("check").stdout
    blobs.delete(pack)
    (registry_path / "catalog.sqlite").unlink()
    assert run_recover().lost == {}
    for name, value in values.items():
        assert_same(weightsvc.open("net:2")[name][...], value)


@pytest.mark.slow
def test_every_row_of_an_index_survives_a_flipped_bit_in_any_byte():
    _, pack = save_a_patch()
    blobs = backend_for().persistence.blobs
    intact = blobs.get(pack)
    rows = read_index(blobs, pack, len(intact))
    assert {bool(row.base) for row in rows} == {False, True}

    def places(rows):
        # The rebuild takes a patch's plain size from its base.
        return {(row.digest, row.offset, row.base, row.patch_size or row.size) for row in rows}

    for at in range(-200, 0):
        damaged = bytearray(intact)
        damaged[at] ^= 1 << at % 8
        Path(blobs.label, pack).write_bytes(damaged)
        assert places(salvage_index(blobs, pack)) == places(rows), at


def test_check_compares_the_catalogs_metadata_with_the_manifest(registry_path):
    weightsvc.save({"w": 1}, "net", metadata={"loss": 1})
    alter_catalog(registry_path, "UPDATE versions_2 SET metadata = '{}'")
    assert "weightsvc recover" in run_cli("check", status=1).stderr
    # A rebuild without the manifest cannot know the metadata, so the push that heals brings that too.
    spoil(backend_for().persistence.blobs, "manifests", "gone")
    assert list(run_recover().lost) == ["net:1"]
    weightsvc.save({"w": 1}, "net", metadata={"loss": 1})
    assert weightsvc.connect().versions("net")[0].metadata == {"loss": 1}
    assert backend_for().upkeep.check().unreadable == []


@pytest.mark.slow
def test_a_freed_pack_that_is_put_back_stands_in_for_a_lost_one():
    blobs, kept = backend_for().persistence.blobs, counting(300)
    weightsvc.save({"kept": kept, "dropped": counting(3000, start=7)}, "net")
    weightsvc.save({"kept": kept}, "net")
    [old] = blobs.sizes("packs")
    data = blobs.get(old)
    weightsvc.connect().delete("net:1")
    backend_for().upkeep.collect(Retention(grace=0))
    spoil(blobs, "packs", "gone")
    assert list(run_recover().lost) == ["net:2"]
    blobs.put(old, [data])
    done = run_recover()
    assert (done.lost, done.mended_packs) == ({}, [old])
    backend_for().upkeep.collect(Retention(grace=0))
    assert old not in blobs.sizes("packs")
    assert_same(weightsvc.open("net:2")["kept"][...], kept)
