"""Every private name of TensorFlow that we use. tests/frameworks/test_private.py says which one has moved."""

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
from tensorflow.python.trackable.autotrackable import AutoTrackable
from tensorflow.python.trackable.base import Trackable
from tensorflow.python.trackable.python_state import PythonState

# Variables that are a list of shards.
SHARDED_TYPES = (ShardedVariableMixin, PartitionedVariable)
# By their qualified names: the functions through which `get_variable` and `tf.Variable` make a variable.
GET_VARIABLE = "_VariableStore._get_single_variable"
NEW_VARIABLE = "VariableMetaclass.__call__"


class SliceInfo(NamedTuple):
    full_name: str
    full_shape: tuple[int, ...]
    offset: tuple[int, ...]


def in_xla() -> bool:
    """Whether the caller is being traced for XLA, which cannot compile a custom op."""
    return tf.__internal__.get_enclosing_xla_context() is not None


def eager_mode() -> AbstractContextManager[Any]:
    """Run eagerly even while a TF1 graph is being built."""
    scope: AbstractContextManager[Any] = tf.__internal__.eager_context.eager_mode()
    return scope


def without_colocation(graph: tf.Graph) -> AbstractContextManager[Any]:
    """Drop the constraint by which a variable places its initializer beside itself."""
    scope: AbstractContextManager[Any] = graph._attr_scope({"_class": None})
    return scope


def is_op_registered(name: str) -> bool:
    return op_def_registry.get(name) is not None


def rewrite_imported_graphs(rewrite: Callable[[Any], Any]) -> None:
    """From now on, pass the GraphDef of every graph and function that Python imports through `rewrite`."""
    wrapt.wrap_function_wrapper(
        importer,
        "_ProcessGraphDefParam",
        lambda process, _, arguments, keywords: rewrite(process(*arguments, **keywords)),
    )


def trace_by(setting: ContextVar[Any]) -> None:
    """From now on, treat a setting as TensorFlow treats its own context, whenever it is not None.

    Each tf.function keeps a separate trace for each value, and the threads in which a distribution strategy
    runs its replicas inherit the value.
    """

    def make_context(make: Callable[..., Any], _: None, arguments: Any, keywords: Any) -> Any:
        key, value = make(*arguments, **keywords), setting.get()
        return key if value is None else type(key)((key.context, value), key.scope_type)

    def make_thread(initialize: Callable[..., None], thread: Any, arguments: Any, keywords: Any) -> None:
        initialize(*arguments, **keywords)
        replica, value = thread.main_fn, setting.get()

        def run_with_setting(*arguments: Any, **keywords: Any) -> Any:
            setting.set(value)
            return replica(*arguments, **keywords)

        thread.main_fn = run_with_setting

    wrapt.wrap_function_wrapper(function_context, "make_function_context", make_context)
    wrapt.wrap_function_wrapper(mirrored_run, "_MirroredReplicaThread.__init__", make_thread)


def optimize_graph(config: Any, meta_graph: Any) -> Any:
    from tensorflow.python.grappler import tf_optimizer

    return tf_optimizer.OptimizeGraph(config, meta_graph)


def assign(variable: Any, tensor: Any) -> None:
    """For a tensor that is known to fit. `Variable.assign` spends four fifths of its time around the op."""
    if type(variable) is ResourceVariable:
        assign_variable_op(variable.handle, tensor)
    else:
        variable.assign(tensor)


def children_of(trackable: Any) -> dict[str, Any]:
    """As tf.train.Checkpoint sees them. A plain module has them listed already."""
    is_usual = getattr(type(trackable), "_trackable_children", None) is AutoTrackable._trackable_children
    listed = getattr(trackable, "_checkpoint_dependencies", None) if is_usual else None
    return dict(tf.train.TrackableView.children(trackable) if listed is None else listed)


def slice_info_of(shard: Any) -> SliceInfo | None:
    """Say where a shard that a TF1 partitioner made lies in its whole."""
    info = getattr(shard, "_save_slice_info", None)
    return SliceInfo(info.full_name, tuple(info.full_shape), tuple(info.var_offset)) if info else None


def container_of(shard: Any) -> Any:
    """Return the ShardedVariable that a variable is a shard of, or None."""
    return getattr(shard, "_sharded_container", lambda: None)()


def offset_in_container(shard: Any) -> tuple[int, ...]:
    container = container_of(shard)
    offsets = zip(container.variables, container._var_offsets, strict=True)
    return next(tuple(offset) for other, offset in offsets if other is shard)


def name_of_module(module: Any) -> str:
    """Sonnet's modules have no public name."""
    return getattr(module, "name", None) or getattr(module, "_name", "")


def name_in_get_variable(frame: FrameType) -> str:
    """Return the name of the whole variable that a frame of GET_VARIABLE is making."""
    name: str = frame.f_locals["name"]
    return name if frame.f_locals["partition_info"] is None else name.rpartition("/part_")[0]


def options_of_new_variable(frame: FrameType) -> dict[str, Any]:
    """Return the keyword arguments in a frame of NEW_VARIABLE."""
    return dict(frame.f_locals.get("kwargs", {}))


def has_own_state(trackable: Any) -> bool:
    """Whether a checkpoint would hold tensors of it, as of a mutable table or an iterator."""
    stock = Trackable._serialize_to_tensors
    method = getattr(type(trackable), "_serialize_to_tensors", stock)
    return isinstance(trackable, PythonState) or (
        method is not stock and bool(trackable._serialize_to_tensors())
    )


def state_tensors_of(trackable: Any) -> dict[str, Any]:
    if isinstance(trackable, PythonState):
        return {"py_state": tf.constant(trackable.serialize())}
    return dict(trackable._serialize_to_tensors())


def restore_state(trackable: Any, tensors: dict[str, Any]) -> None:
    if isinstance(trackable, PythonState):
        trackable.deserialize(tensors["py_state"].numpy())
    else:
        trackable._restore_from_tensors(tensors)


def only_computes(op: str) -> bool:
    """Whether an op has no effect but its result. TensorFlow marks those that call or write as stateful."""
    known = op_def_registry.get(op)
    calls = known and any(attribute.type in ("func", "list(func)") for attribute in known.attr)
    return bool(known) and not (known.is_stateful or calls or "PyFunc" in op or "File" in op)
