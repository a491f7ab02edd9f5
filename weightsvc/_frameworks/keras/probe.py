"""Recording what each layer of a Keras model computes for one batch, and checking later that it still does.

`record_batch` runs the model once with every layer's `call` wrapped, and keeps what went in and came out.
`replay` gives each layer its recorded input and compares the output, so that an error in one layer does not
show in those after it. ../probes.py says how the record is stored.

Rounding is no fault of the weights, but it can swap two neighbours that are equally near, and some models
magnify it. So a replay takes the recorded result wherever its own differs only by rounding.
"""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from weightsvc._base.errors import FormatError, WeightsvcError
from weightsvc._base.names import suggest
from weightsvc._checkpoint.checkpoint import Checkpoint
from weightsvc._checkpoint.dtypes import Array
from weightsvc._frameworks.keras import private as keras_private
from weightsvc._frameworks.keras.backends import backend_of
from weightsvc._frameworks.keras.backends.base import ROUNDING, Backend
from weightsvc._frameworks.keras.layers import layers_under
from weightsvc._frameworks.probes import Call, Encoder, UnstorableError, decode, encoding, read_probe
from weightsvc._frameworks.tensorflow.observing import Observer, observed_searches
from weightsvc._frameworks.values import value_of
from weightsvc._restore.scopes import pair_scopes
from weightsvc._restore.verify import WHOLE_MODEL, LayerCheck, compare, default_tolerance, incomparable

# It takes a layer's scope and the layer, and returns the function to run in place of the layer's `call`.
CallMaker = Callable[[str, Any], Callable[..., Any]]


def record_batch(root: Any, batch: Any) -> dict[str, Any]:
    """Run the model on a batch, and return the hidden variables that hold the probe."""
    with encoding(keras_private.mask_of) as encoder:
        calls = _Recorder(encoder, backend_of(root)).run(root, batch)
        return encoder.hidden_values(calls, [scope for scope, _ in layers_under(root)])


class _Recorder:
    """Collects the calls and the searches for neighbours during one run of a model."""

    def __init__(self, encoder: Encoder, backend: Backend) -> None:
        self._encode = encoder.encode
        self._backend = backend
        self._calls: list[Call] = []
        self._searches: list[Any] = []

    def run(self, root: Any, batch: Any) -> list[Call]:
        """Return the calls of the layers in the order in which they ended, and last that of the model."""
        with (
            self._backend.full_precision(),
            observed_searches(self._note_search),
            state_kept(root),
            calls_replaced(root, self._recording_call),
        ):
            try:
                batch = self._backend.as_tensors(batch)
                arguments = self._encode((batch,))
                state = self._encode(_state_of(root))
                outputs = root(batch, training=False)
            except self._backend.errors as error:
                raise FormatError(
                    f"{root.name!r} does not run on the probe, which must be a batch of arrays: {error}"
                ) from error
        # Only NaN differs from itself.
        if not any(np.any(array == array) for array in _output_arrays(outputs, self._backend)):
            raise FormatError(
                "The model's output for this probe is empty or all NaN, so any weights would pass."
            )
        keywords = self._encode({"training": False})
        return [*self._calls, Call("", arguments, keywords, self._encode(outputs), self._searches, state)]

    def _note_search(self, _points: Any, _queries: Any, indices: Any, distsq: Any) -> tuple[Any, Any]:
        if self._backend.is_eager(indices):
            self._searches.append(self._encode(indices))
        return indices, distsq

    def _recording_call(self, scope: str, layer: Any) -> Callable[..., Any]:
        """Return the layer's `call`, wrapped so that it is recorded.

        A call that is only being traced, or whose values cannot be stored, is left out. The call of the layer
        around it still covers it.
        """
        original = layer.call

        @functools.wraps(original)
        def call(*arguments: Any, **keywords: Any) -> Any:
            first_search = len(self._searches)
            # The inputs are encoded first, since attention strips the masks off them.
            begun = self._begin(scope, layer, arguments, keywords)
            outputs = original(*arguments, **keywords)
            if begun is not None:
                with contextlib.suppress(UnstorableError):
                    searches = self._searches[first_search:]
                    self._calls.append(begun._replace(outputs=self._encode(outputs), searches=searches))
            return outputs

        return call

    def _begin(self, scope: str, layer: Any, arguments: Any, keywords: Any) -> Call | None:
        """Return the record of a call without its results, or None if the call cannot be recorded."""
        if not self._backend.is_eager((arguments, keywords)):
            return None
        try:
            return Call(
                scope,
                self._encode(arguments),
                self._encode(keywords),
                outputs=None,
                searches=[],
                state=self._encode(_state_of(layer)),
            )
        except UnstorableError:
            return None


def replay(model: Any, checkpoint: Checkpoint, tolerance: float | None) -> dict[str, LayerCheck]:
    """Replay the checkpoint's probe, and return the worst result of each layer, in the order of the calls."""
    keras_private.sync_state(model)
    layers = dict(layers_under(model))
    backend = backend_of(model)
    calls, recorded_scopes = read_probe(checkpoint)
    # Keras may have given the layers of this build other automatic numbers.
    live_scopes = pair_scopes(recorded_scopes, layers)
    calls = [call._replace(layer=live_scopes.get(call.layer, call.layer)) for call in calls]

    checks: dict[str, LayerCheck] = {}
    with backend.full_precision(), state_kept(model):
        for call in calls:
            if call.layer in layers:
                check = _replay_call(layers[call.layer], call, checkpoint, tolerance)
            else:
                hint = suggest(call.layer, filter(None, layers))
                check = incomparable(f"the model has no such layer.{hint}")

            is_whole_model = call.layer == ""
            if is_whole_model and not check.ok and all(earlier.ok for earlier in checks.values()):
                # Every layer agrees, so the model may only have piled up their rounding errors.
                inner_outputs = _outputs_by_layer(calls, checkpoint, backend)
                second_try = _replay_call(model, call, checkpoint, tolerance, inner_outputs)
                if second_try.ok:
                    check = second_try

            name = WHOLE_MODEL if is_whole_model else call.layer
            if name in checks:
                check = _worst([check, checks[name]])
            checks[name] = check
    return checks


def _replay_call(
    layer: Any,
    call: Call,
    checkpoint: Checkpoint,
    tolerance: float | None,
    inner_outputs: Mapping[str, list[Any]] | None = None,
) -> LayerCheck:
    """Run a layer on its recorded input, eagerly and as a graph, and return the worse result.

    Args:
        inner_outputs: The recorded outputs of the layers within it. If they are given, each of those layers
            returns its recorded output wherever its own differs only by rounding.
    """
    backend = backend_of(layer)
    inputs = (decode(call.arguments, checkpoint, backend), decode(call.keywords, checkpoint, backend))
    masks = [keras_private.mask_of(item) for item in backend.flatten(inputs)]
    searches = [decode(indices, checkpoint, backend) for indices in call.searches]
    expected = _output_arrays(decode(call.outputs, checkpoint, backend), backend)
    if tolerance is None:
        tolerance = max(default_tolerance(inner.compute_dtype) for _, inner in layers_under(layer))

    def run(inputs: Any) -> Any:
        # A graph's placeholders have lost their masks.
        for item, mask in zip(backend.flatten(inputs), masks, strict=True):
            if mask is not None:
                backend.set_mask(item, mask)
        with contextlib.ExitStack() as stack:
            stack.enter_context(observed_searches(_ties_as_recorded(searches)))
            if inner_outputs:
                stack.enter_context(calls_replaced(layer, _rounding_as_recorded(inner_outputs, backend)))
            arguments, keywords = inputs
            return layer(*arguments, **keywords)

    errors: tuple[type[Exception], ...] = (*backend.errors, WeightsvcError)
    checks = []
    for how, way in (("on its recorded input", run), ("as a graph", backend.traced(run))):
        if way is None:
            continue
        _set_state(layer, decode(call.state, checkpoint, backend) or [])
        try:
            outputs = way(inputs)
        except errors as error:
            on_one_line = " ".join(str(error).split())
            checks.append(incomparable(f"it fails {how}: {on_one_line[:300]}"))
        else:
            checks += compare(_output_arrays(outputs, backend), expected, tolerance)
    return _worst(checks)


def _worst(checks: Iterable[LayerCheck]) -> LayerCheck:
    return max(checks, key=lambda check: (not check.ok, check.relative_error))


def _output_arrays(outputs: Any, backend: Backend) -> list[Array]:
    """Return the values of a layer's outputs as a flat list, with a ragged tensor as its components."""
    return [value_of(item) for item in backend.flatten(outputs, expand_ragged=True) if item is not None]


def _outputs_by_layer(calls: list[Call], checkpoint: Checkpoint, backend: Backend) -> dict[str, list[Any]]:
    """Return the recorded outputs of each layer, with one entry for each of its calls."""
    outputs: dict[str, list[Any]] = {}
    for call in calls:
        outputs.setdefault(call.layer, []).append(decode(call.outputs, checkpoint, backend))
    return outputs


def _ties_as_recorded(searches: list[Any]) -> Observer:
    """Return an observer that gives each search its recorded neighbours, wherever those are as near."""
    remaining = iter(searches)

    def settle_ties(points: Any, queries: Any, indices: Any, distsq: Any) -> tuple[Any, Any]:
        # Only TensorFlow's ops call this, and Keras may run without TensorFlow.
        import tensorflow as tf

        recorded = next(remaining, None)
        if recorded is None or not recorded.shape.is_compatible_with(indices.shape):
            return indices, distsq
        is_padding = recorded < 0
        offsets = tf.gather(points, tf.maximum(recorded, 0)) - queries[:, None]
        recorded_distsq = tf.where(
            is_padding, tf.zeros_like(distsq), tf.reduce_sum(tf.square(offsets), axis=2)
        )
        margin = ROUNDING * tf.reduce_max(tf.abs(points))
        is_as_near = tf.abs(tf.sqrt(recorded_distsq) - tf.sqrt(distsq)) <= margin
        is_tie = tf.reduce_all(is_as_near & tf.equal(is_padding, indices < 0), axis=1, keepdims=True)
        return tf.where(is_tie, recorded, indices), distsq

    return settle_ties


def _rounding_as_recorded(outputs_by_layer: Mapping[str, list[Any]], backend: Backend) -> CallMaker:
    """Make each layer return its recorded outputs wherever its own differ from them only by rounding."""

    def recorded_if_near(output: Any, recorded: Any) -> Any:
        # Another tensor in the place of a masked one would drop the mask.
        if keras_private.mask_of(output) is not None:
            return output
        return backend.recorded_if_near(output, recorded)

    def make_call(scope: str, layer: Any) -> Callable[..., Any]:
        original = layer.call
        remaining = iter(outputs_by_layer.get(scope, ()))

        @functools.wraps(original)
        def call(*arguments: Any, **keywords: Any) -> Any:
            outputs = original(*arguments, **keywords)
            computed = backend.flatten(outputs)
            recorded = backend.flatten(next(remaining, ()))
            if len(computed) != len(recorded):
                return outputs
            return backend.pack(outputs, list(map(recorded_if_near, computed, recorded)))

        return call

    return make_call


@contextlib.contextmanager
def calls_replaced(root: Any, make_call: CallMaker) -> Iterator[None]:
    """Within the block, give each layer below `root` another `call`. A shared one has its first scope."""
    first_scopes: dict[int, tuple[str, Any]] = {}
    for scope, layer in layers_under(root):
        first_scopes.setdefault(id(layer), (scope, layer))
    with contextlib.ExitStack() as stack:
        for scope, layer in first_scopes.values():
            if layer is not root:
                stack.enter_context(with_method(layer, "call", make_call(scope, layer)))
        yield


@contextlib.contextmanager
def with_method(layer: Any, name: str, method: Callable[..., Any]) -> Iterator[None]:
    """Within the block, give one layer or operation another method of that name."""
    # The instance's dict is written directly, since Keras's __setattr__ tracks what it is given.
    attributes = vars(layer)
    previous = attributes.get(name)
    attributes[name] = method
    try:
        yield
    finally:
        del attributes[name]
        if previous is not None:
            attributes[name] = previous


def arrays_in(structure: Any) -> list[Array]:
    """Return the non-empty real tensors among a call's arguments or results, in NumPy's own numeric types."""
    arrays = []
    for leaf in keras.tree.flatten(structure):
        if not (hasattr(leaf, "dtype") and hasattr(leaf, "shape")):
            continue
        array = keras.ops.convert_to_numpy(leaf)
        is_text_or_complex = array.dtype.kind in "OSUc"
        if array.size and not is_text_or_complex:
            arrays.append(array if array.dtype.kind in "fiu" else array.astype(np.float32))
    return arrays


@contextlib.contextmanager
def state_kept(root: Any) -> Iterator[None]:
    """Put the model's seeds and recurrent states back after the block."""
    before = _state_of(root)
    try:
        yield
    finally:
        _set_state(root, before)


def _state_of(root: Any) -> list[Array]:
    return [value_of(variable) for variable in _state_variables(root)]


def _set_state(root: Any, values: Sequence[Any]) -> None:
    """Assign what `_state_of` returned, unless it does not fit. The outputs then show if that matters."""
    variables = _state_variables(root)
    if [tuple(variable.shape) for variable in variables] == [tuple(value.shape) for value in values]:
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)


def _state_variables(root: Any) -> list[Any]:
    """Return what a call changes even when it does not train: seeds, and the states of recurrent layers."""
    found = []
    for _, layer in layers_under(root):
        found += keras_private.seed_states_of(layer)
        if getattr(layer, "stateful", False):
            found += keras.tree.flatten(getattr(layer, "states", None))
    return [variable for variable in found if hasattr(variable, "assign")]
