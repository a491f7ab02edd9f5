"""Leaving out what a push or an export cannot carry, which happens only if the caller says `partial`.

A source lists what it cannot read as a variant, and a format says what it cannot hold. Either is a loss, and
`leave_out` is the one place that decides between refusing the losses and going on without them.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from weightsvc._base.errors import FormatError
from weightsvc._base.names import (
    NEST,
    SERIALISED,
    TENSORFLOW_SCOPE,
    VERSION_FILES_SCOPE,
    abridge,
    join,
    relative_to,
)
from weightsvc._checkpoint.boxes import Box
from weightsvc._checkpoint.checkpoint import (
    Checkpoint,
    Variable,
    aliases_of,
    files_of,
    full_name_of,
    hidden_under,
    hidden_variables,
    label_of,
    reader_of,
    scope_of,
    whole_of,
    why_unreadable,
)
from weightsvc._checkpoint.dtypes import Array
from weightsvc._checkpoint.reader import Entry, Reader, Request
from weightsvc._checkpoint.vocabularies import vocabularies_within

# Variables that cannot be carried, each with the reason as a clause, such as "it is a sparse tensor".
Losses = Mapping[Variable, str]

_REASONS_SHOWN = 5


def unreadable_in(checkpoint: Checkpoint) -> dict[Variable, str]:
    """Return what no copy of the checkpoint can hold, each with the reason.

    That is the variants, listed or hidden, that have no serialised form. Of a scope it is also its tables
    and its vocabularies.
    """
    carried = _serialised_in(checkpoint)
    variables = [
        each for each in (*checkpoint.values(), *hidden_variables(checkpoint)) if each not in carried
    ]
    losses = {variable: why for variable in variables if (why := why_unreadable(variable))}
    return losses | beyond_scope(checkpoint)


def beyond_scope(checkpoint: Checkpoint) -> dict[Variable, str]:
    """Return the vocabularies and tables that a scope needs but only the whole holds, each with why."""
    if not scope_of(checkpoint):
        return {}
    vocabularies = dict.fromkeys(vocabularies_within(checkpoint), "a scope has no place for vocabularies")
    tables = dict.fromkeys(tables_of(checkpoint), "a scope has no place for tables and iterators")
    return vocabularies | tables


def tables_of(checkpoint: Checkpoint) -> list[Variable]:
    """Return the hidden state of a tf.Module's tables, iterators and the like. Slots are not among it."""
    scope = join(TENSORFLOW_SCOPE, scope_of(checkpoint))
    hidden = hidden_variables(whole_of(checkpoint))
    return [each for each in hidden if relative_to(each.name, scope) and "/.OPTIMIZER_SLOT/" not in each.name]


def _serialised_in(checkpoint: Checkpoint) -> set[Variable]:
    """Return the listed variants for which a hidden variable of serialised elements stands in."""
    hidden = [variable for variable in hidden_variables(checkpoint) if SERIALISED in aliases_of(variable)]
    keys = {relative_to(variable.key, TENSORFLOW_SCOPE) for variable in hidden}
    if not keys:
        return set()
    return {variable for variable in checkpoint.values() if variable.key in keys}


def lacking_files(checkpoint: Checkpoint) -> dict[Variable, str]:
    """Return the variants that stand for files of the model that its source lacks, each with why."""
    files = hidden_under(checkpoint, VERSION_FILES_SCOPE).values()
    return {file: why for file in files if (why := why_unreadable(file))}


def leave_out(checkpoint: Checkpoint, losses: Losses, doing: str, *, partial: bool) -> Checkpoint:
    """Return the checkpoint without the losses. Raise FormatError if there are any, unless `partial` is set.

    `doing` is the verb for the error, such as "save".
    """
    checkpoint = without(checkpoint, _serialised_in(checkpoint))
    if not losses:
        return checkpoint
    label, described = label_of(checkpoint), describe(losses)
    if all(variable in losses for variable in checkpoint.values()) and not files_of(checkpoint):
        raise FormatError(f"Cannot {doing} any variable of {label}: {described}. Nothing was written.")
    if not partial:
        raise FormatError(
            f"Cannot {doing} all of {label}: {described}. Nothing was written. To {doing} only the rest, "
            "pass partial=True, or --partial on the command line."
        )
    return without(checkpoint, losses)


def describe(losses: Losses) -> str:
    """Return a phrase that names the losses, grouped by their reasons."""
    names_by_reason: dict[str, list[str]] = defaultdict(list)
    phrases = []
    for variable, reason in losses.items():
        if variable.name == NEST:
            phrases.append(f"its plain values, such as an epoch ({reason})")
        else:
            names_by_reason[reason].append(variable.name)
    phrases += [f"{abridge(names)} ({reason})" for reason, names in names_by_reason.items()]
    if len(phrases) > _REASONS_SHOWN:
        phrases[_REASONS_SHOWN:] = ["and more"]
    return "; ".join(phrases)


def without(checkpoint: Checkpoint, variables: Iterable[Variable]) -> Checkpoint:
    """Return a view that lacks these variables, and is the same checkpoint or scope in all else."""
    names = {full_name_of(variable) for variable in variables}
    if not names:
        return checkpoint
    rest = Checkpoint(_FewerEntries(reader_of(checkpoint), names), checkpoint.ref)
    return rest.scope(scope_of(checkpoint))


class _FewerEntries(Reader):
    def __init__(self, whole: Reader, left_out: set[str]) -> None:
        entries = [entry for entry in whole.entries if entry.name not in left_out]
        super().__init__(whole.label, entries, whole.metadata, whole.origin)
        self.sources = whole.sources
        self._whole = whole

    def read(self, requests: Sequence[Request]) -> list[Array]:
        return self._whole.read(requests)

    def chunks_of(self, entry: Entry) -> Iterable[tuple[Box, bytes]] | None:
        return self._whole.chunks_of(entry)
