"""A tensor that lies loose in a nest, in whose image a restore makes a new one."""

from collections.abc import Mapping
from typing import Any

import torch

from weightsvc._checkpoint.boxes import Box
from weightsvc._checkpoint.dtypes import Array
from weightsvc._checkpoint.nests import to_tensor
from weightsvc._frameworks.nests.leaves import HostLeaf
from weightsvc._frameworks.torch.modules import walk_module
from weightsvc._frameworks.torch.tensors import dtype_of, local_part_of, swap_in, value_of


class TensorLeaf(HostLeaf):
    def __init__(self, value: Any, name: str) -> None:
        self.value, self.name = value, name
        self.given = value
        self.shape, self.dtype = tuple(value.shape), dtype_of(value)

    def boxes(self) -> list[Box]:
        return [box for each in walk_module({self.name: self.value}).variables for box in each.shards]

    def read(self, box: Box) -> Array:
        return value_of(self.value)

    def made_of(self, arrays: Mapping[Box, Array]) -> Any:
        (array,) = arrays.values()
        like = self.value
        made = torch.empty_like(like, device="cpu") if like.is_meta else torch.empty_like(like)
        local_part_of(made).copy_(to_tensor(array))
        if isinstance(like, torch.nn.Parameter):
            return torch.nn.Parameter(made, like.requires_grad)
        return made.requires_grad_(like.requires_grad)

    def move_into_given(self) -> None:
        """Put the restored values into the tensor that the nest came with, and keep that one."""
        if self.value is self.given:
            return
        if self.given.is_meta:
            swap_in(self.given, self.value)
        else:
            local_part_of(self.given).copy_(local_part_of(self.value))
        self.value = self.given
