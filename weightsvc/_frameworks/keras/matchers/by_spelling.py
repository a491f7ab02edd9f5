"""Matching a weight whose layer has the same name in the source, but whose full name is spelt otherwise.

Releases of Keras differ on the names within stock layers. An .h5 file also names a weight after the scopes
in which it happened to be made, which may add the names of models or leave them out.
"""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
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
from weightsvc._formats.format import is_from
from weightsvc._formats.keras import keras2
from weightsvc._frameworks.keras.kinds import AUTOMATIC_NAME, derives_from, is_keras_model, is_stock
from weightsvc._frameworks.keras.variables import own_name
from weightsvc._restore.matching import Answer, Search, Wanted
from weightsvc._restore.model import LiveModel
from weightsvc._restore.scopes import without_number

# Scopes within a stock layer that some releases have and others lack.
_OPTIONAL_SCOPE = re.compile(r"((lstm|gru|simple_rnn|conv_lstm)_)?cell(_\d+)?|layer")
# Scopes within a stock layer that tell its parts apart: the directions, and attention's projections.
_ROLE = re.compile(r"(forward|backward)(?=_)|(query|key|value|attention_output)\Z")
# Keras 1 called a weight by its layer's name and one of these endings.
_KERAS1_LEAVES = {
    "W": "kernel",
    "b": "bias",
    "gamma": "gamma",
    "beta": "beta",
    "alphas": "alpha",
    "running_mean": "moving_mean",
    "running_std": "moving_variance",
}


class _PlaceInLayer(NamedTuple):
    """Where a weight lies in its layer, in terms on which all releases agree."""

    roles: tuple[str, ...]
    leaf: str
    # The names of the layers that it wraps, which tf-keras leaves out.
    wrapped: tuple[str, ...]

    def is_like(self, other: "_PlaceInLayer") -> bool:
        if (self.roles, self.leaf) != (other.roles, other.leaf):
            return False
        return self.wrapped == other.wrapped or not self.wrapped or not other.wrapped


def by_keras_spelling(model: LiveModel, search: Search) -> Answer:
    """Match weights by another spelling of their names, unless two layers would get the same one."""
    layers = dict(model.layers)
    index_of = functools.cache(variables_by_scope_name)
    candidates: dict[Wanted, Variable] = {}
    for wanted in search.wanted:
        checkpoint, stored_name = wanted.address
        stored = (
            checkpoint.get(stored_name)
            or _by_own_name(wanted)
            or by_place_in_layer(wanted, layers, index_of(checkpoint))
        )
        if stored:
            candidates[wanted] = stored

    claimants = defaultdict(list)
    for wanted, found in (*search.answered.items(), *candidates.items()):
        claimants[found].append(wanted)

    def is_unambiguous(stored: Variable) -> bool:
        # `scope` may lead several variables to one address, and a shared layer has several addresses.
        addresses = {wanted.address.name for wanted in claimants[stored]}
        variables = {wanted.variable for wanted in claimants[stored]}
        return len(addresses) == 1 or len(variables) == 1

    return Answer({wanted.name: stored for wanted, stored in candidates.items() if is_unambiguous(stored)})


def usual_leaf(leaf: str, layer: Any) -> str:
    """Return Keras 3's name for a layer's weight, given that of Keras 2 or of Keras 3."""
    is_depthwise = derives_from(layer, "DepthwiseConv1D", "DepthwiseConv2D")
    return "kernel" if leaf == "depthwise_kernel" and is_depthwise else leaf


def _is_h5(checkpoint: Checkpoint) -> bool:
    return is_from(whole_of(checkpoint), keras2.ORIGIN)


def _by_own_name(wanted: Wanted) -> Variable | None:
    """Find a weight in an .h5 file, which has it under its outermost layer and the name it was made with."""
    checkpoint, stored_name = wanted.address
    if not (_is_h5(checkpoint) and f"/{stored_name}".endswith(f"/{wanted.name}")):
        return None
    group = stored_name.partition("/")[0] if "/" in stored_name else ""
    stored: Variable | None = checkpoint.get(keras2.scope_name(group, own_name(wanted.variable.first_shard)))
    return stored


def variables_by_scope_name(checkpoint: Checkpoint) -> dict[str, list[Variable]]:
    """Map the last segment of every scope to the variables that lie under a scope so called."""
    index = defaultdict(list)
    for stored in variables_by_key(checkpoint, hidden=False).values():
        for segment in set(full_name_of(stored).split("/")[:-1]):
            index[segment].append(stored)
    return index


def by_place_in_layer(
    wanted: Wanted, layers: Mapping[str, Any], index: Mapping[str, list[Variable]]
) -> Variable | None:
    """Find the one stored weight that lies in a layer of the same name, and has the same place in that."""
    checkpoint, stored_name = wanted.address
    inner = _segments_within_stock_layer(wanted.name, layers)
    segments = join(scope_of(checkpoint), stored_name).split("/")
    if len(segments) <= len(inner) or segments[-len(inner) :] != inner:
        return None
    path_to_layer = segments[: -len(inner)]
    layer_name = path_to_layer[-1]
    is_h5 = _is_h5(checkpoint)
    our_place = _place_in_layer(inner, layer_name, wanted.owner)

    fitting = []
    positions: Counter[tuple[str, ...]] = Counter()
    for stored in index.get(layer_name, ()):
        *scopes, leaf = full_name_of(stored).split("/")
        if is_h5 and AUTOMATIC_NAME.fullmatch(leaf):
            # The model calls a weight that was given no name by its position.
            leaf = str(positions[tuple(scopes)])
        positions[tuple(scopes)] += 1
        end = len(scopes) - scopes[::-1].index(layer_name)
        their_path, their_inner = scopes[:end], scopes[end:]
        is_same_layer = their_path == path_to_layer or (is_h5 and _are_akin(their_path, path_to_layer))
        # Only a stock layer's insides are known well enough to overlook a scope that one side lacks.
        may_compare = len(inner) > 1 or not their_inner
        their_place = _place_in_layer([*their_inner, leaf], layer_name, wanted.owner)
        if is_same_layer and may_compare and our_place.is_like(their_place):
            fitting.append(stored)
    return fitting[0] if len(fitting) == 1 else None


def _segments_within_stock_layer(name: str, layers: Mapping[str, Any]) -> list[str]:
    """Return the part of a name that lies within the outermost stock layer, or else its last segment."""
    segments = name.split("/")
    first = len(segments) - 1
    for end in range(len(segments) - 2, -1, -1):
        if is_keras_model(layers.get("/".join(segments[: end + 1]))):
            break
        if is_stock(layers.get("/".join(segments[:end]))):
            first = end
    return segments[first:]


def _place_in_layer(segments: Sequence[str], layer_name: str, owner: Any) -> _PlaceInLayer:
    *scopes, leaf = segments
    if is_stock(owner) and leaf.startswith(f"{layer_name}_"):
        leaf = _KERAS1_LEAVES.get(leaf.removeprefix(f"{layer_name}_"), leaf)
        if leaf == "kernel" and derives_from(owner, "Embedding"):
            leaf = "embeddings"
    roles, wrapped = [], []
    for scope in scopes:
        if role := _ROLE.match(scope):
            roles.append(role[0])
        elif not _OPTIONAL_SCOPE.fullmatch(scope):
            wrapped.append(without_number(scope))
    return _PlaceInLayer(tuple(roles), usual_leaf(leaf, owner), tuple(wrapped))


def _are_akin(theirs: Sequence[str], ours: Sequence[str]) -> bool:
    """Tell whether two paths start at the same layer, and one only adds scopes to the other."""
    return theirs[0] == ours[0] and (_is_subsequence(theirs, ours) or _is_subsequence(ours, theirs))


def _is_subsequence(short: Iterable[str], long: Iterable[str]) -> bool:
    remaining = iter(long)
    return all(segment in remaining for segment in short)
