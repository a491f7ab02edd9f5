"""weightsvc for PyTorch: the graph ops in `ops`, and a drop-in for torch_cluster in `cluster`.

Nothing here imports TensorFlow. Importing this registers the operators, so that exported programs load.
"""

import importlib.util

from weightsvc._base.errors import MissingPackageError

if importlib.util.find_spec("torch") is None:
    raise MissingPackageError("weightsvc.torch needs PyTorch. Add it with `pip install torch`.")

from weightsvc.torch import cluster, ops

__all__ = ["cluster", "ops"]
