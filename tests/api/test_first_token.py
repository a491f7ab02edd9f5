"""`serve --first-token`, with which the image starts."""

import json
import os
import stat
from unittest import mock

import pytest
from weightsvc_api._first_token import holds_a_token, make_first_token

from tests.servers import serve_in_process, serve_in_thread
from weightsvc import AccessError
from weightsvc._sources import backend_for
from weightsvc._store import journal
from weightsvc._store.catalog import tokens
from weightsvc._store.persistence import Persistence


@pytest.fixture
def persistence(registry_path):
    made = Persistence(registry_path)
    made.prepare(create=True)
    return made


def test_the_secret_is_in_a_private_file_and_in_no_log(tmp_path):
    path = tmp_path / "r/admin-token"
    with (
        (tmp_path / "log").open("w") as log,
        serve_in_process(tmp_path / "r", "--first-token", stderr=log, WEIGHTSVC_ACCESS_LOG="on") as server,
    ):
        assert f"`cat {path}`" in server.said[0]
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
        secret = path.read_text().strip()
        headers = {"Authorization": f"Bearer {secret}"}
        assert server.get(f"/v1/models?cursor={secret}", **headers).status == 200
        assert server.request("DELETE", f"/v1/tokens/{secret}", headers=headers).status == 404
    with serve_in_thread(tmp_path / "r") as restarted:
        assert restarted.get("/v1/models").status == 401
    lines = (tmp_path / "log").read_text()
    assert secret not in lines + "".join(server.said)
    assert [(line["path"], line["status"]) for line in map(json.loads, lines.splitlines())] == [
        ("/v1/models", 200),
        ("/v1/tokens/{id}", 404),
    ]


def test_only_one_token_is_ever_made(persistence, registry_path):
    path, upkeep = registry_path / "admin-token", backend_for().upkeep
    make_first_token(persistence, path)
    secret = path.read_text()
    make_first_token(persistence, path)
    assert (path.read_text(), holds_a_token(persistence, path)) == (secret, True)
    upkeep.revoke_token(upkeep.list_tokens()[0].id)
    assert not holds_a_token(persistence, path)
    path.unlink()
    make_first_token(persistence, path)
    assert (path.exists(), len(upkeep.list_tokens())) == (False, 1)


@pytest.mark.parametrize(("owner", "step"), [(os, "fdopen"), (tokens, "create"), (journal, "write")])
def test_a_start_that_ends_midway_is_made_good_by_the_next(persistence, registry_path, owner, step):
    path, original = registry_path / "admin-token", getattr(owner, step)

    def end_after_it(*arguments):
        getattr(original(*arguments), "close", lambda: None)()
        raise KeyboardInterrupt

    with mock.patch.object(owner, step, end_after_it), pytest.raises(KeyboardInterrupt):
        make_first_token(persistence, path)
    restarted = Persistence(registry_path)
    assert not holds_a_token(restarted, path)
    make_first_token(restarted, path)
    assert (holds_a_token(restarted, path), len(backend_for().upkeep.list_tokens())) == (True, 1)


def test_a_link_in_the_files_place_is_not_followed(persistence, registry_path, tmp_path):
    (tmp_path / "public").write_text("")
    (registry_path / "admin-token").symlink_to(tmp_path / "public")
    make_first_token(persistence, registry_path / "admin-token")
    assert (tmp_path / "public").read_text() == ""


def test_without_a_place_for_the_file_no_token_is_made(persistence, registry_path):
    (registry_path / "admin-token").mkdir()
    with pytest.raises(AccessError, match=r"Cannot write the first token.*WEIGHTSVC_ADMIN_TOKEN"):
        make_first_token(persistence, registry_path / "admin-token")
    with persistence.reading() as connection:
        assert not tokens.were_ever_made(connection)


@pytest.mark.slow
def test_with_its_registry_on_s3_the_directory_holds_only_the_token(shared_persistence, tmp_path):
    with serve_in_process(tmp_path / "new", "--first-token", **shared_persistence) as server:
        [path] = (tmp_path / "new").iterdir()
        assert server.get("/v1/tokens", Authorization=f"Bearer {path.read_text().strip()}").status == 200
