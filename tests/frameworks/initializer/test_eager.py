"""restore_initializer outside TensorFlow 1 graphs: in tf.Variable, tf.Module and Sonnet, and in configs."""

import functools
import json

import keras
import numpy as np
import pytest
import sonnet
import tensorflow as tf

import weightsvc
from tests.frameworks.graphs import write_checkpoint
from tests.frameworks.models import assert_weights
from tests.frameworks.watched import Watched
from tests.values import counting
from weightsvc import Checkpoint, FormatError, restore_initializer
from weightsvc._checkpoint.memory import checkpoint_from_values as source_of

v1 = tf.compat.v1

VALUES = {"kernel": counting(200, 100), "dense/kernel": counting(200, 100, start=50_000)}


def dense(*arguments):
    return keras.layers.Dense(
        100, use_bias=False, name="dense", kernel_initializer=restore_initializer(*arguments)
    )


def test_get_variable_reads_at_once_when_eager(tmp_path):
    initializer = restore_initializer(write_checkpoint(tmp_path / "model", VALUES))
    with v1.variable_scope("dense", partitioner=v1.fixed_size_partitioner(3, axis=1)):
        variable = v1.get_variable("kernel", (200, 100), initializer=initializer)
    np.testing.assert_array_equal(np.hstack([shard.numpy() for shard in variable]), VALUES["dense/kernel"])


@pytest.mark.parametrize("how", ["eagerly", "symbolically", "in tf.function"])
def test_keras_works_with_a_name_and_a_scope(how):
    layer = dense(source_of(VALUES), "kernel", "dense")
    inputs = keras.Input((200,)) if how == "symbolically" else tf.ones((1, 200))
    call = tf.function(layer, autograph=False) if how == "in tf.function" else layer
    call(inputs)
    assert_weights(layer, [VALUES["dense/kernel"]])


def test_a_tf_variable_made_in_a_traced_function():
    initializer, made = restore_initializer(source_of(VALUES), "kernel", "dense"), []

    @tf.function
    def read():
        if not made:
            made.append(tf.Variable(lambda: initializer((200, 100), tf.float32)))
        return made[0].read_value()

    np.testing.assert_array_equal(read().numpy(), VALUES["dense/kernel"])


def test_a_partition_given_by_shape_and_offset_is_all_that_is_read():
    reader = Watched(VALUES)
    initializer = restore_initializer(Checkpoint(reader), "kernel", "")
    value = initializer((200, 100), tf.float32, partition_shape=(50, 100), partition_offset=(120, 0))
    np.testing.assert_array_equal(value.numpy(), VALUES["kernel"][120:170])
    assert reader.selections == [(range(120, 170), range(100))]
    with pytest.raises(FormatError, match=r"\(160, 0\) of shape \(50, 100\) does not lie in \(200, 100\)"):
        initializer((200, 100), tf.float32, partition_shape=(50, 100), partition_offset=(160, 0))


def test_it_survives_a_keras_config(tmp_path):
    write_checkpoint(tmp_path / "model", VALUES)
    config = json.loads(json.dumps(dense(tmp_path / "model", "kernel", "dense").get_config()))
    assert config["kernel_initializer"]["registered_name"] == "weightsvc>RestoreInitializer"
    layer = keras.layers.Dense.from_config(config)
    layer.build((None, 200))
    assert_weights(layer, [VALUES["dense/kernel"]])


def test_a_config_names_an_opened_version_by_its_digest():
    with weightsvc.save(VALUES, "configured") as version:
        config = restore_initializer(version, "kernel", "").get_config()
    assert config == {"filename": f"configured@{version.digest}", "var_name": "kernel", "scope": ""}


@pytest.mark.parametrize(
    "arguments", [("base:1", "kernel", str.lower), (source_of(VALUES), "kernel", "dense")]
)
def test_what_a_config_cannot_hold_is_copied_while_it_lives_and_then_refused(arguments):
    weightsvc.save(VALUES, "base")
    initializer = restore_initializer(*arguments)
    config = json.loads(json.dumps(keras.initializers.serialize(initializer)))
    layer = keras.layers.Dense(100, use_bias=False, name="dense", kernel_initializer=config)
    layer.build((None, 200))
    assert_weights(layer, [VALUES["dense/kernel"]])
    config["config"]["handle"] = "of another process"
    with pytest.raises(FormatError, match="could not record its source"):
        keras.initializers.get(config)((200, 100))


def test_a_config_holds_no_token(server, monkeypatch):
    monkeypatch.setenv("WEIGHTSVC_REGISTRY", server.url)
    monkeypatch.setenv("WEIGHTSVC_TOKEN", "s3cret")
    for source in (weightsvc.save(VALUES, "no-token"), "no-token:1", "s3://key:s3cret@bucket/model"):
        assert "s3cret" not in json.dumps(restore_initializer(source).get_config())


def test_tf_variables_find_their_own_names():
    initializer = functools.partial(restore_initializer(source_of(VALUES)), (200, 100))
    np.testing.assert_array_equal(tf.Variable(initializer, name="kernel"), VALUES["kernel"])
    with tf.name_scope("dense"):
        np.testing.assert_array_equal(tf.Variable(initializer, name="kernel"), VALUES["dense/kernel"])
        for nameless in (lambda: tf.Variable(initializer), initializer):
            with pytest.raises(FormatError, match=r"cannot tell the name.*Pass `var_name`"):
                nameless()


class Block(tf.Module):
    def __init__(self, initializer, name):
        super().__init__(name=name)
        self.initializer, self.weight = initializer, None

    @tf.Module.with_name_scope
    def __call__(self):
        if self.weight is None:
            self.weight = tf.Variable(lambda: self.initializer((2, 3), tf.float32), name="w")
        return self.weight + 0


class Pair(tf.Module):
    def __init__(self, initializer):
        super().__init__(name="pair")
        with self.name_scope:
            self.blocks = [Block(initializer, "left"), Block(initializer, "right")]

    def __call__(self):
        return [block() for block in self.blocks]


@pytest.mark.parametrize("wrap", [lambda module: module, tf.function])
@pytest.mark.parametrize("saved_by", ["save", "tf.train.Checkpoint", "hand"])
def test_nested_modules_find_their_own_names(wrap, saved_by, tmp_path):
    trained = Pair(tf.random_normal_initializer())
    expected = trained()
    source = {
        "save": lambda: weightsvc.save(trained, "pair").ref,
        "tf.train.Checkpoint": lambda: tf.train.Checkpoint(model=trained).write(tmp_path / "model"),
        "hand": lambda: source_of({"left/w": expected[0], "right/w": expected[1]}),
    }[saved_by]()
    np.testing.assert_array_equal(wrap(Pair(restore_initializer(source)))(), expected)


@pytest.mark.parametrize("scope", [None, lambda scope: scope.replace("student", "teacher")])
def test_sonnet_finds_its_scope_but_needs_the_name(scope):
    inputs = tf.ones((1, 3))
    teacher = sonnet.nets.MLP([3, 3], name="teacher", b_init=sonnet.initializers.RandomNormal())
    expected = teacher(inputs)
    weightsvc.save(teacher, "mlp")
    initializers = {f"{name}_init": restore_initializer("mlp:1", name, scope) for name in "wb"}
    student = sonnet.nets.MLP([3, 3], name="student" if scope else "teacher", **initializers)
    np.testing.assert_array_equal(student(inputs), expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((None,), "`filename` must be"),
        ((tf.constant(1),), "`filename` must be"),
        (("http://me:secret@127.0.0.1/base:1",), "cannot hold a user name or password"),
        (("base:1", ""), "`var_name` must be"),
        (("base:1", "w", {"a": "b"}), "`scope` must be"),
    ],
)
def test_malformed_arguments_are_refused_at_once(arguments, message):
    with pytest.raises(FormatError, match=message):
        restore_initializer(*arguments)
