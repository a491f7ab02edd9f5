"""What `verify` returns, and how it compares a layer's outputs with the recorded ones."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from weightsvc._base.terminal import format_table
from weightsvc._checkpoint.dtypes import Array

# The name under which the model itself is listed among its layers.
WHOLE_MODEL = "(output)"
_TOLERANCES = {"float64": 1e-9, "float32": 1e-4, "float16": 1e-2, "bfloat16": 4e-2}


@dataclass(frozen=True)
class LayerCheck:
    """How a layer compares with its record, in the worst of its calls, run eagerly and as a graph."""

    ok: bool
    error: float
    """The largest absolute difference."""
    relative_error: float
    """The largest absolute difference, divided by the largest magnitude of the recorded output."""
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
    """Each layer's result, in the order in which they ran. The whole model comes last, as "(output)"."""

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        rows = [("ok" if check.ok else "DIFFERS", name, check) for name, check in self.layers.items()]
        return f"{format_table(rows)}\n{self._verdict()}"

    def __repr__(self) -> str:
        return f"<weightsvc.Verification: {self._verdict()}>"

    def _verdict(self) -> str:
        if self.first_divergence is None:
            return f"All {len(self.layers)} agree, {self._how_they_ran()}."
        return f"The first to differ is {self.first_divergence!r}: {self.layers[self.first_divergence]}."

    def _how_they_ran(self) -> str:
        return "eagerly and as a graph"


class EagerVerification(Verification):
    """The result for a model whose framework makes no graphs."""

    def _how_they_ran(self) -> str:
        return "eagerly"


def default_tolerance(dtype: str) -> float:
    """Return the relative error that is allowed to a layer that computes in this dtype."""
    return _TOLERANCES.get(dtype, _TOLERANCES["float32"])


def incomparable(fault: str) -> LayerCheck:
    """Return the result for a layer that differs in a way that has no size."""
    return LayerCheck(False, math.inf, math.inf, fault)


def compare(computed: Sequence[Array], recorded: Sequence[Array], tolerance: float) -> list[LayerCheck]:
    """Compare a layer's outputs with the recorded ones. Of the results, the worst counts."""
    computed_shapes = [array.shape for array in computed]
    recorded_shapes = [array.shape for array in recorded]
    if computed_shapes != recorded_shapes:
        return [incomparable(f"it gives the shapes {computed_shapes}, not {recorded_shapes}")]
    checks = [LayerCheck(True, 0.0, 0.0)]
    for ours, theirs in zip(computed, recorded, strict=True):
        if theirs.dtype.kind in "biu" and ours.dtype.kind not in "OS":
            checks.append(_compare_integers(ours, theirs))
        elif ours.dtype.kind not in "OS" and theirs.dtype.kind not in "OS":
            checks += _compare_numbers(ours, theirs, tolerance)
        elif ours.tolist() != theirs.tolist():
            checks.append(incomparable("its strings differ"))
    return checks


def _compare_integers(computed: Array, recorded: Array) -> LayerCheck:
    """Compare exactly, as Python's numbers: beyond 2**53 a float cannot tell neighbouring integers apart."""
    if computed.dtype == recorded.dtype and np.array_equal(computed, recorded):
        return LayerCheck(True, 0.0, 0.0)
    pairs = list(zip(computed.ravel().tolist(), recorded.ravel().tolist(), strict=True))
    errors = [abs(ours - theirs) for ours, theirs in pairs if ours != theirs]
    error = float(np.nan_to_num(np.array(errors, np.float64), nan=math.inf, posinf=math.inf).max(initial=0))
    scale = max((abs(theirs) for _, theirs in pairs), default=0)
    return LayerCheck(not errors, error, error / (scale or 1))


def _compare_numbers(computed: Array, recorded: Array, tolerance: float) -> list[LayerCheck]:
    """Compare masked logits apart from the rest, since any error would look small beside them."""
    computed, recorded = computed.astype(np.complex128), recorded.astype(np.complex128)
    is_masked = _masked_logits(recorded)
    return [_measure(computed[among], recorded[among], tolerance) for among in (is_masked, ~is_masked)]


def _masked_logits(values: Array) -> Array:
    """Return where the values are near one huge negative number that dwarfs all the others."""
    finite = np.where(np.isfinite(values), values, 0)
    lowest = finite.real.min(initial=0)
    is_near_lowest = np.asarray(finite.real < 0.99 * lowest)
    largest_other = np.abs(finite[~is_near_lowest]).max(initial=0)
    if lowest < -1000 and 0 < 100 * largest_other < -lowest:
        return is_near_lowest
    return np.zeros_like(is_near_lowest)


def _measure(computed: Array, recorded: Array, tolerance: float) -> LayerCheck:
    """Return the largest error. NaN agrees with NaN, and is infinitely far from any number."""
    differs = (computed != recorded) & ~(np.isnan(computed) & np.isnan(recorded))
    with np.errstate(invalid="ignore"):
        errors = np.abs(computed[differs] - recorded[differs])
    error = float(np.nan_to_num(errors, nan=math.inf, posinf=math.inf).max(initial=0))
    scale = float(np.abs(recorded[np.isfinite(recorded)]).max(initial=0))
    relative_error = error / scale if scale else error
    return LayerCheck(relative_error <= tolerance, error, relative_error)
