"""Fixtures that run a test on every kind of registry."""

from typing import NamedTuple

import pytest

import weightsvc
from tests.servers import serve_in_thread
from weightsvc._sources import backend_for
from weightsvc._store.blobs import DirectoryBlobs
from weightsvc._store.s3 import S3Blobs


class Place(NamedTuple):
    location: str
    # Its storage, for tests to look at and to damage.
    blobs: object


@pytest.fixture(params=["embedded", "http", pytest.param("postgres and s3", marks=pytest.mark.slow)])
def place(request, registry_path):
    """A fresh registry of each kind."""
    if request.param == "embedded":
        yield Place(str(registry_path), DirectoryBlobs(registry_path))
        return
    settings, blobs = {}, DirectoryBlobs(registry_path)
    if request.param == "postgres and s3":
        settings = request.getfixturevalue("shared_persistence")
        blobs = S3Blobs(settings["WEIGHTSVC_STORAGE_URL"])
    with serve_in_thread(registry_path, **settings) as server:
        yield Place(server.url, blobs)


@pytest.fixture
def registry(place):
    return weightsvc.connect(place.location)


@pytest.fixture
def upkeep(place):
    return backend_for(place.location).upkeep


@pytest.fixture
def blobs(place):
    return place.blobs
