"""`check_op`, which tests any TensorFlow function on one set of inputs.

It compares the outputs with a reference and with those of the function's own graph, and the gradients with
finite differences. If all agree, it counts and draws the nodes of the forward and the gradient graph.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import ml_dtypes
import numpy as np
import tensorflow as tf

from weightsvc._base.errors import MismatchError
from weightsvc._checkpoint.dtypes import Array
from weightsvc._frameworks.tensorflow import private as tf_private

Function = Callable[..., Any]

# This many random elements of an input are moved one at a time. Random directions cover the others.
_SINGLE_ELEMENTS = 48
_RANDOM_DIRECTIONS = 4
# How many ever shorter steps are tried, if a step leaves the function's domain.
_STEP_ATTEMPTS = 10


class OpCheckError(MismatchError, AssertionError):
    """A function failed `check_op`. Test runners show an AssertionError as a failure, not as an error."""


@dataclass(frozen=True)
class OpReport:
    """What `check_op` saw of a function that passed."""

    differentiated: list[int]
    """The positions of the inputs that have a gradient. Each was checked."""
    forward_nodes: int
    simplified_forward_nodes: int
    gradient_nodes: int
    """The nodes of the graph that computes the gradients, with the forward pass that it needs."""
    simplified_gradient_nodes: int
    dot: str = field(repr=False)
    """The forward graph, for Graphviz."""
    gradient_dot: str = field(repr=False)


def check_op(fn: Callable[..., Any], *inputs: Any, reference: Callable[..., Any] | None = None) -> OpReport:
    """Check the values, gradients and inferred shapes of a TensorFlow function, and measure its graph.

    Args:
        fn: Takes a tensor for each of `inputs`, and returns a tensor or a structure of them.
        inputs: Arrays or tensors. Small ones will do: the function runs a few hundred times.
        reference: Takes the inputs as NumPy arrays, and returns what `fn` should.

    Raises:
        AssertionError: With everything that is wrong. It is a `weightsvc.MismatchError` too.
    """

    def function(*tensors: Any) -> list[Any]:
        return [tf.convert_to_tensor(out) for out in tf.nest.flatten(fn(*tensors)) if out is not None]

    # Each input becomes a fresh tensor, so that one that is passed twice gets two gradients.
    tensors = [tf.identity(value) for value in inputs]
    outputs = [np.asarray(output) for output in function(*tensors)]
    faults: list[str] = []
    if reference is not None:
        expected = [np.asarray(out) for out in tf.nest.flatten(reference(*map(np.asarray, tensors)))]
        faults += _differences(outputs, expected, "the reference")
    forward = tf.function(function).get_concrete_function(*tensors)
    faults += _graph_faults(forward, tensors, outputs)

    # The gradients are those of a sum of the float outputs, with these random weights.
    random = np.random.default_rng(0)
    upstream = [
        tf.cast(random.normal(size=output.shape), traced.dtype)
        for output, traced in zip(outputs, forward.structured_outputs, strict=True)
        if traced.dtype.is_floating
    ]
    try:
        gradients = _backpropagate(function, tensors, upstream)
    except LookupError as error:
        raise OpCheckError("\n".join([*faults, f"It has no gradient: {error}"])) from None
    faults += _gradient_faults(function, tensors, upstream, gradients)
    if faults:
        raise OpCheckError("\n".join(faults))

    backward = tf.function(lambda ins, ups: _backpropagate(function, ins, ups), autograph=False)
    return _report(list(gradients), forward, backward.get_concrete_function(tensors, upstream))


# Values and shapes.


def _graph_faults(graph: Any, inputs: Sequence[Any], outputs: Sequence[Array]) -> list[str]:
    """Compare the inferred shapes of a traced function, and then its values, with the eager outputs."""
    faults = []
    for position, (output, traced) in enumerate(zip(outputs, graph.structured_outputs, strict=True)):
        if not traced.shape.is_compatible_with(output.shape):
            faults.append(f"Output {position} has the shape {output.shape}, but {traced.shape} was inferred.")
    if faults:
        return faults
    graph_outputs = [np.asarray(output) for output in graph(*inputs)]
    return list(_differences(outputs, graph_outputs, "its own graph"))


def _differences(outputs: Sequence[Array], expected: Sequence[Array], other: str) -> Iterator[str]:
    """Yield a sentence for each output that is not as expected. `other` names who expects it."""
    if len(outputs) != len(expected):
        yield f"It has {len(outputs)} outputs, but {other} has {len(expected)}."
        return
    for position, (seen, wanted) in enumerate(zip(outputs, expected, strict=True)):
        if seen.shape != wanted.shape:
            yield f"Output {position} has the shape {seen.shape}, but {other} gives {wanted.shape}."
            continue
        is_wrong = ~_agree(seen, wanted)
        if is_wrong.any():
            at = tuple(map(int, np.argwhere(is_wrong)[0]))
            yield (
                f"Output {position} is {seen[at]} at {list(at)}, but {other} gives {wanted[at]} "
                f"({is_wrong.sum()} of {is_wrong.size} values differ)."
            )


def _agree(seen: Array, wanted: Array) -> Array:
    """Return which elements are equal. Floats have a tolerance that follows their precision."""
    if seen.dtype.kind in "biuOSU":
        return np.asarray(seen == wanted)
    tolerance = _epsilon_of(seen) ** 0.6
    seen, wanted = seen.astype(np.complex128), wanted.astype(np.complex128)
    scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
    return np.asarray(np.isclose(seen, wanted, rtol=tolerance, atol=tolerance * scale / 10, equal_nan=True))


def _epsilon_of(array: Array) -> float:
    return float(ml_dtypes.finfo(array.dtype).eps)  # type: ignore[no-untyped-call]


# Gradients.


def _backpropagate(function: Function, inputs: Sequence[Any], upstream: Sequence[Any]) -> dict[int, Any]:
    """Return the dense gradient of each input that has one, by its position."""
    floats = {position: tensor for position, tensor in enumerate(inputs) if tensor.dtype.is_floating}
    with tf.GradientTape() as tape:
        tape.watch(floats)
        outputs = [output for output in function(*inputs) if output.dtype.is_floating]
    if not outputs:
        return {}
    gradients = tape.gradient(outputs, floats, list(upstream))
    return {position: tf.convert_to_tensor(each) for position, each in gradients.items() if each is not None}


def _gradient_faults(
    function: Function, inputs: Sequence[Any], upstream: Sequence[Any], gradients: dict[int, Any]
) -> Iterator[str]:
    for position, gradient in gradients.items():
        if fault := _compare_with_slopes(function, inputs, upstream, position, np.asarray(gradient)):
            yield f"The gradient of input {position} {fault}."
    # One input may lack a gradient by design, as labels do. If all lack one, the outputs must be flat.
    if gradients or not upstream:
        return
    for position, tensor in enumerate(inputs):
        if not tensor.dtype.is_floating:
            continue
        if _compare_with_slopes(function, inputs, upstream, position, np.zeros_like(tensor)):
            yield f"It has no gradient, although its outputs move with input {position}."


def _compare_with_slopes(
    function: Function, inputs: Sequence[Any], upstream: Sequence[Any], position: int, gradient: Array
) -> str | None:
    """Return what is wrong with the gradient of one input, as the end of a sentence, or None.

    The gradient must lie between the slopes on the two sides of the input. So a kink, such as a tie for a
    maximum, is no fault, and neither is curvature.
    """
    if gradient.shape != tuple(inputs[position].shape):
        return f"has the shape {gradient.shape}, not {tuple(inputs[position].shape)}"
    differences = _FiniteDifferences(function, _in_float64_if_taken(function, inputs), upstream, position)
    tolerance = max(_epsilon_of(gradient) ** 0.5, 2 * differences.relative_step)
    gradient = gradient.astype(np.float64)
    for where, direction in _directions(gradient):
        claimed = float(np.sum(gradient * direction))
        low, high, noise = differences.slopes(direction)
        scale = np.abs(gradient).max() * 0.1 + np.linalg.norm(gradient * direction)
        slack = noise + tolerance * scale
        if not low - slack <= claimed <= high + slack:
            return f"is {claimed:.6g} {where}, but finite differences give {(low + high) / 2:.6g}"
    return None


def _in_float64_if_taken(function: Function, inputs: Sequence[Any]) -> Sequence[Any]:
    """Return the inputs in float64 if the function computes in that, where differences are far sharper."""
    wide = [tf.cast(tensor, tf.float64) if tensor.dtype.is_floating else tensor for tensor in inputs]
    try:
        outputs = function(*wide)
    except (TypeError, ValueError, tf.errors.OpError):
        return inputs
    if any(output.dtype.is_floating and output.dtype != tf.float64 for output in outputs):
        return inputs
    return wide


def _directions(gradient: Array) -> Iterator[tuple[str, Array]]:
    """Yield the directions in which to move an input, each after the words that an error uses for it."""
    if gradient.size == 0:
        return
    random = np.random.default_rng(0)
    magnitudes = np.nan_to_num(np.abs(gradient), nan=np.inf)
    largest = np.argsort(-magnitudes, axis=None)[: _SINGLE_ELEMENTS // 4]
    sampled = random.permutation(gradient.size)[:_SINGLE_ELEMENTS]
    for element in dict.fromkeys([*largest, *sampled]):
        direction = np.zeros(gradient.shape)
        direction.flat[element] = 1
        yield f"at {list(map(int, np.unravel_index(element, gradient.shape)))}", direction
    if gradient.size > _SINGLE_ELEMENTS:
        for _ in range(_RANDOM_DIRECTIONS):
            yield "along a random direction", random.choice([-1.0, 1.0], gradient.shape)


class _FiniteDifferences:
    """Measures how the weighted sum of a function's outputs changes as one input moves."""

    def __init__(self, function: Function, inputs: Sequence[Any], upstream: Sequence[Any], position: int):
        self._function = function
        self._inputs = inputs
        self._position = position
        self._upstream = [np.asarray(weights, np.float64) for weights in upstream]
        self._value = np.asarray(inputs[position])
        self._epsilon = _epsilon_of(self._value)
        self.relative_step = float(self._epsilon**0.5 * 8)
        # The step is in proportion to the largest value, so that rounding does not swallow it.
        largest = float(np.abs(self._value.astype(np.float64)).max(initial=0))
        self._step = self.relative_step * (largest or 1)
        self._unmoved_terms = self._terms(self._value)

    def slopes(self, direction: Array) -> tuple[float, float, float]:
        """Return the lowest and highest slope that the two sides allow, and the noise of rounding."""
        # A small element may be moved out of the function's domain, as below 0 for a logarithm.
        for step in self._step / 8.0 ** np.arange(_STEP_ATTEMPTS):
            sides = [self._slope_of_terms(direction, step), self._slope_of_terms(direction, -step)]
            if np.isfinite(sides).all():
                break
        has_moved = np.any(sides, axis=0)
        noise = 4 * self._epsilon * np.linalg.norm(self._unmoved_terms[has_moved]) / step
        # The side is chosen for each term, since each may have its kink on another side.
        return float(np.min(sides, axis=0).sum()), float(np.max(sides, axis=0).sum()), float(noise)

    def _slope_of_terms(self, direction: Array, step: float) -> Array:
        moved = (self._value + step * direction).astype(self._value.dtype)
        return np.asarray((self._terms(moved) - self._unmoved_terms) / step)

    def _terms(self, value: Array) -> Array:
        """Return every element of the float outputs times its weight, with the input set to `value`."""
        inputs = list(self._inputs)
        inputs[self._position] = tf.constant(value)
        outputs = [output for output in self._function(*inputs) if output.dtype.is_floating]
        terms = [
            np.asarray(output, np.float64) * weights
            for output, weights in zip(outputs, self._upstream, strict=True)
        ]
        return np.concatenate([term.reshape(-1) for term in terms])


# Graphs.


def _report(differentiated: list[int], forward: Any, backward: Any) -> OpReport:
    forward_graph = forward.graph.as_graph_def()
    gradient_graph = backward.graph.as_graph_def()
    return OpReport(
        differentiated=differentiated,
        forward_nodes=_count_nodes(forward_graph),
        simplified_forward_nodes=_count_simplified_nodes(forward),
        gradient_nodes=_count_nodes(gradient_graph),
        simplified_gradient_nodes=_count_simplified_nodes(backward),
        dot=_as_dot(forward_graph),
        gradient_dot=_as_dot(gradient_graph),
    )


def _count_nodes(graph_def: Any) -> int:
    """Count a graph's nodes, with those in the bodies of its loops, branches and called functions."""
    return len(graph_def.node) + sum(len(function.node_def) for function in graph_def.library.function)


def _count_simplified_nodes(concrete: Any) -> int:
    """Count the nodes that TensorFlow's graph optimiser leaves of a concrete function."""
    if not concrete.outputs:
        return 0
    meta_graph = tf.compat.v1.train.export_meta_graph(
        graph_def=concrete.graph.as_graph_def(), graph=tf.Graph()
    )
    # The optimiser keeps what this collection names.
    meta_graph.collection_def["train_op"].node_list.value.extend(output.name for output in concrete.outputs)
    config = tf.compat.v1.ConfigProto()
    config.graph_options.rewrite_options.min_graph_nodes = -1
    return _count_nodes(tf_private.optimize_graph(config, meta_graph))


def _as_dot(graph_def: Any) -> str:
    """Return a graph in the language of Graphviz. Control dependencies are dashed."""
    lines = ["digraph {", "  node [shape=box];"]
    for node in graph_def.node:
        name = json.dumps(node.name)
        label = json.dumps(f"{node.name}\n{node.op}")
        lines.append(f"  {name} [label={label}];")
        for tensor in node.input:
            source = json.dumps(tensor.lstrip("^").partition(":")[0])
            style = " [style=dashed]" if tensor.startswith("^") else ""
            lines.append(f"  {source} -> {name}{style};")
    return "\n".join([*lines, "}", ""])
