"""http(s) files as sources."""

import base64
import copy
import email.utils
import gzip
import json
import logging
import os
import pickle
import ssl
import threading
import traceback
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest

import weightsvc
from tests import services
from tests.io.samples import (
    LAYOUTS,
    VALUES,
    assert_a_fork_reads,
    assert_holds,
    overwrite,
    write,
    write_layouts,
)
from tests.io.sites import serve_site, sign_for_the_range
from tests.servers import free_ports, run_cli
from tests.values import counting
from weightsvc import AccessError, CorruptionError, FormatError, NotFoundError, UnavailableError
from weightsvc._cli.ls import ls
from weightsvc._io import web
from weightsvc._registry.refs import is_ref_url


@pytest.fixture
def url(site):
    write(site.root / "model.safetensors")
    return f"{site.url}/model.safetensors"


@pytest.mark.parametrize(
    ("text", "is_ref"),
    [
        ("http://h:8470/net:7", True),
        ("https://h/prefix/net@0123abcd/", True),
        ("https://h/net:7?signature=1", False),
        ("https://me:secret@h:8470", False),
        ("https://h/at@12:00/model.safetensors", False),
        ("hf://owner/net@main", False),
    ],
)
def test_a_ref_is_told_from_a_file(text, is_ref):
    assert is_ref_url(text) == is_ref


@pytest.mark.parametrize("has_ranges", [True, False])
@pytest.mark.parametrize("suffix", [".safetensors", ".npz", ".h5"])
def test_a_file_opens_with_or_without_ranges(site, suffix, has_ranges):
    site.has_ranges = has_ranges
    write(site.root / f"größe #1{suffix}")
    assert_holds(f"{site.url}/gr%C3%B6%C3%9Fe%20%231{suffix}#fragment")
    assert len(site.requests) <= (4 if has_ranges else 1)


@pytest.mark.parametrize("absent", [(404, {}, b""), (403, {}, b"")], ids=["404", "403"])
def test_neighbours_are_found_by_name(site, absent):
    write_layouts(site.root)
    site.rule = lambda request: None if (site.root / request.path[1:]).is_file() else absent
    for layout in LAYOUTS:
        assert_holds(f"{site.url}/{layout}?token=1")
    assert all(request.query == {"token": "1"} for request in site.requests)


def test_a_directory_opens_behind_its_page(site):
    write_layouts(site.root)
    site.rule = lambda request: None if (site.root / request.path[1:]).is_file() else (200, {}, b"<html>")
    assert_holds(f"{site.url}/sharded")
    with pytest.raises(FormatError, match="is an HTML or XML page"):
        weightsvc.open(f"{site.url}/login")


def test_a_shard_that_fails_is_not_taken_for_absent(site):
    for number, name in enumerate(VALUES):
        write(site.root / f"m-{number}-of-1.safetensors", {name: VALUES[name]})
    assert_holds(f"{site.url}/m-1-of-1.safetensors")
    site.rule = lambda request: (503, {}, b"") if "m-0" in request.path else None
    with pytest.raises(UnavailableError, match=r"m-0-of-1.*503"):
        weightsvc.open(f"{site.url}/m-1-of-1.safetensors")


def test_a_long_verified_read_takes_few_requests(site):
    table = np.random.default_rng(0).integers(0, 256, 3_000_000, np.uint8)
    np.savez_compressed(site.root / "model.npz", table=table)
    assert_holds(f"{site.url}/model.npz", {"table": table})
    # The inflater takes 46 steps.
    assert len(site.requests) < 25
    assert site.sent < 1.25 * table.size


def test_any_slice_is_right(site):
    table = counting(2000, 500)
    write(site.root / "model.safetensors", {"table": table})
    variable = weightsvc.open(f"{site.url}/model.safetensors")["table"]
    for index in (
        np.s_[1999],
        np.s_[30:40, 7],
        np.s_[::333],
        np.s_[[1500, 3, 700]],
        np.s_[100:1900],
        np.s_[:, -1],
    ):
        np.testing.assert_array_equal(variable[index], table[index])


@pytest.mark.parametrize(
    "change", [overwrite, lambda path: path.write_bytes(b"short")], ids=["values", "size"]
)
def test_a_file_that_changes_is_an_error(site, url, change):
    checkpoint = weightsvc.open(url)
    change(site.root / "model.safetensors")
    with pytest.raises(CorruptionError, match=r"'encoder/table' from http.*has changed since it was opened"):
        checkpoint["encoder/table"][...]


def serve_with(site, validators):
    """Have the site send these headers in place of its own ETag and date."""
    site.validators = ()

    def rule(request):
        status, headers, body = site.file(request)
        return status, headers | validators, body

    site.rule = rule


@pytest.mark.parametrize(
    "validators",
    [{}, {"ETag": 'W/"1"'}, {"Last-Modified": "soon"}, {"Last-Modified": "Fri, 01 Jan 2999 00:00:00 GMT"}],
    ids=["none", "weak", "no date", "future"],
)
def test_a_file_whose_version_cannot_be_told_is_fetched_whole(site, url, validators):
    serve_with(site, validators)
    checkpoint = weightsvc.open(url)
    overwrite(site.root / "model.safetensors")
    assert_holds(checkpoint)
    assert len(site.requests) == 2


def test_beside_a_weak_etag_the_date_tells_the_version(site, url):
    serve_with(site, validators := {"ETag": 'W/"1"', "Last-Modified": "Mon, 01 Jan 2024 00:00:00 GMT"})
    checkpoint = weightsvc.open(url)
    validators["Last-Modified"] = "Mon, 01 Jan 2024 00:00:01 GMT"
    with pytest.raises(CorruptionError, match="has changed"):
        checkpoint.read()


def test_a_date_counts_only_once_its_second_is_over(site, url, monkeypatch):
    path, clock = site.root / "model.safetensors", [1_700_000_000]
    etag = f'"{clock[0]:x}-{path.stat().st_size:x}"'
    serve_with(site, {"ETag": etag, "Last-Modified": email.utils.formatdate(clock[0], usegmt=True)})

    def write_again_in_the_same_second(seconds):
        overwrite(path)
        clock[0] += seconds

    monkeypatch.setattr("time.time", lambda: clock[0])
    monkeypatch.setattr("time.sleep", write_again_in_the_same_second)
    assert_holds(url, {name: value + 1 for name, value in VALUES.items()})
    assert all("range" in request.headers for request in site.requests)


@pytest.mark.parametrize("has_ranges", [True, False])
@pytest.mark.parametrize("validators", [(), ("ETag",)])
@pytest.mark.parametrize("rows", [1, 300])
def test_shards_of_two_saves_are_not_mixed(site, rows, validators, has_ranges):
    def save(start):
        for number, name in enumerate("ab", 1):
            write(site.root / f"m-{number}-of-2.safetensors", {name: counting(rows, 200, start=start)})

    def save_again_between_the_shards(request):
        if "m-2" in request.path:
            save(1)

    site.validators, site.has_ranges = validators, has_ranges
    save(0)
    assert_holds(f"{site.url}/m-1-of-2.safetensors", dict.fromkeys("ab", counting(rows, 200, start=0)))
    site.rule = save_again_between_the_shards
    with pytest.raises(CorruptionError, match=r"m-1-of-2\.safetensors: the file has changed"):
        weightsvc.open(f"{site.url}/m-1-of-2.safetensors")


def test_a_redirect_that_is_signed_for_one_range_is_replaced_by_one_for_all(site, url):
    refused = sign_for_the_range(site)
    table = weightsvc.open(url)["encoder/table"]
    for row in (100, 200, 299):
        np.testing.assert_array_equal(table[row], VALUES["encoder/table"][row])
    assert len(refused) == 1
    assert sum(not request.query for request in site.requests) == 2


def test_other_bytes_than_those_asked_for_are_refused(site, url):
    checkpoint, site.has_ranges = weightsvc.open(url), False
    with pytest.raises(UnavailableError, match="sent other bytes"):
        checkpoint["encoder/table"][-1]


def test_a_file_that_is_stored_compressed_is_unpacked(site, url):
    (site.root / "packed").write_bytes(gzip.compress((site.root / "model.safetensors").read_bytes(), 1))

    def rule(request):
        status, headers, body = site.file(request, "packed")
        return status, headers | {"Content-Encoding": "gzip"}, body

    site.rule = rule
    assert_holds(url)


def test_a_broken_answer_is_asked_for_again(site, url):
    def rule(request):
        status, headers, body = site.file(request)
        cut = status, headers | {"Content-Length": len(body)}, body[:100]
        return [None, (503, {}, b""), cut][len(site.requests) % 3]

    site.rule = rule
    assert_holds(url)
    assert len(site.requests) % 3 == 0


@pytest.mark.parametrize("has_ranges", [True, False])
def test_a_pickle_and_a_fork_stay_on_the_file(site, url, has_ranges):
    site.has_ranges = has_ranges
    checkpoint = weightsvc.open(url)
    assert_a_fork_reads(checkpoint)
    assert_holds(checkpoint)
    pickled = pickle.dumps(checkpoint)
    assert_holds(pickle.loads(pickled))
    overwrite(site.root / "model.safetensors")
    with pytest.raises(CorruptionError, match="has changed"):
        pickle.loads(pickled).read()


def test_a_redirect_takes_no_password_along_and_is_followed_again_once_it_expires(site, url):
    with serve_site(site.root) as cdn:
        signatures = ["old"]
        site.rule = lambda request: (302, {"Location": f"{cdn.url}{request.path}?s={signatures[-1]}"}, b"")
        cdn.rule = lambda request: None if request.query["s"] == signatures[-1] else (403, {}, b"")
        checkpoint = weightsvc.open(url.replace("//", "//me:p%40ss@"))
        checkpoint["encoder/table"][100]
        assert len(site.requests) == 1 < len(cdn.requests)
        signatures.append("new")
        assert_holds(checkpoint)
    login = f"Basic {base64.b64encode(b'me:p@ss').decode()}"
    assert [request.headers["authorization"] for request in site.requests] == [login] * 2
    assert not any("authorization" in request.headers for request in cdn.requests)


def test_a_pickle_holds_neither_a_password_nor_the_signature_of_a_redirect(site, url):
    def rule(request):
        if request.query:
            return None
        if "authorization" in request.headers:
            return 302, {"Location": f"{request.path}?signature=s3cret"}, b""
        return 401, {}, b""

    site.rule = rule
    checkpoint = weightsvc.open(url.replace("//", "//me:s3cret@"))
    pickled = pickle.dumps(checkpoint)
    assert b"s3cret" not in pickled
    with pytest.raises(AccessError, match="A pickle holds neither"):
        pickle.loads(pickled).read()
    assert_holds(copy.deepcopy(checkpoint))


@pytest.mark.parametrize("name", ["X-Amz-Signature", "sig", "access_token"])
def test_a_pickle_holds_no_signature_of_a_presigned_url(site, url, name):
    site.rule = lambda request: None if name in request.query else (403, {}, b"")
    checkpoint = weightsvc.open(f"{url}?{name}=s3cret&version=3")
    pickled = pickle.dumps(checkpoint)
    assert b"s3cret" not in pickled
    with pytest.raises(AccessError, match="A pickle holds neither"):
        pickle.loads(pickled).read()
    assert site.requests[-1].target == "/model.safetensors?version=3"
    assert_holds(pickle.loads(ForkingPickler.dumps(checkpoint)))


def test_a_pickle_keeps_a_query_that_only_names_the_file(site, url):
    target = "/model.safetensors?key=a%2Fb&design=2&download"
    assert_holds(pickle.loads(pickle.dumps(weightsvc.open(site.url + target))))
    assert {request.target for request in site.requests} == {target}


def test_secrets_are_never_shown_logged_or_stored(site, url, caplog, monkeypatch):
    caplog.set_level(logging.DEBUG)
    signed = url.replace("//", "//me:" + "s3cret@") + "?a=%2F+b&sig=s3cret"
    checkpoint = weightsvc.open(signed)
    assert site.requests[0].target == "/model.safetensors?a=%2F+b&sig=s3cret"
    weightsvc.save(checkpoint, "net")
    assert weightsvc.connect().versions("net")[0].parents == [url]
    shown = [repr(checkpoint)]
    for answer in [(403, {}, b""), (404, {}, b""), (500, {}, b""), (302, {"Location": signed}, b"")]:
        site.rule = lambda request, answer=answer: answer
        with pytest.raises(weightsvc.WeightsvcError) as failure:
            weightsvc.open(signed)
        shown += traceback.format_exception(failure.value)
    assert "GET /model.safetensors" in caplog.text
    assert "s3cret" not in "".join(shown) + caplog.text


def test_https_checks_the_certificate_and_never_falls_back_to_http(site, url, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG, "urllib3")
    certificate, key = services.self_signed(site.root)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with serve_site(site.root, tls) as secure:
        with pytest.raises(UnavailableError, match="certificate verify failed"):
            weightsvc.open(f"{secure.url}/model.safetensors")
        assert caplog.text.count("Starting new HTTPS connection") == 1
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", str(certificate))
        assert_holds(f"{secure.url}/model.safetensors")
        secure.rule = lambda request: (302, {"Location": url}, b"")
        with pytest.raises(UnavailableError, match="redirects to http://"):
            weightsvc.open(f"{secure.url}/model.safetensors")
    assert not site.requests


def test_our_token_does_not_go_with_a_file(site, url, monkeypatch):
    monkeypatch.setenv("WEIGHTSVC_REGISTRY", site.url)
    monkeypatch.setenv("WEIGHTSVC_TOKEN", "ours")
    assert_holds(url)
    assert not any("authorization" in request.headers for request in site.requests)


@pytest.mark.parametrize(
    ("answer", "kind", "message"),
    [
        ((404, {}, b""), NotFoundError, r"answered 404.*name a version: 'http://.*/net:latest'"),
        ((401, {}, b""), AccessError, r"answered 401 Unauthorized.*name a version"),
        ((403, {}, b""), AccessError, "answered 403 Forbidden"),
        ((429, {"Retry-After": "3600"}, b""), UnavailableError, "answered 429"),
        ((302, {"Location": "/net"}, b""), UnavailableError, "redirects more than 10 times"),
        ((302, {"Location": "file:///net"}, b""), UnavailableError, "redirects to file://"),
        ((302, {"Location": "http://[net"}, b""), UnavailableError, "not valid"),
        ((416, {}, b""), UnavailableError, "answered 416"),
    ],
)
def test_a_failure_names_its_cause(site, answer, kind, message):
    site.rule = lambda request: answer
    with pytest.raises(kind, match=message):
        weightsvc.open(f"{site.url}/net")


def test_a_server_that_is_silent_or_absent(site, url, monkeypatch):
    monkeypatch.setattr(web, "READ_SECONDS", 0.02)
    over = threading.Event()
    site.rule = lambda request: over.wait() and None
    with pytest.raises(UnavailableError, match=r"model\.safetensors: the server sent nothing for 0\.02 s"):
        weightsvc.open(url)
    over.set()
    with pytest.raises(UnavailableError, match="Connection refused"):
        weightsvc.open(f"http://127.0.0.1:{free_ports(1)[0]}/model.safetensors")


@pytest.mark.parametrize(
    "text",
    [
        *("http://me:s3cret/x@127.0.0.1/m", "http://?s3cret", "ftp://me:s3cret@127.0.0.1/m"),
        *("s3://me:s3cret@bucket/m", "az://box/m?sig=s3cret", "hf://me:s3cret@owner/net", "hf://s3cret"),
    ],
)
def test_a_malformed_url_is_refused_and_not_repeated(text):
    with pytest.raises(FormatError) as refusal:
        weightsvc.open(text)
    assert "s3cret" not in str(refusal.value)


def test_ls_tries_the_model_and_then_the_file(site, url, capsys):
    for given, asks_for_a_model in ((url, True), (f"{url}?sig=1", False)):
        site.requests.clear()
        ls(given, as_json=True)
        assert [entry["name"] for entry in json.loads(capsys.readouterr().out)] == list(VALUES)
        assert site.requests[0].path.startswith("/v1/models/") == asks_for_a_model
    with pytest.raises(NotFoundError, match=r"No file.*other\.npz"):
        ls(f"{site.url}/other.npz")


@pytest.mark.slow
def test_the_verbs_take_a_url(site, url, own_server):
    run_cli("push", f"{url}?sig=s3cret", f"{own_server.url}/net")
    assert weightsvc.connect(own_server.url).versions("net")[0].parents == [url]
    assert_holds(f"{own_server.url}/net:1")
    overwrite(site.root / "model.safetensors")
    assert "encoder/table" in run_cli("diff", f"{own_server.url}/net:1", url).stdout
    assert "2 variables" in run_cli("ls", url).stdout


@pytest.mark.slow
def test_one_variable_of_400_mb_moves_under_1_mb_from_nginx(tmp_path):
    layers = {f"layer_{n}/kernel": np.broadcast_to(np.float32(n), (500, 500)) for n in range(400)}
    biases = {f"layer_{n}/bias": counting(500, start=n) for n in range(400)}
    write(path := tmp_path / "model.safetensors", dict(sorted((layers | biases).items())))
    assert path.stat().st_size > 400e6
    # A file of this very second would be asked for once more.
    os.utime(path, (0, 0))
    with services.nginx(tmp_path) as (url, stop), weightsvc.open(f"{url}/model.safetensors") as checkpoint:
        assert len(checkpoint) == 800
        np.testing.assert_array_equal(checkpoint["layer_250/bias"], biases["layer_250/bias"])
        sent = stop()
    path.unlink()
    print(sent)
    assert 0 < sum(sent) < 1e6
    assert len(sent) <= 3


def test_nginx_serves_every_layout(tmp_path):
    write_layouts(tmp_path)
    with services.nginx(tmp_path) as (url, _):
        for layout in LAYOUTS:
            assert_holds(f"{url}/{layout}")
        checkpoint = weightsvc.open(f"{url}/sharded")
        write(tmp_path / "sharded/model-00001-of-00002.safetensors", {"other": counting(400, 200)})
        with pytest.raises(CorruptionError, match="has changed"):
            checkpoint.read()
