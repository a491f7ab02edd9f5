"""Running a model on batches of events, and joining the outputs as if it had run on all events at once."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from weightsvc._base.errors import MismatchError
from weightsvc._base.names import abridge
from weightsvc._checkpoint.dtypes import Array
from weightsvc._frameworks.keras import private as keras_private
from weightsvc._frameworks.keras.backends import backend_of, is_on_tensorflow
from weightsvc._frameworks.keras.event_batches import rises_from_zero
from weightsvc._frameworks.keras.integer_outputs import UNKNOWN, Meaning, meaning_of
from weightsvc._frameworks.values import value_of

_WAY_OUT = "Run all events as one batch, or keep the outputs of each batch apart."


def named_arrays(model: Any, outputs: Any) -> dict[str, Array]:
    """One output is called "output"; several go by their keys, or else as "output_0" and so on."""
    to_array = np.asarray if is_on_tensorflow(model) else value_of
    return {name: to_array(tensor) for name, tensor in _by_name(model, outputs).items()}


def _by_name(model: Any, outputs: Any) -> dict[str, Any]:
    flat = backend_of(model).flatten(outputs)
    if isinstance(outputs, Mapping) and len(outputs) == len(flat):
        return {key: backend_of(model).flatten(value)[0] for key, value in outputs.items()}
    if len(flat) == 1:
        return {"output": flat[0]}
    return {f"output_{number}": tensor for number, tensor in enumerate(flat)}


class _Batch(NamedTuple):
    outputs: dict[str, Array]
    # The row splits among its inputs.
    splits: Sequence[Array]
    # How many rows each tensor has that an output holds indices into, by the id of the symbolic tensor.
    rows: dict[int, int]


class JoinedRun:
    """Call `add` on each batch of whole events in turn, and then `joined`."""

    def __init__(self, model: Any, run: Callable[[Any], Any]) -> None:
        """`run` gives the model's outputs for one batch of inputs."""
        self._model, self._run = model, run
        self._batches: list[_Batch] = []
        self._outputs: Any = None
        has_graph = isinstance(model, keras.Model) and getattr(model, "outputs", None)
        self._symbolic = keras_private.nested_outputs_of(model) if has_graph else None

    def add(self, inputs: Any, splits: Sequence[Array]) -> Any:
        """Run one batch, and return its outputs. `splits` are the row splits among its inputs."""
        self._outputs = self._run(inputs)
        arrays, tensors = named_arrays(self._model, self._outputs), self._tensors()
        rows = {id(tensors[name]): len(arrays[name]) for name in tensors if arrays[name].ndim}
        indexed = [meaning.tensor for meaning in self._meanings().values() if meaning.kind == "indices"]
        if hidden := list({id(tensor): tensor for tensor in indexed if id(tensor) not in rows}.values()):
            values = self._values_of(hidden, inputs)
            rows |= {id(tensor): len(value) for tensor, value in zip(hidden, values, strict=True)}
        self._batches.append(_Batch(arrays, splits, rows))
        return self._outputs

    def joined(self) -> Any:
        """Return the outputs of all batches as arrays, nested as the model returns them."""
        if not self._batches:
            raise MismatchError(f"There is no batch to run {self._model.name!r} on.")
        joined = self._batches[0].outputs
        if len(self._batches) > 1:
            meanings, doubtful = self._meanings(), list[str]()
            joined = {name: self._join(name, meanings.get(name, UNKNOWN), doubtful) for name in joined}
            if doubtful:
                warnings.warn(
                    f"If {abridge(doubtful)} holds indices of hits, they count from the start of their "
                    "batch. In a single batch they count through all events.",
                    stacklevel=3,
                )
        backend = backend_of(self._model)
        places = list(range(len(joined)))
        place_of = _by_name(self._model, backend.pack(self._outputs, places))
        return backend.pack(
            self._outputs, [joined[name] for name in sorted(joined, key=place_of.__getitem__)]
        )

    def _tensors(self) -> dict[str, Any]:
        """Return the symbolic tensor of each output. There are none unless the model has a graph for them."""
        symbolic, flatten = self._symbolic, backend_of(self._model).flatten
        if isinstance(symbolic, Mapping) and isinstance(self._outputs, Mapping):
            # One of HGCalML's models leaves out the outputs whose inputs are missing.
            symbolic = {key: symbolic[key] for key in self._outputs if key in symbolic}
        if symbolic is None or len(flatten(symbolic)) != len(flatten(self._outputs)):
            return {}
        return _by_name(self._model, symbolic)

    def _meanings(self) -> dict[str, Meaning]:
        return {name: meaning_of(tensor) for name, tensor in self._tensors().items()}

    def _values_of(self, tensors: list[Any], inputs: Any) -> list[Any]:
        """Compute tensors inside the model, which it does not return."""
        if hasattr(self._model, "_values_inside"):
            return list(self._model._values_inside(tensors, inputs))
        # The outputs come along, because Keras refuses an input that leads nowhere.
        extended = keras.Model(keras_private.nested_inputs_of(self._model), [*tensors, *self._model.outputs])
        return list(extended(inputs, training=False)[: len(tensors)])

    def _join(self, name: str, meaning: Meaning, doubtful: list[str]) -> Array:
        """Join one output. If nothing tells whether it holds indices, add its name to `doubtful`."""
        if any(batch.outputs.keys() != self._batches[0].outputs.keys() for batch in self._batches):
            raise MismatchError("The batches differ in their outputs. Give each of them the same inputs.")
        pieces = [batch.outputs[name] for batch in self._batches]
        if meaning.kind == "count":
            return np.asarray(np.sum(pieces, axis=0, dtype=pieces[0].dtype))
        if all(_are_row_splits(name, meaning, batch) for batch in self._batches):
            sizes = np.concatenate([pieces[0][:1], *(np.diff(piece, axis=0) for piece in pieces)])
            return sizes.cumsum(axis=0, dtype=sizes.dtype)
        if meaning.kind in ("from indices", "row splits"):
            raise MismatchError(
                f"The batches of the output {name!r} cannot be joined, because it is computed from indices "
                f"or row splits that count from the start of their batch. {_WAY_OUT}"
            )
        if pieces[0].ndim == 0 or len({piece.shape[1:] for piece in pieces}) > 1:
            shapes = abridge(list(dict.fromkeys(str(piece.shape) for piece in pieces)))
            raise MismatchError(
                f"The batches of the output {name!r} cannot be joined: they have the shapes {shapes}. "
                f"{_WAY_OUT}"
            )
        if meaning.kind == "indices":
            return _joined_indices(pieces, [batch.rows[id(meaning.tensor)] for batch in self._batches])
        if meaning.kind == "unknown" and pieces[0].dtype.kind in "iu":
            doubtful.append(name)
        return np.concatenate(pieces)


def _are_row_splits(name: str, meaning: Meaning, batch: _Batch) -> bool:
    piece = batch.outputs[name]
    if meaning.kind == "given":
        return any(np.array_equal(piece.reshape(-1), splits) for splits in batch.splits)
    if meaning.kind not in ("row splits", "unknown", "from indices") or not rises_from_zero(piece):
        return False
    if not batch.splits:
        return meaning.kind == "row splits"
    return len(piece) == len(batch.splits[0])


def _joined_indices(pieces: list[Array], rows: list[int]) -> Array:
    """Shift the indices of each batch by the rows of the batches before it. Padding stays as it is."""
    shifted, start = [], 0
    for piece, count in zip(pieces, rows, strict=True):
        wide = piece.astype(np.int64)
        # A cast to an unsigned type has turned the padding of -1 into that type's largest number.
        is_padding = (wide < 0) | (wide >= count)
        shifted.append(np.where(is_padding, wide, wide + start))
        start += count
    fits = start <= np.iinfo(pieces[0].dtype).max
    return np.concatenate(shifted).astype(pieces[0].dtype if fits else np.int64)
