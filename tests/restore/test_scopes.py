import keras
import pytest

import weightsvc
from tests.frameworks.models import assert_weights, classifier, classifier_values, dense_values
from tests.values import counting
from weightsvc import FormatError, MismatchError, restore
from weightsvc._checkpoint.memory import checkpoint_from_values as source_of


@pytest.mark.parametrize("scope", ["base", "base/", {"": "base"}, lambda name: f"base/{name}"])
def test_every_kind_of_scope_can_add_a_prefix(scope):
    model, values = classifier(), classifier_values("base/", start=10_000)
    report = restore(model, source_of(classifier_values() | values), scope)
    assert_weights(model, values)
    assert report.restored["head/bias"] == "base/head/bias"


def test_the_longest_key_wins():
    model, values = classifier(), classifier_values()
    other = dense_values("other", 3, 3, 9000)
    scope = {"encoder/second/bias": "other/bias", "": "", "encoder/second": "encoder/first"}
    restore(model, source_of(values | other), scope)
    swapped = {
        "encoder/second/kernel": values["encoder/first/kernel"],
        "encoder/second/bias": other["other/bias"],
    }
    assert_weights(model, values | swapped)


def test_keys_match_whole_segments_and_the_rest_is_left_alone():
    layers = [keras.layers.Dense(3, name="dense"), keras.layers.Dense(3, name="dense_2")]
    model, values = keras.Sequential([keras.Input((3,)), *layers]), dense_values("old", 3, 3, 0)
    untouched = layers[1].get_weights()
    report = restore(model, source_of(values | dense_values("old_2", 3, 3, 1000)), {"dense": "old"})
    assert_weights(model, [*values.values(), *untouched])
    assert report.skipped == ["dense_2/kernel", "dense_2/bias"]


def test_several_sources_combine():
    model, first, second = classifier(), classifier_values(), classifier_values("tuned/", start=10_000)
    tuned = source_of(second).scope("tuned/head")
    report = restore(model, source_of(first), {"encoder": "encoder", "head": tuned})
    assert_weights(model, [*list(first.values())[:4], *list(second.values())[4:]])
    assert report.unused == ["head/kernel", "head/bias"]
    assert tuned["bias"][...].shape == (2,), "the caller's checkpoint stays open"


def test_with_several_sources_an_error_says_which_was_searched():
    scope = {"": "", "head": weightsvc.save({"kernel": counting(3, 2)}, "heads.npz")}
    with pytest.raises(MismatchError, match=r"head/bias +no 'bias' in heads\.npz"):
        restore(classifier(), source_of(classifier_values()), scope)


def test_a_variable_that_is_skipped_on_purpose_is_not_left_over():
    layer, source = classifier().get_layer("head"), source_of({"w": counting(3, 2), "b": counting(2) + 1})
    report = restore(layer, source, {"kernel": "w"}.get)
    assert_weights(layer, [counting(3, 2), counting(2) * 0])
    assert (report.skipped, report.unused) == (["bias"], ["b"])


def test_a_key_for_one_variable_does_not_make_its_neighbours_left_over():
    values, other = classifier_values(), dense_values("old", 3, 2, 9000) | {"old/gain": counting(2)}
    report = restore(model := classifier(), source_of(values | other), {"": "", "head/bias": "old/bias"})
    assert_weights(model, values | {"head/bias": other["old/bias"]})
    assert report.unused == ["head/bias", "old/kernel", "old/gain"]
    assert list(restore(model, source_of(other), {"head/bias": "old/gain"}).restored) == ["head/bias"]


def test_skipping_one_variable_does_not_hide_another_that_is_left_over():
    source = source_of(classifier_values() | {"head/gain": counting(2)})
    with pytest.raises(MismatchError, match=r"left over .* 'head/gain'") as error:
        restore(classifier(), source, lambda name: None if name == "head/bias" else name)
    assert "head/bias" not in str(error.value)


def towers():
    shared, inputs = keras.layers.Dense(3, name="shared"), keras.Input((3,))
    outputs = [keras.Sequential([shared], name=name)(inputs) for name in ("left", "right")]
    return keras.Model(inputs, outputs)


@pytest.mark.parametrize("scope", [None, {"right": "right"}])
def test_a_shared_layer_is_found_by_any_of_its_names(scope):
    model, values = towers(), dense_values("right/shared", 3, 3, 0)
    restore(model, source_of(values), scope)
    assert_weights(model, values)


def test_equal_copies_of_a_shared_layer_count_as_used():
    model, values = towers(), dense_values("left/shared", 3, 3, 0)
    assert restore(model, values | dense_values("right/shared", 3, 3, 0)).unused == []
    assert_weights(model, values)


def test_a_layer_that_is_shared_only_in_the_model_is_an_error():
    values = dense_values("left/shared", 3, 3, 0) | dense_values("right/shared", 3, 3, 1000)
    with pytest.raises(MismatchError, match=r"left over .* 'right/shared/kernel'"):
        restore(towers(), source_of(values))


@pytest.mark.parametrize("key", ["encodr", "classifier/encoder"])
def test_a_key_that_matches_nothing_is_an_error_even_if_not_strict(key):
    with pytest.raises(MismatchError, match=f"key '{key}' .* Did you mean 'encoder'"):
        restore(classifier(), source_of(classifier_values()), {key: "encoder", "head": "head"}, strict=False)


@pytest.mark.parametrize(
    ("scope", "message"),
    [
        (3, "must be None, a string, a mapping or a callable"),
        (source_of({}), "not a Checkpoint"),
        ({"head": 3}, "maps 'head' to 3"),
        ({"head": "a", "head/": "b"}, "two spellings"),
        ({"head/bias": source_of({})}, "map its layer instead"),
        (lambda name: True, "returned True for 'encoder/first/kernel'"),
    ],
)
def test_a_malformed_scope_is_refused(scope, message):
    with pytest.raises(FormatError, match=message):
        restore(classifier(), source_of(classifier_values()), scope)
