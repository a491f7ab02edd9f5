"""What `layouts="torch"` knows: PyTorch's names and axis orders for the weights of Keras's stock layers.

Most weights have one counterpart in PyTorch, which `by_torch_name` finds and `converted` rearranges. Those of
recurrent and attention layers are cut from tensors or joined of several, which `by_torch_module` does.
None of this is proved, so where a shape would fit in two ways, the match gets a doubt and is refused.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from weightsvc._base.errors import MismatchError
from weightsvc._base.names import join
from weightsvc._checkpoint.boxes import Shape
from weightsvc._checkpoint.checkpoint import Checkpoint, Variable, whole_of
from weightsvc._checkpoint.derived import with_slashes
from weightsvc._checkpoint.expressions import Blocks, Expression, Rearrange, Reduce, Stack, Stored
from weightsvc._frameworks.keras.flattening import Flat, flat_features_in
from weightsvc._frameworks.keras.kinds import derives_from
from weightsvc._restore.layouts import TORCH, Converted, LayoutRule, Pattern
from weightsvc._restore.matching import Answer, Match, Search, Wanted, find_each
from weightsvc._restore.model import LiveModel, LiveVariable
from weightsvc._restore.scopes import Address

# PyTorch's names for the weights of a layer, where they differ from Keras's.
TORCH_LEAVES = {
    **dict.fromkeys(("kernel", "depthwise_kernel", "embeddings", "gamma", "scale", "alpha"), "weight"),
    "beta": "bias",
    "moving_mean": "running_mean",
    "moving_variance": "running_var",
}
# The pattern for a kernel, by the class that its layer derives from. The first that fits applies.
_KERNEL_PATTERNS = {
    "Dense": "o i -> i o",
    **{f"Conv{rank}DTranspose": "i o ... -> ... o i" for rank in (1, 2, 3)},
    **{f"DepthwiseConv{rank}D": "(i m) 1 ... -> ... i m" for rank in (1, 2)},
    **{f"Conv{rank}D": "o i ... -> ... i o" for rank in (1, 2, 3)},
}
# The layers whose weights have other names in PyTorch, but the same order of axes.
_ONLY_RENAMED = (
    "Embedding",
    "PReLU",
    *(f"{kind}Normalization" for kind in ("Batch", "Layer", "Group", "RMS")),
)

CELLS = ("LSTMCell", "GRUCell", "SimpleRNNCell")
_TENSORS_OF_CELL = {
    "kernel": ["weight_ih"],
    "recurrent_kernel": ["weight_hh"],
    "bias": ["bias_ih", "bias_hh"],
}
_ATTENTIONS = ("MultiHeadAttention", "GroupedQueryAttention")
_INPUT_PROJECTIONS = ("query", "key", "value")
_OUTPUT_PROJECTIONS = ("attention_output", "out_proj", "o_proj")
_AS_ATTENTION = "as PyTorch's attention"

# Finds a tensor by its name within one of PyTorch's modules.
FindInModule = Callable[[str], Variable | None]


def by_torch_name(layouts: LayoutRule, search: Search) -> Answer:
    """Match each weight to the stored variable that has PyTorch's name for it."""

    def find(wanted: Wanted) -> Variable | None:
        return search.find(torch_address(wanted)) if layouts.is_from_torch(wanted.name) else None

    return find_each(search, find)


def torch_address(wanted: Wanted) -> Address:
    """Return where PyTorch would have a weight, unless `scope` has given it another name already."""
    leaf = wanted.name.rpartition("/")[2]
    stored_layer, _, stored_leaf = wanted.address.name.rpartition("/")
    if stored_leaf != leaf:
        return wanted.address
    if _kernel_pattern(wanted):
        leaf = "weight"
    elif derives_from(wanted.owner, *_ONLY_RENAMED):
        leaf = TORCH_LEAVES.get(leaf, leaf)
    return wanted.address._replace(name=join(stored_layer, leaf))


def converted(wanted: Wanted, stored: Variable) -> Converted:
    """Return one of PyTorch's tensors in the layout of a Keras weight."""
    value = Stored(stored)
    if derives_from(wanted.owner, "PReLU"):
        return _slopes_of_prelu(value, wanted.variable.shape)
    pattern = _kernel_pattern(wanted)
    if pattern is None:
        return Converted(value)
    if not derives_from(wanted.owner, "Dense"):
        return pattern.applied_to(value)
    window = stored.shape[2:]
    if set(window) == {1}:
        # A convolution of 1 x 1 does what a Dense does.
        pattern = Pattern(f"o i{' 1' * len(window)} -> i o", {})
    return pattern.applied_to(value)


def _kernel_pattern(wanted: Wanted) -> Pattern | None:
    """Return the usual pattern for the kernel of a Dense or a convolution, and None for any other weight."""
    if not wanted.name.endswith("kernel"):
        return None
    for kind, text in _KERNEL_PATTERNS.items():
        if derives_from(wanted.owner, kind):
            is_depthwise = kind.startswith("Depthwise")
            return Pattern(text, {"m": wanted.variable.shape[-1]} if is_depthwise else {})
    return None


def _slopes_of_prelu(slopes: Expression, shape: Shape) -> Converted:
    """Spread PyTorch's one slope, or its slope for each channel, over the shape that Keras's PReLU has."""
    if len(slopes.shape) != 1 or slopes.shape == shape:
        return Converted(slopes)
    [count] = slopes.shape
    if count == 1:
        slopes = Rearrange(slopes, f"1 -> {' '.join('1' * len(shape))}")
        for axis, size in enumerate(shape):
            slopes = Blocks(slopes, (0,) * size, 1, axis)
        return Converted(slopes, "for every element")
    if count == math.prod(shape) and count in (shape[0], shape[-1]):
        axes = " ".join("1" if size == 1 else "c" for size in shape)
        return Pattern(f"c -> {axes}", {}).applied_to(slopes)
    return Converted(slopes)


def doubts_about_flat_features(
    root: Any, model: LiveModel, matches: Sequence[Match], layouts: LayoutRule
) -> dict[LiveVariable, str]:
    """Doubt the weights that follow the order of a flattened feature map, unless they have a pattern."""
    unsettled = [
        match
        for match in matches
        if layouts.is_from_torch(match.wanted.name) and layouts.pattern_for(match.wanted.name) is None
    ]
    flat_by_layer = flat_features_in(root, model) if unsettled else {}
    doubted = []
    advised: dict[str, object] = {}
    for match in unsettled:
        flat = flat_by_layer.get(id(match.wanted.owner))
        # One slope of a PReLU serves every position alike.
        if flat and math.prod(match.stored.shape) > 1 and (pattern := _pattern_for_flat(match.wanted, flat)):
            doubted.append((match, flat))
            if not flat.is_joined:
                advised[match.wanted.name] = pattern, {"c": flat.channels or "CHANNELS"}
    advised["*"] = TORCH

    doubts = {}
    for match, flat in doubted:
        as_it_is = match.value.layout or "... -> ..."
        reordering = f"pass layouts={advised}"
        if flat.is_joined:
            reordering = "reorder the map's part of it yourself, since no pattern moves only some features"
        doubts[match.target] = (
            "an order that a Flatten makes uncertain; if both models have the same order, give it the "
            f"pattern {as_it_is!r}, and beside a convolution, {reordering}"
        )
    return doubts


def _pattern_for_flat(wanted: Wanted, flat: Flat) -> str | None:
    """Return the pattern that puts the channels last, or None for a weight that does not follow the map."""
    if _kernel_pattern(wanted):
        return "(c n) i -> i (n c)" if flat.is_output else "o (c n) -> (n c) o"
    is_per_feature = flat.is_output or not derives_from(wanted.owner, "Dense")
    return "(c n) -> (n c)" if is_per_feature and len(wanted.variable.shape) == 1 else None


def doubts_about_square_kernels(matches: Sequence[Match], layouts: LayoutRule) -> dict[LiveVariable, str]:
    """Doubt the transposition of square kernels, in a source whose other kernels are not transposed."""
    square_kernels = [
        match
        for match in matches
        if match.value.layout in (_KERNEL_PATTERNS["Dense"], _AS_ATTENTION)
        and layouts.pattern_for(match.wanted.name) is None
        and len(match.stored.shape) == 2
        and match.stored.shape[0] == match.stored.shape[1] > 1
    ]
    sources = {match.checkpoint for match in square_kernels}
    examples = {source: _untransposed_kernel(source, matches) for source in sources}
    return {
        match.target: (
            f"a square shape, which fits either way, while {examples[match.checkpoint]!r} fits only "
            "untransposed; give its pattern in `layouts`, or let weightsvc.find_recipe prove the mapping"
        )
        for match in square_kernels
        if examples[match.checkpoint]
    }


def _untransposed_kernel(source: Checkpoint, matches: Sequence[Match]) -> str | None:
    """Name a kernel that has its inputs first, as GPT-2's have. Its bias shows that, or its Dense layer."""
    by_name = {with_slashes(name): variable for name, variable in whole_of(source).items()}
    for name, kernel in by_name.items():
        if name.endswith("weight") and _is_oblong(kernel):
            bias = by_name.get(name.removesuffix("weight") + "bias")
            if bias is not None and bias.shape == kernel.shape[1:]:
                return kernel.name
    for match in matches:
        is_dense = match.checkpoint is source and derives_from(match.wanted.owner, "Dense")
        if is_dense and _is_oblong(match.stored) and match.stored.shape == match.target.shape:
            return match.stored.name
    return None


def _is_oblong(kernel: Variable) -> bool:
    return len(kernel.shape) == 2 and kernel.shape[0] != kernel.shape[1]


def by_torch_module(model: LiveModel, layouts: LayoutRule, search: Search) -> Answer:
    """Make the weights of recurrent and attention layers from the tensors of PyTorch's matching modules."""
    layers = dict(model.layers)

    def find(wanted: Wanted) -> Converted | None:
        if not layouts.is_from_torch(wanted.name) or layouts.pattern_for(wanted.name):
            return None
        scope, _, leaf = wanted.name.rpartition("/")
        around = layers.get(scope.rpartition("/")[0])
        try:
            if derives_from(wanted.owner, *CELLS):
                return _recurrent_weight(wanted, layers, search)
            if derives_from(around, *_ATTENTIONS) and leaf in ("kernel", "bias"):
                return _attention_weight(wanted, search)
        except MismatchError as error:
            raise MismatchError(
                f"Cannot restore {wanted.name!r} from PyTorch's layout: {error}. Nothing was changed."
            ) from None
        return None

    return find_each(search, find)


def weight_of_cell(cell: Any, leaf: str, find: FindInModule, suffix: str) -> Expression | None:
    """Make a weight of a recurrent cell. `suffix` names the layer and direction, as in "_l0_reverse"."""
    found = [find(name + suffix) for name in _TENSORS_OF_CELL.get(leaf, ())]
    tensors: list[Expression] = [Stored(variable) for variable in found if variable]
    if not tensors or len(tensors) < len(found):
        return None
    is_gru = derives_from(cell, "GRUCell")
    if is_gru:
        # PyTorch has the reset gate first, and Keras the update gate.
        tensors = [Blocks(tensor, (1, 0, 2), 3, 0) for tensor in tensors]
    if leaf != "bias":
        return Rearrange(tensors[0], "o i -> i o")
    both_biases = Stack(tuple(tensors))
    return both_biases if is_gru else Reduce(both_biases, "n g -> g", by="sum")


def _recurrent_weight(wanted: Wanted, layers: Mapping[str, Any], search: Search) -> Converted | None:
    scope, _, leaf = wanted.name.rpartition("/")
    module, suffixes = _recurrent_module(scope, layers)
    find = _finder_in(module, wanted, search)
    for suffix in suffixes:
        if weight := weight_of_cell(wanted.owner, leaf, find, suffix):
            resets_after = getattr(wanted.owner, "reset_after", True)
            doubt = None if resets_after else "the gates of a GRU with reset_after=True"
            return Converted(weight, "as PyTorch's recurrent layers", doubt)
    return None


def _recurrent_module(scope: str, layers: Mapping[str, Any]) -> tuple[str, list[str]]:
    """For a cell's scope, return the scope that stands for PyTorch's module, and the suffixes to try."""
    depth, direction = 0, ""
    while scope:
        parent = scope.rpartition("/")[0]
        around: Any = layers.get(parent)
        if derives_from(around, "StackedRNNCells"):
            depth = next(place for place, cell in enumerate(around.cells) if cell is layers[scope])
        elif derives_from(around, "Bidirectional"):
            direction = "_reverse" if around.backward_layer is layers[scope] else ""
        elif not derives_from(around, "RNN"):
            break
        scope = parent
    if depth or direction:
        return scope, [f"_l{depth}{direction}"]
    # A lone cell of PyTorch, such as an LSTMCell, has no suffix.
    return scope, ["_l0", ""]


def _attention_weight(wanted: Wanted, search: Search) -> Converted | None:
    """Make the kernel or the bias of one of an attention layer's four projections."""
    scope, _, leaf = wanted.name.rpartition("/")
    module, _, role = scope.rpartition("/")
    kind = "weight" if leaf == "kernel" else leaf
    # `scope` may lead to the projection's own module, or to its very tensor.
    own = _finder_in(scope, wanted, search)(kind) or search.find(wanted.address)
    tensor = Stored(own) if own else _projection_in(_finder_in(module, wanted, search), role, kind)
    if tensor is None:
        return None
    weight = _split_into_heads(tensor, role, wanted.variable.shape)
    return Converted(weight, None if isinstance(weight, Stored) else _AS_ATTENTION)


def _projection_in(find: FindInModule, role: str, kind: str) -> Expression | None:
    """Find a projection, which may be a module of its own, a tensor, or a third of a fused tensor."""
    if role in _INPUT_PROJECTIONS:
        names = [f"{role}/{kind}", f"{role[0]}_proj/{kind}", f"{role[0]}_proj_{kind}"]
    else:
        names = [f"{module}/{kind}" for module in _OUTPUT_PROJECTIONS]
    for name in names:
        if found := find(name):
            return Stored(found)
    if role in _INPUT_PROJECTIONS and (fused := find(f"in_proj_{kind}")):
        return Blocks(Stored(fused), (_INPUT_PROJECTIONS.index(role),), 3, 0)
    return None


def _split_into_heads(tensor: Expression, role: str, shape: Shape) -> Expression:
    if len(tensor.shape) == len(shape):
        return tensor
    if role not in _INPUT_PROJECTIONS:
        return Rearrange(tensor, "o (h d) -> h d o", (("h", shape[0]),))
    pattern = "(h d) i -> i h d" if len(shape) == 3 else "(h d) -> h d"
    return Rearrange(tensor, pattern, (("h", shape[-2]),))


def _finder_in(module: str, wanted: Wanted, search: Search) -> FindInModule:
    """Return a function that looks in the source's counterpart of `module`, a scope around the weight."""
    checkpoint, stored_name = wanted.address
    within = wanted.name.removeprefix(module).lstrip("/")
    if not f"/{stored_name}".endswith(f"/{within}"):
        return lambda _: None
    stored_module = stored_name.removesuffix(within).rstrip("/")
    return lambda name: search.find(Address(checkpoint, join(stored_module, name)))
