"""Reversing a recipe: from expressions of the source's variables to expressions of the result's.

The value of a whole expression is known, since it is a variable of the result. Undoing its outermost step
gives the value of what lies within, and so on down to the source's variables. Two kinds of step cannot be
undone by themselves, and wait until all else is known:

- Taking some blocks of a tensor. The tensor is known once all its blocks are, perhaps from several rules.
- Adding up tensors. The first gets the sum and the others zeros, unless one is known in another way.

Any other step that loses values is a dead end, and `reverse` names the variables that it leaves unknown.
"""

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


def reverse(expressions: Mapping[str, Expression], result: Checkpoint) -> dict[Variable, Expression]:
    """Return how each variable that the expressions take is made of `result`, which holds their values."""
    solver = _Solver()
    for name, expression in expressions.items():
        solver.learn(expression, Stored(result[name]))
    solver.finish()

    taken = dict.fromkeys(
        variable for expression in expressions.values() for variable in expression.variables()
    )
    lost = [variable for variable in taken if Stored(variable) not in solver.known]
    if lost:
        users = [name for name, expression in expressions.items() if lost[0] in expression.variables()]
        raise MismatchError(
            f"The recipe cannot be reversed: {abridge([variable.name for variable in lost])} cannot be "
            f"rebuilt. The rules for {abridge(users)} leave out blocks, round, reduce or zero it."
        )
    return {variable: _common_value(solver.known[Stored(variable)]) for variable in taken}


class _Solver:
    """Collects, for each expression of the source, the equal expressions of the result."""

    def __init__(self) -> None:
        self.known: dict[Expression, list[Expression]] = defaultdict(list)
        # By tensor and axis: the steps that took some of its blocks, each with its value.
        self._waiting_blocks: dict[tuple[Expression, int], list[tuple[Blocks, Expression]]] = defaultdict(
            list
        )
        # The stacks that were added up, each with the value of its sum.
        self._waiting_sums: list[tuple[Stack, Expression]] = []

    def learn(self, expression: Expression, value: Expression) -> None:
        """Note that `expression` equals `value`, and what follows from that for the expressions within it."""
        self.known[expression].append(value)
        match expression:
            case Stack(members):
                for number, member in enumerate(members):
                    self.learn(member, Rearrange(Blocks(value, (number,), len(members), 0), "1 ... -> ..."))
            case Blocks(inner, blocks, of, axis) if _is_permutation(expression):
                self.learn(inner, Blocks(value, tuple(np.argsort(blocks).tolist()), of, axis))
            case Blocks(inner, axis=axis):
                self._waiting_blocks[inner, axis].append((expression, value))
            case Reduce(Stack() as stack, by="sum") if expression.axes.left[1:] == expression.axes.right:
                self._waiting_sums.append((stack, value))
            case Reduce():
                # This is a kind of Rearrange, but one that cannot be undone.
                pass
            case Rearrange(inner):
                self.learn(inner, _rearranged_back(expression, value))
            case Cast(inner, to) if np.can_cast(DTYPES[inner.dtype], DTYPES[to]):
                self.learn(inner, Cast(value, inner.dtype))
            case Tied(inner):
                self.learn(inner, Stack((value,) * inner.shape[0]))

    def finish(self) -> None:
        """Undo the steps that have waited. Sums come last, since undoing one makes values up."""
        while self._waiting_blocks or self._waiting_sums:
            if self._waiting_blocks:
                self._undo_blocks()
            else:
                self._undo_sum(*self._waiting_sums.pop(0))

    def _undo_blocks(self) -> None:
        # The most nested expression goes first, since undoing it may give blocks of those within it.
        tensor, axis = max(self._waiting_blocks, key=lambda key: _depth(key[0]))
        joined = _join_blocks(self._waiting_blocks.pop((tensor, axis)), axis)
        if joined is not None:
            self.learn(tensor, joined)

    def _undo_sum(self, stack: Stack, total: Expression) -> None:
        is_repeated = stack in self.known
        if not is_repeated and any(member in self.known for member in stack.members):
            # With one member known otherwise, the sum and zeros would no longer add up to the total.
            return
        first, *others = stack.members
        self.known[stack].append(total)
        self.learn(first, total)
        if not is_repeated:
            for other in others:
                self.learn(other, Zeros(total))


def _is_permutation(step: Blocks) -> bool:
    """Return whether the step takes each block exactly once."""
    return len(step.blocks) == step.of == len(set(step.blocks))


def _join_blocks(steps: list[tuple[Blocks, Expression]], axis: int) -> Expression | None:
    """Return a tensor from the values of the steps that took its blocks, or None if a block is missing."""
    # The steps may cut the axis into different numbers of blocks, so count in pieces that divide all those.
    count = math.lcm(*(step.of for step, _ in steps))
    values_of_piece: dict[int, list[Expression]] = defaultdict(list)
    for step, value in steps:
        per_block = count // step.of
        pieces = [block * per_block + within for block in step.blocks for within in range(per_block)]
        for position, piece in enumerate(pieces):
            piece_value = value if len(pieces) == 1 else Blocks(value, (position,), len(pieces), axis)
            values_of_piece[piece].append(piece_value)
    if len(values_of_piece) < count:
        return None
    stack = Stack(tuple(_common_value(values_of_piece[piece]) for piece in range(count)))
    earlier_axes = "".join(f"a{number} " for number in range(axis))
    return Rearrange(stack, f"n {earlier_axes}b ... -> {earlier_axes}(n b) ...")


def _rearranged_back(step: Rearrange, value: Expression) -> Expression:
    left, right, sizes = step.axes
    # To split an axis again, einops needs the sizes of all its factors but one.
    needed_sizes = tuple((axis, sizes[axis]) for group in right for axis in group[:-1])
    return Rearrange(value, f"{as_side(right)} -> {as_side(left)}", needed_sizes)


def _common_value(values: list[Expression]) -> Expression:
    """Return an expression for what all these should equal. Reading it checks that they do."""
    return values[0] if len(values) == 1 else Tied(Stack(tuple(values)))


def _depth(expression: Expression) -> int:
    if isinstance(expression, Stack):
        return 1 + max(map(_depth, expression.members))
    if isinstance(expression, Step):
        return 1 + _depth(expression.inner)
    return 0
