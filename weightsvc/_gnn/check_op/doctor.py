"""The checks of `weightsvc doctor`: both ops against NumPy, on each of the machine's devices."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

from weightsvc._base.errors import WeightsvcError
from weightsvc._checkpoint.dtypes import Array
from weightsvc._gnn.check_op.check import check_op
from weightsvc.ops import _backend, accumulate_knn, backend, select_knn

_POINTS, _DIMS, _K, _FEATURES = 150, 3, 9, 20


@dataclass(frozen=True)
class DeviceHealth:
    device: str
    backend: str
    # Why the compiled kernels do not run there.
    fallback: str | None
    # For each op, what is wrong with it, or None.
    faults: dict[str, str | None]


def examine_devices() -> Iterator[DeviceHealth]:
    gpus = [_backend.Device("GPU", number) for number in range(_backend.gpu_count())]
    for device in (_backend.Device("CPU", 0), *gpus):
        with tf.device(str(device)), warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The KNN ops are running on stock")
            faults = dict(_faults())
        yield DeviceHealth(str(device), backend(str(device)), _backend.why_not_compiled(device), faults)


def _faults() -> Iterator[tuple[str, str | None]]:
    random = np.random.default_rng(0)
    coords, weights, features = (random.random((_POINTS, n), np.float32) for n in (_DIMS, _K, _FEATURES))
    checks: dict[str, Callable[[], object]] = {
        "select_knn": lambda: check_op(lambda c: select_knn(c, _K), coords, reference=_select),
        "accumulate_knn": lambda: check_op(
            accumulate_knn, weights, features, _select(coords)[0], reference=_accumulate
        ),
    }
    for name, check in checks.items():
        try:
            check()
        except (WeightsvcError, tf.errors.OpError) as error:
            yield name, str(error)
        else:
            yield name, None


def _select(coords: Array) -> tuple[Array, Array]:
    distsq = np.square(coords[:, None].astype(np.float64) - coords).sum(axis=2)
    indices = np.argsort(distsq, kind="stable")[:, :_K]
    return indices, np.take_along_axis(distsq, indices, 1)


def _accumulate(weights: Array, features: Array, indices: Array) -> Array:
    products = weights[:, :, None].astype(np.float64) * features[indices]
    return np.hstack([products.mean(axis=1), products.max(axis=1)])
