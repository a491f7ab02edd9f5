"""Checking the layers of a Keras model that a tf.Module holds.

A module's variables are named by their paths of attributes. Within a Keras model such a path only counts the
layers, as in `net/layer_with_weights-1/kernel`, so it leads to a neighbour when a layer comes or goes. The
names that the variables were made with show when that has happened.
"""

import functools
import re
from collections.abc import Iterator

from weightsvc._base.names import join, relative_to
from weightsvc._checkpoint.checkpoint import Checkpoint, Variable, aliases_of, full_name_of, scope_of
from weightsvc._formats.tensorflow.object_graph import object_graph_of
from weightsvc._frameworks.keras.matchers.counterparts import prefixes_of
from weightsvc._frameworks.keras.numbering import AutomaticNames
from weightsvc._frameworks.keras.variables import own_name, saved_name, with_its_layer
from weightsvc._restore.matching import Ambiguity, Match, Outcome
from weightsvc._restore.model import LiveModel

# Matches a path up to its first layer's number, as "net/layer_with_weights-" in "net/layer_with_weights-1".
_LIST_OF_LAYERS = re.compile(r"(.*?/)??(layer_with_weights-|_layers/|_operations/)(?=\d)")


def misplaced_layers(outcome: Outcome, model: LiveModel) -> Iterator[Ambiguity]:
    """Yield the layers that were found by a position in which the source seems to have another layer."""
    if not model.layers:
        return
    automatic = AutomaticNames(model)
    own_names_in = functools.cache(_own_names_in)

    @functools.cache
    def has_other_length(source: Checkpoint, stored_list: str) -> bool:
        if any(wanted.address.name.startswith(stored_list) for wanted in outcome.missing):
            return True
        path = join(scope_of(source), stored_list)
        unused = (stored for stored in source.values() if stored not in outcome.used)
        return any(stored.key.startswith(path) or full_name_of(stored).startswith(path) for stored in unused)

    for match in outcome.matches:
        stored_list = _stored_list_of(match, outcome)
        if stored_list is None or match.wanted.name in outcome.by_place:
            continue
        own_names = own_names_in(match.checkpoint)
        ours = {with_its_layer(name_of(match.target.first_shard)) for name_of in (own_name, saved_name)}
        theirs = own_names.get(match.stored)
        if theirs is None or theirs in ours:
            continue
        is_renumbered = automatic.unnumbered(theirs) in map(automatic.unnumbered, ours)
        has_moved = not is_renumbered and not ours.isdisjoint(own_names.values())
        if has_moved or has_other_length(match.checkpoint, stored_list):
            layer, stored_layer = (name.rpartition("/")[0] for name in (match.wanted.name, match.stored.name))
            reason = f"has {min(ours)!r}, but the source has {theirs!r} in its place"
            yield Ambiguity(layer, reason, stored_layer)


def _stored_list_of(match: Match, outcome: Outcome) -> str | None:
    """Return the path of the list in which a match was sought, unless `scope` has named its position."""
    _, prefix = prefixes_of(match.wanted, outcome.scope)
    found = _LIST_OF_LAYERS.match(relative_to(match.wanted.address.name, prefix) or "")
    return join(prefix, found[0]) if found else None


def _own_names_in(source: Checkpoint) -> dict[Variable, str]:
    """Return the names that the variables were made with. `save` keeps each as an alias, if it is unique."""
    names = {node.variable: node.own_name for node in object_graph_of(source) if node.variable is not None}
    if not names:
        names = {stored: aliases_of(stored)[0] for stored in source.values() if aliases_of(stored)}
    return {stored: with_its_layer(name) for stored, name in names.items() if name}
