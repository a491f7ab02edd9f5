"""Finding the weights that meet a feature map as a flat vector, whose order differs in PyTorch.

PyTorch flattens a map with the channels first and Keras with them last, and the shapes fit either way. The
same holds for a vector that is reshaped into a map. Only a model's code shows where that happens, so the
model is traced on shapes alone, and the calls of its stock layers are noted. What other code does between two
calls is judged by the shapes.
"""

import contextlib
import functools
import itertools
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import keras

from weightsvc._frameworks.keras import private as keras_private
from weightsvc._frameworks.keras.backends import backend_of
from weightsvc._frameworks.keras.kinds import derives_from, is_keras_layer, is_keras_model, is_tf_keras_layer
from weightsvc._frameworks.keras.probe import with_method
from weightsvc._restore.model import LiveModel

# The size that a trace gives to the batch, and to any other axis whose size is not fixed.
_BATCH, _OTHER_SIZE = 2, 32
_CONVOLUTIONS = tuple(
    name
    for rank in (1, 2, 3)
    for name in (f"Conv{rank}D", f"Conv{rank}DTranspose", f"DepthwiseConv{rank}D", f"SeparableConv{rank}D")
)
_GLOBAL_POOLINGS = tuple(f"Global{kind}Pooling{rank}D" for kind in ("Average", "Max") for rank in (1, 2, 3))
_MAY_RESHAPE = ("Flatten", "Reshape", "Lambda", "TFOpLambda")


class Flat(NamedTuple):
    """Where a layer meets a flattened feature map."""

    # The number of the map's channels, or None if it is not known.
    channels: int | None
    # Whether the layer makes the vector that becomes a map. Otherwise it takes the vector.
    is_output: bool = False
    # Whether the vector has other features beside the map's.
    is_joined: bool = False


class _Call(NamedTuple):
    # The stock layer or the operation. The model's own inputs are the outputs of a call that has None.
    layer: Any
    inputs: list[Any]
    outputs: list[Any]


def flat_features_in(root: Any, model: LiveModel) -> dict[int, Flat]:
    """Return, by their ids, the Dense and other layers whose weights follow the order of a flattened map."""
    layers = [layer for _, layer in model.layers]
    operations = [
        each for layer in layers if derives_from(layer, "Functional") for each in _operations(layer)
    ]
    may_reshape = any(derives_from(each, *_MAY_RESHAPE) or _is_users(each) for each in layers + operations)
    if not (may_reshape and any(derives_from(layer, "Dense") for layer in layers)):
        return {}
    calls = _trace(root, layers + operations)
    if calls is None:
        return _by_sizes_alone(layers)
    return _Trace(calls).flat_features()


def _operations(model: Any) -> list[Any]:
    return [each for each in getattr(model, "operations", ()) if not is_keras_layer(each)]


def _is_users(layer: Any) -> bool:
    """Tell whether a layer's `call` is not Keras's own."""
    return not type(layer).call.__module__.startswith(("keras.", "tf_keras."))


def _has_matrix(layer: Any) -> bool:
    return any(len(getattr(weight, "shape", ())) > 1 for weight in getattr(layer, "weights", ()))


def _by_sizes_alone(layers: Sequence[Any]) -> dict[int, Flat]:
    """For a model that cannot be traced, return each Dense whose input could be a flattened map."""
    channels = _channels_of_convolutions(layers)
    has_flatten = any(derives_from(layer, "Flatten", "Reshape") for layer in layers)
    found = {}
    for dense in layers:
        if derives_from(dense, "Dense") and dense.weights:
            width = dense.kernel.shape[0]
            if has_flatten or any(width > count and width % count == 0 for count in channels):
                found[id(dense)] = Flat(None)
    return found


def _channels_of_convolutions(layers: Sequence[Any]) -> set[int]:
    convolutions = (layer for layer in layers if derives_from(layer, *_CONVOLUTIONS))
    return {layer.filters for layer in convolutions if getattr(layer, "filters", None)}


def _trace(root: Any, layers: Sequence[Any]) -> list[_Call] | None:
    """Return the calls in the order in which they ended, or None if the model cannot be traced."""
    calls: list[_Call] = []

    def tensors_in(nest: Any) -> list[Any]:
        return [item for item in backend_of(root).flatten(nest) if len(getattr(item, "shape", ())) > 1]

    def run(inputs: Any) -> None:
        # A back end may trace more than once.
        calls[:] = [_Call(None, [], tensors_in(inputs))]
        root(inputs, training=False)

    def noted(layer: Any) -> Callable[..., Any]:
        original = layer.call

        @functools.wraps(original)
        def call(*arguments: Any, **keywords: Any) -> Any:
            outputs = original(*arguments, **keywords)
            calls.append(_Call(layer, tensors_in(list(arguments)), tensors_in(outputs)))
            return outputs

        return call

    with warnings.catch_warnings(action="ignore"), contextlib.ExitStack() as stack:
        for layer in {id(layer): layer for layer in layers}.values():
            if not is_keras_model(layer) and (derives_from(layer, "Dense") or not _is_users(layer)):
                stack.enter_context(with_method(layer, "call", noted(layer)))
            if is_keras_layer(layer) and not layer.built:
                stack.enter_context(with_method(layer, "build", _refuse_to_build))
        try:
            _run_on_shapes(run, root)
        except Exception:
            # The model's own code may raise anything, as for an input of another dtype than was guessed.
            return None
    return calls


def _refuse_to_build(*_: Any, **__: Any) -> None:
    raise RuntimeError("Planning a restore must not build a layer.")


def _run_on_shapes(run: Callable[[Any], None], root: Any) -> None:
    """Call a function with stand-ins for the model's inputs, which have shapes but no values."""
    inputs = keras.tree.map_structure(_with_known_sizes, _inputs_of(root))
    if not is_tf_keras_layer(root):
        keras_private.run_without_values(run, inputs)
        return
    import tensorflow as tf

    specs = keras.tree.map_structure(lambda each: tf.TensorSpec(each.shape, each.dtype), inputs)
    tf.function(run, autograph=False).get_concrete_function(specs)


def _inputs_of(root: Any) -> Any:
    """Return a nest with the shape and the dtype of each input. Keras 3 keeps no dtypes for a subclass."""
    if derives_from(root, "Functional", "Sequential"):
        return root.inputs[0] if len(root.inputs) == 1 else keras_private.nested_inputs_of(root)
    if is_tf_keras_layer(root) and is_keras_model(root) and root.save_spec():
        return root.save_spec()[0][0]
    return keras.tree.map_shape_structure(keras.KerasTensor, root.get_build_config()["input_shape"])


def _with_known_sizes(spec: Any) -> Any:
    batch, *others = spec.shape
    shape = (batch or _BATCH, *(size or _OTHER_SIZE for size in others))
    return keras.KerasTensor(shape, getattr(spec.dtype, "name", spec.dtype))


class _Trace:
    """The calls of one run, through which a tensor is followed back."""

    def __init__(self, calls: Sequence[_Call]) -> None:
        self._calls = calls
        self._channels = _channels_of_convolutions([call.layer for call in calls])
        # For each tensor, by its id, the number of the call that first gave it or first took it.
        self._made_by: dict[int, int] = {}
        self._taken_by: dict[int, int] = {}
        for number, call in enumerate(calls):
            for tensor in call.inputs:
                self._taken_by.setdefault(id(tensor), number)
            for tensor in call.outputs:
                # A layer such as Dropout may return its very input.
                if id(tensor) not in self._taken_by:
                    self._made_by.setdefault(id(tensor), number)

    def flat_features(self) -> dict[int, Flat]:
        found: dict[int, Flat] = {}
        for call in self._calls:
            if call.inputs and derives_from(call.layer, "Dense"):
                found |= self._after_flattening(call)
            elif call.inputs and derives_from(call.layer, *_CONVOLUTIONS):
                found |= self._before_unflattening(call)
        return found

    def _after_flattening(self, dense: _Call) -> dict[int, Flat]:
        """Return a Dense that takes a flattened map, and the layers with weights between the two."""
        between = [dense.layer]
        for layer, before, after in self._steps_before(dense.inputs[0]):
            if self._is_flattening(layer, before, after):
                is_joined = dense.inputs[0].shape[-1] > _size_of(before)
                flat = Flat(self._channels_of(before, layer), is_joined=is_joined)
                return dict.fromkeys(map(id, between), flat)
            between.append(layer)
        return {}

    def _before_unflattening(self, convolution: _Call) -> dict[int, Flat]:
        """Return a Dense whose output is reshaped for a convolution, and the layers between the two."""
        if convolution.layer.data_format == "channels_first":
            return {}
        for _, before, after in self._steps_before(convolution.inputs[0]):
            if len(before.shape) == 2 and _is_map(after) and _size_of(before) == _size_of(after):
                vectors = [before, *(earlier for _, earlier, _ in self._steps_before(before))]
                makers = [self._maker_of(each) for each in vectors if each.shape == before.shape]
                if any(derives_from(maker, "Dense") for maker in makers):
                    return dict.fromkeys(map(id, makers), Flat(after.shape[-1], is_output=True))
        return {}

    def _steps_before(self, tensor: Any) -> Iterator[tuple[Any, Any, Any]]:
        """Follow a tensor back, and yield each step as a layer or None, its input and its output.

        The walk ends where features are mixed, and where the model's author has chosen their order.
        """
        waiting, seen = [tensor], {id(tensor)}
        while waiting:
            after = waiting.pop()
            layer = self._maker_of(after)
            if _has_matrix(layer) or _is_reordering(layer):
                continue
            number = self._made_by.get(id(after))
            inputs = self._likely_origin_of(after) if number is None else self._calls[number].inputs
            for before in inputs:
                if not _is_reordering(self._maker_of(before)):
                    yield layer, before, after
                is_pooled = len(before.shape) > len(after.shape) and _size_of(before) != _size_of(after)
                if id(before) not in seen and not is_pooled:
                    seen.add(id(before))
                    waiting.append(before)

    def _maker_of(self, tensor: Any) -> Any:
        number = self._made_by.get(id(tensor))
        return None if number is None else self._calls[number].layer

    def _likely_origin_of(self, tensor: Any) -> list[Any]:
        """Guess by the shapes which earlier tensor the user's own code has turned into this one.

        The result is a list of that one tensor, or an empty list.
        """
        earlier = [output for call in self._calls[: self._taken_by[id(tensor)]] for output in call.outputs]
        earlier = [other for other in reversed(earlier) if other is not tensor]
        last_map = next(filter(_is_map, earlier), None)
        is_vector = len(tensor.shape) == 2
        if is_vector and self._joins_pooled(tensor, earlier):
            return []
        for other in earlier:
            if _size_of(other) == _size_of(tensor):
                return [other]
            if is_vector and id(other) == id(last_map):
                if tensor.shape[-1] == other.shape[-1]:
                    # The map was pooled to its channels.
                    return []
                if self._channels and tensor.shape[-1] % other.shape[-1] == 0:
                    # It may have been pooled to a smaller map before it was flattened.
                    return [other]
        # The flattened map may have been joined with other features.
        if last_map is not None and is_vector and self._channels and _size_of(last_map) < _size_of(tensor):
            return [last_map]
        return []

    def _joins_pooled(self, vector: Any, earlier: Sequence[Any]) -> bool:
        """Tell whether a vector is as long as the latest globally pooled ones that no layer has taken."""
        pooled = [other for other in earlier if derives_from(self._maker_of(other), *_GLOBAL_POOLINGS)]
        sizes = [_size_of(other) for other in pooled if id(other) not in self._taken_by]
        return _size_of(vector) in itertools.accumulate(sizes)

    def _is_flattening(self, layer: Any, before: Any, after: Any) -> bool:
        if not _is_map(before) or len(after.shape) >= len(before.shape):
            return False
        if len(after.shape) == 2:
            return layer is None or _size_of(before) == _size_of(after)
        # A sequence is made of a map by joining only some of its axes to the channels.
        channels = before.shape[-1]
        is_joined = after.shape[-1] > channels and after.shape[-1] % channels == 0
        return is_joined and channels in self._channels and _size_of(before) == _size_of(after)

    def _channels_of(self, feature_map: Any, flatten: Any) -> int:
        has_channels_first = getattr(flatten, "data_format", None) == "channels_first"
        return int(feature_map.shape[1 if has_channels_first else -1])


def _is_reordering(layer: Any) -> bool:
    return derives_from(layer, "Permute", "Transpose")


def _size_of(tensor: Any) -> int:
    return math.prod(size or 1 for size in tensor.shape[1:])


def _is_map(tensor: Any) -> bool:
    """Tell whether a tensor has several channels and several positions, and so two orders when it is flat."""
    return len(tensor.shape) > 2 and 1 < (tensor.shape[-1] or 1) < _size_of(tensor)
