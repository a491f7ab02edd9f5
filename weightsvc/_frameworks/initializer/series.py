"""Opening a source once for all the initializers of a model.

A tag may move, or a directory may get a newer checkpoint, while a model is being built. If each initializer
opened the source for itself, the model could mix two versions. So the variables of one model form a series,
which reads one version. A series is attached to the graph, layers and modules that use it, and lives as long
as they do. A model that is built later starts a new series.

Where the call stack shows no whole model, `_series_for` decides whether a variable continues the last series.
docs/restoring.md states its rules for users.
"""

import contextlib
import enum
import gc
import os
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import tensorflow as tf
from cachetools import LRUCache

from weightsvc import _sources
from weightsvc._base.errors import CorruptionError, MismatchError
from weightsvc._checkpoint.boxes import Shape
from weightsvc._checkpoint.checkpoint import Checkpoint
from weightsvc._frameworks.initializer.call_stack import CallStack
from weightsvc._frameworks.initializer.layers_around import layers_behind, layers_in, outside_models
from weightsvc._frameworks.initializer.opened_sources import OpenedSource
from weightsvc._frameworks.keras import kinds
from weightsvc._io.urls import scheme_of
from weightsvc._restore.scopes import without_number


class Request(NamedTuple):
    """What an initializer asks of a source."""

    # The name of the new variable, and where the shard that is asked for starts.
    name: str
    offset: Shape
    # The name that is looked for first.
    wanted_name: str
    # Returns the name of the stored variable that fits the new one, or None if a version has none.
    find: Callable[[OpenedSource], str | None]


class _Place(enum.Enum):
    """How much of the new variable's model the call stack shows."""

    # A TensorFlow 1 graph.
    GRAPH = enum.auto()
    # A Keras model, or a module with modules in it.
    MODEL = enum.auto()
    # The layers of a functional model that hang on some of its inputs. The model does not exist yet.
    BRANCH = enum.auto()
    # One layer or module, or nothing but the variable.
    LOOSE = enum.auto()


class Series:
    """The variables that are taken for one model's, and the version that they all read."""

    def __init__(self, opened: OpenedSource) -> None:
        self.opened = opened
        # Its graph, layers and modules by their ids, and those of them that were not seen in a whole model.
        self.parts: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        self.loose_parts: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        # Whether it has a variable outside any layer or module. Nothing tells when such a one is gone.
        self.has_bare_variables = False
        # The names of the new variables that got each stored shard, by its variable's name and its offset.
        self.takers: dict[tuple[str, Shape], set[str]] = defaultdict(set)
        # The shards that were taken since the source was last seen to be at this version.
        self.taken_lately: set[tuple[str, Shape]] = set()
        # The requests that were refused because the source had moved on, each by its two names.
        self.refused: set[tuple[str, str]] = set()

    @property
    def is_alive(self) -> bool:
        return bool(self.takers) and (self.has_bare_variables or bool(self.parts))

    def unfinished_parts(self) -> list[Any]:
        """Return its layers and modules that are in no model yet. This takes a search of all objects."""
        return outside_models(list(self.loose_parts.values()))


_lock = threading.RLock()
# The series of each graph, layer and module, by its id and then by source. An entry goes with that object.
_by_model_part: dict[int, dict[Hashable, Series]] = {}
# For each source, the last series in each kind of place. Holding a series keeps its source open.
_last_series: LRUCache[Hashable, dict[_Place, Series]] = LRUCache(64)
# The same for sources that are Checkpoints. They cannot move, and may hold their values in memory.
_last_series_of_checkpoints: LRUCache[Hashable, dict[_Place, Series]] = LRUCache(8)


@contextlib.contextmanager
def joining_series(source: Checkpoint | str | Path, stack: CallStack, request: Request) -> Iterator[Series]:
    """Give the series that the new variable belongs to. Call `note_taken` once the variable has its value.

    Raises:
        MismatchError: The source has moved on, and the model could mix two of its versions.
    """
    key = _key_of(source)
    parts, place = _model_parts(stack)
    with _lock:
        cache = _last_series_of_checkpoints if isinstance(source, Checkpoint) else _last_series
        last = cache.setdefault(key, {})
        series = _attached_series(parts, stack, key) or _series_for(source, request, stack, place, last)
        _attach(parts, place, key, series)
        # A graph's source is released with the graph, so nothing else may hold it.
        if place is not _Place.GRAPH:
            last[place] = series
    try:
        yield series
    except CorruptionError:
        # The file may have been rewritten, and then nothing more can be read of the version that was opened.
        with _lock:
            cache.pop(key, None)
        raise


def note_taken(series: Series, request: Request, stored_name: str) -> None:
    """Record that a variable of the series has got its value."""
    with _lock:
        series.takers[stored_name, request.offset].add(request.name)
        series.taken_lately.add((stored_name, request.offset))


def _key_of(source: Checkpoint | str | Path) -> Hashable:
    """Return what identifies a source. A path depends on the directory, and a ref on the default registry."""
    if isinstance(source, Checkpoint) or scheme_of(str(source)):
        return source
    may_be_ref = isinstance(source, str) and os.sep not in source and (":" in source or "@" in source)
    if may_be_ref and not os.access(source, os.F_OK):
        return source, _sources.default_location()
    return Path(source).absolute()


def _model_parts(stack: CallStack) -> tuple[list[Any], _Place]:
    """Return the graph, or the layers and modules, that the new variable shares with others of its model."""
    if not tf.compat.v1.executing_eagerly_outside_functions():
        # A variable that is made inside a function belongs to the graph around that function.
        with tf.init_scope():
            return [tf.compat.v1.get_default_graph()], _Place.GRAPH
    if not stack.owners:
        return [], _Place.LOOSE
    outermost = stack.owners[-1]
    if symbolic := stack.symbolic_inputs([outermost]):
        inputs = [layer for layer in layers_behind(symbolic) if type(layer).__name__ == "InputLayer"]
        return [*inputs, *stack.owners], _Place.BRANCH
    is_nested_module = len(stack.owners) > 1 and not kinds.is_keras_layer(outermost)
    if is_nested_module or kinds.is_keras_model(outermost):
        return stack.owners, _Place.MODEL
    return stack.owners, _Place.LOOSE


def _attached_series(parts: list[Any], stack: CallStack, key: Hashable) -> Series | None:
    """Return the series that a part of the model has already, or None. Raise if two differ in version."""
    related = list(parts)
    if parts and not isinstance(parts[0], tf.Graph) and _series_of(stack.owner, key) is None:
        # Layers may have been built before they were put into this model.
        for layer in [stack.owners[-1], *layers_behind(stack.symbolic_inputs(stack.owners))]:
            is_unseen_layer = kinds.is_keras_layer(layer) and _series_of(layer, key) is None
            related += layers_in(layer) if is_unseen_layer else [layer]
    found = list(dict.fromkeys(filter(None, (_series_of(part, key) for part in related))))
    for other in found[1:]:
        if other.opened.identity != found[0].opened.identity:
            raise MismatchError(
                f"The parts of this model were initialized from two versions, {found[0].opened.label} and "
                f"{other.opened.label}, since the source changed in between. {_HOW_TO_STAY_ON_ONE_VERSION}"
            )
    return found[0] if found else None


def _series_of(part: Any, key: Hashable) -> Series | None:
    return _by_model_part.get(id(part), {}).get(key)


def _attach(parts: list[Any], place: _Place, key: Hashable, series: Series) -> None:
    if not parts:
        series.has_bare_variables = True
    for part in parts:
        if id(part) not in _by_model_part:
            _by_model_part[id(part)] = {}
            weakref.finalize(part, _by_model_part.pop, id(part), None)
        _by_model_part[id(part)][key] = series
        series.parts[id(part)] = part
        if place in (_Place.BRANCH, _Place.LOOSE):
            series.loose_parts[id(part)] = part


_HOW_TO_STAY_ON_ONE_VERSION = (
    "Build the whole model again. To choose the version yourself, pass weightsvc.open(...) or a numbered ref "
    "as `filename`."
)

# The places whose last series a variable in each place may continue. The first that is alive counts.
_MAY_CONTINUE = {
    _Place.GRAPH: (),
    _Place.MODEL: (),
    _Place.BRANCH: (_Place.BRANCH, _Place.LOOSE),
    _Place.LOOSE: (_Place.LOOSE, _Place.BRANCH, _Place.MODEL),
}


def _series_for(
    source: Checkpoint | str | Path,
    request: Request,
    stack: CallStack,
    place: _Place,
    last: dict[_Place, Series],
) -> Series:
    """Return the series for a variable whose layers have none yet: one of the last ones, or a new one."""
    alive = [last[each] for each in _MAY_CONTINUE[place] if each in last and last[each].is_alive]
    if not alive:
        return Series(OpenedSource(source))
    earlier = alive[0]
    stored_name = request.find(earlier.opened)
    shard = (stored_name or "", request.offset)
    was_refused = (request.name, request.wanted_name) in earlier.refused
    if was_refused or _is_made_again(request, earlier.takers.get(shard), stack, place):
        return Series(OpenedSource(source))
    is_next_variable = stored_name is not None and shard not in earlier.taken_lately
    if is_next_variable and place is _Place.LOOSE:
        return earlier

    # The variable may as well start another model. That matters only if the source has moved on.
    newest = OpenedSource(source)
    if earlier.opened.is_same_version_as(newest):
        earlier.taken_lately.clear()
        return earlier
    if not _may_still_grow(earlier, place):
        return Series(newest)
    if is_next_variable or request.find(newest) is None:
        return earlier
    earlier.refused.add((request.name, request.wanted_name))
    doubt = "is not in" if stored_name is None else "asks a second time for a variable of"
    raise MismatchError(
        f"The source has changed since other variables were initialized from {earlier.opened.label}. The "
        f"new variable {request.name!r} {doubt} that version, and nothing says whether it belongs to their "
        f"model. {_HOW_TO_STAY_ON_ONE_VERSION}"
    )


def _is_made_again(request: Request, takers: set[str] | None, stack: CallStack, place: _Place) -> bool:
    """Tell whether a variable of this name has had the same stored shard, so that a new model has begun."""
    # A loose layer that is made again has another automatic number. So has a twin in a second branch.
    automatic = set(map(kinds.class_word, stack.owners)) if place is _Place.LOOSE else set()

    def segments_of(name: str) -> list[str]:
        segments = name.split("/")
        return [without_number(each) if without_number(each) in automatic else each for each in segments]

    ours = segments_of(request.name)
    for taker in takers or ():
        theirs = segments_of(taker)
        # Either name may lack the models around its layer.
        length = min(len(ours), len(theirs))
        if ours[-length:] == theirs[-length:]:
            return True
    return False


def _may_still_grow(series: Series, place: _Place) -> bool:
    """Tell whether a variable in this place could be one more of the model that the series is for."""
    if series.has_bare_variables and place is _Place.LOOSE:
        return True
    # Layers refer to themselves, so those of an abandoned model are gone only after a collection.
    gc.collect()
    return bool(series.unfinished_parts())
