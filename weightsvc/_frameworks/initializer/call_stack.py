"""Working out which variable an initializer is being called for.

No framework passes the variable's name to an initializer, and the current name scope alone does not say which
framework opened it. So this module walks up the Python call stack, and recognises the functions through which
each framework makes a variable, the layers and modules that are being built, and Keras's loaders.
"""

import inspect
import os
import re
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType, FrameType
from typing import Any, Literal, NamedTuple

import keras
import tensorflow as tf

from weightsvc._base.names import relative_to
from weightsvc._checkpoint.boxes import Shape
from weightsvc._frameworks.keras import kinds
from weightsvc._frameworks.keras import private as keras_private
from weightsvc._frameworks.keras.load_model import current_load
from weightsvc._frameworks.tensorflow import private as tf_private


class NewVariable(NamedTuple):
    """The variable that is being made. A field is None where its framework does not reveal it."""

    scope: str
    name: str | None
    shape: Shape | None = None


@dataclass(slots=True)
class CallStack:
    """What the calls that led to an initializer say about the variable that is being made."""

    # The layers and modules whose methods are running, from the innermost out.
    owners: list[Any] = field(default_factory=list)
    # The arguments of each owner that is being called, by the owner's id.
    arguments: dict[int, Any] = field(default_factory=dict)
    # Whether the innermost owner is in its `add_weight`.
    in_add_weight: bool = False
    # Whether a tf.Variable is being assigned, or a layer is in its `set_weights`.
    in_assignment: bool = False
    # Whether `weightsvc.load_model` or one of Keras's loaders is rebuilding a saved model.
    in_loader: bool = False
    # Keras's own list of the variables whose initialization it has put off, while it works through them.
    deferred_variables: list[Any] = field(default_factory=list)

    # The three ways to make a variable: by Keras 3, by `tf.compat.v1.get_variable`, and by `tf.Variable`.
    keras_variable: Any = None
    get_variable_frame: FrameType | None = None
    tf_variable_keywords: dict[str, Any] | None = None

    @property
    def owner(self) -> Any:
        """The layer or module that makes the variable, or None."""
        return self.owners[0] if self.owners else None

    @property
    def is_making_loaded_weight(self) -> bool:
        """Whether the value is known to be for a weight that a loader of the model would assign."""
        if self.in_add_weight or self.keras_variable is not None:
            return True
        if self.tf_variable_keywords is None and not self.in_assignment:
            return False
        # Keras 3 does not save a layer's tf.Variables. tf-keras does, and so does `weightsvc.save`.
        load = current_load.get()
        if load is not None and load.assigns_tf_variables:
            return bool(self.owners)
        return any(map(kinds.is_tf_keras_layer, self.owners))

    @property
    def may_lack_outer_scopes(self) -> bool:
        """Whether the scope may be incomplete, since a Keras layer cannot know what is built around it."""
        return self.keras_variable is not None or kinds.is_tf_keras_layer(self.owner)

    def new_variable(self) -> NewVariable:
        if self.keras_variable is not None:
            return _made_by_keras(self.keras_variable)
        if self.get_variable_frame is not None:
            return _made_by_get_variable(self.get_variable_frame)
        if self.tf_variable_keywords is not None:
            return _made_by_tf_variable(self.tf_variable_keywords)
        return NewVariable(tf.get_current_name_scope(), None)

    def symbolic_inputs(self, owners: list[Any]) -> list[Any]:
        """Return the symbolic tensors on which some of the owners are called, as in a functional model."""
        arguments = tf.nest.flatten([self.arguments.get(id(owner)) for owner in owners])
        return [item for item in arguments if keras_private.is_symbolic(item)]


def _made_by_keras(variable: Any) -> NewVariable:
    # The variable's own path is used, since Keras's current path is wrong for a layer that is built lazily.
    scope, _, name = variable.path.rpartition("/")
    shape = keras_private.declared_shape_of(variable)
    if kinds.AUTOMATIC_NAME.fullmatch(name):
        return NewVariable(scope, None, shape)
    return NewVariable(scope, name, shape)


def _made_by_get_variable(frame: FrameType) -> NewVariable:
    # The variable scope is used, since the name scope has suffixes such as `_1`.
    scope = tf.compat.v1.get_variable_scope().name
    return NewVariable(scope, relative_to(tf_private.name_in_get_variable(frame), scope))


def _made_by_tf_variable(keywords: dict[str, Any]) -> NewVariable:
    name = keywords.get("name")
    # The variable has opened scopes of its own by now, as in "dense/kernel_1/part_0/Initializer".
    own_scopes = rf"(^|/){re.escape(name or 'Variable')}(_\d+)?(/part_\d+)?(/Initializer)?\Z"
    scope = re.sub(own_scopes, "", tf.get_current_name_scope())
    shape = tf.TensorShape(keywords.get("shape"))
    return NewVariable(scope, name, tuple(shape) if shape.is_fully_defined() else None)


# What a function on the call stack does, or None if it says nothing about the variable.
_Role = Literal["method", "get_variable", "tf.Variable", "deferred initialization", "loader"] | None

# The role of each function that has been seen, since the stack is read for every variable. The key is the id
# of its code object, which is slow to hash. The value holds that object, so that the id is not used again.
_roles: dict[int, tuple[_Role, CodeType]] = {}
_MAX_ROLES = 4096
_THIS_PACKAGE = f"{Path(__file__).parent}{os.sep}"


def read_call_stack() -> CallStack:
    stack = CallStack(in_loader=current_load.get() is not None)
    frame = inspect.currentframe()
    while frame is not None:
        role, _ = _roles.get(id(frame.f_code)) or _remember_role(frame.f_code)
        if role is None:
            pass
        elif role == "method":
            instance = frame.f_locals.get("self")
            if isinstance(instance, keras.Variable):
                if stack.keras_variable is None:
                    stack.keras_variable = instance
            elif isinstance(instance, tf.Variable):
                stack.in_assignment |= frame.f_code.co_name == "assign"
            elif isinstance(instance, keras.Layer | tf.Module):
                _add_owner(stack, instance, frame)
            elif isinstance(instance, keras.callbacks.Callback):
                break  # What a callback builds is no part of the model that is being trained.
        elif role == "get_variable":
            if stack.get_variable_frame is None:
                stack.get_variable_frame = frame
        elif role == "tf.Variable":
            # The outermost call is the user's, and so wins. A strategy makes further calls for its shards.
            stack.tf_variable_keywords = tf_private.keywords_of_new_variable(frame)
        elif role == "deferred initialization":
            stack.deferred_variables = keras_private.deferred_variables_in(frame)
        elif role == "loader":
            stack.in_loader = True
        frame = frame.f_back
    return stack


def _add_owner(stack: CallStack, owner: Any, frame: FrameType) -> None:
    """Note a running method of a layer or a module. Frames come from the innermost out."""
    if not stack.owners or stack.owners[-1] is not owner:
        stack.owners.append(owner)
    method = frame.f_code.co_name
    if method == "add_weight" and len(stack.owners) == 1:
        stack.in_add_weight = True
    if method == "set_weights":
        stack.in_assignment = True
    if method == "__call__":
        # The outermost call is the user's, and so wins.
        stack.arguments[id(owner)] = keras_private.arguments_of_call(frame)


def _remember_role(code: CodeType) -> tuple[_Role, CodeType]:
    if len(_roles) >= _MAX_ROLES:
        _roles.clear()
    entry = (_role_of(code), code)
    _roles[id(code)] = entry
    return entry


def _role_of(code: CodeType) -> _Role:
    file, function = code.co_filename, code.co_qualname
    if file.startswith(_THIS_PACKAGE):
        return None
    if keras_private.is_loader(file, function):
        return "loader"
    if keras_private.is_deferred_initialization(file, function):
        return "deferred initialization"
    if function == tf_private.GET_VARIABLE:
        return "get_variable"
    if function == tf_private.NEW_VARIABLE:
        return "tf.Variable"
    if code.co_varnames[:1] == ("self",):
        return "method"
    return None
