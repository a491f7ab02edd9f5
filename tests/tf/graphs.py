"""Writing checkpoints with TensorFlow's own saver, and running graphs."""

import numpy as np
import tensorflow as tf

v1 = tf.compat.v1


def write_checkpoint(prefix, values, parts=None):
    """`parts` maps a name to the number of parts to save it in."""
    with tf.Graph().as_default(), v1.Session() as session:
        for name, value in values.items():
            partitioner = v1.fixed_size_partitioner(parts[name]) if name in (parts or {}) else None
            tensor = tf.constant(value)
            v1.get_variable(
                name, np.shape(value) if partitioner else None, tensor.dtype, tensor, partitioner=partitioner
            )
        session.run(v1.global_variables_initializer())
        return v1.train.Saver().save(session, str(prefix), write_meta_graph=False)


def initial_value(variables):
    """Initialize a variable of the default graph, or a list of them, in a new session, and fetch it."""
    with v1.Session() as session:
        for variable in variables if isinstance(variables, list) else [variables]:
            shards = variable if hasattr(variable, "as_tensor") else [variable]
            session.run([shard.initializer for shard in shards])
        return session.run(tf.nest.map_structure(tf.convert_to_tensor, variables))


def op_types(graph):
    return {operation.type for operation in graph.get_operations()}
