"""Registers the op names that HGCalML's saved graphs hold, so that those graphs run on our kernels.

The op AccumulateKnn has two meanings under one signature. Until February 2022 its first input held distances,
and the kernel applied exp(-d). Since then that input holds the weights themselves. Our version of the op has
an attribute for this, `exp_distances`, which is set in each node as its graph is loaded.
"""

import contextlib
import copy
import threading
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from weightsvc._base.errors import ConflictError, FormatError
from weightsvc._frameworks.tensorflow import private as tf_private
from weightsvc._gnn.layers.common import turn_tf32_off
from weightsvc.ops import _backend, _compiled

_OPS = ("SelectKnn", "SelectKnnGrad", "AccumulateKnn", "AccumulateKnnGrad")
_ACCUMULATIONS = ("AccumulateKnn", "AccumulateKnnGrad")
_SEARCHES = ("SelectKnn", "SlicingKnn", "BinnedSelectKnn", "SelectModKnn")
_VALUE_KEEPING_OPS = ("Identity", "Reshape", "StridedSlice", "Slice", "StopGradient", "EnsureShape", "Cast")
# HGCalML's layers multiply squared distances by this.
_DISTANCE_FACTOR = 10

_lock = threading.Lock()
# The ops that were registered here, and not by another library.
_registered: set[str] = set()
# The user's latest choice. None lets each graph decide.
_exp_distances: bool | None = None


def register_ops(*, exp_distances: bool | None = None) -> list[str]:
    """Let TensorFlow load and run graphs that were saved with HGCalML's own ops.

    This registers SelectKnn, AccumulateKnn and their gradient ops, and returns the names that it
    added: an op that is present already is left as it is. Like the layers, it turns TF32 off.

    Args:
        exp_distances: True if AccumulateKnn applies exp(-d) to its first input, as it did before February
            2022; False if that input holds the weights. It holds for the graphs that are loaded from then on.
            Until it is given, each graph is examined as it loads. Loading one that does not tell is a
            FormatError.

    Raises:
        UnavailableError: weightsvc was installed without its compiled kernels.
    """
    global _exp_distances
    if exp_distances not in (None, True, False):
        raise FormatError(f"exp_distances is {exp_distances!r:.80}. Pass True, False or None.")
    library = _compiled.library()
    turn_tf32_off()
    gpus = [_backend.Device("GPU", number) for number in range(_backend.gpu_count())]
    also_on_gpu = not any(map(_backend.why_not_compiled, gpus))
    with _lock:
        absent = [name for name in _OPS if not tf_private.is_op_registered(name)]
        for name in absent:
            library.register_hgcalml_op(name, also_on_gpu)
            _registered.add(name)
            if name in _GRADIENTS:
                with contextlib.suppress(KeyError):  # It has a gradient function already.
                    tf.RegisterGradient(name)(_GRADIENTS[name])
        if "AccumulateKnn" in absent:
            tf_private.rewrite_imported_graphs(_with_meanings_set)
        if exp_distances is not None:
            if "AccumulateKnn" not in _registered:
                raise ConflictError(
                    "Another library has registered AccumulateKnn, so exp_distances cannot apply."
                )
            _exp_distances = bool(exp_distances)
            library.set_exp_distances(_exp_distances)
    return absent


# Deciding what AccumulateKnn means in a graph.


def _with_meanings_set(graph: Any) -> Any:
    """Return a GraphDef in which each accumulation says which meaning it has.

    So old and new graphs run side by side, and keep their meaning if they are saved again.
    """
    if not any(_undecided_nodes(nodes) for nodes in _bodies(graph)):
        return graph
    exp_distances = _meaning_in(graph)
    graph = copy.deepcopy(graph)
    for nodes in _bodies(graph):
        for node in _undecided_nodes(nodes):
            node.attr["exp_distances"].i = int(exp_distances)
            if node.op == "AccumulateKnn" and "mean_and_max" not in node.attr:
                node.attr["mean_and_max"].b = True
    return graph


def _bodies(graph: Any) -> list[Any]:
    """Return the nodes of a graph, and those of each function in it, as one list for each."""
    return [graph.node, *(function.node_def for function in graph.library.function)]


def _undecided_nodes(nodes: Any) -> list[Any]:
    """Return the nodes that run our accumulation ops, and do not yet say which meaning they have."""
    return [
        node
        for node in nodes
        if node.op in _registered.intersection(_ACCUMULATIONS)
        and ("exp_distances" not in node.attr or node.attr["exp_distances"].i < 0)
    ]


def _meaning_in(graph: Any) -> bool:
    """Return `exp_distances` for a graph: the user's choice, or else what its nodes tell.

    All of a graph was saved with one build of the op. So it is enough that one node tells, if no other
    contradicts it.
    """
    if _exp_distances is not None:
        return _exp_distances
    verdicts = set()
    for nodes in _bodies(graph):
        by_name = {node.name: node for node in nodes}
        for node in _undecided_nodes(nodes):
            if node.op != "AccumulateKnn":
                continue
            # The op gained this attribute before its meaning changed.
            if "mean_and_max" not in node.attr:
                return True
            verdicts.add(_holds_distances(node.input[0], by_name))
    verdicts.discard(None)
    if len(verdicts) != 1:
        raise FormatError(
            "The graph does not tell whether its op AccumulateKnn takes weights, as it has since February "
            "2022, or distances. Before you load it, say which with "
            "hgcalml.register_ops(exp_distances=False), or True for an older graph."
        )
    return bool(verdicts.pop())


def _holds_distances(tensor: str, nodes: Mapping[str, Any]) -> bool | None:
    """Trace a tensor back to where it comes from. Return True for distances, False for weights, or None."""
    is_scaled = False
    # The steps are counted, since a malformed graph may have a circle.
    for _ in range(len(nodes)):
        node = _node_of(tensor, nodes)
        if node is None or node.op in ("Placeholder", "Const"):
            # It is an input of the graph, and only HGCalML's factor would show that it holds distances.
            return True if is_scaled else None
        if node.op == "Exp":
            return False
        if node.op in _SEARCHES:
            return True
        factors = [_scalar_of(_node_of(name, nodes)) for name in node.input[:2]]
        if node.op == "Mul" and factors.count(None) == 1:
            is_scaled |= _DISTANCE_FACTOR in factors
            tensor = node.input[factors.index(None)]
        elif node.op in _VALUE_KEEPING_OPS:
            tensor = node.input[0]
        else:
            # Any other op might have turned distances into weights.
            return None
    return None


def _node_of(tensor: str, nodes: Mapping[str, Any]) -> Any:
    return nodes.get(tensor.partition(":")[0])


def _scalar_of(node: Any) -> Any:
    """Return the value of a node that is a scalar constant, or else None."""
    if node is None or node.op != "Const" or node.attr["value"].tensor.tensor_shape.dim:
        return None
    return tf.make_ndarray(node.attr["value"].tensor).item()


# Gradients.


def _create_op(name: str, inputs: list[Any], outputs: int, **attributes: Any) -> list[Any]:
    """Add an op to the graph by its name, and return its outputs, which are float32.

    TensorFlow generates Python functions only for the ops that a library registers as it loads.
    """
    graph = tf.compat.v1.get_default_graph()
    return list(graph.create_op(name, inputs, [tf.float32] * outputs, attrs=attributes).outputs)


def _select_knn_gradient(op: tf.Operation, _: None, grad_distances: tf.Tensor) -> list[Any]:
    return [*_create_op("SelectKnnGrad", [grad_distances, *op.outputs, op.inputs[0]], 1), None, None]


def _accumulate_knn_gradient(op: tf.Operation, grad_out: tf.Tensor, _: None) -> list[Any]:
    inputs = [tf.convert_to_tensor(grad_out), *op.inputs, op.outputs[1]]
    meaning = tf.compat.v1.AttrValue(i=op.get_attr("exp_distances"))
    return [*_create_op("AccumulateKnnGrad", inputs, 2, exp_distances=meaning), None]


_GRADIENTS = {"SelectKnn": _select_knn_gradient, "AccumulateKnn": _accumulate_knn_gradient}
