"""A pytest plugin under which Hugging Face's clients know no other Hub than a server of ours.

`pytest -p tests.api.hub.plugin tests/api/hub/downloads.py`

The clients read their settings when they are imported, so the server starts before any test is collected.
They reach it through an nginx that adds a prefix, and then through the nginx of deploy/.
"""

import contextlib
import os
import re
import tempfile
from pathlib import Path
from urllib.parse import urlsplit

import pytest

import weightsvc
from tests import services
from tests.servers import Server, serve_in_thread

_SERVER = pytest.StashKey[Server]()


@pytest.fixture(scope="session")
def hub(pytestconfig):
    """The server behind HF_ENDPOINT. HF_TOKEN covers the models whose names start with "my-"."""
    return pytestconfig.stash[_SERVER]


@pytest.fixture(scope="session")
def registry(hub):
    return weightsvc.connect(hub.directory)


def deployed_proxy(port):
    """Run deploy/nginx.conf in front of a port."""
    settings = (Path(__file__).parents[3] / "deploy/nginx.conf").read_text()
    directives = settings.strip().removeprefix("server {").removesuffix("}")
    directives = re.sub(r"(listen|resolver) .*;", "", directives)
    return services._nginx(directives.replace("replica:8470", f"127.0.0.1:{port}"))


def pytest_configure(config):
    stack = contextlib.ExitStack()
    config.add_cleanup(stack.close)
    directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    upkeep = weightsvc.connect(directory / "registry")._backend.upkeep
    _, token = upkeep.create_token("reader", "read", "my-*", None)
    server = config.stash[_SERVER] = stack.enter_context(serve_in_thread(directory / "registry"))
    inner_url, _ = stack.enter_context(deployed_proxy(server.port))
    port = stack.enter_context(services.proxy(urlsplit(inner_url).port, "/weights/"))

    for name in [name for name in os.environ if name.startswith(("HF_", "HUGGING", "TRANSFORMERS_"))]:
        del os.environ[name]
    os.environ.update(
        HF_ENDPOINT=f"http://127.0.0.1:{port}/weights/hub",
        HF_HOME=str(directory / "home"),
        HF_TOKEN=token,
        HF_HUB_DISABLE_TELEMETRY="1",
        HF_HUB_DISABLE_PROGRESS_BARS="1",
        NO_PROXY="127.0.0.1",
        CUDA_VISIBLE_DEVICES="",
        OMP_NUM_THREADS="1",
    )
