import json

import numpy as np
import pytest
import tensorflow as tf

import weightsvc
from tests.ops import oracle
from tests.shared_data import shared_path
from weightsvc import FormatError, hgcalml
from weightsvc._base.names import MODEL_CONFIG
from weightsvc._checkpoint.memory import checkpoint_from_values

ACCUMULATIONS = ["acc_dense", "acc_lin_mean_only", "acc_padded_negative", "acc_relu_ties"]
SEARCHES = ["knn_blobs_d6", "knn_direction", "knn_radius_tfcompat", "knn_ragged_d3"]
DEC13 = "checkpoints/hgcalml-gravnet/Dec13_model_renewed.h5"
RANDOM = np.random.default_rng(0)
COORDS = RANDOM.normal(size=(40, 3)).astype(np.float32)
SPLITS = np.int32([0, 3, 40])
FLAGS = RANDOM.integers(0, 2, (40, 1)).astype(np.int32)


def recorded(name):
    with np.load(shared_path(f"knn/{name}.npz")) as arrays:
        return {key: array if array.ndim else array.item() for key, array in arrays.items()}


def assert_close(seen, expected):
    np.testing.assert_allclose(seen, expected, rtol=1e-4, atol=1e-4)


def original_op(name, inputs, dtypes, **attributes):
    """Run an op by its name inside a function, as a saved graph would."""
    hgcalml.register_ops()
    kinds = {int: "i", bool: "b", float: "f"}
    values = {key: tf.compat.v1.AttrValue(**{kinds[type(v)]: v}) for key, v in attributes.items()}
    call = tf.function(
        lambda *tensors: (
            tf.compat.v1.get_default_graph().create_op(name, tensors, dtypes, attrs=values).outputs
        ),
        autograph=False,
    )
    return call(*map(tf.convert_to_tensor, inputs))


@pytest.mark.parametrize("name", ACCUMULATIONS)
@pytest.mark.parametrize("how", ["function", "force_tf", "original op"])
def test_recorded_accumulations(name, how):
    case = recorded(name)
    distances, features = sources = [tf.constant(case["distances"]), tf.constant(case["features"])]
    with tf.GradientTape() as tape:
        tape.watch(sources)
        if how == "original op":
            inputs = [
                tf.exp(-distances) if case["op"] == "AccumulateKnn" else distances,
                features,
                case["indices"],
            ]
            out, winners = original_op(
                "AccumulateKnn",
                inputs,
                [tf.float32, tf.int32],
                n_moments=0,
                mean_and_max=case["mean_and_max"],
            )
        else:
            function = getattr(hgcalml, case["op"])
            out, winners = function(*sources, case["indices"], case["mean_and_max"], how == "force_tf")
    assert_close(out, case["out"])
    if how == "force_tf":
        assert winners is None
    else:
        np.testing.assert_array_equal(winners, case["max_idxs"], strict=True)
    gradients = tape.gradient(out, sources, tf.constant(case["grad_out"]))
    assert_close(gradients[0], case["grad_distances"])
    assert_close(gradients[1], case["grad_features"])


@pytest.mark.parametrize("name", SEARCHES)
def test_recorded_searches(name):
    case = recorded(name)
    coords, options = tf.constant(case["coords"]), {"tf_compatible": case["tf_compatible"]}
    if case["op"] == "SelectKnn":
        options["max_radius"] = case["max_radius"]
        if case["mask_mode"] != "none":
            options |= {key: case[key] for key in ("masking_values", "mask_mode", "mask_logic")}
    else:
        options["direction"] = case["direction"]
    with tf.GradientTape() as tape:
        tape.watch(coords)
        indices, distsq = getattr(hgcalml, case["op"])(case["k"], coords, case["row_splits"], **options)
    np.testing.assert_array_equal(indices, case["indices"])
    assert_close(distsq, case["distsq"])
    assert_close(tape.gradient(distsq, coords, tf.constant(case["grad_distsq"])), case["grad_coords"])


@pytest.mark.parametrize(
    ("mode", "logic", "code", "directions"),
    [
        ("none", "xor", 10, (3, 3)),
        ("acc", "xor", 11, (1, 0)),
        ("scat", "xor", 12, (0, 1)),
        ("acc", "and", 21, (3, 2)),
        ("scat", "and", 22, (3, 2)),
    ],
)
def test_masks_in_the_function_and_in_the_op(mode, logic, code, directions):
    indices, distsq = oracle.select_knn(COORDS, 6, SPLITS, 1.5, np.where(FLAGS[:, 0], *directions))
    gradient = oracle.select_knn_gradient(COORDS, indices, np.ones((40, 6)))
    coords, options = tf.constant(COORDS), {"tf_compatible": True, "max_radius": 1.5}
    with tf.GradientTape(persistent=True) as tape:
        tape.watch(coords)
        inputs = [coords, SPLITS, FLAGS]
        results = (
            hgcalml.SelectKnn(6, *inputs, mask_mode=mode, mask_logic=logic, **options),
            original_op(
                "SelectKnn", inputs, [tf.int32, tf.float32], n_neighbours=6, mask_mode=code, **options
            ),
        )
    for found, far in results:
        np.testing.assert_array_equal(found, np.where(indices < 0, indices[:, :1], indices))
        assert_close(far, distsq)
        assert_close(tape.gradient(far, coords), gradient)


def test_the_binned_search_ignores_its_radius_and_bins():
    found, _ = hgcalml.BinnedSelectKnn(6, COORDS, SPLITS, n_bins=2, max_radius=0.01)
    np.testing.assert_array_equal(found, oracle.select_knn(COORDS, 6, SPLITS)[0])


def test_a_saved_model_with_the_original_ops():
    directory = shared_path("knn/savedmodel_original_ops")
    hgcalml.register_ops()
    assert hgcalml.register_ops() == []
    case, model = recorded("savedmodel_original_ops/io"), tf.saved_model.load(directory)
    assert_close(
        model.signatures["serving_default"](x=case["x"], row_splits=case["row_splits"])["out"], case["out"]
    )


def test_the_trained_layers_load_with_their_stored_settings():
    case = recorded("gravnet_dec13")
    gravnet = hgcalml.load_layer(shared_path(DEC13), "ragged_grav_net", return_graph=True)
    out, _, indices, distsq = gravnet([case["x"], case["row_splits"]])
    assert_close(out, case["out"])
    version = weightsvc.save(weightsvc.open(shared_path(DEC13)), "dec13")
    passing = hgcalml.load_layer(version, "distance_weighted_message_passing")
    assert passing.units == (64, 64, 32, 32, 16, 16)
    assert passing([out, indices, distsq]).shape[1] == 576


def stored_gravnet(sublayers=("1", "2", "3"), **more):
    shapes = {"0/kernel": (4, 6), "0/bias": (6,), "1/kernel": (4, 3), "2/kernel": (16, 8), "2/bias": (8,)}
    values = {f"net/{sublayers[int(k[0])]}{k[1:]}": RANDOM.random(shape, "f4") for k, shape in shapes.items()}
    return values | {f"net/{name}": value for name, value in more.items()}


def test_a_tensorflow_checkpoint_that_names_its_layers_by_position(tmp_path):
    sublayers = ("input_feature_transform", "input_spatial_transform", "output_feature_transform")
    values, layer = stored_gravnet(sublayers), tf.train.Checkpoint(dynamic_radius=tf.Variable(1.0))
    for number, sublayer in enumerate(sublayers, 1):
        leaves = {name.split("/")[2]: value for name, value in values.items() if sublayer in name}
        variables = {leaf: tf.Variable(value, name=f"net/{number}/{leaf}") for leaf, value in leaves.items()}
        setattr(layer, sublayer, tf.train.Checkpoint(**variables))
    path = tf.train.Checkpoint(**{"layer_with_weights-0": layer}).write(tmp_path / "model")
    for scope in ("net", "layer_with_weights-0"):
        loaded = hgcalml.load_layer(path, scope, n_neighbours=5)
        sizes = loaded.n_neighbours, loaded.n_dimensions, loaded.n_filters, loaded.n_propagate
        assert sizes == (5, 3, 8, 6)
        for seen, expected in zip(loaded.get_weights(), values.values(), strict=True):
            np.testing.assert_array_equal(seen, expected)


@pytest.mark.parametrize(
    ("more", "config", "settings", "message"),
    [
        ({}, None, {}, "Pass n_neighbours"),
        ({}, {"n_neighbours": 6}, {}, "Pass n_neighbours"),
        ({}, {"n_neighbours": 5, "sumwnorm": True}, {}, "only sumwnorm=False"),
        ({}, {"class_name": "SelfAttentionRaggedGravNet"}, {}, "is a SelfAttentionRaggedGravNet"),
        ({}, None, {"n_neighbours": 5, "feature_activation": "elu"}, "only feature_activation='relu'"),
        ({}, None, {"n_neighbours": 5, "n_filters": 9}, "stored weights say 8"),
        ({}, None, {"n_neighbours": 5, "attention": 1}, "does not implement the setting attention"),
        (
            {"2/bias": np.zeros(3, "f4")},
            None,
            {"n_neighbours": 5},
            "'net/2/bias', which is not the weight layout",
        ),
        (
            {"7/kernel": np.zeros(3)},
            None,
            {"n_neighbours": 5},
            "'net/7/kernel', which is not the weight layout",
        ),
    ],
)
def test_what_is_not_implemented_is_refused(more, config, settings, message):
    hidden = {}
    if config:
        layer = {"class_name": config.get("class_name", "RaggedGravNet"), "config": {"name": "net", **config}}
        hidden[MODEL_CONFIG] = json.dumps({"class_name": "Model", "config": {"layers": [layer]}})
    with pytest.raises(FormatError, match=message):
        hgcalml.load_layer(checkpoint_from_values(stored_gravnet(**more), hidden=hidden), "net", **settings)


@pytest.mark.parametrize("rounds", ["5", "net/5", "feature_tranformation_dense"])
def test_message_passing_loads_under_each_of_its_names(rounds):
    shapes = {"0/kernel": (4, 3), "0/bias": (3,), "1/kernel": (6, 2), "1/bias": (2,)}
    values = {f"net/{rounds}/{name}": RANDOM.random(shape, "f4") for name, shape in shapes.items()}
    layer = hgcalml.load_layer(checkpoint_from_values(values), "net")
    assert layer.units == (3, 2)
    for seen, expected in zip(layer.get_weights(), values.values(), strict=True):
        np.testing.assert_array_equal(seen, expected)


@pytest.mark.parametrize(
    ("bias", "message"),
    [
        (None, "needs 'net/3/bias', which is missing"),
        (np.zeros(7, "f4"), r"needs the shape \(8,\) for 'net/3/bias', not \(7,\)"),
        (np.zeros(8, "f8"), "needs float32 for 'net/3/bias', not float64"),
    ],
)
def test_a_weight_that_does_not_fit_is_named(bias, message):
    values = stored_gravnet()
    del values["net/3/bias"]
    if bias is not None:
        values["net/3/bias"] = bias
    with pytest.raises(weightsvc.MismatchError, match=message):
        hgcalml.load_layer(checkpoint_from_values(values), "net", n_neighbours=5)


def test_the_settings_that_load_model_ignores_are_ignored():
    source = checkpoint_from_values(stored_gravnet())
    layer = hgcalml.load_layer(source, "net", n_neighbours=5, n_knn_bins=21, dynamic=True, debug=False)
    assert layer.n_neighbours == 5


def test_a_loaded_layer_is_saved_with_its_source_as_parent():
    source = weightsvc.save(stored_gravnet(), "theirs")
    weightsvc.save(hgcalml.load_layer(source, "net", n_neighbours=5), "ours")
    [version] = weightsvc.connect().versions("ours")
    assert version.parents == ["theirs:1"]


def test_a_misspelt_scope_gets_its_near_match():
    with pytest.raises(weightsvc.NotFoundError, match="Did you mean 'net'"):
        hgcalml.load_layer(checkpoint_from_values(stored_gravnet()), "nett")
