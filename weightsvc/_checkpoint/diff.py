"""What changed between two checkpoints."""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np
from blake3 import blake3

from weightsvc._base.limits import MIB
from weightsvc._base.terminal import format_table
from weightsvc._checkpoint.boxes import Shape
from weightsvc._checkpoint.checkpoint import (
    Checkpoint,
    Variable,
    assets_of,
    chunks_of,
    dtype_of,
    files_of,
)
from weightsvc._checkpoint.dtypes import STRING, VARIANT, Array, to_bytes
from weightsvc._checkpoint.selection import Selection, select_all, select_box, split
from weightsvc._checkpoint.streaming import Stream

# Finding variables that hold the same values under another name.


_BATCH_BYTES = 8 * MIB
# So few values nearly always show that a variable is not blank.
_GLIMPSE_ELEMENTS = 64

# The old and the new variables that hold the same values.
_Equals = tuple[list[Variable], list[Variable]]


def find_renamed(removed: Mapping[str, Variable], added: Mapping[str, Variable]) -> dict[str, str]:
    """Pair equal variables, in order. Blank ones, such as fresh biases, are equal by chance.

    So those are paired only where other variables show that their scope was renamed.
    """
    groups = list(_equal_groups(removed, added))
    are_blank = list(_are_blank([old[0] for old, _ in groups]))
    renamed: dict[str, str] = {}
    for (old, new), is_blank in zip(groups, are_blank, strict=True):
        if not is_blank:
            renamed |= {a.name: b.name for a, b in zip(old, new, strict=False)}
    scopes = {old: new for pair in renamed.items() for old, new in _renamed_scopes(*pair)}
    for old, new in itertools.compress(groups, are_blank):
        renamed |= _paired_by_scope([v.name for v in old], [v.name for v in new], scopes)
    return {name: renamed[name] for name in removed if name in renamed}


def _equal_groups(removed: Mapping[str, Variable], added: Mapping[str, Variable]) -> Iterator[_Equals]:
    """A variable with no counterpart of its dtype and shape is not read."""
    alike: dict[Hashable, _Equals] = defaultdict(lambda: ([], []))
    for side, variables in enumerate((removed, added)):
        for variable in variables.values():
            if dtype_of(variable) != VARIANT:
                alike[dtype_of(variable), variable.shape][side].append(variable)
    for candidates in filter(all, alike.values()):
        equal: dict[Hashable, _Equals] = defaultdict(lambda: ([], []))
        prints = fingerprints([*candidates[0], *candidates[1]])
        for side, listed in enumerate(candidates):
            for variable in listed:
                equal[next(prints)][side].append(variable)
        yield from filter(all, equal.values())


def _are_blank(variables: list[Variable]) -> Iterator[bool]:
    """Blank is one value throughout, as an initializer leaves it. A lone value is so only if it is 0 or 1."""
    filled = [variable for variable in variables if 0 not in variable.shape]
    glimpses = Stream(
        [(v, next(iter(split(select_all(v.shape), _GLIMPSE_ELEMENTS)))) for v in filled],
        max_bytes=_BATCH_BYTES,
    )
    for variable in variables:
        if (size := math.prod(variable.shape)) == 0:
            yield True
            continue
        seen = np.concatenate([array.reshape(-1) for _, array in glimpses.take()])
        if size == 1 or (seen != seen[0]).any():
            yield size == 1 and seen[0] in (0, 1)
        else:
            whole = Stream([(variable, select_all(variable.shape))], max_bytes=_BATCH_BYTES)
            yield size == seen.size or all((array == seen[0]).all() for _, array in whole.take())


def _segments(name: str) -> list[str]:
    """Each but the last keeps the slash or the dot after it."""
    return re.split(r"(?<=[/.])", name)


def _scope_of(name: str) -> str:
    return "".join(_segments(name)[:-1])


def _renamed_scopes(old: str, new: str) -> Iterator[tuple[str, str]]:
    """From a/x/w to b/x/v, a/x became b/x, and a became b."""
    before, after = _segments(old)[:-1], _segments(new)[:-1]
    while before != after:
        yield "".join(before), "".join(after)
        if not (before and after) or before.pop() != after.pop():
            return


def _paired_by_scope(old: list[str], new: list[str], scopes: Mapping[str, str]) -> dict[str, str]:
    """A name keeps its ending, or else takes the only one that is left in its new scope."""
    free: dict[str, set[str]] = defaultdict(set)
    for name in new:
        free[_scope_of(name)].add(name)
    paired = {}
    for name in old:
        prefixes = itertools.accumulate(_segments(name)[:-1], initial="")
        if known := [prefix for prefix in prefixes if prefix in scopes]:
            moved = scopes[known[-1]] + name.removeprefix(known[-1])
            if moved in free[_scope_of(moved)]:
                paired[name] = moved
                free[_scope_of(moved)].remove(moved)
    for name in old:
        if name not in paired and (scope := _scope_of(name)) in scopes and len(free[scopes[scope]]) == 1:
            paired[name] = free[scopes[scope]].pop()
    return paired


def same_chunking(a: Variable, b: Variable) -> bool:
    return a.dtype == b.dtype and a.parts == b.parts and None not in (chunks_of(a), chunks_of(b))


def fingerprints(variables: list[Variable]) -> Iterator[Hashable]:
    if all(same_chunking(variables[0], variable) for variable in variables):
        yield from (tuple(chunks_of(variable) or ()) for variable in variables)
        return
    stream = Stream(
        [(variable, select_all(variable.shape)) for variable in variables], max_bytes=_BATCH_BYTES
    )
    for _ in variables:
        hasher = blake3()
        for _, array in stream.take():
            hasher.update(to_bytes(array))
        yield hasher.digest()


# Values are compared in float64, which takes several times their size.
_SLICE_ELEMENTS = 1 << 18
_COUNTED = ("added", "removed", "renamed", "changed", "unchanged")


@dataclass(frozen=True)
class Change:
    """How one variable differs. The figures cover the elements that differ, and are None if none apply."""

    old_shape: Shape
    new_shape: Shape
    old_dtype: str
    new_dtype: str
    elements: int | None = None
    """How many differ."""
    largest: float | None = None
    """The largest absolute change between finite values."""
    relative: float | None = None
    """The norm of those changes over the norm of the values that they replaced."""
    nan: int = 0
    infinite: int = 0
    """How many of the new values are NaN, and how many are infinite."""
    overall: float | None = None
    """If asked for: the norm of the change over that of the whole old variable, as far as it is finite."""

    def __str__(self) -> str:
        facts = [
            self.old_shape != self.new_shape and f"{self.old_shape} -> {self.new_shape}",
            self.old_dtype != self.new_dtype and f"{self.old_dtype} -> {self.new_dtype}",
            self.elements and f"{self.elements:,} of {math.prod(self.new_shape):,} values",
            self.overall is not None and f"overall {self.overall:.3g}",
            self.largest is not None and f"largest {self.largest:.3g}",
            self.relative is not None and f"relative {self.relative:.3g}",
            self.nan and f"{self.nan:,} NaN",
            self.infinite and f"{self.infinite:,} infinite",
        ]
        return ", ".join(fact for fact in facts if isinstance(fact, str)) or "cannot be compared"


@dataclass(frozen=True)
class Diff:
    """What `weightsvc.diff` found. It prints as a table."""

    added: list[str]
    removed: list[str]
    renamed: dict[str, str]
    """Old names to new ones, for variables whose values are the same."""
    changed: dict[str, Change]
    unchanged: list[str]
    reshaped: list[str]
    """Those of the changed whose shape differs."""
    files: dict[str, str] = field(default_factory=dict)
    """The path of each file that differs, to "added", "removed" or "changed"."""

    def __str__(self) -> str:
        rows = [
            *(("added", name, "") for name in self.added),
            *(("removed", name, "") for name in self.removed),
            *(("renamed", old, f"-> {new}") for old, new in self.renamed.items()),
            *(
                ("changed" if c.old_shape == c.new_shape else "reshaped", name, str(c))
                for name, c in self.changed.items()
            ),
            *((how, path, "(a file)") for path, how in self.files.items()),
        ]
        return f"{format_table(rows)}\n{self._counts()}".lstrip("\n")

    def __repr__(self) -> str:
        return f"<weightsvc.Diff: {self._counts()}>"

    def _counts(self) -> str:
        counts = (f"{len(getattr(self, kind))} {kind}" for kind in _COUNTED)
        return ", ".join(counts) + (f"; files that differ: {len(self.files)}" if self.files else "")


def diff_checkpoints(a: Checkpoint, b: Checkpoint, *, overall: bool = False) -> Diff:
    assets = assets_of(a)
    old, new = dict(a) | assets, dict(b) | assets_of(b)
    plans = {name: list(_to_compare(old[name], new[name])) for name in old if name in new}
    old_values = Stream(
        [(old[name], at) for name, plan in plans.items() for at in plan if _alike(old[name], new[name])],
        max_bytes=_BATCH_BYTES,
    )
    new_values = Stream(
        [(new[name], at) for name, plan in plans.items() for at in plan], max_bytes=_BATCH_BYTES
    )
    changed, moved = {}, {}
    for name, plan in plans.items():
        is_alike = _alike(old[name], new[name])
        pairs = ((_joined(old_values) if is_alike else None, _joined(new_values)) for _ in plan)
        if measured := _measure(old[name], new[name], pairs):
            changed[name], moved[name] = measured
    measurable = [name for name, change in changed.items() if overall and change.largest is not None]
    for name, norm in zip(measurable, _norms([old[name] for name in measurable]), strict=True):
        changed[name] = replace(changed[name], overall=_ratio(moved[name], norm) if moved[name] else 0.0)
    removed = {name: variable for name, variable in old.items() if name not in new}
    added = {name: variable for name, variable in new.items() if name not in old}
    renamed = find_renamed(removed, added)
    taken = set(renamed.values())
    return Diff(
        added=[name for name in added if name not in taken],
        removed=[name for name in removed if name not in renamed],
        renamed=renamed,
        changed=changed,
        unchanged=[name for name in plans if name not in changed and name not in assets],
        reshaped=[name for name, change in changed.items() if change.old_shape != change.new_shape],
        files=_differing_files(files_of(a), files_of(b)),
    )


def _differing_files(old: dict[str, Variable], new: dict[str, Variable]) -> dict[str, str]:
    def is_same(path: str) -> bool:
        return old[path].shape == new[path].shape and len(set(fingerprints([old[path], new[path]]))) == 1

    changed = {path: "changed" for path in old if path in new and not is_same(path)}
    removed = {path: "removed" for path in old if path not in new}
    return {path: "added" for path in new if path not in old} | removed | changed


def _alike(a: Variable, b: Variable) -> bool:
    """Whether they can be compared element by element."""
    dtypes = {dtype_of(a), dtype_of(b)}
    return a.shape == b.shape and VARIANT not in dtypes and (STRING not in dtypes or len(dtypes) == 1)


def _to_compare(a: Variable, b: Variable) -> Iterator[Selection]:
    if dtype_of(b) == VARIANT or 0 in b.shape:
        return
    if not same_chunking(a, b):
        yield from split(select_all(b.shape), _SLICE_ELEMENTS)
        return
    for (box, before), (_, after) in zip(chunks_of(a) or (), chunks_of(b) or (), strict=True):
        if before != after:
            yield select_box(box)


def _joined(stream: Stream) -> Array:
    return np.concatenate([array.reshape(-1) for _, array in stream.take()])


def _measure(
    a: Variable, b: Variable, pairs: Iterator[tuple[Array | None, Array]]
) -> tuple[Change, float] | None:
    """Also return the norm of the change."""
    elements = compared = nan = infinite = 0
    largest = moved = replaced = 0.0
    is_numeric = dtype_of(b) not in (STRING, VARIANT)
    for before, after in pairs:
        if before is not None:
            differs = _differs(before, after)
            before, after, elements = before[differs], after[differs], elements + int(differs.sum())
        if not is_numeric:
            continue
        wide = _widened(after)
        nan, infinite = nan + int(np.isnan(wide).sum()), infinite + int(np.isinf(wide).sum())
        if before is not None:
            finite = np.isfinite(wide) & np.isfinite(_widened(before))
            changes = _distances(before[finite], after[finite])
            largest, compared = max(largest, float(changes.max(initial=0))), compared + changes.size
            moved, replaced = (
                math.hypot(moved, _norm(changes)),
                math.hypot(replaced, _norm(_widened(before[finite]))),
            )
    outline = a.shape, b.shape, dtype_of(a), dtype_of(b)
    if not _alike(a, b):
        return Change(*outline, nan=nan, infinite=infinite), 0.0
    if not elements and a.dtype == b.dtype:
        return None
    relative = moved / replaced if replaced else math.nan
    largest = math.nan if elements and not compared else largest
    # JSON has no infinity, which the difference of two huge numbers may be.
    figures = [value if is_numeric and math.isfinite(value) else None for value in (largest, relative)]
    return Change(*outline, elements, figures[0], figures[1], nan, infinite), moved


def _norms(variables: list[Variable]) -> Iterator[float]:
    plans = [
        list(split(select_all(variable.shape), _SLICE_ELEMENTS)) if 0 not in variable.shape else []
        for variable in variables
    ]
    stream = Stream(
        [(v, at) for v, plan in zip(variables, plans, strict=True) for at in plan], max_bytes=_BATCH_BYTES
    )
    for plan in plans:
        slices = (_widened(_joined(stream)) for _ in plan)
        yield math.hypot(*(_norm(values[np.isfinite(values)]) for values in slices))


def _ratio(part: float, whole: float) -> float | None:
    return part / whole if 0 < whole < math.inf and math.isfinite(part / whole) else None


def _differs(before: Array, after: Array) -> Array:
    if before.dtype == object:
        return np.asarray(before != after)
    if before.dtype == after.dtype:
        # By their bits, so that a NaN equals itself.
        bits = f"u{before.itemsize}" if before.itemsize <= 8 else f"V{before.itemsize}"
        return np.asarray(before.view(bits) != after.view(bits))
    before, after = _widened(before), _widened(after)
    return np.asarray((before != after) & ~(np.isnan(before) & np.isnan(after)))


def _widened(array: Array) -> Array:
    with np.errstate(invalid="ignore"):
        return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def _distances(before: Array, after: Array) -> Array:
    with np.errstate(over="ignore"):
        if before.dtype == after.dtype and before.dtype.kind in "iu":
            # float64 cannot tell neighbours apart beyond 2**53.
            high, low = (
                np.maximum(before, after).astype(np.uint64),
                np.minimum(before, after).astype(np.uint64),
            )
            return np.asarray(high - low, np.float64)
        return np.asarray(np.abs(_widened(after) - _widened(before)))


def _norm(values: Array) -> float:
    scale = float(np.abs(values).max(initial=0))
    return scale * float(np.linalg.norm(values / scale)) if 0 < scale < math.inf else scale
