"""A tied weight that the source has under several of its names, as a state_dict does."""

from weightsvc._checkpoint.checkpoint import Variable, dtype_of, read_selections
from weightsvc._checkpoint.dtypes import to_bytes
from weightsvc._checkpoint.selection import select_all, select_box
from weightsvc._restore.pairing import Pairing
from weightsvc._restore.plan import Match, Plan
from weightsvc._restore.scopes import ScopeRule


def settle_ties(plan: Plan, rule: ScopeRule, pairing: Pairing) -> None:
    """An equal copy counts as used. One that differs is left over, since the model can hold only one."""
    for match in plan.matched:
        for name in match.target.names if len(match.target.names) > 1 else ():
            at = rule.locate(name)
            other = at.checkpoint.get(at.name, pairing.respelt.get(name)) if at else None
            if other is None or other == match.stored:
                continue
            plan.left_over = [(stored, layer) for stored, layer in plan.left_over if stored != other]
            if _are_equal(match, other):
                plan.unused = [stored for stored in plan.unused if stored != other]
            else:
                plan.left_over.append((other, f"{name}, tied to {match.target.name},"))
                plan.warnings.append(
                    f"The model ties {name!r} to {match.target.name!r}, but in the source the two differ. "
                    f"Both get the values of {match.stored.name!r}."
                )


def _are_equal(match: Match, other: Variable) -> bool:
    if (other.shape, dtype_of(other)) != (match.stored.shape, dtype_of(match.stored)):
        return False
    is_as_stored = not (match.move or match.layout.reordering)
    selections = map(select_box, match.target.shards) if is_as_stored else [select_all(other.shape)]
    both = (read_selections([(match.stored, where), (other, where)]) for where in selections)
    return all(to_bytes(ours) == to_bytes(theirs) for ours, theirs in both)
