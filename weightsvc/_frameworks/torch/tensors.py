"""Turning NumPy's arrays into PyTorch's tensors, and back."""

import sys
from typing import Any

import numpy as np
import torch

from weightsvc._base.errors import FormatError
from weightsvc._checkpoint.dtypes import DTYPES, Array, allocate
from weightsvc._checkpoint.memory import Fetch
from weightsvc._checkpoint.nests import to_tensor
from weightsvc._checkpoint.selection import Selection, gather, shifted
from weightsvc._restore.framework import NoValuesError

# A smaller tensor is as quick to copy, and may be a buffer that its module resizes.
_MIN_VIEWED_BYTES = 64 * 1024


def dtype_of(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def is_distributed(tensor: Any) -> bool:
    """Tell whether a tensor is a DTensor."""
    return isinstance(tensor, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def local_part_of(tensor: Any) -> Any:
    """Return a view of what this process holds, through which no gradient flows."""
    return tensor.detach().to_local() if is_distributed(tensor) else tensor.detach()


def swap_in(tensor: Any, other: Any) -> None:
    """Make a tensor hold what `other` holds, and the reverse. It keeps its class and its attributes."""
    other.requires_grad_(tensor.requires_grad)
    other.__class__ = type(tensor)
    vars(other).update(vars(tensor))
    torch.utils.swap_tensors(tensor, other)


def value_of(tensor: Any) -> Array:
    """Return a copy of what this process holds, since training writes in place."""
    if tensor.is_meta:
        raise NoValuesError("it is on the meta device, and has no values")
    if dtype_of(tensor) not in DTYPES:
        raise FormatError(f"The dtype {tensor.dtype} is not supported.")
    local = local_part_of(tensor)
    array = allocate(tuple(local.shape), dtype_of(local))
    to_tensor(array).copy_(local)
    return array


def view_of(tensor: Any) -> Array:
    """Return what this process holds: as a view if it lies plainly in the CPU's memory, else as a copy."""
    local = local_part_of(tensor)
    array = memory_of(local)
    if array is None or array.nbytes < _MIN_VIEWED_BYTES:
        return value_of(tensor)
    return array


def fetcher_of(tensor: Any) -> Fetch | None:
    """Return what copies slices on demand, if `view_of` would copy a large tensor whole, as from a GPU."""
    local = local_part_of(tensor)
    if type(local) is not torch.Tensor or local.is_meta or dtype_of(local) not in DTYPES:
        return None
    if local.layout != torch.strided or local.nbytes < _MIN_VIEWED_BYTES or memory_of(local) is not None:
        return None

    def fetch(selection: Selection) -> Array:
        bounds = tuple(slice(int(positions[0]), int(positions[-1]) + 1) for positions in selection)
        return gather(value_of(local[bounds]), shifted(selection, tuple(-each.start for each in bounds)))

    return fetch


def memory_of(tensor: Any) -> Array | None:
    """Return an array that shares a tensor's memory, or None unless that lies plainly in the CPU's."""
    if not (type(tensor) is torch.Tensor and tensor.is_cpu and dtype_of(tensor) in DTYPES):
        return None
    if not tensor.numel() or not tensor.is_contiguous():
        return None
    if tensor.is_conj() or tensor.is_neg() or tensor.is_pinned():
        return None
    # `Tensor.numpy` would forbid resizing the tensor's memory from then on.
    data = np.from_dlpack(tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8))
    return data.view(DTYPES[dtype_of(tensor)]).reshape(tuple(tensor.shape))


def whole_value_of(tensor: Any) -> Array:
    """Return a copy of all elements. For a DTensor, every rank must call this."""
    return value_of(tensor.full_tensor() if is_distributed(tensor) else tensor)
