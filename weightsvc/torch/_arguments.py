"""Checks of what is known about an argument before any value is read: its type, its shape and its device.

A function that is named after a kind of argument, such as `floats`, returns its value as a checked tensor.
`name` is what errors call the argument, and None in a `shape` allows any extent. `like` is another argument
of the same call, on whose device this one must lie.

torch.compile traces this code, and cannot trace a union of types. So `isinstance` gets tuples.
"""

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from weightsvc._base.errors import WeightsvcError

Shape = Sequence[int | None]

INT32_MAX = 2**31 - 1
FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
_INDEX_TYPES = (torch.int32, torch.int64)
INTEGERS = (*_INDEX_TYPES, torch.int8, torch.int16, torch.uint8, torch.uint16, torch.uint32, torch.uint64)


class ArgumentError(WeightsvcError, RuntimeError, ValueError):
    """An op got a bad argument. PyTorch's own ops raise RuntimeError then, and torch_cluster ValueError."""


def refuse(message: str) -> NoReturn:
    raise ArgumentError(message)


def floats(value: Any, name: str, shape: Shape, like: Tensor | None = None) -> Tensor:
    tensor = as_tensor(value, name, like, None if like is None else like.dtype)
    return checked(tensor, name, FLOATS, shape, like)


def integers(value: Any, name: str, shape: Shape, like: Tensor | None = None) -> Tensor:
    return checked(value, name, _INDEX_TYPES, shape, like)


def checked(
    value: Any, name: str, dtypes: Sequence[torch.dtype], shape: Shape, like: Tensor | None = None
) -> Tensor:
    """Return `value` as a tensor. Refuse it unless its dtype, shape and device are as given."""
    tensor = as_tensor(value, name, like)
    if tensor.dtype not in dtypes:
        refuse(f"{name} must be {_describe_types(dtypes)}, but is {_type_name(tensor.dtype)}")
    fits = tensor.dim() == len(shape) and all(
        expected is None or extent == expected for extent, expected in zip(tensor.shape, shape, strict=True)
    )
    if not fits:
        refuse(f"{name} must have shape {_describe(shape)}, but has shape {_describe(tensor.shape)}")
    if like is not None and tensor.device != like.device:
        refuse(f"{name} must be on {like.device} like the other arguments, but is on {tensor.device}")
    return tensor


def as_tensor(value: Any, name: str, like: Tensor | None = None, dtype: torch.dtype | None = None) -> Tensor:
    """Return a tensor as it is, and copy an array or a list to the device of `like`.

    Python's own numbers, alone or in lists, get `dtype`. PyTorch would round floats to float32.
    """
    if isinstance(value, Tensor):
        if value.layout != torch.strided or value.is_nested:
            refuse(f"{name} must be a dense tensor, but is sparse or nested")
        return value
    if isinstance(value, (np.ndarray, np.generic)):
        # It is copied, since PyTorch takes neither read-only arrays nor reversed ones.
        value, dtype = np.array(value), None
    try:
        return torch.as_tensor(value, dtype=dtype, device=None if like is None else like.device)
    except (TypeError, ValueError, RuntimeError, OverflowError) as error:
        refuse(f"{name} must be a tensor, an array or a list of numbers: {error}")


def as_vector(value: Any, name: str, like: Tensor | None = None) -> Tensor:
    """Return a value as a tensor, and [N, 1] as [N]. A Linear layer gives such a column."""
    tensor = as_tensor(value, name, like)
    return tensor[:, 0] if tensor.dim() == 2 and tensor.shape[1] == 1 else tensor


def scalar(value: Any, name: str, like: Tensor) -> Tensor:
    """Return a number, or a tensor of one on any device, with the type and the device of `like`."""
    return checked(as_tensor(value, name, like, like.dtype), name, FLOATS + INTEGERS, []).to(like)


def coordinates(value: Any) -> Tensor:
    coords = floats(value, "coords", [None, None])
    if coords.shape[1] == 0:
        refuse("coords must have at least one column, but has none")
    return coords


def for_each_point(value: Any, name: str, coords: Tensor) -> Tensor:
    """Return floats of any type as a vector of the type of `coords`."""
    vector = as_vector(as_tensor(value, name, coords, coords.dtype), name)
    return floats(vector, name, coords.shape[:1], coords).to(coords.dtype)


def row_splits(value: Any, points: Tensor, name: str = "row_splits") -> Tensor:
    """Return row splits as int64. A tensor stays on its device, though the kernels read them on the host."""
    if value is None:
        return even_splits(1, points.shape[0])
    on_host = torch.empty(0, device="cpu")
    return checked(as_vector(value, name, on_host), name, INTEGERS, [None]).long()


def even_splits(events: int, size: int) -> Tensor:
    """Return the row splits of events that all have `size` points."""
    return torch.arange(events + 1, device="cpu") * size


def count(value: Any, name: str) -> int:
    """Return a whole number from 1 to INT32_MAX."""
    if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt)):
        value = int(integers(value, name, []))
    if not 1 <= value <= INT32_MAX:
        refuse(f"{name} must be from 1 to {INT32_MAX}, but is {value}")
    return value  # type: ignore[no-any-return]


def number(value: Any, name: str) -> float:
    """Return a number, or a tensor or an array of one, as a float."""
    if isinstance(value, (float, int)):
        return float(value)
    return float(checked(value, name, FLOATS + INTEGERS, []).detach())


def common_type(first: Tensor, first_name: str, second: Tensor, second_name: str) -> torch.dtype:
    """Return the type of the result for two inputs, which must have the same type.

    Autocast mixes types by design, so under it they may differ, and the result is float32 or wider.
    """
    if not first.is_meta and torch.is_autocast_enabled(first.device.type):
        return torch.promote_types(at_least_float32(first.dtype), second.dtype)
    if second.dtype != first.dtype:
        refuse(
            f"{second_name} must be {_type_name(first.dtype)} like {first_name}, "
            f"but is {_type_name(second.dtype)}"
        )
    return first.dtype


def at_least_float32(dtype: torch.dtype) -> torch.dtype:
    """Return float32 for a half type. The ops compute in that, and round only their results."""
    return torch.promote_types(dtype, torch.float32)


def _type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def _describe_types(dtypes: Sequence[torch.dtype]) -> str:
    if set(INTEGERS) <= set(dtypes):
        return "floats or integers" if torch.float32 in dtypes else "integers"
    return " or ".join(map(_type_name, dtypes))


def _describe(shape: Shape) -> str:
    return f"[{', '.join('?' if extent is None else str(extent) for extent in shape)}]"
