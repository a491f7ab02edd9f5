"""Which of the reference's tensors may give a unit its weights, the likeliest first."""

import functools
import itertools
import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence

from weightsvc._base.errors import MismatchError
from weightsvc._base.names import join
from weightsvc._checkpoint.checkpoint import Variable
from weightsvc._checkpoint.expressions import Blocks, Cast, Expression, Rearrange, Stack, Step, Stored
from weightsvc._frameworks.keras.kinds import is_stock
from weightsvc._recipes.search.forms import Cut, cut, cuts_of, forms_of
from weightsvc._recipes.search.reference import Recording
from weightsvc._recipes.search.units import Choice
from weightsvc._restore import torch_layers
from weightsvc._restore.layouts import TORCH_LEAVES
from weightsvc._restore.model import LiveVariable, derives_from

# For a tensor that one of a unit's further variables must find outside the first one's module.
_NEARBY = 6
_MAX_PER_TENSOR = 256
# A tensor, and the block of it that is taken.
Use = tuple[Variable, Cut | None]


def uses_of(choice: Choice) -> Iterator[Use]:
    for expression in choice.values():
        yield from ((variable, _cut_in(expression)) for variable in expression.variables())


class Candidates:
    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        # Every path asks again.
        self._expressions = functools.cache(self._all_expressions)
        self._modules: dict[str, list[Variable]] = defaultdict(list)
        for tensor in recording.weights.values():
            self._modules[_module_of(tensor)].append(tensor)

    def led_by(
        self, tensor: Variable, variables: Sequence[LiveVariable], used: Collection[Use]
    ) -> list[Choice]:
        """Return the choices in which that tensor gives the largest of the variables."""
        if derives_from(_owner_of(variables[0]), *torch_layers.CELLS):
            return list(self._of_cells(tensor, variables))
        first, *others = sorted(variables, key=lambda v: (-len(v.shape), -math.prod(v.shape)))
        is_named = self._namesake(first, [tensor]) in (None, tensor) or len(first.shape) > 1
        choices = (
            choice
            for expression in (self._expressions(tensor, first) if is_named else ())
            for choice in self._completed({first: expression}, others, used)
        )
        return list(itertools.islice(choices, _MAX_PER_TENSOR))

    def fused_from(self, tensors: Sequence[Variable], variables: Sequence[LiveVariable]) -> Iterator[Choice]:
        """Yield the choices in which several modules that share their input lie side by side."""
        kernel, *biases = sorted(variables, key=lambda variable: -len(variable.shape))
        for count in (2, 3):
            alike = [
                t
                for t in tensors
                if len(t.shape) > 1 and count * math.prod(t.shape) == math.prod(kernel.shape)
            ]
            for members in itertools.permutations(alike[:_NEARBY], count):
                found = [self._namesake(bias, [member]) for bias in biases[:1] for member in members]
                if len(biases) > 1 or None in found or len({member.shape for member in members}) > 1:
                    continue
                sides = zip((kernel, *biases), (members, [each for each in found if each]), strict=False)
                options = [self._typed(forms_of(_joined(side), v.shape), v) for v, side in sides]
                yield from (
                    dict(zip((kernel, *biases), each, strict=True)) for each in itertools.product(*options)
                )

    def _completed(
        self, chosen: Choice, others: Sequence[LiveVariable], used: Collection[Use]
    ) -> Iterator[Choice]:
        if not others:
            yield chosen
            return
        variable, taken = others[0], [tensor for tensor, _ in uses_of(chosen)]
        leading = next(iter(chosen.values()))
        namesake = self._namesake(variable, taken[::-1])
        siblings = [t for each in taken for t in self._modules[_module_of(each)] if t not in taken]
        pool = [namesake] if namesake and namesake not in taken else list(dict.fromkeys(siblings))
        options = [form for tensor in pool for form in self._like(leading, tensor, variable)]
        if not options and (len(variable.shape) > 1 or not is_stock(_owner_of(variable))):
            free = (t for t in self._recording.inputs if t not in taken and (t, None) not in used)
            fitting = filter(None, (self._typed(forms_of(Stored(t), variable.shape), variable) for t in free))
            options = [form for forms in itertools.islice(fitting, _NEARBY) for form in forms]
        for option in options:
            yield from self._completed({**chosen, variable: option}, others[1:], used)

    def _like(self, leading: Expression, tensor: Variable, variable: LiveVariable) -> list[Expression]:
        """A bias is cut as its kernel is. Zeros would fit any block, and so prove nothing."""
        if (how := _cut_in(leading)) is None:
            return self._expressions(tensor, variable, may_cut="bias" in tensor.name)
        block = cut(Stored(tensor), how, 0)
        return self._typed(forms_of(block, variable.shape), variable) if block else []

    def _all_expressions(
        self, tensor: Variable, variable: LiveVariable, *, may_cut: bool = True
    ) -> list[Expression]:
        whole = Stored(tensor)
        pieces = [whole, *(cut(whole, *how) for how in cuts_of(whole, variable.shape) if may_cut)]
        forms = (
            form
            for piece in pieces
            if piece
            for form in forms_of(piece, variable.shape, self._recording.shapes)
        )
        return self._typed(forms, variable)

    def _namesake(self, variable: LiveVariable, beside: Iterable[Variable]) -> Variable | None:
        """Return what PyTorch's own layers would call it. No trial tells fresh statistics apart."""
        leaf = variable.name.rpartition("/")[2]
        if not is_stock(_owner_of(variable)) and leaf != "bias":
            return None
        names = (join(_module_of(tensor), TORCH_LEAVES.get(leaf, leaf)) for tensor in beside)
        return next(filter(None, map(self._recording.weights.get, names)), None)

    def _of_cells(self, tensor: Variable, variables: Sequence[LiveVariable]) -> Iterator[Choice]:
        module, leaf = _module_of(tensor), tensor.name.rpartition("/")[2]
        if not leaf.startswith("weight_ih"):
            return
        cells = list({id(cell): cell for cell in map(_owner_of, variables)})
        choice = {}
        for variable in variables:
            cell, suffix = _owner_of(variable), leaf.removeprefix("weight_ih")
            deeper = cells.index(id(cell))
            suffix = re.sub(r"[0-9]+", functools.partial(_added, deeper), suffix)
            try:
                made = torch_layers.of_cell(
                    cell,
                    variable.name.rpartition("/")[2],
                    lambda name: self._recording.weights.get(join(module, name)),
                    suffix,
                )
            except MismatchError:
                return
            if made is None or made.shape != variable.shape or not (typed := self._typed([made], variable)):
                return
            choice[variable] = typed[0]
        yield choice

    @staticmethod
    def _typed(forms: Iterable[Expression], variable: LiveVariable) -> list[Expression]:
        dtype = variable.dtype
        akin = (form for form in forms if form.dtype == dtype or ("float" in form.dtype and "float" in dtype))
        return [form if form.dtype == dtype else Cast(form, dtype) for form in akin]


def _added(offset: int, number: re.Match[str]) -> str:
    return str(int(number[0]) + offset)


def _joined(tensors: Iterable[Variable]) -> Expression:
    return Rearrange(Stack(tuple(map(Stored, tensors))), "n o ... -> (n o) ...")


def _cut_in(expression: Expression) -> Cut | None:
    while isinstance(expression, Step):
        if isinstance(expression, Blocks) and len(expression.blocks) < expression.of:
            return Cut(expression.blocks, expression.of)
        expression = expression.inner
    return None


def _module_of(tensor: Variable) -> str:
    return tensor.name.rpartition("/")[0]


def _owner_of(variable: LiveVariable) -> object:
    return variable.owners.get(variable.name)
