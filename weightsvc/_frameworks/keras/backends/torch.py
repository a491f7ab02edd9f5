"""Keras 3 on PyTorch."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
import torch

from weightsvc._checkpoint.dtypes import Array, dtype_name
from weightsvc._checkpoint.nests import to_tensor
from weightsvc._frameworks.keras.backends.base import Backend


class OnTorch(Backend):
    def to_tensor(self, array: Array) -> Any:
        # PyTorch has no tensors of strings, so Keras keeps those as arrays.
        if array.dtype == object:
            return array
        # Keras knows the device, and the dtype that it uses in place of one that PyTorch lacks.
        tensor = array if array.dtype.kind == "u" else to_tensor(array)
        return keras.ops.convert_to_tensor(tensor, dtype_name(array.dtype))

    def is_eager(self, values: Any) -> bool:
        return not any(isinstance(item, torch.Tensor) and item.is_meta for item in self.flatten(values))

    @contextlib.contextmanager
    def full_precision(self) -> Iterator[None]:
        cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
        settings: list[tuple[Any, str, Any]]
        if hasattr(cudnn, "conv"):
            # PyTorch 2.9 has new settings, and refuses a mix of those and the old ones.
            settings = [(ops, "fp32_precision", "ieee") for ops in (cuda.matmul, cudnn.conv, cudnn.rnn)]
        else:
            settings = [(ops, "allow_tf32", False) for ops in (cuda.matmul, cudnn)]
        with contextlib.ExitStack() as stack, torch.no_grad():
            for ops, name, value in settings:
                stack.callback(setattr, ops, name, getattr(ops, name))
                setattr(ops, name, value)
            yield

    def assign(self, variable: Any, tensor: Any) -> None:
        if isinstance(variable, torch.Tensor):
            variable.detach().copy_(tensor)
        else:
            variable.assign(tensor)


BACKEND = OnTorch()
