"""weightsvc for PyTorch: the graph ops in `ops`, and a drop-in for torch_cluster in `cluster`.

Start reading at those two. Their functions call PyTorch operators (`_operators`, `_cluster_operators`), which
compilers treat as a whole. An operator hands its work to `_backend`, which runs the compiled kernel
(`_compiled`) or its twin of stock ops (`_twins`).

`checkpoint` names the writer and the reader for torch.distributed.checkpoint. Import it by itself.

Nothing here imports TensorFlow. Importing this registers the operators, so that exported programs load.
"""

import importlib.util

from weightsvc._base.errors import MissingPackageError

if importlib.util.find_spec("torch") is None:
    raise MissingPackageError("weightsvc.torch needs PyTorch. Add it with `pip install torch`.")

from weightsvc.torch import cluster, ops

__all__ = ["cluster", "ops"]
