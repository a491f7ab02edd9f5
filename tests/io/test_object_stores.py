"""s3://, gs:// and az:// sources: all three against a stand-in, and S3 against SeaweedFS."""

import datetime
import os
import pickle
import sys
from pathlib import Path

import obstore
import pytest
from obstore.store import S3Store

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
from tests.io.sites import act_as_object_stores
from tests.servers import closed_port
from weightsvc import AccessError, CorruptionError, FormatError, NotFoundError, UnavailableError
from weightsvc._io import buckets, object_stores
from weightsvc._io.remote import folder_on
from weightsvc._io.urls import host_and_path
from weightsvc._store.s3 import S3Blobs

every_store = pytest.mark.parametrize("scheme", ["s3", "gs", "az"])
REFUSAL = 403, {}, b"<Error><Code>AccessDenied</Code><Message>Not for you</Message></Error>"


@pytest.fixture
def stores(site, monkeypatch):
    act_as_object_stores(site, monkeypatch)
    monkeypatch.setattr(buckets, "RETRIES", 0)
    write(site.root / "weights/net/model.safetensors")
    yield site
    buckets._shared_bucket.cache_clear()


@pytest.mark.parametrize(
    ("scheme", "login"), [("s3", "AWS4-"), ("gs", "Bearer made-up"), ("az", "SharedKey madeup:")]
)
def test_a_store_is_read_with_its_own_credentials(stores, scheme, login):
    write_layouts(stores.root / "weights")
    for layout in ("net", "net/model.safetensors", "sharded", "run/model.ckpt", "saved"):
        assert_holds(f"{scheme}://weights/{layout}")
    assert all(request.headers["authorization"].startswith(login) for request in stores.requests)


def test_a_folder_gives_its_url_only_where_tensorstore_would_find_it(stores, monkeypatch):
    def urls():
        return [folder_on(*host_and_path(f"{scheme}://weights/net/")).url() for scheme in ("s3", "gs", "az")]

    assert urls() == ["s3://weights/net", None, None]
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", stores.url)
    assert urls() == [None, None, None]


def test_a_folders_files_cost_one_listing(stores):
    for name in ("config.json", "vocab.txt", "merges.txt"):
        (stores.root / "weights/net" / name).write_text("{}")
    assert sorted(weightsvc.open("s3://weights/net").files) == ["config.json", "merges.txt", "vocab.txt"]
    assert sum("delimiter" in request.query for request in stores.requests) == 1


@every_store
@pytest.mark.parametrize(
    "change", [overwrite, lambda path: path.write_bytes(b"short")], ids=["values", "size"]
)
def test_an_object_that_changes_is_an_error(stores, scheme, change):
    checkpoint = weightsvc.open(f"{scheme}://weights/net")
    assert_holds(pickle.loads(pickle.dumps(checkpoint)))
    change(stores.root / "weights/net/model.safetensors")
    with pytest.raises(CorruptionError, match="has changed since it was opened"):
        checkpoint.read()


@every_store
def test_a_failure_names_its_cause(stores, scheme):
    with pytest.raises(NotFoundError, match=f"Did you mean '{scheme}://weights/net'"):
        weightsvc.open(f"{scheme}://weights/nett")
    stores.rule = lambda request: REFUSAL
    for path in ("", "/net/model.safetensors"):
        with pytest.raises(AccessError, match=r"(403 Forbidden|Not for you).*Check (AWS|GOOGLE|AZURE)_"):
            weightsvc.open(f"{scheme}://weights{path}")
    stores.rule = lambda request: (503, {}, b"")
    with pytest.raises(UnavailableError, match="503"):
        weightsvc.open(f"{scheme}://weights/net")


def test_a_signature_in_the_environment_is_not_shown(stores, monkeypatch):
    monkeypatch.delenv("AZURE_STORAGE_ACCOUNT_KEY")
    monkeypatch.setenv("AZURE_STORAGE_SAS_TOKEN", "sv=1&sig=s3cret")
    stores.rule = lambda request: (403, {}, b"")
    with pytest.raises(AccessError) as refusal:
        weightsvc.open("az://weights/net/model.safetensors")
    assert stores.requests[0].query["sig"] == "s3cret"
    assert "s3cret" not in str(refusal.value)


def test_a_key_with_a_doubled_slash_does_not_hide_its_neighbours(stores):
    as_store = stores.rule
    odd_key = b"<CommonPrefixes><Prefix>net//</Prefix></CommonPrefixes></ListBucketResult>"

    def rule(request):
        if request.query.get("prefix") != "net/":
            return as_store(request)
        status, headers, body = as_store(request)
        return status, headers, body.replace(b"</ListBucketResult>", odd_key)

    stores.rule = rule
    (stores.root / "weights/net/config.json").write_text("{}")
    assert_holds("s3://weights/net")
    assert list(weightsvc.open("s3://weights/net").files) == ["config.json"]


def test_a_bucket_that_may_not_be_listed(stores):
    write_layouts(stores.root / "weights")
    stores.rule = lambda request: None if (stores.root / request.path[1:]).is_file() else REFUSAL
    for layout in LAYOUTS:
        assert_holds(f"s3://weights/{layout}")


@pytest.fixture
def profile(stores, monkeypatch, tmp_path):
    """Leave the keys and the region to the profile "lab", which is not chosen yet."""
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_REGION"):
        monkeypatch.delenv(name)
    (tmp_path / "config").write_text(
        "[profile lab]\nregion = eu-north-1\naws_access_key_id = of-lab\naws_secret_access_key = made-up\n"
    )
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))


def test_no_credentials_mean_a_public_bucket(stores, profile):
    assert_holds("s3://weights/net")
    assert "authorization" not in stores.requests[-1].headers


@pytest.mark.parametrize(
    ("read", "refusal"),
    [
        (lambda: assert_holds("s3://weights/net"), AccessError),
        (lambda: S3Blobs("s3://weights/net").get("model.safetensors"), UnavailableError),
    ],
    ids=["source", "storage"],
)
def test_an_aws_profile_counts(stores, profile, monkeypatch, read, refusal):
    monkeypatch.setenv("AWS_PROFILE", "lab")
    read()
    assert "Credential=of-lab/" in stores.requests[-1].headers["authorization"]
    assert "/eu-north-1/" in stores.requests[-1].headers["authorization"]
    monkeypatch.setenv("AWS_PROFILE", "other")
    with pytest.raises(refusal, match=r"profile \(other\) could not be found"):
        read()


def test_the_endpoint_may_be_in_the_services_of_a_profile(stores, profile, monkeypatch, tmp_path):
    endpoint, config = os.environ["AWS_ENDPOINT_URL"], tmp_path / "config"
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    monkeypatch.setenv("AWS_PROFILE", "lab")
    # Should the services be ignored, the profile's own endpoint keeps the requests on this machine.
    lab = f"{config.read_text()}endpoint_url = http://127.0.0.1:{closed_port()}\nservices = local\n"
    config.write_text(
        f"{lab}[services local]\nsts =\n  endpoint_url = x\ns3 =\n  endpoint_url = {endpoint}\n"
    )
    assert_holds("s3://weights/net")
    for services in ("", f"[services local]\ns3 =\nendpoint_url = {endpoint}\n"):
        config.write_text(lab + services)
        with pytest.raises(FormatError, match=r"\[services local\], which is absent, or has no indented"):
            weightsvc.open("s3://weights/net")


def test_a_key_that_looks_like_an_error_is_not_taken_for_one(stores):
    stores.rule = lambda request: (503, {}, b"")
    with pytest.raises(UnavailableError, match="the store answered 503"):
        weightsvc.open("s3://weights/NoSuchBucket/403 Forbidden.npz")


def test_a_storage_that_refuses_the_registry_makes_it_unavailable(stores):
    stores.rule = lambda request: REFUSAL
    blobs = S3Blobs("s3://weights/registry")
    for action in (lambda: blobs.get("a"), lambda: blobs.sizes("packs"), lambda: blobs.create("a", b"")):
        with pytest.raises(UnavailableError, match=r"s3://weights/registry/.*AccessDenied: Not for you"):
            action()


def test_a_storage_that_rejects_conditional_puts_gets_plain_ones_only_if_asked(stores, monkeypatch):
    def rule(request):
        if "if-none-match" in request.headers:
            return 501, {}, b"<Error><Code>NotImplemented</Code></Error>"
        return (200, {"ETag": '"1"'}, b"") if request.method == "PUT" else None

    stores.rule = rule
    with pytest.raises(UnavailableError, match="AWS_CONDITIONAL_PUT=disabled"):
        S3Blobs("s3://weights/net").create("new", b"refused")
    monkeypatch.setenv("AWS_CONDITIONAL_PUT", "disabled")
    blobs = S3Blobs("s3://weights/net")
    blobs.create("model.safetensors", b"over one that exists")
    blobs.create("new", b"new")
    puts = [request for request in stores.requests if request.method == "PUT"]
    assert [put.body for put in puts if "if-none-match" not in put.headers] == [b"new"]


def test_a_missing_client_is_named(stores, monkeypatch):
    for module in (buckets, object_stores):
        monkeypatch.delitem(sys.modules, module.__name__)
    monkeypatch.setitem(sys.modules, "obstore", None)
    with pytest.raises(UnavailableError, match=r"pip install 'weightsvc\[cloud\]'"):
        weightsvc.open("gs://weights/net")


@pytest.mark.slow
def test_a_registry_in_seaweedfs_needs_only_a_profile(s3, tmp_path, monkeypatch):
    settings = s3.environment()
    (tmp_path / "config").write_text(
        f"[profile lab]\nendpoint_url = {settings['AWS_ENDPOINT_URL']}\nregion = {settings['AWS_REGION']}\n"
        f"aws_access_key_id = {settings['AWS_ACCESS_KEY_ID']}\n"
        f"aws_secret_access_key = {settings['AWS_SECRET_ACCESS_KEY']}\n"
    )
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_PROFILE", "lab")
    monkeypatch.setenv("WEIGHTSVC_STORAGE_URL", url := s3.new_storage())
    # Should the profile's endpoint ever be ignored, this stops the test before it sends anything to AWS.
    assert S3Blobs(url)._bucket.connect().config["endpoint"] == settings["AWS_ENDPOINT_URL"]
    checkpoint = weightsvc.save(VALUES, "net")
    assert_holds("net:1")
    assert_a_fork_reads(checkpoint)
    assert S3Blobs(url).sizes("packs")


@pytest.mark.slow
def test_seaweedfs(s3, tmp_path, monkeypatch):
    for name, value in s3.environment().items():
        monkeypatch.setenv(name, value)
    url = s3.new_storage()
    store = S3Store.from_url(url, client_options={"allow_http": True})

    def upload():
        for path in filter(Path.is_file, tmp_path.rglob("*")):
            store.put(str(path.relative_to(tmp_path)), path, use_multipart="größe" in str(path))

    write_layouts(tmp_path)
    write(tmp_path / "größe #1 100%/model.safetensors")
    upload()
    for layout in [*LAYOUTS, "größe #1 100%"]:
        assert_holds(f"{url}/{layout}")
    assert_a_fork_reads(weightsvc.open(f"{url}/sharded"))
    assert_a_fork_reads(f"{url}/saved")
    weightsvc.save(weightsvc.open(f"{url}/run"), "net")
    assert weightsvc.connect().versions("net")[0].parents == [f"{url}/run/model.ckpt"]

    checkpoint = weightsvc.open(f"{url}/größe #1 100%")
    overwrite(tmp_path / "größe #1 100%/model.safetensors")
    upload()
    with pytest.raises(CorruptionError, match="has changed"):
        checkpoint.read()
    with pytest.raises(NotFoundError, match="no such bucket"):
        weightsvc.open("s3://never-made/model.safetensors")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(AccessError, match="403 Forbidden"):
        weightsvc.open(f"{url}/sharded")


@pytest.mark.slow
def test_a_presigned_url_of_seaweedfs(s3, tmp_path, monkeypatch):
    for name, value in s3.environment().items():
        monkeypatch.setenv(name, value)
    store = S3Store.from_url(s3.new_storage(), client_options={"allow_http": True})
    write(tmp_path / "model.safetensors")
    store.put("12:00 a+b.safetensors", tmp_path / "model.safetensors")
    assert_holds(obstore.sign(store, "GET", "12:00 a+b.safetensors", datetime.timedelta(minutes=5)))
