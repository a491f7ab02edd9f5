"""Naming the leaves of a pytree by their paths, and putting new leaves in their places."""

import sys
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax

from weightsvc._base.errors import FormatError, MismatchError
from weightsvc._checkpoint.boxes import Box
from weightsvc._frameworks.jax.leaves import OF_JAX, OF_NUMPY, OF_PYTHON, Leaf
from weightsvc._restore.model import LiveModel, LiveVariable

# The attribute in which flax's wrappers keep their array. Orbax and msgpack files have it in the path.
BOXED = "value"


class Shard(NamedTuple):
    leaf: Leaf
    box: Box


@dataclass(frozen=True)
class LiveTree(LiveModel):
    # For each leaf of the tree as JAX flattens it: ours, or None for what holds no state.
    leaves: list[Leaf | None] = field(default_factory=list)


def walk_tree(tree: Any) -> LiveTree:
    label = f"the {type(tree).__name__} given"
    variables: dict[Hashable, LiveVariable] = {}
    leaves: list[Leaf | None] = []
    names: set[str] = set()
    for identity, name, value in _named_leaves(tree, label):
        if not isinstance(value, (*OF_JAX, *OF_NUMPY, *OF_PYTHON)):
            if not _is_function(value):
                raise FormatError(
                    f"{name or 'The root'!r} in {label} is a {type(value).__name__}, which is no array, no "
                    "scalar and no pytree."
                )
            leaves.append(None)
            continue
        if not name:
            raise FormatError("A lone array has no name. Put it in a dict.")
        if name in names:
            raise MismatchError(f"In {label}, several leaves are called {name!r}.")
        names.add(name)
        if identity not in variables:
            leaf = Leaf(value, name)
            shards = {box: Shard(leaf, box) for box in leaf.boxes()}
            variables[identity] = LiveVariable([], leaf.shape, leaf.dtype, shards)
        variables[identity].names.append(name)
        leaves.append(variables[identity].first_shard.leaf if variables[identity].shards else None)
    if not variables:
        raise MismatchError(f"There are no arrays in {label}.")
    return LiveTree(label, [variable for variable in variables.values() if variable.shards], leaves=leaves)


def rebuilt(tree: Any, model: LiveTree, new: Mapping[Leaf, Any]) -> Any:
    """Return a tree that shares no wrapper with the old one, but has the same ones in several places."""
    leaves = iter(model.leaves)
    made: dict[int, Any] = {}

    def replaced(old: Any) -> Any:
        leaf = next(leaves)
        return old if leaf is None else new.get(leaf, old)

    def node_for(old: Any) -> Any:
        node = jax.tree.map(replaced, old)
        return made.setdefault(id(old), node) if _is_nnx_variable(old) else node

    return jax.tree.map(node_for, tree, is_leaf=_is_wrapper)


def _named_leaves(tree: Any, label: str) -> list[tuple[Hashable, str, Any]]:
    """Only nnx's variables can be tied. One array in two places is two leaves, which may come to differ."""
    try:
        nodes = jax.tree_util.tree_flatten_with_path(tree, is_leaf=_is_wrapper)[0]
    except (TypeError, ValueError) as error:
        raise FormatError(f"JAX cannot flatten {label}: {error}") from error
    found: list[tuple[Hashable, str, Any]] = []
    for path, node in nodes:
        for within, value in jax.tree_util.tree_flatten_with_path(node)[0]:
            steps = list(map(_step, within))
            name = "/".join([*map(_step, path), *(steps[1:] if steps[:1] == [BOXED] else steps)])
            found.append(((id(node), within) if _is_nnx_variable(node) else len(found), name, value))
    return found


def _step(key: Any) -> str:
    return str(jax.tree_util.keystr((key,), simple=True))


def _is_function(value: Any) -> bool:
    """As some libraries keep an activation. A layer is callable too, but has state."""
    return callable(value) and hasattr(getattr(value, "func", value), "__name__")


def _is_nnx_variable(node: Any) -> bool:
    return isinstance(node, getattr(sys.modules.get("flax.nnx"), "Variable", ()))


def _is_wrapper(node: Any) -> bool:
    return _is_nnx_variable(node) or isinstance(
        node, getattr(sys.modules.get("flax.core.meta"), "AxisMetadata", ())
    )
