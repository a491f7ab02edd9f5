"""Messages that are weighted by distance: the step that GravNet uses too, and the layer that repeats it."""

from collections.abc import Iterable
from typing import Any

import keras
import tensorflow as tf

from weightsvc._base.errors import MismatchError
from weightsvc._gnn.layers.batches import layout_of
from weightsvc._gnn.layers.common import checked_widths, on_tensorflow, shapes_of, spec_like
from weightsvc._gnn.layers.masks import first_mask, mask_for, symbolic_mask_for, with_mask
from weightsvc.ops import accumulate_knn
from weightsvc.ops._backend import Choice, check_choice

# Trained weights depend on this value.
_DECAY_PER_SQUARED_DISTANCE = 10.0


def distance_weights(distsq: tf.Tensor) -> tf.Tensor:
    """Return the weight of a message from a neighbour at this squared distance."""
    return tf.exp(-_DECAY_PER_SQUARED_DISTANCE * distsq)


def collect_messages(
    features: tf.Tensor, indices: tf.Tensor, distsq: tf.Tensor, backend: Choice
) -> tf.Tensor:
    """Return the weighted mean and max of the neighbours' features, each minus the point's own features."""
    weights = tf.cast(distance_weights(distsq), features.dtype)
    return accumulate_knn(weights, features, indices, backend=backend) - tf.tile(features, [1, 2])


@keras.saving.register_keras_serializable(package="weightsvc")
class DistanceWeightedMessagePassing(keras.layers.Layer):  # type: ignore[misc]
    """Passes further rounds of messages over the graph that a GravNet has found.

    Call it on `[x, indices, distsq]`, the last two from `GravNet(return_graph=True)` or `select_knn`. The
    result holds every round's messages and then `x`: its width is `2 * sum(units) + F`. Masks work as in
    GravNet: a masked point sends no messages, even where `indices` lists it.

    Its weights belong to the Dense sublayers `features_0`, `features_1` and so on.

    Args:
        units: The width of the messages in each round.
        backend: "tensorflow" to use stock ops only, which XLA can compile.
    """

    def __init__(self, units: int | Iterable[int], *, backend: Choice = None, **kwargs: Any) -> None:
        super().__init__(**{"autocast": False, **kwargs})
        check_choice(backend)
        self.units = checked_widths("units", units)
        self.backend = backend
        self.supports_jit = backend == "tensorflow"
        self.supports_masking = True
        self.rounds = [
            keras.layers.Dense(width, activation="relu", name=f"features_{number}", dtype=self.dtype_policy)
            for number, width in enumerate(self.units)
        ]

    def build(self, input_shape: Any) -> None:
        width = self._x_shape(input_shape)[-1]
        if width is None:
            raise MismatchError(f"{self.name} needs to know the width of x, but got {input_shape}.")
        for dense in self.rounds:
            dense.build((None, width))
            width = 2 * dense.units

    @on_tensorflow
    def call(self, inputs: Any, mask: Any = None) -> Any:
        self._x_shape(shapes_of(inputs))
        x, indices, distsq = inputs
        mask = mask_for(self.name, inputs, mask)
        layout = layout_of(x, mask)
        indices = layout.flatten_indices(indices)
        distsq = layout.flatten(distsq, "distsq")
        x = tf.cast(layout.flatten(x, "x"), self.compute_dtype)
        messages = []
        latest = x
        for dense in self.rounds:
            latest = collect_messages(dense(latest), indices, distsq, self.backend)
            messages.append(latest)
        return with_mask(layout.unflatten(tf.concat([*messages, x], axis=1)), mask)

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        return first_mask(previous_mask)

    def compute_output_shape(self, input_shape: Any) -> Any:
        *points, width = self._x_shape(input_shape)
        return (*points, None if width is None else 2 * sum(self.units) + width)

    def compute_output_spec(self, inputs: Any, mask: Any = None) -> Any:
        spec = spec_like(inputs, self.compute_output_shape(shapes_of(inputs)), self.compute_dtype)
        return with_mask(spec, symbolic_mask_for(self.name, inputs, mask))

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "units": list(self.units), "backend": self.backend}

    def _x_shape(self, input_shape: Any) -> tuple[int | None, ...]:
        """Return the shape of x. Raise unless the inputs are three matrices or three batches."""
        match input_shape:
            case [[_, _] as shape, [_, _], [_, _]] | [[_, _, _] as shape, [_, _, _], [_, _, _]]:
                return tuple(shape)
        raise MismatchError(
            f"{self.name} takes [x, indices, distsq] with shapes [V, F], [V, K] and [V, K], or batches of "
            f"them, but got {input_shape}."
        )
