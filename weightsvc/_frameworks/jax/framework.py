"""The framework of JAX's pytrees, such as the state of flax or optax.

JAX's arrays never change, so `assign` returns a new tree.
"""

import functools
from typing import Any, cast

import jax
import numpy as np

from weightsvc._base.errors import MismatchError
from weightsvc._base.names import abridge
from weightsvc._checkpoint.boxes import Box
from weightsvc._checkpoint.checkpoint import Checkpoint
from weightsvc._checkpoint.dtypes import Array
from weightsvc._checkpoint.memory import as_numbers
from weightsvc._frameworks.jax.leaves import JAX_LEAVES, NUMPY_LEAVES, PYTHON_LEAVES, Leaf
from weightsvc._frameworks.jax.processes import restoring_group, saving_group
from weightsvc._frameworks.jax.trees import WRAPPED_AS, LiveTree, rebuilt, walk_tree
from weightsvc._frameworks.nests.leaves import LeafConventions, count_by_scope
from weightsvc._restore.framework import Assignments, Extras, Framework, OtherState, ProcessGroup
from weightsvc._restore.layouts import LayoutRule
from weightsvc._restore.matching import Conventions
from weightsvc._restore.model import LiveModel, LiveVariable
from weightsvc._restore.plan import Plan

_ARRAYS = (*JAX_LEAVES, np.ndarray)


class _TreeConventions(LeafConventions):
    def __init__(self, model: LiveModel, layouts: LayoutRule) -> None:
        super().__init__(model, layouts)
        self._counts_in = functools.cache(count_by_scope)

    def usual_spelling(self, name: str, source: Checkpoint) -> str:
        # A wrapper of flax holds nothing but its array. Beside a "query", a "value" is a name like any other.
        scope, _, leaf = name.rpartition("/")
        if scope and leaf == WRAPPED_AS and self._counts_in(source)[scope] <= 1:
            name = scope
        return super().usual_spelling(name, source)


class Jax(Framework):
    is_in_place = False

    def claims(self, what: object) -> bool:
        if isinstance(what, JAX_LEAVES):
            return True
        try:
            leaves, structure = jax.tree.flatten(what)
        except (TypeError, ValueError, RecursionError):
            return False
        if isinstance(what, Checkpoint) or jax.tree_util.treedef_is_leaf(structure):
            return False
        if any(isinstance(leaf, JAX_LEAVES) for leaf in leaves):
            return True
        # Plain containers with nothing of JAX's in them may be any framework's.
        are_on_host = all(isinstance(leaf, (*NUMPY_LEAVES, *PYTHON_LEAVES)) for leaf in leaves)
        return are_on_host and not _has_only_plain_containers(structure)

    def walk(self, what: Any) -> LiveModel:
        return walk_tree(what)

    def read(self, shard: Any) -> Array:
        array: Array = shard.leaf.read(shard.box)
        return array

    def view(self, shard: Any) -> Array:
        array: Array = shard.leaf.view(shard.box)
        return array

    def assign(self, what: Any, model: LiveModel, values: Assignments) -> Any:
        tree = cast(LiveTree, model)
        arrays: dict[Leaf, dict[Box, Array]] = {leaf: {} for leaf in tree.restored_elsewhere}
        for shard, array in values:
            arrays.setdefault(shard.leaf, {})[shard.box] = array
        new_values = {leaf: leaf.made_of(by_box) for leaf, by_box in arrays.items()}
        for leaf, value in new_values.items():
            # From here on, `model` describes the new tree, for whose leaves the source is then remembered.
            leaf.value = value
        return rebuilt(what, tree, new_values)

    def conventions(self, what: Any, model: LiveModel, layouts: LayoutRule) -> Conventions:
        return _TreeConventions(model, layouts)

    def plan_other_state(self, what: Any, plan: Plan) -> OtherState:
        restored = dict.fromkeys(match.target for match in plan.matched)
        if wide := [variable.name for variable in restored if variable.first_shard.leaf.would_be_narrowed]:
            raise MismatchError(
                f"{abridge(wide)} have 64 bits, of which JAX would keep 32. Set jax_enable_x64, or give "
                "those leaves a narrower dtype and pass cast=True."
            )
        elsewhere = [variable.first_shard.leaf for variable in restored if not variable.shards]
        cast(LiveTree, plan.model).restored_elsewhere.extend(elsewhere)
        abstract = [
            variable.name
            for variable in plan.model.variables
            if variable not in restored and variable.first_shard.leaf.is_abstract
        ]
        if not abstract:
            return OtherState()
        return OtherState(warnings=[f"{abridge(abstract)} are not restored, so they stay ShapeDtypeStructs."])

    def source_bearer(self, variable: LiveVariable) -> object:
        return variable.first_shard.leaf.value

    def names_contents(self, container: Any) -> bool:
        return not _is_plain_nest(container)

    def process_group(self, what: Any) -> ProcessGroup | None:
        return saving_group(what)

    def restoring_group(self, what: Any) -> ProcessGroup | None:
        return restoring_group(what)

    def extras(self, what: Any, model: LiveModel) -> Extras:
        return Extras(aliases={variable: tuple(variable.names[1:]) for variable in model.variables})


FRAMEWORK = Jax()


def _has_only_plain_containers(structure: Any) -> bool:
    node = structure.node_data()
    is_plain = node is None or node[0] in (list, tuple, type(None)) or issubclass(node[0], dict)
    return is_plain and all(map(_has_only_plain_containers, structure.children()))


def _is_plain_nest(node: Any) -> bool:
    """Tell whether a pytree has only what `save` takes without JAX: arrays, scalars and plain containers."""
    if isinstance(node, dict):
        return all(isinstance(key, str | int) and _is_plain_nest(value) for key, value in node.items())
    if type(node) in (list, tuple):
        if any(isinstance(leaf, _ARRAYS) for leaf in jax.tree.leaves(node)):
            return all(map(_is_plain_nest, node))
        return as_numbers(node) is not None
    return node is None or isinstance(node, (*JAX_LEAVES, *NUMPY_LEAVES, *PYTHON_LEAVES))
