"""Putting a module back as it was, after its own loading has failed or was only tried."""

import copy
from collections import deque
from collections.abc import Iterable
from typing import Any, Self

import numpy as np
import torch

from weightsvc._checkpoint.dtypes import DTYPES, Array
from weightsvc._checkpoint.nests import to_tensor
from weightsvc._frameworks.torch import private as torch_private
from weightsvc._frameworks.torch.tensors import dtype_of, is_distributed, local_part_of, swap_in, value_of


class ModuleSnapshot:
    """A copy of what modules hold: tensors, attributes, containers and extra state.

    As a context, it puts all of that back if the block raises. What a hook changes elsewhere stays changed.
    """

    def __init__(self, root: Any) -> None:
        self._seen: set[int] = set()
        self._tensors: dict[int, _SavedTensor] = {}
        self._containers: list[tuple[Any, Any]] = []
        self._modules: list[tuple[Any, type]] = []
        self._extra_states = [
            (module, _copy_if_possible(module.get_extra_state()))
            for module in root.modules()
            if torch_private.has_extra_state(module)
        ]
        self._save(root)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if error is not None:
            self.put_back()

    def put_back(self) -> None:
        # Extra state may lie in any kind of object, which only the module knows how to set.
        try:
            for module, state in self._extra_states:
                module.set_extra_state(state)
        finally:
            for container, contents in self._containers:
                _refill(container, contents)
            for module, kind in self._modules:
                module.__class__ = kind
            for saved in self._tensors.values():
                saved.put_back()

    def was_written(self, tensor: Any) -> bool:
        """Tell whether a tensor was given values since the snapshot, or did not exist then."""
        saved = self._tensors.get(id(tensor))
        return saved is None or saved.was_written()

    def leave_meta(self, tensors: Iterable[Any]) -> None:
        """Give memory on the CPU to those of the tensors that are on the meta device."""
        for tensor in tensors:
            if tensor.is_meta and not is_distributed(tensor):
                self._tensors[id(tensor)].leave_meta()

    def return_to_meta(self) -> None:
        """Undo `leave_meta` for the tensors that have got no values since."""
        for saved in self._tensors.values():
            if saved.on_meta is not None and not saved.was_written():
                saved.put_back()

    def _save(self, value: Any) -> None:
        if id(value) in self._seen:
            return
        self._seen.add(id(value))
        held: Iterable[Any] = ()
        if isinstance(value, torch.Tensor):
            self._tensors[id(value)] = _SavedTensor(value)
        elif isinstance(value, torch.nn.Module):
            self._modules.append((value, type(value)))
            held = [vars(value), *value.children(), *value.parameters(False), *value.buffers(False)]
        elif isinstance(value, np.ndarray) and value.flags.writeable:
            self._containers.append((value, value.copy()))
        elif isinstance(value, dict):
            self._containers.append((value, list(value.items())))
            held = value.values()
        elif isinstance(value, list | set | deque):
            self._containers.append((value, list(value)))
            held = value
        elif isinstance(value, tuple):
            held = value
        for each in held:
            self._save(each)


class _SavedTensor:
    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor
        self._kind = type(tensor)
        self._writes = torch_private.count_writes(tensor)
        # A hook may resize the tensor or give it other memory. This view keeps the present shape and memory.
        self._view = None
        self._values: Array | None = None
        self._was_meta = tensor.is_meta
        # After `leave_meta`, what the tensor was before.
        self.on_meta: Any = None
        if tensor.layout == torch.strided and not (tensor.is_meta or tensor.is_nested):
            self._view = data_of(tensor)
            if dtype_of(tensor) in DTYPES:
                self._values = value_of(self._view)

    def leave_meta(self) -> None:
        tensor = self._tensor
        other = torch.zeros(data_of(tensor).shape, dtype=tensor.dtype, device="cpu")
        swap_in(tensor, other)
        self.on_meta, self._writes = other, torch_private.count_writes(tensor)

    def was_written(self) -> bool:
        tensor = self._tensor
        if type(tensor) is not self._kind or torch_private.count_writes(tensor) != self._writes:
            return True
        # PyTorch does not count what is written through `data`.
        if self.on_meta is not None:
            return bool(_bytes_of(value_of(data_of(tensor))).any())
        return self._has_moved() or self._has_other_values()

    def put_back(self) -> None:
        if self.on_meta is not None:
            torch.utils.swap_tensors(self._tensor, self.on_meta)
            self.on_meta = None
            return
        if self._was_meta and not self._tensor.is_meta:
            swap_in(self._tensor, torch.empty_like(self._tensor, device="meta"))
        if self._has_moved():
            self._tensor.data = self._view
        self._tensor.__class__ = self._kind
        if self._values is not None and self._has_other_values():
            with torch.inference_mode(self._tensor.is_inference()):
                local_part_of(self._view).copy_(to_tensor(self._values))

    def _has_moved(self) -> bool:
        if self._view is None or is_distributed(self._view):
            return False
        return _place_of(data_of(self._tensor)) != _place_of(self._view)

    def _has_other_values(self) -> bool:
        if self._values is None:
            return False
        return not np.array_equal(_bytes_of(value_of(self._view)), _bytes_of(self._values))


def data_of(tensor: Any) -> Any:
    """Return a view of a tensor through which no gradient flows. A lazy tensor gives an empty one."""
    if torch.nn.parameter.is_lazy(tensor):
        return torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    return tensor.data


def _place_of(tensor: Any) -> tuple[object, ...]:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def _bytes_of(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)


def _copy_if_possible(state: Any) -> Any:
    try:
        return copy.deepcopy(state)
    except (TypeError, RuntimeError):
        return state


def _refill(container: Any, contents: Any) -> None:
    if isinstance(container, np.ndarray):
        container[...] = contents
    elif isinstance(container, dict):
        # Some dicts are frozen, so one that has not changed is not touched.
        present = [(key, id(value)) for key, value in container.items()]
        if present != [(key, id(value)) for key, value in contents]:
            container.clear()
            container.update(dict(contents))
    elif list(map(id, container)) != list(map(id, contents)):
        container.clear()
        add = container.update if isinstance(container, set) else container.extend
        add(contents)
