"""The layouts of older Keras layers. Those of Theano and CuDNN are converted, and others named in errors."""

import json
import re
from collections.abc import Sequence

from weightsvc._base.names import KERAS_LAYOUT, join
from weightsvc._checkpoint.checkpoint import Checkpoint, Variable, checkpoint_of, whole_of
from weightsvc._checkpoint.expressions import Blocks, Expression, Rearrange, Reduce, Stored
from weightsvc._frameworks.keras.kinds import derives_from, is_convolution
from weightsvc._restore.layouts import Converted, LayoutRule
from weightsvc._restore.matching import Match, Wanted, is_named
from weightsvc._restore.model import LiveVariable
from weightsvc._restore.resize import ResizeRule
from weightsvc._restore.scopes import ScopeRule

_GATES = {"LSTMCell": 4, "GRUCell": 3}
_PYTORCH_RNN_WEIGHT = re.compile(r"weight_(ih|hh)(_l\d+)?")
_KERAS1_RNN_WEIGHT = re.compile(r".+_U(_[icfozrh])?")
_KERAS1_KERNEL = re.compile(r"(_W|/param_0)\Z")
# The doubt about a variable that `may_be_mirrored`, and how to settle it for a whole file.
MAYBE_MIRRORED = (
    "a kernel of Keras 1, whose file does not say whether Theano mirrored it; say so in the file, with "
    "h5py.File(path, 'a').attrs['backend'] = 'theano' or 'tensorflow'"
)
# The pattern that takes a kernel as it is stored, even if the file says that it is mirrored.
AS_IT_IS = "... -> ..."
# The end of a weight's name: its last segment, and before that the scope of a recurrent cell, if any.
_CELL_AND_LEAF = re.compile(r"(/\w*cell(_\d+)?)?/[^/]*\Z")


def is_from_theano(checkpoint: Checkpoint) -> bool:
    """Tell whether Keras wrote the file on Theano, whose convolutions have mirrored kernels."""
    return _backend_of(checkpoint) == "theano"


def _backend_of(checkpoint: Checkpoint) -> str | None:
    layout = whole_of(checkpoint).get(KERAS_LAYOUT)
    return None if layout is None else json.loads(layout[...].item()).get("backend")


def may_be_mirrored(stored: Variable) -> bool:
    """Tell whether it is a convolution's kernel from Keras 1, in a file that does not show its back end.

    Only TensorFlow's names end in ":0", and mirroring does not change a window of one position.
    """
    has_window = any(size > 1 for size in stored.shape[:-2])
    is_from_keras_1 = bool(_KERAS1_KERNEL.search(stored.key))
    return has_window and is_from_keras_1 and _backend_of(checkpoint_of(stored)) is None


def doubts_about_mirroring(
    matches: Sequence[Match], scope: ScopeRule, resize: ResizeRule, layouts: LayoutRule
) -> dict[LiveVariable, str]:
    """Doubt the kernels that Theano may have mirrored, unless an argument names them."""
    doubts = {}
    for match in matches:
        if not (may_be_mirrored(match.stored) and is_convolution(match.wanted.owner)):
            continue
        if not (is_named(match, scope, resize) or layouts.pattern_for(match.wanted.name)):
            as_it_is = {match.wanted.name: AS_IT_IS}
            doubts[match.target] = f"{MAYBE_MIRRORED}, or take it as it is with layouts={as_it_is}"
    return doubts


def mirrored(kernel: Expression) -> Expression:
    """Reverse a convolution's kernel along all its axes but the last two, which are the channels."""
    for axis, size in enumerate(kernel.shape[:-2]):
        if size > 1:
            kernel = Blocks(kernel, tuple(reversed(range(size))), size, axis)
    return kernel


def from_cudnn(wanted: Wanted, stored: Variable) -> Converted | None:
    """Convert a weight of an LSTM or a GRU if a CuDNN layer saved it, and otherwise return None.

    CuDNN keeps two biases for each gate, which is how its layers are recognised. It also keeps each gate's
    kernels in the other order of memory.
    """
    cell = wanted.owner
    gates = next((count for kind, count in _GATES.items() if derives_from(cell, kind)), None)
    if gates is None:
        return None
    width = gates * cell.units
    bias = wanted.address.checkpoint.get(join(stored.name.rpartition("/")[0], "bias"))
    if bias is None or bias.shape != (2 * width,) or stored.shape[-1:] not in ((width,), (2 * width,)):
        return None

    value = Stored(stored)
    leaf = wanted.name.rpartition("/")[2]
    if leaf == "kernel":
        by_gate = Rearrange(value, "i (gate u) -> gate (i u)", (("gate", gates),))
        return Converted(Rearrange(by_gate, "gate (u i) -> i (gate u)", (("u", cell.units),)), "from CuDNN")
    if leaf == "recurrent_kernel":
        return Converted(Rearrange(value, "a (gate b) -> b (gate a)", (("gate", gates),)), "from CuDNN")
    if derives_from(cell, "LSTMCell"):
        return Converted(Reduce(value, "(two w) -> w", (("two", 2),), by="sum"), "from CuDNN")
    both = Rearrange(value, "(two w) -> two w", (("two", 2),))
    return Converted(both, "from CuDNN, whose GRU has reset_after=True")


def describe_foreign_layout(faulty: Wanted) -> str | None:
    """Say whose layout the source has for a variable that is missing or does not fit, if that is known."""
    layer = _CELL_AND_LEAF.sub("", faulty.address.name)
    leaves = {name.rpartition("/")[2] for name in faulty.address.checkpoint if name.startswith(f"{layer}/")}
    if derives_from(faulty.owner, *_GATES, "SimpleRNNCell"):
        if any(map(_PYTORCH_RNN_WEIGHT.fullmatch, leaves)):
            return (
                "The source has a recurrent layer of PyTorch, with two biases and, in a GRU, another order "
                "of gates. layouts='torch' converts its first layer, and a Recipe any."
            )
        if any(map(_KERAS1_RNN_WEIGHT.fullmatch, leaves)):
            return (
                "The source has a recurrent layer of Keras 1, with a matrix for each gate. tf-keras's "
                "load_weights converts that."
            )
        if {"kernel", "weights"} & leaves and "recurrent_kernel" not in leaves:
            return (
                "The source has a cell of TensorFlow 1, whose kernel is fused with the recurrent one. Its "
                "gates have another order, and its forget_bias is not stored, so weightsvc does not convert "
                "it."
            )
    if is_convolution(faulty.owner) and any(leaf.endswith("_W") for leaf in leaves):
        return (
            "The source has a convolution of Keras 1. With dim_ordering='th' its kernel needs the layout "
            "'o i h w -> h w i o', and if Theano trained it, the file's attribute `backend` must say so."
        )
    return None
