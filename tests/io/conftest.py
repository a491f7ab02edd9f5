import pytest

from tests.io.sites import serve_site
from weightsvc._io import web as downloads


@pytest.fixture
def site(tmp_path, monkeypatch):
    monkeypatch.setattr(downloads, "RETRY_PAUSES", (0, 0))
    with serve_site(tmp_path) as running:
        yield running
