"""From whatever `save` is given to a Checkpoint."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from weightsvc._base.errors import FormatError, LimitError
from weightsvc._base.limits import MAX_SCOPE_DEPTH
from weightsvc._base.names import check_name
from weightsvc._checkpoint.checkpoint import Checkpoint, Variable, sources_of, with_sources
from weightsvc._checkpoint.memory import Values, checkpoint_from_entries, entries_for
from weightsvc._checkpoint.reader import Entry, check_count
from weightsvc._frameworks.table import framework_of, kinds_of_model
from weightsvc._frameworks.teams import save_as_team
from weightsvc._restore.framework import Extras, Framework
from weightsvc._restore.lineage import sources_behind
from weightsvc._restore.snapshot import captured, snapshot


def save_through(publish: Callable[[Checkpoint], int], what: object) -> int:
    """Return what `publish` does. If the model lies in several processes, only the first calls it."""
    if not isinstance(what, Checkpoint):
        for held in (value for _, value in _flattened(what)) if isinstance(what, Mapping) else [what]:
            if (framework := _framework_of_value(held)) and (team := framework.team_for(held)):
                return save_as_team(team, lambda: capture(what, is_share=True), publish)
    return publish(capture(what))


def capture(what: object, *, is_share: bool = False) -> Checkpoint:
    if isinstance(what, Checkpoint):
        return what
    framework = framework_of(what)
    is_pytree = framework is not None and not framework.is_in_place
    if isinstance(what, Mapping) and not (is_pytree and any(map(_is_branch, what.values()))):
        check_count(len(what))
        return _of_mapping(what, is_share)
    if framework:
        return snapshot(framework, what, is_share=is_share)
    raise FormatError(
        f"Cannot save an object of type {type(what).__name__}: `save` takes {kinds_of_model()}, "
        "a mapping of names to arrays, or a Checkpoint, such as weightsvc.open(path)."
    )


def _of_mapping(values: Mapping[Any, Any], is_share: bool) -> Checkpoint:
    """Arrays and live variables may be mixed."""
    sources: dict[Entry, Values] = {}
    names: set[str] = set()
    holders: list[object] = []
    for name, value in _flattened(values):
        if name in names:
            raise FormatError(f"Cannot save {name!r}: two paths of keys give that name.")
        names.add(name)
        framework = _framework_of_value(value)
        if framework and _is_tensor(value):
            if len(variables := framework.walk({name: value}).variables) > 1:
                raise FormatError(f"Cannot save {name!r}: it is no array, but holds {len(variables)}.")
            for live in variables:
                as_given = dataclasses.replace(live, names=[name])
                sources.update([captured(framework, as_given, Extras(), is_share)])
                holders += [] if framework.is_in_place else [framework.holder_of(live)]
        else:
            sources |= entries_for({name: value})
    checkpoint = checkpoint_from_entries("the values given", sources)
    return with_sources(checkpoint, [*sources_of(checkpoint), *sources_behind(holders)])


def _is_tensor(value: object) -> bool:
    """Layers have a dtype too."""
    return hasattr(value, "dtype") and hasattr(value, "shape")


def _is_branch(value: object) -> bool:
    """Whether a value of a mapping is no array. A list of numbers is one."""
    if isinstance(value, Mapping | None):
        return True
    if isinstance(value, list | tuple) and any(isinstance(item, Mapping) for item in value):
        return True
    framework = None if _is_tensor(value) else _framework_of_value(value)
    return framework is not None and not framework.is_in_place


def _framework_of_value(value: object) -> Framework | None:
    return None if isinstance(value, np.ndarray | Variable) else framework_of(value)


def _flattened(values: Mapping[Any, Any], scope: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    if len(scope) > MAX_SCOPE_DEPTH:
        raise LimitError(f"The mapping nests its values beyond the limit of {MAX_SCOPE_DEPTH} levels.")
    # In a tree, unlike a flat mapping, a list of arrays is a branch, positions are keys, and None is nothing.
    is_tree = bool(scope) or any(isinstance(value, Mapping) for value in values.values())
    for key, value in values.items():
        path = (*scope, str(key) if scope and isinstance(key, int) else check_name(key))
        if isinstance(value, list | tuple) and any(
            isinstance(item, Mapping) or (is_tree and hasattr(item, "dtype")) for item in value
        ):
            value = dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
        if isinstance(value, Mapping):
            yield from _flattened(value, path)
        elif value is not None or not is_tree:
            yield "/".join(path), value
