"""The two sequential ops. Eighths add up without rounding, so ties are ties in every precision."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.ops import oracle
from tests.ops.devices import slow_on_twins
from tests.shared_data import shared_path
from weightsvc import hgcalml
from weightsvc.ops import condense
from weightsvc.ops._condensation import local_group
from weightsvc.testing import check_op

SIZES = st.lists(st.sampled_from([0, 1, 2, 31, 33, 200]), max_size=4)
RANDOM = np.random.default_rng(0)
COORDS, BETA = np.float32(RANDOM.integers(0, 24, (60, 2)) / 8), np.float32(RANDOM.integers(0, 9, 60) / 8)
SPLITS = np.array([0, 20, 20, 60])
INDICES = oracle.select_knn(COORDS, 4, SPLITS)[0]


@slow_on_twins
@settings(max_examples=20)
@given(
    sizes=SIZES,
    dims=st.sampled_from([1, 2, 3, 9]),
    spread=st.sampled_from([1, 4, 16]),
    radius=st.sampled_from([0, 0.25, 0.625, 2, 100]),
    min_beta=st.sampled_from([-1, 0.25, 0.75, 1]),
    scaled=st.booleans(),
    dtype=st.sampled_from([np.float32, np.float64, np.float16]),
)
def test_condense_equals_brute_force(ops, sizes, dims, spread, radius, min_beta, scaled, dtype):
    random, hits, splits = np.random.default_rng([*sizes, dims]), sum(sizes), np.cumsum([0, *sizes])
    coords, beta = (
        (random.integers(0, n, shape) / 8).astype(dtype) for n, shape in ((spread, (hits, dims)), (9, hits))
    )
    options = {
        "radius": radius,
        "min_beta": min_beta,
        "scale": random.integers(0, 5, hits) / 2 if scaled else None,
    }
    expected = oracle.condense(coords, beta, splits, **options)
    np.testing.assert_array_equal(
        ops.condense(coords, beta, splits, **options), ops.index_type(expected), strict=True
    )


@slow_on_twins
def test_a_large_event_of_real_numbers(ops):
    random = np.random.default_rng(1)
    coords, beta, scale = random.normal(size=(5000, 3)), random.random(5000), random.random(5000) + 0.5
    options = {"radius": 0.8, "min_beta": 0.5, "scale": scale}
    expected = oracle.condense(coords, beta, [0, 5000], **options)
    assert len(set(expected)) > 100
    np.testing.assert_array_equal(ops.condense(coords, beta, **options), expected)


def test_columns_are_taken_as_vectors_and_shapes_are_inferred(backend):
    def cluster(coords, beta, splits):
        return condense(coords, beta, splits, radius=0.5, min_beta=0.25, scale=2 * beta, backend=backend)

    # check_op runs the op twice for each float, so it gets few hits.
    few = COORDS[:6], BETA[:6], np.array([0, 2, 2, 6])
    of_few = oracle.condense(*few, 0.5, 0.25, 2 * BETA[:6])
    check_op(cluster, few[0], few[1][:, None], few[2][:, None], reference=lambda *_: of_few)
    expected = oracle.condense(COORDS, BETA, SPLITS, 0.5, 0.25, 2 * BETA)
    for shape in ([None, None], None):
        signature = [tf.TensorSpec(shape), tf.TensorSpec(shape), tf.TensorSpec(shape, tf.int64)]
        traced = tf.function(cluster, signature, autograph=False).get_concrete_function()
        assert traced.structured_outputs.shape.as_list() == [None]
        np.testing.assert_array_equal(traced(COORDS, BETA[:, None], SPLITS[:, None]), expected)


def test_a_centre_takes_itself_whatever_its_reach(ops):
    found = ops.condense([[0.0], [1.0]], [0.5, 0.4], radius=np.inf, min_beta=0, scale=[0.0, 0.0])
    assert found.tolist() == [0, 1]


def test_condense_under_xla():
    cluster = tf.function(lambda c: condense(c, BETA, SPLITS, radius=0.5, min_beta=0.25), jit_compile=True)
    with pytest.warns(RuntimeWarning, match="jit_compile"):
        np.testing.assert_array_equal(cluster(COORDS), oracle.condense(COORDS, BETA, SPLITS, 0.5, 0.25))
    assert set(cluster(COORDS * np.nan).numpy()) == {-2}


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"coords": COORDS + np.inf}, "coords must be finite"),
        ({"coords": COORDS[:, :0]}, "coords must have at least one column"),
        ({"beta": BETA * np.nan}, "beta must be finite"),
        ({"beta": BETA[1:]}, r"beta must have shape \[60\]"),
        ({"beta": COORDS}, r"beta must have shape \[60\]"),
        ({"scale": -BETA}, "scale must be finite and at least 0"),
        ({"scale": BETA[:0]}, r"scale must have shape \[60\]"),
        ({"row_splits": [0, 59]}, "row_splits must"),
        ({"row_splits": np.zeros(0, int)}, "row_splits must"),
        ({"radius": -1}, "radius must be at least 0"),
        ({"radius": [1.0]}, "radius must have shape"),
        ({"min_beta": np.nan}, "min_beta must be a number"),
    ],
)
def test_condense_names_bad_input(ops, bad, message):
    with pytest.raises(ops.error, match=message):
        ops.condense(**{"coords": COORDS, "beta": BETA, "radius": 1, "min_beta": 0.1, **bad})


def test_build_condensates_marks_hits_and_counts_centres():
    coords, beta = [[0.0], [0.5], [9.0], [0.0], [5.0]], [[0.2], [0.9], [0.05], [0.05], [0.3]]
    found = hgcalml.BuildCondensates(coords, beta, [0, 3, 3, 5])
    assert [out.numpy().tolist() for out in found] == [[1, 1, -1, -4, 4], [0, 1, 0, 0, 1], [1, 0, 1]]
    _, _, counts = hgcalml.BuildCondensates(coords, beta, [0, 3, 3, 5], dist=[[-0.5]] * 5)
    assert counts.numpy().tolist() == [2, 0, 1]


@pytest.mark.parametrize("kind", ["plain", "dist"])
def test_recorded_condensates(kind):
    with np.load(shared_path("gnn/dec13_whole.npz")) as case:
        inputs = case["out/pred_ccoords"], case["out/pred_beta"], case["in/recHitFeatures_rowsplits"]
        found = hgcalml.BuildCondensates(*inputs, 0.5, 0.1, case["out/pred_dist"] if kind == "dist" else None)
        for seen, name in zip(found, ("asso", "is_cpoint", "n"), strict=True):
            np.testing.assert_array_equal(seen, case[f"condensates_{kind}/{name}"], strict=True)


@settings(max_examples=20)
@given(sizes=SIZES, k=st.sampled_from([1, 2, 7]), threshold=st.sampled_from([0, 0.5, 2]), near=st.booleans())
def test_local_group_equals_brute_force(backend, sizes, k, threshold, near):
    random, hits, splits = np.random.default_rng([*sizes, k]), sum(sizes), np.cumsum([0, *sizes])
    score = np.float32(random.integers(0, 9, hits) / 8)
    # Far neighbours have padding, repeats, and hits of other events.
    indices = random.integers(-hits // 3, max(hits, 1), (hits, k))
    indices = oracle.select_knn(random.random((hits, 2)), k, splits)[0] if near else indices
    indices[:, 0] = range(hits)
    found = local_group(score, indices, splits, threshold, backend=backend)
    for seen, expected in zip(found, oracle.local_group(score, indices, splits, threshold), strict=True):
        np.testing.assert_array_equal(seen, expected, strict=True)


def test_local_group_in_a_graph(backend):
    def group(score, indices, splits):
        return tuple(local_group(score, indices, splits, 0.25, backend=backend))

    check_op(group, BETA, INDICES, SPLITS, reference=lambda *inputs: oracle.local_group(*inputs, 0.25))


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"score": BETA * np.nan}, "score must be finite"),
        ({"indices": INDICES[:, 1:]}, "indices must start each row with the point itself"),
        ({"indices": INDICES[:, :0]}, "indices must start each row with the point itself"),
        ({"indices": INDICES + np.array([0, 0, 0, 2**32])}, "indices must be below"),
        ({"row_splits": [0, 61]}, "row_splits must"),
    ],
)
def test_local_group_names_bad_input(backend, bad, message):
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        local_group(
            **{"score": BETA, "indices": INDICES, "row_splits": SPLITS, **bad}, threshold=0.5, backend=backend
        )
