"""Slow requests and a storage that hangs must not take the server down."""

import contextlib
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from weightsvc_api._routes import upkeep, variables

import weightsvc
from tests.servers import serve_in_thread
from tests.services import eventually
from weightsvc._store.store import Store

VERSION = "/v1/models/net/versions/1"


@pytest.fixture
def slow(registry_path, monkeypatch):
    """A server whose statistics go on reading until `finish` is set."""
    weightsvc.save({f"w{number}": [number] for number in range(70)}, "net")
    real = variables.statistics_of

    def endless(variable):
        server.begun.append(variable.name)
        try:
            while not server.finish.wait(0.005):
                variable[...]
            return real(variable)
        finally:
            server.ended.append(variable.name)

    monkeypatch.setattr(variables, "statistics_of", endless)
    with serve_in_thread(registry_path) as server:
        server.begun, server.ended, server.finish = [], [], threading.Event()
        yield server
        server.finish.set()


def wait_for(condition):
    def check():
        assert condition()

    eventually(check, seconds=20)


def test_statistics_are_limited_and_stop_with_their_clients(slow):
    with contextlib.ExitStack() as clients:
        for number in range(64):
            client = clients.enter_context(socket.create_connection(("127.0.0.1", slow.port)))
            client.sendall(f"GET {VERSION}/statistics/w{number} HTTP/1.1\r\nHost: 127.0.0.1\r\n\r\n".encode())
        wait_for(lambda: len(slow.requests) == 64 and len(slow.begun) == 2)
        assert [slow.get(path).status for path in ("/readyz", f"{VERSION}/variables/w1")] == [200, 200]
        time.sleep(0.5)
        refused = slow.get(f"{VERSION}/statistics/w69")
        assert (refused.status, refused.headers["Retry-After"], len(slow.begun)) == (503, "5", 2)
    wait_for(lambda: len(slow.ended) == len(slow.begun))
    assert len(slow.begun) < 64


def test_equal_requests_share_their_work(slow):
    with ThreadPoolExecutor(5) as pool:
        answers = [pool.submit(slow.get, f"{VERSION}/statistics/w7") for _ in range(5)]
        wait_for(lambda: len(slow.requests) == 5)
        time.sleep(0.5)
        slow.finish.set()
    assert ({answer.result().status for answer in answers}, slow.begun) == ({200}, ["w7"])


def test_readyz_answers_though_the_storage_hangs(own_server, monkeypatch):
    answers, ping = threading.Event(), Store.ping
    monkeypatch.setattr(upkeep, "_READY_SECONDS", 0.05)
    monkeypatch.setattr(Store, "ping", lambda _: answers.wait())
    assert "has not answered" in own_server.get("/readyz").json()["detail"]
    monkeypatch.setattr(upkeep, "_READY_SECONDS", 20)
    monkeypatch.setattr(Store, "ping", ping)
    assert own_server.get("/readyz").status == 200
    answers.set()
