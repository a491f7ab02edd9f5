"""How a probe is stored: the inputs and outputs of each layer for one batch, which `verify` replays.

A probe is a set of hidden variables in its checkpoint. Each tensor is an array named by a number. A JSON
index lists the calls of the layers, and refers to the arrays by those numbers. It encodes a value as:

    null, true, 1.5, "text"                               itself
    {"list": [...]}, {"tuple": [...]}, {"dict": {...}}    a container of encoded values
    {"array": 3}, {"array": 3, "mask": ...}               a tensor, perhaps with its encoded Keras mask
    {"ragged": [values, row_splits]}                      a ragged tensor, as two encoded tensors

This module needs no framework, since a program without Keras may store activations of its own.
keras/probe.py records and replays the probe of a Keras model.
"""

import contextlib
import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

from weightsvc._base.errors import FormatError, NotFoundError
from weightsvc._base.libraries import is_instance
from weightsvc._base.names import PROBE_SCOPE
from weightsvc._checkpoint.checkpoint import Checkpoint, label_of
from weightsvc._checkpoint.dtypes import Array
from weightsvc._frameworks.values import value_of

_FORMAT = 1
_INDEX = f"{PROBE_SCOPE}/index"

# Returns the Keras mask that a tensor carries, or None.
MaskOf = Callable[[Any], Any]


class Call(NamedTuple):
    """One call of a layer. All fields but `layer` are encoded, and their names are stored in the index."""

    # The layer's scope. That of the whole model is "".
    layer: str
    arguments: Any
    keywords: Any
    outputs: Any
    # The neighbours that each select_knn within the call found.
    searches: list[Any]
    # The layer's seeds and recurrent states as the call began.
    state: Any = None


class UnstorableError(Exception):
    """A value is of a type that a probe cannot hold. The message is the name of that type."""


class Encoder:
    """Encodes values for the index, and collects the arrays that they refer to."""

    def __init__(self, mask_of: MaskOf) -> None:
        self._mask_of = mask_of
        self._arrays: list[Array] = []
        # The number of each tensor by its id. The tensor is kept too, so that its id is not used again.
        self._numbers: dict[int, tuple[int, Any]] = {}

    def encode(self, value: Any) -> Any:
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, list):
            return {"list": [self.encode(item) for item in value]}
        if isinstance(value, tuple):
            return {"tuple": [self.encode(item) for item in value]}
        if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
            return {"dict": {key: self.encode(item) for key, item in value.items()}}
        if is_instance(value, "tensorflow", "RaggedTensor"):
            return {"ragged": [self.encode(value.values), self.encode(value.row_splits)]}
        if not hasattr(value, "__array__") or is_instance(value, "jax.core", "Tracer"):
            raise UnstorableError(type(value).__name__)
        encoded: dict[str, Any] = {"array": self._number_of(value)}
        mask = self._mask_of(value)
        if mask is not None:
            encoded["mask"] = self.encode(mask)
        return encoded

    def _number_of(self, tensor: Any) -> int:
        """Return the number of a tensor's array. One layer's output and the next one's input share it."""
        # A later layer may write into a tensor of PyTorch's, so that is copied each time it is met.
        if id(tensor) not in self._numbers or is_instance(tensor, "torch", "Tensor"):
            self._numbers[id(tensor)] = (len(self._arrays), tensor)
            self._arrays.append(value_of(tensor))
        number, _ = self._numbers[id(tensor)]
        return number

    def hidden_values(self, calls: list[Call], layers: list[str]) -> dict[str, Any]:
        """Return the probe's hidden variables by name. `layers` are the scopes of all the model's layers."""
        index = {"format": _FORMAT, "layers": layers, "calls": [call._asdict() for call in calls]}
        arrays = {f"{PROBE_SCOPE}/{number}": array for number, array in enumerate(self._arrays)}
        return {_INDEX: json.dumps(index), **arrays}


@contextlib.contextmanager
def encoding(mask_of: MaskOf) -> Iterator[Encoder]:
    """Yield a new Encoder, and report a value that it cannot encode as a FormatError."""
    try:
        yield Encoder(mask_of)
    except UnstorableError as error:
        raise FormatError(f"A probe holds arrays, and lists and mappings of them, but no {error}.") from None


def encode_activations(probe: Any, mask_of: MaskOf) -> dict[str, Any] | None:
    """Return the hidden variables for activations that the user has recorded, by layer name.

    Each value is `(inputs, outputs)` or a mapping with those two keys. Return None for any other `probe`.
    """
    if not (isinstance(probe, Mapping) and probe):
        return None
    pairs = {}
    for layer, value in probe.items():
        if isinstance(value, Mapping) and set(value) == {"inputs", "outputs"}:
            pairs[layer] = (value["inputs"], value["outputs"])
        elif isinstance(value, tuple) and len(value) == 2:
            pairs[layer] = value
        else:
            return None

    calls = []
    with encoding(mask_of) as encoder:
        for layer, (inputs, outputs) in pairs.items():
            if not isinstance(layer, str):
                raise FormatError(f"The keys of `probe` are the names of layers, not {layer!r:.80}.")
            arguments, keywords = encoder.encode((inputs,)), encoder.encode({})
            calls.append(Call(layer.strip("/"), arguments, keywords, encoder.encode(outputs), searches=[]))
        return encoder.hidden_values(calls, layers=[])


def read_probe(checkpoint: Checkpoint) -> tuple[list[Call], list[str]]:
    """Return the calls in the order in which they ended, and the scopes of all the model's layers."""
    if _INDEX not in checkpoint:
        raise NotFoundError(
            f"{label_of(checkpoint)} has no probe. Store one with save(model, target, probe=batch)."
        )
    index = json.loads(checkpoint[_INDEX][...].item())
    if index["format"] != _FORMAT:
        raise FormatError(
            f"The probe of {label_of(checkpoint)} has format {index['format']!r}. Upgrade weightsvc."
        )
    return [Call(**fields) for fields in index["calls"]], index["layers"]


class TensorMaker(Protocol):
    """What `decode` needs of a framework. Each of Keras's back ends is one."""

    def to_tensor(self, array: Array) -> Any: ...

    def ragged(self, values: Any, row_splits: Any) -> Any: ...

    def set_mask(self, tensor: Any, mask: Any) -> None: ...


def decode(encoded: Any, checkpoint: Checkpoint, maker: TensorMaker) -> Any:
    """Return the value that `Encoder.encode` was given, with its arrays read from the checkpoint."""
    match encoded:
        case {"list": items}:
            return [decode(item, checkpoint, maker) for item in items]
        case {"tuple": items}:
            return tuple(decode(item, checkpoint, maker) for item in items)
        case {"dict": items}:
            return {key: decode(item, checkpoint, maker) for key, item in items.items()}
        case {"ragged": [values, row_splits]}:
            return maker.ragged(decode(values, checkpoint, maker), decode(row_splits, checkpoint, maker))
        case {"array": number}:
            tensor = maker.to_tensor(checkpoint[f"{PROBE_SCOPE}/{number}"][...])
            if "mask" in encoded:
                maker.set_mask(tensor, decode(encoded["mask"], checkpoint, maker))
            return tensor
    return encoded
