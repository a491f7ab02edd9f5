"""Pytrees, such as flax's and optax's state. They never change, so `assign` returns a new one."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, cast

import jax

from weightsvc._base.errors import MismatchError
from weightsvc._base.names import abridge
from weightsvc._checkpoint.boxes import Box
from weightsvc._checkpoint.checkpoint import Checkpoint, dtype_of
from weightsvc._checkpoint.dtypes import Array
from weightsvc._frameworks.jax.leaves import OF_JAX, OF_NUMPY, OF_PYTHON, Leaf
from weightsvc._frameworks.jax.trees import BOXED, LiveTree, rebuilt, walk_tree
from weightsvc._frameworks.spellings import note_left_overs, pair_by_spellings
from weightsvc._frameworks.ties import settle_ties
from weightsvc._restore.framework import Carried, Extras, Framework
from weightsvc._restore.model import LiveModel, LiveVariable
from weightsvc._restore.pairing import Pairing
from weightsvc._restore.plan import Options, Plan
from weightsvc._restore.scopes import ScopeRule


class Jax(Framework):
    is_in_place = False

    def claims(self, what: object) -> bool:
        if isinstance(what, OF_JAX):
            return True
        try:
            leaves, structure = jax.tree.flatten(what)
        except (TypeError, ValueError, RecursionError):
            return False
        if isinstance(what, Checkpoint) or jax.tree_util.treedef_is_leaf(structure):
            return False
        if any(isinstance(leaf, OF_JAX) for leaf in leaves):
            return True
        # Plain containers with nothing of JAX's in them are anybody's.
        return not _is_plain(structure) and all(isinstance(leaf, (*OF_NUMPY, *OF_PYTHON)) for leaf in leaves)

    def walk(self, what: Any) -> LiveModel:
        return walk_tree(what)

    def read(self, shard: Any) -> Array:
        array: Array = shard.leaf.read(shard.box)
        return array

    def assign(self, what: Any, model: LiveModel, values: Sequence[tuple[Any, Array]]) -> Any:
        arrays: dict[Leaf, dict[Box, Array]] = defaultdict(dict)
        for shard, array in values:
            arrays[shard.leaf][shard.box] = array
        new = {leaf: leaf.holding(by_box) for leaf, by_box in arrays.items()}
        for leaf, value in new.items():
            # From here on the walk describes the new tree, whose leaves are the ones that have a source.
            leaf.value = value
        return rebuilt(what, cast(LiveTree, model), new)

    def holder_of(self, variable: LiveVariable) -> object:
        return variable.first_shard.leaf.value

    def extras(self, what: Any, model: LiveModel) -> Extras:
        return Extras(aliases={variable: tuple(variable.names[1:]) for variable in model.variables})

    def pair(self, what: Any, model: LiveModel, rule: ScopeRule) -> Pairing:
        pairing = pair_by_spellings(model, rule, _unboxed, {})
        for variable in model.variables:
            at = rule.locate(variable.name)
            stored = at.checkpoint.get(at.name, pairing.respelt.get(variable.name)) if at else None
            if stored is not None and variable.first_shard.leaf.takes(dtype_of(stored)):
                variable.dtype = dtype_of(stored)
        return pairing

    def review(self, what: Any, plan: Plan, rule: ScopeRule, pairing: Pairing) -> None:
        note_left_overs(plan, _unboxed)
        settle_ties(plan, rule, pairing)

    def other_state(self, what: Any, plan: Plan, rule: ScopeRule, options: Options) -> list[Carried]:
        restored = dict.fromkeys(match.target for match in plan.matched)
        if wide := [target.name for target in restored if target.first_shard.leaf.would_be_narrowed]:
            raise MismatchError(
                f"{abridge(wide)} have 64 bits, of which JAX would keep 32. Set jax_enable_x64, or give "
                "those leaves a narrower dtype and pass cast=True."
            )
        left = [v.name for v in plan.model.variables if v not in restored and v.first_shard.leaf.is_abstract]
        if left:
            plan.warnings.append(f"{abridge(left)} are not restored, so they stay ShapeDtypeStructs.")
        return []


FRAMEWORK = Jax()


def _is_plain(structure: Any) -> bool:
    node = structure.node_data()
    is_plain = node is None or node[0] in (list, tuple, type(None)) or issubclass(node[0], dict)
    return is_plain and all(map(_is_plain, structure.children()))


def _unboxed(name: str) -> str:
    return name.removesuffix(f"/{BOXED}")
