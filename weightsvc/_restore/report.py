"""A plan in words: the Report that `restore` returns, or the message with which it refuses."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from weightsvc._base.names import TENSORFLOW_SCOPE, abridge, near_matches, relative_to
from weightsvc._base.terminal import format_table
from weightsvc._checkpoint.checkpoint import Checkpoint, Variable, label_of
from weightsvc._restore.plan import Plan
from weightsvc._restore.scopes import Address

# A source can hold far more than the model asked for.
_UNUSED_SHOWN = 10
# The summary leaves these counts out when they are zero.
_RARE = ("reordered", "resized")
# Only so many faults get a hint, since each hint takes a pass over the source.
_FAULTS_WITH_HINTS = 20


@dataclass(frozen=True)
class Report:
    """What a restore did, or in a dry run would do. It prints as a table."""

    restored: dict[str, str]
    """The model's name for each variable that was restored, mapped to the source's."""
    missing: list[str]
    """The model's variables and other state that the source lacks, and layers that have no variables yet."""
    mismatched: dict[str, str]
    """The model's variables whose shape or dtype differs from the source's, each with the difference."""
    skipped: list[str]
    """The model's variables that `scope` left alone."""
    unused: list[str]
    """The source's variables that nothing in the model asked for."""
    reordered: dict[str, str]
    """Those of the restored whose axes `layouts` reordered, each with its pattern."""
    resized: dict[str, tuple[int, int, int]] = field(default_factory=dict)
    """Those of the restored that `resize` changed, each with its elements that are (kept, new, dropped)."""
    _notes: tuple[str, ...] = field(default=(), compare=False)

    def __str__(self) -> str:
        rows = [
            ("status", "model", "source"),
            *(("restored", name, source + self._changes(name)) for name, source in self.restored.items()),
            *(("missing", name, "") for name in self.missing),
            *(("mismatched", name, difference) for name, difference in self.mismatched.items()),
            *(("skipped", name, "") for name in self.skipped),
            *(("unused", "", name) for name in self.unused[:_UNUSED_SHOWN]),
        ]
        if len(self.unused) > _UNUSED_SHOWN:
            rows.append(("unused", "", f"and {len(self.unused) - _UNUSED_SHOWN} more"))
        return "\n".join([format_table(rows), *self._notes, self._counts()])

    def __repr__(self) -> str:
        return f"<weightsvc.Report: {self._counts()}>"

    def _counts(self) -> str:
        counts = {status: len(names) for status, names in vars(self).items() if status != "_notes"}
        return ", ".join(f"{n} {status}" for status, n in counts.items() if n or status not in _RARE)

    def _changes(self, name: str) -> str:
        text = ""
        if name in self.reordered:
            text += f"  ({self.reordered[name]})"
        if name in self.resized:
            kept, new, dropped = self.resized[name]
            text += f"  ({kept} kept, {new} new, {dropped} dropped)"
        return text


def report_of(
    plan: Plan, other_state: Collection[Variable], notes: Sequence[str], missing_state: Collection[str]
) -> Report:
    """Return the report of a plan. `other_state` is what is read beside the model's variables."""
    # A listed variant is read as the hidden variable that has its key in TENSORFLOW_SCOPE.
    keys_read = {relative_to(stored.key, TENSORFLOW_SCOPE) for stored in other_state}
    return Report(
        restored={match.target.name: match.stored.name for match in plan.matched},
        missing=[*(wanted.variable.name for wanted in plan.missing), *plan.unbuilt, *missing_state],
        mismatched={match.target.name: difference for match, difference in plan.mismatched},
        skipped=[variable.name for variable in (*plan.skipped, *plan.excused.variables)],
        unused=[
            stored.name for stored in plan.unused if stored not in other_state and stored.key not in keys_read
        ],
        reordered={match.target.name: match.value.layout for match in plan.matched if match.value.layout},
        resized={match.target.name: match.move.counts() for match in plan.matched if match.move},
        _notes=(*plan.excused.notes, *notes),
    )


def describe_mismatch(plan: Plan, fitting_scope: Mapping[str, str | None] | None) -> str:
    """Return the message that refuses a plan. It lists every fault, and says how to go on."""
    sources = " and ".join(map(label_of, plan.scope.sources))
    heading = f"Cannot restore {plan.model.label} from {sources}"
    faults = _list_faults(plan)
    if not faults:
        return f"{heading}: `scope` leaves out all of its {len(plan.skipped)} variables."
    advice = _advice(plan, fitting_scope)
    return f"{heading}: {_verdict(plan)}.\n{format_table(faults, '  ')}\nNothing was changed. {advice}"


def _verdict(plan: Plan) -> str:
    if plan.ambiguous:
        return "it is not certain which layer is which"
    if _differs_only_in_dtypes(plan):
        return "the dtypes differ"
    if plan.matched or plan.mismatched:
        return "the two do not fit"
    return "no variable matches"


def _differs_only_in_dtypes(plan: Plan) -> bool:
    if plan.missing or plan.left_over or plan.extras or plan.unbuilt or not plan.mismatched:
        return False
    # The dtype is the last thing that a difference names.
    return all(difference.startswith("dtype ") for _, difference in plan.mismatched)


def _has_only_doubts(plan: Plan) -> bool:
    if plan.missing or plan.left_over or plan.extras or plan.unbuilt or not plan.mismatched:
        return False
    # The shape is the first thing that a difference names.
    return not any(difference.startswith(("shape ", "dtype ")) for _, difference in plan.mismatched)


def describe_missing_state(plan: Plan, missing: Mapping[str, str]) -> str:
    """Return the message that refuses a plan whose variables fit, but whose other state does not."""
    sources = " and ".join(map(label_of, plan.scope.sources))
    faults = format_table([("missing", scope, reason) for scope, reason in missing.items()], "  ")
    return (
        f"Cannot restore all of {plan.model.label} from {sources}.\n{faults}\nNothing was changed. To leave "
        "those as they are, map them to None in `scope`, or pass strict=False."
    )


def _list_faults(plan: Plan) -> list[tuple[str, str, str]]:
    """Return a row for each fault: its kind, its place in the model, and the details."""

    def within(checkpoint: Checkpoint) -> str:
        return f" in {label_of(checkpoint)}" if len(plan.scope.sources) > 1 else ""

    rows = [("ambiguous", each.layer, each.reason) for each in plan.ambiguous]
    for count, wanted in enumerate(plan.missing):
        address = plan.conventions.expected_address(wanted)
        hint = _near_match_hint(address) if count < _FAULTS_WITH_HINTS else ""
        detail = f"no {address.name!r}{within(address.checkpoint)}{hint}"
        rows.append(("missing", wanted.variable.name, detail))
    for match, difference in plan.mismatched:
        detail = f"{match.stored.name!r}{within(match.checkpoint)} has {difference}"
        rows.append(("mismatched", match.target.name, detail))
    for stored, place in plan.left_over:
        rows.append(("left over", place, f"has no variable for the source's {stored.name!r}"))
    if extras := [stored.name for stored in plan.extras]:
        rows.append(("left over", "(whole model)", f"has no variables for the source's {abridge(extras)}"))
    for layer in plan.unbuilt:
        rows.append(("not built", layer, "has no variables yet; call it once on an input"))
    return rows


def _near_match_hint(address: Address) -> str:
    matches = near_matches(address.name, address.checkpoint)
    return f"; did you mean {' or '.join(map(repr, matches))}?" if matches else ""


def _advice(plan: Plan, fitting_scope: Mapping[str, str | None] | None) -> str:
    """Return the most specific advice that there is for a plan that does not fit."""
    faulty = list(plan.missing)
    for match, _ in plan.mismatched:
        faulty.append(match.wanted._replace(address=Address(match.checkpoint, match.stored.name)))
    for wanted in faulty[:_FAULTS_WITH_HINTS]:
        if advice := plan.conventions.advice_for(wanted):
            return advice
    if fitting_scope:
        return f"The two number their layers differently. Taken in order, they fit with scope={fitting_scope}"
    if plan.ambiguous:
        return _advice_on_ambiguities(plan)
    if _differs_only_in_dtypes(plan):
        if all("cast=True" in difference for _, difference in plan.mismatched):
            return "Pass cast=True to convert them."
        return "Give the model's variables the source's dtypes, or leave them out with `scope`."
    if _has_only_doubts(plan):
        return "The names and shapes fit. Go on as the lines above say."
    if plan.extras and not (faulty or plan.left_over):
        return 'If the model is meant to take only a part of the source, pass scope="".'
    if plan.matched:
        return f"Adjust `scope`, or pass strict=False to restore the {len(plan.matched)} that fit."
    return "`scope` says where the model's variables lie in the source; `weightsvc ls` lists a source."


def _advice_on_ambiguities(plan: Plan) -> str:
    advice = "Map each of those layers in `scope` to the stored one that is meant, or to None."
    in_order = {each.layer: each.in_order for each in plan.ambiguous}
    present = plan.scope.as_mapping()
    if present is None:
        return f"{advice} Taken in order from the first on, they pair as {in_order}"
    return f"{advice} To take them in order from the first on, pass scope={present | in_order}"
