"""Keras 3 on JAX and on PyTorch. test_apart.py runs this file once for each, in a process of its own."""

import os

import keras
import numpy as np
import pytest

import weightsvc
from tests.cli.commands import run_cli
from tests.frameworks.apart import LIBRARY, only_with
from tests.frameworks.keras import travelling
from tests.frameworks.keras.travelling import TARGETS, TOKENS, compiled, state_of, trained
from tests.frameworks.watched import parents_of
from tests.shared_data import shared_path
from tests.values import assert_same, counting
from weightsvc import MismatchError, UnavailableError
from weightsvc._frameworks.keras.load_model import RestoreInitializer
from weightsvc._frameworks.values import value_of

only_with("torch", "jax")

ROWS = counting(4, 2)
on_jax = pytest.mark.skipif(LIBRARY != "jax", reason="It is particular to JAX.")
on_torch = pytest.mark.skipif(LIBRARY != "torch", reason="It is particular to PyTorch.")


@pytest.fixture
def between():
    if "WEIGHTSVC_TEST_BETWEEN" not in os.environ:
        pytest.skip("test_apart.py provides what TensorFlow saved.")
    return weightsvc.connect(os.environ["WEIGHTSVC_TEST_BETWEEN"])


def dense(units=2, **options):
    return keras.Sequential([keras.Input((2,)), keras.layers.Dense(units, name="dense", **options)])


def assert_same_state(model, expected):
    for ours, theirs in zip(state_of(model), expected, strict=True):
        assert_same(ours, theirs)


def test_versions_pass_between_back_ends(between):
    travelling.receive(between, "from-tensorflow")
    travelling.send(between, f"from-{LIBRARY}")


def test_a_model_that_an_initializer_made_loads_and_one_with_our_ops_is_refused(between):
    model = weightsvc.load_model(between.open("initialized:1"))
    again = weightsvc.load_model(weightsvc.save(model, "again"))
    assert_same(value_of(again.weights[0]), np.eye(2, dtype="float32"))
    with pytest.raises(UnavailableError, match=r"GravNet.*KERAS_BACKEND=tensorflow"):
        weightsvc.load_model(between.open("gravnet:1"))


def test_the_initializers_stand_in_gives_no_value_that_a_layer_could_keep():
    class Keeping(keras.Layer):
        is_loaded = False

        def build(self, shape):
            self.kept = RestoreInitializer()((2,), "float32") if self.is_loaded else 1.0

        def call(self, x):
            return x * self.kept

    version = weightsvc.save(keras.Sequential([keras.Input((2,)), keras.layers.Dense(2), Keeping()]), "kept")
    Keeping.is_loaded = True
    with pytest.raises(UnavailableError, match="restore_initializer needs KERAS_BACKEND=tensorflow"):
        weightsvc.load_model(version, custom_objects={"Keeping": Keeping})


def test_the_initializers_stand_in_is_found_whatever_module_a_config_names(between):
    initializer = weightsvc.load_model(between.open("initialized:1")).layers[0].kernel_initializer
    config = keras.initializers.serialize(initializer) | {"module": "weightsvc._frameworks.keras.stand_ins"}
    assert keras.initializers.deserialize(config).get_config() == initializer.get_config()


def test_training_resumes_exactly_from_the_middle_of_an_epoch():
    model, callback = compiled(), weightsvc.callbacks.SaveVersion("run", every_steps=1)
    model.fit(TOKENS, TARGETS, batch_size=2, shuffle=False, callbacks=[callback], verbose=0)
    resumed = weightsvc.load_model("run:1")
    resumed.fit(TOKENS[2:], TARGETS[2:], batch_size=2, shuffle=False, verbose=0)
    assert_same_state(resumed, state_of(model))
    assert [version.metadata["step"] for version in weightsvc.connect().versions("run")] == [1, 2]
    assert parents_of(resumed) == ["run:1"]


def test_keras_files_restore_with_the_optimizer_and_come_back_out(tmp_path):
    model = trained()
    model.save(tmp_path / "net.keras")
    weightsvc.restore(fresh := compiled(), tmp_path / "net.keras", optimizer=True)
    assert_same_state(fresh, state_of(model))
    weightsvc.save(fresh, "net").export(tmp_path / "out.keras")
    assert_same_state(keras.saving.load_model(tmp_path / "out.keras"), state_of(model))


def test_verify_names_the_layer_that_differs():
    saved = weightsvc.save(model := compiled(), "net", probe=TOKENS)
    assert str(weightsvc.verify(model, saved)).endswith("as a graph." if LIBRARY == "jax" else "eagerly.")
    model.get_layer("head").activation = keras.activations.sigmoid
    assert weightsvc.verify(model, saved).first_divergence == "head"


def test_the_verbs_run_a_model(tmp_path):
    x, output = counting(3, 2), str(tmp_path / "out.npz")
    weightsvc.save(model := dense(), "net", probe=x)
    np.savez(tmp_path / "in.npz", x)
    assert "All 2 agree" in run_cli("verify", "net:1").stdout
    for batches in ([], ["--batch-size", "2"]):
        run_cli("run", "net:1", tmp_path / "in.npz", "-o", output, *batches)
        np.testing.assert_allclose(weightsvc.open(output)["output"][...], value_of(model(x)), rtol=1e-6)


def test_two_weights_from_one_stored_variable_train_apart():
    layers = [keras.layers.Dense(256, use_bias=False, name=name) for name in "ab"]
    model, stored = keras.Sequential([keras.Input((256,)), *layers]), np.eye(256, dtype="float32")
    weightsvc.restore(model, {"kernel": stored}, lambda name: "kernel")
    layers[1].trainable = False
    model.compile("sgd", "mse")
    model.train_on_batch(stored, 2 * stored)
    assert_same(value_of(layers[1].kernel), stored)
    assert not np.array_equal(value_of(layers[0].kernel), stored)


def test_bfloat16_loose_variables_and_normalization():
    values = {"dense/kernel": counting(2, 2, dtype="bfloat16"), "dense/bias": counting(2, dtype="bfloat16")}
    weightsvc.restore(model := dense(dtype="bfloat16"), values)
    assert_same(weightsvc.save({"w": model.weights[0]}, "net")["w"][...], values["dense/kernel"])
    weightsvc.restore(loose := [keras.Variable(np.zeros(2, "float32"), name="w")], {"w": counting(2)})
    assert_same(weightsvc.save(loose, "net")["w"][...], counting(2))
    norm = keras.layers.Normalization()
    norm.build((None, 2))
    weightsvc.restore(norm, {"mean": counting(2), "variance": np.float32([4, 4])}, strict=False)
    assert value_of(norm(np.float32([[2, 5]]))).tolist() == [[1, 2]]


def test_a_layer_may_write_copies_of_its_weights_in_an_order_of_its_own(tmp_path):
    class Reversed(keras.layers.Dense):
        def save_own_variables(self, store):
            store["0"], store["1"] = value_of(self.bias), value_of(self.kernel)

    saved, fresh = (keras.Sequential([keras.Input((2,)), Reversed(2, name="own")]) for _ in range(2))
    saved.save_weights(tmp_path / "net.weights.h5")
    weightsvc.restore(fresh, tmp_path / "net.weights.h5")
    assert_same(value_of(fresh.layers[0].kernel), value_of(saved.layers[0].kernel))


def test_weights_of_keras_2_restore():
    path = next(shared_path("checkpoints/hls4ml-weights-only").glob("*.h5"))
    stored = weightsvc.open(path)
    name = next(name for name in stored if name.endswith("kernel"))
    rows, columns = stored[name].shape
    model = keras.Sequential([keras.Input((rows,)), keras.layers.Dense(columns, name=name.split("/")[0])])
    weightsvc.restore(model, path)
    assert_same(value_of(model.weights[0]), stored[name][...])


@on_jax
def test_a_model_is_saved_as_it_is_during_fit():
    model, seen = dense(), []

    def save(batch, logs):
        with pytest.raises(MismatchError, match="no value now"):
            weightsvc.save(model.layers[0], "layer")
        seen.append(weightsvc.save(model, "net")["dense/kernel"][...])

    class Saving(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            save(batch, logs)

    model.compile("sgd", "mse")
    model.fit(ROWS, ROWS, batch_size=2, callbacks=[Saving()], verbose=0)
    assert_same(seen[1], value_of(model.weights[0]))


@on_jax
@pytest.mark.filterwarnings("ignore:Explicitly requested dtype")
def test_float64_is_not_narrowed_without_a_word():
    import jax

    wide = {"dense/kernel": np.full((2, 2), 0.1), "dense/bias": np.zeros(2)}
    with pytest.raises(MismatchError, match="float64 in the source, float32 in the model"):
        weightsvc.restore(model := dense(dtype="float64"), wide)
    # What was saved in 32 bits loses nothing.
    weightsvc.load_model(weightsvc.save(model, "net"))

    with jax.enable_x64(True):
        weightsvc.restore(model := dense(dtype="float64"), wide)
        saved = weightsvc.save(model, "net")
        assert value_of(weightsvc.load_model(saved).weights[0])[0, 0] == 0.1
        other = dense(dtype="float64")
    with pytest.raises(MismatchError, match="JAX_ENABLE_X64"):
        weightsvc.load_model(saved)
    weightsvc.restore(other, saved)
    assert_same(value_of(other.weights[0]), wide["dense/kernel"])


@on_torch
def test_a_wrapped_module_keeps_its_buffers_and_a_layer_its_own_parameters(tmp_path):
    import torch

    class Scaled(keras.layers.Layer):
        def __init__(self, **options):
            super().__init__(**options)
            self.scale = torch.nn.Parameter(torch.rand(2))

        def call(self, x):
            return x.mul_(self.scale)

    def build():
        wrapper = keras.layers.TorchModuleWrapper(torch.nn.BatchNorm1d(2), name="norm")
        return keras.Sequential([keras.Input((2,)), wrapper, Scaled(name="scaled")])

    model = build()
    model(ROWS, training=True)
    saved = weightsvc.save(model, "net", probe=ROWS)
    assert {"norm/weight", "norm/running_mean", "scaled/scale"} < set(saved)
    weightsvc.restore(fresh := build(), saved)
    assert weightsvc.verify(fresh, saved).ok
    model.save_weights(tmp_path / "net.weights.h5")
    weightsvc.restore(fresh := build(), tmp_path / "net.weights.h5", {"norm": "norm"})
    assert torch.equal(fresh.layers[0].module.running_var, model.layers[0].module.running_var)
