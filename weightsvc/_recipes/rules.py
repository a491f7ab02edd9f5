"""Parsing a recipe's rules, and compiling them to expressions.

    {"to": "block_{i}/query", "from": "h/{i}/qkv", "steps": [{"blocks": [0], "of": 3}]}

That is a Rule. Its `to` and `from` are Patterns. It gives one variable for each name in the source that
matches `from`, and passes the values through its steps. A `from` may also be a list, whose members
are stacked.
"""

import json
import re
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from typing import Annotated, Any, Literal, NamedTuple

import msgspec

from weightsvc._base.errors import FormatError, LimitError, MismatchError
from weightsvc._base.names import check_name, check_unreserved, suggest
from weightsvc._checkpoint import expressions
from weightsvc._checkpoint.checkpoint import Checkpoint, label_of
from weightsvc._checkpoint.dtypes import ITEMSIZES
from weightsvc._checkpoint.expressions import Expression

_MAX_DEPTH = 8
_MAX_STEPS = 32
_MAX_WILDCARDS = 3


class Rule:
    """One rule of a recipe. Making it checks its form, and `compile` checks it against a source."""

    def __init__(self, number: int, fields: Any) -> None:
        to = fields.get("to") if isinstance(fields, dict) else None
        self._label = f"Rule {number} of the recipe"
        if to:
            self._label += f" (to {to!r:.200})"
        try:
            if not (to and isinstance(to, str)):
                raise FormatError("expected an object with `to`, which is a name, and `from`")
            self._to = Pattern(to)
            self._from = _From({key: value for key, value in fields.items() if key != "to"})
            # Only this pattern is matched against the source. Its matches fill in all the others.
            self._matched = max(self._from.patterns(), key=lambda pattern: len(pattern.placeholders))
            for pattern in (self._to, *self._from.patterns()):
                if not pattern.placeholders <= self._matched.placeholders:
                    raise FormatError(
                        f"{pattern.text!r:.200} has a placeholder that {self._matched.text!r:.200} lacks"
                    )
        except FormatError as error:
            raise FormatError(f"{self._label} is not valid: {error}.") from None

    def compile(self, source: Checkpoint, skip: Container[str]) -> dict[str, Expression]:
        """Return the expression for each name that the rule gives, except for the names in `skip`."""
        compiled: dict[str, Expression] = {}
        for values in self._matches(source):
            name = self._to.fill(values)
            if name in compiled:
                raise MismatchError(
                    f"{self._label} gives {name!r} twice. Use in `to` every placeholder of `from`."
                )
            if name not in skip:
                compiled[name] = self._expression(name, source, values)
        return compiled

    def _matches(self, source: Checkpoint) -> list[dict[str, str]]:
        """Return the placeholders' values for each match among the source's names, or else among its keys."""
        pattern = self._matched
        if not pattern.placeholders:
            return [{}]
        matches = pattern.match_all(source) or pattern.match_all(variable.key for variable in source.values())
        if not matches:
            raise MismatchError(
                f"{self._label} gives no name: nothing in {label_of(source)} matches {pattern.text!r:.200}."
                + suggest(pattern.text, source)
            )
        return matches

    def _expression(self, name: str, source: Checkpoint, values: Mapping[str, str]) -> Expression:
        def find(pattern: Pattern) -> Expression:
            wanted = pattern.fill(values)
            if wanted not in source:
                raise MismatchError(f"{label_of(source)} has no {wanted!r:.200}.{suggest(wanted, source)}")
            return expressions.Stored(source[wanted])

        try:
            check_unreserved(check_name(name))
            return self._from.expression(find)
        except (FormatError, LimitError, MismatchError) as error:
            reason = str(error)
            if not reason.endswith((".", "?")):
                reason += "."
            raise type(error)(f"{self._label} cannot give {name!r:.200}: {reason}") from None


class _From:
    """A `from` with its `steps`. Each member of a list in `from` is a pattern, or again one of these."""

    def __init__(self, fields: Mapping[str, Any], depth: int = 0) -> None:
        if depth > _MAX_DEPTH:
            raise FormatError(f"`from` is nested beyond the limit of {_MAX_DEPTH} levels")
        if unknown := fields.keys() - {"from", "steps"}:
            raise FormatError(f"{min(unknown)!r:.80} is not known: expected `to`, `from` and perhaps `steps`")

        steps = fields.get("steps", [])
        if not isinstance(steps, list) or len(steps) > _MAX_STEPS:
            raise FormatError(f"`steps` must be a list of at most {_MAX_STEPS}")
        self._steps = [_parse_step(step) for step in steps]

        given = fields.get("from")
        self._is_stack = isinstance(given, list)
        members: list[Any] = given if isinstance(given, list) else [given]
        if not members or not all(member and isinstance(member, str | dict) for member in members):
            raise FormatError("`from` must be a name, or a list of names or of {from, steps}")
        self._members = [
            Pattern(member) if isinstance(member, str) else _From(member, depth + 1) for member in members
        ]

    def patterns(self) -> Iterator["Pattern"]:
        """Yield the patterns at every depth."""
        for member in self._members:
            if isinstance(member, Pattern):
                yield member
            else:
                yield from member.patterns()

    def expression(self, find: Callable[["Pattern"], Expression]) -> Expression:
        """Return the expression that this stands for, given the variable that `find` has for each pattern."""
        members = [
            find(member) if isinstance(member, Pattern) else member.expression(find)
            for member in self._members
        ]
        expression = expressions.Stack(tuple(members)) if self._is_stack else members[0]
        for step in self._steps:
            expression = step.apply_to(expression)
        return expression


# Patterns.


_TOKEN = re.compile(
    r"\\(?P<escaped>.) | \{(?P<letter>[A-Za-z])\} | (?P<wildcard>\*\*) | (?P<plain>.)", re.DOTALL | re.VERBOSE
)
_SPECIAL_CHARACTER = re.compile(r"[\\{}*]")


class _Token(NamedTuple):
    kind: Literal["character", "digits", "segments"]
    # The character itself, or else the name of the placeholder.
    text: str


class Pattern:
    """A name with placeholders: `{i}` stands for digits, and `**` for any segments. A backslash escapes.

    `{i}` in one pattern of a rule is the same as `{i}` in another. `**` has no name, so the first in one
    pattern is the same as the first in another.
    """

    def __init__(self, text: str) -> None:
        self.text = text
        self._tokens = list(_tokenize(text))
        self.placeholders = {token.text for token in self._tokens if token.kind != "character"}
        self._regex = re.compile(_as_regex(self._tokens))

    def match_all(self, names: Iterable[str]) -> list[dict[str, str]]:
        """Return the values of the placeholders for each name that matches."""
        return [match.groupdict("") for match in map(self._regex.fullmatch, names) if match]

    def fill(self, values: Mapping[str, str]) -> str:
        """Return the name in which the placeholders have these values."""
        name = "".join(text if kind == "character" else values[text] for kind, text in self._tokens)
        if all(values[placeholder] for placeholder in self.placeholders):
            return name
        # A `**` that stands for no segment leaves a slash too many.
        return "/".join(segment for segment in name.split("/") if segment)


def escape(name: str) -> str:
    """Return the pattern that matches only this name."""
    return _SPECIAL_CHARACTER.sub(r"\\\g<0>", name)


def _tokenize(text: str) -> Iterator[_Token]:
    wildcards = 0
    for match in _TOKEN.finditer(text):
        if match["letter"]:
            yield _Token("digits", match["letter"])
        elif match["wildcard"]:
            wildcards += 1
            starts_a_segment = match.start() == 0 or text[match.start() - 1] == "/"
            ends_a_segment = match.end() == len(text) or text[match.end()] == "/"
            if not (starts_a_segment and ends_a_segment) or wildcards > _MAX_WILDCARDS:
                raise FormatError(
                    f"`**` in {text!r:.200} must stand for whole segments, {_MAX_WILDCARDS} times at most"
                )
            yield _Token("segments", f"wildcard{wildcards}")
        else:
            yield _Token("character", match["escaped"] or match["plain"])


def _as_regex(tokens: list[_Token]) -> str:
    """Return a regular expression with a named group for each placeholder."""
    regex = ""
    for position, token in enumerate(tokens):
        follows_wildcard = position > 0 and tokens[position - 1].kind == "segments"
        if token.kind == "character":
            # The slash after a `**` is part of that one's group, so that both can be absent.
            if not follows_wildcard:
                regex += re.escape(token.text)
        elif token.kind == "digits":
            is_repeated = tokens.index(token) < position
            regex += f"(?P={token.text})" if is_repeated else f"(?P<{token.text}>[0-9]++)"
        elif position == len(tokens) - 1:
            regex += f"(?P<{token.text}>.+)"
        else:
            regex += f"(?:(?P<{token.text}>.+?)/)?"
    return regex


# Steps. docs/recipes.md says what each does.


_Size = Annotated[int, msgspec.Meta(ge=1, lt=2**62)]


class _Step(msgspec.Struct, forbid_unknown_fields=True):
    """A step as it stands in JSON. Each kind is recognised by the name of its first field."""

    def apply_to(self, inner: Expression) -> Expression:
        raise NotImplementedError


class _Blocks(_Step):
    blocks: Annotated[tuple[Annotated[int, msgspec.Meta(ge=0)], ...], msgspec.Meta(min_length=1)]
    of: _Size
    axis: int = 0

    def __post_init__(self) -> None:
        if max(self.blocks) >= self.of:
            raise ValueError(f"Blocks count from 0, so {self.of} of them have no block {max(self.blocks)}")

    def apply_to(self, inner: Expression) -> Expression:
        axis = self.axis + len(inner.shape) if self.axis < 0 else self.axis
        return expressions.Blocks(inner, self.blocks, self.of, axis)


class _Rearrange(_Step):
    rearrange: str
    sizes: dict[str, _Size] = {}

    def apply_to(self, inner: Expression) -> Expression:
        return expressions.Rearrange(inner, self.rearrange, tuple(self.sizes.items()))


class _Reduce(_Step):
    reduce: str
    by: Literal["sum", "mean", "max", "min", "prod"]
    sizes: dict[str, _Size] = {}

    def apply_to(self, inner: Expression) -> Expression:
        return expressions.Reduce(inner, self.reduce, tuple(self.sizes.items()), by=self.by)


class _Cast(_Step):
    cast: str

    def __post_init__(self) -> None:
        if self.cast not in ITEMSIZES:
            raise ValueError(
                f"There is no dtype {self.cast!r:.40}.{suggest(self.cast, ITEMSIZES)}".rstrip(".")
            )

    def apply_to(self, inner: Expression) -> Expression:
        return inner if inner.dtype == self.cast else expressions.Cast(inner, self.cast)


class _Zeros(_Step):
    zeros: bool

    def apply_to(self, inner: Expression) -> Expression:
        return expressions.Zeros(inner) if self.zeros else inner


class _Tied(_Step):
    tied: bool

    def apply_to(self, inner: Expression) -> Expression:
        return expressions.Tied(inner) if self.tied else inner


_STEP_KINDS: dict[str, type[_Step]] = {
    "blocks": _Blocks,
    "rearrange": _Rearrange,
    "reduce": _Reduce,
    "cast": _Cast,
    "zeros": _Zeros,
    "tied": _Tied,
}


def _parse_step(fields: Any) -> _Step:
    kinds = [kind for name, kind in _STEP_KINDS.items() if isinstance(fields, dict) and name in fields]
    if len(kinds) != 1:
        raise FormatError(
            f"the step {json.dumps(fields):.200} must have exactly one of {', '.join(_STEP_KINDS)}"
        )
    try:
        return msgspec.convert(fields, kinds[0])
    except msgspec.ValidationError as error:
        raise FormatError(f"in the step {json.dumps(fields):.200}: {error}") from None
