"""`resize` and `fill`, for one shard of a variable."""

import inspect
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import keras
import tensorflow as tf

from weightsvc._base.errors import FormatError, MismatchError
from weightsvc._checkpoint.checkpoint import Checkpoint, Variable, dtype_of, label_of, read_selections
from weightsvc._checkpoint.dtypes import Array
from weightsvc._frameworks.initializer.graph_reads import python_op
from weightsvc._frameworks.initializer.hosts import Shard
from weightsvc._frameworks.tensorflow.tensors import to_tensor
from weightsvc._restore.resize import Resize, check_resize, move_for


def checked_fill(resize: Resize | None, fill: Any) -> Any:
    if (resize is None) != (fill is None):
        raise FormatError(
            "`resize` and `fill` go together: `fill` is the initializer, such as 'zeros', of what has no "
            "source."
        )
    if resize is None:
        return None
    check_resize(resize)
    try:
        found = keras.initializers.get(fill) if isinstance(fill, str | dict) else fill
    except (TypeError, ValueError):
        found = None
    if not callable(found):
        raise FormatError(f"`fill` must be an initializer or its name in Keras, not {fill!r:.80}.")
    return found() if inspect.isclass(found) else found


def resized(stored: Variable, checkpoint: Checkpoint, shard: Shard, resize: Resize, fill: Any) -> Any:
    move = move_for(resize, stored.shape, shard.full_shape)
    if isinstance(move, str):
        raise MismatchError(
            f"Cannot initialize a variable of shape {shard.full_shape} from {stored.name!r} in "
            f"{label_of(checkpoint)}, of shape {stored.shape}: {move}."
        )

    def filled(base: Array) -> Array:
        return move.filled(shard.box, base, lambda selection: read_selections([(stored, selection)])[0])

    dtype = tf.as_dtype(dtype_of(stored))
    if not tf.compat.v1.executing_eagerly_outside_functions():
        return python_op(filled, _fill_for(fill, shard, dtype), shard, dtype)
    with tf.init_scope():
        return to_tensor(filled(_fill_for(fill, shard, dtype).numpy()))


def _fill_for(fill: Callable[..., Any], shard: Shard, dtype: Any) -> Any:
    """An initializer's scale may depend on the whole shape, so a shard is cut from the whole if need be."""
    offset, shape = shard.box
    parameters = inspect.signature(fill).parameters.values()
    is_of_tensorflow = type(fill).__module__.startswith(("tensorflow.", "tf_keras."))
    if type(fill).__name__ in ("Zeros", "Ones"):
        value = fill(shape, dtype=dtype)
    elif any(parameter.name == "partition_info" for parameter in parameters) and is_of_tensorflow:
        place = SimpleNamespace(full_shape=list(shard.full_shape), var_offset=list(offset))
        value = fill(shape, dtype=dtype, partition_info=place)
    else:
        value = fill(shard.full_shape, dtype=dtype.name if isinstance(fill, keras.Initializer) else dtype)
        value = value[tuple(slice(start, start + size) for start, size in zip(offset, shape, strict=True))]
    return tf.ensure_shape(tf.cast(value, dtype), shape)
