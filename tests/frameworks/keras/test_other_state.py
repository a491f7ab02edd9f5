"""What a Keras model computes with beside its tracked weights."""

import keras
import numpy as np
import pytest
import sonnet
import tensorflow as tf
import tf_keras

import weightsvc

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")
X = np.random.default_rng(0).normal(size=(8, 3)).astype(np.float32)


def adapted(layer, data):
    layer.adapt(data)
    return layer


@pytest.mark.parametrize("library", [keras, tf_keras])
def test_restored_statistics_reach_a_module_and_a_predict_that_has_run(library):
    def build(data):
        module = tf.Module()
        layer = adapted(library.layers.Normalization(name="scale"), data)
        module.model = library.Sequential([library.Input((3,)), layer])
        return module

    trained = build(X * 5 + 3)
    for pick in (lambda module: module, lambda module: module.model):
        fresh = build(X)
        fresh.model.predict(X, verbose=0)
        weightsvc.restore(pick(fresh), weightsvc.save(pick(trained), "net"))
        np.testing.assert_allclose(fresh.model.predict(X, verbose=0), trained.model(X), rtol=1e-5)


@pytest.mark.parametrize("library", [keras, pytest.param(tf_keras, marks=pytest.mark.slow)])
def test_statistics_that_are_restored_as_mere_variables_reach_their_layer(library):
    def build(data):
        return library.Sequential([library.Input((3,)), adapted(library.layers.Normalization(), data)])

    trained, fresh = build(X * 5 + 3), build(X)
    fresh.predict_on_batch(X)
    names = ("a", "b", "c")
    source = dict(zip(names, trained.get_weights(), strict=True))
    weightsvc.restore(dict(zip(names, fresh.weights, strict=True)), source)
    np.testing.assert_allclose(fresh.predict_on_batch(X), trained(X), rtol=1e-5)


class Mixed(keras.Model):
    def __init__(self, **options):
        super().__init__(**options)
        self.dense, self.linear = keras.layers.Dense(3, name="dense"), sonnet.Linear(3, with_bias=False)
        self.linear(X)
        self.scales = [tf.Variable(tf.random.normal([3]))]
        self.shift = tf.Variable(tf.random.normal([3]))

    def call(self, x):
        return self.linear(self.dense(x)) * self.scales[0] + self.shift


def test_plain_variables_and_modules_in_a_keras_3_model_are_kept():
    model, fresh = Mixed(), Mixed()
    model(X)
    fresh(X)
    saved = weightsvc.save(model, "net")
    assert set(saved) == {"dense/kernel", "dense/bias", "linear/w", "scales/0", "shift"}
    weightsvc.restore(fresh, saved)
    for other in (fresh, weightsvc.load_model(saved, custom_objects={"Mixed": Mixed})):
        np.testing.assert_array_equal(other(X), model(X))


def test_a_model_with_lora_loads():
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(3, lora_rank=1)])
    model.layers[0].lora_kernel_b.assign(np.ones((1, 3)))
    np.testing.assert_allclose(weightsvc.load_model(weightsvc.save(model, "net"))(X), model(X), rtol=1e-5)
