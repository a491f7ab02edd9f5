"""Calls the C interface of the kernels, ops/bindings/c/weightsvc.h, on PyTorch's tensors.

The structures here mirror that header. `Library.run` describes the inputs to the library, which calls back
for the memory of each output and of its scratch space, so that all of it comes from PyTorch's allocator.
"""

import ctypes
import multiprocessing
from collections.abc import Generator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from types import GeneratorType
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

from weightsvc._base.errors import UnavailableError
from weightsvc._kernels.library import KernelLibrary, find
from weightsvc.torch._arguments import refuse

# What a kernel reads on its device is a tensor. What it reads on the host is an array or a number.
Input: TypeAlias = Tensor | np.ndarray[Any, Any] | int | float

# The constants of weightsvc.h.
_TYPES = (torch.float32, torch.float64, torch.int32, torch.int64)
_BAD_ARGUMENT, _OUT_OF_MEMORY = 1, 2
_MAX_RANK, _CPU, _SCRATCH = 2, -1, -1


class _Array(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("type", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("shape", ctypes.c_int64 * _MAX_RANK),
    )


class _Request(ctypes.Structure):
    _fields_ = (("output", ctypes.c_int32), ("array", _Array))


_Allocate = ctypes.CFUNCTYPE(None, ctypes.py_object, ctypes.POINTER(_Request))
# A call's context is the generator of _Allocations.serve, and each request is sent into it.
_SEND_TO_CONTEXT = _Allocate(GeneratorType.send)


class _Call(ctypes.Structure):
    _fields_ = (
        ("inputs", ctypes.POINTER(_Array)),
        ("input_count", ctypes.c_int32),
        ("threads", ctypes.c_int32),
        ("run_on_team", ctypes.c_void_p),
        ("device", ctypes.c_int32),
        ("stream", ctypes.c_void_p),
        ("allocate", _Allocate),
        ("context", ctypes.py_object),
    )


@dataclass
class _Allocations:
    """The tensors that one call has asked for."""

    device: torch.device
    outputs: dict[int, Tensor] = field(default_factory=dict)
    scratch: list[Tensor] = field(default_factory=list)
    # An exception cannot pass through C, so it waits here.
    errors: list[BaseException] = field(default_factory=list)

    def serve(self) -> Generator[None, Any, None]:
        """Answer each request that is sent in, until one fails.

        Python raises a pending KeyboardInterrupt as soon as the library calls back. A generator resumes
        inside its `try` and catches that, where a function would lose it on its first line.
        """
        try:
            while True:
                self._answer((yield).contents)
        except GeneratorExit:
            return
        except BaseException as error:
            self.errors.append(error)
        while True:
            yield

    def _answer(self, request: _Request) -> None:
        array = request.array
        tensor = torch.empty(array.shape[: array.rank], dtype=_TYPES[array.type], device=self.device)
        if request.output == _SCRATCH:
            self.scratch.append(tensor)
        else:
            self.outputs[request.output] = tensor
        array.data = tensor.data_ptr()


class Place(NamedTuple):
    """Where a kernel runs, in the terms of weightsvc.h."""

    device: int
    stream: int
    # The library changes which card is the thread's current one. Leaving this context changes it back.
    guard: AbstractContextManager[Any]


def place_of(device: torch.device) -> Place:
    if device.type == "cpu":
        return Place(_CPU, 0, nullcontext())
    return Place(device.index, torch.cuda.current_stream(device).cuda_stream, torch.cuda.device(device))


def _openmp_of_torch() -> ctypes.c_void_p | None:
    """Return the function that runs work on PyTorch's threads, or None if the kernels must use their own."""
    # OpenMP's threads do not survive a fork. The library notices only those that come after it is loaded.
    if multiprocessing.parent_process() is not None:
        return None
    function = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    return None if function is None else ctypes.cast(function, ctypes.c_void_p)


class Library(KernelLibrary):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        self.functions.weightsvc_last_error.restype = ctypes.c_char_p
        self._openmp_parallel = _openmp_of_torch()

    def run(self, op: str, device: torch.device, inputs: tuple[Input, ...]) -> tuple[Tensor, ...]:
        """Return the outputs of an op. They and its scratch memory come from PyTorch's allocator."""
        dense = [_dense(each, device) for each in inputs]
        arrays = (_Array * len(dense))(*map(_array_of, dense))
        allocations, place = _Allocations(device), place_of(device)
        allocator = allocations.serve()
        next(allocator)
        call = _Call(
            inputs=arrays,
            input_count=len(arrays),
            threads=torch.get_num_threads(),
            run_on_team=self._openmp_parallel,
            device=place.device,
            stream=place.stream,
            allocate=_SEND_TO_CONTEXT,
            context=allocator,
        )
        self.apply_simd_cap()
        with place.guard:
            status = self.functions.weightsvc_run(op.encode(), ctypes.byref(call))
        if allocations.errors:
            # If the error stayed in the list, a cycle of references would keep the tensors alive.
            raise allocations.errors.pop()
        if status:
            message = self.functions.weightsvc_last_error().decode()
            if status == _BAD_ARGUMENT:
                refuse(message)
            if status == _OUT_OF_MEMORY:
                raise torch.OutOfMemoryError(message)
            raise RuntimeError(message)
        return tuple(tensor for _, tensor in sorted(allocations.outputs.items()))


def _dense(value: Input, device: torch.device) -> Tensor:
    """Return an input as a contiguous tensor. An array or a number stays on the host."""
    if not isinstance(value, Tensor):
        return torch.from_numpy(np.array(value, np.int64 if isinstance(value, int) else None))
    if value.device != device:
        refuse(f"All tensors must be on {device}, but one is on {value.device}")
    return value.contiguous()


def _array_of(tensor: Tensor) -> _Array:
    """Describe a tensor. The library refuses a type or a rank that it does not take, by the input's name."""
    type_number = _TYPES.index(tensor.dtype) if tensor.dtype in _TYPES else len(_TYPES)
    return _Array(tensor.data_ptr(), type_number, tensor.dim(), tuple(tensor.shape[:_MAX_RANK]))


def _load() -> Library | UnavailableError:
    try:
        return Library(find("libweightsvc_kernels.so"))
    except UnavailableError as reason:
        return reason


# The library, or the reason why there is none.
LIBRARY = _load()
