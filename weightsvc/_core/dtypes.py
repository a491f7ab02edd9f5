"""Element types, by the names that manifests and the REST API use."""

import functools
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from weightsvc._core.errors import FormatError

Array = NDArray[Any]

# Byte strings of any length. In NumPy they are object arrays of `bytes`, as in TensorFlow.
STRING = "string"
# A TensorFlow object, such as an iterator's state. It can be listed but not read.
VARIANT = "variant"

_NUMPY_NAMES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float16", "float32", "float64", "complex64", "complex128"),
)
_ML_NAMES = (
    *("bfloat16", "int4", "uint4", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e4m3b11fnuz"),
    *("float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu", "float4_e2m1fn", "int2", "uint2"),
)

DTYPES: dict[str, np.dtype[Any]] = {
    **{name: np.dtype(name) for name in _NUMPY_NAMES},
    **{name: np.dtype(getattr(ml_dtypes, name)) for name in _ML_NAMES},
    STRING: np.dtype(object),
    VARIANT: np.dtype("V0"),
}
# Neither HDF5 nor .npy has bfloat16, so it is written there as two opaque bytes.
OPAQUE_BFLOAT16 = np.dtype("V2")


@functools.lru_cache(256)
def dtype_name(dtype: np.dtype[Any]) -> str:
    """Return our name for a NumPy dtype of either byte order."""
    if dtype.kind in "OSUT":
        return STRING
    if dtype.name in DTYPES:
        return dtype.name
    raise FormatError(f"The dtype {dtype} is not supported: use a numeric, bool or string dtype.")
