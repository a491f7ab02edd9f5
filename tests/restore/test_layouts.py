import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.distribute.sharded_variable import ShardedVariable

import weightsvc
from tests.frameworks.models import assert_weights
from tests.frameworks.watched import Watched
from tests.values import counting
from weightsvc import FormatError, MismatchError
from weightsvc._checkpoint.memory import checkpoint_from_values as source_of

layers = keras.layers


def model_of(shape, *stack):
    return keras.Sequential([keras.Input(shape), *stack])


def test_a_pattern_reorders_and_is_reported():
    model, stored = (
        model_of((3,), layers.Dense(3, name="fc")),
        {"fc/kernel": counting(3, 3), "fc/bias": counting(3)},
    )
    report = weightsvc.restore(model, source_of(stored), layouts={"*/kernel": "o i -> i o"})
    assert_weights(model, [counting(3, 3).T, counting(3)])
    assert report.reordered == {"fc/kernel": "o i -> i o"}
    assert "fc/kernel  (o i -> i o)" in str(report)


@pytest.mark.parametrize(
    ("layouts", "error", "message"),
    [
        ({"fc/kernal": "o i -> i o"}, MismatchError, "matches no variable.*Did you mean 'fc/kernel'"),
        ({"*": "o i h w -> h w i o"}, MismatchError, "does not fit"),
        ({"*": "o i -> o i"}, MismatchError, r"\(3, 2\) after 'o i -> o i', \(2, 3\) in the model"),
        ({"*": "o (c n) -> (n c) o"}, MismatchError, "does not fit"),
        ({"*": "transpose"}, FormatError, "no einops pattern"),
        ("jax", FormatError, "must be 'torch'"),
    ],
)
def test_wrong_layouts(layouts, error, message):
    model = model_of((2,), layers.Dense(3, use_bias=False, name="fc"))
    with pytest.raises(error, match=message):
        weightsvc.restore(model, source_of({"fc/kernel": counting(3, 2)}), layouts=layouts)


def test_a_shard_reads_only_its_slice_through_a_pattern_and_a_cast():
    stored = counting(3, 6, dtype="float64")
    table = ShardedVariable([tf.Variable(tf.zeros((2, 3))), tf.Variable(tf.zeros((4, 3)))])
    reader = Watched({"table": stored})
    last = table.variables[1]
    weightsvc.restore({"table": last}, weightsvc.Checkpoint(reader), layouts={"*": "o i -> i o"}, cast=True)
    assert reader.selections == [(range(3), range(2, 6))]
    np.testing.assert_array_equal(last.numpy(), stored.T[2:].astype("float32"), strict=True)


def test_resizing_reads_only_the_overlap_through_a_pattern():
    reader, variable = Watched({"w": counting(3, 100)}), tf.Variable(tf.zeros((2, 3)))
    options = {"layouts": {"w": "o i -> i o"}, "resize": {"w": "overlap"}}
    weightsvc.restore({"w": variable}, weightsvc.Checkpoint(reader), **options)
    assert reader.selections == [(range(3), range(2))]
    np.testing.assert_array_equal(variable.numpy(), counting(3, 100).T[:2])
