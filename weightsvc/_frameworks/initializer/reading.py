"""Turning a stored variable into the initial value of one shard.

In eager mode the value is read at once. A TensorFlow 1 graph gets an op that reads when the graph runs, so
that the value is no part of the GraphDef. That op is TensorFlow's own RestoreV2 where it can read the source,
since it needs no Python and so runs in any process. Otherwise the op calls back into this process.
"""

import importlib.util
import inspect
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from weightsvc._base.errors import FormatError, MismatchError
from weightsvc._checkpoint.boxes import Box, Shape, whole
from weightsvc._checkpoint.checkpoint import Checkpoint
from weightsvc._checkpoint.derived import evaluate
from weightsvc._checkpoint.dtypes import Array
from weightsvc._checkpoint.expressions import Expression, Stored
from weightsvc._checkpoint.selection import Selection, select_box
from weightsvc._formats.table import FORMATS
from weightsvc._formats.tensorflow.dtypes import SLICEABLE_DTYPES
from weightsvc._frameworks.initializer.opened_sources import OpenedSource
from weightsvc._frameworks.tensorflow import private as tf_private
from weightsvc._frameworks.tensorflow.tensors import to_tensor
from weightsvc._io.urls import OBJECT_STORES, SCHEMES, scheme_of
from weightsvc._restore.resize import Resize, check_resize, move_for


class Shard(NamedTuple):
    """The box of a variable that an initializer is asked for. It is all of it unless it is partitioned."""

    full_shape: Shape
    box: Box

    @property
    def is_whole(self) -> bool:
        return self.box.shape == self.full_shape


def requested_shard(shape: Any, partition_info: Any, partition_shape: Any, partition_offset: Any) -> Shard:
    """Return the shard that the arguments of an initializer's call describe."""
    if partition_info is not None:
        # `get_variable` passes the shard's shape as `shape`. All other callers pass the whole variable's.
        box = Box(_as_shape(partition_info.var_offset), _as_shape(shape))
        return Shard(_as_shape(partition_info.full_shape), box)
    full_shape = _as_shape(shape)
    if partition_shape is None and partition_offset is None:
        return Shard(full_shape, whole(full_shape))
    box = Box(_as_shape(partition_offset), _as_shape(partition_shape))
    if not _lies_in(box, full_shape):
        raise FormatError(f"The partition at {box.offset} of shape {box.shape} does not lie in {full_shape}.")
    return Shard(full_shape, box)


def _as_shape(sizes: Any) -> Shape:
    # The usual argument needs no TensorShape, which is slow to make.
    if type(sizes) is tuple and all(type(size) is int and size >= 0 for size in sizes):
        return sizes
    try:
        shape = tf.TensorShape(sizes)
    except (TypeError, ValueError):
        shape = tf.TensorShape(None)
    if not shape.is_fully_defined():
        raise FormatError(f"restore_initializer needs shapes and offsets that are fully known, not {sizes}.")
    return tuple(shape.as_list())


def _lies_in(box: Box, shape: Shape) -> bool:
    if not len(box.offset) == len(box.shape) == len(shape):
        return False
    return all(start + size <= end for start, size, end in zip(box.offset, box.shape, shape, strict=True))


def value(expression: Expression, opened: OpenedSource, shard: Shard) -> Any:
    """Return a tensor with one shard of a stored variable, or of what is made of one."""
    if tf.executing_eagerly():
        return to_tensor(_read_now(expression, opened, shard.box))
    if tf.compat.v1.executing_eagerly_outside_functions():
        # A tf.function is being traced. It captures an eager tensor, but would embed a constant.
        with tf.init_scope():
            return to_tensor(_read_now(expression, opened, shard.box))

    stored = next(expression.variables())
    dtype = tf.as_dtype(expression.dtype)
    if opened.tensorflow_prefix is not None and isinstance(expression, Stored):
        needs_slicing = not shard.is_whole or len(stored.parts) != 1
        if stored.dtype.name in SLICEABLE_DTYPES or not needs_slicing:
            return restore_op(str(opened.tensorflow_prefix), stored.key, shard, dtype)
    # The name is an input only because TensorFlow would place an op without inputs beside its variable.
    return _python_op(lambda _name: _read(expression, select_box(shard.box)), stored.name, shard, dtype)


def _read_now(expression: Expression, opened: OpenedSource, box: Box) -> Array:
    if isinstance(expression, Stored):
        return opened.reader.read(expression.variable, box)
    return _read(expression, select_box(box))


def _read(expression: Expression, selection: Selection) -> Array:
    return evaluate([(expression, selection)])[0]


def restore_op(prefix: Any, key: str, shard: Shard, dtype: Any) -> Any:
    """Return the result of TensorFlow's own op for reading one shard from a TensorFlow checkpoint."""
    slice_spec = ""
    if not shard.is_whole:
        extents = ":".join(f"{start},{size}" for start, size in zip(*shard.box, strict=True))
        slice_spec = " ".join([*map(str, shard.full_shape), extents])
    [tensor] = tf.raw_ops.RestoreV2(
        prefix=prefix, tensor_names=[key], shape_and_slices=[slice_spec], dtypes=[dtype]
    )
    # The op itself checks the stored shape only if it is given a slice.
    return tf.ensure_shape(tensor, shard.box.shape)


def _python_op(function: Callable[[Any], Array], argument: Any, shard: Shard, dtype: Any) -> Any:
    """Return the result of an op that calls `function(argument)` in the process that builds the graph."""
    graph = tf.compat.v1.get_default_graph()
    # A variable places its initializer beside itself, perhaps on a parameter server that lacks the function.
    with tf_private.without_colocation(graph), graph.colocate_with(None, True), graph.device(None):
        tensor = tf.numpy_function(function, [argument], dtype, stateful=True, name="weightsvc_read")
    tensor.set_shape(shard.box.shape)
    return tensor


# RestoreV2 takes only a checkpoint's prefix, and so no directory, no index and no file of another format.
# A prefix often ends in .ckpt, so that suffix alone tells nothing.
_SUFFIXES_OF_FILES = {suffix for row in FORMATS for suffix in row.suffixes} - {".ckpt"}
_ENDINGS_OF_NO_PREFIX = ("/", ".index", ".json", ".zip", *_SUFFIXES_OF_FILES)


def only_tensorflow_reads(source: Any) -> bool:
    """Return whether the source is a tensor, or a URL of a scheme that weightsvc does not know."""
    if isinstance(source, str):
        return scheme_of(source) not in (None, *SCHEMES)
    return not isinstance(source, Checkpoint | Path)


def is_left_to_tensorflow(source: Any) -> bool:
    """Return whether the source goes straight to `restore_op`, without weightsvc opening it.

    A checkpoint in a bucket that both can read is left to TensorFlow in a graph, which may run in another
    process, or where only TensorFlow has the credentials. In eager mode it is left only for want of obstore.
    """
    if not isinstance(source, str):
        return only_tensorflow_reads(source)
    if "://" not in source:
        return False
    scheme = scheme_of(source)
    if scheme not in OBJECT_STORES:
        return only_tensorflow_reads(source)
    if source.lower().endswith(_ENDINGS_OF_NO_PREFIX):
        return False
    if scheme not in ("gs", *tf.io.gfile.get_registered_schemes()):
        return False
    if not tf.compat.v1.executing_eagerly_outside_functions():
        return True
    return importlib.util.find_spec("obstore") is None


def checked_fill(resize: Resize | None, fill: Any) -> Any:
    """Check the arguments `resize` and `fill`, and return `fill` as an initializer that can be called."""
    if (resize is None) != (fill is None):
        raise FormatError(
            "`resize` and `fill` go together: `fill` is the initializer, such as 'zeros', of what has no "
            "source."
        )
    if resize is None:
        return None
    check_resize(resize)
    initializer = fill
    if isinstance(fill, str | dict):
        try:
            initializer = keras.initializers.get(fill)
        except (TypeError, ValueError):
            initializer = None
    if not callable(initializer):
        raise FormatError(f"`fill` must be an initializer or its name in Keras, not {fill!r:.80}.")
    return initializer() if inspect.isclass(initializer) else initializer


def resized_value(stored: Expression, opened: OpenedSource, shard: Shard, resize: Resize, fill: Any) -> Any:
    """Return a tensor with one shard of a resized variable: the values of `fill`, under the stored ones."""
    move = move_for(resize, stored.shape, shard.full_shape)
    if isinstance(move, str):
        name = next(stored.variables()).name
        raise MismatchError(
            f"Cannot initialize a variable of shape {shard.full_shape} from {name!r} in "
            f"{opened.label}, of shape {stored.shape}: {move}."
        )

    def with_stored_values(fresh: Array) -> Array:
        return move.filled(shard.box, fresh, lambda selection: _read(stored, selection))

    dtype = tf.as_dtype(stored.dtype)
    if not tf.compat.v1.executing_eagerly_outside_functions():
        return _python_op(with_stored_values, _fresh_values(fill, shard, dtype), shard, dtype)
    with tf.init_scope():
        return to_tensor(with_stored_values(_fresh_values(fill, shard, dtype).numpy()))


def _fresh_values(fill: Callable[..., Any], shard: Shard, dtype: Any) -> Any:
    """Return what the initializer `fill` gives for one shard.

    Its scale may depend on the whole shape. So unless it is constant or knows about shards, it makes the
    whole variable, and the shard is cut from that.
    """
    offset, shape = shard.box
    is_of_tensorflow = type(fill).__module__.startswith(("tensorflow.", "tf_keras."))
    if type(fill).__name__ in ("Zeros", "Ones"):
        values = fill(shape, dtype=dtype)
    elif is_of_tensorflow and "partition_info" in inspect.signature(fill).parameters:
        partition = SimpleNamespace(full_shape=list(shard.full_shape), var_offset=list(offset))
        values = fill(shape, dtype=dtype, partition_info=partition)
    else:
        values = fill(shard.full_shape, dtype=dtype.name if isinstance(fill, keras.Initializer) else dtype)
        values = values[tuple(slice(start, start + size) for start, size in zip(offset, shape, strict=True))]
    return tf.ensure_shape(tf.cast(values, dtype), shape)
