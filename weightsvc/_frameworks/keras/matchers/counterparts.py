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
from weightsvc._restore.matching import Answer, Search, Wanted
from weightsvc._restore.model import LiveModel
from weightsvc._restore.scopes import ScopeRule


class Walk(NamedTuple):
    """What a walk down from one layer and its counterpart has found. The last fields are as in `Answer`."""

    find: Callable[[Wanted], Variable | None]
    barred: Collection[Variable]
    is_in_order: bool
    warnings: Sequence[str] = ()


# Takes a live layer, a checkpoint and a full scope in that. It returns None if the file has no such place.
WalkFrom = Callable[[object, Checkpoint, str], Walk | None]


def match_by_walking(root: object, model: LiveModel, search: Search, walk_from: WalkFrom) -> Answer:
    """Answer each name from the first pair of counterparts from which `walk_from` can start."""
    layers: Mapping[str, object] = {**dict(model.layers), "": root}
    walks: list[Walk] = []

    @functools.cache
    def walk_at(our_scope: str, checkpoint: Checkpoint, their_scope: str) -> Walk | None:
        if our_scope not in layers:
            return None
        walk = walk_from(layers[our_scope], checkpoint, join(scope_of(checkpoint), their_scope))
        if walk is not None:
            walks.append(walk)
        return walk

    found, barred = {}, {}
    for wanted in search.wanted:
        for our_scope, their_scope in _counterparts_for(wanted, search.scope):
            walk = walk_at(our_scope, wanted.address.checkpoint, their_scope)
            if walk is None:
                continue
            barred[wanted.name] = walk.barred
            if stored := walk.find(wanted):
                found[wanted.name] = stored
            break
    warnings = [warning for walk in walks for warning in walk.warnings]
    return Answer(found, barred, all(walk.is_in_order for walk in walks), warnings)


def _counterparts_for(wanted: Wanted, scope: ScopeRule) -> list[tuple[str, str]]:
    """Return pairs of a scope of the model and one of the source that may stand for each other.

    One is the item of `scope` that applies. The other is what remains of the two names without the ending
    that they share.
    """
    ours, theirs = wanted.name.split("/"), wanted.address.name.split("/")
    while ours and theirs and ours[-1] == theirs[-1]:
        del ours[-1], theirs[-1]
    if not ours and not theirs:
        return [("", "")]
    remainders = "/".join(ours), "/".join(theirs)
    prefixes = scope.prefixes_for(wanted.name)
    return [remainders] if prefixes is None else [prefixes, remainders]
