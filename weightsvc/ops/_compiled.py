"""The compiled TensorFlow ops: loading their library, calling them, and their gradients.

ops/bindings/tensorflow defines the ops. The functions here take what those take, as do their `_twins`.
"""

import ctypes
import os
import warnings
from pathlib import Path

import tensorflow as tf

from weightsvc._base.environment import installed_name
from weightsvc._base.errors import UnavailableError
from weightsvc._kernels import self_test
from weightsvc._kernels.library import KernelLibrary, find


class Library(KernelLibrary):
    """The loaded library. `ops` has TensorFlow's generated function for each op."""

    def __init__(self, path: Path) -> None:
        try:
            self.ops = tf.load_op_library(str(path))
        except tf.errors.OpError as error:
            raise UnavailableError(f"{path} does not load: {error.message}") from error
        super().__init__(path)
        self.functions.weightsvc_registration_error.restype = ctypes.c_char_p
        self.functions.weightsvc_register_hgcalml_op.restype = ctypes.c_char_p
        self.functions.weightsvc_register_gpu_kernels.restype = ctypes.c_char_p
        if reason := self.functions.weightsvc_registration_error():
            raise UnavailableError(f"TensorFlow refused the ops in {path}: {reason.decode()}")
        self.gpu_fault = self_test.find_fault(self.self_test) if self.has_cuda else None
        # After a failed self-test no GPU kernel is registered, so a saved graph runs the ops on the CPU.
        if self.gpu_fault:
            warnings.warn(
                f"{self.gpu_fault}. Saved graphs will run these ops on the CPU.", RuntimeWarning, stacklevel=2
            )
        elif reason := self.functions.weightsvc_register_gpu_kernels():
            raise UnavailableError(f"TensorFlow refused the GPU kernels in {path}: {reason.decode()}")

    def apply_settings(self) -> None:
        """Pass on the thread count and the SIMD cap, which users may well set after the import."""
        self.functions.weightsvc_set_thread_limit(_intra_op_threads())
        self.apply_simd_cap()

    def set_exp_distances(self, by_default: bool) -> None:
        """Set whether HGCalML's AccumulateKnn applies exp(-d) in a node whose attribute leaves that open."""
        self.functions.weightsvc_set_exp_distances(by_default)

    def register_hgcalml_op(self, name: str, also_on_gpu: bool) -> None:
        """Register an op under HGCalML's name. TensorFlow aborts the process if it has that name already."""
        if reason := self.functions.weightsvc_register_hgcalml_op(name.encode(), also_on_gpu):
            raise UnavailableError(f"TensorFlow refused the op {name}: {reason.decode()}")


def _intra_op_threads() -> int:
    """Return the number of threads that TensorFlow gives one op. Zero means one for every CPU."""
    if configured := int(tf.config.threading.get_intra_op_parallelism_threads()):
        return configured
    from_environment = os.environ.get("TF_NUM_INTRAOP_THREADS", "")
    return int(from_environment) if from_environment.isdecimal() else 0


def _load() -> Library | UnavailableError:
    """Return the library, or the reason why there is none."""
    if installed_name() != "weightsvc":
        return UnavailableError(
            "weightsvc-lite has no compiled kernels for TensorFlow. To get them, replace it with weightsvc"
        )
    try:
        library = Library(find("libweightsvc_ops.so"))
    except UnavailableError as reason:
        return reason
    library.apply_settings()
    return library


# It is loaded on import, because a saved model needs the ops before any function here is called.
LIBRARY = _load()
# The sequential ops run on this device, wherever their inputs lie.
_HOST = "CPU:0"


def library() -> Library:
    """Return the library with the present settings applied, or raise the reason why there is none."""
    if not isinstance(LIBRARY, Library):
        raise LIBRARY
    LIBRARY.apply_settings()
    return LIBRARY


def select_knn(
    coords: tf.Tensor, k: tf.Tensor, row_splits: tf.Tensor, max_radius: tf.Tensor, direction: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    indices, distsq = library().ops.weightsvc_select_knn(coords, k, row_splits, max_radius, direction)
    return indices, distsq


def query_knn(*arguments: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    indices, distsq = library().ops.weightsvc_query_knn(*arguments)
    return indices, distsq


def accumulate_knn(
    weights: tf.Tensor, features: tf.Tensor, indices: tf.Tensor, mean_and_max: bool
) -> tuple[tf.Tensor, tf.Tensor]:
    out, max_columns = library().ops.weightsvc_accumulate_knn(weights, features, indices, mean_and_max)
    return out, max_columns


def push_knn(weights: tf.Tensor, features: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
    return library().ops.weightsvc_push_knn(weights, features, indices)


def repulsion(*arguments: tf.Tensor) -> tf.Tensor:
    return library().ops.weightsvc_repulsion(*arguments).potentials


def condense(*arguments: tf.Tensor) -> tf.Tensor:
    with tf.device(_HOST):
        return library().ops.weightsvc_condense(*arguments)


def local_group(*arguments: tf.Tensor) -> tuple[tf.Tensor, ...]:
    with tf.device(_HOST):
        return tuple(library().ops.weightsvc_local_group(*arguments))


def _select_knn_gradient(op: tf.Operation, _: None, grad_distsq: tf.Tensor) -> list[tf.Tensor | None]:
    grad_coords = library().ops.weightsvc_select_knn_grad(grad_distsq, op.inputs[0], op.outputs[0])
    return [grad_coords, None, None, None, None]


def _query_knn_gradient(op: tf.Operation, _: None, grad_distsq: tf.Tensor) -> list[tf.Tensor | None]:
    coords, queries, indices = op.inputs[0], op.inputs[5], op.outputs[0]
    grad_coords, grad_queries = library().ops.weightsvc_query_knn_grad(grad_distsq, coords, queries, indices)
    return [grad_coords, None, None, None, None, grad_queries, None]


def _accumulate_knn_gradient(op: tf.Operation, grad_out: tf.Tensor, _: None) -> list[tf.Tensor | None]:
    grad_weights, grad_features = library().ops.weightsvc_accumulate_knn_grad(
        grad_out, *op.inputs, op.outputs[1], op.get_attr("mean_and_max")
    )
    return [grad_weights, grad_features, None]


def _push_knn_gradient(op: tf.Operation, grad_out: tf.Tensor) -> list[tf.Tensor | None]:
    # Pushing is the transpose of accumulate_knn's sum, so that op gives the gradients, but divided by K.
    ops = library().ops
    weights, features, indices = op.inputs
    mean, columns = ops.weightsvc_accumulate_knn(weights, grad_out, indices, False)
    grad_weights, _ = ops.weightsvc_accumulate_knn_grad(features, weights, grad_out, indices, columns, False)
    k = tf.cast(tf.shape(weights)[1], mean.dtype)
    return [grad_weights * k, mean * k, None]


def _repulsion_gradient(op: tf.Operation, grad: tf.Tensor, _: None) -> list[tf.Tensor | None]:
    # Targets and sources are three inputs each: their coordinates, their labels and their row splits.
    targets, sources, charges = op.inputs[:3], op.inputs[3:6], op.inputs[6]
    # With the two swapped, the same kernel gives the gradients of the sources.
    grad_charges, source_slopes = library().ops.weightsvc_repulsion(*sources, *targets, grad)
    grad_targets = grad[:, None] * _refusing_gradient(op.outputs[1])
    grad_sources = charges[:, None] * _refusing_gradient(source_slopes)
    return [grad_targets, None, None, grad_sources, None, None, grad_charges]


def _refusing_gradient(slopes: tf.Tensor) -> tf.Tensor:
    """Make a gradient through the slopes an error. No kernel computes it, and it must not pass for zero."""
    return tf.raw_ops.PreventGradient(input=slopes, message="condensation_loss has no second derivatives")


tf.RegisterGradient("WeightsvcSelectKnn")(_select_knn_gradient)
tf.RegisterGradient("WeightsvcQueryKnn")(_query_knn_gradient)
tf.RegisterGradient("WeightsvcAccumulateKnn")(_accumulate_knn_gradient)
tf.RegisterGradient("WeightsvcPushKnn")(_push_knn_gradient)
tf.RegisterGradient("WeightsvcRepulsion")(_repulsion_gradient)
tf.no_gradient("WeightsvcCondense")
tf.no_gradient("WeightsvcLocalGroup")
