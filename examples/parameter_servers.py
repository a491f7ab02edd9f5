"""Train an embedding on 3 shards under ParameterServerStrategy, resume on 2, and get the same next epoch.

It starts two parameter servers and a worker on this machine, and needs tf-keras. TensorFlow's servers listen
on every interface and ask for no password, so run it only behind a firewall.
"""

import multiprocessing
import os
import socket
import tempfile

import numpy as np
import tensorflow as tf
import tf_keras as keras

import weightsvc

ITEMS = 10_000


def free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


def serve(cluster, job, index):
    tf.distribute.Server(cluster, job, index, protocol="grpc").join()


def ranker(cluster, shards):
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(cluster, rpc_layer="grpc")
    partitioner = tf.distribute.experimental.partitioners.FixedShardsPartitioner(shards)
    with tf.distribute.ParameterServerStrategy(resolver, partitioner).scope():
        items = keras.layers.Embedding(ITEMS, 8, name="items")
        model = keras.Sequential([keras.Input((), dtype="int64"), items, keras.layers.Dense(1, name="score")])
        model.compile(keras.optimizers.Adam(0.05), "mse")
    return model


def clicks(_context):
    items = np.arange(0, ITEMS, 100)
    return tf.data.Dataset.from_tensors((items, (items % 3 == 0).astype("float32"))).repeat()


def train(model, epochs, callbacks=None):
    data = keras.utils.experimental.DatasetCreator(clicks)
    history = model.fit(data, epochs=epochs, steps_per_epoch=5, callbacks=callbacks, verbose=0)
    return history.history["loss"][-1]


def coordinate(cluster):
    model = ranker(cluster, shards=3)
    train(model, epochs=2, callbacks=[weightsvc.callbacks.SaveVersion("ranker")])
    with weightsvc.open("ranker:latest") as saved:
        print(f"{saved.ref} has parts at", *(offset for offset, _ in saved["items/embeddings"].parts))

    resumed = ranker(cluster, shards=2)
    weightsvc.restore(resumed, "ranker:latest", optimizer=True)
    losses = train(model, epochs=1), train(resumed, epochs=1)
    print("The next epoch's loss is {:.6f} on 3 shards, and {:.6f} on 2.".format(*losses), flush=True)
    np.testing.assert_allclose(*losses, rtol=1e-6)


if __name__ == "__main__":
    cluster = tf.train.ClusterSpec({"ps": [free_address(), free_address()], "worker": [free_address()]})
    # On a real cluster, each of these is a machine. They are forked before TensorFlow starts any thread.
    Process = multiprocessing.get_context("fork").Process
    tasks = [(job, index) for job in cluster.jobs for index in cluster.task_indices(job)]
    servers = [Process(target=serve, args=(cluster, *task), daemon=True) for task in tasks]
    coordinator = Process(target=coordinate, args=(cluster,))
    with tempfile.TemporaryDirectory() as location:
        # Only the coordinator needs the registry.
        os.environ["WEIGHTSVC_REGISTRY"] = location
        for process in (*servers, coordinator):
            process.start()
        coordinator.join()
    raise SystemExit(coordinator.exitcode)
