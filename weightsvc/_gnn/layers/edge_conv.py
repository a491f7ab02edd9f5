"""EdgeConv, the block of ParticleNet."""

from collections.abc import Iterable
from typing import Any

import keras
import tensorflow as tf

from weightsvc._base.errors import FormatError, MismatchError
from weightsvc._gnn.layers.batches import layout_of
from weightsvc._gnn.layers.common import (
    checked_count,
    checked_widths,
    on_tensorflow,
    points_and_splits,
    points_shape,
    shapes_of,
    spec_like,
    turn_tf32_off,
)
from weightsvc._gnn.layers.masks import first_mask, mask_for, symbolic_mask_for, with_mask
from weightsvc.ops import gather_knn, select_knn
from weightsvc.ops._backend import Choice, check_choice
from weightsvc.ops._indices import as_int64

_POOLINGS = {"mean": tf.reduce_mean, "max": tf.reduce_max}


@keras.saving.register_keras_serializable(package="weightsvc")
class EdgeConv(keras.layers.Layer):  # type: ignore[misc]
    """Runs a small network on each edge to a point's nearest neighbours, and pools the results.

    The block of ParticleNet (Qu and Gouskos, 2020). Call it on `[x, row_splits]`, or on a padded or ragged
    batch, as GravNet. Neighbours are sought in the keyword argument `coords`, which is laid out like `x`, or
    else in `x`. An edge is `[x_i, x_j - x_i]`, and a neighbour that a small event lacks counts as `x_j = 0`.
    The result is `relu(pooled + shortcut(x))`. Masks work as in GravNet, and one on `coords` counts too.

    Its weights belong to the sublayers `dense_0`, `norm_0`, `dense_1`..., and to `shortcut` and
    `shortcut_norm` if the result is not as wide as `x`.

    Args:
        n_neighbours: How many neighbours a point has, not counting itself.
        units: The widths of the network's layers. Each is a Dense without bias, a batch norm and a ReLU.
        pooling: "mean" or "max".
        epsilon: The epsilon of the batch norms.
        backend: "tensorflow" to use stock ops only, which XLA can compile.
    """

    def __init__(
        self,
        n_neighbours: int,
        units: int | Iterable[int],
        *,
        pooling: str = "mean",
        epsilon: float = 1e-5,
        backend: Choice = None,
        **kwargs: Any,
    ) -> None:
        # Half types have too few digits to tell near points apart, so `coords` must keep its type.
        super().__init__(**{"autocast": False, **kwargs})
        check_choice(backend)
        turn_tf32_off()
        if pooling not in tuple(_POOLINGS):
            raise FormatError(f'pooling is {pooling!r:.80}. Pass "mean" or "max".')
        self.n_neighbours = checked_count("n_neighbours", n_neighbours)
        self.units = checked_widths("units", units)
        self.pooling = pooling
        self.epsilon = epsilon
        self.backend = backend
        self.supports_jit = backend == "tensorflow"
        self.supports_masking = True
        # Saved files hold these attributes' names. Older releases of Keras do not save lists within lists.
        self.denses = [self._dense(width, f"dense_{number}") for number, width in enumerate(self.units)]
        self.norms = [self._norm(f"norm_{number}") for number in range(len(self.units))]

    def build(self, input_shape: Any) -> None:
        width = points_shape(self.name, input_shape)[-1]
        if width is None:
            raise MismatchError(f"{self.name} needs to know the width of x, but got {input_shape}.")
        edge_width = 2 * width
        for dense, norm in zip(self.denses, self.norms, strict=True):
            dense.build((None, self.n_neighbours, edge_width))
            edge_width = dense.units
            norm.build((None, self.n_neighbours, edge_width))
        self.has_shortcut = width != self.units[-1]
        if self.has_shortcut:
            self.shortcut = self._dense(self.units[-1], "shortcut")
            self.shortcut_norm = self._norm("shortcut_norm")
            self.shortcut.build((None, width))
            self.shortcut_norm.build((None, self.units[-1]))

    # Keras passes the mask as `inputs_mask` if there are `coords`, which may have one too.
    @on_tensorflow
    def call(
        self,
        inputs: Any,
        coords: Any = None,
        training: bool | None = None,
        mask: Any = None,
        inputs_mask: Any = None,
        coords_mask: Any = None,
    ) -> Any:
        self._check_shapes(inputs, coords)
        x, row_splits = points_and_splits(inputs)
        maskable = [x] if coords is None else [x, coords]
        mask = mask_for(self.name, maskable, mask, inputs_mask, coords_mask)
        layout = layout_of(x, mask, row_splits)
        x = layout.flatten(x, "x")
        coords = x if coords is None else layout.flatten(coords, "coords")
        indices, _ = select_knn(
            tf.stop_gradient(coords),
            self.n_neighbours + 1,
            layout.row_splits,
            direction=layout.direction,
            backend=self.backend,
        )
        x = tf.cast(x, self.compute_dtype)
        # Column 0 is the point itself.
        result = self._convolve(x, as_int64(indices)[:, 1:], layout.kept, training)
        return with_mask(layout.unflatten(result), mask)

    def _convolve(self, x: Any, neighbours: Any, kept: Any, training: bool | None) -> Any:
        """Return the result for rows of points. `kept` is [V, 1], or None if no point is masked."""
        edge_mask = point_mask = None
        if training:
            # Masked points must not count in the batch norms' statistics. The norms get a mask in any case,
            # since without one an empty batch gives NaN.
            edge_mask = tf.ones_like(x[:, :1], tf.bool) if kept is None else kept
            point_mask = edge_mask[:, 0]
        gaps = gather_knn(x, neighbours) - x[:, None]
        edges = tf.concat([tf.tile(x[:, None], [1, self.n_neighbours, 1]), gaps], 2)
        for dense, norm in zip(self.denses, self.norms, strict=True):
            edges = tf.nn.relu(norm(dense(edges), training=training, mask=edge_mask))
        if self.has_shortcut:
            x = self.shortcut_norm(self.shortcut(x), training=training, mask=point_mask)
        return tf.nn.relu(_POOLINGS[self.pooling](edges, 1) + x)

    def compute_mask(self, inputs: Any, previous_mask: Any) -> Any:
        return first_mask(previous_mask)

    def compute_output_shape(self, input_shape: Any) -> Any:
        return (*points_shape(self.name, input_shape)[:-1], self.units[-1])

    def compute_output_spec(
        self, inputs: Any, coords: Any = None, training: bool | None = None, *masks: Any, **named_masks: Any
    ) -> Any:
        self._check_shapes(inputs, coords)
        x, _ = points_and_splits(inputs)
        maskable = [x] if coords is None else [x, coords]
        mask = symbolic_mask_for(self.name, maskable, *masks, *named_masks.values())
        shape = self.compute_output_shape(shapes_of(inputs))
        return with_mask(spec_like(inputs, shape, self.compute_dtype), mask)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "n_neighbours": self.n_neighbours,
            "units": list(self.units),
            "pooling": self.pooling,
            "epsilon": self.epsilon,
            "backend": self.backend,
        }

    def _dense(self, width: int, name: str) -> Any:
        return keras.layers.Dense(width, use_bias=False, name=name, dtype=self.dtype_policy)

    def _norm(self, name: str) -> Any:
        return keras.layers.BatchNormalization(epsilon=self.epsilon, name=name, dtype=self.dtype_policy)

    def _check_shapes(self, inputs: Any, coords: Any) -> None:
        shape = points_shape(self.name, shapes_of(inputs))
        if coords is not None and not tf.TensorShape(shape[:-1]).is_compatible_with(coords.shape[:-1]):
            raise MismatchError(
                f"{self.name} needs coords for each point of x, {shape}, but got {tuple(coords.shape)}."
            )
