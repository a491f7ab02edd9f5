"""Whole Keras models: saved, rebuilt by `load_model`, and trained further."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import weightsvc
from tests.formats.test_keras_files import zoo
from tests.frameworks.keras.training import X, compiled, fit
from tests.frameworks.models import assert_weights
from weightsvc import FormatError

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")


class Subclassed(keras.Model):
    """Its layers have no names, so every build numbers them differently."""

    def __init__(self, **options):
        super().__init__(**options)
        self.steps = [keras.layers.Dense(3), keras.layers.Dropout(0.5), keras.layers.Dense(3)]

    def call(self, x, training=False):
        for layer in self.steps:
            x = layer(x, training=training)
        return x


def subclassed():
    model = Subclassed()
    model.compile("adam", "mse")
    return model


@pytest.mark.parametrize(
    "build",
    [lambda: compiled(keras, keras.layers.Dropout(0.5)), subclassed, lambda: compiled(tf_keras)],
    ids=["sequential", "subclassed", "tf_keras"],
)
def test_training_resumes_as_if_never_stopped(build, server):
    model = build()
    fit(model)
    saved = weightsvc.save(model, f"{server.url}/resumed")
    assert len(saved) == len(model.weights)
    loaded = weightsvc.load_model(saved.ref, custom_objects={"Subclassed": Subclassed})
    assert fit(loaded).history == fit(model).history
    assert_weights(loaded, model.get_weights())


def test_loss_scaling_resumes_without_the_global_policy():
    keras.config.set_dtype_policy("mixed_float16")
    try:
        model = compiled()
    finally:
        keras.config.set_dtype_policy("float32")
    fit(model, 6)
    loaded = weightsvc.load_model(weightsvc.save(model, "net"))
    assert isinstance(loaded.optimizer, keras.optimizers.LossScaleOptimizer)
    assert fit(loaded).history == fit(model).history
    assert_weights(loaded, model.get_weights())


def test_a_saved_model_can_be_pulled_for_stock_keras(tmp_path):
    lookup = keras.layers.StringLookup(vocabulary=["a", "b"])
    model = keras.Sequential([keras.Input((), dtype="string"), lookup, keras.layers.Embedding(3, 2)])
    weightsvc.save(model, "net").export(tmp_path / "net.keras")
    for loaded in (keras.models.load_model(tmp_path / "net.keras"), weightsvc.load_model("net:1")):
        np.testing.assert_array_equal(loaded(tf.constant(["b", "?"])), model(tf.constant(["b", "?"])))


@pytest.mark.filterwarnings("ignore:You are saving your model as an HDF5")
@pytest.mark.parametrize(("build", "file"), [(zoo, "model.keras"), (lambda: compiled(tf_keras), "model.h5")])
def test_pushed_files_load(build, file, tmp_path):
    model = build()
    model.save(str(tmp_path / file))
    version = weightsvc.save(weightsvc.open(tmp_path / file), "net")
    assert_weights(weightsvc.load_model(version, compile=False), model.get_weights())


def test_what_cannot_be_rebuilt_says_why():
    class Opaque(keras.layers.Dense):
        def get_config(self):
            raise NotImplementedError("it has no words")

    unknown = subclassed()
    unknown(X)
    for what, message in (
        ({"w": 1}, "has no Keras config"),
        (compiled(keras, Opaque(3)), "could not make one: it has no words"),
        (unknown, "custom_objects.*Could not locate class 'Subclassed'"),
        (compiled(keras, keras.layers.Lambda(lambda x: x, (3,))), "safe mode.*lambda"),
    ):
        with pytest.raises(FormatError, match=message):
            weightsvc.load_model(weightsvc.save(what, "net"))
