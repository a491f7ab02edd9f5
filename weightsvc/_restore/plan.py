"""The planner, which decides what a restore will do.

It changes nothing. The only values that it reads are those of a weight that the model ties and that the
source has under several names, to see whether they agree, and those that a framework needs to revise a plan.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from weightsvc._base.errors import MismatchError
from weightsvc._base.names import join, relative_to
from weightsvc._checkpoint.checkpoint import (
    Checkpoint,
    Variable,
    dtype_of,
    is_quantised,
    read_selections,
    scope_of,
)
from weightsvc._checkpoint.derived import dropped_from, is_counter, left_out_of
from weightsvc._checkpoint.dtypes import can_cast, to_bytes
from weightsvc._checkpoint.expressions import Stored, cast_to
from weightsvc._checkpoint.selection import select_all, select_box
from weightsvc._restore.layouts import Converted
from weightsvc._restore.matching import (
    Ambiguity,
    Conventions,
    Excused,
    Found,
    Match,
    Outcome,
    Wanted,
    run_matchers,
)
from weightsvc._restore.model import LiveModel, LiveVariable
from weightsvc._restore.resize import OVERLAP, ResizeRule, move_for
from weightsvc._restore.scopes import Address, ScopeRule


class Options(NamedTuple):
    """The arguments of `restore` that bear on a plan, beside `scope` and `layouts`."""

    resize: ResizeRule
    cast: bool
    optimizer: bool | None
    strict: bool = True


class Mismatch(NamedTuple):
    match: Match
    # How the two sides differ. It completes "The stored variable has ...".
    difference: str


class LeftOver(NamedTuple):
    """A stored variable that belongs to what is restored, but that the model has no place for."""

    stored: Variable
    # What an error calls the part of the model that it belongs to.
    place: str


@dataclass(frozen=True)
class Plan:
    """What a restore will do. Each variable of the model is in exactly one of the first five fields."""

    matched: Sequence[Match]
    mismatched: Sequence[Mismatch]
    missing: Sequence[Wanted]
    excused: Excused
    # The variables that `scope` leaves alone.
    skipped: Sequence[LiveVariable]
    # The layers that have no variables yet, though the source may hold some for them.
    unbuilt: Sequence[str]
    # The stored variables that nothing asks for, and those of them that make a strict restore fail.
    unused: Sequence[Variable]
    left_over: Sequence[LeftOver]
    # The layers that make any restore fail, because they may get the weights of others.
    ambiguous: Sequence[Ambiguity]
    # Whether the model's layers lie in the order in which they were saved.
    is_in_order: bool
    warnings: Sequence[str]
    # What the plan was made from.
    conventions: Conventions
    scope: ScopeRule
    options: Options

    @property
    def model(self) -> LiveModel:
        return self.conventions.model

    @property
    def refuses_extras(self) -> bool:
        """Whether it is a fault that the source holds anything more than the model."""
        return self.options.strict and self.conventions.takes_whole_source and not self.scope.is_given

    @property
    def extras(self) -> list[Variable]:
        """The stored variables outside the restored layers that make this restore fail."""
        if not (self.refuses_extras and self.matched and self.unused):
            return []
        # What a recipe leaves out is not among the source's values, and so is no fault.
        listed = set(self.scope.sources[0].values()) - {stored for stored, _ in self.left_over}
        return [stored for stored in self.unused if stored in listed and _matters(stored)]

    @property
    def takes_any(self) -> bool:
        """Whether the model gets anything of the source."""
        return bool(self.matched) or self.conventions.takes_plain_values

    @property
    def may_go_ahead(self) -> bool:
        if self.ambiguous or not self.takes_any:
            return False
        has_faults = self.mismatched or self.missing or self.unbuilt or self.left_over or self.extras
        return not (self.options.strict and has_faults)


def make_plan(conventions: Conventions, scope: ScopeRule, options: Options) -> Plan:
    """Return what a restore will do."""
    return conventions.revised(plan_by_names(conventions, scope, options))


def plan_by_names(conventions: Conventions, scope: ScopeRule, options: Options) -> Plan:
    """Match the model's variables, check their shapes and dtypes, and list what is missing or left over."""
    model = conventions.model
    scope = conventions.with_stored_numbers(scope)
    wanted, skipped_names = _locate_names(model, scope)
    answer = run_matchers(conventions, scope, wanted)
    matches = [
        _match(each, answer.found[each.name], conventions) for each in wanted if each.name in answer.found
    ]
    for each in wanted:
        matches += [_match(each, copy, conventions) for copy in answer.copies.get(each.name, ())]

    # A variable with several names gets its value from the first that was found.
    first_matches: dict[LiveVariable, Match] = {}
    for match in matches:
        first_matches.setdefault(match.target, match)
    first_misses: dict[LiveVariable, Wanted] = {}
    for each in wanted:
        if each.variable not in first_matches:
            first_misses.setdefault(each.variable, each)

    matched, mismatched = _sort_by_fit(list(first_matches.values()), conventions, scope, options)
    excused = conventions.excused(list(first_misses), matched)
    skipped = [each for each in model.variables if each not in first_matches and each not in first_misses]
    for variable in excused.variables:
        del first_misses[variable]

    used = {stored for match in first_matches.values() for stored in match.value.expression.variables()}
    copies, conflicts = _compare_tied(matches, matched)
    used.update(copies, conventions.also_used)
    unused = [stored for stored in _all_stored(scope.sources) if stored not in used]
    left_over = [LeftOver(other.stored, _describe_tie(first, other)) for first, other in conflicts]
    used.update(stored for stored, _ in left_over)
    if unused or any(map(dropped_from, scope.sources)):
        left_over += _left_over_in_layers(matches, skipped_names, used, conventions, scope)

    outcome = Outcome(
        scope=scope,
        matches=list(first_matches.values()),
        fitting={match.target for match in matched},
        missing=list(first_misses.values()),
        by_place=answer.by_place,
        used=used,
        is_strict=options.strict,
    )
    ambiguous = {each.layer: each for each in (*conventions.ambiguities(outcome), *answer.ambiguities)}

    return Plan(
        matched=tuple(matched),
        mismatched=tuple(mismatched),
        missing=tuple(first_misses.values()),
        excused=excused,
        skipped=tuple(skipped),
        unbuilt=tuple(layer for layer in model.unbuilt if _may_hold_variables_for(layer, scope)),
        unused=tuple(unused),
        left_over=tuple(left_over),
        ambiguous=tuple(ambiguous.values()),
        is_in_order=answer.is_in_order,
        warnings=tuple(_describe_conflict(first, other) for first, other in conflicts),
        conventions=conventions,
        scope=scope,
        options=options,
    )


def _locate_names(model: LiveModel, scope: ScopeRule) -> tuple[list[Wanted], list[str]]:
    """Return the model's names that `scope` leads somewhere, and those that it leaves alone."""
    wanted, skipped = [], []
    for variable in model.variables:
        for name in variable.names:
            address = scope.locate(name)
            if address is None:
                skipped.append(name)
            else:
                wanted.append(Wanted(variable, name, address))
    return wanted, skipped


def _match(wanted: Wanted, found: Found, conventions: Conventions) -> Match:
    """Return what a matcher found as a match, in the layout of the model."""
    if isinstance(found, Converted):
        return Match(wanted, next(found.expression.variables()), found)
    pattern = conventions.layouts.pattern_for(wanted.name)
    try:
        if pattern:
            value = conventions.rearranged(wanted, found, pattern)
        else:
            value = conventions.converted(wanted, found)
    except MismatchError as error:
        value = Converted(Stored(found), doubt=f"a layout that cannot be converted: {error}")
    return Match(wanted, found, value)


def _all_stored(sources: Sequence[Checkpoint]) -> Collection[Variable]:
    """Return each variable of the sources once, including those that a recipe left out."""
    return dict.fromkeys(stored for source in sources for stored in (*source.values(), *left_out_of(source)))


def _may_hold_variables_for(layer: str, scope: ScopeRule) -> bool:
    if not scope.locates_scopes:
        return True
    address = scope.locate(layer)
    return address is not None and any(relative_to(name, address.name) for name in address.checkpoint)


def _sort_by_fit(
    matches: Sequence[Match], conventions: Conventions, scope: ScopeRule, options: Options
) -> tuple[list[Match], list[Mismatch]]:
    """Return the matches that fit their variables, with `resize` and `cast` applied, and the others."""
    doubts = conventions.doubts(matches, scope, options.resize)
    matched, mismatched = [], []
    for match in matches:
        match, shape_fault = _fit_shape(match, options.resize)
        match, dtype_fault = _fit_dtype(match, conventions, options.cast)
        doubt = match.value.doubt or doubts.get(match.target)
        if doubt or shape_fault or dtype_fault:
            mismatched.append(Mismatch(match, "; ".join(filter(None, (shape_fault, doubt, dtype_fault)))))
        else:
            matched.append(match)
    return matched, mismatched


def _fit_shape(match: Match, rule: ResizeRule) -> tuple[Match, str | None]:
    """Return the match with the move that `resize` asks for, and how the shapes still differ."""
    shape, needed = match.value.expression.shape, match.target.shape
    resize = rule.way_for(match.target.names)
    if resize is not None and not (resize == OVERLAP and shape == needed):
        move = move_for(resize, shape, needed)
        if isinstance(move, str):
            return match, f"shape {shape} in the source, {needed} in the model, and {move}"
        return match._replace(move=move), None
    if shape == needed:
        return match, None
    converted = f" and {shape} after '{match.value.layout}'" if match.value.layout else ""
    return match, f"shape {match.stored.shape} in the source{converted}, {needed} in the model"


def _fit_dtype(match: Match, conventions: Conventions, may_cast: bool) -> tuple[Match, str | None]:
    """Return the match with the cast that it needs and may have, and how the dtypes still differ."""
    expression, needed = match.value.expression, match.target.dtype
    if conventions.takes_dtype(match.target, expression.dtype):
        return match, None
    difference = f"dtype {expression.dtype} in the source, {needed} in the model"
    if any(map(is_quantised, expression.variables())):
        return (
            match,
            f"{difference} (it is quantised, and no cast applies its scales: pass scaled values as a source)",
        )
    if not can_cast(expression.dtype, needed):
        return match, difference
    if not may_cast:
        return match, f"{difference} (cast=True converts it)"
    return match._replace(value=match.value._replace(expression=cast_to(expression, needed))), None


def _compare_tied(
    matches: Sequence[Match], matched: Sequence[Match]
) -> tuple[set[Variable], list[tuple[Match, Match]]]:
    """Compare what the source has under the several names of each tied weight or shared layer.

    Returns:
        The stored variables that only repeat the first one's values, and so count as used. Then the pairs of
        a first match and a later one that differ, of which the model can hold only one.
    """
    first_matches = {match.target: match for match in matched}
    copies: set[Variable] = set()
    conflicts = []
    for match in matches:
        first = first_matches.get(match.target)
        if first is None or match.stored == first.stored:
            continue
        used = list(first.value.expression.variables())
        others = list(match.value.expression.variables())
        pairs = zip(used, others, strict=False)
        if len(used) == len(others) and all(_are_equal(stored, other, first) for stored, other in pairs):
            copies.update(others)
        else:
            conflicts.append((first, match))
    return copies, conflicts


def _are_equal(stored: Variable, other: Variable, match: Match) -> bool:
    """Tell whether two stored variables agree in all that this process would read for the match."""
    if (stored.shape, dtype_of(stored)) != (other.shape, dtype_of(other)):
        return False
    if stored.shape == match.target.shape and not match.value.layout:
        selections = [select_box(box) for box in match.target.shards]
    else:
        selections = [select_all(stored.shape)]
    for selection in selections:
        ours, theirs = read_selections([(stored, selection), (other, selection)])
        if to_bytes(ours) != to_bytes(theirs):
            return False
    return True


def _describe_tie(first: Match, other: Match) -> str:
    if first.wanted is other.wanted:
        return f"{first.wanted.name}, which is shared and takes {first.stored.name!r},"
    return f"{other.wanted.name}, tied to {first.wanted.name},"


def _describe_conflict(first: Match, other: Match) -> str:
    return (
        f"The model ties {other.stored.name!r} to {first.stored.name!r}, but in the source the two differ. "
        f"Both get the values of {first.stored.name!r}."
    )


def _left_over_in_layers(
    matches: Sequence[Match],
    skipped_names: Sequence[str],
    used: Collection[Variable],
    conventions: Conventions,
    scope: ScopeRule,
) -> Iterator[LeftOver]:
    """Yield what a restored layer has in the source and lacks in the model, such as a bias."""
    stored_layers = _stored_by_layer(scope.sources, conventions)
    dropped_by_recipes = {source: dropped_from(source) for source in scope.sources}
    named = scope.places

    # For each layer of the model, the stored layer that each of its variables comes from, by the last
    # segment of the variable's name. A skipped variable comes from None.
    origins: dict[str, dict[str, Address | None]] = defaultdict(dict)
    # The pairs of a layer and a stored layer whose variables are compared, as an ordered set.
    compared: dict[tuple[str, Address], None] = {}
    for name in skipped_names:
        layer, _, leaf = name.rpartition("/")
        origins[layer][leaf] = None
    for match in matches:
        layer, _, leaf = match.wanted.name.rpartition("/")
        stored_name = conventions.usual_spelling(match.stored.name, match.checkpoint)
        origin = Address(match.checkpoint, stored_name.rpartition("/")[0])
        origins[layer][leaf] = origin
        if match.wanted.name in named:
            # A key for a single variable says nothing about those beside it in the source.
            continue
        # Variables at the top of a source need not belong together, unless the model is a single layer.
        if origin.name or scope_of(origin.checkpoint) or conventions.is_single_layer(match.wanted.owner):
            compared[layer, origin] = None

    settled = set(used)
    for layer, origin in compared:
        if any(relative_to(f"{layer}/", scope) is not None for scope in conventions.model.stateful):
            continue
        full_name = join(scope_of(origin.checkpoint), origin.name)
        dropped = dropped_by_recipes[origin.checkpoint].get(full_name, ())
        beside = stored_layers[origin] | {stored.name: stored for stored in dropped}
        spare = {
            leaf: stored for leaf, stored in beside.items() if stored not in settled and _matters(stored)
        }
        # The model does not lack what it was told to skip, or to take from elsewhere. The source may have
        # such a variable under another leaf, as "weight" for "kernel". So something is left over only if
        # there are more spare variables than declined ones.
        declined = {leaf for leaf, other in origins[layer].items() if other != origin}
        if len(spare) > len(declined):
            for leaf in sorted(spare.keys() - declined):
                settled.add(spare[leaf])
                yield LeftOver(spare[leaf], layer or "(top level)")


def _matters(stored: Variable) -> bool:
    """Tell whether something is lost if nothing takes a stored variable."""
    return 0 not in stored.shape and not is_counter(stored.name)


def _stored_by_layer(
    sources: Sequence[Checkpoint], conventions: Conventions
) -> dict[Address, dict[str, Variable]]:
    """Map each layer of the sources to its variables, by the last segments of their names."""
    layers: dict[Address, dict[str, Variable]] = defaultdict(dict)
    for source in sources:
        for name, stored in source.items():
            layer, _, leaf = conventions.usual_spelling(name, source).rpartition("/")
            layers[Address(source, layer)][leaf] = stored
    return layers
