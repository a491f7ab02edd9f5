"""Where a token or a password may go: over which connections, and into which pickles."""

import copy
import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.reduction import ForkingPickler
from operator import getitem

import pytest

import weightsvc
from tests.cli.commands import run_cli
from tests.servers import names_lead_to_loopback, serve_handlers, serve_in_thread
from weightsvc import AccessError, UnavailableError
from weightsvc._io.plain_http import check_token_may_go_to
from weightsvc._store.catalog.postgres import PostgresDatabase

TOKEN = "made-up-" * 5


@pytest.mark.parametrize(
    ("url", "listed", "is_sent"),
    [
        ("https://weights.test", "", True),
        ("http://LocalHost:1", "", True),
        ("http://127.8.0.1", "", True),
        ("http://[::1]:1", "", True),
        ("http://[::ffff:127.0.0.1]", "", True),
        ("http://0.0.0.0:1", "", True),
        ("http://localhost.weights.test", "", False),
        ("http://127.0.0.1.weights.test", "", False),
        ("http://192.0.2.1", ",", False),
        ("http://192.0.2.1:1", "192.0.2.1", True),
        ("HTTP://Weights.test:1/prefix", "other.test, WEIGHTS.Test ,", True),
        ("http://weights.test:1", "weights.test:1", True),
        ("http://weights.test", "weights.test:80", True),
        ("http://weights.test:1", "http://weights.test:1/", True),
        ("http://weights.test:2", "weights.test:1", False),
        ("http://a.weights.test", "weights.test,.weights.test,*", False),
        ("http://[2001:DB8::1]:1", "2001:db8::1", True),
        ("http://[2001:db8::1]:1", "[2001:db8::1]:1", True),
        ("http://[2001:db8::1]:2", "[2001:db8::1]:1", False),
    ],
)
def test_which_hosts_get_a_token(url, listed, is_sent, monkeypatch):
    monkeypatch.setenv("WEIGHTSVC_ALLOW_HTTP", listed)
    if is_sent:
        check_token_may_go_to(url)
    else:
        with pytest.raises(AccessError, match="WEIGHTSVC_ALLOW_HTTP"):
            check_token_may_go_to(url)


@pytest.fixture(scope="module")
def closed(tmp_path_factory):
    """A server that needs TOKEN, and has one version."""
    with serve_in_thread(tmp_path_factory.mktemp("closed"), WEIGHTSVC_ADMIN_TOKEN=TOKEN) as server:
        weightsvc.connect(server.directory).save({"w": [1, 2]}, "net")
        yield server


def test_no_request_precedes_the_refusal_of_plain_http(closed, tmp_path, monkeypatch):
    names_lead_to_loopback(monkeypatch)
    url = f"http://weights.test:{closed.port}"
    monkeypatch.setenv("WEIGHTSVC_REGISTRY", url)
    for name in ("WEIGHTSVC_TOKEN", "WEIGHTSVC_FROM_TOKEN"):
        monkeypatch.setenv(name, TOKEN)
    calls = [
        lambda: weightsvc.connect(url, token=TOKEN).open("net:1"),
        lambda: weightsvc.open(f"{url}/net:1"),
        lambda: weightsvc.save({"w": 1}, "other"),
    ]
    closed.requests.clear()
    for call in calls:
        with pytest.raises(AccessError, match=r"add weights\.test to WEIGHTSVC_ALLOW_HTTP"):
            call()
    copying = ("push", "net:1", "net", "--from", url, "--registry", tmp_path)
    assert "WEIGHTSVC_ALLOW_HTTP" in run_cli(*copying, status=1).stderr
    assert closed.requests == []

    monkeypatch.setenv("WEIGHTSVC_ALLOW_HTTP", "weights.test")
    assert all("w" in call() for call in calls)


def test_a_token_follows_no_redirect_and_takes_no_proxy(closed, monkeypatch):
    closed.requests.clear()
    for name in ("http_proxy", "all_proxy"):
        monkeypatch.setenv(name, closed.url)
    monkeypatch.setenv("no_proxy", "")

    def redirect(handler):
        handler.send_response(307)
        handler.send_header("Location", closed.url + handler.path)
        handler.end_headers()

    with serve_handlers(do_GET=redirect) as address, pytest.raises(UnavailableError, match="pointing to"):
        weightsvc.connect(f"http://{address}", token=TOKEN).models()
    assert closed.requests == []


@pytest.fixture
def registry_with_token(closed):
    return weightsvc.connect(closed.url, token=TOKEN)


def test_a_pickle_takes_its_token_from_where_it_is_loaded(closed, registry_with_token, monkeypatch):
    checkpoint, draft = registry_with_token.open("net:1"), registry_with_token.draft("net", "d")
    held = (registry_with_token, checkpoint, checkpoint["w"], draft)
    assert TOKEN not in repr(held)
    assert not any(TOKEN.encode() in pickle.dumps(held, protocol) for protocol in (2, 5))
    variable = pickle.loads(pickle.dumps(checkpoint["w"]))
    monkeypatch.setenv("WEIGHTSVC_TOKEN", TOKEN)
    # A pickle can name any server, so only the default registry gets the environment's token.
    with pytest.raises(AccessError, match=r"Set WEIGHTSVC_TOKEN.*A pickle does not carry"):
        variable[1]
    monkeypatch.setenv("WEIGHTSVC_REGISTRY", closed.url)
    assert variable[1] == 2


def test_copies_and_the_pickles_of_multiprocessing_keep_the_token(registry_with_token):
    variable = registry_with_token.open("net:1")["w"]
    for copied in (
        copy.copy(variable),
        copy.deepcopy(variable),
        pickle.loads(ForkingPickler.dumps(variable)),
    ):
        assert copied[1] == 2
        assert TOKEN.encode() not in pickle.dumps(copied)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_child_processes_get_the_token(registry_with_token, method):
    variable, context = registry_with_token.open("net:1")["w"], multiprocessing.get_context(method)
    # The initializer's arguments travel as a Process's do, and so as a DataLoader's dataset does.
    with ProcessPoolExecutor(1, context, initializer=getitem, initargs=(variable, 0)) as executor:
        assert executor.submit(getitem, variable, 1).result() == 2
    with context.Pool(1) as pool:
        assert pool.apply(getitem, (variable, 1)) == 2


@pytest.mark.parametrize(
    "url",
    ["postgresql://me:p%40ss-s3cret@db.test/w", "postgres://me@db.test/w?password=s3cret&sslpassword=s3cret"],
)
def test_a_databases_password_comes_back_only_for_the_same_database(url, monkeypatch):
    address = PostgresDatabase(url).address
    assert copy.deepcopy(address).reveal() == pickle.loads(ForkingPickler.dumps(address)).reveal() == url
    pickled = pickle.dumps(address)
    assert b"s3cret" not in pickled
    for other in ("", "postgresql://me:own@other.test/w", "postgresql://me:own@db.test/other"):
        monkeypatch.setenv("WEIGHTSVC_DATABASE_URL", other)
        assert pickle.loads(pickled).reveal() == "postgresql://me@db.test/w"
    monkeypatch.setenv("WEIGHTSVC_DATABASE_URL", own := "postgresql://you:own@db.test:5432/w")
    assert pickle.loads(pickled).reveal() == own


@pytest.mark.slow
def test_a_pickle_of_a_shared_registry_holds_no_password_or_key(shared_persistence, monkeypatch):
    for name, value in shared_persistence.items():
        monkeypatch.setenv(name, value)
    # With so many variables, the version's manifest is read in excerpts, and so keeps a way to the catalog.
    registry = weightsvc.connect()
    registry.save({f"w{number}": number for number in range(600)}, "net")
    pickled = pickle.dumps((registry, weightsvc.open("net:1")))
    assert b"db-password" not in pickled
    assert b"made-up" not in pickled
    registry, checkpoint = pickle.loads(pickled)
    assert (registry.models(), checkpoint["w7"][...]) == (["net"], 7)
