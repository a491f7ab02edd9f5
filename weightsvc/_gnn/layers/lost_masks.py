"""Refusing a model in which a mask is lost before it reaches a graph layer.

Keras drops a mask without a word at `x * 1.0`, at a slice, and where a masked tensor is merged with one that
has no mask. Padding would then be taken for points, and become their neighbours.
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

    # Whether the tensor carries a mask when the model runs. After a loss, that mask hides nothing.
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
    """Follow the masks from the model's inputs down to these tensors.

    Here and below, `axes` is the number of leading axes that lay out the points: 1 for [V, F], and 2 for a
    batch [B, V, F].
    """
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
    """Return those inputs of the tensor's maker that have the same points. Pooling, for one, has none."""
    maker = keras_private.maker_of(tensor)
    if maker is None:
        return []
    inputs = keras_private.inputs_behind(tensor)
    if _takes_mask(maker):
        # It has seen the masks of further inputs, as attention does that of its values.
        inputs = inputs[:1]
    return [source for source in inputs if _has_same_points(source, tensor, maker, axes)]


def _has_same_points(source: Any, tensor: Any, maker: Any, axes: int) -> bool:
    before, after = source.shape, tensor.shape
    if min(len(before), len(after)) < axes or source.ragged != tensor.ragged:
        return False
    if type(maker).__name__ == "GetItem" and _picks_one_point(tensor, axes):
        return False
    if before[axes - 1] != after[axes - 1]:
        is_cut_or_joined = type(maker).__name__ in _CUTS_AND_JOINS and len(before) == len(after)
        return is_cut_or_joined and after[axes - 1] != 1
    # With as many features as points, the shapes do not tell which of the two axes was reduced.
    return len(after) > axes or len(before) == axes or before[axes - 1] != before[-1]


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
    maker, mask = keras_private.maker_of(tensor), keras_private.mask_of(tensor)
    sources = _sources_of_points(tensor, axes)
    is_masked = [known[id(source)].is_masked for source in sources]
    lost = [source for source in sources if known[id(source)].lost_at is not None]
    earlier_loss = known[id(lost[0])].lost_at if lost else None

    if not any(is_masked) and isinstance(maker, keras.Model) and getattr(maker, "outputs", None):
        # A nested model may both make a mask and lose it, and the outer graph shows neither.
        [inner] = _states_of([maker.outputs[keras_private.output_number_of(tensor)]], axes)
        if inner.lost_at is not None and not _is_given_mask(tensor):
            return inner

    if mask is None:
        has_mask = (any(is_masked) or _makes_masks(maker)) and _has_mask_when_run(tensor, known, axes)
    else:
        has_mask = len(mask.shape) == axes
    if not has_mask:
        is_lost_here = any(is_masked) and not _uses_mask_up(maker, axes)
        return _State(False, earlier_loss or (maker if is_lost_here else None))
    if _unmasks_points(tensor, maker, axes) and not all(is_masked):
        return _State(True, earlier_loss or (maker if any(is_masked) else None))
    if any(mask is not None and mask is keras_private.mask_of(source) for source in lost):
        return _State(True, earlier_loss)
    return _State(True)


def _is_given_mask(tensor: Any) -> bool:
    """Whether the call that made the tensor had a `mask=`."""
    _, keywords = keras_private.arguments_behind(tensor)
    return any(mask is not None for mask in keras.tree.flatten(keywords.get("mask")))


def _takes_mask(maker: Any) -> bool:
    """Whether the layer itself reads a mask. A model and a Lambda only have the argument to hand it on."""
    if not isinstance(maker, keras.Layer) or isinstance(maker, keras.Model | keras.layers.Lambda):
        return False
    is_ours = type(maker).__module__.startswith("weightsvc.")
    return not is_ours and any(name.endswith("mask") for name in inspect.signature(maker.call).parameters)


def _uses_mask_up(maker: Any, axes: int) -> bool:
    """Whether a layer ends a mask on purpose. Among rows with row splits, it may have removed the padding."""
    return _takes_mask(maker) and (maker.supports_masking or axes == 1)


def _unmasks_points(tensor: Any, maker: Any, axes: int) -> bool:
    """Whether one input without a mask makes the merged mask true everywhere."""
    if type(maker) not in _MERGES:
        return False
    return not isinstance(maker, keras.layers.Concatenate) or maker.axis % len(tensor.shape) >= axes


def _makes_masks(maker: Any) -> bool:
    """Whether the maker is, or has inside it, one of Keras's layers that start a mask."""
    if not isinstance(maker, keras.Layer):
        return False
    if isinstance(maker, keras.layers.Masking) or getattr(maker, "mask_zero", False):
        return True
    return any(map(_makes_masks, keras_private.sublayers_of(maker)))


def _has_mask_when_run(tensor: Any, known: dict[int, _State], axes: int) -> bool:
    """Trace the maker to see. The graph shows no mask after a nested model or block that does hand one on."""
    arguments, keywords = keras_private.arguments_behind(tensor)

    def stand_in(item: Any) -> Any:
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
        stand_ins, keyword_stand_ins = keras.tree.map_structure(stand_in, (arguments, keywords))
        outputs = keras.tree.flatten(keras_private.maker_of(tensor)(*stand_ins, **keyword_stand_ins))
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
