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
# The modules of PyTorch whose code for loading a restore does not need to call.
_PLAIN_LOADING = (
    "torch.nn.modules.module",
    "torch.nn.modules.batchnorm",
    "torch.nn.modules.instancenorm",
    "torch.distributed.fsdp._fully_shard",
    "torch.distributed.algorithms._checkpoint",
)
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


def has_own_loading(module: Any) -> bool:
    """Tell whether load_state_dict does more for this module itself than copy its tensors.

    Normalizations only make up for a missing counter. The hooks of sharding and of activation checkpointing
    only undo what they did to the state_dict.
    """
    pre_hooks = [getattr(hook, "hook", hook) for hook in module._load_state_dict_pre_hooks.values()]
    code = [*pre_hooks, *module._load_state_dict_post_hooks.values(), module._load_from_state_dict]
    return has_extra_state(module) or not all(map(_only_copies, code))


def _only_copies(function: Any) -> bool:
    return str(getattr(function, "__globals__", {}).get("__name__")).startswith(_PLAIN_LOADING)


def has_extra_state(module: Any) -> bool:
    """Tell whether a module gives extra state, and takes it."""
    kind, base = type(module), torch.nn.Module
    return (
        kind.get_extra_state is not base.get_extra_state and kind.set_extra_state is not base.set_extra_state
    )


def has_forward_pre_hooks(module: Any) -> bool:
    return bool(module._forward_pre_hooks)


def is_offloaded(module: Any) -> bool:
    """Tell whether accelerate fetches this module's weights from elsewhere whenever the module is called."""
    hook = vars(module).get("_hf_hook")
    return any(getattr(each, "offload", False) for each in getattr(hook, "hooks", [hook]))


def count_writes(tensor: Any) -> int | None:
    """Return how often a tensor was changed in place. Lazy ones and those of inference mode do not count."""
    return None if torch.nn.parameter.is_lazy(tensor) or tensor.is_inference() else int(tensor._version)


def metadata_of(state: Any) -> Any:
    """Return what a state_dict says of each module, such as its version, or None."""
    return getattr(state, "_metadata", None)


def set_metadata(state: Any, metadata: Any) -> None:
    state._metadata = metadata


def without_load_options(facts: dict[str, Any]) -> dict[str, Any]:
    """Return a module's metadata without what an earlier load_state_dict(assign=True) has left in it."""
    return {key: value for key, value in facts.items() if key != "assign_to_params_buffers"}
