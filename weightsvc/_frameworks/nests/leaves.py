"""The arrays, tensors and scalars that lie loose in a nest. A restore makes new ones in their image."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from weightsvc._base.names import scopes_of
from weightsvc._checkpoint.boxes import Box, Shape, whole
from weightsvc._checkpoint.checkpoint import Checkpoint, Variable
from weightsvc._checkpoint.derived import with_slashes
from weightsvc._checkpoint.dtypes import STRING, Array, can_cast, dtype_name
from weightsvc._checkpoint.expressions import Blocks, Cast, Expression, Rearrange, Stored
from weightsvc._checkpoint.memory import as_array
from weightsvc._restore.framework import Assignments, Framework
from weightsvc._restore.layouts import Converted, LayoutRule
from weightsvc._restore.matching import Answer, Conventions, Matcher, Search, Wanted, by_name, find_each
from weightsvc._restore.model import LiveModel, LiveVariable

_DTYPES_OF_WHOLE_NUMBERS = {bool: "bool", int: "int64"}
_POSITION = re.compile(r"[0-9]+")


class HostLeaf:
    """An array or a scalar of NumPy, or a scalar of Python, seen as an array."""

    def __init__(self, value: Any, name: str) -> None:
        self.value, self.name = value, name
        array = as_array(name, value)
        self.shape: Shape = array.shape
        self.dtype: str = dtype_name(array.dtype)

    def takes_any_width_of(self, dtype: str) -> bool:
        """Tell whether the leaf is a Python number of the dtype's kind.

        Such a number has no width. A step counter, for one, starts as an int and is saved as an int32 array.
        """
        kinds = {int: ("int", "uint"), float: ("float", "bfloat"), complex: ("complex",)}
        return dtype.startswith(kinds.get(type(self.value), ()))

    def boxes(self) -> list[Box]:
        """Return the boxes that this process holds."""
        return [whole(self.shape)]

    def read(self, box: Box) -> Array:
        """Return a copy of one box."""
        return as_array(self.name, self.value).copy()

    def made_of(self, arrays: Mapping[Box, Array]) -> Any:
        """Return a value of the leaf's kind, given an array for each of its boxes."""
        array = arrays[whole(self.shape)]
        if isinstance(self.value, np.ndarray):
            is_text = self.value.dtype.kind in "UT"
            return np.char.decode(array.astype(bytes)) if is_text else array.copy()
        if self.dtype == STRING:
            return array.item().decode() if isinstance(self.value, str) else array.item()
        return array[()] if isinstance(self.value, np.generic) else type(self.value)(array.item())


class Shard(NamedTuple):
    leaf: HostLeaf
    box: Box


class LeafConventions(Conventions):
    """How the leaves of a nest or of a pytree are found."""

    def matchers(self) -> Sequence[Matcher]:
        return [by_name, self._by_position_in_array]

    def takes_dtype(self, variable: LiveVariable, dtype: str) -> bool:
        return dtype == variable.dtype or variable.first_shard.leaf.takes_any_width_of(dtype)

    def _by_position_in_array(self, search: Search) -> Answer:
        """Match the numbers in a list to the elements of one stored array.

        Each number is a leaf, as in "betas/0", but `save` stores a list of numbers as one array.
        """
        leaves_by_scope = count_by_scope(variable.name for variable in self.model.variables)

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


class _LooseConventions(LeafConventions):
    def usual_spelling(self, name: str, source: Checkpoint) -> str:
        return with_slashes(super().usual_spelling(name, source))


class LooseLeaves(Framework):
    """Restores the leaves of a LiveModel that the walk through a nest has made. Each gets a new `value`."""

    is_in_place = False

    def claims(self, what: object) -> bool:
        return isinstance(what, LiveModel)

    def walk(self, what: Any) -> LiveModel:
        model: LiveModel = what
        return model

    def read(self, shard: Any) -> Array:
        array: Array = shard.leaf.read(shard.box)
        return array

    def assign(self, what: Any, model: LiveModel, values: Assignments) -> Any:
        for shard, array in values:
            shard.leaf.value = shard.leaf.made_of({shard.box: array})
        return what

    def conventions(self, what: Any, model: LiveModel, layouts: LayoutRule) -> Conventions:
        return _LooseConventions(model, layouts)

    def source_bearer(self, variable: LiveVariable) -> object:
        # PyTorch refuses to swap a tensor that is referred to weakly, so the leaf stands in for its value.
        return variable.first_shard.leaf


def count_by_scope(names: Iterable[str]) -> Counter[str]:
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
