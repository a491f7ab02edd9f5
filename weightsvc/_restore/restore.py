"""A restore from start to end: make the plan, refuse it or read all its values, and only then assign."""

import contextlib
import functools
import operator
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from weightsvc._base.errors import MismatchError
from weightsvc._checkpoint.boxes import Box, whole
from weightsvc._checkpoint.checkpoint import Checkpoint, Variable, dtype_of, read_whole
from weightsvc._checkpoint.derived import evaluate
from weightsvc._checkpoint.dtypes import Array, allocate
from weightsvc._checkpoint.expressions import Expression, Stored
from weightsvc._checkpoint.remote import RemoteArray
from weightsvc._checkpoint.selection import Selection, select_box
from weightsvc._restore.framework import Assignments, Framework, NoValuesError, ProcessGroup, StateToAssign
from weightsvc._restore.layouts import LayoutRule
from weightsvc._restore.matching import Match
from weightsvc._restore.model import LiveVariable, note_source
from weightsvc._restore.options import WITHOUT_OPTIMIZER, RestoreOptions
from weightsvc._restore.plan import Options, Plan, make_plan
from weightsvc._restore.ranks import fail_together
from weightsvc._restore.report import Report, describe_mismatch, describe_missing_state, report_of
from weightsvc._restore.resize import Move, ResizeRule
from weightsvc._restore.scopes import Scope, ScopeRule
from weightsvc._restore.since import PresentValues, bring_up_to_date, has_digests


def restore_into(
    framework: Framework,
    what: Any,
    source: Checkpoint,
    scope: Scope,
    options: RestoreOptions = WITHOUT_OPTIMIZER,
    group: ProcessGroup | None = None,
) -> tuple[Any, Report]:
    """Return the object that holds the values, and the report."""
    prepared = fail_together(group, "restore", lambda: prepare(framework, what, source, scope, options))
    for message in prepared.warnings:
        warnings.warn(message, stacklevel=3)
    if not options.dry_run:
        assign = fail_together(group, "restore", lambda: prepared.read(options.since))
        what = assign()
    return what, prepared.report


@dataclass(frozen=True)
class Prepared:
    """A restore that may go ahead, and that has changed nothing yet."""

    framework: Framework
    what: Any
    plan: Plan
    other_state: Sequence[StateToAssign]
    warnings: Sequence[str]
    report: Report

    def read(self, since: Checkpoint | None) -> Callable[[], Any]:
        """Read all values, and return the function that assigns them and returns the object that holds them.

        So a read that fails leaves the model as it was, and several models can be restored all or none.
        """
        values = _read_variables(self.plan, self.framework, since)
        self.framework.check_values(self.plan.model, values)
        read = [(state, _read_state(state, self.framework, since)) for state in self.other_state]

        def assign() -> Any:
            for state, arrays in read:
                if state.may_refuse:
                    state.assign(arrays)
            holder = self.framework.hand_over(self.what, self.plan.model, values)
            _note_sources(self.plan, self.framework)
            for state, arrays in read:
                if not state.may_refuse:
                    state.assign(arrays)
            return holder

        return assign


def prepare(
    framework: Framework,
    what: Any,
    source: Checkpoint,
    scope: Scope,
    options: RestoreOptions,
    *,
    is_part: bool = False,
) -> Prepared:
    """Plan a restore, or raise if it cannot go ahead. With `is_part` it may match nothing, as others may."""
    model = framework.walk(what)
    scope_rule = ScopeRule(scope, source, model)
    conventions = framework.conventions(what, model, LayoutRule(options.layouts, model))
    for_plan = Options(ResizeRule(options.resize, model), options.cast, options.optimizer, options.strict)
    plan = make_plan(conventions, scope_rule, for_plan)
    has_strict_faults = options.strict and (plan.missing or plan.mismatched)
    if is_part and not (plan.takes_any or plan.ambiguous or has_strict_faults):
        return Prepared(framework, what, plan, (), (), report_of(plan, (), (), ()))
    if not plan.may_go_ahead:
        raise MismatchError(describe_mismatch(plan, _suggest_renumbered_scope(plan, source)))

    other = framework.plan_other_state(what, plan)
    if options.strict and other.missing:
        raise MismatchError(describe_missing_state(plan, dict(other.missing)))
    other_state = list(other.to_assign)
    if options.optimizer:
        other_state += framework.plan_optimizer(what, plan)
    also_read = {stored for state in other_state for stored in state.stored}
    report = report_of(plan, also_read, other.notes, dict(other.missing))
    return Prepared(framework, what, plan, other_state, (*plan.warnings, *other.warnings), report)


def _suggest_renumbered_scope(plan: Plan, source: Checkpoint) -> dict[str, str | None] | None:
    """Return a `scope` that pairs numbered layers by their order, if with it nothing would be missing."""
    scope = plan.scope.renumbered(plan.model)
    if scope is None:
        return None
    attempt = make_plan(plan.conventions, ScopeRule(scope, source, plan.model), plan.options)
    if attempt.missing or attempt.ambiguous or len(attempt.matched) <= len(plan.matched):
        return None
    return scope


def _read_state(state: StateToAssign, framework: Framework, since: Checkpoint | None) -> list[Array]:
    """Return an array for each of `state.stored`."""
    if state.read:
        return state.read()
    copies: dict[Variable, PresentValues] = {}
    if since is not None:
        for stored, live in zip(state.stored, state.present, strict=False):
            # A single number is read as quickly as it is compared.
            if stored.shape and has_digests(stored):
                with contextlib.suppress(NoValuesError):
                    values = _copy_of(framework.read(live), dtype_of(stored))
                    copies[stored] = PresentValues(stored, whole(stored.shape), values)
    if since is not None and copies:
        bring_up_to_date(list(copies.values()), since)
    read = iter(read_whole(stored for stored in state.stored if stored not in copies))
    return [copies[stored].values if stored in copies else next(read) for stored in state.stored]


def _read_variables(plan: Plan, framework: Framework, since: Checkpoint | None) -> Assignments:
    """Return the new array of each shard that the plan changes."""
    values: list[tuple[Any, Array]] = []
    local = []
    for match in plan.matched:
        remotes = {
            box: remote for box, shard in match.target.shards.items() if (remote := framework.remote(shard))
        }
        if len(remotes) == len(match.target.shards) > 0:
            values += _stage(match, remotes)
        else:
            local.append(match)
    unread = [match for match in local if not match.move]
    if since is not None:
        updated = _update_present_values(unread, since, framework)
        for variable, copies in updated.items():
            shards = framework.local_shards(variable)
            values += [(shards[copy.box], copy.values) for copy in copies]
        unread = [match for match in unread if match.target not in updated]
    values += _read_shards(unread, framework)
    for match in local:
        if match.move:
            values += _read_resized(match, match.move, framework)
    for variable in plan.excused.zeroed:
        for box, shard in framework.local_shards(variable).items():
            zeros = allocate(box.shape, variable.dtype)
            zeros.fill(0)
            values.append((shard, zeros))
    return values


def _stage(match: Match, remotes: Mapping[Box, RemoteArray]) -> Iterator[tuple[Any, Any]]:
    """Send a variable's new values to the processes that have it. Yield each shard with what waits there."""

    def read(selection: Selection) -> Array:
        return evaluate([(match.value.expression, selection)])[0]

    def new_values(shard_box: Box, remote: RemoteArray, within: Box) -> Array:
        offset = tuple(map(operator.add, shard_box.offset, within.offset))
        box = Box(offset, within.shape)
        if match.move:
            return match.move.filled(box, remote.read(select_box(within)), read)
        return read(select_box(box))

    for box, remote in remotes.items():
        yield match.target.shards[box], remote.stage(functools.partial(new_values, box, remote))


def _read_shards(matches: Sequence[Match], framework: Framework) -> Iterator[tuple[Any, Array]]:
    """Yield each shard with its slice of the source. Shards that need the same values share one array."""
    shards_by_slice: dict[tuple[Expression, Box], list[Any]] = defaultdict(list)
    for match in matches:
        for box, shard in framework.local_shards(match.target).items():
            shards_by_slice[match.value.expression, box].append(shard)
    # Many variables have the same shape.
    selection_of = functools.cache(select_box)
    arrays = evaluate([(expression, selection_of(box)) for expression, box in shards_by_slice])
    for shards, array in zip(shards_by_slice.values(), arrays, strict=True):
        for shard in shards:
            yield shard, array


def _update_present_values(
    matches: Sequence[Match], since: Checkpoint, framework: Framework
) -> dict[LiveVariable, list[PresentValues]]:
    """Make the new values from copies of the present ones, for the variables that need no conversion."""
    copies: dict[LiveVariable, list[PresentValues]] = {}
    for match in matches:
        expression = match.value.expression
        if not (isinstance(expression, Stored) and has_digests(match.stored)):
            continue
        with contextlib.suppress(NoValuesError):
            copies[match.target] = [
                PresentValues(match.stored, box, _copy_of(framework.read(shard), expression.dtype))
                for box, shard in framework.local_shards(match.target).items()
            ]
    bring_up_to_date([copy for of_variable in copies.values() for copy in of_variable], since)
    return copies


def _copy_of(array: Array, dtype: str) -> Array:
    copy = allocate(array.shape, dtype)
    copy[...] = array
    return copy


def _read_resized(match: Match, move: Move, framework: Framework) -> Iterator[tuple[Any, Array]]:
    """Yield each shard with its present values, overwritten wherever the source has a value for them."""

    def read(selection: Selection) -> Array:
        return evaluate([(match.value.expression, selection)])[0]

    for box, shard in framework.local_shards(match.target).items():
        try:
            present = framework.read(shard)
        except NoValuesError as error:
            raise MismatchError(
                f"Cannot resize {match.target.name!r}: the elements that the source lacks must keep the "
                f"variable's present values, but {error}. Nothing was changed."
            ) from None
        yield shard, move.filled(box, present, read)


def _note_sources(plan: Plan, framework: Framework) -> None:
    """Remember where the values came from. A layer that is restored only in part keeps its older sources."""
    restored = {match.target for match in plan.matched}
    # These keep the sources that they have: a bearer of a variable that is not restored, or one noted below.
    keeping = {id(framework.source_bearer(other)) for other in plan.model.variables if other not in restored}
    for match in plan.matched:
        bearer = framework.source_bearer(match.target)
        note_source(bearer, match.checkpoint, replaces=id(bearer) not in keeping)
        keeping.add(id(bearer))
