"""The `scope` argument of `restore`, which says where in which source each name of the model lies.

Frameworks number the layers that were given no name, so two builds of one model differ, as in `dense_17`
and `dense`. The second half of this module pairs such layers by their order, to suggest a `scope`.
"""

import copy
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple

from weightsvc._base.errors import FormatError, MismatchError
from weightsvc._base.names import join, scopes_of, suggest
from weightsvc._checkpoint.checkpoint import Checkpoint
from weightsvc._restore.model import LiveModel

Scope = str | Mapping[str, str | Checkpoint | None] | Callable[[str], str | None] | None

_NUMBER = re.compile(r"_(\d+)\Z")


class Address(NamedTuple):
    """A name or a scope in a source. Nothing needs to be stored there."""

    checkpoint: Checkpoint
    name: str


class ScopeRule:
    """A `scope` argument that has been checked against the model."""

    def __init__(self, scope: Scope, source: Checkpoint, model: LiveModel) -> None:
        self._source = source
        # Any scope, even "", says that the model may stand for only a part of the source.
        self.is_given = scope is not None
        self._rename: Callable[[str], str | None] | None = None
        # From scopes of the model to their places in the sources. None leaves a scope alone.
        self._prefixes: dict[str, Address | None] = {}
        # For some of those scopes, what the source calls the numbered layers within them.
        self._stored_names: Mapping[str, Mapping[str, str]] = {}
        if scope is None or isinstance(scope, str):
            self._prefixes[""] = Address(source, (scope or "").strip("/"))
        elif isinstance(scope, Mapping) and not isinstance(scope, Checkpoint):
            self._prefixes = _read_mapping(scope, source, model)
        elif callable(scope):
            self._rename = scope
        else:
            raise FormatError(
                f"`scope` must be None, a string, a mapping or a callable, not a {type(scope).__name__}."
            )

    @property
    def sources(self) -> list[Checkpoint]:
        """The checkpoints that names may lead to."""
        named = [address.checkpoint for address in self._prefixes.values() if address]
        return list(dict.fromkeys(named)) or [self._source]

    @property
    def locates_scopes(self) -> bool:
        """Whether `locate` also takes a layer's name. A callable is given only the names of variables."""
        return self._rename is None

    @property
    def places(self) -> dict[str, Address]:
        """The scopes and variables of the model that are given a place in a source, each with that place."""
        return {key: address for key, address in self._prefixes.items() if address}

    def as_mapping(self) -> dict[str, str | None] | None:
        """Return the argument as a mapping that can be printed, unless it has code or other sources."""
        if self._rename is not None or self.sources != [self._source]:
            return None
        return {key: address.name if address else None for key, address in self._prefixes.items()}

    def with_stored_names(self, stored_names: Mapping[str, Mapping[str, str]]) -> "ScopeRule":
        """Return a copy that renames layers. The argument has new names for some keys of `places`."""
        rule = copy.copy(self)
        rule._stored_names = stored_names
        return rule

    def stored_names_within(self, key: str) -> Mapping[str, str]:
        """Return what `with_stored_names` was given for a key."""
        return self._stored_names.get(key, {})

    def locate(self, name: str) -> Address | None:
        """Return where the model's `name` lies, or None if it is to be left alone."""
        if self._rename is None:
            return self._address_under(self._longest_key(name), name)
        renamed = self._rename(name)
        if renamed is None:
            return None
        if not isinstance(renamed, str):
            raise FormatError(f"`scope` returned {renamed!r:.80} for {name!r}: expected a name or None.")
        return Address(self._source, renamed)

    def prefixes_for(self, name: str) -> tuple[str, str] | None:
        """Return the scope of the model and that of the source by which `name` is located."""
        key = self._longest_key(name)
        address = self._prefixes.get(key)
        return (key, address.name) if address else None

    def renumbered(self, model: LiveModel) -> dict[str, str | None] | None:
        """Return a `scope` like this one that pairs numbered layers by their order, if that moves any."""
        kept = self.as_mapping()
        if kept is None:
            return None
        places = {}
        for layer in sorted({variable.name.rpartition("/")[0] for variable in model.variables}):
            if address := self.locate(layer):
                places[layer] = address.name
        pairs = pair_scopes(places.values(), scopes_of(self._source))
        moved = {layer: pairs[place] for layer, place in places.items() if pairs.get(place, place) != place}
        if not moved:
            return None
        if len(moved) == len(places):
            # Every layer has a key of its own now, so the key for all the rest is not needed.
            kept.pop("", None)
        return kept | moved

    def _longest_key(self, name: str) -> str:
        if len(self._prefixes) == 1 and "" in self._prefixes:
            return ""
        while name and name not in self._prefixes:
            name = name.rpartition("/")[0]
        return name

    def _address_under(self, key: str, name: str) -> Address | None:
        prefix = self._prefixes.get(key)
        if prefix is None:
            return None
        within = name[len(key) :].lstrip("/")
        if stored_names := self._stored_names.get(key):
            within = "/".join(stored_names.get(segment, segment) for segment in within.split("/"))
        return Address(prefix.checkpoint, join(prefix.name, within))


def _read_mapping(
    scope: Mapping[str, str | Checkpoint | None], source: Checkpoint, model: LiveModel
) -> dict[str, Address | None]:
    """Check a `scope` that is a mapping, and return the address that each of its keys leads to."""
    names = {name for variable in model.variables for name in variable.names}
    without_variables = [*model.unbuilt, *model.stateful]
    layers = {"", *without_variables, *scopes_of([*names, *without_variables])}
    prefixes: dict[str, Address | None] = {}
    for key, value in scope.items():
        if not isinstance(key, str) or not isinstance(value, str | Checkpoint | None):
            raise FormatError(
                f"`scope` maps {key!r:.80} to {value!r:.80}: expected a scope of the model, as a string, "
                "mapped to a scope of the source, to a Checkpoint or to None."
            )
        prefix = key.strip("/")
        if prefix in prefixes:
            raise FormatError(f"`scope` has two spellings of the key {prefix!r}: keep one.")
        # A misspelt key would otherwise leave its layer untouched, with no error.
        if prefix not in layers and prefix not in names:
            raise MismatchError(_describe_unknown_key(key, model, layers))
        if value is None:
            prefixes[prefix] = None
        elif isinstance(value, str):
            prefixes[prefix] = Address(source, value.strip("/"))
        elif prefix in layers:
            prefixes[prefix] = Address(value, "")
        else:
            raise FormatError(f"`scope` maps the variable {key!r} to a Checkpoint: map its layer instead.")
    return prefixes


def _describe_unknown_key(key: str, model: LiveModel, layers: Collection[str]) -> str:
    candidates = sorted(filter(None, layers)) + [variable.name for variable in model.variables]
    return (
        f"The key {key!r} of `scope` matches no variable of {model.label}: keys are scopes of the model, "
        f"without its own name.{suggest(key, candidates)}"
    )


def pair_scopes(ours: Iterable[str], theirs: Iterable[str]) -> dict[str, str]:
    """Map the scopes of one tree to those of another.

    Siblings of one kind are paired by their order if both trees have as many, and otherwise by their names.
    """
    our_tree, their_tree = children_by_kind(ours), children_by_kind(theirs)
    pairs = {"": ""}
    waiting = [""]
    while waiting:
        parent = waiting.pop()
        for kind, children in our_tree[parent].items():
            others = their_tree[pairs[parent]][kind]
            if len(children) == len(others):
                siblings = list(zip(children, others, strict=True))
            else:
                siblings = [(child, child) for child in children if child in others]
            for child, other in siblings:
                pairs[join(parent, child)] = join(pairs[parent], other)
                waiting.append(join(parent, child))
    return pairs


def children_by_kind(scopes: Iterable[str]) -> dict[str, dict[str, list[str]]]:
    """Map each scope to its children, grouped by kind and sorted by number. `dense_3` is of kind `dense`."""
    tree: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for scope in sorted(scopes_of(f"{scope}/" for scope in scopes), key=_by_number):
        parent, _, child = scope.rpartition("/")
        tree[parent][without_number(child)].append(child)
    return tree


def without_number(name: str) -> str:
    """Return a layer's name without the number that a framework may have added, as in `dense_3`."""
    return _NUMBER.sub("", name)


def number_of(name: str) -> int:
    """Return the number that `without_number` removes, or 0 if there is none."""
    match = _NUMBER.search(name)
    return int(match[1]) if match else 0


def _by_number(scope: str) -> tuple[int, str]:
    return number_of(scope), scope
