"""Fitting a version's weights to the SavedModel graph among its files, so that the two can be one folder.

The weights need not be those that the graph was saved with. They are then given the keys that the graph
restores, and a graph of objects like its own. A folder that would not load, or would not compute with these
weights, is refused.
"""

import json
from collections.abc import Mapping

import numpy as np

from weightsvc._base.errors import FormatError
from weightsvc._base.names import LOOKUPS, abridge, join
from weightsvc._checkpoint.boxes import whole
from weightsvc._checkpoint.checkpoint import (
    Checkpoint,
    Variable,
    boxes_of,
    dtype_of,
    files_of,
    label_of,
    origin_of,
    standalone_entry,
)
from weightsvc._checkpoint.dtypes import DTYPES, VARIANT, Array, to_bytes
from weightsvc._checkpoint.memory import Values, entries_for, with_entries
from weightsvc._checkpoint.partial import lacking_files, tables_of
from weightsvc._checkpoint.reader import Entry
from weightsvc._formats.tensorflow import bundle, frozen
from weightsvc._formats.tensorflow.newer_weights import (
    SavedVariable,
    find_values,
    holds_vocabulary,
    statistics_among,
)
from weightsvc._formats.tensorflow.object_graph import (
    OBJECT_GRAPH_KEY,
    SLOT_MARK,
    VALUE,
    encode_graph,
    escaped_paths_of,
    key_of,
    node_at,
    object_graph_of,
    object_path,
)
from weightsvc._formats.tensorflow.saved_graph import Declared, SavedGraph
from weightsvc._formats.tensorflow.state import is_serialised, serialised_entry, tensors_by_key


class _MisfitError(Exception):
    """The weights do not fit the graph. The message is a clause that says how."""


def weights_for_graph(checkpoint: Checkpoint) -> Checkpoint | None:
    """Return what to write into variables/, or None if the graph is frozen and has the weights in it.

    Raises:
        FormatError: The graph would not load, or would not compute with these weights.
    """
    try:
        return _weights_for_graph(checkpoint)
    except _MisfitError as misfit:
        raise FormatError(
            f"Cannot write {label_of(checkpoint)} as a SavedModel: {misfit}. Nothing was written. Save a new "
            "SavedModel with TensorFlow, or write only the weights, to a file such as weights.ckpt."
        ) from None


def _weights_for_graph(checkpoint: Checkpoint) -> Checkpoint | None:
    files = files_of(checkpoint)
    came_with_graph = origin_of(checkpoint) == bundle.ORIGIN and _may_be_of_saved_model(checkpoint)
    if frozen.SAVED_MODEL not in files:
        if not came_with_graph:
            raise _MisfitError("its graph is in text form, so other weights cannot be fitted to it")
        return checkpoint
    graph = SavedGraph(checkpoint)
    lacking = [path for path in graph.assets if path not in files]
    # A published SavedModel may lack an asset that it never reads. Its copy is then as good as it was.
    if lacking and not came_with_graph:
        raise _MisfitError(f"its graph reads {abridge(lacking)}, which `files` lacks")
    if graph.objects:
        return _for_objects(checkpoint, graph)
    if graph.declared_ops():
        return _for_names(checkpoint, graph)
    _require_frozen_in(checkpoint, graph)
    return None


def _may_be_of_saved_model(checkpoint: Checkpoint) -> bool:
    """Tell whether TensorFlow 1 wrote a TensorFlow checkpoint, or else `tf.saved_model.save` did."""
    graph = object_graph_of(checkpoint)
    return not graph or node_at(graph, "signatures") is not None


def _require_frozen_in(checkpoint: Checkpoint, graph: SavedGraph) -> None:
    for variable in checkpoint.values():
        constant = graph.constant(variable.key)
        if dtype_of(variable) != VARIANT and (
            constant is None or to_bytes(constant) != to_bytes(variable[...])
        ):
            raise _MisfitError(f"its graph is frozen, and does not hold these values of {variable.name!r}")


def _for_names(checkpoint: Checkpoint, graph: SavedGraph) -> Checkpoint:
    """Return the weights for a graph of TensorFlow 1, whose keys are the names of its variables."""
    found = {key: checkpoint[key] for key in graph.restored_keys if key in checkpoint}
    _require_fit(found, graph.declared_ops(), graph.restored_keys)
    if origin_of(checkpoint) == bundle.ORIGIN and all(key == stored.key for key, stored in found.items()):
        return checkpoint
    return _with_keys(checkpoint, found, {})


def _for_objects(checkpoint: Checkpoint, graph: SavedGraph) -> Checkpoint:
    """Return the weights for a graph of TensorFlow 2, whose keys are paths of attributes."""
    paths = escaped_paths_of(graph.objects)
    keys = {
        number: key_of(path, VALUE)
        for number, path in paths.items()
        if graph.objects[number].attributes == [VALUE]
    }
    declared = {key: graph.declared_object(number) for number, key in keys.items()}
    variables = _variables_in(graph, paths, keys)
    values = find_values(list(variables.values()), checkpoint)
    stored = tensors_by_key(checkpoint)
    has_no_other_keys = all(variable.key in graph.restored_keys for variable in checkpoint.values())
    is_of_this_graph = OBJECT_GRAPH_KEY in stored and _may_be_of_saved_model(checkpoint) and has_no_other_keys

    found = {key: stored[key] for key in graph.restored_keys - {OBJECT_GRAPH_KEY} if key in stored}
    made: dict[str, bytes | Array] = {OBJECT_GRAPH_KEY: encode_graph(graph.objects)}
    for number, variable in variables.items():
        key = keys[number]
        if variable in values:
            found[key] = values[variable]
        elif not is_of_this_graph:
            # The key only numbers it, and may be another variable's.
            found.pop(key, None)
            if variable.is_for_training and not variable.is_of_optimizer and number not in graph.read_objects:
                made[key] = np.zeros(declared[key].shape, DTYPES[declared[key].dtype])
    _require_fit(found, declared, graph.restored_keys - made.keys())

    read = {variables[number] for number in graph.read_objects & variables.keys()}
    for variable in statistics_among(list(variables.values())):
        if variable in values and variable not in read:
            _require_constant(values[variable], graph)
    _require_vocabularies(checkpoint, graph)
    if is_of_this_graph and all(stored.get(key) == variable for key, variable in found.items()):
        return checkpoint
    return _with_keys(checkpoint, found, made)


def _variables_in(
    graph: SavedGraph, paths: Mapping[int, str], keys: Mapping[int, str]
) -> dict[int, SavedVariable]:
    """Return by their numbers the variables that any attribute leads to, which slots are not among."""
    all_paths: dict[int, list[str]] = {}
    for parent, path in paths.items():
        for attribute, child in graph.objects[parent].children.items():
            if child in keys:
                all_paths.setdefault(child, []).append(join(object_path(key_of(path, VALUE)), attribute))
    return {
        number: SavedVariable(tuple(each), graph.objects[number].own_name)
        for number, each in all_paths.items()
    }


def _require_fit(found: Mapping[str, Variable], declared: Mapping[str, Declared], keys: set[str]) -> None:
    if missing := sorted(keys - found.keys()):
        raise _MisfitError(f"it has no values for the graph's {abridge(list(map(object_path, missing)))}")
    for key, stored in found.items():
        dtype = VARIANT if is_serialised(stored) else dtype_of(stored)
        if key in declared and not declared[key].fits(dtype, stored.shape):
            needed = f"{declared[key].dtype} {declared[key].shape}"
            raise _MisfitError(f"{stored.name!r} is {dtype} {stored.shape}, but the graph needs {needed}")


def _require_constant(statistic: Variable, graph: SavedGraph) -> None:
    """Require that the graph's copy of a Normalization layer's statistic has these values, in any dtype."""
    values = statistic[...].reshape(-1)
    for constant in graph.constants():
        is_alike = constant.size == values.size and "float" in constant.dtype.name
        if is_alike and np.array_equal(constant, values.astype(constant.dtype)):
            return
    raise _MisfitError(f"its graph has older values of {statistic.name!r} as constants")


def _require_vocabularies(checkpoint: Checkpoint, graph: SavedGraph) -> None:
    """Require that the graph's tables have the vocabularies that a Keras model was saved with."""
    if LOOKUPS not in checkpoint:
        return
    for lookup in json.loads(checkpoint[LOOKUPS][...].item()):
        if lookup["kind"] == "vocabulary" and not holds_vocabulary(graph.constants(), lookup["items"]):
            raise _MisfitError(f"its graph has another vocabulary than that of {lookup['scope']!r}")


def _with_keys(
    checkpoint: Checkpoint, found: Mapping[str, Variable], hidden: Mapping[str, bytes | Array]
) -> Checkpoint:
    """Return the found variables under their keys. The other weights become variants, and so are losses."""
    values: dict[Entry, Values] = dict(entries_for(hidden, hidden=True))
    for key, stored in sorted(found.items()):
        if is_serialised(stored):
            values[serialised_entry(key, stored.shape)] = stored
        else:
            values[Entry(key, key, dtype_of(stored), stored.shape, boxes_of(stored))] = stored
    used = set(found.values())
    for stored in (*checkpoint.values(), *tables_of(checkpoint)):
        path = object_path(stored.key)
        is_for_training = SLOT_MARK in path or SavedVariable((path,), stored.name).is_for_training
        is_written = stored in used or (dtype_of(stored) == VARIANT and stored.key in found)
        if not (is_written or is_for_training or path == "save_counter"):
            why = "the SavedModel's graph has no place for it"
            values[Entry(stored.name, stored.name, VARIANT, (), (whole(()),), why_unreadable=why)] = []
    for file in (*files_of(checkpoint).values(), *lacking_files(checkpoint)):
        values[standalone_entry(file)] = file
    return with_entries(checkpoint, values, bundle.ORIGIN)
