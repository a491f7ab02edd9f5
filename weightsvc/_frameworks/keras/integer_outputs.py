"""Telling from a model's graph what its integer outputs hold, since that decides how batches are joined.

A layer that makes or moves row splits or indices says so in `meaning_of_output(number, inputs, outputs)`. It
gets the flat symbolic tensors of one call, and returns the Meaning of `outputs[number]`.
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import keras

from weightsvc._frameworks.keras import private as keras_private

# Keras's layers and operations whose output holds values of their inputs, and no others.
_MOVE_VALUES = (
    *("Identity", "Cast", "GetItem", "Slice", "Split", "Concatenate"),
    *("Reshape", "Flatten", "Squeeze", "ExpandDims"),
)


class Meaning(NamedTuple):
    kind: Literal["plain", "given", "row splits", "count", "indices", "from indices", "unknown", "same"]
    # For indices, the symbolic tensor whose rows they count. For "same", the tensor whose meaning applies.
    tensor: Any = None


# Values that do not depend on the other events of their batch.
PLAIN = Meaning("plain")
# Values of one of the model's inputs.
GIVEN = Meaning("given")
ROW_SPLITS = Meaning("row splits")
# The number of rows that some tensor has.
COUNT = Meaning("count")
# What other code has computed from indices. It may or may not count from the start of its batch.
FROM_INDICES = Meaning("from indices")
UNKNOWN = Meaning("unknown")


def indices_into(tensor: Any) -> Meaning:
    """Rows of `tensor`, or negative for padding."""
    return Meaning("indices", tensor)


def same_as(tensor: Any) -> Meaning:
    return Meaning("same", tensor)


def meaning_of(tensor: Any) -> Meaning:
    """Return what a symbolic tensor of Keras 3 holds."""
    # Many paths may lead to one tensor, as in a network with skip connections.
    known: dict[int, Meaning] = {}

    def look_up(tensor: Any) -> Meaning:
        if id(tensor) not in known:
            examine = _of_integers if _holds_integers(tensor) else _of_other_values
            known[id(tensor)] = examine(tensor, look_up)
        return known[id(tensor)]

    return look_up(tensor)


def _of_integers(tensor: Any, look_up: Callable[[Any], Meaning]) -> Meaning:
    maker, number = keras_private.maker_of(tensor), keras_private.output_number_of(tensor)
    inputs = keras_private.inputs_behind(tensor)
    if not inputs:
        return GIVEN
    if hasattr(maker, "meaning_of_output"):
        meaning: Meaning = maker.meaning_of_output(number, inputs, keras_private.outputs_beside(tensor))
        return look_up(meaning.tensor) if meaning.kind == "same" else meaning
    if isinstance(maker, keras.Model) and getattr(maker, "outputs", None):
        inner = look_up(maker.outputs[number])
        if inner.kind == "indices":
            # The tensors inside a nested model are out of reach, unless it returns them.
            return indices_into(tensor) if inner.tensor is maker.outputs[number] else FROM_INDICES
        if inner.kind in ("row splits", "count", "from indices"):
            return inner
    first, *others = meanings = [look_up(source) for source in inputs]
    is_alike = all(other.kind == first.kind and other.tensor is first.tensor for other in others)
    if is_alike and _only_moves_values(maker):
        return first
    if any(meaning.kind in ("indices", "from indices") for meaning in meanings):
        return FROM_INDICES
    return UNKNOWN


def _of_other_values(tensor: Any, look_up: Callable[[Any], Meaning]) -> Meaning:
    """Floats and booleans are plain, unless they hold indices or row splits that were cast to floats."""
    if tensor.dtype == "bool" or not _only_moves_values(keras_private.maker_of(tensor)):
        return PLAIN
    for source in keras_private.inputs_behind(tensor):
        kinds = ("indices", "row splits") if _holds_integers(source) else ("from indices",)
        if look_up(source).kind in kinds:
            return FROM_INDICES
    return PLAIN


def _holds_integers(tensor: Any) -> bool:
    return bool(keras.backend.is_int_dtype(tensor.dtype))


def _only_moves_values(maker: Any) -> bool:
    return type(maker).__module__.startswith("keras.") and type(maker).__name__ in _MOVE_VALUES
