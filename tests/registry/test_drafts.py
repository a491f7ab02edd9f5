"""Many writers, one version."""

import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.values import assert_same, counting
from weightsvc import ConflictError, FormatError, MismatchError, NotFoundError

TABLE = counting(10, 4)


@pytest.fixture
def draft(registry):
    return registry.draft("ranker", "step-1")


def write_rows(draft, start, end, shift=0, **options):
    draft.write("table", TABLE[start:end] + shift, offset=(start, 0), shape=TABLE.shape, **options)


def test_parts_from_several_writers_become_one_version(registry, draft):
    write_rows(draft, 6, 10)
    other = registry.draft("ranker", "step-1")
    other.write("table", TABLE[:6, 1:], (0, 1), TABLE.shape)
    other.write("table", TABLE[:6, :1], (0, 0), TABLE.shape)
    other.write("a b/é?#%", ["x", ""])
    other.write("step", 7)
    assert [(part.offset, part.shape) for part in draft.parts()[2:]] == [
        ((0, 0), (6, 1)),
        ((0, 1), (6, 3)),
        ((6, 0), (4, 4)),
    ]
    assert registry.models() == []
    version = draft.commit("prod", expect=["table"], metadata={"loss": 1})
    assert (version.digest, version.metadata) == (registry.open("ranker:prod").digest, {"loss": 1})
    assert_same(version["table"][...], TABLE)
    assert (len(version["table"].parts), version["step"][...], version["a b/é?#%"][0]) == (3, 7, b"x")


def test_a_refused_commit_names_every_fault_and_leaves_the_draft_to_be_mended(draft):
    with pytest.raises(MismatchError, match="nothing has been written"):
        draft.commit()
    write_rows(draft, 0, 4)
    write_rows(draft, 6, 10)
    with pytest.raises(MismatchError, match=r"(?s)not written: 'bias'.*no part covers \[4:6, 0:4\]"):
        draft.commit(expect=["table", "bias"])
    write_rows(draft, 3, 6)
    with pytest.raises(MismatchError, match=r"\[0:4, 0:4\] and \[3:6, 0:4\] overlap"):
        draft.commit()
    draft.discard("table", (3, 0))
    write_rows(draft, 4, 6)
    draft.write("a b/é?#%", 1)
    draft.discard("a b/é?#%")
    assert_same(draft.commit().read()["table"], TABLE)


def test_a_commit_expects_the_names_of_the_latest_version(registry, draft):
    registry.save({"ancient": 0}, "ranker")
    registry.save({"table": TABLE, "bias": 1}, "ranker:prod", files={"config.json": b"{}"})
    write_rows(draft, 0, 10)
    with pytest.raises(MismatchError, match=r"not written: 'bias'\. ranker:2 has them.*`expect`"):
        draft.commit("prod")
    assert registry.open("ranker:prod").ref.endswith("ranker:2")
    draft.write("bias", 2)
    draft.write("added", 3)
    assert set(draft.commit("prod")) == {"table", "bias", "added"}


@pytest.mark.parametrize("expect", [[], ["table"], "table"])
def test_expect_lets_a_variable_go(registry, draft, expect):
    registry.save({"table": TABLE, "bias": 1}, "ranker")
    write_rows(draft, 0, 10)
    assert list(draft.commit(expect=expect)) == ["table"]
    assert draft.commit().ref.endswith("ranker:2")


def test_repeats_are_harmless_and_other_bytes_are_not(registry, draft):
    write_rows(draft, 0, 10, shift=1)
    write_rows(draft, 0, 10, shift=1)
    with pytest.raises(ConflictError, match=r"other values for 'table' \[0:10, 0:4\]"):
        write_rows(draft, 0, 10)
    write_rows(draft, 0, 10, replace=True)
    assert_same(draft.commit("prod")["table"][...], TABLE)

    registry.save({"w": 1}, "ranker:prod")
    for handle in (draft, registry.draft("ranker", "step-1")):
        write_rows(handle, 0, 10)
        assert handle.commit("prod").ref.endswith("ranker:1")
        assert len(handle.parts()) == 1
        for change in (
            lambda it: write_rows(it, 0, 10, shift=2, replace=True),
            lambda it: it.write("new", 1),
            lambda it: it.discard("table"),
            lambda it: it.abort(),
            lambda it: it.commit(metadata={"other": 1}),
            lambda it: it.commit(expect=["new"]),
        ):
            with pytest.raises(ConflictError, match="was committed as ranker:1"):
                change(handle)
    assert [version.tags for version in registry.versions("ranker")] == [[], ["prod"]]


def test_an_aborted_draft_takes_no_more_parts(registry, draft):
    write_rows(draft, 0, 5)
    draft.abort()
    with pytest.raises(NotFoundError, match="was aborted"):
        write_rows(draft, 5, 10)
    assert registry.draft("ranker", "step-1").parts() == []
    with pytest.raises(NotFoundError, match="was aborted"):
        write_rows(draft, 5, 10)


def test_bad_parts(draft):
    write_rows(draft, 0, 5)
    for block, offset, shape, error, message in (
        (TABLE, (1, 0), (10, 4), MismatchError, r"\[1:11, 0:4\] lies outside"),
        (TABLE, (0,), (10, 4), MismatchError, "as many axes"),
        (TABLE[5:], (5, 0), (20, 4), MismatchError, r"as float32 of shape \(10, 4\), not as"),
        (TABLE[5:].astype(int), (5, 0), (10, 4), MismatchError, "not as int64"),
        (TABLE[5:], (-5, 0), (10, 4), FormatError, "0 or more"),
        (TABLE[5:], (5, 0), None, FormatError, "needs `shape`"),
    ):
        with pytest.raises(error, match=message):
            draft.write("table", block, offset, shape)
    with pytest.raises(NotFoundError, match=r"no part of 'table' at \(1, 0\)"):
        draft.discard("table", (1, 0))
    assert len(draft.parts()) == 1


def test_commits_that_race_make_one_version(registry, draft):
    write_rows(draft, 0, 10)
    with ThreadPoolExecutor(6) as pool:
        refs = set(pool.map(lambda _: registry.draft("ranker", "step-1").commit("prod").ref, range(6)))
    assert (len(refs), len(registry.versions("ranker"))) == (1, 1)


@pytest.mark.parametrize(
    "place",
    ["http", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("embedded", "postgres and s3"))],
    indirect=True,
)
def test_a_worker_that_is_killed_half_way_leaves_no_version_and_can_run_again(place, registry, draft):
    code = """
import os, sys, numpy, weightsvc
location, rows, fate = sys.argv[1:]
for row in map(int, rows):
    draft = weightsvc.connect(location).draft("ranker", "step-1")
    draft.write("table", numpy.full((1, 2), row), (row, 0), (4, 2))
    os.kill(os.getpid(), int(fate))
"""

    def worker(rows, fate=0):
        return subprocess.Popen([sys.executable, "-c", code, place.location, rows, str(int(fate))])

    assert [process.wait() for process in (worker("01"), worker("23", signal.SIGKILL))] == [
        0,
        -signal.SIGKILL,
    ]
    with pytest.raises(MismatchError, match=r"no part covers \[3:4, 0:2\]"):
        draft.commit()
    assert registry.models() == []
    assert worker("23").wait() == 0
    assert draft.commit()["table"][:, 0].tolist() == [0, 1, 2, 3]
