"""What the writers share: choosing the keys to write, and refusing a variable."""

from typing import Any

import numpy as np

from weightsvc._base.errors import FormatError
from weightsvc._checkpoint.checkpoint import Checkpoint, Variable, origin_of


def is_from(checkpoint: Checkpoint, origin: str) -> bool:
    """Tell whether the checkpoint's keys are those of the format that has this `ORIGIN`."""
    return origin_of(checkpoint) == origin


def variables_to_write(checkpoint: Checkpoint, origin: str) -> dict[str, Variable]:
    """Return the variables by the keys that they get in a file of the format `origin`.

    The format that a checkpoint came from gets its original keys back. Any other gets the variables' names.
    """
    if is_from(checkpoint, origin):
        by_key = {variable.key: variable for variable in checkpoint.values()}
        if len(by_key) == len(checkpoint):
            return by_key
    return dict(checkpoint)


def is_added_dtype(dtype: np.dtype[Any]) -> bool:
    """Tell whether a dtype is one that ml_dtypes adds to NumPy, such as bfloat16."""
    return dtype.isbuiltin == 2


def cannot_hold(format_name: str, variable: Variable, reason: str) -> FormatError:
    """Return the error for a variable that a format has no way to store."""
    return FormatError(
        f"Cannot export {variable.name!r} to {format_name}: {reason}. Nothing was written. "
        "Choose another format, or a scope without it."
    )
