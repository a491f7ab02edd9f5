"""The names of a TensorFlow checkpoint's variables, and the graph of objects that they come from.

In TensorFlow 1 a key is the variable's name. In TensorFlow 2 it is the path of attributes from the root
object, as in `model/dense/kernel/.ATTRIBUTES/VARIABLE_VALUE`, and the variable's own name is recorded in the
object graph. A variable is listed under its path, or under its own name where the path only numbers it.
"""

import posixpath
import re
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from weightsvc._base.names import join, relative_to
from weightsvc._checkpoint.checkpoint import Checkpoint, Variable, variables_by_key
from weightsvc._formats.headers import decode
from weightsvc._formats.tensorflow import messages
from weightsvc._formats.tensors import escape, settle_names

# The key of the string tensor that holds the serialised graph.
OBJECT_GRAPH_KEY = "_CHECKPOINTABLE_OBJECT_GRAPH"
# In a key, this follows the path of the object.
ATTRIBUTES = "/.ATTRIBUTES/"
# In the key of an optimizer's slot, this stands between the paths of the variable and of the optimizer.
SLOT_MARK = "/.OPTIMIZER_SLOT/"
# The one attribute of a variable.
VALUE = "VARIABLE_VALUE"

_VALUE_SUFFIX = ATTRIBUTES + VALUE
# Early releases of TensorFlow 2 saved each Keras layer's config as a tensor.
_CONFIG_SUFFIX = ATTRIBUTES + "OBJECT_CONFIG_JSON"
# The name that a strategy gives to every variable that it shards. Those of the shards are not saved.
_ANY_SHARDED_VARIABLE = "ShardedVariable"
# In a path, ".." stands for a dot in an attribute's name, and ".S" for a slash.
_ESCAPE = re.compile(r"\.[.S]")
# Paths that say where a variable is but not what it is. A variable saved as the root has an empty one.
_POSITIONAL_PATH = re.compile(r"(^|/)layer_with_weights-[0-9]+(/|\Z)|variables/[0-9]+\Z|^\Z")
_KERAS_LIST = re.compile(
    r"(^|/)(layer(_with_weights)?-|(keras_api/layers|_layers|_operations|(trainable_|non_trainable_|_all_)?variables)/)"
    r"[0-9]+(/|\Z)"
)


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
        choices.append((object_path(key), own_name))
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


def is_by_position(path: str) -> bool:
    """Tell whether a path goes through one of the lists in which Keras keeps its layers or their weights."""
    return _KERAS_LIST.search(path) is not None


def object_path(key: str) -> str:
    """Return a key without its escapes, and without the suffix that every variable has."""
    return "/".join(attributes_in(key))


def attributes_in(key: str) -> list[str]:
    """Return the attributes that lead from the root to the variable with this key."""
    if ATTRIBUTES not in key:
        return key.split("/")
    segments = key.removesuffix(_VALUE_SUFFIX).split("/")
    return [_ESCAPE.sub(lambda match: "/" if match[0] == ".S" else ".", segment) for segment in segments]


# The graph of objects by which TensorFlow 2 itself restores a checkpoint, for restoring in the same way.


class Node(NamedTuple):
    """One saved object. A graph is a list of these, and a node's number is its position there."""

    # The numbers of the objects that this one holds, by attribute.
    children: dict[str, int]
    # The stored variable, if the object is one.
    variable: Variable | None
    # That variable's name in the program that saved it, if the graph records one.
    own_name: str


def object_graph_of(checkpoint: Checkpoint) -> list[Node]:
    """Return the nodes, with the root first. There are none if TensorFlow 2 did not write the checkpoint."""
    stored = variables_by_key(checkpoint)
    if OBJECT_GRAPH_KEY not in stored:
        return []
    saved_nodes = messages.ObjectGraph.FromString(stored[OBJECT_GRAPH_KEY][...].item()).nodes
    graph = []
    for node in saved_nodes:
        children = {}
        for child in node.children:
            if 0 <= child.node_id < len(saved_nodes):
                children[decode(child.local_name)] = child.node_id
        variable, own_name = None, ""
        for attribute in node.attributes:
            if attribute.checkpoint_key.endswith(b"/VARIABLE_VALUE"):
                variable, own_name = stored.get(decode(attribute.checkpoint_key)), decode(attribute.full_name)
                break
        graph.append(Node(children, variable, "" if own_name == _ANY_SHARDED_VARIABLE else own_name))
    return graph


def node_at(graph: list[Node], scope: str) -> int | None:
    """Return the number of the object that a path of attributes leads to from the root, or None."""
    if not graph:
        return None
    number = 0
    for attribute in filter(None, scope.split("/")):
        if attribute not in graph[number].children:
            return None
        number = graph[number].children[attribute]
    return number


def node_named(graph: list[Node], scope: str) -> int | None:
    """Return the number of the object whose variables were made in a name scope, or None.

    This finds a layer that its attributes only number. The scope's last segment is the layer's name, and the
    rest is the path of attributes below which to look.
    """
    parent, _, name = scope.rpartition("/")
    owners = []
    for node in graph:
        if node.variable is not None and name in node.own_name.split("/")[:-1]:
            path_of_variable = node.variable.key.partition(ATTRIBUTES)[0]
            owner = path_of_variable.rpartition("/")[0]
            if relative_to(owner, parent) and not owner.startswith("/"):
                owners.append(owner)
    if not owners:
        return None
    number = node_at(graph, posixpath.commonpath(owners))
    # If only the root holds all those variables, the name belongs to no single object.
    return None if number == 0 else number


# Writing a graph, so that TensorFlow 2 can restore a checkpoint that it did not write.


@dataclass
class TrackedObject:
    """One object of a graph that is to be written. The graph is a list of these, with the root first."""

    # The numbers of the objects that this one holds, by attribute.
    children: dict[str, int] = field(default_factory=dict)
    # The names under which it saves tensors of its own. For a variable that is just VALUE.
    attributes: list[str] = field(default_factory=list)
    own_name: str = ""
    # If it is an optimizer, the number of each slot by the number of its variable and its kind.
    slots: dict[tuple[int, str], int] = field(default_factory=dict)


def escaped_paths_of(graph: Sequence[TrackedObject]) -> dict[int, str]:
    """Return by its number the path with which each object's keys start. TensorFlow takes the shortest."""
    paths = {0: ""}
    waiting = deque([0])
    while waiting:
        parent = waiting.popleft()
        for attribute, child in graph[parent].children.items():
            if child not in paths:
                paths[child] = join(paths[parent], escaped(attribute))
                waiting.append(child)
    for optimizer, path in list(paths.items()):
        for (variable, kind), slot in graph[optimizer].slots.items():
            if variable in paths:
                paths.setdefault(slot, f"{paths[variable]}{SLOT_MARK}{path}/{escaped(kind)}")
    return paths


def key_of(escaped_path: str, attribute: str) -> str:
    """Return the key of an object's attribute. If that has several tensors, their keys start with it."""
    return f"{escaped_path}{ATTRIBUTES}{escaped(attribute)}"


def encode_graph(graph: Sequence[TrackedObject]) -> bytes:
    """Return the value of the tensor OBJECT_GRAPH_KEY."""
    paths = escaped_paths_of(graph)
    message = messages.ObjectGraph()
    for number, tracked in enumerate(graph):
        node = message.nodes.add()
        for attribute, child in tracked.children.items():
            node.children.add(node_id=child, local_name=attribute.encode())
        for name in tracked.attributes if number in paths else ():
            key = key_of(paths[number], name)
            own_name = tracked.own_name.encode()
            node.attributes.add(name=name.encode(), full_name=own_name, checkpoint_key=key.encode())
        for (variable, kind), slot in tracked.slots.items():
            node.slots.add(variable_id=variable, kind=kind.encode(), node_id=slot)
    return bytes(message.SerializeToString())


def escaped(attribute: str) -> str:
    """Return an attribute's name as it stands in a key."""
    return attribute.replace(".", "..").replace("/", ".S")
