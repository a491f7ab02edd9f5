"""Finding the layers that an automatic name may have led to their neighbour's weights.

`dense_1` is the second Dense in one process, and the first in a process that has made another before. So a
match by such a name stands only if nothing speaks against it. This module looks at the finished matches, and
so serves every format. It compares the layers of a family, whose names differ only in automatic numbers.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from weightsvc._base.names import join, relative_to, scopes_of
from weightsvc._checkpoint.boxes import Shape
from weightsvc._checkpoint.checkpoint import Checkpoint, Variable
from weightsvc._formats.keras import keras2
from weightsvc._frameworks.keras import private as keras_private
from weightsvc._frameworks.keras.kinds import derives_from
from weightsvc._frameworks.keras.matchers.counterparts import prefixes_of
from weightsvc._frameworks.keras.numbering import AutomaticNames, StoredLayers
from weightsvc._frameworks.keras.stored_order import StoredOrder
from weightsvc._frameworks.keras.variables import own_name
from weightsvc._restore.matching import Ambiguity, Match, Outcome, Wanted
from weightsvc._restore.model import LiveModel
from weightsvc._restore.scopes import number_of, without_number


@dataclass(eq=False)
class _Layer:
    """A layer of the model that has weights of its own, and what the matchers have found for it."""

    scope: str
    # What the source would call it.
    spelling: str
    # One of its variables.
    wanted: Wanted
    # The scopes of the model and of the source that the user has paired, and within which it lies.
    prefixes: tuple[str, str]
    # The automatic names on the way from there to the layer.
    automatic_names: list[str]
    shapes: list[Shape] = field(default_factory=list)
    # The stored layer that was found for it, and a match from there.
    stored: str | None = None
    match: Match | None = None
    gets_values: bool = False
    gets_all_values: bool = True
    is_by_place: bool = False

    @property
    def name(self) -> str:
        """The innermost of the automatic names. A cell's does not count, since Keras 3 never numbers it."""
        return next((name for name in reversed(self.automatic_names) if "_cell" not in name), "")

    def is_named_in(self, stored: str | None) -> bool:
        return stored is not None and self.name in stored.split("/")


class _Family(NamedTuple):
    """Layers whose names differ only in automatic numbers. Each side is in the order of those."""

    ours: Sequence[_Layer]
    # The stored ones with their weights, and those of them that no variable has claimed.
    theirs: Mapping[str, Sequence[Variable]]
    spare: Sequence[str]
    # The model's further layers of this family, which `scope` leaves out or leads elsewhere.
    set_aside: Collection[str]
    # Whether nothing was found for one of ours.
    has_missing: bool

    def fits(self, layer: _Layer) -> bool:
        return layer.gets_all_values or _shapes_of(self.theirs.get(layer.stored or "", ())) == layer.shapes

    def lookalikes_of(self, layer: _Layer) -> list[str]:
        """Return the stored layers that would fit a layer, beside the one that was found for it."""
        others = [name for name in self.theirs if name != layer.stored]
        return [name for name in others if _shapes_of(self.theirs[name]) == layer.shapes]


def ambiguous_layers(outcome: Outcome, model: LiveModel) -> list[Ambiguity]:
    """Return all layers of each family in which one may have been taken for another."""
    automatic = AutomaticNames(model)
    if not any(automatic.along(_scope_of(name)) for variable in model.variables for name in variable.names):
        return []
    stored_in = functools.cache(StoredLayers)
    layers = _layers_in(outcome, automatic, stored_in)
    numbered = [layer for layer in layers.values() if layer.automatic_names]
    if all(layer.is_by_place for layer in numbered):
        return []
    moved = set(_moved_scopes(layers, model, outcome))
    families = list(_families_of(numbered, model, outcome, automatic, stored_in))
    # Another build renumbers all layers of a class. So beside one that has kept its number, a new one is new.
    kinds_kept = set()
    for family in families:
        for layer in family.ours:
            if layer.is_named_in(layer.stored) and family.fits(layer) and not _describe_shift(layer, family):
                kinds_kept.add(without_number(layer.name))

    ambiguities = []
    for family in families:
        reasons = {}
        for layer in family.ours:
            if not layer.is_by_place:
                reasons[layer] = (
                    _describe_shift(layer, family)
                    or _describe_better_fit(layer, family, kinds_kept)
                    or _describe_move(layer, family, moved)
                    or (None if outcome.is_strict else _describe_namesake(layer, family))
                )
        if any(reasons.values()):
            in_order = (_scope_of(stored.name) for stored, *_ in family.theirs.values())
            for layer in family.ours:
                reason = reasons.get(layer) or "is numbered along with the others"
                ambiguities.append(Ambiguity(layer.scope, reason, next(in_order, None)))
    return ambiguities


# The four things that speak against a match by an automatic name.


def _describe_shift(layer: _Layer, family: _Family) -> str | None:
    """Object if more or fewer layers come before this one than before the stored one."""
    if layer.stored is None or not layer.gets_values or not (family.spare or family.has_missing):
        return None
    spare = sum(_numbers_in(name) < _numbers_in(layer.stored) for name in family.spare)
    missing = sum(other.stored is None for other in family.ours[: family.ours.index(layer)])
    set_aside = sum(_numbers_in(scope) < _numbers_in(layer.spelling) for scope in family.set_aside)
    if missing <= spare <= missing + set_aside:
        return None
    has_unique_shapes = all(other is layer or other.shapes != layer.shapes for other in family.ours)
    if has_unique_shapes and family.fits(layer) and not family.lookalikes_of(layer):
        return None
    return f"would get {layer.stored!r}, but Keras's automatic numbers are shifted between the two"


def _describe_better_fit(layer: _Layer, family: _Family, kinds_kept: Collection[str]) -> str | None:
    """Object if a layer is not restored, although a stored one that has no better use would fit it."""
    if family.fits(layer):
        return None
    taken = {other.stored for other in family.ours if family.fits(other)}
    if layer.stored is None and without_number(layer.name) in kinds_kept:
        taken.update(family.spare)
    misfits = {other.stored for other in family.ours}
    for name in family.lookalikes_of(layer):
        if name not in taken and (name in family.spare or name in misfits):
            return f"would not be restored, but may be {name!r} under another automatic number"
    return None


def _describe_move(layer: _Layer, family: _Family, moved: set[str]) -> str | None:
    """Object if a layer lies elsewhere among its siblings than the stored one, and another would fit too."""
    has_moved = not moved.isdisjoint(scopes_of([layer.wanted.name]))
    if has_moved and layer.gets_values and family.lookalikes_of(layer):
        return f"would get {layer.stored!r} by its automatic number, but that layer lies in another place"
    return None


def _describe_namesake(layer: _Layer, family: _Family) -> str | None:
    """Object if a renumbered layer also has a namesake, as it would after losing a layer and gaining one.

    That reading leaves the new layer missing, so a strict restore rules it out.
    """
    if layer.stored is None or layer.is_named_in(layer.stored):
        return None
    for name in family.theirs:
        if layer.is_named_in(name):
            return f"is {layer.stored!r} by its place, but {name!r} by its automatic number"
    return None


# Gathering the layers and their families.


def _layers_in(
    outcome: Outcome, automatic: AutomaticNames, stored_in: Callable[[Checkpoint], StoredLayers]
) -> dict[str, _Layer]:
    """Return the layers that `scope` leads somewhere, by their scopes."""
    layers: dict[str, _Layer] = {}
    matches = {match.wanted: match for match in outcome.matches}
    for wanted in (*matches, *outcome.missing):
        scope = _scope_of(wanted.name)
        if scope not in layers:
            prefixes = prefixes_of(wanted, outcome.scope)
            names = automatic.along(relative_to(scope, prefixes[0]) or "")
            spelling = stored_in(wanted.address.checkpoint).name_for(wanted.name, wanted.variable)
            layers[scope] = _Layer(scope, spelling, wanted, prefixes, names)
        layer = layers[scope]
        layer.shapes = sorted([*layer.shapes, wanted.variable.shape])
        layer.gets_values |= wanted.variable in outcome.fitting
        layer.gets_all_values &= wanted.variable in outcome.fitting
        if wanted in matches and layer.match is None:
            layer.match = matches[wanted]
            layer.stored = stored_in(layer.match.checkpoint).layer_of(layer.match.stored)
            layer.is_by_place = wanted.name in outcome.by_place
    return layers


def _families_of(
    layers: Sequence[_Layer],
    model: LiveModel,
    outcome: Outcome,
    automatic: AutomaticNames,
    stored_in: Callable[[Checkpoint], StoredLayers],
) -> Iterator[_Family]:
    """Yield the families within each pair of scopes that the user has given."""

    @functools.cache
    def live_by_pattern(source: Checkpoint) -> dict[str, set[str]]:
        return automatic.by_pattern(stored_in(source).name_for(each.name, each) for each in model.variables)

    parts = defaultdict(list)
    for layer in sorted(layers, key=lambda layer: _numbers_in(layer.spelling)):
        parts[layer.wanted.address.checkpoint, layer.prefixes].append(layer)
    for (source, (_, prefix)), part in parts.items():
        stored = stored_in(source)
        # TensorFlow's files have no name for a nested model, so what was found has to show which is meant.
        found = [layer.match.stored for layer in part if layer.match]
        stored_by_pattern = automatic.by_pattern(stored.within(prefix) or stored.around(found))
        families = defaultdict(list)
        for layer in part:
            families[automatic.unnumbered(layer.spelling)].append(layer)
        for pattern, ours in families.items():
            patterns = {automatic.unnumbered(spelling) for layer in ours for spelling in _spellings_of(layer)}
            names = [name for each in patterns for name in stored_by_pattern[each]]
            theirs = {name: stored.variables[name] for name in sorted(names, key=_numbers_in)}
            spare = [name for name in theirs if not any(each in outcome.used for each in theirs[name])]
            set_aside = live_by_pattern(source)[pattern] - {layer.spelling for layer in ours}
            yield _Family(ours, theirs, spare, set_aside, any(layer.stored is None for layer in ours))


def _spellings_of(layer: _Layer) -> list[str]:
    """Return what the source calls a layer, and what else it may call those of its family."""
    address = _scope_of(layer.wanted.address.name)
    spellings = [address]
    if layer.spelling != layer.scope:
        spellings.append(layer.spelling)
    if layer.stored is not None:
        spellings.append(layer.stored)
    elif made_in := _scope_of(own_name(layer.wanted.variable.first_shard)):
        # TensorFlow's files have the first of these, and .h5 files the second.
        spellings += [made_in, keras2.scope_name(address.partition("/")[0], made_in)]
    return spellings


def _shapes_of(variables: Iterable[Variable]) -> list[Shape]:
    return sorted(variable.shape for variable in variables)


def _scope_of(name: str) -> str:
    return name.rpartition("/")[0]


@functools.lru_cache(4096)
def _numbers_in(scope: str) -> tuple[int, ...]:
    return tuple(map(number_of, scope.split("/")))


def _moved_scopes(layers: Mapping[str, _Layer], model: LiveModel, outcome: Outcome) -> Iterator[str]:
    """Yield the numbered layers that lie in another order than they are known to have in the source."""
    # For each scope, the first layer at or below it that was found. A shared one has no single place.
    first_below: dict[str, _Layer] = {}
    for layer in layers.values():
        if layer.match is not None and len(layer.wanted.variable.names) == 1:
            for scope in scopes_of([layer.wanted.name]):
                first_below.setdefault(scope, layer)
    order_in = functools.cache(StoredOrder)

    for scope, parent in model.layers:
        if not derives_from(parent, "Sequential", "Functional"):
            continue
        # The siblings that `scope` leads to one place together, in the order of the model.
        rows: dict[tuple[Checkpoint, tuple[str, str]], dict[str, Variable]] = defaultdict(dict)
        for child in keras_private.sublayers_of(parent):
            first = first_below.get(join(scope, child.name))
            if first and first.match and relative_to(join(scope, child.name), first.prefixes[0]):
                rows[first.match.checkpoint, first.prefixes][child.name] = first.match.stored
        for (source, (key, _)), row in rows.items():
            for name in order_in(source).moved_among(row, outcome.scope.stored_names_within(key)):
                if name in first_below[join(scope, name)].automatic_names:
                    yield join(scope, name)
