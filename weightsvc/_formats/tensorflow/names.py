"""Scope names for the keys of a TensorFlow checkpoint."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from weightsvc._formats.naming import decode, escape, settle_names
from weightsvc._formats.tensorflow import messages

OBJECT_GRAPH_KEY = "_CHECKPOINTABLE_OBJECT_GRAPH"

_ATTRIBUTES = "/.ATTRIBUTES/"
_VALUE_SUFFIX = _ATTRIBUTES + "VARIABLE_VALUE"
# Early releases of TensorFlow 2 saved each Keras layer's config as a tensor.
_CONFIG_SUFFIX = _ATTRIBUTES + "OBJECT_CONFIG_JSON"
_ESCAPED = re.compile(r"\.[.S]")
# Paths that say where a variable is but not what it is. A variable saved as the root has an empty one.
_POSITIONAL = re.compile(r"(^|/)layer_with_weights-[0-9]+(/|\Z)|variables/[0-9]+\Z|^\Z")


class Naming(NamedTuple):
    name: str
    aliases: tuple[str, ...]
    hidden: bool


def full_names_in(object_graph: bytes) -> dict[str, str]:
    """Map keys to the names that their variables had in the program that saved them."""
    return {
        decode(attribute.checkpoint_key): decode(attribute.full_name)
        for node in messages.ObjectGraph.FromString(object_graph).nodes
        for attribute in node.attributes
    }


def name_keys(keys: Sequence[str], full_names: Mapping[str, str]) -> list[Naming]:
    # The object path, and the variable's own name if it has one.
    choices = [(_object_path(key), full_names.get(key, "") if _is_variable(key) else "") for key in keys]
    claims = Counter(name for pair in choices for name in set(pair))
    wanted = [own if own and claims[own] == 1 and _POSITIONAL.search(path) else path for path, own in choices]
    namings = []
    for key, name, pair in zip(keys, settle_names(keys, wanted), choices, strict=True):
        others = (other for other in pair if other and other not in (name, key) and claims[other] == 1)
        aliases = tuple(dict.fromkeys(map(escape, others)))
        namings.append(Naming(name, aliases, key == OBJECT_GRAPH_KEY or key.endswith(_CONFIG_SUFFIX)))
    return namings


def _is_variable(key: str) -> bool:
    return key.endswith(_VALUE_SUFFIX)


def _object_path(key: str) -> str:
    if _ATTRIBUTES not in key:
        return key
    return _ESCAPED.sub(lambda match: "/" if match[0] == ".S" else ".", key.removesuffix(_VALUE_SUFFIX))
