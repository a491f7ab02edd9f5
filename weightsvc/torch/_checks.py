"""Checks of values that are made of stock ops, for the twins and for whatever no compiled kernel checks."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from weightsvc.torch._arguments import refuse

Splits = np.ndarray[Any, np.dtype[np.int64]]


def require(holds: Tensor, values: Tensor, name: str, rule: str) -> None:
    """Refuse the first of `values` for which `holds` is false. `rule` completes the words "<name> must"."""
    if not holds.all():
        position = holds.logical_not().nonzero()[0].tolist()
        place = f"{name}{position} " if position else ""
        refuse(f"{name} must {rule}, but {place}is {values[tuple(position)].item()}")


def require_finite(values: Tensor, name: str) -> None:
    require(torch.isfinite(values), values, name, "be finite")


def require_indices(indices: Tensor, points: int) -> None:
    require(indices < points, indices, "indices", f"be below the number of points, {points}")


def require_row_splits(splits: Splits, points: int, name: str = "row_splits") -> None:
    if not len(splits) or splits[0] != 0 or splits[-1] != points or (splits[1:] < splits[:-1]).any():
        seen = np.array2string(splits, separator=", ", threshold=12)
        refuse(f"{name} must rise from 0 to the number of points, {points}, but is {seen}")


def require_radius(radius: float, name: str) -> None:
    if not radius >= 0:
        refuse(f"{name} must be at least 0, but is {radius}")
