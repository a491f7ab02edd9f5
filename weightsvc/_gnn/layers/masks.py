"""Finds the one mask of a layer's points, among its mask arguments and the masks attached to its inputs."""

import functools
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from weightsvc._base.errors import MismatchError
from weightsvc._frameworks.keras import private as keras_private
from weightsvc._gnn.layers.lost_masks import refuse_lost_mask
from weightsvc.ops import _batches, _checks


def mask_for(layer_name: str, inputs: Sequence[Any], *given: Any) -> Any:
    """Return which points count: booleans of the shape of x without its last axis, or None for all points.

    Args:
        layer_name: The name of the layer, for errors.
        inputs: The layer's inputs that have a row for each point, with x first.
        given: The layer's mask arguments. A point counts if every one of their masks keeps it. If they hold
            no mask, those attached to `inputs` are used.
    """
    x = inputs[0]
    masks = []
    for mask in _masks_among(inputs, given):
        _check_static_shape(layer_name, mask, x)
        masks.append(_as_booleans(mask, x))
    return functools.reduce(tf.logical_and, masks) if masks else None


def symbolic_mask_for(layer_name: str, inputs: Sequence[Any], *given: Any) -> Any:
    """Return what `mask_for` does, while a model is being built. Refuse inputs whose mask was lost."""
    x = inputs[0]
    masks = _masks_among(inputs, given)
    # A stored model must load whatever its masks are, and goes on computing what it was trained to.
    if not keras_private.is_rebuilding_model():
        for mask in masks:
            _check_static_shape(layer_name, mask, x)
        attached = {id(keras_private.mask_of(tensor)) for tensor in inputs}
        has_explicit_mask = any(id(mask) not in attached for mask in masks)
        if not has_explicit_mask:
            refuse_lost_mask(layer_name, inputs)
    fitting = [_without_last_axis(mask, x) for mask in masks if _fits(mask, x)]
    return functools.reduce(keras.ops.logical_and, fitting) if fitting else None


def with_mask(outputs: Any, mask: Any) -> Any:
    """Attach the mask to every output. Keras's `compute_mask` would see only that of the first argument."""
    if mask is not None:
        tensors = outputs if isinstance(outputs, tuple) else (outputs,)
        for output in tensors:
            keras_private.set_mask(output, mask)
    return outputs


def first_mask(argument: Any) -> Any:
    """Return the mask of x, for `compute_mask`, which wrappers such as TimeDistributed call themselves."""
    return next(iter(_masks_in(argument)), None)


def _masks_among(inputs: Sequence[Any], given: Sequence[Any]) -> list[Any]:
    """Return the masks in the arguments `given`, or else those attached to the inputs, each once."""
    found = [mask for argument in given for mask in _masks_in(argument)]
    if not found:
        found = [keras_private.mask_of(tensor) for tensor in inputs]
    by_id = {id(mask): mask for mask in found if mask is not None}
    return list(by_id.values())


def _masks_in(argument: Any) -> list[Any]:
    """Return the masks in one argument.

    For a list of inputs, Keras passes a list of masks. A user may also write one mask as a list of booleans.
    """
    items = argument if isinstance(argument, list | tuple) else [argument]
    if all(item is None or hasattr(item, "shape") for item in items):
        return [item for item in items if item is not None]
    return [tf.convert_to_tensor(argument)]


def _is_ragged(tensor: Any) -> bool:
    return isinstance(tensor, tf.RaggedTensor) or getattr(tensor, "ragged", False)


def _fits(mask: Any, x: Any) -> bool:
    """Whether the mask has the static shape of x without its last axis, or with 1 in place of that axis."""
    # Keras does not always mark the symbolic mask of a ragged tensor as ragged.
    if not keras.backend.is_keras_tensor(mask) and _is_ragged(mask) != _is_ragged(x):
        return False
    points = tuple(x.shape[:-1])
    return any(tf.TensorShape(mask.shape).is_compatible_with(shape) for shape in (points, (*points, 1)))


def _is_flat(mask: Any, x: Any) -> bool:
    """Whether a padded batch [B, V, F] has a mask of [B * V], which can be read in only one way."""
    if _is_ragged(x) or _is_ragged(mask) or len(x.shape) != 3:
        return False
    shape = tf.TensorShape(mask.shape)
    return shape.rank == 1 and bool(shape.is_compatible_with([tf.TensorShape(x.shape[:2]).num_elements()]))


def _check_static_shape(layer_name: str, mask: Any, x: Any) -> None:
    if not _fits(mask, x) and not _is_flat(mask, x):
        wanted = "ragged " if _is_ragged(x) else ""
        seen = "ragged " if _is_ragged(mask) else ""
        raise MismatchError(
            f"{layer_name} needs a {wanted}mask with one entry for each point of x, {tuple(x.shape[:-1])}, "
            f"but got a {seen}mask of shape {tuple(mask.shape)}."
        )


def _without_last_axis(mask: Any, x: Any) -> Any:
    return keras.ops.squeeze(mask, -1) if len(mask.shape) == len(x.shape) else mask


def _as_booleans(mask: Any, x: Any) -> Any:
    """Return a mask as booleans, in the shape of x without its last axis.

    The shape is checked when the graph runs, because a wrong one could be broadcast against another mask.
    """
    mask = tf.cast(mask, tf.bool)
    if isinstance(mask, tf.RaggedTensor):
        with tf.control_dependencies([_batches.require_same_events(mask, "mask", x, "x")]):
            return x.with_values(tf.reshape(mask.flat_values, [-1]))
    if _is_flat(mask, x):
        points = tf.shape(x)[:2]
        has_all = tf.equal(tf.size(mask), tf.reduce_prod(points))
        valid = _checks.require(has_all, "mask must have an entry for each point of x")
        with tf.control_dependencies([valid]):
            mask = tf.reshape(mask, points)
    axes = x.shape.rank - 1
    if mask.shape.rank is None:
        mask = tf.ensure_shape(mask, [None] * axes)
    column = mask if mask.shape.rank > axes else mask[..., None]
    return tf.squeeze(_checks.with_leading_axes_of(x, "x", column, "mask", axes=axes), -1)
