"""A client and a server that speak different protocols say so, whichever is the older."""

import contextlib
import re

import pytest

import weightsvc
from tests.api.problems import assert_problem
from tests.servers import serve_handlers
from weightsvc import AccessError, FormatError, UnavailableError
from weightsvc._registry.protocol import JSON_TYPE, PROBLEM_TYPE, PROTOCOL, PROTOCOL_HEADER


@contextlib.contextmanager
def answering(status, headers):
    """Yield the URL of a server that gives every request one answer, and the methods that it was sent."""
    methods = []

    def answer(handler):
        methods.append(handler.command)
        handler.send_response(status)
        for name, value in headers.items():
            handler.send_header(name, value)
        handler.end_headers()
        handler.wfile.write(b"{}")

    with serve_handlers(do_GET=answer, do_DELETE=answer) as address:
        yield f"http://{address}/old", methods


@pytest.mark.parametrize(
    ("status", "headers", "spoken", "older"),
    [
        (200, {"Content-Type": JSON_TYPE}, 1, "server"),
        (404, {"Content-Type": PROBLEM_TYPE}, 1, "server"),
        (400, {"Content-Type": PROBLEM_TYPE, PROTOCOL_HEADER: "10"}, 10, "client"),
    ],
)
def test_the_client_refuses_another_protocol_before_it_changes_anything(status, headers, spoken, older):
    with answering(status, headers) as (url, methods):
        message = (
            f"This client and the server {url} do not fit: the client speaks protocol {PROTOCOL}, and the "
            f"server protocol {spoken}. Upgrade weightsvc on the {older}."
        )
        registry = weightsvc.connect(url)
        for call in (registry.models, lambda: registry.delete("net")):
            with pytest.raises(FormatError, match=re.escape(message)):
                call()
    # Each of the two calls asks twice, since the first answer might only have been cut short.
    assert methods == ["GET"] * 4


@pytest.mark.parametrize(
    ("status", "media_type", "error", "message"),
    [
        (200, "text/html", UnavailableError, "does not look like a weightsvc server"),
        (404, "text/html", UnavailableError, "does not look like a weightsvc server"),
        (403, JSON_TYPE, AccessError, "refuses the request: it answered 403"),
        (500, JSON_TYPE, UnavailableError, "is not available: it answered 500"),
    ],
)
def test_a_proxy_or_another_site_is_not_taken_for_an_old_server(status, media_type, error, message):
    with answering(status, {"Content-Type": media_type}) as (url, _), pytest.raises(error, match=message):
        weightsvc.connect(url).models()


def test_the_server_refuses_a_newer_client_on_every_route(server):
    refusal = server.get("/v1/models", **{PROTOCOL_HEADER: "10"})
    assert_problem(refusal, 400, "bad_format", f"protocol 10, and the server protocol {PROTOCOL}. Upgrade")
    assert refusal.json()["detail"].endswith("on the server.")
    assert refusal.headers[PROTOCOL_HEADER] == str(PROTOCOL)


def test_only_the_clients_own_routes_need_a_protocol(server):
    weightsvc.save({"w": 1}, f"{server.url}/spoken")
    for path in ("", "/manifest", "/lookup?name=w", "/variables/w"):
        assert server.get(f"/v1/models/spoken/versions/1{path}").status == 200
    for method, path in (("POST", "uploads"), ("POST", "versions/1/read"), ("PUT", "drafts/d")):
        refusal = server.request(method, f"/v1/models/spoken/{path}")
        assert_problem(refusal, 400, "bad_format", "the client speaks protocol 1")
        assert refusal.json()["detail"].endswith("Upgrade weightsvc on the client.")
