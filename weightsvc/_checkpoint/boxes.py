"""Box, a rectangle of an array, and the check that the parts of a variable tile it.

A variable may be saved in parts, for instance one by each worker. Its values are defined only if the parts
tile it: every element lies in exactly one of them.
"""

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from weightsvc._base.errors import LimitError
from weightsvc._base.limits import MAX_SPLIT_AXES

Shape = tuple[int, ...]


class Box(NamedTuple):
    """A rectangle of an array: the position of its first element, and its size on each axis."""

    offset: Shape
    shape: Shape

    def __repr__(self) -> str:
        return f"({self.offset}, {self.shape})"


def whole(shape: Shape) -> Box:
    """Return the box that covers an array of this shape."""
    return Box((0,) * len(shape), shape)


def describe(box: Box) -> str:
    """Return the box as a NumPy index, such as "[2:3, 0:6]"."""
    return "[" + ", ".join(f"{start}:{start + size}" for start, size in zip(*box, strict=True)) + "]"


def tiling_fault(shape: Shape, parts: Sequence[Box]) -> str | None:
    """Return where the parts fail to tile the shape, as a clause for an error, or None if they tile it."""
    if len(parts) == 1 and parts[0] == whole(shape):
        return None
    if not parts:
        return "it has no parts"
    if _is_grid(shape, parts):
        return None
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
    element = Box(point, (1,) * len(shape))
    covering = [part for part in filled if _intersect(part, element)]
    if covering:
        return f"the parts {describe(covering[0])} and {describe(covering[1])} overlap"
    return f"no part covers {describe(_gap_at(point, shape, filled))}"


def _is_grid(shape: Shape, parts: Sequence[Box]) -> bool:
    """Tell whether the parts are exactly the cells between some cuts of each axis.

    Most sharded variables are cut in this way, which is ten times as quick to confirm as any other.
    """
    offsets, sizes = zip(*parts, strict=True)
    if set(map(len, offsets + sizes)) != {len(shape)} or len(set(offsets)) != len(parts):
        return False
    counts = []
    for axis, end in enumerate(shape):
        spans = {(offset[axis], size[axis]) for offset, size in parts}
        position = 0
        for start, length in sorted(spans):
            if start != position or length <= 0:
                return False
            position += length
        if position != end:
            return False
        counts.append(len(spans))
    return math.prod(counts) == len(parts) and sum(count > 1 for count in counts) <= MAX_SPLIT_AXES


def _first_miscovered_point(shape: Shape, parts: Sequence[Box]) -> Shape | None:
    """Return the first point that lies in no part or in several, in time linear in the number of parts.

    On one axis, put +1 where a part starts and -1 where it ends. The sum up to a point then says how many
    parts cover it. On several axes the same holds for the parts' corners, whose sign flips with each axis on
    which they lie at the end. The whole array has just one corner within it, at the origin. So the parts tile
    it exactly if their corners cancel down to that one, and otherwise the first that is left is a fault.
    """
    corners: Counter[Shape] = Counter({(0,) * len(shape): -1})
    for part in parts:
        # For each axis: where the part starts, and where it ends unless the array ends there too.
        edges = [
            (start, start + size) if start + size < end else (start,)
            for start, size, end in zip(*part, shape, strict=True)
        ]
        if sum(len(edge) == 2 for edge in edges) > MAX_SPLIT_AXES:
            raise LimitError(f"A variable may be split along at most {MAX_SPLIT_AXES} axes.")
        for corner in itertools.product(*edges):
            ends = sum(position != start for position, start in zip(corner, part.offset, strict=True))
            corners[corner] += (-1) ** ends
    return min((point for point, count in corners.items() if count), default=None)


def _gap_at(point: Shape, shape: Shape, parts: Sequence[Box]) -> Box:
    """Return a box that no part covers, by growing an uncovered point along each axis until it meets one."""
    sizes = [1] * len(shape)
    for axis in reversed(range(len(shape))):
        sizes[axis] = shape[axis] - point[axis]
        up_to_the_end = Box(point, tuple(sizes))
        in_the_way = (part.offset[axis] for part in parts if _intersect(part, up_to_the_end))
        sizes[axis] = min(in_the_way, default=shape[axis]) - point[axis]
    return Box(point, tuple(sizes))


def _intersect(a: Box, b: Box) -> bool:
    return all(
        a_start < b_start + b_size and b_start < a_start + a_size
        for a_start, a_size, b_start, b_size in zip(*a, *b, strict=True)
    )
