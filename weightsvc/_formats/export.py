"""Writing a Checkpoint to a path: as the format that its suffix names, or as a model's folder."""

import contextlib
import functools
import os
import re
import warnings
from typing import TYPE_CHECKING, NamedTuple

from weightsvc._base.errors import FormatError, WeightsvcError
from weightsvc._checkpoint.checkpoint import (
    Checkpoint,
    sources_of,
)
from weightsvc._checkpoint.partial import Losses, lacking_files, without
from weightsvc._checkpoint.streaming import Progress
from weightsvc._formats import pytorch
from weightsvc._formats.fitting import fit
from weightsvc._formats.folder_listing import plan_folder
from weightsvc._formats.format import Format
from weightsvc._formats.locate import locate
from weightsvc._formats.pytorch.state_dicts import came_from_pytorch
from weightsvc._formats.table import FORMATS, what_is_written
from weightsvc._formats.virtual_files import VirtualFile, write_files
from weightsvc._io.files import File
from weightsvc._io.local import (
    Output,
    expand_user,
    folder_and_name,
    link_or_copy,
    new_directory,
    noting_files,
)

if TYPE_CHECKING:
    from pathlib import Path

# TensorFlow's names may go on with a step, as in model.ckpt-1000.
_STEP_AFTER_SUFFIX = re.compile(r"(?<=\.ckpt)-\d+\Z")


class Exported(NamedTuple):
    # The variables that were written, and for a folder its files.
    written: Checkpoint
    # What could not be carried, which is nothing unless `partial` is set.
    losses: Losses
    # Whether a folder has left out the rest of a training state.
    is_only_model: bool = False


def export(
    checkpoint: Checkpoint,
    to: str | os.PathLike[str],
    on_progress: Progress | None = None,
    *,
    partial: bool = False,
) -> Exported:
    """Write the checkpoint to a file, or with its files to a folder if `to` ends in a slash."""
    if not isinstance(to, str | os.PathLike) or "\0" in os.fspath(to):
        raise FormatError(f"Cannot export to {to!r:.80}: expected a path.")
    path = expand_user(to)
    if os.fspath(to).endswith("/"):
        return _write_folder(checkpoint, path, on_progress, partial)
    file_format = _format_for(checkpoint, path)
    # One file has no place for the model's other files, so it does not matter if some of those lack.
    checkpoint = without(checkpoint, lacking_files(checkpoint))
    fitted, losses = fit(checkpoint, file_format, partial=partial)
    file_format.write(fitted, Output(path, functools.partial(_check_is_no_source, checkpoint)), on_progress)
    return Exported(fitted, losses)


def _format_for(checkpoint: Checkpoint, path: "Path") -> Format:
    # Lightning's files have the same suffix as TensorFlow's prefixes.
    if path.name.lower().endswith(".ckpt") and came_from_pytorch(checkpoint):
        return pytorch.FORMAT
    name = _STEP_AFTER_SUFFIX.sub("", path.name.lower())
    if name.endswith(".ckpt") and path.is_file():
        raise FormatError(
            f"Cannot write a TensorFlow checkpoint with the prefix {path}: a file has that name, and would "
            "be read in its place. Nothing was written. Choose another path, or .pt for PyTorch's format."
        )
    for row in FORMATS:
        if name.endswith(row.written):
            return row.load()
    raise FormatError(
        f"The suffix of {path} names no format. Use {what_is_written()}, or end a folder's name with /."
    )


def _write_folder(
    checkpoint: Checkpoint, path: "Path", on_progress: Progress | None, partial: bool
) -> Exported:
    plan = plan_folder(checkpoint, partial=partial)
    first_paths: dict[VirtualFile, str] = {}
    for name, file in plan.files.items():
        first_paths.setdefault(file, name)
    with new_directory(path) as directory:
        outputs = {_output_in(directory, name): file for file, name in first_paths.items()}
        write_files(outputs, None if plan.path_to_write else on_progress)
        for name, file in plan.files.items():
            if name != first_paths[file]:
                link_or_copy(directory / first_paths[file], directory / name)
        if plan.path_to_write:
            output = _output_in(directory, plan.path_to_write)
            plan.layout.format.write(plan.layout.weights, output, on_progress)
    return Exported(plan.layout.weights, plan.losses, plan.layout.is_only_model)


def _output_in(directory: "Path", name: str) -> Output:
    (directory / name).parent.mkdir(parents=True, exist_ok=True)
    return Output(directory / name)


# Keeping the source.


def _check_is_no_source(checkpoint: Checkpoint, path: "Path") -> None:
    """Raise FormatError if the existing file at `path` is one that the checkpoint is read from."""
    for source in sources_of(checkpoint):
        if any(file.exists() and path.samefile(file) for file in _local_files_of(source)):
            raise FormatError(
                f"Cannot write {path}: it is a file of the source, {source}, which would be lost. "
                "Nothing was written. Choose another path."
            )


def _local_files_of(source: str) -> list["Path"]:
    """Return the files of this machine that a source consists of. A version and a URL have none.

    Only a format knows its shards and data files, so the source is opened again to see which it asks for.
    """
    path = expand_user(source)
    files: list[Path] = []
    # What is wrong with the source has been said at its first opening, or will be at the first read.
    with contextlib.suppress(WeightsvcError), warnings.catch_warnings(action="ignore"):
        located = locate(*folder_and_name(path)) if path.is_absolute() else None
        if located is None:
            return []
        with noting_files() as files:
            if isinstance(located.place, File):
                files.append(expand_user(str(located.place)))
            located._replace(directory=None).reader().close()
    return files
