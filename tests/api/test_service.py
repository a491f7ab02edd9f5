"""What holds for every route: the OpenAPI document, origins, errors, and input that would be ignored."""

import json
from pathlib import Path

import pytest

import weightsvc
from tests.api.problems import assert_problem
from tests.servers import serve_in_thread


def test_the_committed_openapi_document_is_current(server):
    committed = json.loads((Path(__file__).parents[2] / "api/openapi.json").read_text())
    assert committed == server.get("/openapi.json").json(), "Run `make openapi`."


def test_readiness_looks_at_the_registry(own_server):
    assert own_server.get("/readyz").status == 200
    (own_server.directory / "weightsvc.json").unlink()
    assert_problem(own_server.get("/readyz"), 503, "unavailable")
    assert own_server.get("/healthz").status == 200


@pytest.mark.parametrize(
    "headers",
    [{"Host": "rebound.example"}, {"Host": "["}, {"Origin": "http://page.example"}, {"Origin": "null"}],
)
def test_a_foreign_host_or_origin_is_refused(server, headers):
    assert_problem(server.get("/v1/models", **headers), 403, "access", "on its own machine")


def test_its_own_origin_is_accepted(server):
    assert server.get("/v1/models", Origin=server.url).status == 200
    assert server.get("/v1/models", Host="localhost:8470").status == 200


def test_every_error_is_a_problem_document(server):
    assert_problem(server.get("/v2"), 404, "not_found", "no route GET '/v2'")
    assert_problem(server.request("PATCH", "/v1/models"), 405, "bad_format")
    assert_problem(server.get("/v1/models/a%20b/versions"), 400, "bad_format", "cannot name a model")
    assert_problem(server.request("PUT", "/v1/models/a/tags/b", body=b"{"), 400, "bad_format", "Send JSON")


@pytest.fixture(scope="module")
def stocked(tmp_path_factory):
    """A server with two versions, which a gc or a deletion that was not refused would take."""
    with serve_in_thread(tmp_path_factory.mktemp("stocked")) as server:
        for number in range(2):
            weightsvc.save({"w": [number, 7]}, f"{server.url}/net")
        yield server


@pytest.mark.parametrize(
    ("method", "path", "body", "detail"),
    [
        (
            "POST",
            "/v1/gc?keep_last=1&dry-run=true",
            None,
            "'dry-run' is not known. This route takes keep_last",
        ),
        ("POST", "/v1/gc?keep_last=1", {"dry_run": True}, "has a body, which would not be read"),
        ("DELETE", "/v1/models/net?dry_run=true", None, "'dry_run' is not known"),
        ("GET", "/v1/models/net/versions/1/variables/w?row=1", None, "'row' is not known"),
        ("GET", "/v1/models/net/versions/1/variables/w?rows=0&rows=1", None, "'rows' is given 2 times"),
        ("GET", "/v1/models/net/versions/1?scope=w", None, "takes no query"),
    ],
)
def test_what_a_route_would_not_read_is_refused(stocked, method, path, body, detail):
    assert_problem(stocked.request(method, path, json=body), 400, "bad_format", detail)
    assert len(weightsvc.connect(stocked.url).versions("net")) == 2
