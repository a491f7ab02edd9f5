"""A recipe's rules as JSON, and the expressions that they stand for."""

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Annotated, Any, Literal

import msgspec

from weightsvc._base.errors import FormatError, LimitError, MismatchError
from weightsvc._base.names import check_name, check_unreserved, suggest
from weightsvc._checkpoint import expressions as made
from weightsvc._checkpoint.checkpoint import Checkpoint, label_of
from weightsvc._checkpoint.dtypes import ITEMSIZES
from weightsvc._checkpoint.expressions import Expression
from weightsvc._recipes.patterns import Pattern, escape

_MAX_DEPTH, _MAX_STEPS = 8, 32
_Size = Annotated[int, msgspec.Meta(ge=1, lt=2**62)]


class _Strict(msgspec.Struct, forbid_unknown_fields=True):
    pass


class _Blocks(_Strict):
    blocks: Annotated[tuple[Annotated[int, msgspec.Meta(ge=0)], ...], msgspec.Meta(min_length=1)]
    of: _Size
    axis: int = 0

    def __post_init__(self) -> None:
        if max(self.blocks) >= self.of:
            raise ValueError(f"Blocks count from 0, so {self.of} of them have no block {max(self.blocks)}")

    def of_expression(self, inner: Expression) -> Expression:
        return made.Blocks(inner, self.blocks, self.of, self.axis + len(inner.shape) * (self.axis < 0))


class _Rearrange(_Strict):
    rearrange: str
    sizes: dict[str, _Size] = {}

    def of_expression(self, inner: Expression) -> Expression:
        return made.Rearrange(inner, self.rearrange, tuple(self.sizes.items()))


class _Reduce(_Strict):
    reduce: str
    by: Literal["sum", "mean", "max", "min", "prod"]
    sizes: dict[str, _Size] = {}

    def of_expression(self, inner: Expression) -> Expression:
        return made.Reduce(inner, self.reduce, tuple(self.sizes.items()), by=self.by)


class _Cast(_Strict):
    cast: str

    def __post_init__(self) -> None:
        if self.cast not in ITEMSIZES:
            raise ValueError(
                f"There is no dtype {self.cast!r:.40}.{suggest(self.cast, ITEMSIZES)}".rstrip(".")
            )

    def of_expression(self, inner: Expression) -> Expression:
        return inner if inner.dtype == self.cast else made.Cast(inner, self.cast)


class _Zeros(_Strict):
    zeros: bool

    def of_expression(self, inner: Expression) -> Expression:
        return made.Zeros(inner) if self.zeros else inner


class _Tied(_Strict):
    tied: bool

    def of_expression(self, inner: Expression) -> Expression:
        return made.Tied(inner) if self.tied else inner


_STEPS = {kind.__struct_fields__[0]: kind for kind in (_Blocks, _Rearrange, _Reduce, _Cast, _Zeros, _Tied)}


class _Source:
    """A `from` and its `steps`."""

    def __init__(self, fields: Mapping[str, Any], depth: int = 0) -> None:
        if depth > _MAX_DEPTH:
            raise FormatError(f"`from` is nested beyond the limit of {_MAX_DEPTH} levels")
        if unknown := fields.keys() - {"from", "steps"}:
            raise FormatError(f"{min(unknown)!r:.80} is not known: expected `to`, `from` and perhaps `steps`")
        given, steps = fields.get("from"), fields.get("steps", [])
        if not isinstance(steps, list) or len(steps) > _MAX_STEPS:
            raise FormatError(f"`steps` must be a list of at most {_MAX_STEPS}")
        self._steps, self._is_stack = list(map(_step, steps)), isinstance(given, list)
        members: list[Any] = given if isinstance(given, list) and given else [given]
        if not all(member and isinstance(member, str | dict) for member in members):
            raise FormatError("`from` must be a name, or a list of names or of {from, steps}")
        self._members = [Pattern(m) if isinstance(m, str) else _Source(m, depth + 1) for m in members]

    def patterns(self) -> Iterator[Pattern]:
        for member in self._members:
            yield from member.patterns() if isinstance(member, _Source) else [member]

    def expression(self, find: Callable[[Pattern], Expression]) -> Expression:
        members = [m.expression(find) if isinstance(m, _Source) else find(m) for m in self._members]
        expression = made.Stack(tuple(members)) if self._is_stack else members[0]
        for step in self._steps:
            expression = step.of_expression(expression)
        return expression


def _step(fields: Any) -> Any:
    kinds = [kind for name, kind in _STEPS.items() if isinstance(fields, dict) and name in fields]
    if len(kinds) != 1:
        raise FormatError(f"the step {json.dumps(fields):.200} must have exactly one of {', '.join(_STEPS)}")
    try:
        return msgspec.convert(fields, kinds[0])
    except msgspec.ValidationError as error:
        raise FormatError(f"in the step {json.dumps(fields):.200}: {error}") from None


class Rule:
    def __init__(self, number: int, fields: Any) -> None:
        to = fields.get("to") if isinstance(fields, dict) else None
        self._label = f"Rule {number} of the recipe" + (f" (to {to!r:.200})" if to else "")
        try:
            if not (to and isinstance(to, str)):
                raise FormatError("expected an object with `to`, which is a name, and `from`")
            self._to = Pattern(to)
            self._source = _Source({key: value for key, value in fields.items() if key != "to"})
            self._leading = max(self._source.patterns(), key=lambda pattern: len(pattern.placeholders))
            for pattern in (self._to, *self._source.patterns()):
                if not pattern.placeholders <= self._leading.placeholders:
                    raise FormatError(
                        f"{pattern.text!r:.200} has a placeholder that {self._leading.text!r:.200} lacks"
                    )
        except FormatError as error:
            raise FormatError(f"{self._label} is not valid: {error}.") from None

    def expressions(self, source: Checkpoint, taken: Mapping[str, object]) -> dict[str, Expression]:
        """Return those of the names that it gives which are not taken yet."""
        given: dict[str, Expression] = {}
        for values in self._matches(source):
            if (name := self._to.fill(values)) in given:
                raise MismatchError(
                    f"{self._label} gives {name!r} twice. Use in `to` every placeholder of `from`."
                )
            if name not in taken:
                given[name] = self._expression(name, source, values)
        return given

    def _matches(self, source: Checkpoint) -> list[dict[str, str]]:
        leading = self._leading
        if not leading.placeholders:
            return [{}]
        for names in (source, (variable.key for variable in source.values())):
            if matches := [values for name in names if (values := leading.match(name)) is not None]:
                return matches
        raise MismatchError(
            f"{self._label} gives no name: nothing in {label_of(source)} matches {leading.text!r:.200}."
            + suggest(leading.text, source)
        )

    def _expression(self, name: str, source: Checkpoint, values: Mapping[str, str]) -> Expression:
        def find(pattern: Pattern) -> Expression:
            if (wanted := pattern.fill(values)) not in source:
                raise MismatchError(f"{label_of(source)} has no {wanted!r:.200}.{suggest(wanted, source)}")
            return made.Stored(source[wanted])

        try:
            check_unreserved(check_name(name))
            return self._source.expression(find)
        except (FormatError, LimitError, MismatchError) as error:
            said = str(error) + "." * (str(error)[-1] not in ".?")
            raise type(error)(f"{self._label} cannot give {name!r:.200}: {said}") from None


def as_fields(expression: Expression, spell: Callable[[str], str] = escape) -> dict[str, Any]:
    """Return the `from` and `steps` that stand for it."""
    steps: list[dict[str, Any]] = []
    while isinstance(expression, made.Step):
        steps.insert(0, _step_fields(expression))
        expression = expression.inner
    if isinstance(expression, made.Stack):
        members = [as_fields(member, spell) for member in expression.members]
        given: Any = [m["from"] if list(m) == ["from"] and isinstance(m["from"], str) else m for m in members]
    else:
        given = spell(next(expression.variables()).name)
    return {"from": given, "steps": steps} if steps else {"from": given}


def _step_fields(step: made.Step) -> dict[str, Any]:
    match step:
        case made.Blocks():
            return {"blocks": list(step.blocks), "of": step.of, "axis": step.axis}
        case made.Rearrange():
            how = (
                {"reduce": step.pattern, "by": step.by}
                if isinstance(step, made.Reduce)
                else {"rearrange": step.pattern}
            )
            return how | ({"sizes": dict(step.sizes)} if step.sizes else {})
        case made.Cast():
            return {"cast": step.to}
    return {"zeros" if isinstance(step, made.Zeros) else "tied": True}
