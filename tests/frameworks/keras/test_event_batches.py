"""Running a model on batches of events gives what one batch of all events gives."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from weightsvc import MismatchError
from weightsvc._frameworks.keras import private as keras_private
from weightsvc._frameworks.keras.event_batches import FROM_INDICES, Events, JoinedRun, meaning_of
from weightsvc._frameworks.keras.predict import predict
from weightsvc.layers import GravNet

X, SPLITS = np.random.default_rng(0).random((20, 3), "f4"), np.array([0, 6, 6, 9, 15, 20])


def network(**options):
    inputs = [keras.Input((3,), name="x"), keras.Input((), dtype="int32", name="rs")]
    return keras.Model(inputs, GravNet(3, 2, 4, 4, **options)(inputs))


@pytest.mark.parametrize(("size", "steps"), [(1, [0, 1, 2, 3, 4, 5]), (2, [0, 2, 4, 5]), (9, [0, 5])])
def test_a_batch_counts_events(size, steps):
    model, seen = network(), []
    found = predict(model, {"x": X, "rs": SPLITS}, size, lambda *progress: seen.append(progress))
    np.testing.assert_allclose(found["output"], model([X, SPLITS]), atol=1e-6)
    assert seen == [(done, 5) for done in steps]


def test_without_row_splits_a_batch_counts_rows():
    seen = []
    predict(
        keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)]),
        {"x": X},
        8,
        lambda *progress: seen.append(progress),
    )
    assert seen == [(8, 20), (16, 20), (20, 20)]


def with_outputs(make):
    """Return a network whose outputs are `make(x, indices)`."""
    graph = network(return_graph=True)
    return keras.Model(graph.inputs, make(graph.inputs[0], graph.outputs[2]))


def nested():
    inner = network(return_graph=True)
    inputs = [keras.Input((3,), name="x"), keras.Input((), dtype="int32", name="rs")]
    return keras.Model(inputs, inner(inputs))


@pytest.mark.parametrize(
    "make_model",
    [
        lambda: network(return_graph=True),
        lambda: with_outputs(lambda x, indices: {"z": indices[:, 1:], "a": keras.ops.cast(indices, "int64")}),
        nested,
        # The event of three points has padding, which this cast turns into a large number.
        lambda: with_outputs(lambda x, indices: keras.ops.cast(indices, "uint32")),
    ],
    ids=["returned", "sliced", "nested", "unsigned"],
)
def test_indices_count_through_all_events(make_model):
    model, arrays = make_model(), {"x": X, "rs": SPLITS}
    whole, batched = predict(model, arrays, None), predict(model, arrays, 2)
    assert list(batched) == list(whole)
    for name, expected in whole.items():
        assert (batched[name].shape, batched[name].dtype) == (expected.shape, expected.dtype)
        np.testing.assert_allclose(batched[name], expected, atol=1e-6)


def test_what_other_code_computes_from_indices_is_refused():
    with pytest.raises(MismatchError, match="'output' cannot be joined, because it is computed from indices"):
        predict(with_outputs(lambda x, indices: indices + 1), {"x": X, "rs": SPLITS}, 2)


@pytest.mark.parametrize("is_beside_features", [False, True])
def test_indices_that_were_cast_to_floats_are_refused(is_beside_features):
    def as_floats(x, indices):
        floats = keras.ops.cast(indices, "float32")
        return keras.ops.concatenate([x, floats], 1)[:, 1:] if is_beside_features else floats

    with pytest.raises(MismatchError, match="'output' cannot be joined, because it is computed from indices"):
        predict(with_outputs(as_floats), {"x": X, "rs": SPLITS}, 2)


def test_floats_that_were_gathered_by_indices_are_joined():
    model = with_outputs(lambda x, indices: keras.ops.take(x, indices[:, 0], axis=0)[:, 1:])
    np.testing.assert_array_equal(predict(model, {"x": X, "rs": SPLITS}, 2)["output"], X[:, 1:])


def test_a_tensor_that_many_paths_reach_is_examined_once(monkeypatch):
    def doubled(x, indices):
        for _ in range(10):
            indices = indices + indices
        return indices

    output, examined = with_outputs(doubled).outputs[0], []
    inputs_behind = keras_private.inputs_behind
    monkeypatch.setattr(keras_private, "inputs_behind", lambda x: examined.append(x) or inputs_behind(x))
    assert meaning_of(output) == FROM_INDICES
    assert len(examined) == 11


class Opaque(keras.Model):
    """It has no graph that would explain its output, `make(x, row_splits, indices)`."""

    def __init__(self, make):
        super().__init__()
        self.gravnet, self.make = GravNet(3, 2, 4, 4, return_graph=True), make

    def call(self, inputs):
        return self.make(*inputs, self.gravnet(inputs)[2])


@pytest.mark.parametrize(
    "make_model",
    [
        lambda: Opaque(lambda x, splits, indices: indices),
        lambda: Opaque(lambda x, splits, indices: tf.cast(splits, tf.float32)),
        lambda: Opaque(lambda x, splits, indices: tf.ragged.row_splits_to_segment_ids(splits)),
        lambda: with_outputs(lambda x, indices: keras.ops.cast(indices, "float32") * 1.0),
    ],
    ids=["indices", "row splits as floats", "numbers of events", "computed from floats"],
)
def test_unexplained_numbers_that_count_within_their_batch_are_refused(make_model):
    with pytest.raises(MismatchError, match=r"depend on where an event lies.*no --batch-size"):
        predict(make_model(), {"x": X, "rs": SPLITS}, 2)


def test_unexplained_numbers_that_belong_to_their_event_are_joined():
    model = Opaque(lambda x, splits, indices: [tf.argmax(x, 1), splits[1:] - splits[:-1] + 1, splits])
    found = predict(model, {"x": X, "rs": SPLITS}, 2)
    np.testing.assert_equal(list(found.values()), [X.argmax(1), np.diff(SPLITS) + 1, SPLITS])


@pytest.mark.parametrize("size", [None, 2])
def test_a_model_runs_without_tf32(size):
    seen = []

    class Watching(keras.layers.Layer):
        def call(self, x):
            seen.append(tf.config.experimental.tensor_float_32_execution_enabled())
            return x

    model = keras.Sequential([keras.Input((3,)), Watching()])
    tf.config.experimental.enable_tensor_float_32_execution(True)
    seen.clear()
    predict(model, {"x": X}, size)
    assert set(seen) == {False}
    assert tf.config.experimental.tensor_float_32_execution_enabled()


def test_each_input_is_cut_by_its_own_splits_and_joined_again():
    arrays = {
        "x": X,
        "x_rowsplits": SPLITS[:, None],
        "other": -X,
        "other_rowsplits": np.array([0, 1, 2, 3, 4, 20]),
        "tracks": X[:3],
        "splits": np.array([0, 0, 0, 1, 3, 3]),
        "pileup": X[:5, 0],
    }
    events = Events(arrays)
    batches = list(events.batches(2))
    assert [len(batches[1][name]) for name in ("x", "other", "tracks", "pileup")] == [9, 2, 3, 2]
    assert batches[1]["x_rowsplits"].tolist() == [[0], [3], [9]]
    run = JoinedRun(keras.layers.Identity(), lambda batch: batch)
    for batch in batches:
        run.add(batch, [batch[name].reshape(-1) for name in events.splits])
    np.testing.assert_equal(run.joined(), arrays)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": X, "row_splits": SPLITS[::-1]}, "must hold integers that rise from 0"),
        ({"x": X[1:], "row_splits": SPLITS}, r"how to cut 'x'.*end at \{'row_splits': 20\}"),
        ({"x": X, "a": SPLITS, "b": np.array([0, 20])}, "differ in their numbers of events"),
        ({"x": X, "a": SPLITS, "b": np.array([0, 1, 2, 3, 4, 20])}, "how to cut 'x'"),
    ],
)
def test_what_cannot_be_cut_is_named(arrays, message):
    with pytest.raises(MismatchError, match=message):
        list(Events(arrays).batches(2))
