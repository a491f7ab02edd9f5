"""Loading a model whose layer calls the initializer itself, after the source has gone."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import weightsvc
from weightsvc import NotFoundError, restore_initializer

pytestmark = [
    pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning"),
    pytest.mark.filterwarnings("ignore:.*unbuilt state"),
]
X = np.ones((1, 2), np.float32)
GAIN = np.float32([2, 3])
NEEDS_SOURCE = "not saved as one of its weights.*gain.npz"


def by_constant(layer, value):
    library = keras if isinstance(layer, keras.Layer) else tf_keras
    return layer.add_weight(name="gain", shape=(2,), initializer=library.initializers.Constant(value.numpy()))


def by_assignment(layer, value):
    weight = layer.add_weight(name="gain", shape=(2,), initializer="zeros")
    weight.assign(value)
    return weight


def as_weight(layer, value):
    return (keras.Variable if isinstance(layer, keras.Layer) else tf.Variable)(value, name="gain")


WAYS = {
    "weight of arithmetic": lambda layer, value: as_weight(layer, (4 * value / np.float32(2) - value)[::1]),
    "weight of an op": lambda layer, value: as_weight(layer, tf.reshape(tf.abs(value), [-1])),
    "weight of an array": lambda layer, value: as_weight(layer, value.numpy().T.copy()),
    "comparison": lambda layer, value: tf.where(tf.abs(value) > 0, GAIN, 0),
    "tf.Variable of an op": lambda layer, value: tf.Variable(tf.abs(value)),
    "tensor": lambda layer, value: value,
    "array": lambda layer, value: value.numpy(),
    "product": lambda layer, value: value * 1.0,
    "op": lambda layer, value: tf.abs(value),
    "tf.Variable": lambda layer, value: tf.Variable(value, name="gain"),
    "keras.Variable": lambda layer, value: keras.Variable(value, name="gain"),
    "constant": by_constant,
    "assignment": by_assignment,
}


@pytest.fixture
def saved(tmp_path):
    """Return a function that saves a model, deletes its source, and returns a function that loads it."""
    source = tmp_path / "gain.npz"

    def save(library, way, loader):
        class Gain(library.layers.Layer):
            def build(self, shape):
                self.gain = WAYS[way](self, restore_initializer(source, "gain", "")((2,), "float32"))

            def call(self, x):
                return x * self.gain

            # With this, Keras 3 does not run the layer while it loads the model.
            def compute_output_shape(self, shape):
                return shape

        np.savez(source, gain=GAIN)
        model = library.Sequential([library.Input((2,)), library.layers.Dense(2), Gain()])
        model.layers[0].set_weights([np.eye(2), np.zeros(2)])
        if loader == "version":
            place = weightsvc.save(model, "gained").ref
        else:
            model.save(place := str(tmp_path / "model.keras"))
        source.unlink()
        load = library.models.load_model if loader == "keras" else weightsvc.load_model
        return lambda: load(place, custom_objects={"Gain": Gain})

    return save


def slow(*arguments):
    return pytest.param(*arguments, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("library", "way", "loader"),
    [
        (keras, "keras.Variable", "keras"),
        (keras, "tf.Variable", "version"),
        (keras, "weight of arithmetic", "keras"),
        slow(keras, "weight of arithmetic", "file"),
        slow(keras, "weight of an op", "file"),
        slow(keras, "weight of an array", "version"),
        slow(tf_keras, "weight of arithmetic", "keras"),
        slow(tf_keras, "weight of an op", "version"),
        slow(keras, "keras.Variable", "file"),
        slow(keras, "constant", "keras"),
        slow(keras, "assignment", "keras"),
        slow(tf_keras, "tf.Variable", "keras"),
        slow(tf_keras, "tf.Variable", "version"),
        slow(tf_keras, "constant", "keras"),
        slow(tf_keras, "assignment", "keras"),
    ],
)
def test_a_value_that_becomes_a_saved_weight_needs_no_source(saved, library, way, loader):
    np.testing.assert_array_equal(saved(library, way, loader)()(X), [GAIN])


@pytest.mark.parametrize(
    ("library", "way"),
    [
        (keras, "tensor"),
        (keras, "tf.Variable"),
        slow(keras, "array"),
        slow(keras, "product"),
        slow(keras, "op"),
        slow(keras, "comparison"),
        slow(keras, "tf.Variable of an op"),
        slow(tf_keras, "op"),
        slow(tf_keras, "tensor"),
    ],
)
def test_load_model_refuses_any_other_value(saved, library, way):
    with pytest.raises(NotFoundError, match=NEEDS_SOURCE):
        saved(library, way, "file")()


@pytest.mark.slow
def test_the_loader_of_keras_gives_no_stand_in_to_an_op(saved):
    with pytest.raises(Exception, match=r"use weightsvc\.load_model"):
        saved(keras, "weight of an op", "keras")()


@pytest.mark.parametrize("way", ["tensor", slow("product")])
def test_after_the_loader_of_keras_it_raises_when_it_is_used(saved, way):
    model = saved(keras, way, "keras")()
    with pytest.raises(NotFoundError, match=NEEDS_SOURCE):
        model(X)
