"""Putting a restore plan into words: a report, or the message of an error."""

import re
from collections.abc import Collection, Iterator, Mapping

from weightsvc._base.names import abridge, near_matches, scopes_of, snake_case
from weightsvc._base.terminal import format_table
from weightsvc._checkpoint.checkpoint import Checkpoint, Variable, label_of
from weightsvc._restore.old_layouts import foreign_layout
from weightsvc._restore.plan import Miss, Plan
from weightsvc._restore.renumbering import shifted_scopes
from weightsvc._restore.report import Report
from weightsvc._restore.scopes import Address, ScopeRule

# Finding near matches takes a pass over the source for each name.
_MISSES_WITH_SUGGESTIONS = 20


def report_of(plan: Plan, carried: Collection[Variable]) -> Report:
    return Report(
        restored={match.target.name: match.stored.name for match in plan.matched},
        missing=[miss.target.name for miss in plan.missing] + plan.unbuilt,
        mismatched={match.target.name: difference for match, difference in plan.mismatched},
        skipped=[target.name for target in plan.skipped + plan.merged],
        unused=[stored.name for stored in plan.unused if stored not in carried],
        reordered={m.target.name: str(m.layout.reordering) for m in plan.matched if m.layout.reordering},
        resized={match.target.name: match.move.counts() for match in plan.matched if match.move},
        _notes=tuple(plan.notes),
    )


def doubts_about(plan: Plan, rule: ScopeRule) -> Iterator[str]:
    """Yield a warning for each way in which what fits may still be wrong."""
    if old := [
        m.target.name for m in plan.matched if m.stored.name.endswith("_W") and len(m.stored.shape) > 2
    ]:
        yield f"{abridge(old)} come from Keras 1, which does not say whether Theano has mirrored them."
    kinds = {snake_case(type(layer).__name__) for _, layer in plan.model.layers}
    for source in plan.sources if kinds and rule.locates_scopes else ():
        places = {
            scope: at.name
            for scope, _ in plan.model.layers
            if (at := rule.place_of(scope)) and at.checkpoint is source
        }
        # A layer that `scope` names, or that was found by more than its name, is as the user meant it.
        by_name: set[str] = set()
        ours_otherwise, theirs_otherwise = set(), set()
        for match in (match for match in plan.matched if match.checkpoint is source):
            if (at := rule.locate(match.target.name)) and at.name == match.stored.name:
                named = (rule.prefix_of(match.target.name) or ("", ""))[1]
                by_name.update(place for place in scopes_of([at.name]) if len(place) > len(named))
            else:
                ours_otherwise.add(match.target.name)
                theirs_otherwise.add(match.stored.name)
        with_weights = scopes_of(v.name for v in plan.model.variables if v.name not in ours_otherwise)
        ours = [place for scope, place in places.items() if scope in with_weights]
        theirs = scopes_of(name for name in source if name not in theirs_otherwise)
        if shifted := [scope for scope in shifted_scopes(ours, theirs, kinds) if scope in by_name]:
            fitting = rule.renumbered(plan.model)
            yield (
                f"Keras's automatic numbers are shifted between {plan.model.label} and {label_of(source)}, "
                f"so {abridge(shifted)} may have got the weights of other layers. "
                + (f"Taken in order, they fit with scope={fitting}" if fitting else "Name them in `scope`.")
            )


def refusal_of(plan: Plan, fitting: Mapping[str, str | None] | None) -> str:
    sources = " and ".join(map(label_of, plan.sources))
    heading = f"Cannot restore {plan.model.label} from {sources}"
    rows = _faults(plan)
    if not rows:
        return f"{heading}: `scope` leaves out all of its {len(plan.skipped)} variables."
    if plan.matched:
        verdict = "the two do not fit"
        advice = f"Adjust `scope`, or pass strict=False to restore the {len(plan.matched)} that fit."
    else:
        verdict = "no variable matches"
        advice = "`scope` says where the model's variables lie in the source; `weightsvc ls` lists a source."
    if fitting:
        advice = f"The two number their layers differently. Taken in order, they fit with scope={fitting}"
    faulty = [
        *plan.missing,
        *(Miss(m.target, Address(m.checkpoint, m.stored.name)) for m, _ in plan.mismatched),
    ]
    foreign = (foreign_layout(miss.target, _nearby(miss)) for miss in faulty[:_MISSES_WITH_SUGGESTIONS])
    advice = next(filter(None, foreign), advice)
    return f"{heading}: {verdict}.\n{format_table(rows, '  ')}\nNothing was changed. {advice}"


def _faults(plan: Plan) -> list[tuple[str, str, str]]:
    def within(checkpoint: Checkpoint) -> str:
        return f" in {label_of(checkpoint)}" if len(plan.sources) > 1 else ""

    rows = []
    for count, miss in enumerate(plan.missing):
        hint = _hint(miss) if count < _MISSES_WITH_SUGGESTIONS else ""
        detail = f"no {miss.address.name!r}{within(miss.address.checkpoint)}{hint}"
        rows.append(("missing", miss.target.name, detail))
    for match, difference in plan.mismatched:
        detail = f"{match.stored.name!r}{within(match.checkpoint)} has {difference}"
        rows.append(("mismatched", match.target.name, detail))
    for stored, layer in plan.left_over:
        rows.append(
            ("left over", layer or "(top level)", f"has no variable for the source's {stored.name!r}")
        )
    for layer in plan.unbuilt:
        rows.append(("not built", layer, "has no variables yet; call it once on an input"))
    return rows


def _nearby(miss: Miss) -> set[str]:
    """Return the leaves that the source has in the layer. For a cell, that is the layer around it."""
    layer = re.sub(r"(/\w*cell(_\d+)?)?/[^/]*\Z", "", miss.address.name)
    return {name.rpartition("/")[2] for name in miss.address.checkpoint if name.startswith(f"{layer}/")}


def _hint(miss: Miss) -> str:
    matches = near_matches(miss.address.name, miss.address.checkpoint)
    return f"; did you mean {' or '.join(map(repr, matches))}?" if matches else ""
