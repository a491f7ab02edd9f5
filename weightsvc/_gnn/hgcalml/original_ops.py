"""The op names that HGCalML's saved graphs hold."""

import contextlib
import copy
import threading
import warnings
from typing import Any

import tensorflow as tf

from weightsvc._base.errors import ConflictError, FormatError
from weightsvc._frameworks.tensorflow import private as tf_private
from weightsvc._gnn.hgcalml.old_graphs import takes_distances
from weightsvc._gnn.precision import turn_tf32_off
from weightsvc.ops import _backend, _compiled

_ACCUMULATIONS = ("AccumulateKnn", "AccumulateKnnGrad")

_lock = threading.Lock()
_registered: set[str] = set()
# What the user has said last.
_exp_distances: bool | None = None


def register_ops(*, exp_distances: bool | None = None) -> list[str]:
    """Let TensorFlow load and run graphs that were saved with HGCalML's own ops.

    This registers SelectKnn, AccumulateKnn and their gradient ops, and returns the names that it
    added: an op that is present already is left as it is. Like the layers, it turns TF32 off.

    Args:
        exp_distances: True if AccumulateKnn applies exp(-d) to its first input, as it did before February
            2022; False if that input holds the weights. It holds for the graphs that are loaded from then on.
            Until it is given, each graph is examined as it loads. One that does not tell counts as False,
            with a warning.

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
        absent = [
            name for op in _GRADIENTS for name in (op, f"{op}Grad") if not tf_private.is_op_registered(name)
        ]
        for name in absent:
            library.register_hgcalml_op(name, also_on_gpu)
            _registered.add(name)
            if name in _GRADIENTS:
                with contextlib.suppress(KeyError):  # It has a gradient function already.
                    tf.RegisterGradient(name)(_GRADIENTS[name])
        if "AccumulateKnn" in absent:
            tf_private.rewrite_imported_graphs(_with_meaning_fixed)
        if exp_distances is not None:
            if "AccumulateKnn" not in _registered:
                raise ConflictError(
                    "Another library has registered AccumulateKnn, so exp_distances cannot apply."
                )
            _exp_distances = bool(exp_distances)
            library.set_exp_distances(_exp_distances)
    return absent


def _with_meaning_fixed(graph: Any) -> Any:
    """Write into each node which meaning it has. So old and new graphs run side by side, and can be saved."""
    if any(map(_undecided, _bodies(graph))):
        graph = copy.deepcopy(graph)
        for nodes in filter(_undecided, _bodies(graph)):
            exp_distances = _meaning_in(nodes)
            for node in _undecided(nodes):
                node.attr["exp_distances"].i = int(exp_distances)
                if node.op == "AccumulateKnn" and "mean_and_max" not in node.attr:
                    node.attr["mean_and_max"].b = True
    return graph


def _bodies(graph: Any) -> list[Any]:
    return [graph.node, *(function.node_def for function in graph.library.function)]


def _undecided(nodes: Any) -> list[Any]:
    return [
        node
        for node in nodes
        if node.op in _registered.intersection(_ACCUMULATIONS)
        and ("exp_distances" not in node.attr or node.attr["exp_distances"].i < 0)
    ]


def _meaning_in(nodes: Any) -> bool:
    verdict = takes_distances(nodes) if _exp_distances is None else _exp_distances
    if verdict is None:
        warnings.warn(
            f"The graph does not tell whether its op {_undecided(nodes)[0].name!r} takes weights, as "
            "AccumulateKnn has since February 2022, or distances. It is taken as weights. Before you load "
            "it, say which with hgcalml.register_ops(exp_distances=False), or True for an older graph.",
            stacklevel=2,
        )
    return bool(verdict)


def _run(name: str, inputs: list[Any], outputs: int, **attributes: Any) -> list[Any]:
    """TensorFlow generates Python functions only for the ops that a library registers as it loads."""
    graph = tf.compat.v1.get_default_graph()
    return list(graph.create_op(name, inputs, [tf.float32] * outputs, attrs=attributes).outputs)


def _select_knn_gradient(op: tf.Operation, _: None, grad_distances: tf.Tensor) -> list[Any]:
    return [*_run("SelectKnnGrad", [grad_distances, *op.outputs, op.inputs[0]], 1), None, None]


def _accumulate_knn_gradient(op: tf.Operation, grad_out: tf.Tensor, _: None) -> list[Any]:
    inputs = [tf.convert_to_tensor(grad_out), *op.inputs, op.outputs[1]]
    meaning = tf.compat.v1.AttrValue(i=op.get_attr("exp_distances"))
    return [*_run("AccumulateKnnGrad", inputs, 2, exp_distances=meaning), None]


_GRADIENTS = {"SelectKnn": _select_knn_gradient, "AccumulateKnn": _accumulate_knn_gradient}
