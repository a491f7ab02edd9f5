import keras
import numpy as np
import pytest
import tensorflow as tf

import weightsvc
from tests.frameworks.models import assert_weights, classifier, classifier_values, dense_values
from tests.frameworks.watched import Watched
from tests.values import counting
from weightsvc import CorruptionError, FormatError, MismatchError, restore
from weightsvc._checkpoint.checkpoint import Checkpoint
from weightsvc._checkpoint.memory import checkpoint_from_values as source_of


def layer_with(**dtypes_and_shapes):
    layer = keras.Layer()
    for name, (dtype, shape) in dtypes_and_shapes.items():
        layer.add_weight(name=name, shape=shape, dtype=dtype, initializer="zeros")
    return layer


def test_variables_are_found_by_name_and_not_by_order():
    model, values = classifier(), classifier_values()
    report = restore(model, source_of(dict(reversed(values.items()))))
    assert_weights(model, values)
    assert report.restored == {name: name for name in values}
    assert (report.missing, report.mismatched, report.skipped, report.unused) == ([], {}, [], [])


@pytest.mark.parametrize("remote", [False, True])
def test_a_saved_model_restores_from_a_registry(remote, server):
    target = f"{server.url}/restore-round-trip" if remote else "restore-round-trip"
    trained, fresh = classifier(), classifier()
    weightsvc.save(trained, f"{target}:prod")
    restore(fresh, f"{target}:prod")
    assert_weights(fresh, trained.get_weights())


def test_only_what_is_needed_is_read_in_one_batch():
    reader = Watched(classifier_values())
    restore(classifier(), Checkpoint(reader), {"encoder/first": "encoder/first", "head": "head"})
    assert reader.batches == [["encoder/first/kernel", "encoder/first/bias", "head/kernel", "head/bias"]]


def test_a_dry_run_reports_the_same_but_reads_and_assigns_nothing():
    model, reader = classifier(), Watched(classifier_values())
    before, source = model.get_weights(), Checkpoint(reader)
    planned = restore(model, source, dry_run=True)
    assert reader.batches == []
    assert_weights(model, before)
    assert planned == restore(model, source)


def test_a_failed_read_changes_nothing():
    model = classifier()
    before = model.get_weights()
    with pytest.raises(CorruptionError):
        restore(model, Checkpoint(Watched(classifier_values(), damaged="head/bias")))
    assert_weights(model, before)


def test_one_error_lists_every_fault_and_changes_nothing():
    values = classifier_values()
    values["encoder/first/kernal"] = values.pop("encoder/first/kernel")
    values["head/kernel"] = values["head/kernel"].T
    values["head/bias"] = values["head/bias"].astype("float64")
    model = classifier(use_bias=False)
    before = model.get_weights()
    with pytest.raises(MismatchError) as error:
        restore(model, source_of(values))
    for fault in (
        r"missing +encoder/first/kernel +no 'encoder/first/kernel'; did you mean 'encoder/first/kernal'",
        r"mismatched +head/kernel .* shape \(2, 3\) in the source, \(3, 2\) in the model",
        r"mismatched +head/bias .* dtype float64 in the source, float32 in the model \(cast=True",
        r"left over +encoder/second .* 'encoder/second/bias'",
        r"strict=False to restore the 2 that fit",
    ):
        error.match(fault)
    assert_weights(model, before)


def test_without_strictness_a_head_can_be_swapped():
    model, values = classifier(classes=5), classifier_values()
    del values["head/bias"]
    head = model.get_layer("head").get_weights()
    report = restore(model, source_of({**values, "step": 7}), strict=False)
    assert_weights(model, [*list(values.values())[:4], *head])
    assert str(report).splitlines() == [
        "status      model                  source",
        "restored    encoder/first/kernel   encoder/first/kernel",
        "restored    encoder/first/bias     encoder/first/bias",
        "restored    encoder/second/kernel  encoder/second/kernel",
        "restored    encoder/second/bias    encoder/second/bias",
        "missing     head/bias",
        "mismatched  head/kernel            shape (3, 2) in the source, (3, 5) in the model",
        "unused                             step",
        "4 restored, 1 missing, 1 mismatched, 0 skipped, 1 unused",
    ]


@pytest.mark.parametrize("strict", [True, False])
@pytest.mark.parametrize(
    ("scope", "message"),
    [(None, "no variable matches"), (lambda name: None, "leaves out all of its 6"), ({}, "leaves out all")],
)
def test_matching_nothing_is_always_an_error(scope, message, strict):
    with pytest.raises(MismatchError, match=message):
        restore(classifier(), source_of(classifier_values("base/")), scope, strict=strict)


@pytest.mark.parametrize(
    ("value", "heading", "advice"),
    [
        (counting(2, dtype="float64"), "the dtypes differ", "Pass cast=True"),
        (np.array([b"a", b"b"], object), "the dtypes differ", "the source's dtypes"),
        (counting(3, dtype="float64"), "the two do not fit", "`scope`"),
    ],
)
def test_the_heading_says_what_differs_when_every_name_was_found(value, heading, advice):
    with pytest.raises(MismatchError, match=f"(?s): {heading}.*Nothing was changed.*{advice}"):
        restore(layer_with(w=("float32", (2,))), source_of({"w": value}))


def test_a_bias_that_the_model_lacks_is_an_error_unless_not_strict():
    model, source = classifier(use_bias=False), source_of(classifier_values())
    with pytest.raises(MismatchError, match=r"left over .* 'encoder/second/bias'"):
        restore(model, source)
    assert restore(model, source, strict=False).unused == ["encoder/second/bias"]


def test_optimizer_slots_and_other_layers_are_merely_unused():
    extra = {"head/kernel/Adam": counting(3, 2), "global_step": 7, **dense_values("aux", 3, 2, 0)}
    assert restore(classifier(), source_of(classifier_values() | extra)).unused == list(extra)


def test_one_stored_variable_fills_many_that_then_change_independently():
    layer, value = layer_with(a=("float32", (200, 200)), b=("float32", (200, 200))), counting(200, 200)
    restore(layer, source_of({"w": value}), lambda name: "w")
    layer.weights[0].value.assign_add(value)
    layer.weights[1].value.scatter_nd_add([[0]], value[:1])
    assert_weights(layer, [2 * value, np.concatenate([2 * value[:1], value[1:]])])


@pytest.mark.parametrize(
    ("stored", "wanted"),
    [("float64", "float32"), ("bfloat16", "float16"), ("float32", "bfloat16"), ("float32", "int8")],
)
def test_cast_converts(stored, wanted):
    layer = layer_with(w=(wanted, (2, 3)))
    restore(layer, source_of({"w": counting(2, 3, start=-2, dtype=stored)}), cast=True)
    assert_weights(layer, [counting(2, 3, start=-2, dtype=wanted)])


@pytest.mark.parametrize(
    ("value", "wanted"),
    [
        (np.float32(1e6), "float16"),
        (np.float32(0.5), "int32"),
        (np.float32("nan"), "int32"),
        (np.int64(2**40), "int32"),
        (np.int8(-1), "uint8"),
        (np.int8(2), "bool"),
        (np.complex64(1j), "float32"),
        (b"1", "float32"),
    ],
)
def test_cast_never_spoils_a_value(value, wanted):
    layer = layer_with(fine=("float32", ()), w=(wanted, ()))
    with pytest.raises(MismatchError, match=f"'w' .* {wanted}"):
        restore(layer, source_of({"fine": 1.0, "w": value}), cast=True)
    assert layer.weights[0].numpy() == 0


def batch_norm(**options):
    model = keras.Sequential([keras.Input((2,)), keras.layers.BatchNormalization(name="norm", **options)])
    model.trainable = False
    return model


def test_numbered_weights_are_resolved_against_the_live_layer():
    model, values = batch_norm(center=False), {f"norm/{n}": counting(2, start=10 * n) for n in range(3)}
    report = restore(model, source_of(values))
    assert list(report.restored) == ["norm/gamma", "norm/moving_mean", "norm/moving_variance"]
    assert_weights(model, values)


def test_numbered_weights_are_not_used_when_they_may_have_shifted():
    values = {f"norm/{n}": counting(2, start=10 * n) for n in range(3)}
    with pytest.raises(MismatchError, match="no variable matches"):
        restore(batch_norm(), source_of(values), strict=False)


def test_numbered_weights_follow_the_order_in_which_the_layer_writes():
    class Backwards(keras.layers.Dense):
        def save_own_variables(self, store):
            store["0"], store["1"] = self.bias, self.kernel

    layer = Backwards(2)
    layer.build((None, 3))
    restore(layer, source_of({"0": counting(2), "1": counting(3, 2)}))
    assert_weights(layer, [counting(3, 2), counting(2)])


def test_normalization_computes_with_the_restored_statistics():
    layer = keras.layers.Normalization()
    layer.build((None, 2))
    count = np.zeros((), layer.count.dtype)
    restore(layer, source_of({"mean": np.float32([1, 2]), "variance": np.float32([4, 16]), "count": count}))
    np.testing.assert_allclose(layer(np.float32([[3, 14]])).numpy(), [[1, 3]])


class TwoHeads(keras.Model):
    def __init__(self):
        super().__init__()
        self.used = keras.layers.Dense(2, name="used")
        self.spare = keras.layers.Dense(2, name="spare")

    def build(self, input_shape):
        self.used.build(input_shape)

    def call(self, inputs):
        return self.used(inputs)


def test_an_unbuilt_model_is_an_error():
    with pytest.raises(MismatchError, match=r"TwoHeads .* is not built"):
        restore(TwoHeads(), source_of(dense_values("used", 3, 2, 0)), strict=False)


def test_an_unbuilt_layer_is_an_error_only_if_the_source_may_have_values_for_it():
    model, used = TwoHeads(), dense_values("used", 3, 2, 0)
    model(counting(1, 3))
    both = source_of(used | dense_values("spare", 3, 2, 100))
    for scope in (None, lambda name: name):
        with pytest.raises(MismatchError, match=r"not built +spare"):
            restore(model, both, scope)
    assert restore(model, both, strict=False).missing == ["spare"]
    assert restore(model, both, {"used": "used"}).missing == []
    assert restore(model, source_of(used)).missing == []


def test_restoring_inside_a_traced_function_is_refused():
    model, source = classifier(), source_of(classifier_values())
    with pytest.raises(FormatError, match=r"outside tf\.function"):
        tf.function(lambda: restore(model, source), autograph=False)()


def test_swapped_arguments_are_explained():
    with pytest.raises(FormatError, match=r"type str: `restore` takes a Keras model or layer, .* and then"):
        restore("base:prod", classifier())
