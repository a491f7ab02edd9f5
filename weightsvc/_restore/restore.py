"""`restore`: plan, read, and only then assign."""

import contextlib
import functools
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from weightsvc._base.errors import MismatchError
from weightsvc._checkpoint.boxes import Box, whole
from weightsvc._checkpoint.checkpoint import Checkpoint, Variable, dtype_of, read_selections, read_whole
from weightsvc._checkpoint.dtypes import Array, allocate, cast_array
from weightsvc._checkpoint.selection import Selection, gather, select_box
from weightsvc._restore.explain import doubts_about, refusal_of, report_of
from weightsvc._restore.framework import Framework, NoValuesError
from weightsvc._restore.layouts import LayoutRule, Layouts
from weightsvc._restore.lineage import note_source
from weightsvc._restore.model import LiveVariable
from weightsvc._restore.plan import Match, Options, Plan, make_plan
from weightsvc._restore.report import Report
from weightsvc._restore.resize import Move, Resize, ResizeRule
from weightsvc._restore.scopes import Scope, ScopeRule
from weightsvc._restore.since import Held, bring_up_to_date, has_digests


def restore_into(
    framework: Framework,
    what: Any,
    source: Checkpoint,
    scope: Scope,
    *,
    strict: bool = True,
    layouts: Layouts = None,
    cast: bool = False,
    dry_run: bool = False,
    resize: Mapping[str, Resize] | None = None,
    optimizer: bool = False,
    since: Checkpoint | None = None,
) -> tuple[Any, Report]:
    """Return the object that holds the values, and the report. `weightsvc.restore` explains the arguments."""
    model = framework.walk(what)
    rule = ScopeRule(scope, source, model)
    options = Options(LayoutRule(layouts, model), ResizeRule(resize, model), cast)

    def plan_by(rule: ScopeRule) -> Plan:
        pairing = framework.pair(what, model, rule)
        plan = make_plan(model, rule, pairing, options)
        framework.review(what, plan, rule, pairing)
        return plan

    plan = plan_by(rule)
    if not plan.matched or (strict and not plan.is_complete):
        other = rule.renumbered(model)
        attempt = other and plan_by(ScopeRule(other, source, model))
        is_better = attempt and not attempt.missing and len(attempt.matched) > len(plan.matched)
        raise MismatchError(refusal_of(plan, other if is_better else None))
    carried = list(framework.other_state(what, plan, rule, options))
    if optimizer:
        carried.append(framework.optimizer_state(what, plan, rule))
    for message in [*plan.warnings, *doubts_about(plan, rule)]:
        warnings.warn(message, stacklevel=3)
    if not dry_run:
        whole_matches = [match for match in plan.matched if not match.move]
        updated = {} if since is None else _updated(whole_matches, since, framework)
        values = [
            *_read([match for match in whole_matches if match.target not in updated]),
            *_zeroed_adapters(plan),
        ]
        values += [pair for pairs in updated.values() for pair in pairs]
        values += [
            pair for match in plan.matched if match.move for pair in _moved(match, match.move, framework)
        ]
        arrays = iter(read_whole(stored for each in carried for stored in each.stored))
        what = framework.hand_over(what, model, values)
        _note_sources(plan, framework)
        for each in carried:
            each.assign([next(arrays) for _ in each.stored])
    return what, report_of(plan, {stored for each in carried for stored in each.stored})


def _note_sources(plan: Plan, framework: Framework) -> None:
    """A holder keeps its earlier sources unless all of its variables were restored."""
    restored = {match.target for match in plan.matched}
    keeping = {id(framework.holder_of(other)) for other in plan.model.variables if other not in restored}
    for match in plan.matched:
        holder = framework.holder_of(match.target)
        note_source(holder, match.checkpoint, replaces=id(holder) not in keeping)
        keeping.add(id(holder))


def _read(matches: Sequence[Match]) -> Iterator[tuple[Any, Array]]:
    """Yield each live shard with its array. Several may share one."""
    users: dict[tuple[Variable, Box], list[Match]] = defaultdict(list)
    for match in matches:
        for box in [whole(match.stored.shape)] if match.layout.reordering else match.target.shards:
            users[match.stored, box].append(match)
    # Shapes repeat.
    selection_of = functools.cache(select_box)
    arrays = read_selections([(stored, selection_of(box)) for stored, box in users])[::-1]
    for (_, box), alike in users.items():
        # Let go of after its use, so that converted copies do not pile up beside their originals.
        original = arrays.pop()
        for match in alike:
            array = _converted(original, match)
            if match.layout.reordering is None:
                yield match.target.shards[box], array
            else:
                yield from (
                    (shard, gather(array, select_box(at))) for at, shard in match.target.shards.items()
                )


def _updated(
    matches: Sequence[Match], since: Checkpoint, framework: Framework
) -> dict[LiveVariable, list[tuple[Any, Array]]]:
    """Return the new values of the variables that need no conversion, made from their present ones."""
    held: dict[LiveVariable, list[Held]] = {}
    for match in matches:
        stored, target = match.stored, match.target
        if has_digests(stored) and dtype_of(stored) == target.dtype and not match.layout.reordering:
            with contextlib.suppress(NoValuesError):
                held[target] = [
                    Held(stored, box, _copy_of(framework.read(shard), target.dtype))
                    for box, shard in target.shards.items()
                ]
    bring_up_to_date([each for shards in held.values() for each in shards], since)
    return {
        target: [(target.shards[box], values) for _, box, values in shards] for target, shards in held.items()
    }


def _copy_of(array: Array, dtype: str) -> Array:
    copy = allocate(array.shape, dtype)
    copy[...] = array
    return copy


def _converted(array: Array, match: Match) -> Array:
    if dtype_of(match.stored) != match.target.dtype:
        array = cast_array(array, match.target.dtype, match.stored.name)
    if match.layout.reordering is None:
        return array
    reordered = match.layout.reordering.apply(array)
    return _copy_of(reordered, match.target.dtype)


def _moved(match: Match, move: Move, framework: Framework) -> Iterator[tuple[Any, Array]]:
    reordered = _converted(match.stored[...], match) if match.layout.reordering else None

    def read(selection: Selection) -> Array:
        if reordered is not None:
            return gather(reordered, selection)
        return _converted(read_selections([(match.stored, selection)])[0], match)

    for box, shard in match.target.shards.items():
        try:
            present = framework.read(shard)
        except NoValuesError as error:
            raise MismatchError(
                f"Cannot resize {match.target.name!r}: what has no source keeps the model's value, but "
                f"{error}. Nothing was changed."
            ) from None
        yield shard, move.filled(box, present, read)


def _zeroed_adapters(plan: Plan) -> Iterator[tuple[Any, Array]]:
    """Only the second factor: with both at zero, as Keras's loader leaves them, neither gets a gradient."""
    for target in plan.merged:
        for box, shard in target.shards.items() if target.name.endswith("_b") else ():
            zeros = allocate(box.shape, target.dtype)
            np.copyto(zeros, 0, casting="unsafe")
            yield shard, zeros
