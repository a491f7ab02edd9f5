import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.ops import oracle
from tests.ops.devices import slow_on_twins
from weightsvc.ops import select_knn

COORDS = np.random.default_rng(0).integers(-40, 40, (50, 3)).astype(np.float32) / 8


def with_gradient(coords, grad_distsq, *arguments, **options):
    coords = tf.convert_to_tensor(coords)
    with tf.GradientTape() as tape:
        tape.watch(coords)
        indices, distsq = select_knn(coords, *arguments, **options)
    return indices, distsq, tape.gradient(distsq, coords, tf.cast(grad_distsq, coords.dtype))


@slow_on_twins
@settings(max_examples=25)
@given(
    sizes=st.lists(st.sampled_from([0, 1, 2, 31, 33, 100, 300]), max_size=4),
    dims=st.sampled_from([1, 2, 3, 7, 17, 64]),
    k=st.sampled_from([1, 2, 9, 40, 130]),
    spread=st.sampled_from([1, 2, 50]),
    max_radius=st.sampled_from([None, None, 0.0, 0.25, 3.0]),
    directed=st.booleans(),
    dtype=st.sampled_from([np.float32, np.float64]),
)
def test_it_equals_brute_force(ops, sizes, dims, k, spread, max_radius, directed, dtype):
    assert_equals_brute_force(ops, sizes, dims, k, spread, max_radius, directed, dtype)


def test_ties_empty_events_a_radius_and_directions_together(ops):
    assert_equals_brute_force(
        ops, sizes=[33, 0, 2, 300], dims=17, k=9, spread=2, max_radius=0.25, directed=True, dtype=np.float32
    )


def assert_equals_brute_force(ops, sizes, dims, k, spread, max_radius, directed, dtype):
    # Eighths add up without rounding, so ties are ties in every precision.
    random, points = np.random.default_rng([*sizes, dims]), sum(sizes)
    coords = (random.integers(0, spread, (points, dims)) / 8).astype(dtype)
    row_splits, grad = np.cumsum([0, *sizes]), random.integers(-4, 4, (points, k))
    options = {"max_radius": max_radius, "direction": random.integers(-1, 5, points) if directed else None}
    indices, distsq, gradient = ops.with_gradients(
        "select_knn", ["coords"], grad, coords, k, row_splits, **options
    )
    expected = oracle.select_knn(coords, k, row_splits, **options)
    np.testing.assert_array_equal(indices, ops.index_type(expected[0]), strict=True)
    np.testing.assert_array_equal(distsq, expected[1].astype(dtype), strict=True)
    np.testing.assert_array_equal(gradient, oracle.select_knn_gradient(coords, expected[0], grad))


def test_a_large_event_of_real_numbers(ops):
    coords = np.random.default_rng(0).normal(size=(2500, 4))
    for seen, expected in zip(ops.select_knn(coords, 20), oracle.select_knn(coords, 20), strict=True):
        np.testing.assert_allclose(seen, expected, rtol=1e-12)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_types_are_searched_in_float32(ops, dtype):
    indices, distsq, gradient = ops.with_gradients(
        "select_knn", ["coords"], np.ones((50, 5)), COORDS.astype(dtype), 5
    )
    expected = oracle.select_knn(COORDS, 5)
    assert distsq.dtype == gradient.dtype == dtype
    np.testing.assert_array_equal(indices, expected[0])
    np.testing.assert_array_equal(distsq, expected[1].astype(dtype))


def test_distances_that_overflow_still_find_neighbours(ops):
    indices, distsq = ops.select_knn(np.float32([[0], [3e38], [-3e38]]), 3)
    assert indices.tolist() == [[0, 1, 2], [1, 0, 2], [2, 0, 1]]
    assert np.isinf(distsq[:, 1:]).all()


@pytest.mark.parametrize(("jit_compile", "choice"), [(False, None), (True, "tensorflow")])
def test_unknown_shapes(jit_compile, choice):
    signature = [tf.TensorSpec([None, None]), tf.TensorSpec([None], tf.int32)]

    @tf.function(input_signature=signature, jit_compile=jit_compile, autograph=False)
    def search(coords, row_splits):
        results = with_gradient(coords, tf.ones([tf.shape(coords)[0], 6]), 6, row_splits, backend=choice)
        assert results[0].shape.as_list() == results[1].shape.as_list() == [None, 6]
        return results

    indices, distsq = oracle.select_knn(COORDS, 6, [0, 4, 4, 50])
    gradient = oracle.select_knn_gradient(COORDS, indices, np.ones((50, 6)))
    for seen, expected in zip(search(COORDS, [0, 4, 4, 50]), (indices, distsq, gradient), strict=True):
        np.testing.assert_array_equal(seen, expected)


def spoilt(value):
    coords = COORDS.copy()
    coords[7, 1] = value
    return coords


BAD_VALUES = [
    ({"coords": spoilt(np.nan)}, "coords must be finite"),
    ({"coords": spoilt(-np.inf)}, "coords must be finite"),
    *(({"row_splits": splits}, "row_splits must") for splits in ([1, 50], [0, 49], [0, 51], [0, 60, 50])),
    ({"row_splits": [0, -(2**40), 50]}, "row_splits must"),
    ({"max_radius": -1.0}, "max_radius must be at least 0"),
    ({"max_radius": np.nan}, "max_radius must be at least 0"),
]


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        *BAD_VALUES,
        ({"k": 0}, "k must be from 1"),
        ({"k": 2.0}, "k must be int32 or int64"),
        ({"coords": COORDS[0]}, r"coords must have shape \[\?, \?\]"),
        ({"coords": COORDS[:, :0]}, "coords must have at least one column"),
        ({"coords": COORDS.astype(int)}, "coords must be float32"),
        ({"row_splits": np.zeros(0, int)}, "row_splits must"),
        ({"row_splits": [[0, 50]]}, "row_splits must have shape"),
        ({"direction": [1, 2]}, r"direction must have shape \[50\]"),
    ],
)
def test_bad_input_is_named(ops, bad, message):
    with pytest.raises(ops.error, match=message):
        ops.select_knn(**{"coords": COORDS, "k": 3, **bad})


def test_a_k_that_is_computed_is_checked_when_it_is_known(backend):
    search = tf.function(lambda k: select_knn(COORDS, k, backend=backend), autograph=False)
    assert search(tf.constant(4))[0].shape == (50, 4)
    with pytest.raises(tf.errors.InvalidArgumentError, match="k must be from 1"):
        search(tf.constant(-4))


def test_under_xla_bad_values_give_nan():
    # All calls have the same shapes, so that they share one compilation.
    good = {"coords": COORDS, "row_splits": np.int64([0, 20, 50]), "max_radius": np.float32(9)}
    search = tf.function(select_knn, jit_compile=True)

    def distances(**changes):
        return search(k=3, **{name: tf.constant(value) for name, value in (good | changes).items()})[1]

    with pytest.warns(RuntimeWarning, match="under jit_compile=True .* slower"):
        assert np.isfinite(distances()).all()
    assert np.isnan(distances(coords=spoilt(np.nan))).all()
    assert np.isnan(distances(max_radius=np.float32(np.nan))).all()
    for splits in ([1, 20, 50], [0, 20, 51], [0, -(2**40), 50]):
        assert np.isnan(distances(row_splits=np.int64(splits))).all()
