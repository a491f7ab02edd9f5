"""Row splits of every integer type, and points whose number XLA learns only at run time."""

import numpy as np
import pytest
import tensorflow as tf

from weightsvc import hgcalml, ops
from weightsvc._gnn.hgcalml.catalog import make_layer
from weightsvc.layers import EdgeConv, GravNet

X, SPLITS = np.random.default_rng(0).random((30, 3), "f4"), np.array([0, 10, 30])
TYPES = ["int8", "int16", "uint8", "uint16", "uint32", "uint64"]


@pytest.fixture(scope="module")
def everything():
    """Return a function that calls all that takes row splits."""
    layers = [GravNet(3, 2, 4, 4), EdgeConv(3, 4), make_layer("RaggedGlobalExchange", {}, {})]
    layers.append(make_layer("NoiseFilter", {"threshold": 0.5, "return_backscatter": True}, {}))
    layers.append(make_layer("KNN", {"K": 3}, {}))
    cast = make_layer("CastRowSplits", {}, {})

    def run(splits):
        return (
            ops.select_knn(X, 3, splits, queries=X, query_splits=splits),
            ops.select_knn(X, 3, splits[:, None], backend="tensorflow"),
            ops.condense(X, X[:, 0], splits, radius=0.5, min_beta=0.1),
            ops.condensation_loss(X, X[:, 0], np.arange(30) % 3, splits),
            hgcalml.BuildCondensates(X, X[:, 0], splits),
            [layer([X, splits]) for layer in layers],
            cast(splits[:, None]),
        )

    return run


@pytest.fixture(scope="module")
def with_int64(everything):
    return everything(SPLITS)


@pytest.mark.parametrize("dtype", TYPES)
def test_every_integer_type_is_taken(everything, with_int64, dtype):
    tf.nest.map_structure(np.testing.assert_array_equal, everything(SPLITS.astype(dtype)), with_int64)


@pytest.mark.parametrize("choice", [None, "tensorflow"])
@pytest.mark.parametrize("end", [2**32 + 30, 2**63 + 30, 2**64 - 1])
def test_a_large_value_does_not_wrap_around(choice, end):
    with pytest.raises(tf.errors.InvalidArgumentError, match="row_splits must") as refusal:
        ops.select_knn(X, 3, np.array([0, 10, end], "uint64"), backend=choice)
    assert " -" not in refusal.value.message.partition("row_splits must")[2].partition("\n")[0]


@pytest.mark.parametrize("dtype", ["float32", "bool"])
def test_other_types_are_refused(dtype):
    with pytest.raises(tf.errors.InvalidArgumentError, match="row_splits must be int32 or int64"):
        ops.select_knn(X, 3, SPLITS.astype(dtype))


@pytest.mark.parametrize("points", [40, 1500])
@pytest.mark.slow
def test_the_search_compiles_after_a_boolean_mask(points):
    def search(x, keep):
        with tf.GradientTape() as tape:
            tape.watch(x)
            indices, distsq = ops.select_knn(tf.boolean_mask(x, keep), 4, backend="tensorflow")
        return indices, distsq, tf.convert_to_tensor(tape.gradient(distsq, x))

    x, keep = tf.constant(np.random.default_rng(0).random((points, 3), "f4")), np.arange(points) % 3 > 0
    compiled = tf.function(search, jit_compile=True, autograph=False)
    for seen, expected in zip(compiled(x, keep), search(x, keep), strict=True):
        assert (seen.shape, seen.dtype) == (expected.shape, expected.dtype)
        np.testing.assert_allclose(seen, expected, atol=1e-5)
