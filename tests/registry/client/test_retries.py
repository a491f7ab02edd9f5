"""A request whose answer is lost is sent again, and takes effect once."""

import contextlib
import select
import socket
import time
from types import SimpleNamespace

import pytest

import weightsvc
from tests.relay import Relay, once
from tests.servers import serve_handlers, serve_in_process, serve_in_thread
from tests.services import self_signed
from weightsvc import FormatError, NotFoundError, UnavailableError
from weightsvc._calls import registries
from weightsvc._sources import backend_for


@pytest.fixture
def lossy(registry_path, quick_retries):
    """Yield a registry, and a function that loses the next answer to a change."""
    for number in range(3):
        weightsvc.save({"w": number}, "net:prod")
    with (
        serve_in_thread(registry_path, WEIGHTSVC_ADMIN_TOKEN="made-up") as server,
        Relay(server.port) as relay,
    ):

        @contextlib.contextmanager
        def losing(meanwhile=lambda: None):
            def is_answer_to_change(direction, _):
                return direction == "down" and server.requests[-1][0] != "GET"

            def lose(_):
                meanwhile()

            relay.meddle = once(is_answer_to_change, lose)
            yield
            assert relay.meddle.done

        yield weightsvc.connect(relay.url, token="made-up"), losing


@pytest.mark.parametrize(
    ("change", "actions"),
    [
        (lambda registry: registry.untag("net", "prod"), ["untag"]),
        (lambda registry: registry.delete("net:1"), ["delete"]),
        (lambda registry: registry.delete("net", force=True), ["delete"] * 3 + ["untag"]),
        (lambda registry: registry.tag("net:1", "prod", if_at=3), ["tag"]),
        (lambda registry: registry.rollback("net", "prod"), ["tag"]),
    ],
)
def test_a_change_is_made_once(lossy, change, actions):
    registry, losing = lossy
    with losing():
        change(registry)
    assert [event.action for event in registry.history("net")[:-6]] == actions


def test_a_retry_does_not_undo_what_others_did_meanwhile(lossy):
    registry, losing = lossy
    with losing(lambda: weightsvc.save({"w": 9}, "net")):
        registry.delete("net", force=True)
    assert [version.number for version in registry.versions("net")] == [4]
    with losing():
        assert len(registry.undelete("net")) == 3
    with losing(), pytest.raises(NotFoundError):
        registry.untag("net", "never")


def test_one_token_is_made(lossy):
    registry, losing = lossy
    with losing():
        token, secret = registry._backend.upkeep.create_token("once", "read", "*", None)
    assert backend_for().upkeep.list_tokens() == [token]
    assert weightsvc.connect(registry._backend.location, token=secret).models() == ["net"]


def test_a_draft_is_mended_and_aborted(lossy):
    registry, losing = lossy
    draft = registry.draft("net", "d")
    draft.write("w", 1)
    for change in (lambda: draft.discard("w"), draft.abort):
        with losing():
            change()
        with pytest.raises(NotFoundError):
            change()


@pytest.mark.parametrize(("asked", "pauses"), [("7", [7] * 6), ("3600", [])])
def test_retry_after_is_honoured(asked, pauses, monkeypatch):
    def busy(handler):
        handler.send_response(429)
        handler.send_header("Retry-After", asked)
        handler.end_headers()

    slept = []
    monkeypatch.setattr(time, "sleep", slept.append)
    with serve_handlers(do_GET=busy) as address, pytest.raises(UnavailableError, match="429"):
        weightsvc.connect(f"http://{address}").models()
    assert slept == pauses


def test_the_proxy_and_the_certificates_of_the_environment(tmp_path, monkeypatch):
    certificate, key = self_signed(tmp_path)
    tunnels = []

    def tunnel(handler):
        tunnels.append((handler.headers["Proxy-Authorization"], handler.headers["Authorization"]))
        with socket.create_connection(("127.0.0.1", server.port)) as far, contextlib.suppress(OSError):
            handler.send_response(200)
            handler.end_headers()
            ends = {far: handler.connection, handler.connection: far}
            while True:
                [end, *_], _, _ = select.select(list(ends), [], [])
                data = end.recv(1 << 16)
                if not data:
                    break
                ends[end].sendall(data)

    for name in ("https_proxy", "no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    with (
        serve_handlers(do_CONNECT=tunnel) as proxy,
        serve_in_process(tmp_path / "r", "--certfile", certificate, "--keyfile", key) as server,
    ):
        monkeypatch.setenv("HTTPS_PROXY", f"http://me:p%40ss@{proxy}")
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(certificate))
        assert weightsvc.connect(server.url, token="made-up").models() == []
        monkeypatch.setenv("NO_PROXY", "example.org,127.0.0.1")
        assert weightsvc.connect(server.url).models() == []
        assert tunnels == [("Basic bWU6cEBzcw==", None)]
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(tmp_path / "absent"))
        with pytest.raises(FormatError, match="REQUESTS_CA_BUNDLE"):
            weightsvc.connect(server.url).models()


@pytest.mark.slow
@pytest.mark.parametrize("method", ["GET", "POST"])
def test_an_answer_that_is_cut_within_its_headers_is_asked_for_again(method, registry_path, quick_retries):
    with serve_in_thread(registry_path) as server, Relay(server.port) as relay:
        registry = weightsvc.connect(relay.url)
        registry.save({"w": 1}, "net")
        for cut in (b"content-length", b"content-type", b"weightsvc-protocol", b"weightsvc-protocol: "):
            was_cut = []

            def meddle(direction, data, cut=cut, was_cut=was_cut):
                if was_cut == ["headers"]:
                    was_cut.append("connection")
                    return None
                if not was_cut and direction == "down" and server.requests[-1][0] == method:
                    was_cut.append("headers")
                    start = data.lower().index(cut)
                    # Ending the headers here is what the end of the connection does.
                    return data[: start + len(cut) if cut.endswith(b" ") else start] + b"\r\n\r\n"
                return data

            relay.meddle = meddle
            before = len(weightsvc.connect().versions("net"))
            if method == "POST":
                registry.save({"w": before + 1}, "net")
            assert len(registry.versions("net")) == before + (method == "POST")
            assert was_cut


def test_watch_outlasts_an_outage_but_not_a_wrong_address(registry_path, quick_retries, caplog, monkeypatch):
    weightsvc.save({"w": 1}, "net:prod")
    pauses = []
    with serve_in_thread(registry_path) as server, Relay(server.port) as relay:

        def come_back_at_the_third_pause(seconds):
            pauses.append(seconds)
            if len(pauses) == 3:
                relay.meddle = lambda direction, data: data

        monkeypatch.setattr(registries, "time", SimpleNamespace(sleep=come_back_at_the_third_pause))
        watched = weightsvc.connect(relay.url).watch("net:prod")
        assert next(watched)["w"][...] == 1
        relay.meddle = lambda direction, data: None
        weightsvc.save({"w": 2}, "net:prod")
        assert next(watched)["w"][...] == 2
    assert len(pauses) == 3
    assert caplog.text.count("Still watching net:prod. Cannot reach") == 1
    with pytest.raises(UnavailableError, match="Cannot reach"):
        next(weightsvc.connect(relay.url).watch("net:prod"))
