"""TensorFlow's ops on a dense batch [B, V, width]: each event gives what it gives alone."""

import numpy as np
import pytest
import tensorflow as tf

from weightsvc.ops import accumulate_knn, gather_knn, select_knn

RANDOM = np.random.default_rng(0)
COORDS, QUERIES, FEATURES = (RANDOM.random(shape, "f4") for shape in ((3, 6, 2), (3, 4, 2), (3, 6, 5)))
DIRECTION = RANDOM.integers(0, 4, (3, 6))
INDICES, WEIGHTS = RANDOM.integers(-1, 6, (3, 4, 2)), RANDOM.random((3, 4, 2), "f4")


def with_unknown_shapes(function, *arrays, **options):
    specs = [tf.TensorSpec([None] * array.ndim, array.dtype) for array in arrays]
    return tf.function(function, specs, autograph=False, **options)(*arrays)


def messages(coords, queries, direction, features, backend=None):
    own = select_knn(coords, 7, direction=direction, max_radius=0.7, backend=backend)
    with tf.GradientTape() as tape:
        tape.watch([coords, queries, features])
        indices, distsq = select_knn(coords, 3, queries=queries, max_radius=0.5, backend=backend)
        results = gather_knn(features, indices, 9), accumulate_knn(distsq, features, indices, backend=backend)
    return *own, indices, distsq, *results, *tape.gradient(results, [coords, queries, features])


@pytest.mark.parametrize("how", ["eager", "unknown shapes", pytest.param("xla", marks=pytest.mark.slow)])
def test_each_event_gives_what_it_gives_alone(how):
    arrays = COORDS, QUERIES, DIRECTION, FEATURES
    if how == "eager":
        seen = messages(*map(tf.constant, arrays))
    elif how == "xla":
        seen = with_unknown_shapes(lambda *given: messages(*given, "tensorflow"), *arrays, jit_compile=True)
    else:
        seen = with_unknown_shapes(messages, *arrays)
    alone = [messages(*map(tf.constant, event)) for event in zip(*arrays, strict=True)]
    for result, pieces in zip(seen, zip(*alone, strict=True), strict=True):
        expected = np.stack(pieces)
        assert (result.shape, result.dtype) == (expected.shape, expected.dtype)
        np.testing.assert_allclose(result, expected, atol=1e-5)


def test_static_shapes_are_kept():
    def run(x):
        indices, distsq = select_knn(x, 4)
        return indices, distsq, gather_knn(x, indices), accumulate_knn(distsq, x, indices)

    outputs = tf.function(run).get_concrete_function(tf.TensorSpec([None, 6, 2])).structured_outputs
    assert [out.shape.as_list() for out in outputs] == [
        [None, 6, n, *more] for n, *more in ([4], [4], [4, 2], [4])
    ]


@pytest.mark.parametrize("shape", [(0, 6, 2), (3, 0, 2)])
def test_a_batch_may_be_empty(shape):
    x = np.zeros(shape, "f4")
    indices, distsq = select_knn(x, 4)
    assert gather_knn(x, indices).shape == (*shape[:2], 4, 2)
    assert accumulate_knn(distsq, x, indices).shape == (*shape[:2], 4)


def beyond_first_event():
    indices = INDICES.copy()
    indices[0, 0, 0] = 6
    return indices


@pytest.mark.parametrize("shapes_are_known", [True, False])
@pytest.mark.parametrize(
    ("function", "arrays", "message"),
    [
        (lambda x: select_knn(x, 2, [0, 18]), [COORDS], "row_splits and query_splits must be left out"),
        (lambda x, q: select_knn(x, 2, queries=q), [COORDS, QUERIES[:2]], "queries must have"),
        (lambda x, q: select_knn(x, 2, queries=q), [COORDS, QUERIES[0]], "queries must have"),
        (lambda x, d: select_knn(x, 2, direction=d), [COORDS, DIRECTION.T], "direction must have"),
        (
            gather_knn,
            [FEATURES, beyond_first_event()],
            "indices must be below the number of points in an event",
        ),
        (gather_knn, [FEATURES, INDICES[:2]], "indices must have"),
        (gather_knn, [FEATURES, INDICES[0]], "indices must have"),
        (accumulate_knn, [WEIGHTS, FEATURES, beyond_first_event()], "indices must be below"),
        (accumulate_knn, [WEIGHTS.swapaxes(0, 1), FEATURES, INDICES], "weights must have"),
    ],
)
def test_bad_input_is_named(function, arrays, message, shapes_are_known):
    run = function if shapes_are_known else lambda *given: with_unknown_shapes(function, *given)
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        run(*arrays)


def test_under_xla_an_index_beyond_its_event_gives_nan():
    assert np.isnan(with_unknown_shapes(gather_knn, FEATURES, beyond_first_event(), jit_compile=True)).any()
