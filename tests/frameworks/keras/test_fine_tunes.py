"""What moved most in fine-tunes that were really trained."""

import keras
import numpy as np
import pytest

import weightsvc
from tests.checkpoint.rankings import checked_diff, outermost

pytestmark = pytest.mark.slow

X = np.random.default_rng(0).normal(size=(32, 16)).astype("float32")


def network(classes):
    layers = [
        keras.Input([16]),
        keras.layers.Dense(16, name="dense"),
        keras.layers.BatchNormalization(name="norm", momentum=0.999),
        keras.layers.Dense(classes, name="head"),
    ]
    return keras.Sequential(layers)


@pytest.mark.parametrize(("classes", "has_lora"), [(4, False), (3, False), (4, True)])
def test_a_new_head_on_batch_norm_and_zero_biases(classes, has_lora):
    keras.utils.set_random_seed(0)
    base, model = network(4), network(classes)
    weightsvc.save(base, "base")
    for name in ("dense", "norm"):
        model.get_layer(name).set_weights(base.get_layer(name).get_weights())
    if has_lora:
        model.get_layer("dense").enable_lora(2)
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    model.fit(X, np.arange(32) % classes, batch_size=8, epochs=5, verbose=0)
    found = checked_diff("base:1", weightsvc.save(model, "tuned").ref)
    assert outermost(found)[0] == "head/"
    assert sorted(outermost(found)[1:]) == ["dense/", "norm/"]
    assert found.ranking[0].reason == ("replaced" if classes == 3 else None)
