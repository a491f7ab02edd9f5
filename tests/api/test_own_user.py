"""A server that asks for no token answers only its own Unix user, and no forwarded request."""

import contextlib
import http.client
import os
import socket
import struct
import sys

import pytest
import urllib3
import weightsvc_api
from fastapi import FastAPI
from weightsvc_api import _access, _connections, _peers
from weightsvc_api._peers import user_of_peer

import weightsvc
from tests import services
from tests.api.problems import assert_problem
from tests.servers import free_ports, run_uvicorn, serve_in_process, serve_in_thread
from weightsvc._sources import backend_for

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux tells a peer's user.")
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="Only root can make another user's socket.")

STRANGER = 4242
WAYS_IN = r"weightsvc token create.*--no-auth"
VARIABLE = "/v1/models/net/versions/1/variables/w"


def socket_of(user, host="127.0.0.1"):
    """Return a socket that belongs to a user, as if one of their processes had made it."""
    made = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    os.fchown(made.fileno(), user, -1)
    return made


@contextlib.contextmanager
def connection_of(user, port, own_port=0):
    """Yield a function that makes a request on one connection of a user, and returns the status and body."""

    def ask(path, method="GET", **headers):
        connection.request(method, path, headers=headers)
        response = connection.getresponse()
        return response.status, response.read().decode(errors="replace")

    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.sock = socket_of(user)
        reset_on_close(connection.sock)
        connection.sock.bind(("127.0.0.1", own_port))
        connection.sock.connect(("127.0.0.1", port))
        yield ask


def reset_on_close(connected):
    """Make a socket vanish when it is closed, so that its port is free at once."""
    connected.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


@contextlib.contextmanager
def connected_pair(user, listen_on="127.0.0.1", connect_to="127.0.0.1"):
    """Yield a client's socket, and the two addresses as the server sees them."""
    family = socket.AF_INET6 if ":" in listen_on else socket.AF_INET
    try:
        listener = socket.create_server((listen_on, 0), family=family, dualstack_ipv6="ffff" in listen_on)
        client = socket_of(user, connect_to)
    except (OSError, ValueError):
        pytest.skip("This needs IPv6 on loopback.")
    with listener, client:
        client.connect((connect_to, listener.getsockname()[1]))
        accepted, address = listener.accept()
        with accepted:
            yield client, (address[:2], accepted.getsockname()[:2])


@pytest.mark.parametrize("user", [os.geteuid(), pytest.param(STRANGER, marks=needs_root)])
@pytest.mark.parametrize(
    "hosts",
    [
        ("127.0.0.1", "127.0.0.1"),
        ("127.0.0.2", "127.0.0.2"),
        ("::1", "::1"),
        ("::ffff:127.0.0.1", "127.0.0.1"),
        ("127.0.0.1", "::ffff:127.0.0.1"),
    ],
)
def test_the_user_is_found_for_each_kind_of_address(user, hosts):
    with connected_pair(user, *hosts) as (client, ends):
        assert user_of_peer(*ends) == user
        client.shutdown(socket.SHUT_WR)
        assert user_of_peer(*ends) == user


def test_a_socket_that_is_closed_has_no_user():
    with connected_pair(os.geteuid()) as (client, ends):
        client.close()
        assert user_of_peer(*ends) is None
    with connected_pair(os.geteuid()) as (client, ends):
        reset_on_close(client)
        client.close()
        assert user_of_peer(*ends) is None
        with socket.create_server(ends[0]):
            assert user_of_peer(*ends) is None


def test_the_id_that_a_namespace_gives_all_outsiders_is_nobodys(monkeypatch):
    monkeypatch.setattr(_peers, "_id_of_unmapped_users", os.geteuid)
    with connected_pair(os.geteuid()) as (_, ends):
        assert user_of_peer(*ends) is None


@needs_root
@pytest.mark.parametrize(
    "serve",
    [
        pytest.param(serve_in_thread, id="plain uvicorn"),
        pytest.param(lambda path: serve_in_process(path, "--workers", "2"), id="two", marks=pytest.mark.slow),
    ],
)
def test_another_user_gets_in_only_with_a_token(serve, registry_path):
    weightsvc.save({"w": [1.0]}, "net")
    with serve(registry_path) as server:
        [port] = free_ports(1)
        with connection_of(os.geteuid(), server.port, port) as ask:
            assert [ask(VARIABLE)[0] for _ in range(3)] == [200] * 3
        # It even has the port that the owner has just used.
        with connection_of(STRANGER, server.port, port) as ask:
            for path, method in ((VARIABLE, "GET"), ("/v1/models/net", "DELETE"), ("/metrics", "GET")):
                status, body = ask(path, method)
                assert (status, f"the user {STRANGER}" in body) == (403, True)
            assert [ask(path)[0] for path in ("/healthz", "/readyz", "/")] == [200] * 3
            secret = backend_for().upkeep.create_token("", "read", "*", None)[1]
            assert ask(VARIABLE, Authorization=f"Bearer {secret}")[0] == 200


def test_serve_looks_the_user_up_once_for_a_connection(registry_path, monkeypatch):
    lookups = []

    def counting_lookup(*ends):
        lookups.append(ends)
        return user_of_peer(*ends)

    for module in (_access, _connections):
        monkeypatch.setattr(module, "user_of_peer", counting_lookup)
    with (
        serve_in_thread(registry_path, _connections.LimitedProtocol) as server,
        connection_of(os.geteuid(), server.port) as ask,
    ):
        assert [ask("/v1/models")[0] for _ in range(3)] == [200] * 3
    assert len(lookups) == 1


def test_it_can_be_mounted_in_another_application(registry_path):
    outer = FastAPI()
    outer.mount("/weights", weightsvc_api.create_app())
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        run_uvicorn(outer, listener),
        connection_of(os.geteuid(), listener.getsockname()[1]) as ask,
    ):
        assert ask("/weights/v1/models")[0] == 200
        assert ask("/weights/v1/models", Via="1.1 proxy")[0] == 403
        assert ask("/weights/healthz", Via="1.1 proxy")[0] == 200


def test_where_the_user_is_unknown_the_ways_in_are_named(server, tmp_path, monkeypatch):
    # The kernel has no such protocol, as one without sock_diag has not that one.
    monkeypatch.setattr(_peers, "_NETLINK_SOCK_DIAG", 1000)
    with pytest.raises(weightsvc.AccessError, match=f"does not tell which user.*{WAYS_IN}"):
        weightsvc.connect(server.url).models()
    assert server.get("/readyz").status == 200
    with serve_in_thread(tmp_path, WEIGHTSVC_NO_AUTH="1") as open_to_all:
        assert open_to_all.get("/v1/models", X_Forwarded_For="192.0.2.1").status == 200


@pytest.mark.parametrize("ends", [(None, ("/run/socket", None)), (("127.0.0.1", 123), ("test", None))])
def test_a_request_that_came_by_no_tcp_connection_has_no_user(ends):
    assert user_of_peer(*ends) is None


@pytest.mark.parametrize("header", ["Forwarded", "Via", "X-Forwarded-For", "X-Forwarded-Host", "X-Real-Ip"])
def test_a_forwarded_request_is_refused(server, header):
    headers = {header: "127.0.0.1"}
    assert_problem(server.get("/v1/models", **headers), 403, "access", f"its header {header} shows")
    assert server.get("/readyz", Host="weights.example", **headers).status == 200


def test_an_nginx_of_the_same_user_is_noticed_though_it_adds_no_header(server):
    with services.proxy(server.port, "/") as port, urllib3.PoolManager() as pool:
        assert_problem(pool.request("GET", f"http://127.0.0.1:{port}/v1/models"), 403, "access", "a proxy")
        assert pool.request("GET", f"http://127.0.0.1:{port}/healthz").status == 200
