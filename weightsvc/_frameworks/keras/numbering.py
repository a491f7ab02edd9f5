"""The names that Keras gives to layers that have none, and following them from one build to another.

Such a name is the layer's class and a count of all that the process has made of that class, as in `dense_17`.
So two builds of one model differ by the same amount in every number of a class. Where the model and the
source differ in just that way, the layers are paired, as Keras's own loaders pair them by their positions.
"""

import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

from weightsvc._base.names import join, relative_to
from weightsvc._checkpoint.checkpoint import Checkpoint, Variable, scope_of
from weightsvc._formats.keras.keras3 import state_tree_of
from weightsvc._formats.tensorflow.object_graph import object_graph_of
from weightsvc._frameworks.keras.kinds import class_word, is_keras_model, is_stock
from weightsvc._frameworks.keras.variables import own_name
from weightsvc._restore.model import LiveModel, LiveVariable
from weightsvc._restore.scopes import Address, ScopeRule, number_of, without_number


class AutomaticNames:
    """The names that Keras could have given to the layers of one model, in any process."""

    def __init__(self, model: LiveModel) -> None:
        words = {class_word(layer) for _, layer in model.layers}
        if any(is_keras_model(layer) for _, layer in model.layers):
            # This is tf-keras's word for a functional model.
            words.add("model")
        any_word = "|".join(map(re.escape, sorted(words)))
        self._name = re.compile(rf"({any_word})(_[1-9]\d*)?")
        # A wrapper may put a word of its own first, as in `forward_lstm_1`.
        self._numbered = re.compile(rf"(?<![^/_])({any_word}|[vV]ariable)_\d+(?=/|\Z)")

    def includes(self, name: str) -> bool:
        return self._name.fullmatch(name) is not None

    def along(self, scope: str) -> list[str]:
        """Return the segments of a scope that are automatic names."""
        return list(filter(self.includes, scope.split("/")))

    def unnumbered(self, name: str) -> str:
        """Return a scope or a variable's name without the numbers of the automatic names in it."""
        return self._numbered.sub(r"\1", name)

    def by_pattern(self, scopes: Iterable[str]) -> dict[str, set[str]]:
        """Group the scopes that differ only in automatic numbers, under what they have in common."""
        groups = defaultdict(set)
        for scope in scopes:
            groups[self.unnumbered(scope)].add(scope)
        return groups


class StoredLayers:
    """The layers of a source, each by the scope that has Keras's name for it.

    That is the scope under which it is listed, except in TensorFlow's files. Those may list a variable by its
    position, and record the name that it was made with beside that.
    """

    def __init__(self, source: Checkpoint) -> None:
        self._source = source
        self._own_names = {node.variable: node.own_name for node in object_graph_of(source)}
        self.variables: dict[str, list[Variable]] = defaultdict(list)
        for stored in source.values():
            self.variables[self.layer_of(stored)].append(stored)

    def layer_of(self, stored: Variable) -> str:
        return (self._own_names.get(stored) or stored.name).rpartition("/")[0]

    def name_for(self, name: str, variable: LiveVariable) -> str:
        """Return what this source would call the layer of a live variable, had it been written from that."""
        return (own_name(variable.first_shard) if self._own_names else name).rpartition("/")[0]

    def around(self, found: Collection[Variable]) -> list[str]:
        """Return the layers of the innermost object that holds all these variables."""
        paths = [stored.key.rpartition("/")[0].strip("/") for stored in found]
        path = posixpath.commonpath(paths) if paths else ""
        return [layer for layer, (stored, *_) in self.variables.items() if relative_to(stored.key, path)]

    def within(self, scope: str) -> list[str]:
        """Return the layers that lie in a scope, which may also be a path of attributes."""
        path = join(scope_of(self._source), scope)
        return [
            layer
            for layer, (stored, *_) in self.variables.items()
            if relative_to(stored.name, scope) or (self._own_names and relative_to(stored.key, path))
        ]


def with_stored_numbers(scope: ScopeRule, model: LiveModel) -> ScopeRule:
    """Return a rule like `scope` that leads each renumbered layer to its name in the source."""
    automatic = AutomaticNames(model)
    places = scope.places
    layers = dict(model.layers)
    stored_names = {}
    for key in {key for key in places if key in layers and not is_stock(layers[key])}:
        names = _stored_names_within(key, places[key], model, layers, automatic)
        # If the user has paired a layer otherwise, the others of its class are not guessed at.
        overruled = set()
        for other, place in places.items():
            ours, theirs = other.rpartition("/")[2], place.name.rpartition("/")[2]
            if relative_to(other, key) and automatic.includes(theirs) and names.get(ours, theirs) != theirs:
                overruled.add(without_number(ours))
        stored_names[key] = {name: names[name] for name in names if without_number(name) not in overruled}
    return scope.with_stored_names(stored_names)


def _stored_names_within(
    key: str, place: Address, model: LiveModel, layers: Mapping[str, Any], automatic: AutomaticNames
) -> dict[str, str]:
    """Map the automatic names within a scope of the model to those within its place in the source."""
    variables = {}
    for variable in model.variables:
        for name in variable.names:
            if relative_to(name, key):
                variables[name] = variable
    scopes = {name.rpartition("/")[0] for name in variables}
    # The matchers overlook the numbers within a stock layer, so only the others need new names.
    outer = _by_kind((_without_stock_insides(each, layers) for each in scopes), key, automatic)
    if not outer:
        return {}
    # Formats differ in the layers that a weight's name mentions. An .h5 file has the outermost one, and then
    # the scopes in which the weight was made.
    as_in_h5 = set()
    for name, variable in variables.items():
        outermost = name[len(key) :].lstrip("/").partition("/")[0]
        as_in_h5 |= {outermost, own_name(variable.first_shard).rpartition("/")[0]}
    spellings = [_by_kind(scopes, key, automatic), outer, _by_kind(as_in_h5, "", automatic)]
    stored = StoredLayers(place.checkpoint)
    stored_scopes = stored.within(place.name)
    if tree := state_tree_of(place.checkpoint):
        # tf-keras records no names within a subclassed model. Such layers go by place, and are not counted.
        nameless = set(map(stored.layer_of, tree.nameless_below("")))
        stored_scopes = [each for each in stored_scopes if each not in nameless]
        if nameless:
            patterns = automatic.by_pattern(relative_to(each, place.name) or "" for each in stored_scopes)
            named = [
                each for each in scopes if automatic.unnumbered(relative_to(each, key) or "") in patterns
            ]
            spellings.append(_by_kind(named, key, automatic))
    theirs = _by_kind(stored_scopes, place.name, automatic)

    stored_names: dict[str, str] = {}
    for kind, names in outer.items():
        for ours in spellings:
            if differ_by_one_amount(ours[kind], theirs[kind]):
                pairs = zip(ours[kind], theirs[kind], strict=True)
                stored_names |= {our: their for our, their in pairs if our in names and our != their}
                break
    return stored_names


def _without_stock_insides(scope: str, layers: Mapping[str, Any]) -> str:
    segments = scope.split("/")
    for end in range(len(segments)):
        if is_stock(layers.get("/".join(segments[:end]))):
            return "/".join(segments[:end])
    return scope


def _by_kind(scopes: Iterable[str], within: str, automatic: AutomaticNames) -> dict[str, list[str]]:
    """Return the automatic names that the scopes have below `within`, by class and in order of number."""
    names = set()
    for scope in scopes:
        names.update(automatic.along(f"{scope}/".removeprefix(f"{within}/")))
    by_kind = defaultdict(list)
    for name in sorted(names, key=number_of):
        by_kind[without_number(name)].append(name)
    return by_kind


def differ_by_one_amount(ours: Sequence[str], theirs: Sequence[str]) -> bool:
    if len(ours) != len(theirs):
        return False
    return len({number_of(our) - number_of(their) for our, their in zip(ours, theirs, strict=True)}) == 1
