"""Variables on the parameter servers of a ParameterServerStrategy, which the coordinator never holds whole.

`save` fetches them a slice at a time. `restore` sends the new values in slices, and they wait on the servers
until all have been read, so that a restore that fails has changed nothing. Both first wait for the steps that
the coordinator has scheduled.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from weightsvc._base.limits import MIB
from weightsvc._checkpoint.boxes import Box, whole
from weightsvc._checkpoint.checkpoint import Variable, read_selections
from weightsvc._checkpoint.dtypes import Array, allocate
from weightsvc._checkpoint.remote import RemoteArray
from weightsvc._checkpoint.selection import Selection, gather, overlap, select_box, shape_of, shifted
from weightsvc._frameworks.tensorflow import private as tf_private
from weightsvc._frameworks.tensorflow.tensors import Staged, is_on_a_server, shards_of, to_array, to_tensor

# How much is sent at once. TensorFlow copies a message several times, and sends none of more than 2 GB.
_SLICE_BYTES = 16 * MIB
# What one string is taken to hold, since its dtype has no size.
_STRING_BYTES = 256


class Placement(NamedTuple):
    """Where a variable's rows lie. Unlike the variable, this keeps no memory alive on the servers."""

    dtype: Any
    # The device and the box of each shard.
    shards: Sequence[tuple[str, Box]]

    def stage(self, read: Callable[[Box], Array]) -> Staged:
        """Send each server the rows of its shard. `read` gives the values of a box."""
        tensors = []
        for device, box in self.shards:
            slices = []
            for rows in _cut_into_rows(box, self.dtype.size or _STRING_BYTES):
                local = to_tensor(read(rows))
                with tf.device(device):
                    slices.append(tf.raw_ops.Identity(input=local))
            with tf.device(device):
                tensors.append(tf.concat(slices, 0) if len(slices) > 1 else slices[0])
        return Staged(tensors)

    def stage_stored(self, stored: Variable) -> Staged:
        """Send the servers a stored variable of the same shape."""
        return self.stage(lambda box: read_selections([(stored, select_box(box))])[0])


def placement_of(shards: Sequence[Any]) -> Placement | None:
    """Return where the shards of one variable lie, or None unless they are on parameter servers."""
    if not is_on_a_server(shards[0]):
        return None
    placed, first_row = [], 0
    for shard in shards:
        box = whole(tuple(shard.shape))
        if box.shape:
            box = Box((first_row, *box.offset[1:]), box.shape)
            first_row += box.shape[0]
        placed.append((shard.device, box))
    # Under mixed precision, `dtype` may be the one that the variable is cast to.
    return Placement(getattr(shards[0], "true_dtype", shards[0].dtype), placed)


def remote_array_of(variable: Any) -> RemoteArray | None:
    """Return what stands in for a variable's values, or None unless it is on parameter servers."""
    shards = shards_of(variable)
    placement = placement_of(shards)
    if placement is None:
        return None
    tf_private.finish_scheduled_steps(shards[0])
    return _OnServers(tuple(variable.shape), placement, shards)


class _OnServers(RemoteArray):
    def __init__(self, shape: tuple[int, ...], placement: Placement, shards: Sequence[Any]) -> None:
        self.shape, self.dtype = shape, placement.dtype.name
        self._placement = placement
        # These are variables, or once they are pinned, tensors on the same servers.
        self._shards = shards

    def read(self, selection: Selection) -> Array:
        result = allocate(shape_of(selection), self.dtype)
        for (device, box), shard in zip(self._placement.shards, self._shards, strict=True):
            if found := overlap(selection, box):
                with tf.device(device):
                    result[found.within_result] = _fetch(self._tensor_of(shard), found.within_box)
        return result

    def pinned(self) -> RemoteArray:
        return _OnServers(self.shape, self._placement, [self._tensor_of(shard) for shard in self._shards])

    def stage(self, read: Callable[[Box], Array]) -> Staged:
        return self._placement.stage(read)

    def _tensor_of(self, shard: Any) -> Any:
        """Return a shard's value as a tensor on its server, which copies it only before it next changes."""
        if not isinstance(shard, tf.Variable):
            return shard
        with tf.device(shard.device):
            # After a sparse update, as of an embedding, TensorFlow would copy the whole shard at each read.
            tf.raw_ops.DisableCopyOnRead(resource=shard.handle)
            return tf.raw_ops.ReadVariableOp(resource=shard.handle, dtype=self._placement.dtype)


def _fetch(tensor: Any, selection: Selection) -> Array:
    """Return a selection of a remote tensor. Only the box around it crosses the network."""
    starts = [int(positions[0]) for positions in selection]
    sizes = [int(positions[-1] - positions[0]) + 1 for positions in selection]
    if sizes != list(tensor.shape):
        tensor = tf.slice(tensor, tf.constant(starts, tf.int64), tf.constant(sizes, tf.int64))
    return gather(to_array(tensor), shifted(selection, tuple(-start for start in starts)))


def _cut_into_rows(box: Box, itemsize: int) -> list[Box]:
    """Cut a box along its first axis, into boxes of about `_SLICE_BYTES`."""
    if not box.shape or 0 in box.shape:
        return [box]
    step = max(_SLICE_BYTES // (math.prod(box.shape[1:]) * itemsize), 1)
    return [
        Box((box.offset[0] + start, *box.offset[1:]), (min(step, box.shape[0] - start), *box.shape[1:]))
        for start in range(0, box.shape[0], step)
    ]
