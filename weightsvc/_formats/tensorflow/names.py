"""The names of a TensorFlow checkpoint's variables, and the graph of objects that they come from.

In TensorFlow 1 a key is the variable's name. In TensorFlow 2 it is the path of attributes from the root
object, as in `model/dense/kernel/.ATTRIBUTES/VARIABLE_VALUE`, and the variable's own name is recorded in the
object graph. A variable is listed under its path, or under its own name where the path only numbers it.
"""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from weightsvc._formats.json_text import decode
from weightsvc._formats.tensorflow import messages
from weightsvc._formats.tensors import escape, settle_names

# The key of the string tensor that holds the serialised graph.
OBJECT_GRAPH_KEY = "_CHECKPOINTABLE_OBJECT_GRAPH"
# In a key, this follows the path of the object.
ATTRIBUTES = "/.ATTRIBUTES/"

_VALUE_SUFFIX = ATTRIBUTES + "VARIABLE_VALUE"
# Early releases of TensorFlow 2 saved each Keras layer's config as a tensor.
_CONFIG_SUFFIX = ATTRIBUTES + "OBJECT_CONFIG_JSON"
# In a path, ".." stands for a dot in an attribute's name, and ".S" for a slash.
_ESCAPE = re.compile(r"\.[.S]")
# Paths that say where a variable is but not what it is. A variable saved as the root has an empty one.
_POSITIONAL_PATH = re.compile(r"(^|/)layer_with_weights-[0-9]+(/|\Z)|variables/[0-9]+\Z|^\Z")


class Naming(NamedTuple):
    name: str
    aliases: tuple[str, ...]
    is_hidden: bool


def own_names_in(object_graph: bytes) -> dict[str, str]:
    """Map keys to the names that their variables had in the program that saved them."""
    return {
        decode(attribute.checkpoint_key): decode(attribute.full_name)
        for node in messages.ObjectGraph.FromString(object_graph).nodes
        for attribute in node.attributes
    }


def name_keys(keys: Sequence[str], own_names: Mapping[str, str]) -> list[Naming]:
    """Name each key by its path or by its variable's own name. The other becomes an alias if it is unique."""
    choices = []
    for key in keys:
        own_name = own_names.get(key, "") if key.endswith(_VALUE_SUFFIX) else ""
        choices.append((_object_path(key), own_name))
    claims = Counter(name for choice in choices for name in set(choice))
    unique = {name for name, count in claims.items() if name and count == 1}

    wanted = []
    for path, own_name in choices:
        prefers_own_name = own_name in unique and _POSITIONAL_PATH.search(path)
        wanted.append(own_name if prefers_own_name else path)
    namings = []
    for key, name, choice in zip(keys, settle_names(keys, wanted), choices, strict=True):
        aliases = [escape(other) for other in choice if other in unique and other not in (name, key)]
        is_hidden = key == OBJECT_GRAPH_KEY or key.endswith(_CONFIG_SUFFIX)
        namings.append(Naming(name, tuple(dict.fromkeys(aliases)), is_hidden))
    return namings


def _object_path(key: str) -> str:
    if ATTRIBUTES not in key:
        return key
    return _ESCAPE.sub(lambda match: "/" if match[0] == ".S" else ".", key.removesuffix(_VALUE_SUFFIX))
