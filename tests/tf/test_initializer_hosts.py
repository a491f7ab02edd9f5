"""restore_initializer outside TF1 graphs."""

import json

import keras
import numpy as np
import pytest
import tensorflow as tf

import weightsvc
from tests.tf.graphs import write_checkpoint
from tests.tf.models import assert_weights
from tests.tf.watched import Watched
from tests.values import counting
from weightsvc import Checkpoint, FormatError, restore_initializer
from weightsvc._core.memory import checkpoint_from_values as source_of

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
    (tf.function(layer, autograph=False) if how == "in tf.function" else layer)(inputs)
    assert_weights(layer, [VALUES["dense/kernel"]])


def test_a_tf_variable_made_in_a_traced_function():
    initializer, made = restore_initializer(source_of(VALUES), "kernel", "dense"), []

    @tf.function
    def read():
        if not made:
            made.append(tf.Variable(lambda: initializer((200, 100), tf.float32)))
        return made[0].read_value()

    np.testing.assert_array_equal(read().numpy(), VALUES["dense/kernel"])


@pytest.mark.parametrize(
    ("var_name", "scope", "unknown"),
    [("kernel", None, "scope"), ("kernel", lambda scope: scope, "scope"), (None, "dense", "name")],
)
def test_another_host_is_never_guessed_at(var_name, scope, unknown):
    with (
        v1.variable_scope("dense"),
        pytest.raises(FormatError, match=f"cannot tell the {unknown} .* as strings"),
    ):
        dense(source_of(VALUES), var_name, scope).build((None, 200))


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


@pytest.mark.parametrize("arguments", [("base:1", "kernel", str.upper), (source_of(VALUES), "kernel", "")])
def test_what_a_config_cannot_hold_is_refused(arguments):
    with pytest.raises(FormatError, match="cannot be stored in a Keras config"):
        restore_initializer(*arguments).get_config()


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
