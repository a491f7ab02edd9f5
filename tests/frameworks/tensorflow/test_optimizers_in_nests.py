"""An optimizer that stands in a nest, or is given alone, goes on as in a run that was never broken."""

import keras
import numpy as np
import pytest
import sonnet as snt
import tensorflow as tf
import tf_keras

import weightsvc
from weightsvc import FormatError


class Momentum(tf.Module):
    """Has the interface of Sonnet's optimizers, but not their base class."""

    def __init__(self):
        self.steps = tf.Variable(0)
        self.sums = []

    def apply(self, updates, parameters):
        if not self.sums:
            self.sums.extend(tf.Variable(tf.zeros_like(each)) for each in parameters)
        for update, parameter, total in zip(updates, parameters, self.sums, strict=True):
            parameter.assign_sub(0.1 * total.assign_add(update))


def step(weights, optimizer):
    gradients = [weight + 1 for weight in weights]
    if isinstance(optimizer, Momentum | snt.Optimizer):
        optimizer.apply(gradients, weights)
    else:
        optimizer.apply_gradients(list(zip(gradients, weights, strict=True)))
    return weights[0].numpy()


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize("is_alone", [False, slow(True)])
@pytest.mark.parametrize(
    "make",
    [
        Momentum,
        slow(lambda: snt.optimizers.Adam(0.1)),
        slow(lambda: tf_keras.optimizers.Adam(0.1)),
        slow(lambda: keras.optimizers.Adam(0.1)),
        slow(lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam(0.1), 4.0, 2)),
    ],
)
def test_an_unbuilt_optimizer_gets_all_its_state(tmp_path, make, is_alone):
    registry = weightsvc.connect(tmp_path)
    old, new = ({"net": tf.train.Checkpoint(w=tf.Variable([1.0, 2.0])), "opt": make()} for _ in range(2))
    for _ in range(3):
        step([old["net"].w], old["opt"])
    if is_alone:
        for key in old:
            weightsvc.restore(new[key], registry.save(old[key], key))
    else:
        weightsvc.restore_tree(new, registry.save(old, "run"))
    for _ in range(2):
        np.testing.assert_array_equal(step([new["net"].w], new["opt"]), step([old["net"].w], old["opt"]))


@pytest.mark.slow
@pytest.mark.parametrize("is_built", [False, True])
@pytest.mark.parametrize("optimizers", [keras.optimizers, tf_keras.optimizers, tf_keras.optimizers.legacy])
def test_a_compiled_model_in_a_nest_keeps_its_optimizer(tmp_path, optimizers, is_built):
    library = keras if optimizers is keras.optimizers else tf_keras
    old, new = (library.Sequential([library.Input((2,)), library.layers.Dense(1, name="d")]) for _ in "ab")
    for model, steps in ((old, 3), (new, int(is_built))):
        model.compile(optimizers.Adam(0.1), "mse")
        for _ in range(steps):
            step(model.trainable_variables, model.optimizer)
    version = weightsvc.connect(tmp_path).save({"model": old}, "run")
    weightsvc.restore_tree({"model": new}, version, optimizer=None if is_built else True)
    np.testing.assert_array_equal(*(step(each.trainable_variables, each.optimizer) for each in (new, old)))


def test_an_optimizer_whose_slots_go_by_its_weights_is_refused_with_a_way_on(tmp_path):
    registry, optimizer = weightsvc.connect(tmp_path), tf_keras.optimizers.legacy.Adam()
    source = {"opt/iter": np.array(1)}
    for call in (
        lambda: registry.save(optimizer, "run"),
        lambda: registry.save({"opt": optimizer, "step": 1}, "run"),
        lambda: weightsvc.restore(optimizer, source),
        lambda: weightsvc.restore_tree({"opt": optimizer}, source),
    ):
        with pytest.raises(FormatError, match=r"one tf\.train\.Checkpoint"):
            call()


def test_a_trainer_with_the_methods_of_an_optimizer_is_not_taken_for_one(tmp_path):
    class Trainer(tf.Module):
        def __init__(self):
            self.w, self.optimizer = tf.Variable([1.0, 2.0]), tf_keras.optimizers.legacy.Adam(0.1)

        def apply_gradients(self, pairs):
            self.optimizer.apply_gradients(pairs)

    old, new = Trainer(), Trainer()
    step([old.w], old)
    weightsvc.restore(new, weightsvc.connect(tmp_path).save(old, "run"))
    np.testing.assert_array_equal(step([new.w], new), step([old.w], old))
