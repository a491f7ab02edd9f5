"""The candidates for a layer's weights: which tensors of the reference they may be, and in which layout.

A candidate starts from one tensor, which becomes the layer's main variable, usually its kernel. The other
variables, such as the bias, then come from the same PyTorch module where they can. Only shapes and a few of
PyTorch's own names are used here, so most candidates are wrong. Lists have the likeliest first.

The first half of this file picks the tensors. The second half gives a tensor a variable's shape.
"""

import functools
import itertools
import math
import operator
import re
import string
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from weightsvc._base.errors import MismatchError
from weightsvc._base.names import join
from weightsvc._checkpoint.boxes import Shape
from weightsvc._checkpoint.checkpoint import Variable
from weightsvc._checkpoint.expressions import (
    Blocks,
    Cast,
    Expression,
    Rearrange,
    Stack,
    Step,
    Stored,
    as_side,
)
from weightsvc._frameworks.keras import from_torch
from weightsvc._frameworks.keras.from_torch import TORCH_LEAVES
from weightsvc._frameworks.keras.kinds import derives_from, is_stock
from weightsvc._recipes.search.comparing import FUSED_COUNTS
from weightsvc._recipes.search.reference import Recording
from weightsvc._recipes.search.trial_model import Assignment
from weightsvc._restore.model import LiveVariable

# Where nothing points to one tensor, this many are tried, in the order in which the reference used them.
_TENSORS_TRIED = 6
_MAX_CANDIDATES_PER_TENSOR = 256
# An LSTM fuses four projections into one tensor, and an adaptive normalization six.
_MAX_FUSED = 6


class Cut(NamedTuple):
    """Some of the equal blocks of a fused tensor, such as block 0 of 3 for the query."""

    blocks: tuple[int, ...]
    of: int


class Use(NamedTuple):
    """A tensor that an assignment takes: all of it, or else one cut."""

    tensor: Variable
    cut: Cut | None = None


def uses_of(assignment: Assignment) -> Iterator[Use]:
    for expression in assignment.values():
        for tensor in expression.variables():
            yield Use(tensor, _cut_in(expression))


class Candidates:
    """Makes candidates from the reference's tensors. `used` is always what earlier layers have taken."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._tensors_by_module: dict[str, list[Variable]] = defaultdict(list)
        for tensor in recording.weights.values():
            self._tensors_by_module[_module_of(tensor)].append(tensor)
        # Every branch of the search asks for the same pairs of a tensor and a variable.
        self._expressions_for = functools.cache(self._make_expressions_for)

    def from_tensor(
        self, tensor: Variable, variables: Sequence[LiveVariable], used: Collection[Use]
    ) -> list[Assignment]:
        """Return the candidates in which the tensor gives the main one of a layer's variables."""
        if derives_from(_owner_of(variables[0]), *from_torch.CELLS):
            candidate = self._for_recurrent_cells(tensor, variables)
            return [] if candidate is None else [candidate]
        main, *others = sorted(variables, key=lambda each: (-len(each.shape), -math.prod(each.shape)))
        if len(main.shape) <= 1 and self._tensor_by_name(main, [tensor]) not in (None, tensor):
            # The vectors of a normalization all have one shape, and this tensor is another of them.
            return []
        candidates = (
            candidate
            for expression in self._expressions_for(tensor, main)
            for candidate in self._complete({main: expression}, others, used)
        )
        return list(itertools.islice(candidates, _MAX_CANDIDATES_PER_TENSOR))

    def from_next_unused(
        self, variables: Sequence[LiveVariable], used: set[Use], max_tensors: int | None = _TENSORS_TRIED
    ) -> list[Assignment]:
        """Return the candidates from the first few unused tensors that give any, in order of use."""
        candidates: list[Assignment] = []
        tensors_taken = 0
        for tensor in self._recording.inputs:
            if Use(tensor) in used:
                continue
            found = self.from_tensor(tensor, variables, used)
            if unused := [candidate for candidate in found if used.isdisjoint(uses_of(candidate))]:
                candidates += unused
                tensors_taken += 1
                if tensors_taken == max_tensors:
                    break
        return candidates

    def from_joined_modules(
        self, tensors: Sequence[Variable], variables: Sequence[LiveVariable]
    ) -> Iterator[Assignment]:
        """Yield the candidates for a Keras layer that fuses several modules with kernels in `tensors`."""
        kernel, *biases = sorted(variables, key=lambda variable: -len(variable.shape))
        if len(biases) > 1:
            return
        for count in FUSED_COUNTS:
            fitting = [
                tensor
                for tensor in tensors
                if len(tensor.shape) > 1 and count * math.prod(tensor.shape) == math.prod(kernel.shape)
            ]
            for kernels in itertools.permutations(fitting[:_TENSORS_TRIED], count):
                if len({tensor.shape for tensor in kernels}) == 1:
                    yield from self._join_modules(kernels, kernel, biases[0] if biases else None)

    def _join_modules(
        self, kernels: Sequence[Variable], kernel: LiveVariable, bias: LiveVariable | None
    ) -> Iterator[Assignment]:
        """Yield the candidates that join these kernels, and their modules' biases, in this order."""
        kernel_options = _fit(_concatenate(kernels), kernel)
        if bias is None:
            yield from ({kernel: option} for option in kernel_options)
            return
        biases = [found for each in kernels if (found := self._tensor_by_name(bias, [each]))]
        if len(biases) == len(kernels):
            for kernel_option, bias_option in itertools.product(
                kernel_options, _fit(_concatenate(biases), bias)
            ):
                yield {kernel: kernel_option, bias: bias_option}

    def _complete(
        self, chosen: Assignment, remaining: Sequence[LiveVariable], used: Collection[Use]
    ) -> Iterator[Assignment]:
        """Yield each way to add the remaining variables to `chosen`, whose first is the main variable."""
        if not remaining:
            yield chosen
            return
        variable = remaining[0]
        options = self._from_same_module(variable, chosen)
        # A kernel of the same layer may lie in another module, as in a separable convolution. So may any
        # variable of a custom layer.
        if not options and (len(variable.shape) > 1 or not is_stock(_owner_of(variable))):
            options = self._from_other_modules(variable, chosen, used)
        for option in options:
            yield from self._complete({**chosen, variable: option}, remaining[1:], used)

    def _from_same_module(self, variable: LiveVariable, chosen: Assignment) -> list[Expression]:
        """Return the expressions for a variable from the modules of the tensors that are already chosen."""
        taken = [use.tensor for use in uses_of(chosen)]
        named = self._tensor_by_name(variable, reversed(taken))
        if named is not None and named not in taken:
            tensors = [named]
        else:
            siblings = [sibling for each in taken for sibling in self._tensors_by_module[_module_of(each)]]
            tensors = [sibling for sibling in dict.fromkeys(siblings) if sibling not in taken]

        main_cut = _cut_in(next(iter(chosen.values())))
        options: list[Expression] = []
        for tensor in tensors:
            if main_cut is None:
                options += self._expressions_for(tensor, variable, may_cut="bias" in tensor.name)
            elif tensor.shape and tensor.shape[0] % main_cut.of == 0:
                # A bias is cut as its kernel is. No trial could tell the blocks of a bias of zeros apart.
                options += _fit(Blocks(Stored(tensor), *main_cut, 0), variable)
        return options

    def _from_other_modules(
        self, variable: LiveVariable, chosen: Assignment, used: Collection[Use]
    ) -> list[Expression]:
        """Return the expressions for a variable from the first few unused tensors of its size."""
        taken = {use.tensor for use in uses_of(chosen)}
        unused = (each for each in self._recording.inputs if each not in taken and Use(each) not in used)
        fitting = filter(None, (_fit(Stored(tensor), variable) for tensor in unused))
        return list(itertools.chain.from_iterable(itertools.islice(fitting, _TENSORS_TRIED)))

    def _make_expressions_for(
        self, tensor: Variable, variable: LiveVariable, *, may_cut: bool = True
    ) -> list[Expression]:
        """Return each way to make the variable of the tensor, or of some of its blocks."""
        pieces: list[Expression] = [Stored(tensor)]
        if may_cut:
            pieces += [Blocks(pieces[0], *cut, axis) for cut, axis in _cuts(tensor.shape, variable.shape)]
        return [each for piece in pieces for each in _fit(piece, variable, self._recording.shapes)]

    def _tensor_by_name(self, variable: LiveVariable, beside: Iterable[Variable]) -> Variable | None:
        """Return the tensor with PyTorch's name for the variable, from the module of one of those `beside`.

        Names are needed where values are equal, as the mean and the bias of a fresh BatchNorm are.
        """
        leaf = _leaf_of(variable.name)
        if leaf != "bias" and not is_stock(_owner_of(variable)):
            return None
        for tensor in beside:
            name = join(_module_of(tensor), TORCH_LEAVES.get(leaf, leaf))
            if name in self._recording.weights:
                return self._recording.weights[name]
        return None

    def _for_recurrent_cells(self, tensor: Variable, variables: Sequence[LiveVariable]) -> Assignment | None:
        """Return the candidate for a recurrent layer whose first input kernel is `tensor`, if there is one.

        PyTorch's names decide the rest: weight_ih_l0 goes with weight_hh_l0, and a stacked cell gets l1.
        """
        if not _leaf_of(tensor.name).startswith("weight_ih"):
            return None
        first_suffix = _leaf_of(tensor.name).removeprefix("weight_ih")
        cell_ids = list(dict.fromkeys(id(_owner_of(variable)) for variable in variables))

        def find(name: str) -> Variable | None:
            found: Variable | None = self._recording.weights.get(join(_module_of(tensor), name))
            return found

        candidate = {}
        for variable in variables:
            cell = _owner_of(variable)
            suffix = _add_to_numbers(first_suffix, cell_ids.index(id(cell)))
            try:
                expression = from_torch.weight_of_cell(cell, _leaf_of(variable.name), find, suffix)
            except MismatchError:
                return None
            if expression is None or expression.shape != variable.shape:
                return None
            expression = _with_dtype(expression, variable.dtype)
            if expression is None:
                return None
            candidate[variable] = expression
        return candidate


def _add_to_numbers(text: str, amount: int) -> str:
    return re.sub(r"[0-9]+", lambda number: str(int(number[0]) + amount), text)


def _concatenate(tensors: Iterable[Variable]) -> Expression:
    return Rearrange(Stack(tuple(map(Stored, tensors))), "n o ... -> (n o) ...")


def _cut_in(expression: Expression) -> Cut | None:
    """Return the blocks of its tensor that an expression takes, or None if it takes all."""
    while isinstance(expression, Step):
        if isinstance(expression, Blocks) and len(expression.blocks) < expression.of:
            return Cut(expression.blocks, expression.of)
        expression = expression.inner
    return None


def _module_of(tensor: Variable) -> str:
    return tensor.name.rpartition("/")[0]


def _leaf_of(name: str) -> str:
    return name.rpartition("/")[2]


def _owner_of(variable: LiveVariable) -> object:
    """Return the Keras layer that has the variable."""
    return variable.owners.get(variable.name)


# Giving a tensor the shape and dtype of a variable.


def _cuts(shape: Shape, wanted: Shape) -> Iterator[tuple[Cut, int]]:
    """Yield each cut of a fused tensor that has as many elements as `wanted`, with the axis to cut."""
    if not shape or 0 in shape:
        return
    # PyTorch has the outputs on the first axis, but some models store a matrix transposed.
    axes = (0, 1) if len(shape) == 2 else (0,)
    for axis in axes:
        length = shape[axis]
        width, remainder = divmod(math.prod(wanted) * length, math.prod(shape))
        if remainder or not 0 < width < length:
            continue
        # The variable is `count` of `of` equal blocks.
        block_size = math.gcd(length, width)
        count, of = width // block_size, length // block_size
        # The kernel of an attention layer has the shape (inputs, heads, size of a head).
        has_heads = len(wanted) == 3 and width == wanted[1] * wanted[2]
        if count == 1 and of <= _MAX_FUSED:
            for block in range(of):
                yield Cut((block,), of), axis
            if has_heads and wanted[1] > 1:
                # The projections may also be interleaved, head by head.
                all_heads = of * wanted[1]
                for block in range(of):
                    yield Cut(tuple(range(block, all_heads, of)), all_heads), axis
        elif has_heads:
            # Grouped attention has fewer keys and values than queries: these are the starts of the three.
            for start in sorted({0, max(of - 2 * count, 0), of - count}):
                yield Cut(tuple(range(start, start + count)), of), axis


def _fit(
    tensor: Expression, variable: LiveVariable, activation_shapes: Iterable[Shape] = ()
) -> list[Expression]:
    """Return the tensor in each layout that gives it the variable's shape, and cast to its dtype."""
    if math.prod(tensor.shape) != math.prod(variable.shape):
        return []
    expressions = []
    seen = set()
    for layout in _layouts(tensor.shape, activation_shapes):
        # Layouts that differ only in where they put axes of size 1 give the same values.
        key = tuple((axis, layout.sizes[axis]) for axis in layout.order if layout.sizes[axis] > 1)
        if key in seen:
            continue
        rearranged = _rearrange(tensor, layout, variable.shape)
        if rearranged is not None:
            seen.add(key)
            expressions.append(_with_dtype(rearranged, variable.dtype))
    return [expression for expression in expressions if expression is not None]


def _with_dtype(expression: Expression, dtype: str) -> Expression | None:
    """Return the expression in that dtype, or None if that takes more than a cast between floats."""
    if expression.dtype == dtype:
        return expression
    if "float" in expression.dtype and "float" in dtype:
        return Cast(expression, dtype)
    return None


class _Layout(NamedTuple):
    """A way to reorder a tensor: split its axes, and then transpose them."""

    # For each axis of the tensor, the sizes that it is split into.
    splits: list[Shape]
    # The new order of the axes, which are numbered after the split.
    order: tuple[int, ...]

    @property
    def sizes(self) -> list[int]:
        return [size for split in self.splits for size in split]


def _layouts(shape: Shape, activation_shapes: Iterable[Shape]) -> Iterator[_Layout]:
    """Yield the layouts by which a weight of PyTorch may differ from that of Keras."""
    rank = len(shape)
    unsplit: list[Shape] = [(size,) for size in shape]
    unchanged = tuple(range(rank))
    if rank <= 1:
        yield _Layout(unsplit, unchanged)
    else:
        spatial = unchanged[2:]
        # A kernel goes from (outputs, inputs, ...) to (..., inputs, outputs).
        yield _Layout(unsplit, (*spatial, 1, 0))
        yield _Layout(unsplit, unchanged)
        # An image gets its channels last, without or with an axis for the batch.
        yield _Layout(unsplit, (1, *spatial, 0))
        yield _Layout(unsplit, (0, *spatial, 1))
        # A kernel may also go to (..., outputs, inputs).
        yield _Layout(unsplit, (*spatial, 0, 1))

    if rank in (1, 2):
        # The last axis may be a flattened image, which has its channels first in PyTorch and last in Keras.
        images = [seen for seen in activation_shapes if len(seen) > 2 and math.prod(seen[1:]) == shape[-1]]
        order = (2, 1, 0) if rank == 2 else (1, 0)
        for channels in sorted({image[1] for image in images}):
            yield _Layout([*unsplit[:-1], (channels, shape[-1] // channels)], order)


def _rearrange(tensor: Expression, layout: _Layout, wanted: Shape) -> Expression | None:
    """Return the tensor in that layout and then reshaped, or None if einops cannot express the reshape."""
    transposed = [layout.sizes[axis] for axis in layout.order]
    factors = _common_factors(transposed, wanted)
    if factors is None or len(factors) > len(string.ascii_lowercase):
        return None
    # Each factor is one named axis of the einops pattern.
    sizes = dict(zip(string.ascii_lowercase, factors, strict=False))
    names_by_axis = dict(zip(layout.order, _group_names(sizes, transposed), strict=True))
    in_stored_order = (names_by_axis[axis] for axis in sorted(names_by_axis))
    left = [[name for _ in split for name in next(in_stored_order)] for split in layout.splits]
    right = _group_names(sizes, wanted)
    if left == right:
        return tensor
    # To split an axis, einops needs the sizes of all its factors but one.
    needed_sizes = tuple((name, sizes[name]) for group in left for name in group[:-1])
    return Rearrange(tensor, f"{as_side(left)} -> {as_side(right)}", needed_sizes)


def _common_factors(one: Sequence[int], other: Sequence[int]) -> list[int] | None:
    """Return the sizes from which both shapes arise by merging neighbours, or None if there are none.

    For (6, 4) and (2, 12) they are 2, 3 and 4. For (2, 3) and (3, 2) there are none.
    """
    products = {1, *itertools.accumulate(one, operator.mul), *itertools.accumulate(other, operator.mul)}
    steps = list(itertools.pairwise(sorted(products)))
    if any(high % low for low, high in steps):
        return None
    return [high // low for low, high in steps]


def _group_names(sizes: dict[str, int], shape: Sequence[int]) -> list[list[str]]:
    """Return for each axis of the shape the consecutive names whose sizes multiply to its size."""
    names = iter(sizes)
    groups = []
    for size in shape:
        group: list[str] = []
        while math.prod(sizes[name] for name in group) < size:
            group.append(next(names))
        groups.append(group)
    return groups
