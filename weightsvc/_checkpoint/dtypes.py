"""Element types, and what depends on them: allocating arrays, their form as bytes, and casts.

Within weightsvc a dtype is a name, such as "float32" or "bfloat16". Manifests and the REST API use the same
names. `ITEMSIZES` and `DTYPES` give a name's size and NumPy dtype, and `dtype_name` goes the other way.
"""

import ctypes
import functools
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from weightsvc._base.errors import CorruptionError, FormatError, MismatchError
from weightsvc._checkpoint.boxes import Shape

Array = NDArray[Any]

# Byte strings of any length. In NumPy they are object arrays of `bytes`, as in TensorFlow.
STRING = "string"
# The dtype of anything that has no array form, such as an iterator's state or a sparse tensor. Such a
# variable can be listed but not read.
VARIANT = "variant"

_NUMPY_NAMES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "float32", "float64", "complex64", "complex128"),
)
_ONE_BYTE_ML_NAMES = (
    *("int4", "uint4", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e4m3b11fnuz"),
    *("float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu", "float4_e2m1fn", "int2", "uint2"),
)
_BUILT_IN: dict[str, np.dtype[Any]] = {
    **{name: np.dtype(name) for name in _NUMPY_NAMES},
    STRING: np.dtype(object),
    VARIANT: np.dtype("V0"),
}

ITEMSIZES: dict[str, int] = {
    **{name: dtype.itemsize for name, dtype in _BUILT_IN.items()},
    "bfloat16": 2,
    **dict.fromkeys(_ONE_BYTE_ML_NAMES, 1),
}


class _Dtypes(Mapping[str, np.dtype[Any]]):
    """The NumPy dtype of each name.

    Importing ml_dtypes takes most of a second, so that happens only when one of its types is looked up.
    """

    def __getitem__(self, name: str) -> np.dtype[Any]:
        if name in _BUILT_IN:
            return _BUILT_IN[name]
        if name not in ITEMSIZES:
            raise KeyError(name)
        import ml_dtypes

        dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
        return dtype

    def __contains__(self, name: object) -> bool:
        return name in ITEMSIZES

    def __iter__(self) -> Iterator[str]:
        return iter(ITEMSIZES)

    def __len__(self) -> int:
        return len(ITEMSIZES)


DTYPES = _Dtypes()
# Neither HDF5 nor .npy has bfloat16, so it is written there as two opaque bytes.
OPAQUE_BFLOAT16 = np.dtype("V2")


@functools.lru_cache(256)
def dtype_name(dtype: np.dtype[Any]) -> str:
    """Return the name of a NumPy dtype of either byte order. Objects and all kinds of text are STRING."""
    if dtype.kind in "OSUT":
        return STRING
    if dtype.name in DTYPES:
        return dtype.name
    raise FormatError(f"The dtype {dtype} is not supported: use a numeric, bool or string dtype.")


# Allocating arrays, and turning them into bytes and back.


# TensorFlow adopts a buffer with this alignment without a copy, and aborts on one without it.
ALIGNMENT = 64
# Aligning a smaller array costs as much as copying it, so a caller that needs that uses `aligned_copy`.
MIN_ALIGNED_BYTES = 64 * 1024

_STRING_LENGTH = np.dtype("<u8")


def allocate(shape: Shape, dtype: str) -> Array:
    """Return an uninitialised, writable, C-ordered array, which is aligned unless it is small."""
    element = DTYPES[dtype]
    size = math.prod(shape) * element.itemsize
    if dtype == STRING or size < MIN_ALIGNED_BYTES:
        return np.empty(shape, element)
    return _allocate_aligned(shape, element, size)


def aligned_copy(array: Array) -> Array:
    """Return an aligned, C-ordered copy of a numeric array."""
    copy = _allocate_aligned(array.shape, array.dtype, array.nbytes)
    copy[...] = array
    return copy


def _allocate_aligned(shape: Shape, element: np.dtype[Any], size: int) -> Array:
    raw = np.empty(size + ALIGNMENT, np.uint8)
    # This is several times as quick as `raw.ctypes.data`.
    address = ctypes.addressof(ctypes.c_char.from_buffer(raw.data))
    return np.ndarray(shape, element, raw, -address % ALIGNMENT)


def as_bytes(array: Array) -> Array:
    """View a C-contiguous numeric array as a flat uint8 array."""
    assert array.flags.c_contiguous
    return array.reshape(-1).view(np.uint8)


def byte_view(array: Array) -> memoryview:
    """View a C-contiguous numeric array as bytes. `memoryview(array)` refuses the types of ml_dtypes."""
    return as_bytes(array).data


def to_bytes(array: Array) -> memoryview:
    """Return an array as a registry stores and hashes it.

    That is its elements in C order. For strings it is the lengths of all, and then the bytes of all.
    """
    if array.dtype != object:
        return byte_view(np.ascontiguousarray(array))
    strings = array.reshape(-1).tolist()
    lengths = np.fromiter(map(len, strings), _STRING_LENGTH, len(strings))
    return memoryview(b"".join([lengths.tobytes(), *strings]))


def strings_from_bytes(data: bytes | bytearray | memoryview, shape: Shape) -> Array:
    """Return the array of strings that `to_bytes` turned into `data`."""
    count = math.prod(shape)
    start = count * _STRING_LENGTH.itemsize
    lengths = np.frombuffer(data, _STRING_LENGTH, count).tolist() if start <= len(data) else []
    if start + sum(lengths) != len(data):
        raise CorruptionError(f"The lengths of {count} strings do not add up to their {len(data)} bytes.")
    strings = np.empty(count, object)
    for position, length in enumerate(lengths):
        strings[position] = bytes(data[start : start + length])
        start += length
    return strings.reshape(shape)


# Casts. A float may be rounded, but no other value may change.


def can_cast(stored: str, wanted: str) -> bool:
    """Return whether a cast between two dtypes is allowed at all. `cast_array` checks the values."""
    if {stored, wanted} & {STRING, VARIANT}:
        return False
    return "complex" in wanted or "complex" not in stored


def cast_array(array: Array, dtype: str, name: str) -> Array:
    """Return the values of the variable `name` in another dtype. Raise MismatchError if one does not fit."""
    result = allocate(array.shape, dtype)
    with np.errstate(all="ignore"):
        # ml_dtypes converts between its own types only by way of one of NumPy's. float32 holds them all.
        original = array if array.dtype.isbuiltin == 1 else array.astype(np.float32)
        np.copyto(result, original, casting="unsafe")
        if "float" in dtype or "complex" in dtype:
            is_changed = np.isfinite(original) & ~np.isfinite(result)
            if "int" in array.dtype.name:
                # An integer is a count or an id, so it must not be rounded. A long double holds any of them.
                widened = result.real.astype(np.float64).astype(np.longdouble)
                is_changed |= widened != original.astype(np.longdouble)
        else:
            # Casting back would not show a change of sign.
            is_changed = (result.astype(original.dtype) != original) | ((result < 0) != (original < 0))
    if is_changed.any():
        raise MismatchError(
            f"Cannot cast {name!r} from {array.dtype} to {dtype}, which cannot hold its value "
            f"{array[is_changed].flat[0]}. Nothing was restored; give the model's variable a wider dtype."
        )
    return result
