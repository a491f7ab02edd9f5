"""Giving tensors their values. Each stays the object that it is, so ties and optimizers keep working.

Most tensors are overwritten with a copy. A large one on the CPU adopts the memory of the array that was read,
which saves that copy, and one on the meta device is swapped for a tensor on the CPU.
"""

import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from weightsvc._base.errors import MismatchError
from weightsvc._checkpoint.dtypes import Array
from weightsvc._checkpoint.nests import to_tensor
from weightsvc._frameworks.torch import private as torch_private
from weightsvc._frameworks.torch.modules import LiveModule
from weightsvc._frameworks.torch.tensors import local_part_of, swap_in

# Smaller arrays are copied. That costs little, and modules resize their small buffers, which cannot be done
# to an array's memory.
_MIN_ADOPTED_BYTES = 1024 * 1024
# The storages whose memory was adopted. They cannot be resized, but unlike other such they are not borrowed.
_adopted_storages: weakref.WeakSet[Any] = weakref.WeakSet()


def check_assignable(model: LiveModule, values: Sequence[tuple[Any, Array]]) -> None:
    """Raise if a tensor cannot take its array. After this check, `assign` refuses nothing."""
    for tensor, array in values:
        _check_expanded(model, tensor, array)
        if tensor.is_meta:
            _check_may_leave_meta(model, tensor)


def assign(values: Sequence[tuple[Any, Array]], *, may_adopt: bool) -> None:
    """Give each tensor its array. With `may_adopt`, a tensor may keep the array's memory as its own."""
    adopted: set[int] = set()

    def own_tensor_for(array: Array) -> Any:
        """Return a tensor of these values whose memory no other tensor has been given."""
        tensor = to_tensor(array)
        if not may_adopt or array.nbytes < _MIN_ADOPTED_BYTES or tensor.data_ptr() in adopted:
            return tensor.clone()
        adopted.add(tensor.data_ptr())
        _adopted_storages.add(tensor.untyped_storage())
        return tensor

    with torch.no_grad():
        for tensor, array in values:
            if tensor.is_meta:
                swap_in(tensor, own_tensor_for(array))
            elif may_adopt and array.nbytes >= _MIN_ADOPTED_BYTES and _may_change_memory(tensor):
                tensor.data = own_tensor_for(array)
                torch.autograd.graph.increment_version(tensor)
            else:
                with torch.inference_mode(tensor.is_inference()):
                    target = local_part_of(tensor)
                    target[_distinct(target)].copy_(to_tensor(array)[_distinct(target)])


def _distinct(target: Any) -> tuple[slice, ...]:
    """Return an index that leaves out the repeats of an expanded tensor, to which PyTorch will not write."""
    return tuple(slice(1 if stride == 0 else None) for stride in target.stride())


def _check_expanded(model: LiveModule, tensor: Any, array: Array) -> None:
    """Raise if the tensor repeats its elements along an axis, and the array does not."""
    target = local_part_of(tensor)
    if 0 not in target.stride():
        return
    repeated = np.broadcast_to(array[_distinct(target)], array.shape)
    if repeated.tobytes() != array.tobytes():
        raise MismatchError(
            f"{_name_of(tensor, model)!r} is expanded, so it cannot hold values that differ along that axis. "
            "Nothing was changed."
        )


def _check_may_leave_meta(model: LiveModule, tensor: Any) -> None:
    """Raise unless PyTorch will swap the tensor for another, which only trying it can tell."""
    other = torch.empty(0, dtype=tensor.dtype, device="meta")
    try:
        swap_in(tensor, other)
    except RuntimeError as error:
        raise MismatchError(
            f"Cannot move {_name_of(tensor, model)!r} off the meta device: {error}. Call "
            "to_empty(device=...) on the module first. Nothing was changed."
        ) from None
    torch.utils.swap_tensors(tensor, other)


def _name_of(tensor: Any, model: LiveModule) -> str:
    return next(variable.name for variable in model.variables if variable.first_shard is tensor)


def _may_change_memory(tensor: Any) -> bool:
    """Tell whether the tensor can take an array's memory in place of its own without anything noticing."""
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.is_cpu
        and tensor.is_contiguous()
        and not (tensor.is_shared() or tensor.is_pinned() or tensor.is_inference())
        and not torch.is_inference_mode_enabled()
        # Memory that cannot be resized is borrowed, as from a mapped file or an array.
        and (tensor.untyped_storage().resizable() or tensor.untyped_storage() in _adopted_storages)
        and torch_private.has_own_storage(tensor)
    )
