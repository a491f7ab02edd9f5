"""What a file format implements, and the helpers that the formats' writers share."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from weightsvc._base.errors import FormatError
from weightsvc._checkpoint.checkpoint import Checkpoint, Variable, origin_of
from weightsvc._checkpoint.reader import Reader
from weightsvc._checkpoint.streaming import Progress
from weightsvc._io.files import File, Folder
from weightsvc._io.local import Output


class Format:
    """A file format. It overrides `recognises` and `open`, or the same pair for folders, or both pairs.

    Every format is asked about files that are not its own, so it imports slow libraries only when it opens.
    """

    def recognises(self, file: File) -> bool:
        """Tell by a few of its bytes whether the file is of this format. Damage is for `open` to report."""
        return False

    def main_file(self, file: File) -> File:
        """Return the one file that stands for the checkpoint of which `file` is a part."""
        return file

    def open(self, file: File) -> Reader:
        """List the variables, and check all that reading them will rely on. Read no values yet."""
        raise NotImplementedError

    def recognises_folder(self, folder: Folder) -> bool:
        """Tell whether a directory or an archive, as a whole, is one checkpoint of this format."""
        return False

    def open_folder(self, folder: Folder) -> Reader:
        """Open a recognised folder, as `open` does a file."""
        raise NotImplementedError

    def open_shards(self, label: str, shards: Mapping[File, Sequence[str]]) -> Reader | None:
        """Open the shards that a JSON index lists, or return None if this format has no such shards.

        `shards` maps each file to the keys that the index places in it.
        """
        return None

    def write(self, checkpoint: Checkpoint, output: Output, on_progress: Progress | None) -> None:
        """Stream every variable into `output.files`, or raise before any file appears."""
        raise NotImplementedError


# What the writers share: choosing the keys to write, and refusing a variable.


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
