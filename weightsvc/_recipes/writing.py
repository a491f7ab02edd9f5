"""Writing expressions as the rules of a recipe, which `find_recipe` and `Recipe.reversed` both need.

A model repeats its blocks, so rules that differ only in a number are merged: those from h/0/w to block_0/w
and from h/1/w to block_1/w become one, from h/{i}/w to block_{i}/w.
"""

import functools
import itertools
import json
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

from weightsvc._checkpoint.expressions import (
    Blocks,
    Cast,
    Expression,
    Rearrange,
    Reduce,
    Stack,
    Step,
    Tied,
    Zeros,
)
from weightsvc._recipes.rules import Pattern, escape

_NUMBER = re.compile(r"([0-9]+)")
_PLACEHOLDERS = ("{i}", "{j}")


class _Template(NamedTuple):
    """A rule with placeholders for some of its numbers."""

    # It is JSON text, so that equal rules can be counted in a dict.
    rule: str
    # The first pattern in its `from`.
    pattern: str


def as_rules(expressions: Mapping[str, Expression], source_names: Collection[str]) -> list[dict[str, Any]]:
    """Return few rules that give exactly these expressions from a source that has `source_names`."""
    names_by_template: dict[_Template, list[str]] = defaultdict(list)
    for name, expression in expressions.items():
        for template in _templates(name, expression):
            names_by_template[template].append(name)

    def most_names_and_fewest_placeholders(template: _Template) -> tuple[int, int]:
        return -len(names_by_template[template]), template.pattern.count("{")

    merged_rule_of: dict[str, str] = {}
    for template in sorted(names_by_template, key=most_names_and_fewest_placeholders):
        names = names_by_template[template]
        if len(names) == 1 or any(name in merged_rule_of for name in names):
            continue
        # A pattern that matches further variables of the source would give names that nobody asked for.
        if len(Pattern(template.pattern).match_all(source_names)) == len(names):
            merged_rule_of |= dict.fromkeys(names, template.rule)

    rules = [
        merged_rule_of.get(name) or json.dumps({"to": escape(name), **as_fields(expression)})
        for name, expression in expressions.items()
    ]
    return [json.loads(rule) for rule in dict.fromkeys(rules)]


def _templates(name: str, expression: Expression) -> Iterator[_Template]:
    """Yield each way to put placeholders for one or two numbers that the name shares with all its sources."""
    sources = [variable.name for variable in expression.variables()]
    numbers_of_sources = [_NUMBER.findall(source) for source in sources]
    # Each pair says which number of the name equals which number of every source.
    shared = []
    for in_name, number in enumerate(_NUMBER.findall(name)):
        for in_sources, source_numbers in enumerate(zip(*numbers_of_sources, strict=False)):
            if set(source_numbers) == {number}:
                shared.append((in_name, in_sources))

    for count in range(1, len(_PLACEHOLDERS) + 1):
        for pairs in itertools.combinations(shared, count):
            name_positions, source_positions = zip(*pairs, strict=True)
            if len(set(name_positions)) == len(set(source_positions)) == count:
                as_pattern = functools.partial(_with_placeholders, source_positions)
                rule = {"to": _with_placeholders(name_positions, name), **as_fields(expression, as_pattern)}
                yield _Template(json.dumps(rule), as_pattern(sources[0]))


def _with_placeholders(positions: tuple[int, ...], name: str) -> str:
    """Return the name as a pattern. `positions` count its numbers, and pick those that are placeholders."""
    # Text and numbers alternate in this list, starting with text.
    pieces = _NUMBER.split(escape(name))
    for position, placeholder in zip(positions, _PLACEHOLDERS, strict=False):
        pieces[2 * position + 1] = placeholder
    return "".join(pieces)


def as_fields(expression: Expression, as_pattern: Callable[[str], str] = escape) -> dict[str, Any]:
    """Return the `from` and `steps` of the rule for an expression. `as_pattern` spells a variable's name."""
    steps: list[dict[str, Any]] = []
    while isinstance(expression, Step):
        steps.insert(0, _step_fields(expression))
        expression = expression.inner

    fields: dict[str, Any] = {}
    if isinstance(expression, Stack):
        fields["from"] = [_as_member(member, as_pattern) for member in expression.members]
    else:
        [variable] = expression.variables()
        fields["from"] = as_pattern(variable.name)
    if steps:
        fields["steps"] = steps
    return fields


def _as_member(expression: Expression, as_pattern: Callable[[str], str]) -> Any:
    """Return a member of a list in `from`. For a plain variable, that is only its name."""
    fields = as_fields(expression, as_pattern)
    return fields if isinstance(expression, Step | Stack) else fields["from"]


def _step_fields(step: Step) -> dict[str, Any]:
    match step:
        case Blocks():
            return {"blocks": list(step.blocks), "of": step.of, "axis": step.axis}
        case Reduce():
            return {"reduce": step.pattern, "by": step.by, **_sizes_field(step)}
        case Rearrange():
            return {"rearrange": step.pattern, **_sizes_field(step)}
        case Cast():
            return {"cast": step.to}
        case Zeros():
            return {"zeros": True}
        case Tied():
            return {"tied": True}
    raise AssertionError(f"Recipes have no step for {type(step).__name__}.")


def _sizes_field(step: Rearrange) -> dict[str, Any]:
    return {"sizes": dict(step.sizes)} if step.sizes else {}
