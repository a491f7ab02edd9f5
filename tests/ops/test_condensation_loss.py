import functools

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.ops import oracle
from tests.ops.devices import slow_on_twins
from weightsvc.ops import condensation_loss
from weightsvc.testing import check_op

RANDOM = np.random.default_rng(0)
COORDS, BETA = RANDOM.random((30, 2)) * 1.5, RANDOM.uniform(0.05, 0.95, 30)
OBJECTS, SPLITS = RANDOM.integers(-1, 3, 30), np.array([0, 12, 12, 30])


def with_gradients(loss, coords, beta, objects, splits, **options):
    sources = [tf.convert_to_tensor(coords), tf.convert_to_tensor(beta)]
    with tf.GradientTape() as tape:
        tape.watch(sources)
        losses = loss(*sources, objects, splits, **options)
        # Another weight for each event and each loss.
        total = tf.reduce_sum((losses[0] - 2 * losses[1]) * tf.cumsum(tf.ones_like(losses[0])))
    return [*losses, *map(tf.convert_to_tensor, tape.gradient(total, sources, unconnected_gradients="zero"))]


def with_gradients_from(ops, coords, beta, objects, splits, **options):
    weights = np.arange(1, len(splits))
    arguments = coords, beta, objects, splits
    return ops.with_gradients(
        "condensation_loss", ["coords", "beta"], (weights, -2 * weights), *arguments, **options
    )


@oracle.cached
def expected_with_gradients(*inputs, **options):
    return [np.asarray(result) for result in with_gradients(oracle.condensation_loss, *inputs, **options)]


def assert_close(found, expected, tolerance):
    for seen, wanted in zip(found, map(np.asarray, expected), strict=True):
        assert seen.shape == wanted.shape
        np.testing.assert_allclose(seen, wanted, rtol=0, atol=tolerance * np.abs(wanted).max(initial=1e-9))


@slow_on_twins
@settings(max_examples=15)
@given(
    sizes=st.lists(st.sampled_from([0, 1, 2, 17, 70, 300]), max_size=4),
    dims=st.sampled_from([1, 3, 10]),
    numbers=st.sampled_from([[-1], [5], [-1, -7, 0, 3, 2**40], list(range(90))]),
    on_lattice=st.booleans(),
    dtype=st.sampled_from([np.float32, np.float64]),
)
def test_it_equals_the_dense_form(ops, sizes, dims, numbers, on_lattice, dtype):
    random, hits, splits = np.random.default_rng([*sizes, dims]), sum(sizes), np.cumsum([0, *sizes])
    coords, beta = random.random((hits, dims)) * 2 / dims**0.5, random.uniform(0.01, 0.99, hits)
    if on_lattice:
        # Ties for the centre, and hits at a distance of exactly 0 or 1.
        coords, beta = np.round(coords * 2) / 2, np.floor(beta * 4) / 4
    inputs = dtype(coords), dtype(beta), random.choice(numbers, hits), splits
    options = {"q_min": 0.3, "noise_weight": 0.7}
    found = with_gradients_from(ops, *inputs, **options)
    assert all(result.dtype == dtype for result in found)
    assert_close(
        found,
        expected_with_gradients(*inputs, **options),
        2e-5 if dtype is np.float32 else 1e-12,
    )


def test_a_case_worked_by_hand(ops):
    # Charges 1 and 4 in one object, a quarter apart, and noise of charge 1 at a half from the centre.
    beta = np.tanh([1.0, 2.0, 1.0])
    found = ops.condensation_loss(np.array([[0.25], [0], [-0.5]]), beta, [7, 7, -1], q_min=0)
    np.testing.assert_allclose(found, [[(4 * 0.25**2 + 4 * 0.5) / 3], [1 - beta[1] + beta[2]]])


@pytest.mark.slow
def test_gradients_and_shapes(backend):
    loss = functools.partial(condensation_loss, backend=backend)
    expected = oracle.condensation_loss(COORDS, BETA, OBJECTS, SPLITS)
    report = check_op(loss, COORDS, BETA[:, None], OBJECTS[:, None], SPLITS, reference=lambda *_: expected)
    assert report.differentiated == [0, 1]


def test_float32_keeps_its_digits_over_many_hits(ops):
    random = np.random.default_rng(0)
    inputs = (
        np.float32(random.random((100_000, 2))),
        np.float32(random.random(100_000) * 0.9),
        random.integers(-1, 4, 100_000),
    )
    expected = expected_with_gradients(*inputs, [0, 100_000])
    assert_close(with_gradients_from(ops, *inputs, [0, 100_000]), expected, 1e-5)


def test_as_many_objects_as_hits_need_no_matrix():
    # A matrix of float32 would take 40 GB in one event. These are 400 events.
    hits = 100_000
    coords, splits = np.arange(hits, dtype="f4")[:, None] / 2, np.arange(0, hits + 1, 250)
    found = condensation_loss(coords, np.zeros(hits, "f4"), np.arange(hits), splits, q_min=1)
    np.testing.assert_allclose(found, np.full((2, 400), [[249 / 250], [1]]), rtol=1e-6)


@pytest.mark.parametrize(
    ("jit_compile", "choice"),
    [(False, None), (False, "tensorflow"), pytest.param(True, "tensorflow", marks=pytest.mark.slow)],
)
def test_unknown_shapes(jit_compile, choice):
    inputs = COORDS, BETA, OBJECTS, SPLITS
    signature = [tf.TensorSpec([None] * array.ndim, array.dtype) for array in inputs]
    function = tf.function(
        lambda *a: with_gradients(condensation_loss, *a, backend=choice),
        signature,
        autograph=False,
        jit_compile=jit_compile,
    )
    assert_close(function(*inputs), expected_with_gradients(*inputs), 1e-12)
    if jit_compile:
        assert np.isnan(function(COORDS, BETA + 1, OBJECTS, SPLITS)[:2]).all()
    else:
        with pytest.raises(tf.errors.InvalidArgumentError, match="beta must have one entry for each point"):
            function(COORDS, BETA[1:], OBJECTS, SPLITS)


def test_a_saturated_sigmoid_gives_finite_results(ops):
    found = with_gradients_from(ops, np.float32(COORDS), np.float32(BETA > 0.5), OBJECTS, SPLITS)
    assert all(np.isfinite(result).all() for result in found)


def test_second_derivatives_are_refused():
    coords = tf.Variable(COORDS)
    with tf.GradientTape() as outer:
        with tf.GradientTape() as inner:
            loss = condensation_loss(coords, BETA, OBJECTS)[0]
        gradient = tf.convert_to_tensor(inner.gradient(loss, coords))
    with pytest.raises(LookupError, match="no second derivatives"):
        outer.gradient(gradient, coords)


BAD_INPUTS = [
    ({"coords": COORDS * np.nan}, "coords must be finite"),
    *(({"beta": beta}, "beta must lie from 0 to 1") for beta in (BETA + 1, -BETA, BETA * np.nan)),
    ({"objects": BETA}, "objects must be int32 or int64"),
    ({"objects": OBJECTS[1:]}, r"objects must have shape \[30\]"),
    ({"row_splits": [0, 40, 30]}, "row_splits must rise"),
    ({"q_min": -1.0}, "q_min must be finite and at least 0"),
    ({"noise_weight": np.inf}, "noise_weight must be finite"),
]


@pytest.mark.parametrize(("bad", "message"), BAD_INPUTS)
def test_bad_input_is_named(ops, bad, message):
    with pytest.raises(ops.error, match=message):
        ops.condensation_loss(**{"coords": COORDS, "beta": BETA, "objects": OBJECTS} | bad)


@pytest.fixture(scope="module")
def traced_loss():
    """Calls whose tensors have the same shapes and types share a trace."""
    return tf.function(condensation_loss)


@pytest.mark.parametrize(("bad", "message"), BAD_INPUTS)
def test_bad_input_is_named_in_a_graph(traced_loss, bad, message):
    good = {"coords": COORDS, "beta": BETA, "objects": OBJECTS, "row_splits": [0, 12, 30]}
    good |= {"q_min": 0.1, "noise_weight": 1.0}
    arguments = {name: tf.constant(value) for name, value in (good | bad).items()}
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        traced_loss(**arguments)
