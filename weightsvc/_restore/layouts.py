"""The `layouts` argument of `restore`: how another framework names weights and orders their axes."""

import fnmatch
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import einops
import numpy as np

from weightsvc._base.errors import FormatError
from weightsvc._checkpoint.boxes import Shape
from weightsvc._checkpoint.dtypes import Array
from weightsvc._restore.model import LiveModel, LiveVariable, derives_from, require_match
from weightsvc._restore.old_layouts import Conversion

TORCH = "torch"
Layouts = str | Mapping[str, str | tuple[str, Mapping[str, int]]] | None

TORCH_LEAVES = {
    **dict.fromkeys(("kernel", "depthwise_kernel", "embeddings", "gamma", "scale", "alpha"), "weight"),
    "beta": "bias",
    "moving_mean": "running_mean",
    "moving_variance": "running_var",
}
# By the class that a layer derives from, the first that fits.
_TORCH_KERNELS = {
    "Dense": "o i -> i o",
    **{f"Conv{rank}DTranspose": "i o ... -> ... o i" for rank in (1, 2, 3)},
    **{f"DepthwiseConv{rank}D": "(i m) 1 ... -> ... i m" for rank in (1, 2)},
    **{f"Conv{rank}D": "o i ... -> ... i o" for rank in (1, 2, 3)},
}
_TORCH_AS_IT_IS = {
    "Embedding",
    "PReLU",
    *(f"{kind}Normalization" for kind in ("Batch", "Layer", "Group", "RMS")),
}
# Counters, which no Keras layer has or misses.
TORCH_BOOKKEEPING = "num_batches_tracked"


class Reordering(NamedTuple):
    pattern: str
    sizes: Mapping[str, int]

    def __str__(self) -> str:
        return self.pattern + "".join(f", {axis}={size}" for axis, size in self.sizes.items())

    def shape_from(self, shape: Shape) -> Shape:
        """Raises einops.EinopsError if the pattern does not fit."""
        return einops.rearrange(np.empty(shape, "V0"), self.pattern, **self.sizes).shape

    def apply(self, array: Array) -> Array:
        return einops.rearrange(array, self.pattern, **self.sizes)


class Layout(NamedTuple):
    # What the source calls the variable within its layer, if not what the model does.
    leaf: str | None = None
    reordering: Reordering | Conversion | None = None
    # Why the usual rule cannot be trusted here.
    doubt: str | None = None
    # Whether it is PyTorch's usual transposition, which nothing proves where the kernel is square.
    is_assumed: bool = False


AS_STORED = Layout()


class LayoutRule:
    def __init__(self, layouts: Layouts, model: LiveModel) -> None:
        if not (layouts is None or layouts == TORCH or isinstance(layouts, Mapping)):
            raise FormatError(
                f"`layouts` must be 'torch' or map globs to einops patterns, not {layouts!r:.80}."
            )
        rules: Mapping[str, Any] = {"*": TORCH} if isinstance(layouts, str) else layouts or {}
        for glob in rules:
            require_match(glob, "layouts", model)
        self._model, self.has_rules = model, bool(rules)
        self._from_torch = [glob for glob, rule in rules.items() if rule == TORCH]
        self._patterns = {glob: _reordering(rule) for glob, rule in rules.items() if rule != TORCH}

    @property
    def knows_torch(self) -> bool:
        return bool(self._from_torch)

    def of(self, target: LiveVariable, name: str) -> Layout:
        """The first pattern that matches wins, over the rules for PyTorch too."""
        if not self.has_rules:
            return AS_STORED
        is_from_torch = any(fnmatch.fnmatchcase(name, glob) for glob in self._from_torch)
        usual = _torch_layout(target, name, self._model) if is_from_torch else Layout()
        given = self._given(name)
        return usual if given is None else Layout(usual.leaf, given)

    def follows_torch(self, name: str) -> bool:
        return (
            self.has_rules
            and self._given(name) is None
            and any(fnmatch.fnmatchcase(name, glob) for glob in self._from_torch)
        )

    def _given(self, name: str) -> Reordering | None:
        return next((rule for glob, rule in self._patterns.items() if fnmatch.fnmatchcase(name, glob)), None)


def _reordering(rule: Any) -> Reordering:
    match rule:
        case str() if "->" in rule:
            return Reordering(rule, {})
        case [str() as pattern, Mapping() as sizes]:
            return Reordering(pattern, sizes)
    raise FormatError(
        f"{rule!r:.80} in `layouts` is no einops pattern such as 'o i -> i o', "
        "and no pair of a pattern and axis sizes such as ('o (c n) -> (n c) o', {'c': 8})."
    )


def _torch_layout(target: LiveVariable, name: str, model: LiveModel) -> Layout:
    layer, leaf = target.owners.get(name), name.rpartition("/")[2]
    pattern = next((pattern for kind, pattern in _TORCH_KERNELS.items() if derives_from(layer, kind)), None)
    if pattern is None or not leaf.endswith("kernel"):
        return Layout(TORCH_LEAVES.get(leaf) if derives_from(layer, *_TORCH_AS_IT_IS) else None)
    reordering = Reordering(pattern, {"m": target.shape[-1]} if "(i m)" in pattern else {})
    if derives_from(layer, "Dense") and (channels := model.flattened_channels(layer)):
        rule = {name: ("o (c n) -> (n c) o", {"c": channels}), "*": TORCH}
        return Layout(
            "weight",
            reordering,
            f"an order that a Flatten makes uncertain; after a convolution, pass layouts={rule}",
        )
    return Layout("weight", reordering, is_assumed=derives_from(layer, "Dense"))


def fitted_to_torch(layout: Layout, target: LiveVariable, name: str, stored: Shape) -> Layout:
    """Amend the usual layout where the stored shape calls for it."""
    layer, wanted = target.owners.get(name), target.shape
    if layout.is_assumed and len(stored) > 2 and set(stored[2:]) == {1}:
        return Layout(layout.leaf, Reordering(f"o i{' 1' * len(stored[2:])} -> i o", {}))
    if derives_from(layer, "PReLU") and len(stored) == 1 and stored != wanted:
        if stored == (1,):
            return Layout(
                layout.leaf, Conversion("for every element", lambda one: np.broadcast_to(one, wanted), wanted)
            )
        if math.prod(wanted) == stored[0] and stored[0] in (wanted[0], wanted[-1]):
            return Layout(
                layout.leaf, Reordering(f"c -> {' '.join('1' if n == 1 else 'c' for n in wanted)}", {})
            )
    return layout
