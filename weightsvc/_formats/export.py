"""Writing a Checkpoint to a path: as the format that its suffix names, or as a model's folder."""

import os
import re
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING

from weightsvc._base.errors import FormatError
from weightsvc._checkpoint.attachments import check_paths
from weightsvc._checkpoint.checkpoint import Checkpoint, Variable, assets_of, files_of, origin_of
from weightsvc._checkpoint.dtypes import byte_view
from weightsvc._checkpoint.partial import Losses, lacking_files, leave_out, unreadable_in, without
from weightsvc._checkpoint.selection import select_all
from weightsvc._checkpoint.streaming import Progress, Stream
from weightsvc._formats.format import Format
from weightsvc._formats.model_folders import CONFIG, path_for_weights
from weightsvc._formats.table import FORMATS, what_is_written
from weightsvc._io.local import Output, expand_user, new_directory

if TYPE_CHECKING:
    from pathlib import Path

# TensorFlow's names may go on with a step, as in model.ckpt-1000.
_STEP_AFTER_SUFFIX = re.compile(r"(?<=\.ckpt)-\d+\Z")


def export(
    checkpoint: Checkpoint,
    to: str | os.PathLike[str],
    on_progress: Progress | None = None,
    *,
    partial: bool = False,
) -> Losses:
    """Write the checkpoint to a file, or with its files to a folder if `to` ends in a slash.

    Return what was left out, which is nothing unless `partial` is set.
    """
    if not isinstance(to, str | os.PathLike) or "\0" in os.fspath(to):
        raise FormatError(f"Cannot export to {to!r:.80}: expected a path.")
    path = expand_user(to)
    if os.fspath(to).endswith("/"):
        return _write_folder(checkpoint, path, on_progress, partial)
    file_format = _format_for(path)
    # One file has no place for the model's other files, so it does not matter if some of those lack.
    checkpoint = without(checkpoint, lacking_files(checkpoint))
    fitted, losses = fit(checkpoint, file_format, partial=partial)
    file_format.write(fitted, Output(path), on_progress)
    return losses


def fit(checkpoint: Checkpoint, file_format: Format, *, partial: bool) -> tuple[Checkpoint, Losses]:
    """Return what the format can write of a checkpoint, and the rest, which is refused unless `partial`."""
    written = set(file_format.hidden_to_write(checkpoint))
    unwritten = {variable: why for variable, why in _needed_hidden(checkpoint) if variable not in written}
    losses = {**file_format.cannot_hold(checkpoint), **unwritten, **unreadable_in(checkpoint)}
    return leave_out(checkpoint, losses, "export", partial=partial), losses


def _needed_hidden(checkpoint: Checkpoint) -> Iterator[tuple[Variable, str]]:
    """Yield the hidden variables that decide what the model computes, each with why a file would lack it.

    A config, an optimizer's state and a probe are not among them.
    """
    for variable in assets_of(checkpoint).values():
        yield variable, "only .keras holds a model's vocabularies"


def _format_for(path: "Path") -> Format:
    name = _STEP_AFTER_SUFFIX.sub("", path.name.lower())
    for row in FORMATS:
        if name.endswith(row.written):
            return row.load()
    raise FormatError(
        f"The suffix of {path} names no format. Use {what_is_written()}, or end a folder's name with /."
    )


def _write_folder(
    checkpoint: Checkpoint, path: "Path", on_progress: Progress | None, partial: bool
) -> Losses:
    files, origin = files_of(checkpoint), origin_of(checkpoint)
    check_paths(files)
    weights = path_for_weights(origin, files)
    losses: Losses = {}
    if weights:
        file_format = _format_for(path / weights)
        checkpoint, losses = fit(checkpoint, file_format, partial=partial)
    stream = Stream([(variable, select_all(variable.shape)) for variable in files.values()])
    with new_directory(path) as directory:
        for name in files:
            target = directory / name
            target.parent.mkdir(parents=True, exist_ok=True)
            with Output(target).files(target.name) as [file]:
                file.writelines(byte_view(piece) for _, piece in stream.take())
        if weights:
            (directory / weights).parent.mkdir(exist_ok=True)
            file_format.write(checkpoint, Output(directory / weights), on_progress)
    # transformers would load such a folder, find none of its names, and keep its random weights.
    if CONFIG in files and origin in ("flax", "onnx"):
        warnings.warn(
            f"The weights in {path} have the names and layouts of {origin}, not those of transformers.",
            stacklevel=4,
        )
    return losses
