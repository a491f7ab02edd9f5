"""Reading expressions, one batch at a time, and a Checkpoint whose variables are expressions."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from weightsvc._base.names import QUANTISED
from weightsvc._checkpoint.boxes import Box, whole
from weightsvc._checkpoint.checkpoint import (
    Checkpoint,
    Variable,
    boxes_of,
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
from weightsvc._checkpoint.inherited import inherited_by
from weightsvc._checkpoint.reader import Entry, Reader, Request, check_size
from weightsvc._checkpoint.selection import Selection, select_all, shape_of, size_of


class DerivedReader(Reader):
    """The reader of what a recipe makes of a source. Closing it closes the source."""

    def __init__(
        self,
        source: Checkpoint,
        expressions: Mapping[str, Expression],
        *,
        has_dotted_keys: bool = False,
        ignored: Iterable[str] = (),
    ) -> None:
        """`ignored` names variables of the source that a layer may lose without that being a fault."""
        self.source = source
        self._ignored = set(ignored)
        self.expressions: dict[Entry, Expression] = {}
        for name, expression in expressions.items():
            key = name.replace("/", ".") if has_dotted_keys else name
            self.expressions[_entry(name, key, expression)] = expression
        for entry, variable in inherited_by(expressions, source).items():
            self.expressions[entry] = Stored(variable)
        label = f"{label_of(source)} after its recipe"
        origin = "safetensors" if has_dotted_keys else None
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
        """Return the source's variables that no expression reads."""
        taken = {variable for expression in self.expressions.values() for variable in expression.variables()}
        return [
            variable
            for variable in (*self.source.values(), *left_out_of(self.source))
            if variable not in taken
        ]

    def dropped_by_layer(self) -> dict[str, list[Variable]]:
        """Map each layer of the result to what was left out of the source's layers that it is made from."""
        beside: dict[str, list[Variable]] = defaultdict(list)
        dropped: dict[str, list[Variable]] = defaultdict(list)
        for variable in self.left_out():
            if variable.name not in self._ignored:
                beside[_layer_of(variable)].append(variable)
        for entry, expression in self.expressions.items():
            if entry.hidden:
                continue
            for layer in {_layer_of(variable) for variable in expression.variables()}:
                # Variables at the top of a source need not belong together, so only a bias counts there.
                lost = [variable for variable in beside[layer] if layer or variable.name == "bias"]
                dropped[entry.name.rpartition("/")[0]] += lost
        return dropped


def with_slashes(name: str) -> str:
    """Return a name with slashes in place of the dots with which PyTorch joins scopes."""
    return name.replace(".", "/")


def is_counter(name: str) -> bool:
    """Tell whether it is a counter that TensorFlow's or PyTorch's files hold beside a layer's weights.

    Those bear on no output, so it is no fault if nothing takes them.
    """
    return with_slashes(name).rpartition("/")[2] in ("save_counter", "num_batches_tracked")


def _layer_of(variable: Variable) -> str:
    return with_slashes(variable.name).rpartition("/")[0]


def evaluate(wanted: Sequence[tuple[Expression, Selection]]) -> list[Array]:
    """Return a fresh array for a selection of each expression. All that they need is read in one batch."""
    asked: list[tuple[Variable, Selection]] = []
    arrays: dict[int, Array] = {}

    def ask(variable: Variable, selection: Selection) -> Later:
        place = len(asked)
        asked.append((variable, selection))
        # An array is let go of at its use, so that the results do not pile up beside their originals.
        return lambda: arrays.pop(place)

    pending = [
        expression.plan(selection, ask) if size_of(selection) else None for expression, selection in wanted
    ]
    arrays.update(enumerate(read_selections(asked)))
    results = []
    for (expression, selection), compute in zip(wanted, pending, strict=True):
        if compute and isinstance(expression, Stored | Cast):
            results.append(compute())
            continue
        # Other expressions may give a view, or an array that is not aligned.
        result = allocate(shape_of(selection), expression.dtype)
        if compute:
            result[...] = compute()
        results.append(result)
    return results


def value_of(expression: Expression) -> Array:
    """Return all the values of an expression."""
    return evaluate([(expression, select_all(expression.shape))])[0]


def left_out_of(checkpoint: Checkpoint) -> list[Variable]:
    """Return the variables that a recipe did not take. For a scope or any other checkpoint there are none."""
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
