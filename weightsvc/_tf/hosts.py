"""What the code that calls an initializer, its host, reveals about the variable that it is making."""

import inspect
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

import tensorflow as tf

from weightsvc._core.boxes import Box, Shape, whole
from weightsvc._core.errors import FormatError
from weightsvc._core.names import relative_to


class Site(NamedTuple):
    """Where a variable is being made. None is what the host does not reveal."""

    scope: str | None = None
    name: str | None = None


class Shard(NamedTuple):
    """The box of a variable that the host wants."""

    full_shape: Shape
    box: Box

    @property
    def is_whole(self) -> bool:
        return self.box == whole(self.full_shape)


def current_site() -> Site:
    """Ask the innermost host on the call stack. Ambient scopes alone would not tell whose they are."""
    frame = inspect.currentframe()
    while frame is not None:
        for recognise in _HOSTS:
            if (site := recognise(frame)) is not None:
                return site
        frame = frame.f_back
    return Site()


def requested_shard(shape: Any, partition_info: Any, partition_shape: Any, partition_offset: Any) -> Shard:
    # `get_variable` passes the shard's shape, and everything else the whole variable's.
    if partition_info is not None:
        box = Box(_as_shape(partition_info.var_offset), _as_shape(shape))
        return Shard(_as_shape(partition_info.full_shape), box)
    full_shape = _as_shape(shape)
    if partition_shape is None and partition_offset is None:
        return Shard(full_shape, whole(full_shape))
    box = Box(_as_shape(partition_offset), _as_shape(partition_shape))
    if not len(box.offset) == len(box.shape) == len(full_shape) or any(
        start + size > end for start, size, end in zip(*box, full_shape, strict=True)
    ):
        raise FormatError(f"The partition at {box.offset} of shape {box.shape} does not lie in {full_shape}.")
    return Shard(full_shape, box)


def _as_shape(sizes: Any) -> Shape:
    try:
        shape = tf.TensorShape(sizes)
    except (TypeError, ValueError):
        shape = tf.TensorShape(None)
    if not shape.is_fully_defined():
        raise FormatError(f"restore_initializer needs shapes and offsets that are fully known, not {sizes}.")
    return tuple(shape.as_list())


def _get_variable(frame: FrameType) -> Site | None:
    """Recognise `tf.compat.v1.get_variable`. Its name scope is no guide: it has suffixes such as `_1`."""
    if frame.f_code.co_qualname != "_VariableStore._get_single_variable":
        return None
    name = frame.f_locals["name"]
    if frame.f_locals["partition_info"] is not None:
        name = name.rpartition("/part_")[0]
    scope = tf.compat.v1.get_variable_scope().name
    return Site(scope, relative_to(name, scope))


_HOSTS: tuple[Callable[[FrameType], Site | None], ...] = (_get_variable,)
