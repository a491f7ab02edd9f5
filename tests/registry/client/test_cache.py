"""The client's disk cache."""

import os
import subprocess
import sys

import pytest

import weightsvc
from tests import services
from tests.relay import Relay
from tests.servers import serve_in_thread
from tests.values import assert_same, counting, flip_bit
from weightsvc import CorruptionError, FormatError, UnavailableError
from weightsvc._registry.client.reading import RemoteReader

VALUES = {
    "table": counting(3000, 256),
    "bias": counting(5),
    "words": counting(4, dtype="string"),
    "none": counting(0),
}
OVERHEAD = 2000


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("WEIGHTSVC_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "cache-1.sqlite"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serve_in_thread(tmp_path_factory.mktemp("cached")) as running:
        weightsvc.connect(running.directory).save(VALUES, "net")
        yield running


@pytest.fixture
def relay(server):
    """It has a new address for each test, and the tag `prod` is back at the first version."""
    weightsvc.connect(server.directory).tag("net:1", "prod")
    with Relay(server.port) as running:
        yield running


def bytes_to_read(relay, ref="net:prod", values=VALUES):
    before = relay.received
    for name, value in weightsvc.open(f"{relay.url}/{ref}").read().items():
        assert_same(value, values[name])
    return relay.received - before


def test_a_second_read_transfers_no_weights_even_of_another_model(relay, monkeypatch):
    assert bytes_to_read(relay) > VALUES["table"].nbytes
    assert bytes_to_read(relay) < OVERHEAD
    tuned = {"renamed": VALUES["table"], "head": counting(9)}
    weightsvc.save(tuned, f"{relay.url}/tuned")
    assert bytes_to_read(relay, "tuned:1", tuned) < OVERHEAD
    monkeypatch.setenv("WEIGHTSVC_CACHE", "off")
    assert bytes_to_read(relay) > VALUES["table"].nbytes


@pytest.mark.parametrize(
    ("index", "is_cached"),
    [(slice(700, 2500), True), ((..., slice(64)), False), ([1, 5, *range(9, 99)], False)],
)
def test_runs_of_rows_are_cached_and_gathered_reads_are_not(relay, index, is_cached):
    for _ in range(2):
        relay.received = 0
        assert_same(weightsvc.open(f"{relay.url}/net:1")["table"][index], VALUES["table"][index])
    assert (relay.received < OVERHEAD) == is_cached


@pytest.mark.usefixtures("quick_retries")
def test_only_a_digest_is_believed_without_the_server(relay, server):
    bytes_to_read(relay)
    digest = weightsvc.open(f"{relay.url}/net:prod").digest
    weightsvc.save({"w": 1}, f"{server.url}/net:prod")
    assert list(weightsvc.open(f"{relay.url}/net:prod")) == ["w"]
    with relay.cut_off():
        assert bytes_to_read(relay, f"net@{digest}") == 0
        for ref in ("net:1", "net:prod"):
            with pytest.raises(UnavailableError):
                bytes_to_read(relay, ref)


@pytest.mark.parametrize(
    "damage",
    [
        lambda file: flip_bit(file, 2_000_000),
        lambda file: file.write_bytes(b"rubbish" * 999),
        lambda file: file.write_bytes(file.read_bytes()[:99_999]),
        lambda file: file.write_bytes(file.read_bytes().replace(b"CREATE INDEX", b"CREATE \xc9NDEX")),
    ],
    ids=["flipped", "overwritten", "cut", "schema"],
)
def test_damage_costs_a_download_and_nothing_else(relay, cache, damage):
    bytes_to_read(relay)
    damage(cache)
    assert bytes_to_read(relay) > 900_000
    bytes_to_read(relay)
    assert bytes_to_read(relay) < OVERHEAD


def test_bytes_that_do_not_match_their_digest_never_enter(relay, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(RemoteReader, "fill", lambda self, wanted: [out.fill(0) for _, out in wanted])
        with pytest.raises(CorruptionError, match="does not match its digest"):
            weightsvc.open(f"{relay.url}/net:1")["table"][...]
    bytes_to_read(relay)


def test_it_is_bounded_and_keeps_what_was_used_last(relay, cache, monkeypatch):
    monkeypatch.setenv("WEIGHTSVC_CACHE_BYTES", "7000000")
    for number in (1, 2, 3):
        bytes_to_read(relay)
        other = {"w": counting(750_000, start=number * 10**6)}
        bytes_to_read(relay, weightsvc.save(other, f"{relay.url}/other").ref.rpartition("/")[2], other)
    assert bytes_to_read(relay) < OVERHEAD
    assert cache.stat().st_size < 7_300_000
    monkeypatch.setenv("WEIGHTSVC_CACHE_BYTES", "7 GB")
    with pytest.raises(FormatError, match="must be a number of bytes"):
        bytes_to_read(relay)


def test_the_cache_is_private_in_any_directory_also_if_it_was_made_open(relay, cache):
    cache.parent.mkdir()
    cache.parent.chmod(0o755)
    bytes_to_read(relay)
    assert cache.stat().st_mode & 0o777 == 0o600
    cache.chmod(0o644)
    assert bytes_to_read(relay) < OVERHEAD
    assert (cache.stat().st_mode & 0o777, cache.parent.stat().st_mode & 0o777) == (0o600, 0o755)


def test_another_users_cache_is_not_used(relay, cache):
    services.require(os.geteuid() == 0, "root, to give a file away")
    cache.parent.mkdir()
    cache.touch()
    os.chown(cache, 60001, -1)
    with pytest.warns(RuntimeWarning, match="belongs to another user"):
        bytes_to_read(relay)
    assert cache.stat().st_size == 0


def test_a_cache_that_cannot_be_written_only_warns(relay, cache, monkeypatch):
    cache.parent.mkdir()
    cache.touch()
    monkeypatch.setenv("WEIGHTSVC_CACHE", str(cache / "under a file"))
    with pytest.warns(RuntimeWarning, match="cannot be used"):
        bytes_to_read(relay)


@pytest.mark.parametrize("processes", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_processes_that_evict_each_others_chunks(server, monkeypatch, processes):
    monkeypatch.setenv("WEIGHTSVC_CACHE_BYTES", "2500000")
    code = f"""
import numpy, weightsvc
for _ in range(15):
    assert (weightsvc.open("{server.url}/net:1")["table"][...].ravel() == numpy.arange(768_000)).all()
"""
    readers = [subprocess.Popen([sys.executable, "-W", "error", "-c", code]) for _ in range(processes)]
    assert [reader.wait() for reader in readers] == [0] * processes
