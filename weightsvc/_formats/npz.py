"""NumPy's .npz: a zip archive of .npy files."""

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
from weightsvc._checkpoint.boxes import Shape, whole
from weightsvc._checkpoint.checkpoint import Checkpoint, Variable
from weightsvc._checkpoint.dtypes import (
    DTYPES,
    OPAQUE_BFLOAT16,
    STRING,
    VARIANT,
    Array,
    byte_view,
    dtype_name,
)
from weightsvc._checkpoint.reader import Entry, PartReader, Reader, check_size
from weightsvc._checkpoint.selection import Selection, select_all
from weightsvc._checkpoint.streaming import Progress, Stream
from weightsvc._formats.exporting import cannot_hold, keyed
from weightsvc._formats.format import Format
from weightsvc._formats.naming import settle_names
from weightsvc._formats.runs import Run, as_bytes, read_selection
from weightsvc._io.files import File, Folder
from weightsvc._io.local import Output

# NumPy's .npy format.


# NumPy's own limit, beyond which parsing a header is not safe.
_MAX_HEADER_BYTES = 10_000
_USUAL_HEADER_BYTES = 128


class Header(NamedTuple):
    # As the file has it, and our name for it.
    element: np.dtype[Any]
    dtype: str
    shape: Shape
    fortran_order: bool
    size: int


def header(element: np.dtype[Any], shape: Shape) -> bytes:
    """The format has no word for bfloat16 and its kin, so they go as opaque bytes, for `.view` to name."""
    description = f"|V{element.itemsize}" if element.isbuiltin == 2 else element.str
    buffer = io.BytesIO()
    npy_format.write_array_header_1_0(buffer, {"descr": description, "fortran_order": False, "shape": shape})
    return buffer.getvalue()


def parse_header(head: Callable[[int], bytes], what: str) -> Header:
    """`head` returns up to so many bytes from the file's start."""
    parsed = parse_any_header(head, what)
    if parsed.dtype == VARIANT:
        raise FormatError(f"Cannot read {what}: {why_unreadable(parsed.element)}.")
    return parsed


def why_unreadable(element: np.dtype[Any]) -> str:
    if element.hasobject:
        return (
            "it is a pickle of Python objects, which weightsvc never loads. Save it as numbers, str or bytes"
        )
    return f"it has the dtype {element!s:.200}; expected numbers or strings"


def parse_any_header(head: Callable[[int], bytes], what: str) -> Header:
    """An element that has no array form here gives a variant."""
    text = head(_USUAL_HEADER_BYTES)
    stream = io.BytesIO(text if text.endswith(b" \n") else head(_MAX_HEADER_BYTES))
    try:
        with warnings.catch_warnings(action="ignore"):
            is_first_version = npy_format.read_magic(stream) == (1, 0)
            parse = npy_format.read_array_header_1_0 if is_first_version else npy_format.read_array_header_2_0
            shape, fortran_order, element = parse(stream)
        if not all(type(extent) is int and extent >= 0 for extent in shape):
            raise ValueError(f"its shape is {shape}")
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError, tokenize.TokenError) as error:
        raise CorruptionError(f"{what} has no valid .npy header: {str(error)[:200]}.") from None
    if element != OPAQUE_BFLOAT16 and element.kind not in "SU" and element.name not in DTYPES:
        return Header(element, VARIANT, shape, fortran_order, stream.tell())
    dtype = "bfloat16" if element == OPAQUE_BFLOAT16 else dtype_name(element)
    return Header(element, dtype, shape, fortran_order, stream.tell())


def convert(raw: Array, dtype: str, what: str) -> Array:
    """Turn values as the file has them into ours."""
    if raw.dtype == OPAQUE_BFLOAT16:
        return raw.view(DTYPES[dtype])
    if dtype != STRING or raw.dtype.kind == "S":
        return raw.astype(DTYPES[dtype])
    try:
        return np.char.encode(raw, "utf-8").astype(object)
    except (ValueError, SystemError):
        raise CorruptionError(f"{what} holds text that is not valid Unicode.") from None


ORIGIN = "npz"
SUFFIX = ".npy"
_WRITE_BYTES = 16 * MIB


class _Npz(Format):
    def recognises_folder(self, folder: Folder) -> bool:
        return folder.is_archive and all(name.endswith(SUFFIX) for name in folder.files())

    def open_folder(self, folder: Folder) -> Reader:
        return NpzReader(str(folder), folder.files())

    def write(self, checkpoint: Checkpoint, output: Output, on_progress: Progress | None) -> None:
        _write(checkpoint, output, on_progress)


FORMAT = _Npz()


class NpzReader(PartReader):
    def __init__(self, label: str, members: Mapping[str, File]) -> None:
        self._arrays: dict[Entry, tuple[File, Header]] = {}
        keys = [name.removesuffix(SUFFIX) for name in members]
        for key, name, member in zip(keys, settle_names(keys, keys), members.values(), strict=True):
            header = parse_any_header(functools.partial(member.peek, 0), f"{key!r} in {label}")
            check_size(key, header.dtype, header.shape, label)
            outline = name, key, header.dtype, header.shape, (whole(header.shape),)
            if header.dtype == VARIANT:
                self._arrays[Entry(*outline, why_unreadable=why_unreadable(header.element))] = (
                    member,
                    header,
                )
                continue
            size = math.prod(header.shape) * header.element.itemsize
            if header.size + size != member.size:
                raise CorruptionError(
                    f"{key!r} in {label}, {header.element} of shape {header.shape}, needs {size} bytes, "
                    f"but has {member.size - header.size}. Copy the file again."
                )
            if size == 0:  # No read will ever verify its header.
                with member.reading(name) as file:
                    file.read(0, member.size)
            self._arrays[Entry(*outline)] = member, header
        # `np.savez(file, weights=a_dict)` gives such a file.
        if self._arrays and all(header.element.hasobject for _, header in self._arrays.values()):
            first = next(iter(self._arrays))
            raise FormatError(f"Cannot read {first.key!r} in {label}: {first.why_unreadable}.")
        super().__init__(label, list(self._arrays), origin=ORIGIN)

    def read_part(self, entry: Entry, part: int, selection: Selection, out: Array) -> None:
        member, header = self._arrays[entry]
        shape, element = entry.shape, header.element
        if header.fortran_order:
            shape, selection, out = shape[::-1], selection[::-1], out.T
        with member.reading(entry.name) as file:

            def read_run(run: Run, target: Array) -> None:
                raw = target if element == target.dtype else np.zeros(target.shape, element)
                if element.itemsize:
                    file.read_into(header.size + run.first * element.itemsize, as_bytes(raw))
                if raw is not target:
                    target[...] = convert(raw, header.dtype, f"{entry.name!r} in {self.label}")

            read_selection(shape, max(element.itemsize, 1), selection, out, read_run)


def _write(checkpoint: Checkpoint, output: Output, on_progress: Progress | None) -> None:
    variables = keyed(checkpoint, ORIGIN)
    elements = [_element(variable) for variable in variables.values()]
    for key, variable in variables.items():
        if key.endswith(SUFFIX) and key.removesuffix(SUFFIX) in variables:
            raise cannot_hold("npz", variable, f"NumPy would take it for {key.removesuffix(SUFFIX)!r}")
    stream = Stream([(variable, select_all(variable.shape)) for variable in variables.values()], on_progress)
    with output.files(output.name) as [file], zipfile.ZipFile(file, "w") as archive:
        for (key, variable), element in zip(variables.items(), elements, strict=True):
            with archive.open(key + SUFFIX, "w", force_zip64=True) as member:
                member.write(header(element, variable.shape))
                # One long string makes all of them as wide.
                step = max(_WRITE_BYTES // element.itemsize, 1)
                for _, array in stream.take():
                    for start in range(0, array.size, step):
                        member.write(byte_view(np.asarray(array.reshape(-1)[start : start + step], element)))


def _element(variable: Variable) -> np.dtype[Any]:
    if variable.dtype.isbuiltin != 1:
        raise cannot_hold("npz", variable, f"it has no dtype {variable.dtype}")
    if variable.dtype != object:
        return variable.dtype
    longest = 1
    for _, strings in Stream([(variable, select_all(variable.shape))]).take():
        if any(string.endswith(b"\0") for string in strings.flat):
            raise cannot_hold("npz", variable, "its strings cannot end in a zero byte")
        longest = max(longest, *map(len, strings.flat))
    return np.dtype(f"S{longest}")
