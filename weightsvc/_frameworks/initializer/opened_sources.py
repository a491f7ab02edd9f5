"""One opened version of an initializer's source, and what is worked out about it only once."""

import contextlib
import weakref
from collections import defaultdict
from collections.abc import Hashable, Iterable, MutableMapping
from functools import cached_property
from pathlib import Path
from typing import Any

from weightsvc import _sources
from weightsvc._base.errors import CorruptionError, NotFoundError
from weightsvc._base.names import scopes_of
from weightsvc._checkpoint.checkpoint import (
    Checkpoint,
    Variable,
    aliases_of,
    label_of,
    nbytes_of,
    scope_of,
    sources_of,
)
from weightsvc._formats.keras.keras3 import StateTree, state_tree_of
from weightsvc._formats.tensorflow.paths import INDEX_SUFFIX
from weightsvc._frameworks.initializer.read_ahead import ReadAhead
from weightsvc._frameworks.keras.conventions import KerasConventions
from weightsvc._frameworks.keras.matchers.by_spelling import variables_by_scope_name
from weightsvc._frameworks.keras.stored_lookups import StoredLookups
from weightsvc._frameworks.keras.stored_order import StoredOrder
from weightsvc._io.urls import scheme_of
from weightsvc._restore.layouts import LayoutRule
from weightsvc._restore.model import LiveModel


class OpenedSource:
    """One version of a source, with what the initializers of one model have learnt about it so far."""

    def __init__(self, source: Checkpoint | str | Path) -> None:
        # The path that the op RestoreV2 takes, if the source is a TensorFlow checkpoint on this machine.
        self.tensorflow_prefix = None
        if not isinstance(source, Checkpoint) and not scheme_of(str(source)):
            self.tensorflow_prefix = _sources.tensorflow_prefix(source)
        if self.tensorflow_prefix:
            # A directory stands for whichever checkpoint is newest, so open the one that the op will read.
            source = f"{self.tensorflow_prefix}.index"
        self.checkpoint = _sources.open(source)
        self.label = label_of(self.checkpoint)
        self.reader = ReadAhead(self.checkpoint)
        self.identity = source if isinstance(source, Checkpoint) else _identity_of(self.checkpoint)
        # The layers whose automatic numbers were found to fit, by their ids.
        self.checked_numbers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
        # For each model, the number of its layers and the source's names for those that are renumbered.
        self.paired_names: MutableMapping[Any, tuple[int, dict[str, str]]] = weakref.WeakKeyDictionary()
        self.lookups = StoredLookups(self.checkpoint)
        # Each warning is given once for a model.
        self.warnings_given: set[str] = set()

    def is_same_version_as(self, newer: "OpenedSource") -> bool:
        """Tell whether the source was still at this version when it was opened again as `newer`."""
        if self.identity != newer.identity:
            return False
        if self.checkpoint.digest is not None or isinstance(self.identity, Checkpoint):
            return True
        # A file on a server or within a folder shows that it was rewritten only when it is read.
        smallest = min(filter(nbytes_of, self.checkpoint.values()), key=nbytes_of, default=None)
        try:
            if smallest is not None:
                smallest[(0,) * len(smallest.shape)]
        except (CorruptionError, NotFoundError):
            return False
        return True

    def ending_in(self, name: str) -> list[Variable]:
        """Return the variables called `name` under further scopes. A bare "kernel" would match too much."""
        similar = self._names_by_ending.get(_ending_of(name), []) if "/" in name else []
        return [self.checkpoint[each] for each in similar if each.endswith(f"/{name}")]

    @cached_property
    def _names_by_ending(self) -> dict[str, list[str]]:
        names = defaultdict(list)
        for name in self.checkpoint:
            names[_ending_of(name)].append(name)
        return names

    @cached_property
    def scopes(self) -> set[str]:
        return set(scopes_of(self.checkpoint))

    @cached_property
    def segments(self) -> set[str]:
        """The last segment of each scope, which for a Keras model are the names of its layers."""
        return {scope.rpartition("/")[2] for scope in self.scopes}

    @cached_property
    def by_scope_name(self) -> dict[str, list[Variable]]:
        return variables_by_scope_name(self.checkpoint)

    @cached_property
    def children_by_name(self) -> dict[str, set[str]]:
        """The last segments of the scopes that lie directly within each scope."""
        return _children_of(self.scopes)

    @cached_property
    def children_by_alias(self) -> dict[str, set[str]]:
        """The same for the names that the variables were made with."""
        aliases = [alias for stored in self.checkpoint.values() for alias in aliases_of(stored)]
        return _children_of(scopes_of(aliases))

    @cached_property
    def order(self) -> StoredOrder:
        return StoredOrder(self.checkpoint)

    @cached_property
    def state_tree(self) -> StateTree | None:
        return state_tree_of(self.checkpoint)

    @cached_property
    def in_unnamed_layers(self) -> set[Variable]:
        """The variables of the layers that the file only numbers, as "dense_1" for the second Dense."""
        tree = self.state_tree
        if not tree:
            return set()
        start = tree.path_of(scope_of(self.checkpoint))
        return set() if start is None else tree.nameless_below(start)

    @cached_property
    def conventions(self) -> KerasConventions:
        """The conversions of `restore`. They need only a variable's own layer, so the model is empty."""
        model = LiveModel("the model that is being built", [])
        return KerasConventions(None, model, LayoutRule(None, model))


def _children_of(scopes: Iterable[str]) -> dict[str, set[str]]:
    children = defaultdict(set)
    for scope in scopes:
        parent, _, child = scope.rpartition("/")
        children[parent].add(child)
    return children


def _ending_of(name: str) -> str:
    return "/".join(name.rsplit("/", 2)[-2:])


def _identity_of(checkpoint: Checkpoint) -> Hashable:
    """Return a registry's digest of the version, or else its files with the time of their last change."""
    if checkpoint.digest is not None:
        return checkpoint.digest
    identity: list[object] = []
    for source in sources_of(checkpoint):
        identity.append(source)
        # A TensorFlow checkpoint is recorded by its prefix, which is no file.
        for path in (source, source + INDEX_SUFFIX):
            with contextlib.suppress(OSError):
                status = Path(path).stat()
                identity.append((status.st_ino, status.st_size, status.st_mtime_ns))
    return tuple(identity)
