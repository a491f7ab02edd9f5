"""Turning what a user holds in memory into a Checkpoint, to save it or to use it as a source.

That is either a model, whose framework names its variables, or a nest of mappings and lists, in which the
name of an array is its path of keys and positions. A model that is sharded over several processes is saved
by all of them together, which the last part of this module does.
"""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from weightsvc import _sources
from weightsvc._base.errors import FormatError, LimitError, MismatchError, UnavailableError, WeightsvcError
from weightsvc._base.limits import MAX_RANK, MAX_SCOPE_DEPTH
from weightsvc._base.names import check_name, check_unreserved
from weightsvc._checkpoint.boxes import Box, tiling_fault
from weightsvc._checkpoint.checkpoint import (
    Checkpoint,
    Variable,
    hidden_variables,
    label_of,
    origin_of,
    read_selections,
    sources_of,
    standalone_entry,
    with_sources,
)
from weightsvc._checkpoint.dtypes import DTYPES
from weightsvc._checkpoint.memory import Values, as_numbers, checkpoint_from_entries, entries_for
from weightsvc._checkpoint.reader import Entry, check_count
from weightsvc._checkpoint.selection import select_box
from weightsvc._frameworks.table import framework_of, kinds_of_model
from weightsvc._restore.framework import Extras, Framework, NoValuesError, ProcessGroup
from weightsvc._restore.model import LiveVariable, sources_behind

_Result = TypeVar("_Result")


def open_source(source: _sources.Source) -> Checkpoint:
    """Open anything that the manual calls a source. A mapping is read exactly as `save` would store it."""
    if isinstance(source, Mapping) and not isinstance(source, Checkpoint):
        return capture(source)
    return _sources.open(source)


def save_through(publish: Callable[[Checkpoint], int], what: object) -> int:
    """Capture `what` and give it to `publish`, which stores it. Return the new version's number."""
    group = _process_group_of(what)
    if group is None:
        return publish(capture(what))
    return _save_together(group, what, publish)


def capture(what: object, *, may_lack_shards: bool = False) -> Checkpoint:
    """Return a model or a nest as a Checkpoint, under the names that `restore` looks for.

    With `may_lack_shards`, a variable's parts need not cover it, since other processes have the rest.
    """
    if isinstance(what, Checkpoint):
        return what
    if _is_nest(what):
        return _capture_nest(what, may_lack_shards)
    if framework := framework_of(what):
        return snapshot(framework, what, may_lack_shards=may_lack_shards)
    raise FormatError(
        f"Cannot save an object of type {type(what).__name__}: `save` takes {kinds_of_model()}, "
        "a mapping of names to arrays, or a Checkpoint, such as weightsvc.open(path)."
    )


def snapshot(framework: Framework, what: Any, *, may_lack_shards: bool = False) -> Checkpoint:
    """Return the present values of a model's variables, with all else that its framework saves."""
    model = framework.walk(what)
    extras = framework.extras(what, model)
    listed = dict(_read_variable(framework, each, extras, may_lack_shards) for each in model.variables)
    checkpoint = checkpoint_from_entries(model.label, {**listed, **extras.hidden}, extras.origin)
    bearers = [*map(framework.source_bearer, model.variables), *framework.layers_in(what, model)]
    return with_sources(checkpoint, sources_behind(bearers))


def _read_variable(
    framework: Framework, variable: LiveVariable, extras: Extras, may_lack_shards: bool
) -> tuple[Entry, Values]:
    """Return the entry of a live variable, and an array for each of its shards."""
    name = check_unreserved(check_name(variable.name))
    parts = tuple(sorted(variable.shards))
    if variable.dtype not in DTYPES:
        raise FormatError(f"Cannot save {name!r}: the dtype {variable.dtype} is not supported.")
    if not may_lack_shards and (fault := tiling_fault(variable.shape, parts)):
        raise MismatchError(
            f"Cannot save {name!r} from only some of its shards: {fault}. Let each process write its own "
            "shards into a draft."
        )
    key, aliases = extras.keys.get(variable, name), extras.aliases.get(variable, ())
    entry = Entry(name, key, variable.dtype, variable.shape, parts, aliases)
    try:
        return entry, [framework.read(variable.shards[part]) for part in parts]
    except NoValuesError as error:
        raise MismatchError(f"Cannot save {name!r}: {error}.") from None


def _is_nest(what: object) -> bool:
    """Tell whether the arrays in an object are named by their keys and positions, and not by a framework."""
    if not _is_subtree(what):
        return False
    framework = framework_of(what)
    return framework is None or not framework.names_contents(what)


def _capture_nest(nest: Any, may_lack_shards: bool) -> Checkpoint:
    """Return the leaves of a nest as a Checkpoint. Arrays and any framework's variables may be mixed."""
    check_count(len(nest))
    values: dict[Entry, Values] = {}
    names: set[str] = set()
    bearers: list[object] = []
    for name, leaf in _leaves_of(nest):
        if name in names:
            raise FormatError(f"Cannot save {name!r}: two paths of keys give that name.")
        names.add(name)
        framework = _framework_of_leaf(leaf) if _is_array(leaf) else None
        if framework is None:
            values |= entries_for({name: leaf})
            continue
        variables = framework.walk({name: leaf}).variables
        if len(variables) > 1:
            raise FormatError(f"Cannot save {name!r}: it is no array, but holds {len(variables)}.")
        for variable in variables:
            as_given = dataclasses.replace(variable, names=[name])
            values.update([_read_variable(framework, as_given, Extras(), may_lack_shards)])
            if not framework.is_in_place:
                bearers.append(framework.source_bearer(variable))
    if not names and (nest or not isinstance(nest, Mapping)):
        raise FormatError(f"There are no arrays in the {type(nest).__name__} given.")
    checkpoint = checkpoint_from_entries("the values given", values)
    return with_sources(checkpoint, [*sources_of(checkpoint), *sources_behind(bearers)])


def _leaves_of(nest: Any, scope: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Yield each leaf of a nest with its name. As in JAX, None holds nothing."""
    if len(scope) > MAX_SCOPE_DEPTH:
        raise LimitError(f"The mapping nests its values beyond the limit of {MAX_SCOPE_DEPTH} levels.")
    items: Iterable[tuple[Any, Any]]
    if isinstance(nest, Mapping):
        items = nest.items()
    else:
        items = zip(getattr(nest, "_fields", range(len(nest))), nest, strict=True)
    for key, value in items:
        path = (*scope, str(key) if isinstance(key, int) else check_name(key))
        if _is_subtree(value):
            yield from _leaves_of(value, path)
        elif value is not None:
            yield "/".join(path), value


def _is_subtree(value: object, depth: int = 0) -> bool:
    """Tell whether a value is a mapping, or a list or tuple of arrays.

    A list of numbers is one array, unless no dtype holds all of them.
    """
    if isinstance(value, Mapping):
        return True
    if not isinstance(value, list | tuple):
        return False
    if not value:
        # An empty list is an array of no numbers. An empty tuple, such as optax's EmptyState, holds nothing.
        return isinstance(value, tuple) and depth == 0
    if depth > MAX_RANK:
        return True
    if any(_is_array(item) or _is_subtree(item, depth + 1) for item in value):
        return True
    return depth == 0 and _would_round_an_integer(value)


def _would_round_an_integer(values: Sequence[Any]) -> bool:
    """Tell whether lists of numbers become an array of floats that cannot hold one of their integers."""
    array = as_numbers(values)
    if array is None or array.dtype.kind not in "fc":
        return False
    # Only integers from this size on can be rounded, so most lists need no look at each number.
    if not (np.abs(array.real.astype(np.float64)) >= 2**53).any():
        return False
    pairs = zip(np.asarray(values, object).flat, array.real.flat, strict=True)
    return any(isinstance(given, int | np.integer) and int(given) != int(held) for given, held in pairs)


def _is_array(value: object) -> bool:
    """Tell whether a value is any library's array, tensor or variable. NumPy's scalars count as numbers."""
    return hasattr(value, "dtype") and hasattr(value, "shape") and not isinstance(value, np.generic)


def _framework_of_leaf(leaf: object) -> Framework | None:
    return None if isinstance(leaf, np.ndarray | Variable) else framework_of(leaf)


def _process_group_of(what: object) -> ProcessGroup | None:
    """Return the processes that each hold some shards of `what`, or None if this one has all of it."""
    if isinstance(what, Checkpoint):
        return None
    parts = [what]
    if _is_nest(what):
        parts = [leaf for _, leaf in _leaves_of(what)]
    for part in parts:
        framework = _framework_of_leaf(part)
        if framework and (group := framework.process_group(part)):
            return group
    return None


def _save_together(group: ProcessGroup, what: object, publish: Callable[[Checkpoint], int]) -> int:
    """Gather the shards of all processes on rank 0, and publish them there. Every rank gets the number."""
    own = _fail_together(group, lambda: capture(what, may_lack_shards=True))
    listings = group.all_gather([standalone_entry(variable) for variable in own.values()])
    entries, senders = _join_listings(listings)
    gathered: dict[Entry, Values] = {}
    for name, entry in entries.items():
        boxes = [box for box in entry.parts if senders[name][box] == group.rank]
        arrays = read_selections([(own[name], select_box(box)) for box in boxes])
        if by_rank := group.gather(dict(zip(boxes, arrays, strict=True))):
            gathered[entry] = [by_rank[senders[name][box]][box] for box in entry.parts]

    def publish_on_rank_0() -> int | None:
        if group.rank != 0:
            return None
        hidden = {standalone_entry(variable): variable for variable in hidden_variables(own)}
        whole = checkpoint_from_entries(label_of(own), {**gathered, **hidden}, origin_of(own))
        return publish(with_sources(whole, sources_of(own)))

    return int(group.all_gather(_fail_together(group, publish_on_rank_0))[0])


def _fail_together(group: ProcessGroup, work: Callable[[], _Result]) -> _Result:
    """Do `work` on every rank. If it raises on one, raise on all, or the others would wait for that one."""
    try:
        result = work()
    except Exception as error:
        kind = type(error) if isinstance(error, WeightsvcError) else UnavailableError
        group.all_gather((kind, str(error)))
        raise
    for rank, failure in enumerate(group.all_gather(None)):
        if failure:
            kind, message = failure
            raise kind(f"Rank {rank} could not save: {message}")
    return result


def _join_listings(listings: Sequence[list[Entry]]) -> tuple[dict[str, Entry], dict[str, dict[Box, int]]]:
    """Return the whole variables that the ranks' entries add up to, and the first rank that has each part."""
    entries: dict[str, Entry] = {}
    senders: dict[str, dict[Box, int]] = {}
    for rank, listing in enumerate(listings):
        for entry in listing:
            first = entries.setdefault(entry.name, entry)
            if (first.shape, first.dtype) != (entry.shape, entry.dtype):
                raise MismatchError(
                    f"Cannot save {entry.name!r}: it is {entry.dtype} {entry.shape} on rank {rank}, but "
                    f"{first.dtype} {first.shape} on an earlier one."
                )
            for box in entry.parts:
                # An empty shard is no part, unless the whole variable is empty.
                if 0 not in box.shape or box.shape == entry.shape:
                    senders.setdefault(entry.name, {}).setdefault(box, rank)
    for name, entry in entries.items():
        entries[name] = dataclasses.replace(entry, parts=tuple(sorted(senders.get(name, ()))))
        if fault := tiling_fault(entry.shape, entries[name].parts):
            raise MismatchError(f"Cannot save {name!r} from the shards of all ranks: {fault}.")
    return entries, senders
