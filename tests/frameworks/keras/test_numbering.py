"""Layers that only a number or a position identifies get their own weights, or are refused."""

import ast

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import weightsvc
from tests.frameworks.crossed import crossed
from tests.frameworks.keras.generated import IDS, SOURCES, generated, restart_automatic_names
from tests.frameworks.keras.styles import functional, sequential, subclassed
from tests.frameworks.models import randomised
from weightsvc import MismatchError, restore

pytestmark = [
    pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning"),
    pytest.mark.filterwarnings("ignore:You are saving your model as an HDF5 file"),
    pytest.mark.filterwarnings("ignore:.*holds no vocabulary"),
]
LIBRARIES = [keras, tf_keras]
X = np.ones((1, 3), "float32")


def denses(library, *names, widths=(3, 3, 3, 3), style=sequential):
    layers = [library.layers.Dense(width, name=name) for name, width in zip(names, widths, strict=False)]
    model = style(library, *layers)
    model(X)
    return randomised(model)


def values_of(model):
    weights = getattr(model, "net", model).weights
    return [weight.numpy().tolist() for weight in weights if hasattr(weight, "numpy")]


def advised_scope(model, *arguments, **options):
    """Return the `scope` that the refusal of an ambiguous restore shows."""
    before = values_of(model)
    with pytest.raises(MismatchError, match="not certain which layer is which") as raised:
        restore(model, *arguments, **options)
    assert values_of(model) == before
    return ast.literal_eval(str(raised.value).rpartition("scope=")[2])


@pytest.mark.parametrize(("library", "writer"), crossed(LIBRARIES, [".keras", ".h5", "manager", "version"]))
def test_shifted_numbers_are_refused_until_the_scope_says_which_is_meant(library, writer, tmp_path):
    written = SOURCES[writer](trained := denses(library, "dense", "dense_1", "dense_2"), tmp_path)
    model = denses(library, "dense_1", "dense_2")
    for strict in (True, False):
        in_order = advised_scope(model, written.path, written.scope, strict=strict)
    restore(model, written.path, in_order)
    assert values_of(model) == values_of(trained)[:4]
    if written.scope is None:
        restore(model, written.path, {"dense_1": "dense_1", "dense_2": "dense_2"})
        assert values_of(model) == values_of(trained)[2:]


def test_a_callable_that_keeps_the_numbers_does_not_settle_them():
    version = weightsvc.save(denses(keras, "dense", "dense_1", "dense_2"), "net")
    with pytest.raises(MismatchError, match=r"pair as \{'dense_1': 'dense', 'dense_2': 'dense_1'\}"):
        restore(denses(keras, "dense_1", "dense_2"), version, lambda name: name)


@pytest.mark.parametrize(("library", "writer"), crossed(LIBRARIES, [".weights.h5", "checkpoint", ".h5"]))
def test_a_shift_that_keeps_the_count_is_followed_if_no_layer_may_be_new(library, writer, tmp_path):
    path = SOURCES[writer](trained := denses(library, "dense", "dense_1"), tmp_path).path
    restore(model := denses(library, "dense_1", "dense_2"), path)
    assert values_of(model) == values_of(trained)
    if not (library is tf_keras and writer == ".weights.h5"):
        restore(randomised(model), path, advised_scope(model, path, strict=False))
        assert values_of(model) == values_of(trained)
        restore(model, path, {"dense_1": "dense_1"})
        assert values_of(model)[:2] == values_of(trained)[2:]


@pytest.mark.slow
@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("seed", [1, 3, 5])
def test_another_build_of_a_model_restores_from_every_source(library, seed, tmp_path):
    trained = randomised(generated(library, seed))
    model = generated(library, seed, keeps_counting=True)
    for name, write in SOURCES.items():
        (folder := tmp_path / name).mkdir()
        written = write(trained, folder)
        restore(randomised(model), written.path, written.scope)
        np.testing.assert_allclose(model(IDS), trained(IDS), rtol=1e-4, err_msg=name)


def test_the_optimizer_follows_renumbered_layers():
    trained, model = denses(keras, "dense", "dense_1"), denses(keras, "dense_1", "dense_2")
    for each in (trained, model):
        each.compile(keras.optimizers.SGD(momentum=0.9), "mse")
    trained.optimizer.apply([weight + 1 for weight in trained.weights], trained.weights)
    restore(model, weightsvc.save(trained, "net"), optimizer=True)
    np.testing.assert_equal(*([v.numpy() for v in each.optimizer.variables] for each in (model, trained)))


def test_numbers_decide_where_nothing_speaks_against_them():
    trained = denses(keras, "dense", "dense_1", "dense_2", widths=(4, 5, 2))
    version = weightsvc.save(trained, "net")
    restore(backbone := denses(keras, "dense", "dense_1", widths=(4, 5)), version)
    assert values_of(backbone) == values_of(trained)[:4]

    with_new_head = denses(keras, "dense", "dense_1", "dense_3", widths=(4, 5, 2))
    assert restore(with_new_head, version, strict=False).missing == ["dense_3/kernel", "dense_3/bias"]

    # These numbers are shifted, but only one stored layer has the shapes.
    tail = keras.Sequential([keras.Input((5,)), keras.layers.Dense(2, name="dense_2")])
    restore(tail, version)
    assert values_of(tail) == values_of(trained)[4:]


@pytest.mark.parametrize("writer", [".keras", ".h5", "checkpoint"])
def test_a_number_that_lies_on_the_other_side_of_a_named_layer_is_refused(writer, tmp_path):
    def build(*names):
        kinds = {"norm": keras.layers.LayerNormalization()}
        return functional(keras, *(kinds.get(name) or keras.layers.Dense(3, name=name) for name in names))

    path = SOURCES[writer](build("dense", "norm", "dense_1"), tmp_path).path
    advised_scope(build("norm", "dense"), path)


@pytest.mark.parametrize("style", [sequential, subclassed])
@pytest.mark.parametrize("names", [("body", "head"), ("new", "stem", "body", "head")])
def test_a_file_without_names_is_refused_if_it_has_another_count(names, style, tmp_path):
    trained = denses(tf_keras, "stem", "body", "head", style=style)
    path = SOURCES[".weights.h5"](trained, tmp_path).path
    model = denses(tf_keras, *names, style=style)
    restore(model, path, advised_scope(model, path, strict=False))
    count = 2 * min(len(names), 3)
    assert values_of(model)[:count] == values_of(trained)[:count]

    restore(model, path, {"body": "dense_1", "head": "dense_2"})
    assert values_of(model)[-4:] == values_of(trained)[-4:]


def test_a_file_without_names_restores_where_the_shapes_or_the_scope_leave_one_way(tmp_path):
    trained = denses(tf_keras, "stem", "body", "head", widths=(3, 3, 2))
    path = SOURCES[".weights.h5"](trained, tmp_path).path
    restore(backbone := denses(tf_keras, "stem", "body"), path)
    assert values_of(backbone) == values_of(trained)[:4]

    longer = denses(tf_keras, "stem", "body", "head", "new", widths=(3, 3, 2, 2))
    restore(longer, path, {"": "", "new": None})
    assert values_of(longer)[:6] == values_of(trained)


@pytest.mark.parametrize(("library", "writer"), crossed(LIBRARIES, ["checkpoint", "version"]))
def test_a_model_in_a_module_is_not_shifted_by_a_layer_fewer(library, writer, tmp_path):
    def module_with(*names):
        module = tf.Module()
        module.net = denses(library, *names)
        return module

    path = SOURCES[writer](trained := module_with("dense", "dense_1", "dense_2"), tmp_path).path
    restore(rebuilt := module_with("dense_1", "dense_2", "dense_3"), path)
    assert values_of(rebuilt.net) == values_of(trained.net)
    shorter = module_with("dense_1", "dense_2")
    restore(shorter, path, advised_scope(shorter, path))
    assert values_of(shorter.net) == values_of(trained.net)[:4]


def towers(library, is_shared):
    left = library.layers.Dense(3, name="projection")
    right = left if is_shared else library.layers.Dense(3, name="projection")
    x = library.Input((3,))
    sides = [functional(library, left, name="left"), functional(library, right, name="right")]
    return randomised(library.Model(x, [side(x) for side in sides]))


@pytest.mark.parametrize(("library", "writer"), crossed(LIBRARIES, [".keras", "checkpoint", "version"]))
def test_a_layer_that_only_the_model_shares_must_be_chosen(library, writer, tmp_path):
    path = SOURCES[writer](trained := towers(library, is_shared=False), tmp_path).path
    model = towers(library, is_shared=True)
    with pytest.raises(MismatchError, match=r"left over +right/projection/kernel, tied to left/"):
        restore(model, path)
    for chosen, other in (("left", "right"), ("right", "left")):
        restore(model, path, {"": "", other: None})
        assert values_of(model.get_layer(chosen)) == values_of(trained.get_layer(chosen))

    trained.get_layer("left").set_weights(trained.get_layer("right").get_weights())
    assert not restore(model, SOURCES[writer](trained, tmp_path).path).unused


@pytest.mark.parametrize(("library", "writer"), crossed(LIBRARIES, [".weights.h5", "checkpoint"]))
@pytest.mark.parametrize("names", [(None, None), ("one", "other")])
def test_a_layer_in_two_attributes_is_not_filled_from_two_different_ones(names, library, writer, tmp_path):
    class Twice(library.Model):
        def __init__(self, is_shared):
            super().__init__()
            self.a = library.layers.Dense(3, name=names[0])
            self.b = self.a if is_shared else library.layers.Dense(3, name=names[1])

        def call(self, x):
            return self.b(self.a(x))

    def build(is_shared):
        restart_automatic_names(library)
        (model := Twice(is_shared))(X)
        return randomised(model)

    path = SOURCES[writer](build(is_shared=False), tmp_path).path
    with pytest.raises(MismatchError, match=r"left over .* which is shared|ambiguous .* has no name"):
        restore(build(is_shared=True), path)
