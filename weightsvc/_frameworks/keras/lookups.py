"""Keras's lookup layers in a restore: their vocabularies, idf weights and bin boundaries.

The weights behind such a layer were trained for what it held then. So each live lookup is paired with a
stored one. If the two differ, the variables that read its output get a doubt, and are refused. A lookup that
is still empty gets what the source has, and idf weights are restored as Keras's own loader restores them.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from weightsvc._base.names import LOOKUPS, abridge, relative_to
from weightsvc._checkpoint.checkpoint import Checkpoint, Variable, checkpoint_of, full_name_of, label_of
from weightsvc._frameworks.keras import private as keras_private
from weightsvc._frameworks.keras.kinds import class_word, derives_from, is_lookup, shards_in
from weightsvc._frameworks.keras.layers import forget_traces
from weightsvc._frameworks.keras.stored_lookups import (
    BOUNDARIES,
    SPECIAL,
    VOCABULARY,
    Lookup,
    StoredLookups,
    encode,
)
from weightsvc._frameworks.keras.wiring import wiring_of
from weightsvc._restore.framework import OtherState, StateToAssign
from weightsvc._restore.matching import Match, is_named
from weightsvc._restore.model import LiveModel, LiveVariable
from weightsvc._restore.plan import Plan
from weightsvc._restore.resize import OVERLAP, ResizeRule
from weightsvc._restore.scopes import ScopeRule, without_number

_WORDS = {VOCABULARY: "vocabulary", BOUNDARIES: "bin boundaries"}


@dataclass(eq=False)
class _LiveLookup(Lookup):
    layer: Any = None
    # The layer that holds the contents, which in a TextVectorization is an inner one.
    holder: Any = None
    # How many of the tokens are the mask and the unknown token.
    special_count: int = 0

    @property
    def is_empty(self) -> bool:
        return len(self.items or ()) == self.special_count and self.was_adapted

    @property
    def was_adapted(self) -> bool:
        """Whether its contents were not given to its constructor, and so are not in every config."""
        if self.kind == BOUNDARIES:
            return self.layer.num_bins is not None
        return self.holder.input_vocabulary is None

    @property
    def size(self) -> int:
        """The number of its tokens or its bins."""
        return len(self.items or ()) + (self.kind == BOUNDARIES)

    def has_size_of(self, table: LiveVariable) -> bool:
        """Tell whether a table has one of the numbers of rows that are usual for this lookup."""
        return table.shape[-2] in (self.size, self.size + 1, getattr(self.holder, "max_tokens", None))


def _describe(layer: Any, scope: str, attribute: str | None = None) -> _LiveLookup:
    """Return what a lookup layer holds now."""
    if derives_from(layer, "Discretization"):
        boundaries = [] if layer.bin_boundaries is None else list(map(float, layer.bin_boundaries))
        summary = layer.summary.numpy().tolist() if layer.weights else None
        return _LiveLookup(BOUNDARIES, scope, attribute, boundaries, None, summary, layer, layer)
    holder = keras_private.sublayers_of(layer)[0] if derives_from(layer, "TextVectorization") else layer
    tokens = list(map(str, holder.get_vocabulary()))
    special_count = holder.num_oov_indices + (holder.mask_token is not None and holder.output_mode == "int")
    idf_weights = holder.idf_weights_const.numpy().tolist() if hasattr(holder, "idf_weights_const") else None
    return _LiveLookup(VOCABULARY, scope, attribute, tokens, idf_weights, None, layer, holder, special_count)


def _lookups_in(by_scope: Sequence[tuple[str, Any]]) -> list[_LiveLookup]:
    """Return each lookup among some layers once, under the first of its scopes."""
    layers = dict(by_scope)
    lookups = []
    seen = set()
    for scope, layer in by_scope:
        if not is_lookup(layer) or id(layer) in seen:
            continue
        parent = layers.get(scope.rpartition("/")[0])
        attributes = (name for name, held in getattr(parent, "__dict__", {}).items() if held is layer)
        lookup = _describe(layer, scope, next(attributes, None))
        lookups.append(lookup)
        seen |= {id(layer), id(lookup.holder)}
    return lookups


def lookups_to_save(model: LiveModel) -> dict[str, str]:
    """Return the hidden variable that holds the contents of a model's lookups, if it has any."""
    lookups = _lookups_in(model.layers)
    return {LOOKUPS: encode(lookups)} if lookups else {}


# Pairing and comparing.


class _Pairing(NamedTuple):
    """What a source has in the place of a live lookup."""

    # None if it has nothing, or several lookups of which none is known to be the one.
    stored: Lookup | None = None
    differs: bool = False


def _pair(lookup: _LiveLookup, ours: Sequence[_LiveLookup], theirs: Sequence[Lookup]) -> _Pairing:
    """Pair one of our lookups with one of theirs: by a name, else by its place, else by its contents."""
    ours = [each for each in ours if each.kind == lookup.kind]
    theirs = [each for each in theirs if each.kind == lookup.kind]
    stored = _namesake(lookup, ours, theirs)
    if stored is None:
        named = {other: namesake for other in ours if (namesake := _namesake(other, ours, theirs))}
        ours = [each for each in ours if each not in named]
        theirs = [each for each in theirs if each not in named.values()]
        if len(ours) == len(theirs) and _have_an_order(theirs):
            stored = theirs[ours.index(lookup)]
    if stored is not None:
        return _Pairing(stored, _differ(lookup, stored))

    unclaimed = list(theirs)
    for other in ours:
        equal = next((each for each in unclaimed if each.items and not _differ(other, each)), None)
        if equal is None or other.is_empty:
            continue
        if other is lookup:
            return _Pairing(equal)
        unclaimed.remove(equal)
    return _Pairing(differs=bool(unclaimed) and all(each.items for each in unclaimed))


def _have_an_order(lookups: Sequence[Lookup]) -> bool:
    return len(lookups) == 1 or all(lookup.scope is not None for lookup in lookups)


def _namesake(lookup: _LiveLookup, ours: Sequence[Lookup], theirs: Sequence[Lookup]) -> Lookup | None:
    """Return the stored lookup with the same scope, name or attribute, if on each side only one has it."""
    keys: list[Callable[[Lookup], str | None]] = [lambda each: each.attribute]
    # An automatic name differs between two builds of a model.
    if without_number(lookup.layer.name) != class_word(lookup.layer):
        keys[:0] = [lambda each: each.scope, lambda each: (each.scope or "").rpartition("/")[2]]
    for key in keys:
        if not key(lookup):
            continue
        namesakes = [each for each in theirs if key(each) == key(lookup)]
        if len(namesakes) == list(map(key, ours)).count(key(lookup)) == 1:
            return namesakes[0]
    return None


def _differ(live: _LiveLookup, stored: Lookup) -> bool:
    """Tell whether the two are known to differ, in a way that giving one the other's contents cannot mend."""
    if live.is_empty or (live.summary and stored.summary):
        return not _can_take(live, stored)
    if live.kind == BOUNDARIES:
        return stored.items is not None and not np.array_equal(*map(_as_floats, (live.items, stored.items)))
    if stored.items is not None:
        # A file with a token on each line cuts those that hold a line break, so both are cut alike.
        ours, theirs = ("\n".join((each.items or [])[live.special_count :]) for each in (live, stored))
        return ours.replace("\r\n", "\n") != theirs.replace("\r\n", "\n")
    if stored.idf_weights and live.idf_weights:
        return len(stored.idf_weights) != len(live.idf_weights)
    return False


def _can_take(live: _LiveLookup, stored: Lookup) -> bool:
    """Tell whether a lookup's settings allow it the stored contents, each at its position."""
    holder, tokens = live.holder, stored.items
    if not tokens:
        return True
    if live.kind == BOUNDARIES:
        return bool(len(tokens) + 1 == holder.num_bins)
    if holder.output_mode == "tf_idf" and not stored.idf_weights:
        return False
    has_fixed_width = holder.output_mode != "int" and not holder.pad_to_max_tokens
    if has_fixed_width and holder.get_config()["vocabulary_size"] not in (None, len(tokens)):
        return False
    special, others = tokens[: live.special_count], tokens[live.special_count :]
    are_texts = holder.vocabulary_dtype == "string"
    return (
        special in (live.items, [SPECIAL] * live.special_count)
        and len(tokens) <= (holder.max_tokens or len(tokens))
        and (are_texts or all(token.removeprefix("-").isdecimal() for token in others))
        and len(set(others) - {SPECIAL}) == len(others)
    )


def _lacks_contents(live: _LiveLookup, stored: Lookup | None) -> bool:
    """Tell whether a stored lookup has something that the live one lacks, and would get in a restore."""
    if stored is None:
        return False
    if live.summary and stored.summary:
        return any(stored.summary) and live.summary != stored.summary
    if live.is_empty:
        return len(stored.items or ()) > live.special_count
    if not (live.idf_weights and stored.idf_weights):
        return False
    ours, theirs = (np.trim_zeros(_as_floats(each.idf_weights), "b") for each in (live, stored))
    return not np.array_equal(ours, theirs)


def _as_floats(values: Any) -> Any:
    return np.asarray(values, np.float32)


def _doubt_about(lookup: _LiveLookup) -> str:
    """Return the doubt, as in `Converted.doubt`, about a variable that reads a lookup which differs."""
    if lookup.kind == BOUNDARIES:
        return f"weights for other bin boundaries than those of {lookup.scope!r}"
    return f"weights for another vocabulary than that of {lookup.scope!r}"


def _describe_unchecked(lookups: Sequence[_LiveLookup], source: Checkpoint) -> str:
    return (
        f"{label_of(source)} holds no {_WORDS[lookups[0].kind]} for "
        f"{abridge([str(lookup.scope) for lookup in lookups])}, or not all that is needed to check it. The "
        "model must have what the weights were trained with."
    )


def _is_unchecked(lookup: _LiveLookup, pairing: _Pairing, source: StoredLookups) -> bool:
    """Tell whether the source lacks something of a lookup, and may have been written from a model with it."""
    stored = pairing.stored
    if pairing.differs:
        return False
    if stored is not None:
        has_items = bool(stored.items or (stored.summary and lookup.summary))
        has_idf_weights = bool(stored.idf_weights) or lookup.holder.output_mode != "tf_idf"
        # Finding a vocabulary among several whose layers are not known does not show that it is in its place.
        is_placed = stored.scope is not None or len(source.all) == 1
        if has_items and has_idf_weights and is_placed:
            return False
    return source.may_omit(lookup.was_adapted)


class Comparison(NamedTuple):
    """The result of `compare_lookups`."""

    # How the stored variable does not fit. It completes "The stored variable has ...".
    doubt: str | None = None
    # For a source that cannot tell.
    warning: str | None = None


def compare_lookups(
    feeding: Sequence[Any], stored: Variable, source: StoredLookups, *, are_inverted: bool = False
) -> Comparison:
    """Compare the lookup layers that feed one new layer with those that fed a stored variable.

    This is for a model that is still being built. `feeding` is in the order of the layer's inputs. Nothing
    is restored, so a lookup that lacks the source's contents differs too. Inverted lookups do not feed
    the layer but read its output, so they are compared with all of the source's.
    """
    ours = _lookups_in([(layer.name, layer) for layer in feeding])
    theirs = source.all if are_inverted else source.upstream_of(stored) or source.all
    unchecked = []
    for lookup in ours:
        pairing = _pair(lookup, ours, theirs)
        if pairing.differs or _lacks_contents(lookup, pairing.stored):
            return Comparison(doubt=_doubt_about(lookup))
        if _is_unchecked(lookup, pairing, source):
            unchecked.append(lookup)
    return Comparison(warning=_describe_unchecked(unchecked, checkpoint_of(stored)) if unchecked else None)


# A whole model.


class _Reader(NamedTuple):
    """A layer's variables whose positions stand for the tokens or the bins of a lookup."""

    variables: list[LiveVariable]
    # The layer's key in the wiring. It is None where code that cannot be looked into connects the two.
    key: int | None


class _ModelLookups:
    """The lookups of a model, the variables that read them, and their counterparts in the sources."""

    def __init__(self, model: LiveModel, matches: Sequence[Match]) -> None:
        self.lookups = _lookups_in(model.layers)
        self.source_of = functools.cache(StoredLookups)
        self._model = model
        self._matches = {match.target: match for match in matches}
        self._layers = {id(layer): layer for _, layer in model.layers}
        self._variables = {id(variable.first_shard): variable for variable in model.variables}
        self._wiring = wiring_of(self._layers.values())

    def matches_behind(self, lookup: _LiveLookup) -> Iterator[tuple[_Reader, list[Match]]]:
        """Yield each reader of a lookup of which something is restored, with the matches of its variables."""
        for reader in self._readers_of(lookup):
            if matches := [self._matches[each] for each in reader.variables if each in self._matches]:
                yield reader, matches

    def pair(self, lookup: _LiveLookup, reader: _Reader, match: Match) -> _Pairing:
        """Pair a lookup with one of those that the stored variable of a reader was trained with."""
        source = self.source_of(match.checkpoint)
        theirs = source.upstream_of(match.stored)
        if theirs and reader.key is not None:
            by_key: dict[Any, _LiveLookup] = {id(each.layer): each for each in self.lookups}
            ours = [by_key[key] for key in self._wiring.upstream_of(reader.key) if key in by_key]
            if lookup in ours:
                return _pair(lookup, ours, theirs)
        # `scope` may lead the part of the model that holds both to another part of the source.
        parent = (lookup.scope or "").rpartition("/")[0]
        ending = relative_to(match.wanted.name, parent)
        stored_name = full_name_of(match.stored)
        if ending and f"/{stored_name}".endswith(f"/{ending}"):
            stored_parent = stored_name.removesuffix(ending).rstrip("/")
            if theirs := _within(stored_parent, source.all):
                return _pair(lookup, _within(parent, self.lookups), theirs)
        return _pair(lookup, self.lookups, source.all)

    def _readers_of(self, lookup: _LiveLookup) -> list[_Reader]:
        """Return the readers, looking first beside the lookup and then beside each layer around it."""
        layers = dict(self._model.layers)
        scope = lookup.scope or ""
        while scope:
            key = id(layers.get(scope))
            if readers := self._wired_readers(lookup, key):
                return readers
            scope = scope.rpartition("/")[0]
            if key in self._wiring:
                continue
            around = [each for each in self._model.variables if relative_to(each.name, scope)]
            if likely := self._likely_readers(lookup, around):
                return [_Reader([variable], None) for variable in likely]
        return []

    def _wired_readers(self, lookup: _LiveLookup, key: int) -> list[_Reader]:
        """Follow a layer's output as far as the layers that mix its positions by a matrix."""
        is_inverted = getattr(lookup.holder, "invert", False)
        follow = self._wiring.upstream_of if is_inverted else self._wiring.downstream_of
        readers = []
        for other in follow(key, self._has_matrix):
            variables = self._variables_of(other)
            if self._has_matrix(other) and not is_inverted:
                matrices = [variable for variable in variables if len(variable.shape) > 1]
                variables = self._likely_readers(lookup, matrices) or matrices
            if variables:
                readers.append(_Reader(variables, id(self._layers[other])))  # type: ignore[index]
        return readers

    def _likely_readers(self, lookup: _LiveLookup, variables: Sequence[LiveVariable]) -> list[LiveVariable]:
        """Return the matrices that could read a lookup, where only their layers and shapes can tell."""
        matrices = [variable for variable in variables if len(variable.shape) > 1]
        if getattr(lookup.holder, "invert", False):
            return [matrix for matrix in matrices if lookup.size in matrix.shape]
        embeddings = [key for key, layer in self._layers.items() if derives_from(layer, "Embedding")]
        of_embeddings = {variable for key in embeddings for variable in self._variables_of(key)}
        gives_indices = lookup.holder.output_mode == "int"
        large_enough = [matrix for matrix in matrices if matrix.shape[-2] >= lookup.size]
        # Indices go into an Embedding, and the other modes' vectors into any other layer.
        fitting = [matrix for matrix in large_enough if (matrix in of_embeddings) == gives_indices]
        if gives_indices and any(map(lookup.has_size_of, fitting)):
            # Where the lookup has a table of its own size, one of another lookup's size is that one's.
            return [table for table in fitting if lookup.has_size_of(table) or not self._sized_like(table)]
        return fitting or large_enough

    def _sized_like(self, table: LiveVariable) -> list[_LiveLookup]:
        return [lookup for lookup in self.lookups if lookup.has_size_of(table)]

    def reads_another(self, table: LiveVariable, lookup: _LiveLookup, resize: ResizeRule) -> bool:
        """Tell whether `resize` suggests that a table which might read a lookup does not.

        That is so if the user has moved other tables to the lookup's tokens, and left this one. But if more
        tables of the lookup's size are left than other lookups account for, one has been overlooked.
        """
        if lookup.kind != VOCABULARY or not resize.moves_to(lookup.items or []):
            return False
        if not lookup.has_size_of(table):
            return True
        tables = [each for reader in self._readers_of(lookup) for each in reader.variables]
        left = [each for each in tables if lookup.has_size_of(each) and not resize.singles_out(each.names)]
        others = [each for each in self._sized_like(table) if not resize.moves_to(each.items or [])]
        return len(left) <= len(others)

    def _variables_of(self, key: Any) -> list[LiveVariable]:
        weights = getattr(self._layers.get(key), "weights", ())
        found = (self._variables.get(id(shards_in(weight)[0])) for weight in weights)
        return [variable for variable in found if variable]

    def _has_matrix(self, key: Any) -> bool:
        return any(len(variable.shape) > 1 for variable in self._variables_of(key))


def _within(scope: str, lookups: Sequence[Any]) -> list[Any]:
    return [lookup for lookup in lookups if relative_to(lookup.scope or "", scope) is not None]


def _has_lookups(model: LiveModel) -> bool:
    return any(is_lookup(layer) for _, layer in model.layers)


def doubts_about_lookups(
    model: LiveModel, matches: Sequence[Match], scope: ScopeRule, resize: ResizeRule
) -> dict[LiveVariable, str]:
    """Doubt the variables that were trained for another vocabulary or other bins than the model has."""
    if not _has_lookups(model):
        return {}
    known = _ModelLookups(model, matches)
    doubts = {}
    for lookup in known.lookups:
        for reader, behind in known.matches_behind(lookup):
            if any(is_named(match, scope, resize) for match in behind):
                continue
            if reader.key is None and known.reads_another(behind[0].target, lookup, resize):
                continue
            pairing = known.pair(lookup, reader, behind[0])
            if _overlap_keeps_tokens(lookup, pairing.stored, behind[0], resize):
                continue
            stays_behind = _lacks_contents(lookup, pairing.stored) and _source_for(lookup, scope) is None
            if pairing.differs or stays_behind:
                for match in behind:
                    doubts[match.target] = f"{_doubt_about(lookup)}; {_advice(lookup, match.target)}"
    return doubts


def _overlap_keeps_tokens(live: _LiveLookup, stored: Lookup | None, match: Match, resize: ResizeRule) -> bool:
    """Tell whether "overlap" resizes an Embedding whose vocabulary has only grown or shrunk at its end."""
    if resize.way_for(match.target.names) != OVERLAP or not derives_from(match.wanted.owner, "Embedding"):
        return False
    if live.kind != VOCABULARY or live.is_empty or not (live.items and stored and stored.items):
        return False
    shared = slice(live.special_count, min(len(live.items), len(stored.items)))
    return live.items[shared] == stored.items[shared]


def _advice(lookup: _LiveLookup, variable: LiveVariable) -> str:
    moving = f"move its rows with resize={{{variable.name!r}: weightsvc.Vocabulary(old, new)}}, "
    return (
        f"give that layer the stored {_WORDS[lookup.kind]}, {moving if lookup.kind == VOCABULARY else ''}or "
        "name the variable in `scope` to take it as it is"
    )


def _source_for(lookup: _LiveLookup, scope: ScopeRule) -> Checkpoint | None:
    """Return the source to which `scope` leads a lookup layer, or None if it leaves that alone."""
    if not scope.locates_scopes:
        return scope.sources[0]
    address = scope.locate(lookup.scope or "")
    return address.checkpoint if address else None


def plan_lookups(plan: Plan) -> OtherState:
    """Return the contents to give the model's lookups, and warnings about those that cannot be checked."""
    if not _has_lookups(plan.model):
        return OtherState()
    known = _ModelLookups(plan.model, plan.matched)
    to_assign, notes = [], []
    unchecked: dict[tuple[Checkpoint, str], list[_LiveLookup]] = {}
    for lookup in known.lookups:
        source = _source_for(lookup, plan.scope)
        behind = list(known.matches_behind(lookup))
        matches = [match for _, of_reader in behind for match in of_reader]
        # A Vocabulary has moved the weights to the tokens that the lookup has now.
        if any(match.move and match.move.axis is not None for match in matches):
            continue
        if behind:
            reader, [match, *_] = behind[0]
            pairing = known.pair(lookup, reader, match)
            is_settled = is_named(match, plan.scope, plan.options.resize)
            if not is_settled and _is_unchecked(lookup, pairing, known.source_of(match.checkpoint)):
                unchecked.setdefault((match.checkpoint, lookup.kind), []).append(lookup)
        elif source is not None:
            pairing = _pair(lookup, known.lookups, known.source_of(source).all)
        else:
            continue
        is_restored = source is not None and not pairing.differs
        if is_restored and pairing.stored and _lacks_contents(lookup, pairing.stored):
            to_assign.append(StateToAssign([], functools.partial(_fill, lookup, pairing.stored, plan.model)))
            notes.append(f"{lookup.scope!r} got the contents that the source has for that lookup layer.")
    warnings = [_describe_unchecked(lookups, each) for (each, _), lookups in unchecked.items()]
    return OtherState(to_assign, warnings, notes)


def _fill(live: _LiveLookup, stored: Lookup, model: LiveModel, _arrays: object) -> None:
    """Give a lookup layer the contents of a stored one."""
    holder = live.holder
    if live.summary and stored.summary:
        holder.summary.assign(stored.summary)
        holder.finalize_state()
    elif live.kind == BOUNDARIES:
        holder.bin_boundaries = stored.items
    else:
        _fill_vocabulary(live, stored)
    forget_traces(layer for _, layer in model.layers)


def _fill_vocabulary(live: _LiveLookup, stored: Lookup) -> None:
    holder, tokens = live.holder, list(live.items or ())
    if live.is_empty:
        tokens += (stored.items or [])[live.special_count :]
    if holder.vocabulary_dtype != "string":
        tokens = list(map(int, tokens))
    # With `pad_to_max_tokens`, the idf weights are followed by zeros, which the layer adds itself.
    has_weights = holder.output_mode == "tf_idf"
    idf_weights = _as_floats(stored.idf_weights)[: len(tokens)] if has_weights else None
    holder.set_vocabulary(tokens, idf_weights=idf_weights)
