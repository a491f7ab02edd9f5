"""Which stored variable is this? An ordered list of matchers answers that for each name of the model.

A matcher is a function from a `Search` to an `Answer`, and changes nothing. It is asked only about the names
that no earlier matcher has answered. `by_name` is the one that every framework uses. A framework lists
it, with matchers of its own before and after it, in its `Conventions`.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from weightsvc._checkpoint.checkpoint import Checkpoint, Variable
from weightsvc._checkpoint.derived import with_slashes
from weightsvc._checkpoint.expressions import Stored
from weightsvc._restore.layouts import Converted, LayoutRule, Pattern
from weightsvc._restore.model import LiveModel, LiveVariable
from weightsvc._restore.resize import Move, ResizeRule
from weightsvc._restore.scopes import Address, ScopeRule

if TYPE_CHECKING:
    from weightsvc._restore.plan import Plan


class Wanted(NamedTuple):
    """One name of a live variable, and the address to which `scope` leads it."""

    variable: LiveVariable
    name: str
    address: Address

    @property
    def owner(self) -> Any:
        """The layer or module that has the variable under this name, or None."""
        return self.variable.owners.get(self.name)


class Match(NamedTuple):
    """A live variable, and how its value is made of the source's."""

    wanted: Wanted
    # The stored variable after which the match is named. The value may be made of further ones.
    stored: Variable
    value: Converted
    # Which elements go where, if `resize` applies.
    move: Move | None = None

    @property
    def target(self) -> LiveVariable:
        return self.wanted.variable

    @property
    def checkpoint(self) -> Checkpoint:
        return self.wanted.address.checkpoint


# What a matcher finds for a name: a stored variable, or a value that it has made of stored variables.
Found = Variable | Converted


class Ambiguity(NamedTuple):
    """A layer of the model that may stand for more than one stored layer. No restore goes ahead with one."""

    layer: str
    reason: str
    # The stored layer that it stands for if both sides are taken in order, from the first on.
    in_order: str | None


@dataclass(frozen=True)
class Answer:
    """What a matcher has found. The keys are names in the model."""

    found: Mapping[str, Found]
    # The stored variables that later matchers must not give to a name, because they belong to other
    # variables, or because what they are listed under only looks like a name.
    barred: Mapping[str, Collection[Variable]] = field(default_factory=dict)
    # Whether the model's layers lie in the order in which they were saved. An optimizer's state goes by that.
    is_in_order: bool = True
    # The names that the file's structure has decided, so that the layers' numbers do not matter.
    by_place: Collection[str] = ()
    # Further stored variables that the file holds in the place of a name, whose layer the model shares.
    copies: Mapping[str, Sequence[Variable]] = field(default_factory=dict)
    ambiguities: Sequence[Ambiguity] = ()


@dataclass(frozen=True)
class Search:
    """What a matcher is asked."""

    scope: ScopeRule
    # The names that have no answer yet.
    wanted: Sequence[Wanted]
    # What the earlier matchers have found for the other names.
    answered: Mapping[Wanted, Found]
    # Returns the variable at an address, under that name or another spelling of it.
    find: Callable[[Address], Variable | None]


Matcher = Callable[[Search], Answer]


class Excused(NamedTuple):
    """Variables that the source lacks, but that the framework's own loader would not miss."""

    variables: Sequence[LiveVariable] = ()
    # Those of them that are set to zero. The others keep their values.
    zeroed: Sequence[LiveVariable] = ()
    notes: Sequence[str] = ()


class Outcome(NamedTuple):
    """What the matchers have made of a whole model."""

    scope: ScopeRule
    # One match for each variable that was found, and the variables among those that also fit.
    matches: Sequence[Match]
    fitting: Collection[LiveVariable]
    missing: Sequence[Wanted]
    # As in `Answer`.
    by_place: Collection[str]
    # The stored variables that a match has claimed, whether it fits or not.
    used: Collection[Variable]
    is_strict: bool


class Conventions:
    """How the variables of one model are found and converted. A framework overrides what it does otherwise.

    No method may leave the model changed.
    """

    # Whether a strict restore with no scope refuses a source that has more variables than the model.
    takes_whole_source = False
    # The stored variables that the model takes, though not as variables of its own.
    also_used: Collection[Variable] = ()
    # Whether the model takes values that are no variables, so that it need not match any.
    takes_plain_values = False

    def __init__(self, model: LiveModel, layouts: LayoutRule) -> None:
        self.model = model
        self.layouts = layouts

    def with_stored_numbers(self, scope: ScopeRule) -> ScopeRule:
        """Return a rule that leads the layers that the framework has numbered to the source's numbers."""
        return scope

    def matchers(self) -> Sequence[Matcher]:
        """Return the matchers, the most certain first."""
        return [by_name]

    def usual_spelling(self, name: str, source: Checkpoint) -> str:
        """Return the spelling that all spellings of a name in a source have in common."""
        return with_slashes(name) if self.layouts.has_any_from_torch else name

    def expected_address(self, wanted: Wanted) -> Address:
        """Return the address at which an error says that a missing variable was looked for."""
        return wanted.address

    def converted(self, wanted: Wanted, stored: Variable) -> Converted:
        """Return a stored variable in the model's layout, where the user has given no pattern for it.

        Raises:
            MismatchError: The stored shape does not fit the conversion.
        """
        return Converted(Stored(stored))

    def rearranged(self, wanted: Wanted, stored: Variable, pattern: Pattern) -> Converted:
        """Return a stored variable in the model's layout, where the user has given a pattern for it."""
        return pattern.applied_to(Stored(stored))

    def doubts(
        self, matches: Sequence[Match], scope: ScopeRule, resize: ResizeRule
    ) -> Mapping[LiveVariable, str]:
        """Return the doubts, as in `Converted.doubt`, that show only when all matches are seen together."""
        return {}

    def ambiguities(self, outcome: Outcome) -> Sequence[Ambiguity]:
        """Return the layers that may have been taken for others, although their names were found."""
        return ()

    def takes_dtype(self, variable: LiveVariable, dtype: str) -> bool:
        """Tell whether a variable can be given values of this dtype with no cast."""
        return dtype == variable.dtype

    def is_single_layer(self, owner: object) -> bool:
        """Tell whether a variable's owner is one layer, and not a whole model that may hold anything."""
        return owner is not None

    def excused(self, missing: Sequence[LiveVariable], matched: Sequence[Match]) -> Excused:
        """Return those of the missing variables whose absence is no fault."""
        return Excused()

    def revised(self, plan: "Plan") -> "Plan":
        """Return the plan that holds in place of one that was made by names alone."""
        return plan

    def advice_for(self, faulty: Wanted) -> str | None:
        """Return advice for a variable that is missing or does not fit, if its cause is a known one."""
        return None


def is_named(match: Match, scope: ScopeRule, resize: ResizeRule) -> bool:
    """Tell whether `resize` or `scope` has a key for a variable or for its very layer."""
    if resize.singles_out(match.target.names):
        return True
    name = match.wanted.name
    key, _ = scope.prefixes_for(name) or ("", "")
    return bool(key) and key in (name, name.rpartition("/")[0])


def by_name(search: Search) -> Answer:
    """Match each name to the stored variable at its address."""
    return find_each(search, lambda wanted: search.find(wanted.address))


def find_each(search: Search, find: Callable[[Wanted], Found | None]) -> Answer:
    """Return the answer of a matcher that looks for one name at a time."""
    found = {}
    for wanted in search.wanted:
        result = find(wanted)
        if result is not None:
            found[wanted.name] = result
    return Answer(found)


def run_matchers(conventions: Conventions, scope: ScopeRule, wanted: Iterable[Wanted]) -> Answer:
    """Ask the matchers in turn, and return for each name the first answer that is not barred."""
    find = _finder(conventions.usual_spelling)
    waiting = list(wanted)
    answered: dict[Wanted, Found] = {}
    barred: dict[str, Collection[Variable]] = {}
    is_in_order = True
    by_place: set[str] = set()
    copies: dict[str, Sequence[Variable]] = {}
    ambiguities: list[Ambiguity] = []
    for matcher in conventions.matchers():
        if not waiting:
            break
        answer = matcher(Search(scope, waiting, answered, find))
        unanswered = []
        for each in waiting:
            found = answer.found.get(each.name)
            if found is None or found in barred.get(each.name, ()):
                unanswered.append(each)
            else:
                answered[each] = found
        waiting = unanswered
        barred |= answer.barred
        is_in_order &= answer.is_in_order
        by_place.update(answer.by_place)
        copies |= answer.copies
        ambiguities += answer.ambiguities
    all_found = {each.name: found for each, found in answered.items()}
    return Answer(all_found, barred, is_in_order, by_place, copies, ambiguities)


def _finder(usual_spelling: Callable[[str, Checkpoint], str]) -> Callable[[Address], Variable | None]:
    """Return the function for `Search.find`. Another spelling counts only if just one variable has it."""

    @functools.cache
    def names_by_spelling(checkpoint: Checkpoint) -> dict[str, list[str]]:
        names = defaultdict(list)
        for name in checkpoint:
            names[usual_spelling(name, checkpoint)].append(name)
        return names

    def find(address: Address) -> Variable | None:
        checkpoint, name = address
        if name in checkpoint:
            return checkpoint[name]
        names = names_by_spelling(checkpoint).get(usual_spelling(name, checkpoint), [])
        return checkpoint[names[0]] if len(names) == 1 else None

    return find
