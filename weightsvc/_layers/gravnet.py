"""GravNet."""

import numbers
from typing import Any

import keras
import tensorflow as tf

from weightsvc._core.errors import FormatError, MismatchError
from weightsvc._layers.messages import collect_messages
from weightsvc.ops import select_knn
from weightsvc.ops._backend import Choice, check_choice

_Shape = tuple[int | None, ...]


@keras.saving.register_keras_serializable(package="weightsvc")
class GravNet(keras.layers.Layer):  # type: ignore[misc]
    """Learns a space for the points, and passes messages between those that are near in it.

    The layer of Qasim, Kieseler, Iiyama and Pierini (2019), as HGCalML computes it. Call it on
    `[x, row_splits]`: `x` is [V, F], the points of all events, and `row_splits` holds where each event
    starts, and then V. The result is [V, n_filters].

    Its weights belong to three Dense sublayers: `features`, `coordinates` (no bias) and `output`.

    Args:
        n_neighbours: How many neighbours a point hears from, not counting itself.
        n_dimensions: The dimensions of the learned space.
        n_filters: The width of the result.
        n_propagate: The width of a message.
        return_graph: Return `(result, coordinates, indices, distsq)`. The last two come from
            `select_knn`, and include the point itself.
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
        super().__init__(**kwargs)
        check_choice(backend)
        self.n_neighbours = _positive("n_neighbours", n_neighbours)
        self.n_dimensions = _positive("n_dimensions", n_dimensions)
        self.n_filters = _positive("n_filters", n_filters)
        self.n_propagate = _positive("n_propagate", n_propagate)
        self.return_graph = return_graph
        self.backend = backend
        # On a GPU Keras turns XLA on by itself, unless a layer objects.
        self.supports_jit = backend == "tensorflow"

        # Saved files hold both the attributes' names and the layers'. `output` is taken as an attribute.
        dense, policy = keras.layers.Dense, self.dtype_policy
        self.features_dense = dense(self.n_propagate, activation="relu", name="features", dtype=policy)
        self.coordinates_dense = dense(self.n_dimensions, use_bias=False, name="coordinates", dtype=policy)
        self.output_dense = dense(self.n_filters, activation="relu", name="output", dtype=policy)

    def build(self, input_shape: Any) -> None:
        x_shape = self._x_shape(input_shape)
        if x_shape[1] is None:
            raise MismatchError(f"{self.name} needs to know the width of x, but its shape is {x_shape}.")
        self.features_dense.build(x_shape)
        self.coordinates_dense.build(x_shape)
        self.output_dense.build((x_shape[0], 2 * self.n_propagate + x_shape[1]))

    def call(self, inputs: Any) -> Any:
        self._x_shape(tf.nest.map_structure(lambda tensor: tuple(tensor.shape), inputs))
        x, row_splits = inputs
        coordinates = self.coordinates_dense(x)
        indices, distsq = select_knn(coordinates, self.n_neighbours + 1, row_splits, backend=self.backend)
        messages = collect_messages(self.features_dense(x), indices[:, 1:], distsq[:, 1:], self.backend)
        result = self.output_dense(tf.concat([messages, x], axis=1))
        return (result, coordinates, indices, distsq) if self.return_graph else result

    def compute_output_shape(self, input_shape: Any) -> Any:
        points = self._x_shape(input_shape)[0]
        if not self.return_graph:
            return (points, self.n_filters)
        graph = (points, self.n_neighbours + 1)
        return (points, self.n_filters), (points, self.n_dimensions), graph, graph

    def compute_output_spec(self, inputs: Any) -> Any:
        spec = super().compute_output_spec(inputs)
        if not self.return_graph:
            return spec
        result, coordinates, indices, distsq = spec
        return result, coordinates, keras.KerasTensor(indices.shape, "int32"), distsq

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

    def _x_shape(self, input_shape: Any) -> _Shape:
        match input_shape:
            case [[points, width], [_]]:
                return points, width
        raise MismatchError(
            f"{self.name} takes [x, row_splits] with shapes [V, F] and [events + 1], but got {input_shape}."
        )


def _positive(name: str, value: object) -> int:
    if not isinstance(value, numbers.Integral) or int(value) < 1:
        raise FormatError(f"{name} must be a positive integer, but is {value!r}.")
    return int(value)
