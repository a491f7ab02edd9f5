"""Layouts of older Keras layers and of other libraries: converted where that is exact, or else named."""

import json
import re
from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np

from weightsvc._base.names import KERAS_LAYOUT, join
from weightsvc._checkpoint.boxes import Shape
from weightsvc._checkpoint.checkpoint import Checkpoint, Variable, whole_of
from weightsvc._checkpoint.dtypes import Array
from weightsvc._restore.model import LiveVariable, derives_from

_GATES = {"LSTMCell": 4, "GRUCell": 3}
_PYTORCH_RNN = re.compile(r"weight_(ih|hh)(_l\d+)?")
_KERAS1_RNN = re.compile(r".+_U(_[icfozrh])?")


class Conversion(NamedTuple):
    title: str
    convert: Callable[[Array], Array]
    # The shape of the result, if it is another.
    shape: Shape | None = None

    def __str__(self) -> str:
        return self.title

    def shape_from(self, shape: Shape) -> Shape:
        return self.shape or shape

    def apply(self, array: Array) -> Array:
        return self.convert(array)


MIRRORED = Conversion("mirrored, from Theano", lambda kernel: np.flip(kernel, tuple(range(kernel.ndim - 2))))


def is_from_theano(checkpoint: Checkpoint) -> bool:
    layout = whole_of(checkpoint).get(KERAS_LAYOUT)
    return layout is not None and json.loads(layout[...].item()).get("backend") == "theano"


def is_convolution(layer: object) -> bool:
    return any("Conv" in kind.__name__ for kind in type(layer).__mro__)


def from_cudnn(cell: object, leaf: str, stored: Variable, checkpoint: Checkpoint) -> Conversion | None:
    """CuDNN keeps two biases for each gate, and each gate's kernels in the other memory order."""
    gates = next((count for kind, count in _GATES.items() if derives_from(cell, kind)), None)
    if gates is None:
        return None
    width = gates * cell.units  # type: ignore[attr-defined]
    bias = checkpoint.get(join(stored.name.rpartition("/")[0], "bias"))
    if bias is None or bias.shape != (2 * width,) or stored.shape[-1:] not in ((width,), (2 * width,)):
        return None

    def by_gate(convert: Callable[[Array], Array]) -> Conversion:
        return Conversion(
            "from CuDNN", lambda kernel: np.hstack(list(map(convert, np.hsplit(kernel, gates))))
        )

    if leaf == "kernel":
        return by_gate(lambda gate: gate.T.reshape(gate.shape, order="F"))
    if leaf == "recurrent_kernel":
        return by_gate(np.transpose)
    if derives_from(cell, "LSTMCell"):
        return Conversion("from CuDNN", lambda both: both[:width] + both[width:], (width,))
    return Conversion(
        "from CuDNN, whose GRU has reset_after=True", lambda both: both.reshape(2, -1), (2, width)
    )


def foreign_layout(target: LiveVariable, nearby: Collection[str]) -> str | None:
    """Name the layout of the variables that lie, by their leaves, where a layer's were expected."""
    layer = target.owners.get(target.name)
    if derives_from(layer, *_GATES, "SimpleRNNCell"):
        if any(map(_PYTORCH_RNN.fullmatch, nearby)):
            return (
                "The source has a recurrent layer of PyTorch, with two biases and, in a GRU, another order "
                "of gates. layouts='torch' converts its first layer, and a Recipe any."
            )
        if any(map(_KERAS1_RNN.fullmatch, nearby)):
            return (
                "The source has a recurrent layer of Keras 1, with a matrix for each gate. tf-keras's "
                "load_weights converts that."
            )
        if {"kernel", "weights"} & set(nearby) and "recurrent_kernel" not in nearby:
            return (
                "The source has a cell of TensorFlow 1, whose kernel is fused with the recurrent one. Its "
                "gates have another order, and its forget_bias is not stored, so weightsvc does not convert "
                "it."
            )
    if is_convolution(layer) and any(leaf.endswith("_W") for leaf in nearby):
        return (
            "The source has a convolution of Keras 1. With dim_ordering='th' its kernel needs the layout "
            "'o i h w -> h w i o', and if Theano trained it, it is mirrored too."
        )
    return None
