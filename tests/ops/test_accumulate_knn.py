import ml_dtypes
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.ops import oracle
from tests.ops.devices import slow_on_twins
from weightsvc.ops import accumulate_knn

SOURCES = ["weights", "features"]


def inputs(points=30, k=5, width=7, dtype=np.float32):
    """Small integers, which tie often and add up exactly. A third of the indices are padding."""
    random = np.random.default_rng([points, k, width])
    weights, features = (random.integers(-3, 4, (points, n)).astype(dtype) for n in (k, width))
    return weights, features, random.integers(-points // 2, max(points, 1), (points, k))


def with_gradients(weights, features, indices, grad_out, **options):
    sources = [tf.convert_to_tensor(weights), tf.convert_to_tensor(features)]
    with tf.GradientTape() as tape:
        tape.watch(sources)
        out = accumulate_knn(*sources, indices, **options)
    return out, *tape.gradient(out, sources, tf.cast(grad_out, out.dtype))


def assert_as_the_oracle(results, arrays, grad_out):
    mean_and_max = grad_out.shape[1] > arrays[1].shape[1]
    expected = (
        oracle.accumulate_knn(*arrays, mean_and_max),
        *oracle.accumulate_knn_gradients(*arrays, grad_out),
    )
    for seen, wanted in zip(results, expected, strict=True):
        assert (np.shape(seen), np.asarray(seen).dtype) == (wanted.shape, arrays[0].dtype)
        np.testing.assert_allclose(seen, wanted.astype(arrays[0].dtype), rtol=1e-5, atol=1e-4)


@slow_on_twins
@settings(max_examples=25)
@given(
    points=st.sampled_from([0, 1, 3, 140]),
    k=st.sampled_from([0, 1, 2, 9]),
    width=st.sampled_from([0, 1, 7, 16, 64, 85]),
    mean_and_max=st.booleans(),
    dtype=st.sampled_from([np.float32, np.float64]),
    index_dtype=st.sampled_from([np.int32, np.int64]),
)
def test_it_equals_brute_force(ops, points, k, width, mean_and_max, dtype, index_dtype):
    weights, features, indices = inputs(points, k, width, dtype)
    arrays = weights, features, indices.astype(index_dtype)
    grad_out = np.random.default_rng(0).normal(size=(points, width * (1 + mean_and_max)))
    results = ops.with_gradients("accumulate_knn", SOURCES, grad_out, *arrays, mean_and_max=mean_and_max)
    assert_as_the_oracle(results, arrays, grad_out)


@pytest.mark.parametrize(("rows", "points"), [(0, 4), (3, 0), (9, 140), (140, 9)])
def test_there_may_be_more_or_fewer_rows_than_points(ops, rows, points):
    weights, features = inputs(rows)[0], inputs(points)[1]
    arrays = weights, features, np.random.default_rng(0).integers(-3, points, (rows, 5))
    grad_out = np.random.default_rng(0).normal(size=(rows, 14))
    assert_as_the_oracle(ops.with_gradients("accumulate_knn", SOURCES, grad_out, *arrays), arrays, grad_out)
    with pytest.raises(ops.error, match="indices must be below"):
        ops.accumulate_knn(np.float32([[1]] * 200), features, [[points]] * 200)


def test_padding_counts_in_the_mean_but_not_in_the_max(ops):
    out = ops.accumulate_knn([[np.nan, 2.0], [1.0, 1.0]], [[-3.0], [np.inf]], [[-1, 0], [-1, -7]])
    assert out.tolist() == [[-3, -6], [0, 0]]


def test_a_nan_shows_in_the_max(ops):
    out = ops.accumulate_knn(np.ones((2, 2)), np.array([[np.nan], [1]]), [[0, 1], [1, 0]])
    assert np.isnan(out).all()


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_types_are_summed_in_float32(ops, dtype):
    # In either half type, 1 is lost when it is added to 8192 or to -8192.
    weights, features = np.ones((1, 4), dtype), np.array([[8192], [1], [-8192]], dtype)
    results = ops.with_gradients(
        "accumulate_knn", SOURCES, np.ones((1, 2)), weights, features, np.int32([[0, 1, 1, 2]])
    )
    assert [result.dtype for result in results] == [dtype] * 3
    assert results[0].tolist() == [[0.5, 8192]]


@pytest.mark.parametrize(("jit_compile", "choice"), [(False, None), (True, "tensorflow")])
def test_unknown_shapes(jit_compile, choice):
    signature = [tf.TensorSpec([None, None], dtype) for dtype in ("float32", "float32", "int64", "float64")]
    function = tf.function(
        lambda w, f, i, g: with_gradients(w, f, i, g, backend=choice),
        signature,
        autograph=False,
        jit_compile=jit_compile,
    )
    grad_out = np.random.default_rng(0).normal(size=(30, 14))
    assert_as_the_oracle(function(*inputs(), grad_out), inputs(), grad_out)


BAD_INPUTS = [
    (2, np.full((30, 5), 30), "indices must be below the number of points"),
    (2, np.full((30, 5), 2**32), "indices must be below the number of points"),
    (2, np.zeros((29, 5), int), "weights must have"),
    (0, np.zeros((30, 4), np.float32), "weights must have"),
]


@pytest.mark.parametrize(
    ("position", "value", "message"),
    [*BAD_INPUTS, (0, np.zeros((30, 5), np.float64), "weights must be float32 like features")],
)
def test_bad_input_is_named(ops, position, value, message):
    arrays = list(inputs())
    arrays[position] = value
    with pytest.raises(ops.error, match=message):
        ops.accumulate_knn(*arrays)


@pytest.mark.parametrize(("position", "value", "message"), BAD_INPUTS)
@pytest.mark.parametrize("shapes_are_known", [True, False])
def test_bad_input_is_named_in_a_graph(backend, position, value, message, shapes_are_known):
    arrays = list(inputs())
    arrays[position] = value
    specs = [tf.TensorSpec(array.shape if shapes_are_known else None, array.dtype) for array in arrays]
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        tf.function(lambda w, f, i: accumulate_knn(w, f, i, backend=backend), specs, autograph=False)(*arrays)


def test_under_xla_an_index_out_of_range_gives_nan():
    weights, features, indices = inputs()
    indices[3, 3] = 30
    with pytest.warns(RuntimeWarning, match="under jit_compile=True .* slower"):
        assert np.isnan(tf.function(accumulate_knn, jit_compile=True)(weights, features, indices)).all()
