"""A Checkpoint of expressions."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from weightsvc._base.names import QUANTISED
from weightsvc._checkpoint.boxes import Box, whole
from weightsvc._checkpoint.checkpoint import (
    Checkpoint,
    Variable,
    boxes_of,
    checkpoint_of,
    chunks_of,
    is_quantised,
    label_of,
    read_selections,
    reader_of,
    scope_of,
    sources_of,
)
from weightsvc._checkpoint.dtypes import Array, allocate
from weightsvc._checkpoint.expressions import Cast, Expression, Later, Stored, Zeros
from weightsvc._checkpoint.reader import Entry, Reader, Request, check_size
from weightsvc._checkpoint.selection import Selection, select_all, shape_of, size_of


class DerivedReader(Reader):
    def __init__(
        self,
        source: Checkpoint,
        expressions: Mapping[str, Expression],
        *,
        has_dotted_keys: bool = False,
        ignored: Iterable[str] = (),
    ) -> None:
        """It owns `source`. What is `ignored` belongs to no layer, though it lies in one."""
        self.source, self._ignored = source, set(ignored)
        self.expressions = {
            _entry(name, name.replace("/", ".") if has_dotted_keys else name, expression): expression
            for name, expression in expressions.items()
        }
        label, origin = f"{label_of(source)} after its recipe", "safetensors" if has_dotted_keys else None
        super().__init__(label, list(self.expressions), source.metadata, origin)
        self.sources = sources_of(source)

    def read(self, requests: Sequence[Request]) -> list[Array]:
        return evaluate([(self.expressions[entry], selection) for entry, selection in requests])

    def chunks_of(self, entry: Entry) -> Iterable[tuple[Box, bytes]] | None:
        expression = self.expressions[entry]
        return chunks_of(expression.variable) if isinstance(expression, Stored) else None

    def close(self) -> None:
        self.source.close()

    def left_out(self) -> list[Variable]:
        taken = {variable for expression in self.expressions.values() for variable in expression.variables()}
        return [
            variable
            for variable in (*self.source.values(), *left_out_of(self.source))
            if variable not in taken
        ]

    def dropped_by_layer(self) -> dict[str, list[Variable]]:
        """Map each layer to what was left out of the layers that its variables came from."""
        beside: dict[str, list[Variable]] = defaultdict(list)
        dropped: dict[str, list[Variable]] = defaultdict(list)
        for variable in self.left_out():
            if variable.name not in self._ignored:
                beside[layer_in_source(variable.name)].append(variable)
        for entry, expression in self.expressions.items():
            for layer in {layer_in_source(variable.name) for variable in expression.variables()}:
                # At the top, all kinds of things lie side by side.
                dropped[entry.name.rpartition("/")[0]] += [
                    v for v in beside[layer] if layer or v.name == "bias"
                ]
        return dropped


def layer_in_source(name: str) -> str:
    """PyTorch's names may have kept their dots."""
    return name.replace(".", "/").rpartition("/")[0]


def evaluate(wanted: Sequence[tuple[Expression, Selection]]) -> list[Array]:
    """Read all that they need in one batch."""
    asked: list[tuple[Variable, Selection]] = []
    arrays: dict[int, Array] = {}

    def ask(variable: Variable, selection: Selection) -> Later:
        place = len(asked)
        asked.append((variable, selection))
        # Let go of at once, so that results do not pile up beside their originals.
        return lambda: arrays.pop(place)

    plans = [expression.plan(at, ask) if size_of(at) else None for expression, at in wanted]
    arrays.update(enumerate(read_selections(asked)))
    results = []
    for (expression, selection), plan in zip(wanted, plans, strict=True):
        if plan and isinstance(expression, Stored | Cast):
            results.append(plan())
            continue
        results.append(allocate(shape_of(selection), expression.dtype))
        if plan:
            results[-1][...] = plan()
    return results


def value_of(expression: Expression) -> Array:
    return evaluate([(expression, select_all(expression.shape))])[0]


def as_variable(expression: Expression) -> Variable:
    """It goes by the name of the first variable that it is made of."""
    first = next(expression.variables())
    return Checkpoint(DerivedReader(checkpoint_of(first), {first.name: expression}))[first.name]


def left_out_of(checkpoint: Checkpoint) -> list[Variable]:
    """Return what a recipe did not take. A scope has no part in that."""
    reader = reader_of(checkpoint)
    return reader.left_out() if isinstance(reader, DerivedReader) and not scope_of(checkpoint) else []


def dropped_from(checkpoint: Checkpoint) -> Mapping[str, list[Variable]]:
    """Return what a recipe left out of each layer, by the layer's name in the whole checkpoint."""
    reader = reader_of(checkpoint)
    return reader.dropped_by_layer() if isinstance(reader, DerivedReader) else {}


def _entry(name: str, key: str, expression: Expression) -> Entry:
    check_size(name, expression.dtype, expression.shape)
    inner = expression
    while isinstance(inner, Cast | Zeros):
        inner = inner.inner
    parts = boxes_of(inner.variable) if isinstance(inner, Stored) else (whole(expression.shape),)
    marks = (QUANTISED,) if any(map(is_quantised, expression.variables())) else ()
    return Entry(name, key, expression.dtype, expression.shape, parts, marks)
