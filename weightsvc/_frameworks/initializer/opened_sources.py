"""Opening a source once for all the initializers of a model.

A tag may move, or a directory may get a newer checkpoint, while a model is being built. If each initializer
opened the source for itself, the model could mix two versions. So an opened source is attached to the graph,
layers and modules that use it, and lives as long as they do. A model that is built later opens it anew.

Where the call stack shows no whole model, a variable continues with the source that was opened last, unless
something suggests that a new model has begun. docs/restoring.md states this rule for users.
"""

import contextlib
import os
import threading
import time
import weakref
from collections.abc import Callable, Hashable
from functools import cached_property
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf
from cachetools import LRUCache

from weightsvc import _sources
from weightsvc._base.errors import WeightsvcError
from weightsvc._base.limits import MIB
from weightsvc._base.names import MODEL_CONFIG, TF_KERAS_CONFIG
from weightsvc._checkpoint.boxes import Box
from weightsvc._checkpoint.checkpoint import (
    Checkpoint,
    Variable,
    assets_of,
    label_of,
    nbytes_of,
    read_selections,
    read_whole,
    scope_of,
    whole_of,
)
from weightsvc._checkpoint.dtypes import Array
from weightsvc._checkpoint.selection import select_box
from weightsvc._formats.keras.keras3 import state_tree_of
from weightsvc._formats.tensorflow.object_graph import OBJECT_GRAPH_KEY
from weightsvc._frameworks.initializer.call_stack import CallStack, layers_behind
from weightsvc._frameworks.keras.old_layouts import is_from_theano
from weightsvc._io.urls import scheme_of

# Variables that belong to no known model count as one model until this long passes between two of them.
IDLE_SECONDS = 60


class OpenedSource:
    """One version of a source, with what the initializers of one model have learnt about it so far."""

    def __init__(self, source: Checkpoint | str | Path) -> None:
        # The path that the op RestoreV2 takes, if the source is a TensorFlow checkpoint on this machine.
        self.tensorflow_prefix = None
        if not isinstance(source, Checkpoint) and not scheme_of(str(source)):
            self.tensorflow_prefix = _sources.tensorflow_prefix(source)
        if self.tensorflow_prefix:
            # A directory stands for whichever checkpoint is newest, so open the one that the op will read.
            source = f"{self.tensorflow_prefix}.index"
        self.checkpoint = _sources.open(source)
        self.label = label_of(self.checkpoint)
        self.reader = ReadAhead(self.checkpoint)
        self.last_used = time.monotonic()
        # The names of the stored variables that initializers have asked for.
        self.requested_names: set[str] = set()
        # Each warning is given once for a model, and each lookup layer, by its id, is checked once.
        self.warnings_given: set[str] = set()
        self.checked_lookups: set[int] = set()

    @cached_property
    def in_unnamed_layers(self) -> set[Variable]:
        """The variables of the layers that the file only numbers, as "dense_1" for the second Dense."""
        tree = state_tree_of(self.checkpoint)
        if not tree:
            return set()
        start = tree.path_of(scope_of(self.checkpoint))
        return set() if start is None else tree.nameless_below(start)

    @cached_property
    def is_from_theano(self) -> bool:
        return is_from_theano(self.checkpoint)

    @cached_property
    def may_hold_lookups(self) -> bool:
        """Whether it may come from a model with a vocabulary or with bin boundaries.

        This cheap test saves most models a search for their lookup layers at every variable.
        """
        whole = whole_of(self.checkpoint)
        for name in (MODEL_CONFIG, TF_KERAS_CONFIG):
            config = whole[name][...].item() if name in whole else b""
            if b'"vocabulary' in config or b'"bin_boundaries' in config:
                return True
        return bool(assets_of(whole)) or OBJECT_GRAPH_KEY in whole


_lock = threading.RLock()
# The sources of each graph, layer and module, by its id. An entry goes when that object does.
_by_model_part: dict[int, dict[Hashable, OpenedSource]] = {}
# How each source was opened last, outside any TensorFlow 1 graph.
_most_recent: LRUCache[Hashable, OpenedSource] = LRUCache(8)


def open_for_model(
    source: Checkpoint | str | Path, stack: CallStack, may_continue: Callable[[OpenedSource], bool]
) -> OpenedSource:
    """Return the source as it was opened for the model that is being built, and open it if it was not.

    Args:
        may_continue: Says whether the new variable can belong to the model for which the source was opened
            last. It is asked only if the call stack does not settle that.
    """
    key = _key_of(source)
    parts, is_whole_model = _model_parts(stack)
    with _lock:
        opened = _attached_to(parts, key)
        # A Checkpoint is one version already, so even a new model has nothing to gain by opening it anew.
        if opened is None and (not is_whole_model or isinstance(source, Checkpoint)):
            recent = _most_recent.get(key)
            if recent and time.monotonic() - recent.last_used < IDLE_SECONDS and may_continue(recent):
                opened = recent
        if opened is None:
            opened = OpenedSource(source)
        opened.last_used = time.monotonic()
        _attach(parts, key, opened)
        # A graph's source is released with the graph, so nothing else may hold it.
        if not (parts and isinstance(parts[0], tf.Graph)):
            _most_recent[key] = opened
        return opened


def forget(source: Checkpoint | str | Path) -> None:
    """Make the next variable that belongs to no known model open the source anew, as after a failure."""
    with _lock:
        _most_recent.pop(_key_of(source), None)


def _key_of(source: Checkpoint | str | Path) -> Hashable:
    """Return what identifies a source. A path depends on the directory, and a ref on the default registry."""
    return source, os.getcwd(), _sources.default_location()  # noqa: PTH109


def _model_parts(stack: CallStack) -> tuple[list[Any], bool]:
    """Return the known parts of the new variable's model, and whether they are a whole model.

    The parts are a graph, or layers and modules. Those that more variables share come first.
    """
    if not tf.compat.v1.executing_eagerly_outside_functions():
        # A variable that is made inside a function belongs to the graph around that function.
        with tf.init_scope():
            return [tf.compat.v1.get_default_graph()], True
    if not stack.owners:
        return [], False
    symbolic = stack.symbolic_arguments()
    if symbolic:
        # A functional model does not exist yet, but its layers hang on the same inputs.
        inputs = [layer for layer in layers_behind(symbolic) if type(layer).__name__ == "InputLayer"]
        return [*inputs, *stack.owners], False
    is_whole_model = len(stack.owners) > 1 or isinstance(stack.owner, keras.Model)
    return stack.owners[::-1], is_whole_model


def _attached_to(parts: list[Any], key: Hashable) -> OpenedSource | None:
    for part in parts:
        opened = _by_model_part.get(id(part), {}).get(key)
        if opened is not None:
            return opened
    return None


def _attach(parts: list[Any], key: Hashable, opened: OpenedSource) -> None:
    for part in parts:
        if id(part) not in _by_model_part:
            _by_model_part[id(part)] = {}
            weakref.finalize(part, _by_model_part.pop, id(part), None)
        _by_model_part[id(part)][key] = opened


# What has been read but not asked for stays within a tenth of what has been asked for, plus this much.
_FREE_READ_AHEAD_BYTES = 512 * 1024
_MAX_READ_AHEAD_BYTES = 64 * MIB
# A model that takes only a few variables reads only those.
_READS_BEFORE_READING_AHEAD = 4


class ReadAhead:
    """Reads a variable together with those that follow it in the checkpoint.

    Initializers ask for one variable at a time, mostly in the stored order, and one read of many small
    variables is far cheaper than many reads. The batches grow with the number of variables asked for so far.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._lock = threading.Lock()
        self._requests = 0
        self._requested_bytes = 0
        # No variable is read ahead twice, or after it has been asked for.
        self._already_read: set[Variable] = set()
        # The values that have been read ahead and not yet asked for.
        self._waiting: dict[Variable, Array] = {}
        self._waiting_bytes = 0

    def read(self, stored: Variable, box: Box) -> Array:
        """Return one box of a variable. Only whole variables are read ahead."""
        if box.shape == stored.shape:
            with self._lock:
                array = self._from_batch(stored)
            if array is not None:
                return array
        return read_selections([(stored, select_box(box))])[0]

    def _from_batch(self, stored: Variable) -> Array | None:
        """Return the value from an earlier batch or from a new one, or None if it must be read alone."""
        size = nbytes_of(stored)
        if not size:
            return None
        self._requests += 1
        self._requested_bytes += size
        if stored not in self._already_read:
            self._already_read.add(stored)
            if self._requests > _READS_BEFORE_READING_AHEAD:
                self._read_batch([stored, *self._following(stored)])
        array = self._waiting.pop(stored, None)
        if array is not None:
            self._waiting_bytes -= array.nbytes
        return array

    def _read_batch(self, batch: list[Variable]) -> None:
        self._already_read.update(batch)
        # After a failure each variable is read alone, so that damage matters only to one that is asked for.
        with contextlib.suppress(WeightsvcError):
            arrays = read_whole(batch)
            self._waiting.update(zip(batch, arrays, strict=True))
            self._waiting_bytes += sum(array.nbytes for array in arrays)

    def _following(self, stored: Variable) -> list[Variable]:
        """Return the unread variables that directly follow `stored`, as many as the limits allow."""
        if stored not in self._positions:
            return []
        start = self._positions[stored] + 1
        count = self._requests - len(self._waiting)
        allowed_bytes = min(_FREE_READ_AHEAD_BYTES + self._requested_bytes // 10, _MAX_READ_AHEAD_BYTES)
        spare_bytes = allowed_bytes - self._waiting_bytes
        following = []
        for position in range(start, min(start + count, len(self._variables))):
            variable = self._variables[position]
            spare_bytes -= nbytes_of(variable)
            if variable in self._already_read or spare_bytes < 0:
                break
            following.append(variable)
        return following

    @cached_property
    def _variables(self) -> list[Variable]:
        return [variable for variable in self._checkpoint.values() if nbytes_of(variable)]

    @cached_property
    def _positions(self) -> dict[Variable, int]:
        return {variable: position for position, variable in enumerate(self._variables)}
