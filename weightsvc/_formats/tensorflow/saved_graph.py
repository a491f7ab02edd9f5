"""Reading what the graph of a SavedModel needs from its folder, and the constants that it holds itself."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError

from weightsvc._base.errors import CorruptionError
from weightsvc._base.names import join
from weightsvc._checkpoint.checkpoint import Checkpoint, label_of
from weightsvc._checkpoint.dtypes import DTYPES, STRING, VARIANT, Array
from weightsvc._formats.headers import decode, parsing
from weightsvc._formats.tensorflow import messages
from weightsvc._formats.tensorflow.dtypes import DTYPES_BY_NUMBER
from weightsvc._formats.tensorflow.frozen import SAVED_MODEL, VARIABLE_OPS, decode_list
from weightsvc._formats.tensorflow.index import shape_of_message
from weightsvc._formats.tensorflow.newer_weights import lines_of
from weightsvc._formats.tensorflow.object_graph import VALUE, TrackedObject

# In the name of a function, this marks the one by which tf-keras adapts a preprocessing layer.
ADAPTING = "adapt_step"
# An object that saves its tensors under no further name lists them under this one.
_UNNAMED = ".TENSORS"


class Declared(NamedTuple):
    """What a graph says about a variable. A size that it leaves open is negative."""

    dtype: str
    shape: tuple[int, ...]
    has_rank: bool

    def fits(self, dtype: str, shape: Sequence[int]) -> bool:
        has_shape = len(shape) == len(self.shape) and all(
            ours in (-1, theirs) for ours, theirs in zip(self.shape, shape, strict=True)
        )
        return dtype == self.dtype and (has_shape or not self.has_rank)


class SavedGraph:
    """The first graph in the saved_model.pb that is among a checkpoint's files."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._files = checkpoint.files
        self._label = label = f"{SAVED_MODEL} of {label_of(checkpoint)}"
        try:
            meta_graphs = messages.WholeSavedModel.FromString(self._files[SAVED_MODEL]).meta_graphs
        except DecodeError:
            meta_graphs = []
        if not meta_graphs:
            raise CorruptionError(f"{label} holds no graph. Save it again from the SavedModel's own file.")
        self._meta_graph = meta_graphs[0]
        graph = self._meta_graph.graph
        self._ops = {decode(op.name): op for op in graph.ops}
        for function in graph.library.functions:
            self._ops |= {join(decode(function.signature.name), decode(op.name)): op for op in function.ops}

    @property
    def assets(self) -> list[str]:
        """The paths of the files that the graph reads."""
        return [f"assets/{decode(asset.filename)}" for asset in self._meta_graph.assets]

    @functools.cached_property
    def restored_keys(self) -> set[str]:
        """The keys that the graph reads from its checkpoint, as TensorFlow Serving makes it do."""
        keys: set[str] = set()
        for name, op in self._ops.items():
            if op.op == b"RestoreV2" and len(op.inputs) > 1:
                function = name.removesuffix(decode(op.name))
                listed = self.constant(function + decode(op.inputs[1]).partition(":")[0])
                if listed is not None and listed.dtype == object:
                    keys.update(map(decode, listed.flat))
        return keys

    @functools.cached_property
    def objects(self) -> list[TrackedObject]:
        """The graph of objects, which only TensorFlow 2 writes."""
        nodes = self._meta_graph.objects.nodes
        objects = []
        for node in nodes:
            children = {decode(child.local_name): child.node_id for child in node.children}
            slots = {(slot.variable_id, decode(slot.kind)): slot.node_id for slot in node.slots}
            if not all(0 <= number < len(nodes) for number in (*children.values(), *slots.values())):
                raise CorruptionError(f"The graph of objects in {self._label} is damaged. Save it again.")
            attributes = [decode(saveable.name).removeprefix(_UNNAMED) for saveable in node.saveables]
            if node.HasField("variable"):
                attributes = [VALUE]
            objects.append(TrackedObject(children, attributes, decode(node.variable.name), slots))
        return objects

    @functools.cached_property
    def read_objects(self) -> set[int]:
        """The numbers of the objects that any function uses, but for one that adapts a layer."""
        functions = [each for each in self._meta_graph.objects.functions if ADAPTING not in decode(each.name)]
        return {number for function in functions for number in function.value.node_ids}

    def declared_object(self, number: int) -> Declared:
        """Return the dtype and the shape of a variable among `objects`."""
        variable = self._meta_graph.objects.nodes[number].variable
        return _declared(variable.dtype, variable)

    def declared_ops(self) -> dict[str, Declared]:
        """Return by name the variables of a TensorFlow 1 graph."""
        variables = {}
        for name, op in self._ops.items():
            if decode(op.op) in VARIABLE_OPS:
                attributes = {entry.key: entry.value for entry in op.attrs}
                if b"dtype" in attributes and b"shape" in attributes:
                    variables[name] = _declared(attributes[b"dtype"].dtype, attributes[b"shape"])
        return variables

    def constant(self, name: str) -> Array | None:
        """Return a constant's elements as a flat array, or None if there is none that has an array form."""
        op = self._ops.get(name)
        values = [entry.value.tensor for entry in op.attrs if entry.key == b"value"] if op else []
        if not values:
            return None
        try:
            with parsing(self._label, "SavedModel"):
                return _elements_of(values[0])
        except (DecodeError, ValueError):
            raise CorruptionError(
                f"The constant {name!r} in {self._label} is damaged. Save it again."
            ) from None

    def constants(self) -> Iterator[Array]:
        """Yield the elements of every constant, and then the lines of every asset."""
        for name, op in self._ops.items():
            if op.op == b"Const" and (elements := self.constant(name)) is not None:
                yield elements
        for path in self.assets:
            if path in self._files:
                yield lines_of(self._files[path])


def _declared(dtype_number: int, with_shape: Any) -> Declared:
    dtype = DTYPES_BY_NUMBER.get(dtype_number, VARIANT)
    return Declared(dtype, shape_of_message(with_shape), not with_shape.shape.unknown_rank)


def _elements_of(serialised: bytes) -> Array | None:
    tensor = messages.RawTensor.FromString(serialised)
    dtype, count = DTYPES_BY_NUMBER.get(tensor.dtype, VARIANT), math.prod(shape_of_message(tensor))
    if dtype == VARIANT or (dtype == STRING and tensor.content):
        return None
    if tensor.content:
        return np.frombuffer(tensor.content, DTYPES[dtype])
    listed = decode_list(dtype, count, serialised)
    if listed.size == 1:
        # This takes no memory, however many elements there are.
        return np.broadcast_to(listed, (count,))
    return np.concatenate([listed, np.repeat(listed[-1:], count - listed.size)])
