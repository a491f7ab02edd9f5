"""What `verify` returns, and how it compares a layer's outputs with the recorded ones."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from weightsvc._base.terminal import format_table
from weightsvc._checkpoint.dtypes import Array

WHOLE_MODEL = "(output)"
TOLERANCES = {"float64": 1e-9, "float32": 1e-4, "float16": 1e-2, "bfloat16": 4e-2}


@dataclass(frozen=True)
class LayerCheck:
    """The worst of a layer's calls, run eagerly and as a graph."""

    ok: bool
    error: float
    """The largest absolute difference."""
    relative_error: float
    """That over the largest magnitude of the recorded output."""
    fault: str | None = None
    """Why the outputs could not be compared."""

    def __str__(self) -> str:
        return self.fault or f"largest error {self.error:.3g}, relative {self.relative_error:.3g}"


@dataclass(frozen=True)
class Verification:
    """What `weightsvc.verify` found. It prints as a table, and is true if all is well."""

    ok: bool
    first_divergence: str | None
    """The name of the first layer that differs, or "(output)" if only the whole model does."""
    layers: dict[str, LayerCheck]
    """In the order in which they ran. The whole model comes last, as "(output)"."""

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        rows = [("ok" if check.ok else "DIFFERS", name, check) for name, check in self.layers.items()]
        return f"{format_table(rows)}\n{self._verdict()}"

    def __repr__(self) -> str:
        return f"<weightsvc.Verification: {self._verdict()}>"

    def _verdict(self) -> str:
        if self.first_divergence is None:
            return f"All {len(self.layers)} agree, {self._ways()}."
        return f"The first to differ is {self.first_divergence!r}: {self.layers[self.first_divergence]}."

    def _ways(self) -> str:
        return "eagerly and as a graph"


class EagerVerification(Verification):
    """From a framework that makes no graphs."""

    def _ways(self) -> str:
        return "eagerly"


def compare(seen: Sequence[Array], wanted: Sequence[Array], tolerance: float) -> Iterator[LayerCheck]:
    if (shapes := [array.shape for array in seen]) != [array.shape for array in wanted]:
        yield incomparable(f"it gives the shapes {shapes}, not {[array.shape for array in wanted]}")
        return
    yield LayerCheck(True, 0.0, 0.0)
    for ours, theirs in zip(seen, wanted, strict=True):
        if "O" in (ours.dtype.kind, theirs.dtype.kind) or "S" in (ours.dtype.kind, theirs.dtype.kind):
            yield (
                LayerCheck(True, 0.0, 0.0)
                if ours.tolist() == theirs.tolist()
                else incomparable("its strings differ")
            )
            continue
        allowed = 0 if theirs.dtype.kind in "biu" else tolerance
        ours, theirs = ours.astype(np.complex128), theirs.astype(np.complex128)
        masked = _masked(theirs)
        for among in (masked, ~masked):
            yield _measure(ours[among], theirs[among], allowed)


def _masked(values: Array) -> Array:
    """Find a huge negative constant, as in masked logits, beside which any error would look small."""
    finite = np.where(np.isfinite(values), values, 0)
    lowest = finite.real.min(initial=0)
    masked = np.asarray(finite.real < 0.99 * lowest)
    rest = np.abs(finite[~masked]).max(initial=0)
    return np.asarray(masked & (lowest < -1000 and 0 < 100 * rest < -lowest))


def _measure(ours: Array, theirs: Array, allowed: float) -> LayerCheck:
    differs = (ours != theirs) & ~(np.isnan(ours) & np.isnan(theirs))
    with np.errstate(invalid="ignore"):
        errors = np.nan_to_num(np.abs(ours[differs] - theirs[differs]), nan=math.inf, posinf=math.inf)
    error = float(errors.max(initial=0))
    scale = float(np.abs(theirs[np.isfinite(theirs)]).max(initial=0))
    relative = error / scale if scale else error
    return LayerCheck(relative <= allowed, error, relative)


def incomparable(fault: str) -> LayerCheck:
    return LayerCheck(False, math.inf, math.inf, fault)
