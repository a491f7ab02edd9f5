"""Programs that test_distributed.py runs as real processes, and what its other programs share."""

import functools
import json
import multiprocessing
import sys
import traceback

import keras
import numpy as np
import pytest
import tensorflow as tf

import weightsvc
from tests.values import counting

COMMAND = [sys.executable, "-m", "tests.frameworks.tensorflow.cluster"]
TABLE = counting(30, 4)


def fork(function, *arguments):
    """Run a function in a new process. TensorFlow must not have run an op yet, since that starts threads."""
    process = multiprocessing.get_context("fork").Process(target=function, args=arguments)
    process.start()
    return process


def name_of(check):
    """Return the name of a check, which is a function followed by its own arguments."""
    return "-".join([check[0].__name__, *map(str, check[1:])])


def report(checks, *arguments):
    """Run each check, and print a line of JSON with its name and its traceback, if it has one."""
    for check in checks:
        failure = ""
        try:
            check[0](*arguments, *check[1:])
        except (Exception, pytest.fail.Exception):
            failure = traceback.format_exc()
        print(json.dumps([name_of(check), failure]) + "\n", end="", flush=True)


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
