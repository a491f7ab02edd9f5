"""Naming the leaves of a pytree by their paths, and putting new leaves in their places."""

import sys
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax

from weightsvc._base.errors import FormatError, MismatchError
from weightsvc._checkpoint.boxes import whole
from weightsvc._frameworks.jax.leaves import JAX_LEAVES, NUMPY_LEAVES, PYTHON_LEAVES, Leaf
from weightsvc._frameworks.nests.leaves import Shard
from weightsvc._restore.model import LiveModel, LiveVariable

# The attribute in which flax's wrappers keep their array. Our names leave it out, but Orbax's and msgpack's
# files have it.
WRAPPED_AS = "value"


@dataclass(eq=False, kw_only=True)
class LeafVariable(LiveVariable):
    """The variable of a leaf. It has no shards if the leaf lies wholly on other processes."""

    leaf: Leaf

    @property
    def first_shard(self) -> Any:
        return next(iter(self.shards.values()), Shard(self.leaf, whole(self.shape)))


@dataclass(frozen=True)
class LiveTree(LiveModel):
    # The leaves in the order in which JAX flattens the tree, with None for those that hold no state.
    leaves: list[Leaf | None] = field(default_factory=list)
    # The leaves that a restore makes anew though it reads nothing for them, since other processes hold them.
    restored_elsewhere: list[Leaf] = field(default_factory=list)


def walk_tree(tree: Any) -> LiveTree:
    """Return a variable for each leaf, with the shards that this process holds."""
    label = f"the {type(tree).__name__} given"
    variables: dict[Hashable, LiveVariable] = {}
    leaves: list[Leaf | None] = []
    names: set[str] = set()
    for identity, name, value in _named_leaves(tree, label):
        if not isinstance(value, (*JAX_LEAVES, *NUMPY_LEAVES, *PYTHON_LEAVES)):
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
            variables[identity] = LeafVariable([], leaf.shape, leaf.dtype, shards, leaf=leaf)
        variable = variables[identity]
        variable.names.append(name)
        leaves.append(variable.first_shard.leaf)
    if not variables:
        raise MismatchError(f"There are no arrays in {label}.")
    return LiveTree(label, list(variables.values()), leaves=leaves)


def rebuilt(tree: Any, model: LiveTree, new: Mapping[Leaf, Any]) -> Any:
    """Return a tree like `tree` with new values for some leaves.

    It shares no wrapper of flax with the old tree. A wrapper that stood in several places still does.
    """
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
    """Return each leaf's identity, name and value. Tied leaves have the same identity.

    Only nnx's variables can be tied. One array in two places is two leaves, which may come to differ.
    """
    try:
        nodes = jax.tree_util.tree_flatten_with_path(tree, is_leaf=_is_wrapper)[0]
    except (TypeError, ValueError) as error:
        raise FormatError(f"JAX cannot flatten {label}: {error}") from error
    found: list[tuple[Hashable, str, Any]] = []
    for path, node in nodes:
        for within, value in jax.tree_util.tree_flatten_with_path(node)[0]:
            steps = list(map(_step, within))
            if steps[:1] == [WRAPPED_AS]:
                del steps[0]
            name = "/".join([*map(_step, path), *steps])
            identity = (id(node), within) if _is_nnx_variable(node) else len(found)
            found.append((identity, name, value))
    return found


def _step(key: Any) -> str:
    return str(jax.tree_util.keystr((key,), simple=True))


def _is_function(value: Any) -> bool:
    """Tell whether a leaf is a function, such as an activation. A layer is callable too, but has state."""
    return callable(value) and hasattr(getattr(value, "func", value), "__name__")


def _is_nnx_variable(node: Any) -> bool:
    return isinstance(node, getattr(sys.modules.get("flax.nnx"), "Variable", ()))


def _is_wrapper(node: Any) -> bool:
    """Tell whether a node is one of flax's wrappers around an array."""
    axis_metadata = getattr(sys.modules.get("flax.core.meta"), "AxisMetadata", ())
    return _is_nnx_variable(node) or isinstance(node, axis_metadata)
