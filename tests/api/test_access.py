"""Tokens, roles, and what a token cannot learn of other models."""

import json
import re
from datetime import UTC, datetime, timedelta
from unittest import mock

import pytest
import urllib3
from weightsvc_api import _access

import weightsvc
from tests.api.problems import assert_problem
from tests.cli.commands import run_cli
from tests.servers import OUR_PROTOCOL, serve_in_process, serve_in_thread
from tests.services import self_signed
from tests.values import counting
from weightsvc import AccessError
from weightsvc._registry.chunking import digest_of
from weightsvc._sources import backend_for

SECRET_VALUES = counting(9, start=12345)
VARIABLE = "/v1/models/secret/versions/1/variables/w"

# Written out here, so that the test does not take the server's word for it. All else needs "write".
NEEDS_ADMIN = (
    r"(DELETE /v1/models/\{model\}(/versions/\{version\})?|\w+ /v1/(tokens.*|gc|check)|POST .*/undelete)"
)
NEEDS_READ = r"(GET /(v1/models.*|metrics)|POST .*/versions/.*/(read|rows/.*|patches))"
PUBLIC = r"GET /(healthz|readyz)"


@pytest.fixture
def guarded(registry_path):
    weightsvc.save({"w": SECRET_VALUES}, "secret:prod")
    weightsvc.save({"w": counting(3)}, "team-a")
    with serve_in_thread(registry_path, WEIGHTSVC_ADMIN_TOKEN="first-admin") as server:
        yield server


def make(role, models="*", expires=None):
    return backend_for().upkeep.create_token("", role, models, expires)[1]


def ask(server, token, method, path, **options):
    headers = {"Content-Type": "application/json", **OUR_PROTOCOL}
    if token:
        headers["Authorization"] = f"Bearer {token}"
    return server.request(method, path, headers=headers, **options)


def test_every_route_with_every_role(guarded):
    ranks = {"read": 1, "write": 2, "admin": 3}
    callers = [(None, 0, False), ("wrong", 0, False)]
    callers += [
        (make(role, models), rank, models != "*")
        for role, rank in ranks.items()
        for models in ("*", "team-*")
    ]
    routes = [
        (m.upper(), path)
        for path, methods in guarded.get("/openapi.json").json()["paths"].items()
        for m in methods
    ]
    assert len(routes) > 30
    for method, path in routes:
        patterns = {0: PUBLIC, 3: NEEDS_ADMIN, 1: NEEDS_READ, 2: ".*"}
        needed = next(rank for rank, pattern in patterns.items() if re.fullmatch(pattern, f"{method} {path}"))
        url = path.format(
            model="absent", version=1, name="w", path="f", tag="t", draft="d", upload="0" * 32, id="none"
        )
        body = b"{}" if method in ("PUT", "POST") else None
        for token, rank, is_confined in callers:
            status = ask(guarded, token, method, url, body=body).status
            is_foreign = is_confined and ("{model}" in path or needed == 3 or path == "/metrics")
            if needed and not rank:
                assert status == 401, (method, path)
            elif needed and (rank < needed or is_foreign):
                assert status == 403, (method, path, rank)
            else:
                assert status not in (401, 403, 500), (method, path, rank)


def test_a_confined_token_learns_nothing_of_other_models(guarded):
    token = make("admin", "team-*")
    registry = weightsvc.connect(guarded.url, token=token)
    assert registry.models() == ["team-a"]
    assert ask(guarded, token, "GET", "/v1/models?limit=1").json()["next"] is None
    with pytest.raises(weightsvc.NotFoundError) as raised:
        registry.open("team-secret:1")
    assert "'secret'" not in str(raised.value)

    # Not even from the memory of an answer to someone who may.
    assert ask(guarded, "first-admin", "GET", VARIABLE).status == 200
    for path in (VARIABLE, "/v1/models/team-a/versions/1/diff?against=secret:1"):
        present, absent = (
            ask(guarded, token, "GET", path.replace("secret", name)) for name in ("secret", "hidden")
        )
        assert_problem(present, 403, "access")
        assert present.data.replace(b"secret", b"hidden") == absent.data
    assert_problem(ask(guarded, token, "GET", "/metrics"), 403, "access", "concerns every model")


@pytest.mark.parametrize(
    ("query", "expected"),
    [("", [("tag", "4"), ("untag", "3"), ("tag", "2"), ("save", None)]), ("&tag=b", [("tag", None)])],
)
def test_history_cursors_count_only_the_models_own_changes(guarded, query, expected):
    registry, token = weightsvc.connect(), make("read", "team-*")
    registry.tag("team-a:1", "a")
    registry.tag("secret:1", "between")
    backend_for().remove_tag("team-a", "a")
    registry.tag("team-a:1", "b")
    seen, cursor = [], ""
    while cursor is not None:
        page = ask(guarded, token, "GET", f"/v1/models/team-a/history?limit=1&cursor={cursor}{query}").json()
        cursor = page["next"]
        seen.append((page["items"][0]["action"], cursor))
        # A change between two pages shifts nothing.
        registry.tag("team-a:1", f"later-{len(seen)}")
    assert seen == expected


def test_knowing_a_digest_gives_nothing(guarded):
    token, digest = make("write", "team-*"), digest_of(SECRET_VALUES.tobytes())
    backend = backend_for(guarded.url, token)
    manifest = backend_for().read_manifest("secret", "1")[2]
    upload = backend.begin_upload("team-b")
    assert backend.missing_chunks("team-b", upload, [digest]) == [digest]
    with pytest.raises(weightsvc.ConflictError, match="was not uploaded"):
        backend.commit_upload("team-b", upload, manifest, None)
    part = {"name": "w", "dtype": "float32", "offset": [0], "shape": [9], "variable_shape": [9]}
    claim = {"upload": backend.drafts.join("team-b", "d"), "part": part, "digests": [digest.hex()]}
    assert_problem(
        ask(guarded, token, "POST", "/v1/models/team-b/drafts/d/parts", json=claim), 409, "conflict"
    )
    with pytest.raises(weightsvc.NotFoundError, match="No open upload"):
        backend.missing_chunks("team-b", backend_for().begin_upload("secret"), [digest])

    registry = weightsvc.connect(guarded.url, token=token)
    registry.save({"theirs": SECRET_VALUES, "ours": counting(3)}, "team-b")
    # The token had to send the hidden model's chunk, but not that of its own.
    assert weightsvc.connect().versions("team-b")[0].new_size == SECRET_VALUES.nbytes


def assert_reads(server, secret):
    """Read twice, so that the server answers from what it has cached of the token and the version."""
    for _ in range(2):
        assert ask(server, secret, "GET", f"{VARIABLE}?format=raw").data == SECRET_VALUES.tobytes()


def test_a_token_in_use_stops_working_once_it_is_revoked(guarded, registry_path):
    token, secret = backend_for().upkeep.create_token("", "read", "*", None)
    assert_reads(guarded, secret)
    backend_for().upkeep.revoke_token(token.id)
    assert_problem(ask(guarded, secret, "GET", VARIABLE), 401, "unauthenticated", "was revoked")
    assert secret.encode() not in (registry_path / "catalog.sqlite").read_bytes()


def test_a_token_in_use_works_until_the_moment_that_it_expires(guarded, monkeypatch):
    end = datetime.now(UTC).replace(microsecond=0) + timedelta(days=1)
    secret = make("read", expires=end)
    clock = mock.Mock()
    monkeypatch.setattr(_access, "datetime", clock)
    clock.now.return_value = end - timedelta(seconds=1)
    assert_reads(guarded, secret)
    clock.now.return_value = end
    assert_problem(ask(guarded, secret, "GET", VARIABLE), 401, "unauthenticated", "has expired")


def test_the_first_token_locks_a_running_server_for_good(own_server):
    assert own_server.get("/v1/models").status == 200
    secret = run_cli(
        "token", "create", "ci", "--role", "admin", "--expires", "30d", "--registry", own_server.directory
    ).stdout.strip()
    assert own_server.get("/v1/models").headers["WWW-Authenticate"] == "Bearer"
    assert (
        own_server.get("/v1/models", Authorization=f"Bearer {secret}", Host="weights.example").status == 200
    )

    def over_http(*arguments, **options):
        environment = {"WEIGHTSVC_TOKEN": secret}
        return run_cli("token", *arguments, "--registry", own_server.url, environment=environment, **options)

    [listed] = json.loads(over_http("list", "--json").stdout)
    assert (listed["name"], listed["role"], secret in str(listed)) == ("ci", "admin", False)
    over_http("revoke", listed["id"])
    assert "was revoked" in over_http("list", status=1).stderr
    with serve_in_thread(own_server.directory) as restarted:
        assert restarted.get("/v1/models").status == 401


def test_the_token_goes_only_to_the_default_registry(guarded, monkeypatch):
    monkeypatch.setenv("WEIGHTSVC_TOKEN", "first-admin")
    with pytest.raises(AccessError, match=f"also set WEIGHTSVC_REGISTRY.*{guarded.url}"):
        weightsvc.open(f"{guarded.url}/secret:1")
    monkeypatch.setenv("WEIGHTSVC_REGISTRY", guarded.url)
    assert weightsvc.open(f"{guarded.url}/secret:1").digest == weightsvc.open("secret:prod").digest


def test_no_auth_answers_any_host_but_no_other_sites_pages(tmp_path):
    with serve_in_thread(tmp_path, WEIGHTSVC_NO_AUTH="1") as server:
        assert server.get("/v1/models", Host="lab.example", Origin="http://lab.example").status == 200
        assert_problem(
            server.get("/v1/models", Host="lab.example", Origin="http://page.example"), 403, "access"
        )


def test_a_secret_makes_only_one_token(guarded):
    def create(role):
        headers = {"Authorization": "Bearer first-admin", "Weightsvc-Token-Hash": "ab" * 32}
        wanted = {"role": role, "expires": "2999-01-01T00:00:00.5+02:00"}
        return guarded.request("POST", "/v1/tokens", headers=headers, json=wanted)

    assert create("admin").json()["id"] == create("admin").json()["id"]
    assert_problem(create("read"), 409, "conflict", "Use a new secret")


def test_tls_under_a_path_prefix(tmp_path, monkeypatch):
    certificate, key = self_signed(tmp_path)
    assert "Cannot use the certificate" in run_cli("serve", "--certfile", key, status=1).stderr
    options = ("--certfile", certificate, "--keyfile", key, "--root-path", "/weights")
    with serve_in_process(tmp_path / "r", *options) as server:
        with pytest.raises(weightsvc.UnavailableError, match="CERTIFICATE_VERIFY_FAILED"):
            weightsvc.connect(server.url).models()
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        # Proxies differ in whether they take the prefix off.
        assert (
            weightsvc.save({"w": 7}, f"{server.url}/weights/net")["w"][...]
            == weightsvc.open(f"{server.url}/net:1")["w"][...]
        )
        with urllib3.PoolManager() as pool:
            assert pool.request("GET", f"{server.url}/weights/static/app.js").status == 200
        # Stopping gently would wait half a minute for idle clients to end their TLS sessions.
        server.process.kill()
