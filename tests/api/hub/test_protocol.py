"""The routes under /hub, by plain requests: names, revisions, errors, tokens and ranges."""

import subprocess

import pytest
import safetensors.numpy
import urllib3

import weightsvc
from tests.api.problems import assert_problem
from tests.servers import serve_in_process, serve_in_thread
from tests.store.operations import run_recover
from tests.values import assert_same, counting, flip_bit
from weightsvc._sources import backend_for

VALUES = counting(30_000)
FILES = {"config.json": b"{}", "page.html": b"<script>alert(1)</script>", "a/b/c.txt": b"c"}
WEIGHTS = "/hub/net/resolve/prod/model.safetensors"
ROUTES = [
    ("GET", "/hub/api/models/{}"),
    ("GET", "/hub/api/models/weightsvc/{}/revision/prod"),
    ("GET", "/hub/api/models/{}/tree/absent/a"),
    ("GET", "/hub/api/models/{}/refs"),
    ("GET", "/hub/api/models/{}/commits/main"),
    ("GET", "/hub/api/models/{}/auth-check"),
    ("POST", "/hub/api/models/{}/paths-info/1"),
    ("HEAD", "/hub/{}/resolve/main/config.json"),
    ("GET", "/hub/{}/resolve/-/config.json"),
]


@pytest.fixture(scope="module")
def hub(tmp_path_factory):
    """A server whose net:1 is tagged prod, and is not the latest."""
    directory = tmp_path_factory.mktemp("hub")
    registry = weightsvc.connect(directory)
    registry.save({"w": VALUES}, "net:prod", files=FILES)
    registry.save({"w": counting(3)}, "net", files=FILES)
    with serve_in_thread(directory) as server:
        yield server


def commit_at(server, repository, revision):
    answer = server.request("HEAD", f"/hub/{repository}/resolve/{revision}/config.json")
    return answer.headers.get("X-Repo-Commit") or answer.headers["X-Error-Code"]


def test_a_revision_is_a_tag_a_number_or_a_commit(hub):
    first, second = (version.digest[:40] for version in weightsvc.connect(hub.directory).versions("net"))
    assert [commit_at(hub, "net", each) for each in ("prod", "1", first)] == [first] * 3
    assert [commit_at(hub, "weightsvc/net", each) for each in ("main", "latest")] == [second] * 2
    assert hub.get("/hub/api/models/net?blobs=true&expand=a&expand=b").json()["sha"] == second
    # Only /hub takes `main` for `latest`.
    assert hub.get("/v1/models/net/versions/main").status == 404


def test_a_tag_named_main_wins_and_a_model_may_be_named_like_a_route(hub):
    registry = weightsvc.connect(hub.directory)
    for model in ("weightsvc", "resolve"):
        commit = registry.save({"w": counting(1)}, f"{model}:main", files=FILES).digest[:40]
        registry.save({"w": counting(2)}, model, files=FILES)
        for repository in (model, f"weightsvc/{model}"):
            assert commit_at(hub, repository, "main") == commit
            assert hub.get(f"/hub/api/models/{repository}/revision/main").json()["sha"] == commit


@pytest.mark.slow
def test_a_commit_never_names_other_files(registry_path):
    registry = weightsvc.connect()
    for size in (1, 2):
        registry.save({"w": counting(size)}, "net", files=FILES)
    with serve_in_thread(registry_path) as server:
        kept, deleted = commit_at(server, "net", "1"), commit_at(server, "net", "2")
        registry.delete("net:2")
        # Not even a tag of that spelling stands for it.
        registry.save({"w": counting(3)}, f"net:{deleted}", files=FILES)
        assert commit_at(server, "net", deleted) == "RevisionNotFound"
    for file in registry_path.glob("catalog.sqlite*"):
        file.unlink()
    run_recover()
    with serve_in_thread(registry_path) as server:
        assert commit_at(server, "net", kept) == commit_at(server, "net", "1") == kept
        assert commit_at(server, "net", deleted) == "RevisionNotFound"


@pytest.mark.parametrize(
    ("method", "path", "status", "code", "cause"),
    [
        ("HEAD", "absent/resolve/main/f", 404, "RepoNotFound", "no model 'absent'"),
        ("HEAD", "%C3%BC%0A/resolve/1/f", 404, "RepoNotFound", r"no model '\xfc\n'"),
        ("HEAD", "google/net/resolve/main/config.json", 404, "RepoNotFound", "weightsvc/NAME"),
        ("GET", "api/datasets/net", 404, "RepoNotFound", "only models"),
        ("HEAD", "net/resolve/3/f", 404, "RevisionNotFound", "The newest is net:2"),
        ("GET", "api/models/net/revision/refs%2Fpr%2F1", 404, "RevisionNotFound", "'refs/pr/1'"),
        ("HEAD", "net/resolve/1/a", 404, "EntryNotFound", "net:1 has no file 'a'"),
        ("HEAD", "net/resolve/1/" + "%E2%82%AC" * 3000, 404, "EntryNotFound", "no file"),
        ("GET", "api/models/net/tree/1/config.json", 404, "EntryNotFound", "no directory"),
        ("GET", "api/models/net/tree/1?recursive=perhaps", 400, "bad_format", "recursive"),
        ("GET", "api/models/net/xet-read-token/main", 404, "not_found", "only serves"),
        ("HEAD", "api/telemetry/transformers", 404, "not_found", "only serves"),
        ("PUT", "net/resolve/1/config.json", 405, "bad_format", "only reads"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_an_error_is_in_the_headers(hub, method, path, status, code, cause):
    answer = hub.request(method, f"/hub/{path}")
    assert (answer.status, answer.headers["X-Error-Code"]) == (status, code)
    assert cause in answer.headers["X-Error-Message"]
    assert len(answer.headers["X-Error-Message"]) <= 2000
    assert ("X-Repo-Commit" in answer.headers) == (code == "EntryNotFound")


def test_a_tree(hub):
    def listed(path):
        return [(each["path"], each["type"]) for each in hub.get(f"/hub/api/models/net/tree/1{path}").json()]

    assert [path for path, _ in listed("")] == ["a", "config.json", "model.safetensors", "page.html"]
    assert listed("/a?recursive=True&expand=False") == [("a/b", "directory"), ("a/b/c.txt", "file")]


def test_head_and_ranges(hub):
    whole, head = hub.get(WEIGHTS), hub.request("HEAD", WEIGHTS)
    assert_same(safetensors.numpy.load(whole.data)["w"], VALUES)
    etag = whole.headers["ETag"]
    assert (head.headers["ETag"], int(head.headers["Content-Length"])) == (etag, len(whole.data))
    part = hub.get(WEIGHTS, Range="bytes=5-100002", If_Range=etag)
    assert (part.status, part.data) == (206, whole.data[5:100_003])
    assert hub.get(WEIGHTS, Range="bytes=5-", If_Range='"other"').data == whole.data
    assert hub.get(WEIGHTS, If_None_Match=etag).status == 304
    assert_problem(hub.get(WEIGHTS, Range=f"bytes={len(whole.data)}-"), 416, "bad_format")


def test_no_browser_would_run_a_file(hub):
    headers = hub.get("/hub/net/resolve/1/page.html").headers
    assert headers["Content-Type"] == "application/octet-stream"
    assert headers["Content-Disposition"].startswith("attachment")
    assert (headers["Content-Security-Policy"], headers["X-Content-Type-Options"]) == ("sandbox", "nosniff")


def test_without_tokens_only_the_own_user_is_answered(hub):
    assert hub.get(WEIGHTS, Authorization="Bearer hf_of_another_hub").status == 200
    refused = hub.get(WEIGHTS, Authorization="Bearer hf_of_another_hub", X_Forwarded_For="127.0.0.1")
    assert (refused.status, refused.headers["X-Error-Code"]) == (403, "RepoNotFound")
    assert "weightsvc token create" in refused.headers["X-Error-Message"]


def test_a_version_says_how_it_loads(hub):
    registry = weightsvc.connect(hub.directory)
    config = b'{"model_type": "bert", "architectures": ["BertModel"]}'
    for model in ("bert", "not--on-the-hub"):
        registry.save({"w": counting(1)}, model, files={"config.json": config})
    registry.save({"words": counting(2, dtype="string")}, "words", files=FILES)
    bert, misnamed, words = (
        hub.get(f"/v1/models/{model}/versions/latest/hub").json()
        for model in ("bert", "not--on-the-hub", "words")
    )
    assert 'from_pretrained("weightsvc/bert", revision="1")' in bert["code"]
    assert (bert["commit"], bert["refusal"]) == (commit_at(hub, "bert", "1"), None)
    assert misnamed["code"] is words["code"] is None
    assert "words" in words["refusal"]


@pytest.mark.slow
def test_damage_cuts_a_download_short(own_server):
    values = counting(2_000_000)
    weightsvc.connect(own_server.directory).save({"w": values}, "net:prod", files=FILES)
    for pack in (own_server.directory / "packs").rglob("*"):
        if pack.is_file() and (offset := pack.read_bytes().find(values[-8:].tobytes())) >= 0:
            flip_bit(pack, offset)
    with pytest.raises(urllib3.exceptions.ProtocolError, match="IncompleteRead"):
        own_server.get(WEIGHTS)
    resumed = own_server.get(WEIGHTS, Range="bytes=-1000")
    assert (resumed.status, resumed.headers["X-Error-Code"]) == (500, "corruption")


@pytest.mark.slow
def test_tokens_and_the_log(registry_path):
    for model in ("secret", "team-a"):
        weightsvc.save({"w": counting(3)}, f"{model}:prod", files=FILES)
    upkeep = backend_for().upkeep
    everything, confined = (upkeep.create_token("", "read", models, None)[1] for models in ("*", "team-*"))
    with serve_in_process(registry_path, stderr=subprocess.PIPE, WEIGHTSVC_ACCESS_LOG="on") as server:

        def ask(token, method, path, model):
            """Return all of an answer but its date, with the model's name left out."""
            answer = server.request(method, path.format(model), headers={"Authorization": f"Bearer {token}"})
            del answer.headers["Date"]
            return repr((answer.status, answer.headers, answer.data)).replace(model, "")

        for route in ROUTES:
            assert "RepoNotFound" not in ask(everything, *route, "secret") + ask(confined, *route, "team-a")
            absent = ask(everything, *route, "secrex")
            assert absent.startswith("(404")
            assert ask(confined, *route, "secret") == ask(confined, *route, "team-b") == absent
            assert ask("hf_of_another_hub", *route, "secret").startswith("(401")
        metrics = server.get("/metrics", Authorization=f"Bearer {everything}").data.decode()
        server.process.terminate()
        log = server.process.stderr.read()
    assert 'route="/hub/{repository}/resolve/{revision}/{path}"' in metrics
    assert "team-a" not in metrics
    assert "/hub/secret/resolve/main/config.json" in log
    assert not any(token in log for token in (everything, confined, "hf_of_another_hub"))
