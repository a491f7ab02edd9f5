"""The header of NumPy's .npy format."""

import io

from numpy.lib import format as npy_format

from weightsvc._core.boxes import Shape
from weightsvc._core.dtypes import DTYPES


def header(dtype: str, shape: Shape) -> bytes:
    """The format has no word for bfloat16 and its kin, so they go as opaque bytes, for `.view` to name."""
    element = DTYPES[dtype]
    description = element.str if element.isbuiltin == 1 else f"|V{element.itemsize}"
    buffer = io.BytesIO()
    npy_format.write_array_header_1_0(buffer, {"descr": description, "fortran_order": False, "shape": shape})
    return buffer.getvalue()
