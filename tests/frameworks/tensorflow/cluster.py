"""Programs that test_distributed.py runs as real processes on loopback."""

import fcntl
import functools
import json
import os
import socket
import struct
import subprocess
import sys

import keras
import numpy as np
import tensorflow as tf

import weightsvc
from tests.values import counting

COMMAND = [sys.executable, "-m", "tests.frameworks.tensorflow.cluster"]
TABLE = counting(30, 4)


def serve(cluster, job, index):
    tf.distribute.Server(tf.train.ClusterSpec(cluster), job, index, protocol="grpc").join()


def bring_up_loopback():
    """Switch on the loopback interface, which is off in a new network namespace."""
    set_flags, up = 0x8914, 1
    with socket.socket() as handle:
        fcntl.ioctl(handle, set_flags, struct.pack("16sh22x", b"lo", up))


def chief(ref):
    """Save an embedding from 3 shards, and restore it into 2 in each of the ways there are."""
    bring_up_loopback()
    cluster = {"ps": ["127.0.0.1:2001", "127.0.0.1:2002"], "worker": ["127.0.0.1:2003"]}
    for job, tasks in cluster.items():
        for index in range(len(tasks)):
            subprocess.Popen(
                [*COMMAND, "serve", json.dumps([cluster, job, index])], stdout=subprocess.DEVNULL
            )
    import tf_keras

    from tests.frameworks.watched import Watched

    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
        tf.train.ClusterSpec(cluster), rpc_layer="grpc"
    )
    shards = [3]
    strategy = tf.distribute.ParameterServerStrategy(resolver, lambda shape, dtype, axis=0: [shards[0], 1])

    def embedding(initializer):
        with strategy.scope():
            layer = tf_keras.layers.Embedding(*TABLE.shape, initializer, name="embed")
            return tf_keras.Sequential([tf_keras.Input((1,)), layer]), layer.embeddings

    model, table = embedding(tf_keras.initializers.RandomNormal())
    table.assign(TABLE)
    saved = weightsvc.save(model, ref)["embed/embeddings"]
    assert [shape for _, shape in saved.parts] == [(10, 4)] * 3

    shards[0] = 2
    reader = Watched({"embed/embeddings": saved})
    tables = [embedding(weightsvc.restore_initializer(weightsvc.Checkpoint(reader)))[1]]
    assert reader.selections == [(range(15), range(4)), (range(15, 30), range(4))]
    with strategy.scope(), tf.name_scope("embed"):
        initializer = functools.partial(weightsvc.restore_initializer(ref), TABLE.shape)
        tables.append(tf.Variable(initializer, shape=TABLE.shape, dtype=tf.float32, name="embeddings"))
    model, table = embedding("zeros")
    weightsvc.restore(model, ref)
    tables.append(table)
    for table in tables:
        assert len({shard.device for shard in table.variables}) == 2
        np.testing.assert_array_equal(tf.convert_to_tensor(table), TABLE)

    try:
        embedding(weightsvc.restore_initializer(ref, "absent"))
    except weightsvc.NotFoundError:
        print("done", flush=True)
    # Closing the connection to a cluster takes longer than all of this.
    os._exit(0)


def mirrored(ref):
    """Initialize, restore and save a variable that is mirrored on two devices."""
    tf.config.set_logical_device_configuration(
        tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
    )
    with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
        initializer = functools.partial(weightsvc.restore_initializer(ref), TABLE.shape)
        initialized, restored = tf.Variable(initializer, name="table"), tf.Variable(0 * TABLE, name="table")
    weightsvc.restore([restored], ref)
    for copy in (*initialized.values, *restored.values, weightsvc.save([restored], "again")["table"]):
        np.testing.assert_array_equal(copy, TABLE)
    print("done")


def mirrored_optimizer():
    """Resume Keras 3's optimizer on two devices. It makes its variables within one of the replicas."""
    tf.config.set_logical_device_configuration(
        tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
    )
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    with strategy.scope():
        old, new = (
            tf.train.Checkpoint(w=keras.Variable(TABLE), adam=keras.optimizers.Adam()) for _ in range(2)
        )

    def step(run):
        tf.function(lambda: strategy.run(lambda: run.adam.apply([run.w * run.w], [run.w])), autograph=False)()
        return run.w.value.values

    step(old)
    weightsvc.restore(new, weightsvc.save(old, "run"))
    np.testing.assert_array_equal(step(new), step(old))
    print("done")


if __name__ == "__main__":
    globals()[sys.argv[1]](*json.loads(sys.argv[2]))
