"""Translating between the flat keys of torch.distributed.checkpoint and a checkpoint's names and nest."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from weightsvc._base.names import RESERVED_SCOPE, relative_to
from weightsvc._checkpoint.checkpoint import (
    Checkpoint,
    Variable,
    aliases_of,
    dtype_of,
    full_name_of,
    scope_of,
    whole_of,
)
from weightsvc._checkpoint.dtypes import STRING
from weightsvc._checkpoint.flattened import Path
from weightsvc._checkpoint.nests import Leaf, Special, nest_of, variables_of


class Stored(NamedTuple):
    """What a source has under one flat key."""

    path: Path
    # The part of the source's nest.
    nest: Any
    # The variable that holds all of the value, if there is one and a tensor can hold that.
    variable: Variable | None

    @property
    def is_tensor(self) -> bool:
        return self.variable is not None and _is_tensor(self.nest)


def flat_keys_of(checkpoint: Checkpoint) -> dict[str, Stored]:
    """Return what a checkpoint has under each key that a planner may ask for."""
    nest = nest_of(checkpoint)
    parts = list(_flattened(nest, ())) if isinstance(nest, dict) else []
    in_nest = set(variables_of(nest, checkpoint).values()) if parts else set()
    others = {name: variable for name, variable in checkpoint.items() if variable not in in_nest}
    # Names come before aliases, since the first to claim a key keeps it.
    named = list(others.items())
    for variable in others.values():
        aliases = [each for each in aliases_of(variable) if not relative_to(each, RESERVED_SCOPE)]
        names = filter(None, (relative_to(each, scope_of(checkpoint)) for each in aliases))
        named += [(name, variable) for name in names]
    parts += [((name.replace("/", "."),), _leaf_for(variable)) for name, variable in named]

    found: dict[str, Stored] = {}
    for path, part in parts:
        found.setdefault(".".join(map(str, path)), Stored(path, part, _numbers_for(part, checkpoint)))
    return found


def _numbers_for(part: Any, checkpoint: Checkpoint) -> Variable | None:
    """Return the variable that a part of a nest stands for, if PyTorch has its dtype."""
    if not isinstance(part, Leaf):
        return None
    variable = whole_of(checkpoint)[part.name]
    return variable if isinstance(getattr(torch, dtype_of(variable), None), torch.dtype) else None


def _leaf_for(variable: Variable) -> Leaf:
    """Return a Leaf for a variable that no nest describes. A single number may have been Python's."""
    if dtype_of(variable) == STRING:
        return Leaf(full_name_of(variable), "text")
    return Leaf(full_name_of(variable), "tensor" if variable.shape else "python")


def _flattened(node: Any, path: Path) -> Iterator[tuple[Path, Any]]:
    """Yield the values of a nest as PyTorch's planners flatten it. They do not look into a tuple."""
    if isinstance(node, dict):
        for key, value in node.items():
            yield from _flattened(value, (*path, str(key)))
    elif _is_taken_apart(node) and isinstance(node, list):
        for position, value in enumerate(node):
            yield from _flattened(value, (*path, position))
    else:
        yield path, node


def _is_taken_apart(node: Any) -> bool:
    if isinstance(node, list):
        return any(map(_is_taken_apart, node))
    return isinstance(node, dict) or _is_tensor(node)


def _is_tensor(node: Any) -> bool:
    if isinstance(node, Special):
        return node.kind.startswith(("torch.sparse", "torch.quantised"))
    return isinstance(node, Leaf) and node.kind in ("tensor", "parameter")
