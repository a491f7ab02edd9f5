"""One suite for every kind of Checkpoint."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import weightsvc
from tests.frameworks.graphs import write_parts
from tests.strategies import indices
from tests.values import assert_same, counting
from weightsvc import MismatchError, NotFoundError, UnavailableError

VALUES = {
    "encoder": counting(2),
    "encoder/bias": counting(4, start=10),
    "encoder/dense/kernel": counting(3, 4, start=20),
    "encoder_2/bias": counting(4, start=40),
    "cube": counting(7, 6, 5, dtype="int32"),
    # Several chunks in each part, and rows that are longer than a chunk.
    "table": counting(3000, 300),
    "wide": counting(2, 3, 270_000),
    "words": counting(5, 3, dtype="string"),
    "step": np.array(9000),
    "empty": counting(0, 3),
    "größe #1?/100%": counting(2, start=50),
}
PARTS = {
    "cube": [((0, 0, 0), (3, 6, 2)), ((0, 0, 2), (3, 6, 3)), ((3, 0, 0), (4, 1, 5)), ((3, 1, 0), (4, 5, 5))],
    "table": [((0, 0), (1000, 300)), ((1000, 0), (2000, 100)), ((1000, 100), (2000, 200))],
    "words": [((0, 0), (2, 3)), ((2, 0), (3, 3))],
}


@pytest.fixture(scope="module", params=["file", "embedded", "remote"])
def reopen(request, tmp_path_factory, server):
    """A function that opens VALUES anew, from each kind of source in turn."""
    directory = tmp_path_factory.mktemp("checkpoint")
    prefix = write_parts(directory / "model", VALUES, PARTS)
    if request.param == "file":
        return lambda: weightsvc.open(prefix)
    registry = weightsvc.connect(server.url if request.param == "remote" else directory / "registry")
    ref = registry.save(weightsvc.open(prefix), "suite").ref
    return lambda: registry.open(ref)


@pytest.fixture(scope="module")
def checkpoint(reopen):
    with reopen() as opened:
        yield opened


def test_it_maps_names_to_described_variables(checkpoint):
    assert sorted(checkpoint) == sorted(VALUES)
    assert len(checkpoint) == len(VALUES)
    for name, value in VALUES.items():
        variable = checkpoint[name]
        assert (variable.name, variable.key) == (name, name)
        assert (variable.shape, variable.dtype) == (value.shape, value.dtype)
        assert variable.parts == PARTS.get(name, [((0,) * value.ndim, value.shape)])


def test_whole_reads(checkpoint):
    read = checkpoint.read()
    for name, value in VALUES.items():
        assert_same(read[name], value)
        assert_same(checkpoint[name][...], value)
        assert_same(np.asarray(checkpoint[name]), value)
    assert list(checkpoint.read(["step", "encoder"])) == ["step", "encoder"]


@pytest.mark.parametrize("name", ["cube", "table", "wide", "words"])
@given(data=st.data())
def test_indexing_follows_numpy(checkpoint, name, data):
    index = data.draw(indices(VALUES[name].shape))
    assert_same(checkpoint[name][index], np.asarray(VALUES[name][index], VALUES[name].dtype))


def test_masks_slices_beyond_the_end_and_iteration(checkpoint):
    cube, expected = checkpoint["cube"], VALUES["cube"]
    assert_same(cube[np.arange(7) % 3 == 0], expected[::3])
    assert_same(cube[5:100], expected[5:])
    assert_same(np.stack(list(cube)), expected)


@pytest.mark.parametrize(
    ("index", "message"),
    [
        (7, "index 7 is out of range for axis 0 of size 7"),
        (np.s_[:, [0, -7]], "index -7 is out of range for axis 1"),
        (2**70, "out of range"),
        (np.s_[8:9], "the slice 8:9 lies outside axis 0"),
        (np.s_[0, 0, 0, 0], "too many"),
        (np.s_[::0], "a step other than 0"),
        (1.5, "not an integer"),
        ([True, False], "a mask of 2 values"),
        (np.s_[[0, 1], [0, 1, 2]], "do not broadcast"),
    ],
)
def test_a_bad_index_is_explained(checkpoint, index, message):
    with pytest.raises(MismatchError, match=rf"'cube' of shape \(7, 6, 5\).*{message}"):
        checkpoint["cube"][index]


def test_a_scope_is_whole_segments(checkpoint):
    scope = checkpoint.scope("encoder")
    assert sorted(scope) == ["bias", "dense/kernel"]
    assert scope["bias"].name == "bias"
    assert_same(scope.scope("dense")["kernel"][...], VALUES["encoder/dense/kernel"])
    with pytest.raises(NotFoundError, match="Did you mean 'encoder'"):
        checkpoint.scope("encode")
    with pytest.raises(NotFoundError, match="is a variable, not a scope"):
        checkpoint.scope("step")


def test_a_wrong_name_comes_with_near_matches(checkpoint):
    assert checkpoint["step:0"].name == "step"
    assert "stp" not in checkpoint
    assert checkpoint.get("stp") is None
    with pytest.raises(KeyError, match="Did you mean 'encoder/dense/kernel'"):
        checkpoint["encoder/dense/kernal"]
    with pytest.raises(NotFoundError, match="It is a scope"):
        checkpoint["encoder/dense"]


def test_results_are_the_callers_own(checkpoint):
    checkpoint["table"][...][...] = 0
    assert_same(checkpoint["table"][...], VALUES["table"])


def test_threads_may_share_it(checkpoint):
    with ThreadPoolExecutor(8) as pool:
        blocks = list(pool.map(lambda start: checkpoint["table"][start : start + 100], range(0, 3000, 100)))
    assert_same(np.concatenate(blocks), VALUES["table"])


def test_reading_after_closing_is_refused(reopen):
    with reopen() as checkpoint:
        checkpoint.scope("encoder").close()
        variable = checkpoint.scope("encoder")["bias"]
        assert_same(variable[...], VALUES["encoder/bias"])
    with pytest.raises(UnavailableError, match="has been closed"):
        variable[...]
