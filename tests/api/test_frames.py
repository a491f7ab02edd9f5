"""Large chunks go from their pack to our client unread. Only `weightsvc serve` itself can do that."""

import contextlib
import json
import re
import socket
import sqlite3
from pathlib import Path

import numpy as np
import pytest
from weightsvc_api._connections import LimitedProtocol

import weightsvc
from tests.api.problems import assert_problem
from tests.registry.tables import save_all, versions_of_rows
from tests.relay import Relay, once
from tests.servers import serve_in_process, serve_in_thread
from tests.services import eventually
from tests.values import assert_same, counting
from weightsvc import CorruptionError
from weightsvc._registry import protocol
from weightsvc._registry.backend import Retention
from weightsvc._registry.chunking import digest_of
from weightsvc._sources import backend_for

TABLE = counting(9000, 1000)


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with serve_in_process(tmp_path_factory.mktemp("sendfile"), WEIGHTSVC_STALL_SECONDS="1") as server:
        weightsvc.connect(server.directory).save({"table": TABLE, "bias": counting(7)}, "net")
        yield server


def request_for_table(unread=True):
    selection = [{"start": 0, "stop": size, "step": 1} for size in TABLE.shape]
    return json.dumps({"reads": [{"name": "table", "selection": selection}], "unread": unread})


def read_table(server, unread=True):
    path, headers = "/v1/models/net/versions/1/read", {"Content-Type": "application/json"}
    return server.post_as_client(path, headers, body=request_for_table(unread))


def new_pack(server, values, model):
    before = set(server.directory.glob("packs/*"))
    weightsvc.connect(server.directory).save(values, model)
    (pack,) = set(server.directory.glob("packs/*")) - before
    return pack


@pytest.mark.parametrize("unread", [True, False])
def test_only_a_client_that_asks_gets_the_stored_sums(served, unread):
    _, size, checksum, seed = protocol.FRAME_HEADER.unpack_from(read_table(served, unread).data)
    assert bool(seed) == unread
    assert protocol.checksum(TABLE.tobytes()[:size], seed) == checksum


@pytest.mark.parametrize("index", [..., np.s_[100:8000], np.s_[262:524], np.s_[::3], np.s_[:, 5:900], 17])
def test_a_slice_is_right_wherever_it_cuts_the_chunks(served, index):
    assert_same(weightsvc.open(f"{served.url}/net:1")["table"][index], TABLE[index])


def test_patched_small_and_text_variables_come_between_plain_ones(served):
    old, new = versions_of_rows(2)
    registry = weightsvc.connect(served.directory)
    save_all(registry, [old], "mixed")
    values = {"a": TABLE[:600], "b": counting(3), "table": new, "z": TABLE[600:2000]}
    registry.save(values | {"words": ["x"]}, "mixed")
    version = weightsvc.open(f"{served.url}/mixed:2")
    for got in (version.read(list(values)), version.read()):
        for name, value in values.items():
            assert_same(got[name], value)


@pytest.mark.parametrize("place", [100, 500_000, 3_000_000, None])
def test_damage_is_named_and_a_push_heals_it(served, place):
    model, values = f"damaged-{place}".lower(), {"w": TABLE[:1000] + 1e7 + 2 * (place or 0)}
    pack = new_pack(served, values, model)
    data = bytearray(pack.read_bytes())
    if place:
        data[place] ^= 1
    pack.write_bytes(data if place else data[:2_000_000])
    with pytest.raises(CorruptionError, match=r"'w' in .* is damaged"):
        weightsvc.open(f"{served.url}/{model}:1").read()
    weightsvc.save(values, f"{served.url}/{model}")
    assert_same(weightsvc.open(f"{served.url}/{model}:1")["w"][...], values["w"])


def test_bytes_that_change_on_their_way_are_fetched_again(served):
    with Relay(served.port) as relay:
        variable = weightsvc.open(f"{relay.url}/net:1")["table"]
        relay.meddle = once(
            lambda _, data: len(data) > 10_000,
            lambda data: data[:9000] + bytes([data[9000] ^ 1]) + data[9001:],
        )
        assert_same(variable[:1000], TABLE[:1000])
    assert relay.meddle.done


def test_a_wrong_location_in_the_catalog_sends_no_other_models_bytes(served):
    secret, own = TABLE[:256] + 0.25, TABLE[:256] + 0.5
    registry = weightsvc.connect(served.directory)
    registry.save({"w": secret}, "secret")
    registry.save({"w": own}, "misplaced")
    with contextlib.closing(sqlite3.connect(served.directory / "catalog.sqlite")) as catalog, catalog:
        catalog.execute(
            "UPDATE chunks SET (pack, offset) = (SELECT pack, offset FROM chunks WHERE digest = ?) "
            "WHERE digest = ?",
            (digest_of(secret.tobytes()), digest_of(own.tobytes())),
        )
    selection = [{"start": 0, "stop": size, "step": 1} for size in own.shape]
    body = {"reads": [{"name": "w", "selection": selection}], "unread": True}
    answer = served.post_as_client("/v1/models/misplaced/versions/1/read", json=body)
    assert_problem(answer, 500, "corruption", "'w' in misplaced:1 is damaged")
    assert_same(registry.save({"w": own}, "misplaced")["w"][...], own)


def test_a_chunk_is_followed_when_gc_moves_it(served):
    kept = -TABLE[:600] - 1
    pack = new_pack(served, {"kept": kept, "other": -TABLE[600:4000]}, "moved")
    registry = weightsvc.connect(served.directory)
    registry.save({"kept": kept}, "moved")
    variable = weightsvc.open(f"{served.url}/moved:2")["kept"]
    assert_same(variable[...], kept)
    registry.delete("moved:1")
    backend_for(served.directory).upkeep.collect(Retention(expire_hours=0, keep_days=0, grace=0))
    assert not pack.exists()
    assert_same(variable[...], kept)


def start_reading(server):
    connection, body = socket.create_connection(("127.0.0.1", server.port), 20), request_for_table()
    connection.sendall(
        f"POST /v1/models/net/versions/1/read HTTP/1.1\r\nHost: 127.0.0.1\r\n"
        f"{protocol.PROTOCOL_HEADER}: {protocol.PROTOCOL}\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
    )
    assert connection.recv(12) == b"HTTP/1.1 200"
    return connection


def test_a_client_that_stalls_or_leaves_holds_nothing(served):
    def holds_a_pack():
        descriptors = Path(f"/proc/{served.process.pid}/fd").iterdir()
        return any("/packs/" in str(path.resolve()) for path in descriptors)

    def holds_no_pack():
        assert not holds_a_pack()

    start_reading(served).close()
    with start_reading(served) as stalled:
        assert holds_a_pack()
        eventually(holds_no_pack, seconds=20)
        assert sum(map(len, iter(lambda: stalled.recv(1 << 20), b""))) < TABLE.nbytes


def test_the_bytes_are_counted(served):
    def counted():
        lines = re.findall(r"^weightsvc_\w*bytes_total.* (\S+)$", served.get("/metrics").data.decode(), re.M)
        return sum(map(float, lines))

    def check():
        assert TABLE.nbytes < counted() - before < 1.01 * TABLE.nbytes

    before = counted()
    read_table(served)
    # The server counts an answer only after its last byte has gone out.
    eventually(check, seconds=5)


def test_a_scoped_token_cannot_tell_that_a_hidden_model_had_a_chunk_first(tmp_path):
    old, new = versions_of_rows(2, rows=400)
    selection = [{"start": 0, "stop": size, "step": 1} for size in new.shape]
    change = {"base": digest_of(old.tobytes()).hex(), "digest": digest_of(new.tobytes()).hex()}
    bodies = {
        "read": {"reads": [{"name": "table", "selection": selection}], "unread": True},
        "patches": {"changes": [{**change, "row_bytes": size} for size in (0, 512)]},
    }

    def seen_beside(hidden, directory):
        owner = weightsvc.connect(directory)
        owner.save({"table": hidden}, "secret")
        save_all(owner, [old, new], "team-a")
        token = backend_for(directory).upkeep.create_token("", "write", "team-*", None)[1]
        with serve_in_thread(directory, LimitedProtocol) as server:
            path, headers = "/v1/models/team-a/versions/2/", {"Authorization": f"Bearer {token}"}
            answers = [
                server.post_as_client(path + route, headers, json=body) for route, body in bodies.items()
            ]
            assert [answer.status for answer in answers] == [200, 200]
            sizes = [v.new_size for v in weightsvc.connect(server.url, token=token).versions("team-a")]
            draft = backend_for(server.url, token).drafts
            weightsvc.connect(server.url, token=token).draft("team-b", "d").write("table", new)
            sizes.append(draft.commit("team-b", "d", None, None, None).new_size)
            assert sizes == [new.nbytes] * 3
        return [answer.data for answer in answers]

    assert seen_beside(new, tmp_path / "same") == seen_beside(-new, tmp_path / "other")
