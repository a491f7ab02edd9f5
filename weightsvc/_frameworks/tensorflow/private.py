"""Every private name of TensorFlow that weightsvc uses, each behind a function or a constant.

A release of TensorFlow may move any of them. tests/frameworks/test_private.py then says which one it was.
"""

import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from types import FrameType
from typing import Any, NamedTuple

import tensorflow as tf
import wrapt
from tensorflow.python.distribute import mirrored_run
from tensorflow.python.distribute.sharded_variable import ShardedVariableMixin
from tensorflow.python.eager.polymorphic_function import function_context
from tensorflow.python.framework import importer, op_def_registry
from tensorflow.python.ops.gen_resource_variable_ops import assign_variable_op
from tensorflow.python.ops.resource_variable_ops import ResourceVariable
from tensorflow.python.ops.variables import PartitionedVariable
from tensorflow.python.saved_model import function_deserialization
from tensorflow.python.trackable.autotrackable import AutoTrackable
from tensorflow.python.trackable.base import Trackable
from tensorflow.python.trackable.python_state import PythonState

# Variables and their shards.

# The types of a variable that is a list of shards.
SHARDED_TYPES = (ShardedVariableMixin, PartitionedVariable)


class SliceInfo(NamedTuple):
    full_name: str
    full_shape: tuple[int, ...]
    offset: tuple[int, ...]


def slice_info_of(shard: Any) -> SliceInfo | None:
    """Return where a shard that a TensorFlow 1 partitioner made lies in its whole, or None for any other."""
    info = getattr(shard, "_save_slice_info", None)
    if not info:
        return None
    return SliceInfo(info.full_name, tuple(info.full_shape), tuple(info.var_offset))


def container_of(shard: Any) -> Any:
    """Return the ShardedVariable that a variable is a shard of, or None."""
    weak_reference = getattr(shard, "_sharded_container", None)
    return None if weak_reference is None else weak_reference()


def offset_in_container(shard: Any) -> tuple[int, ...]:
    """Return where a shard lies in its ShardedVariable."""
    container = container_of(shard)
    offsets = zip(container.variables, container._var_offsets, strict=True)
    return next(tuple(offset) for other, offset in offsets if other is shard)


def assign(variable: Any, tensor: Any) -> None:
    """Assign a tensor that is known to fit. Four fifths of the time of `Variable.assign` is overhead."""
    if type(variable) is ResourceVariable:
        assign_variable_op(variable.handle, tensor)
    else:
        variable.assign(tensor)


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


def children_of(trackable: Any) -> dict[str, Any]:
    """Return an object's children by name, as tf.train.Checkpoint sees them."""
    is_plain_module = (
        getattr(type(trackable), "_trackable_children", None) is AutoTrackable._trackable_children
    )
    # A plain module keeps them in a list already, which is quicker to read than the public view.
    listed = getattr(trackable, "_checkpoint_dependencies", None) if is_plain_module else None
    if listed is not None:
        return dict(listed)
    return dict(tf.train.TrackableView.children(trackable))


def has_own_state(trackable: Any) -> bool:
    """Return whether a checkpoint would hold tensors of the object itself, as of a table or an iterator."""
    if isinstance(trackable, PythonState):
        return True
    stock_method = Trackable._serialize_to_tensors
    if getattr(type(trackable), "_serialize_to_tensors", stock_method) is stock_method:
        return False
    return bool(trackable._serialize_to_tensors())


def state_tensors_of(trackable: Any) -> dict[str, Any]:
    """Return the tensors that a checkpoint would hold of an object that `has_own_state`, by name."""
    if isinstance(trackable, PythonState):
        return {"py_state": tf.constant(trackable.serialize())}
    return dict(trackable._serialize_to_tensors())


def restore_state(trackable: Any, tensors: dict[str, Any]) -> None:
    """Give an object back what `state_tensors_of` returned."""
    if isinstance(trackable, PythonState):
        trackable.deserialize(tensors["py_state"].numpy())
    else:
        trackable._restore_from_tensors(tensors)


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
