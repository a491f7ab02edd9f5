"""Parsing the index of a V2 checkpoint, which says what tensors exist and where their bytes lie.

The record with the empty key is the header. Every tensor has a record under its own key. If it was saved in
slices, that record only lists them, and each slice has a record under a key that `slice_key` makes.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError

from weightsvc._base.errors import CorruptionError, FormatError, LimitError
from weightsvc._base.limits import MAX_PARTS, MAX_VARIABLES
from weightsvc._checkpoint.boxes import Box, Shape, describe, tiling_fault, whole
from weightsvc._checkpoint.dtypes import ITEMSIZES, STRING, VARIANT
from weightsvc._checkpoint.reader import check_size
from weightsvc._formats.headers import decode
from weightsvc._formats.tensorflow import messages
from weightsvc._formats.tensorflow.dtypes import DTYPES_BY_NUMBER, QUANTISED_NUMBERS
from weightsvc._formats.tensorflow.table import read_table, unmask
from weightsvc._io.checksums import MalformedError
from weightsvc._io.files import File

BUNDLE_VERSION = 1
_LITTLE_ENDIAN = 0
# The length of a slice that takes all of an axis.
_WHOLE_AXIS = -1


class Stored(NamedTuple):
    """Where the bytes of one part lie."""

    # The number of the data file.
    shard: int
    offset: int
    size: int
    crc: int


class IndexedTensor(NamedTuple):
    key: str
    dtype: str
    shape: Shape
    parts: tuple[Box, ...]
    # One for each part.
    stored: tuple[Stored, ...]
    is_quantised: bool


class Index(NamedTuple):
    shard_count: int
    tensors: list[IndexedTensor]


def read_index(file: File) -> Index:
    try:
        records = dict(itertools.islice(read_table(file), MAX_VARIABLES + MAX_PARTS + 1))
        if len(records) > MAX_VARIABLES + MAX_PARTS:
            raise _too_many(file)
        return _Parser(file, records).parse()
    except MalformedError as error:
        fault = str(error)
    except DecodeError:
        fault = "an entry cannot be parsed"
    raise CorruptionError(f"The index {file} is damaged: {fault}. Copy it again.")


def _too_many(file: File) -> LimitError:
    return LimitError(f"{file} is beyond the limit of {MAX_VARIABLES} variables or {MAX_PARTS} parts.")


class _Parser:
    """Turns the records of an index into tensors, and removes each record that it has used."""

    def __init__(self, file: File, records: dict[bytes, bytes]) -> None:
        self._file = file
        self._records = records
        self._shard_count = self._parse_header()

    def parse(self) -> Index:
        tensors = []
        # The keys of slices sort first. Going backwards, a tensor removes its slices before they are reached.
        while self._records:
            tensors.append(self._parse_tensor(*self._records.popitem()))
            if len(tensors) > MAX_VARIABLES:
                raise _too_many(self._file)
        return Index(self._shard_count, tensors[::-1])

    def _parse_header(self) -> int:
        """Check the header, and return the number of data files."""
        if b"" not in self._records:
            raise MalformedError("it has no header")
        header = messages.BundleHeader.FromString(self._records.pop(b""))
        if header.version.min_consumer > BUNDLE_VERSION:
            raise FormatError(
                f"{self._file} needs version {header.version.min_consumer} of the checkpoint format, "
                f"and this release reads version {BUNDLE_VERSION}. Upgrade weightsvc."
            )
        if header.endianness != _LITTLE_ENDIAN:
            raise FormatError(
                f"{self._file} was written on a big-endian machine. "
                "Load it with TensorFlow on a little-endian one and save it again."
            )
        return int(header.num_shards)

    def _parse_tensor(self, raw_key: bytes, record: bytes) -> IndexedTensor:
        key, entry = decode(raw_key), messages.BundleEntry.FromString(record)
        dtype, shape = DTYPES_BY_NUMBER.get(entry.dtype), shape_of_message(entry)
        if dtype is None:
            raise FormatError(
                f"{key!r} in {self._file} has TensorFlow's dtype number {entry.dtype}, "
                "which this release does not know. Upgrade weightsvc."
            )
        if min(shape, default=0) < 0:
            raise MalformedError(f"{key!r} has the shape {shape}")
        check_size(key, dtype, shape, self._file)
        is_quantised = entry.dtype in QUANTISED_NUMBERS
        if not entry.slices:
            all_of_it = self._parse_place(key, dtype, shape, entry)
            return IndexedTensor(key, dtype, shape, (whole(shape),), (all_of_it,), is_quantised)

        slices = sorted(self._parse_slice(raw_key, entry, saved_slice) for saved_slice in entry.slices)
        parts, stored = zip(*slices, strict=True)
        if fault := tiling_fault(shape, parts):
            raise CorruptionError(
                f"The slices of {key!r} in {self._file} do not make up its shape {shape}: {fault}. "
                "Save the checkpoint again with every partition."
            )
        return IndexedTensor(key, dtype, shape, parts, stored, is_quantised)

    def _parse_slice(self, raw_key: bytes, entry: Any, saved_slice: Any) -> tuple[Box, Stored]:
        key, shape = decode(raw_key), shape_of_message(entry)
        box = box_of(key, shape, saved_slice)
        record = self._records.pop(slice_key(raw_key, extents_of(saved_slice)), None)
        if record is None:
            raise MalformedError(f"the slice {describe(box)} of {key!r} has no entry")
        part = messages.BundleEntry.FromString(record)
        if part.dtype != entry.dtype or shape_of_message(part) != box.shape:
            raise MalformedError(f"the slice {describe(box)} of {key!r} has another dtype or shape")
        return box, self._parse_place(key, DTYPES_BY_NUMBER[entry.dtype], box.shape, part)

    def _parse_place(self, key: str, dtype: str, shape: Shape, entry: Any) -> Stored:
        """Return where an entry's bytes lie. Raise if their number does not fit its dtype and shape."""
        stored = Stored(entry.shard_id, entry.offset, entry.size, unmask(entry.crc32c))
        if not 0 <= stored.shard < self._shard_count or stored.offset < 0 or stored.size < 0:
            raise MalformedError(
                f"{key!r} lies at byte {stored.offset} of data file {stored.shard} of {self._shard_count}"
            )
        count = math.prod(shape)
        if dtype in (STRING, VARIANT):
            # Each element takes at least the one byte of its length.
            fits = stored.size >= count
        else:
            fits = stored.size == count * ITEMSIZES[dtype]
        if not fits:
            raise MalformedError(f"{key!r}, {dtype} of shape {shape}, cannot take {stored.size} bytes")
        return stored


# Shapes and slices, which V1 checkpoints describe in the same way.


def shape_of_message(entry: Any) -> Shape:
    return tuple([dimension.size for dimension in entry.shape.dim])


def extents_of(saved_slice: Any) -> list[tuple[int, int]]:
    """Return a slice's start and length on each axis."""
    return [
        (extent.start, extent.length if extent.HasField("length") else _WHOLE_AXIS)
        for extent in saved_slice.extent
    ]


def box_of(key: str, shape: Shape, saved_slice: Any) -> Box:
    """Return the box that a slice takes of the tensor with this key and shape."""
    extents = extents_of(saved_slice)
    if len(extents) != len(shape):
        raise MalformedError(f"{key!r} of shape {shape} has a slice with {len(extents)} axes")
    starts, lengths = [], []
    for (start, length), size in zip(extents, shape, strict=True):
        starts.append(start)
        lengths.append(size if length == _WHOLE_AXIS else length)
    return Box(tuple(starts), tuple(lengths))


def slice_key(tensor_key: bytes, extents: Sequence[tuple[int, int]]) -> bytes:
    """Return the key of a slice's record: a zero, the tensor's key, the rank and the extents.

    They are in TensorFlow's OrderedCode, whose bytes sort as the values do.
    """
    bounds = [_ordered_signed(bound) for extent in extents for bound in extent]
    return b"".join(
        [_ordered_unsigned(0), _ordered_text(tensor_key), _ordered_unsigned(len(extents)), *bounds]
    )


def _ordered_text(text: bytes) -> bytes:
    """Escape the bytes 00 as 00 FF and FF as FF 00, and end with 00 01."""
    return b"\xff\x00".join(piece.replace(b"\0", b"\0\xff") for piece in text.split(b"\xff")) + b"\0\x01"


def _ordered_unsigned(value: int) -> bytes:
    """Encode a number as its length, and then its bytes in big-endian order."""
    size = (value.bit_length() + 7) // 8
    return bytes([size]) + value.to_bytes(size, "big")


def _ordered_signed(value: int) -> bytes:
    """Encode a number in big-endian two's complement, with one leading bit flipped for each byte."""
    magnitude = ~value if value < 0 else value
    size = magnitude.bit_length() // 7 + 1
    leading_bits = ((1 << size) - 1) << (7 * size)
    twos_complement = value % (1 << 8 * size)
    return (twos_complement ^ leading_bits).to_bytes(size, "big")
