"""The hidden variables that the result of a recipe inherits from its source.

Scales and attributes follow a variable that is only renamed. Whatever else the model needs but the result
cannot have becomes a variant there, so that a push or an export without it is refused unless it is partial.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Mapping

from weightsvc._base.names import (
    ATTRIBUTES_SCOPE,
    GGUF_SCOPE,
    RESERVED_SCOPE,
    SCALES_SCOPE,
    join,
    scopes_of,
)
from weightsvc._checkpoint.boxes import whole
from weightsvc._checkpoint.checkpoint import (
    Checkpoint,
    Variable,
    assets_of,
    hidden_under,
    standalone_entry,
)
from weightsvc._checkpoint.dtypes import VARIANT
from weightsvc._checkpoint.expressions import Expression, Stored
from weightsvc._checkpoint.partial import beyond_scope, tables_of
from weightsvc._checkpoint.reader import Entry

# A variant lies here if it stands for something that has no name in the result. It is never stored.
_LOST_SCOPE = f"{RESERVED_SCOPE}/lost"


def inherited_by(expressions: Mapping[str, Expression], source: Checkpoint) -> dict[Entry, Variable]:
    """Return the hidden entries of a recipe's result, each with the source's variable behind it."""
    inherited: dict[str, tuple[Entry, Variable]] = {}
    for entry, variable in (*_scales_and_attributes(expressions, source), *_of_the_model(source)):
        # Variables that are joined into one may each have an attribute of the same name.
        inherited[entry.name] = (entry, variable)
    return dict(inherited.values())


def _scales_and_attributes(
    expressions: Mapping[str, Expression], source: Checkpoint
) -> Iterator[tuple[Entry, Variable]]:
    """Yield the entries for what describes the variables that the recipe takes, and the groups of those."""
    new_names: dict[str, list[str]] = defaultdict(list)
    for name, expression in expressions.items():
        for variable in expression.variables():
            new_names[variable.name].append(name)
    old_groups, new_groups = scopes_of(new_names), scopes_of(expressions)

    for scope in (SCALES_SCOPE, ATTRIBUTES_SCOPE):
        for hidden_name, hidden in hidden_under(source, scope).items():
            owner, _, leaf = hidden_name.removeprefix(f"{scope}/").rpartition("/")
            if owner in new_names:
                for name in new_names[owner]:
                    if isinstance(expressions[name], Stored):
                        yield _kept(hidden, f"{scope}/{name}/{leaf}")
                    else:
                        yield _lost(hidden, f"{scope}/{name}/{leaf}", "the recipe changes what it describes")
            elif not owner or (owner in old_groups and owner in new_groups):
                yield _kept(hidden, hidden_name)
            elif owner in old_groups:
                yield _lost(hidden, _name_when_lost(hidden), "the recipe's result lacks its group")


def _of_the_model(source: Checkpoint) -> Iterator[tuple[Entry, Variable]]:
    """Yield the entries for the vocabularies and tables, which describe no single variable."""
    for name, setting in hidden_under(source, GGUF_SCOPE).items():
        yield _kept(setting, name)
    of_earlier_recipe = hidden_under(source, _LOST_SCOPE)
    for name, variant in of_earlier_recipe.items():
        yield _kept(variant, name)
    for variable in (*assets_of(source).values(), *tables_of(source), *beyond_scope(source)):
        yield _lost(variable, _name_when_lost(variable), "a recipe carries no vocabularies or tables")


def _name_when_lost(variable: Variable) -> str:
    return join(_LOST_SCOPE, variable.name.removeprefix(f"{RESERVED_SCOPE}/"))


def _kept(variable: Variable, name: str) -> tuple[Entry, Variable]:
    return dataclasses.replace(standalone_entry(variable), name=name, key=name), variable


def _lost(variable: Variable, name: str, why: str) -> tuple[Entry, Variable]:
    return Entry(name, name, VARIANT, (), (whole(()),), hidden=True, why_unreadable=why), variable
