"""Files of older writers: restored as the framework would, or refused by the name of their layout."""

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import weightsvc
from tests.frameworks.models import randomised
from tests.shared_data import shared_path
from tests.values import counting
from weightsvc import MismatchError

pytestmark = [
    pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning"),
    pytest.mark.filterwarnings("ignore:You are saving your model as an HDF5 file"),
]
RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(2, 5, 3)).astype(np.float32)


def stack(library, *layers):
    return library.Sequential([library.Input((5, 3)), *layers])


def write_h5(path, layer, weights, version="2.1.5", backend="tensorflow"):
    with h5py.File(path, "w") as file:
        file.attrs.update(backend=backend, keras_version=version, layer_names=[layer.encode()])
        file.create_group(layer).attrs["weight_names"] = [name.encode() for name in weights]
        for name, shape in weights.items():
            file[f"{layer}/{name}"] = RANDOM.normal(size=shape).astype(np.float32)
    return str(path)


def rnn_weights(width, bias):
    return {"rnn/kernel:0": (3, width), "rnn/recurrent_kernel:0": (2, width), "rnn/bias:0": bias}


@pytest.mark.parametrize(
    ("kind", "weights"),
    [
        pytest.param("LSTM", rnn_weights(8, 8), id="without a cell"),
        pytest.param("LSTM", rnn_weights(8, 16), id="CuDNNLSTM"),
        pytest.param("GRU", rnn_weights(6, 12), id="CuDNNGRU"),
        pytest.param("Dense", {"rnn_W": (3, 2), "rnn_b": 2}, id="Keras 1"),
    ],
)
def test_old_h5_files_compute_what_tf_keras_makes_of_them(kind, weights, tmp_path):
    path = write_h5(tmp_path / "old.h5", "rnn", weights)
    old, new = (stack(library, getattr(library.layers, kind)(2, name="rnn")) for library in (tf_keras, keras))
    old.load_weights(path)
    expected = old(X)
    for model in (randomised(old), new):
        weightsvc.restore(model, path)
        np.testing.assert_allclose(model(X), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("leaves", "message"),
    [
        ({"rnn/lstm_cell/kernel": (5, 8), "rnn/lstm_cell/bias": (8,)}, "cell of TensorFlow 1"),
        ({"rnn/weight_ih_l0": (8, 3), "rnn/weight_hh_l0": (8, 2)}, "layer of PyTorch"),
        ({"rnn/rnn_W_i": (3, 2), "rnn/rnn_U_i": (2, 2)}, "layer of Keras 1"),
    ],
)
def test_a_layout_that_is_not_converted_is_named(leaves, message):
    source = {name: counting(*shape) for name, shape in leaves.items()}
    with pytest.raises(MismatchError, match=message):
        weightsvc.restore(stack(keras, keras.layers.LSTM(2, name="rnn")), source)


def test_theano_kernels_are_mirrored_back(tmp_path):
    path = write_h5(tmp_path / "old.h5", "conv", {"conv/kernel": (2, 3, 4)}, backend="theano")

    def build(**options):
        return stack(keras, keras.layers.Conv1D(4, 2, use_bias=False, name="conv", **options))

    weightsvc.restore(model := build(), path)
    np.testing.assert_array_equal(model.weights[0], weightsvc.open(path)["conv/kernel"][...][::-1])
    initialized = build(kernel_initializer=weightsvc.restore_initializer(path))
    np.testing.assert_array_equal(initialized.weights[0], model.weights[0])


def test_a_pattern_does_not_keep_a_kernel_of_theano_mirrored(tmp_path):
    path = write_h5(tmp_path / "old.h5", "conv", {"conv_W": (4, 3, 2)}, backend="theano")
    model = stack(keras, keras.layers.Conv1D(4, 2, use_bias=False, name="conv"))
    with weightsvc.open(path) as source:
        weightsvc.restore(model, source, layouts={"conv/kernel": "o i w -> w i o"})
        np.testing.assert_array_equal(model.weights[0], source["conv/conv_W"][...].T[::-1])


def test_a_kernel_of_keras_1_is_refused_until_its_back_end_is_known(tmp_path):
    def restored(name, window=2, backend=None, **options):
        path = write_h5(tmp_path / "old.h5", "conv", {name: (window, 3, 4)}, backend=backend or "")
        if backend is None:
            with h5py.File(path, "a") as file:
                del file.attrs["backend"]
        model = stack(keras, keras.layers.Conv1D(4, window, use_bias=False, name="conv"))
        with weightsvc.open(path) as source:
            weightsvc.restore(model, source, **options)
            return model.get_weights()[0], source[f"conv/{name}"][...]

    with pytest.raises(MismatchError, match=r"whether Theano mirrored it.*layouts="):
        restored("conv_W")
    np.testing.assert_array_equal(*restored("conv_W", layouts={"conv/kernel": "... -> ..."}))
    np.testing.assert_array_equal(*restored("conv_W", scope={"conv": "conv"}))
    np.testing.assert_array_equal(*restored("conv_W", backend="tensorflow"))
    np.testing.assert_array_equal(*restored("conv_W", window=1))
    np.testing.assert_array_equal(*restored("conv_W:0"))
    ours, stored = restored("conv_W", backend="theano")
    np.testing.assert_array_equal(ours, stored[::-1])


def mixed(library):
    layers, x = library.layers, library.Input((5, 3))
    y = layers.DepthwiseConv1D(2, name="depthwise")(x)
    y = layers.MultiHeadAttention(2, 2, name="attention")(y, y)
    y = layers.TimeDistributed(layers.Dense(3, name="inner"), name="each")(y)
    y = layers.Dense(3, name="dense")(layers.Dense(3, name="dense_1")(y))
    return randomised(library.Model(x, layers.Bidirectional(layers.GRU(2, name="gru"), name="both")(y)))


@pytest.fixture(scope="module")
def mixed_in_both():
    return mixed(tf_keras), mixed(keras)


@pytest.mark.parametrize("name", ["m.h5", "m.keras", "m.weights.h5"])
def test_keras_2_files_restore_into_keras_3(name, mixed_in_both, tmp_path):
    old, new = mixed_in_both
    path = str(tmp_path / name)
    save = old.save_weights if "weights" in name else old.save
    save(path)
    weightsvc.restore(randomised(new), path)
    np.testing.assert_allclose(new(X), old(X), atol=1e-5)


def test_files_from_before_layers_had_names_go_by_place(tmp_path):
    old, path = mixed(keras), tmp_path / "m.weights.h5"
    old.save_weights(path)
    with h5py.File(path, "r+") as file:
        file.visititems(lambda _, item: item.attrs.clear())
    weightsvc.restore(new := mixed(keras), path)
    np.testing.assert_array_equal(new(X), old(X))


def test_files_from_windows_have_backslashes_in_their_paths(tmp_path):
    def build():
        return randomised(stack(tf_keras, *(tf_keras.layers.Dense(3, name=n) for n in ("dense_1", "dense"))))

    old, path = build(), tmp_path / "m.weights.h5"
    old.save_weights(str(path))
    with h5py.File(path, "r+") as file:
        for layer in list(file["layers"]):
            file.move(f"layers/{layer}", f"layers\\{layer}")
        del file["layers"]
    weightsvc.restore(new := build(), path)
    np.testing.assert_array_equal(new(X), old(X))


def test_a_layer_around_a_loaded_saved_model(tmp_path):
    module = tf.Module()
    module.parts = [tf.Variable([0.0], name="w"), tf.Variable([0.0], name="w")]
    tf.saved_model.save(module, str(tmp_path / "module"))

    class Wrapper(tf_keras.layers.Layer):
        def __init__(self):
            super().__init__(name="hub")
            self.loaded = tf.saved_model.load(str(tmp_path / "module"))
            self._trainable_weights.extend(self.loaded.parts)

        def call(self, x):
            return x * self.loaded.parts[0] + self.loaded.parts[1]

    old = randomised(stack(tf_keras, Wrapper()))
    for source in (tf.train.Checkpoint(old).write(str(tmp_path / "m")), weightsvc.save(old, "net")):
        weightsvc.restore(new := stack(tf_keras, Wrapper()), source)
        np.testing.assert_array_equal(new(X), old(X))


@pytest.mark.parametrize(
    "name",
    [
        "gurobi-keras-3.1/diabetes_v2.keras",
        "idaes-keras-3.2/PT_data_2_10_10_2_relu.keras",
        "foqus-keras-3.3/mea_column_model_nocustomlayer.keras",
    ],
)
def test_public_files_of_older_releases(name):
    path = shared_path(f"files/{name}")
    theirs, ours = (keras.saving.load_model(path, compile=False) for _ in range(2))
    weightsvc.restore(randomised(ours), path)
    np.testing.assert_equal(ours.get_weights(), theirs.get_weights())
