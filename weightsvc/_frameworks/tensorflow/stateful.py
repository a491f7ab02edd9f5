"""Restoring the objects that save tensors of their own: mutable tables, dataset iterators and PythonState."""

import functools
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from weightsvc._base.errors import MismatchError
from weightsvc._checkpoint.checkpoint import Variable, dtype_of
from weightsvc._checkpoint.dtypes import VARIANT, Array
from weightsvc._formats.tensorflow.object_graph import ATTRIBUTES, is_by_position
from weightsvc._formats.tensorflow.state import is_serialised
from weightsvc._frameworks.tensorflow import private as tf_private
from weightsvc._frameworks.tensorflow.modules import Objects, full_path_of, stored_by_path
from weightsvc._frameworks.tensorflow.tensors import to_tensor, to_variant_tensor
from weightsvc._restore.framework import OtherState, StateToAssign
from weightsvc._restore.scopes import ScopeRule


class _State(NamedTuple):
    """One attribute of a stateful object, and the stored variable for each of its tensors."""

    path: str
    saver: tf_private.Saver
    stored: list[Variable]


def plan_stateful(stateful: Objects, scope: ScopeRule) -> OtherState:
    """Return the states to restore, and the objects whose state the source lacks."""
    stored_in = functools.cache(stored_by_path)
    states, missing = [], []
    for path, each in stateful:
        address = scope.locate(path)
        if address is None:
            continue
        stored = stored_in(address.checkpoint)
        try:
            states += _states_of(each, path, _stored_path_of(full_path_of(address), stored, stateful), stored)
        except MismatchError as error:
            missing.append((path, str(error)))
    variables = [variable for state in states for variable in state.stored]
    assign = StateToAssign(variables, functools.partial(_assign, states), may_refuse=True)
    return OtherState([assign], missing=missing)


def reason_for(error: tf.errors.OpError) -> str:
    """Return the message of one of TensorFlow's errors without the name of the op that raised it."""
    return re.sub(r"\{\{.*?\}\}|\[Op:.*", "", error.message, flags=re.DOTALL).strip(" .\n")


def _stored_path_of(path: str, stored: Mapping[str, Variable], stateful: Objects) -> str:
    """Return where a source has an object. Within a numbered Keras layer, a unique attribute tells."""
    attribute = path.rpartition("/")[2]
    theirs = {key.partition(ATTRIBUTES)[0] for key in stored if f"/{attribute}{ATTRIBUTES}" in key}
    ours = [each for each, _ in stateful if each.rpartition("/")[2] == attribute]
    if len(theirs) == len(ours) == 1 and is_by_position(min(theirs)) and not is_by_position(path):
        return min(theirs)
    return path


def _states_of(stateful: Any, path: str, stored_path: str, stored: Mapping[str, Variable]) -> list[_State]:
    """Pair an object's tensors with the stored ones. Raise a MismatchError whose message is a clause."""
    try:
        savers = tf_private.savers_of(stateful)
    except tf.errors.OpError as error:
        raise MismatchError(f"TensorFlow cannot save or restore its state: {reason_for(error)}") from None
    states = []
    for attribute, saver in savers.items():
        variables = []
        for suffix, tensor in saver.tensors.items():
            # The keys of some checkpoints and versions lack the attribute's name.
            start = stored_path + ATTRIBUTES
            variable = stored.get(start + attribute + suffix) or stored.get(start + suffix)
            if variable is None or dtype_of(variable) == VARIANT:
                raise MismatchError(f"the source has no state for {stored_path!r}")
            dtype = VARIANT if is_serialised(variable) else dtype_of(variable)
            if dtype != tensor.dtype.name:
                raise MismatchError(f"it holds {tensor.dtype.name}, but {variable.name!r} is {dtype}")
            variables.append(variable)
        states.append(_State(path, saver, variables))
    return states


def _assign(states: Sequence[_State], arrays: list[Array]) -> None:
    """Restore all states, or none. Only an iterator itself can tell whether a state is of its dataset."""
    remaining = iter(arrays)
    for number, state in enumerate(states):
        try:
            state.saver.restore([_tensor_of(variable, next(remaining)) for variable in state.stored])
        except Exception as error:
            for earlier in states[: number + 1]:
                earlier.saver.restore(list(earlier.saver.tensors.values()))
            reason = reason_for(error) if isinstance(error, tf.errors.OpError) else repr(error)
            raise MismatchError(
                f"The stored state does not fit {state.path!r}: {reason}. Nothing was changed. To leave it "
                "as it is, map it to None in `scope`."
            ) from error


def _tensor_of(stored: Variable, array: Array) -> Any:
    return to_variant_tensor(array) if is_serialised(stored) else to_tensor(array)
