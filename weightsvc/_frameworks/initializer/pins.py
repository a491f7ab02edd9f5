"""One opened source for all the initializers of a model. docs/restoring.md states the rule."""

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
from weightsvc._base.names import MODEL_CONFIG, TF_KERAS_CONFIG
from weightsvc._checkpoint.checkpoint import Checkpoint, Variable, assets_of, label_of, scope_of, whole_of
from weightsvc._formats.keras.keras3 import state_tree_of
from weightsvc._formats.tensorflow.names import OBJECT_GRAPH_KEY
from weightsvc._frameworks.initializer.hosts import CallStack
from weightsvc._frameworks.initializer.read_ahead import ReadAhead
from weightsvc._frameworks.keras import private as keras_private
from weightsvc._io.urls import scheme_of
from weightsvc._restore.old_layouts import is_from_theano

# How long variables that belong to no known model may pause and still count as one.
IDLE_SECONDS = 60


class Pin:
    def __init__(self, source: Checkpoint | str | Path) -> None:
        # What RestoreV2 takes, if the source is a TensorFlow checkpoint.
        self.prefix = None
        if not isinstance(source, Checkpoint) and not scheme_of(str(source)):
            self.prefix = _sources.tensorflow_prefix(source)
        # A directory stands for whichever checkpoint is newest, so open the very one that RestoreV2 will
        # read.
        self.checkpoint = _sources.open(f"{self.prefix}.index" if self.prefix else source)
        self.label = label_of(self.checkpoint)
        self.reader = ReadAhead(self.checkpoint)
        self.served: set[str] = set()
        self.last_used = time.monotonic()
        # The warnings given, and the ids of the lookup layers that were checked.
        self.said: set[object] = set()

    @cached_property
    def nameless(self) -> set[Variable]:
        tree = state_tree_of(self.checkpoint)
        start = tree.path_of(scope_of(self.checkpoint)) if tree else None
        return tree.nameless_below(start) if tree and start is not None else set()

    @cached_property
    def is_from_theano(self) -> bool:
        return is_from_theano(self.checkpoint)

    @cached_property
    def may_hold_lookups(self) -> bool:
        """Looking for lookup layers takes a walk over the model for each variable."""
        whole = whole_of(self.checkpoint)
        configs = (whole[name][...].item() for name in (MODEL_CONFIG, TF_KERAS_CONFIG) if name in whole)
        is_named = any(b'"vocabulary' in config or b'"bin_boundaries' in config for config in configs)
        return is_named or bool(assets_of(whole)) or OBJECT_GRAPH_KEY in whole


_lock = threading.RLock()
# By the id of a graph, layer or module, for as long as that lives.
_of_models: dict[int, dict[Hashable, Pin]] = {}
_latest: LRUCache[Hashable, Pin] = LRUCache(8)


def pin_for(source: Checkpoint | str | Path, stack: CallStack, continues: Callable[[Pin], bool]) -> Pin:
    """`continues` says whether this variable can be one more of the model that an earlier pin has served."""
    key = _key(source)
    members, is_whole_model = _lineage(stack)
    with _lock:
        pin = _shared_by(members, key)
        latest = None
        if pin is None and (not is_whole_model or isinstance(source, Checkpoint)):
            latest = _latest.get(key)
            if latest and time.monotonic() - latest.last_used < IDLE_SECONDS and continues(latest):
                pin = latest
        pin = pin or Pin(source)
        if pin is not latest and not (members and isinstance(members[0], tf.Graph)):
            _latest[key] = pin
        pin.last_used = time.monotonic()
        for member in members:
            if id(member) not in _of_models:
                weakref.finalize(member, _of_models.pop, id(member), None)
            _of_models.setdefault(id(member), {})[key] = pin
        return pin


def _shared_by(members: list[Any], key: Hashable) -> Pin | None:
    for member in members:
        if pin := _of_models.get(id(member), {}).get(key):
            return pin
    return None


def forget(source: Checkpoint | str | Path) -> None:
    """After a failure, the next attempt should see the source as it is by then."""
    with _lock:
        _latest.pop(_key(source), None)


def _key(source: Checkpoint | str | Path) -> Hashable:
    return source, os.getcwd(), _sources.default_location()  # noqa: PTH109


def _lineage(stack: CallStack) -> tuple[list[Any], bool]:
    """Return what this variable is known to share a model with, and whether that is a model by itself."""
    if not tf.compat.v1.executing_eagerly_outside_functions():
        # Variables made inside a function belong to the graph around it.
        with tf.init_scope():
            return [tf.compat.v1.get_default_graph()], True
    if not stack.owners:
        return [], False
    symbolic = [item for item in tf.nest.flatten(stack.arguments) if keras_private.is_symbolic(item)]
    if symbolic:
        inputs = [layer for layer in layers_behind(symbolic) if type(layer).__name__ == "InputLayer"]
        return [*inputs, *stack.owners], False
    return stack.owners[::-1], len(stack.owners) > 1 or any(isinstance(o, keras.Model) for o in stack.owners)


def layers_behind(tensors: list[Any]) -> list[Any]:
    """Return the layers from which symbolic tensors were computed."""
    layers: dict[int, Any] = {}
    while tensors:
        layer = keras_private.maker_of(tensor := tensors.pop())
        if id(layer) not in layers:
            layers[id(layer)] = layer
            tensors += keras_private.inputs_behind(tensor)
    return list(layers.values())
