"""HGCalML's functions, stored layers and op names, on weightsvc's kernels.

A whole network of HGCalML's needs none of these: `weightsvc.load_model` rebuilds it.
"""

from weightsvc._gnn.hgcalml.functions import (
    AccumulateKnn,
    AccumulateLinKnn,
    BinnedSelectKnn,
    BuildCondensates,
    PushKnn,
    SelectKnn,
)
from weightsvc._gnn.hgcalml.load_layer import load_layer
from weightsvc._gnn.hgcalml.original_ops import register_ops

__all__ = [
    "AccumulateKnn",
    "AccumulateLinKnn",
    "BinnedSelectKnn",
    "BuildCondensates",
    "PushKnn",
    "SelectKnn",
    "load_layer",
    "register_ops",
]
