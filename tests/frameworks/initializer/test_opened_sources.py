"""The initializers of one model read one version, a later model the newer, and reads come in batches."""

import time

import keras
import numpy as np
import pytest
import tensorflow as tf

import weightsvc
from tests.frameworks.watched import Watched
from tests.values import counting
from weightsvc import Checkpoint, CorruptionError, MismatchError, NotFoundError, restore_initializer
from weightsvc._checkpoint.memory import checkpoint_from_values as source_of


def values(number):
    return {f"{layer}/kernel": np.full((2, 2), number, np.float32) for layer in "abc"}


@pytest.fixture(params=["embedded", "http"])
def ref(request):
    """The ref of a tag that is at `values(1)`."""
    ref = "moving-base:prod"
    if request.param == "http":
        ref = f"{request.getfixturevalue('server').url}/{ref}"
    weightsvc.save(values(1), ref)
    return ref


def dense(name, source, scope=None):
    return keras.layers.Dense(
        2, use_bias=False, name=name, kernel_initializer=restore_initializer(source, scope=scope)
    )


def variable(name, source):
    return float(tf.Variable(restore_initializer(source, "kernel", name)((2, 2)))[0, 0])


def versions_in(model):
    return [float(weight[0, 0]) for weight in model.weights]


def test_a_functional_model_with_two_towers_and_a_variable_used_twice(ref):
    def build(meanwhile):
        inputs = [keras.Input((2,)), keras.Input((2,))]
        left = dense("a", ref)(inputs[0])
        meanwhile()
        return keras.Model(inputs, dense("twin", ref, "a")(left + dense("b", ref)(inputs[1])))

    first = build(lambda: weightsvc.save(values(2), ref))
    assert (versions_in(first), versions_in(build(lambda: None))) == ([1, 1, 1], [2, 2, 2])


def test_a_model_keeps_its_version_while_later_ones_are_built(ref):
    first = keras.Sequential([keras.Input((2,)), dense("a", ref)])
    weightsvc.save(values(2), ref)
    later = keras.Sequential([keras.Input((2,)), dense("b", ref)])
    first.add(dense("c", ref))
    assert (versions_in(first), versions_in(later)) == ([1, 1], [2])


def test_loose_variables_are_one_model_until_one_is_made_again(ref):
    assert variable("a", ref) == 1
    weightsvc.save(values(2), ref)
    assert [variable(name, ref) for name in "bab"] == [1, 2, 2]


@pytest.fixture
def tag():
    """The ref of a tag in the embedded registry that is at `values(1)`."""
    weightsvc.save(values(1), "base:prod")
    return "base:prod"


def built(layer):
    layer.build((None, 2))
    return layer


def functional(*layers):
    x = inputs = keras.Input((2,))
    for layer in layers:
        x = layer(x)
    return keras.Model(inputs, x)


def test_no_pause_failure_or_other_model_ends_a_series(tag, monkeypatch, tmp_path):
    assert variable("a", tag) == 1
    weightsvc.save(values(2), tag)
    clock = time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: clock() + 86_400)
    with pytest.raises(NotFoundError):
        variable("typo", tag)
    assert versions_in(keras.Sequential([keras.Input((2,)), dense("a", tag)])) == [2]
    monkeypatch.chdir(tmp_path)
    assert variable("b", tag) == 1


def test_a_variable_that_only_the_newer_version_has_is_not_mixed_in(tag):
    assert variable("a", tag) == 1
    weightsvc.save(values(2) | {"new/kernel": values(2)["a/kernel"]}, tag)
    with pytest.raises(MismatchError, match=r"source has changed.*is not in that version.*`filename`"):
        variable("new", tag)
    assert variable("b", tag) == 1
    # The model is built again, as the error says.
    assert [variable(name, tag) for name in ("new", "a")] == [2, 2]


@pytest.mark.slow
def test_a_twin_of_another_name_is_refused_only_if_the_tag_has_moved(tag):
    layers = [built(dense("a", tag)), built(dense("twin", tag, "a"))]
    weightsvc.save(values(2), tag)
    with pytest.raises(MismatchError, match="asks a second time"):
        built(dense("triplet", tag, "a"))
    assert [versions_in(layer) for layer in layers] == [[1], [1]]


def test_a_loose_layer_that_is_made_again_under_another_number_starts_a_new_model(tag):
    first = built(dense(None, tag, "a"))
    weightsvc.save(values(2), tag)
    assert (versions_in(first), versions_in(built(dense(None, tag, "a")))) == ([1], [2])


def test_a_later_functional_model_with_other_layers_sees_the_new_version(tag):
    first = functional(dense("a", tag))
    weightsvc.save(values(2), tag)
    assert (versions_in(first), versions_in(functional(dense("b", tag)))) == ([1], [2])


def test_a_model_continues_with_the_version_of_layers_that_were_built_before_it(tag):
    early = built(dense("a", tag))
    weightsvc.save(values(2), tag)
    assert versions_in(keras.Sequential([keras.Input((2,)), dense("b", tag), early])) == [1, 1]


def test_a_loose_layer_with_layers_in_it_continues_the_series(tag):
    first = built(dense("a", tag))
    weightsvc.save(values(2), tag)
    wrapper = keras.layers.TimeDistributed(dense("inner", tag, "b"))
    wrapper(np.ones((1, 1, 2)))
    assert versions_in(first) + versions_in(wrapper) == [1, 1]


@pytest.mark.slow
def test_a_layer_on_top_of_parts_from_two_versions_is_refused(tag):
    old = functional(dense("a", tag))
    weightsvc.save(values(2), tag)
    new = functional(dense("b", tag))
    with pytest.raises(MismatchError, match=r"two versions, base:[12] and base:[12]"):
        functional(old, new, dense("c", tag))


@pytest.mark.slow
def test_a_later_model_with_other_layers_reads_a_rewritten_file(tmp_path):
    path = tmp_path / "base.npz"
    source_of(values(1)).export(path)
    first = functional(dense("a", path))
    source_of(values(2)).export(path)
    assert (versions_in(first), versions_in(functional(dense("b", path)))) == ([1], [2])


def test_a_rewritten_file_is_read_by_a_later_model_and_never_mixed_in(tmp_path):
    path = tmp_path / "base.npz"
    source_of(values(1)).export(path)
    assert variable("a", path) == 1
    source_of(values(2)).export(path)
    assert variable("a", path) == 2
    source_of(values(3)).export(path)
    with pytest.raises(CorruptionError, match="has changed since it was opened"):
        variable("b", path)
    assert variable("b", path) == 3


def test_many_small_variables_are_read_in_few_batches_in_any_order():
    stored = {f"v{number}": counting(4, start=number) for number in range(1000)}
    for order in (list(stored), sorted(stored)):
        reader = Watched(stored)
        checkpoint = Checkpoint(reader)
        for name in order:
            np.testing.assert_array_equal(restore_initializer(checkpoint, name, "")((4,)), stored[name])
        assert sum(map(len, reader.batches)) == 1000
        assert len(reader.batches) < 100


def test_damage_to_a_variable_that_was_only_read_ahead_does_not_matter():
    checkpoint = Checkpoint(Watched({f"v{number}": counting(4) for number in range(50)}, damaged="v40"))
    for number in range(40):
        assert restore_initializer(checkpoint, f"v{number}", "")((4,))[3] == 3
    with pytest.raises(CorruptionError):
        restore_initializer(checkpoint, "v40", "")((4,))


def test_reading_ahead_wastes_at_most_a_tenth():
    stored = {f"v{number}": counting(100_000, start=number) for number in range(150)}
    reader = Watched(stored)
    checkpoint = Checkpoint(reader)
    for asked, name in enumerate(list(stored)[:100], 1):
        np.testing.assert_array_equal(restore_initializer(checkpoint, name, "")((100_000,)), stored[name])
        assert sum(map(len, reader.batches)) * 400_000 <= 1.1 * asked * 400_000 + 512 * 1024
    assert len(reader.batches) < 70
