"""Undoing expressions, from the outside in."""

import math
from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from weightsvc._base.errors import MismatchError
from weightsvc._base.names import abridge
from weightsvc._checkpoint.checkpoint import Checkpoint, Variable
from weightsvc._checkpoint.dtypes import DTYPES
from weightsvc._checkpoint.expressions import (
    Blocks,
    Cast,
    Expression,
    Rearrange,
    Reduce,
    Stack,
    Step,
    Stored,
    Tied,
    Zeros,
    as_side,
)


def reverse(expressions: Mapping[str, Expression], results: Checkpoint) -> dict[Variable, Expression]:
    """Return how each variable that they take is made of their `results`."""
    undoing = _Undoing()
    for name, expression in expressions.items():
        undoing.learn(expression, Stored(results[name]))
    undoing.finish()
    taken = dict.fromkeys(
        variable for expression in expressions.values() for variable in expression.variables()
    )
    if lost := [variable for variable in taken if Stored(variable) not in undoing.known]:
        uses = [name for name, expression in expressions.items() if lost[0] in expression.variables()]
        raise MismatchError(
            f"The recipe cannot be reversed: {abridge([variable.name for variable in lost])} cannot be "
            f"rebuilt. "
            f"The rules for {abridge(uses)} leave out blocks, round, reduce or zero it."
        )
    return {variable: _one_of(undoing.known[Stored(variable)]) for variable in taken}


class _Undoing:
    def __init__(self) -> None:
        # For each expression, the ways of getting its value from the results.
        self.known: dict[Expression, list[Expression]] = defaultdict(list)
        # The same for each block of an expression that was cut along an axis.
        self._cuts: dict[tuple[Expression, int], list[tuple[Blocks, Expression]]] = defaultdict(list)
        self._sums: list[tuple[Stack, Expression]] = []

    def learn(self, expression: Expression, value: Expression) -> None:
        self.known[expression].append(value)
        match expression:
            case Stack(members):
                for number, member in enumerate(members):
                    self.learn(member, Rearrange(Blocks(value, (number,), len(members), 0), "1 ... -> ..."))
            case Blocks(inner, blocks, of, axis) if (
                sorted(blocks) == list(range(len(blocks))) and len(blocks) == of
            ):
                self.learn(inner, Blocks(value, tuple(np.argsort(blocks).tolist()), of, axis))
            case Blocks(inner, axis=axis):
                self._cuts[inner, axis].append((expression, value))
            case Reduce(Stack() as summed, by="sum") if expression.axes.left[1:] == expression.axes.right:
                self._sums.append((summed, value))
            case Reduce():
                pass
            case Rearrange(inner):
                self.learn(inner, _rearranged_back(expression, value))
            case Cast(inner, to) if np.can_cast(DTYPES[inner.dtype], DTYPES[to]):
                self.learn(inner, Cast(value, inner.dtype))
            case Tied(inner):
                self.learn(inner, Stack((value,) * inner.shape[0]))

    def finish(self) -> None:
        """Blocks wait for each other, and a sum is the last resort."""
        while self._cuts or self._sums:
            if self._cuts:
                inner, axis = max(self._cuts, key=lambda cut: _depth(cut[0]))
                if joined := _joined(self._cuts.pop((inner, axis))):
                    self.learn(inner, joined)
                continue
            summed, value = self._sums.pop(0)
            first, *others = summed.members
            if summed in self.known or not any(member in self.known for member in summed.members):
                self.known[summed].append(value)
                self.learn(first, value)
                for other in others if len(self.known[summed]) == 1 else ():
                    self.learn(other, Zeros(value))


def _joined(cuts: list[tuple[Blocks, Expression]]) -> Expression | None:
    axis, of = cuts[0][0].axis, math.lcm(*(cut.of for cut, _ in cuts))
    pieces: dict[int, list[Expression]] = defaultdict(list)
    for cut, value in cuts:
        fine = [block * (of // cut.of) + within for block in cut.blocks for within in range(of // cut.of)]
        for place, block in enumerate(fine):
            pieces[block].append(value if len(fine) == 1 else Blocks(value, (place,), len(fine), axis))
    if len(pieces) < of:
        return None
    before = "".join(f"a{place} " for place in range(axis))
    stack = Stack(tuple(_one_of(pieces[block]) for block in range(of)))
    return Rearrange(stack, f"n {before}b ... -> {before}(n b) ...")


def _rearranged_back(step: Rearrange, value: Expression) -> Expression:
    left, right, sizes = step.axes
    merged = tuple((axis, sizes[axis]) for group in right for axis in group[:-1])
    return Rearrange(value, f"{as_side(right)} -> {as_side(left)}", merged)


def _one_of(ways: list[Expression]) -> Expression:
    return ways[0] if len(ways) == 1 else Tied(Stack(tuple(ways)))


def _depth(expression: Expression) -> int:
    if isinstance(expression, Stack):
        return 1 + max(map(_depth, expression.members))
    return 1 + _depth(expression.inner) if isinstance(expression, Step) else 0
