"""`load_model` and `run` on models of Keras 2."""

import importlib.util
import json

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import weightsvc
from tests.cli.commands import run_cli
from tests.frameworks.crossed import crossed
from tests.frameworks.keras.test_optimizer import assert_same_next_steps, compiled, trained
from tests.shared_data import shared_path
from weightsvc import FormatError

pytestmark = [
    pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning"),
    pytest.mark.filterwarnings("ignore:You are saving your model as an HDF5 file"),
    # Keras 3 takes the one input of such a model for a list.
    pytest.mark.filterwarnings("ignore:(?s).*The structure of `inputs`"),
]
X = np.random.default_rng(0).normal(size=(2, 5, 3)).astype(np.float32)
layers = tf_keras.layers


def written(function, path):
    """Save a tf-keras model that computes `function`, in the format that the path implies, and return it."""
    x = tf_keras.Input((5, 3), name="x")
    model = tf_keras.Model(x, function(x))
    if path.suffix:
        model.save(str(path))
    else:
        model.save(str(path), save_traces=False)
    return model


FUNCTIONS = {
    "lstm": lambda x: layers.LSTM(2, recurrent_activation="hard_sigmoid", unroll=True)(x),
    "hard_sigmoid": lambda x: layers.Dense(2, "hard_sigmoid")(x),
    "depthwise": lambda x: layers.DepthwiseConv1D(2)(layers.BatchNormalization()(x)),
    "operators": lambda x: tf.reduce_max(layers.Dense(2)(x)[:, 1:] * 2, axis=1),
}


@pytest.mark.parametrize(("name", "function"), crossed(["m.h5", "m.keras", "saved_model"], FUNCTIONS))
def test_a_model_computes_what_it_did(name, function, tmp_path):
    model = written(FUNCTIONS[function], tmp_path / name)
    loaded = weightsvc.load_model(weightsvc.save(weightsvc.open(tmp_path / name), "net"))
    np.testing.assert_allclose(loaded(X), model(X), atol=1e-6)


def test_what_keras_3_runs_comes_back_in_it_and_survives_saving(tmp_path):
    model = written(layers.Dense(2, "hard_sigmoid"), tmp_path / "m.h5")
    loaded = weightsvc.load_model(tmp_path / "m.h5")
    assert isinstance(loaded, keras.Model)
    np.testing.assert_allclose(weightsvc.load_model(weightsvc.save(loaded, "net"))(X), model(X), atol=1e-6)


@pytest.mark.parametrize("name", ["m.keras", "saved_model"])
def test_training_goes_on(name, tmp_path):
    # A SavedModel rounds these to float32.
    optimizer = tf_keras.optimizers.Adam(0.125, beta_1=0.5, beta_2=0.75, epsilon=2**-20)
    model = trained(compiled(tf_keras, optimizer))
    model.save(str(tmp_path / name))
    loaded = weightsvc.load_model(tmp_path / name)
    loaded.run_eagerly = True
    assert_same_next_steps(loaded, model)


def test_the_command_runs_a_model_that_only_tf_keras_builds(tmp_path):
    model = written(lambda x: layers.LSTM(2, unroll=True)(x) * 2, tmp_path / "m.h5")
    np.savez(tmp_path / "in.npz", x=X)
    run_cli("run", tmp_path / "m.h5", tmp_path / "in.npz", "-o", tmp_path / "out.npz")
    with np.load(tmp_path / "out.npz") as outputs:
        np.testing.assert_allclose(*outputs.values(), model(X), atol=1e-6)


def test_without_tf_keras_the_error_names_it(tmp_path, monkeypatch):
    written(lambda x: layers.Dense(2)(x) * 2, tmp_path / "m.h5")
    find = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "tf_keras" else find(name))
    with pytest.raises(FormatError, match="needs tf-keras"):
        weightsvc.load_model(tmp_path / "m.h5")


@pytest.mark.parametrize("name", ["m.h5", "m.keras", "saved_model"])
def test_a_lambda_never_runs(name, tmp_path):
    mark = str(tmp_path / "ran")
    written(layers.Lambda(lambda x: (open(mark, "w").close(), x)[1]), tmp_path / name)  # noqa: PTH123
    (tmp_path / "ran").unlink()
    with pytest.raises(FormatError, match="Lambda"):
        weightsvc.load_model(tmp_path / name)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda layer: layer["config"].update(function="io.write_file"), "call of tf.io.write_file"),
        (lambda layer: layer.update(class_name="Other", module="this"), "from the module 'this'"),
        (
            lambda layer: layer.update(
                class_name="TensorFlowOpLayer", config={"node_def": {"op": "WriteFile"}}
            ),
            "op WriteFile",
        ),
    ],
)
def test_a_config_calls_and_imports_only_what_computes(change, message, tmp_path):
    written(lambda x: layers.Dense(2)(x) * 2, tmp_path / "m.h5")
    with h5py.File(tmp_path / "m.h5", "r+") as file:
        config = json.loads(file.attrs["model_config"])
        change(config["config"]["layers"][-1])
        file.attrs["model_config"] = json.dumps(config)
    with pytest.raises(FormatError, match=message):
        weightsvc.load_model(tmp_path / "m.h5")


@pytest.mark.parametrize(
    "name",
    [
        "nlf-tfkeras-2.15/model.keras",
        "mlperf-keras2-wakeword/str_ww_ref_model.h5",
        "magika-keras2-tfoplambda/model.h5",
        pytest.param("mlperf-savedmodel-kws", marks=pytest.mark.slow),
        "gesture-keras2-dense/point_history_classifier.hdf5",
    ],
)
def test_public_models_compute_what_they_do_in_tf_keras(name):
    path = shared_path(f"files/{name}")
    theirs = tf_keras.models.load_model(str(path), compile=False)
    x = np.random.default_rng(0).uniform(0, 9, (1, *theirs.input_shape[1:])).astype(np.float32)
    np.testing.assert_allclose(weightsvc.load_model(path, compile=False)(x), theirs(x), atol=1e-4)


@pytest.mark.parametrize("kind", ["Add", "Concatenate", "Maximum", "Multiply"])
def test_masks_merge_as_they_did(kind, tmp_path):
    def function(x):
        last, first = (layers.ZeroPadding1D(sides)(x) for sides in ((0, 1), (1, 0)))
        last, masked = (layers.Dense(3, bias_initializer="ones")(layers.Masking()(y)) for y in (last, first))
        # Keras 3.12 would take the name "concatenate" for an operation of its own.
        merged = [getattr(layers, kind)(name=f"merge_{n}")([last, y]) for n, y in enumerate((first, masked))]
        return [*merged, *(layers.GlobalAveragePooling1D()(y) for y in merged)]

    model = written(function, tmp_path / "m.h5")
    loaded = weightsvc.load_model(tmp_path / "m.h5")
    assert isinstance(loaded, keras.Model)
    for outputs in (loaded(X), weightsvc.load_model(weightsvc.save(loaded, "net")).predict_on_batch(X)):
        for ours, theirs in zip(outputs, model(X), strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-6)


def test_an_adapted_vocabulary_is_loaded_or_named(tmp_path):
    lookup = layers.IntegerLookup()
    lookup.adapt([5, 7, 7])
    model = tf_keras.Sequential([tf_keras.Input((2,), dtype="int64"), lookup, layers.Embedding(3, 2)])
    model.save(str(tmp_path / "m.keras"))
    model.save(str(tmp_path / "saved_model"), save_traces=False)
    ids = np.array([[5, 7]])
    np.testing.assert_array_equal(weightsvc.load_model(tmp_path / "m.keras")(ids), model(ids))
    with pytest.raises(FormatError, match=r"(?s)vocabulary of .* only in its graph.*tf-keras"):
        weightsvc.load_model(tmp_path / "saved_model")


def test_a_saved_model_that_needs_its_graphs_names_tf_keras(tmp_path):
    class Twice(layers.Layer):
        def call(self, x):
            return x + x

    written(Twice(), tmp_path / "saved_model")
    with pytest.raises(FormatError, match="tf-keras's own load_model"):
        weightsvc.load_model(tmp_path / "saved_model")


LAYERS_AFTER_A_MASK = {
    "each dense": lambda: layers.TimeDistributed(layers.Dense(2, bias_initializer="ones")),
    "each masking": lambda: layers.TimeDistributed(layers.Masking()),
    "normalization": layers.Normalization,
    "identity": layers.Identity,
}


@pytest.mark.parametrize(("name", "kind"), crossed(["m.h5", "m.keras"], LAYERS_AFTER_A_MASK))
def test_masks_are_passed_on_as_they_were(name, kind, tmp_path):
    def function(x):
        masked = layers.Masking()(layers.ZeroPadding1D()(x))
        return layers.Dense(2)(layers.GlobalAveragePooling1D()(LAYERS_AFTER_A_MASK[kind]()(masked)))

    model = written(function, tmp_path / name)
    loaded = weightsvc.load_model(tmp_path / name)
    for each in (loaded, weightsvc.load_model(weightsvc.save(loaded, "net"))):
        np.testing.assert_allclose(each(X), model(X), atol=1e-6)
