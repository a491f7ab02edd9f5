"""AccumulateKnn applied exp(-d) itself until February 2022."""

import numpy as np
import pytest
import tensorflow as tf

from tests.ops import oracle
from weightsvc import FormatError, hgcalml
from weightsvc._gnn.hgcalml import original_ops
from weightsvc.ops import _compiled

RANDOM = np.random.default_rng(0)
FIRST, FEATURES, INDICES = (
    RANDOM.random((9, 3), "f4"),
    RANDOM.random((9, 2), "f4"),
    RANDOM.integers(-1, 9, (9, 3), "i4"),
)


@pytest.fixture(autouse=True)
def nothing_said(monkeypatch):
    monkeypatch.setattr(original_ops, "_exp_distances", None)
    hgcalml.register_ops()
    yield
    _compiled.library().set_exp_distances(False)


def accumulate(first):
    attributes = {"n_moments": tf.compat.v1.AttrValue(i=0), "mean_and_max": tf.compat.v1.AttrValue(b=True)}
    inputs = [first, tf.constant(FEATURES), tf.constant(INDICES)]
    return (
        tf.compat.v1.get_default_graph()
        .create_op("AccumulateKnn", inputs, [tf.float32, tf.int32], attrs=attributes)
        .outputs[0]
    )


def saved(directory, before, without=()):
    """A SavedModel as the original op would have written it."""
    module = tf.Module()
    module.run = tf.function(lambda x: accumulate(before(x)), [tf.TensorSpec([9, 3])], autograph=False)
    tf.saved_model.save(module, str(directory))
    model = tf.__internal__.saved_model.parse_saved_model(str(directory))
    for function in model.meta_graphs[0].graph_def.library.function:
        for node in function.node_def:
            for name in {"exp_distances", *without} & set(node.attr):
                del node.attr[name]
    (directory / "saved_model.pb").write_bytes(model.SerializeToString())
    return str(directory)


def assert_weighs_by(run, weights, slope):
    first = tf.constant(FIRST)
    with tf.GradientTape() as tape:
        tape.watch(first)
        out = run(first)
    np.testing.assert_allclose(out, oracle.accumulate_knn(weights, FEATURES, INDICES), rtol=1e-5)
    of_weights, _ = oracle.accumulate_knn_gradients(weights, FEATURES, INDICES, np.ones((9, 4)))
    np.testing.assert_allclose(tape.gradient(out, first), of_weights * slope, rtol=1e-5)


def test_graphs_of_both_periods_run_side_by_side_and_can_be_saved_again(tmp_path):
    periods = {
        "2020": (lambda x: x, ["mean_and_max"], 1),
        "2021": (lambda x: tf.reshape(10.0 * x, [9, 3]), [], 10),
        "2022": (lambda x: tf.exp(-10.0 * x), [], 10),
    }
    models = {name: tf.saved_model.load(saved(tmp_path / name, *periods[name][:2])) for name in periods}
    for name, model in models.items():
        weights, factor = np.exp(-periods[name][2] * FIRST), periods[name][2]
        assert_weighs_by(model.run, weights, -factor * weights)
        tf.saved_model.save(model, str(tmp_path / "again"))
        assert_weighs_by(tf.saved_model.load(str(tmp_path / "again")).run, weights, -factor * weights)


@pytest.mark.parametrize("before", [tf.abs, lambda x: 10.0 * tf.abs(x / 10)], ids=["other", "other times 10"])
def test_a_graph_that_does_not_tell_follows_the_user(tmp_path, before):
    path = saved(tmp_path, before)
    with pytest.raises(FormatError, match=r"does not tell.*exp_distances"):
        tf.saved_model.load(path)
    hgcalml.register_ops(exp_distances=True)
    hgcalml.register_ops()
    old = tf.saved_model.load(path)
    assert_weighs_by(tf.function(accumulate, autograph=False), np.exp(-FIRST), -np.exp(-FIRST))
    hgcalml.register_ops(exp_distances=False)
    assert_weighs_by(old.run, np.exp(-FIRST), -np.exp(-FIRST))
    assert_weighs_by(tf.saved_model.load(path).run, FIRST, 1)


def test_a_function_that_does_not_tell_follows_the_others_of_its_model(tmp_path):
    def function(before):
        return tf.function(lambda x: accumulate(before(x)), [tf.TensorSpec([9, 3])], autograph=False)

    module = tf.Module()
    module.early, module.telling, module.late = map(function, [tf.abs, lambda x: 10.0 * x, tf.abs])
    tf.saved_model.save(module, str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))
    for run in (loaded.early, loaded.late):
        assert_weighs_by(run, np.exp(-FIRST), -np.exp(-FIRST))


def test_an_imported_graph_is_decided_and_its_definition_left_alone():
    with tf.Graph().as_default() as graph:
        out = accumulate(10.0 * tf.constant(FIRST))
    definition = graph.as_graph_def()
    run = tf.compat.v1.wrap_function(lambda: tf.import_graph_def(definition, return_elements=[out.name]), [])
    np.testing.assert_allclose(
        run()[0], oracle.accumulate_knn(np.exp(-10 * FIRST), FEATURES, INDICES), rtol=1e-5
    )
    assert definition == graph.as_graph_def()
