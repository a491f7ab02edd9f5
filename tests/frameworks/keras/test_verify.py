"""Faults that no shape check sees, and the layer that verify names for each."""

import json
from typing import NamedTuple

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import weightsvc
from tests import servers
from tests.cli.commands import run_cli
from tests.frameworks.crossed import crossed
from tests.frameworks.keras.styles import functional, subclassed
from tests.frameworks.models import randomised
from weightsvc import FormatError, NotFoundError
from weightsvc.layers import DistanceWeightedMessagePassing, GravNet

X = np.random.default_rng(0).normal(size=(6, 3)).astype(np.float32)


def build(style, library=keras, activation="tanh", epsilon=1e-3):
    layers = library.layers
    inner = [layers.Dense(3, name="first"), layers.Dropout(0.5), layers.Dense(3, activation, name="second")]
    rest = [layers.BatchNormalization(epsilon=epsilon, name="norm"), layers.Dense(2, name="head")]
    model = style(library, style(library, *inner, name="encoder"), *rest)
    model(X)
    return model


class Fault(NamedTuple):
    # The layers that `verify` must name.
    culprits: list
    # The fault is in the model's code, or in the call of `restore`.
    build_options: dict
    restore_options: dict


SWAPPED = {"": "", "encoder/first": "encoder/second", "encoder/second": "encoder/first"}
FAULTS = {
    "none": Fault([], {}, {}),
    "swapped": Fault(["encoder/first", "encoder/second"], {}, {"scope": SWAPPED}),
    "transposed": Fault(["encoder/second"], {}, {"layouts": {"encoder/second/kernel": "i o -> o i"}}),
    "activation": Fault(["encoder/second"], {"activation": "sigmoid"}, {}),
    "epsilon": Fault(["norm"], {"epsilon": 1e-5}, {}),
}
MODELS = {
    "functional": (functional, keras),
    "subclassed": (subclassed, keras),
    "tf_keras": (functional, tf_keras),
}


@pytest.mark.parametrize(("kind", "fault"), crossed(MODELS, FAULTS))
def test_the_right_layer_is_named(kind, fault):
    culprits, build_options, restore_options = FAULTS[fault]
    trained, model = build(*MODELS[kind]), build(*MODELS[kind], **build_options)
    assert len(weightsvc.save(trained, "net", probe=X)) == len(trained.weights)
    weightsvc.restore(model, "net:1", **restore_options)
    found = weightsvc.verify(model, "net:1")
    assert len(found.layers) == 7
    differing = [name for name, check in found.layers.items() if not check.ok]
    if not culprits:
        assert (found.ok, found.first_divergence, differing) == (True, None, [])
        return
    assert (found.ok, found.first_divergence) == (False, culprits[0])
    assert f"{culprits[0]!r}: largest error" in str(found)
    # Errors do not pile up: the layers after a culprit get their recorded inputs, and agree.
    assert [name for name in differing if name != "encoder"] == [*culprits, "(output)"]


class Glued(keras.Model):
    def __init__(self, glue):
        super().__init__()
        self.dense, self.glue = keras.layers.Dense(3, kernel_initializer="ones", name="dense"), glue

    def call(self, x):
        return self.glue(self.dense(self.dense(x)))


def test_what_lies_between_the_layers_shows_in_the_output():
    trained = Glued(tf.identity)
    trained(X)
    weightsvc.save(trained, "net", probe=X)
    assert weightsvc.verify(trained, "net:1")
    for fault, glue in {
        "other values": tf.negative,
        "other values as a graph": lambda x: x if tf.executing_eagerly() else x + 1,
        "another shape": lambda x: x[:, :2],
        "NaN": lambda x: x * np.nan,
    }.items():
        assert weightsvc.verify(Glued(glue), "net:1").first_divergence == "(output)", fault


def test_rounding_that_a_model_magnifies_is_tolerated():
    def scaled_by(factor):
        scale = keras.layers.Dense(3, kernel_initializer=keras.initializers.Identity(factor), name="scale")
        return functional(keras, scale, keras.layers.Lambda(lambda x: tf.sin(1e4 * x), name="magnify"))

    trained, rounded = scaled_by(1.0), scaled_by(1 + 1e-6)
    assert np.abs(rounded(X) - trained(X)).max() > 1e-3
    assert weightsvc.verify(rounded, weightsvc.save(trained, "net", probe=X)).ok


def test_a_probe_may_be_ragged():
    words = tf_keras.Input((None,), dtype="int32", ragged=True)
    model = tf_keras.Model(words, tf_keras.layers.Embedding(5, 2, name="table")(words))
    saved = weightsvc.save(model, "net", probe=tf.ragged.constant([[1, 2, 3], [4]]))
    assert weightsvc.verify(model, saved).ok
    assert weightsvc.verify(randomised(model), saved).first_divergence == "table"


def test_masks_several_inputs_and_mixed_precision():
    inputs = {"words": keras.Input((4,), dtype="int32", name="words"), "more": keras.Input((2,), name="more")}
    x = keras.layers.Embedding(5, 4, mask_zero=True)(inputs["words"])
    x = keras.layers.GlobalAveragePooling1D()(keras.layers.Dense(3)(x))
    model = keras.Model(inputs, [keras.layers.Dense(2, dtype="mixed_bfloat16")(x), inputs["more"] * 2])
    batch = {"words": np.array([[1, 2, 0, 0], [3, 4, 1, 0]]), "more": X[:2, :2]}
    found = weightsvc.verify(weightsvc.load_model(weightsvc.save(model, "net", probe=batch)), "net:1")
    assert found.ok, found


def test_a_near_tie_between_neighbours_is_tolerated_and_a_real_change_is_not():
    inputs = [keras.Input((2,)), keras.Input((), dtype="int32")]
    gravnet = GravNet(2, 2, 16, 16, return_graph=True, name="gravnet")
    x, _, *graph = gravnet(inputs)
    model = keras.Model(inputs, DistanceWeightedMessagePassing(8)([x, *graph]))
    lattice = [np.mgrid[:4, :4].reshape(2, -1).T.astype(np.float32) / 8, np.int32([0, 16])]
    gravnet.coordinates_dense.kernel.assign(np.diag([1, 1 + 1e-6]))
    weightsvc.save(model, "net", probe=lattice)
    before = model(lattice)
    gravnet.coordinates_dense.kernel.assign(np.diag([1, 1 - 1e-6]))
    assert np.abs(model(lattice) - before).max() > 0.01
    assert weightsvc.verify(model, "net:1").ok
    gravnet.coordinates_dense.kernel.assign(np.diag([1, 0.99]))
    assert weightsvc.verify(model, "net:1").first_divergence == "gravnet/coordinates"


def test_activations_that_another_program_recorded_are_a_probe_too():
    kernel = np.arange(9, dtype=np.float32).reshape(3, 3)
    probe = {"fc": (X, X @ kernel), "": {"inputs": X, "outputs": np.maximum(X @ kernel, 0)}}
    weightsvc.save({"fc/kernel": kernel}, "net", probe=probe)
    weightsvc.save(weightsvc.open("net:1"), "copy")
    model = functional(keras, keras.layers.Dense(3, use_bias=False, name="fc"), keras.layers.ReLU())
    assert weightsvc.verify(model, "copy:1").first_divergence == "fc"
    weightsvc.restore(model, "net:1")
    assert list(weightsvc.verify(model, "copy:1").layers) == ["fc", "(output)"]
    assert weightsvc.verify(model, "copy:1").ok
    assert "no such layer. Did you mean 'fc1'" in str(
        weightsvc.verify(functional(keras, keras.layers.Dense(3, name="fc1")), "net:1")
    )


def test_a_probe_is_opt_in():
    model = build(functional)
    with pytest.raises(NotFoundError, match="has no probe"):
        weightsvc.verify(model, weightsvc.save(model, "net"))
    with pytest.raises(FormatError, match="only through a Keras model"):
        weightsvc.save({"w": 1}, "net", probe=X)


def test_the_command_asks_for_a_probe_before_it_needs_a_model():
    weightsvc.save({"w": 1}, "net")
    assert "has no probe" in run_cli("verify", "net:1", status=1).stderr


@pytest.mark.slow
def test_the_command_exits_with_1_on_a_difference():
    model = build(functional)
    weightsvc.save(model, "net:good", probe=X)
    weightsvc.save(model, "net:bad", probe={"head": (X, X[:, :2])})
    assert "agree, eagerly and as a graph" in servers.run_cli("verify", "net:good").stdout
    assert (
        json.loads(servers.run_cli("verify", "net:bad", "--json", status=1).stdout)["first_divergence"]
        == "head"
    )


def test_attention_keeps_its_padding_mask():
    tokens = keras.Input((6,), dtype="int32")
    x = keras.layers.Embedding(20, 8, mask_zero=True)(tokens)
    model = keras.Model(tokens, keras.layers.MultiHeadAttention(2, 4)(x, x))
    assert weightsvc.verify(model, weightsvc.save(model, "net", probe=np.int32([[1, 2, 3, 0, 0, 0]]))).ok


class Sampling(keras.layers.Layer):
    def __init__(self):
        super().__init__(name="sampling")
        self.seeds = keras.random.SeedGenerator()

    def call(self, x):
        return x + keras.random.normal(keras.ops.shape(x), seed=self.seeds)


def test_seeds_and_recurrent_states_are_replayed_and_left_as_they_were():
    def build():
        stack = [keras.layers.LSTM(3, stateful=True, name="lstm"), Sampling()]
        return keras.Sequential([keras.Input(batch_shape=(2, 3, 3)), *stack])

    def state(model):
        return [variable.numpy() for variable in (*model.layers[0].states, model.layers[1].seeds.state)]

    model, fresh, batch = build(), build(), X.reshape(2, 3, 3)
    model(batch)
    before = state(model), state(fresh)
    saved = weightsvc.save(model, "net", probe=batch)
    weightsvc.restore(fresh, saved)
    assert weightsvc.verify(fresh, saved).ok
    np.testing.assert_equal((state(model), state(fresh)), before)


@pytest.mark.parametrize("mask", [-1e4, -1e9])
def test_masked_logits_hide_no_error(mask):
    layer = keras.layers.Dense(
        4, bias_initializer=keras.initializers.Constant([0, mask, mask, mask]), name="logits"
    )
    model = keras.Sequential([keras.Input((3,)), layer])
    saved = weightsvc.save(model, "net", probe=X)
    assert weightsvc.verify(model, saved).ok
    layer.kernel.assign(layer.kernel * 1.01)
    assert weightsvc.verify(model, saved).first_divergence == "logits"


@pytest.mark.parametrize(
    ("probe", "message"),
    [(X[:0], "empty or all NaN"), (X * np.nan, "empty or all NaN"), (X.T, "does not run")],
)
def test_a_probe_that_could_prove_nothing_is_refused(probe, message):
    with pytest.raises(FormatError, match=message):
        weightsvc.save(build(functional), "net", probe=probe)


@pytest.mark.parametrize("dtype", ["int64", "uint64"])
def test_integers_beyond_the_precision_of_floats_are_compared_exactly(dtype):
    ids = np.array([[2**60, 2**62]], dtype)
    model = keras.Sequential([keras.Input((2,), dtype=dtype), keras.layers.Identity(name="ids")])
    assert weightsvc.verify(model, weightsvc.save({"w": 0}, "net", probe={"ids": (ids, ids)}))
    other = weightsvc.save({"w": 0}, "net", probe={"ids": (ids, ids + np.array([0, 1], dtype))})
    check = weightsvc.verify(model, other).layers["ids"]
    assert (check.ok, check.error) == (False, 1)
