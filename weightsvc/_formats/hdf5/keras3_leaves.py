"""Keras 3 numbers a layer's weights. For stock layers, their class says what each number is."""

import re
from collections.abc import Mapping
from typing import Any

from weightsvc._formats.hdf5.container import Dataset

_CELLS = r"(lstm|gru|simple_rnn|conv_lstm)_cell"
# The last may be absent only where it is "bias".
_WEIGHTS = {
    r"(einsum_)?dense|(depthwise_)?conv\dd(_transpose)?": ("kernel", "bias"),
    r"separable_conv\dd": ("depthwise_kernel", "pointwise_kernel", "bias"),
    _CELLS: ("kernel", "recurrent_kernel", "bias"),
    "embedding": ("embeddings",),
    "normalization": ("mean", "variance", "count"),
    "rms_normalization": ("scale",),
    "p_re_lu": ("alpha",),
}
# The class of a parent, and an attribute of it, give the class of the sublayer.
_SUBLAYERS = {
    r"(multi_head|grouped_query)_attention/_?(query|key|value|output)_dense": "einsum_dense",
    r"(lstm|gru|simple_rnn)/cell": "lstm_cell",
    r"conv_lstm\dd/cell": "conv_lstm_cell",
    r"grav_net/(features|coordinates|output)_dense": "dense",
}
_GAMMA_AND_BETA = ("batch_normalization", "layer_normalization", "group_normalization")


def sublayer_class(parent_class: str | None, attribute: str, name: str | None) -> str | None:
    # A recurrent layer gives its cell a fixed name, also inside Bidirectional.
    if attribute == "cell" and name and re.fullmatch(_CELLS, name):
        return name
    return next(
        (kind for path, kind in _SUBLAYERS.items() if re.fullmatch(path, f"{parent_class}/{attribute}")), None
    )


def leaf_names(layer_class: str | None, weights: Mapping[str, Dataset], config: Any) -> dict[str, str]:
    """Map positions to names, as far as those are certain."""
    positions = list(map(str, range(len(weights))))
    if layer_class is None or list(weights) != positions:
        return {}
    if layer_class in _GAMMA_AND_BETA:
        return dict(zip(positions, _normalization(layer_class, len(weights), config), strict=False))
    names = next((names for kind, names in _WEIGHTS.items() if re.fullmatch(kind, layer_class)), ())
    fits = len(weights) == len(names) or (len(weights) == len(names) - 1 and names[-1] == "bias")
    # A quantized layer has other weights, in an order of its own.
    return dict(zip(positions, names, strict=False)) if fits and "float" in weights["0"].dtype else {}


def _normalization(layer_class: str, count: int, config: Any) -> list[str]:
    statistics = ["moving_mean", "moving_variance"] if layer_class == "batch_normalization" else []
    match count - len(statistics):
        case 0:
            return statistics
        case 2:
            return ["gamma", "beta", *statistics]
        case 1 if config is None:
            # center=False and scale=False write files that look the same.
            return ["0", *statistics]
        case 1:
            return [
                "gamma" if config.get("scale", True) or config.get("rms_scaling") else "beta",
                *statistics,
            ]
    return []
