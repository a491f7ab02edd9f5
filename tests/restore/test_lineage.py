"""A version's parents are, by default, what was read into its model."""

import keras
import numpy as np
import pytest
import sonnet
import tf_keras

import weightsvc
from tests.frameworks.models import classifier
from weightsvc._registry.best import BestTag
from weightsvc._sources import backend_for


def parents_of(model):
    weightsvc.save(model, "child")
    return weightsvc.connect().versions("child")[-1].parents


def test_after_restore_and_load_model():
    for _ in range(3):
        weightsvc.save(classifier(), "base:prod")
    model = classifier()
    assert parents_of(model) == []
    weightsvc.restore(model, "base:1", dry_run=True)
    assert parents_of(model) == []
    weightsvc.restore(model, "base:1")
    weightsvc.restore(model.get_layer("head"), "base:2", "head")
    assert parents_of(model) == ["base:1", "base:2"]
    weightsvc.restore(model, "base:prod")
    assert parents_of(model) == parents_of(weightsvc.load_model("base:prod")) == ["base:3"]


@pytest.mark.parametrize(
    "make",
    [
        lambda start: keras.layers.Dense(2, kernel_initializer=start),
        lambda start: tf_keras.layers.Dense(2, kernel_initializer=start),
        lambda start: sonnet.Sequential([sonnet.Linear(2, w_init=start)]),
    ],
)
def test_after_an_initializer(make):
    weightsvc.save({"w": np.ones((3, 2), "float32")}, "base:prod")
    (layer := make(weightsvc.restore_initializer("base:prod", "w", "")))(np.ones((1, 3), "float32"))
    assert parents_of(layer) == ["base:1"]


def test_a_run_does_not_take_best_from_one_that_got_there_first(monkeypatch):
    backend = backend_for()
    set_tag = backend.set_tag

    def overtaken(*arguments, **options):
        weightsvc.save({"w": 1}, "net:best", metadata={"loss": 0.1})
        return set_tag(*arguments, **options)

    weightsvc.save({"w": 2}, "net", metadata={"loss": 0.5})
    monkeypatch.setattr(backend, "set_tag", overtaken)
    BestTag(backend, "net", "best", None, None).offer(backend.resolve("net", "1"))
    assert weightsvc.open("net:best").metadata == {"loss": 0.1}
