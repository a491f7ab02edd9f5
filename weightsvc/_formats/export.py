"""Writing a Checkpoint to a path: as the format that its suffix names, or as a model's folder."""

import os
import re
import warnings
from typing import TYPE_CHECKING

from weightsvc._base.errors import FormatError
from weightsvc._base.names import abridge
from weightsvc._checkpoint.attachments import check_paths
from weightsvc._checkpoint.checkpoint import Checkpoint, assets_of, dtype_of, files_of, origin_of
from weightsvc._checkpoint.dtypes import VARIANT, byte_view
from weightsvc._checkpoint.selection import select_all
from weightsvc._checkpoint.streaming import Progress, Stream
from weightsvc._formats.model_folders import CONFIG, path_for_weights
from weightsvc._formats.table import FORMATS, what_is_written
from weightsvc._io.local import Output, expand_user, new_directory

if TYPE_CHECKING:
    from pathlib import Path

# TensorFlow's names may go on with a step, as in model.ckpt-1000.
_STEP_AFTER_SUFFIX = re.compile(r"(?<=\.ckpt)-\d+\Z")


def export(checkpoint: Checkpoint, to: str | os.PathLike[str], on_progress: Progress | None = None) -> None:
    """Write the checkpoint to a file, or with its files to a folder if `to` ends in a slash."""
    if not isinstance(to, str | os.PathLike) or "\0" in os.fspath(to):
        raise FormatError(f"Cannot export to {to!r:.80}: expected a path.")
    path = expand_user(to)
    for name, variable in checkpoint.items():
        if dtype_of(variable) == VARIANT:
            raise FormatError(
                f"Cannot export {name!r}: a variant tensor has no array form. Export a scope without it, "
                "or push the checkpoint, which leaves it out, and export that version."
            )
    if os.fspath(to).endswith("/"):
        _write_folder(checkpoint, path, on_progress)
        holds_vocabularies = False
    else:
        _write_weights(checkpoint, path, on_progress)
        holds_vocabularies = path.name.lower().endswith(".keras")
    if not holds_vocabularies and (assets := assets_of(checkpoint)):
        warnings.warn(
            f"{path} lacks the model's vocabularies, which only .keras holds: {abridge(list(assets))}.",
            stacklevel=3,
        )


def _write_weights(checkpoint: Checkpoint, path: "Path", on_progress: Progress | None) -> None:
    name = _STEP_AFTER_SUFFIX.sub("", path.name.lower())
    for row in FORMATS:
        if name.endswith(row.written):
            row.load().write(checkpoint, Output(path), on_progress)
            return
    raise FormatError(
        f"The suffix of {path} names no format. Use {what_is_written()}, or end a folder's name with /."
    )


def _write_folder(checkpoint: Checkpoint, path: "Path", on_progress: Progress | None) -> None:
    files, origin = files_of(checkpoint), origin_of(checkpoint)
    check_paths(files)
    stream = Stream([(variable, select_all(variable.shape)) for variable in files.values()])
    with new_directory(path) as directory:
        for name in files:
            target = directory / name
            target.parent.mkdir(parents=True, exist_ok=True)
            with Output(target).files(target.name) as [file]:
                file.writelines(byte_view(piece) for _, piece in stream.take())
        if weights := path_for_weights(origin, files):
            (directory / weights).parent.mkdir(exist_ok=True)
            _write_weights(checkpoint, directory / weights, on_progress)
    # transformers would load such a folder, find none of its names, and keep its random weights.
    if CONFIG in files and origin in ("flax", "onnx"):
        warnings.warn(
            f"The weights in {path} have the names and layouts of {origin}, not those of transformers.",
            stacklevel=4,
        )
