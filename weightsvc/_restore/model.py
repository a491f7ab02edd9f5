"""A live model as `restore` and `save` see it, and the sources that were read into it."""

import contextlib
import fnmatch
import functools
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from weightsvc._base.errors import MismatchError
from weightsvc._base.names import suggest
from weightsvc._checkpoint.boxes import Box, Shape
from weightsvc._checkpoint.checkpoint import Checkpoint, sources_of


@dataclass(eq=False, slots=True)
class LiveVariable:
    """One weight of a model, with all the names that it has there and all its shards."""

    # There is a name for each path that reaches the variable, since layers can be shared and weights tied.
    names: list[str]
    shape: Shape
    dtype: str
    # The framework's own object for each box. There is only one unless the variable is sharded.
    shards: dict[Box, Any]
    # For each name, the layer or module that has the variable under that name.
    owners: dict[str, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def first_shard(self) -> Any:
        return next(iter(self.shards.values()))


@dataclass(frozen=True)
class LiveModel:
    """The variables of a model. A framework may subclass this to keep more of what it has found."""

    # What error messages call the model.
    label: str
    variables: Sequence[LiveVariable]
    # The scopes of layers that would make variables if they were ever called.
    unbuilt: Sequence[str] = ()
    # The layers within the model, each with its scope, if the framework needs them to match variables.
    layers: Sequence[tuple[str, Any]] = ()
    # The scopes whose state `plan_other_state` finds, such as a table, or an optimizer before its first step.
    stateful: Sequence[str] = ()


def require_match(glob: object, argument: str, model: LiveModel) -> None:
    """Raise a MismatchError unless `glob`, a key of the argument so named, matches a variable.

    A misspelt glob would otherwise leave a square kernel transposed, or rows unmoved, with no error.
    """
    names = [name for variable in model.variables for name in variable.names]
    if not isinstance(glob, str) or not any(fnmatch.fnmatchcase(name, glob) for name in names):
        hint = suggest(str(glob), names)
        raise MismatchError(f"The key {glob!r} of `{argument}` matches no variable of {model.label}.{hint}")


# The sources that were read into each live variable or layer, which `save` names as a version's parents.
# The key is the object's id, since variables cannot be hashed. An item is removed when its object dies.
_sources_by_id: dict[int, tuple["weakref.ref[object]", tuple[str, ...]]] = {}


def note_source(live_object: object, source: Checkpoint, *, replaces: bool = True) -> None:
    """Remember that `source` was read into a live variable or layer, in place of or beside earlier ones."""
    key = id(live_object)
    sources = sources_of(source)
    if key in _sources_by_id:
        reference, earlier = _sources_by_id[key]
        if not replaces:
            sources = tuple(dict.fromkeys((*earlier, *sources)))
        _sources_by_id[key] = reference, sources
        return
    # Some objects, such as Python's numbers, cannot be referred to weakly. Their sources are not kept.
    with contextlib.suppress(TypeError):
        reference = weakref.ref(live_object, functools.partial(_sources_by_id.pop, key))
        _sources_by_id[key] = reference, sources


def sources_behind(live_objects: Iterable[object]) -> list[str]:
    """Return each source that was read into any of the live variables or layers, once."""
    sources: list[str] = []
    for live_object in live_objects:
        if noted := _sources_by_id.get(id(live_object)):
            sources += noted[1]
    return list(dict.fromkeys(sources))
