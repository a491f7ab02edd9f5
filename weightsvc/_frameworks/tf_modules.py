"""The framework of tf.Module, tf.train.Checkpoint, and lists and mappings of variables.

Any of these may hold Keras's layers or variables, so this module joins what tensorflow/ and keras/ know.
"""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

from weightsvc._base.environment import require_tensorflow

require_tensorflow()

import tensorflow as tf

from weightsvc._base.errors import MismatchError
from weightsvc._checkpoint.dtypes import Array
from weightsvc._checkpoint.memory import entries_for
from weightsvc._frameworks.keras.conventions import warnings_about
from weightsvc._frameworks.keras.kinds import derives_from, is_keras_layer, is_lookup, is_variable
from weightsvc._frameworks.keras.layers import refresh_normalizations
from weightsvc._frameworks.keras.lookups import doubts_about_lookups, lookups_to_save, plan_lookups
from weightsvc._frameworks.keras.matchers.by_object_graph import by_object_graph
from weightsvc._frameworks.keras.variables import (
    NamedVariable,
    aliases_in,
    is_collection,
    join_shards,
    present_value,
    walk_collection,
)
from weightsvc._frameworks.tensorflow import private as tf_private
from weightsvc._frameworks.tensorflow.modules import (
    by_attribute_path,
    plan_module_state,
    require_eager,
    state_to_save,
)
from weightsvc._frameworks.tensorflow.tensors import to_tensor
from weightsvc._restore.framework import Assignments, Extras, Framework, OtherState
from weightsvc._restore.layouts import LayoutRule
from weightsvc._restore.matching import Conventions, Match, Matcher, by_name
from weightsvc._restore.model import LiveModel, LiveVariable
from weightsvc._restore.plan import Plan
from weightsvc._restore.resize import ResizeRule
from weightsvc._restore.scopes import ScopeRule


@dataclass(frozen=True)
class _LiveModule(LiveModel):
    # All that the module holds beside variables, each with its path of attributes.
    objects: Sequence[tuple[str, Any]] = ()


class _ModuleConventions(Conventions):
    def __init__(self, root: Any, model: LiveModel, layouts: LayoutRule) -> None:
        super().__init__(model, layouts)
        self._root = root

    def matchers(self) -> Sequence[Matcher]:
        # A path of attributes is a name, but within a Keras layer it only numbers the sublayers.
        return [functools.partial(by_object_graph, self._root, self.model), by_name]

    def doubts(
        self, matches: Sequence[Match], scope: ScopeRule, resize: ResizeRule
    ) -> Mapping[LiveVariable, str]:
        return doubts_about_lookups(self.model, matches, scope, resize)


class TensorFlowModules(Framework):
    def claims(self, what: object) -> bool:
        return is_collection(what) or isinstance(what, tf.Module | tf.train.Checkpoint)

    def walk(self, what: Any) -> LiveModel:
        require_eager(what)
        model = walk_collection(what) if is_collection(what) else _walk_module(what)
        if not model.variables:
            raise MismatchError(
                f"There are no variables in {model.label}. If it makes them at its first call, call it once."
            )
        return model

    def read(self, shard: Any) -> Array:
        return present_value(shard)

    def assign(self, what: Any, model: LiveModel, values: Assignments) -> Any:
        # All arrays are converted before any is assigned. Shards may share one, since TensorFlow copies
        # before it writes.
        shards = [shard for shard, _ in values]
        tensors = [to_tensor(array) for _, array in values]
        for shard, tensor in zip(shards, tensors, strict=True):
            tf_private.assign(shard, tensor)
        refresh_normalizations(model, shards)
        return what

    def conventions(self, what: Any, model: LiveModel, layouts: LayoutRule) -> Conventions:
        return _ModuleConventions(what, model, layouts)

    def plan_other_state(self, what: Any, plan: Plan) -> OtherState:
        state = plan_module_state(_objects_beside_lookups(plan.model), plan)
        return state._replace(warnings=[*state.warnings, *warnings_about(plan)]).joined(plan_lookups(plan))

    def layers_in(self, what: Any, model: LiveModel) -> Iterable[object]:
        if is_collection(what):
            return ()
        return [what, *(held for _, held in cast(_LiveModule, model).objects)]

    def names_contents(self, container: Any) -> bool:
        return not isinstance(container, Mapping) and any(map(is_variable, container))

    def extras(self, what: Any, model: LiveModel) -> Extras:
        state = state_to_save(_objects_beside_lookups(model), model) | lookups_to_save(model)
        return Extras(aliases=aliases_in(model), hidden=entries_for(state, hidden=True))


FRAMEWORK = TensorFlowModules()


def _walk_module(root: Any) -> _LiveModule:
    label = f"{type(root).__name__} {getattr(root, 'name', 'root')!r}"
    variables, objects = [], []
    for path, held in by_attribute_path(root):
        if is_variable(held):
            variables.append(NamedVariable(path, held))
        else:
            objects.append((path, held))
    layers = [(path, held) for path, held in objects if is_keras_layer(held)]
    # The variables within a lookup layer grow with its contents, and are saved and restored with those.
    lookups = tuple(f"{path}/" for path, layer in layers if is_lookup(layer))
    variables = [variable for variable in variables if not variable.name.startswith(lookups)]
    return _LiveModule(label, join_shards(variables, label), layers=layers, objects=objects)


def _objects_beside_lookups(model: LiveModel) -> list[tuple[str, Any]]:
    """Return what a module holds, but for the insides of Keras's lookup layers.

    Their tables are no state to restore. They hold a vocabulary, or counts that `adapt` has finished with.
    """
    if not isinstance(model, _LiveModule):
        return []
    lookups = tuple(f"{path}/" for path, layer in model.layers if derives_from(layer, "IndexLookup"))
    return [(path, held) for path, held in model.objects if not path.startswith(lookups)]
