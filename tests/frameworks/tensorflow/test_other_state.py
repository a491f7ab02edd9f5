"""What tf.train.Checkpoint keeps of a module beside its variables."""

import keras
import numpy as np
import pytest
import sonnet as snt
import tensorflow as tf
import tf_keras

import weightsvc
from weightsvc import FormatError, MismatchError
from weightsvc._checkpoint.memory import checkpoint_from_values

SLOW = pytest.mark.slow


class Position(tf.train.experimental.PythonState):
    text = "start"

    def serialize(self):
        return self.text

    def deserialize(self, string_value):
        self.text = tf.compat.as_str(string_value)


class Run(tf.Module):
    def __init__(self, steps):
        self.w = tf.Variable([1.0, 2.0])
        self.optimizer = tf_keras.optimizers.legacy.Adam(0.1)
        self.table = tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, -1)
        self.dense = tf.lookup.experimental.DenseHashTable(tf.int64, tf.float32, 0.0, -1, -2, 16)
        self.position = Position()
        self.data = iter(tf.data.Dataset.range(100).shuffle(10, seed=1))
        self.labels = tf.data.Dataset.range(100).as_numpy_iterator()
        for step in range(steps):
            self.step()
            self.table.insert([f"id{steps}-{step}"], tf.constant([step], tf.int64))
            self.dense.insert(tf.constant([step], tf.int64), [steps + 0.5])
            next(self.data), next(self.labels)
            self.position.text = f"after {step}"

    def step(self):
        self.optimizer.apply_gradients([(self.w * self.w, self.w)])
        return self.w.numpy()


def pushed(root, folder):
    return weightsvc.save(weightsvc.open(tf.train.Checkpoint(root).save(f"{folder}/run")), "run")


SAVERS = {
    "save": lambda run, _: (weightsvc.save(run, "run"), None),
    "checkpoint": lambda run, folder: (tf.train.Checkpoint(run).save(str(folder / "run")), None),
    "pushed": lambda run, folder: (pushed(run, folder), None),
    "within": lambda run, folder: (tf.train.Checkpoint(run=run, n=tf.Variable(1)).save(f"{folder}/r"), "run"),
}


def assert_goes_on_alike(other, run):
    assert other.table.lookup(tf.constant(["id3-2", "id1-0"])).numpy().tolist() == [2, -1]
    assert other.dense.lookup(tf.constant([0, 2], tf.int64)).numpy().tolist() == [3.5, 3.5]
    assert other.position.text == "after 2"
    assert [int(next(other.data)) for _ in range(20)] == [int(next(run.data)) for _ in range(20)]
    assert next(other.labels) == 3
    np.testing.assert_array_equal(other.step(), run.step())


@pytest.mark.parametrize("steps", [0, pytest.param(1, marks=SLOW)])
@pytest.mark.parametrize("saver", SAVERS)
def test_slots_tables_iterators_and_python_state_are_carried(saver, steps, tmp_path):
    source, scope = SAVERS[saver](run := Run(3), tmp_path)
    report = weightsvc.restore(other := Run(steps), source, scope)
    assert set(report.unused) <= {"n", "save_counter"}
    assert_goes_on_alike(other, run)


@pytest.mark.parametrize(
    "saver", ["save", *(pytest.param(each, marks=SLOW) for each in ("checkpoint", "pushed"))]
)
def test_tensorflow_restores_all_of_an_export(saver, tmp_path):
    source, _ = SAVERS[saver](run := Run(3), tmp_path)
    weightsvc.open(source).export(tmp_path / "out.ckpt")
    status = tf.train.Checkpoint(other := Run(0)).read(str(tmp_path / "out.ckpt")).expect_partial()
    assert_goes_on_alike(other, run)
    status.assert_existing_objects_matched()


def test_that_state_is_not_listed():
    assert not [name for name in weightsvc.save(Run(1), "run") if "SLOT" in name or "table" in name]


def test_other_formats_and_scopes_lose_a_table_only_if_partial(tmp_path):
    version = weightsvc.save(
        tf.train.Checkpoint(run=Run(1), head=tf.train.Checkpoint(b=tf.Variable(1))), "run"
    )
    with pytest.raises(FormatError, match=r"table-keys.*only \.ckpt.*partial=True"):
        version.export(tmp_path / "out.npz")
    with pytest.raises(FormatError, match=r"table-keys.*a scope has no place.*partial=True"):
        version.scope("run").export(tmp_path / "out.ckpt")
    with pytest.raises(FormatError, match="a scope has no place"):
        weightsvc.save(version.scope("run"), "part")
    assert not list(tmp_path.glob("out*"))
    version.scope("head").export(tmp_path / "head.npz")
    version.export(tmp_path / "out.npz", partial=True)
    assert list(weightsvc.open(tmp_path / "out.npz")) == list(version)


@pytest.mark.parametrize(
    "path", ["table", *(pytest.param(each, marks=SLOW) for each in ("position", "data"))]
)
def test_state_that_the_source_lacks_is_refused(path):
    delattr(old := Run(3), path)
    source = weightsvc.save(old, "run")
    with pytest.raises(MismatchError, match=rf"missing +{path} +the source has no state(?s:.*)strict=False"):
        weightsvc.restore(run := Run(0), source)
    assert (run.w.numpy().tolist(), int(run.dense.size()), run.optimizer.variables()) == ([1, 2], 0, [])
    assert weightsvc.restore(run, source, strict=False).missing == [path]
    assert weightsvc.restore(Run(0), source, {"": "", path: None}).missing == []


def test_a_version_without_an_object_graph_still_gives_its_slots_and_tables():
    state = {
        "t/.ATTRIBUTES/-keys": [b"a"],
        "t/.ATTRIBUTES/-values": [4],
        "w/.OPTIMIZER_SLOT/o/momentum": np.float32(5),
    }
    hidden = {f".weightsvc/tensorflow/{key}": value for key, value in state.items()}
    table = tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, -1)
    run = tf.train.Checkpoint(w=tf.Variable(0.0), t=table, o=tf.compat.v1.train.MomentumOptimizer(0.1, 0.9))
    weightsvc.restore(run, checkpoint_from_values({"w": np.float32(3)}, hidden=hidden))
    assert (int(table.lookup(tf.constant("a"))), float(run.o.get_slot(run.w, "momentum"))) == (4, 5)


def test_slots_that_the_source_lacks_are_refused():
    run = tf.train.Checkpoint(w=tf.Variable(1.0), optimizer=tf.compat.v1.train.MomentumOptimizer(0.1, 0.9))
    run.optimizer.apply_gradients([(tf.ones(()), run.w)])
    with pytest.raises(MismatchError, match="lacks its slot 'momentum' of 'w'"):
        weightsvc.restore(run, {"w": np.float32(3)})


def test_an_iterator_over_another_dataset_changes_nothing():
    source, run = weightsvc.save(Run(3), "run"), Run(1)
    run.data, before = iter(tf.data.Dataset.from_tensor_slices([7, 8]).batch(1)), run.w.numpy()
    with pytest.raises(MismatchError, match="does not fit 'data'"):
        weightsvc.restore(run, source)
    assert (int(run.table.size()), run.position.text, next(run.data).numpy().tolist()) == (1, "after 0", [7])
    np.testing.assert_array_equal(run.w, before)


def test_an_iterator_that_tensorflow_cannot_save_is_left_out_only_if_partial():
    dataset = tf.data.Dataset.from_generator(lambda: range(3), output_signature=tf.TensorSpec((), tf.int64))
    run = tf.train.Checkpoint(w=tf.Variable(1.0), data=iter(dataset))
    next(run.data)
    with pytest.raises(FormatError, match=r"TensorFlow cannot save it.*partial=True"):
        weightsvc.save(run, "run")
    assert list(weightsvc.save(run, "run", partial=True)) == ["w"]


@SLOW
@pytest.mark.parametrize("library", [keras, tf_keras])
def test_a_table_in_a_keras_layer_is_carried(library, tmp_path):
    class Ids(library.layers.Layer):
        def __init__(self, **options):
            super().__init__(**options)
            self.table = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, 0.0)

        def call(self, ids):
            return tf.reshape(self.table.lookup(ids), (-1, 1))

    def build():
        layers = [library.Input((1,), dtype="int64"), Ids(name="ids"), library.layers.Dense(1, name="head")]
        return library.Sequential(layers)

    old, ids = build(), tf.constant([[3], [4]], tf.int64)
    old.layers[0].table.insert(ids[0], [7.0])
    version = weightsvc.save(old, "net")
    for source in (version, tf.train.Checkpoint(old).save(str(tmp_path / "run"))):
        weightsvc.restore(new := build(), source)
        np.testing.assert_array_equal(new(ids), old(ids))
    np.testing.assert_array_equal(weightsvc.load_model(version, custom_objects={"Ids": Ids})(ids), old(ids))
    with pytest.raises(MismatchError, match=r"missing +ids/table"):
        weightsvc.restore(build(), dict(version))
    weightsvc.restore(build(), dict(version), {"": "", "ids/table": None})


def test_a_module_that_has_not_made_its_variables_is_refused():
    def build():
        return tf.train.Checkpoint(step=tf.Variable(1), net=snt.Linear(2))

    (old := build()).net(tf.ones((1, 2)))
    with pytest.raises(MismatchError, match=r"net +it has no variables yet"):
        weightsvc.restore(build(), weightsvc.save(old, "run"))


OPTIMIZERS = {
    "keras": lambda: keras.optimizers.Adam(0.1),
    "keras scaled": lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam(0.1), 2.0, 3),
    "tf-keras": lambda: tf_keras.optimizers.Adam(0.1, jit_compile=False),
    "tf-keras scaled": lambda: tf_keras.mixed_precision.LossScaleOptimizer(OPTIMIZERS["tf-keras"]()),
    "legacy": lambda: tf_keras.optimizers.legacy.Nadam(0.1),
    "legacy scaled": lambda: tf_keras.mixed_precision.LossScaleOptimizer(OPTIMIZERS["legacy"]()),
    "v1": lambda: tf.compat.v1.train.AdamOptimizer(0.1),
    "sonnet": lambda: snt.optimizers.Adam(0.1),
}


class Training(tf.Module):
    def __init__(self, kind, steps=0, names=("z", "a")):
        # The weights lie so deep that Keras 3's optimizer has a shorter path to them.
        weights = {name: tf.Variable([1.0, -start], name=f"w{name}") for start, name in enumerate(names, 2)}
        self.net = [[[list(weights.values())]]]
        self.optimizer = OPTIMIZERS[kind]() if isinstance(kind, str) else kind
        for _ in range(steps):
            self.step()

    def step(self):
        weights = list(self.net[0][0][0])
        gradients = [weight * weight * weight for weight in weights]
        if isinstance(self.optimizer, snt.Optimizer):
            self.optimizer.apply(gradients, weights)
        else:
            self.optimizer.apply_gradients(list(zip(gradients, weights, strict=True)))
        return tf.stack(weights)


@pytest.mark.parametrize("saver", ["save", pytest.param("within", marks=SLOW)])
@pytest.mark.parametrize(
    "kind",
    [
        "keras",
        "legacy",
        *(pytest.param(kind, marks=SLOW) for kind in OPTIMIZERS if kind not in ("keras", "legacy")),
    ],
)
def test_an_optimizer_resumes_before_its_first_step(kind, saver, tmp_path):
    source, scope = SAVERS[saver](old := Training(kind, 2), tmp_path)
    report = weightsvc.restore(new := Training(kind), source, scope)
    assert set(report.unused) <= {"n", "save_counter"}
    # What waits for the first step is saved too, and TensorFlow's loader finds it.
    weightsvc.save(new, "again").export(tmp_path / "again.ckpt")
    tf.train.Checkpoint(theirs := Training(kind)).read(str(tmp_path / "again.ckpt"))
    for _ in range(2):
        np.testing.assert_array_equal([new.step(), theirs.step()], [old.step()] * 2)


@SLOW
@pytest.mark.parametrize("kind", OPTIMIZERS)
def test_the_last_restore_counts_and_a_dry_one_does_not(kind):
    early, late = Training(kind, 1), Training(kind, 3)
    first, second = weightsvc.save(early, "run"), weightsvc.save(late, "run")
    weightsvc.restore(dry := Training(kind), first, dry_run=True)
    np.testing.assert_array_equal(dry.step(), Training(kind).step())
    weightsvc.restore(new := Training(kind), second)
    weightsvc.restore(new, first)
    np.testing.assert_allclose(tf.function(new.step, autograph=False)(), early.step(), rtol=1e-6)


@SLOW
def test_numbered_state_is_never_given_to_other_weights_or_another_optimizer():
    source = weightsvc.save(old := Training("sonnet", 1), "run")
    named = tf.train.Checkpoint(z=old.net[0][0][0][0], a=old.net[0][0][0][1], optimizer=old.optimizer)
    smaller = tf.train.Checkpoint(a=tf.Variable([0.0, 0.0]), optimizer=OPTIMIZERS["sonnet"]())
    with pytest.raises(MismatchError, match="the model lacks 'z'"):
        weightsvc.restore(smaller, weightsvc.save(named, "run"))
    with pytest.raises(MismatchError, match="'net/0/0/0/0' would not be as stored"):
        weightsvc.restore(Training("sonnet"), source, {"": "", "net/0/0/0/0": None})
    with pytest.raises(MismatchError, match="it is SGD, but the stored state is that of 'adam'"):
        weightsvc.restore(
            Training(keras.optimizers.SGD(0.1, 0.9)), weightsvc.save(Training("keras", 1), "run")
        )


@pytest.mark.skipif(tf.__version__.startswith("2.18."), reason="its legacy optimizers cannot train shards")
def test_the_slots_of_every_shard_are_carried():
    def build(sizes):
        shards = [tf.Variable(tf.ones(size)) for size in sizes]
        optimizer = tf_keras.optimizers.legacy.SGD(0.1, 0.9)
        return tf.train.Checkpoint(w=tf.__internal__.distribute.ShardedVariable(shards), optimizer=optimizer)

    def step(run):
        gradients = tf.split(tf.range(4.0), [len(shard.numpy()) for shard in run.w.variables])
        run.optimizer.apply_gradients(list(zip(gradients, run.w.variables, strict=True)))
        return tf.concat(run.w.variables, 0)

    step(old := build([1, 3]))
    weightsvc.restore(new := build([2, 2]), weightsvc.save(old, "run"))
    np.testing.assert_array_equal(step(new), step(old))


def test_bookkeeping_and_the_top_level_are_never_left_over(tmp_path):
    path = tf.train.Checkpoint(w=tf.Variable(3.0), step=tf.Variable(9)).save(str(tmp_path / "run"))
    report = weightsvc.restore(variables := {"w": tf.Variable(0.0)}, path)
    assert (float(variables["w"]), sorted(report.unused)) == (3, ["save_counter", "step"])
