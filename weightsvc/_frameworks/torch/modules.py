"""Naming a module's parameters and buffers as its state_dict does, without what wrappers add."""

import dataclasses
import inspect
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from weightsvc._base.errors import FormatError, MismatchError
from weightsvc._checkpoint.boxes import Box, whole
from weightsvc._checkpoint.derived import with_slashes
from weightsvc._frameworks.torch import private as torch_private
from weightsvc._frameworks.torch.tensors import dtype_of, is_distributed
from weightsvc._restore.model import LiveModel, LiveVariable

_PARALLEL = (torch.nn.DataParallel, torch.nn.parallel.DistributedDataParallel)
# Many published files lack this counter of a normalization, and load_state_dict does not miss it.
COUNTER = "num_batches_tracked"
# The shape of a lazy tensor, until it is given one.
_LAZY_SHAPE = (0,)


class PlainItem(NamedTuple):
    """An item of a state_dict that is no tensor, such as extra state."""

    full_key: str
    value: Any


@dataclass(frozen=True)
class LiveModule(LiveModel):
    # For each name, its dotted key without the steps into wrappers such as DataParallel.
    keys: dict[str, str] = field(default_factory=dict)
    # For each name, its key in the state_dict.
    full_keys: dict[str, str] = field(default_factory=dict)
    # The items that are no tensors, by their keys without the steps into wrappers.
    plain: dict[str, PlainItem] = field(default_factory=dict)
    # The scopes of the modules that have code of their own for loading. With any, load_state_dict is called.
    own_loading: Sequence[str] = ()
    # The names of the tensors on the meta device that no state_dict holds.
    on_meta: Sequence[str] = ()
    # The `_metadata` of the state_dict. In a plan's model, it is that of the source.
    metadata: Mapping[str, Any] = field(default_factory=dict)
    # The configs that are saved with it, by their paths.
    files: Mapping[str, bytes] = field(default_factory=dict)
    # Only a plan's model has the rest: the source's items that are no tensors, by their keys in the
    # state_dict, and why others cannot be restored, by their names.
    plain_to_load: dict[str, Any] = field(default_factory=dict)
    plain_faults: dict[str, str] = field(default_factory=dict)
    is_strict: bool = True


def state_of(what: Any) -> Mapping[str, Any]:
    """Return the live tensors of a module, of a mapping or of a lone tensor, by their keys."""
    if not isinstance(what, torch.nn.Module):
        return what if isinstance(what, Mapping) else {"tensor": what}
    options: dict[str, Any] = {"keep_vars": True} if accepts(what.state_dict, "keep_vars") else {}
    state: Mapping[str, Any] = what.state_dict(**options)
    return state


def accepts(method: Any, keyword: str) -> bool:
    """Tell whether a method, which a subclass may have overridden, takes an argument of this name."""
    try:
        inspect.signature(method).bind_partial(**{keyword: None})
    except TypeError:
        return False
    return True


def walk_module(root: Any) -> LiveModule:
    """Return a variable for each tensor of which this process has a shard. Tied tensors are one variable."""
    is_module = isinstance(root, torch.nn.Module)
    label = type(unwrapped(root)).__name__ if is_module else "the tensors given"
    state = state_of(root)
    variables: dict[Hashable, LiveVariable] = {}
    keys: dict[str, str] = {}
    full_keys: dict[str, str] = {}
    plain: dict[str, PlainItem] = {}
    for full_key, tensor in state.items():
        key, owner = follow_key(root, full_key) if is_module else (full_key, None)
        name = with_slashes(key)
        if is_module and not isinstance(tensor, torch.Tensor):
            plain[key] = PlainItem(full_key, tensor)
            continue
        box = box_of(tensor, name, label)
        if box is None:
            continue
        if name in keys:
            raise MismatchError(f"In {label}, {full_keys[name]!r} and {full_key!r} are both {name!r}.")
        keys[name], full_keys[name] = key, full_key
        untied = LiveVariable([], _shape_of(tensor), dtype_of(tensor), {box: tensor})
        variable = variables.setdefault(_identity(tensor), untied)
        variable.names.append(name)
        if owner is not None:
            variable.owners[name] = owner
    model = LiveModule(label, list(variables.values()), keys=keys, full_keys=full_keys)
    if not is_module:
        return model
    if not variables and not plain:
        raise MismatchError(f"There are no parameters or buffers in {label}.")

    # The parameters are listed after the state_dict, for which FSDP puts its shards back in their place.
    live = {_identity(tensor) for tensor in (*root.parameters(), *root.buffers())}
    # What the state_dict makes anew each time can be assigned only by load_state_dict.
    made_anew = [variable.name for identity, variable in variables.items() if identity not in live]
    on_meta = left_on_meta(root, state)
    return dataclasses.replace(
        model,
        stateful=[*map(with_slashes, plain), *on_meta],
        plain=plain,
        own_loading=_scopes_with_own_loading(root, [*made_anew, *map(with_slashes, plain)]),
        on_meta=on_meta,
        metadata=torch_private.metadata_of(state) or {},
    )


def _scopes_with_own_loading(root: Any, made_anew: Sequence[str]) -> list[str]:
    if getattr(root.load_state_dict, "__func__", None) is not torch.nn.Module.load_state_dict:
        return [""]
    scopes = [name.rpartition("/")[0] for name in made_anew]
    for path, module in root.named_modules(remove_duplicate=False):
        if torch_private.has_own_loading(module):
            scopes.append(with_slashes(follow_key(root, path)[0]))
    return list(dict.fromkeys(scopes))


def left_on_meta(root: Any, state: Mapping[str, Any]) -> list[str]:
    """Return the names of a module's tensors that are on the meta device, and not in its state_dict."""
    listed = set(map(id, state.values()))
    names = []
    for path, module in root.named_modules():
        held = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
        # A hook before each call, as of weight_norm or pruning, makes such attributes anew.
        if not torch_private.has_forward_pre_hooks(module):
            held += [item for item in vars(module).items() if isinstance(item[1], torch.Tensor)]
        for leaf, tensor in held:
            key = f"{path}.{leaf}" if path else leaf
            if tensor.is_meta and id(tensor) not in listed and key not in state:
                names.append(with_slashes(follow_key(root, key)[0]))
    return names


def _shape_of(tensor: Any) -> tuple[int, ...]:
    return _LAZY_SHAPE if torch.nn.parameter.is_lazy(tensor) else tuple(tensor.shape)


def box_of(tensor: Any, name: str, label: str) -> Box | None:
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
        return whole(_shape_of(tensor))
    raise FormatError(f"{name!r} in {label} is {kind}. Only dense tensors can be saved and restored.")


def _wraps_tensors(tensor: Any) -> bool:
    return hasattr(tensor, "__tensor_flatten__")


def _identity(tensor: Any) -> Hashable:
    """Return a value that is equal for tensors that are one weight: the same view of the same memory."""
    if torch.nn.parameter.is_lazy(tensor):
        return id(tensor)
    if tensor.is_meta or tensor.is_nested or tensor.layout != torch.strided or _wraps_tensors(tensor):
        return id(tensor)
    # A subclass that wraps other tensors, or a tensor of XLA, has no memory. Its address is only its offset.
    if not tensor.numel() or tensor.data_ptr() in (0, tensor.storage_offset() * tensor.element_size()):
        return id(tensor)
    view = tensor.dtype, tuple(tensor.shape), tensor.stride(), tensor.is_conj(), tensor.is_neg()
    return tensor.device, tensor.data_ptr(), view


def unwrapped(module: Any) -> Any:
    while isinstance(module, _PARALLEL) or torch_private.is_compiled_wrapper(module):
        module = next(module.children())
    return module


def follow_key(root: Any, key: str) -> tuple[str, Any]:
    """Return the key without the steps into wrapped modules, and the last module on its way."""
    owner, kept = root, []
    for step in key.split("."):
        if not (step in torch_private.WRAPPED_AS or (step == "module" and isinstance(owner, _PARALLEL))):
            kept.append(step)
        if isinstance(child := getattr(owner, step, None), torch.nn.Module):
            owner = child
    return ".".join(kept), owner


def full_key_for(root: Any, name: str) -> str:
    """Return the key that a name would have in the state_dict, with the steps into wrapped modules."""
    owner, steps = root, []
    for step in name.split("/"):
        while isinstance(owner, _PARALLEL) or torch_private.is_compiled_wrapper(owner):
            attribute, owner = next(owner.named_children())
            steps.append(attribute)
        steps.append(step)
        owner = getattr(owner, step, None)
    return ".".join(steps)
