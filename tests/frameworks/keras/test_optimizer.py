"""How `restore` brings back an optimizer, and what else a run needs to go on as if it had never stopped."""

import dataclasses
import re
import threading

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import weightsvc
from tests.frameworks.keras.generated import WRITERS, Written
from weightsvc import FormatError, MismatchError
from weightsvc._base.names import join
from weightsvc._checkpoint.checkpoint import hidden_variables, origin_of, standalone_entry
from weightsvc._checkpoint.memory import checkpoint_from_entries
from weightsvc._frameworks.keras import private as keras_private
from weightsvc._restore import since

pytestmark = [
    pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning"),
    pytest.mark.filterwarnings("ignore:You are saving your model as an HDF5 file"),
]
X = np.random.default_rng(0).normal(size=(8, 3)).astype(np.float32)


def compiled(library=keras, optimizer=None, order=("first", "second"), **options):
    stack = [library.layers.Dense(3, "tanh", name=name, **options) for name in order]
    model = library.Sequential([library.Input((3,)), *stack], name="net")
    model.compile(optimizer or library.optimizers.Adam(0.1), "mse", run_eagerly=True)
    return model


def trained(model, steps=2):
    for _ in range(steps):
        model.train_on_batch(X, X)
    return model


def assert_same_next_steps(model, other):
    for ours, theirs in zip(trained(model).get_weights(), trained(other).get_weights(), strict=True):
        np.testing.assert_array_equal(ours, theirs)


def assert_close_next_steps(model, other):
    for ours, theirs in zip(trained(model).get_weights(), trained(other).get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-5)


def beside_the_model(model, folder):
    path = tf.train.Checkpoint(model=model, optimizer=model.optimizer).save(str(folder / "run"))
    return Written(path, None, "model")


OPTIMIZERS = {
    "keras": (keras, keras.optimizers.Adam),
    "tf_keras": (tf_keras, tf_keras.optimizers.Adam),
    "legacy": (tf_keras, tf_keras.optimizers.legacy.Adam),
}
SAVERS = {
    **WRITERS,
    "beside the model": beside_the_model,
    "save": lambda model, _: Written(weightsvc.save(model, "net").ref, None),
}
# These files hold no state of such an optimizer.
WITHOUT_STATE = {("legacy", ".keras"), ("legacy", ".weights.h5")}


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("writer", SAVERS)
def test_training_goes_on_from_every_writer(kind, writer, tmp_path):
    library, optimizer = OPTIMIZERS[kind]
    model, fresh = trained(compiled(library, optimizer(0.1))), compiled(library, optimizer(0.1))
    written = SAVERS[writer](model, tmp_path)
    pushed = weightsvc.save(weightsvc.open(written.path), "pushed")
    if (kind, writer) in WITHOUT_STATE:
        with pytest.raises(MismatchError, match="no optimizer state"):
            weightsvc.restore(fresh, pushed, optimizer=True)
        return
    assert "optimizer state was left" in str(weightsvc.restore(fresh, written.path, written.scope))
    assert int(fresh.optimizer.iterations) == 0
    assert "optimizer state" not in str(weightsvc.restore(fresh, pushed, written.scope, optimizer=True))
    assert_same_next_steps(fresh, model)


def step_of(model):
    return int(model.optimizer.iterations.numpy())


def with_built_optimizer(library=keras, optimizer=None, frozen=(), **options):
    """Return a model whose optimizer has made one step, with the layers at `frozen` left out."""
    model = compiled(library, optimizer, **options)
    for place in frozen:
        model.layers[place].trainable = False
    model.compile(model.optimizer, "mse", run_eagerly=True)
    return trained(model, 1)


def assert_left(model, path, scope=None, reason="", **options):
    before = state_of(model.optimizer)
    report = weightsvc.restore(model, path, scope, **options)
    assert re.search(f"optimizer state was left: .*{reason}", str(report))
    assert state_of(model.optimizer) == before


def slow_unless(is_quick, *values):
    return pytest.param(*values, marks=() if is_quick else pytest.mark.slow)


EACH_KIND_AND_WRITER = [
    slow_unless(writer == "save" or (kind, writer) == ("keras", ".weights.h5"), kind, writer)
    for kind in OPTIMIZERS
    for writer in SAVERS
    if (kind, writer) not in WITHOUT_STATE
]


@pytest.mark.parametrize(("kind", "writer"), EACH_KIND_AND_WRITER)
def test_a_built_optimizer_is_restored_with_the_whole_model(kind, writer, tmp_path):
    library, optimizer = OPTIMIZERS[kind]
    model, other = trained(compiled(library, optimizer(0.1))), with_built_optimizer(library, optimizer(0.1))
    path, _, scope = SAVERS[writer](model, tmp_path)
    assert_left(other, path, scope, "optimizer=False", optimizer=False)
    assert_left(other, path, {"first": join(scope or "", "first")}, "only a part", strict=False)
    assert "optimizer was restored" in str(weightsvc.restore(other, path, scope, dry_run=True))
    assert step_of(other) == 1
    weightsvc.restore(other, path, scope)
    assert_same_next_steps(other, model)


@pytest.mark.parametrize(("kind", "writer"), EACH_KIND_AND_WRITER)
def test_another_optimizer_with_equal_shapes_is_left(kind, writer, tmp_path):
    if (kind, writer) == ("tf_keras", ".weights.h5"):
        pytest.skip("This file does not name its optimizer.")
    library, optimizer = OPTIMIZERS[kind]
    path, _, scope = SAVERS[writer](trained(compiled(library, optimizer(0.1))), tmp_path)
    stock = tf_keras.optimizers.legacy if kind == "legacy" else library.optimizers
    assert_left(with_built_optimizer(library, stock.Adamax(0.1)), path, scope, "Adamax")


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "writer"), EACH_KIND_AND_WRITER)
def test_the_state_of_other_layers_with_equal_shapes_is_left(kind, writer, tmp_path):
    library, optimizer = OPTIMIZERS[kind]
    model = with_built_optimizer(library, optimizer(0.1), frozen=[0])
    path, _, scope = SAVERS[writer](trained(model), tmp_path)
    if writer != ".weights.h5":
        assert_left(with_built_optimizer(library, optimizer(0.1), frozen=[1]), path, scope)
    weightsvc.restore(alike := with_built_optimizer(library, optimizer(0.1), frozen=[0]), path, scope)
    assert_same_next_steps(alike, model)


@pytest.mark.slow
@pytest.mark.parametrize("writer", [".keras", ".weights.h5", ".h5", "save"])
def test_state_in_another_order_is_left(writer, tmp_path):
    path = SAVERS[writer](trained(compiled()), tmp_path).path
    assert_left(with_built_optimizer(order=("second", "first")), path, reason="order")
    assert_left(with_built_optimizer(), path, {"first": "second", "second": "first"}, "order")
    renamed = with_built_optimizer(order=("a", "b"))
    weightsvc.restore(renamed, path, {"a": "first", "b": "second"})
    assert step_of(renamed) == 2


@pytest.mark.slow
@pytest.mark.parametrize("writer", [".keras", "checkpoint"])
def test_other_slots_of_the_same_class_are_left(writer, tmp_path):
    model = trained(compiled(optimizer=keras.optimizers.RMSprop(centered=True)))
    other = with_built_optimizer(optimizer=keras.optimizers.RMSprop(momentum=0.9))
    assert_left(other, SAVERS[writer](model, tmp_path).path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("older", "newer"), [("legacy", "keras"), ("legacy", "tf_keras"), ("tf_keras", "keras")]
)
def test_an_optimizer_goes_on_from_an_older_generation(older, newer, tmp_path):
    # Without biases, all slots have one shape, so only their order tells them apart.
    model, other = (
        with_built_optimizer(library, optimizer(0.1), use_bias=False)
        for library, optimizer in (OPTIMIZERS[older], OPTIMIZERS[newer])
    )
    path = SAVERS[".h5"](trained(model), tmp_path).path
    weightsvc.restore(other, path)
    assert_close_next_steps(other, model)
    assert_left(model, weightsvc.save(other, "net"))


@pytest.mark.slow
def test_state_is_left_where_a_recipe_may_have_changed_the_weights(tmp_path):
    trained(compiled()).save(tmp_path / "m.keras")
    other = with_built_optimizer()
    weightsvc.restore(other, weightsvc.Recipe([{"to": "**", "from": "**"}]).apply(tmp_path / "m.keras"))
    assert step_of(other) == 1


def test_a_hot_swap_reads_only_the_state_that_changed(monkeypatch):
    model, served = with_built_optimizer(), with_built_optimizer()
    first = weightsvc.save(model, "net")
    weightsvc.restore(served, first)
    slot = model.optimizer.variables[2]
    slot.assign(slot + 1)
    second = weightsvc.save(model, "net")
    read = []

    def read_selections(wanted):
        read.extend(stored.key for stored, _ in wanted)
        return original(wanted)

    original = since.read_selections
    monkeypatch.setattr(since, "read_selections", read_selections)
    weightsvc.restore(served, second, since=first)
    assert read == ["optimizer/vars/2"]
    assert state_of(served.optimizer) == state_of(model.optimizer)


@pytest.mark.slow
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_an_optimizer_is_built_in_the_scope_of_its_strategy(kind):
    library, optimizer = OPTIMIZERS[kind]
    model = trained(compiled(library, optimizer(0.1)))
    with tf.distribute.MirroredStrategy(["CPU:0"]).scope():
        mirrored = compiled(library, optimizer(0.1))
    weightsvc.restore(mirrored, weightsvc.save(model, "net"), optimizer=True)
    assert state_of(mirrored.optimizer) == state_of(model.optimizer)
    slot = keras_private.variables_of_optimizer(mirrored.optimizer)[-1]
    assert isinstance(slot.value if library is keras else slot, tf.distribute.DistributedValues)


def uncompiled():
    return keras.Sequential([keras.Input((3,)), *compiled().layers])


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        (uncompiled, {}, "is not compiled"),
        (lambda: compiled(optimizer="sgd"), {}, "10 were saved, so it is another optimizer"),
        (lambda: compiled(optimizer="adamax"), {}, "it is Adamax, but Adam was saved"),
        (lambda: compiled(order=("second", "first")), {}, "order of the layers"),
        (compiled, {"scope": {"first": "first"}}, "would not be restored"),
    ],
)
def test_state_that_does_not_fit_is_refused_and_nothing_changes(build, options, message):
    model = build()
    before = model.get_weights()
    with pytest.raises(MismatchError, match=message):
        weightsvc.restore(model, weightsvc.save(trained(compiled()), "net"), optimizer=True, **options)
    np.testing.assert_equal(model.get_weights(), before)


def test_only_a_keras_model_takes_the_argument():
    with pytest.raises(FormatError, match="compiled Keras model"):
        weightsvc.restore({"v": tf.Variable(1.0)}, {"v": np.float32(2)}, optimizer=True)


def test_the_loss_scale_goes_on():
    def build():
        return compiled(optimizer=keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam(0.1), 64.0, 2))

    saved = weightsvc.save(model := trained(build(), 5), "net")
    weightsvc.restore(restored := build(), saved, optimizer=True)
    for other in (restored, weightsvc.load_model(saved)):
        assert float(other.optimizer.dynamic_scale) == float(model.optimizer.dynamic_scale) == 256
        assert int(other.optimizer.step_counter) == 1


def test_a_legacy_optimizer_loads():
    model = trained(compiled(tf_keras, tf_keras.optimizers.legacy.Adam(0.1)))
    assert_same_next_steps(weightsvc.load_model(weightsvc.save(model, "net")), model)


def with_adapter():
    model = compiled(lora_rank=2)
    return trained(model)


def test_an_adapter_stays_apart_in_load_model():
    model = with_adapter()
    assert_same_next_steps(weightsvc.load_model(weightsvc.save(model, "net")), model)


def test_a_merged_file_leaves_an_adapter_that_adds_nothing_but_trains(tmp_path):
    (model := with_adapter()).save(tmp_path / "m.keras")
    report = weightsvc.restore(other := with_adapter(), tmp_path / "m.keras")
    assert "no LoRA adapters" in str(report)
    np.testing.assert_allclose(other(X), model(X), atol=1e-6)
    assert trained(other).layers[0].lora_kernel_b.numpy().any()


def test_the_initializer_refuses_to_drop_an_adapter():
    model = with_adapter()
    saved = weightsvc.save(model, "net")
    with pytest.raises(MismatchError, match="LoRA adapter"):
        compiled(kernel_initializer=weightsvc.restore_initializer(saved))
    base = compiled(kernel_initializer=weightsvc.restore_initializer(saved, "kernel"))
    np.testing.assert_array_equal(base.layers[0].kernel, saved["first/kernel"][...])


def state_of(optimizer):
    variables = optimizer.variables
    return [variable.numpy().tolist() for variable in (variables() if callable(variables) else variables)]


@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("outcome", ["dry run", "refused", "unreadable"])
def test_a_restore_that_assigns_nothing_leaves_the_optimizer_unbuilt(kind, outcome):
    library, optimizer = OPTIMIZERS[kind]

    def with_frozen_layer(optimizer):
        model = compiled(library)
        model.layers[0].trainable = False
        model.compile(optimizer, "mse", run_eagerly=True)
        return model

    saved_with = library.optimizers.SGD(0.1, 0.9) if outcome == "refused" else optimizer(0.1)
    saved = weightsvc.save(trained(with_frozen_layer(saved_with), 1), "net")
    model = with_frozen_layer(optimizer(0.1))
    before = state_of(model.optimizer)
    if outcome == "dry run":
        weightsvc.restore(model, saved, optimizer=True, dry_run=True)
    elif outcome == "refused":
        with pytest.raises(MismatchError, match="Cannot restore the optimizer"):
            weightsvc.restore(model, saved, optimizer=True)
    else:
        with pytest.raises(MismatchError, match="cannot hold"):
            weightsvc.restore(model, with_huge_bias(saved), optimizer=True, cast=True)
    assert state_of(model.optimizer) == before

    # An optimizer that had been built for the second layer alone would refuse the first.
    model.layers[0].trainable = True
    model.compile(model.optimizer, "mse", run_eagerly=True)
    kernel = model.layers[0].get_weights()[0]
    assert (trained(model, 1).layers[0].get_weights()[0] != kernel).any()


def with_huge_bias(saved):
    """Return the version with a bias that plans well, but fails in its cast."""
    values = {
        standalone_entry(variable): variable for variable in (*saved.values(), *hidden_variables(saved))
    }
    [entry] = [entry for entry in values if entry.name == "second/bias"]
    huge = {dataclasses.replace(entry, dtype="float64"): [np.full(3, 1e300)]}
    in_order = {}
    for other, variable in values.items():
        in_order |= huge if other is entry else {other: variable}
    return checkpoint_from_entries("huge", in_order, origin_of(saved))


@pytest.mark.parametrize("library", [keras, tf_keras])
def test_a_schedule_needs_no_config(library):
    class Warmup(library.optimizers.schedules.LearningRateSchedule):
        def __call__(self, step):
            return 0.01 * tf.cast(step + 1, tf.float32)

    model, fresh = (compiled(library, library.optimizers.Adam(Warmup())) for _ in range(2))
    weightsvc.restore(fresh, weightsvc.save(trained(model), "net"), optimizer=True)
    assert_same_next_steps(fresh, model)


class Slots:
    def __init__(self):
        self.velocities = []


class WithHelpers(keras.optimizers.Optimizer):
    """Keeps its state in an object of its own, beside something that cannot be copied."""

    def __init__(self):
        super().__init__(0.1)
        self.slots, self.hooks = Slots(), {"lock": threading.Lock()}

    def build(self, variables):
        super().build(variables)
        self.slots.velocities += [self.add_variable_from_reference(variable) for variable in variables]

    def update_step(self, gradient, variable, learning_rate):
        velocity = self.slots.velocities[self._get_variable_index(variable)]
        velocity.assign(0.9 * velocity - learning_rate * gradient)
        variable.assign_add(velocity)


def several_optimizers():
    optimizers = keras.optimizers
    if not hasattr(optimizers, "MultiOptimizer"):
        pytest.skip("This Keras has no MultiOptimizer.")
    by_pattern = {".*bias": optimizers.SGD(0.1, momentum=0.9)}
    return optimizers.MultiOptimizer(optimizers.OptimizerMap(optimizers.Adam(0.1), by_pattern))


@pytest.mark.parametrize("optimizer", [WithHelpers, several_optimizers])
def test_an_optimizer_that_keeps_its_state_in_other_objects(optimizer):
    model, fresh = (compiled(optimizer=optimizer()) for _ in range(2))
    saved = weightsvc.save(trained(model), "net")
    before = state_of(fresh.optimizer)
    weightsvc.restore(fresh, saved, optimizer=True, dry_run=True)
    assert state_of(fresh.optimizer) == before
    weightsvc.restore(fresh, saved, optimizer=True)
    assert_same_next_steps(fresh, model)
