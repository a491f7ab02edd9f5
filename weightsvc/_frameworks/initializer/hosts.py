"""What the code that calls an initializer, its host, reveals about the variable that it is making.

No host passes a name, so this reads the call stack. Ambient scopes alone would not tell whose they are.
"""

import inspect
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from weightsvc._base.errors import FormatError
from weightsvc._base.names import relative_to
from weightsvc._checkpoint.boxes import Box, Shape, whole
from weightsvc._frameworks.keras import kinds
from weightsvc._frameworks.keras import private as keras_private
from weightsvc._frameworks.keras.loading import is_loading
from weightsvc._frameworks.tensorflow import private as tf_private

# By id, since hashing a code object is slow. Holding the code keeps its id from being used again.
_roles: dict[int, tuple[str | None, CodeType]] = {}
_MAX_ROLES = 4096
_OWN_FOLDER = f"{Path(__file__).parent}{os.sep}"


class Place(NamedTuple):
    """None is what the host does not reveal."""

    scope: str
    name: str | None
    shape: Shape | None = None


@dataclass(slots=True)
class CallStack:
    """What the calls that led to an initializer say about the variable that is being made."""

    in_loader: bool = False
    # The layers and modules at work, from the innermost out.
    owners: list[Any] = field(default_factory=list)
    # What the outermost was called on.
    arguments: Any = None
    # The variables that Keras has put off, while it is initializing them.
    deferred: list[Any] = field(default_factory=list)
    keras_variable: Any = None
    get_variable_frame: FrameType | None = None
    variable_options: dict[str, Any] | None = None
    in_add_weight: bool = False

    @property
    def will_be_loaded(self) -> bool:
        """Whether a loader goes on to assign what is being made. It knows only weights."""
        return self.in_loader and (self.in_add_weight or self.keras_variable is not None)

    @property
    def is_exact(self) -> bool:
        """Whether the scope is the whole truth. A layer cannot know what will be built around it."""
        return self.keras_variable is None and not any(map(kinds.is_tf_keras_layer, self.owners[:1]))

    def place(self) -> Place:
        if self.keras_variable is not None:
            scope, _, name = self.keras_variable.path.rpartition("/")
            shape = keras_private.declared_shape_of(self.keras_variable)
            return Place(scope, None if kinds.AUTOMATIC_NAME.fullmatch(name) else name, shape)
        if self.get_variable_frame is not None:
            # Its name scope is no guide: that has suffixes such as `_1`.
            scope = tf.compat.v1.get_variable_scope().name
            return Place(scope, relative_to(tf_private.name_in_get_variable(self.get_variable_frame), scope))
        scope, options = tf.get_current_name_scope(), self.variable_options
        if options is None:
            return Place(scope, None)
        name = options.get("name")
        own = rf"(^|/){re.escape(name or 'Variable')}(_\d+)?(/part_\d+)?(/Initializer)?\Z"
        shape = tf.TensorShape(options.get("shape"))
        return Place(re.sub(own, "", scope), name, tuple(shape) if shape.is_fully_defined() else None)


def read_call_stack() -> CallStack:
    stack = CallStack(in_loader=is_loading.get())
    frame: FrameType | None = inspect.currentframe()
    while frame is not None:
        known = _roles.get(id(frame.f_code)) or _learn_role(frame.f_code)
        if (role := known[0]) is None:
            pass
        elif role == "loader":
            stack.in_loader = True
        elif role == "deferred":
            stack.deferred = keras_private.deferred_variables_in(frame)
        elif role == "get_variable":
            stack.get_variable_frame = stack.get_variable_frame or frame
        elif role == "variable":
            # The outermost is the user's: a strategy makes further ones for its shards.
            stack.variable_options = tf_private.options_of_new_variable(frame)
        elif role == "method":
            owner = frame.f_locals.get("self")
            if isinstance(owner, keras.Variable):
                stack.keras_variable = owner if stack.keras_variable is None else stack.keras_variable
            elif isinstance(owner, keras.Layer | tf.Module):
                if not stack.owners or stack.owners[-1] is not owner:
                    stack.owners.append(owner)
                stack.in_add_weight |= len(stack.owners) == 1 and frame.f_code.co_name == "add_weight"
                stack.arguments = frame.f_locals.get("args") if frame.f_code.co_name == "__call__" else None
            elif isinstance(owner, keras.callbacks.Callback):
                break  # What a callback builds is no part of the model being trained.
        frame = frame.f_back
    return stack


def _learn_role(code: CodeType) -> tuple[str | None, CodeType]:
    if len(_roles) >= _MAX_ROLES:
        _roles.clear()
    known = _roles[id(code)] = _role_of(code), code
    return known


def _role_of(code: CodeType) -> str | None:
    file, name = code.co_filename, code.co_qualname
    # This folder's own calls say nothing.
    if file.startswith(_OWN_FOLDER):
        return None
    if keras_private.is_loader(file, name):
        return "loader"
    if keras_private.is_deferred_initialization(file, name):
        return "deferred"
    if name in (tf_private.GET_VARIABLE, tf_private.NEW_VARIABLE):
        return "get_variable" if name == tf_private.GET_VARIABLE else "variable"
    return "method" if code.co_varnames[:1] == ("self",) else None


class Shard(NamedTuple):
    """The box of a variable that the host wants."""

    full_shape: Shape
    box: Box

    @property
    def is_whole(self) -> bool:
        return self.box.shape == self.full_shape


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
    if type(sizes) is tuple and all(type(size) is int and size >= 0 for size in sizes):
        return sizes
    try:
        shape = tf.TensorShape(sizes)
    except (TypeError, ValueError):
        shape = tf.TensorShape(None)
    if not shape.is_fully_defined():
        raise FormatError(f"restore_initializer needs shapes and offsets that are fully known, not {sizes}.")
    return tuple(shape.as_list())
