"""Graph network ops for TensorFlow. Importing this registers them, so that saved models load.

Start reading at `_neighbours` and `_condensation`, which have the public functions. Each of them

1. turns a dense or ragged batch into rows and row splits (`_batches`),
2. converts its arguments, and checks their types and static shapes (`_arguments`),
3. asks `_backend` whether the compiled kernels can run, and
4. calls the kernel (`_compiled`) or its twin of stock ops (`_twins`), either of which checks the values.

In shapes, V counts points, Q queries, K neighbours, D dimensions, F features and B events.
"""

from weightsvc._base import environment as _environment

_environment.require_tensorflow()

from weightsvc.ops._backend import backend, using
from weightsvc.ops._condensation import condensation_loss, condense
from weightsvc.ops._neighbours import accumulate_knn, gather_knn, push_knn, select_knn

__all__ = [
    "accumulate_knn",
    "backend",
    "condensation_loss",
    "condense",
    "gather_knn",
    "push_knn",
    "select_knn",
    "using",
]
