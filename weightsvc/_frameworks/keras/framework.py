"""The framework of Keras 3, on any of its back ends, and of tf-keras."""

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

import keras

from weightsvc._checkpoint.boxes import Box
from weightsvc._checkpoint.checkpoint import Checkpoint
from weightsvc._checkpoint.dtypes import Array
from weightsvc._checkpoint.memory import entries_for
from weightsvc._checkpoint.remote import RemoteArray
from weightsvc._frameworks.keras.backends import backend_of, is_on_tensorflow
from weightsvc._frameworks.keras.conventions import KerasConventions
from weightsvc._frameworks.keras.kinds import is_keras_layer
from weightsvc._frameworks.keras.layers import refresh_normalizations, walk_layers
from weightsvc._frameworks.keras.lookups import lookups_to_save, plan_lookups
from weightsvc._frameworks.keras.optimizer import plan_optimizers, plan_optimizers_that_fit
from weightsvc._frameworks.keras.probe import record_batch, replay
from weightsvc._frameworks.keras.state import keras_state
from weightsvc._frameworks.keras.tables import plan_tables, tables_to_save
from weightsvc._frameworks.keras.variables import (
    aliases_in,
    global_leaf_of,
    present_value,
    remote_of,
    walk_collection,
)
from weightsvc._frameworks.nests.leaves import Shard
from weightsvc._restore.framework import (
    Assignments,
    Extras,
    Framework,
    OtherState,
    ProcessGroup,
    StateToAssign,
)
from weightsvc._restore.layouts import LayoutRule
from weightsvc._restore.matching import Conventions
from weightsvc._restore.model import LiveModel, LiveVariable
from weightsvc._restore.plan import Plan
from weightsvc._restore.verify import LayerCheck


class Keras(Framework):
    def claims(self, what: object) -> bool:
        if is_keras_layer(what):
            return True
        if is_on_tensorflow():
            # There, Keras's variables may be mixed with TensorFlow's own, so that framework takes them.
            return False
        if isinstance(what, Mapping):
            what = list(what.values())
        items = what if isinstance(what, list | tuple) else [what]
        return bool(items) and all(isinstance(item, keras.Variable) for item in items)

    def walk(self, what: Any) -> LiveModel:
        if not is_keras_layer(what):
            return walk_collection(what)
        if is_on_tensorflow(what):
            from weightsvc._frameworks.tensorflow.modules import require_eager

            require_eager(what)
        return walk_layers(what)

    def local_shards(self, variable: LiveVariable) -> Mapping[Box, Any]:
        leaf = global_leaf_of(variable.first_shard)
        return leaf.shards() if leaf else variable.shards

    def read(self, shard: Any) -> Array:
        if isinstance(shard, Shard):
            return shard.leaf.read(shard.box)
        return present_value(shard)

    def remote(self, shard: Any) -> RemoteArray | None:
        return remote_of(shard)

    def assign(self, what: Any, model: LiveModel, values: Assignments) -> Any:
        backend = backend_of(what)
        values = backend.joined(values)
        # All arrays are converted before any is assigned. Shards may share one, since TensorFlow and JAX
        # copy before they write, and PyTorch copies now.
        tensors = [(shard, backend.to_value(array)) for shard, array in values]
        for shard, tensor in tensors:
            backend.assign(shard, tensor)
        refresh_normalizations(model, [shard for shard, _ in values])
        return what

    def conventions(self, what: Any, model: LiveModel, layouts: LayoutRule) -> Conventions:
        if is_keras_layer(what):
            return KerasConventions(what, model, layouts)
        return Conventions(model, layouts)

    def plan_other_state(self, what: Any, plan: Plan) -> OtherState:
        state = plan_lookups(plan).joined(plan_tables(plan.model, plan.scope))
        return state.joined(plan_optimizers_that_fit(what, plan))

    def plan_optimizer(self, what: Any, plan: Plan) -> list[StateToAssign]:
        return plan_optimizers(what, plan)

    def layers_in(self, what: Any, model: LiveModel) -> Iterable[object]:
        return [layer for _, layer in model.layers]

    def names_contents(self, container: Any) -> bool:
        return not isinstance(container, Mapping)

    def process_group(self, what: Any) -> ProcessGroup | None:
        return backend_of(what).process_group(self, what, "save")

    def restoring_group(self, what: Any) -> ProcessGroup | None:
        return backend_of(what).process_group(self, what, "restore")

    def extras(self, what: Any, model: LiveModel) -> Extras:
        if is_keras_layer(what):
            state = keras_state(what, model)
            lookups = entries_for(lookups_to_save(model), hidden=True)
            return dataclasses.replace(state, hidden={**state.hidden, **lookups, **tables_to_save(model)})
        return Extras(aliases=aliases_in(model))

    def makes_graphs(self, what: Any) -> bool:
        # Nothing is traced here. A back end without graphs returns None for any callable.
        return backend_of(what).traced(what) is not None

    def record_probe(self, what: Any, batch: Any) -> dict[str, Any]:
        if not is_keras_layer(what):
            return super().record_probe(what, batch)
        return record_batch(what, batch)

    def replay_probe(
        self, what: Any, checkpoint: Checkpoint, tolerance: float | None
    ) -> dict[str, LayerCheck]:
        if not is_keras_layer(what):
            return super().replay_probe(what, checkpoint, tolerance)
        return replay(what, checkpoint, tolerance)


FRAMEWORK = Keras()
