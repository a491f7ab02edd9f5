"""Running a model on batches of whole events, with the result that one batch of all events would give.

The points of all events lie one after another in each input, and row splits say where each event starts.
`Events` cuts such inputs into batches. `JoinedRun` runs a model on each batch and joins the outputs.

Most outputs are simply concatenated. But row splits and indices count from the start of their batch, so they
must be shifted, and their values alone do not show what they are. `meaning_of` tells that from the model's
graph. A layer that makes or moves row splits or indices takes part through a method
`meaning_of_output(number, inputs, outputs)`, which gets the flat symbolic tensors of one call and returns the
`Meaning` of `outputs[number]`. Whole numbers that the graph does not explain are put to a test: the model
runs on a batch that holds the same events twice, and both copies must get the same values.
"""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import keras
import numpy as np

from weightsvc._base.errors import MismatchError
from weightsvc._base.names import abridge
from weightsvc._checkpoint.dtypes import Array
from weightsvc._frameworks.keras import private as keras_private
from weightsvc._frameworks.keras.backends import backend_of, is_on_tensorflow
from weightsvc._frameworks.values import value_of

_ROW_SPLITS_SUFFIX = re.compile(r"_?row_?splits\Z", re.IGNORECASE)
_ADVICE = "Run all events as one batch, with no --batch-size, or keep the outputs of each batch apart."


class Events:
    """Named inputs that may hold several events.

    An input counts as row splits if it is named so, or if it rises from 0 to the length of another input.
    """

    def __init__(self, arrays: Mapping[str, Array]) -> None:
        self._arrays = arrays
        # The inputs that are row splits, flattened.
        self.splits: dict[str, Array] = {}
        lengths = {len(array) for array in arrays.values() if array.ndim}
        for name, array in arrays.items():
            is_named_so = _ROW_SPLITS_SUFFIX.search(name) is not None
            if _could_be_row_splits(array):
                if is_named_so or array.flat[-1] in lengths - {len(array)}:
                    self.splits[name] = array.reshape(-1)
            elif is_named_so:
                raise MismatchError(
                    f"{name!r} must hold integers that rise from 0, to say where events start."
                )
        counts = {name: len(splits) - 1 for name, splits in self.splits.items()}
        if len(set(counts.values())) > 1:
            raise MismatchError(f"The row splits differ in their numbers of events: {counts}.")
        self.count = max(counts.values(), default=0)

    def batches(self, size: int) -> Iterator[dict[str, Array]]:
        """Yield the inputs for `size` events at a time. With no events, there is one empty batch."""
        starts = {name: self._starts_in(name) for name in self._arrays if name not in self.splits}
        for first in range(0, max(self.count, 1), size):
            end = min(first + size, self.count)
            batch = {}
            for name, array in self._arrays.items():
                if name in self.splits:
                    batch[name] = array[first : end + 1] - array[first]
                else:
                    batch[name] = array[starts[name][first] : starts[name][end]]
            yield batch

    def _starts_in(self, name: str) -> Array:
        """Return where each event starts in an input, which has a row for each point or one for each event.

        Row splits that are named after the input decide, as "x_row_splits" does for "x". Otherwise all the
        ways to cut it that fit its length must agree.
        """
        array = self._arrays[name]
        rows = len(array) if array.ndim else None
        fitting = {key: splits for key, splits in self.splits.items() if splits[-1] == rows}
        candidates = [splits for key, splits in fitting.items() if _ROW_SPLITS_SUFFIX.sub("", key) == name]
        if not candidates:
            candidates = list(fitting.values())
            if rows == self.count:
                candidates.append(np.arange(self.count + 1))
        if len({tuple(starts) for starts in candidates}) != 1:
            ends = {key: int(splits[-1]) for key, splits in self.splits.items()}
            raise MismatchError(
                f"Cannot tell how to cut {name!r}, of shape {array.shape}, into {self.count} events: the row "
                f"splits end at {ends}."
            )
        return candidates[0]


def row_splits_among(arrays: Mapping[str, Array]) -> list[Array]:
    """Return the row splits among the inputs of one batch. Values are examined only if no name tells."""
    named = [array.reshape(-1) for name, array in arrays.items() if _ROW_SPLITS_SUFFIX.search(name)]
    return named or list(Events(arrays).splits.values())


def _could_be_row_splits(array: Array) -> bool:
    """Return whether it is a vector or a single column of integers that start at 0 and never fall."""
    if array.dtype.kind not in "iu" or array.ndim not in (1, 2) or not 0 < array.size == len(array):
        return False
    values = array.reshape(-1)
    return bool(values[0] == 0 and np.all(values[1:] >= values[:-1]))


class Meaning(NamedTuple):
    """What a tensor holds, as far as that matters for joining batches. The values below explain each kind."""

    kind: Literal["plain", "given", "row splits", "count", "indices", "from indices", "unknown", "same"]
    # For "indices", the symbolic tensor whose rows they count. For "same", the tensor whose meaning applies.
    tensor: Any = None


# Values that do not depend on the other events of their batch.
PLAIN = Meaning("plain")
# The values of one of the model's inputs.
GIVEN = Meaning("given")
ROW_SPLITS = Meaning("row splits")
# The number of rows that some tensor has.
COUNT = Meaning("count")
# What other code has computed from indices. It may or may not count from the start of its batch.
FROM_INDICES = Meaning("from indices")
# Integers of which the graph says nothing.
UNKNOWN = Meaning("unknown")


def indices_into(tensor: Any) -> Meaning:
    """Return the meaning of numbers that are rows of `tensor`, or negative for padding."""
    return Meaning("indices", tensor)


def same_as(tensor: Any) -> Meaning:
    """Return the meaning of an output that holds values of the input `tensor`, whatever those are."""
    return Meaning("same", tensor)


def meaning_of(tensor: Any) -> Meaning:
    """Return what a symbolic tensor of Keras 3 holds, by following the graph back towards the inputs."""
    # Many paths may lead to one tensor, as in a network with skip connections, so each is examined once.
    known: dict[int, Meaning] = {}

    def look_up(tensor: Any) -> Meaning:
        if id(tensor) not in known:
            examine = _meaning_of_integers if _holds_integers(tensor) else _meaning_of_other_values
            known[id(tensor)] = examine(tensor, look_up)
        return known[id(tensor)]

    return look_up(tensor)


def _meaning_of_integers(tensor: Any, look_up: Callable[[Any], Meaning]) -> Meaning:
    inputs = keras_private.inputs_behind(tensor)
    if not inputs:
        return GIVEN
    maker = keras_private.maker_of(tensor)
    number = keras_private.output_number_of(tensor)
    if hasattr(maker, "meaning_of_output"):
        declared: Meaning = maker.meaning_of_output(number, inputs, keras_private.outputs_beside(tensor))
        return look_up(declared.tensor) if declared.kind == "same" else declared
    if isinstance(maker, keras.Model) and getattr(maker, "outputs", None):
        inner = look_up(maker.outputs[number])
        if inner.kind == "indices":
            # The tensors inside a nested model are out of reach, so only indices into themselves are kept.
            return indices_into(tensor) if inner.tensor is maker.outputs[number] else FROM_INDICES
        if inner.kind in ("row splits", "count", "from indices"):
            return inner

    meanings = [look_up(source) for source in inputs]
    first = meanings[0]
    are_alike = all(meaning.kind == first.kind and meaning.tensor is first.tensor for meaning in meanings)
    if are_alike and _only_moves_values(maker):
        return first
    if any(meaning.kind in ("indices", "from indices") for meaning in meanings):
        return FROM_INDICES
    return UNKNOWN


def _meaning_of_other_values(tensor: Any, look_up: Callable[[Any], Meaning]) -> Meaning:
    """Return PLAIN for floats and booleans, unless they are indices or row splits cast to floats."""
    if tensor.dtype == "bool" or not _only_moves_values(keras_private.maker_of(tensor)):
        return PLAIN
    for source in keras_private.inputs_behind(tensor):
        batch_bound_kinds = ("indices", "row splits") if _holds_integers(source) else ("from indices",)
        if look_up(source).kind in batch_bound_kinds:
            return FROM_INDICES
    return PLAIN


def _holds_integers(tensor: Any) -> bool:
    return bool(keras.backend.is_int_dtype(tensor.dtype))


_CLASSES_THAT_MOVE_VALUES = (
    *("Identity", "Cast", "GetItem", "Slice", "Split", "Concatenate"),
    *("Reshape", "Flatten", "Squeeze", "ExpandDims"),
)


def _only_moves_values(maker: Any) -> bool:
    """Return whether it is a stock layer or operation whose output holds only values of its inputs."""
    return type(maker).__module__.startswith("keras.") and type(maker).__name__ in _CLASSES_THAT_MOVE_VALUES


class _Batch(NamedTuple):
    outputs: dict[str, Array]
    # The row splits among its inputs.
    splits: Sequence[Array]
    # The number of rows of each tensor that an output holds indices into, by the id of the symbolic tensor.
    rows: dict[int, int]


class JoinedRun:
    """One run of a model over several batches. Call `add` on each batch in turn, and then `joined`."""

    def __init__(self, model: Any, run: Callable[[Any], Any]) -> None:
        """`run` gives the model's outputs for one batch of inputs."""
        self._model = model
        self._run = run
        self._backend = backend_of(model)
        self._batches: list[_Batch] = []
        # The outputs of the latest batch, which show how the model nests them.
        self._outputs: Any = None
        # The names of the outputs that `_test_unexplained` has passed.
        self._tested: set[str] = set()

    def add(self, inputs: Any, splits: Sequence[Array]) -> Any:
        """Run one batch, and return its outputs. `splits` are the row splits among its inputs."""
        self._outputs = self._run(inputs)
        arrays = named_arrays(self._model, self._outputs)
        batch = _Batch(arrays, splits, self._count_indexed_rows(inputs, arrays))
        # Whatever the first batch counts, it counts from the right start.
        if self._batches:
            self._test_unexplained(inputs, batch)
        self._batches.append(batch)
        return self._outputs

    def joined(self) -> Any:
        """Return the outputs of all batches as arrays, nested as the model returns them."""
        if not self._batches:
            raise MismatchError(f"There is no batch to run {self._model.name!r} on.")
        if len(self._batches) == 1:
            return self._nested(self._batches[0].outputs)
        names = self._batches[0].outputs.keys()
        if any(batch.outputs.keys() != names for batch in self._batches):
            raise MismatchError("The batches differ in their outputs. Give each of them the same inputs.")

        meanings = self._meanings()
        joined = {}
        for name in names:
            meaning = meanings.get(name, UNKNOWN)
            if all(_are_row_splits(batch.outputs[name], meaning, batch) for batch in self._batches):
                joined[name] = _joined_row_splits([batch.outputs[name] for batch in self._batches])
            else:
                joined[name] = _joined_values(name, meaning, self._batches)
        return self._nested(joined)

    def _test_unexplained(self, inputs: Any, batch: _Batch) -> None:
        """Raise a MismatchError if an output that would be concatenated depends on where its event lies.

        This takes one more run, of twice the batch, and only if such an output holds whole numbers.
        """
        meanings = self._meanings()
        doubtful = []
        for name, output in batch.outputs.items():
            meaning = meanings.get(name, UNKNOWN)
            is_unexplained = meaning.kind in ("unknown", "plain") and name not in self._tested
            if is_unexplained and _could_be_indices(output) and not _are_row_splits(output, meaning, batch):
                doubtful.append(name)
        if not doubtful:
            return
        arrays = [_as_array(self._model, tensor) for tensor in self._backend.flatten(inputs)]
        doubled = self._backend.pack(inputs, [_doubled(array, batch.splits) for array in arrays])
        outputs = named_arrays(self._model, self._run(self._backend.as_tensors(doubled)))
        for name in doubtful:
            half = len(batch.outputs[name])
            if not np.array_equal(outputs[name][:half], outputs[name][half:]):
                raise MismatchError(
                    f"The batches of the output {name!r} cannot be joined, because its values depend on "
                    f"where an event lies in its batch, as indices of hits do. {_ADVICE}"
                )
        self._tested.update(doubtful)

    def _nested(self, arrays: dict[str, Array]) -> Any:
        """Undo `named_arrays`: return the arrays in the structure of the model's outputs."""
        numbered = self._backend.pack(self._outputs, list(range(len(arrays))))
        positions = _by_name(self._model, numbered)
        in_flat_order = sorted(arrays, key=lambda name: positions[name])
        return self._backend.pack(self._outputs, [arrays[name] for name in in_flat_order])

    def _symbolic_outputs(self) -> dict[str, Any]:
        """Return the symbolic tensor of each output by name, or nothing if the model has no graph."""
        if not (isinstance(self._model, keras.Model) and getattr(self._model, "outputs", None)):
            return {}
        symbolic = keras_private.nested_outputs_of(self._model)
        if isinstance(symbolic, Mapping) and isinstance(self._outputs, Mapping):
            # One of HGCalML's models leaves out the outputs whose inputs are missing.
            symbolic = {key: symbolic[key] for key in self._outputs if key in symbolic}
        if len(self._backend.flatten(symbolic)) != len(self._backend.flatten(self._outputs)):
            return {}
        return _by_name(self._model, symbolic)

    def _meanings(self) -> dict[str, Meaning]:
        return {name: meaning_of(tensor) for name, tensor in self._symbolic_outputs().items()}

    def _count_indexed_rows(self, inputs: Any, outputs: dict[str, Array]) -> dict[int, int]:
        """Return `_Batch.rows`. An indexed tensor that the model does not return has to be computed again."""
        rows = {}
        for name, tensor in self._symbolic_outputs().items():
            if outputs[name].ndim:
                rows[id(tensor)] = len(outputs[name])
        inner_tensors = {}
        for meaning in self._meanings().values():
            if meaning.kind == "indices" and id(meaning.tensor) not in rows:
                inner_tensors[id(meaning.tensor)] = meaning.tensor
        if inner_tensors:
            values = self._compute(list(inner_tensors.values()), inputs)
            rows.update(zip(inner_tensors, map(len, values), strict=True))
        return rows

    def _compute(self, tensors: list[Any], inputs: Any) -> list[Any]:
        """Return the values of symbolic tensors inside the model."""
        if hasattr(self._model, "_values_inside"):
            # HGCalML's models have their own way, since they can run with some inputs missing.
            return list(self._model._values_inside(tensors, inputs))
        # The outputs come along, because Keras refuses an input that leads nowhere.
        extended = keras.Model(keras_private.nested_inputs_of(self._model), [*tensors, *self._model.outputs])
        return list(extended(inputs, training=False)[: len(tensors)])


def named_arrays(model: Any, outputs: Any) -> dict[str, Array]:
    """Return a model's outputs as arrays: by their keys, or else as "output", or "output_0" and so on."""
    return {name: _as_array(model, tensor) for name, tensor in _by_name(model, outputs).items()}


def _as_array(model: Any, tensor: Any) -> Array:
    return np.asarray(tensor) if is_on_tensorflow(model) else value_of(tensor)


def _by_name(model: Any, outputs: Any) -> dict[str, Any]:
    flatten = backend_of(model).flatten
    flat = flatten(outputs)
    if isinstance(outputs, Mapping) and len(outputs) == len(flat):
        return {key: flatten(value)[0] for key, value in outputs.items()}
    if len(flat) == 1:
        return {"output": flat[0]}
    return {f"output_{number}": tensor for number, tensor in enumerate(flat)}


def _are_row_splits(output: Array, meaning: Meaning, batch: _Batch) -> bool:
    """Return whether one batch's output is row splits. Where the graph leaves it open, the values decide."""
    if meaning.kind == "given":
        return any(np.array_equal(output.reshape(-1), splits) for splits in batch.splits)
    if meaning.kind not in ("row splits", "unknown", "from indices") or not _could_be_row_splits(output):
        return False
    if not batch.splits:
        return meaning.kind == "row splits"
    return len(output) == len(batch.splits[0])


def _could_be_indices(output: Array) -> bool:
    """Return whether it holds only whole numbers, of any dtype, and not all of them could be padding."""
    if output.dtype.kind not in "iuf" or output.ndim == 0:
        return False
    return bool(np.any(output >= 0) and np.array_equal(output, np.round(output)))


def _doubled(array: Array, splits: Sequence[Array]) -> Array:
    """Return an input of a batch as it would be if the batch's events were followed by a copy of them."""
    if array.ndim == 0:
        return array
    is_splits = _could_be_row_splits(array) and any(np.array_equal(array.ravel(), each) for each in splits)
    return _joined_row_splits([array, array]) if is_splits else np.concatenate([array, array])


def _joined_row_splits(pieces: list[Array]) -> Array:
    zero = pieces[0][:1]
    sizes = np.concatenate([zero, *(np.diff(piece, axis=0) for piece in pieces)])
    return sizes.cumsum(axis=0, dtype=sizes.dtype)


def _joined_values(name: str, meaning: Meaning, batches: list[_Batch]) -> Array:
    """Join an output that is not row splits, or raise a MismatchError if there is no right way to."""
    pieces = [batch.outputs[name] for batch in batches]
    if meaning.kind == "count":
        return np.asarray(np.sum(pieces, axis=0, dtype=pieces[0].dtype))
    if meaning.kind in ("from indices", "row splits"):
        raise MismatchError(
            f"The batches of the output {name!r} cannot be joined, because it is computed from indices or "
            f"row splits that count from the start of their batch. {_ADVICE}"
        )
    if pieces[0].ndim == 0 or len({piece.shape[1:] for piece in pieces}) > 1:
        shapes = abridge(list(dict.fromkeys(str(piece.shape) for piece in pieces)))
        raise MismatchError(
            f"The batches of the output {name!r} cannot be joined: they have the shapes {shapes}. {_ADVICE}"
        )
    if meaning.kind == "indices":
        return _joined_indices(pieces, [batch.rows[id(meaning.tensor)] for batch in batches])
    return np.concatenate(pieces)


def _joined_indices(pieces: list[Array], row_counts: list[int]) -> Array:
    """Shift the indices of each batch by the rows of the batches before it. Padding stays as it is."""
    shifted = []
    start = 0
    for piece, row_count in zip(pieces, row_counts, strict=True):
        indices = piece.astype(np.int64)
        # A cast to an unsigned type has turned the padding of -1 into that type's largest number.
        is_padding = (indices < 0) | (indices >= row_count)
        shifted.append(np.where(is_padding, indices, indices + start))
        start += row_count
    still_fit = start <= np.iinfo(pieces[0].dtype).max
    return np.concatenate(shifted).astype(pieces[0].dtype if still_fit else np.int64)
