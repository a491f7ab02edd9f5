"""When and where a graph reads its sources."""

import gc
import weakref

import numpy as np
import pytest
import tensorflow as tf

import weightsvc
from tests.frameworks.graphs import initial_value, op_types, write_checkpoint
from tests.frameworks.watched import Watched
from tests.values import counting
from weightsvc import Checkpoint, restore_initializer
from weightsvc._checkpoint.memory import checkpoint_from_values as source_of
from weightsvc._frameworks.initializer import series

v1 = tf.compat.v1


def test_each_shard_reads_only_its_slice_and_only_when_it_is_initialized():
    reader = Watched({"table": counting(10, 7)})
    with tf.Graph().as_default():
        initializer = restore_initializer(Checkpoint(reader))
        shards = v1.get_variable(
            "table", (10, 7), initializer=initializer, partitioner=v1.fixed_size_partitioner(3)
        )
        assert reader.selections == []
        np.testing.assert_array_equal(initial_value(list(shards)[1]), counting(10, 7)[4:7])
    assert reader.selections == [(range(4, 7), range(7))]


def test_a_tag_that_moves_does_not_mix_versions_within_a_graph():
    def publish(value):
        weightsvc.save({"a": np.float32(value), "b": np.float32(value)}, "moving:prod").close()

    def make(name):
        return v1.get_variable(name, (), initializer=restore_initializer("moving:prod"))

    publish(1)
    with tf.Graph().as_default():
        first = make("a")
        publish(2)
        assert initial_value([first, make("b")]) == [1, 1]
    with tf.Graph().as_default():
        assert initial_value([make("a"), make("b")]) == [2, 2]


def test_a_directory_stays_on_the_checkpoint_that_was_its_newest(tmp_path):
    def make(name):
        return v1.get_variable(name, (), initializer=restore_initializer(tmp_path))

    write_checkpoint(tmp_path / "step-1", {"a": np.float32(1), "b": np.float32(1)})
    with tf.Graph().as_default():
        first = make("a")
        write_checkpoint(tmp_path / "step-2", {"a": np.float32(2), "b": np.float32(2)})
        assert initial_value([first, make("b")]) == [1, 1]


def test_a_source_is_released_with_its_graph():
    weightsvc.save({"w": counting(2)}, "released").close()
    with tf.Graph().as_default() as graph:
        v1.get_variable("w", (2,), initializer=restore_initializer("released:1"))
    [opened] = [weakref.ref(each.opened.checkpoint) for each in series._by_model_part[id(graph)].values()]
    del graph
    gc.collect()
    assert opened() is None


def test_restore_v2_is_given_the_key_of_an_object_based_checkpoint(tmp_path):
    prefix = tf.train.Checkpoint(net=tf.train.Checkpoint(w=tf.Variable(counting(2, 3)))).write(
        tmp_path / "tf2"
    )
    with tf.Graph().as_default() as graph, v1.variable_scope("net"):
        variable = v1.get_variable("w", (2, 3), initializer=restore_initializer(prefix))
        assert "RestoreV2" in op_types(graph)
        np.testing.assert_array_equal(initial_value(variable), counting(2, 3))


def test_a_file_that_changes_shape_after_the_graph_is_built_is_refused(tmp_path):
    prefix = write_checkpoint(tmp_path / "model", {"w": counting(2, 3)})
    with tf.Graph().as_default():
        variable = v1.get_variable("w", (2, 3), initializer=restore_initializer(prefix))
        write_checkpoint(prefix, {"w": counting(3, 2)})
        with pytest.raises(tf.errors.InvalidArgumentError, match=r"\[3,2\]"):
            initial_value(variable)


def test_a_read_that_fails_fails_the_run():
    with tf.Graph().as_default():
        source = Checkpoint(Watched({"w": counting(2)}, damaged="w"))
        with pytest.raises(tf.errors.OpError, match="CorruptionError: w is damaged"):
            initial_value(v1.get_variable("w", (2,), initializer=restore_initializer(source)))


def test_the_callback_does_not_follow_its_variable_to_another_device():
    """On a parameter server there would be no Python function to call."""
    trace = v1.RunMetadata()
    with tf.Graph().as_default(), tf.device("CPU:1"):
        variable = v1.get_variable("w", (2,), initializer=restore_initializer(source_of({"w": counting(2)})))
        with v1.Session(config=v1.ConfigProto(device_count={"CPU": 2})) as session:
            session.run(
                variable.initializer, options=v1.RunOptions(output_partition_graphs=True), run_metadata=trace
            )
    devices = {node.op: node.device[-5:] for graph in trace.partition_graphs for node in graph.node}
    assert (devices["PyFunc"], devices["AssignVariableOp"]) == ("CPU:0", "CPU:1")
