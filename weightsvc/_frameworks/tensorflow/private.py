"""Every private name of TensorFlow that weightsvc uses, each behind a function or a constant.

A release of TensorFlow may move any of them. tests/frameworks/test_private.py then says which one it was.
"""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from types import FrameType
from typing import Any, NamedTuple

import tensorflow as tf
import wrapt
from tensorflow.python.checkpoint.saveable_compat import get_saveable_name
from tensorflow.python.distribute import mirrored_run
from tensorflow.python.distribute.sharded_variable import ShardedVariable, ShardedVariableMixin
from tensorflow.python.eager import context
from tensorflow.python.eager.polymorphic_function import function_context
from tensorflow.python.framework import importer, op_def_registry
from tensorflow.python.framework.ops import uid
from tensorflow.python.ops.gen_resource_variable_ops import assign_variable_op
from tensorflow.python.ops.resource_variable_ops import ResourceVariable
from tensorflow.python.ops.variables import PartitionedVariable
from tensorflow.python.saved_model import function_deserialization
from tensorflow.python.trackable.autotrackable import AutoTrackable
from tensorflow.python.trackable.python_state import PYTHON_STATE, PythonState
from tensorflow.python.trackable.trackable_utils import SERIALIZE_TO_TENSORS_NAME
from tensorflow.python.training.saving.saveable_object_util import saveable_objects_from_trackable

from weightsvc._base.errors import MismatchError
from weightsvc._frameworks.tensorflow.tensors import (
    Staged,
    assign_staged,
    is_mirrored,
    is_on_a_server,
    shards_of,
)

# Variables and their shards.

# The types of a variable that is a list of shards.
SHARDED_TYPES = (ShardedVariableMixin, PartitionedVariable)


class SliceInfo(NamedTuple):
    full_name: str
    full_shape: tuple[int, ...]
    offset: tuple[int, ...]


def slice_info_of(shard: Any) -> SliceInfo | None:
    """Return where a shard that a TensorFlow 1 partitioner made lies in its whole, or None for any other."""
    info = None if is_mirrored(shard) else getattr(shard, "_save_slice_info", None)
    if not info:
        return None
    return SliceInfo(info.full_name, tuple(info.full_shape), tuple(info.var_offset))


def container_of(shard: Any) -> Any:
    """Return the ShardedVariable that a variable is a shard of, or None."""
    weak_reference = None if is_mirrored(shard) else getattr(shard, "_sharded_container", None)
    return None if weak_reference is None else weak_reference()


def offset_in_container(shard: Any) -> tuple[int, ...]:
    """Return where a shard lies in its ShardedVariable."""
    container = container_of(shard)
    offsets = zip(container.variables, container._var_offsets, strict=True)
    return next(tuple(offset) for other, offset in offsets if other is shard)


def assign(variable: Any, tensor: Any) -> None:
    """Assign a tensor that is known to fit. Four fifths of the time of `Variable.assign` is overhead."""
    if isinstance(tensor, Staged):
        assign_staged(shards_of(variable), tensor)
    elif type(variable) is ResourceVariable:
        assign_variable_op(variable.handle, tensor)
    else:
        variable.assign(tensor)


def plain_variable(value: Any, name: str | None) -> Any:
    """Return an untrainable variable on its value's device, which no strategy shards, mirrors or moves."""
    with tf.device(value.device):
        return ResourceVariable(value, trainable=False, name=name)


def sharded_variable(shards: Sequence[Any]) -> Any:
    """Return the variable that these shards make up, row after row."""
    return ShardedVariable(shards)


# Distribution strategies.


def finish_scheduled_steps(variable: Any) -> None:
    """Wait for all functions that the coordinator of a variable's strategy has scheduled, if it has one."""
    strategy = getattr(variable, "_distribute_strategy", None)
    if coordinator := getattr(strategy, "_cluster_coordinator", None):
        coordinator.join()


def is_in_cluster() -> bool:
    """Tell whether this process has a coordination service, as a MultiWorkerMirroredStrategy sets one up."""
    return context.context().coordination_service is not None


def set_cluster_key(key: str, value: str) -> None:
    """Put a value into the coordination service's store, under a key that has none."""
    context.context().set_config_key_value(key, value)


def cluster_key(key: str, seconds: float) -> str | None:
    """Return the value of a key in that store, or None if it gets none in so many seconds."""
    try:
        return str(context.context().get_config_key_value(key, math.ceil(seconds * 1000)))
    except tf.errors.DeadlineExceededError:
        return None


def delete_cluster_key(key: str) -> None:
    context.context().delete_config_key_value(key)


def is_task_running(task: str) -> bool:
    """Tell whether another worker still runs. One that is only slow to answer does."""
    try:
        context.context().check_collective_ops_peer_health(task, timeout_in_ms=1000)
    except tf.errors.OpError as error:
        return isinstance(error, tf.errors.DeadlineExceededError)
    return True


# What an initializer finds on the call stack.

# The qualified names of the functions through which `get_variable` and `tf.Variable` make a variable.
GET_VARIABLE = "_VariableStore._get_single_variable"
NEW_VARIABLE = "VariableMetaclass.__call__"


def name_in_get_variable(frame: FrameType) -> str:
    """Return the name of the whole variable that a frame of GET_VARIABLE is making."""
    name: str = frame.f_locals["name"]
    return name if frame.f_locals["partition_info"] is None else name.rpartition("/part_")[0]


def keywords_of_new_variable(frame: FrameType) -> dict[str, Any]:
    """Return the keyword arguments in a frame of NEW_VARIABLE."""
    return dict(frame.f_locals.get("kwargs", {}))


# Modules, and the other objects that a checkpoint tracks.


def name_of_module(module: Any) -> str:
    """Return the name of a layer or a module, or "" if it has none. Sonnet's modules have no public one."""
    return getattr(module, "name", None) or getattr(module, "_name", "")


def is_trackable_root(what: object) -> bool:
    """Return whether an object tracks its attributes, as a module and a loaded SavedModel do."""
    return isinstance(what, AutoTrackable)


def children_of(trackable: Any) -> dict[str, Any]:
    """Return an object's children by name, as tf.train.Checkpoint sees them, and the stand-ins of `defer`."""
    is_plain_module = (
        getattr(type(trackable), "_trackable_children", None) is AutoTrackable._trackable_children
    )
    # A plain module keeps them in a list already, which is quicker to read than the public view.
    listed = getattr(trackable, "_checkpoint_dependencies", None) if is_plain_module else None
    children = dict(tf.train.TrackableView.children(trackable) if listed is None else listed)
    for attribute, waiting in getattr(trackable, "_deferred_dependencies", {}).items():
        for deferred in waiting:
            if isinstance(deferred, _Deferred):
                children.setdefault(attribute, deferred.stand_in)
    return children


def defer(parent: Any, attributes: Sequence[str], stand_in: Any) -> None:
    """Have TensorFlow copy a variable's value to whatever is later made at this path below an object.

    If the path leads to a variable already, that gets the value now.
    """
    for attribute in attributes[:-1]:
        if attribute not in children_of(parent):
            _give(parent, attribute, _Deferred(AutoTrackable(), uid()))
        parent = children_of(parent)[attribute]
    _give(parent, attributes[-1], _Deferred(stand_in, uid()))


def _give(parent: Any, attribute: str, deferred: "_Deferred") -> None:
    child = children_of(parent).get(attribute)
    if child is None:
        parent._deferred_dependencies.setdefault(attribute, []).append(deferred)
    else:
        deferred.restore(child)


class _Deferred:
    """Takes the place of the CheckpointPosition that TensorFlow keeps for a child that is not made yet."""

    def __init__(self, stand_in: Any, restore_uid: int) -> None:
        self.stand_in = stand_in
        # Of several restores, the one with the highest number counts.
        self.restore_uid = restore_uid

    @property
    def checkpoint(self) -> "_Deferred":
        return self

    def is_simple_variable(self) -> bool:
        # Otherwise TensorFlow would look for the variable's initial value in a file.
        return False

    def restore(self, trackable: Any) -> None:
        with tf.init_scope():
            if not isinstance(self.stand_in, tf.Variable | ShardedVariable):
                for attribute, child in children_of(self.stand_in).items():
                    _give(trackable, attribute, _Deferred(child, self.restore_uid))
            elif self.restore_uid > trackable._update_uid:
                self._copy_to(trackable)
                trackable._update_uid = self.restore_uid

    def _copy_to(self, variable: Any) -> None:
        shape = tuple(self.stand_in.shape)
        if (tuple(variable.shape), tf.as_dtype(variable.dtype)) != (shape, self.stand_in.dtype):
            raise MismatchError(
                f"The optimizer made {variable.name!r} with the shape {tuple(variable.shape)}, but what was "
                f"restored for it is {self.stand_in.name!r} of shape {shape}. Give the "
                "optimizer the variables that it was saved with, in the same order."
            )
        if not isinstance(variable, tf.Variable | ShardedVariable):
            variable = variable.value
        values = [_value_in_place(shard) for shard in shards_of(self.stand_in)]
        if isinstance(variable, ShardedVariable) or is_on_a_server(variable):
            assign_staged(shards_of(variable), Staged(values))
            return
        # Unlike `assign`, this reaches every copy of a mirrored variable, even from within one replica.
        for saver in savers_of(variable).values():
            saver.restore(values)


def _value_in_place(variable: Any) -> Any:
    """Return a variable's value as a tensor on the variable's own device."""
    with tf.device(variable.device):
        return variable.read_value()


def initializer_of(resource: Any) -> Any:
    """Return the function that fills a table of a loaded SavedModel, or None for any other object."""
    function = getattr(resource, "_initialize", None)
    return function if hasattr(function, "concrete_functions") else None


def is_built(optimizer: Any) -> bool:
    """Return whether an optimizer of Keras 3, or a newer one of tf-keras, has made all its variables."""
    return bool(getattr(optimizer, "built", False) or getattr(optimizer, "_built", False))


def make_slot(optimizer: Any, variable: Any, kind: str) -> Any:
    """Return a slot of an older Keras optimizer or of TensorFlow 1's, and make it if it is not there yet."""
    if hasattr(optimizer, "add_slot"):
        return optimizer.add_slot(variable, kind)
    return optimizer._zeros_slot(variable, kind, optimizer.get_name())


class Saver(NamedTuple):
    """What a checkpoint holds for one attribute of an object, such as the keys and the values of a table."""

    # The present tensors, by what follows the attribute's name in their keys.
    tensors: dict[str, Any]
    # Takes a tensor for each of those.
    restore: Callable[[list[Any]], object]


def has_own_state(trackable: Any) -> bool:
    """Return whether a checkpoint would hold tensors of the object itself, as of a table or an iterator."""
    return bool(saveable_objects_from_trackable(trackable))


def savers_of(trackable: Any) -> dict[str, Saver]:
    """Return how a checkpoint saves an object's own state, by the names of its attributes."""
    if isinstance(trackable, PythonState):
        state = {"": tf.constant(trackable.serialize())}
        return {PYTHON_STATE: Saver(state, lambda tensors: trackable.deserialize(tensors[0].numpy()))}
    savers = {}
    for name, factory in saveable_objects_from_trackable(trackable).items():
        saveables = tf.nest.flatten(factory(name="") if callable(factory) else factory)
        tensors = {spec.name: spec.tensor for saveable in saveables for spec in saveable.specs}
        attribute = (get_saveable_name(trackable) or "") if name == SERIALIZE_TO_TENSORS_NAME else name
        savers[attribute] = Saver(tensors, functools.partial(_restore_saveables, saveables))
    return savers


def _restore_saveables(saveables: Sequence[Any], tensors: list[Any]) -> None:
    remaining = iter(tensors)
    for saveable in saveables:
        saveable.restore([next(remaining) for _ in saveable.specs], None)


# Ops, graphs and tracing.


def is_op_registered(name: str) -> bool:
    return op_def_registry.get(name) is not None


def only_computes(op: str) -> bool:
    """Return whether an op exists and has no effect but its result: it calls no code and touches no file."""
    definition = op_def_registry.get(op)
    if definition is None or definition.is_stateful:
        return False
    calls_a_function = any(attribute.type in ("func", "list(func)") for attribute in definition.attr)
    return not (calls_a_function or "PyFunc" in op or "File" in op)


def in_xla() -> bool:
    """Return whether the caller is being traced for XLA, which cannot compile a custom op."""
    return tf.__internal__.get_enclosing_xla_context() is not None


def eager_mode() -> AbstractContextManager[Any]:
    """Return a context in which ops run eagerly, even while a TensorFlow 1 graph is being built."""
    scope: AbstractContextManager[Any] = tf.__internal__.eager_context.eager_mode()
    return scope


def without_colocation(graph: tf.Graph) -> AbstractContextManager[Any]:
    """Return a context without the constraint by which a variable places its initializer beside itself."""
    scope: AbstractContextManager[Any] = graph._attr_scope({"_class": None})
    return scope


def optimize_graph(config: Any, meta_graph: Any) -> Any:
    """Return the GraphDef that Grappler makes of a MetaGraphDef."""
    from tensorflow.python.grappler import tf_optimizer

    return tf_optimizer.OptimizeGraph(config, meta_graph)


def rewrite_imported_graphs(rewrite: Callable[[Any], Any]) -> None:
    """From now on, pass the GraphDef of every graph and function that Python imports through `rewrite`.

    A SavedModel's functions are imported one by one. Before that, `rewrite` gets them all in one GraphDef.
    """

    def process_and_rewrite(process: Callable[..., Any], _: None, arguments: Any, keywords: Any) -> Any:
        return rewrite(process(*arguments, **keywords))

    def rewrite_and_load(load: Callable[..., Any], _: None, arguments: Any, keywords: Any) -> Any:
        call = inspect.signature(load).bind(*arguments, **keywords)
        call.arguments["library"] = rewrite(tf.compat.v1.GraphDef(library=call.arguments["library"])).library
        return load(*call.args, **call.kwargs)

    wrapt.wrap_function_wrapper(importer, "_ProcessGraphDefParam", process_and_rewrite)
    wrapt.wrap_function_wrapper(function_deserialization, "load_function_def_library", rewrite_and_load)


def trace_by(setting: ContextVar[Any]) -> None:
    """From now on, treat a setting as TensorFlow treats its own context, whenever it is not None.

    Each tf.function keeps a separate trace for each value, and the threads in which a distribution strategy
    runs its replicas inherit the value.
    """

    def make_context(make: Callable[..., Any], _: None, arguments: Any, keywords: Any) -> Any:
        # The result is part of the key under which a tf.function keeps a trace.
        key = make(*arguments, **keywords)
        value = setting.get()
        if value is None:
            return key
        return type(key)((key.context, value), key.scope_type)

    def make_thread(initialize: Callable[..., None], thread: Any, arguments: Any, keywords: Any) -> None:
        initialize(*arguments, **keywords)
        run_replica = thread.main_fn
        value = setting.get()

        def run_with_setting(*arguments: Any, **keywords: Any) -> Any:
            setting.set(value)
            return run_replica(*arguments, **keywords)

        thread.main_fn = run_with_setting

    wrapt.wrap_function_wrapper(function_context, "make_function_context", make_context)
    wrapt.wrap_function_wrapper(mirrored_run, "_MirroredReplicaThread.__init__", make_thread)
