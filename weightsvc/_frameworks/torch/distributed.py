"""DTensors: which box of one this process holds, and how the processes exchange their shards."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor import Replicate, distribute_tensor

from weightsvc._base.errors import FormatError
from weightsvc._checkpoint.boxes import Box
from weightsvc._checkpoint.checkpoint import Variable, dtype_of
from weightsvc._frameworks.torch.filling import Target, fill_tensors
from weightsvc._frameworks.torch.tensors import local_part_of
from weightsvc._restore.framework import ProcessGroup


def local_box_of(tensor: Any, name: str) -> Box | None:
    """Return the box of a DTensor that this process holds, or None if the process is outside its mesh."""
    if tensor.device_mesh.get_coordinate() is None:
        return None
    if any(placement.is_partial() for placement in tensor.placements):
        raise FormatError(f"{name!r} is a DTensor that still awaits a reduction. Redistribute it first.")
    spans = [_span_of(tensor, axis) for axis in range(tensor.ndim)]
    shape = tuple(local_part_of(tensor).shape)
    if [None if span is None else len(span) for span in spans] != list(shape):
        raise FormatError(
            f"This rank's part of {name!r} is not the box that its placements {tensor.placements} suggest. "
            "Redistribute it with Shard and Replicate."
        )
    return Box(tuple(span.start if span else 0 for span in spans), shape)


def _span_of(tensor: Any, axis: int) -> range | None:
    """Return the positions on an axis that this process holds, or None if they do not lie side by side.

    This lets PyTorch distribute the positions themselves as it did the tensor, which takes no communication.
    """
    size = tensor.shape[axis]
    placements = [each if getattr(each, "dim", None) == axis else Replicate() for each in tensor.placements]
    if all(each.is_replicate() for each in placements):
        return range(size)
    positions = torch.arange(size, device="cpu").reshape(
        [size if n == axis else 1 for n in range(tensor.ndim)]
    )
    dealt = distribute_tensor(positions, tensor.device_mesh, placements, src_data_rank=None)
    ours = dealt.to_local().flatten().cpu()
    span = range(int(ours[0]), int(ours[0]) + len(ours)) if len(ours) else range(0)
    return span if torch.equal(ours, torch.arange(span.start, span.stop, device="cpu")) else None


def read_like(wanted: Sequence[tuple[Variable, Any]]) -> list[Any]:
    """Return each variable as a DTensor that is sharded like the one beside it. Only own slices are read."""
    tensors = [
        torch.empty_like(image, dtype=getattr(torch, dtype_of(variable))) for variable, image in wanted
    ]
    targets = []
    for (variable, _), tensor in zip(wanted, tensors, strict=True):
        if box := local_box_of(tensor, variable.name):
            targets.append(Target(variable, box, local_part_of(tensor)))
    fill_tensors(targets)
    return tensors


class AllRanks(ProcessGroup):
    """All ranks of torch.distributed, which talk through `group`, or else through the default group."""

    def __init__(self, group: Any = None) -> None:
        self._group = group
        self.rank, self._size = dist.get_rank(), dist.get_world_size()

    def all_gather(self, message: Any) -> list[Any]:
        messages = [None] * self._size
        dist.all_gather_object(messages, message, self._group)
        return messages

    def gather(self, message: Any) -> list[Any]:
        messages = [None] * self._size if self.rank == 0 else None
        dist.gather_object(message, messages, dst=0, group=self._group)
        return messages or []
