import pytest

from tests.io.sites import serve_site
from weightsvc._io import http


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A web server for `tmp_path`. A request that fails is repeated twice, with no pause."""
    monkeypatch.setattr(http, "RETRIES", 2)
    monkeypatch.setattr(http, "BACKOFF_SECONDS", 0)
    with serve_site(tmp_path) as running:
        yield running
