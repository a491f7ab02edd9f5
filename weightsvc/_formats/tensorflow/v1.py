"""V1 checkpoints: tables whose first record lists the tensors, and whose others each hold one slice."""

import bisect
import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from google.protobuf.message import DecodeError

from weightsvc._base.errors import CorruptionError, FormatError, LimitError
from weightsvc._base.limits import MAX_VARIABLES, MIB
from weightsvc._checkpoint.boxes import Box, Shape, tiling_fault
from weightsvc._checkpoint.dtypes import DTYPES, STRING, Array
from weightsvc._checkpoint.reader import Entry, PartReader, check_size
from weightsvc._checkpoint.selection import Selection, gather
from weightsvc._formats.naming import decode, settle_names
from weightsvc._formats.runs import as_bytes, read_selection
from weightsvc._formats.tensorflow import messages, paths, table
from weightsvc._formats.tensorflow.bundle import ORIGIN
from weightsvc._formats.tensorflow.dtypes import DTYPES_BY_NUMBER
from weightsvc._formats.tensorflow.encoding import read_varint, slice_key, unmask, varint
from weightsvc._formats.tensorflow.index import box_of, extents_of, shape_of_message
from weightsvc._io.checksums import CheckedBytes, MalformedError
from weightsvc._io.files import File, OpenFile

# The field of the tensor's message that holds each dtype.
_FIELDS = {
    "float32": "floats", "float64": "doubles", "complex64": "float_pairs", "complex128": "double_pairs",
    "float16": "halves", "bfloat16": "halves", "int64": "longs", "bool": "bools", STRING: "strings",
    **dict.fromkeys(("int8", "int16", "int32", "uint8", "uint16"), "ints"),
}  # fmt: skip
_STORED_PLAINLY = ("float32", "float64", "complex64", "complex128")
# Larger than a block of small slices, so a slice of this size is the last in its block.
_LARGE_SLICE_BYTES = 4 * MIB


class _PartRecord(NamedTuple):
    box: Box
    file: File
    key: bytes
    block: table.Handle


class V1Reader(PartReader):
    def __init__(self, file: File) -> None:
        found: dict[tuple[str, str, Shape], list[_PartRecord]] = {}
        for shard in paths.v1_shards(file):
            for tensor, part_record in _list_slices(shard):
                found.setdefault(tensor, []).append(part_record)
        keys = [key for key, _, _ in found]
        if len(set(keys)) < len(keys):
            raise CorruptionError(f"The shards of {file} disagree about a dtype or a shape. Copy them again.")
        self._slices: dict[Entry, list[_PartRecord]] = {}
        for name, ((key, dtype, shape), slices) in zip(settle_names(keys, keys), found.items(), strict=True):
            slices.sort(key=lambda part_record: part_record.box)
            parts = tuple(part_record.box for part_record in slices)
            if fault := tiling_fault(shape, parts):
                raise CorruptionError(
                    f"The slices of {key!r} in {file} do not make up its shape {shape}: {fault}."
                )
            self._slices[Entry(name, key, dtype, shape, parts)] = slices
        self._in_place: dict[_PartRecord, tuple[CheckedBytes, int] | None] = {}
        # A large variable is read in many requests.
        self._decoded = functools.lru_cache(1)(_decode_slice)
        super().__init__(str(file), list(self._slices), origin=ORIGIN)

    def read_part(self, entry: Entry, part: int, selection: Selection, out: Array) -> None:
        part_record = self._slices[entry][part]
        with _reading(part_record.file, entry.name) as file:
            if part_record not in self._in_place:
                self._in_place[part_record] = _find_in_place(file, entry, part_record)
            if found := self._in_place[part_record]:
                block, start = found
                read_selection(
                    part_record.box.shape,
                    entry.itemsize,
                    selection,
                    out,
                    lambda run, to: block.read_into(file, start + run.first * entry.itemsize, as_bytes(to)),
                )
            else:
                out[...] = gather(self._decoded(entry, part_record), selection)


@contextlib.contextmanager
def _reading(file: File, variable: str | None = None) -> Iterator[OpenFile]:
    with file.reading(variable) as source:
        try:
            yield source
        except (MalformedError, DecodeError) as fault:
            raise CorruptionError(
                f"Cannot {source.doing}: {fault}. The file is damaged. Copy it again."
            ) from None


def _list_slices(file: File) -> Iterator[tuple[tuple[str, str, Shape], _PartRecord]]:
    with _reading(file) as source:
        blocks = table.list_blocks(source)
        bounds = [bound for bound, _ in blocks]
        listing = messages.V1Record.FromString(_first_record(source, blocks[0][1]) if blocks else b"")
        if not listing.HasField("listing"):
            raise FormatError(
                f"{file} is a TensorFlow table, but no V1 checkpoint. "
                "If it is the index of a V2 checkpoint, give it its '.index' suffix back."
            )
        if len(listing.listing.tensors) > MAX_VARIABLES:
            raise LimitError(f"{file} holds more than the limit of {MAX_VARIABLES} variables.")
        for tensor in listing.listing.tensors:
            key, dtype, shape = (
                decode(tensor.name),
                DTYPES_BY_NUMBER.get(tensor.dtype),
                shape_of_message(tensor),
            )
            if dtype not in _FIELDS or min(shape, default=0) < 0:
                raise MalformedError(f"{key!r} has the dtype number {tensor.dtype} and the shape {shape}")
            check_size(key, dtype, shape, file)
            for part_record in tensor.slices:
                box, record_key = (
                    box_of(key, shape, part_record),
                    slice_key(tensor.name, extents_of(part_record)),
                )
                place = bisect.bisect_left(bounds, record_key)
                # An element takes a byte at least, before compression.
                if place == len(blocks) or math.prod(box.shape) > 32 * blocks[place][1].size:
                    raise MalformedError(f"it lacks the values of {key!r}")
                yield (key, dtype, shape), _PartRecord(box, file, record_key, blocks[place][1])


def _find_in_place(file: OpenFile, entry: Entry, part_record: _PartRecord) -> tuple[CheckedBytes, int] | None:
    """Return a large slice's block and where its values start there, if they lie as they do in memory."""
    (offset, size), nbytes = part_record.block, math.prod(part_record.box.shape) * entry.itemsize
    if entry.dtype not in _STORED_PLAINLY or not _LARGE_SLICE_BYTES <= nbytes < size:
        return None
    restarts = int.from_bytes(file.read(offset + size - 4, 4).data, "little")
    start, length, block = (
        size - 4 * (restarts + 1) - nbytes,
        varint(nbytes),
        _if_plain(file, part_record.block),
    )
    if block is None or start < len(length):
        return None
    return (
        (block, start) if file.read(offset + start - len(length), len(length)).tobytes() == length else None
    )


def _if_plain(file: OpenFile, block: table.Handle) -> CheckedBytes | None:
    trailer = file.read(block.offset + block.size, table.TRAILER_BYTES).tobytes()
    crc = unmask(int.from_bytes(trailer[1:], "little"))
    return CheckedBytes(block.offset, block.size + 1, crc) if trailer[0] == table.UNCOMPRESSED else None


def _first_record(file: OpenFile, handle: table.Handle) -> bytes:
    """The listing may share its block with a slice of gigabytes."""
    block = _if_plain(file, handle) if handle.size > _LARGE_SLICE_BYTES else None
    if block is None:
        return dict(table.entries_in(table.read_block(file, handle))).get(b"", b"")
    # Its key is empty, so two zeros precede its length.
    size, start = read_varint(file.read(handle.offset, 16).tobytes(), 2)
    record = np.empty(min(size, handle.size - start), np.uint8)
    block.read_into(file, start, record)
    return record.tobytes()


def _decode_slice(entry: Entry, part_record: _PartRecord) -> Array:
    with _reading(part_record.file, entry.name) as file:
        record = dict(table.entries_in(table.read_block(file, part_record.block))).get(part_record.key, b"")
        values: Any = getattr(messages.V1Record.FromString(record).slice.tensor, _FIELDS[entry.dtype])
        element = DTYPES[entry.dtype]
        if entry.dtype == STRING:
            array = np.fromiter(values, object, len(values))
        elif entry.dtype in _STORED_PLAINLY:
            array = np.frombuffer(values, element, len(values) // element.itemsize)
        else:
            array = np.fromiter(values, np.int64, len(values)).astype(f"u{element.itemsize}").view(element)
        if array.size != math.prod(part_record.box.shape):
            raise MalformedError(f"a slice of shape {part_record.box.shape} has {array.size} values")
        return array.reshape(part_record.box.shape)
