"""Matching the variables of Keras layers in TensorFlow's checkpoints and SavedModels.

Such a file has a graph of objects, in which a variable is identified by the attributes that lead to it. But a
Keras model only numbers its layers there, and the numbers shift when a layer is added. The graph also
records the name that each variable was made with, so every match by a number is checked against that name.
"""

import functools
import re
from collections import Counter, defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from weightsvc._checkpoint.checkpoint import Checkpoint, Variable
from weightsvc._formats.tensorflow.object_graph import Node, node_at, node_named, object_graph_of
from weightsvc._frameworks.keras.kinds import (
    class_word,
    is_keras_layer,
    is_keras_model,
    is_variable,
    shards_in,
)
from weightsvc._frameworks.keras.matchers.counterparts import Walk, match_by_walking
from weightsvc._frameworks.keras.variables import saved_name
from weightsvc._restore.matching import Answer, Search, Wanted, find_each
from weightsvc._restore.model import LiveModel

# An edge of the graph that is a position in a list, and no attribute.
_POSITION = re.compile(r"(layer_with_weights-|layer-)?\d+")


class Reached(NamedTuple):
    """A live object and the node of the stored graph to which the same edges lead."""

    live: Any
    node: Node
    # Whether any of those edges is a position in a list, and whether each such list is as long on both sides.
    is_by_position: bool = False
    has_equal_lists: bool = True


def by_object_graph(root: Any, model: LiveModel, search: Search) -> Answer:
    """Match the variables in Keras layers as TensorFlow's own loader would, unless their names disagree."""
    graph_of = functools.cache(object_graph_of)
    if not (model.layers and any(map(graph_of, search.scope.sources))):
        return Answer({})

    def walk_from(live: Any, checkpoint: Checkpoint, scope: str) -> Walk | None:
        graph = graph_of(checkpoint)
        start = node_at(graph, scope)
        if start is None and is_keras_model(live):
            start = node_named(graph, scope)
        if start is None:
            return None
        return _walk(live, graph, start, model, is_within_module=not is_keras_layer(root))

    return match_by_walking(root, model, search, walk_from)


def by_saved_name(root: Any, search: Search) -> Answer:
    """Match variables by the names that they were made with.

    Keras 3's `export` lists the variables without their layers, and no graph has a nested model's name.
    """

    @functools.cache
    def variables_by_name(checkpoint: Checkpoint) -> dict[str, list[Variable | None]]:
        variables = defaultdict(list)
        for node in object_graph_of(checkpoint):
            variables[node.own_name].append(node.variable)
        return variables

    def find(wanted: Wanted) -> Variable | None:
        checkpoint, stored_name = wanted.address
        is_renamed = stored_name != wanted.name
        if is_renamed and not f"/{stored_name}".endswith(f"/{root.name}/{wanted.name}"):
            return None
        namesakes = variables_by_name(checkpoint).get(saved_name(wanted.variable.first_shard), [])
        return namesakes[0] if len(namesakes) == 1 else None

    return find_each(search, find)


def variables_along(root: Any, graph: list[Node], start: int) -> Iterator[Reached]:
    """Walk the live and the stored graph at once, and yield each variable that both have.

    Attributes are followed before positions, which shift when a layer is added.
    """
    waiting = deque([(start, Reached(root, graph[start]))])
    # Keeping what was seen prevents its id from being used again.
    seen = {}
    seen_nodes = set()
    while waiting:
        number, here = waiting.popleft()
        if id(here.live) in seen or number in seen_nodes:
            continue
        seen[id(here.live)] = here.live
        seen_nodes.add(number)
        if is_variable(here.live):
            if here.node.variable is not None:
                yield here
            continue
        children = tf.train.TrackableView.children(here.live)
        has_equal_lists = here.has_equal_lists and _count_listed(children) == _count_listed(
            here.node.children
        )
        for edge, child in children.items():
            other = here.node.children.get(edge)
            if other is None:
                continue
            if _POSITION.fullmatch(edge):
                waiting.append((other, Reached(child, graph[other], True, has_equal_lists)))
            else:
                waiting.appendleft((other, here._replace(live=child, node=graph[other])))


def _count_listed(children: Mapping[str, Any]) -> int:
    """Count the children that go by a position, without the "layer-N" that also counts weightless layers."""
    return sum(1 for edge in children if _POSITION.fullmatch(edge) and not edge.startswith("layer-"))


class _Names:
    """Compares the names that live variables were made with to those that a graph records."""

    def __init__(self, top: Any, model: LiveModel) -> None:
        # The names of the models at the top are no part of a variable's identity.
        if is_keras_layer(top):
            self._outer_names = {top.name}
        else:
            self._outer_names = {layer.name for _, layer in model.layers if is_keras_model(layer)}
        self._class_words = "|".join({re.escape(class_word(layer)) for _, layer in model.layers})

    def ending_of(self, variable: Any) -> str:
        """Return what a stored name must end in to be this variable's, such as "/dense_1/kernel"."""
        *scopes, leaf = saved_name(variable).split("/")
        first = max(
            (place + 1 for place, scope in enumerate(scopes) if scope in self._outer_names), default=0
        )
        return "/".join(["", *scopes[first:], leaf])

    def unnumbered(self, name: str) -> str:
        """Return a name without the numbers that Keras adds to automatic names."""
        return re.sub(rf"(?<=[/_])({self._class_words}|[vV]ariable)_\d+(?=/|\Z)", r"\1", name)

    def starts_with_given_name(self, ending: str) -> bool:
        """Tell whether the outermost layer in an ending has a name that a person gave it."""
        scopes = ending.split("/")[1:-1]
        return bool(scopes) and not re.fullmatch(rf"({self._class_words})(_\d+)?", scopes[0])


def _walk(top: Any, graph: list[Node], start: int, model: LiveModel, *, is_within_module: bool) -> Walk:
    """Match the variables below a live object to those below a node."""
    in_layers = {
        id(shard) for _, layer in model.layers for weight in layer.weights for shard in shards_in(weight)
    }
    reached = [each for each in variables_along(top, graph, start) if _key_of(each.live) in in_layers]
    names = _Names(top, model)
    check = _NameCheck(reached, names)

    found: dict[int, Variable | None] = {}
    is_in_order = True
    for each in reached:
        if is_within_module and not each.is_by_position:
            # A module's attributes are its variables' names, which a later matcher finds.
            continue
        if node := check.node_for(each):
            found[_key_of(each.live)] = node.variable
            is_in_order &= node is each.node

    moved = _find_moved_weights(top, graph, start, names, found)
    found |= moved
    taken = set(filter(None, found.values()))
    return Walk(lambda wanted: found.get(id(wanted.variable.first_shard)), taken, is_in_order and not moved)


class _NameCheck:
    """Decides, by their names, whether a live variable and the node in its place belong together."""

    def __init__(self, reached: Sequence[Reached], names: _Names) -> None:
        self._names = names
        self._nodes_by_ending = _nodes_by_ending(each.node for each in reached)
        by_position = [(names.ending_of(each.live), each.node) for each in reached if each.is_by_position]
        # If the file has every one of the model's names, the layers have at most changed places.
        self._is_permutation = all(ending in self._nodes_by_ending for ending, _ in by_position)
        # Another build of a model renumbers all layers of a class. So if one Dense has kept its number, the
        # model was not renumbered, and a Dense with another number is a new layer.
        self._kept_numbers = {
            names.unnumbered(ending) for ending, node in by_position if f"/{node.own_name}".endswith(ending)
        }

    def node_for(self, reached: Reached) -> Node | None:
        """Return the node in the variable's place, or another that has its name, or None if it is new."""
        unnumbered = self._names.unnumbered
        ours, theirs = self._names.ending_of(reached.live), f"/{reached.node.own_name}"
        has_no_name = not reached.node.own_name
        differs_by_numbers = unnumbered(theirs).endswith(unnumbered(ours))
        if theirs.endswith(ours) or has_no_name or (differs_by_numbers and not reached.is_by_position):
            return reached.node
        namesakes = self._nodes_by_ending.get(ours, [])
        if len(namesakes) == 1 and (self._is_permutation or not differs_by_numbers):
            return namesakes[0]
        if differs_by_numbers and reached.has_equal_lists and unnumbered(ours) not in self._kept_numbers:
            return reached.node
        return None


def _find_moved_weights(
    top: Any, graph: list[Node], start: int, names: _Names, found: Mapping[int, Variable | None]
) -> dict[int, Variable | None]:
    """Match the remaining weights of named layers by their names, anywhere below the node `start`.

    An added or a dropped layer moves others to positions that only one side has, so the walk misses them.
    """
    weights = top.weights if is_keras_layer(top) else ()
    remaining = [weight for weight in weights if is_variable(weight) and _key_of(weight) not in found]
    if not remaining:
        return {}
    nodes_by_ending = _nodes_by_ending(_variable_nodes_below(graph, start))
    counts = Counter(map(names.ending_of, remaining))
    taken = set(found.values())
    moved = {}
    for weight in remaining:
        ending = names.ending_of(weight)
        namesakes = nodes_by_ending.get(ending, [])
        is_unique = len(namesakes) == counts[ending] == 1
        if is_unique and names.starts_with_given_name(ending) and namesakes[0].variable not in taken:
            moved[_key_of(weight)] = namesakes[0].variable
    return moved


def _key_of(variable: Any) -> int:
    return id(shards_in(variable)[0])


def _nodes_by_ending(nodes: Iterable[Node]) -> dict[str, list[Node]]:
    """Map every ending of the nodes' names, such as "/kernel" and "/dense/kernel", to those that have it."""
    by_ending = defaultdict(list)
    for node in nodes:
        segments = node.own_name.split("/")
        for first in range(len(segments)):
            by_ending["/".join(["", *segments[first:]])].append(node)
    return by_ending


def _variable_nodes_below(graph: list[Node], start: int) -> Iterator[Node]:
    """Yield the nodes of variables, but not those of an optimizer, which are named after the weights."""
    waiting, seen = [start], {start}
    while waiting:
        node = graph[waiting.pop()]
        if node.variable is not None:
            yield node
        unseen = {number for edge, number in node.children.items() if edge != "optimizer"} - seen
        seen |= unseen
        waiting += unseen
