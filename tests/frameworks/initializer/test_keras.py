"""restore_initializer in Keras 3 and tf-keras: finding its own name, and surviving a save."""

import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import weightsvc
from tests.frameworks.crossed import crossed
from tests.frameworks.keras.styles import STYLES, functional, sequential, subclassed
from tests.frameworks.models import assert_weights, dense_values, randomised
from weightsvc import MismatchError, NotFoundError, restore_initializer
from weightsvc._checkpoint.memory import checkpoint_from_values as source_of

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")
X = np.ones((1, 3), np.float32)


@pytest.fixture(params=[keras, tf_keras], ids=["keras", "tf_keras"])
def library(request):
    return request.param


def dense(library, name, source, **options):
    initializer = restore_initializer(source, **options) if source else "ones"
    return library.layers.Dense(3, name=name, kernel_initializer=initializer, bias_initializer=initializer)


@pytest.mark.parametrize(
    ("mode", "outer", "inner"),
    crossed(["keras", "keras traced", "tf_keras", "tf_keras traced"], STYLES, STYLES),
)
def test_every_style_of_model_nested_in_every_other(mode, outer, inner):
    library = tf_keras if mode.startswith("tf_keras") else keras

    def build(source):
        encoder = inner(
            library, dense(library, "first", source), dense(library, "second", source), name="encoder"
        )
        model = outer(library, encoder, dense(library, "head", source))
        call = tf.function(model) if mode.endswith("traced") else model
        call(tf.constant(X))
        return model

    trained = randomised(build(None))
    weightsvc.save(trained, "base:prod")
    assert_weights(build("base:prod"), trained.get_weights())


def test_layers_that_copy_their_initializers(library):
    def build(initializer):
        options = {"kernel_initializer": initializer, "bias_initializer": initializer}
        inputs = library.Input((2, 4))
        x = library.layers.MultiHeadAttention(2, 2, name="attention", **options)(inputs, inputs)
        gru = library.layers.GRU(2, name="gru", recurrent_initializer=initializer, **options)
        return library.Model(inputs, library.layers.Bidirectional(gru, name="both")(x))

    trained = randomised(build("ones"))
    assert_weights(
        build(restore_initializer(weightsvc.save(trained, "base").scope(""))), trained.get_weights()
    )


def test_a_scope_may_be_a_table_or_a_string(library):
    values = {**dense_values("old/a", 3, 3, 0), **dense_values("old/b", 3, 3, 1000)}
    layers = (
        dense(library, "a", source_of(values), scope={"a": "old/a"}.__getitem__),
        dense(library, "other", source_of(values), scope="old/b"),
    )
    assert_weights(sequential(library, *layers), values)


@pytest.mark.parametrize(
    ("style", "scopes"),
    [
        (functional, ["encoder/dense", "decoder/dense"]),
        (functional, ["dense", "encoder/dense"]),
        (subclassed, ["dense", "net/dense"]),
    ],
)
def test_an_ambiguous_name_is_an_error(library, style, scopes):
    source = source_of({**dense_values(scopes[0], 3, 3, 0), **dense_values(scopes[1], 3, 3, 1000)})
    with pytest.raises(MismatchError, match="is ambiguous") as raised:
        style(library, dense(library, "dense", source))(X)
    assert all(f"'{scope}/kernel'" in str(raised.value) for scope in scopes)


def test_an_absent_name_is_refused_with_a_suggestion(library):
    with pytest.raises(NotFoundError, match="Did you mean 'dense/kernel'"):
        functional(library, dense(library, "dense_7", source_of(dense_values("dense", 3, 3, 0))))


@pytest.mark.filterwarnings("ignore:.*unbuilt state")
def test_a_failure_does_not_spoil_the_models_that_are_built_after_it():
    values = dense_values("dense", 3, 3, 0)
    source = source_of(values)
    with pytest.raises(NotFoundError, match="typo/kernel"):
        subclassed(keras, dense(keras, "first", None), dense(keras, "typo", source))(keras.Input((3,)))
    model = subclassed(keras, dense(keras, "dense", source))
    model(keras.Input((3,)))
    assert_weights(model, values)


def test_an_lstms_bias_is_refused_if_it_is_asked_for_in_pieces(library):
    source = source_of({"lstm/lstm_cell/bias": np.zeros(8, np.float32)})
    with pytest.raises(MismatchError, match=r"piece of shape \(2,\).*unit_forget_bias=False"):
        library.layers.LSTM(2, name="lstm", bias_initializer=restore_initializer(source))(
            library.Input((2, 3))
        )


@pytest.mark.filterwarnings("ignore:You are saving your model as an HDF5")
@pytest.mark.parametrize(
    ("scope", "library", "file"),
    crossed([None, str.lower], [keras, tf_keras], ["model.keras", "model.h5", None]),
)
def test_a_saved_model_reloads_with_its_source_gone_but_a_clone_does_not(library, file, scope, tmp_path):
    values = dense_values("dense", 3, 3, 0)
    weightsvc.save(values, "base")
    model = functional(library, dense(library, "dense", "base:1", scope=scope))
    assert_weights(library.models.clone_model(model), values)
    if file:
        randomised(model).save(str(tmp_path / file))
    else:
        weightsvc.save(randomised(model), "tuned")
    weightsvc.connect().delete("base")
    loaded = library.models.load_model(str(tmp_path / file)) if file else weightsvc.load_model("tuned:1")
    assert_weights(loaded, model.get_weights())
    for copy in (library.models.clone_model, lambda model: library.models.model_from_json(model.to_json())):
        with pytest.raises(NotFoundError, match="No model 'base'"):
            copy(loaded)


@pytest.mark.slow
def test_importing_the_layers_is_enough_for_another_process(tmp_path):
    source = source_of(dense_values("dense", 3, 3, 0))
    for library in (keras, tf_keras):
        functional(library, dense(library, "dense", source)).save(str(tmp_path / f"{library.__name__}.keras"))
    code = """
import weightsvc.layers, keras, tf_keras
for library in (keras, tf_keras):
    assert library.models.load_model(library.__name__ + ".keras").weights[0][2, 2] == 8
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
