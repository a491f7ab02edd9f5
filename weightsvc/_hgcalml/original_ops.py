"""The op names that HGCalML's saved graphs hold."""

import contextlib
import threading
from typing import Any

import tensorflow as tf
from tensorflow.python.framework import op_def_registry

from weightsvc.ops import _backend, _compiled

_lock = threading.Lock()


def register_ops() -> list[str]:
    """Let TensorFlow load and run graphs that were saved with HGCalML's own ops.

    This registers SelectKnn, AccumulateKnn and their gradient ops, and returns the names that it
    added: an op that is present already is left as it is.

    Raises:
        UnavailableError: weightsvc was installed without its compiled kernels.
    """
    library = _compiled.library()
    gpus = [_backend.Device("GPU", number) for number in range(_backend.gpu_count())]
    also_on_gpu = not any(map(_backend.why_not_compiled, gpus))
    with _lock:
        absent = [name for op in _GRADIENTS for name in (op, f"{op}Grad") if not op_def_registry.get(name)]
        for name in absent:
            library.register_hgcalml_op(name, also_on_gpu)
            if name in _GRADIENTS:
                with contextlib.suppress(KeyError):  # It has a gradient function already.
                    tf.RegisterGradient(name)(_GRADIENTS[name])
    return absent


def _run(name: str, inputs: list[Any], outputs: int) -> list[Any]:
    """TensorFlow generates Python functions only for the ops that a library registers as it loads."""
    return list(tf.compat.v1.get_default_graph().create_op(name, inputs, [tf.float32] * outputs).outputs)


def _select_knn_gradient(op: tf.Operation, _: None, grad_distances: tf.Tensor) -> list[Any]:
    return [*_run("SelectKnnGrad", [grad_distances, *op.outputs, op.inputs[0]], 1), None, None]


def _accumulate_knn_gradient(op: tf.Operation, grad_out: tf.Tensor, _: None) -> list[Any]:
    inputs = [tf.convert_to_tensor(grad_out), *op.inputs, op.outputs[1]]
    return [*_run("AccumulateKnnGrad", inputs, 2), None]


_GRADIENTS = {"SelectKnn": _select_knn_gradient, "AccumulateKnn": _accumulate_knn_gradient}
