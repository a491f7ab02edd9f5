"""The blobs are the truth: whatever happens to the catalog, nothing acknowledged is lost."""

import random
import shutil
from typing import NamedTuple

import pytest

import weightsvc
from tests.cli.commands import run_cli
from tests.servers import serve_in_thread
from tests.store.operations import alter_catalog, files_in, run_recover
from tests.values import assert_same, counting, flip_bit
from weightsvc import CorruptionError, WeightsvcError
from weightsvc._registry.backend import Retention
from weightsvc._sources import backend_for
from weightsvc._store import journal
from weightsvc._store.blobs import DirectoryBlobs
from weightsvc._store.upkeep import recover


def weights(*numbers):
    return {f"w{number}": counting(300, start=number) for number in numbers}


def gc(keep_days=None):
    return backend_for().upkeep.collect(Retention(keep_days=keep_days, grace=0))


def observe():
    """Return each model's versions and history, after checking every value."""
    registry, found = weightsvc.connect(), {}
    for model in registry.models():
        found[model] = registry.versions(model), registry.history(model)
        for version in found[model][0]:
            for name, value in registry.open(f"{model}:{version.number}").read().items():
                assert_same(value, weights(int(name[1:]))[name])
    return found


def steps(registry):
    """Make 13 changes of every kind, and pause after each."""
    upkeep = backend_for().upkeep
    yield registry.save(weights(1, 2, 3, 4, 5), "net:prod")
    token, _ = upkeep.create_token("gone", "admin", "*", None)
    yield token
    yield registry.save(weights(1, 6), "net:prod", metadata={"loss": 1}, parents=["net:1"])
    yield registry.draft("other", "d").write("w7", weights(7)["w7"])
    yield registry.draft("other", "d").write("w8", weights(8)["w8"])
    yield registry.draft("other", "d").commit("best")
    yield registry.delete("net:1")
    yield registry.save(weights(9), "net")
    yield registry.delete("net:3")
    yield gc()
    yield upkeep.revoke_token(token.id)
    yield registry.save(weights(2, 10), "other:best")
    yield registry.delete("other:2", force=True)


class Past(NamedTuple):
    """A registry that has been through all the steps."""

    directory: object
    # The bytes of the catalog after each step.
    catalogs: list
    observed: dict


@pytest.fixture(scope="module")
def past(tmp_path_factory):
    directory = tmp_path_factory.mktemp("past")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("WEIGHTSVC_REGISTRY", str(directory))
        catalogs = [(directory / "catalog.sqlite").read_bytes() for _ in steps(weightsvc.connect())]
        return Past(directory, catalogs, observe())


@pytest.fixture
def catalog(past, registry_path):
    """Make a copy of the past the default registry, and return the path of its catalog."""
    shutil.copytree(past.directory, registry_path)
    return registry_path / "catalog.sqlite"


def assert_nothing_is_lost(past):
    gc(keep_days=1)
    assert observe() == past.observed
    assert [version.tags for version in weightsvc.connect().undelete("other")] == [["best"]]
    assert_same(weightsvc.open("other:best")["w10"][...], weights(10)["w10"])
    assert all(token.revoked for token in backend_for().upkeep.list_tokens())
    assert [weightsvc.save(weights(1), model).ref for model in ("net", "other")] == ["net:4", "other:3"]
    found = backend_for().upkeep.check()
    assert (found.damaged, found.unreadable, found.records, found.packs) == ({}, [], [], [])


# The catalog after the first save, in the middle of a draft, before the gc, and before the last deletion.
QUICK_AGES = (0, 4, 8, 11)


@pytest.mark.parametrize(
    "age", [pytest.param(age, marks=() if age in QUICK_AGES else pytest.mark.slow) for age in range(13)]
)
@pytest.mark.parametrize("first", [lambda: gc(keep_days=1), run_recover], ids=["gc", "recover"])
@pytest.mark.slow
def test_with_every_older_catalog(past, catalog, age, first):
    catalog.write_bytes(past.catalogs[age])
    first()
    assert_nothing_is_lost(past)


@pytest.mark.slow
def test_with_a_flipped_bit_gc_stops_or_is_harmless(past, catalog, registry_path, request):
    original, dice, stopped = catalog.read_bytes(), random.Random(0), 0
    # Most of the file is free space.
    used = [at for at, byte in enumerate(original) if byte]
    for _ in range(request.config.getoption("fuzz_rounds") // 8):
        shutil.rmtree(registry_path)
        shutil.copytree(past.directory, registry_path)
        damaged, at = bytearray(original), dice.choice(used)
        damaged[at] ^= 1 << dice.randrange(8)
        catalog.write_bytes(damaged)
        try:
            gc(keep_days=1)
        except WeightsvcError as error:
            stopped += 1
            assert "weightsvc recover" in str(error), at  # noqa: PT017
        run_recover()
        assert_nothing_is_lost(past)
    assert stopped > 10


@pytest.mark.parametrize("remains", [None, b"", b"not a database" * 100], ids=["gone", "empty", "garbage"])
def test_a_lost_catalog(past, catalog, registry_path, remains):
    if remains is None:
        catalog.unlink()
    else:
        catalog.write_bytes(remains)
    assert "weightsvc recover" in run_cli("ls", status=1).stderr
    assert "2 models, 2 versions and 1 tag" in run_cli("recover").stdout
    assert_nothing_is_lost(past)
    with serve_in_thread(registry_path) as server:
        assert server.get("/v1/models").status == 401


@pytest.mark.slow
def test_on_postgres_and_s3(shared_persistence, postgres, monkeypatch):
    for name, value in shared_persistence.items():
        monkeypatch.setenv(name, value)
    for step, _ in enumerate(steps(weightsvc.connect())):
        if step == 2:
            stale = postgres.copy_of(shared_persistence["WEIGHTSVC_DATABASE_URL"])
    expected = observe()
    monkeypatch.setenv("WEIGHTSVC_DATABASE_URL", stale)
    assert observe() == expected
    assert [token.revoked for token in backend_for().upkeep.list_tokens()] == [True]
    monkeypatch.setenv("WEIGHTSVC_DATABASE_URL", postgres.new_database())
    assert run_recover().is_closed
    assert_nothing_is_lost(Past(None, [], expected))


@pytest.mark.parametrize("put", [shutil.move, shutil.copyfile], ids=["mv", "cp"])
def test_a_catalog_that_is_replaced_under_a_server(registry_path, tmp_path, put):
    catalog, upkeep = registry_path / "catalog.sqlite", backend_for().upkeep
    weightsvc.save({"w": 1}, "net:prod")
    (gone, gone_secret), (_, secret) = (upkeep.create_token("", "read", "*", None) for _ in range(2))
    with serve_in_thread(registry_path) as server:

        def ask(token):
            answer = server.get(
                "/v1/models/net/versions/prod/variables/w?format=json", Authorization=f"Bearer {token}"
            )
            return answer.json().get("values", answer.status)

        shutil.copy(catalog, tmp_path / "old")
        assert (ask(secret), ask(gone_secret)) == (1, 1)
        put(shutil.copy(catalog, tmp_path / "same"), catalog)
        weightsvc.save({"w": 2}, "net:prod")
        upkeep.revoke_token(gone.id)
        assert (ask(secret), ask(gone_secret)) == (2, 401)
        put(tmp_path / "old", catalog)
        assert (ask(gone_secret), ask(secret)) == (401, 2)


def test_a_backup_is_a_copy_of_the_blobs_while_pushes_go_on(
    past, catalog, registry_path, tmp_path, monkeypatch
):
    shutil.copytree(registry_path / "journal", tmp_path / "journal")
    weightsvc.save(weights(11), "later")
    shutil.copytree(
        registry_path, tmp_path, ignore=shutil.ignore_patterns("catalog*", "journal"), dirs_exist_ok=True
    )
    monkeypatch.setenv("WEIGHTSVC_REGISTRY", str(tmp_path))
    assert [manifest.variables for manifest in run_recover().strays] == [["w11"]]
    assert_nothing_is_lost(past)
    run_recover(discard=True)
    assert gc().freed > 1200


def test_a_backup_without_a_journal_opens_whole_and_gets_one(past, catalog, registry_path):
    shutil.rmtree(registry_path / "journal")
    assert observe() == past.observed
    assert not (registry_path / "journal").exists()
    gc(keep_days=1)
    catalog.unlink()
    assert run_recover().lost_records == []
    assert_nothing_is_lost(past)


def test_check_tells_a_lost_journal_from_a_backup_that_never_had_one(registry_path, tmp_path):
    weightsvc.save(weights(1), "net")
    shutil.copytree(registry_path, tmp_path / "backup", ignore=shutil.ignore_patterns("journal", "reserve"))
    run_cli("check", "--registry", tmp_path / "backup")
    run_cli("backup", tmp_path / "newer")
    shutil.rmtree(tmp_path / "newer/journal")
    run_cli("check", "--registry", tmp_path / "newer", status=1)
    shutil.rmtree(registry_path / "journal")
    assert "1 damaged or missing record" in run_cli("check", status=1).stdout
    run_cli("recover")
    run_cli("check")


def test_recover_fails_if_the_whole_journal_is_lost_with_the_catalog(registry_path):
    weightsvc.save(weights(1), "net")
    shutil.rmtree(registry_path / "journal")
    (registry_path / "catalog.sqlite").unlink()
    assert "--adopt" in run_cli("recover", status=1).stdout
    assert run_recover(adopt="net").adopted == ["net:1"]
    run_cli("check")


def test_check_finds_that_the_catalog_forgot_which_chunks_a_model_uses(registry_path):
    weightsvc.save(weights(1), "net")
    alter_catalog(registry_path, "DELETE FROM uses")
    assert "it lacks chunks that 'net' uses" in run_cli("check", status=1).stderr
    run_cli("recover")
    run_cli("check")


def test_a_damaged_record_is_healed_from_the_catalog(past, catalog, registry_path):
    flip_bit(registry_path / journal.key_of(3), 100)
    assert "1 damaged or missing record" in run_cli("check", status=1).stdout
    assert run_recover().lost_records == []
    catalog.unlink()
    run_recover()
    assert_nothing_is_lost(past)


def test_a_record_that_is_lost_with_the_catalog_is_named_and_its_version_offered(
    past, catalog, registry_path
):
    (registry_path / journal.key_of(3)).unlink()
    catalog.write_bytes(past.catalogs[0])
    with pytest.raises(CorruptionError, match="weightsvc recover"):
        gc()
    done = run_recover()
    assert (done.lost_records, done.lost) == ([3], {"net:2": "its record is lost"})
    assert [manifest.metadata for manifest in done.strays] == [{"loss": 1}]
    gc()
    assert run_recover(adopt="net").adopted == ["net:4"]
    assert list(weightsvc.open("net:4").read()) == ["w1", "w6"]


def test_the_catalog_of_a_copy_that_went_its_own_way_is_refused(past, catalog, registry_path, tmp_path):
    shutil.copytree(registry_path, tmp_path / "copy")
    weightsvc.connect(tmp_path / "copy").tag("net:2", "theirs")
    weightsvc.connect().tag("net:2", "ours")
    shutil.copy(tmp_path / "copy/catalog.sqlite", catalog)
    with pytest.raises(CorruptionError, match="another history"):
        weightsvc.open("net:theirs")
    run_recover()
    assert weightsvc.connect().versions("net")[0].tags == ["ours", "prod"]


def test_the_tokens_of_another_registrys_catalog_open_nothing(past, catalog, tmp_path):
    backend_for(tmp_path).upkeep.create_token("stranger", "admin", "*", None)
    shutil.copy(tmp_path / "catalog.sqlite", catalog)
    assert run_recover().tokens == 0
    assert_nothing_is_lost(past)


def test_gc_keeps_the_copy_that_healed_though_the_catalog_forgot_it(registry_path):
    weightsvc.save(weights(1), "net")
    [pack] = (registry_path / "packs").iterdir()
    flip_bit(pack, 100)
    weightsvc.save(weights(1), "net")
    alter_catalog(registry_path, "UPDATE chunks SET pack = ?", f"packs/{pack.name}")
    done = gc()
    assert (done.damaged, done.freed) == (["net:1", "net:2"], 0)
    run_recover()
    gc()
    assert (list(observe()), pack.exists()) == (["net"], False)


def test_a_lost_pack_is_named_after_recover_and_healed(registry_path):
    weightsvc.save(weights(1), "net")
    shutil.rmtree(registry_path / "packs")
    assert "Could not bring back net:1: it lacks 1 of its 1 chunks" in run_cli("recover", status=1).stdout
    gc()
    assert backend_for().upkeep.check().damaged == {"net:1": ["w1"]}
    weightsvc.save(weights(1), "net")
    assert len(observe()["net"][0]) == 2


def test_a_write_that_lands_late_takes_its_place(monkeypatch):
    registry, create, late = weightsvc.connect(), DirectoryBlobs.create, []
    registry.save(weights(1), "net")

    def timing_out(blobs, key, data):
        # The first write fails, but lands just before the second, which is for the same record.
        if not late:
            late.append(data)
            raise weightsvc.UnavailableError("timed out")
        create(blobs, key, late[0] if len(late) == 1 else data)
        late.append(None)

    monkeypatch.setattr(DirectoryBlobs, "create", timing_out)
    with pytest.raises(weightsvc.UnavailableError):
        registry.save(weights(2), "net")
    assert registry.save(weights(3), "net").ref == "net:3"
    assert [list(registry.open(f"net:{number}")) for number in (2, 3)] == [["w2"], ["w3"]]


def test_few_blobs_hold_a_long_journal(registry_path, monkeypatch):
    monkeypatch.setattr(journal, "RECORDS_PER_SUMMARY", 20)
    registry = weightsvc.connect()
    registry.save(weights(1), "net")
    for number in range(40):
        registry.tag("net:1", f"t{number}")
    expected = observe()
    for number in {*range(1, 40)} - {20}:
        (registry_path / journal.key_of(number)).unlink()
    (registry_path / "catalog.sqlite").unlink()
    assert (run_recover().lost_records, observe()) == ([], expected)


def record_with(registry_path, text):
    """Return the path of the first blob of the journal that contains `text`."""
    return min(path for path in (registry_path / "journal").iterdir() if text in path.read_bytes())


@pytest.mark.parametrize("is_healed", [False, True], ids=["lost", "healed"])
def test_an_older_catalog_does_not_take_a_gap_for_the_journals_end(past, catalog, registry_path, is_healed):
    (registry_path / journal.key_of(2)).unlink()
    if not is_healed:
        catalog.unlink()
    run_recover()
    catalog.write_bytes(past.catalogs[0])
    assert weightsvc.save(weights(1), "net").ref == "net:4"


def test_a_catalog_that_is_ahead_is_read_and_recover_leaves_no_gap(past, catalog, registry_path):
    for path in sorted((registry_path / "journal").iterdir())[1:]:
        path.unlink()
    assert observe() == past.observed
    with pytest.raises(CorruptionError, match=r"lacks its last records.*weightsvc recover"):
        weightsvc.save(weights(1), "net")
    assert run_recover().lost_records == []
    catalog.write_bytes(past.catalogs[0])
    assert_nothing_is_lost(past)


def test_a_lost_record_may_have_closed_the_registry_or_revoked_a_token(past, catalog, registry_path):
    record_with(registry_path, b'"revoked"').unlink()
    catalog.write_bytes(past.catalogs[1])
    assert "every token is revoked" in run_cli("recover").stderr
    assert [token.revoked for token in backend_for().upkeep.list_tokens()] == [True]


def test_a_lost_record_closes_an_older_catalog(past, catalog, registry_path):
    for text in (b'"closed"', b'"revoked"'):
        record_with(registry_path, text).unlink()
    catalog.write_bytes(past.catalogs[0])
    assert run_recover().is_closed


def test_a_record_of_another_history_counts_as_lost(registry_path, tmp_path):
    weightsvc.save(weights(1), "net")
    shutil.copytree(registry_path, tmp_path / "copy")
    weightsvc.connect(tmp_path / "copy").tag("net:1", "theirs")
    for number in (2, 3):
        weightsvc.save(weights(number), "net")
    shutil.copy(tmp_path / "copy" / journal.key_of(2), registry_path / "journal")
    (registry_path / "catalog.sqlite").unlink()
    assert run_recover().lost_records == [2]


@pytest.mark.parametrize("loses_catalog", [False, True])
def test_an_unreadable_manifest_keeps_its_chunks_through_recover(registry_path, loses_catalog):
    weightsvc.save(weights(1), "net")
    [manifest] = (registry_path / "manifests").iterdir()
    flip_bit(manifest, 20)
    if loses_catalog:
        (registry_path / "catalog.sqlite").unlink()
    assert run_recover().lost == {"net:1": "its manifest is missing or damaged"}
    gc()
    flip_bit(manifest, 20)
    run_recover()
    assert list(observe()) == ["net"]
    flip_bit(manifest, 20)
    run_recover()
    weightsvc.connect().delete("net")
    gc()
    assert not list((registry_path / "packs").iterdir())


def test_a_push_under_another_name_heals_a_manifest_that_recover_could_not_read(registry_path):
    weightsvc.save(weights(1), "net")
    flip_bit(next((registry_path / "manifests").iterdir()), 20)
    assert list(run_recover().lost) == ["net:1"]
    weightsvc.connect().delete(weightsvc.save(weights(1), "other").ref)
    run_cli("check")
    assert (gc().purged, list(observe())) == (["other:1"], ["net"])


def test_a_push_heals_the_manifest_of_a_deleted_version(registry_path):
    weightsvc.save(weights(1), "net")
    flip_bit(next((registry_path / "manifests").iterdir()), 20)
    weightsvc.connect().delete("net")
    weightsvc.save(weights(1), "other")
    weightsvc.connect().undelete("net")
    assert list(observe()) == ["net", "other"]


def test_check_sees_a_record_that_the_catalog_of_remote_storage_has_yet_to_commit(registry_path, monkeypatch):
    monkeypatch.setattr(DirectoryBlobs, "is_local", False)
    weightsvc.save(weights(1), "net")
    store, catalog = backend_for(), registry_path / "catalog.sqlite"
    before = catalog.read_bytes()
    store.list_models()
    weightsvc.connect().tag("net:1", "prod")
    catalog.write_bytes(before)
    assert store.upkeep.check().records == []


def test_check_sees_that_the_catalog_has_forgotten_to_be_closed(past, catalog, registry_path):
    catalog.unlink()
    run_recover()
    alter_catalog(registry_path, "UPDATE registry SET closed = 0")
    with pytest.raises(CorruptionError, match="weightsvc recover"):
        backend_for().upkeep.check()


@pytest.mark.parametrize("words", [b"REFERENCES uploads (", b"metadata TEXT", b"CREATE UNIQUE INDEX tokens"])
def test_damage_to_the_catalogs_schema_is_found(past, catalog, words):
    catalog.write_bytes(catalog.read_bytes().replace(words, words[:-2] + b"0" + words[-1:]))
    with pytest.raises(CorruptionError, match="weightsvc recover"):
        gc()
    assert run_recover().set_aside
    assert_nothing_is_lost(past)


@pytest.mark.parametrize("change", ["metadata = '{'", "created = 1 << 62", "created = 'x'"])
def test_a_garbled_row_names_recover(past, catalog, registry_path, change):
    alter_catalog(registry_path, f"UPDATE versions_2 SET {change}")
    assert "weightsvc recover" in run_cli("ls", "net", status=1).stderr


def test_a_stale_catalog_does_not_write_into_the_place_of_a_lost_record(past, catalog, registry_path):
    catalog.write_bytes(past.catalogs[1])
    lost = registry_path / journal.key_of(3)
    lost.unlink()
    with pytest.raises(CorruptionError, match="weightsvc recover"):
        weightsvc.save(weights(1), "net")
    assert not lost.exists()


def test_a_backup_without_a_journal_after_a_record_was_lost(past, catalog, registry_path):
    (registry_path / journal.key_of(3)).unlink()
    catalog.unlink()
    run_recover()
    shutil.rmtree(registry_path / "journal")
    assert weightsvc.save(weights(1), "net").ref == "net:4"
    catalog.unlink()
    assert (run_recover().lost_records, list(weightsvc.open("net:4").read())) == ([], ["w1"])


@pytest.mark.parametrize(
    "change",
    [
        pytest.param("UPDATE versions_2 SET author = 'somebody else'", marks=pytest.mark.slow),
        pytest.param("UPDATE deleted SET size = size + 1", marks=pytest.mark.slow),
        "UPDATE history SET previous = 2 WHERE previous = 1",
        pytest.param("UPDATE records SET request = 'another'", marks=pytest.mark.slow),
        "UPDATE chunks SET offset = 'x'",
        pytest.param("UPDATE tokens_2 SET expires = 'x'", marks=pytest.mark.slow),
    ],
)
def test_check_finds_any_wrong_row_and_recover_mends_it(past, catalog, registry_path, change):
    alter_catalog(registry_path, change)
    with pytest.raises(CorruptionError, match="weightsvc recover"):
        backend_for().upkeep.check()
    assert run_recover().lost == {}
    backend_for().upkeep.check()
    assert observe() == past.observed


def test_recover_changes_no_blob_of_a_whole_registry(past, catalog, registry_path):
    catalog.unlink()
    before = files_in(registry_path)
    for options in ({}, {"adopt": "found"}, {"discard": True}):
        assert run_recover(**options).lost == {}
    catalog.unlink()
    assert files_in(registry_path) == before


def test_recover_does_not_take_a_bug_for_damage(past, catalog, registry_path, monkeypatch):
    monkeypatch.setattr(recover, "rebuild", lambda: None)
    with pytest.raises(TypeError):
        run_recover()
    assert list(registry_path.glob("catalog*")) == [catalog]


@pytest.mark.parametrize("how", ["flipped", "gone", "flipped in the summary"])
def test_check_reads_also_the_blobs_that_a_summary_repeats(registry_path, monkeypatch, how):
    monkeypatch.setattr(journal, "RECORDS_PER_SUMMARY", 3)
    weightsvc.save(weights(1), "net")
    for tag in ("a", "b"):
        weightsvc.connect().tag("net:1", tag)
    number = 3 if how == "flipped in the summary" else 2
    path = registry_path / journal.key_of(number)
    if how == "gone":
        path.unlink()
    else:
        flip_bit(path, path.stat().st_size - 10)
    assert backend_for().upkeep.check().records == [number]
    assert run_recover().lost_records == []
    assert backend_for().upkeep.check().records == []


def merge(copy, registry_path, *ignored):
    """Copy one registry over another, as `cp -r` would."""
    shutil.copytree(copy, registry_path, ignore=shutil.ignore_patterns(*ignored), dirs_exist_ok=True)


@pytest.fixture
def copy(registry_path, tmp_path):
    """Return a copy of the registry that has made its own net:2."""
    weightsvc.save(weights(1), "net")
    shutil.copytree(registry_path, tmp_path / "copy")
    weightsvc.connect(tmp_path / "copy").save(weights(20), "net")
    return tmp_path / "copy"


def assert_the_copys_version_is_named_spared_and_adopted():
    assert "bring back net:2: two copies of the registry were merged" in run_cli("recover", status=1).stdout
    assert gc().strays == 1
    done = run_recover(adopt="found")
    assert (done.adopted, done.lost) == (["found:1"], {})
    assert gc().strays == 0
    assert list(weightsvc.open("found:1").read()) == ["w20"]
    assert "All is intact" in run_cli("check").stdout


def test_a_version_that_loses_its_number_in_a_merge_stays(copy, registry_path):
    weightsvc.connect().tag("net:1", "prod")
    weightsvc.save(weights(2), "net")
    merge(copy, registry_path)
    assert_the_copys_version_is_named_spared_and_adopted()
    assert list(weightsvc.open("net:2").read()) == ["w2"]


@pytest.mark.slow
def test_a_version_that_the_other_history_purges_in_a_merge_stays(copy, registry_path):
    weightsvc.save(weights(2), "net")
    weightsvc.connect().delete("net:2")
    gc()
    merge(copy, registry_path)
    assert_the_copys_version_is_named_spared_and_adopted()


@pytest.mark.slow
def test_check_finds_a_record_of_another_history_and_the_catalog_mends_it(copy, registry_path):
    for number in (2, 3):
        weightsvc.save(weights(number), "net")
    expected = observe()
    merge(copy, registry_path, "catalog*")
    assert backend_for().upkeep.check().records == [2]
    assert_the_copys_version_is_named_spared_and_adopted()
    (registry_path / "catalog.sqlite").unlink()
    assert run_recover().lost_records == []
    assert observe()["net"] == expected["net"]


@pytest.mark.slow
def test_a_discarded_version_of_another_history_is_freed(copy, registry_path):
    weightsvc.connect().tag("net:1", "prod")
    weightsvc.save(weights(2), "net")
    merge(copy, registry_path)
    assert run_recover(discard=True).lost == {}
    assert gc().strays == 0
    assert len(list((registry_path / "packs").iterdir())) == 2
