"""The graph of objects by which TensorFlow 2 itself restores a checkpoint, for restoring in the same way."""

import posixpath
from typing import NamedTuple

from weightsvc._base.names import relative_to
from weightsvc._checkpoint.checkpoint import Checkpoint, Variable, variables_by_key
from weightsvc._formats.json_text import decode
from weightsvc._formats.tensorflow import messages
from weightsvc._formats.tensorflow.names import ATTRIBUTES, OBJECT_GRAPH_KEY


class Node(NamedTuple):
    """One saved object. A graph is a list of these, and a node's number is its position there."""

    # The numbers of the objects that this one holds, by attribute.
    children: dict[str, int]
    # The stored variable, if the object is one.
    variable: Variable | None
    # That variable's name in the program that saved it.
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
        graph.append(Node(children, variable, own_name))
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
