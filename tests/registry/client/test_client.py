"""What only the way over HTTP can get wrong."""

import socket

import numpy as np
import pytest

import weightsvc
from tests.relay import Relay, once
from tests.servers import closed_port
from tests.values import assert_same, counting
from weightsvc import FormatError, UnavailableError
from weightsvc._registry.client import transport


@pytest.mark.usefixtures("quick_retries")
def test_a_server_that_is_down():
    with closed_port() as url:
        with pytest.raises(UnavailableError, match=f"Cannot reach {url}.*weightsvc serve"):
            weightsvc.open(f"{url}/net:1")
        with pytest.raises(UnavailableError, match=f"Cannot reach {url}"):
            weightsvc.save({"w": 1}, f"{url}/net")


def test_many_variables_are_one_request(own_server):
    checkpoint = weightsvc.save({f"v{n}": counting(4, start=n) for n in range(500)}, f"{own_server.url}/net")
    own_server.requests.clear()
    assert checkpoint.read()["v499"][0] == 499
    assert len(own_server.requests) == 1


def test_lists_follow_their_pages(own_server, monkeypatch):
    monkeypatch.setattr(transport, "_PAGE_ITEMS", 2)
    registry = weightsvc.connect(own_server.url)
    for model in "aaaaabcd":
        registry.save({"w": 1}, model)
    assert registry.models() == ["a", "b", "c", "d"]
    assert [version.number for version in registry.versions("a")] == [1, 2, 3, 4, 5]


def test_a_ref_for_another_registry_is_refused(server):
    with pytest.raises(FormatError, match="another registry"):
        weightsvc.connect().open(f"{server.url}/net:1")


LARGE = counting(40, 250_000)


@pytest.fixture
def relay(own_server):
    with Relay(own_server.port) as running:
        yield running


def test_a_commit_whose_answer_is_lost_makes_one_version(relay):
    relay.meddle = once(lambda direction, data: b'"new_size"' in data, lambda _: None)
    assert weightsvc.save({"w": 1}, f"{relay.url}/net").ref.endswith("net:1")
    assert relay.meddle.done
    assert len(weightsvc.connect(relay.url).versions("net")) == 1


@pytest.mark.usefixtures("quick_retries")
def test_a_push_that_was_cut_off_resumes_with_the_missing_chunks(relay, own_server):
    relay.meddle = lambda direction, data: data if relay.sent < 0.9 * LARGE.nbytes else None
    with pytest.raises(UnavailableError):
        weightsvc.save({"w": LARGE}, f"{relay.url}/net")
    assert weightsvc.connect(own_server.url).models() == []
    relay.meddle, relay.sent = lambda direction, data: data, 0
    version = weightsvc.save({"w": LARGE}, f"{relay.url}/net")
    assert relay.sent < 0.25 * LARGE.nbytes
    assert_same(version["w"][...], LARGE)


@pytest.mark.parametrize(
    "change", [lambda _: None, lambda data: data[:9000] + b"?" + data[9001:]], ids=["cut", "spoilt"]
)
def test_a_download_that_goes_wrong_is_repeated(relay, change):
    version = weightsvc.save({"w": LARGE[:4]}, f"{relay.url}/net")
    relay.meddle = once(lambda direction, data: direction == "down" and len(data) > 10_000, change)
    assert_same(version["w"][...], LARGE[:4])
    assert relay.meddle.done


@pytest.mark.usefixtures("quick_retries")
def test_a_server_that_never_answers_times_out(monkeypatch):
    monkeypatch.setattr(transport, "READ_SECONDS", 0.05)
    with (
        socket.create_server(("127.0.0.1", 0)) as mute,
        pytest.raises(UnavailableError, match=r"sent nothing for 0\.05 s"),
    ):
        weightsvc.connect(f"http://127.0.0.1:{mute.getsockname()[1]}").models()


def test_a_slice_moves_only_its_own_bytes(relay, own_server, monkeypatch, tmp_path):
    table = counting(4000, 1000)
    weightsvc.connect(own_server.directory).save({"table": table}, "net")
    for cache in ("off", str(tmp_path)):
        monkeypatch.setenv("WEIGHTSVC_CACHE", cache)
        variable = weightsvc.open(f"{relay.url}/net:1")["table"]
        for index in (np.s_[1234:2345], np.s_[:, 10:30], np.s_[::50], [7, 3000]):
            relay.received = 0
            own_server.requests.clear()
            assert_same(variable[index], table[index])
            assert relay.received < 1.1 * table[index].nbytes + 1000, (cache, index)
            assert len(own_server.requests) == 1, (cache, index)


def test_reads_share_one_connection(relay):
    variable = weightsvc.save({"w": LARGE[:4]}, f"{relay.url}/net")["w"]
    opened = relay.connections
    for _ in range(3):
        assert_same(variable[...], LARGE[:4])
    assert relay.connections == opened


def test_a_frozen_backbone_is_not_sent_again(relay):
    weightsvc.save({"backbone": LARGE[:16], "head": LARGE[16:18]}, f"{relay.url}/net")
    relay.sent = 0
    weightsvc.save({"backbone": LARGE[:16], "head": LARGE[18:20]}, f"{relay.url}/net")
    assert relay.sent == pytest.approx(LARGE[18:20].nbytes, rel=0.01)
