"""The ops on dense and ragged batches: each event gives what it gives alone."""

import numpy as np
import pytest
import tensorflow as tf

from tests.ops import oracle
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

    outputs = (
        tf.function(run, autograph=False)
        .get_concrete_function(tf.TensorSpec([None, 6, 2]))
        .structured_outputs
    )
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


@pytest.mark.parametrize("shape", [(3, 7), (1, 2), (0, 4), (2, 0)])
@pytest.mark.parametrize("with_queries", [False, True])
def test_a_dense_batch_is_its_events_side_by_side(ops, shape, with_queries):
    random, (events, points) = np.random.default_rng(shape), shape
    coords, queries = (random.integers(0, 9, (events, count, 2)) / 8 for count in (points, 3))
    direction = random.integers(0, 6, shape)
    options = {"direction": direction, "queries": queries if with_queries else None}
    indices, distsq = ops.select_knn(coords, 4, **options)
    gathered, pooled = ops.gather_knn(coords, indices, 5), ops.accumulate_knn(distsq, coords, indices)
    rows = 3 if with_queries else points
    assert (indices.shape, gathered.shape, pooled.shape) == (
        (events, rows, 4),
        (events, rows, 4, 2),
        (events, rows, 4),
    )
    for event, own in enumerate(coords):
        if with_queries:
            found, far = oracle.query_knn(own, 4, [0, points], queries[event], [0, 3], None, direction[event])
        else:
            found, far = oracle.select_knn(own, 4, direction=direction[event])
        np.testing.assert_array_equal(indices[event], found)
        np.testing.assert_array_equal(distsq[event], far)
        np.testing.assert_array_equal(gathered[event], oracle.gather_knn(own, found, 5))
        np.testing.assert_allclose(pooled[event], oracle.accumulate_knn(far, own, found))


def test_dense_batches_that_do_not_fit_are_named(ops):
    coords, indices = np.zeros((2, 3, 1)), np.zeros((2, 3, 1), int)
    beyond_its_event = indices + np.array([[[3]], [[0]]])
    for call, message in (
        (lambda: ops.select_knn(coords, 2, [0, 3, 6]), "must be left out"),
        (lambda: ops.select_knn(coords, 2, queries=coords[:1]), "queries must have"),
        (lambda: ops.select_knn(coords, 2, direction=np.zeros((3, 2), int)), "direction must have"),
        (lambda: ops.gather_knn(coords, beyond_its_event), "indices must be below"),
        (lambda: ops.accumulate_knn(coords, coords, beyond_its_event), "indices must be below"),
        (lambda: ops.accumulate_knn(coords.reshape(3, 2, 1), coords, indices), "weights must have"),
    ):
        with pytest.raises(ops.error, match=message):
            call()


# Ragged batches, which only TensorFlow has.

ROWS, QUERY_ROWS = (np.float32(RANDOM.integers(-40, 40, (count, 3)) / 8) for count in (50, 9))
SPLITS, QUERY_SPLITS = np.int64([0, 3, 3, 50]), np.int64([0, 2, 4, 9])
FOUND, DISTSQ = oracle.query_knn(ROWS, 5, SPLITS, QUERY_ROWS, QUERY_SPLITS)


def ragged(rows, splits):
    return tf.RaggedTensor.from_row_splits(rows, splits)


@pytest.mark.parametrize("with_queries", [False, True])
def test_ragged_batches_count_from_each_event(with_queries):
    coords = ragged(ROWS, SPLITS)
    if with_queries:
        splits, flat, far = QUERY_SPLITS, FOUND, DISTSQ
    else:
        splits, flat, far = SPLITS, *oracle.select_knn(ROWS, 5, SPLITS)
    starts = np.repeat(SPLITS[:-1], np.diff(splits))[:, None]

    def run(coords):
        indices, distsq = select_knn(coords, 5, queries=ragged(QUERY_ROWS, splits) if with_queries else None)
        return indices, distsq, gather_knn(coords, indices), accumulate_knn(distsq, coords, indices)

    local = np.where(flat < 0, -1, flat - starts)
    expected = local, far, oracle.gather_knn(ROWS, flat), oracle.accumulate_knn(far, ROWS, flat)
    for results in (
        run(coords),
        tf.function(run, autograph=False)(coords),
        run(tf.ragged.constant(coords.to_list())),
    ):
        for ours, wanted in zip(results, expected, strict=True):
            np.testing.assert_array_equal(ours.row_splits, splits)
            np.testing.assert_allclose(ours.values, wanted, rtol=1e-5, atol=1e-4)


def test_a_ragged_direction_must_have_the_events_of_the_points():
    coords, direction = ragged(ROWS, SPLITS), np.arange(50) % 4
    _, distsq = select_knn(coords, 5, direction=ragged(direction, SPLITS))
    np.testing.assert_array_equal(distsq.values, oracle.select_knn(ROWS, 5, SPLITS, direction=direction)[1])
    with pytest.raises(tf.errors.InvalidArgumentError, match="direction must have the row splits of coords"):
        select_knn(coords, 5, direction=ragged(direction, [0, 4, 4, 50]))


def test_ragged_batches_that_do_not_fit_are_named():
    coords, indices = ragged(ROWS, SPLITS), ragged(np.full((50, 1), 3), SPLITS)
    for call, message in (
        (lambda: select_knn(coords, 2, SPLITS), "must be left out"),
        (lambda: select_knn(coords, 2, queries=QUERY_ROWS), "queries must be a RaggedTensor"),
        (lambda: select_knn(tf.ragged.constant([[[1.0, 2.0], [3.0]]]), 2), "equally wide"),
        (lambda: gather_knn(coords, indices), "indices must be below"),
        (lambda: gather_knn(coords, FOUND), "indices must be a RaggedTensor"),
        (lambda: gather_knn(ROWS, indices), "indices must be a dense tensor"),
        (lambda: gather_knn(coords, indices[:2]), "as many events"),
        (
            lambda: accumulate_knn(ragged(ROWS[:, :1], [0, 4, 4, 50]), coords, indices * 0),
            "the row splits of indices",
        ),
    ):
        with pytest.raises(tf.errors.InvalidArgumentError, match=message):
            call()
