"""PyTorch's recurrent and attention layers, whose tensors do not pair with Keras's one by one."""

from collections.abc import Callable, Mapping
from typing import Any

from weightsvc._checkpoint.boxes import Shape
from weightsvc._checkpoint.checkpoint import Variable
from weightsvc._checkpoint.expressions import Blocks, Expression, Rearrange, Reduce, Stack, Stored
from weightsvc._restore.model import derives_from

# Finds a tensor by its name within the module.
Find = Callable[[str], Variable | None]

CELLS = ("LSTMCell", "GRUCell", "SimpleRNNCell")
ATTENTIONS = ("MultiHeadAttention", "GroupedQueryAttention")
_OF_CELL = {"kernel": ["weight_ih"], "recurrent_kernel": ["weight_hh"], "bias": ["bias_ih", "bias_hh"]}
_PROJECTIONS = ("query", "key", "value")
_OUTPUTS = ("attention_output", "out_proj", "o_proj")


def of_cell(cell: Any, leaf: str, find: Find, suffix: str) -> Expression | None:
    """`suffix` is that of the layer and direction, such as "_l0_reverse"."""
    found = [find(name + suffix) for name in _OF_CELL.get(leaf, ["?"])]
    tensors: list[Expression] = [Stored(variable) for variable in found if variable]
    if len(tensors) < len(found):
        return None
    is_gru = derives_from(cell, "GRUCell")
    if is_gru:
        # PyTorch has the reset gate first, and Keras the update gate.
        tensors = [Blocks(tensor, (1, 0, 2), 3, 0) for tensor in tensors]
    if leaf != "bias":
        return Rearrange(tensors[0], "o i -> i o")
    return Stack(tuple(tensors)) if is_gru else Reduce(Stack(tuple(tensors)), "n g -> g", by="sum")


def recurrent_module(scope: str, layers: Mapping[str, Any]) -> tuple[str, list[str]]:
    """For a cell's scope, return the scope that stands for PyTorch's module, and the suffixes to try."""
    depth, direction = 0, ""
    while (around := layers.get(parent := scope.rpartition("/")[0])) is not None and scope:
        if derives_from(around, "StackedRNNCells"):
            depth = next(place for place, cell in enumerate(around.cells) if cell is layers[scope])
        elif derives_from(around, "Bidirectional"):
            direction = "_reverse" if around.backward_layer is layers[scope] else ""
        elif not derives_from(around, "RNN"):
            break
        scope = parent
    return scope, [f"_l{depth}{direction}", *([] if depth or direction else [""])]


def of_attention(role: str, leaf: str, shape: Shape, find: Find) -> Expression | None:
    """Its projections lie in one tensor, in three, or in modules of their own."""
    kind = "weight" if leaf == "kernel" else leaf
    if role not in _PROJECTIONS:
        found = next(filter(None, (find(f"{name}/{kind}") for name in _OUTPUTS)), None)
        return split_into_heads(Stored(found), role, shape) if found else None
    if found := find(f"{role}/{kind}") or find(f"{role[0]}_proj/{kind}") or find(f"{role[0]}_proj_{kind}"):
        return split_into_heads(Stored(found), role, shape)
    if (fused := find(f"in_proj_{kind}")) is None:
        return None
    return split_into_heads(Blocks(Stored(fused), (_PROJECTIONS.index(role),), 3, 0), role, shape)


def split_into_heads(tensor: Expression, role: str, shape: Shape) -> Expression:
    if len(tensor.shape) == len(shape):
        return tensor
    if role not in _PROJECTIONS:
        return Rearrange(tensor, "o (h d) -> h d o", (("h", shape[0]),))
    return Rearrange(tensor, "(h d) i -> i h d" if len(shape) == 3 else "(h d) -> h d", (("h", shape[-2]),))
