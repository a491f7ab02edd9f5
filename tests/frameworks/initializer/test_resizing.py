"""`resize` and `fill` in every way to make a variable."""

import keras
import numpy as np
import pytest
import sonnet
import tensorflow as tf
import tf_keras

import weightsvc
from tests.frameworks.graphs import initial_value, v1, write_checkpoint
from tests.frameworks.watched import Watched
from tests.values import counting
from weightsvc import Checkpoint, FormatError, MismatchError, Vocabulary, restore_initializer

OLD = counting(4, 2)
VOCABULARY = Vocabulary(["a", "b", "c", "d"], ["d", "x", "a", "c", "y", "z"])
NEW = [-1, -1]
EXPECTED = {
    "overlap": np.array([*OLD, NEW, NEW]),
    VOCABULARY: np.array([OLD[3], NEW, OLD[0], OLD[2], NEW, NEW]),
}


def in_graph(initializer, parts=None):
    with tf.Graph().as_default():
        partitioner = parts and v1.fixed_size_partitioner(parts)
        return initial_value(
            v1.get_variable("table", (6, 2), initializer=initializer, partitioner=partitioner)
        )


def in_layer(library, initializer):
    layer = library.layers.Embedding(6, 2, embeddings_initializer=initializer)
    return layer(np.arange(6))


def in_function(initializer):
    embed = sonnet.Embed(6, 2, initializer=initializer)
    return tf.function(embed, autograph=False)(tf.range(6))


WAYS = {
    "get_variable": in_graph,
    "partitioned": lambda initializer: in_graph(initializer, 4),
    "keras": lambda initializer: in_layer(keras, initializer),
    "tf_keras": lambda initializer: in_layer(tf_keras, initializer),
    "sonnet": in_function,
    "variable": lambda initializer: tf.Variable(lambda: initializer((6, 2), tf.float32)),
    "shards": lambda initializer: np.vstack(
        [initializer((6, 2), tf.float32, partition_shape=(3, 2), partition_offset=(at, 0)) for at in (0, 3)]
    ),
}


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("resizing") / "old", {"table": OLD}, {"table": 3})


@pytest.mark.parametrize("resize", EXPECTED, ids=["overlap", "vocabulary"])
@pytest.mark.parametrize("way", WAYS)
def test_every_way_to_make_a_variable_resizes(way, resize, prefix):
    initializer = restore_initializer(
        prefix, "table", "", resize=resize, fill=keras.initializers.Constant(-1)
    )
    np.testing.assert_array_equal(WAYS[way](initializer), EXPECTED[resize])


@pytest.mark.parametrize("way", ["partitioned", "shards", "keras"])
@pytest.mark.parametrize(
    "fill",
    [
        "ones",
        tf.ones_initializer,
        v1.constant_initializer(1),
        tf_keras.initializers.Constant(1),
        sonnet.initializers.Ones(),
        lambda shape, dtype: tf.ones(shape, dtype),
    ],
)
def test_any_initializer_fills(way, fill):
    value = WAYS[way](restore_initializer({"t": OLD}, "t", "", resize="overlap", fill=fill))
    np.testing.assert_array_equal(value, abs(EXPECTED["overlap"]))


def test_each_shard_reads_only_its_rows():
    watched = Watched({"t": OLD})
    in_graph(restore_initializer(Checkpoint(watched), "t", "", resize=VOCABULARY, fill="zeros"), 3)
    assert sorted(list(rows) for rows, _ in watched.selections) == [[0, 2], [3]]


def test_a_resized_keras_model_clones_and_reloads(tmp_path):
    initializer = restore_initializer(
        {"t": OLD}, "t", "", resize=VOCABULARY, fill=keras.initializers.Constant(-1)
    )
    model = keras.Sequential([keras.Input(()), keras.layers.Embedding(6, 2, initializer)])
    for other in (keras.models.clone_model(model), weightsvc.load_model(weightsvc.save(model, "net"))):
        np.testing.assert_array_equal(other(np.arange(6)), EXPECTED[VOCABULARY])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"resize": "overlap"}, "go together"),
        ({"fill": "zeros"}, "go together"),
        ({"resize": "pad", "fill": "zeros"}, "not 'pad'"),
        ({"resize": "overlap", "fill": "zeroes"}, "not 'zeroes'"),
        ({"resize": "overlap", "fill": 0}, "must be an initializer"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(FormatError, match=message):
        restore_initializer({"t": OLD}, **options)


def test_a_length_that_does_not_fit_is_named():
    with pytest.raises(MismatchError, match="new vocabulary has 6 tokens, but the length of axis 0 is 5"):
        restore_initializer({"t": OLD}, "t", "", resize=VOCABULARY, fill="zeros")((5, 2))
