"""The framework of tf.Module, tf.train.Checkpoint, and lists and mappings of variables.

Any of these may hold Keras's layers or variables, so this module joins what tensorflow/ and keras/ know.
"""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

from weightsvc._base.environment import require_tensorflow

require_tensorflow()

import tensorflow as tf

from weightsvc._base.errors import MismatchError
from weightsvc._base.names import scopes_of
from weightsvc._checkpoint.checkpoint import Variable
from weightsvc._checkpoint.dtypes import Array
from weightsvc._checkpoint.memory import entries_for
from weightsvc._checkpoint.remote import RemoteArray
from weightsvc._formats.tensorflow.object_graph import is_by_position, node_at, object_graph_of, object_path
from weightsvc._frameworks.keras.in_modules import misplaced_layers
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
    saved_name,
    walk_collection,
)
from weightsvc._frameworks.tensorflow import private as tf_private
from weightsvc._frameworks.tensorflow.modules import Objects, by_attribute_path, full_path_of, require_eager
from weightsvc._frameworks.tensorflow.optimizers import (
    may_make_variables,
    optimizers_among,
    plan_optimizer_state,
)
from weightsvc._frameworks.tensorflow.parameter_servers import remote_array_of
from weightsvc._frameworks.tensorflow.saving import extras_of
from weightsvc._frameworks.tensorflow.stateful import plan_stateful
from weightsvc._frameworks.tensorflow.tensors import to_value
from weightsvc._frameworks.tensorflow.workers import workers_of
from weightsvc._restore.framework import (
    Assignments,
    Extras,
    Framework,
    OtherState,
    ProcessGroup,
    StateToAssign,
)
from weightsvc._restore.layouts import LayoutRule
from weightsvc._restore.matching import (
    Ambiguity,
    Answer,
    Conventions,
    Match,
    Matcher,
    Outcome,
    Search,
    Wanted,
    by_name,
    find_each,
)
from weightsvc._restore.model import LiveModel, LiveVariable
from weightsvc._restore.plan import Plan
from weightsvc._restore.resize import ResizeRule
from weightsvc._restore.scopes import ScopeRule


@dataclass(frozen=True)
class LiveModule(LiveModel):
    # All that the module holds beside variables, each with its path of attributes.
    objects: Objects = ()
    # Those of them that are optimizers, and those that save tensors of their own, as a table does.
    optimizers: Objects = ()
    tables: Objects = ()


class _ModuleConventions(Conventions):
    def __init__(self, root: Any, model: LiveModel, layouts: LayoutRule) -> None:
        super().__init__(model, layouts)
        self._root = root

    def matchers(self) -> Sequence[Matcher]:
        # A path of attributes is a name, but within a Keras layer it only numbers the sublayers.
        return [functools.partial(by_object_graph, self._root, self.model), by_name, _by_other_path]

    def doubts(
        self, matches: Sequence[Match], scope: ScopeRule, resize: ResizeRule
    ) -> Mapping[LiveVariable, str]:
        return doubts_about_lookups(self.model, matches, scope, resize)

    def ambiguities(self, outcome: Outcome) -> Sequence[Ambiguity]:
        return list(misplaced_layers(outcome, self.model))


class TensorFlowModules(Framework):
    def claims(self, what: object) -> bool:
        if is_collection(what) or isinstance(what, tf.Module | tf.train.Checkpoint):
            return True
        return tf_private.is_trackable_root(what) and _is_keras_optimizer(what)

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

    def remote(self, shard: Any) -> RemoteArray | None:
        return remote_array_of(shard)

    def assign(self, what: Any, model: LiveModel, values: Assignments) -> Any:
        # All arrays are converted before any is assigned. Shards may share one, since TensorFlow copies
        # before it writes.
        shards = [shard for shard, _ in values]
        tensors = [to_value(array) for _, array in values]
        for shard, tensor in zip(shards, tensors, strict=True):
            tf_private.assign(shard, tensor)
        refresh_normalizations(model, shards)
        return what

    def conventions(self, what: Any, model: LiveModel, layouts: LayoutRule) -> Conventions:
        return _ModuleConventions(what, model, layouts)

    def plan_other_state(self, what: Any, plan: Plan) -> OtherState:
        model, states = plan.model, [plan_lookups(plan)]
        if isinstance(model, LiveModule):
            states += [plan_optimizer_state(path, optimizer, plan) for path, optimizer in model.optimizers]
            states += [plan_stateful(model.tables, plan.scope), _plan_unbuilt(model, plan)]
        return functools.reduce(OtherState.joined, states)

    def plan_optimizer(self, what: Any, plan: Plan) -> list[StateToAssign]:
        if isinstance(plan.model, LiveModule) and "" in dict(plan.model.optimizers):
            # It is an optimizer itself, so all its state is planned already.
            return []
        return super().plan_optimizer(what, plan)

    def layers_in(self, what: Any, model: LiveModel) -> Iterable[object]:
        if is_collection(what):
            return ()
        return [what, *(held for _, held in cast(LiveModule, model).objects)]

    def names_contents(self, container: Any) -> bool:
        return not isinstance(container, Mapping) and any(map(is_variable, container))

    def process_group(self, what: Any) -> ProcessGroup | None:
        return workers_of(self, what, "save")

    def restoring_group(self, what: Any) -> ProcessGroup | None:
        return workers_of(self, what, "restore")

    def extras(self, what: Any, model: LiveModel) -> Extras:
        extras = Extras()
        if isinstance(model, LiveModule):
            own_names = {variable: saved_name(variable.first_shard) for variable in model.variables}
            extras = extras_of(what, model, own_names, {path for path, _ in model.tables})
        hidden = {**extras.hidden, **entries_for(lookups_to_save(model), hidden=True)}
        return dataclasses.replace(extras, aliases=aliases_in(model), hidden=hidden)


FRAMEWORK = TensorFlowModules()


def _walk_module(root: Any) -> LiveModule:
    label = f"{type(root).__name__} {getattr(root, 'name', 'root')!r}"
    variables, objects = [], []
    for path, held in by_attribute_path(root):
        if is_variable(held):
            variables.append(NamedVariable(path, held))
        else:
            objects.append((path, held))
    layers = [(path, held) for path, held in objects if is_keras_layer(held)]
    # The variables and tables within a lookup layer are saved and restored as its contents, if at all.
    lookups = tuple(f"{path}/" for path, layer in layers if is_lookup(layer))
    variables = [variable for variable in variables if not variable.name.startswith(lookups)]
    beside_lookups = [(path, held) for path, held in [("", root), *objects] if not path.startswith(lookups)]
    tables = [(path, held) for path, held in beside_lookups if tf_private.has_own_state(held)]
    optimizers = [("", root)] if _is_optimizer_itself(root, objects) else optimizers_among(objects)
    growing = [path for path, optimizer in optimizers if may_make_variables(optimizer)]
    return LiveModule(
        label,
        join_shards(variables, label),
        layers=layers,
        stateful=[*growing, *(path for path, _ in tables if path)],
        objects=objects,
        optimizers=optimizers,
        tables=tables,
    )


def _is_keras_optimizer(what: object) -> bool:
    """Tell whether it is an optimizer of Keras 3, or one of the newer ones of tf-keras."""
    return derives_from(what, "BaseOptimizer", "_BaseOptimizer")


def _is_optimizer_itself(root: Any, objects: Objects) -> bool:
    """Tell whether the root of these objects is an optimizer, and not a trainer with the same methods."""
    if _is_keras_optimizer(root):
        return True
    if not optimizers_among([("", root)]) or optimizers_among(objects):
        return False
    return not any(isinstance(held, tf.Module) or is_keras_layer(held) for _, held in objects)


def _by_other_path(search: Search) -> Answer:
    """Match a variable that the source's object graph has at its path, but lists under a shorter one."""
    graph_of = functools.cache(object_graph_of)

    def find(wanted: Wanted) -> Variable | None:
        graph, path = graph_of(wanted.address.checkpoint), full_path_of(wanted.address)
        number = node_at(graph, path)
        if number is None or is_by_position(path):
            return None
        return graph[number].variable

    return find_each(search, find)


def _plan_unbuilt(model: LiveModule, plan: Plan) -> OtherState:
    """Return as missing the modules and layers that have no variables yet, though the source holds some."""
    if not (plan.unused and plan.scope.locates_scopes):
        return OtherState()
    names = [name for variable in model.variables for name in variable.names]
    ready = [*model.stateful, *(path for path, layer in model.layers if layer.built or is_lookup(layer))]
    filled = scopes_of([*names, *(f"{path}/" for path in ready)])
    stored = scopes_of(object_path(variable.key) for variable in plan.unused)
    missing = []
    for path, held in model.objects:
        is_empty = path not in filled and (isinstance(held, tf.Module) or is_keras_layer(held))
        address = plan.scope.locate(path) if is_empty else None
        if address and full_path_of(address) in stored:
            missing.append(
                (path, "it has no variables yet, but the source has some; call it once on an input")
            )
    return OtherState(missing=missing)
