import gc
import itertools
import os

import pytest
from hypothesis import HealthCheck, settings

from tests import catalogs, services
from tests.servers import serve_in_thread
from weightsvc._io import http
from weightsvc._store.catalog.sqlite import SqliteDatabase

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
for name in [name for name in os.environ if name.startswith(("WEIGHTSVC_", "AWS_", "AZURE_", "GOOGLE_"))]:
    if not name.startswith("WEIGHTSVC_TEST_"):
        del os.environ[name]
# No test may find the user's profiles, or ask a cloud's metadata service.
os.environ |= dict.fromkeys(("AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE"), os.devnull)
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["WEIGHTSVC_CACHE"] = "off"
os.environ["WEIGHTSVC_ACCESS_LOG"] = "off"

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

_numbers = itertools.count()
# Imports and tracing make many objects that live long. By default Python looks for cycles after every 700.
gc.set_threshold(50_000)


@pytest.fixture(scope="session", autouse=True)
def _cheap_catalogs(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        catalogs.replay_migrations(patch, tmp_path_factory.mktemp("catalog"))
        catalogs.share_compiled_queries(patch)
        yield


@pytest.fixture
def real_migrations(monkeypatch):
    """Make each new catalog by running the migrations, and not by replaying what they made."""
    monkeypatch.delattr(SqliteDatabase, "migrate")


@pytest.fixture(autouse=True)
def registry_path(tmp_path_factory, monkeypatch):
    """The default registry of each test: its own, and never the user's."""
    # pytest would number the directory itself, by listing those of all earlier tests.
    path = tmp_path_factory.mktemp(f"registry{next(_numbers)}", numbered=False) / "registry"
    monkeypatch.setenv("WEIGHTSVC_REGISTRY", str(path))
    return path


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """A server that tests share."""
    with serve_in_thread(tmp_path_factory.mktemp("shared-server")) as running:
        yield running


@pytest.fixture
def own_server(tmp_path_factory):
    with serve_in_thread(tmp_path_factory.mktemp("own-server")) as running:
        yield running


@pytest.fixture(scope="session")
def postgres():
    with services.postgres() as running:
        yield running


@pytest.fixture(scope="session")
def s3():
    with services.seaweedfs() as running:
        yield running


@pytest.fixture
def shared_persistence(postgres, s3, monkeypatch):
    """The settings that make a server a replica of a fresh registry."""
    for name, value in s3.environment().items():
        monkeypatch.setenv(name, value)
    return {"WEIGHTSVC_DATABASE_URL": postgres.new_database(), "WEIGHTSVC_STORAGE_URL": s3.new_storage()}


@pytest.fixture
def quick_retries(monkeypatch):
    monkeypatch.setattr(http, "RETRIES", 2)
    monkeypatch.setattr(http, "BACKOFF_SECONDS", 0.005)


def pytest_collection_finish():
    # Otherwise each full collection walks through all that TensorFlow's import made, which takes a second.
    gc.freeze()


def pytest_addoption(parser):
    parser.addoption("--fuzz-rounds", type=int, default=400, help="Mutations of each kind of file.")
    parser.addoption("--parity-seeds", type=int, default=2, help="Generated models for each Keras.")
    parser.addoption("--store-seeds", type=int, default=2, help="Long stories of the simulated store.")
