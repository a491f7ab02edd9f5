"""The compiled ops and their gradients."""

import tensorflow as tf

from weightsvc.ops import _library

# Loaded on import, because a saved model needs the ops before any function here is called.
LIBRARY = _library.load()


def library() -> _library.Library:
    """Return the library, with the present settings applied."""
    if not isinstance(LIBRARY, _library.Library):
        raise LIBRARY
    LIBRARY.apply_settings()
    return LIBRARY


def select_knn(
    coords: tf.Tensor, k: tf.Tensor, row_splits: tf.Tensor, max_radius: tf.Tensor, direction: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    indices, distsq = library().ops.weightsvc_select_knn(coords, k, row_splits, max_radius, direction)
    return indices, distsq


def accumulate_knn(
    weights: tf.Tensor, features: tf.Tensor, indices: tf.Tensor, mean_and_max: bool
) -> tuple[tf.Tensor, tf.Tensor]:
    out, max_columns = library().ops.weightsvc_accumulate_knn(weights, features, indices, mean_and_max)
    return out, max_columns


def _select_knn_gradient(op: tf.Operation, _: None, grad_distsq: tf.Tensor) -> list[tf.Tensor | None]:
    grad_coords = library().ops.weightsvc_select_knn_grad(grad_distsq, op.inputs[0], op.outputs[0])
    return [grad_coords, None, None, None, None]


def _accumulate_knn_gradient(op: tf.Operation, grad_out: tf.Tensor, _: None) -> list[tf.Tensor | None]:
    grad_weights, grad_features = library().ops.weightsvc_accumulate_knn_grad(
        grad_out, *op.inputs, op.outputs[1], op.get_attr("mean_and_max")
    )
    return [grad_weights, grad_features, None]


tf.RegisterGradient("WeightsvcSelectKnn")(_select_knn_gradient)
tf.RegisterGradient("WeightsvcAccumulateKnn")(_accumulate_knn_gradient)
