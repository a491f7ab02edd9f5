"""Reading what a source holds of Keras's lookup layers: vocabularies, their idf weights, and bin boundaries.

`save` writes them all into one hidden variable. Keras's own files scatter them:

    what                                    where
    a vocabulary or boundaries as given     the model's config, if that lists the layer
    an adapted vocabulary                   an asset of a .keras file, or a table in a SavedModel's graph
    adapted boundaries                      the config in Keras 3, and the variable `summary` in tf-keras
    idf weights                             the variable `idf_weights`, and if they were given, the config
"""

import dataclasses
import functools
import json
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from weightsvc._base.names import ASSETS_SCOPE, LOOKUPS, relative_to
from weightsvc._checkpoint.checkpoint import (
    Checkpoint,
    Variable,
    assets_of,
    full_name_of,
    origin_of,
    variables_by_key,
    whole_of,
)
from weightsvc._formats.keras.keras3 import state_tree_of
from weightsvc._formats.tensorflow.object_graph import ATTRIBUTES, OBJECT_GRAPH_KEY
from weightsvc._frameworks.keras.configs import configs_in, json_in
from weightsvc._frameworks.keras.wiring import Wiring, entries_under, wiring_in

# The two kinds of lookup, by their keys in a layer's config.
VOCABULARY = "vocabulary"
BOUNDARIES = "bin_boundaries"

# It stands for the mask and the unknown token where a source has their positions, but not their text.
SPECIAL = "\0"
# A table whose positions start beyond this is no vocabulary.
_MOST_SPECIAL = 2**20
# The attribute in which a TextVectorization holds the layer that does its lookup.
_INNER_LAYER = "/_lookup_layer"


@dataclass(eq=False)
class Lookup:
    """A lookup layer of a model or of a source. What is None is not known."""

    kind: str
    # Without one, not even its place among the others is known.
    scope: str | None = None
    # The attribute in which its parent holds it.
    attribute: str | None = None
    # The boundaries, or the tokens as text. Those start with the mask and the unknown token.
    items: list[Any] | None = None
    idf_weights: list[float] | None = None
    # What `adapt` has gathered for tf-keras's Discretization, which works out its boundaries from that.
    summary: list[list[float]] | None = None


def encode(lookups: Iterable[Lookup]) -> str:
    """Return the value of the hidden variable `LOOKUPS`."""
    names = [field.name for field in dataclasses.fields(Lookup)]
    return json.dumps([{name: getattr(lookup, name) for name in names} for lookup in lookups])


class StoredLookups:
    """The lookups of the model that a source was written from. Nothing is read until they are asked for."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._source = whole_of(checkpoint)

    @functools.cached_property
    def all(self) -> list[Lookup]:
        if LOOKUPS in self._source:
            return [Lookup(**fields) for fields in json_in(self._source, LOOKUPS)]
        by_scope = {}
        for scope, entry in self._entries:
            if lookup := _lookup_in_config(scope, entry):
                by_scope[scope] = lookup
        unplaced = _add_assets(by_scope, self._source)
        unplaced += _add_tables(by_scope, self._source)
        _add_variables(by_scope, self._source)
        return [*by_scope.values(), *unplaced]

    def upstream_of(self, stored: Variable) -> list[Lookup] | None:
        """Return the lookups whose outputs reached a variable's layer, or None if the source does not say."""
        if not all(lookup.scope in self._wiring for lookup in self.all):
            return None
        layer = full_name_of(stored)
        while layer and layer not in self._wiring:
            layer = layer.rpartition("/")[0]
        by_scope: dict[Any, Lookup] = {lookup.scope: lookup for lookup in self.all}
        return [by_scope[scope] for scope in self._wiring.upstream_of(layer) if scope in by_scope] or None

    def may_omit(self, was_adapted: bool) -> bool:
        """Tell whether the source was written from a model, but in a format that can leave a lookup out."""
        if LOOKUPS in self._source:
            return False
        is_of_keras = (origin_of(self._source) or "").startswith("keras")
        return OBJECT_GRAPH_KEY in self._source or (was_adapted and is_of_keras)

    @functools.cached_property
    def _entries(self) -> list[tuple[str, Mapping[str, Any]]]:
        return [pair for config in configs_in(self._source) for pair in entries_under(config)]

    @functools.cached_property
    def _wiring(self) -> Wiring:
        return wiring_in(self._entries)


def _lookup_in_config(scope: str, entry: Mapping[str, Any]) -> Lookup | None:
    """Return a layer's lookup, or None if it is another kind of layer. Its keys also tell a subclass."""
    config = entry["config"]
    if BOUNDARIES in config:
        return Lookup(BOUNDARIES, scope, items=_as_list(config[BOUNDARIES]))
    if VOCABULARY not in config or "output_mode" not in config:
        return None
    given = _as_list(config[VOCABULARY])
    if not given:
        return Lookup(VOCABULARY, scope)
    tokens, special = list(map(str, given)), _special_tokens(config)
    added = [] if tokens[: len(special)] == special else special
    idf_weights = _as_list(config.get("idf_weights"))
    if idf_weights:
        # Keras gives the special tokens the average weight.
        idf_weights = [float(np.average(idf_weights))] * len(added) + idf_weights
    return Lookup(VOCABULARY, scope, items=added + tokens, idf_weights=idf_weights)


def _special_tokens(config: Mapping[str, Any]) -> list[str]:
    """Return the tokens that come first. The defaults are those of TextVectorization, which lists none."""
    mask = config.get("mask_token", "")
    unknown = [str(config.get("oov_token", "[UNK]"))] * config.get("num_oov_indices", 1)
    has_mask = mask is not None and config["output_mode"] == "int"
    return [str(mask), *unknown] if has_mask else unknown


def _as_list(value: Any) -> list[Any] | None:
    """Return the list that a config holds, or None for anything else, such as the path of a vocabulary."""
    value = _unwrapped(value)
    return list(map(_unwrapped, value)) if isinstance(value, list) else None


def _unwrapped(value: Any) -> Any:
    """Take a value out of the mapping in which Keras wraps an array, a tuple or bytes."""
    if not isinstance(value, dict):
        return value
    if isinstance(value.get("config"), dict):
        return value["config"].get("value")
    return value.get("items")


def _add_assets(by_scope: dict[str, Lookup], source: Checkpoint) -> list[Lookup]:
    """Add the adapted vocabularies to their layers, and return those whose layers are not known."""
    vocabularies = {}
    for name, asset in assets_of(source).items():
        path, _, leaf = (relative_to(name, ASSETS_SCOPE) or "").rpartition("/")
        if leaf == "vocabulary.txt":
            text = asset[...].item().decode(errors="replace")
            vocabularies[path.removesuffix(_INNER_LAYER)] = re.split(r"\r?\n", text)
    paths = sorted(vocabularies, key=_in_order)

    if tree := state_tree_of(source):
        for path in paths:
            lookup = _lookup_at(tree.scope_of(path), VOCABULARY, by_scope)
            lookup.items, lookup.attribute = vocabularies[path], _attribute_in(path)
        return []
    # The assets of a tf-keras model that `save` stored are numbered in the order of its lookup layers.
    listed = [lookup for lookup in by_scope.values() if lookup.kind == VOCABULARY]
    unplaced = []
    for path in paths:
        if path.isdigit() and int(path) < len(listed):
            listed[int(path)].items = vocabularies[path]
        else:
            unplaced.append(Lookup(VOCABULARY, path, items=vocabularies[path]))
    return unplaced


def _add_tables(by_scope: dict[str, Lookup], source: Checkpoint) -> list[Lookup]:
    """Add the vocabularies in a SavedModel's graph to their layers, and return those of no known layer."""
    listed = [lookup for lookup in by_scope.values() if lookup.kind == VOCABULARY]
    is_needed = not by_scope or any(lookup.items is None for lookup in listed)
    # A live model that has a vocabulary has imported TensorFlow.
    if not (is_needed and "saved_model.pb" in source.files and "tensorflow" in sys.modules):
        return []
    from weightsvc._frameworks.keras.graph_tables import tables_in

    unplaced = []
    for layer, start, tokens in tables_in(source.files):
        items = None if tokens is None or not 0 <= start <= _MOST_SPECIAL else [SPECIAL] * start + tokens
        namesakes = [lookup for lookup in listed if (lookup.scope or "").rpartition("/")[2] == layer]
        if len(namesakes) == 1:
            namesakes[0].items = namesakes[0].items or items
        elif not listed:
            unplaced.append(Lookup(VOCABULARY, layer, items=items))
    return unplaced


def _add_variables(by_scope: dict[str, Lookup], source: Checkpoint) -> None:
    """Add the idf weights and the summaries that the source holds as variables."""
    for path, scope, leaf, stored in sorted(_variables_by_layer(source), key=lambda each: _in_order(each[0])):
        is_listed = scope in by_scope and by_scope[scope].kind == BOUNDARIES
        is_summary = leaf == "summary" or (leaf == "0" and (is_listed or "discretization" in path))
        if leaf == "idf_weights" and len(stored.shape) == 1:
            lookup = _lookup_at(scope, VOCABULARY, by_scope)
            lookup.idf_weights = stored[...].tolist()
        elif is_summary and len(stored.shape) == 2 and stored.shape[0] == 2:
            # A SavedModel's config lists by name the layers that its variables' paths only number.
            waiting = [each for each in by_scope.values() if _awaits_summary(each) and not is_listed]
            lookup = waiting[0] if waiting else _lookup_at(scope, BOUNDARIES, by_scope)
            lookup.summary = stored[...].tolist()
        else:
            continue
        lookup.attribute = _attribute_in(path)


def _awaits_summary(lookup: Lookup) -> bool:
    return lookup.kind == BOUNDARIES and lookup.items is None and lookup.summary is None


def _in_order(path: str) -> list[str]:
    """Return a sort key that puts the ninth layer before the tenth."""
    return [part.zfill(12) if part.isdigit() else part for part in re.split(r"(\d+)", path)]


def _variables_by_layer(source: Checkpoint) -> Iterator[tuple[str, str, str, Variable]]:
    """Yield each variable with the path and the scope of its layer, and with its own last segment."""
    tree = state_tree_of(source)
    for key, stored in variables_by_key(source).items():
        if tree:
            path, _, leaf = f"/{key}".rpartition("/vars/")
        else:
            path, _, leaf = key.partition(ATTRIBUTES)[0].removesuffix(":0").rpartition("/")
        if leaf in ("idf_weights", "summary", "0"):
            path = path.removesuffix(_INNER_LAYER).removeprefix("/")
            yield path, tree.scope_of(path) if tree else path, leaf, stored


def _lookup_at(scope: str, kind: str, by_scope: dict[str, Lookup]) -> Lookup:
    return by_scope.setdefault(scope, Lookup(kind, scope))


def _attribute_in(path: str) -> str:
    return path.rpartition("/")[2]
