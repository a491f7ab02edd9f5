"""The initializer compares the vocabularies and bins before a variable with the source's."""

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import weightsvc
from tests.frameworks.keras.styles import subclassed
from tests.frameworks.models import randomised
from weightsvc import MismatchError, Vocabulary, restore_initializer

pytestmark = [
    pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning"),
    pytest.mark.filterwarnings("ignore:.*unbuilt state"),
]
OLD, NEW = ["ash", "oak"], ["oak", "ash"]
WORDS = tf.constant([["ash"], ["oak"]])


def in_functional(library, lookup, reader):
    words = library.Input((1,), dtype="string")
    return library.Model(words, reader(lookup(words)))


def in_sequential(library, lookup, reader):
    return library.Sequential([library.Input((1,), dtype="string"), lookup, reader])


def in_nested(library, lookup, reader):
    body = library.Sequential([library.layers.Identity(), reader], name="body")
    return in_functional(library, library.Sequential([lookup], name="prepare"), body)


def in_subclass(library, lookup, reader):
    model = subclassed(library, lookup, reader)
    model(WORDS)
    return model


def embedded(library, style, tokens, initializer="uniform"):
    lookup = library.layers.StringLookup(vocabulary=tokens, name="lookup")
    return style(library, lookup, library.layers.Embedding(3, 2, initializer, name="table"))


def one_hot(library, style, tokens, initializer="uniform"):
    lookup = library.layers.StringLookup(vocabulary=tokens, output_mode="multi_hot", name="lookup")
    return style(library, lookup, library.layers.Dense(2, None, False, initializer, name="table"))


@pytest.mark.slow
@pytest.mark.parametrize("library", [keras, tf_keras])
@pytest.mark.parametrize("style", [in_functional, in_sequential, in_nested, in_subclass])
@pytest.mark.parametrize("build", [embedded, one_hot])
def test_only_another_vocabulary_is_refused(library, style, build):
    trained = build(library, style, OLD)
    stored = restore_initializer(weightsvc.save(trained, "words").ref)
    np.testing.assert_array_equal(build(library, style, OLD, stored)(WORDS), trained(WORDS))
    with pytest.raises(MismatchError, match="another vocabulary than that of 'lookup'"):
        build(library, style, NEW, stored)


def test_resize_moves_the_rows_and_a_scope_takes_them_as_they_are():
    trained = embedded(keras, in_sequential, OLD)
    source = weightsvc.save(trained, "words").ref
    with pytest.raises(MismatchError, match=r"another vocabulary.*resize=.*`scope`"):
        embedded(keras, in_sequential, NEW, restore_initializer(source))
    moved = restore_initializer(source, resize=Vocabulary(["?", *OLD], ["?", *NEW]), fill="zeros")
    np.testing.assert_array_equal(embedded(keras, in_sequential, NEW, moved)(WORDS), trained(WORDS))
    as_stored = embedded(keras, in_sequential, NEW, restore_initializer(source, scope="table"))
    np.testing.assert_array_equal(as_stored.weights[0], trained.weights[0])


def test_other_bins_bear_only_on_the_layer_that_reads_them():
    def build(boundaries, table="uniform", head="uniform"):
        x = inputs = keras.Input((1,))
        x = keras.layers.Discretization(boundaries, name="bins")(x)
        x = keras.layers.Embedding(3, 2, table, name="table")(keras.ops.reshape(x, (-1,)))
        return keras.Model(inputs, keras.layers.Dense(1, kernel_initializer=head, name="head")(x))

    trained = build([0.0, 1.0])
    stored = restore_initializer(weightsvc.save(trained, "binned").ref)
    with pytest.raises(MismatchError, match="other bin boundaries than those of 'bins'"):
        build([0.0, 2.0], table=stored)
    np.testing.assert_array_equal(build([0.0, 2.0], head=stored).layers[-1].kernel, trained.layers[-1].kernel)


@pytest.mark.slow
def test_a_head_is_refused_before_another_vocabulary_of_labels():
    def build(labels, initializer="uniform"):
        head = keras.layers.Dense(3, kernel_initializer=initializer, name="head")
        best = keras.layers.Lambda(lambda x: tf.argmax(x, -1), output_shape=())
        model = subclassed(keras, head, best, keras.layers.StringLookup(vocabulary=labels, invert=True))
        model(np.ones((1, 2)))
        return model

    stored = restore_initializer(weightsvc.save(build(OLD), "labelled").ref)
    build(OLD, stored)
    with pytest.raises(MismatchError, match="another vocabulary"):
        build(NEW, stored)


@pytest.mark.slow
def test_a_source_that_holds_no_vocabulary_is_a_warning(tmp_path):
    trained = randomised(embedded(tf_keras, in_sequential, OLD))
    trained.save_weights(path := str(tmp_path / "checkpoint"))
    with pytest.warns(UserWarning, match="holds no vocabulary"):
        embedded(tf_keras, in_sequential, OLD, restore_initializer(path))
