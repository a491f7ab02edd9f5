"""Chooses between the compiled kernels and their twins of stock ops. Every operator goes through `run`."""

import functools
from typing import Literal

import torch
from torch import Tensor

from weightsvc._base.errors import UnavailableError
from weightsvc._kernels import self_test
from weightsvc._kernels.library import built_without_cuda, warn_of_fallback
from weightsvc.torch import _compiled, _twins
from weightsvc.torch._arguments import refuse

Choice = Literal["torch"] | None


def backend(device: str | torch.device | None = None) -> str:
    """Name what the ops run on: "avx512", "avx2", "baseline", "cuda" or "torch".

    Args:
        device: Such as "cpu" or "cuda:1". By default, the one on which a new tensor would be made.
    """
    place = torch.get_default_device() if device is None else torch.device(device)
    library = _library_for(place)
    if isinstance(library, str):
        return "torch"
    if place.type == "cuda":
        return "cuda"
    library.apply_simd_cap()
    return library.simd_level()


def asks_for_twins(choice: Choice) -> bool:
    if choice not in (None, "torch"):
        refuse(f'backend must be "torch", or None for the fastest available, but is {choice!r}')
    return choice == "torch"


def run(op: str, first: Tensor, *others: _compiled.Input, on_twins: bool = False) -> tuple[Tensor, ...]:
    """Run an op of ops/bindings/c/weightsvc.h on the device of its first input."""
    device, inputs = first.device, (first, *others)
    if not on_twins:
        library = _library_for(device)
        if not isinstance(library, str):
            return library.run(op, device, inputs)
        warn_of_fallback("PyTorch", reason=library)
    outputs: tuple[Tensor, ...] = getattr(_twins, op)(*inputs)
    return outputs


def _library_for(device: torch.device) -> _compiled.Library | str:
    """Return the library if its kernels can run on the device, and else the reason why they cannot."""
    library = _compiled.LIBRARY
    if isinstance(library, UnavailableError):
        return str(library)
    if device.type == "cpu":
        return library
    if device.type != "cuda" or torch.version.hip:
        return f"weightsvc has compiled kernels for CPUs and for NVIDIA's GPUs, but not for this {device}"
    if not library.has_cuda:
        return built_without_cuda()
    if not torch.cuda.is_available():
        return "PyTorch sees no GPU"
    card = torch.cuda.current_device() if device.index is None else device.index
    return _fault_on_card(library.self_test, card) or library


_fault_on_card = functools.cache(self_test.find_fault)
