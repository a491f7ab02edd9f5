import os
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

import weightsvc
from tests.gnn.networks import DATA, FORMS, FORMS_MOSTLY_SLOW, KEPT, SPLITS, X, gravnet_network, rows_of
from tests.ops import oracle
from weightsvc.layers import DistanceWeightedMessagePassing, GravNet


@pytest.fixture(autouse=True)
def seed():
    keras.utils.set_random_seed(0)


def dense(layer, x):
    y = x @ layer.kernel.numpy().astype(np.float64)
    return np.maximum(y + layer.bias.numpy(), 0) if layer.use_bias else y


def expected_of(model):
    gravnet, passing = model.get_layer("gravnet"), model.get_layer("passing")
    indices, distsq = oracle.select_knn(dense(gravnet.coordinates_dense, X), 6, SPLITS)
    heard = oracle.messages(dense(gravnet.features_dense, X), indices[:, 1:], distsq[:, 1:])
    x = dense(gravnet.output_dense, np.hstack([heard, X]))
    first = oracle.messages(dense(passing.rounds[0], x), indices, distsq)
    return np.hstack([first, oracle.messages(dense(passing.rounds[1], first), indices, distsq), x])


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("choice", [None, "tensorflow"])
def test_they_compute_their_formulas(form, choice):
    model = gravnet_network(form, backend=choice)
    assert model.output_shape[-1] == 20
    np.testing.assert_allclose(rows_of(model(DATA[form])), expected_of(model), atol=1e-5)


# The default suite traces every form below, with unknown shapes.
@pytest.mark.parametrize("form", FORMS_MOSTLY_SLOW)
@pytest.mark.parametrize("choice", [None, pytest.param("tensorflow", marks=pytest.mark.slow)])
def test_they_predict_the_same(form, choice):
    model = gravnet_network(form, backend=choice)
    np.testing.assert_allclose(rows_of(model.predict_on_batch(DATA[form])), expected_of(model), atol=1e-5)


@pytest.mark.parametrize("form", FORMS)
def test_unknown_shapes(form):
    model = gravnet_network(form)
    specs = {
        "concatenated": [tf.TensorSpec([None, 4]), tf.TensorSpec([None], tf.int32)],
        "padded": tf.TensorSpec([None, None, 4]),
        "ragged": tf.RaggedTensorSpec([None, None, 4], ragged_rank=1),
    }
    result = tf.function(lambda inputs: model(inputs), [specs[form]], autograph=False)(DATA[form])
    np.testing.assert_allclose(rows_of(result), expected_of(model), atol=1e-5)


def test_a_mask_may_have_holes_that_hold_anything():
    layer, mask = GravNet(3, 2, 5, 4, return_graph=True), np.array([[False, True, True, False, True]])
    result, _, indices, _ = layer(np.where(mask[..., None], X[:5], np.nan), mask=tf.constant(mask))
    np.testing.assert_allclose(
        result[0].numpy()[mask[0]], layer([X[:5][mask[0]], np.int32([0, 3])])[0], atol=1e-6
    )
    assert [sorted(row) for row in indices[0].numpy().tolist()[:2]] == [[-1] * 4, [-1, 1, 2, 4]]


def test_an_index_cannot_reach_into_the_next_event():
    inputs = [np.ones((2, 3, 4), "f4"), np.full((2, 3, 1), 0, "i4"), np.zeros((2, 3, 1), "f4")]
    inputs[1][0, 0, 0] = 3
    with pytest.raises(tf.errors.InvalidArgumentError, match="indices must be below"):
        DistanceWeightedMessagePassing(2)(inputs)


@pytest.mark.parametrize(
    ("form", "policy", "choice"),
    [
        ("padded", "mixed_bfloat16", None),
        *(pytest.param(form, "float32", None, marks=pytest.mark.slow) for form in FORMS),
        pytest.param("padded", "float32", "tensorflow", marks=pytest.mark.slow),
        pytest.param("concatenated", "mixed_float16", None, marks=pytest.mark.slow),
    ],
)
def test_fit_trains_every_weight(form, policy, choice):
    model = gravnet_network(form, dtype=policy, backend=choice)
    before = model.get_weights()

    def loss(wanted, result):
        return tf.reduce_mean(tf.square(tf.cast(getattr(result, "flat_values", result), tf.float32) - 1))

    model.compile("adam", loss, jit_compile=choice == "tensorflow", auto_scale_loss=False)
    if form == "concatenated":
        data = {"x": tf.data.Dataset.from_tensors(((X, SPLITS), np.zeros(1))), "shuffle": False}
    else:
        data = {"x": DATA[form], "y": np.zeros(4), "batch_size": 4}
    if form == "padded":
        model.compile("adam", "mse", jit_compile=choice == "tensorflow")
        data["y"] = np.ones((*KEPT.shape, 20))
    losses = model.fit(**data, epochs=4, verbose=0).history["loss"]
    assert losses[-1] < losses[0]
    assert all((old != new).any() for old, new in zip(before, model.get_weights(), strict=True))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("policy", ["float32", "mixed_float16"])
def test_every_weight_has_a_gradient(form, policy):
    model = gravnet_network(form, dtype=policy)
    with tf.GradientTape() as tape:
        result = model(DATA[form], training=True)
        loss = tf.reduce_sum(tf.square(tf.cast(getattr(result, "flat_values", result), tf.float32) - 1))
    for gradient in tape.gradient(loss, model.trainable_weights):
        assert np.isfinite(gradient).all()
        assert np.any(gradient)


def test_under_mixed_precision_the_graph_is_that_of_float32():
    half, full = (GravNet(5, 3, 8, 6, return_graph=True, dtype=d) for d in ("mixed_bfloat16", "float32"))
    expected = full([X, SPLITS])
    half([X, SPLITS])
    half.set_weights(full.get_weights())
    result, *graph = half([X, SPLITS])
    assert result.dtype == tf.bfloat16
    np.testing.assert_allclose(tf.cast(result, tf.float32), expected[0], atol=0.02)
    for seen, wanted in zip(graph, expected[1:], strict=True):
        np.testing.assert_array_equal(seen, wanted, strict=True)


def test_the_learned_coordinates_cannot_be_rounded_to_tf32():
    graph = tf.function(GravNet(5, 3, 8, 6), autograph=False).get_concrete_function([X, SPLITS]).graph
    [search] = [op for op in graph.get_operations() if op.type == "WeightsvcSelectKnn"]
    product = search.inputs[0].op.inputs[0].op
    assert (product.type, product.get_attr("T")) == ("MatMul", tf.float64)


def test_keras_is_kept_from_compiling_a_custom_op_with_xla():
    with pytest.warns(UserWarning, match="jit_compile"):
        gravnet_network("padded").compile(jit_compile=True)


@pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")
@pytest.mark.parametrize("form", FORMS)
def test_a_keras_file_round_trip(form, tmp_path):
    model = gravnet_network(form)
    model.save(tmp_path / "model.keras")
    loaded = keras.models.load_model(tmp_path / "model.keras")
    np.testing.assert_array_equal(rows_of(loaded(DATA[form])), rows_of(model(DATA[form])))


@pytest.mark.parametrize(
    ("form", "choice"), [("concatenated", None), ("padded", None), ("padded", "tensorflow")]
)
@pytest.mark.slow
def test_a_saved_model_round_trip(form, choice, tmp_path):
    model = gravnet_network(form, backend=choice)
    model(DATA[form])
    model.export(tmp_path)
    loaded = tf.saved_model.load(tmp_path)
    result = loaded.serve(DATA[form])
    np.testing.assert_allclose(rows_of(result), expected_of(model), atol=1e-5)
    assert (b"Weightsvc" in (tmp_path / "saved_model.pb").read_bytes()) == (choice is None)


def test_the_names_of_their_weights():
    leaves = ("kernel", "bias")
    assert set(weightsvc.save(gravnet_network("padded"), "names")) == {
        "gravnet/coordinates/kernel",
        *(f"gravnet/{sublayer}/{leaf}" for sublayer in ("features", "output") for leaf in leaves),
        *(f"passing/features_{number}/{leaf}" for number in (0, 1) for leaf in leaves),
    }


def test_wrong_arguments_are_named():
    with pytest.raises(weightsvc.FormatError, match="n_dimensions must be a positive integer"):
        GravNet(5, 0, 8, 6)
    with pytest.raises(weightsvc.FormatError, match="at least one width"):
        DistanceWeightedMessagePassing([])
    with pytest.raises(weightsvc.MismatchError, match=r"takes \[x, row_splits\]"):
        GravNet(5, 3, 8, 6)(X)
    with pytest.raises(weightsvc.MismatchError, match=r"takes \[x, indices, distsq\]"):
        DistanceWeightedMessagePassing([3])([X, SPLITS])


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("choice", [None, "tensorflow"])
def test_an_onnx_export_is_refused_and_writes_nothing(choice, tmp_path):
    model = keras.Sequential([keras.Input((None, 3)), GravNet(3, 2, 4, 4, backend=choice)])
    model(np.ones((1, 5, 3)))
    with pytest.raises(weightsvc.UnavailableError, match="cannot be exported to ONNX"):
        model.export(tmp_path / "net.onnx", format="onnx", verbose=False)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_another_back_end_of_keras_is_named():
    code = """
import numpy as np, pytest, weightsvc
x = np.ones((1, 5, 3), "f4")
with pytest.raises(weightsvc.UnavailableError, match="GravNet runs on TensorFlow .* is using torch"):
    weightsvc.layers.GravNet(3, 2, 4, 4)(x)
with pytest.raises(weightsvc.UnavailableError, match="KERAS_BACKEND=tensorflow"):
    weightsvc.layers.DistanceWeightedMessagePassing(2)([x, x.astype("i4"), x])
"""
    subprocess.run([sys.executable, "-c", code], env={**os.environ, "KERAS_BACKEND": "torch"}, check=True)
