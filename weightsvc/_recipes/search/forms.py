"""The ways in which a tensor of one shape may be laid out as another."""

import itertools
import math
import operator
import string
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from weightsvc._checkpoint.boxes import Shape
from weightsvc._checkpoint.expressions import Blocks, Expression, Rearrange, as_side

# An LSTM fuses four projections, and an adaptive normalization six.
_MAX_FUSED = 6


class Cut(NamedTuple):
    blocks: tuple[int, ...]
    of: int


def forms_of(tensor: Expression, wanted: Shape, seen_shapes: Iterable[Shape] = ()) -> Iterator[Expression]:
    """Yield it in each order of axes by which frameworks differ, then reshaped."""
    shape = tensor.shape
    if math.prod(shape) != math.prod(wanted):
        return
    rank, rest = len(shape), tuple(range(2, len(shape)))
    orders = [tuple(range(rank))]
    if rank > 1:
        # Outputs last and inputs before them, as in a kernel; or channels last, with or without a batch.
        orders = [(*rest, 1, 0), *orders, (1, *rest, 0), (0, *rest, 1), (*rest, 0, 1)]
    splits: list[list[Shape]] = [[(size,) for size in shape]] * len(orders)
    # A flattened image has its channels first in PyTorch, and last in Keras.
    images = (
        {seen[1] for seen in seen_shapes if len(seen) > 2 and math.prod(seen[1:]) == shape[-1]}
        if rank in (1, 2)
        else ()
    )
    for channels in sorted(images):
        splits.append([*((size,) for size in shape[:-1]), (channels, shape[-1] // channels)])
        orders.append((2, 1, 0) if rank == 2 else (1, 0))
    seen = set()
    for split, order in zip(splits, orders, strict=True):
        sizes = [size for group in split for size in group]
        moved = tuple((axis, sizes[axis]) for axis in order if sizes[axis] > 1)
        if moved not in seen and (form := _rearranged(tensor, split, order, wanted)):
            seen.add(moved)
            yield form


def cuts_of(tensor: Expression, wanted: Shape) -> Iterator[tuple[Cut, int]]:
    """Yield the blocks that may be one of several fused projections, each with its axis."""
    shape, size = tensor.shape, math.prod(wanted)
    for axis in {0, len(shape) - 1} if len(shape) == 2 else range(min(len(shape), 1)):
        length, (width, rest) = shape[axis], divmod(size * shape[axis], math.prod(shape))
        if rest or not 0 < width < length:
            continue
        of, count = length // math.gcd(length, width), width // math.gcd(length, width)
        if count == 1 and of <= _MAX_FUSED:
            yield from ((Cut((block,), of), axis) for block in range(of))
            # Or they are interleaved, head by head.
            if len(wanted) == 3 and (heads := wanted[1]) > 1 and width == heads * wanted[2]:
                yield from (
                    (Cut(tuple(range(block, of * heads, of)), of * heads), axis) for block in range(of)
                )
        elif len(wanted) == 3 and width == math.prod(wanted[1:]):
            # Grouped attention has fewer keys and values than queries.
            starts = {0, max(of - 2 * count, 0), of - count}
            yield from ((Cut(tuple(range(start, start + count)), of), axis) for start in sorted(starts))


def cut(tensor: Expression, how: Cut, axis: int) -> Expression | None:
    return Blocks(tensor, *how, axis) if tensor.shape and tensor.shape[axis] % how.of == 0 else None


def _rearranged(tensor: Expression, split: Sequence[Shape], order: Shape, wanted: Shape) -> Expression | None:
    """Return None unless the wanted axes come from merging and splitting the reordered ones."""
    sizes = [size for group in split for size in group]
    ends = [
        set(itertools.accumulate(side, operator.mul, initial=1))
        for side in ([sizes[axis] for axis in order], wanted)
    ]
    bounds = sorted(ends[0] | ends[1])
    if any(high % low for low, high in itertools.pairwise(bounds)) or len(bounds) > len(
        string.ascii_lowercase
    ):
        return None
    pieces = dict(
        zip(string.ascii_lowercase, (high // low for low, high in itertools.pairwise(bounds)), strict=False)
    )
    by_axis = dict(zip(order, _grouped(pieces, [sizes[axis] for axis in order]), strict=True))
    axes = iter(range(len(sizes)))
    left = [[piece for _ in group for piece in by_axis[next(axes)]] for group in split]
    right = _grouped(pieces, wanted)
    if left == right:
        return tensor
    given = tuple((piece, pieces[piece]) for group in left for piece in group[:-1])
    return Rearrange(tensor, f"{as_side(left)} -> {as_side(right)}", given)


def _grouped(pieces: dict[str, int], shape: Sequence[int]) -> list[list[str]]:
    remaining = iter(pieces)
    groups: list[list[str]] = [[] for _ in shape]
    for group, size in zip(groups, shape, strict=True):
        while math.prod(pieces[piece] for piece in group) < size:
            group.append(next(remaining))
    return groups
