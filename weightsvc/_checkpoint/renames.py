"""Finding renamed variables: those of an old and a new checkpoint that hold the same values.

Equal values nearly always mean a rename. The exception is a blank variable, which has one value throughout,
as an initializer leaves a bias: any two fresh biases of one shape are equal. So the other variables are
paired first. They show which scopes were renamed, and a blank variable is paired only if it moved with one.
"""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
from blake3 import blake3

from weightsvc._base.limits import MIB
from weightsvc._checkpoint.checkpoint import Variable, chunks_of, dtype_of
from weightsvc._checkpoint.dtypes import VARIANT, to_bytes
from weightsvc._checkpoint.selection import select_all, split
from weightsvc._checkpoint.streaming import Stream

# How much a comparison reads of each checkpoint at once.
BATCH_BYTES = 8 * MIB
# So few values nearly always show that a variable is not blank.
_SAMPLE_ELEMENTS = 64


@dataclass
class _Group:
    """Old and new variables that have something in common."""

    old: list[Variable] = field(default_factory=list)
    new: list[Variable] = field(default_factory=list)


def find_renamed(removed: Mapping[str, Variable], added: Mapping[str, Variable]) -> dict[str, str]:
    """Return the new name of each removed variable that is found among the added ones."""
    groups = [
        group
        for candidates in _group_by_dtype_and_shape(removed.values(), added.values())
        for group in _group_by_values(candidates)
    ]
    renamed: dict[str, str] = {}
    blank_groups = []
    for group, is_blank in zip(groups, _are_blank([group.old[0] for group in groups]), strict=True):
        if is_blank:
            blank_groups.append(group)
        else:
            # Several variables with the same values are paired in order.
            renamed |= {old.name: new.name for old, new in zip(group.old, group.new, strict=False)}

    renamed_scopes: dict[str, str] = {}
    for old_name, new_name in renamed.items():
        renamed_scopes.update(_scopes_renamed_with(old_name, new_name))
    for group in blank_groups:
        renamed |= _pair_by_scope(group, renamed_scopes)
    return {name: renamed[name] for name in removed if name in renamed}


def _group_by_dtype_and_shape(old: Iterable[Variable], new: Iterable[Variable]) -> list[_Group]:
    """Return the groups that have variables on both sides. No other variable needs to be read."""
    groups: dict[Hashable, _Group] = defaultdict(_Group)
    for variable in old:
        groups[dtype_of(variable), variable.shape].old.append(variable)
    for variable in new:
        groups[dtype_of(variable), variable.shape].new.append(variable)
    return [group for group in groups.values() if group.old and group.new and _is_readable(group.old[0])]


def _is_readable(variable: Variable) -> bool:
    return dtype_of(variable) != VARIANT


def _group_by_values(candidates: _Group) -> list[_Group]:
    """Divide variables of one dtype and shape by their values, and return the groups that have both sides."""
    groups: dict[Hashable, _Group] = defaultdict(_Group)
    in_order = fingerprints([*candidates.old, *candidates.new])
    for variable in candidates.old:
        groups[next(in_order)].old.append(variable)
    for variable in candidates.new:
        groups[next(in_order)].new.append(variable)
    return [group for group in groups.values() if group.old and group.new]


def fingerprints(variables: list[Variable]) -> Iterator[Hashable]:
    """Yield for each of these variables of one dtype and shape a key that is equal where the values are.

    If the digests of their chunks can be compared, those are the keys, and nothing is read.
    """
    if all(are_chunked_alike(variables[0], variable) for variable in variables):
        for variable in variables:
            yield tuple(chunks_of(variable) or ())
        return
    stream = Stream([(variable, select_all(variable.shape)) for variable in variables], max_bytes=BATCH_BYTES)
    for _ in variables:
        hasher = blake3()
        for _, array in stream.take():
            hasher.update(to_bytes(array))
        yield hasher.digest()


def are_chunked_alike(a: Variable, b: Variable) -> bool:
    """Return whether both are stored in chunks with the same boxes, so that their digests can be compared."""
    if dtype_of(a) != dtype_of(b) or a.parts != b.parts:
        return False
    return chunks_of(a) is not None and chunks_of(b) is not None


def _are_blank(variables: list[Variable]) -> Iterator[bool]:
    """Yield whether each variable has one value throughout. A single value is blank only if it is 0 or 1."""
    first_elements = [
        (variable, next(split(select_all(variable.shape), _SAMPLE_ELEMENTS)))
        for variable in variables
        if 0 not in variable.shape
    ]
    samples = Stream(first_elements, max_bytes=BATCH_BYTES)
    for variable in variables:
        size = math.prod(variable.shape)
        if size == 0:
            yield True
            continue
        sample = np.concatenate([array.reshape(-1) for _, array in samples.take()])
        first = sample[0]
        if size == 1:
            yield first in (0, 1)
        elif (sample != first).any():
            yield False
        elif sample.size == size:
            yield True
        else:
            whole = Stream([(variable, select_all(variable.shape))], max_bytes=BATCH_BYTES)
            yield all((array == first).all() for _, array in whole.take())


def _scopes_renamed_with(old_name: str, new_name: str) -> Iterator[tuple[str, str]]:
    """Yield the renames of scopes that a variable's rename implies.

    If a/x/w became b/x/v, then a/x/ became b/x/, and a/ became b/.
    """
    old, new = _scope_segments(old_name), _scope_segments(new_name)
    while old != new:
        yield "".join(old), "".join(new)
        if not old or not new or old[-1] != new[-1]:
            return
        old, new = old[:-1], new[:-1]


def _pair_by_scope(group: _Group, renamed_scopes: Mapping[str, str]) -> dict[str, str]:
    """Return the new names of those old variables of a group that moved with a renamed scope."""
    unpaired: dict[str, set[str]] = defaultdict(set)
    for variable in group.new:
        unpaired[_scope_of(variable.name)].add(variable.name)
    old_names = [variable.name for variable in group.old]
    paired = {}

    # Most variables keep the rest of their name.
    for name in old_names:
        moved = _name_after_move(name, renamed_scopes)
        if moved is not None and moved in unpaired[_scope_of(moved)]:
            paired[name] = moved
            unpaired[_scope_of(moved)].remove(moved)

    # One that does not is paired if its new scope has just one candidate left.
    for name in old_names:
        new_scope = renamed_scopes.get(_scope_of(name))
        if name not in paired and new_scope is not None and len(unpaired[new_scope]) == 1:
            paired[name] = unpaired[new_scope].pop()
    return paired


def _name_after_move(name: str, renamed_scopes: Mapping[str, str]) -> str | None:
    """Return the name with its innermost renamed scope replaced, or None if it lies in no renamed scope."""
    scopes = list(itertools.accumulate(_scope_segments(name), initial=""))
    for scope in reversed(scopes):
        if scope in renamed_scopes:
            return renamed_scopes[scope] + name.removeprefix(scope)
    return None


def _scope_of(name: str) -> str:
    return "".join(_scope_segments(name))


def _scope_segments(name: str) -> list[str]:
    """Return the segments before the last, each with its slash or dot: "a/b.w" gives ["a/", "b."]."""
    return re.split(r"(?<=[/.])", name)[:-1]
