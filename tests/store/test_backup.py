"""`weightsvc backup`: what it copies, what it refuses, and what it does about damage, gc and kills."""

import json
import os
import shutil
import stat
import subprocess
import sys
import tracemalloc
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pytest

import weightsvc
from tests.cli.commands import run_cli
from tests.frozen import format_1, format_2
from tests.frozen.stores import unpack
from tests.registry.tables import save_all, versions_of_rows
from tests.servers import serve_in_thread
from tests.store.operations import files_in
from tests.values import assert_same, counting
from weightsvc._base.errors import DiskFullError
from weightsvc._cli.common import time_text
from weightsvc._registry import push
from weightsvc._sources import backend_for
from weightsvc._store.blobs import DirectoryBlobs
from weightsvc._store.catalog.database import now
from weightsvc._store.upkeep import backup as backup_module
from weightsvc._store.upkeep import destination
from weightsvc._store.upkeep.backup import back_up


@pytest.fixture
def copy(tmp_path):
    return tmp_path / "copy"


def weights(*numbers):
    return {f"w{number}": np.random.default_rng(number).random(2500) for number in numbers}


def run_backup(place, *options, status=0):
    return json.loads(run_cli("backup", place, "--json", *options, status=status).stdout)


def contents(location=None):
    """Return what a reader sees of a registry: its versions with their tags and values, and its history."""
    registry = weightsvc.connect(location)
    found = {}
    for model in registry.models():
        found[model] = registry.versions(model), registry.history(model)
        for version in registry.versions(model):
            values = registry.open(f"{model}:{version.number}").read()
            found[model, version.number] = {
                name: np.asarray(value).tolist() for name, value in values.items()
            }
    return found


def assert_mirrors(copy):
    assert contents(copy) == contents()
    run_cli("check", "--registry", copy)


def assert_has(location, ref, number):
    name = f"w{number}"
    assert_same(weightsvc.connect(location).open(ref)[name][...], weights(number)[name])


def blobs_in(root, folder="packs"):
    return {path.name: data for path, data in files_in(root / folder).items()}


def pack_with(root, number):
    [path] = [
        path
        for path, data in files_in(root / "packs").items()
        if weights(number)[f"w{number}"].tobytes() in data
    ]
    return path


def flip(path, offset):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)


def damage(root, number):
    """Flip a bit in the stored values of one of the `weights`."""
    path = pack_with(root, number)
    flip(path, path.read_bytes().index(weights(number)[f"w{number}"].tobytes()) + 100)


def free_now(ref):
    weightsvc.connect().delete(ref, force=True)
    run_cli("gc", "--grace", 0)


def test_a_backup_opens_with_its_history_and_copies_only_what_is_new(registry_path, copy):
    registry = weightsvc.connect()
    save_all(registry, versions_of_rows(3, rows=100, share=0.05))
    registry.tag("net:1", "prod")
    registry.tag("net:3", "prod")
    registry.delete("net:2")
    registry.draft("net", "open").write("w", counting(10))
    before = files_in(registry_path)
    assert "Backed up 2 versions" in run_cli("backup", copy).stdout
    assert files_in(registry_path) == before
    assert blobs_in(copy) == blobs_in(registry_path)
    assert_mirrors(copy)

    # Reading, checking and recovering leave it a backup.
    run_cli("recover", "--registry", copy)
    assert run_backup(copy)["copied"] == 0
    registry.save(weights(1), "other")
    registry.tag("other:1", "prod")
    assert 20_000 < run_backup(copy)["copied"] < 22_000
    assert_mirrors(copy)
    assert [version.number for version in weightsvc.connect(copy).undelete("net:2")] == [2]
    assert weightsvc.connect(copy).rollback("net", "prod").number == 1


@pytest.mark.slow
def test_a_closed_registry_stays_closed_and_no_other_user_may_read_its_backup(copy):
    weightsvc.save(weights(1), "net")
    _, secret = backend_for().upkeep.create_token("reader", "read", "*", None)
    copy.mkdir(0o775)
    umask = os.umask(0o002)
    try:
        run_backup(copy)
        weightsvc.save(weights(2), "net")
        run_backup(copy)
    finally:
        assert os.umask(umask) == 0o002
    assert [path for path in (copy, *copy.rglob("*")) if stat.S_IMODE(path.stat().st_mode) & 0o077] == []
    with serve_in_thread(copy) as server:
        assert server.get("/v1/models").status == 401
        with pytest.raises(weightsvc.AccessError):
            weightsvc.connect(server.url, token=secret).models()


def test_a_destination_with_a_history_of_its_own_is_refused(registry_path, tmp_path):
    weightsvc.save(weights(1), "net")
    weightsvc.connect(tmp_path / "other").save(weights(1), "net")
    for name in ("diverged", "newer"):
        run_backup(tmp_path / name)
    weightsvc.connect(tmp_path / "diverged").save(weights(2), "net")
    weightsvc.save(weights(3), "net")
    run_backup(tmp_path / "newer")
    weightsvc.connect(tmp_path / "newer").tag("net:1", "prod")
    (tmp_path / "full").mkdir()
    (tmp_path / "full/notes.txt").touch()
    (tmp_path / "link").symlink_to(registry_path)
    before = files_in(tmp_path), files_in(registry_path)
    for place, reason in {
        tmp_path / "other": "holds another registry",
        tmp_path / "diverged": "from record 2 on, it differs",
        tmp_path / "newer": "it is at record 3",
        tmp_path / "full": "is not empty",
        tmp_path / "full/notes.txt": "is a file",
        registry_path: "is the registry itself",
        tmp_path / "link/inner": "lies inside it",
        "http://127.0.0.1:1": "to a directory or to s3://",
        "": "to a directory or to s3://",
    }.items():
        assert reason in run_cli("backup", place, status=1).stderr
    assert (
        "is a server"
        in run_cli("backup", tmp_path / "new", "--registry", "http://127.0.0.1:1", status=1).stderr
    )
    assert (
        "No registry" in run_cli("backup", tmp_path / "new", "--registry", tmp_path / "no", status=1).stderr
    )
    assert (files_in(tmp_path), files_in(registry_path)) == before
    assert not (tmp_path / "new").exists()


def test_a_damaged_version_is_named_and_does_not_hold_up_the_others(registry_path, copy):
    weightsvc.save(weights(1), "net:prod")
    run_backup(copy)
    weightsvc.save(weights(2, 3), "net:prod")
    damage(registry_path, 2)
    for number in (4, 5):
        weightsvc.save(weights(number), f"other{number}")
        assert "no whole copy of net:2, so" in run_cli("backup", copy, status=1).stderr
        assert_has(copy, f"other{number}:1", number)
    assert_has(copy, "net:2", 3)
    with pytest.raises(weightsvc.CorruptionError):
        weightsvc.connect(copy).open("net:2").read()
    weightsvc.save(weights(2), "healer")
    run_backup(copy)
    assert_mirrors(copy)


@pytest.mark.slow
def test_a_first_backup_saves_what_a_damaged_registry_still_has(registry_path, copy):
    weightsvc.save(weights(1, 2), "net")
    weightsvc.save(weights(2), "net")
    damage(registry_path, 1)
    assert run_backup(copy, status=1)["incomplete"] == ["net:1"]
    assert_has(copy, "net:2", 2)
    weightsvc.connect().delete("net:1")
    assert run_backup(copy)["deleted"] == ["net:1"]


@pytest.mark.slow
def test_a_pack_that_gc_wrote_badly_does_not_replace_the_good_one(registry_path, copy, tmp_path):
    weightsvc.save(weights(1, 2, 3), "net")
    weightsvc.save(weights(1), "net")
    run_backup(copy)
    free_now("net:1")
    damage(registry_path, 1)
    for _ in range(2):
        report = run_backup(copy, "--grace", 0, status=1)
        assert (report["damaged"], report["incomplete"]) == (["net:2"], [])
    for place in (tmp_path / "restored", registry_path):
        run_backup(place, "--registry", copy, "--grace", 0)
        run_cli("gc", "--grace", 0, "--registry", place)
        assert_has(place, "net:2", 1)
    run_backup(copy, "--grace", 0)
    assert_has(copy, "net:2", 1)
    run_cli("recover")
    run_backup(copy, "--grace", 0)
    assert_mirrors(copy)


@pytest.mark.slow
def test_a_version_that_no_backup_has_does_not_keep_the_others_from_being_put_back(registry_path, copy):
    weightsvc.save(weights(1), "net")
    run_backup(copy)
    weightsvc.save(weights(2), "net")
    shutil.rmtree(registry_path / "packs")
    assert run_backup(copy, status=1)["incomplete"] == ["net:2"]
    run_backup(registry_path, "--registry", copy, status=1)
    assert_has(registry_path, "net:1", 1)


@pytest.mark.slow
@pytest.mark.parametrize("lost", ["pack's end", "manifest", "value"])
def test_what_the_source_has_lost_stays_in_the_backup_and_can_be_put_back(registry_path, copy, lost):
    weightsvc.save(weights(1), "net")
    run_backup(copy)
    if lost == "manifest":
        flip(next((registry_path / "manifests").iterdir()), 20)
    elif lost == "value":
        damage(registry_path, 1)
        run_cli("check", status=1)
    else:
        os.truncate(pack_with(registry_path, 1), 1000)
    weightsvc.save(weights(2), "other")
    report = run_backup(copy, status=1)
    assert (report["damaged"], report["incomplete"]) == (["net:1"], [])
    assert len(run_backup(registry_path, "--registry", copy)["mended"]) == 1
    assert_mirrors(copy)
    run_cli("check")


@pytest.mark.slow
def test_a_damaged_index_in_the_source_is_named_and_not_copied(registry_path, copy):
    weightsvc.save(weights(1, 2), "net")
    flip(pack_with(registry_path, 1), -40)
    assert run_backup(copy, status=1)["damaged"] == ["net:1"]
    assert_mirrors(copy)


@pytest.mark.slow
def test_damage_in_the_backup_is_found_and_mended(registry_path, copy):
    for numbers in ((1, 2), (3,), (4,), (5,)):
        weightsvc.save(weights(*numbers), "net")
    run_backup(copy)
    good = blobs_in(copy)
    damage(copy, 1)
    damage(registry_path, 2)
    os.truncate(pack_with(copy, 3), 5000)
    flip(pack_with(copy, 4), -40)
    pack_with(copy, 5).unlink()
    for path in (*copy.glob("manifests/*"), *copy.glob("journal/*"), copy / "backups/notes"):
        flip(path, 80)
    for name in ("weightsvc.json", "catalog.sqlite"):
        flip(copy / name, 0)
    assert run_backup(copy, status=1)["damaged"] == ["net:1"]
    assert blobs_in(copy) == good
    run_backup(registry_path, "--registry", copy)
    (copy / "catalog.sqlite").unlink()
    assert_mirrors(copy)


@pytest.mark.slow
def test_each_run_reads_another_share_of_the_old_packs(copy, monkeypatch):
    monkeypatch.setattr(backup_module, "_MIN_REREAD_BYTES", 0)
    for number in range(3):
        weightsvc.save(weights(number), "net")
    run_backup(copy)
    for number in range(3):
        damage(copy, number)
    assert [len(run_backup(copy)["mended"]) for _ in range(3)] == [1, 1, 1]
    for number in range(3):
        damage(copy, number)
    run_cli("check", "--registry", copy, status=1)
    assert len(run_backup(copy)["mended"]) == 3
    assert_mirrors(copy)


def test_what_the_source_has_freed_waits_in_the_backup(registry_path, copy, tmp_path, monkeypatch):
    weightsvc.save(weights(1), "net")
    weightsvc.save(weights(2), "net")
    run_backup(copy)
    last = contents()
    later = now() + 3600 * 10**6
    monkeypatch.setattr("weightsvc._store.persistence.now", lambda: later)
    free_now("net:1")
    waiting = run_backup(copy)["waiting"]
    assert waiting > 20_000
    assert_mirrors(copy)

    before = ("--registry", copy, "--before", time_text(datetime.fromtimestamp(later / 1e6, UTC)) + ":00")
    run_backup(tmp_path / "earlier", *before)
    assert contents(tmp_path / "earlier") == last
    run_cli("check", "--registry", tmp_path / "earlier")
    assert "it is at record" in run_cli("backup", registry_path, *before, status=1).stderr
    too_early = run_cli("backup", tmp_path / "no", "--before", "2001-01-01", status=1)
    assert "Give a later time" in too_early.stderr
    assert not (tmp_path / "no").exists()

    for days, freed in ((6.9, 0), (7.1, waiting)):
        monkeypatch.setattr(destination, "now", lambda days=days: later + int(days * 86400e6))
        assert run_backup(copy)["freed"] == freed
    assert blobs_in(copy) == blobs_in(registry_path)
    assert_mirrors(copy)
    assert "no longer has net:1" in run_cli("backup", tmp_path / "late", *before, status=1).stderr


@pytest.mark.slow
def test_a_full_backup_disk_is_freed_before_the_copy(copy, monkeypatch):
    weightsvc.save(weights(1), "net")
    run_backup(copy)
    free_now("net:1")
    run_backup(copy)
    weightsvc.save(weights(2), "net")
    put = DirectoryBlobs.put

    def put_if_there_is_room(blobs, key, pieces):
        if key.startswith("packs") and blobs.sizes("packs"):
            raise DiskFullError("No space left.")
        put(blobs, key, pieces)

    monkeypatch.setattr(DirectoryBlobs, "put", put_if_there_is_room)
    run_cli("backup", copy, status=1)
    assert run_backup(copy, "--grace", 0)["freed"] > 20_000
    assert_mirrors(copy)


@pytest.mark.slow
def test_a_backup_keeps_a_record_that_the_source_has_lost_and_a_new_one_keeps_the_stray(
    registry_path, copy, tmp_path
):
    for number in range(3):
        weightsvc.save(weights(number), "net")
    run_backup(copy)
    last = contents(copy)
    for name in ("catalog.sqlite", "journal/000000000002"):
        (registry_path / name).unlink()
    run_cli("recover", status=1)
    assert "from record 2 on, it differs" in run_cli("backup", copy, status=1).stderr
    assert contents(copy) == last
    for _ in range(2):
        assert run_backup(tmp_path / "new")["mended"] == []
    assert_mirrors(tmp_path / "new")
    run_cli("recover", "--adopt", "found", "--registry", tmp_path / "new")
    assert_has(tmp_path / "new", "found:1", 1)


@pytest.mark.slow
def test_it_continues_a_copy_that_was_made_with_cp(registry_path, copy):
    weightsvc.save(weights(1), "net")
    shutil.copytree(registry_path, copy, ignore=shutil.ignore_patterns("catalog.sqlite", "reserve"))
    damage(copy, 1)
    weightsvc.save(weights(2), "net")
    assert len(run_backup(copy)["mended"]) == 1
    assert_mirrors(copy)


@pytest.mark.parametrize("rival", ["gc", pytest.param("gc and a backup", marks=pytest.mark.slow)])
def test_pushes_and_gc_may_run_during_the_copy(registry_path, copy, rival):
    weightsvc.save(weights(0), "net")
    run_backup(copy)
    weightsvc.save(weights(1, 2, 3), "net")
    weightsvc.save(weights(1), "net:prod")
    seen = []

    def interfere(done, total):
        if not seen:
            weightsvc.save(weights(4), "net")
            free_now("net:2")
            if rival != "gc":
                run_backup(copy, "--grace", 0)
        seen.append((done, total))

    report = back_up(backend_for().persistence, str(copy), 0, interfere)
    assert (report.damaged, report.incomplete, report.versions) == ([], [], 3)
    assert seen[-1][0] == seen[-1][1] > 0
    assert blobs_in(copy) == blobs_in(registry_path)
    assert_mirrors(copy)


@pytest.mark.slow
def test_a_newer_pack_that_another_backup_brings_is_not_taken_for_one_that_the_source_has_lost(
    copy, monkeypatch
):
    weightsvc.save(weights(1), "net")
    sizes = DirectoryBlobs.sizes

    def overtake_and_list(blobs, folder):
        if (blobs.label, folder) == (str(copy), "packs"):
            monkeypatch.setattr(DirectoryBlobs, "sizes", sizes)
            weightsvc.save(weights(2), "net")
            run_backup(copy)
        return sizes(blobs, folder)

    monkeypatch.setattr(DirectoryBlobs, "sizes", overtake_and_list)
    assert run_backup(copy)["versions"] == 2
    assert_mirrors(copy)


@pytest.mark.slow
def test_a_storage_that_changes_what_it_is_given_is_noticed(copy, monkeypatch):
    weightsvc.save(weights(1), "net")
    put = DirectoryBlobs.put

    def put_badly(blobs, key, pieces):
        put(blobs, key, pieces)
        flip(Path(blobs.label, key), 100)

    with monkeypatch.context() as patch:
        patch.setattr(DirectoryBlobs, "put", put_badly)
        assert "does not read back" in run_cli("backup", copy, status=1).stderr
    assert len(run_backup(copy)["mended"]) == 1
    assert_mirrors(copy)


@pytest.mark.slow
def test_a_large_pack_is_not_held_in_memory(copy, monkeypatch):
    monkeypatch.setattr(push, "_BATCH_BYTES", 1 << 30)
    weightsvc.save({"w": counting(16_000_000)}, "net")
    tracemalloc.start()
    try:
        assert run_backup(copy)["copied"] > 64_000_000
        assert tracemalloc.get_traced_memory()[1] < 24_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.slow
@pytest.mark.parametrize("frozen", [format_1, format_2])
def test_a_store_of_each_release_is_copied_as_it_is(registry_path, copy, frozen):
    unpack(frozen, registry_path)
    before = files_in(registry_path)
    run_backup(copy)
    assert run_backup(copy)["copied"] == 0
    assert files_in(registry_path) == before
    ours, theirs = contents(copy), contents()
    assert ours.keys() == theirs.keys()
    for model in weightsvc.connect().models():
        assert ours[model][0] == theirs[model][0]
    run_cli("check", "--registry", copy)
    weightsvc.save(weights(1), "net")
    if frozen is format_1:
        assert "a copy of a registry of format 1" in run_cli("backup", copy, status=1).stderr
    else:
        run_backup(copy)
        run_cli("check", "--registry", copy)


@pytest.mark.slow
def test_between_s3_and_a_directory(shared_persistence, s3, copy, tmp_path, monkeypatch):
    for name, value in shared_persistence.items():
        monkeypatch.setenv(name, value)
    bucket = s3.new_storage()
    for numbers in ((1, 2, 3), (1,)):
        weightsvc.save(weights(*numbers), "net:prod")
        run_backup(bucket)
    free_now("net:1")
    assert run_backup(bucket, "--grace", 0)["freed"] > 60_000
    run_backup(copy)
    assert_mirrors(copy)
    inside = shared_persistence["WEIGHTSVC_STORAGE_URL"] + "/inner"
    assert "lies inside it" in run_cli("backup", inside, status=1).stderr
    assert "is not empty" in run_cli("backup", "s3://weights", status=1).stderr
    assert "correct DESTINATION" in run_cli("backup", "s3://absent/copy", status=1).stderr

    # The backup on S3 opens with any empty catalog, and is restored by a backup.
    expected = contents()
    monkeypatch.delenv("WEIGHTSVC_DATABASE_URL")
    monkeypatch.setenv("WEIGHTSVC_STORAGE_URL", bucket)
    assert contents() == expected
    run_cli("check")
    assert "WEIGHTSVC_STORAGE_URL" in run_cli("ls", "--registry", bucket, status=1).stderr
    run_backup(tmp_path / "restored")
    assert_mirrors(tmp_path / "restored")

    # Once it has a record of its own, it has a catalog too, which a second one must not join unasked.
    weightsvc.save(weights(4), "net")
    monkeypatch.setenv("WEIGHTSVC_REGISTRY", str(tmp_path / "second"))
    assert "recover" in run_cli("check", status=1).stderr


@pytest.mark.slow
def test_a_backup_that_is_killed_at_any_step_leaves_the_last_one_or_the_new_one(tmp_path):
    command = [sys.executable, "-m", "tests.store.killed_backups", str(tmp_path)]
    steps = subprocess.run(command, check=True, stdout=subprocess.PIPE, cwd=Path(__file__).parents[2]).stdout
    assert int(steps) > 20
