import functools

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.ops import oracle
from tests.ops.devices import slow_on_twins
from weightsvc import hgcalml
from weightsvc.ops import push_knn
from weightsvc.testing import check_op

RANDOM = np.random.default_rng(0)
INPUTS = RANDOM.normal(size=(4, 2)), RANDOM.normal(size=(4, 3)), np.array([[1, 3], [-1, 1], [2, 2], [0, -3]])


@slow_on_twins
@settings(max_examples=20)
@given(
    points=st.sampled_from([0, 1, 9, 900]),
    k=st.sampled_from([0, 1, 7]),
    width=st.sampled_from([0, 1, 19]),
    dtype=st.sampled_from([np.float32, np.float64, np.float16]),
    index_type=st.sampled_from([np.int32, np.int64]),
)
def test_it_equals_brute_force(ops, points, k, width, dtype, index_type):
    random = np.random.default_rng([points, k, width])
    weights, features, grad = (random.integers(-3, 4, (points, n)).astype(dtype) for n in (k, width, width))
    indices = random.integers(-3, max(points, 1), (points, k)).astype(index_type)
    out, *gradients = ops.with_gradients(
        "push_knn", ["weights", "features"], grad, weights, features, indices
    )
    np.testing.assert_array_equal(out, oracle.push_knn(weights, features, indices).astype(dtype), strict=True)
    pulled = grad[np.maximum(indices, 0)].astype(np.float64) * (indices >= 0)[:, :, None]
    expected = np.einsum("vkf,vf->vk", pulled, features), np.einsum("vkf,vk->vf", pulled, weights)
    for seen, wanted in zip(gradients, expected, strict=True):
        np.testing.assert_allclose(seen, wanted, atol=1e-4)


def test_gradients_and_shapes(backend):
    report = check_op(functools.partial(push_knn, backend=backend), *INPUTS, reference=oracle.push_knn)
    assert report.differentiated == [0, 1]


def test_padding_pushes_nothing_even_if_it_is_nan(ops):
    out = ops.push_knn([[np.nan], [2.0]], [[np.nan], [3.0]], [[-1], [0]])
    assert out.tolist() == [[6], [0]]


def test_under_xla_and_by_hgcalmls_name():
    under_xla = tf.function(functools.partial(push_knn, backend="tensorflow"), jit_compile=True)
    for push in (under_xla, hgcalml.PushKnn):
        np.testing.assert_allclose(push(*INPUTS), oracle.push_knn(*INPUTS))


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"indices": INPUTS[2] + 5}, "indices must be below the number of points"),
        ({"indices": INPUTS[2][1:]}, "indices must have shape"),
        ({"weights": INPUTS[0][:, 1:]}, "weights must have shape"),
        ({"features": INPUTS[2]}, "features must be float32"),
    ],
)
def test_bad_input_is_named(ops, bad, message):
    arguments = dict(zip(("weights", "features", "indices"), INPUTS, strict=True))
    with pytest.raises(ops.error, match=message):
        ops.push_knn(**arguments | bad)
