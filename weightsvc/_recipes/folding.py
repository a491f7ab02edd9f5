"""Writing expressions as few rules: those of repeated blocks become one with `{i}`."""

import functools
import itertools
import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from weightsvc._checkpoint.expressions import Expression
from weightsvc._recipes.patterns import Pattern, escape
from weightsvc._recipes.rules import as_fields

_NUMBER = re.compile(r"([0-9]+)")
_LETTERS = "ij"


def as_rules(expressions: Mapping[str, Expression], available: Collection[str]) -> list[dict[str, Any]]:
    """`available` are all names of the source. A folded rule must take no more of them than it stands for."""
    groups: dict[tuple[str, str], list[str]] = defaultdict(list)
    for name, expression in expressions.items():
        for template in _templates(name, expression):
            groups[template].append(name)
    folded: dict[str, str] = {}
    # The largest first, and of those the plainest.
    for (rule, leading), names in sorted(
        groups.items(), key=lambda item: (-len(item[1]), item[0][1].count("{"))
    ):
        if len(names) > 1 and folded.keys().isdisjoint(names):
            pattern = Pattern(leading)
            if sum(pattern.match(name) is not None for name in available) == len(names):
                folded |= dict.fromkeys(names, rule)
    rules = (
        folded.get(name) or json.dumps({"to": escape(name), **as_fields(made)})
        for name, made in expressions.items()
    )
    return list(map(json.loads, dict.fromkeys(rules)))


def _templates(name: str, expression: Expression) -> Iterator[tuple[str, str]]:
    """Yield each rule in which numbers that both sides share are placeholders, with its first `from`."""
    sources = [variable.name for variable in expression.variables()]
    numbers = [_NUMBER.findall(source) for source in sources]
    shared = [
        (ours, theirs)
        for ours, number in enumerate(_NUMBER.findall(name))
        for theirs in range(min(map(len, numbers)))
        if all(each[theirs] == number for each in numbers)
    ]
    for count in range(1, len(_LETTERS) + 1):
        for pairs in itertools.combinations(shared, count):
            ours, theirs = zip(*pairs, strict=True)
            if len(set(ours)) == len(set(theirs)) == count:
                fields = as_fields(expression, functools.partial(_with_placeholders, theirs))
                yield (
                    json.dumps({"to": _with_placeholders(ours, name), **fields}),
                    _with_placeholders(theirs, sources[0]),
                )


def _with_placeholders(places: tuple[int, ...], name: str) -> str:
    pieces = _NUMBER.split(escape(name))
    for place, letter in zip(places, _LETTERS, strict=False):
        pieces[2 * place + 1] = f"{{{letter}}}"
    return "".join(pieces)
