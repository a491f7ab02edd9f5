"""Servers that share PostgreSQL and S3."""

import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

import weightsvc
from tests.api.problems import assert_problem
from tests.cli.commands import run_cli
from tests.relay import Relay
from tests.servers import serve_in_process, serve_in_thread
from tests.services import eventually, program
from tests.values import assert_same, counting
from weightsvc import CorruptionError, FormatError, UnavailableError
from weightsvc._store.s3 import S3Blobs

TABLE = counting(24, 20_000)


@pytest.mark.slow
def test_two_replicas_share_a_draft_numbers_and_a_tag_while_one_is_killed(shared_persistence, tmp_path):
    with (
        serve_in_process(tmp_path / "a", **shared_persistence) as doomed,
        serve_in_process(tmp_path / "b", **shared_persistence) as survivor,
        Relay(doomed.port, survivor.port) as balancer,
        ThreadPoolExecutor(8) as pool,
    ):
        urls = [balancer.url, survivor.url]
        weightsvc.save({"w": -1}, f"{doomed.url}/net:prod")
        weightsvc.save({"w": -2}, f"{survivor.url}/net")

        def swap(server):
            options = {
                "json": {"version": 2},
                "headers": {"If-Match": '"1"', "Content-Type": "application/json"},
            }
            return server.request("PUT", "/v1/models/net/tags/prod", **options).status

        assert sorted(pool.map(swap, [doomed, survivor] * 4)) == [200] + [412] * 7

        def work(row):
            registry = weightsvc.connect(urls[row % 2])
            registry.draft("ranker", "step-1").write("table", TABLE[row : row + 1], (row, 0), TABLE.shape)
            if row == 10:
                doomed.process.kill()
            return registry.save({"w": TABLE[row]}, "net:best").ref.rpartition(":")[2]

        numbers = list(pool.map(work, range(len(TABLE))))
        registry = weightsvc.connect(survivor.url)
        assert (
            sorted(map(int, numbers))
            == [version.number for version in registry.versions("net")[2:]]
            == list(range(3, 27))
        )
        assert registry.open("net:best").ref.endswith(":26")
        for row, number in enumerate(numbers):
            assert_same(registry.open(f"net:{number}")["w"][...], TABLE[row])
        assert_same(registry.draft("ranker", "step-1").commit()["table"][...], TABLE)
        assert doomed.process.poll() == -9
    assert list(tmp_path.iterdir()) == []


@pytest.mark.usefixtures("quick_retries")
@pytest.mark.parametrize("lost", ["database", "storage"])
@pytest.mark.slow
def test_an_outage_is_reported_harms_nothing_and_passes(lost, shared_persistence, postgres, s3, tmp_path):
    with Relay(postgres.port) as database, Relay(s3.port) as storage:
        url = shared_persistence["WEIGHTSVC_DATABASE_URL"].replace(f":{postgres.port}/", f":{database.port}/")
        with serve_in_thread(
            tmp_path, **{**shared_persistence, **s3.environment(storage.port), "WEIGHTSVC_DATABASE_URL": url}
        ) as server:
            version = weightsvc.save({"w": TABLE}, f"{server.url}/net:prod")
            with (database if lost == "database" else storage).cut_off():
                assert_problem(ready := server.get("/readyz"), 503, "unavailable")
                assert b"db-password" not in ready.data
                assert server.get("/healthz").status == 200
                for attempt in (
                    version.read,
                    lambda: weightsvc.save({"w": TABLE + 1}, f"{server.url}/net:prod"),
                ):
                    with pytest.raises(UnavailableError):
                        attempt()
            eventually(lambda: weightsvc.save({"w": TABLE}, f"{server.url}/net"), UnavailableError)
            history = [(v.tags, v.new_size) for v in weightsvc.connect(server.url).versions("net")]
            assert history == [(["prod"], TABLE.nbytes), ([], 0)]


@pytest.mark.slow
def test_the_verbs_reach_postgres_and_s3_without_a_server_and_copy_between_registries(
    shared_persistence, server, monkeypatch
):
    original = weightsvc.save({"w": TABLE}, f"{server.url}/to-copy", metadata={"loss": 1})
    for name, value in shared_persistence.items():
        monkeypatch.setenv(name, value)
    run_cli("push", original.ref, "copied:prod")
    assert weightsvc.open("copied:prod").digest == original.digest
    assert "All is intact" in run_cli("check").stdout


@pytest.mark.slow
def test_halves_of_different_registries_are_refused(shared_persistence, postgres, s3, monkeypatch):
    def push(**changes):
        for name, value in (shared_persistence | changes).items():
            monkeypatch.setenv(name, value)
        weightsvc.save({"w": 1}, "net")

    push()
    push(WEIGHTSVC_DATABASE_URL=(other := postgres.new_database()), WEIGHTSVC_STORAGE_URL=s3.new_storage())
    with pytest.raises(CorruptionError, match="is missing or empty"):
        push(WEIGHTSVC_DATABASE_URL=postgres.new_database())
    for changes in ({"WEIGHTSVC_DATABASE_URL": other}, {"WEIGHTSVC_STORAGE_URL": s3.new_storage()}):
        with pytest.raises(FormatError, match="belongs to another storage"):
            push(**changes)
    for name in shared_persistence:
        with pytest.raises(FormatError, match=f"{name} must look like"):
            push(**{name: "ftp://127.0.0.1/x"})


@pytest.mark.slow
def test_a_missing_bucket_is_named(shared_persistence):
    with pytest.raises(UnavailableError, match="its bucket does not exist"):
        S3Blobs("s3://never-made/registry").get("weightsvc.json")


@pytest.mark.slow
def test_backup_and_restore(shared_persistence, postgres, s3, tmp_path):
    restored = {"WEIGHTSVC_DATABASE_URL": postgres.new_database(), "WEIGHTSVC_STORAGE_URL": s3.new_storage()}
    with serve_in_thread(tmp_path, **shared_persistence) as server:
        weightsvc.save({"w": TABLE}, f"{server.url}/net:prod")
        dump = subprocess.run(
            [program("pg_dump"), shared_persistence["WEIGHTSVC_DATABASE_URL"]],
            check=True,
            stdout=subprocess.PIPE,
        ).stdout
        weightsvc.save({"w": TABLE + 1}, f"{server.url}/net:prod")
    old, new = (
        S3Blobs(persistence["WEIGHTSVC_STORAGE_URL"]) for persistence in (shared_persistence, restored)
    )
    for key in ("weightsvc.json", *old.sizes("packs"), *old.sizes("manifests")):
        new.put(key, [old.get(key)])
    subprocess.run([program("psql"), "--quiet", restored["WEIGHTSVC_DATABASE_URL"]], input=dump, check=True)
    with serve_in_thread(tmp_path, **restored) as server:
        assert_same(weightsvc.open(f"{server.url}/net:prod")["w"][...], TABLE)
