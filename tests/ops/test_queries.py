"""select_knn for other points than the searched ones, and gather_knn."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.ops import oracle
from tests.ops.devices import slow_on_twins
from weightsvc.ops import gather_knn, select_knn

RANDOM = np.random.default_rng(0)
COORDS, QUERIES = (np.float32(RANDOM.integers(-40, 40, (count, 3)) / 8) for count in (50, 9))
SPLITS, QUERY_SPLITS = np.int64([0, 3, 3, 50]), np.int64([0, 2, 4, 9])
INDICES, DISTSQ = oracle.query_knn(COORDS, 5, SPLITS, QUERIES, QUERY_SPLITS)


def with_gradients(coords, queries, grad, *arguments, **options):
    sources = [tf.convert_to_tensor(coords), tf.convert_to_tensor(queries)]
    with tf.GradientTape() as tape:
        tape.watch(sources)
        indices, distsq = select_knn(sources[0], *arguments, queries=sources[1], **options)
    return indices, distsq, *tape.gradient(distsq, sources, tf.cast(grad, distsq.dtype))


def expected_gradients(coords, queries, grad, indices):
    # As one cloud, in which only the queries have neighbours.
    blank = np.full((len(coords), indices.shape[1]), -1)
    both = oracle.select_knn_gradient(
        np.vstack([coords, queries]), np.vstack([blank, indices]), np.vstack([blank, grad])
    )
    return both[: len(coords)], both[len(coords) :]


@slow_on_twins
@settings(max_examples=20)
@given(
    sizes=st.lists(st.tuples(*[st.sampled_from([0, 1, 33, 300])] * 2), max_size=3),
    dims=st.sampled_from([1, 3, 17]),
    k=st.sampled_from([1, 9, 40]),
    spread=st.sampled_from([2, 50]),
    max_radius=st.sampled_from([None, None, 0.0, 3.0]),
    directed=st.booleans(),
    dtype=st.sampled_from([np.float32, np.float64]),
)
def test_queries_equal_brute_force(ops, sizes, dims, k, spread, max_radius, directed, dtype):
    random, (splits, query_splits) = np.random.default_rng(dims), np.cumsum([(0, 0), *sizes], axis=0).T
    coords, queries = (
        (random.integers(0, spread, (each[-1], dims)) / 8).astype(dtype) for each in (splits, query_splits)
    )
    options = {
        "max_radius": max_radius,
        "direction": random.integers(-1, 5, len(coords)) if directed else None,
    }
    grad = random.integers(-4, 4, (len(queries), k))
    seen = ops.with_gradients(
        "select_knn",
        ["coords", "queries"],
        grad,
        coords,
        k,
        splits,
        queries=queries,
        query_splits=query_splits,
        **options,
    )
    indices, distsq = oracle.query_knn(coords, k, splits, queries, query_splits, **options)
    for ours, expected in zip(
        seen, (indices, distsq, *expected_gradients(coords, queries, grad, indices)), strict=True
    ):
        np.testing.assert_array_equal(ours, expected)


def test_a_few_queries_and_their_gradients(ops):
    grad = np.arange(45).reshape(9, 5)
    seen = ops.with_gradients(
        "select_knn",
        ["coords", "queries"],
        grad,
        COORDS,
        5,
        SPLITS,
        queries=QUERIES,
        query_splits=QUERY_SPLITS,
    )
    expected = INDICES, DISTSQ, *expected_gradients(COORDS, QUERIES, grad, INDICES)
    for ours, wanted in zip(seen, expected, strict=True):
        np.testing.assert_array_equal(ours, wanted)


# test_select_knn.py compiles the same twin in the default suite.
@pytest.mark.parametrize(
    ("jit_compile", "choice"), [(False, None), pytest.param(True, "tensorflow", marks=pytest.mark.slow)]
)
def test_unknown_shapes(jit_compile, choice):
    @tf.function(input_signature=[tf.TensorSpec([None, 3])] * 2, jit_compile=jit_compile, autograph=False)
    def search(coords, queries):
        grad = tf.ones([tf.shape(queries)[0], 5])
        found = with_gradients(coords, queries, grad, 5, SPLITS, query_splits=QUERY_SPLITS, backend=choice)
        gathered = gather_knn(coords, found[0], 7)
        assert gathered.shape.as_list() == [None, 5, 3]
        return *found, gathered

    gradients = expected_gradients(COORDS, QUERIES, np.ones((9, 5)), INDICES)
    expected = INDICES, DISTSQ, *gradients, oracle.gather_knn(COORDS, INDICES, 7)
    for ours, wanted in zip(search(COORDS, QUERIES), expected, strict=True):
        np.testing.assert_array_equal(ours, wanted)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"queries": QUERIES + np.float32([0, np.nan, 0])}, "queries must be finite"),
        ({"queries": QUERIES[:, :2]}, r"queries must have shape \[\?, 3\]"),
        ({"queries": np.float64(QUERIES)}, "queries must be float32 like coords"),
        ({"query_splits": [0, 2, 4, 8]}, "query_splits must"),
        ({"query_splits": [0, 9]}, "query_splits must have"),
        ({"query_splits": None}, "must be given together"),
        ({"row_splits": None}, "must be given together"),
        ({"queries": None}, "query_splits must come with queries"),
    ],
)
def test_bad_queries_are_named(ops, bad, message):
    good = {"row_splits": SPLITS, "queries": QUERIES, "query_splits": QUERY_SPLITS}
    with pytest.raises(ops.error, match=message):
        ops.select_knn(COORDS, 3, **good | bad)


@pytest.mark.parametrize("dtype", ["float32", "float16", "int32", "int64"])
def test_gather_fills_the_padding(ops, dtype):
    features = np.arange(100).reshape(50, 2).astype(dtype)
    seen = ops.gather_knn(features, np.where(INDICES < 0, -7, INDICES), -1)
    np.testing.assert_array_equal(seen, oracle.gather_knn(features, INDICES, -1), strict=True)
    assert ops.gather_knn(features[:0], [[-1]]).tolist() == [[[0, 0]]]


def test_the_gradient_of_gather_skips_the_padding(ops):
    _, gradient = ops.with_gradients(
        "gather_knn", ["features"], np.ones((9, 5, 2)), np.zeros((50, 2)), INDICES, np.nan
    )
    counts = np.bincount(INDICES[INDICES >= 0], minlength=50)
    np.testing.assert_array_equal(gradient, np.c_[counts, counts])


def test_the_gradient_of_gather_is_dense():
    with tf.GradientTape() as tape:
        tape.watch(features := tf.zeros((50, 2)))
        gathered = gather_knn(features, INDICES)
    assert isinstance(tape.gradient(gathered, features), tf.Tensor)


def test_gather_refuses_what_it_cannot_give(ops):
    with pytest.raises(ops.error, match="indices must be below"):
        ops.gather_knn(COORDS, [[50]])
    with pytest.raises(ops.error, match="fill must be an integer"):
        ops.gather_knn([[1]], [[0]], 0.5)


def test_under_xla_gather_gives_nan_for_a_bad_index():
    assert np.isnan(tf.function(gather_knn, jit_compile=True)(COORDS, tf.constant([[0, 50]]))).all()
