"""The calls with which PyTorch would rebuild a tensor, as plain facts."""

from typing import Any, NamedTuple

from weightsvc._base.limits import MAX_RANK
from weightsvc._checkpoint.boxes import Shape
from weightsvc._checkpoint.dtypes import ITEMSIZES, STRING, VARIANT
from weightsvc._formats.pytorch.pickles import PERSISTENT, Made, Name
from weightsvc._io.checksums import MalformedError

_STORAGE_DTYPES = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Bool": "bool",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Untyped": "uint8",
    "ComplexDouble": "complex128",
    "ComplexFloat": "complex64",
    "QInt32": "int32",
    "QInt8": "int8",
    "QUInt8": "uint8",
    "QUInt4x2": "uint8",
    "QUInt2x4": "uint8",
}
_PLAIN = (
    "torch._utils._rebuild_tensor",
    "torch._utils._rebuild_tensor_v2",
    "torch._utils._rebuild_tensor_v3",
)
_PARAMETERS = ("torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state")
_WITH_ATTRIBUTES = ("torch._tensor._rebuild_from_type", "torch._tensor._rebuild_from_type_v2")
_WITHOUT_ARRAY_FORM = {
    "torch._utils._rebuild_qtensor": "it is quantised, and means nothing without its scales",
    "torch._utils._rebuild_sparse_tensor": "it is a sparse tensor",
    "torch._utils._rebuild_nested_tensor": "it is a nested tensor",
    "torch._utils._rebuild_meta_tensor_no_storage": "it was on the meta device, and has no values",
}
_MAX_WRAPPERS, _MAX_ARGUMENTS = 3, 8


class Storage(NamedTuple):
    key: str
    dtype: str
    size: int
    # In the oldest files, where a view starts in it. Both are in bytes.
    start: int


class Tensor(NamedTuple):
    dtype: str
    shape: Shape = ()
    storage: Storage | None = None
    # In elements.
    offset: int = 0
    strides: Shape = ()
    is_conjugate: bool = False
    is_negative: bool = False
    why_unreadable: str | None = None


def name_of(value: Any) -> str:
    return value.text if isinstance(value, Name) else ""


def holds_values(node: Any) -> bool:
    """Whether it is a storage, or a tensor that has none."""
    if not isinstance(node, Made):
        return False
    is_storage = (
        node.maker is PERSISTENT and isinstance(node.arguments, tuple) and node.arguments[:1] == ("storage",)
    )
    return is_storage or name_of(node.maker) in _WITHOUT_ARRAY_FORM


def tensor_in(node: Made) -> Tensor | None:
    """Return None if the call makes something else."""
    maker, arguments = name_of(node.maker), node.arguments
    for _ in range(_MAX_WRAPPERS):
        match arguments:
            case (Made() as inner, *_) if maker in _PARAMETERS:
                maker, arguments = name_of(inner.maker), inner.arguments
            case (function, _, inner_arguments, _) if maker in _WITH_ATTRIBUTES:
                maker, arguments = name_of(function), inner_arguments
    if maker in _WITHOUT_ARRAY_FORM:
        return Tensor(VARIANT, why_unreadable=_WITHOUT_ARRAY_FORM[maker])
    if maker not in _PLAIN:
        return None
    match _first_of(arguments):
        case (Made() as held, int(offset), shape, strides, *rest) if (
            holds_values(held) and 0 <= offset < 2**63
        ):
            storage, shape, strides = storage_in(held), naturals(shape), naturals(strides)
        case _:
            raise MalformedError("a tensor has no storage or offset")
    # After `requires_grad` and the hooks come perhaps a dtype, and perhaps flags.
    extra, dtype = rest[2:], storage.dtype
    if maker.endswith("_v3"):
        dtype = name_of(extra.pop(0) if extra else None).removeprefix("torch.")
    if len(shape) != len(strides):
        raise MalformedError("a tensor's strides do not fit its shape")
    if dtype not in ITEMSIZES or dtype in (STRING, VARIANT):
        return Tensor(VARIANT, shape, why_unreadable=f"its dtype {dtype:.40} has no array form")
    last = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if all(shape) and storage.start + (last + 1) * ITEMSIZES[dtype] > storage.size:
        raise MalformedError("a tensor reaches beyond its storage")
    pairs = extra[0].pairs if extra and isinstance(extra[0], Made) else []
    flags = [flag for flag, is_set in pairs[:9] if is_set is True]
    if any(flag not in ("conj", "neg") for flag in flags) or (flags and dtype == "bool"):
        raise MalformedError("a tensor has a flag that is not known")
    return Tensor(dtype, shape, storage, offset, strides, "conj" in flags, "neg" in flags)


def storage_in(node: Made) -> Storage:
    match _first_of(node.arguments):
        case ("storage", Name(text), str(key), _, int(count), *view) if 0 <= count < 2**63:
            if dtype := _STORAGE_DTYPES.get(text.rpartition(".")[2].removesuffix("Storage")):
                start = view[0][1] if view and isinstance(view[0], tuple) and len(view[0]) == 3 else 0
                return Storage(key, dtype, count * ITEMSIZES[dtype], naturals((start,))[0] * ITEMSIZES[dtype])
    raise MalformedError("a storage has no type, key or size that is known")


def _first_of(arguments: Any) -> Any:
    """A long tuple that many calls share must not be copied for each."""
    return arguments[:_MAX_ARGUMENTS] if isinstance(arguments, tuple) else None


def naturals(value: Any) -> Shape:
    # A torch.Size is a call.
    if isinstance(value, Made) and isinstance(value.arguments, tuple) and len(value.arguments) == 1:
        value = value.arguments[0]
    # One more than the limit, which is reported as such.
    numbers = value[: MAX_RANK + 1] if isinstance(value, tuple) else (None,)
    if not all(type(number) is int and 0 <= number < 2**63 for number in numbers):
        raise MalformedError("a tensor's shape or strides are not natural numbers")
    return tuple(numbers)
