"""Comparing two checkpoints, in bounded memory.

Variables with the same name are compared element by element. Between versions in a registry, only the chunks
whose digests differ are read. Among the variables that only one side has, those with equal values count as
renamed; renames.py finds them. ranking.py says which scopes moved most.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from weightsvc._base.terminal import format_table
from weightsvc._checkpoint.boxes import Shape
from weightsvc._checkpoint.checkpoint import Checkpoint, Variable, assets_of, chunks_of, dtype_of, files_of
from weightsvc._checkpoint.dtypes import STRING, VARIANT, Array
from weightsvc._checkpoint.ranking import Movement, Totals, rank, ratio
from weightsvc._checkpoint.renames import BATCH_BYTES, are_chunked_alike, find_renamed, fingerprints
from weightsvc._checkpoint.selection import Selection, select_all, select_box, split
from weightsvc._checkpoint.streaming import Stream

# Values are compared in float64, which takes several times their size, and so in slices of this many.
_SLICE_ELEMENTS = 1 << 18


@dataclass(frozen=True)
class Change:
    """How one variable differs. A figure is None where it does not apply, as for strings or a new shape."""

    old_shape: Shape
    new_shape: Shape
    old_dtype: str
    new_dtype: str
    elements: int | None = None
    """How many elements differ."""
    largest: float | None = None
    """The largest absolute difference between finite values."""
    nan: int = 0
    """How many of the elements that differ are now NaN."""
    infinite: int = 0
    """How many of the elements that differ are now infinite."""
    overall: float | None = None
    """With `overall=True`: `norm(new - old) / norm(old)`, over the finite values of the whole variable."""

    def __str__(self) -> str:
        facts = []
        if self.old_shape != self.new_shape:
            facts.append(f"{self.old_shape} -> {self.new_shape}")
        if self.old_dtype != self.new_dtype:
            facts.append(f"{self.old_dtype} -> {self.new_dtype}")
        if self.elements:
            facts.append(f"{self.elements:,} of {math.prod(self.new_shape):,} values")
        if self.overall is not None:
            facts.append(f"overall {self.overall:.6g}")
        if self.largest is not None:
            facts.append(f"largest {self.largest:.6g}")
        if self.nan:
            facts.append(f"{self.nan:,} NaN")
        if self.infinite:
            facts.append(f"{self.infinite:,} infinite")
        return ", ".join(facts) or "cannot be compared"


@dataclass(frozen=True)
class Diff:
    """What `weightsvc.diff` found. It prints as a table."""

    added: list[str]
    removed: list[str]
    renamed: dict[str, str]
    """The new name for each old name, of variables whose values are the same."""
    changed: dict[str, Change]
    unchanged: list[str]
    reshaped: list[str]
    """The changed variables whose shape differs."""
    files: dict[str, str] = field(default_factory=dict)
    """For the path of each file that differs: "added", "removed" or "changed"."""
    ranking: list[Movement] = field(default_factory=list)
    """With `overall=True`: what moved most comes first, and each scope is followed by what differs in it."""

    def __str__(self) -> str:
        rows = [("added", name, "") for name in self.added]
        rows += [("removed", name, "") for name in self.removed]
        rows += [("renamed", old, f"-> {new}") for old, new in self.renamed.items()]
        for name, change in self.changed.items():
            how = "changed" if change.old_shape == change.new_shape else "reshaped"
            rows.append((how, name, str(change)))
        if self.ranking:
            rows = self._ranked(rows)
        rows += [(how, path, "(a file)") for path, how in self.files.items()]
        return f"{format_table(rows)}\n{self._summary()}" if rows else self._summary()

    def __repr__(self) -> str:
        return f"<weightsvc.Diff: {self._summary()}>"

    def _ranked(self, rows: list[tuple[str, str, str]]) -> list[tuple[str, str, str]]:
        """Return the rows of the variables in the order of the ranking, with a row for each scope."""
        by_name = {self.renamed.get(row[1], row[1]): row for row in rows}
        for each in self.ranking:
            if each.name not in by_name:
                figure = None if each.overall is None else f"overall {each.overall:.6g}"
                by_name[each.name] = ("scope", each.name, ", ".join(filter(None, [each.reason, figure])))
            elif each.reason == "from all zeros":
                how, name, facts = by_name[each.name]
                by_name[each.name] = (how, name, f"{facts}, {each.reason}")
        return [by_name[each.name] for each in self.ranking]

    def _summary(self) -> str:
        summary = (
            f"{len(self.added)} added, {len(self.removed)} removed, {len(self.renamed)} renamed, "
            f"{len(self.changed)} changed, {len(self.unchanged)} unchanged"
        )
        if self.files:
            summary += f"; files that differ: {len(self.files)}"
        return summary


def diff_checkpoints(a: Checkpoint, b: Checkpoint, *, overall: bool = False) -> Diff:
    """Return what changed from `a` to `b`. `overall` reads the scopes of `a` that changed, whole."""
    # A Keras model's assets are hidden, but they decide what it computes. So they show where they differ.
    old_assets = assets_of(a)
    old = dict(a) | old_assets
    new = dict(b) | assets_of(b)

    comparisons = {name: _Comparison(old[name], new[name]) for name in old if name in new}
    _compare_values(list(comparisons.values()))
    changed = {name: each.change() for name, each in comparisons.items() if each.is_changed}

    only_old = {name: variable for name, variable in old.items() if name not in new}
    only_new = {name: variable for name, variable in new.items() if name not in old}
    renamed = find_renamed(only_old, only_new)
    new_names = set(renamed.values())
    found = Diff(
        added=[name for name in only_new if name not in new_names],
        removed=[name for name in only_old if name not in renamed],
        renamed=renamed,
        changed=changed,
        unchanged=[name for name in comparisons if name not in changed and name not in old_assets],
        reshaped=[name for name, change in changed.items() if change.old_shape != change.new_shape],
        files=_differing_files(files_of(a), files_of(b)),
    )
    return _with_overall(found, old, new, comparisons) if overall else found


def _with_overall(
    found: Diff,
    old: Mapping[str, Variable],
    new: Mapping[str, Variable],
    comparisons: Mapping[str, "_Comparison"],
) -> Diff:
    """Return the Diff with each change's `overall`, and with its ranking."""
    # What each variable was, by its new name, where it can be compared.
    earlier = {name: each.old for name, each in comparisons.items() if each.is_elementwise}
    earlier |= {new_name: old[name] for name, new_name in found.renamed.items()}
    measurable = {name for name, change in found.changed.items() if change.largest is not None}
    # Unchanged floats count in their scope's old norm, but that is needed only where some float has moved.
    moved_scopes = {name.partition("/")[0] for name in measurable if _float_count(old[name])}
    wanted = {
        name: variable
        for name, variable in earlier.items()
        if name in measurable or (_float_count(variable) and name.partition("/")[0] in moved_scopes)
    }
    old_norms = dict(zip(wanted, _norms(list(wanted.values())), strict=True))

    changed = dict(found.changed)
    for name in measurable:
        changed[name] = replace(changed[name], overall=ratio(comparisons[name].distance, old_norms[name]))

    totals = {}
    for name, variable in new.items():
        own = totals[name] = Totals(differs=name in changed or name not in old)
        if name in changed:
            own.is_broken = changed[name].nan + changed[name].infinite > 0
        if name not in earlier:
            own.gained = _float_count(variable)
            own.lost = _float_count(old[name]) if name in old else 0
        elif _float_count(earlier[name]):
            own.kept = _float_count(earlier[name])
            own.old_norm = old_norms.get(name, 0.0)
            own.distance = comparisons[name].distance if name in comparisons else 0.0
    totals |= {name: Totals(differs=True, lost=_float_count(old[name])) for name in found.removed}
    return replace(found, changed=changed, ranking=rank(totals))


def _float_count(variable: Variable) -> int:
    """Return the number of a variable's values if they are real or complex floats, and else 0."""
    dtype = dtype_of(variable)
    return math.prod(variable.shape) if "float" in dtype or "complex" in dtype else 0


def _differing_files(old: Mapping[str, Variable], new: Mapping[str, Variable]) -> dict[str, str]:
    differing = {path: "added" for path in new if path not in old}
    differing |= {path: "removed" for path in old if path not in new}
    differing |= {path: "changed" for path in old if path in new and not _is_same_file(old[path], new[path])}
    return differing


def _is_same_file(old: Variable, new: Variable) -> bool:
    if old.shape != new.shape:
        return False
    old_fingerprint, new_fingerprint = fingerprints([old, new])
    return old_fingerprint == new_fingerprint


class _Comparison:
    """The running totals of how a variable differs from the older one of the same name."""

    def __init__(self, old: Variable, new: Variable) -> None:
        self.old = old
        self.new = new
        self.is_elementwise = _can_compare_elements(old, new)
        # What must be read, of the new variable and, if `is_elementwise`, of the old one too.
        self.selections = _selections_to_compare(old, new)
        self._is_numeric = dtype_of(new) not in (STRING, VARIANT)
        self._differing = self._nan = self._infinite = 0
        # These cover the differing elements that are finite on both sides.
        self._finite = 0
        self._largest = 0.0
        # The Euclidean norm of their differences.
        self.distance = 0.0

    def add(self, before: Array, after: Array) -> None:
        """Count the differences between the old and the new values of one selection."""
        differs = _differs(before, after)
        before, after = before[differs], after[differs]
        self._differing += after.size
        if not self._is_numeric:
            return
        self.count_not_finite(after)
        is_finite = np.isfinite(_widened(before)) & np.isfinite(_widened(after))
        distances = _distances(before[is_finite], after[is_finite])
        self._finite += distances.size
        self._largest = max(self._largest, float(distances.max(initial=0)))
        self.distance = math.hypot(self.distance, _norm(distances))

    def count_not_finite(self, after: Array) -> None:
        """Count the NaNs and infinities among new values."""
        if self._is_numeric:
            widened = _widened(after)
            self._nan += int(np.isnan(widened).sum())
            self._infinite += int(np.isinf(widened).sum())

    @property
    def is_changed(self) -> bool:
        return not self.is_elementwise or self._differing > 0 or dtype_of(self.old) != dtype_of(self.new)

    def change(self) -> Change:
        shapes_and_dtypes = self.old.shape, self.new.shape, dtype_of(self.old), dtype_of(self.new)
        if not self.is_elementwise:
            return Change(*shapes_and_dtypes, nan=self._nan, infinite=self._infinite)
        # If only the dtype has changed, the largest difference is 0.
        has_largest = self._is_numeric and (self._finite > 0 or self._differing == 0)
        return Change(
            *shapes_and_dtypes,
            elements=self._differing,
            largest=_finite_or_none(self._largest) if has_largest else None,
            nan=self._nan,
            infinite=self._infinite,
        )


def _compare_values(comparisons: list[_Comparison]) -> None:
    """Read what the comparisons need, and add it to them. Small variables are read together."""
    old_wanted, new_wanted = [], []
    for comparison in comparisons:
        new_wanted += [(comparison.new, selection) for selection in comparison.selections]
        if comparison.is_elementwise:
            old_wanted += [(comparison.old, selection) for selection in comparison.selections]
    old_values = Stream(old_wanted, max_bytes=BATCH_BYTES)
    new_values = Stream(new_wanted, max_bytes=BATCH_BYTES)

    for comparison in comparisons:
        for _ in comparison.selections:
            if comparison.is_elementwise:
                comparison.add(_take_vector(old_values), _take_vector(new_values))
            else:
                comparison.count_not_finite(_take_vector(new_values))


def _can_compare_elements(old: Variable, new: Variable) -> bool:
    dtypes = dtype_of(old), dtype_of(new)
    if old.shape != new.shape or VARIANT in dtypes:
        return False
    return STRING not in dtypes or dtypes == (STRING, STRING)


def _selections_to_compare(old: Variable, new: Variable) -> list[Selection]:
    """Return the chunks whose digests differ. Where digests cannot tell, return all of the new variable."""
    if not are_chunked_alike(old, new):
        return _slices_of(new)
    chunks = zip(chunks_of(old) or (), chunks_of(new) or (), strict=True)
    return [select_box(box) for (box, old_digest), (_, new_digest) in chunks if old_digest != new_digest]


def _slices_of(variable: Variable) -> list[Selection]:
    if dtype_of(variable) == VARIANT or 0 in variable.shape:
        return []
    return list(split(select_all(variable.shape), _SLICE_ELEMENTS))


def _take_vector(stream: Stream) -> Array:
    """Return the values of the stream's next selection, flattened."""
    return np.concatenate([array.reshape(-1) for _, array in stream.take()])


def _norms(variables: list[Variable]) -> Iterator[float]:
    """Yield the Euclidean norm of each variable's finite values."""
    wanted = [(variable, selection) for variable in variables for selection in _slices_of(variable)]
    stream = Stream(wanted, max_bytes=BATCH_BYTES)
    for variable in variables:
        norm = 0.0
        for _ in _slices_of(variable):
            values = _widened(_take_vector(stream))
            is_finite = np.isfinite(values)
            norm = math.hypot(norm, _norm(values if is_finite.all() else values[is_finite]))
        yield norm


def _differs(before: Array, after: Array) -> Array:
    """Return a mask of the elements that differ. A NaN that has stayed a NaN does not."""
    if before.dtype == object:
        return np.asarray(before != after)
    if before.dtype == after.dtype:
        bits = f"u{before.itemsize}" if before.itemsize <= 8 else f"V{before.itemsize}"
        return np.asarray(before.view(bits) != after.view(bits))
    before, after = _widened(before), _widened(after)
    return np.asarray((before != after) & ~(np.isnan(before) & np.isnan(after)))


def _distances(before: Array, after: Array) -> Array:
    """Return `abs(after - before)` in float64."""
    with np.errstate(over="ignore"):
        if before.dtype == after.dtype and before.dtype.kind in "iu":
            # Integers are subtracted first, because beyond 2**53 float64 cannot tell neighbours apart.
            high = np.maximum(before, after).astype(np.uint64)
            low = np.minimum(before, after).astype(np.uint64)
            return np.asarray(high - low, np.float64)
        return np.asarray(np.abs(_widened(after) - _widened(before)))


def _widened(array: Array) -> Array:
    """Return the values in float64, or in complex128 if they are complex."""
    with np.errstate(invalid="ignore"):
        return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)


def _norm(values: Array) -> float:
    """Return the Euclidean norm of a vector of float64 or complex128."""
    if values.dtype.kind == "c":
        values = values.view(np.float64)
    # Unlike np.linalg.norm, this starts no threads, which cost more than they save on so short a vector.
    squares = float(np.einsum("i,i", values, values))
    if 1e-200 < squares < math.inf:
        return math.sqrt(squares)
    # The squares may have left the range of float64, so the values are scaled first.
    scale = float(np.abs(values).max(initial=0))
    if scale in (0, math.inf):
        return scale
    return scale * float(np.linalg.norm(values / scale))


def _finite_or_none(figure: float) -> float | None:
    """Return None for infinity, which the difference of two huge numbers may be, and which JSON lacks."""
    return figure if math.isfinite(figure) else None
