"""s3://, gs:// and az:// sources: all three against a stand-in, and S3 against SeaweedFS."""

import datetime
import pickle
import sys

import obstore
import pytest
from obstore.store import S3Store

import weightsvc
from tests.io.samples import LAYOUTS, assert_a_fork_reads, assert_holds, overwrite, write, write_layouts
from tests.io.sites import act_as_object_stores
from weightsvc import AccessError, CorruptionError, NotFoundError, UnavailableError
from weightsvc._io import buckets
from weightsvc._io.remote import folder_on
from weightsvc._io.urls import host_and_path

every_store = pytest.mark.parametrize("scheme", ["s3", "gs", "az"])
REFUSAL = 403, {}, b"<Error><Code>AccessDenied</Code><Message>Not for you</Message></Error>"


@pytest.fixture
def stores(site, monkeypatch):
    act_as_object_stores(site, monkeypatch)
    monkeypatch.setattr(buckets, "RETRIES", 0)
    write(site.root / "weights/net/model.safetensors")
    yield site
    buckets._shared.cache_clear()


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


def test_a_bucket_that_may_not_be_listed(stores):
    write_layouts(stores.root / "weights")
    stores.rule = lambda request: None if (stores.root / request.path[1:]).is_file() else REFUSAL
    for layout in LAYOUTS:
        assert_holds(f"s3://weights/{layout}")


def test_an_aws_profile_counts_and_no_credentials_mean_a_public_bucket(stores, monkeypatch, tmp_path):
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_REGION"):
        monkeypatch.delenv(name)
    assert_holds("s3://weights/net")
    assert "authorization" not in stores.requests[-1].headers
    (tmp_path / "config").write_text(
        "[profile team]\nregion = eu-north-1\naws_access_key_id = of-team\naws_secret_access_key = made-up\n"
    )
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_PROFILE", "team")
    assert_holds("s3://weights/net")
    assert "Credential=of-team/" in stores.requests[-1].headers["authorization"]
    assert "/eu-north-1/" in stores.requests[-1].headers["authorization"]
    monkeypatch.setenv("AWS_PROFILE", "other")
    with pytest.raises(AccessError, match=r"profile \(other\) could not be found"):
        weightsvc.open("s3://weights/net")


def test_a_missing_client_is_named(stores, monkeypatch):
    monkeypatch.delitem(sys.modules, buckets.__name__)
    monkeypatch.setitem(sys.modules, "obstore", None)
    with pytest.raises(UnavailableError, match=r"pip install 'weightsvc\[cloud\]'"):
        weightsvc.open("gs://weights/net")


@pytest.mark.slow
def test_seaweedfs(s3, tmp_path, monkeypatch):
    for name, value in s3.environment().items():
        monkeypatch.setenv(name, value)
    url = s3.new_storage()
    store = S3Store.from_url(url, client_options={"allow_http": True})

    def upload():
        for path in filter(lambda path: path.is_file(), tmp_path.rglob("*")):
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
