"""What the framework's own loader restores into the model that wrote it, `restore` restores too."""

import functools
import itertools

import h5py
import keras
import numpy as np
import pytest
import tf_keras

import weightsvc
from tests.frameworks.crossed import crossed
from tests.frameworks.keras.generated import IDS, WRITERS, generated, restart_automatic_names
from tests.frameworks.models import finalized, randomised

pytestmark = [
    pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning"),
    pytest.mark.filterwarnings("ignore:You are saving your model as an HDF5 file"),
    pytest.mark.filterwarnings("ignore:.*holds no vocabulary"),
]


def pytest_generate_tests(metafunc):
    """Two seeds have every kind of layer between them. Those that --parity-seeds adds are never slow."""
    if "seed" in metafunc.fixturenames:
        count, libraries = metafunc.config.getoption("parity_seeds"), [keras, tf_keras]
        cases = crossed(range(min(count, 2)), libraries, WRITERS)
        cases += itertools.product(range(2, count), libraries, WRITERS)
        metafunc.parametrize(("seed", "library", "writer"), cases)


@functools.lru_cache(1)
def two_equal_models(library, seed):
    """Return one model for the framework to save and load, and one for `restore`. All writers share them."""
    return generated(library, seed), generated(library, seed)


def state_of(model):
    """Return the weights as lists, without a LoRA layer's first factor, which only Keras's loader zeroes."""
    weights = [w for w in model.weights if hasattr(w, "numpy") and "lora_kernel_a" not in w.name]
    return [weight.numpy().tolist() for weight in weights]


def name_by_position(model, name):
    """Return what a file without layer names calls a layer: "functional_1" is the second Functional."""
    kind = type(model.get_layer(name))
    number = [layer.name for layer in model.layers if type(layer) is kind].index(name)
    return kind.__name__.lower() + (f"_{number}" if number else "")


def test_restore_agrees_with_the_frameworks_loader(seed, library, writer, tmp_path):
    theirs, ours = two_equal_models(library, seed)
    trained_output = randomised(theirs)(IDS)
    written = WRITERS[writer](theirs, tmp_path)
    written.load(randomised(theirs))
    expected_output, expected_state = finalized(theirs)(IDS), state_of(theirs)
    np.testing.assert_allclose(expected_output, trained_output, rtol=1e-4)

    scopes = {part: f"{written.scope}/{part}" if written.scope else part for part in ("encoder", "decoder")}
    has_layer_names = not (writer == ".weights.h5" and library is tf_keras)
    for source in (written.path, weightsvc.save(weightsvc.open(written.path), "net")):
        weightsvc.restore(randomised(ours), source, written.scope)
        assert state_of(ours) == expected_state
        np.testing.assert_array_equal(ours(IDS), expected_output)

        # Each part restores as a model of its own, and then through the model around it.
        for part, scope in scopes.items():
            stored_scope = scope if has_layer_names else name_by_position(ours, part)
            weightsvc.restore(randomised(ours.get_layer(part)), source, stored_scope)
            assert state_of(ours) == expected_state
        for part, scope in scopes.items():
            weightsvc.restore(randomised(ours), source, {part: scope})
            assert state_of(ours.get_layer(part)) == state_of(theirs.get_layer(part))


def with_attributes(library):
    class Net(library.Model):
        def __init__(self):
            super().__init__()
            # One attribute sorts after `layers`, and one before.
            self.out, self.hidden = library.layers.Dense(3), library.layers.Dense(3)

        def call(self, x):
            return self.out(self.hidden(x))

    model = Net()
    model(np.ones((1, 3), "float32"))
    return model


def with_a_shared_layer(library):
    shared, own, head = (library.layers.Dense(3, name=name) for name in ("shared", "own", "head"))
    tower = library.Sequential([library.Input((3,)), shared, own], name="tower")
    x = library.Input((3,))
    return library.Model(x, head(shared(tower(x))))


@pytest.mark.parametrize("library", [keras, tf_keras])
@pytest.mark.parametrize("writer", [".keras", ".weights.h5"])
@pytest.mark.parametrize("build", [with_attributes, with_a_shared_layer])
def test_a_layer_that_is_stored_elsewhere_does_not_shift_the_others(build, writer, library, tmp_path):
    restart_automatic_names(library)
    path = WRITERS[writer](trained := randomised(build(library)), tmp_path).path
    restart_automatic_names(library)
    weightsvc.restore(model := build(library), path)
    assert state_of(model) == state_of(trained)


@pytest.mark.parametrize("library", [keras, tf_keras])
def test_the_copies_of_a_shared_layer_are_left_over_only_if_they_differ(library, tmp_path):
    path = WRITERS[".h5"](trained := randomised(with_a_shared_layer(library)), tmp_path).path
    model = with_a_shared_layer(library)
    assert not weightsvc.restore(model, path).unused
    assert state_of(model) == state_of(trained)

    key = next(v.key for v in weightsvc.open(path).values() if v.name.startswith("shared/"))
    with h5py.File(path, "r+") as file:
        file[key][...] = 0
    with pytest.raises(weightsvc.MismatchError, match="left over"):
        weightsvc.restore(model, path)


def test_an_exported_adapter_counts_once(tmp_path):
    def build():
        return keras.Sequential([keras.Input((3,)), keras.layers.Dense(3, name="d", lora_rank=2)])

    weightsvc.save(trained := randomised(build()), "net").export(path := tmp_path / "net.keras")
    weightsvc.restore(model := build(), path)
    assert state_of(model) == state_of(weightsvc.load_model(path)) == state_of(trained)


def chain(library, *names):
    return randomised(
        library.Sequential([library.Input((3,)), *(library.layers.Dense(3, name=n) for n in names)])
    )


@pytest.mark.parametrize("library", [keras, tf_keras])
@pytest.mark.parametrize("names", [("new", "a", "b", "head"), ("b", "head")])
def test_an_object_graph_goes_by_names_when_layers_come_or_go(names, library, tmp_path):
    written = WRITERS["manager"](trained := chain(library, "a", "b", "head"), tmp_path)
    report = weightsvc.restore(model := chain(library, *names), written.path, written.scope, strict=False)
    assert set(report.missing) <= {"new/kernel", "new/bias"}
    assert state_of(model)[-4:] == state_of(trained)[-4:]


@pytest.mark.parametrize("library", [keras, tf_keras])
def test_a_new_head_with_an_automatic_name_stays_fresh(library, tmp_path):
    path = WRITERS["checkpoint"](chain(library, "dense", "dense_1"), tmp_path).path
    report = weightsvc.restore(chain(library, "dense", "dense_2"), path, strict=False)
    assert report.missing == ["dense_2/kernel", "dense_2/bias"]


def test_a_layer_that_is_left_alone_shifts_no_numbers():
    model = chain(keras, "dense", "dense_1", "dense_2")
    report = weightsvc.restore(model, weightsvc.save(model, "net"), {"": "", "dense_1": None})
    assert report.skipped == ["dense_1/kernel", "dense_1/bias"]


@pytest.mark.parametrize("library", [keras, tf_keras])
def test_a_layer_may_write_its_weights_in_an_order_of_its_own(library, tmp_path):
    class Reversed(library.layers.Layer):
        def build(self, shape):
            self.a, self.b = (self.add_weight(name=name, shape=(3,)) for name in "ab")

        def call(self, x):
            return x * self.a + self.b

        def save_own_variables(self, store):
            store["0"], store["1"] = self.b.numpy(), self.a.numpy()

    trained, model = (library.Sequential([library.Input((3,)), Reversed(name="own")]) for _ in range(2))
    weightsvc.restore(model, WRITERS[".weights.h5"](trained, tmp_path).path)
    assert state_of(model) == state_of(trained)
