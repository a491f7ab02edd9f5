"""Giving tensors their values. Each stays the object that it is, so ties and optimizers keep working."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from weightsvc._base.errors import MismatchError
from weightsvc._checkpoint.dtypes import Array
from weightsvc._frameworks.torch import private as torch_private
from weightsvc._frameworks.torch.modules import LiveModule
from weightsvc._frameworks.torch.tensors import local_part_of, to_tensor

# An array's memory cannot be resized, as modules do with their small buffers. A copy of those costs nothing.
_MIN_ADOPTED_BYTES = 1024 * 1024


def assign(root: Any, model: LiveModule, values: Sequence[tuple[Any, Array]], *, may_adopt: bool) -> None:
    adopted: set[int] = set()

    def owned(array: Array) -> Any:
        """No two tensors may end up with one array."""
        tensor = to_tensor(array)
        if not may_adopt or array.nbytes < _MIN_ADOPTED_BYTES or tensor.data_ptr() in adopted:
            return tensor.clone()
        adopted.add(tensor.data_ptr())
        return tensor

    derived = {id(variable.first_shard): variable for variable in model.derived}
    live = [(tensor, array) for tensor, array in values if id(tensor) not in derived]
    for tensor, array in live:
        _check_expanded(model, tensor, array)
    with torch.no_grad():
        _load_derived(root, model, {derived[id(t)].name: owned(a) for t, a in values if id(t) in derived})
        present = [(tensor, array) for tensor, array in live if not tensor.is_meta]
        _materialize(model, [(tensor, owned(array)) for tensor, array in live if tensor.is_meta])
        for tensor, array in present:
            if may_adopt and array.nbytes >= _MIN_ADOPTED_BYTES and _may_move(tensor):
                tensor.data = owned(array)
                torch.autograd.graph.increment_version(tensor)
            else:
                with torch.inference_mode(tensor.is_inference()):
                    target = local_part_of(tensor)
                    target[_distinct(target)].copy_(to_tensor(array)[_distinct(target)])


def _distinct(target: Any) -> tuple[slice, ...]:
    """An expanded tensor has one place for a whole axis, and PyTorch refuses to write to that."""
    return tuple(slice(1 if stride == 0 else None) for stride in target.stride())


def _check_expanded(model: LiveModule, tensor: Any, array: Array) -> None:
    target = local_part_of(tensor)
    if (
        0 in target.stride()
        and np.broadcast_to(array[_distinct(target)], array.shape).tobytes() != array.tobytes()
    ):
        raise MismatchError(
            f"{_name_of(tensor, model)!r} is expanded, so it cannot hold values that differ along that axis. "
            "Nothing was changed."
        )


def _name_of(tensor: Any, model: LiveModule) -> str:
    return next(variable.name for variable in model.variables if variable.first_shard is tensor)


def _may_move(tensor: Any) -> bool:
    """Whether nothing could tell that the tensor has taken the array's memory in place of its own."""
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.is_cpu
        and tensor.is_contiguous()
        and not (tensor.is_shared() or tensor.is_pinned() or tensor.is_inference())
        and not torch.is_inference_mode_enabled()
        # What cannot be resized is borrowed, as from a mapped file or an array.
        and tensor.untyped_storage().resizable()
        and torch_private.has_own_storage(tensor)
    )


def _load_derived(root: Any, model: LiveModule, tensors: dict[str, Any]) -> None:
    if tensors:
        # Its hooks may need the other keys too.
        state = root.state_dict()
        state.update({model.full_keys[name]: tensor for name, tensor in tensors.items()})
        root.load_state_dict(state)


def _materialize(model: LiveModule, pairs: Sequence[tuple[Any, Any]]) -> None:
    """Move tensors from the meta device to the CPU: all of them, or none."""
    for done, (tensor, filled) in enumerate(pairs):
        filled.requires_grad_(tensor.requires_grad)
        filled.__class__ = type(tensor)
        vars(filled).update(vars(tensor))
        try:
            torch.utils.swap_tensors(tensor, filled)
        except RuntimeError as error:
            for pair in pairs[:done]:
                torch.utils.swap_tensors(*pair)
            name = _name_of(tensor, model)
            raise MismatchError(
                f"Cannot move {name!r} off the meta device: {error}. Call to_empty(device=...) on the module "
                "first. Nothing was changed."
            ) from None
