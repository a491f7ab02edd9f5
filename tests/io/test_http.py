"""The retries of the HTTP client."""

import random
import time

import pytest
from urllib3.exceptions import NewConnectionError, ProtocolError

from tests.io.sites import serve_site
from tests.servers import free_ports
from weightsvc._io.http import BrokenAnswerError, HttpClient, NoAnswerError, was_repeated

WHOLE = 200, {}, b"whole"
BUSY = 503, {}, b"busy"
CUT_SHORT = 200, {"Content-Length": 100}, b"cut"


@pytest.fixture
def site(tmp_path):
    """A web server, with the retries as users have them."""
    with serve_site(tmp_path) as running:
        yield running


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    slept = []
    monkeypatch.setattr(time, "sleep", slept.append)
    return slept


def read(response):
    return response.status, response.read(), was_repeated(response)


def get(url, receive=read):
    return HttpClient(10).request("GET", url, receive, {})


def answer_in_turn(site, answers):
    site.rule = lambda request: answers[len(site.requests) - 1]


def test_the_pauses_double_and_leave_the_global_generator_alone(pauses):
    state = random.getstate()
    with pytest.raises(NoAnswerError, match=r"^the connection failed: Connection refused$") as failure:
        get(f"http://127.0.0.1:{free_ports(1)[0]}/")
    assert isinstance(failure.value.reason, NewConnectionError)
    assert pauses == pytest.approx([0.2, 0.4, 0.8, 1.6, 2], rel=0.2)
    assert random.getstate() == state


def test_a_body_is_sent_whole_at_every_attempt(site):
    answer_in_turn(site, [BUSY, CUT_SHORT, WHOLE])
    body = [b"ab", memoryview(b"cd")]
    assert HttpClient(10).request("POST", site.url, read, {"Content-Length": "4"}, body) == (
        200,
        b"whole",
        True,
    )
    assert [request.body for request in site.requests] == [b"abcd"] * 3


def test_busy_and_broken_answers_share_one_budget(site):
    answer_in_turn(site, [CUT_SHORT, BUSY] * 10)
    with pytest.raises(NoAnswerError) as failure:
        get(site.url)
    assert isinstance(failure.value.reason, ProtocolError)
    assert len(site.requests) == 7


@pytest.mark.parametrize(
    ("status", "quotas", "expected"),
    [
        (429, '"resolvers";r=0;t=200', [201]),
        (429, '"api";r=7;t=90, "pages"; r=0; t=4', [5]),
        (429, '"api";r=7;t=90', []),
        (503, '"api";r=0;t=90', []),
    ],
)
def test_a_spent_rate_limit_is_waited_for(site, pauses, status, quotas, expected):
    answer_in_turn(site, [(status, {"RateLimit": quotas}, b""), WHOLE])
    assert get(site.url)[0] == 200
    assert pauses == expected


def test_a_rate_limit_of_an_hour_is_not_waited_for(site, pauses):
    site.rule = lambda request: (429, {"RateLimit": '"api";r=0;t=3600'}, b"busy")
    assert (get(site.url), pauses) == ((429, b"busy", False), [])


def test_a_reader_can_reject_an_answer(site):
    def receive(response):
        if (data := response.read()) != b"whole":
            raise BrokenAnswerError("the digest differs")
        return data

    answer_in_turn(site, [(200, {}, b"wrong"), WHOLE])
    assert get(site.url, receive) == b"whole"


@pytest.mark.parametrize("status", [200, 302, 404, 500])
def test_other_statuses_reach_the_reader_at_once(site, status):
    site.rule = lambda request: (status, {"Location": "/elsewhere"}, b"text")
    assert get(site.url) == (status, b"text", False)
    assert len(site.requests) == 1


@pytest.mark.parametrize(
    ("asked", "expected"), [("7", [7] * 6), ("3600", []), ("soon", [0.2, 0.4, 0.8, 1.6, 2])]
)
def test_retry_after_is_honoured_up_to_a_minute(site, pauses, asked, expected):
    site.rule = lambda request: (429, {"Retry-After": asked}, b"busy")
    assert get(site.url) == (429, b"busy", bool(expected))
    assert pauses == pytest.approx(expected, rel=0 if asked.isdecimal() else 0.2)
