"""Versions with many variables, whose manifests are read only as far as they are used."""

import json
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa

import weightsvc
from tests.cli.commands import run_cli
from tests.relay import Relay, once
from tests.values import assert_same, counting, flip_bit
from weightsvc import CorruptionError, NotFoundError, UnavailableError
from weightsvc._checkpoint.boxes import Box, whole
from weightsvc._checkpoint.reader import Entry
from weightsvc._registry import manifest
from weightsvc._registry.backend import Retention
from weightsvc._registry.client import manifests as remote
from weightsvc._registry.lazy_manifest import LAZY_FROM_VARIABLES, lookups_worth_making
from weightsvc._registry.manifest import Manifest, decode_manifest, encode_manifest
from weightsvc._sources import backend_for
from weightsvc._store import manifests as embedded
from weightsvc._store.blobs import DirectoryBlobs
from weightsvc._store.catalog import version_catalog

VALUES = {f"layer_{n // 4}/w{n % 4}": counting(3, start=n) for n in range(24)}
REPLICA = pytest.param("postgres and s3", marks=pytest.mark.slow)
METADATA = {"variables": [{"name": "decoy"}], "large": 2**70 + 1}


@pytest.fixture(autouse=True)
def many_is_few(monkeypatch):
    """Twenty variables count as many, and single look-ups never cost too much."""
    for module in (embedded, remote):
        monkeypatch.setattr(module, "LAZY_FROM_VARIABLES", 20)
    allow_lookups(monkeypatch, 10_000)
    remote._parsed.clear()


def allow_lookups(monkeypatch, count):
    for module in (embedded, remote):
        monkeypatch.setattr(module, "lookups_worth_making", lambda *_, **__: count)


@pytest.fixture
def parses(monkeypatch):
    """The sizes of the whole manifests that were parsed, by the server or the client."""
    sizes = []

    def counted(data):
        parsed = decode_manifest(data)
        if parsed.entries:
            sizes.append(len(data))
        return parsed

    for module in (embedded, remote):
        monkeypatch.setattr(module, "decode_manifest", counted)
    return sizes


def entry(name, key=None, aliases=(), hidden=False):
    return Entry(name, key or name, "int8", (1,), (whole((1,)),), aliases, hidden)


def test_the_index_finds_what_the_whole_manifest_finds(tmp_path):
    entries = [
        *(entry(f"plain/é{n}") for n in range(300)),
        entry("a", key="a:0", aliases=("shared", "b", "only_a", "c_key")),
        entry("b", key='"variables":[', aliases=("shared", "spelled:0")),
        entry("c", key="c_key", aliases=("twice",)),
        entry("d", key="twice"),
        entry("e", key="twice"),
        entry("secret", hidden=True),
    ]
    stored = Manifest({e: [[bytes([n % 256]) * 32]] for n, e in enumerate(entries)}, METADATA, "npz")
    data = encode_manifest(stored)
    digest = embedded.digest_of(data).hex()
    manifests = embedded.Manifests(DirectoryBlobs(tmp_path), lambda _: None)
    manifests.write("manifests/m", digest, stored, data)
    lazy = manifests.load("manifests/m", digest, "net:1", len(entries)).manifest
    names = [name for e in entries for name in (e.name, e.key, *e.aliases)] + [
        "spelled",
        "",
        "\udc80",
        "plain",
    ]
    found = {}
    for name in names + [name + ":0" for name in names]:
        expected, found[name] = stored.lookup.find(name), lazy.lookup.find(name)
        assert (found[name] and vars(found[name])) == (expected and vars(expected))
        assert not expected or lazy.chunks[found[name]][0][0] == stored.chunks[expected][0][0]
    assert (lazy.metadata, lazy.origin) == (METADATA, "npz")
    assert lazy._excerpts._whole is None
    assert encode_manifest(lazy) == data
    assert all(lazy.lookup.find(name) is before for name, before in found.items())


@pytest.mark.parametrize("key", ["", "k", "\udc80"])
def test_both_parsers_give_back_the_same_bytes(key):
    parts = (Box((0,), (1,)), Box((1,), (0,)))
    chunks = {
        Entry("a", key, "int8", (1,), parts, ("b",), True): [[b"1" * 32], []],
        entry("c"): [[b"2" * 32]],
    }
    data = encode_manifest(Manifest(chunks, METADATA, None))
    assert encode_manifest(decode_manifest(data)) == encode_manifest(manifest._decode_leniently(data)) == data


@pytest.mark.parametrize("place", ["embedded", "http"], indirect=True)
def test_one_file_is_read_without_the_whole_manifest(registry, parses):
    registry.save(VALUES, "net", files={f"texts/{n}": b"%d" % n for n in range(24)})
    files = registry.open("net:1").files
    assert (files["texts/7"], files.get("texts"), "texts/7:0" in files, parses) == (b"7", None, False, [])
    assert len(files) == 24


@pytest.mark.parametrize("place", ["embedded", "http", REPLICA], indirect=True)
def test_one_variable_is_read_without_the_whole_manifest(registry, parses):
    registry.save(VALUES, "net", metadata=METADATA)
    checkpoint = registry.open("net:1")
    variable = checkpoint["layer_2/w1:0"]
    copy, copied = pickle.loads(pickle.dumps((checkpoint, variable)))
    assert_same(variable[...], VALUES["layer_2/w1"])
    assert ("layer_2" in checkpoint, checkpoint.metadata, parses) == (False, METADATA, [])
    for found in (copied, copy["layer_2/w1"]):
        assert_same(found[...], VALUES["layer_2/w1"])
    assert_same(copy["layer_3/w0"][1:], VALUES["layer_3/w0"][1:])

    assert list(checkpoint) == list(copy) == list(VALUES)
    assert variable == checkpoint.scope("layer_2")["w1"] == registry.open("net:1")["layer_2/w1"]
    assert variable == registry.open(f"net@{checkpoint.digest}")["layer_2/w1"]
    assert copied == copy.scope("layer_2")["w1"]
    with pytest.raises(NotFoundError, match="It is a scope"):
        checkpoint["layer_2"]


def test_look_ups_give_way_to_the_whole_manifest(own_server, monkeypatch):
    weightsvc.save(VALUES, f"{own_server.url}/net")

    def asked(read):
        remote._parsed.clear()
        own_server.requests.clear()
        read(weightsvc.open(f"{own_server.url}/net:1"))
        routes = [path.rpartition("/")[2] for _, path in own_server.requests]
        return [route for route in routes if route != "read"]

    allow_lookups(monkeypatch, 3)
    assert asked(lambda opened: [opened[name] for name in VALUES]) == ["1", *["lookup"] * 3, "manifest"]
    assert asked(lambda opened: opened.read(VALUES)) == ["1", "manifest"]
    assert asked(lambda opened: opened.read(list(VALUES)[:3])) == ["1", *["lookup"] * 3]


def test_every_lazy_manifest_may_make_a_look_up():
    assert lookups_worth_making(LAZY_FROM_VARIABLES, is_local=False) >= 1


def test_no_damage_to_the_index_or_the_manifest_gives_a_wrong_variable(registry_path):
    checkpoint = weightsvc.save(VALUES, "net", metadata=METADATA)
    [index], [stored] = (list((registry_path / folder).iterdir()) for folder in ("indexes", "manifests"))
    key = f"manifests/{stored.name}"

    def describe():
        manifests = embedded.Manifests(DirectoryBlobs(registry_path), lambda _: key)
        lazy = manifests.load(key, checkpoint.digest, "net:1", len(VALUES)).manifest
        return [(vars(e), lazy.chunks[e]) for e in map(lazy.lookup.find, VALUES)], lazy.metadata

    expected, intact = describe(), index.read_bytes()
    for position in range(0, len(intact), 23):
        flip_bit(index, position)
        assert describe() == expected
        index.write_bytes(intact[:position])
        assert describe() == expected
        index.write_bytes(intact)
    intact = stored.read_bytes()
    for text in (b"layer_3", b"decoy"):
        flip_bit(stored, intact.index(text))
        with pytest.raises(CorruptionError, match="manifest of net:1 is damaged"):
            describe()
        stored.write_bytes(intact)


def test_check_mends_an_index_and_gc_frees_it_with_its_manifest(registry_path):
    weightsvc.save(VALUES, "net")
    [index], upkeep = (registry_path / "indexes").iterdir(), backend_for().upkeep
    intact = index.read_bytes()
    for spoil in (index.unlink, lambda: flip_bit(index, 200)):
        spoil()
        assert_same(weightsvc.open("net:1")["layer_0/w1"][...], VALUES["layer_0/w1"])
        assert not upkeep.check().damaged
        assert index.read_bytes() == intact
    weightsvc.save(VALUES, "net", metadata=METADATA)
    opened = weightsvc.open("net:2")
    weightsvc.connect().delete("net:2")
    upkeep.collect(Retention(grace=0))
    assert list(index.parent.iterdir()) == [index]
    with pytest.raises(NotFoundError, match="net:2 is no longer stored"):
        opened["layer_0/w1"]


@pytest.mark.slow
def test_an_index_outlives_a_lost_catalog_and_gc(registry_path, parses):
    weightsvc.save(VALUES, "net")
    (registry_path / "catalog.sqlite").unlink()
    run_cli("recover")
    assert backend_for().upkeep.collect(Retention(grace=0)).freed == 0
    parses.clear()
    assert_same(weightsvc.open("net:1")["layer_5/w3"][...], VALUES["layer_5/w3"])
    assert parses == []


def test_an_open_version_follows_its_manifest_to_a_new_blob(registry_path):
    opened = weightsvc.save(VALUES, "net")
    [first] = (registry_path / "manifests").iterdir()
    weightsvc.save(VALUES, "net")
    first.unlink()
    assert_same(opened["layer_5/w3"][...], VALUES["layer_5/w3"])


def test_a_look_up_that_changes_on_its_way_is_not_believed(own_server):
    weightsvc.save(VALUES, f"{own_server.url}/net")
    with Relay(own_server.port) as relay:
        relay.meddle = once(
            lambda _, data: b'"float32"' in data, lambda data: data.replace(b"float32", b"float64")
        )
        assert_same(weightsvc.open(f"{relay.url}/net:1")["layer_1/w1"][...], VALUES["layer_1/w1"])
    assert relay.meddle.done


@pytest.mark.usefixtures("quick_retries")
def test_a_ref_by_digest_is_verified_whole_and_works_offline(own_server, tmp_path, monkeypatch):
    monkeypatch.setenv("WEIGHTSVC_CACHE", str(tmp_path))
    digest = weightsvc.save(VALUES, f"{own_server.url}/net").digest
    with Relay(own_server.port) as relay:
        weightsvc.open(f"{relay.url}/net@{digest[:12]}")["layer_1/w1"][...]
        assert not any(path.endswith("lookup") for _, path in own_server.requests)
        remote._parsed.clear()
        with relay.cut_off():
            assert_same(
                weightsvc.open(f"{relay.url}/net@{digest[:12]}")["layer_1/w1"][...], VALUES["layer_1/w1"]
            )


@pytest.mark.usefixtures("quick_retries")
def test_what_was_read_by_tag_is_there_offline_by_digest(own_server, tmp_path, monkeypatch):
    monkeypatch.setenv("WEIGHTSVC_CACHE", str(tmp_path))
    digest = weightsvc.save(VALUES, f"{own_server.url}/net:prod").digest
    with Relay(own_server.port) as relay:
        weightsvc.open(f"{relay.url}/net:prod")["layer_1/w1"][...]
        with relay.cut_off():
            offline = weightsvc.open(f"{relay.url}/net@{digest}")
            assert_same(offline["layer_1/w1"][...], VALUES["layer_1/w1"])
            with pytest.raises(UnavailableError):
                offline.get("layer_1/w2")


@pytest.mark.parametrize("count", [3, 24])
def test_first_requests_share_one_parse(own_server, parses, monkeypatch, count):
    weightsvc.connect(own_server.directory).save(dict(list(VALUES.items())[:count]), "net")
    parses.clear()
    parse = embedded.decode_manifest
    # Long enough for the others to arrive.
    monkeypatch.setattr(embedded, "decode_manifest", lambda data: threading.Event().wait(0.05) or parse(data))
    with ThreadPoolExecutor(8) as pool:
        pages = pool.map(own_server.get, ["/v1/models/net/versions/1/variables"] * 8)
        assert [len(page.json()["items"]) for page in pages] == [count] * 8
    assert len(parses) == 1


def test_the_cache_counts_metadata_and_keeps_two_of_any_size(registry_path, parses, monkeypatch):
    monkeypatch.setattr(manifest, "_CACHE_BYTES", 100_000)
    for number in range(3):
        weightsvc.save({"w": number}, "net", metadata={"notes": "x" * 100_000})
    registry = weightsvc.connect()
    parses.clear()
    for number in (1, 2, 1, 2):
        registry.open(f"net:{number}")
    assert len(parses) == 2
    for number in (3, 1):
        registry.open(f"net:{number}")
    assert len(parses) == 4


def test_a_digest_is_looked_up_by_its_index():
    digest = weightsvc.save({"w": 1}, "net").digest
    weightsvc.save({"w": 1}, "other")
    weightsvc.save({"w": 1}, "other")
    with backend_for().persistence.reading() as connection:
        asked = []
        sa.event.listen(connection, "before_cursor_execute", lambda *given: asked.append(given[2:4]))
        assert version_catalog.find(connection, "net", f"@{digest[:8]}").number == 1
        plans = [
            connection.exec_driver_sql(f"EXPLAIN QUERY PLAN {sql}", values).all() for sql, values in asked[:]
        ]
    assert "versions_by_digest" in str(plans[0])
    assert "model=? AND number=?" in str(plans[1])


@pytest.mark.parametrize("place", ["http", REPLICA], indirect=True)
def test_pages_of_versions_are_bounded_in_bytes(registry, monkeypatch):
    monkeypatch.setattr("weightsvc_api._routes.models._PAGE_BYTES", 2500)
    for size in (1000, 1000, 1000, 9000):
        registry.save({"w": 1}, "net", metadata={"notes": "x" * size})
    page = registry._backend._http.call("GET", "/v1/models/net/versions")
    assert (len(page["items"]), page["next"]) == (2, "2")
    assert len(json.dumps(page)) < 3000
    assert [version.number for version in registry.versions("net")] == [1, 2, 3, 4]
