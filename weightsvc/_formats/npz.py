"""NumPy's .npz, which is a zip archive of .npy files. The server also sends and receives single .npy files.

NumPy parses and writes each header. The values are read here, since `numpy.load` cannot read a slice.
"""

import functools
import io
import math
import tokenize
import warnings
import zipfile
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy_format

from weightsvc._base.errors import CorruptionError, FormatError
from weightsvc._base.limits import MIB
from weightsvc._checkpoint.boxes import Shape
from weightsvc._checkpoint.checkpoint import Checkpoint, Variable
from weightsvc._checkpoint.dtypes import (
    DTYPES,
    OPAQUE_BFLOAT16,
    STRING,
    VARIANT,
    Array,
    as_bytes,
    byte_view,
    dtype_name,
)
from weightsvc._checkpoint.partial import Losses
from weightsvc._checkpoint.reader import Reader, check_size
from weightsvc._checkpoint.selection import Selection, select_all
from weightsvc._checkpoint.streaming import Progress, Stream
from weightsvc._formats.format import Format, is_added_dtype, strings_of, variables_to_write
from weightsvc._formats.runs import Run, read_selection
from weightsvc._formats.tensors import Tensor, TensorReader, variant
from weightsvc._io.files import File, Folder
from weightsvc._io.local import Output

ORIGIN = "npz"
_SUFFIX = ".npy"
# NumPy's own limit, beyond which parsing a header is not safe.
_MAX_HEADER_BYTES = 10_000
_USUAL_HEADER_BYTES = 128
_WRITE_BYTES = 16 * MIB


class _Npz(Format):
    def recognises_folder(self, folder: Folder) -> bool:
        return folder.is_archive and all(name.endswith(_SUFFIX) for name in folder.files())

    def open_folder(self, folder: Folder) -> Reader:
        return NpzReader(str(folder), folder.files())

    def cannot_hold(self, checkpoint: Checkpoint) -> Losses:
        losses = {}
        variables = variables_to_write(checkpoint, ORIGIN)
        for key, variable in variables.items():
            if key.endswith(_SUFFIX) and key.removesuffix(_SUFFIX) in variables:
                losses[variable] = f"NumPy would take it for {key.removesuffix(_SUFFIX)!r}"
            elif is_added_dtype(variable.dtype):
                losses[variable] = f"npz has no dtype {variable.dtype}"
            elif any(string.endswith(b"\0") for string in strings_of(variable)):
                losses[variable] = "the strings of npz cannot end in a zero byte"
        return losses

    def write(self, checkpoint: Checkpoint, output: Output, on_progress: Progress | None) -> None:
        _write(checkpoint, output, on_progress)


FORMAT = _Npz()


# The header of a .npy file.


class Header(NamedTuple):
    # The dtype of the elements in the file.
    element: np.dtype[Any]
    # The name of the dtype that weightsvc reads them as.
    dtype: str
    shape: Shape
    fortran_order: bool
    # The header's own length in bytes.
    size: int


def header(element: np.dtype[Any], shape: Shape) -> bytes:
    """Return the header of a .npy file in C order.

    The format cannot name bfloat16 and its kin, so those are described as opaque bytes, to `.view` later.
    """
    description = f"|V{element.itemsize}" if is_added_dtype(element) else element.str
    buffer = io.BytesIO()
    npy_format.write_array_header_1_0(buffer, {"descr": description, "fortran_order": False, "shape": shape})
    return buffer.getvalue()


def parse_header(head: Callable[[int], bytes], what: str) -> Header:
    """Parse a header, and raise unless its array can be read. `head(n)` gives up to n of the first bytes."""
    parsed = _parse_any_header(head, what)
    if parsed.dtype == VARIANT:
        raise FormatError(f"Cannot read {what}: {_why_unreadable(parsed.element)}.")
    return parsed


def _parse_any_header(head: Callable[[int], bytes], what: str) -> Header:
    """Parse a header. The dtype is a variant if the elements are neither numbers nor strings."""
    text = head(_USUAL_HEADER_BYTES)
    # A header is padded with spaces and ends in a newline.
    if not text.endswith(b" \n"):
        text = head(_MAX_HEADER_BYTES)
    stream = io.BytesIO(text)
    try:
        with warnings.catch_warnings(action="ignore"):
            if npy_format.read_magic(stream) == (1, 0):
                shape, fortran_order, element = npy_format.read_array_header_1_0(stream)
            else:
                shape, fortran_order, element = npy_format.read_array_header_2_0(stream)
        if not all(type(extent) is int and extent >= 0 for extent in shape):
            raise ValueError(f"its shape is {shape}")
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError, tokenize.TokenError) as error:
        raise CorruptionError(f"{what} has no valid .npy header: {str(error)[:200]}.") from None

    if element == OPAQUE_BFLOAT16:
        dtype = "bfloat16"
    elif element.kind in "SU" or element.name in DTYPES:
        dtype = dtype_name(element)
    else:
        dtype = VARIANT
    return Header(element, dtype, shape, fortran_order, stream.tell())


def _why_unreadable(element: np.dtype[Any]) -> str:
    if element.hasobject:
        return (
            "it is a pickle of Python objects, which weightsvc never loads. Save it as numbers, str or bytes"
        )
    return f"it has the dtype {element!s:.200}; expected numbers or strings"


# Reading.


class NpzReader(TensorReader):
    """Reads .npy files, which are given by their names."""

    def __init__(self, label: str, members: Mapping[str, File]) -> None:
        tensors, pickles = [], 0
        for name, member in members.items():
            key = name.removesuffix(_SUFFIX)
            parsed = _parse_any_header(functools.partial(member.peek, 0), f"{key!r} in {label}")
            tensors.append(_tensor(key, member, parsed, label))
            pickles += parsed.element.hasobject
        # `np.savez(file, weights=a_dict)` writes a file that holds nothing but a pickle.
        if tensors and pickles == len(tensors):
            raise FormatError(f"Cannot read {tensors[0].key!r} in {label}: {tensors[0].why_unreadable}.")
        super().__init__(label, ORIGIN, tensors, storage=None)


def _tensor(key: str, member: File, parsed: Header, label: str) -> Tensor:
    check_size(key, parsed.dtype, parsed.shape, label)
    if parsed.dtype == VARIANT:
        return variant(key, parsed.shape, _why_unreadable(parsed.element))
    size = math.prod(parsed.shape) * parsed.element.itemsize
    if parsed.size + size != member.size:
        raise CorruptionError(
            f"{key!r} in {label}, {parsed.element} of shape {parsed.shape}, needs {size} bytes, "
            f"but has {member.size - parsed.size}. Copy the file again."
        )
    # An empty array is never read, so only this verifies its header against the archive's checksum.
    if size == 0:
        with member.reading(key) as file:
            file.read(0, member.size)
    return Tensor(key, parsed.dtype, parsed.shape, _Npy(member, parsed, label))


class _Npy(NamedTuple):
    """The values in a .npy file, which may be in Fortran order, big-endian, or strings of a fixed width."""

    member: File
    header: Header
    label: str

    def read(self, name: str, shape: Shape, selection: Selection, out: Array) -> None:
        element = self.header.element
        if self.header.fortran_order:
            shape, selection, out = shape[::-1], selection[::-1], out.T
        with self.member.reading(name) as file:

            def read_run(run: Run, target: Array) -> None:
                needs_converting = element != target.dtype
                stored = np.zeros(target.shape, element) if needs_converting else target
                if element.itemsize:
                    file.read_into(self.header.size + run.first * element.itemsize, as_bytes(stored))
                if needs_converting:
                    target[...] = self._convert(stored, name)

            read_selection(shape, max(element.itemsize, 1), selection, out, read_run)

    def _convert(self, stored: Array, name: str) -> Array:
        dtype = self.header.dtype
        if stored.dtype == OPAQUE_BFLOAT16:
            return stored.view(DTYPES[dtype])
        if dtype != STRING or stored.dtype.kind == "S":
            return stored.astype(DTYPES[dtype])
        try:
            return np.char.encode(stored, "utf-8").astype(object)
        except (ValueError, SystemError):
            raise CorruptionError(f"{name!r} in {self.label} holds text that is not valid Unicode.") from None


# Writing.


def _write(checkpoint: Checkpoint, output: Output, on_progress: Progress | None) -> None:
    variables = variables_to_write(checkpoint, ORIGIN)
    elements = [_element_for(variable) for variable in variables.values()]
    stream = Stream([(variable, select_all(variable.shape)) for variable in variables.values()], on_progress)
    with output.files(output.name) as [file], zipfile.ZipFile(file, "w") as archive:
        for (key, variable), element in zip(variables.items(), elements, strict=True):
            with archive.open(key + _SUFFIX, "w", force_zip64=True) as member:
                member.write(header(element, variable.shape))
                # Strings are padded to the longest, so they are converted a few at a time.
                step = max(_WRITE_BYTES // element.itemsize, 1)
                for _, array in stream.take():
                    flat = array.reshape(-1)
                    for start in range(0, flat.size, step):
                        member.write(byte_view(np.asarray(flat[start : start + step], element)))


def _element_for(variable: Variable) -> np.dtype[Any]:
    """Return the dtype to store a variable in. Strings are read once for this, to find the longest."""
    if variable.dtype != object:
        return variable.dtype
    longest = max(map(len, strings_of(variable)), default=0)
    return np.dtype(f"S{max(longest, 1)}")
