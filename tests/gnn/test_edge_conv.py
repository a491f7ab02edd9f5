import keras
import numpy as np
import pytest
import tensorflow as tf

import weightsvc
from tests.gnn.networks import DATA, FORMS, FORMS_MOSTLY_SLOW, SPLITS, X, edge_conv_network, rows_of
from tests.ops import oracle
from weightsvc.layers import EdgeConv


def expected_of(model, coords=X, pool=np.mean, training=False):
    weights = {weight.path.removeprefix("conv/"): weight.numpy() for weight in model.weights}

    def step(x, dense, norm):
        y, flat = x @ weights[f"{dense}/kernel"], tuple(range(x.ndim - 1))
        if training:
            mean, variance = y.mean(flat), y.var(flat)
        else:
            mean, variance = weights[f"{norm}/moving_mean"], weights[f"{norm}/moving_variance"]
        return (y - mean) / np.sqrt(variance + 1e-5) * weights[f"{norm}/gamma"] + weights[f"{norm}/beta"]

    others = oracle.gather_knn(np.float64(X), oracle.select_knn(coords, 6, SPLITS)[0][:, 1:])
    edges = np.concatenate([np.broadcast_to(X[:, None], others.shape), others - X[:, None]], 2)
    for number in range(2):
        edges = np.maximum(step(edges, f"dense_{number}", f"norm_{number}"), 0)
    shortcut = X if edges.shape[2] == 4 else step(X, "shortcut", "shortcut_norm")
    return np.maximum(pool(edges, 1) + shortcut, 0)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("with_coords", [False, True])
def test_it_computes_its_formula(form, with_coords):
    model = edge_conv_network(form, with_coords=with_coords)
    coords = X[:, :2] if with_coords else X
    np.testing.assert_allclose(rows_of(model(DATA[form])), expected_of(model, coords), atol=1e-5)
    # Padding does not count in the batch's statistics.
    expected = expected_of(model, coords, training=True)
    np.testing.assert_allclose(rows_of(model(DATA[form], training=True)), expected, atol=1e-4)


@pytest.mark.parametrize("form", FORMS_MOSTLY_SLOW)
@pytest.mark.parametrize("with_coords", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_it_predicts_the_same(form, with_coords):
    model = edge_conv_network(form, with_coords=with_coords)
    expected = expected_of(model, X[:, :2] if with_coords else X)
    np.testing.assert_allclose(rows_of(model.predict_on_batch(DATA[form])), expected, atol=1e-5)


@pytest.mark.parametrize("under_xla", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_equal_widths_need_no_shortcut_and_the_max_may_be_taken(under_xla):
    model = edge_conv_network("padded", (6, 4), pooling="max", backend="tensorflow")
    assert len(model.weights) == 10
    run = tf.function(model, jit_compile=True) if under_xla else model
    np.testing.assert_allclose(rows_of(run(DATA["padded"])), expected_of(model, pool=np.max), atol=1e-5)


@pytest.mark.parametrize("policy", ["float32", "mixed_bfloat16"])
@pytest.mark.slow
def test_fit_trains_every_weight(policy):
    model = edge_conv_network("padded", with_coords=True, dtype=policy)
    before = model.get_weights()
    model.compile("adam", "mse")
    losses = model.fit(DATA["padded"], np.ones((4, 20, 5)), epochs=4, verbose=0).history["loss"]
    assert losses[-1] < losses[0]
    assert all((old != new).any() for old, new in zip(before, model.get_weights(), strict=True))


@pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")
def test_it_survives_files_versions_and_verify(tmp_path):
    model, data = edge_conv_network("padded", with_coords=True, pooling="max"), DATA["padded"]
    model.save(tmp_path / "model.keras")
    version = weightsvc.save(model, "net", probe=data)
    for loaded in (keras.models.load_model(tmp_path / "model.keras"), weightsvc.load_model(version)):
        np.testing.assert_array_equal(loaded(data), model(data))
    assert weightsvc.verify(loaded, version).ok
    sublayers = {"dense_0", "norm_0", "dense_1", "norm_1", "shortcut", "shortcut_norm"}
    assert {name.rpartition("/")[0] for name in version.scope("conv")} == sublayers
    weightsvc.restore(
        fresh := edge_conv_network("concatenated", with_coords=True, pooling="max"), tmp_path / "model.keras"
    )
    np.testing.assert_allclose(fresh(DATA["concatenated"]), rows_of(model(data)), atol=1e-6)


def test_wrong_arguments_are_named():
    with pytest.raises(weightsvc.FormatError, match="pooling is 'sum'"):
        EdgeConv(5, 8, pooling="sum")
    with pytest.raises(weightsvc.MismatchError, match=r"takes \[x, row_splits\]"):
        EdgeConv(5, 8)(X)
    with pytest.raises(weightsvc.MismatchError, match="needs coords for each point"):
        EdgeConv(5, 8)([X, SPLITS], coords=X[:9])


def test_a_mask_on_the_coordinates_counts_too():
    layer, padded = EdgeConv(5, 4), DATA["padded"]
    expected = layer([X, SPLITS[:, None]], coords=X)
    seen = layer(padded, coords=keras.layers.Masking()(padded))
    np.testing.assert_allclose(rows_of(seen), expected, atol=1e-6)


def test_ragged_coordinates_must_have_the_same_events():
    x, coords = (tf.RaggedTensor.from_row_splits(X, [0, cut, 35]) for cut in (10, 20))
    with pytest.raises(tf.errors.InvalidArgumentError, match="coords must have the row splits of x"):
        EdgeConv(5, 4)(x, coords=coords)


def test_an_empty_batch_spoils_no_statistics():
    (layer := EdgeConv(2, 5))([X[:0], np.int32([0, 0])], training=True)
    assert all(np.isfinite(weight).all() for weight in layer.get_weights())
