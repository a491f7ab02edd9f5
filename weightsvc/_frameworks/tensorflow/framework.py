"""tf.Module, tf.train.Checkpoint, and collections of variables."""

from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from weightsvc._base.errors import FormatError, MismatchError
from weightsvc._checkpoint.dtypes import Array
from weightsvc._checkpoint.memory import entries_for
from weightsvc._frameworks.keras.kinds import is_keras_layer, is_variable
from weightsvc._frameworks.keras.lookups import warn_of_lookups
from weightsvc._frameworks.keras.normalization import refresh_normalizations
from weightsvc._frameworks.tensorflow import private as tf_private
from weightsvc._frameworks.tensorflow.by_object_graph import pair_by_object_graph
from weightsvc._frameworks.tensorflow.modules import by_attribute_path
from weightsvc._frameworks.tensorflow.other_state import carry_state, state_to_save
from weightsvc._frameworks.tensorflow.tensors import to_tensor
from weightsvc._frameworks.tensorflow.variables import (
    Found,
    aliases_in,
    in_collection,
    is_collection,
    join_shards,
)
from weightsvc._frameworks.values import value_of
from weightsvc._restore.framework import Carried, Extras, Framework
from weightsvc._restore.model import LiveModel
from weightsvc._restore.pairing import Pairing
from weightsvc._restore.plan import Options, Plan
from weightsvc._restore.scopes import ScopeRule


class TensorFlow(Framework):
    """A module may hold Keras layers, so it looks after those too."""

    def claims(self, what: object) -> bool:
        return is_collection(what) or isinstance(what, tf.Module | tf.train.Checkpoint)

    def walk(self, what: Any) -> LiveModel:
        require_eager(what)
        is_loose = is_collection(what)
        label = (
            "the variables given" if is_loose else f"{type(what).__name__} {getattr(what, 'name', 'root')!r}"
        )
        inside = [] if is_loose else list(by_attribute_path(what))
        found = in_collection(what) if is_loose else (Found(*pair) for pair in inside if is_variable(pair[1]))
        variables = join_shards(found, label)
        if not variables:
            raise MismatchError(
                f"There are no variables in {label}. If it makes them at its first call, call it once."
            )
        objects = [pair for pair in inside if not is_variable(pair[1])]
        layers = [pair for pair in objects if is_keras_layer(pair[1])]
        return LiveModel(label, variables, layers=layers, objects=objects)

    def read(self, shard: Any) -> Array:
        return value_of(shard)

    def assign(self, what: Any, model: LiveModel, values: Sequence[tuple[Any, Array]]) -> Any:
        # Shards may share an array: TensorFlow copies before it writes.
        shards, tensors = [shard for shard, _ in values], [to_tensor(array) for _, array in values]
        for shard, tensor in zip(shards, tensors, strict=True):
            tf_private.assign(shard, tensor)
        refresh_normalizations(model, shards)
        return what

    def extras(self, what: Any, model: LiveModel) -> Extras:
        state = {} if is_collection(what) else state_to_save(model)
        return Extras(aliases=aliases_in(model), hidden=entries_for(state, hidden=True))

    def makers_in(self, what: Any, model: LiveModel) -> Iterable[object]:
        inside = () if is_collection(what) else by_attribute_path(what)
        return [what, *(held for _, held in (*model.layers, *inside))]

    def pair(self, what: Any, model: LiveModel, rule: ScopeRule) -> Pairing:
        pair_by_object_graph(what, model, rule, pairing := Pairing())
        return pairing

    def other_state(self, what: Any, plan: Plan, rule: ScopeRule, options: Options) -> Iterable[Carried]:
        warn_of_lookups(plan, rule, options)
        return () if is_collection(what) else list(carry_state(plan, rule))


FRAMEWORK = TensorFlow()


def require_eager(what: object) -> None:
    if not tf.executing_eagerly():
        raise FormatError(
            f"Cannot save or restore a {type(what).__name__} while a graph is being built: it would happen "
            "once, not when the graph runs. Do it outside tf.function, or use restore_initializer."
        )
