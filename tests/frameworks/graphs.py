"""Writing checkpoints with TensorFlow's own saver, and running graphs."""

import numpy as np
import tensorflow as tf

from tests.strategies import slices_of

v1 = tf.compat.v1


def write_checkpoint(prefix, values, parts=None):
    """Save with TensorFlow 1's Saver. `parts` maps a name to the number of parts to save it in."""
    with tf.Graph().as_default(), v1.Session() as session:
        for name, value in values.items():
            tensor = tf.constant(value)
            if parts and name in parts:
                partitioner = v1.fixed_size_partitioner(parts[name])
                v1.get_variable(name, np.shape(value), tensor.dtype, tensor, partitioner=partitioner)
            else:
                v1.get_variable(name, dtype=tensor.dtype, initializer=tensor)
        session.run(v1.global_variables_initializer())
        return v1.train.Saver().save(session, str(prefix), write_meta_graph=False)


def initial_value(variables):
    """Initialize a variable of the default graph, or a list of them, in a new session, and fetch it."""
    with v1.Session() as session:
        listed = variables if isinstance(variables, list) else [variables]
        for variable in listed:
            shards = variable if hasattr(variable, "as_tensor") else [variable]
            session.run([shard.initializer for shard in shards])
        return session.run(tf.nest.map_structure(tf.convert_to_tensor, variables))


def op_types(graph):
    return {operation.type for operation in graph.get_operations()}


def write_parts(prefix, values, parts):
    """Save with TensorFlow's own op. `parts` maps a name to the (offset, shape) of each of its slices."""
    names, specs, tensors = [], [], []
    for name, value in values.items():
        for box in parts.get(name, [None]):
            names.append(name)
            if box:
                extents = ":".join(f"{start},{size}" for start, size in zip(*box, strict=True))
                specs.append(" ".join([*map(str, value.shape), extents]))
                tensors.append(tf.constant(value[slices_of(box)]))
            else:
                specs.append("")
                tensors.append(tf.constant(value))
    tf.raw_ops.SaveV2(prefix=str(prefix), tensor_names=names, shape_and_slices=specs, tensors=tensors)
    return prefix
