"""Refuses a model in which a mask is lost before it reaches a graph layer.

Keras drops a mask without a word at `x * 1.0`, at a slice, and where a masked tensor is merged with one that
has no mask. Padding would then be taken for points, and become their neighbours.

The check walks the symbolic graph up from the layer's inputs, along the tensors that hold the same points. It
then goes down again, and finds a `_State` for each tensor from those of its sources. Throughout, `operation`
is the layer or Keras operation that made a tensor, and `axes` is the number of leading axes that lay out the
points: 1 for [V, F], and 2 for a batch [B, V, F].
"""

import graphlib
import inspect
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from weightsvc._base.errors import MismatchError
from weightsvc._frameworks.keras import private as keras_private

# Keras's operations that change the number of points, and leave the padding among them.
_CUTS_AND_JOINS = ("GetItem", "Slice", "Split", "Cropping1D", "Concatenate")
# A point stays unmasked after these if any of their inputs has it unmasked.
_MERGES = (
    *(keras.layers.Add, keras.layers.Subtract, keras.layers.Multiply, keras.layers.Average),
    *(keras.layers.Maximum, keras.layers.Minimum, keras.layers.Concatenate),
)


class _State(NamedTuple):
    """What became of the mask of a tensor's points."""

    # Whether the tensor has a mask when the model runs. If the points' mask was lost, this one hides nothing.
    has_mask: bool = False
    # The layer or operation at which the mask was lost, if it was.
    lost_at: Any = None

    @property
    def is_masked(self) -> bool:
        return self.has_mask and self.lost_at is None


def refuse_lost_mask(layer_name: str, inputs: Sequence[Any]) -> None:
    """Raise if none of these symbolic inputs is masked, although their points were masked further up."""
    axes = len(inputs[0].shape) - 1
    states = _states_of(list(filter(keras_private.is_symbolic, inputs)), axes)
    losses = [state.lost_at for state in states if state.lost_at is not None]
    if losses and not any(state.is_masked for state in states):
        raise MismatchError(
            f"{layer_name} would take padding for points, because their mask is lost at {losses[0].name!r} "
            f"({type(losses[0]).__name__}). Keras keeps a mask only through layers that support masking, and "
            "merges masks only if every input has one. Pass the mask yourself, as in "
            "layer(x, mask=mask) with mask = keras.ops.any(keras.ops.not_equal(padded_input, 0), axis=-1)."
        )


def _states_of(tensors: list[Any], axes: int) -> list[_State]:
    """Follow the masks from the model's inputs down to these tensors, and return their states."""
    known: dict[int, _State] = {}
    for tensor in _ancestors_in_order(tensors, axes):
        known[id(tensor)] = _state_of(tensor, known, axes)
    return [known[id(tensor)] for tensor in tensors]


def _ancestors_in_order(tensors: list[Any], axes: int) -> list[Any]:
    """Return the tensors and all those from which their points come, each after its own sources."""
    by_id: dict[int, Any] = {}
    sorter: graphlib.TopologicalSorter[int] = graphlib.TopologicalSorter()
    waiting = list(tensors)
    while waiting:
        tensor = waiting.pop()
        if id(tensor) not in by_id:
            by_id[id(tensor)] = tensor
            sources = _sources_of_points(tensor, axes)
            sorter.add(id(tensor), *map(id, sources))
            waiting += sources
    return [by_id[key] for key in sorter.static_order()]


def _sources_of_points(tensor: Any, axes: int) -> list[Any]:
    """Return the inputs of the tensor's operation that hold the same points. A pooling has none."""
    operation = keras_private.maker_of(tensor)
    if operation is None:
        return []
    inputs = keras_private.inputs_behind(tensor)
    if _takes_mask(operation):
        # Such a layer applies the masks of its other inputs itself, as attention does with its values.
        inputs = inputs[:1]
    return [source for source in inputs if _has_same_points(source, tensor, operation, axes)]


def _has_same_points(source: Any, tensor: Any, operation: Any, axes: int) -> bool:
    """Whether an operation's output holds the points of one of its inputs, judging by their shapes."""
    before, after = source.shape, tensor.shape
    if min(len(before), len(after)) < axes or source.ragged != tensor.ragged:
        return False
    if type(operation).__name__ == "GetItem" and _picks_one_point(tensor, axes):
        return False
    if before[axes - 1] != after[axes - 1]:
        is_cut_or_joined = type(operation).__name__ in _CUTS_AND_JOINS and len(before) == len(after)
        return is_cut_or_joined and after[axes - 1] != 1
    has_dropped_an_axis = len(after) == axes < len(before)
    # With as many features as points, the shapes do not tell which of those two axes was dropped.
    return not (has_dropped_an_axis and before[axes - 1] == before[-1])


def _picks_one_point(tensor: Any, axes: int) -> bool:
    """Whether a slice is like `x[:, :1]`. Keras leaves its length open if that of the axis is open."""
    arguments, keywords = keras_private.arguments_behind(tensor)
    key = keywords.get("key", arguments[-1])
    items = key if isinstance(key, tuple) else (key,)
    if len(items) < axes or not all(isinstance(item, slice) for item in items[:axes]):
        return False
    cut: slice = items[axes - 1]
    is_constant = all(isinstance(bound, int | None) for bound in (cut.start, cut.stop, cut.step))
    return is_constant and len(range(sys.maxsize)[cut]) == 1


def _state_of(tensor: Any, known: dict[int, _State], axes: int) -> _State:
    """Return the state of one tensor. `known` has those of its sources, by their ids."""
    operation = keras_private.maker_of(tensor)
    mask = keras_private.mask_of(tensor)
    sources = _sources_of_points(tensor, axes)
    is_any_masked = any(known[id(source)].is_masked for source in sources)
    are_all_masked = all(known[id(source)].is_masked for source in sources)
    lost_sources = [source for source in sources if known[id(source)].lost_at is not None]
    earlier_loss = known[id(lost_sources[0])].lost_at if lost_sources else None

    if not is_any_masked and isinstance(operation, keras.Model) and getattr(operation, "outputs", None):
        # A nested model may both make a mask and lose it, and the outer graph shows neither.
        [inner] = _states_of([operation.outputs[keras_private.output_number_of(tensor)]], axes)
        if inner.lost_at is not None and not _is_given_mask(tensor):
            return inner

    if mask is not None:
        has_mask = len(mask.shape) == axes
    elif is_any_masked or _makes_masks(operation):
        has_mask = _has_mask_when_traced(tensor, known, axes)
    else:
        has_mask = False

    if not has_mask:
        if earlier_loss is None and is_any_masked and not _ends_mask_on_purpose(operation, axes):
            return _State(has_mask=False, lost_at=operation)
        return _State(has_mask=False, lost_at=earlier_loss)
    if _unmasks_points(tensor, operation, axes) and not are_all_masked:
        if earlier_loss is None and is_any_masked:
            return _State(has_mask=True, lost_at=operation)
        return _State(has_mask=True, lost_at=earlier_loss)
    # A mask that hides nothing is no better for being handed on. Any other mask is a new one.
    if mask is not None and any(mask is keras_private.mask_of(source) for source in lost_sources):
        return _State(has_mask=True, lost_at=earlier_loss)
    return _State(has_mask=True)


def _is_given_mask(tensor: Any) -> bool:
    """Whether the call that made the tensor had a `mask=`."""
    _, keywords = keras_private.arguments_behind(tensor)
    return any(mask is not None for mask in keras.tree.flatten(keywords.get("mask")))


def _takes_mask(operation: Any) -> bool:
    """Whether the layer itself reads a mask. A model and a Lambda only have the argument to hand it on."""
    if not isinstance(operation, keras.Layer) or isinstance(operation, keras.Model | keras.layers.Lambda):
        return False
    is_ours = type(operation).__module__.startswith("weightsvc.")
    return not is_ours and any(name.endswith("mask") for name in inspect.signature(operation.call).parameters)


def _ends_mask_on_purpose(operation: Any, axes: int) -> bool:
    """Whether a layer reads a mask and means to end it. With row splits, it may have removed the padding."""
    return _takes_mask(operation) and (operation.supports_masking or axes == 1)


def _unmasks_points(tensor: Any, operation: Any, axes: int) -> bool:
    """Whether one input without a mask makes the merged mask true everywhere."""
    if type(operation) not in _MERGES:
        return False
    return not isinstance(operation, keras.layers.Concatenate) or operation.axis % len(tensor.shape) >= axes


def _makes_masks(operation: Any) -> bool:
    """Whether the operation is, or has inside it, one of Keras's layers that start a mask."""
    if not isinstance(operation, keras.Layer):
        return False
    if isinstance(operation, keras.layers.Masking) or getattr(operation, "mask_zero", False):
        return True
    return any(map(_makes_masks, keras_private.sublayers_of(operation)))


def _has_mask_when_traced(tensor: Any, known: dict[int, _State], axes: int) -> bool:
    """Trace the tensor's operation on placeholders, and return whether its output then has a mask.

    The symbolic graph shows no mask after a nested model or block, even if that does hand one on.
    """
    arguments, keywords = keras_private.arguments_behind(tensor)

    def placeholder_for(item: Any) -> Any:
        if not keras.backend.is_keras_tensor(item):
            return item
        value = _placeholder(item.shape, item.dtype, item.ragged)
        if (mask := keras_private.mask_of(item)) is not None:
            keras_private.set_mask(value, _placeholder(mask.shape, "bool", item.ragged))
        elif known.get(id(item), _State()).has_mask:
            keras_private.set_mask(value, _placeholder(item.shape[:axes], "bool", item.ragged))
        return value

    masks = []

    def trace() -> None:
        positional, named = keras.tree.map_structure(placeholder_for, (arguments, keywords))
        outputs = keras.tree.flatten(keras_private.maker_of(tensor)(*positional, **named))
        masks.append(keras_private.mask_of(outputs[keras_private.output_number_of(tensor)]))

    try:
        with warnings.catch_warnings(action="ignore"), keras.StatelessScope():
            tf.function(trace, autograph=False).get_concrete_function()
    except Exception:
        # A layer that cannot be traced, for whatever reason, proves no loss.
        return True
    return masks[0] is not None and masks[0].shape.rank == axes


def _placeholder(shape: Any, dtype: str, is_ragged: bool) -> Any:
    if is_ragged:
        return tf.compat.v1.ragged.placeholder(dtype, 1, list(shape[2:]))
    return tf.compat.v1.placeholder(dtype, shape)
