"""restore and save beyond Keras 3."""

import ast

import keras
import numpy as np
import pytest
import sonnet
import tensorflow as tf
import tf_keras
from tensorflow.python.distribute.sharded_variable import ShardedVariable

import weightsvc
from tests.formats.test_keras_files import zoo
from tests.frameworks.models import assert_weights, randomised
from tests.frameworks.watched import Watched
from tests.values import assert_same, counting
from weightsvc import Checkpoint, FormatError, MismatchError
from weightsvc._checkpoint.memory import checkpoint_from_values as source_of


def sharded(value, *cuts):
    return ShardedVariable([tf.Variable(rows) for rows in np.split(value, cuts)], name="table")


@pytest.mark.slow
def test_tf_keras_has_the_names_of_keras_3_and_of_its_own_files(tmp_path):
    trained = zoo(tf_keras)
    trained.compile("adam", "mse", metrics=["mae"])
    trained.train_on_batch(np.ones((1, 4)), np.ones((1, 4, 4)))
    trained.save_weights(str(tmp_path / "model.h5"))
    assert set(weightsvc.save(trained, "net")) == set(weightsvc.open(tmp_path / "model.h5"))
    for source in ("net:1", tmp_path / "model.h5"):
        weightsvc.restore(fresh := zoo(tf_keras), source)
        assert_weights(fresh, trained.get_weights())


def test_a_module_has_the_names_of_tf_train_checkpoint(tmp_path):
    def build():
        root = tf.Module()
        root.net = sonnet.Sequential([sonnet.Linear(2), sonnet.Linear(2)])
        root.net(tf.ones((1, 2)))
        root.by_key = {"scale": tf.Variable(tf.random.normal([3])), "itself": root}
        root.shortcut = root.by_key["scale"]
        root.layer = randomised(keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)]).layers[0])
        return root, lambda: [
            *(v.numpy() for v in root.net.variables),
            root.shortcut.numpy(),
            *root.layer.get_weights(),
        ]

    trained, expected = build()
    path = tf.train.Checkpoint(model=trained).write(tmp_path / "model")
    assert set(weightsvc.save(trained, "net")) == set(weightsvc.open(path).scope("model"))
    for source, scope in (("net:1", None), (path, "model")):
        fresh, seen = build()
        weightsvc.restore(fresh, source, scope)
        for ours, theirs in zip(seen(), expected(), strict=True):
            assert_same(ours, theirs)


def test_lists_and_mappings():
    source = source_of({"a/w": counting(2), "b": counting(2, start=5)})
    first, second = tf.Variable([9.0, 9.0], name="a/w"), keras.Variable([9.0, 9.0], name="b")
    assert weightsvc.restore([first, second], source).restored == {"a/w": "a/w", "b": "b"}
    assert (first[1], second[1]) == (1, 6)
    weightsvc.restore({"b": first}, source)
    assert first[1] == 6
    saved = weightsvc.save({"live": first, "plain": counting(3)}, "net")
    assert (saved["live"][1], saved["plain"][2]) == (6, 2)
    with pytest.raises(MismatchError, match="several variables are called 'Variable'"):
        weightsvc.restore([tf.Variable(1.0), tf.Variable(1.0)], source)
    with pytest.raises(FormatError, match="'b' is of type ndarray"):
        weightsvc.restore({"b": counting(2)}, source)


@pytest.mark.parametrize(
    "hold",
    [lambda v: [v], lambda v: v.variables, lambda v: {"table": v}, lambda v: tf.train.Checkpoint(table=v)],
)
def test_shards_are_saved_as_parts_and_each_reads_its_own_slice(hold):
    table = counting(10, 3)
    saved = weightsvc.save(hold(three := sharded(table, 2, 7)), "net")
    assert saved["table"].parts == [((0, 0), (2, 3)), ((2, 0), (5, 3)), ((7, 0), (3, 3))]
    reader, two = Watched({"table": saved["table"]}), sharded(0 * table, 4)
    weightsvc.restore(hold(two), Checkpoint(reader))
    assert_same(tf.convert_to_tensor(two).numpy(), table)
    assert reader.selections == [(range(4), range(3)), (range(4, 10), range(3))]
    with pytest.raises(MismatchError, match=r"only some of its shards: no part covers \[7:10, 0:3\]"):
        weightsvc.save(three.variables[:2], "net")


@pytest.mark.parametrize("scope", [None, "base"])
def test_the_error_shows_the_mapping_that_fits_other_numbers(scope):
    def build(*names):
        return randomised(
            keras.Sequential([keras.Input((2,)), *(keras.layers.Dense(2, name=name) for name in names)])
        )

    trained, fresh = (
        build("dense", "dense_1", "dense_2", "head"),
        build("dense_2", "dense_9", "dense_10", "head"),
    )
    source = source_of({f"{scope}/{k}" if scope else k: v for k, v in weightsvc.save(trained, "net").items()})
    with pytest.raises(MismatchError, match="they fit with scope=") as raised:
        weightsvc.restore(fresh, source, scope)
    weightsvc.restore(fresh, source, ast.literal_eval(str(raised.value).rpartition("scope=")[2]))
    assert_weights(fresh, trained.get_weights())
