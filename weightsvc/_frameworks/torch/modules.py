"""Naming a module's parameters and buffers as its state_dict does, without what wrappers add."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from weightsvc._base.errors import FormatError, MismatchError
from weightsvc._checkpoint.boxes import Box, whole
from weightsvc._checkpoint.derived import with_slashes
from weightsvc._frameworks.torch import private as torch_private
from weightsvc._frameworks.torch.tensors import dtype_of, is_distributed
from weightsvc._restore.model import LiveModel, LiveVariable

_PARALLEL = (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)


@dataclass(frozen=True)
class LiveModule(LiveModel):
    # For each name, its dotted key without the steps into wrappers such as DataParallel.
    keys: dict[str, str] = field(default_factory=dict)
    # For each name, its key in the state_dict.
    full_keys: dict[str, str] = field(default_factory=dict)
    # Variables that the state_dict makes anew each time, so that only load_state_dict can assign them.
    derived: list[LiveVariable] = field(default_factory=list)
    # The keys of extra state that is no tensor.
    non_tensor_keys: list[str] = field(default_factory=list)


def state_of(what: Any) -> Mapping[str, Any]:
    """Return the live tensors of a module, of a mapping or of a lone tensor, by their keys."""
    if isinstance(what, torch.nn.Module):
        return dict(what.state_dict(keep_vars=True))
    return what if isinstance(what, Mapping) else {"tensor": what}


def walk_module(root: Any) -> LiveModule:
    """Return a variable for each tensor of which this process has a shard. Tied tensors are one variable."""
    is_module = isinstance(root, torch.nn.Module)
    label = type(_unwrapped(root)).__name__ if is_module else "the tensors given"
    state = state_of(root)
    variables: dict[Hashable, LiveVariable] = {}
    lazy_modules: dict[str, None] = {}
    keys: dict[str, str] = {}
    full_keys: dict[str, str] = {}
    non_tensor_keys: list[str] = []
    for full_key, tensor in state.items():
        key, owner = _follow_key(root, full_key) if is_module else (full_key, None)
        name = with_slashes(key)
        if not isinstance(tensor, torch.Tensor) and key.endswith(torch_private.EXTRA_STATE):
            if tensor is not None:
                non_tensor_keys.append(key)
            continue
        if torch.nn.parameter.is_lazy(tensor):
            lazy_modules[name.rpartition("/")[0]] = None
            continue
        box = _box_of(tensor, name, label)
        if box is None:
            continue
        if name in keys:
            raise MismatchError(f"In {label}, {full_keys[name]!r} and {full_key!r} are both {name!r}.")
        keys[name], full_keys[name] = key, full_key
        untied = LiveVariable([], tuple(tensor.shape), dtype_of(tensor), {box: tensor})
        variable = variables.setdefault(_identity(tensor), untied)
        variable.names.append(name)
        if owner is not None:
            variable.owners[name] = owner
    if not variables and (is_module or lazy_modules):
        advice = " It is lazy: call it once on an input." if lazy_modules else ""
        raise MismatchError(f"There are no parameters or buffers in {label}.{advice}")

    # The parameters are listed after the state_dict, for which FSDP puts its shards back in their place.
    tensors = [*root.parameters(), *root.buffers()] if is_module else state.values()
    live = {_identity(tensor) for tensor in tensors if not torch.nn.parameter.is_lazy(tensor)}
    return LiveModule(
        label,
        list(variables.values()),
        list(lazy_modules),
        keys=keys,
        full_keys=full_keys,
        derived=[variable for identity, variable in variables.items() if identity not in live],
        non_tensor_keys=non_tensor_keys,
    )


def _box_of(tensor: Any, name: str, label: str) -> Box | None:
    """Return the box of a tensor that this process has, if any. Raise unless the tensor is a dense one."""
    if not isinstance(tensor, torch.Tensor):
        kind = f"a {type(tensor).__name__}"
    elif tensor.is_quantized:
        kind = "quantized"
    elif tensor.is_nested:
        kind = "nested"
    elif tensor.layout != torch.strided:
        kind = "sparse"
    elif is_distributed(tensor):
        from weightsvc._frameworks.torch.distributed import local_box_of

        return local_box_of(tensor, name)
    elif _wraps_tensors(tensor):
        kind = f"a {type(tensor).__name__}"
    else:
        return whole(tuple(tensor.shape))
    raise FormatError(f"{name!r} in {label} is {kind}. Only dense tensors can be saved and restored.")


def _wraps_tensors(tensor: Any) -> bool:
    return hasattr(tensor, "__tensor_flatten__")


def _identity(tensor: Any) -> Hashable:
    """Return a value that is equal for tensors that are one weight: the same view of the same memory."""
    if tensor.is_meta or tensor.is_nested or tensor.layout != torch.strided or _wraps_tensors(tensor):
        return id(tensor)
    view = tensor.dtype, tuple(tensor.shape), tensor.stride(), tensor.is_conj(), tensor.is_neg()
    return (tensor.device, tensor.data_ptr(), view) if tensor.numel() else id(tensor)


def _unwrapped(module: Any) -> Any:
    while isinstance(module, _PARALLEL) or torch_private.is_compiled_wrapper(module):
        module = next(module.children())
    return module


def _follow_key(root: Any, key: str) -> tuple[str, Any]:
    """Return the key without the steps into wrapped modules, and the last module on its way."""
    owner, kept = root, []
    for step in key.split("."):
        if not (step in torch_private.WRAPPED_AS or (step == "module" and isinstance(owner, _PARALLEL))):
            kept.append(step)
        if isinstance(child := getattr(owner, step, None), torch.nn.Module):
            owner = child
    return ".".join(kept), owner
