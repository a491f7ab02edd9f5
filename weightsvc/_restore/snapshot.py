"""A model's variables at one moment, as a Checkpoint to save."""

from typing import Any

from weightsvc._base.errors import FormatError, MismatchError
from weightsvc._base.names import check_name, check_unreserved
from weightsvc._checkpoint.boxes import tiling_fault
from weightsvc._checkpoint.checkpoint import Checkpoint, with_sources
from weightsvc._checkpoint.dtypes import DTYPES
from weightsvc._checkpoint.memory import Values, checkpoint_from_entries
from weightsvc._checkpoint.reader import Entry
from weightsvc._restore.framework import Extras, Framework, NoValuesError
from weightsvc._restore.lineage import sources_behind
from weightsvc._restore.model import LiveVariable


def snapshot(framework: Framework, what: Any, *, is_share: bool = False) -> Checkpoint:
    """Capture the values of a model under the names that `restore` looks for.

    A share is what one member of a team has, so its variables may lack parts.
    """
    model = framework.walk(what)
    extras = framework.extras(what, model)
    listed = dict(captured(framework, variable, extras, is_share) for variable in model.variables)
    holders = [*map(framework.holder_of, model.variables), *framework.makers_in(what, model)]
    checkpoint = checkpoint_from_entries(model.label, {**listed, **extras.hidden}, extras.origin)
    return with_sources(checkpoint, sources_behind(holders))


def captured(
    framework: Framework, variable: LiveVariable, extras: Extras, is_share: bool
) -> tuple[Entry, Values]:
    name, parts = check_unreserved(check_name(variable.name)), tuple(sorted(variable.shards))
    if variable.dtype not in DTYPES:
        raise FormatError(f"Cannot save {name!r}: the dtype {variable.dtype} is not supported.")
    if not is_share and (fault := tiling_fault(variable.shape, parts)):
        raise MismatchError(
            f"Cannot save {name!r} from only some of its shards: {fault}. Workers share a draft."
        )
    key, aliases = extras.keys.get(variable, name), extras.aliases.get(variable, ())
    entry = Entry(name, key, variable.dtype, variable.shape, parts, aliases)
    try:
        return entry, [framework.read(variable.shards[part]) for part in parts]
    except NoValuesError as error:
        raise MismatchError(f"Cannot save {name!r}: {error}.") from None
