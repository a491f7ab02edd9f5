"""Boxes within a variable, and the check that a set of them tiles it."""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from weightsvc._base.errors import LimitError
from weightsvc._base.limits import MAX_SPLIT_AXES

Shape = tuple[int, ...]


class Box(NamedTuple):
    offset: Shape
    shape: Shape

    def __repr__(self) -> str:
        return f"({self.offset}, {self.shape})"


def whole(shape: Shape) -> Box:
    return Box((0,) * len(shape), shape)


def describe(box: Box) -> str:
    return "[" + ", ".join(f"{start}:{start + size}" for start, size in zip(*box, strict=True)) + "]"


def tiling_fault(shape: Shape, parts: Sequence[Box]) -> str | None:
    """Say where `parts` fail to cover `shape` exactly once, or return None if they do."""
    if len(parts) == 1 and parts[0] == whole(shape):
        return None
    if not parts:
        return "it has no parts"
    for part in parts:
        if not len(part.offset) == len(part.shape) == len(shape):
            return f"the part at {part.offset} of shape {part.shape} has another rank than {shape}"
        if any(at < 0 or size < 0 or at + size > end for at, size, end in zip(*part, shape, strict=True)):
            return f"the part {describe(part)} lies outside the shape {shape}"
    if 0 in shape:
        return None
    filled = [part for part in parts if 0 not in part.shape]
    point = _first_miscovered_point(shape, filled)
    if point is None:
        return None
    covering = [part for part in filled if _meets(part, Box(point, (1,) * len(shape)))]
    if covering:
        return f"the parts {describe(covering[0])} and {describe(covering[1])} overlap"
    return f"no part covers {describe(_grow_gap(point, shape, filled))}"


def _first_miscovered_point(shape: Shape, parts: Sequence[Box]) -> Shape | None:
    """Find a point that lies in no part or in several, in time linear in the number of parts.

    How often a point is covered is the sum of the signed corners at or before it on every axis. So the
    parts tile the whole exactly when their corners cancel its corner, and the first corner left is a fault.
    """
    corners: Counter[Shape] = Counter({(0,) * len(shape): -1})
    for part in parts:
        edges = [
            ((at, 1), (at + size, -1)) if at + size < end else ((at, 1),)
            for at, size, end in zip(*part, shape, strict=True)
        ]
        if sum(len(edge) == 2 for edge in edges) > MAX_SPLIT_AXES:
            raise LimitError(f"A variable may be split along at most {MAX_SPLIT_AXES} axes.")
        for corner in itertools.product(*edges):
            far_edges = sum(sign < 0 for _, sign in corner)
            corners[tuple(at for at, _ in corner)] += -1 if far_edges % 2 else 1
    return min((point for point, count in corners.items() if count), default=None)


def _grow_gap(point: Shape, shape: Shape, parts: Sequence[Box]) -> Box:
    sizes = [1] * len(shape)
    for axis in reversed(range(len(shape))):
        sizes[axis] = shape[axis] - point[axis]
        reach = Box(point, tuple(sizes))
        in_the_way = (part.offset[axis] for part in parts if _meets(part, reach))
        sizes[axis] = min(in_the_way, default=shape[axis]) - point[axis]
    return Box(point, tuple(sizes))


def _meets(a: Box, b: Box) -> bool:
    return all(
        a_at < b_at + b_size and b_at < a_at + a_size
        for a_at, a_size, b_at, b_size in zip(*a, *b, strict=True)
    )
