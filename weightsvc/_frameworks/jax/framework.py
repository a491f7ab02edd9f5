"""The framework of JAX's pytrees, such as the state of flax or optax.

JAX's arrays never change, so `assign` returns a new tree.
"""

import functools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, cast

import jax
import numpy as np

from weightsvc._base.errors import MismatchError
from weightsvc._base.names import abridge, scopes_of
from weightsvc._checkpoint.boxes import Box
from weightsvc._checkpoint.checkpoint import Checkpoint, Variable
from weightsvc._checkpoint.dtypes import Array, can_cast
from weightsvc._checkpoint.expressions import Blocks, Cast, Expression, Rearrange, Stored
from weightsvc._checkpoint.memory import as_numbers
from weightsvc._frameworks.jax.leaves import JAX_LEAVES, NUMPY_LEAVES, PYTHON_LEAVES, Leaf
from weightsvc._frameworks.jax.trees import WRAPPED_AS, LiveTree, rebuilt, walk_tree
from weightsvc._restore.framework import Assignments, Extras, Framework, OtherState
from weightsvc._restore.layouts import Converted, LayoutRule
from weightsvc._restore.matching import Answer, Conventions, Matcher, Search, Wanted, by_name, find_each
from weightsvc._restore.model import LiveModel, LiveVariable
from weightsvc._restore.plan import Plan

_ARRAYS = (*JAX_LEAVES, np.ndarray)
_DTYPES_OF_WHOLE_NUMBERS = {bool: "bool", int: "int64"}
_POSITION = re.compile(r"[0-9]+")


class _TreeConventions(Conventions):
    def __init__(self, model: LiveModel, layouts: LayoutRule) -> None:
        super().__init__(model, layouts)
        self._counts_in = functools.cache(_count_by_scope)

    def matchers(self) -> Sequence[Matcher]:
        return [by_name, self._by_position_in_array]

    def usual_spelling(self, name: str, source: Checkpoint) -> str:
        # A wrapper of flax holds nothing but its array. Beside a "query", a "value" is a name like any other.
        scope, _, leaf = name.rpartition("/")
        if scope and leaf == WRAPPED_AS and self._counts_in(source)[scope] <= 1:
            name = scope
        return super().usual_spelling(name, source)

    def takes_dtype(self, variable: LiveVariable, dtype: str) -> bool:
        return dtype == variable.dtype or variable.first_shard.leaf.takes_any_width_of(dtype)

    def _by_position_in_array(self, search: Search) -> Answer:
        """Match the numbers in a list to the elements of one stored array.

        JAX takes each number for a leaf, as in "betas/0", but `save` stores a list of numbers as one array.
        """
        leaves_by_scope = _count_by_scope(variable.name for variable in self.model.variables)

        def find(wanted: Wanted) -> Converted | None:
            found = _array_around(wanted, search)
            if found is None:
                return None
            array, index = found
            whole_list = wanted.name.rsplit("/", len(index))[0]
            if leaves_by_scope[whole_list] != math.prod(array.shape):
                return None
            element: Expression = Stored(array)
            for position, size in zip(index, array.shape, strict=True):
                element = Rearrange(Blocks(element, (position,), size, 0), "1 ... -> ...")
            # An int or a bool among floats was stored as a float. The cast raises unless it is exact.
            dtype = _DTYPES_OF_WHOLE_NUMBERS.get(type(wanted.variable.first_shard.leaf.value))
            if dtype and can_cast(element.dtype, dtype):
                element = Cast(element, dtype)
            return Converted(element)

        return find_each(search, find)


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

    def assign(self, what: Any, model: LiveModel, values: Assignments) -> Any:
        arrays: dict[Leaf, dict[Box, Array]] = defaultdict(dict)
        for shard, array in values:
            arrays[shard.leaf][shard.box] = array
        new_values = {leaf: leaf.made_of(by_box) for leaf, by_box in arrays.items()}
        for leaf, value in new_values.items():
            # From here on, `model` describes the new tree, for whose leaves the source is then remembered.
            leaf.value = value
        return rebuilt(what, cast(LiveTree, model), new_values)

    def conventions(self, what: Any, model: LiveModel, layouts: LayoutRule) -> Conventions:
        return _TreeConventions(model, layouts)

    def plan_other_state(self, what: Any, plan: Plan) -> OtherState:
        restored = dict.fromkeys(match.target for match in plan.matched)
        if wide := [variable.name for variable in restored if variable.first_shard.leaf.would_be_narrowed]:
            raise MismatchError(
                f"{abridge(wide)} have 64 bits, of which JAX would keep 32. Set jax_enable_x64, or give "
                "those leaves a narrower dtype and pass cast=True."
            )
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

    def extras(self, what: Any, model: LiveModel) -> Extras:
        return Extras(aliases={variable: tuple(variable.names[1:]) for variable in model.variables})


FRAMEWORK = Jax()


def _count_by_scope(names: Iterable[str]) -> Counter[str]:
    """Count the names that lie under each scope, at any depth."""
    return Counter(scope for name in names for scope in scopes_of([name]))


def _array_around(wanted: Wanted, search: Search) -> tuple[Variable, tuple[int, ...]] | None:
    """For a scalar called "a/1/2", return the stored matrix "a" or vector "a/1", and the index into it."""
    if wanted.variable.shape:
        return None
    name = wanted.address.name
    index: tuple[int, ...] = ()
    while True:
        name, _, last = name.rpartition("/")
        if not _POSITION.fullmatch(last):
            return None
        index = (int(last), *index)
        array = search.find(wanted.address._replace(name=name))
        if array is not None and len(array.shape) == len(index):
            is_within = all(position < size for position, size in zip(index, array.shape, strict=True))
            return (array, index) if is_within else None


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
