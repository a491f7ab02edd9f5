"""Finding newer values for the variables of a SavedModel, in a checkpoint or a version of the same model.

A tf.Module's variable is known by its path of attributes. A SavedModel of Keras only numbers its variables,
so those are known by the names that they were made with. Restoring into a loaded SavedModel and writing a
SavedModel's folder both pair variables in this way.
"""

import re
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from weightsvc._base.names import join, relative_to
from weightsvc._checkpoint.checkpoint import Checkpoint, Variable, scope_of
from weightsvc._checkpoint.dtypes import Array
from weightsvc._formats.tensorflow.object_graph import Node, is_by_position, node_at, object_graph_of

_OPTIMIZER_OR_METRIC = re.compile(r"(^|/)(optimizer|keras_api/metrics)/")
_SEED = re.compile(r"(^|/)seed_generator_state\Z")
_NUMBER = re.compile(r"_[0-9]+(?=/|\Z)")


class SavedVariable(NamedTuple):
    """A variable of a SavedModel."""

    # Its paths of attributes, the shortest first.
    paths: tuple[str, ...]
    own_name: str

    @property
    def is_numbered(self) -> bool:
        """Whether Keras lists it among a model's weights."""
        return any(map(is_by_position, self.paths)) and not _OPTIMIZER_OR_METRIC.search(self.paths[0])

    @property
    def is_of_optimizer(self) -> bool:
        """Whether an attribute called `optimizer` leads to it."""
        return "optimizer" in self.paths[0].split("/")[:-1]

    @property
    def is_for_training(self) -> bool:
        """Whether it belongs to an optimizer, a metric or a random layer, which no prediction depends on."""
        return bool(_OPTIMIZER_OR_METRIC.search(self.paths[0]) or _SEED.search(self.own_name))


def layer_names_of(variables: Iterable[SavedVariable]) -> dict[SavedVariable, str]:
    """Return the own names of the numbered variables, without the model's name if they start with that."""
    names = {variable: variable.own_name for variable in variables if variable.is_numbered}
    weights = [name for variable, name in names.items() if not variable.is_for_training]
    models = {name.partition("/")[0] for name in weights}
    # If all names are as short as "dense/kernel", what they share is a layer's name and not the model's.
    if len(models) != 1 or all(name.count("/") < 2 for name in weights):
        return names
    return {variable: relative_to(name, min(models)) or name for variable, name in names.items()}


def find_values(
    variables: Sequence[SavedVariable], source: Checkpoint, scope: str = ""
) -> dict[SavedVariable, Variable]:
    """Return the stored variable for each that the source is known to have under a scope."""
    graph = object_graph_of(source)
    start = join(scope_of(source), scope)

    def at_path(path: str) -> Variable | None:
        number = node_at(graph, join(start, path))
        return None if number is None else graph[number].variable

    found: dict[SavedVariable, Variable] = {}
    for variable in variables:
        for path in variable.paths:
            # Outside a graph, what looks like the attribute of a Keras layer may be another layer's name.
            stored = at_path(path) or (None if variable.is_numbered else source.get(join(scope, path)))
            if stored and not is_by_position(path):
                found.setdefault(variable, stored)

    ours = {variable: name for variable, name in layer_names_of(variables).items() if variable not in found}
    theirs = _own_names_in(source, scope, graph, node_at(graph, start))
    for stored in found.values():
        theirs.pop(stored, None)
    for our_names, their_names in _by_kind(ours, theirs):
        by_place = {variable: at_path(variable.paths[0]) for variable in our_names}
        found |= _pair_by_name(our_names, their_names) or _pair_by_place(by_place, their_names)
    return found


def _own_names_in(
    source: Checkpoint, scope: str, graph: list[Node], start: int | None
) -> dict[Variable, str]:
    """Return the names of the weights under a scope. An optimizer's variables are named after those."""
    if start is None:
        return {stored: inner for name, stored in source.items() if (inner := relative_to(name, scope))}
    names = {}
    waiting, seen = deque([start]), {start}
    while waiting:
        node = graph[waiting.popleft()]
        if node.variable is not None:
            names[node.variable] = node.own_name
        unseen = {number for edge, number in node.children.items() if edge != "optimizer"} - seen
        seen |= unseen
        waiting += unseen
    return names


def _by_kind(
    ours: Mapping[SavedVariable, str], theirs: Mapping[Variable, str]
) -> Iterable[tuple[dict[SavedVariable, str], dict[Variable, str]]]:
    """Group the SavedModel's names and the source's where they differ only in Keras's automatic numbers.

    A name of the source may have further scopes in front. Those are cut off until the rest fits a group.
    """
    groups: dict[str, tuple[dict[SavedVariable, str], dict[Variable, str]]] = defaultdict(lambda: ({}, {}))
    for variable, name in ours.items():
        groups[_NUMBER.sub("", name)][0][variable] = name
    for stored, name in theirs.items():
        ending = name
        while ending and _NUMBER.sub("", ending) not in groups:
            ending = ending.partition("/")[2]
        if ending:
            groups[_NUMBER.sub("", ending)][1][stored] = ending
    return groups.values()


def _pair_by_name(
    ours: Mapping[SavedVariable, str], theirs: Mapping[Variable, str]
) -> dict[SavedVariable, Variable]:
    """Pair a group only if both sides have the same names. Otherwise the numbers may have shifted."""
    by_name = {name: stored for stored, name in theirs.items()}
    if not len(ours) == len(by_name) == len(theirs) or set(ours.values()) != by_name.keys():
        return {}
    return {variable: by_name[name] for variable, name in ours.items()}


def _pair_by_place(
    by_place: Mapping[SavedVariable, Variable | None], theirs: Mapping[Variable, str]
) -> dict[SavedVariable, Variable]:
    """Pair a group as TensorFlow's loader does, if it takes the same places on both sides."""
    if set(by_place.values()) != theirs.keys():
        return {}
    return {variable: stored for variable, stored in by_place.items() if stored}


# What a graph holds as constants, so that no newer value reaches it.


def statistics_among(variables: Sequence[SavedVariable]) -> list[SavedVariable]:
    """Return the means and variances of Keras's Normalization layers, which compute with copies of them."""
    names = {variable.own_name for variable in variables}
    statistics = []
    for variable in variables:
        layer, _, leaf = variable.own_name.rpartition("/")
        if (
            leaf in ("mean", "variance")
            and {join(layer, each) for each in ("mean", "variance", "count")} <= names
        ):
            statistics.append(variable)
    return statistics


def lines_of(asset: bytes) -> Array:
    """Return a file from which a table is filled as the constant that would fill it alike."""
    return np.array(asset.splitlines(), object)


def holds_vocabulary(constants: Iterable[Array], vocabulary: Sequence[Any]) -> bool:
    """Tell whether a constant lists a vocabulary's tokens. It may lack the mask and the unknown token."""
    for constant in constants:
        special_count = len(vocabulary) - constant.size
        if constant.size and special_count >= 0 and len(set(vocabulary[:special_count])) <= 2:
            tokens = (
                item.decode(errors="replace") if isinstance(item, bytes) else str(item)
                for item in constant.flat
            )
            if all(ours == theirs for ours, theirs in zip(tokens, vocabulary[special_count:], strict=True)):
                return True
    return False
