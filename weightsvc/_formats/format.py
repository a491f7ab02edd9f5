"""What a file format implements, and the helpers that the formats' writers share."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from weightsvc._checkpoint.checkpoint import Checkpoint, Variable, dtype_of, origin_of
from weightsvc._checkpoint.dtypes import STRING
from weightsvc._checkpoint.partial import Losses
from weightsvc._checkpoint.reader import Reader
from weightsvc._checkpoint.selection import select_all
from weightsvc._checkpoint.streaming import Progress, Stream
from weightsvc._io.files import File, Folder
from weightsvc._io.local import Output


class Format:
    """A file format. It overrides `recognises` and `open`, or the same pair for folders, or both pairs.

    Every format is asked about files that are not its own, so it imports slow libraries only when it opens.
    """

    # Whether `open` finds the other shards of a file with a name such as model-00001-of-00002.bin.
    joins_numbered_shards = False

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

    def cannot_hold(self, checkpoint: Checkpoint) -> Losses:
        """Return the listed variables that the format has no way to store. It may pass over variants."""
        return {}

    def hidden_to_write(self, checkpoint: Checkpoint) -> Collection[Variable]:
        """Return the hidden variables that `write` stores too. Any other that the model needs is a loss."""
        return ()

    def write(self, checkpoint: Checkpoint, output: Output, on_progress: Progress | None) -> None:
        """Stream every variable into `output.files`, or raise before any file appears.

        The checkpoint has no variant, and nothing that `cannot_hold` returns.
        """
        raise NotImplementedError


# What the writers share.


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


def strings_of(variable: Variable) -> Iterator[bytes]:
    """Yield the elements of a variable of strings, in bounded memory. Any other variable yields nothing."""
    if dtype_of(variable) == STRING:
        for _, strings in Stream([(variable, select_all(variable.shape))]).take():
            yield from strings.flat
