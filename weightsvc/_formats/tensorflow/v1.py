"""Reading V1 checkpoints, the format that TensorFlow used before tensor bundles.

Each file is one table. Its first record lists the tensors and their slices, and every other record holds the
values of one slice as a protocol buffer. A small slice is decoded whole. A large slice of floats has the
bytes of an array at the end of its block, so any selection of it is read from there.
"""

import bisect
import contextlib
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from google.protobuf.message import DecodeError

from weightsvc._base.errors import CorruptionError, FormatError, LimitError
from weightsvc._base.limits import MAX_VARIABLES, MIB
from weightsvc._checkpoint.boxes import Box, Shape, tiling_fault
from weightsvc._checkpoint.dtypes import DTYPES, STRING, Array, as_bytes
from weightsvc._checkpoint.reader import Entry, PartReader, check_size
from weightsvc._checkpoint.selection import Selection, gather
from weightsvc._formats.headers import decode
from weightsvc._formats.protobuf import read_varint, varint
from weightsvc._formats.runs import Run, read_selection
from weightsvc._formats.tensorflow import messages, paths, table
from weightsvc._formats.tensorflow.bundle import ORIGIN
from weightsvc._formats.tensorflow.dtypes import DTYPES_BY_NUMBER, LIST_FIELDS
from weightsvc._formats.tensorflow.index import box_of, extents_of, shape_of_message, slice_key
from weightsvc._formats.tensors import settle_names
from weightsvc._io.checksums import CheckedBytes, MalformedError
from weightsvc._io.files import File, OpenFile

# The dtypes whose lists have the bytes of an array, and all the dtypes that V1 can hold.
_PLAIN_DTYPES = ("float32", "float64", "complex64", "complex128")
_DTYPES = (
    *_PLAIN_DTYPES,
    "float16",
    "bfloat16",
    "int8",
    "int16",
    "int32",
    "int64",
    "uint8",
    "uint16",
    "bool",
    STRING,
)
# This is more than a block of small slices holds, so a slice of this size is the last in its block.
_LARGE_SLICE_BYTES = 4 * MIB


class _Outline(NamedTuple):
    key: str
    dtype: str
    shape: Shape


class _Slice(NamedTuple):
    """A slice of a tensor, and the record that holds its values."""

    box: Box
    file: File
    record_key: bytes
    block: table.Handle


class _PlainValues(NamedTuple):
    """Elements that lie within an uncompressed block just as they would in memory."""

    block: CheckedBytes
    start: int

    def read(self, file: OpenFile, shape: Shape, selection: Selection, out: Array) -> None:
        def read_run(run: Run, target: Array) -> None:
            self.block.read_into(file, self.start + run.first * out.itemsize, as_bytes(target))

        read_selection(shape, out.itemsize, selection, out, read_run)


class V1Reader(PartReader):
    def __init__(self, file: File) -> None:
        tensors: dict[_Outline, list[_Slice]] = defaultdict(list)
        for shard in paths.v1_shards(file):
            for outline, slice_ in _list_slices(shard):
                tensors[outline].append(slice_)
        keys = [outline.key for outline in tensors]
        if len(set(keys)) < len(keys):
            raise CorruptionError(f"The shards of {file} disagree about a dtype or a shape. Copy them again.")

        self._slices: dict[Entry, list[_Slice]] = {}
        for name, outline in zip(settle_names(keys, keys), tensors, strict=True):
            key, dtype, shape = outline
            slices = sorted(tensors[outline], key=lambda slice_: slice_.box)
            parts = tuple(slice_.box for slice_ in slices)
            if fault := tiling_fault(shape, parts):
                raise CorruptionError(
                    f"The slices of {key!r} in {file} do not make up its shape {shape}: {fault}."
                )
            self._slices[Entry(name, key, dtype, shape, parts)] = slices
        self._plain_values: dict[_Slice, _PlainValues | None] = {}
        # A large variable is read in many requests, so the slice that was decoded last is kept.
        self._last_decoded: tuple[_Slice, Array] | None = None
        super().__init__(str(file), list(self._slices), origin=ORIGIN)

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_last_decoded": None}

    def read_part(self, entry: Entry, part: int, selection: Selection, out: Array) -> None:
        slice_ = self._slices[entry][part]
        with _reading(slice_.file, entry.name) as file:
            if slice_ not in self._plain_values:
                self._plain_values[slice_] = _find_plain_values(file, entry, slice_)
            if plain := self._plain_values[slice_]:
                plain.read(file, slice_.box.shape, selection, out)
            else:
                out[...] = gather(self._decoded(file, entry.dtype, slice_), selection)

    def _decoded(self, file: OpenFile, dtype: str, slice_: _Slice) -> Array:
        # Another thread may replace the attribute at any time, so it is read only once.
        last = self._last_decoded
        if last is None or last[0] != slice_:
            last = self._last_decoded = slice_, _decode_slice(file, dtype, slice_)
        return last[1]


@contextlib.contextmanager
def _reading(file: File, variable: str | None = None) -> Iterator[OpenFile]:
    """Open a file, and report what cannot be parsed within the block as damage to it."""
    with file.reading(variable) as source:
        try:
            yield source
        except (MalformedError, DecodeError) as fault:
            raise CorruptionError(
                f"Cannot {source.doing}: {fault}. The file is damaged. Copy it again."
            ) from None


def _list_slices(file: File) -> Iterator[tuple[_Outline, _Slice]]:
    """Yield each slice that a file lists, after the tensor that it belongs to."""
    with _reading(file) as source:
        blocks = table.list_blocks(source)
        upper_bounds = [bound for bound, _ in blocks]
        handles = [handle for _, handle in blocks]
        first_record = messages.V1Record.FromString(_first_record(source, handles[0]) if handles else b"")
        if not first_record.HasField("listing"):
            raise FormatError(
                f"{file} is a TensorFlow table, but no V1 checkpoint. "
                "If it is the index of a V2 checkpoint, give it its '.index' suffix back."
            )
        if len(first_record.listing.tensors) > MAX_VARIABLES:
            raise LimitError(f"{file} holds more than the limit of {MAX_VARIABLES} variables.")

        for tensor in first_record.listing.tensors:
            key, shape = decode(tensor.name), shape_of_message(tensor)
            dtype = DTYPES_BY_NUMBER.get(tensor.dtype, "")
            if dtype not in _DTYPES or min(shape, default=0) < 0:
                raise MalformedError(f"{key!r} has the dtype number {tensor.dtype} and the shape {shape}")
            check_size(key, dtype, shape, file)
            for saved_slice in tensor.slices:
                box = box_of(key, shape, saved_slice)
                record_key = slice_key(tensor.name, extents_of(saved_slice))
                number = bisect.bisect_left(upper_bounds, record_key)
                if number == len(handles) or not _can_hold(handles[number], box):
                    raise MalformedError(f"it lacks the values of {key!r}")
                yield _Outline(key, dtype, shape), _Slice(box, file, record_key, handles[number])


def _can_hold(block: table.Handle, box: Box) -> bool:
    """Tell whether a block can hold a slice. Each element takes at least a byte before compression."""
    return math.prod(box.shape) <= table.MAX_SNAPPY_EXPANSION * block.size


def _first_record(file: OpenFile, handle: table.Handle) -> bytes:
    """Return the record that lists the tensors, without the slice of gigabytes that may share its block."""
    block = _uncompressed_block(file, handle) if handle.size > _LARGE_SLICE_BYTES else None
    if block is None:
        return _record_in(file, handle, b"")
    # The entry starts with two zeros for its empty key, and then the length of its value.
    size, start = read_varint(file.read(handle.offset, 16).tobytes(), 2)
    record = np.empty(min(size, handle.size - start), np.uint8)
    block.read_into(file, start, record)
    return record.tobytes()


def _find_plain_values(file: OpenFile, entry: Entry, slice_: _Slice) -> _PlainValues | None:
    """Return where a large slice's elements lie, or None if the slice has to be decoded."""
    offset, size = slice_.block
    nbytes = math.prod(slice_.box.shape) * entry.itemsize
    if entry.dtype not in _PLAIN_DTYPES or not _LARGE_SLICE_BYTES <= nbytes < size:
        return None
    block = _uncompressed_block(file, slice_.block)
    if block is None:
        return None
    # The elements should end the block's last entry. If they do, their length comes just before them.
    start = size - table.restart_bytes(file.read(offset + size - 4, 4).tobytes()) - nbytes
    length = varint(nbytes)
    if start < len(length) or file.read(offset + start - len(length), len(length)).tobytes() != length:
        return None
    return _PlainValues(block, start)


def _uncompressed_block(file: OpenFile, handle: table.Handle) -> CheckedBytes | None:
    """Return a block for verified reads of any range, or None if it is compressed."""
    trailer = file.read(handle.offset + handle.size, table.TRAILER_BYTES).tobytes()
    if trailer[0] != table.UNCOMPRESSED:
        return None
    # The checksum also covers the byte that names the compression.
    return CheckedBytes(handle.offset, handle.size + 1, table.unmask(int.from_bytes(trailer[1:], "little")))


def _record_in(file: OpenFile, block: table.Handle, key: bytes) -> bytes:
    return dict(table.entries_in(table.read_block(file, block))).get(key, b"")


def _decode_slice(file: OpenFile, dtype: str, slice_: _Slice) -> Array:
    record = messages.V1Record.FromString(_record_in(file, slice_.block, slice_.record_key))
    listed, element = getattr(record.slice.tensor, LIST_FIELDS[dtype]), DTYPES[dtype]
    if dtype == STRING:
        flat = np.fromiter(listed, object, len(listed))
    elif dtype in _PLAIN_DTYPES:
        flat = np.frombuffer(listed, element, len(listed) // element.itemsize)
    else:
        # Each number holds the bits of one element.
        flat = np.fromiter(listed, np.int64, len(listed)).astype(f"u{element.itemsize}").view(element)
    if flat.size != math.prod(slice_.box.shape):
        raise MalformedError(f"a slice of shape {slice_.box.shape} has {flat.size} values")
    return flat.reshape(slice_.box.shape)
