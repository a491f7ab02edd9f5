"""Matching the variables of Keras layers in TensorFlow's checkpoints and SavedModels.

Such a file has a graph of objects, in which a variable is identified by the attributes that lead to it. But a
Keras model only numbers its layers there, and the numbers shift when a layer is added. The graph also
records the name that each variable was made with, so every match by a number is checked against that name.
"""

import functools
import re
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from weightsvc._base.names import join
from weightsvc._checkpoint.checkpoint import Checkpoint, Variable
from weightsvc._formats.tensorflow.object_graph import Node, node_at, node_named, object_graph_of
from weightsvc._frameworks.keras.kinds import (
    is_keras_layer,
    is_keras_model,
    is_variable,
    shards_in,
)
from weightsvc._frameworks.keras.matchers.counterparts import Candidate, Counterparts, Walk, match_by_walking
from weightsvc._frameworks.keras.numbering import AutomaticNames
from weightsvc._frameworks.keras.variables import saved_name, with_its_layer
from weightsvc._restore.matching import Answer, Search, Wanted, find_each
from weightsvc._restore.model import LiveModel
from weightsvc._restore.scopes import ScopeRule

# An edge of the graph that is a position in a list, and no attribute.
_POSITION = re.compile(r"(layer_with_weights-|layer-)?\d+")


class Reached(NamedTuple):
    """A live object and the node of the stored graph to which the same edges lead."""

    live: Any
    node: Node
    # Whether any of those edges is a position in a list, and whether each such list is as long on both sides.
    is_by_position: bool = False
    has_equal_lists: bool = True
    # The Keras layers on the way to it, the outermost first.
    layers: tuple[Any, ...] = ()
    # Whether the live object was reached before, with another node. The model shares what the file does not.
    is_repeat: bool = False


def by_object_graph(root: Any, model: LiveModel, search: Search) -> Answer:
    """Match the variables in Keras layers as TensorFlow's own loader would, unless their names disagree."""
    graph_of = functools.cache(object_graph_of)
    if not (model.layers and any(map(graph_of, search.scope.sources))):
        return Answer({})

    def walk_from(start: Counterparts) -> Walk | None:
        graph = graph_of(start.checkpoint)
        number = node_at(graph, start.stored_scope)
        if number is None and is_keras_model(start.layer):
            number = node_named(graph, start.stored_scope)
        if number is None:
            return None
        return _walk(start, graph, number, model, search.scope, is_within_module=not is_keras_layer(root))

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
    """Walk the live and the stored graph at once, and yield each variable that both have, once."""
    return (each for each in _all_variables_along(root, graph, start) if not each.is_repeat)


def _all_variables_along(root: Any, graph: list[Node], start: int) -> Iterator[Reached]:
    """Yield each variable with its node, and then again with each further node that nothing has taken.

    Attributes are followed before positions, which shift when a layer is added.
    """
    waiting = deque([(start, Reached(root, graph[start]))])
    repeats: deque[tuple[int, Reached]] = deque()
    # Keeping what was seen prevents its id from being used again.
    seen = {}
    seen_nodes = set()
    while waiting or repeats:
        number, here = (waiting or repeats).popleft()
        if number in seen_nodes:
            continue
        if id(here.live) in seen and not here.is_repeat:
            repeats.append((number, here._replace(is_repeat=True)))
            continue
        seen[id(here.live)] = here.live
        seen_nodes.add(number)
        if is_variable(here.live):
            if here.node.variable is not None:
                yield here
            continue
        if is_keras_layer(here.live):
            here = here._replace(layers=(*here.layers, here.live))
        children = tf.train.TrackableView.children(here.live)
        has_equal_lists = here.has_equal_lists and _count_listed(children) == _count_listed(
            here.node.children
        )
        for edge, child in children.items():
            other = here.node.children.get(edge)
            if other is None:
                continue
            step = here._replace(live=child, node=graph[other])
            if _POSITION.fullmatch(edge):
                waiting.append((other, step._replace(is_by_position=True, has_equal_lists=has_equal_lists)))
            else:
                waiting.appendleft((other, step))


def _count_listed(children: Mapping[str, Any]) -> int:
    """Count the children that go by a position, without the "layer-N" that also counts weightless layers."""
    return sum(1 for edge in children if _POSITION.fullmatch(edge) and not edge.startswith("layer-"))


class _Names:
    """Compares the names that live variables were made with to those that a graph records."""

    def __init__(self, top: Any, model: LiveModel, stored_names: Mapping[str, str]) -> None:
        self._stored_names = stored_names
        # The names of the models at the top are no part of a variable's identity.
        if is_keras_layer(top):
            self._outer_names = {top.name}
        else:
            self._outer_names = {layer.name for _, layer in model.layers if is_keras_model(layer)}
        self._automatic = AutomaticNames(model)

    def ending_of(self, variable: Any) -> str:
        """Return what a stored name must end in to be this variable's, such as "/dense_1/kernel"."""
        return "/".join(
            self._stored_names.get(scope, scope) for scope in self.own_ending_of(variable).split("/")
        )

    def own_ending_of(self, variable: Any) -> str:
        """Return that ending with the model's own numbers, where the source is known to have others."""
        *scopes, leaf = saved_name(variable).split("/")
        first = max(
            (place + 1 for place, scope in enumerate(scopes) if scope in self._outer_names), default=0
        )
        return "/".join(["", *scopes[first:], leaf])

    def unnumbered(self, name: str) -> str:
        """Return a name without the numbers that Keras adds to automatic names."""
        return self._automatic.unnumbered(name)

    def is_automatic(self, name: str) -> bool:
        """Tell whether Keras has named the outermost layer in a variable's name."""
        return self._automatic.includes(name.lstrip("/").partition("/")[0])


def _walk(
    top: Counterparts,
    graph: list[Node],
    start: int,
    model: LiveModel,
    scope: ScopeRule,
    *,
    is_within_module: bool,
) -> Walk:
    """Match the variables below a live object to those below a node."""
    in_layers = {
        id(shard) for _, layer in model.layers for weight in layer.weights for shard in shards_in(weight)
    }
    reached = [
        each for each in _all_variables_along(top.layer, graph, start) if _key_of(each.live) in in_layers
    ]
    names = _Names(top.layer, model, scope.stored_names_within(top.scope))
    names_in_scope = {key.rpartition("/")[2] for key in scope.places}
    check = _NameCheck([each for each in reached if not each.is_repeat], names, names_in_scope)
    repeated = {_key_of(each.live) for each in reached if each.is_repeat and not each.is_by_position}
    layers = dict(model.layers)

    found: dict[int, list[Candidate]] = {}
    is_in_order = True
    for each in reached:
        if is_within_module and not each.is_by_position:
            # A module's attributes are its variables' names, which a later matcher finds.
            continue
        is_one_of_several = each.is_repeat or (_key_of(each.live) in repeated and not each.is_by_position)
        node = check.node_for_repeat(each) if is_one_of_several else check.node_for(each)
        if node is None or node.variable is None:
            continue
        is_in_place = node is each.node
        is_in_order &= is_in_place
        is_by_place = is_in_place and not check.has_namesake_elsewhere(each)
        candidate = Candidate(node.variable, _scope_along(each, top.scope, layers), is_by_place)
        found.setdefault(_key_of(each.live), []).append(candidate)

    moved = _find_moved_weights(top.layer, graph, start, names, found)
    found |= moved
    taken = {candidate.stored for candidates in found.values() for candidate in candidates}

    def find(wanted: Wanted) -> list[Candidate]:
        return found.get(id(wanted.variable.first_shard), [])

    return Walk(find, taken, is_in_order and not moved, doubts={})


def _scope_along(reached: Reached, scope: str, layers: Mapping[str, Any]) -> str:
    """Return the model's scope for the layer in which a walk from `scope` has reached a variable."""
    for layer in reached.layers:
        # The way may also lead through a layer that has no scope, such as the Functional in a Sequential.
        inner = join(scope, layer.name)
        if layers.get(inner) is layer:
            scope = inner
    return scope


class _NameCheck:
    """Decides, by their names, whether a live variable and the node in its place belong together."""

    def __init__(self, reached: Sequence[Reached], names: _Names, names_in_scope: Collection[str]) -> None:
        self._names = names
        self._names_in_scope = names_in_scope
        self._nodes_by_ending = _nodes_by_ending(each.node for each in reached)
        by_position = [(names.ending_of(each.live), each.node) for each in reached if each.is_by_position]
        # If the file has every one of the model's names, the layers have at most changed places.
        self._is_permutation = all(ending in self._nodes_by_ending for ending, _ in by_position)
        # Numbers may be overlooked only if each numbered layer has one of its class in its place.
        self._has_same_classes = all(
            names.unnumbered(f"/{node.own_name}").endswith(names.unnumbered(ending))
            for ending, node in by_position
            if names.is_automatic(ending)
        )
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
        is_sharded = reached.node.variable is not None and len(reached.node.variable.parts) > 1
        if has_no_name and is_sharded and not reached.has_equal_lists:
            # A layer has come or gone, and a sharded variable has no name that would tell which.
            return None
        differs_by_numbers = unnumbered(theirs).endswith(unnumbered(ours))
        if theirs.endswith(ours) or has_no_name or (differs_by_numbers and not reached.is_by_position):
            return reached.node
        namesakes = self._nodes_by_ending.get(ours, [])
        is_named_by_user = any(scope in self._names_in_scope for scope in ours.split("/")[1:-1])
        if len(namesakes) == 1 and (self._is_permutation or is_named_by_user or not differs_by_numbers):
            return namesakes[0]
        is_built_alike = reached.has_equal_lists and self._has_same_classes
        if differs_by_numbers and is_built_alike and unnumbered(ours) not in self._kept_numbers:
            return reached.node
        return None

    def node_for_repeat(self, reached: Reached) -> Node | None:
        """Return the node in one of a shared variable's places, unless it belongs to another layer."""
        # The scopes around the layer differ from place to place.
        ours, theirs = (with_its_layer(name) for name in (saved_name(reached.live), reached.node.own_name))
        is_renumbered = reached.has_equal_lists and self._names.unnumbered(ours) == self._names.unnumbered(
            theirs
        )
        return reached.node if ours == theirs or is_renumbered or not reached.is_by_position else None

    def has_namesake_elsewhere(self, reached: Reached) -> bool:
        """Tell whether a variable's name is that of a node in another position."""
        namesakes = self._nodes_by_ending.get(self._names.own_ending_of(reached.live), [])
        return (
            reached.is_by_position and bool(namesakes) and all(node is not reached.node for node in namesakes)
        )


def _find_moved_weights(
    top: Any, graph: list[Node], start: int, names: _Names, found: Mapping[int, list[Candidate]]
) -> dict[int, list[Candidate]]:
    """Match the remaining weights by their names, anywhere below the node `start`.

    An added or a dropped layer moves others to positions that only one side has, so the walk misses them.
    """
    weights = top.weights if is_keras_layer(top) else ()
    remaining = [weight for weight in weights if is_variable(weight) and _key_of(weight) not in found]
    if not remaining:
        return {}
    nodes_by_ending = _nodes_by_ending(_variable_nodes_below(graph, start))
    counts = Counter(map(names.ending_of, remaining))
    taken = {candidate.stored for candidates in found.values() for candidate in candidates}
    moved = {}
    for weight in remaining:
        ending = names.ending_of(weight)
        namesakes = nodes_by_ending.get(ending, [])
        is_unique = len(namesakes) == counts[ending] == 1
        if names.is_automatic(ending):
            # With shifted numbers, the same ending may be that of a layer in a nested model.
            depth = saved_name(weight).count("/")
            is_unique = is_unique and namesakes[0].own_name.count("/") == depth
        has_layer = "/" in ending.lstrip("/")
        stored = namesakes[0].variable if is_unique and has_layer else None
        if stored is not None and stored not in taken:
            moved[_key_of(weight)] = [Candidate(stored, "", is_by_place=False)]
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
