"""Expressions, which say how an array is made of stored variables. They are the one way to transform values.

Recipes, `layouts` and `cast` all become expressions. Making one reads nothing, and raises a MismatchError if
it does not fit what it is given. Its `plan` turns a selection of the result into selections of the stored
variables, so a slice reads only what it needs. derived.py does the reading.
"""

import dataclasses
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import einops
import numpy as np

from weightsvc._base.errors import MismatchError
from weightsvc._base.names import abridge
from weightsvc._checkpoint.boxes import Shape
from weightsvc._checkpoint.checkpoint import Variable, dtype_of, is_quantised
from weightsvc._checkpoint.dtypes import DTYPES, ITEMSIZES, STRING, VARIANT, Array, can_cast, cast_array
from weightsvc._checkpoint.selection import Positions, Selection, gather, shape_of

# A function that returns an array once all that was asked for has been read.
Later = Callable[[], Array]
# A function that adds a selection of a stored variable to the next batch of reads.
Ask = Callable[[Variable, Selection], Later]
# The sizes of some named axes of an einops pattern.
Sizes = tuple[tuple[str, int], ...]

REDUCTIONS: dict[str, Callable[..., Array]] = {
    "sum": np.sum, "mean": np.mean, "max": np.max, "min": np.min, "prod": np.prod,
}  # fmt: skip


class Expression(ABC):
    @property
    @abstractmethod
    def shape(self) -> Shape: ...

    @property
    @abstractmethod
    def dtype(self) -> str: ...

    @abstractmethod
    def variables(self) -> Iterator[Variable]:
        """Yield the stored variables that the expression is made of."""

    @abstractmethod
    def plan(self, wanted: Selection, ask: Ask) -> Later:
        """Ask for what a non-empty selection of the result needs, and return how to compute it then."""


@dataclass(frozen=True)
class Stored(Expression):
    """A stored variable as it is."""

    variable: Variable

    @property
    def shape(self) -> Shape:
        return self.variable.shape

    @property
    def dtype(self) -> str:
        return dtype_of(self.variable)

    def variables(self) -> Iterator[Variable]:
        yield self.variable

    def plan(self, wanted: Selection, ask: Ask) -> Later:
        return ask(self.variable, wanted)


@dataclass(frozen=True)
class Stack(Expression):
    """Expressions of one shape and dtype, joined along a new first axis."""

    members: tuple[Expression, ...]

    def __post_init__(self) -> None:
        if len(kinds := {f"{member.dtype} {member.shape}": None for member in self.members}) > 1:
            raise MismatchError(f"cannot stack {' and '.join(kinds)}")

    @property
    def shape(self) -> Shape:
        return len(self.members), *self.members[0].shape

    @property
    def dtype(self) -> str:
        return self.members[0].dtype

    def variables(self) -> Iterator[Variable]:
        return (variable for member in self.members for variable in member.variables())

    def plan(self, wanted: Selection, ask: Ask) -> Later:
        members = [self.members[number].plan(wanted[1:], ask) for number in wanted[0]]
        return lambda: np.stack([member() for member in members])


@dataclass(frozen=True)
class Step(Expression):
    """The base of the expressions that transform a single other one."""

    inner: Expression

    @property
    def shape(self) -> Shape:
        return self.inner.shape

    @property
    def dtype(self) -> str:
        return self.inner.dtype

    def variables(self) -> Iterator[Variable]:
        return self.inner.variables()

    def _require_numbers(self, doing: str) -> None:
        """Raise unless the inner expression holds numbers that can be computed with."""
        if self.inner.dtype in (STRING, VARIANT):
            raise MismatchError(f"cannot {doing} a {self.inner.dtype}")
        if quantised := [variable.name for variable in self.variables() if is_quantised(variable)]:
            raise MismatchError(f"cannot {doing} {abridge(quantised)}: it is quantised, and needs its scales")


@dataclass(frozen=True)
class Blocks(Step):
    """Cuts an axis into `of` equal blocks, and joins those that `blocks` lists, in that order."""

    blocks: tuple[int, ...]
    of: int
    axis: int

    def __post_init__(self) -> None:
        shape = self.inner.shape
        if not 0 <= self.axis < len(shape) or shape[self.axis] % self.of:
            raise MismatchError(
                f"cannot cut axis {self.axis} of the shape {shape} into {self.of} equal blocks"
            )

    @property
    def shape(self) -> Shape:
        shape, axis = self.inner.shape, self.axis
        return *shape[:axis], shape[axis] // self.of * len(self.blocks), *shape[axis + 1 :]

    def plan(self, wanted: Selection, ask: Ask) -> Later:
        axis, size = self.axis, self.inner.shape[self.axis] // self.of
        block, within = np.divmod(wanted[axis], size)
        needed, order = np.unique(np.array(self.blocks)[block] * size + within, return_inverse=True)
        inner = self.inner.plan((*wanted[:axis], as_positions(needed), *wanted[axis + 1 :]), ask)
        if np.array_equal(order, range(len(order))):
            return inner
        return lambda: inner().take(order, axis)


@dataclass(frozen=True)
class Rearrange(Step):
    """Reorders, splits and joins axes by an einops pattern."""

    pattern: str
    sizes: Sizes = ()
    axes: "Axes" = field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        axes = axes_of(self.pattern, dict(self.sizes), self.inner.shape, reduces=isinstance(self, Reduce))
        object.__setattr__(self, "axes", axes)

    @property
    def shape(self) -> Shape:
        return self.axes.shape

    def plan(self, wanted: Selection, ask: Ask) -> Later:
        needed, finish = self.axes.plan(wanted, self._reduced)
        inner = self.inner.plan(needed, ask)
        return lambda: finish(inner())

    def _reduced(self, array: Array, axis: tuple[int, ...]) -> Array:
        return array


@dataclass(frozen=True)
class Reduce(Rearrange):
    """Like Rearrange, but reduces the axes that the right side of the pattern leaves out."""

    by: str = "sum"

    def __post_init__(self) -> None:
        self._require_numbers("reduce")
        if 0 in self.inner.shape or (self.by == "mean" and ("int" in self.dtype or self.dtype == "bool")):
            raise MismatchError(f"cannot take the {self.by} of {self.dtype} {self.inner.shape}")
        super().__post_init__()

    def _reduced(self, array: Array, axis: tuple[int, ...]) -> Array:
        # The result is rounded only once, at the end. An integer that does not fit then is an error.
        if "complex" in self.dtype:
            array = array.astype("complex128")
        elif "float" in self.dtype:
            array = array.astype("float64")
        exact = np.asarray(REDUCTIONS[self.by](array, axis=axis))
        return cast_array(exact, self.dtype, next(self.variables()).name)


@dataclass(frozen=True)
class Cast(Step):
    """Converts to another dtype. Reading raises if that dtype cannot hold a value."""

    to: str

    def __post_init__(self) -> None:
        self._require_numbers("cast")
        if not can_cast(self.inner.dtype, self.to):
            raise MismatchError(f"cannot cast {self.inner.dtype} to {self.to}")

    @property
    def dtype(self) -> str:
        return self.to

    def plan(self, wanted: Selection, ask: Ask) -> Later:
        inner = self.inner.plan(wanted, ask)
        return lambda: cast_array(inner(), self.to, next(self.variables()).name)


def cast_to(expression: Expression, dtype: str) -> Expression:
    """Return the expression in another dtype. If that is wider, a reduction is computed in it too."""
    if isinstance(expression, Reduce) and ITEMSIZES[dtype] > ITEMSIZES[expression.dtype]:
        return dataclasses.replace(expression, inner=Cast(expression.inner, dtype))
    return Cast(expression, dtype)


@dataclass(frozen=True)
class Zeros(Step):
    """Zeros in the shape and dtype of the inner expression, which is not read."""

    def __post_init__(self) -> None:
        if self.dtype in (STRING, VARIANT):
            raise MismatchError(f"a {self.dtype} has no zeros")

    def plan(self, wanted: Selection, ask: Ask) -> Later:
        return lambda: np.zeros(shape_of(wanted), DTYPES[self.dtype])


@dataclass(frozen=True)
class Tied(Step):
    """The one value that all members of a stack share. Reading raises if they differ."""

    def __post_init__(self) -> None:
        if not self.inner.shape or not self.inner.shape[0] or self.dtype in (STRING, VARIANT):
            raise MismatchError("`tied` takes a stack of numbers")

    @property
    def shape(self) -> Shape:
        return self.inner.shape[1:]

    def plan(self, wanted: Selection, ask: Ask) -> Later:
        inner = self.inner.plan((range(self.inner.shape[0]), *wanted), ask)

        def shared() -> Array:
            copies = inner()
            if any(copy.tobytes() != copies[0].tobytes() for copy in copies[1:]):
                names = abridge([variable.name for variable in self.variables()])
                raise MismatchError(
                    f"{names} are to become one variable, but their values differ. Tie them in the model, "
                    "or edit the recipe to take one of them."
                )
            return np.asarray(copies[0])

        return shared


# For each axis of an array, the elementary axes of the pattern that make it up.
_Groups = list[list[str]]


class Axes(NamedTuple):
    """An einops pattern with every elementary axis named and measured, so that a slice can pass through."""

    left: _Groups
    right: _Groups
    sizes: dict[str, int]

    @property
    def shape(self) -> Shape:
        return tuple(math.prod(self.sizes[axis] for axis in group) for group in self.right)

    def plan(
        self, wanted: Selection, reduce: Callable[..., Array]
    ) -> tuple[Selection, Callable[[Array], Array]]:
        """Return what a non-empty selection of the result needs of the input, and how to finish it."""
        # For each elementary axis, the positions on it that the selection touches.
        needed: dict[str, Positions] = {axis: range(size) for axis, size in self.sizes.items()}
        for group, positions in zip(self.right, wanted, strict=True):
            sizes = [self.sizes[axis] for axis in group]
            if len(group) == 1:
                needed[group[0]] = positions
            elif len(positions) < math.prod(sizes):
                needed.update(zip(group, map(np.unique, np.unravel_index(positions, sizes)), strict=True))
        inputs = [axis for group in self.left for axis in group]
        kept = [axis for group in self.right for axis in group]
        reduced = tuple(place for place, axis in enumerate(inputs) if axis not in kept)

        def finish(array: Array) -> Array:
            array = array.reshape([len(needed[axis]) for axis in inputs])
            if reduced:
                array = np.asarray(reduce(array, axis=reduced))
            remaining = [axis for axis in inputs if axis in kept]
            made = [self._positions(group, needed) for group in self.right]
            array = array.transpose([remaining.index(axis) for axis in kept]).reshape(list(map(len, made)))
            # A joined axis now has every combination of its parts, which may be more than was wanted.
            return gather(array, tuple(map(_places_among, made, wanted)))

        return tuple(self._positions(group, needed) for group in self.left), finish

    def _positions(self, group: list[str], needed: Mapping[str, Positions]) -> Positions:
        """Return the positions on a joined axis of all combinations of its elementary axes' positions."""
        if len(group) == 1:
            return needed[group[0]]
        if all(len(needed[axis]) == self.sizes[axis] for axis in group):
            return range(math.prod(self.sizes[axis] for axis in group))
        positions = np.zeros(1, np.int64)
        for axis in group:
            positions = (positions[:, None] * self.sizes[axis] + np.asarray(needed[axis])).reshape(-1)
        return as_positions(positions)


def _places_among(positions: Positions, wanted: Positions) -> Positions:
    """Return where each wanted position lies among positions that include them all."""
    if len(positions) == len(wanted):
        return range(len(wanted))
    return as_positions(np.searchsorted(positions, wanted))


def as_positions(rising: Array) -> Positions:
    """Return rising positions as a range if they have no gaps, since readers are quicker with one."""
    first, last = int(rising[0]), int(rising[-1])
    return range(first, last + 1) if last - first + 1 == len(rising) else rising


def as_side(groups: _Groups) -> str:
    """Spell one side of a pattern."""
    words = (" ".join(group) or "1" for group in groups)
    return " ".join(f"({word})" if " " in word else word for word in words)


def axes_of(pattern: str, sizes: Mapping[str, int], shape: Shape, *, reduces: bool) -> Axes:
    """Return the axes of a pattern for a shape, or raise a MismatchError if einops finds that it is unfit."""

    def without(array: Array, axes: tuple[int, ...]) -> Array:
        return np.empty([size for axis, size in enumerate(array.shape) if axis not in axes], "V0")

    try:
        einops.reduce(np.empty(shape, "V0"), pattern, without if reduces else "rearrange", **sizes)
    except (einops.EinopsError, ArithmeticError, TypeError, ValueError) as error:
        said = str(error).splitlines()[-1].strip()
        raise MismatchError(f"{pattern!r} does not fit the shape {shape}: {said}") from None
    before, after = (_tokens(side) for side in pattern.split("->"))
    # The axes of an ellipsis get names that the pattern does not use.
    prefix = "ellipsis"
    while prefix in pattern:
        prefix += "x"
    ellipsis = [f"{prefix}{place}" for place in range(len(shape) - len(before) + 1)]
    left, right = _groups(before, ellipsis), _groups(after, ellipsis)
    known = dict(sizes)
    for number, (group, size) in enumerate(zip(left, shape, strict=True)):
        for place, axis in enumerate(group):
            # An axis that the pattern gives only as a size gets a name of its own.
            if axis.isdecimal():
                group[place] = f"#{number}.{place}"
                known[group[place]] = int(axis)
        given = math.prod(known.get(axis, 1) for axis in group)
        known |= {axis: size // (given or 1) for axis in group if axis not in known}
    return Axes(left, right, known)


def _tokens(side: str) -> list[str]:
    return re.findall(r"\([^)]*\)|[^\s()]+", side.replace("\N{HORIZONTAL ELLIPSIS}", "..."))


def _groups(tokens: list[str], ellipsis: list[str]) -> _Groups:
    """Return the groups of one side of a pattern. `ellipsis` names the axes that "..." stands for."""
    groups: _Groups = []
    for token in tokens:
        if token == "...":
            groups += [[axis] for axis in ellipsis]
            continue
        group = []
        for word in token.strip("()").split():
            if word == "...":
                group += ellipsis
            elif word != "1":
                group.append(word)
        groups.append(group)
    return groups
