"""The coordinator's peak memory while it saves and restores a table and Adam's slots on parameter servers.

    python -m benchmarks.parameter_servers [MEBIBYTES_OF_THE_TABLE]

It needs Linux and tf-keras. TensorFlow's servers listen on every interface, so run it only behind a firewall.
"""

import multiprocessing
import os
import re
import sys
import tempfile
import time
from pathlib import Path

import tensorflow as tf
import tf_keras

import weightsvc

CLUSTER = tf.train.ClusterSpec({"ps": ["127.0.0.1:18501", "127.0.0.1:18502"], "worker": ["127.0.0.1:18503"]})
WIDTH = 256


def serve(job, index):
    tf.distribute.Server(CLUSTER, job, index, protocol="grpc").join()


def table_with_adam(mebibytes, shards):
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(CLUSTER, rpc_layer="grpc")
    partitioner = tf.distribute.experimental.partitioners.FixedShardsPartitioner(shards)
    with tf.distribute.ParameterServerStrategy(resolver, partitioner).scope():
        table = tf_keras.layers.Embedding(mebibytes * 2**20 // (4 * WIDTH), WIDTH, name="table")
        model = tf_keras.Sequential([tf_keras.Input((), dtype="int32"), table])
        model.compile("adam", "mse")
    return model


def fill_slots(model):
    """Give the slots random values, since the registry would store equal chunks only once."""
    with model.distribute_strategy.scope():
        model.optimizer.build(model.trainable_variables)
    for slot in model.optimizer.variables[1:]:
        for shard in slot.variables:
            with tf.device(shard.device):
                shard.assign(tf.random.uniform(shard.shape))


def mebibytes_in(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) // 1024


def measure(name, work):
    # This sets the peak back to the present size.
    Path("/proc/self/clear_refs").write_text("5")
    before, start = mebibytes_in("VmRSS"), time.perf_counter()
    work()
    seconds, peak = time.perf_counter() - start, mebibytes_in("VmHWM")
    print(f"{name:<22} {seconds:5.1f} s   peak {peak} MiB, {peak - before} MiB above its start", flush=True)


def save_version(model):
    callback = weightsvc.callbacks.SaveVersion("by_callback", best_tag=None)
    callback.set_model(model)
    callback.on_train_begin()
    callback.on_epoch_begin(0)
    callback.on_epoch_end(0, {})
    callback.on_train_end()


def coordinate(mebibytes):
    print(f"A table of {mebibytes} MiB, and two slots of that size.")
    model = table_with_adam(mebibytes, shards=3)
    fill_slots(model)
    measure("save from 3 shards", lambda: weightsvc.save(model, "table"))
    measure("SaveVersion", lambda: save_version(model))
    resumed = table_with_adam(mebibytes, shards=2)
    measure("restore into 2 shards", lambda: weightsvc.restore(resumed, "table:1", optimizer=True))


if __name__ == "__main__":
    Process = multiprocessing.get_context("fork").Process
    tasks = [(job, index) for job in CLUSTER.jobs for index in CLUSTER.task_indices(job)]
    servers = [Process(target=serve, args=task, daemon=True) for task in tasks]
    coordinator = Process(target=coordinate, args=(int(sys.argv[1]) if sys.argv[1:] else 1024,))
    with tempfile.TemporaryDirectory() as location:
        os.environ["WEIGHTSVC_REGISTRY"] = location
        for process in (*servers, coordinator):
            process.start()
        coordinator.join()
    raise SystemExit(coordinator.exitcode)
