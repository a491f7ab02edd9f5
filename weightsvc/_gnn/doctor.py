"""The checks of `weightsvc doctor`: select_knn and accumulate_knn against NumPy, on each device."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from weightsvc._base.errors import WeightsvcError
from weightsvc._checkpoint.dtypes import Array
from weightsvc._gnn.check_op import Function, check_op
from weightsvc._kernels.library import FallbackWarning
from weightsvc.ops import _backend, accumulate_knn, backend, select_knn

_POINTS, _DIMS, _K, _FEATURES = 150, 3, 9, 20


@dataclass(frozen=True)
class DeviceHealth:
    device: str
    backend: str
    # Why the compiled kernels do not run on the device, or None if they do.
    fallback: str | None
    # For each op, what is wrong with it, or None.
    faults: dict[str, str | None]


def examine_devices() -> Iterator[DeviceHealth]:
    """Check the ops on the CPU and on each GPU."""
    gpus = [_backend.Device("GPU", number) for number in range(_backend.gpu_count())]
    for device in (_backend.Device("CPU", 0), *gpus):
        # The report says why the kernels do not run, so a warning would only repeat that.
        with tf.device(str(device)), warnings.catch_warnings(action="ignore", category=FallbackWarning):
            faults = _faults_by_op()
        yield DeviceHealth(str(device), backend(str(device)), _backend.why_not_compiled(device), faults)


def _faults_by_op() -> dict[str, str | None]:
    random = np.random.default_rng(0)
    coords, weights, features = (random.random((_POINTS, n), np.float32) for n in (_DIMS, _K, _FEATURES))
    indices, _ = _select_in_numpy(coords)
    return {
        "select_knn": _fault_of(lambda points: select_knn(points, _K), [coords], _select_in_numpy),
        "accumulate_knn": _fault_of(accumulate_knn, [weights, features, indices], _accumulate_in_numpy),
    }


def _fault_of(op: Function, inputs: list[Array], reference: Function) -> str | None:
    try:
        check_op(op, *inputs, reference=reference)
    except (WeightsvcError, tf.errors.OpError) as error:
        return str(error)
    return None


def _select_in_numpy(coords: Array) -> tuple[Array, Array]:
    distsq = np.square(coords[:, None].astype(np.float64) - coords).sum(axis=2)
    indices = np.argsort(distsq, kind="stable")[:, :_K]
    return indices, np.take_along_axis(distsq, indices, 1)


def _accumulate_in_numpy(weights: Array, features: Array, indices: Array) -> Array:
    products = weights[:, :, None].astype(np.float64) * features[indices]
    return np.hstack([products.mean(axis=1), products.max(axis=1)])
