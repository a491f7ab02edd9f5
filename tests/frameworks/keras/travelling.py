"""A model that is saved on one of Keras's back ends, and loaded on another."""

import keras
import numpy as np

import weightsvc
from tests.values import assert_same
from weightsvc._frameworks.values import value_of

TOKENS = np.array([[1, 2, 0], [3, 0, 0], [4, 5, 6], [2, 2, 1]], "int32")
TARGETS = np.arange(24, dtype="float32").reshape(4, 3, 2)


def compiled():
    """Return a model with masks, seeds, a recurrent cell, and weights that are not trained."""
    layers = keras.layers
    model = keras.Sequential(
        [
            keras.Input((3,), dtype="int32"),
            layers.Embedding(7, 4, mask_zero=True, name="embedding"),
            layers.SimpleRNN(4, return_sequences=True, name="rnn"),
            layers.BatchNormalization(name="norm"),
            layers.Dropout(0.5, seed=1, name="dropout"),
            layers.Dense(2, name="head"),
        ]
    )
    model.compile("adam", "mse")
    return model


def trained():
    model = compiled()
    model.train_on_batch(TOKENS, TARGETS)
    return model


def state_of(model):
    return [value_of(variable) for variable in (*model.weights, *model.optimizer.variables)]


def send(registry, name):
    """Save a trained model, for `receive` on another back end."""
    registry.save(trained(), name, probe=TOKENS)


def receive(registry, name):
    """Check that what `send` saved loads, restores and verifies on this back end."""
    version = registry.open(f"{name}:1")
    loaded, restored = weightsvc.load_model(version), compiled()
    weightsvc.restore(restored, version, optimizer=True)
    for ours, theirs in zip(state_of(loaded), state_of(restored), strict=True):
        assert_same(ours, theirs)
    assert_same(value_of(loaded.get_layer("head").kernel), version["head/kernel"][...])
    assert int(value_of(loaded.optimizer.iterations)) == 1
    found = weightsvc.verify(loaded, version)
    assert found.ok, str(found)


def send_what_needs_tensorflow(registry):
    start = weightsvc.restore_initializer({"kernel": np.eye(2, dtype="float32")}, "kernel", "")
    dense = keras.layers.Dense(2, kernel_initializer=start, name="dense")
    registry.save(keras.Sequential([keras.Input((2,)), dense]), "initialized")
    registry.save(keras.Sequential([keras.Input((None, 3)), weightsvc.layers.GravNet(3, 2, 4, 4)]), "gravnet")
