"""The state of TensorFlow's objects that is no variable: slots, mutable tables and dataset iterators.

A checkpoint lists such tensors among its variables. `save` stores those of a live module as hidden variables,
each under TensorFlow's key for it in the scope TENSORFLOW_SCOPE.

An iterator's tensor is a variant, which has no array form. It is carried in that same scope, as a hidden
variable of strings that are its serialised elements.
"""

import dataclasses

from weightsvc._base.names import SERIALISED, TENSORFLOW_SCOPE, relative_to
from weightsvc._checkpoint.boxes import Box, Shape, whole
from weightsvc._checkpoint.checkpoint import Checkpoint, Variable, aliases_of, variables_by_key
from weightsvc._checkpoint.dtypes import STRING
from weightsvc._checkpoint.reader import Entry
from weightsvc._formats.tensors import escape


def state_entry(key: str, dtype: str, shape: Shape, parts: tuple[Box, ...] = ()) -> Entry:
    """Return the hidden entry for the tensor that has this key in a TensorFlow checkpoint."""
    name, hidden_key = f"{TENSORFLOW_SCOPE}/{escape(key)}", f"{TENSORFLOW_SCOPE}/{key}"
    return Entry(name, hidden_key, dtype, shape, parts or (whole(shape),), hidden=True)


def serialised_entry(key: str, shape: Shape) -> Entry:
    """Return the hidden entry for the serialised elements of the variant tensor with this key."""
    return dataclasses.replace(state_entry(key, STRING, shape), aliases=(SERIALISED,))


def is_serialised(variable: Variable) -> bool:
    """Tell whether a variable's strings are the elements of a variant tensor."""
    return SERIALISED in aliases_of(variable)


def tensors_by_key(checkpoint: Checkpoint) -> dict[str, Variable]:
    """Return a checkpoint's variables and other state by their keys. A variant comes serialised."""
    stored = variables_by_key(checkpoint)
    state = {relative_to(key, TENSORFLOW_SCOPE): variable for key, variable in stored.items()}
    return stored | {key: variable for key, variable in state.items() if key}
