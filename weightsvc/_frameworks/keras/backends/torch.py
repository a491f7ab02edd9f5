"""Keras 3 on PyTorch."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
import torch

from weightsvc._checkpoint.dtypes import Array, dtype_name
from weightsvc._frameworks.keras.backends.base import Backend
from weightsvc._frameworks.torch.tensors import to_tensor


class OnTorch(Backend):
    def to_tensor(self, array: Array) -> Any:
        if array.dtype == object:
            return array
        # Keras knows the device, and the dtype that it uses in place of one that PyTorch lacks.
        tensor = array if array.dtype.kind == "u" else to_tensor(array)
        return keras.ops.convert_to_tensor(tensor, dtype_name(array.dtype))

    def is_eager(self, values: Any) -> bool:
        return not any(isinstance(item, torch.Tensor) and item.is_meta for item in self.flatten(values))

    @contextlib.contextmanager
    def full_precision(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack, torch.no_grad():
            cuda, cudnn = torch.backends.cuda, torch.backends.cudnn
            # Since 2.9, which refuses a mix of the old settings and the new.
            is_new = hasattr(cudnn, "conv")
            name, value = ("fp32_precision", "ieee") if is_new else ("allow_tf32", False)
            for holder in (cuda.matmul, cudnn.conv, cudnn.rnn) if is_new else (cuda.matmul, cudnn):
                stack.callback(setattr, holder, name, getattr(holder, name))
                setattr(holder, name, value)
            yield

    def assign(self, variable: Any, tensor: Any) -> None:
        if isinstance(variable, torch.Tensor):
            variable.detach().copy_(tensor)
        else:
            variable.assign(tensor)


BACKEND = OnTorch()
