"""Keras 3 on TensorFlow, and tf-keras.

`keras.ops` is avoided here, since Keras 3 may be on another back end while a model of tf-keras runs.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from weightsvc._checkpoint.checkpoint import Variable
from weightsvc._checkpoint.dtypes import Array
from weightsvc._frameworks.keras.backends.base import ROUNDING, Backend, Run
from weightsvc._frameworks.tensorflow.parameter_servers import placement_of
from weightsvc._frameworks.tensorflow.tensors import (
    Staged,
    assign_staged,
    is_on_a_server,
    shards_of,
    to_tensor,
    to_value,
)
from weightsvc._frameworks.tensorflow.workers import workers_of
from weightsvc._restore.framework import Framework, ProcessGroup


class OnTensorFlow(Backend):
    errors = (ValueError, TypeError, tf.errors.OpError)

    # A chief saves alone unless another worker comes soon, and only a training step makes them keep pace.
    can_meet_before_training = False

    def to_tensor(self, array: Array) -> Any:
        return to_tensor(array)

    def to_value(self, array: Array) -> Any:
        return to_value(array)

    def assign(self, variable: Any, tensor: Any) -> None:
        if isinstance(tensor, Staged):
            assign_staged(shards_of(variable), tensor)
        else:
            variable.assign(tensor)

    def beside(self, weights: Sequence[Any]) -> contextlib.AbstractContextManager[Any]:
        shard = shards_of(weights[0])[0] if weights else None
        if shard is None or not is_on_a_server(shard):
            return contextlib.nullcontext()
        # Any server will do, since it sends a tensor on to another without passing this process.
        scope: contextlib.AbstractContextManager[Any] = tf.device(shard.device)
        return scope

    def stager_for(self, variable: Any) -> Callable[[Variable], Any] | None:
        placement = placement_of(shards_of(variable))
        return placement.stage_stored if placement else None

    def process_group(self, framework: Framework, model: Any, verb: str) -> ProcessGroup | None:
        return workers_of(framework, model, verb)

    def is_eager(self, values: Any) -> bool:
        return bool(tf.executing_eagerly())

    @contextlib.contextmanager
    def full_precision(self) -> Iterator[None]:
        was_enabled = tf.config.experimental.tensor_float_32_execution_enabled()
        tf.config.experimental.enable_tensor_float_32_execution(False)
        try:
            yield
        finally:
            tf.config.experimental.enable_tensor_float_32_execution(was_enabled)

    def traced(self, run: Run) -> Run:
        # Calling the tf.function would make TensorFlow warn that one function is traced again for each layer.
        return lambda inputs: tf.function(run).get_concrete_function(inputs)(inputs)

    def _as_tensor(self, value: Any) -> Any:
        return value if tf.is_tensor(value) else tf.convert_to_tensor(value)

    def flatten(self, structure: Any, *, expand_ragged: bool = False) -> list[Any]:
        return list(tf.nest.flatten(structure, expand_composites=expand_ragged))

    def pack(self, structure: Any, items: list[Any]) -> Any:
        return tf.nest.pack_sequence_as(structure, items)

    def ragged(self, values: Any, row_splits: Any) -> Any:
        return tf.RaggedTensor.from_row_splits(values, row_splits)

    def recorded_if_near(self, output: Any, recorded: Any) -> Any:
        is_float32 = all(isinstance(x, tf.Tensor) and x.dtype == tf.float32 for x in (output, recorded))
        if not (is_float32 and output.shape.is_compatible_with(recorded.shape)):
            return output
        differences = tf.abs(tf.ensure_shape(output, recorded.shape) - recorded)
        is_near = tf.reduce_all(differences <= ROUNDING * tf.reduce_max(tf.abs(recorded)))
        return tf.where(is_near, recorded, output)


BACKEND = OnTensorFlow()
