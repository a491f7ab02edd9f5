"""Reading the calls by which a pickle of `torch.save` rebuilds its tensors.

A dense tensor is pickled as a call such as `_rebuild_tensor_v2(storage, offset, shape, strides, ...)`. A
quantised, sparse or nested one is no single array. It becomes several components, named as PyTorch names
them, so that nothing is lost and nothing that asks for the plain tensor finds it.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from weightsvc._checkpoint.boxes import Shape
from weightsvc._checkpoint.dtypes import DTYPES, ITEMSIZES, VARIANT, Array
from weightsvc._checkpoint.nests import Leaf
from weightsvc._formats.pytorch.arrays import parse_array
from weightsvc._formats.pytorch.pickles import PERSISTENT, Global, PickledObject, Work, name_of, naturals
from weightsvc._formats.tensors import PACKED_BITS, is_numeric
from weightsvc._io.checksums import MalformedError

# All functions by which PyTorch rebuilds a tensor start like this.
_ANY_FACTORY = ("torch._utils._rebuild_", "torch._tensor._rebuild_")
# These rebuild one from a storage.
_TENSOR_FACTORIES = (
    "torch._utils._rebuild_tensor",
    "torch._utils._rebuild_tensor_v2",
    "torch._utils._rebuild_tensor_v3",
)
# These wrap such a call, to make a Parameter, a tensor with attributes, or one on a device such as XLA's.
_PARAMETER_FACTORIES = (
    "torch._utils._rebuild_parameter",
    "torch._utils._rebuild_parameter_with_state",
    "torch._utils._rebuild_device_tensor_from_cpu_tensor",
)
_SUBCLASS_FACTORIES = ("torch._tensor._rebuild_from_type", "torch._tensor._rebuild_from_type_v2")
_MAX_WRAPPERS = 3
_QUANTISED_FACTORY = "torch._utils._rebuild_qtensor"
_SPARSE_FACTORY = "torch._utils._rebuild_sparse_tensor"
_NESTED_FACTORY = "torch._utils._rebuild_nested_tensor"
_META_FACTORY = "torch._utils._rebuild_meta_tensor_no_storage"
# Older releases saved the values of a tensor on a device such as XLA's as a NumPy array.
_FROM_NUMPY_FACTORIES = ("torch._utils._rebuild_device_tensor_from_numpy", "torch._utils._rebuild_xla_tensor")
# The dense tensors of each sparse layout, in the order in which they are pickled. The size follows them.
_SPARSE_COMPONENTS = {
    "torch.sparse_coo": ("indices", "values"),
    "torch.sparse_csr": ("crow_indices", "col_indices", "values"),
    "torch.sparse_bsr": ("crow_indices", "col_indices", "values"),
    "torch.sparse_csc": ("ccol_indices", "row_indices", "values"),
    "torch.sparse_bsc": ("ccol_indices", "row_indices", "values"),
}
_NESTED_COMPONENTS = ("buffer", "sizes", "strides", "storage_offsets")
# By the name of a storage's class, such as FloatStorage, without its last word.
_STORAGE_DTYPES = {
    "Double": "float64", "Float": "float32", "Half": "float16", "BFloat16": "bfloat16", "Bool": "bool",
    "Long": "int64", "Int": "int32", "Short": "int16", "Char": "int8", "Byte": "uint8", "Untyped": "uint8",
    "ComplexDouble": "complex128", "ComplexFloat": "complex64",
    "QInt32": "int32", "QInt8": "int8", "QUInt8": "uint8", "QUInt4x2": "uint8", "QUInt2x4": "uint8",
}  # fmt: skip
# The storages that hold several elements in each byte, with the dtype of those.
_PACKED_DTYPES = {"QUInt4x2": "uint4", "QUInt2x4": "uint2"}
# Only so many arguments and flags are looked at, since any number of calls may share one long list of them.
_MAX_ARGUMENTS = 8
_MAX_FLAGS = 9


class Storage(NamedTuple):
    key: str
    dtype: str
    # In bytes.
    size: int
    # In the oldest files a storage may be a view of another. This is the byte of that at which it starts.
    start: int
    # The dtype of the elements, if each byte holds several.
    packed_dtype: str | None


class PickledTensor(NamedTuple):
    dtype: str
    shape: Shape = ()
    storage: Storage | None = None
    # The offset and the strides count elements.
    offset: int = 0
    strides: Shape = ()
    # PyTorch's lazy flags: the tensor is the conjugate, or the negative, of what is stored.
    is_conjugate: bool = False
    is_negative: bool = False
    is_quantised: bool = False
    why_unreadable: str | None = None


class Components(NamedTuple):
    """A tensor that is no single array."""

    # Its kind in a nest, such as "torch.sparse_coo".
    kind: str
    # An Array is a value from the pickle itself.
    parts: Mapping[str, PickledTensor | Array]


def is_storage(node: Any) -> bool:
    if not isinstance(node, PickledObject) or node.factory is not PERSISTENT:
        return False
    return _first_arguments(node.arguments)[:1] == ("storage",)


def is_tensor(node: Any) -> bool:
    """Tell whether a node is a tensor of any kind, readable or not, or a bare storage."""
    if not isinstance(node, PickledObject):
        return False
    return name_of(node.factory).startswith(_ANY_FACTORY) or is_storage(node)


def parse_tensor(node: PickledObject, work: Work) -> PickledTensor | Components | Array:
    """Return the tensor that a call would rebuild."""
    factory, arguments, _ = _unwrap(node)
    if factory in _TENSOR_FACTORIES:
        return _parse_dense(factory, arguments)
    if factory == _QUANTISED_FACTORY:
        return _parse_quantised(arguments)
    if factory == _SPARSE_FACTORY:
        return _parse_sparse(arguments)
    if factory == _NESTED_FACTORY:
        return Components("torch.nested", _dense_components(_NESTED_COMPONENTS, arguments))
    if factory in _FROM_NUMPY_FACTORIES:
        return _parse_from_numpy(arguments, work)
    if factory == _META_FACTORY:
        return unreadable("it was on the meta device, and has no values")
    if is_storage(node):
        return unreadable("it is a bare storage")
    match node.arguments:
        case (_, Global(class_name), *_) if class_name.startswith("torch.distributed."):
            return unreadable(
                f"it is a {class_name.rpartition('.')[2]}, of which the file has only one rank's shard; save "
                "such a state with torch.distributed.checkpoint or `weightsvc.save`"
            )
    return unreadable("it is a subclass of Tensor that only its own code could rebuild")


def leaf_for(node: PickledObject, key: str) -> Leaf:
    """Return what stands for a dense tensor in a nest."""
    match name_of(node.factory), node.arguments:
        case str(factory), (_, bool(requires_grad), *_) if "_rebuild_parameter" in factory:
            return Leaf(key, "parameter", requires_grad)
        case str(factory), (_, _, _, _, bool(requires_grad), *_) if factory in _TENSOR_FACTORIES:
            return Leaf(key, "tensor", requires_grad)
    return Leaf(key)


def attributes_of(node: PickledObject) -> list[Any]:
    """Return what the wrappers around a tensor hold beside it, such as attributes that a program has set."""
    return _unwrap(node)[2]


def unreadable(why: str) -> PickledTensor:
    return PickledTensor(VARIANT, why_unreadable=why)


def _unwrap(node: PickledObject) -> tuple[str, Any, list[Any]]:
    """Return the function's name and arguments of the call inside any wrappers, and all else in those."""
    factory, arguments = name_of(node.factory), node.arguments
    others: list[Any] = []
    for _ in range(_MAX_WRAPPERS):
        match _first_arguments(arguments):
            case (PickledObject() as inner, *rest) if factory in _PARAMETER_FACTORIES:
                factory, arguments = name_of(inner.factory), inner.arguments
                others += rest
            case (inner_factory, _, inner_arguments, state) if factory in _SUBCLASS_FACTORIES:
                factory, arguments = name_of(inner_factory), inner_arguments
                others.append(state)
    return factory, arguments, others


def _parse_dense(factory: str, arguments: Any) -> PickledTensor:
    view, rest = _parse_view(arguments)
    # Next come `requires_grad` and the hooks. Version 3 then has a dtype, and any version may end in flags.
    optional = iter(rest[2:])
    dtype = dtype_named_by(next(optional, None)) if factory.endswith("_v3") else view.dtype
    if not is_numeric(dtype) or dtype in PACKED_BITS:
        return PickledTensor(VARIANT, view.shape, why_unreadable=f"its dtype {dtype:.40} has no array form")
    flags = _parse_flags(next(optional, None), dtype)
    return within_storage(
        view._replace(dtype=dtype, is_conjugate="conj" in flags, is_negative="neg" in flags)
    )


def _parse_from_numpy(arguments: Any, work: Work) -> PickledTensor | Array:
    """Return a tensor that was saved as an array. A bfloat16 tensor was widened for that."""
    match arguments:
        case (data, Global() as named, *_) if is_numeric(dtype := dtype_named_by(named)):
            array = parse_array(data, work)
            if array is not None and array.dtype.kind in "biufc":
                if array.dtype == DTYPES[dtype]:
                    return array
                if array.dtype == np.float32 and dtype == "bfloat16":
                    with np.errstate(all="ignore"):
                        return array.astype(DTYPES[dtype])
    return unreadable("its values are no NumPy array of its dtype")


def _parse_view(arguments: Any) -> tuple[PickledTensor, list[Any]]:
    """Return the view of a storage with which the arguments start, and the arguments after it."""
    match _first_arguments(arguments):
        case (data, int(offset), shape, strides, *rest) if is_storage(data) and 0 <= offset < 2**63:
            storage, shape, strides = parse_storage(data), naturals(shape), naturals(strides)
        case _:
            raise MalformedError("a tensor has no storage or offset")
    if len(shape) != len(strides):
        raise MalformedError("a tensor's strides do not fit its shape")
    return PickledTensor(storage.dtype, shape, storage, offset, strides), rest


def within_storage(view: PickledTensor) -> PickledTensor:
    """Return the view, or raise MalformedError if it has an element that its storage lacks."""
    assert view.storage is not None
    steps = zip(view.shape, view.strides, strict=True)
    last_element = view.offset + sum((size - 1) * stride for size, stride in steps)
    bits = PACKED_BITS.get(view.dtype, 8 * ITEMSIZES[view.dtype])
    if 0 not in view.shape and (last_element + 1) * bits > 8 * (view.storage.size - view.storage.start):
        raise MalformedError("a tensor reaches beyond its storage")
    return view


def _parse_quantised(arguments: Any) -> PickledTensor | Components:
    """Return the integers of a quantised tensor, which stands for `(int_repr - zero_point) * scale`."""
    view, rest = _parse_view(arguments)
    assert view.storage is not None
    if view.storage.packed_dtype:
        if view.offset or not _is_in_c_order(view):
            return unreadable("it is a view of elements that are packed into bytes")
        view = view._replace(dtype=view.storage.packed_dtype)
    components: dict[str, PickledTensor | Array] = {
        "int_repr": within_storage(view._replace(is_quantised=True))
    }
    match rest:
        case [(Global("torch.per_tensor_affine"), scale, zero_point), *_]:
            components |= {"scale": _numbers(scale), "zero_point": _numbers(zero_point)}
            return Components("torch.quantised", components)
        case [(Global(), scales, zero_points, int(axis)), *_] if 0 <= axis < len(view.shape):
            components |= {"scale": _numbers(scales), "zero_point": _numbers(zero_points)}
            return Components("torch.quantised", components | {"axis": np.array(axis, np.int64)})
    return unreadable("it is quantised in a way that is not known")


def _is_in_c_order(view: PickledTensor) -> bool:
    return all(
        size == 1 or stride == math.prod(view.shape[axis + 1 :])
        for axis, (size, stride) in enumerate(zip(view.shape, view.strides, strict=True))
    )


def _numbers(value: Any) -> PickledTensor | Array:
    """Return a tensor's scales or zero points, which are a number, a tensor or in old files a list."""
    if isinstance(value, PickledObject) and value.factory is not None:
        return _dense_tensor(value)
    items = value.items if isinstance(value, PickledObject) else [value]
    if not all(isinstance(item, int | float) and abs(item) < 2**63 for item in items):
        raise MalformedError("the scales of a quantised tensor are not numbers")
    return np.array(items if isinstance(value, PickledObject) else value)


def _parse_sparse(arguments: Any) -> PickledTensor | Components:
    match arguments:
        # A layout is pickled as a call with its name.
        case (PickledObject(arguments=(str(layout),)), tuple(data)) if layout in _SPARSE_COMPONENTS:
            names = _SPARSE_COMPONENTS[layout]
        case _:
            return unreadable("it is a sparse tensor of a layout that is not known")
    if len(data) <= len(names):
        raise MalformedError("a sparse tensor has no size")
    size = np.array(naturals(data[len(names)]), np.int64)
    return Components(layout, {**_dense_components(names, data), "size": size})


def _dense_components(names: tuple[str, ...], arguments: Any) -> dict[str, PickledTensor]:
    """Return the dense tensors with which the arguments start, under these names."""
    given = _first_arguments(arguments)
    if len(given) < len(names):
        raise MalformedError("a tensor lacks some of its components")
    return {name: _dense_tensor(node) for name, node in zip(names, given, strict=False)}


def _dense_tensor(node: Any) -> PickledTensor:
    if isinstance(node, PickledObject):
        factory, arguments, _ = _unwrap(node)
        if factory in _TENSOR_FACTORIES:
            return _parse_dense(factory, arguments)
    raise MalformedError("a component of a tensor is no dense tensor")


def _parse_flags(mapping: Any, dtype: str) -> list[Any]:
    """Return the names of the flags that are set."""
    if not isinstance(mapping, PickledObject):
        return []
    flags = [flag for flag, is_set in mapping.pairs[:_MAX_FLAGS] if is_set is True]
    if any(flag not in ("conj", "neg") for flag in flags) or (flags and dtype == "bool"):
        raise MalformedError("a tensor has a flag that is not known")
    return flags


def parse_storage(node: PickledObject) -> Storage:
    """Parse a persistent id: ("storage", class, key, device, number of elements), and perhaps a view."""
    match _first_arguments(node.arguments):
        case ("storage", Global(class_name), str(key), _, int(count), *view) if 0 <= count < 2**63:
            kind = class_name.rpartition(".")[2].removesuffix("Storage")
        case _:
            kind = ""
    if kind not in _STORAGE_DTYPES:
        raise MalformedError("a storage has no type, key or size that is known")
    first_element = 0
    match view:
        # A view has its own key, its first element and its number of elements.
        case [(_, start, _), *_]:
            [first_element] = naturals((start,))
    dtype = _STORAGE_DTYPES[kind]
    itemsize = ITEMSIZES[dtype]
    return Storage(key, dtype, count * itemsize, first_element * itemsize, _PACKED_DTYPES.get(kind))


def _first_arguments(arguments: Any) -> tuple[Any, ...]:
    return arguments[:_MAX_ARGUMENTS] if isinstance(arguments, tuple) else ()


def dtype_named_by(value: Any) -> str:
    """Return the name of a pickled `torch.dtype`, which is weightsvc's name too if it has that dtype."""
    return name_of(value).removeprefix("torch.")
