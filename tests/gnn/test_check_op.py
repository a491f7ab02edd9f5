import json

import numpy as np
import pytest
import tensorflow as tf
from typer.testing import CliRunner

from tests.ops import oracle
from weightsvc._cli import app
from weightsvc.layers import GravNet
from weightsvc.ops import accumulate_knn, select_knn
from weightsvc.testing import check_op


def values(*shape, dtype=np.float32):
    return np.random.default_rng(shape).normal(size=shape).astype(dtype)


def node_counts(report):
    return np.array([getattr(report, name) for name in vars(report) if name.endswith("_nodes")])


def square_with_gradient(gradient, only_float32):
    @tf.custom_gradient
    def square(x):
        if only_float32 and x.dtype != tf.float32:
            raise TypeError("float32 only")
        return x * x, lambda upstream: gradient(upstream * 2 * x)

    return square


@pytest.mark.parametrize("only_float32", [False, True])
@pytest.mark.parametrize("scale", [1e-3, 1, 1e3])
@pytest.mark.parametrize(
    "spoil", [lambda g: 1.05 * g, tf.transpose, tf.zeros_like, lambda g: g * np.nan, tf.nn.relu]
)
def test_a_wrong_gradient_fails(spoil, scale, only_float32):
    with pytest.raises(AssertionError, match=r"The gradient of input 0 is .* finite differences give"):
        check_op(square_with_gradient(spoil, only_float32), values(12, 12) * scale)


@pytest.mark.parametrize("only_float32", [False, True])
@pytest.mark.parametrize("scale", [1e-3, 1, 1e3])
def test_the_right_gradient_passes(scale, only_float32):
    square = square_with_gradient(tf.identity, only_float32)
    assert check_op(square, values(12, 12) * scale, reference=np.square).differentiated == [0]


def test_one_wrong_element_among_many_is_found():
    error = np.ones((100, 100), np.float32)
    error[57, 31] = 0
    with pytest.raises(AssertionError, match="along a random direction"):
        check_op(
            square_with_gradient(lambda g: g * tf.cast(error, g.dtype), False), 1 + values(100, 100) / 10
        )


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_kinks_and_sparse_gradients_pass(dtype):
    x = np.array([[0, 1], [-1, 2], [0, 3]], dtype)
    report = check_op(lambda x, rows: {"y": tf.gather(tf.nn.relu(x), rows)}, x, [2, 0, 2])
    assert report.differentiated == [0]


def test_wrong_values_are_located():
    with pytest.raises(
        AssertionError, match=r"Output 0 is 3.0 at \[1\], but the reference gives 2.0 \(1 of 2"
    ):
        check_op(lambda x: x + 2, [0.0, 1.0], reference=lambda x: np.array([2.0, 2.0]))


def test_a_wrong_inferred_shape_fails():
    def lying(x):
        y = tf.boolean_mask(x, x > 0)
        if not tf.executing_eagerly():
            y.set_shape([3])
        return y

    with pytest.raises(AssertionError, match=r"has the shape \(2,\), but \(3,\) was inferred"):
        check_op(lying, [1.0, -1.0, 2.0])


def test_simplification_and_dot():
    report = check_op(lambda x: tf.sin(tf.identity(x * tf.sqrt(tf.constant(1, x.dtype)))), values(3))
    assert report.simplified_forward_nodes < report.forward_nodes < report.gradient_nodes
    assert '"Sin" [label="Sin\\nSin"];' in report.dot
    assert "Cos" in report.gradient_dot


def test_our_ops_pass_with_graphs_that_do_not_grow_with_v_or_k():
    def counts(points, k):
        coords = values(points, 3)
        search = check_op(lambda c: select_knn(c, k), coords, reference=lambda c: oracle.select_knn(c, k))
        inputs = values(points, k), values(points, 9), oracle.select_knn(coords, k)[0]
        accumulation = check_op(accumulate_knn, *inputs, reference=oracle.accumulate_knn)
        assert (search.differentiated, accumulation.differentiated) == ([0], [0, 1])
        return [*node_counts(search), *node_counts(accumulation)]

    # Below 1,000 elements TensorFlow writes zeros as one node, not three.
    small = counts(350, 3)
    assert counts(500, 8) == small
    # The twins take hundreds.
    assert max(small) < 30


@pytest.mark.slow
def test_a_stack_of_gravnets_grows_linearly():
    def counts(depth):
        layers = [GravNet(4, 2, 5, 3, dtype="float64") for _ in range(depth)]

        def stack(x, row_splits):
            for layer in layers:
                x = layer([x, row_splits])
            return x

        return node_counts(check_op(stack, values(8, 5, dtype=np.float64), [0, 8]))

    two, three, five = counts(2), counts(3), counts(5)
    assert (three > two).all()
    np.testing.assert_array_equal(five - three, 2 * (three - two))


def test_doctor():
    report = json.loads(CliRunner().invoke(app, ["doctor", "--json"], catch_exceptions=False).stdout)
    assert report["ok"]
    assert report["tensorflow"] == tf.__version__
    assert report["devices"][0]["backend"] in ("avx512", "avx2", "baseline")
    assert report["devices"][0]["faults"] == {"select_knn": None, "accumulate_knn": None}


@pytest.mark.parametrize("function", [tf.sqrt, tf.math.log])
def test_an_element_close_to_the_edge_of_the_domain_passes(function):
    assert check_op(function, np.float32([1e-8, 1, 100])).differentiated == [0]


def test_a_gradient_that_is_missing_fails_unless_the_function_is_flat():
    with pytest.raises(AssertionError, match="no gradient, although its outputs move with input 0"):
        check_op(square_with_gradient(lambda _: None, False), values(3))
    assert check_op(tf.round, values(3)).differentiated == []
