"""A bundle's index as plain, validated data: which tensors exist and where their bytes lie."""

import itertools
import math
from typing import Any, NamedTuple

from google.protobuf.message import DecodeError

from weightsvc._base.errors import CorruptionError, FormatError, LimitError
from weightsvc._base.limits import MAX_PARTS, MAX_VARIABLES
from weightsvc._checkpoint.boxes import Box, Shape, describe, tiling_fault, whole
from weightsvc._checkpoint.dtypes import ITEMSIZES, STRING, VARIANT
from weightsvc._checkpoint.reader import check_size
from weightsvc._formats.naming import decode
from weightsvc._formats.tensorflow import messages
from weightsvc._formats.tensorflow.dtypes import DTYPES_BY_NUMBER, QUANTISED_NUMBERS
from weightsvc._formats.tensorflow.encoding import slice_key, unmask
from weightsvc._formats.tensorflow.table import read_table
from weightsvc._io.checksums import MalformedError
from weightsvc._io.files import File

BUNDLE_VERSION = 1
_LITTLE_ENDIAN = 0
_WHOLE_AXIS = -1


class Stored(NamedTuple):
    """Where the bytes of one part lie."""

    shard: int
    offset: int
    size: int
    crc: int


class Tensor(NamedTuple):
    key: str
    dtype: str
    shape: Shape
    parts: tuple[Box, ...]
    # One for each part.
    stored: tuple[Stored, ...]
    is_quantised: bool


class Index(NamedTuple):
    shards: int
    tensors: list[Tensor]


def read_index(file: File) -> Index:
    try:
        records = dict(itertools.islice(read_table(file), MAX_VARIABLES + MAX_PARTS + 1))
        if len(records) > MAX_VARIABLES + MAX_PARTS:
            raise _too_many(file)
        return _Parser(file, records).parse()
    except (MalformedError, DecodeError) as error:
        fault = error if isinstance(error, MalformedError) else "an entry cannot be parsed"
        raise CorruptionError(f"The index {file} is damaged: {fault}. Copy it again.") from None


def _too_many(file: File) -> LimitError:
    return LimitError(f"{file} is beyond the limit of {MAX_VARIABLES} variables or {MAX_PARTS} parts.")


class _Parser:
    def __init__(self, file: File, records: dict[bytes, bytes]) -> None:
        self._file = file
        self._records = records
        self._shards = self._parse_header()

    def parse(self) -> Index:
        tensors = []
        # Slices sort first. Going backwards, each is claimed by its tensor before it could pass for one.
        while self._records:
            tensors.append(self._parse_tensor(*self._records.popitem()))
            if len(tensors) > MAX_VARIABLES:
                raise _too_many(self._file)
        return Index(self._shards, tensors[::-1])

    def _parse_header(self) -> int:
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

    def _parse_tensor(self, raw_key: bytes, record: bytes) -> Tensor:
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
            return Tensor(
                key, dtype, shape, (whole(shape),), (self._stored(key, dtype, shape, entry),), is_quantised
            )

        slices = sorted(self._parse_slice(raw_key, entry, saved_slice) for saved_slice in entry.slices)
        parts, stored = zip(*slices, strict=True)
        if fault := tiling_fault(shape, parts):
            raise CorruptionError(
                f"The slices of {key!r} in {self._file} do not make up its shape {shape}: {fault}. "
                "Save the checkpoint again with every partition."
            )
        return Tensor(key, dtype, shape, parts, stored, is_quantised)

    def _parse_slice(self, raw_key: bytes, entry: Any, saved_slice: Any) -> tuple[Box, Stored]:
        key, shape = decode(raw_key), shape_of_message(entry)
        box = box_of(key, shape, saved_slice)
        record = self._records.pop(slice_key(raw_key, extents_of(saved_slice)), None)
        if record is None:
            raise MalformedError(f"the slice {describe(box)} of {key!r} has no entry")
        part = messages.BundleEntry.FromString(record)
        if part.dtype != entry.dtype or shape_of_message(part) != box.shape:
            raise MalformedError(f"the slice {describe(box)} of {key!r} has another dtype or shape")
        return box, self._stored(key, DTYPES_BY_NUMBER[entry.dtype], box.shape, part)

    def _stored(self, key: str, dtype: str, shape: Shape, entry: Any) -> Stored:
        stored = Stored(entry.shard_id, entry.offset, entry.size, unmask(entry.crc32c))
        if not 0 <= stored.shard < self._shards or stored.offset < 0 or stored.size < 0:
            raise MalformedError(
                f"{key!r} lies at byte {stored.offset} of data file {stored.shard} of {self._shards}"
            )
        count = math.prod(shape)
        # Each string takes at least the one byte of its length.
        fits = stored.size >= count if dtype == STRING else stored.size == count * ITEMSIZES[dtype]
        if not fits and dtype != VARIANT:
            raise MalformedError(f"{key!r}, {dtype} of shape {shape}, cannot take {stored.size} bytes")
        return stored


def shape_of_message(entry: Any) -> Shape:
    return tuple([dimension.size for dimension in entry.shape.dim])


def extents_of(saved_slice: Any) -> list[tuple[int, int]]:
    return [
        (extent.start, extent.length if extent.HasField("length") else _WHOLE_AXIS)
        for extent in saved_slice.extent
    ]


def box_of(key: str, shape: Shape, saved_slice: Any) -> Box:
    extents = extents_of(saved_slice)
    if len(extents) != len(shape):
        raise MalformedError(f"{key!r} of shape {shape} has a slice with {len(extents)} axes")
    return Box(
        tuple(start for start, _ in extents),
        tuple(size if n == _WHOLE_AXIS else n for (_, n), size in zip(extents, shape, strict=True)),
    )
