"""The coordinator that test_distributed.py runs. It starts two parameter servers and a worker."""

import functools
import os
import threading
import tracemalloc

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras

import weightsvc
from tests.frameworks.tensorflow.cluster import fork, report
from tests.frameworks.watched import Watched
from tests.values import counting
from weightsvc._checkpoint.checkpoint import hidden_variables
from weightsvc._frameworks import run_saver
from weightsvc._frameworks.tensorflow import parameter_servers

CLUSTER = tf.train.ClusterSpec({"ps": ["127.0.0.1:2001", "127.0.0.1:2002"], "worker": ["127.0.0.1:2003"]})
TABLE = counting(30, 4)
IDS, TARGETS = [0, 11, 29, 16], [[1.0], [2.0], [3.0], [4.0]]
OPTIMIZERS = {"adam": tf_keras.optimizers.Adam, "legacy": tf_keras.optimizers.legacy.Adam}


class Cluster:
    """A strategy whose number of shards can change from one model to the next."""

    def __init__(self):
        resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(CLUSTER, rpc_layer="grpc")
        self.strategy = tf.distribute.ParameterServerStrategy(
            resolver, lambda shape, dtype, axis=0: [self.shards, 1]
        )
        self.coordinator = tf.distribute.coordinator.ClusterCoordinator(self.strategy)

    def scope(self, shards):
        self.shards = shards
        return self.strategy.scope()

    def model(self, shards, optimizer="adam", initializer="uniform", rows=30):
        with self.scope(shards):
            embed = tf_keras.layers.Embedding(rows, 4, initializer, name="embed")
            model = tf_keras.Sequential(
                [tf_keras.Input((), dtype="int32"), embed, tf_keras.layers.Dense(1, name="head")]
            )
            model.compile(OPTIMIZERS[optimizer](0.1), "mse")
        return model

    def module(self, shards, optimizer):
        with self.scope(shards):
            return tf.train.Checkpoint(
                table=tf.Variable(TABLE, name="table"), optimizer=OPTIMIZERS[optimizer](0.1)
            )

    def schedule(self, step, times=1):
        function = tf.function(lambda: self.strategy.run(step), autograph=False)
        for _ in range(times):
            self.coordinator.schedule(function)

    def train(self, model, times=1):
        """Schedule steps of a Keras model, or of a module with a table, and do not wait for them."""

        def step():
            with tf.GradientTape() as tape:
                if isinstance(model, tf_keras.Model):
                    weights, output = model.trainable_variables, model(tf.constant(IDS))
                else:
                    weights = tf.nest.flatten(model.table, expand_composites=True)
                    output = tf.nn.embedding_lookup(model.table, IDS)
                loss = tf.reduce_sum((output - TARGETS) ** 2)
            model.optimizer.apply_gradients(zip(tape.gradient(loss, weights), weights, strict=True))

        self.schedule(step, times)

    def table_of(self, model):
        self.coordinator.join()
        return tf.convert_to_tensor(
            model.table if hasattr(model, "table") else model.layers[0].embeddings
        ).numpy()

    def next_table(self, model):
        self.train(model)
        return self.table_of(model)


def fit(model, callback, epochs=2, steps=4):
    def batches(_):
        return tf.data.Dataset.from_tensors((IDS, TARGETS)).repeat()

    data = tf_keras.utils.experimental.DatasetCreator(batches)
    model.fit(data, epochs=epochs, steps_per_epoch=steps, verbose=0, callbacks=[callback])


def a_model_goes_on_with_another_number_of_shards(cluster, optimizer):
    old = cluster.model(3, optimizer)
    cluster.train(old, 3)
    version = weightsvc.save(old, "net")
    assert [shape for _, shape in version["embed/embeddings"].parts] == [(10, 4)] * 3
    path = tf.train.Checkpoint(old).save("run/ckpt")
    expected = cluster.next_table(old)

    for shards, source in [(2, version), (1, version), (3, path), (2, path)]:
        new = cluster.model(shards, optimizer)
        weightsvc.restore(new, source, optimizer=True)
        np.testing.assert_array_equal(cluster.next_table(new), expected)
    # By now the optimizer is built, and so is restored without being asked for.
    weightsvc.restore(new, version, since=version)
    np.testing.assert_array_equal(cluster.next_table(new), expected)
    with cluster.scope(2):
        loaded = weightsvc.load_model(version)
    np.testing.assert_array_equal(cluster.next_table(loaded), expected)
    assert weightsvc.load_model(version).optimizer.iterations == 3


def a_module_goes_on_with_another_number_of_shards(cluster, optimizer):
    old = cluster.module(3, optimizer)
    cluster.train(old, 3)
    version = weightsvc.save(old, "module")
    path = old.save("module/ckpt")
    expected = cluster.next_table(old)

    for shards, source in [(2, version), (1, version), (2, path)]:
        new = cluster.module(shards, optimizer)
        with cluster.scope(shards):
            weightsvc.restore(new, source)
        before_any_step = weightsvc.save(new, "module")
        np.testing.assert_array_equal(cluster.next_table(new), expected)
    weightsvc.restore(old, before_any_step)
    np.testing.assert_array_equal(cluster.next_table(old), expected)
    version.export(f"{optimizer}.ckpt")
    new.read(f"{optimizer}.ckpt").expect_partial()
    np.testing.assert_array_equal(cluster.next_table(new), expected)


def a_checkpoint_without_names_is_not_matched_after_a_layer_has_gone(cluster):
    with cluster.scope(2):
        three, two = (
            tf_keras.Sequential(
                [tf_keras.Input((4,)), *(tf_keras.layers.Dense(4, name=name) for name in names)]
            )
            for names in ("abc", "ac")
        )
    path = tf.train.Checkpoint(three).save("layers/ckpt")
    with pytest.raises(weightsvc.MismatchError):
        weightsvc.restore(two, path)
    weightsvc.restore(two, path, {"a": "layer_with_weights-0", "c": "layer_with_weights-2"})
    np.testing.assert_array_equal(two.layers[1].kernel.numpy(), three.layers[2].kernel.numpy())


def save_version_stores_the_step_that_it_names(cluster):
    model, push, may_push = cluster.model(3), run_saver.push, threading.Event()

    def late_push(*arguments):
        may_push.wait()
        return push(*arguments)

    fit(model, weightsvc.callbacks.SaveVersion("steps", every_epochs=1, every_steps=3))
    versions = weightsvc.connect().versions("steps")
    assert [each.metadata["step"] for each in versions] == [3, 4, 6, 8]
    assert all(each.metadata["loss"] > 0 for each in versions)

    # Training goes on before the upload has read anything.
    callback = weightsvc.callbacks.SaveVersion("late")
    callback.set_model(model)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(run_saver, "push", late_push)
        callback.on_epoch_end(0, {"loss": 1.0})
        assert (cluster.next_table(model) != weightsvc.open("steps:4")["embed/embeddings"][...]).any()
        may_push.set()
        callback.on_train_end()
    late, expected = (weightsvc.open(ref) for ref in ("late:1", "steps:4"))
    for ours, theirs in zip(
        *([*each.values(), *hidden_variables(each)] for each in (late, expected)), strict=True
    ):
        np.testing.assert_array_equal(ours[...], theirs[...])


def each_shard_of_an_initializer_reads_its_slice(cluster):
    reader = Watched({"embed/embeddings": TABLE})
    model = cluster.model(2, initializer=weightsvc.restore_initializer(weightsvc.Checkpoint(reader)))
    assert reader.selections == [(range(15), range(4)), (range(15, 30), range(4))]
    weightsvc.save(model, "start")
    with cluster.scope(2), tf.name_scope("embed"):
        initializer = functools.partial(weightsvc.restore_initializer("start:1"), TABLE.shape)
        variable = tf.Variable(initializer, shape=TABLE.shape, dtype=tf.float32, name="embeddings")
    for table in (variable, model.layers[0].embeddings):
        assert len({shard.device for shard in table.variables}) == 2
        np.testing.assert_array_equal(tf.convert_to_tensor(table), TABLE)
    with pytest.raises(weightsvc.NotFoundError):
        cluster.model(2, initializer=weightsvc.restore_initializer("start:1", "absent"))


def a_failed_read_changes_nothing(cluster):
    class Failing(Watched):
        def read(self, requests):
            if len(self.selections) == 2:
                raise weightsvc.UnavailableError("The disk has gone.")
            return super().read(requests)

    model = cluster.model(3)
    before = cluster.table_of(model)
    with pytest.raises(weightsvc.UnavailableError):
        weightsvc.restore(model.layers[0], weightsvc.Checkpoint(Failing({"embeddings": TABLE})))
    np.testing.assert_array_equal(cluster.table_of(model), before)


def a_table_grows_and_is_cast(cluster):
    model = cluster.model(3, initializer="ones", rows=40)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parameter_servers, "_SLICE_BYTES", 50)
        source = {"embeddings": TABLE.astype("float64")}
        weightsvc.restore(model.layers[0], source, resize={"embeddings": "overlap"}, cast=True)
    np.testing.assert_array_equal(cluster.table_of(model), [*TABLE, *np.ones((10, 4))])


def strings_come_back_in_other_shards(cluster):
    with cluster.scope(3):
        old = tf.Variable(["ant", "", "beetle", "cricket"], name="words")
    with cluster.scope(2):
        new = tf.Variable([""] * 4, name="words")
    weightsvc.restore([new], weightsvc.save([old], "words"))
    assert tf.convert_to_tensor(new).numpy().tolist() == [b"ant", b"", b"beetle", b"cricket"]


def the_coordinator_holds_no_whole_shard(cluster):
    """NumPy tells tracemalloc of its arrays, through which every value passes."""
    shape, shard_bytes = (2 * 160 * 1024, 256), 160 * 2**20
    with cluster.scope(2):
        ones = functools.partial(tf_keras.initializers.Ones(), shape)
        table = tf.Variable(ones, shape=shape, dtype=tf.float32, name="table")
    fetched = []
    to_array = parameter_servers.to_array
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(parameter_servers, "to_array", lambda t: fetched.append(t.shape[0]) or to_array(t))
        tracemalloc.start()
        weightsvc.restore([table], weightsvc.save([table], "large"))
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert peak < shard_bytes
    assert sum(fetched) == shape[0]
    assert max(fetched) <= shape[0] // 20


def keras_3_goes_on_in_a_custom_loop(cluster, shards):
    def make(initializer="uniform"):
        with cluster.scope(shards):
            embed = keras.layers.Embedding(30, 4, initializer, name="embed")
            model = keras.Sequential([keras.Input((), dtype="int32"), embed])
            model.compile(keras.optimizers.Adam(0.1), "mse")
        return model

    def next_table(model):
        def step():
            with tf.GradientTape() as tape:
                loss = tf.reduce_sum(model(tf.constant(IDS)) ** 2)
            model.optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)

        cluster.schedule(step)
        return cluster.table_of(model)

    old, new = make(), make()
    if shards == 1:
        next_table(old)
    version = weightsvc.save(old, "keras3")
    weightsvc.restore(new, version, optimizer=shards == 1)
    for model in (new, make(weightsvc.restore_initializer(version))):
        np.testing.assert_array_equal(cluster.table_of(model), cluster.table_of(old))
    if shards == 1:
        np.testing.assert_array_equal(next_table(new), next_table(old))


CHECKS = [
    *[(a_model_goes_on_with_another_number_of_shards, name) for name in OPTIMIZERS],
    *[(a_module_goes_on_with_another_number_of_shards, name) for name in OPTIMIZERS],
    (a_checkpoint_without_names_is_not_matched_after_a_layer_has_gone,),
    (save_version_stores_the_step_that_it_names,),
    (each_shard_of_an_initializer_reads_its_slice,),
    (a_failed_read_changes_nothing,),
    (a_table_grows_and_is_cast,),
    (strings_come_back_in_other_shards,),
    (the_coordinator_holds_no_whole_shard,),
    (keras_3_goes_on_in_a_custom_loop, 1),
    (keras_3_goes_on_in_a_custom_loop, 2),
]


def serve(job, index):
    tf.distribute.Server(CLUSTER, job, index, protocol="grpc").join()


if __name__ == "__main__":
    for job in CLUSTER.jobs:
        for index in CLUSTER.task_indices(job):
            fork(serve, job, index)
    report(CHECKS, Cluster())
    # Closing the connection to a cluster takes longer than all of this.
    os._exit(0)
