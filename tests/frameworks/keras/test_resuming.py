"""After `load_model`, training makes the steps that it would have made, or the model is refused."""

import json

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import weightsvc
from tests.frameworks.keras.test_optimizer import (
    OPTIMIZERS,
    SAVERS,
    X,
    assert_close_next_steps,
    assert_same_next_steps,
    compiled,
    slow_unless,
    state_of,
    trained,
)
from weightsvc import MismatchError
from weightsvc._checkpoint.checkpoint import hidden_variables, origin_of, standalone_entry
from weightsvc._checkpoint.memory import checkpoint_from_entries, entries_for
from weightsvc._frameworks.keras.saved_optimizer import RECORDS_SCOPE
from weightsvc._frameworks.keras.state import NOT_KEPT

pytestmark = [
    pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning"),
    pytest.mark.filterwarnings("ignore:You are saving your model as an HDF5 file"),
]
NEW, LEGACY = tf_keras.optimizers, tf_keras.optimizers.legacy


def loaded_from(source, **options):
    model = weightsvc.load_model(source, **options)
    model.run_eagerly = True
    return model


def reloaded(model, **options):
    return loaded_from(weightsvc.save(model, "net"), **options)


def keras2_model(optimizer):
    """Return a trained model whose loss Keras 3 knows too, and whose slots all have one shape."""
    model = compiled(tf_keras, use_bias=False)
    model.compile(optimizer, "mean_squared_error", run_eagerly=True)
    return trained(model, 3)


# With each, whether Keras 3 has an optimizer that makes the same steps.
OF_KERAS_2 = {
    "adam": (lambda: NEW.Adam(0.1), True),
    "legacy adam": (lambda: LEGACY.Adam(0.1), True),
    "legacy decay": (lambda: LEGACY.Adam(0.1, decay=0.5), False),
    "legacy amsgrad": (lambda: LEGACY.Adam(0.1, amsgrad=True), True),
    "legacy adadelta": (lambda: LEGACY.Adadelta(1.0), True),
    "legacy adamax": (lambda: LEGACY.Adamax(0.1), True),
    "legacy sgd": (lambda: LEGACY.SGD(0.1), True),
    "legacy nesterov": (lambda: LEGACY.SGD(0.1, 0.9, True), True),
    "legacy rmsprop": (lambda: LEGACY.RMSprop(0.1), False),
    "legacy nadam": (lambda: LEGACY.Nadam(0.1), False),
    "adadelta": (lambda: NEW.Adadelta(1.0), True),
    "adagrad": (lambda: NEW.Adagrad(0.1), True),
    "adamax": (lambda: NEW.Adamax(0.1), True),
    "adamw": (lambda: NEW.AdamW(0.1, 0.1, amsgrad=True), True),
    "average": (lambda: NEW.Adam(0.1, use_ema=True, ema_overwrite_frequency=4), True),
    "ftrl": (lambda: NEW.Ftrl(0.1), True),
    "lion": (lambda: NEW.Lion(0.1), True),
    "rmsprop": (lambda: NEW.RMSprop(0.1, momentum=0.5, centered=True), True),
    "schedule": (lambda: NEW.Adam(NEW.schedules.ExponentialDecay(0.1, 1, 0.5)), True),
    "sgd": (lambda: NEW.SGD(0.1), True),
    "momentum": (lambda: NEW.SGD(0.1, 0.9), True),
    "adafactor": (lambda: NEW.Adafactor(0.1), False),
}


@pytest.mark.parametrize("name", [slow_unless(n < 2, name) for n, name in enumerate(OF_KERAS_2)])
def test_the_slots_of_an_h5_file_go_on(name, tmp_path):
    optimizer, is_in_keras3 = OF_KERAS_2[name]
    model = keras2_model(optimizer())
    model.save(str(tmp_path / "m.h5"))
    loaded = loaded_from(tmp_path / "m.h5")
    assert isinstance(loaded, keras.Model) == is_in_keras3
    assert_close_next_steps(loaded, model)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["legacy adam", "legacy nadam", "legacy sgd", "rmsprop", "sgd"])
def test_the_slots_of_a_saved_model_go_on(name, tmp_path):
    model = keras2_model(OF_KERAS_2[name][0]())
    model.save(str(tmp_path), save_traces=False)
    assert_close_next_steps(loaded_from(tmp_path), model)


@pytest.mark.slow
def test_an_optimizer_that_was_given_by_name_goes_on(tmp_path):
    model = keras2_model("adam")
    model.save(str(tmp_path / "m.keras"))
    assert_close_next_steps(loaded_from(tmp_path / "m.keras"), model)
    model.optimizer.learning_rate = 0.5
    assert_same_next_steps(reloaded(model), model)


@pytest.mark.slow
def test_a_learning_rate_that_was_set_before_the_first_step_is_kept():
    model = compiled(tf_keras, "adam")
    model.optimizer.learning_rate = 0.5
    assert_same_next_steps(reloaded(model), model)


@pytest.mark.slow
def test_the_lists_of_the_oldest_optimizers_go_on(tmp_path):
    model = keras2_model(LEGACY.Adam(0.1))
    model.save(str(tmp_path / "m.h5"))
    with h5py.File(tmp_path / "m.h5", "r+") as file:
        group = file["optimizer_weights"]
        group["unused_0"] = group["unused_1"] = np.zeros(1, np.float32)
        group.attrs["weight_names"] = [*group.attrs["weight_names"], "unused_0", "unused_1"]
    assert_close_next_steps(loaded_from(tmp_path / "m.h5"), model)


@pytest.mark.slow
def test_the_unused_momentums_of_the_oldest_sgd_are_no_fault(tmp_path):
    model = keras2_model(LEGACY.SGD(0.1))
    model.save(str(tmp_path / "m.h5"))
    with h5py.File(tmp_path / "m.h5", "r+") as file:
        group = file["optimizer_weights"]
        group["unused_0"] = group["unused_1"] = np.ones((3, 3), np.float32)
        group.attrs["weight_names"] = [*group.attrs["weight_names"], "unused_0", "unused_1"]
    assert_close_next_steps(loaded_from(tmp_path / "m.h5"), model)


@pytest.mark.slow
@pytest.mark.parametrize("release", ["2.0.5", "2.0.6"])
def test_slots_that_the_oldest_releases_sorted_by_name_go_on(release, tmp_path):
    layers = [tf_keras.layers.Dense(3, "tanh", use_bias=False, name=name) for name in ("c", "frozen", "a")]
    layers[1].trainable = False
    layers.append(tf_keras.layers.BatchNormalization(name="b", scale=False))
    model = tf_keras.Sequential([tf_keras.Input((3,)), *layers])
    model.compile(LEGACY.Adam(0.1), "mean_squared_error", run_eagerly=True)
    trained(model).save(str(tmp_path / "m.h5"))
    with h5py.File(tmp_path / "m.h5", "r+") as file:
        file.attrs["keras_version"] = file["model_weights"].attrs["keras_version"] = release
        if release == "2.0.5":
            step, *slots = file["optimizer_weights"].attrs["weight_names"]
            file["optimizer_weights"].attrs["weight_names"] = [step, *sorted(slots[:3]), *sorted(slots[3:])]
    assert_close_next_steps(loaded_from(tmp_path / "m.h5"), model)


def test_state_that_does_not_fit_is_refused(tmp_path):
    keras2_model(NEW.Adam(0.1)).save(str(tmp_path / "m.h5"))
    with h5py.File(tmp_path / "m.h5", "r+") as file:
        group = file["optimizer_weights"]
        del group[group.attrs["weight_names"][-1]]
        group.attrs["weight_names"] = group.attrs["weight_names"][:-1]
    with pytest.raises(MismatchError, match=r"does not fit.*compile=False"):
        weightsvc.load_model(tmp_path / "m.h5")
    weightsvc.load_model(tmp_path / "m.h5", compile=False)


@pytest.mark.slow
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_an_optimizer_that_has_made_no_step_loads(kind):
    library, optimizer = OPTIMIZERS[kind]
    model = compiled(library, optimizer(0.1))
    assert_same_next_steps(reloaded(model), model)


@pytest.mark.slow
def test_what_an_optimizer_does_not_list_goes_on():
    model = trained(compiled(optimizer=keras.optimizers.Nadam(0.1)))
    assert_same_next_steps(reloaded(model), model)


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", [NEW.Adam, LEGACY.Adam])
@pytest.mark.parametrize("writer", ["save", "saved model"])
def test_the_loss_scale_of_tf_keras_goes_on(optimizer, writer, tmp_path):
    tf_keras.mixed_precision.set_global_policy("mixed_float16")
    try:
        model = compiled(tf_keras, optimizer(0.125, 0.5, 0.75, 2**-20))
    finally:
        tf_keras.mixed_precision.set_global_policy("float32")
    # These gradients overflow, which halves the scale.
    model.train_on_batch(X, X * 1e4)
    trained(model)
    if writer == "save":
        loaded = reloaded(model)
    else:
        model.save(str(tmp_path), save_traces=False)
        loaded = loaded_from(tmp_path)
    assert float(loaded.optimizer.loss_scale) == float(model.optimizer.loss_scale) < 2**15
    assert int(loaded.optimizer.dynamic_counter) == int(model.optimizer.dynamic_counter) > 0
    assert_same_next_steps(loaded, model)


@pytest.mark.parametrize("library", [keras, tf_keras])
@pytest.mark.parametrize(
    ("steps", "is_scaled"), [slow_unless(False, 0, False), (1, False), slow_unless(False, 1, True)]
)
def test_exclusions_from_weight_decay_go_on(library, steps, is_scaled):
    # The layers have no names, so those of their variables differ after loading.
    model = compiled(library, order=(None, None), bias_initializer="ones")
    optimizer = library.optimizers.AdamW(0.1, weight_decay=1.0)
    optimizer.exclude_from_weight_decay([model.layers[1].kernel], ["bias"])
    if is_scaled:
        optimizer = library.mixed_precision.LossScaleOptimizer(optimizer)
    model.compile(optimizer, "mse", run_eagerly=True)
    assert_same_next_steps(reloaded(reloaded(trained(model, steps))), model)


@pytest.mark.slow
@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("way", ["version", "restore", ".keras", ".h5"])
def test_training_goes_on_after_a_layer_was_frozen(kind, way, tmp_path):
    library, optimizer = OPTIMIZERS[kind]
    model, other = trained(compiled(library, optimizer(0.1))), compiled(library, optimizer(0.1))
    for each in (model, other):
        each.layers[0].trainable = False
        # Until it is compiled again, tf-keras goes on training the layer. Only a version can tell.
        if way != "version":
            each.compile(each.optimizer, "mean_squared_error", run_eagerly=True)
    if way == "version":
        other = reloaded(model)
    elif way == "restore":
        weightsvc.restore(other, weightsvc.save(model, "net"), optimizer=True)
    elif (kind, way) == ("legacy", ".keras"):
        pytest.skip("This file holds no state of a legacy optimizer.")
    else:
        model.save(str(tmp_path / f"m{way}"))
        other = loaded_from(tmp_path / f"m{way}")
    assert_close_next_steps(other, model)


def with_dropout(run_eagerly=True, **options):
    model = tf_keras.Sequential([*compiled(tf_keras).layers, tf_keras.layers.Dropout(0.5, **options)])
    model.compile("adam", "mse", run_eagerly=run_eagerly)
    return trained(model, 1)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"seed": 1}, {"seed": 1, "force_generator": True}])
def test_the_dropout_of_tf_keras_goes_on(options):
    model = with_dropout(**options)
    loaded = reloaded(model)
    outputs = []
    for each in (model, loaded):
        # This makes TensorFlow forget the ops that it has run, as a new process would have.
        tf.random.set_seed(None)
        outputs.append(each(X, training=True))
    np.testing.assert_array_equal(*outputs)


@pytest.mark.slow
def test_seeds_that_only_a_graph_holds_do_not_cost_the_optimizer():
    model = with_dropout(run_eagerly=False, seed=1)
    assert state_of(reloaded(model).optimizer) == state_of(model.optimizer)


def as_older_version(model, not_kept):
    """Return the model as it was stored before `save` kept a record of the optimizer."""
    saved = weightsvc.save(model, "net")
    variables = [
        each for each in (*saved.values(), *hidden_variables(saved)) if RECORDS_SCOPE not in each.name
    ]
    values = {standalone_entry(variable): variable for variable in variables}
    values |= entries_for({NOT_KEPT: json.dumps(not_kept)}, hidden=True)
    return checkpoint_from_entries("older", values, origin_of(saved))


@pytest.mark.parametrize("kind", [slow_unless(kind == "keras", kind) for kind in OPTIMIZERS])
def test_older_versions_load(kind):
    library, optimizer = OPTIMIZERS[kind]
    model = trained(compiled(library, optimizer(0.1)))
    model.layers[0].trainable = False
    notes = [
        "layers were frozen or thawed after the optimizer was built",
        "tf-keras keeps no state of its seeded dropout and noise layers, whose sequences start again",
    ]
    older = as_older_version(model, notes)
    assert state_of(weightsvc.load_model(older).optimizer) == state_of(model.optimizer)

    older = as_older_version(model, ["no config holds exclude_from_weight_decay"])
    with pytest.raises(MismatchError, match=r"exclude_from_weight_decay.*compile=False"):
        weightsvc.load_model(older)
    weightsvc.load_model(older, compile=False)


def with_two_optimizers(library):
    """Return a class of models that train each layer with an optimizer of its own, as a GAN does."""

    class Pair(library.Model):
        def __init__(self, **options):
            super().__init__(**options)
            self.first, self.second = (library.layers.Dense(3, name=name) for name in ("first", "second"))
            self.first_optimizer, self.second_optimizer = (library.optimizers.AdamW(0.1, 0.5) for _ in "12")

        def get_config(self):
            return {"name": self.name}

        def call(self, x):
            return self.second(self.first(x))

        def train_on_batch(self, x, y):
            for layer, optimizer in (self.first, self.first_optimizer), (self.second, self.second_optimizer):
                with tf.GradientTape() as tape:
                    loss = tf.reduce_mean((self(x) - y) ** 2)
                gradients = tape.gradient(loss, layer.trainable_weights)
                optimizer.apply_gradients(zip(gradients, layer.trainable_weights, strict=True))

    return Pair


@pytest.mark.slow
@pytest.mark.parametrize("library", [keras, tf_keras])
@pytest.mark.parametrize("writer", ["save", ".weights.h5", "checkpoint"])
def test_each_optimizer_that_a_model_holds_is_restored(library, writer, tmp_path):
    kind = with_two_optimizers(library)
    model, other = trained(kind()), trained(kind(), 1)
    report = weightsvc.restore(other, SAVERS[writer](model, tmp_path).path)
    assert "second_optimizer was restored" in str(report)
    assert_same_next_steps(other, model)


@pytest.mark.slow
@pytest.mark.parametrize("library", [keras, tf_keras])
def test_each_optimizer_that_a_model_holds_goes_on(library):
    kind = with_two_optimizers(library)
    model, other = kind(), kind()
    for each in (model, other):
        each.compile()
        each(X)
        each.second_optimizer.exclude_from_weight_decay(var_names=["kernel"])
    saved = weightsvc.save(trained(model), "net")
    weightsvc.restore(other, saved, optimizer=True)
    loaded = weightsvc.load_model(saved, custom_objects={"Pair": kind})
    assert_same_next_steps(loaded, model)
    np.testing.assert_equal(trained(other).get_weights(), model.get_weights())


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:`compile..` was not called")
def test_an_optimizer_that_is_not_rebuilt_is_refused():
    class OwnCompile(keras.Sequential):
        def compile(self):
            super().compile("adam", "mse", run_eagerly=True)

    model = OwnCompile([keras.Input((3,)), keras.layers.Dense(3)])
    model.compile()
    saved = weightsvc.save(trained(model, 1), "net")
    with pytest.raises(MismatchError, match=r"does not rebuild its optimizer.*compile=False"):
        weightsvc.load_model(saved, custom_objects={"OwnCompile": OwnCompile})


class Adapted(keras.Model):
    """Its layer has no name, so every build numbers it differently."""

    def __init__(self, **options):
        super().__init__(**options)
        self.dense = keras.layers.Dense(3, lora_rank=2)

    def call(self, x):
        return self.dense(x)


@pytest.mark.slow
@pytest.mark.parametrize("build", [Adapted, lambda: compiled(lora_rank=2)])
def test_an_adapter_stays_apart_in_a_file_that_a_version_was_exported_to(build, tmp_path):
    model = build()
    model.compile(keras.optimizers.Adam(0.1), "mse", run_eagerly=True)
    weightsvc.save(trained(model), "net").export(tmp_path / "m.keras")
    assert_same_next_steps(loaded_from(tmp_path / "m.keras", custom_objects={"Adapted": Adapted}), model)
