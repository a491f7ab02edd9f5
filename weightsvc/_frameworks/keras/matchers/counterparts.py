"""Choosing where in a file to start following the writer's own structure.

Some files identify a variable by the path from the model to it. `scope` may put any part of the model in the
place of any part of such a file. So a matcher first finds a layer of the model and its counterpart in the
file, and then walks down from both at once.
"""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

from weightsvc._base.names import join
from weightsvc._checkpoint.checkpoint import Checkpoint, Variable, scope_of
from weightsvc._restore.matching import Ambiguity, Answer, Search, Wanted
from weightsvc._restore.model import LiveModel
from weightsvc._restore.scopes import ScopeRule


class Counterparts(NamedTuple):
    """A live layer with its scope in the model, and the full scope in a checkpoint that it stands for."""

    layer: object
    scope: str
    checkpoint: Checkpoint
    stored_scope: str


class Candidate(NamedTuple):
    """A stored variable that lies where the model has one. A shared layer lies in several places."""

    stored: Variable
    # The model's scope for the layer in this place.
    scope: str
    # As in `Answer`.
    is_by_place: bool


class Walk(NamedTuple):
    """What a walk down from one layer and its counterpart has found."""

    find: Callable[[Wanted], Sequence[Candidate]]
    # These two are as in `Answer`.
    barred: Collection[Variable]
    is_in_order: bool
    # Why the walk may be wrong about a variable, by the id of the layer that owns it.
    doubts: Mapping[int, str]


# It returns None if the file has no such place.
WalkFrom = Callable[[Counterparts], Walk | None]


def match_by_walking(root: object, model: LiveModel, search: Search, walk_from: WalkFrom) -> Answer:
    """Answer each name from the first pair of counterparts from which `walk_from` can start."""
    layers: Mapping[str, object] = {**dict(model.layers), "": root}
    walks: list[Walk] = []

    @functools.cache
    def walk_at(our_scope: str, checkpoint: Checkpoint, their_scope: str) -> Walk | None:
        if our_scope not in layers:
            return None
        stored_scope = join(scope_of(checkpoint), their_scope)
        walk = walk_from(Counterparts(layers[our_scope], our_scope, checkpoint, stored_scope))
        if walk is not None:
            walks.append(walk)
        return walk

    def walk_for(wanted: Wanted) -> Walk | None:
        """Return the first walk that has no doubt about a name, or else the first that has."""
        doubtful = None
        for our_scope, their_scope in _counterparts_for(wanted, search.scope):
            walk = walk_at(our_scope, wanted.address.checkpoint, their_scope)
            if walk is not None and id(wanted.owner) not in walk.doubts:
                return walk
            doubtful = doubtful or walk
        return doubtful

    found, barred, copies = {}, {}, {}
    by_place, ambiguities = set(), []
    for wanted in search.wanted:
        walk = walk_for(wanted)
        if walk is None:
            continue
        barred[wanted.name] = walk.barred
        layer, stored_layer = wanted.name.rpartition("/")[0], None
        if candidates := walk.find(wanted):
            first, *others = [each for each in candidates if each.scope == layer] or candidates
            found[wanted.name] = first.stored
            copies[wanted.name] = [other.stored for other in others]
            stored_layer = first.stored.name.rpartition("/")[0]
            if first.is_by_place:
                by_place.add(wanted.name)
        if reason := walk.doubts.get(id(wanted.owner)):
            ambiguities.append(Ambiguity(layer, reason, stored_layer))
    return Answer(found, barred, all(walk.is_in_order for walk in walks), by_place, copies, ambiguities)


def prefixes_of(wanted: Wanted, scope: ScopeRule) -> tuple[str, str]:
    """Return the scope of the model and that of the source that the user has paired for a name."""
    return scope.prefixes_for(wanted.name) or _remainders_of(wanted)


def _counterparts_for(wanted: Wanted, scope: ScopeRule) -> list[tuple[str, str]]:
    """Return pairs of a scope of the model and one of the source that may stand for each other."""
    prefixes, remainders = prefixes_of(wanted, scope), _remainders_of(wanted)
    if remainders == ("", ""):
        # The name stays as it is, so the whole model stands for the whole source.
        return [remainders, prefixes]
    return [prefixes, remainders]


def _remainders_of(wanted: Wanted) -> tuple[str, str]:
    """Return what remains of a name and its address without the ending that they share."""
    ours, theirs = wanted.name.split("/"), wanted.address.name.split("/")
    while ours and theirs and ours[-1] == theirs[-1]:
        del ours[-1], theirs[-1]
    return "/".join(ours), "/".join(theirs)
