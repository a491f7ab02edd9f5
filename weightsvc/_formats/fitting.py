"""Fitting a checkpoint to what a format can hold.

A hidden variable that decides what the model computes must not be lost. A format either has a place for it,
or it is written as an ordinary variable, or the export is refused unless it is partial.
"""

import dataclasses
from collections.abc import Collection, Iterator

from weightsvc._base.names import GGUF_SCOPE, NEST, SCALES_SCOPE
from weightsvc._checkpoint.checkpoint import (
    Checkpoint,
    Variable,
    assets_of,
    attributes_of,
    hidden_under,
    hidden_variables,
    origin_of,
    standalone_entry,
    whole_of,
)
from weightsvc._checkpoint.memory import with_entries
from weightsvc._checkpoint.nests import has_plain_values, nest_of
from weightsvc._checkpoint.partial import Losses, leave_out, tables_of, unreadable_in
from weightsvc._formats.format import Format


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
