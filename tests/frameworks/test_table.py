"""One suite for every row of the table of frameworks. test_apart.py runs it for PyTorch and JAX."""

import importlib
import tempfile

import numpy as np
import pytest

import weightsvc
from tests.frameworks.apart import LIBRARY
from tests.frameworks.watched import Watched
from tests.values import assert_same, counting
from weightsvc import Checkpoint, CorruptionError, MismatchError
from weightsvc._frameworks.table import FRAMEWORKS, framework_of


def of_keras(name="keras"):
    library = importlib.import_module(name)
    model = library.Sequential([library.Input((3,)), library.layers.Dense(4, name="dense")])
    return model, lambda held: held.predict_on_batch(np.eye(3, dtype="float32"))


def of_tf_keras():
    return of_keras("tf_keras")


def of_tensorflow():
    import tensorflow as tf

    model = tf.Module()
    model.dense = tf.Module()
    model.dense.kernel, model.dense.bias = tf.Variable(tf.ones((3, 4))), tf.Variable(tf.zeros(4))
    return model, lambda held: held.dense.kernel + held.dense.bias


def of_saved_model():
    import tensorflow as tf

    model, compute = of_tensorflow()
    with tempfile.TemporaryDirectory() as directory:
        tf.saved_model.save(model, directory)
        return tf.saved_model.load(directory), compute


def of_torch():
    import torch

    model = torch.nn.Module()
    model.dense = torch.nn.Module()
    model.dense.kernel = torch.nn.Parameter(torch.ones(3, 4))
    model.dense.register_buffer("bias", torch.zeros(4))
    return model, lambda held: (held.dense.kernel + held.dense.bias).detach().numpy()


def of_jax():
    import jax.numpy as jnp

    tree = {"dense": {"kernel": jnp.ones((3, 4)), "bias": jnp.zeros(4)}}
    return tree, lambda held: held["dense"]["kernel"] + held["dense"]["bias"]


def of_nnx():
    from flax import nnx

    return nnx.Dict(dense=nnx.Linear(3, 4, rngs=nnx.Rngs(0))), lambda held: held.dense(np.eye(3, dtype="f4"))


# Each makes a model with the variables below, and a function that computes kernel + bias with it. They are
# listed under the libraries in whose processes they run.
SAMPLES = {
    "keras.framework": {"tensorflow": [of_keras, of_tf_keras], "torch": [of_keras], "jax": [of_keras]},
    "tf_modules": {"tensorflow": [of_tensorflow]},
    "saved_models": {"tensorflow": [of_saved_model]},
    "torch.framework": {"torch": [of_torch]},
    "jax.framework": {"jax": [of_jax, of_nnx]},
}
VALUES = {"dense/kernel": counting(3, 4), "dense/bias": counting(4, start=100)}
OTHERS = {name: -value for name, value in VALUES.items()}


@pytest.fixture(
    params=[(row, make) for row in FRAMEWORKS for make in SAMPLES[row.module].get(LIBRARY, ())],
    ids=lambda param: param[1].__name__,
)
def sample(request):
    row, make = request.param
    model, compute = make()
    assert type(framework_of(model)).__module__ == f"weightsvc._frameworks.{row.module}"
    return framework_of(model), model, compute


def restored(framework, model, *arguments, **options):
    if framework.is_in_place:
        return model, weightsvc.restore(model, *arguments, **options)
    return weightsvc.restore_tree(model, *arguments, **options)


def assert_holds(framework, model, values):
    for name, shard in shards_of(framework, model).items():
        assert_same(framework.read(shard), values[name])


def shards_of(framework, model):
    return {
        variable.name: next(iter(variable.shards.values())) for variable in framework.walk(model).variables
    }


def assigned(framework, model, values):
    live = framework.walk(model)
    return framework.assign(model, live, [(v.first_shard, values[v.name]) for v in live.variables])


def test_it_claims_no_plain_objects(sample):
    assert not any(map(sample[0].claims, [None, "model", 3, object(), np.ones(3)]))


def test_it_describes_each_variable(sample):
    framework, model, _ = sample
    described = {v.name: (v.shape, v.dtype) for v in framework.walk(model).variables}
    assert described == {name: (value.shape, "float32") for name, value in VALUES.items()}


def test_the_model_computes_with_what_was_assigned(sample):
    framework, model, compute = sample
    assert_same(np.asarray(compute(assigned(framework, model, VALUES))), sum(VALUES.values()))


def test_later_changes_reach_neither_what_was_read_nor_what_was_given(sample):
    framework, model, _ = sample
    given = {name: value.copy() for name, value in VALUES.items()}
    model = assigned(framework, model, given)
    read = {name: framework.read(shard) for name, shard in shards_of(framework, model).items()}
    assigned(framework, model, {name: -value for name, value in VALUES.items()})
    for name, value in VALUES.items():
        assert_same(read[name], value)
        assert_same(given[name], value)


def test_what_is_saved_is_restored(sample, tmp_path):
    framework, model, compute = sample
    registry = weightsvc.connect(tmp_path)
    ref = registry.save(assigned(framework, model, VALUES), "model").ref
    model = assigned(framework, model, {name: -value for name, value in VALUES.items()})
    model, report = restored(framework, model, registry.open(ref))
    assert report.restored == {name: name for name in VALUES}
    assert_same(np.asarray(compute(model)), sum(VALUES.values()))
    registry.save(model, "child")
    assert registry.versions("child")[0].parents == ["model:1"]


def test_a_failure_or_a_dry_run_changes_nothing(sample):
    framework, model, _ = sample
    model = assigned(framework, model, OTHERS)
    for fault, source in {
        "missing": {"dense/kernel": VALUES["dense/kernel"]},
        "shape": VALUES | {"dense/bias": counting(5)},
        "dtype": VALUES | {"dense/bias": counting(4, dtype="float64")},
        "left over": VALUES | {"dense/scale": counting(4)},
    }.items():
        with pytest.raises(MismatchError, match=fault):
            restored(framework, model, source)
    with pytest.raises(MismatchError, match="cannot hold"):
        restored(framework, model, VALUES | {"dense/bias": np.full(4, 1e300)}, cast=True)
    for name in VALUES:
        with pytest.raises(CorruptionError):
            restored(framework, model, Checkpoint(Watched(VALUES, damaged=name)))
    after, report = restored(framework, model, Checkpoint(reader := Watched(VALUES)), dry_run=True)
    assert (set(report.restored), reader.batches) == (set(VALUES), [])
    assert_holds(framework, model, OTHERS)
    assert_holds(framework, after, OTHERS)


def test_without_strict_what_fits_is_restored(sample):
    framework, model, _ = sample
    source = VALUES | {"dense/bias": counting(5)}
    model, report = restored(framework, assigned(framework, model, OTHERS), source, strict=False)
    assert list(report.mismatched) == ["dense/bias"]
    assert_holds(framework, model, VALUES | {"dense/bias": OTHERS["dense/bias"]})


def test_scopes_layouts_casts_and_resizing_apply(sample):
    framework, model, _ = sample
    source = {"fc/kernel": VALUES["dense/kernel"].T, "fc/bias": counting(2, dtype="float64")}
    options = {"layouts": {"*/kernel": "o i -> i o"}, "resize": {"*/bias": "overlap"}, "cast": True}
    model, _ = restored(framework, assigned(framework, model, OTHERS), source, {"dense": "fc"}, **options)
    assert_holds(framework, model, VALUES | {"dense/bias": np.float32([0, 1, -102, -103])})
