"""Ops that read a stored value when a graph runs, so that the value is no part of the GraphDef."""

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from weightsvc._checkpoint.checkpoint import Variable, read_selections
from weightsvc._checkpoint.dtypes import Array
from weightsvc._checkpoint.selection import select_box
from weightsvc._formats.tensorflow.dtypes import SLICEABLE_DTYPES
from weightsvc._frameworks.initializer.hosts import Shard
from weightsvc._frameworks.tensorflow import private as tf_private


def read_shard(stored: Variable, shard: Shard) -> Array:
    return read_selections([(stored, select_box(shard.box))])[0]


def restore_op_can_read(stored: Variable, shard: Shard) -> bool:
    return stored.dtype.name in SLICEABLE_DTYPES or (shard.is_whole and len(stored.parts) == 1)


def restore_op(prefix: Any, key: str, shard: Shard, dtype: Any) -> Any:
    """Read from a TensorFlow checkpoint with TensorFlow's own op, which needs no Python to run."""
    spec = ""
    if not shard.is_whole:
        extents = ":".join(f"{start},{size}" for start, size in zip(*shard.box, strict=True))
        spec = " ".join([*map(str, shard.full_shape), extents])
    [value] = tf.raw_ops.RestoreV2(prefix=prefix, tensor_names=[key], shape_and_slices=[spec], dtypes=[dtype])
    # The op checks the stored shape only against a slice spec.
    return tf.ensure_shape(value, shard.box.shape)


def callback_op(stored: Variable, shard: Shard, dtype: Any) -> Any:
    # The placer would colocate an op without inputs with its variable, hence the name as an input.
    return python_op(lambda _: read_shard(stored, shard), stored.name, shard, dtype)


def python_op(function: Callable[[Any], Array], argument: Any, shard: Shard, dtype: Any) -> Any:
    """Read through a Python callback, which exists only in the process that builds the graph."""
    graph = tf.compat.v1.get_default_graph()
    # A variable colocates its initializer with itself, perhaps on a parameter server.
    with tf_private.without_colocation(graph), graph.colocate_with(None, True), graph.device(None):
        value = tf.numpy_function(function, [argument], dtype, stateful=True, name="weightsvc_read")
    value.set_shape(shard.box.shape)
    return value
