"""hf:// sources."""

import json
import os
import pickle
import shutil
import subprocess
import sys

import huggingface_hub
import pytest
from huggingface_hub import constants

import weightsvc
from tests.io.samples import (
    LAYOUTS,
    VALUES,
    assert_a_fork_reads,
    assert_holds,
    overwrite,
    write,
    write_layouts,
)
from tests.io.sites import COMMIT, act_as_hub, serve_site, sign_for_the_range
from tests.servers import free_ports, names_lead_to_loopback, run_cli
from weightsvc import AccessError, FormatError, NotFoundError, UnavailableError

NEWER = "2" * 40


@pytest.fixture
def branches(site, monkeypatch):
    write(site.root / "owner/net" / COMMIT / "model.safetensors")
    (site.root / "owner/net" / COMMIT / "config.json").write_text("{}")
    return act_as_hub(site, monkeypatch, site.root / "cache")


def fill_cache(site):
    cache = site.root / "cache/models--owner--net"
    shutil.copytree(site.root / "owner/net" / COMMIT, cache / "snapshots" / COMMIT)
    (cache / "refs").mkdir()
    (cache / "refs/main").write_text(COMMIT)


def test_every_layout_opens(site, branches):
    write_layouts(site.root / "owner/many" / COMMIT)
    for layout in LAYOUTS:
        assert_holds(f"hf://owner/many/{layout}")


def test_a_repository_is_pushed_with_its_files_and_other_weights_are_not_fetched(site, branches):
    write(site.root / "owner/net" / COMMIT / "tf_model.h5")
    assert dict(weightsvc.save(weightsvc.open("hf://owner/net"), "net").files) == {"config.json": b"{}"}
    assert not any("tf_model" in request.path for request in site.requests)


def test_a_dataset_is_a_repository_too(site, branches):
    write(site.root / "datasets/owner/tables" / COMMIT / "a.npz")
    assert_holds("hf://datasets/owner/tables/a.npz")


def test_a_revision_becomes_a_commit_at_open(site, branches):
    checkpoint = weightsvc.open("hf://owner/net")
    overwrite(site.root / "owner/net" / NEWER / "model.safetensors")
    branches |= {"main": NEWER, "refs/pr/1": COMMIT, "lab/v1": COMMIT}
    assert_a_fork_reads(checkpoint)
    assert_holds(pickle.loads(pickle.dumps(checkpoint)))
    weightsvc.save(checkpoint, "net")
    [parent] = weightsvc.connect().versions("net")[0].parents
    assert parent == f"hf://owner/net@{COMMIT}/model.safetensors"
    for source in (parent, "hf://owner/net@refs/pr/1/model.safetensors", "hf://owner/net@lab%2Fv1"):
        assert_holds(source)
    assert_holds("hf://owner/net", {name: value + 1 for name, value in VALUES.items()})


def test_the_token_goes_to_the_hub_alone(site, branches):
    as_hub = site.rule
    with serve_site(site.root) as cdn:

        def redirect_files(request):
            if "/resolve/" in request.path:
                return 302, {"Location": cdn.url + request.path.replace("/resolve", "")}, b""
            return as_hub(request)

        site.rule = redirect_files
        checkpoint = weightsvc.open("hf://owner/net/model.safetensors")
        assert_holds(checkpoint)
    assert [request.headers["authorization"] for request in site.requests] == ["Bearer hf_made_up"] * 2
    assert {request.headers.get("authorization") for request in cdn.requests} == {None}
    assert b"hf_made_up" not in pickle.dumps(checkpoint)


def test_the_token_crosses_a_network_in_plain_http_only_if_allowed(site, branches, monkeypatch):
    names_lead_to_loopback(monkeypatch)
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(constants, "ENDPOINT", site.url.replace("127.0.0.1", "mirror.test"))
    with pytest.raises(AccessError, match=r"WEIGHTSVC_ALLOW_HTTP.*HF_HUB_DISABLE_IMPLICIT_TOKEN"):
        weightsvc.open("hf://owner/net")
    assert not site.requests
    with monkeypatch.context() as patch:
        patch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        assert_holds("hf://owner/net")
    assert not any("authorization" in request.headers for request in site.requests)

    monkeypatch.setenv("WEIGHTSVC_ALLOW_HTTP", "mirror.test")
    checkpoint = weightsvc.open("hf://owner/net")
    assert site.requests[-1].headers["authorization"] == "Bearer hf_made_up"
    monkeypatch.delenv("WEIGHTSVC_ALLOW_HTTP")
    with pytest.raises(AccessError, match="WEIGHTSVC_ALLOW_HTTP"):
        checkpoint.read()


@pytest.mark.parametrize("variable", ["http_proxy", "all_proxy"])
def test_no_proxy_gets_the_token_in_plain_http(site, branches, variable, monkeypatch):
    monkeypatch.setenv(variable, site.url)
    monkeypatch.setenv("no_proxy", "other.test")
    with pytest.raises(AccessError, match=r"Add 127\.0\.0\.1 to NO_PROXY"):
        weightsvc.open("hf://owner/net")
    assert not site.requests
    monkeypatch.setenv("no_proxy", "other.test, 127.0.0.1")
    assert_holds("hf://owner/net")


def test_the_cache_is_read_where_it_has_the_commit(site, branches):
    fill_cache(site)
    assert_holds("hf://owner/net")
    assert [request.path for request in site.requests] == ["/api/models/owner/net/revision/main"]
    write(site.root / "owner/net" / NEWER / "model.safetensors", newer := {"bias": VALUES["head/bias"]})
    branches["main"] = NEWER
    assert_holds("hf://owner/net", newer)


def test_offline_there_is_only_the_cache(site, branches, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(UnavailableError, match="HF_HUB_OFFLINE is set, and the Hub's cache does not have it"):
        weightsvc.open("hf://owner/net")
    fill_cache(site)
    assert_holds("hf://owner/net")
    assert_holds(f"hf://owner/net@{COMMIT}")
    assert not site.requests


def test_while_the_hub_is_down_only_a_commit_is_read_from_the_cache(site, branches, monkeypatch):
    monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{free_ports(1)[0]}")
    with pytest.raises(UnavailableError, match="the Hub cannot be reached"):
        weightsvc.open("hf://owner/net")
    fill_cache(site)
    with pytest.raises(UnavailableError, match=f"give hf://owner/net@{COMMIT}, or set HF_HUB_OFFLINE=1"):
        weightsvc.open("hf://owner/net")
    with pytest.warns(UserWarning, match="does not tell whether it has all files"):
        assert_holds(f"hf://owner/net@{COMMIT}")
    list_in_cache(site, "config.json", "model.safetensors")
    assert_holds(f"hf://owner/net@{COMMIT}")


def list_in_cache(site, *paths):
    """Record these as all files of the commit, as `snapshot_download` does. Return the snapshot."""
    cache = site.root / "cache/models--owner--net"
    (cache / "trees").mkdir(exist_ok=True)
    files = {path: {"size": 2, "blob_id": NEWER} for path in paths}
    (cache / f"trees/{COMMIT}.json").write_text(json.dumps({"format_version": 1, "files": files}))
    return cache / "snapshots" / COMMIT


@pytest.mark.parametrize("by_url", [True, False])
@pytest.mark.parametrize("lacking", ["tokenizer.json", "config.json"])
def test_an_incomplete_snapshot_is_read_but_not_taken_for_whole(site, branches, monkeypatch, lacking, by_url):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    fill_cache(site)
    snapshot = list_in_cache(site, "config.json", lacking, "model.safetensors", "tf_model.h5", "README.md")
    (snapshot / lacking).unlink(missing_ok=True)
    source = "hf://owner/net" if by_url else snapshot
    assert_holds(checkpoint := weightsvc.open(source))
    checkpoint.export(site.root / "weights.npz")
    for carry in (
        lambda: weightsvc.save(checkpoint, "net"),
        lambda: weightsvc.save(checkpoint, "net", files={"notes.txt": b""}),
        lambda: checkpoint.export(f"{site.root}/out/"),
    ):
        with pytest.raises(FormatError, match=f"{lacking}' .the Hub's cache lacks.*partial=True"):
            carry()
    assert lacking not in weightsvc.save(checkpoint, "net", partial=True).files
    assert lacking in weightsvc.save(checkpoint, "net", files={lacking: b"{}"}).files
    (snapshot / lacking).write_text("{}")
    assert lacking in weightsvc.save(weightsvc.open(source), "net").files


def test_the_one_checkpoint_that_was_fetched_is_still_one_of_several(site, branches):
    fill_cache(site)
    snapshot = list_in_cache(site, "config.json", "model.safetensors", "model.fp16.safetensors")
    (snapshot / "model.safetensors").rename(snapshot / "model.fp16.safetensors")
    with pytest.raises(FormatError, match=r"several checkpoints.*lacks 'model\.safetensors'"):
        weightsvc.open(snapshot)
    (snapshot / "model.fp16.safetensors").unlink()
    with pytest.raises(NotFoundError, match="hf download"):
        weightsvc.open(snapshot)


def test_a_snapshot_keeps_its_files_where_blobs_are_shared(site, branches):
    fill_cache(site)
    snapshot = list_in_cache(site)
    own, shared = snapshot.parent.parent / "blobs", site.root / "cache/blobs"
    places = {
        "config.json": None,
        "model.safetensors": shared / "aa/1",
        "tokenizer.json": shared / "bb/2",
        "vocab.txt": site.root / "private/3",
    }
    own.mkdir()
    for name, place in places.items():
        (snapshot / name).touch()
        (snapshot / name).rename(blob := own / name[0])
        (snapshot / name).symlink_to(f"../../blobs/{blob.name}")
        if place:
            place.parent.mkdir(parents=True)
            blob.symlink_to(os.path.relpath(blob.rename(place), own))
    assert list(weightsvc.open(snapshot).files) == ["config.json", "tokenizer.json"]


def test_no_redirect_is_used_for_another_range_than_it_was_signed_for(site, branches):
    refused = sign_for_the_range(site)
    assert_holds("hf://owner/net/model.safetensors")
    assert not refused
    assert sum("/resolve/" in request.path and not request.query for request in site.requests) == 1


def test_a_rate_limit_on_the_api_is_waited_for(site, branches, monkeypatch):
    as_hub, pauses = site.rule, []
    monkeypatch.setattr("time.sleep", pauses.append)
    site.rule = lambda request: as_hub(request) if pauses else (429, {"RateLimit": '"api";r=0;t=55'}, b"")
    assert_holds("hf://owner/net")
    assert pauses == [56]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("hf://owner/other", "no such repository.*HF_TOKEN"),
        ("hf://owner/net@v9", "no revision 'v9'"),
        ("hf://owner/net/model.safetensor", r"Did you mean 'hf://owner/net@1+/model\.safetensors'"),
    ],
)
def test_what_is_absent_is_named(branches, source, message):
    with pytest.raises(NotFoundError, match=message):
        weightsvc.open(source)


def test_a_gated_repository_is_not_taken_for_an_empty_one(site, branches):
    as_hub = site.rule
    site.rule = lambda request: (403, {}, b"") if "/resolve/" in request.path else as_hub(request)
    with pytest.raises(AccessError, match=r"403 Forbidden.*gated"):
        weightsvc.open("hf://owner/net")


def test_a_missing_client_is_named(branches, monkeypatch):
    monkeypatch.delitem(sys.modules, "weightsvc._io.hub", raising=False)
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    with pytest.raises(UnavailableError, match=r"pip install 'weightsvc\[hub\]'"):
        weightsvc.open("hf://owner/net")


@pytest.mark.slow
def test_the_librarys_own_variables_count(site, branches):
    environment = {"HF_ENDPOINT": site.url, "HF_HUB_CACHE": str(site.root / "cache")}
    assert "2 variables" in run_cli("ls", "hf://owner/net", environment=environment).stdout
    refusal = run_cli("ls", "hf://owner/net", environment=environment | {"HF_HUB_OFFLINE": "1"}, status=1)
    assert "HF_HUB_OFFLINE" in refusal.stderr


@pytest.mark.slow
def test_a_model_on_the_real_hub(tmp_path, monkeypatch):
    from safetensors.numpy import load_file

    repository = "timm/resnet18.a1_in1k"
    downloaded = huggingface_hub.hf_hub_download(repository, "model.safetensors")
    expected = {key.replace(".", "/"): value for key, value in load_file(downloaded).items()}
    script = f"import weightsvc; print(len(weightsvc.open('hf://{repository}/model.safetensors')))"
    offline = subprocess.check_output(
        [sys.executable, "-c", script], env=os.environ | {"HF_HUB_OFFLINE": "1"}
    )
    assert int(offline) == len(expected)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    assert_holds(f"hf://{repository}", expected)
