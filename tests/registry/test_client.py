"""What only the way over HTTP can get wrong."""

import pytest

import weightsvc
from tests.servers import closed_port
from tests.values import counting
from weightsvc import FormatError, UnavailableError
from weightsvc._client import records


@pytest.mark.usefixtures("quick_retries")
def test_a_server_that_is_down():
    with closed_port() as url:
        with pytest.raises(UnavailableError, match=f"Cannot reach {url}.*weightsvc serve"):
            weightsvc.open(f"{url}/net:1")
        with pytest.raises(UnavailableError, match=f"Cannot reach {url}"):
            weightsvc.save({"w": 1}, f"{url}/net")


def test_many_variables_are_one_request(own_server):
    checkpoint = weightsvc.save({f"v{n}": counting(4, start=n) for n in range(500)}, f"{own_server.url}/net")
    own_server.requests.clear()
    assert checkpoint.read()["v499"][0] == 499
    assert len(own_server.requests) == 1


def test_lists_follow_their_pages(own_server, monkeypatch):
    monkeypatch.setattr(records, "_PAGE", 2)
    registry = weightsvc.connect(own_server.url)
    for model in "aaaaabcd":
        registry.save({"w": 1}, model)
    assert registry.models() == ["a", "b", "c", "d"]
    assert [version.number for version in registry.versions("a")] == [1, 2, 3, 4, 5]


def test_a_ref_for_another_registry_is_refused(server):
    with pytest.raises(FormatError, match="another registry"):
        weightsvc.connect().open(f"{server.url}/net:1")
