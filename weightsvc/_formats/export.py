"""Choosing a writer by a path's suffix."""

import os
import re
import warnings
from collections.abc import Container
from typing import TYPE_CHECKING

from weightsvc._base.errors import FormatError
from weightsvc._base.names import abridge
from weightsvc._checkpoint.attachments import check_paths
from weightsvc._checkpoint.checkpoint import (
    Checkpoint,
    assets_of,
    dtype_of,
    files_of,
    origin_of,
)
from weightsvc._checkpoint.dtypes import VARIANT, byte_view
from weightsvc._checkpoint.selection import select_all
from weightsvc._checkpoint.streaming import Progress, Stream
from weightsvc._formats.table import FORMATS, what_is_written
from weightsvc._io.local import Output, expand_user, new_directory

if TYPE_CHECKING:
    from pathlib import Path


def export(checkpoint: Checkpoint, to: str | os.PathLike[str], on_progress: Progress | None = None) -> None:
    if not isinstance(to, str | os.PathLike) or "\0" in os.fspath(to):
        raise FormatError(f"Cannot export to {to!r:.80}: expected a path.")
    path = expand_user(to)
    for name, variable in checkpoint.items():
        if dtype_of(variable) == VARIANT:
            raise FormatError(
                f"Cannot export {name!r}: a variant tensor has no array form. Export a scope without it, "
                "or push the checkpoint, which leaves it out, and export that version."
            )
    is_folder = os.fspath(to).endswith("/")
    if is_folder:
        _write_folder(checkpoint, path, on_progress)
    else:
        _write_weights(checkpoint, path, on_progress)
    if (is_folder or not path.name.lower().endswith(".keras")) and (assets := assets_of(checkpoint)):
        warnings.warn(
            f"{path} lacks the model's vocabularies, which only .keras holds: {abridge(list(assets))}.",
            stacklevel=3,
        )


def _write_weights(checkpoint: Checkpoint, path: "Path", on_progress: Progress | None) -> None:
    # TensorFlow's names may go on with a step.
    name = re.sub(r"(?<=\.ckpt)-\d+\Z", "", path.name.lower())
    row = next((row for row in FORMATS if name.endswith(row.written)), None)
    if row is None:
        raise FormatError(
            f"The suffix of {path} names no format. Use {what_is_written()}, or end a folder's name with /."
        )
    row.load().write(checkpoint, Output(path), on_progress)


def _write_folder(checkpoint: Checkpoint, path: "Path", on_progress: Progress | None) -> None:
    files = files_of(checkpoint)
    check_paths(files)
    stream = Stream([(variable, select_all(variable.shape)) for variable in files.values()])
    with new_directory(path) as directory:
        for name in files:
            (target := directory / name).parent.mkdir(parents=True, exist_ok=True)
            with Output(target).files(target.name) as [file]:
                file.writelines(byte_view(piece) for _, piece in stream.take())
        if weights := _weights_in_folder(origin_of(checkpoint), files):
            (directory / weights).parent.mkdir(exist_ok=True)
            _write_weights(checkpoint, directory / weights, on_progress)
    # transformers would load that folder, with random weights.
    if "config.json" in files and (origin := origin_of(checkpoint)) in ("flax", "onnx"):
        warnings.warn(
            f"The weights in {path} have the names and layouts of {origin}, not those of transformers.",
            stacklevel=4,
        )


def _weights_in_folder(origin: str | None, files: Container[str]) -> str | None:
    """Return where the loader of such a folder looks for them."""
    if "saved_model.pb" in files or "saved_model.pbtxt" in files:
        # Those of a frozen graph are in the graph.
        return None if origin == "graphdef" else "variables/variables.index"
    if "config.json" in files:
        return "tf_model.h5" if origin == "keras2-h5" else "model.safetensors"
    return "adapter_model.safetensors" if "adapter_config.json" in files else "model.safetensors"
