"""Code that used Sonnet 1's `restore_initializer` changes one import. It can then read a registry too."""

import os
import tempfile

import numpy as np
import tensorflow.compat.v1 as tf

import weightsvc
from weightsvc import restore_initializer  # was: from sonnet import restore_initializer

scratch = tempfile.TemporaryDirectory()
os.environ["WEIGHTSVC_REGISTRY"] = f"{scratch.name}/registry"

with tf.Graph().as_default(), tf.Session() as session:
    with tf.variable_scope("agent/linear", partitioner=tf.fixed_size_partitioner(4)):
        trained = tf.get_variable("w", (10, 6))
    session.run(tf.global_variables_initializer())
    values = session.run(trained.as_tensor())
    path = tf.train.Saver().save(session, f"{scratch.name}/model.ckpt")

with weightsvc.open(path) as checkpoint:
    weightsvc.save(checkpoint, "agent:prod")


def from_student_to_agent(scope):
    return scope.replace("student", "agent")


for source in (path, "agent:prod"):
    with tf.Graph().as_default(), tf.Session() as session:
        with tf.variable_scope("agent/linear"):
            same_scope = tf.get_variable("w", (10, 6), initializer=restore_initializer(source, "w"))
        with tf.variable_scope("student/linear"):
            initializer = restore_initializer(source, "w", from_student_to_agent)
            mapped_scope = tf.get_variable("w", (10, 6), initializer=initializer)
        # Saved as 4 blocks of rows, restored as 3 blocks of columns. Each reads only its own.
        with tf.variable_scope("other", partitioner=tf.fixed_size_partitioner(3, axis=1)):
            initializer = restore_initializer(source, "w", "agent/linear")
            named_scope = tf.get_variable("weights", (10, 6), initializer=initializer).as_tensor()

        session.run(tf.global_variables_initializer())
        for restored in session.run([same_scope, mapped_scope, named_scope]):
            np.testing.assert_array_equal(restored, values)
    print(f"All three kinds of scope give the saved values from {source}.")
scratch.cleanup()
