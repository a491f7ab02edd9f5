"""Keras 3 on any of its back ends, and tf-keras."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import keras

from weightsvc._checkpoint.checkpoint import Checkpoint
from weightsvc._checkpoint.dtypes import Array
from weightsvc._frameworks.keras.backends import backend_of, is_on_tensorflow
from weightsvc._frameworks.keras.kinds import is_keras_layer
from weightsvc._frameworks.keras.layers import walk_layers
from weightsvc._frameworks.keras.lookups import warn_of_lookups
from weightsvc._frameworks.keras.normalization import refresh_normalizations
from weightsvc._frameworks.keras.optimizer import carry_optimizer, has_optimizer_state
from weightsvc._frameworks.keras.pairing.by_spelling import pair_by_spelling
from weightsvc._frameworks.keras.pairing.by_state_path import pair_by_state_path
from weightsvc._frameworks.keras.probe.record import record_batch
from weightsvc._frameworks.keras.probe.replay import replay
from weightsvc._frameworks.keras.state import keras_state
from weightsvc._frameworks.tensorflow.variables import aliases_in, in_collection, join_shards
from weightsvc._frameworks.values import value_of
from weightsvc._restore.framework import Carried, Extras, Framework
from weightsvc._restore.model import LiveModel
from weightsvc._restore.pairing import Pairing
from weightsvc._restore.plan import Options, Plan
from weightsvc._restore.scopes import ScopeRule
from weightsvc._restore.verify import LayerCheck

_LOOSE = "the variables given"
_OPTIMIZER_LEFT = "The source's optimizer state was left; optimizer=True restores it."


class Keras(Framework):
    def claims(self, what: object) -> bool:
        if is_keras_layer(what):
            return True
        # On TensorFlow, Keras's variables may be mixed with its own, and that framework takes them.
        items = (
            what.values() if isinstance(what, Mapping) else what if isinstance(what, list | tuple) else [what]
        )
        return not is_on_tensorflow() and bool(items) and all(isinstance(x, keras.Variable) for x in items)

    def walk(self, what: Any) -> LiveModel:
        if not is_keras_layer(what):
            return LiveModel(_LOOSE, join_shards(in_collection(what), _LOOSE))
        if is_on_tensorflow(what):
            from weightsvc._frameworks.tensorflow.framework import require_eager

            require_eager(what)
        return walk_layers(what)

    def read(self, shard: Any) -> Array:
        return value_of(shard)

    def assign(self, what: Any, model: LiveModel, values: Sequence[tuple[Any, Array]]) -> Any:
        backend = backend_of(what)
        # Shards may share an array: TensorFlow and JAX copy before they write, and PyTorch copies now.
        for shard, tensor in [(shard, backend.to_tensor(array)) for shard, array in values]:
            backend.assign(shard, tensor)
        refresh_normalizations(model, [shard for shard, _ in values])
        return what

    def extras(self, what: Any, model: LiveModel) -> Extras:
        return keras_state(what, model) if is_keras_layer(what) else Extras(aliases=aliases_in(model))

    def makers_in(self, what: Any, model: LiveModel) -> Iterable[object]:
        return [layer for _, layer in model.layers]

    def pair(self, what: Any, model: LiveModel, rule: ScopeRule) -> Pairing:
        pairing = Pairing()
        if not is_keras_layer(what):
            return pairing
        if is_on_tensorflow(what):
            from weightsvc._frameworks.tensorflow.by_object_graph import pair_by_object_graph

            pair_by_object_graph(what, model, rule, pairing)
        pair_by_state_path(what, model, rule, pairing)
        pair_by_spelling(model, rule, pairing)
        return pairing

    def other_state(self, what: Any, plan: Plan, rule: ScopeRule, options: Options) -> Iterable[Carried]:
        if any(map(has_optimizer_state, rule.sources)):
            plan.notes.append(_OPTIMIZER_LEFT)
        warn_of_lookups(plan, rule, options)
        return ()

    def optimizer_state(self, what: Any, plan: Plan, rule: ScopeRule) -> Carried:
        plan.notes = [note for note in plan.notes if note != _OPTIMIZER_LEFT]
        return carry_optimizer(what, plan, rule)

    def makes_graphs(self, what: Any) -> bool:
        return backend_of(what).traced(what) is not None

    def record_probe(self, what: Any, batch: Any) -> dict[str, Any]:
        return record_batch(what, batch) if is_keras_layer(what) else super().record_probe(what, batch)

    def replay_probe(
        self, what: Any, checkpoint: Checkpoint, tolerance: float | None
    ) -> dict[str, LayerCheck]:
        if not is_keras_layer(what):
            return super().replay_probe(what, checkpoint, tolerance)
        return replay(what, checkpoint, tolerance)


FRAMEWORK = Keras()
