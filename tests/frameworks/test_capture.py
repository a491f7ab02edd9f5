import keras
import numpy as np
import pytest

import weightsvc
from tests.frameworks.models import classifier, classifier_values
from tests.values import assert_same, counting
from weightsvc import FormatError, MismatchError
from weightsvc._frameworks.capture import capture


class Holder(keras.Layer):
    def __init__(self, *layers, **options):
        super().__init__(**options)
        self.held = list(layers)


def built_dense(name):
    layer = keras.layers.Dense(2, name=name)
    layer.build((None, 2))
    return layer


def test_names_are_the_chain_of_layer_names_without_the_root():
    model, values = classifier(), classifier_values()
    model.set_weights(list(values.values()))
    saved = capture(model).read()
    assert list(saved) == list(values)
    np.testing.assert_equal(saved, values)
    assert list(capture(model.get_layer("head"))) == ["kernel", "bias"]


def test_names_do_not_depend_on_where_a_layer_was_first_built():
    head = classifier().get_layer("head")
    assert list(capture(Holder(Holder(head, name="outer")))) == ["outer/head/kernel", "outer/head/bias"]


def test_unnamed_weights_go_by_a_position_that_freezing_does_not_shift():
    layer = Holder()
    layer.add_weight(shape=(1,), trainable=False)
    layer.add_weight(shape=(2,), name="gain")
    layer.add_weight(shape=(3,))
    layer.weights[0].trainable = False
    shapes = {name: variable.shape for name, variable in capture(layer).items()}
    assert shapes == {"gain": (2,), "1": (3,), "2": (1,)}


def test_a_shared_layer_is_saved_once():
    shared = built_dense("shared")
    model = Holder(Holder(shared, name="left"), Holder(shared, name="right"))
    assert list(capture(model)) == ["left/shared/kernel", "left/shared/bias"]


def test_two_variables_with_one_name_are_refused():
    with pytest.raises(MismatchError, match="several variables are called 'twin/kernel', 'twin/bias'"):
        capture(Holder(built_dense("twin"), built_dense("twin")))


def test_random_seeds_and_metrics_are_not_weights():
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dropout(0.5), keras.layers.Dense(1, name="d")])
    model.compile("adam", "mse")
    assert list(capture(model)) == ["d/kernel", "d/bias"]


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "int32"])
def test_later_updates_do_not_reach_what_was_captured(dtype):
    layer, value = Holder(), counting(8, 4, dtype=dtype)
    weight = layer.add_weight(shape=value.shape, dtype=dtype, name="w")
    weight.assign(value)
    saved = capture(layer)
    weight.value.assign_add(value)
    weight.value.scatter_nd_update([[0]], value[-1:])
    np.testing.assert_array_equal(saved["w"][...], value, strict=True)


@pytest.mark.parametrize(
    "make",
    [
        lambda: keras.layers.Dense(2),
        lambda: keras.Sequential([keras.layers.Dense(2)]),
        lambda: Holder(built_dense("ready"), keras.layers.Dense(2)),
    ],
)
def test_an_unbuilt_model_is_refused(make):
    with pytest.raises(MismatchError, match=r"is not built\. Call it once"):
        capture(make())


def test_other_objects_are_told_what_save_takes():
    with pytest.raises(FormatError, match=r"type str: `save` takes a Keras model or layer, a tf.Module"):
        capture("model.h5")


def test_nested_mappings_and_their_lists_are_scopes():
    one = np.ones(2)
    nested = {"a": {"b": one, 0: one, "none": None, "numbers": [1, 2]}, "layers": [{"w": one}, one]}
    assert list(capture(nested)) == ["a/b", "a/0", "a/numbers", "layers/0/w", "layers/1"]
    with pytest.raises(FormatError, match="two paths of keys"):
        capture({"a/b": one, "a": {"b": one}})


@pytest.mark.parametrize("neighbours", [{}, {"step": 3}, {"params": {"w": np.ones(2)}}])
def test_a_list_of_arrays_is_a_subtree_and_one_of_numbers_an_array_beside_anything(neighbours):
    nest = {
        "arrays": [counting(2), counting(2, start=5)],
        "deep": ([counting(1)], [counting(3), None, 7]),
        "numbers": [[1, 2], [3, 4]],
        "scalars": [np.float32(1), np.float32(2)],
        "nothing": None,
        "empty": (),
    }
    shapes = {name: variable.shape for name, variable in capture(nest | neighbours).items()}
    assert list(shapes.items())[:7] == [
        *[("arrays/0", (2,)), ("arrays/1", (2,))],
        *[("deep/0/0", (1,)), ("deep/1/0", (3,)), ("deep/1/2", ())],
        *[("numbers", (2, 2)), ("scalars", (2,))],
    ]
    assert len(shapes) == 7 + len(neighbours)


def test_a_list_of_arrays_needs_no_mapping_around_it():
    np.testing.assert_equal(
        capture([counting(2), {"w": counting(3)}]).read(), {"0": counting(2), "1/w": counting(3)}
    )


@pytest.mark.parametrize("nest", [{"w": None}, {"state": ((), {})}])
def test_a_nest_that_holds_nothing_is_refused(nest):
    with pytest.raises(FormatError, match="There are no arrays"):
        capture(nest)


def test_a_list_that_holds_itself_is_refused():
    cycle = []
    cycle.append(cycle)
    with pytest.raises(weightsvc.LimitError, match="nests its values"):
        capture({"w": cycle})


def test_every_call_that_takes_a_source_reads_a_nest_as_save_stores_it():
    nest = {"head": {"kernel": keras.Variable(counting(2, 2)), "bias": counting(2)}, "ema": [counting(3)]}
    saved = weightsvc.save(nest, "net")
    np.testing.assert_equal(weightsvc.open(nest).read(), saved.read())
    assert not weightsvc.diff(nest, saved).changed
    assert list(weightsvc.diff(saved, nest | {"ema": [-counting(3)]}).changed) == ["ema/0"]
    assert_same(weightsvc.Recipe([{"to": "w", "from": "ema/0"}]).apply(nest)["w"][...], counting(3))
    assert_same(weightsvc.restore_initializer(nest, "0", "ema")((3,)).numpy(), counting(3))
    head = built_dense("head")
    weightsvc.restore(head, nest, "head")
    assert_same(head.kernel.numpy(), counting(2, 2))
