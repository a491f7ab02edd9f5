import pytest

import weightsvc


@pytest.fixture(params=["embedded", "http"])
def place(request, registry_path):
    """A fresh registry of each kind: where to connect, and the directory that holds its blobs."""
    if request.param == "embedded":
        return str(registry_path), registry_path
    server = request.getfixturevalue("own_server")
    return server.url, server.directory


@pytest.fixture
def registry(place):
    return weightsvc.connect(place[0])


@pytest.fixture
def directory(place):
    return place[1]
