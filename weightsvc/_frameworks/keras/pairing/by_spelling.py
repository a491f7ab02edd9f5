"""Finding a layer's weights where its name is the same, but what lies around or in it is spelt otherwise.

Releases of Keras differ on the names within stock layers. An .h5 file names a weight after the scopes in
which it happened to be made, which may add models' names or leave them out.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple

from weightsvc._base.names import join
from weightsvc._checkpoint.checkpoint import (
    Checkpoint,
    Variable,
    full_name_of,
    scope_of,
    variables_by_key,
    whole_of,
)
from weightsvc._formats.exporting import is_from
from weightsvc._formats.keras import keras2
from weightsvc._frameworks.keras.kinds import AUTOMATIC_NAME, is_keras_model, is_stock
from weightsvc._frameworks.tensorflow.variables import own_name
from weightsvc._restore.model import LiveModel, LiveVariable, derives_from
from weightsvc._restore.pairing import Pairing
from weightsvc._restore.scopes import Address, ScopeRule

_CELL = re.compile(r"((lstm|gru|simple_rnn|conv_lstm)_)?cell(_\d+)?|layer")
_ROLE = re.compile(r"(forward|backward)(?=_)|(query|key|value|attention_output)\Z")
_KERAS1_LEAVES = {
    "W": "kernel",
    "b": "bias",
    "gamma": "gamma",
    "beta": "beta",
    "alphas": "alpha",
    "running_mean": "moving_mean",
    "running_std": "moving_variance",
}


class _Within(NamedTuple):
    """A weight's place in a layer."""

    roles: tuple[str, ...]
    leaf: str
    # The names of wrapped layers, which tf-keras leaves out.
    others: tuple[str, ...]

    def is_like(self, other: "_Within") -> bool:
        return self[:2] == other[:2] and (self.others == other.others or not (self.others and other.others))


def usual_leaf(leaf: str, layer: Any) -> str:
    is_depthwise = derives_from(layer, "DepthwiseConv1D", "DepthwiseConv2D")
    return "kernel" if leaf == "depthwise_kernel" and is_depthwise else leaf


def pair_by_spelling(model: LiveModel, rule: ScopeRule, pairing: Pairing) -> None:
    layers, index = dict(model.layers), cache(_by_segment)
    claims: dict[Variable, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    found = {}
    for variable in model.variables:
        for name in variable.names:
            if name in pairing.certain or (address := rule.locate(name)) is None:
                continue
            stored = address.checkpoint.get(address.name) or _by_own_name(variable, name, address)
            if stored is None:
                stored = _by_place_in_layer(variable, name, address, layers, index(address.checkpoint))
            if stored is not None:
                found[name] = stored
                claims[stored][address.name].add(variable.name)
    for name, stored in found.items():
        # Two layers that both look like the stored one cannot be told apart.
        if len(claims[stored]) == 1 or len(set().union(*claims[stored].values())) == 1:
            pairing.respelt.setdefault(name, stored)


def _is_h5(checkpoint: Checkpoint) -> bool:
    return is_from(whole_of(checkpoint), keras2.ORIGIN)


def _by_own_name(variable: LiveVariable, name: str, address: Address) -> Variable | None:
    if not (_is_h5(address.checkpoint) and f"/{address.name}".endswith(f"/{name}")):
        return None
    group = address.name.partition("/")[0] if "/" in address.name else ""
    stored: Variable | None = address.checkpoint.get(keras2.scope_name(group, own_name(variable.first_shard)))
    return stored


def _by_segment(checkpoint: Checkpoint) -> dict[str, list[Variable]]:
    index = defaultdict(list)
    for stored in variables_by_key(checkpoint, hidden=False).values():
        for segment in set(full_name_of(stored).split("/")[:-1]):
            index[segment].append(stored)
    return index


def _by_place_in_layer(
    variable: LiveVariable,
    name: str,
    address: Address,
    layers: dict[str, Any],
    index: dict[str, list[Variable]],
) -> Variable | None:
    inner = _within_outermost_stock_layer(name, layers)
    wanted = join(scope_of(address.checkpoint), address.name).split("/")
    if len(wanted) <= len(inner) or wanted[-len(inner) :] != inner:
        return None
    chain, owner, is_h5 = wanted[: -len(inner)], variable.owners[name], _is_h5(address.checkpoint)
    ours, fitting = _within(inner, chain[-1], owner), []
    seen: dict[tuple[str, ...], int] = defaultdict(int)
    for stored in index.get(chain[-1], ()):
        *scopes, leaf = full_name_of(stored).split("/")
        end = len(scopes) - scopes[::-1].index(chain[-1])
        if is_h5 and AUTOMATIC_NAME.fullmatch(leaf):
            leaf = str(seen[tuple(scopes)])
        seen[tuple(scopes)] += 1
        is_there = scopes[:end] == chain or (is_h5 and _are_akin(scopes[:end], chain))
        theirs = _within([*scopes[end:], leaf], chain[-1], owner)
        # Only a stock layer's insides are known well enough to overlook a difference.
        if is_there and ours.is_like(theirs) and (len(inner) > 1 or not scopes[end:]):
            fitting.append(stored)
    return fitting[0] if len(fitting) == 1 else None


def _within_outermost_stock_layer(name: str, layers: dict[str, Any]) -> list[str]:
    segments = name.split("/")
    first = len(segments) - 1
    for end in range(len(segments) - 2, -1, -1):
        if is_keras_model(layers.get("/".join(segments[: end + 1]))):
            break
        if is_stock(layers.get("/".join(segments[:end]))):
            first = end
    return segments[first:]


def _within(segments: Sequence[str], layer_name: str, owner: Any) -> _Within:
    *scopes, leaf = segments
    if is_stock(owner) and leaf.startswith(f"{layer_name}_"):
        leaf = _KERAS1_LEAVES.get(leaf.removeprefix(f"{layer_name}_"), leaf)
        leaf = "embeddings" if leaf == "kernel" and derives_from(owner, "Embedding") else leaf
    roles = tuple(role[0] for scope in scopes if (role := _ROLE.match(scope)))
    others = (re.sub(r"_\d+\Z", "", s) for s in scopes if not (_ROLE.match(s) or _CELL.fullmatch(s)))
    return _Within(roles, usual_leaf(leaf, owner), tuple(others))


def _are_akin(theirs: Sequence[str], ours: Sequence[str]) -> bool:
    """Whether the two start at one layer of the model, and one only adds scopes to the other."""
    return theirs[0] == ours[0] and (_lies_in(theirs, ours) or _lies_in(ours, theirs))


def _lies_in(short: Iterable[str], long: Iterable[str]) -> bool:
    remaining = iter(long)
    return all(segment in remaining for segment in short)
