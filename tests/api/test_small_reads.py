"""The shortcut for a whole small variable answers as the route does, or leaves the request to it."""

import os
from urllib.parse import quote

import numpy as np
import pytest
from weightsvc_api._routes import variables

import weightsvc
from tests.api.problems import assert_problem
from tests.values import counting, flip_bit

VARIABLES = "/v1/models/small/versions/1/variables"
VALUES = {
    "cube": counting(5, 4, 3),
    "step": np.array(7),
    "half": counting(3, dtype="bfloat16"),
    "größe #1?/100%": counting(2),
    "large": counting(99_999),
}


@pytest.fixture(scope="module", autouse=True)
def saved(server):
    weightsvc.save(VALUES, f"{server.url}/small")
    with next((server.directory / "packs").iterdir()).open("rb") as pack:
        try:
            os.preadv(pack.fileno(), [bytearray(1)], 0, os.RWF_NOWAIT)
        except (AttributeError, OSError):
            pytest.skip("This file system cannot read without waiting.")


@pytest.fixture
def routed(monkeypatch):
    """The names of the variables that the route has been asked for."""
    names, values = [], variables._values

    def recording(request, checkpoint, name, *rest):
        names.append(name)
        return values(request, checkpoint, name, *rest)

    monkeypatch.setattr(variables, "_values", recording)
    return names


@pytest.mark.parametrize("query", ["", "?format=raw"])
@pytest.mark.parametrize("name", ["cube", "step", "half", "größe #1?/100%"])
def test_it_answers_as_the_route_does(server, routed, name, query):
    path = f"{VARIABLES}/{quote(name)}{query}"
    by_route = server.get(path, If_None_Match='"other"')
    by_shortcut = server.get(path)
    assert routed == [name]
    assert (by_shortcut.status, by_shortcut.data) == (200, by_route.data)
    assert {**by_shortcut.headers, "date": ""} == {**by_route.headers, "date": ""}


@pytest.mark.parametrize("path", ["large", "cube?slice=0", "cube?format=json", "step:0"])
def test_what_is_large_sliced_or_spelled_otherwise_goes_to_the_route(server, routed, path):
    assert [server.get(f"{VARIABLES}/{path}").status for _ in range(2)] == [200, 200]
    assert len(routed) == 2


def test_a_read_that_would_wait_for_the_disk_goes_to_the_route(server, routed, monkeypatch):
    def with_nothing_cached(descriptor, buffers, offset, flags=0):
        if flags & os.RWF_NOWAIT:
            raise BlockingIOError
        return preadv(descriptor, buffers, offset, flags)

    preadv = os.preadv
    monkeypatch.setattr(os, "preadv", with_nothing_cached)
    for _ in range(2):
        assert server.get(f"{VARIABLES}/cube?format=raw").data == VALUES["cube"].tobytes()
    assert routed == ["cube", "cube"]


def test_every_answer_is_read_from_the_store_and_verified(own_server, routed):
    weightsvc.save({"w": counting(100)}, f"{own_server.url}/small")
    for _ in range(3):
        assert own_server.get(f"{VARIABLES}/w?format=raw").data == counting(100).tobytes()
    assert routed == ["w"]
    flip_bit(next((own_server.directory / "packs").iterdir()), 100)
    assert_problem(own_server.get(f"{VARIABLES}/w"), 500, "corruption", "'w' in small:1")
