"""Converting NumPy's arrays to TensorFlow's tensors and back, and dealing tensors out among shards.

Nothing is copied where that is safe.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from weightsvc._base.libraries import is_instance
from weightsvc._checkpoint.dtypes import ALIGNMENT, DTYPES, MIN_ALIGNED_BYTES, Array, aligned_copy, dtype_name
from weightsvc._formats.protobuf import read_varint, varint
from weightsvc._formats.tensorflow.messages import RawTensor

# The dtypes whose memory NumPy and TensorFlow can share. They are listed one by one, since an extension dtype
# may have the same `kind` as one of these.
_SHAREABLE = frozenset(
    DTYPES[name]
    for name in (
        *("int8", "int16", "int32", "int64"),
        *("uint8", "uint16", "uint32", "uint64"),
        *("float16", "float32", "float64"),
    )
)
_from_dlpack = tf.experimental.dlpack.from_dlpack


class Staged(NamedTuple):
    """A variable's new value as tensors that wait on parameter servers. Each has the rows after the last."""

    tensors: Sequence[Any]


def to_value(array: Array | Staged) -> Any:
    """Return what to assign to a variable that is to hold these values."""
    return array if isinstance(array, Staged) else to_tensor(array)


def to_tensor(array: Array) -> Any:
    """Return an eager tensor. It may share the array's memory, so the caller must not change that."""
    if array.dtype in _SHAREABLE:
        # For a small array, even an aligned copy through DLPack takes a quarter of the time of tf.constant.
        if 0 < array.nbytes < MIN_ALIGNED_BYTES:
            return _from_dlpack(aligned_copy(array).__dlpack__())
        if _can_share(array):
            return _from_dlpack(array.__dlpack__())
    with tf.device("CPU:0"):
        if array.dtype == DTYPES["bfloat16"] and _can_share(array):
            return tf.bitcast(to_tensor(array.view(np.uint16)), tf.bfloat16)
        return tf.convert_to_tensor(array, dtype_name(array.dtype))


def to_array(tensor: Any) -> Array:
    """Return an eager tensor's value, perhaps as a read-only view that keeps the tensor alive."""
    dtype = DTYPES.get(tensor.dtype.name)
    return np.asarray(tensor if dtype in _SHAREABLE else tensor.numpy(), dtype)


def value_of(variable: Any) -> Array:
    """Return a variable's present value. It stays as it is, since TensorFlow copies before it writes."""
    return to_array(tf.convert_to_tensor(variable))


def is_mirrored(variable: Any) -> bool:
    """Tell whether a variable has a copy for each replica.

    Such a variable looks up its device, and any attribute that it lacks, on its value. That may take a
    reduction over all workers.
    """
    return isinstance(variable, tf.distribute.DistributedValues)


def shards_of(variable: Any) -> list[Any]:
    """Return the tf.Variables that hold the rows of a variable, in order. Most have only one."""
    if is_instance(variable, "keras", "Variable"):
        variable = variable.value
    return list(variable.variables) if hasattr(variable.__class__, "is_sharded_variable") else [variable]


def is_on_a_server(shard: Any) -> bool:
    """Tell whether a variable lies on a parameter server. The strategy insists on this name for their job."""
    return not is_mirrored(shard) and str(getattr(shard, "device", "")).startswith("/job:ps/")


def assign_staged(shards: Sequence[Any], staged: Staged) -> None:
    """Give each shard of a variable its rows, however they are cut. They go from server to server."""
    first_row = 0
    for shard in shards:
        value = staged.tensors[0]
        if shard.shape.rank and shard.shape[0]:
            slices = _rows_among(staged.tensors, first_row, first_row + shard.shape[0])
            first_row += shard.shape[0]
            with tf.device(shard.device):
                value = tf.concat(slices, 0) if len(slices) > 1 else slices[0]
        with tf.device(shard.device):
            tf.raw_ops.AssignVariableOp(resource=shard.handle, value=value)


def _rows_among(tensors: Sequence[Any], start: int, stop: int) -> list[Any]:
    """Return the slices that hold some rows of what the tensors would be if they were joined."""
    slices = []
    for tensor in tensors:
        rows = tensor.shape[0]
        if start <= 0 and stop >= rows:
            slices.append(tensor)
        elif start < rows and stop > 0:
            with tf.device(tensor.device):
                slices.append(tensor[max(start, 0) : stop])
        start, stop = start - rows, stop - rows
    return slices


def serialised_elements_of(tensor: Any) -> Array:
    """Return the elements of a variant tensor as strings, in the form that a checkpoint has them in."""
    content = RawTensor.FromString(tf.io.serialize_tensor(tensor).numpy()).content
    elements = np.empty(tuple(tensor.shape), object)
    lengths, position = [], 0
    for _ in range(elements.size):
        length, position = read_varint(content, position)
        lengths.append(length)
    for number, length in enumerate(lengths):
        elements.flat[number] = content[position : position + length]
        position += length
    return elements


def to_variant_tensor(elements: Array) -> Any:
    """Return the variant tensor whose serialised elements these are."""
    content = b"".join([*(varint(len(element)) for element in elements.flat), *elements.flat])
    shape = {"dim": [{"size": size} for size in elements.shape]}
    message = RawTensor(dtype=tf.variant.as_datatype_enum, shape=shape, content=content)
    return tf.io.parse_tensor(message.SerializeToString(), tf.variant)


def _can_share(array: Array) -> bool:
    """Return whether a tensor can use the array's memory.

    TensorFlow accepts a misaligned buffer, and then aborts the process at the first op.
    """
    return (
        array.nbytes >= MIN_ALIGNED_BYTES
        and array.flags.c_contiguous
        and array.flags.writeable
        and array.ctypes.data % ALIGNMENT == 0
    )
