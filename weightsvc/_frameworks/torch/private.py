"""Every private name of PyTorch that saving and restoring use.

tests/frameworks/torch/test_private.py says which one has moved.
"""

import sys
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

# The attributes under which torch.compile and activation checkpointing keep the module that they wrap.
WRAPPED_AS = ("_orig_mod", "_checkpoint_wrapped_module")
EXTRA_STATE = "_extra_state"
# A context that sees every operator that runs within it.
DispatchMode = TorchDispatchMode


def has_own_storage(tensor: Any) -> bool:
    """Tell whether no other tensor or array shares this tensor's memory."""
    storage = tensor.untyped_storage()
    # One use is the tensor's, and one that of `storage`.
    return bool(torch._C._storage_Use_Count(storage._cdata) == 2)


def is_compiled_wrapper(module: Any) -> bool:
    """Tell whether a module is what torch.compile returns."""
    frames = sys.modules.get("torch._dynamo.eval_frame")
    return frames is not None and isinstance(module, frames.OptimizedModule)
