"""GravNet, the layer that learns in which space to look for neighbours."""

from typing import Any

import keras
import tensorflow as tf

from weightsvc._base.errors import MismatchError
from weightsvc._frameworks.keras.event_batches import PLAIN, Meaning, indices_into
from weightsvc._gnn.layers.batches import layout_of
from weightsvc._gnn.layers.common import (
    checked_count,
    on_tensorflow,
    points_and_splits,
    points_shape,
    shapes_of,
    spec_like,
    turn_tf32_off,
)
from weightsvc._gnn.layers.masks import first_mask, mask_for, symbolic_mask_for, with_mask
from weightsvc._gnn.layers.message_passing import collect_messages
from weightsvc.ops import select_knn
from weightsvc.ops._backend import Choice, check_choice
from weightsvc.ops._indices import as_int64


class _Projection(keras.layers.Dense):  # type: ignore[misc]
    """A Dense without bias that sums in float64.

    So the neighbours of a point depend neither on the order in which a CPU sums nor on TF32.
    """

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        exact = tf.matmul(tf.cast(inputs, tf.float64), tf.cast(self.kernel, tf.float64))
        return tf.cast(exact, self.compute_dtype)


@keras.saving.register_keras_serializable(package="weightsvc")
class GravNet(keras.layers.Layer):  # type: ignore[misc]
    """Learns a space for the points, and passes messages between those that are near in it.

    The layer of Qasim, Kieseler, Iiyama and Pierini (2019), as HGCalML computes it. Call it on
    `[x, row_splits]`: `x` is [V, F], the points of all events, and `row_splits` holds where each event
    starts, and then V. The result is [V, n_filters]. Or call it on a batch [B, V, F], which is either a
    RaggedTensor or padded. The result is then a batch too.

    A mask has the shape of `x` without its last axis. It comes with `x`, or as the argument `mask`. Masked
    points are nobody's neighbours, and their results are zero.

    Its weights belong to three Dense sublayers: `features`, `coordinates` (no bias) and `output`.

    Args:
        n_neighbours: How many neighbours a point hears from, not counting itself.
        n_dimensions: The dimensions of the learned space.
        n_filters: The width of the result.
        n_propagate: The width of a message.
        return_graph: Return `(result, coordinates, indices, distsq)`. The last two come from
            `select_knn`, and include the point itself. In a batch, indices count from their event's start.
        backend: "tensorflow" to use stock ops only, which XLA can compile.
    """

    def __init__(
        self,
        n_neighbours: int,
        n_dimensions: int,
        n_filters: int,
        n_propagate: int,
        *,
        return_graph: bool = False,
        backend: Choice = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**{"autocast": False, **kwargs})
        self.supports_masking = True
        check_choice(backend)
        turn_tf32_off()
        self.n_neighbours = checked_count("n_neighbours", n_neighbours)
        self.n_dimensions = checked_count("n_dimensions", n_dimensions)
        self.n_filters = checked_count("n_filters", n_filters)
        self.n_propagate = checked_count("n_propagate", n_propagate)
        self.return_graph = return_graph
        self.backend = backend
        # On a GPU Keras turns XLA on by itself, unless a layer objects.
        self.supports_jit = backend == "tensorflow"

        # Saved files hold the names of these attributes and layers. Keras reserves the attribute `output`.
        dense, policy = keras.layers.Dense, self.dtype_policy
        self.features_dense = dense(self.n_propagate, activation="relu", name="features", dtype=policy)
        # Coordinates ignore mixed precision, since half types have too few digits to tell near points apart.
        self.coordinates_dense = _Projection(
            self.n_dimensions, use_bias=False, name="coordinates", dtype=self.variable_dtype
        )
        self.output_dense = dense(self.n_filters, activation="relu", name="output", dtype=policy)

    def build(self, input_shape: Any) -> None:
        width = points_shape(self.name, input_shape)[-1]
        if width is None:
            raise MismatchError(f"{self.name} needs to know the width of x, but got {input_shape}.")
        self.features_dense.build((None, width))
        self.coordinates_dense.build((None, width))
        self.output_dense.build((None, 2 * self.n_propagate + width))

    @on_tensorflow
    def call(self, inputs: Any, mask: Any = None) -> Any:
        points_shape(self.name, shapes_of(inputs))
        x, row_splits = points_and_splits(inputs)
        mask = mask_for(self.name, [x], mask)
        layout = layout_of(x, mask, row_splits)
        x = layout.flatten(x, "x")
        coordinates = self.coordinates_dense(x)
        indices, distsq = select_knn(
            coordinates,
            self.n_neighbours + 1,
            layout.row_splits,
            direction=layout.direction,
            backend=self.backend,
        )
        x = tf.cast(x, self.compute_dtype)
        # Column 0 is the point itself, which sends no message.
        messages = collect_messages(
            self.features_dense(x), as_int64(indices)[:, 1:], distsq[:, 1:], self.backend
        )
        result = layout.unflatten(self.output_dense(tf.concat([messages, x], axis=1)))
        if not self.return_graph:
            return with_mask(result, mask)
        graph = layout.unflatten(coordinates), layout.unflatten_indices(indices), layout.unflatten(distsq)
        return with_mask((result, *graph), mask)

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        mask = first_mask(previous_mask)
        if self.return_graph and mask is not None:
            return (mask,) * 4
        return mask

    def compute_output_shape(self, input_shape: Any) -> Any:
        points = points_shape(self.name, input_shape)[:-1]
        if not self.return_graph:
            return (*points, self.n_filters)
        widths = (self.n_filters, self.n_dimensions, self.n_neighbours + 1, self.n_neighbours + 1)
        return tuple((*points, width) for width in widths)

    def compute_output_spec(self, inputs: Any, mask: Any = None) -> Any:
        shapes = self.compute_output_shape(shapes_of(inputs))
        x, _ = points_and_splits(inputs)
        mask = symbolic_mask_for(self.name, [x], mask)
        if not self.return_graph:
            return with_mask(spec_like(inputs, shapes, self.compute_dtype), mask)
        dtypes = (self.compute_dtype, self.variable_dtype, "int32", self.variable_dtype)
        specs = tuple(spec_like(inputs, shape, dtype) for shape, dtype in zip(shapes, dtypes, strict=True))
        return with_mask(specs, mask)

    def meaning_of_output(self, number: int, inputs: list[Any], outputs: list[Any]) -> Meaning:
        """Say what the integer output holds, so that the outputs of several batches can be joined."""
        indices = outputs[number]
        if len(indices.shape) == 2:
            return indices_into(indices)
        # In a padded or ragged batch, indices do not depend on the other events.
        return PLAIN

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "n_neighbours": self.n_neighbours,
            "n_dimensions": self.n_dimensions,
            "n_filters": self.n_filters,
            "n_propagate": self.n_propagate,
            "return_graph": self.return_graph,
            "backend": self.backend,
        }
