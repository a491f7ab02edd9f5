"""The framework of what `tf.saved_model.load` returns, into which a served model's newer weights go.

Such an object is like a tf.Module, with three differences. Keras's layers are gone from it, so their
variables are found by the names that they were made with. It only predicts, so it does not miss what only
training needs. And its functions are traced already, so a restore is refused if the source differs in what
they hold as constants.
"""

import functools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, cast

from weightsvc._base.environment import require_tensorflow

require_tensorflow()

import numpy as np
import tensorflow as tf

from weightsvc._base.names import LOOKUPS
from weightsvc._checkpoint.checkpoint import Checkpoint, whole_of
from weightsvc._checkpoint.dtypes import Array
from weightsvc._formats.tensorflow.frozen import SAVED_MODEL
from weightsvc._formats.tensorflow.newer_weights import (
    SavedVariable,
    find_values,
    holds_vocabulary,
    layer_names_of,
    lines_of,
    statistics_among,
)
from weightsvc._formats.tensorflow.saved_graph import ADAPTING, SavedGraph
from weightsvc._frameworks.keras.stored_lookups import VOCABULARY, StoredLookups
from weightsvc._frameworks.keras.variables import own_name, present_value
from weightsvc._frameworks.tensorflow import private as tf_private
from weightsvc._frameworks.tensorflow.modules import Objects
from weightsvc._frameworks.tensorflow.optimizers import plan_optimizer_state
from weightsvc._frameworks.tensorflow.stateful import plan_stateful
from weightsvc._frameworks.tf_modules import LiveModule, TensorFlowModules
from weightsvc._restore.framework import OtherState
from weightsvc._restore.layouts import LayoutRule
from weightsvc._restore.matching import Answer, Conventions, Excused, Match, Matcher, Search, Wanted, by_name
from weightsvc._restore.model import LiveModel, LiveVariable
from weightsvc._restore.plan import Plan
from weightsvc._restore.resize import ResizeRule
from weightsvc._restore.scopes import ScopeRule


@dataclass(frozen=True)
class _LoadedModel(LiveModule):
    saved: Mapping[LiveVariable, SavedVariable] = field(default_factory=dict)
    # The tables that are filled once, from constants or from a file.
    static_tables: Objects = ()

    @functools.cached_property
    def used(self) -> set[int]:
        """The ids of the handles of all variables and tables that its functions use."""
        functions = [each for _, held in self.objects for each in _traces_of(held)]
        for _, held in self.objects:
            if isinstance(held, Mapping):
                functions += [each for value in held.values() for each in _traces_of(value)]
        return {
            id(tensor)
            for each in functions
            if ADAPTING not in str(each.name)
            for tensor in each.captured_inputs
        }


class _LoadedConventions(Conventions):
    model: _LoadedModel

    def matchers(self) -> Sequence[Matcher]:
        return [self._by_saved_model, by_name]

    def _by_saved_model(self, search: Search) -> Answer:
        """Match the variables that `scope` moves only along with the whole model."""
        groups: dict[tuple[Checkpoint, str], list[Wanted]] = defaultdict(list)
        for wanted in search.wanted:
            our_scope, their_scope = search.scope.prefixes_for(wanted.name) or (wanted.name, "")
            if not our_scope:
                groups[wanted.address.checkpoint, their_scope].append(wanted)
        found, barred = {}, {}
        for (source, scope), group in groups.items():
            values = find_values(list(self.model.saved.values()), source, scope)
            all_stored = set(source.values())
            for wanted in group:
                # What a search by name would find beside these has a number that may have shifted.
                barred[wanted.name] = all_stored
                if stored := values.get(self.model.saved[wanted.variable]):
                    found[wanted.name] = stored
        return Answer(found, barred)

    def excused(self, missing: Sequence[LiveVariable], matched: Sequence[Match]) -> Excused:
        excused = []
        for variable in missing:
            saved = self.model.saved[variable]
            goes_on_training = saved.is_of_optimizer and id(variable.first_shard.handle) in self.model.used
            if saved.is_for_training and not goes_on_training:
                excused.append(variable)
        return Excused(excused)

    def doubts(
        self, matches: Sequence[Match], scope: ScopeRule, resize: ResizeRule
    ) -> Mapping[LiveVariable, str]:
        statistics = statistics_among(list(self.model.saved.values()))
        doubts = {}
        for match in matches:
            live = match.target.first_shard
            is_copied = (
                self.model.saved[match.target] in statistics and id(live.handle) not in self.model.used
            )
            if is_copied and not np.array_equal(match.stored[...], present_value(live)):
                doubts[match.target] = (
                    "other values than the SavedModel's functions hold as constants, so load a new SavedModel"
                )
        return doubts


class LoadedSavedModels(TensorFlowModules):
    def claims(self, what: object) -> bool:
        return tf_private.is_trackable_root(what) and not super().claims(what)

    def walk(self, what: Any) -> LiveModel:
        module = cast(LiveModule, super().walk(what))
        saved = {
            each: SavedVariable(tuple(each.names), own_name(each.first_shard)) for each in module.variables
        }
        layer_names = layer_names_of(saved.values())
        claims = Counter(
            [*layer_names.values(), *(each.name for each in saved if saved[each] not in layer_names)]
        )
        for variable in module.variables:
            name = layer_names.get(saved[variable])
            if name is not None:
                variable.names = [name] if claims[name] == 1 else variable.names[:1]
        tables = dict(module.tables)
        static = [
            (path, held)
            for path, held in module.objects
            if tf_private.initializer_of(held) and path not in tables
        ]
        fields: dict[str, Any] = vars(module) | {
            "label": "the loaded SavedModel",
            "stateful": [*module.stateful, *dict(static)],
        }
        return _LoadedModel(**fields, saved=saved, static_tables=static)

    def conventions(self, what: Any, model: LiveModel, layouts: LayoutRule) -> Conventions:
        return _LoadedConventions(model, layouts)

    def plan_other_state(self, what: Any, plan: Plan) -> OtherState:
        model = cast(_LoadedModel, plan.model)
        tables = plan_stateful(model.tables, plan.scope)
        # A lookup layer keeps a table of counts that only `adapt` uses.
        unused = {
            path
            for path, held in model.tables
            if id(getattr(held, "resource_handle", None)) not in model.used
        }
        missing = [(path, reason) for path, reason in tables.missing if path not in unused]
        state = OtherState(tables.to_assign, missing=[*missing, *_differing_tables(model, plan)])
        for path, optimizer in model.optimizers:
            state = state.joined(OtherState(plan_optimizer_state(path, optimizer, plan).to_assign))
        return state


FRAMEWORK = LoadedSavedModels()


def _traces_of(function: Any) -> list[Any]:
    """Return the concrete functions of a loaded function or signature, and none for any other object."""
    if isinstance(function, tf.types.experimental.ConcreteFunction):
        return [function]
    return list(getattr(function, "concrete_functions", ()))


def _constants_of(table: Any) -> Iterator[Array]:
    """Yield the keys and the values that a static table is filled with, or the lines of its file."""
    for trace in _traces_of(tf_private.initializer_of(table)):
        for captured in trace.captured_inputs:
            if captured.dtype != tf.resource and captured.shape.rank:
                yield captured.numpy().reshape(-1)
            elif captured.dtype == tf.string and tf.io.gfile.exists(captured.numpy()):
                yield lines_of(tf.io.read_file(captured).numpy())


def _differing_tables(model: _LoadedModel, plan: Plan) -> Iterator[tuple[str, str]]:
    """Yield the static tables whose contents are not those of the source, each with the reason."""
    tables: dict[Checkpoint, dict[str, list[Array]]] = defaultdict(dict)
    for path, table in model.static_tables:
        address = plan.scope.locate(path)
        if address and (constants := list(_constants_of(table))):
            tables[whole_of(address.checkpoint)][path] = constants
    for source, constants_by_path in tables.items():
        for path in _tables_unlike_those_of(source, constants_by_path):
            yield path, "its vocabulary is a constant, and is not the source's; load a new SavedModel"


def _tables_unlike_those_of(source: Checkpoint, tables: Mapping[str, list[Array]]) -> list[str]:
    """Return the paths of the loaded SavedModel's tables whose contents differ from the source's."""
    vocabularies = [
        each.items for each in StoredLookups(source).all if each.kind == VOCABULARY and each.items
    ]
    if SAVED_MODEL in source.files and LOOKUPS not in source:
        theirs = list(SavedGraph(source).constants())
        return [path for path, ours in tables.items() if not all(_is_among(each, theirs) for each in ours)]
    lacking = [
        each for each in vocabularies if not any(holds_vocabulary(ours, each) for ours in tables.values())
    ]
    if not lacking:
        return []
    return [
        path
        for path, ours in tables.items()
        if not any(holds_vocabulary(ours, each) for each in vocabularies)
    ]


def _is_among(array: Array, others: Iterable[Array]) -> bool:
    return any(other.dtype == array.dtype and np.array_equal(array, other) for other in others)
