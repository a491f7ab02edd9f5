"""Choosing the back end for a block."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf

import weightsvc
from tests.gnn.serving import serve_without_weightsvc
from weightsvc import hgcalml, ops
from weightsvc.layers import DistanceWeightedMessagePassing, EdgeConv, GravNet
from weightsvc.ops import _compiled

X = np.random.default_rng(0).random((12, 3), "f4")


def every_op(x):
    indices, distsq = ops.select_knn(x, 3)
    return (
        ops.accumulate_knn(distsq, x, indices),
        ops.push_knn(distsq, x, indices),
        ops.condense(x, x[:, 0], radius=0.5, min_beta=0.1),
        ops.condensation_loss(x, x[:, 0], indices[:, 1]),
        hgcalml.AccumulateKnn(distsq, x, hgcalml.SelectKnn(3, x, [0, 12])[0]),
    )


def has_kernels(function):
    return "Weightsvc" in str(function.get_concrete_function(X).graph.as_graph_def())


def test_no_op_in_the_block_reaches_the_kernels(monkeypatch):
    expected = every_op(X)
    monkeypatch.setattr(_compiled, "library", lambda: pytest.fail("a kernel was called"))
    with ops.using("tensorflow"):
        seen = every_op(X)
    tf.nest.map_structure(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5), seen, expected)


def test_blocks_nest_and_end_on_an_error():
    fastest = ops.backend()
    with ops.using("tensorflow"):
        with ops.using(None):
            assert ops.backend() == fastest
        assert ops.backend() == "tensorflow"
    with pytest.raises(KeyError), ops.using("tensorflow"):
        raise KeyError
    assert ops.backend() == fastest != "tensorflow"


def test_a_wrong_name_is_refused():
    with pytest.raises(weightsvc.FormatError, match="backend is 'cuda'"), ops.using("cuda"):
        pass


@pytest.mark.parametrize("signature", [None, [tf.TensorSpec([None, 3])]])
def test_a_function_has_one_trace_inside_and_one_outside(signature):
    function = tf.function(lambda x: ops.select_knn(x, 3), signature, autograph=False)
    for _ in range(2):
        assert has_kernels(function)
        with ops.using("tensorflow"):
            assert not has_kernels(function)
    assert function.experimental_get_tracing_count() == 2


def test_a_model_that_has_predicted_changes_its_back_end(monkeypatch):
    model = keras.Sequential([keras.Input((None, 3)), GravNet(3, 2, 4, 4)])
    expected, searches = model.predict_on_batch(X[None]), []
    search = ops._twins.select_knn
    monkeypatch.setattr(ops._twins, "select_knn", lambda *given: searches.append(1) or search(*given))
    with ops.using("tensorflow"):
        np.testing.assert_allclose(model.predict_on_batch(X[None]), expected, atol=1e-6)
    assert searches


def test_other_threads_keep_their_back_end():
    function = tf.function(lambda x: ops.select_knn(x, 3), autograph=False)
    with ThreadPoolExecutor(1) as pool, ops.using("tensorflow"):
        assert not has_kernels(function)
        assert pool.submit(has_kernels, function).result()


def test_xla_does_not_warn_in_the_block():
    with ops.using("tensorflow"):
        tf.function(lambda x: ops.select_knn(x, 3), jit_compile=True).get_concrete_function(X)


@pytest.mark.slow
def test_the_replicas_of_a_strategy_follow_the_block():
    code = """
import tensorflow as tf
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
)
from weightsvc import ops
strategy, seen = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]), []
with ops.using("tensorflow"):
    strategy.run(lambda: seen.append(ops.backend()))
strategy.run(lambda: seen.append(ops.backend()))
assert [name == "tensorflow" for name in seen] == [True, True, False, False], seen
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.slow
def test_a_loaded_model_is_served_without_weightsvc(tmp_path):
    inputs = {"x": keras.Input((3,), name="x"), "splits": keras.Input((), dtype="int32", name="splits")}
    x, coords, indices, distsq = GravNet(3, 2, 4, 4, return_graph=True)([inputs["x"], inputs["splits"]])
    x = DistanceWeightedMessagePassing(2)([x, indices, distsq])
    y = EdgeConv(3, 4)([x, inputs["splits"]], coords=coords)
    model = weightsvc.load_model(weightsvc.save(keras.Model(inputs, {"y": y}), "net"))
    events = {"x": X, "splits": np.int32([0, 5, 12])}
    expected = model.predict_on_batch(events)
    model.export(tmp_path / "before", verbose=False)
    with ops.using("tensorflow"):
        model.export(tmp_path / "served", verbose=False)
    served = serve_without_weightsvc(tmp_path / "served", events)
    np.testing.assert_allclose(served["y"], expected["y"], atol=1e-5)


@pytest.mark.slow
def test_a_module_that_was_traced_before_is_saved_on_stock_ops(tmp_path):
    module = tf.Module()
    module.search = tf.function(lambda x: ops.select_knn(x, 3))
    module.search(X)
    with ops.using("tensorflow"):
        tf.saved_model.save(module, tmp_path)
    assert b"Weightsvc" not in (tmp_path / "saved_model.pb").read_bytes()
