"""What `save` stores of a tf.Module beside its variables: its graph of objects, its slots and other state.

The version then has all that tf.train.Checkpoint would write, under the same keys, so it can be exported as a
checkpoint that TensorFlow restores.
"""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import tensorflow as tf

from weightsvc._checkpoint.dtypes import VARIANT, dtype_name
from weightsvc._checkpoint.memory import Values, entries_for
from weightsvc._checkpoint.reader import Entry
from weightsvc._formats.tensorflow.bundle import ORIGIN
from weightsvc._formats.tensorflow.object_graph import (
    OBJECT_GRAPH_KEY,
    VALUE,
    TrackedObject,
    encode_graph,
    escaped_paths_of,
    key_of,
)
from weightsvc._formats.tensorflow.state import serialised_entry, state_entry
from weightsvc._frameworks.tensorflow import private as tf_private
from weightsvc._frameworks.tensorflow.modules import VARIABLE_TYPES, edges_below
from weightsvc._frameworks.tensorflow.optimizers import slots_of
from weightsvc._frameworks.tensorflow.parameter_servers import remote_array_of
from weightsvc._frameworks.tensorflow.stateful import reason_for
from weightsvc._frameworks.tensorflow.tensors import serialised_elements_of, to_array, value_of
from weightsvc._restore.framework import Extras
from weightsvc._restore.model import LiveModel, LiveVariable


def extras_of(
    root: Any, model: LiveModel, own_names: Mapping[LiveVariable, str], stateful: Collection[str]
) -> Extras:
    """Return a module's keys and hidden variables. `stateful` has the paths of its tables and the like."""
    graph, held, variables = _graph_of(root, model)
    for variable, number in variables.items():
        graph[number].attributes.append(VALUE)
        graph[number].own_name = own_names[variable]
    slots = {}
    for number, (_, optimizer) in held.items():
        for slot in slots_of(optimizer, model):
            graph[number].slots[variables[slot.variable], slot.kind] = len(graph)
            slots[len(graph)] = slot
            graph.append(TrackedObject(attributes=[VALUE]))
    paths = escaped_paths_of(graph)

    hidden: dict[Entry, Values] = {}
    for number, slot in slots.items():
        parts = tuple(sorted(slot.shards))
        shards = [slot.shards[part] for part in parts]
        key = key_of(paths[number], VALUE)
        shape = slot.variable.shape if len(parts) > 1 else tuple(shards[0].shape)
        entry = state_entry(key, shards[0].dtype.name, shape, parts if len(parts) > 1 else ())
        hidden[entry] = [remote_array_of(shard) or value_of(shard) for shard in shards]
    for number, (path, each) in held.items():
        if path in stateful:
            hidden |= state_of(each, graph[number], paths[number])
    hidden |= entries_for({OBJECT_GRAPH_KEY: encode_graph(graph)}, hidden=True)
    keys = {variable: key_of(paths[number], VALUE) for variable, number in variables.items()}
    return Extras(keys, ORIGIN, hidden=hidden)


def _graph_of(
    root: Any, model: LiveModel
) -> tuple[list[TrackedObject], dict[int, tuple[str, Any]], dict[LiveVariable, int]]:
    """Return a module's graph, the path and the object for each number, and each variable's number."""
    variable_of = {id(shard): variable for variable in model.variables for shard in variable.shards.values()}
    graph = [TrackedObject()]
    numbers = {id(root): 0}
    held: dict[int, tuple[str, Any]] = {0: ("", root)}
    variables: dict[LiveVariable, int] = {}
    for parent, attribute, child, path, _ in edges_below(root):
        if isinstance(child, VARIABLE_TYPES):
            shard = next(iter(child)) if isinstance(child, tf_private.SHARDED_TYPES) else child
            if id(shard) not in variable_of:
                continue
            number = variables.setdefault(variable_of[id(shard)], len(graph))
        else:
            number = numbers.setdefault(id(child), len(graph))
            held.setdefault(number, (path, child))
        if number == len(graph):
            graph.append(TrackedObject())
        graph[numbers[id(parent)]].children[attribute] = number
    return graph, held, variables


def state_of(stateful: Any, tracked: TrackedObject, escaped_path: str) -> dict[Entry, Values]:
    """Return the hidden variables for an object's own tensors, and note their attributes in `tracked`."""
    try:
        savers = tf_private.savers_of(stateful)
    except tf.errors.OpError as error:
        # An iterator raises if its dataset has state outside TensorFlow, as that of a generator has.
        entry = state_entry(key_of(escaped_path, "state"), VARIANT, ())
        return {
            dataclasses.replace(entry, why_unreadable=f"TensorFlow cannot save it: {reason_for(error)}"): []
        }
    state: dict[Entry, Values] = {}
    for attribute, saver in savers.items():
        tracked.attributes.append(attribute)
        for suffix, tensor in saver.tensors.items():
            key, shape = key_of(escaped_path, attribute) + suffix, tuple(tensor.shape)
            if tensor.dtype == tf.variant:
                state[serialised_entry(key, shape)] = [serialised_elements_of(tensor)]
            else:
                array = to_array(tensor)
                state[state_entry(key, dtype_name(array.dtype), shape)] = [array]
    return state
