"""Writing a Checkpoint to a path: as the format that its suffix names, or as a model's folder.

A hidden variable that decides what the model computes must not be lost. A format either has a place for it,
or it is written as an ordinary variable, or the export is refused unless it is partial.
"""

import contextlib
import dataclasses
import functools
import os
import re
import warnings
from collections.abc import Collection, Iterable, Iterator
from typing import TYPE_CHECKING

from weightsvc._base.errors import FormatError, WeightsvcError
from weightsvc._base.names import GGUF_SCOPE, NEST, SCALES_SCOPE
from weightsvc._checkpoint.attachments import check_paths, folded
from weightsvc._checkpoint.checkpoint import (
    Checkpoint,
    Variable,
    assets_of,
    attributes_of,
    files_of,
    hidden_under,
    hidden_variables,
    label_of,
    origin_of,
    sources_of,
    standalone_entry,
    whole_of,
)
from weightsvc._checkpoint.dtypes import byte_view
from weightsvc._checkpoint.memory import with_entries
from weightsvc._checkpoint.nests import has_plain_values, nest_of
from weightsvc._checkpoint.partial import Losses, lacking_files, leave_out, tables_of, unreadable_in, without
from weightsvc._checkpoint.selection import select_all
from weightsvc._checkpoint.streaming import Progress, Stream
from weightsvc._formats import pytorch
from weightsvc._formats.folder_layout import layout_of
from weightsvc._formats.format import Format
from weightsvc._formats.locate import locate
from weightsvc._formats.pytorch.state_dicts import came_from_pytorch
from weightsvc._formats.table import FORMATS, what_is_written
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
    file_format = _format_for(checkpoint, path)
    # One file has no place for the model's other files, so it does not matter if some of those lack.
    checkpoint = without(checkpoint, lacking_files(checkpoint))
    fitted, losses = fit(checkpoint, file_format, partial=partial)
    file_format.write(fitted, Output(path, functools.partial(_check_is_no_source, checkpoint)), on_progress)
    return losses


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
) -> Losses:
    files = files_of(checkpoint)
    check_paths(files)
    layout = layout_of(checkpoint)
    needed = {folded(name) for name in (layout.path or "", *layout.further_files)}
    if taken := needed.intersection(map(folded, files)):
        raise FormatError(
            f"Cannot write {label_of(checkpoint)} as a folder: the model itself needs the path of its file "
            f"{min(taken)!r}. Nothing was written. Save it again with another path in `files`."
        )
    losses: Losses = {}
    if layout.path:
        in_files = assets_of(layout.weights).values()
        checkpoint, losses = fit(layout.weights, layout.format, partial=partial, elsewhere=in_files)

    stream = Stream([(variable, select_all(variable.shape)) for variable in files.values()])
    with new_directory(path) as directory:
        for name in files:
            _write_file(directory, name, (byte_view(piece) for _, piece in stream.take()))
        for name, content in layout.further_files.items():
            _write_file(directory, name, [content])
        if layout.path:
            layout.format.write(checkpoint, _output_in(directory, layout.path), on_progress)
        if layout.path and layout.variant_path:
            link_or_copy(directory / layout.path, directory / layout.variant_path)
    return losses


def _write_file(directory: "Path", name: str, pieces: Iterable[bytes | memoryview]) -> None:
    output = _output_in(directory, name)
    with output.files(output.name) as [file]:
        file.writelines(pieces)


def _output_in(directory: "Path", name: str) -> Output:
    (directory / name).parent.mkdir(parents=True, exist_ok=True)
    return Output(directory / name)


# What a format can hold.


def fit(
    checkpoint: Checkpoint, file_format: Format, *, partial: bool, elsewhere: Collection[Variable] = ()
) -> tuple[Checkpoint, Losses]:
    """Return what the format can write of a checkpoint, and the rest, which is refused unless `partial`.

    `elsewhere` are the hidden variables that the caller writes itself.
    """
    written = {variable.name for variable in (*file_format.hidden_to_write(checkpoint), *elsewhere)}
    checkpoint = _with_scales_and_tokens_listed(checkpoint)
    unwritten = {
        variable: why for variable, why in _needed_hidden(checkpoint) if variable.name not in written
    }
    losses = {**file_format.cannot_hold(checkpoint), **unwritten, **unreadable_in(checkpoint)}
    return leave_out(checkpoint, losses, "export", partial=partial), losses


def _needed_hidden(checkpoint: Checkpoint) -> Iterator[tuple[Variable, str]]:
    """Yield the hidden variables that decide what the model computes, each with why a file would lack it.

    The plain values of a training checkpoint are among them. A config, Keras's optimizer and a probe are not.
    """
    for variable in assets_of(checkpoint).values():
        yield variable, "only .keras and a folder hold a model's vocabularies"
    for variable in attributes_of(checkpoint).values():
        yield variable, "only HDF5 holds attributes"
    for variable in tables_of(checkpoint):
        yield (
            variable,
            "only .ckpt holds tables and iterators, if a tf.Module was saved with its object graph",
        )
    if has_plain_values(nest_of(checkpoint)):
        yield whole_of(checkpoint)[NEST], "only .pt holds those; for the weights alone, choose their scope"
    for variable, name in _names_to_list(checkpoint).items():
        yield variable, f"it would be written as {name!r}, which is taken"


def _with_scales_and_tokens_listed(checkpoint: Checkpoint) -> Checkpoint:
    """Return the checkpoint with the variables of `_names_to_list` listed, wherever their names are free."""
    names = {
        variable: name for variable, name in _names_to_list(checkpoint).items() if name not in checkpoint
    }
    if not names:
        return checkpoint
    values = {}
    for variable in (*checkpoint.values(), *hidden_variables(checkpoint)):
        entry = standalone_entry(variable)
        if variable in names:
            entry = dataclasses.replace(entry, name=names[variable], key=names[variable], hidden=False)
        values[entry] = variable
    return with_entries(checkpoint, values, origin_of(checkpoint))


def _names_to_list(checkpoint: Checkpoint) -> dict[Variable, str]:
    """Return the hidden variables that a file gets as ordinary ones, each with its name there.

    The scales of NAME become NAME_scale and so on, as in the files of transformers. A GGUF file's tokenizer
    keeps its keys.
    """
    names = {}
    for name, variable in hidden_under(checkpoint, SCALES_SCOPE).items():
        quantised, _, leaf = name.removeprefix(f"{SCALES_SCOPE}/").rpartition("/")
        names[variable] = f"{quantised}_{leaf}"
    for name, variable in hidden_under(checkpoint, GGUF_SCOPE).items():
        key = name.removeprefix(f"{GGUF_SCOPE}/")
        if key.startswith("tokenizer."):
            names[variable] = key
    return names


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
