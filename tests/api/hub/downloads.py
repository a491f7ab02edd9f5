"""What any release of huggingface_hub can do with /hub. test_clients.py runs these."""

import json
import os
import time
from pathlib import Path
from urllib.parse import urlsplit

import huggingface_hub
import pytest
import safetensors.numpy
from huggingface_hub import HfApi, HfFileSystem, constants, errors, hf_hub_download, snapshot_download

import weightsvc
from tests.relay import Relay, once
from tests.values import assert_same, counting, flip_bit
from weightsvc._formats import folder_listing

WEIGHTS = {"a": counting(300, 4), "b": counting(300, 4, start=1), "c": counting(300, 4, start=2)}
FILES = {"config.json": b"{}", "notes/ü 100%.txt": b"odd", "notes/deep/empty": b""}
IS_OLDER = huggingface_hub.__version__.startswith("0.")


@pytest.fixture(scope="module", autouse=True)
def net(registry):
    first = registry.save(WEIGHTS, "my-net:prod", files=FILES)
    registry.save({"a": counting(2)}, "my-net", files={"config.json": b"{}"})
    registry.save(WEIGHTS, "secret", files=FILES)
    return first


@pytest.fixture(autouse=True)
def _quick_retries(monkeypatch):
    monkeypatch.setattr(constants, "DOWNLOAD_CHUNK_SIZE", 65536)
    monkeypatch.setattr(time, "sleep", lambda _: None)


def contents(folder):
    paths = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths}


@pytest.mark.parametrize("name", ["my-net", "weightsvc/my-net"])
def test_a_snapshot_is_what_pull_writes(net, name, tmp_path):
    net.export(f"{tmp_path}/pulled/")
    assert contents(snapshot_download(name, revision="prod")) == contents(tmp_path / "pulled")
    assert set(contents(snapshot_download(name))) == {"config.json", "model.safetensors"}
    snapshot_download(name, revision="1", local_dir=tmp_path / "local", allow_patterns="notes/*")
    assert (tmp_path / "local/notes/ü 100%.txt").read_bytes() == b"odd"


def test_after_a_tag_moves_only_the_changed_shard_is_fetched(hub, registry, monkeypatch):
    monkeypatch.setattr(folder_listing, "SHARD_BYTES", 5000)
    registry.save(WEIGHTS, "my-sharded:prod", files={"config.json": b"{}"})
    snapshot_download("my-sharded", revision="prod")
    changed = WEIGHTS | {"b": -WEIGHTS["b"]}
    registry.save(changed, "my-sharded:prod", files={"config.json": b"{}"}, metadata={"step": 2})
    hub.requests.clear()
    folder = Path(snapshot_download("my-sharded", revision="prod"))

    shards = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    assert len(set(shards.values())) == 3
    fetched = [path for method, path in hub.requests if method == "GET" and "/resolve/" in path]
    assert [path.rpartition("/")[2] for path in fetched] == [shards["b"]]
    for name, shard in shards.items():
        assert_same(safetensors.numpy.load_file(folder / shard)[name], changed[name])


def test_an_interrupted_download_resumes(registry):
    values = counting(2_000_000)
    registry.save({"w": values}, "my-long", files={"config.json": b"{}"})
    address = urlsplit(constants.ENDPOINT)
    with Relay(address.port) as relay:
        relay.meddle = once(lambda *_: relay.received > 5_000_000, lambda _: None)

        def download():
            return hf_hub_download("my-long", "model.safetensors", endpoint=relay.url + address.path)

        if IS_OLDER:
            # This release resumes only when it is called again.
            with pytest.raises(OSError, match="Connection"):
                download()
        assert_same(safetensors.numpy.load_file(download())["w"], values)
    assert relay.meddle.done
    assert relay.received < 1.1 * values.nbytes


def test_damage_leaves_no_file(hub, registry, tmp_path):
    packs_before = set((hub.directory / "packs").rglob("*"))
    values = counting(2_000_000, start=7)
    registry.save({"w": values}, "my-damaged", files={"config.json": b"{}"})
    for pack in set((hub.directory / "packs").rglob("*")) - packs_before:
        if pack.is_file() and (offset := pack.read_bytes().find(values[-8:].tobytes())) >= 0:
            flip_bit(pack, offset)
    with pytest.raises(Exception, match=r"damaged|IncompleteRead|complete message"):
        hf_hub_download("my-damaged", "model.safetensors", local_dir=tmp_path)
    assert not (tmp_path / "model.safetensors").exists()


def test_a_tag_on_what_cannot_be_served_does_not_fall_back_on_the_cache(registry):
    registry.save(WEIGHTS, "my-odd:prod", files=FILES)
    snapshot_download("my-odd", revision="prod")
    registry.save({"words": counting(3, dtype="string")}, "my-odd:prod", files=FILES)
    with pytest.raises(errors.RevisionNotFoundError, match=r"my-odd:2 cannot be served.*words"):
        snapshot_download("my-odd", revision="prod")
    with pytest.raises(errors.RevisionNotFoundError, match="cannot be served"):
        hf_hub_download("my-odd", "model.safetensors", revision="prod")


@pytest.mark.parametrize(
    ("changes", "error", "cause"),
    [
        ({"repo_id": "my-absent"}, errors.RepositoryNotFoundError, "no model 'my-absent'"),
        ({"repo_id": "secret"}, errors.RepositoryNotFoundError, "no model 'secret'"),
        ({"repo_id": "google/my-net"}, errors.RepositoryNotFoundError, "unset HF_ENDPOINT"),
        ({"repo_type": "dataset"}, errors.RepositoryNotFoundError, "unset HF_ENDPOINT"),
        ({"token": "hf_of_another_hub"}, errors.RepositoryNotFoundError, "Set HF_TOKEN"),
        ({"token": False}, errors.RepositoryNotFoundError, "needs a token"),
        ({"revision": "prd"}, errors.RevisionNotFoundError, "'prod'"),
        ({"revision": "refs/pr/1"}, errors.RevisionNotFoundError, "refs"),
        ({"revision": "0" * 40}, errors.RevisionNotFoundError, "No version"),
    ],
)
def test_an_error_has_its_class_and_its_cause(changes, error, cause, tmp_path):
    arguments = {"repo_id": "my-net", "cache_dir": tmp_path, **changes}
    with pytest.raises(error, match=cause):
        hf_hub_download(filename="config.json", **arguments)
    with pytest.raises(error, match=cause):
        snapshot_download(**arguments)


def test_what_clients_ask_on_the_way(net):
    api, commit = HfApi(), net.digest[:40]
    assert api.whoami()["name"] == "reader"
    api.auth_check("my-net")
    assert (api.repo_exists("my-net"), api.repo_exists("secret")) == (True, False)
    assert (api.file_exists("my-net", "config.json"), api.file_exists("my-net", "absent")) == (True, False)
    assert api.model_info("my-net", revision="prod", expand=["sha", "siblings"]).sha == commit

    refs = api.list_repo_refs("my-net", include_pull_requests=True)
    assert [(tag.name, tag.target_commit) for tag in refs.tags] == [("prod", commit)]
    commits = api.list_repo_commits("my-net")
    assert [each.commit_id for each in commits] == [refs.branches[0].target_commit, commit]
    assert [each.title for each in api.list_repo_commits("my-net", revision="prod")] == ["my-net:1"]

    listed = api.list_repo_tree("my-net", "notes", revision="prod", expand=True)
    assert {each.path for each in listed} == {"notes/deep", "notes/ü 100%.txt"}
    found = api.get_paths_info("my-net", ["notes", "config.json", "absent"], revision="prod", expand=True)
    assert [type(each).__name__ for each in found] == ["RepoFolder", "RepoFile"]
    with pytest.raises(errors.EntryNotFoundError):
        list(api.list_repo_tree("my-net", "additional_chat_templates"))

    tensors = api.get_safetensors_metadata("my-net", revision="prod").weight_map
    assert set(tensors) == set(WEIGHTS)


def test_the_file_system_that_vllm_lists():
    files = HfFileSystem()
    assert files.glob("weightsvc/my-net@prod/*.safetensors") == ["weightsvc/my-net@prod/model.safetensors"]
    assert files.read_bytes("weightsvc/my-net@prod/notes/ü 100%.txt") == b"odd"


def test_a_write_is_refused_at_once(hub):
    hub.requests.clear()
    with pytest.raises(errors.HfHubHTTPError, match="weightsvc push"):
        HfApi().create_repo("my-new", exist_ok=True)
    with pytest.raises(errors.HfHubHTTPError, match="weightsvc push"):
        HfApi().upload_file(path_or_fileobj=b"1", path_in_repo="one", repo_id="my-net")
    assert len(hub.requests) == 2


def test_a_server_without_tokens_ignores_the_clients(own_server):
    weightsvc.save(WEIGHTS, f"{own_server.url}/open", files=FILES)
    folder = snapshot_download("open", endpoint=f"{own_server.url}/hub", token="hf_of_another_hub")
    assert set(contents(folder)) == {*FILES, "model.safetensors"}


def test_our_own_source(net, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", os.fspath(tmp_path))
    opened = weightsvc.open("hf://weightsvc/my-net@prod")
    assert_same(opened["b"][100:102], WEIGHTS["b"][100:102])
    assert not weightsvc.diff(opened, net).changed
    assert opened.files["config.json"] == b"{}"
    with pytest.raises(weightsvc.NotFoundError, match="Did you mean 'prod'"):
        weightsvc.open("hf://weightsvc/my-net@prd")
