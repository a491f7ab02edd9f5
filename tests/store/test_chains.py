"""Chains of patches: their bounds, gc, damage and recovery."""

import dataclasses
import random
import shutil

import numpy as np
import pytest

import weightsvc
from tests.registry.tables import pack_bytes, save_all, versions_of_rows
from tests.store.operations import alter_catalog, run_recover
from tests.values import assert_same, flip_bit
from weightsvc import CorruptionError
from weightsvc._registry.backend import Retention
from weightsvc._registry.chunking import digest_of
from weightsvc._sources import backend_for
from weightsvc._store import chunk_reads, patching
from weightsvc._store.catalog import chunk_catalog
from weightsvc._store.upkeep import gc, planning, repacking


@pytest.fixture
def store():
    return backend_for()


@pytest.fixture
def registry():
    return weightsvc.connect()


@pytest.fixture(scope="module")
def templates(tmp_path_factory):
    """The folder of the registries that are filled once, and copied for each test."""
    return tmp_path_factory.mktemp("templates")


def copy_saved(tables, template, registry_path):
    """Give the registry these tables as versions. Only the first call for a template saves them."""
    if not template.exists():
        save_all(weightsvc.connect(template), tables)
    shutil.copytree(template, registry_path)


@pytest.fixture
def ten_versions(templates, registry_path):
    tables = versions_of_rows(10, rows=200, share=0.05)
    copy_saved(tables, templates / "ten", registry_path)
    return tables


@pytest.fixture
def seven_of_eight_versions(templates, registry_path):
    tables = versions_of_rows(8, rows=100, share=0.05)
    copy_saved(tables[:7], templates / "seven", registry_path)
    return tables


def chain_of(store, table):
    """Return the chain of a table that is a single chunk."""
    digest = digest_of(table.tobytes())
    with store.persistence.reading() as connection:
        return chunk_catalog.locate(connection, [digest])[digest]


def assert_holds(tables):
    for number, table in tables.items():
        assert_same(weightsvc.open(f"net:{number}")["table"][...], table)


def flip(registry_path, piece, at):
    flip_bit(registry_path / piece.pack, piece.offset + at)


def lose_catalog(registry_path):
    (registry_path / "catalog.sqlite").unlink()
    run_recover()


@pytest.mark.slow
def test_64_versions_take_three_times_one_in_short_chains(store, registry):
    tables = versions_of_rows(64, rows=2048)
    versions = save_all(registry, tables)
    assert pack_bytes(store.persistence.blobs) < 3 * tables[0].nbytes
    assert max(len(chain_of(store, table)) for table in tables) == 1 + patching.MAX_DEPTH
    for version, table in zip(versions, tables, strict=True):
        assert_same(version["table"][...], table)
        assert_same(version["table"][5::250], table[5::250])


def test_scattered_rows_read_only_their_blocks_of_a_patch_and_verify_them(store, registry, registry_path):
    tables = versions_of_rows(4, rows=2048, share=0.15)
    stored, wanted = save_all(registry, tables)[-1]["table"], np.arange(3, 2048, 250)
    real, sizes = chunk_reads._read_blocks, []

    def counted(blobs, pieces, blocks):
        sizes.append(len(blocks))
        return real(blobs, pieces, blocks)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chunk_reads, "_read_blocks", counted)
        for start in range(40):
            assert_same(stored[wanted + start], tables[-1][wanted + start])
    assert len(sizes) == 40
    assert max(sizes) <= 2 * len(wanted)
    first_changed = np.flatnonzero((tables[-1] != tables[-2]).any(1))
    last = chain_of(store, tables[-1])[-1]
    # Damage the number of the patch's first row, and then its value.
    for at in (16, 16 + 2 * len(first_changed)):
        flip(registry_path, last, at)
        with pytest.raises(CorruptionError, match="'table' in net:4 is damaged"):
            stored[wanted - 3 + first_changed[0]]
        flip(registry_path, last, at)


@pytest.mark.parametrize(("link", "touched"), [(0, [1, 2, 3, 4]), (2, [3, 4])])
@pytest.mark.parametrize("is_recovered", [False, True])
def test_check_names_all_that_a_damaged_base_touches_and_a_push_heals_it(
    link, touched, is_recovered, store, registry, registry_path
):
    tables = versions_of_rows(4, rows=100)
    save_all(registry, tables)
    flip(registry_path, chain_of(store, tables[-1])[link], 100)
    with pytest.raises(CorruptionError, match="Push the same weights"):
        registry.open("net:4").read()
    if is_recovered:
        lose_catalog(registry_path)
    assert list(store.upkeep.check().damaged) == [f"net:{number}" for number in touched]
    store.upkeep.collect(Retention(grace=0))
    registry.save({"table": tables[link]}, "other")
    if is_recovered:
        lose_catalog(registry_path)
    assert_holds(dict(enumerate(tables, 1)))
    assert store.upkeep.check().damaged == {}


def test_a_push_does_not_build_on_unseen_damage(store, registry, registry_path):
    tables = versions_of_rows(3, rows=100)
    save_all(registry, tables[:2])
    flip(registry_path, chain_of(store, tables[0])[0], 5)
    save_all(registry, [tables[2], tables[1]])
    assert_holds({2: tables[1], 3: tables[2]})


@pytest.mark.parametrize(
    ("kept", "most"), [([10], 1.01), ([8, 9, 10], 1.11), ([1, 10], 1.42), ([3, 7], 1.22)]
)
@pytest.mark.slow
def test_gc_frees_the_deleted_versions_as_its_dry_run_says(kept, most, ten_versions, store, registry):
    tables = ten_versions
    # This reader learns where the chunks lie before gc moves them.
    opened = registry.open(f"net:{kept[-1]}")
    opened.read()
    for number in set(range(1, 11)) - set(kept):
        registry.delete(f"net:{number}")
    predicted, done = (store.upkeep.collect(Retention(grace=0), dry_run=is_dry) for is_dry in (True, False))
    assert done == dataclasses.replace(predicted, freed=pytest.approx(predicted.freed, abs=400))
    assert pack_bytes(store.persistence.blobs) < most * tables[0].nbytes
    assert_holds({number: tables[number - 1] for number in kept})
    assert_same(opened["table"][...], tables[kept[-1] - 1])
    assert store.upkeep.collect(Retention(grace=0)).freed == 0
    registry.delete("net")
    store.upkeep.collect(Retention(grace=0))
    assert pack_bytes(store.persistence.blobs) == 0


@pytest.mark.parametrize("change", ["base = NULL, patch_size = NULL", "base = x'00'"])
def test_gc_does_not_take_the_catalogs_word_that_a_base_is_dead(change, store, registry, registry_path):
    tables = versions_of_rows(2, rows=100)
    save_all(registry, tables)
    registry.delete("net:1")
    alter_catalog(registry_path, f"UPDATE chunks SET {change} WHERE base IS NOT NULL")
    with pytest.raises(CorruptionError, match="is damaged"):
        registry.open("net:2").read()
    with pytest.raises(CorruptionError, match="weightsvc recover"):
        store.upkeep.collect(Retention(grace=0))
    run_recover()
    assert_holds({2: tables[1]})


def test_a_base_that_gc_takes_during_a_push_leaves_the_chunk_plain(store, registry, monkeypatch):
    old, new = versions_of_rows(2, rows=100)
    registry.save({"table": old}, "net")
    real = patching.Patcher._as_patch

    def then_collect(*arguments):
        registry.delete("net")
        assert store.upkeep.collect(Retention(grace=0)).chunks == 1
        return real(*arguments)

    monkeypatch.setattr(patching.Patcher, "_as_patch", then_collect)
    assert_same(registry.save({"table": new}, "net")["table"][...], new)


@pytest.mark.parametrize(
    ("owner", "step"), [(planning, "plan_rewrites"), (repacking, "PackEncoder"), (gc._Collector, "_sweep")]
)
@pytest.mark.parametrize("other", ["push", "gc"])
@pytest.mark.slow
def test_another_push_or_gc_in_the_middle_of_a_rewrite(
    owner, step, other, seven_of_eight_versions, store, registry, monkeypatch
):
    tables = seven_of_eight_versions
    real = getattr(owner, step)

    def interrupted(*arguments):
        monkeypatch.setattr(owner, step, real)
        if other == "gc":
            registry.delete("net:6")
            store.upkeep.collect(Retention(grace=0))
        registry.save({"table": tables[7]}, "net")
        return real(*arguments)

    monkeypatch.setattr(owner, step, interrupted)
    store.upkeep.collect(Retention(keep_last=2, grace=0))
    assert_holds({7: tables[6], 8: tables[7]})
    assert store.upkeep.check().damaged == {}


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(1, 6))])
def test_any_history_keeps_every_version(seed, store, registry, registry_path):
    """Old values come back too, so that the packs come to hold patches that form a cycle."""
    choose, kept, catalogs = random.Random(seed), {}, []
    tables, at = versions_of_rows(12, rows=60, share=0.04, seed=seed), 0
    actions = choose.choices(["save", "delete", "gc", "lose", "rewind"], [10, 6, 3, 1, 1], k=45)
    for action in ["save", *actions]:
        if action == "save":
            at = (at + choose.choice([1, 1, 1, -1, -3])) % len(tables)
            kept[registry.save({"table": tables[at]}, "net").ref.partition(":")[2]] = tables[at]
        elif action == "delete" and len(kept) > 1:
            number = choose.choice(list(kept)[:2])
            del kept[number]
            registry.delete(f"net:{number}")
        elif action == "gc":
            store.upkeep.collect(Retention(grace=0))
        elif action == "lose":
            lose_catalog(registry_path)
        elif action == "rewind":
            (registry_path / "catalog.sqlite").write_bytes(choose.choice(catalogs))
        assert_holds(kept)
        catalogs.append((registry_path / "catalog.sqlite").read_bytes())
    assert store.upkeep.check().damaged == {}
