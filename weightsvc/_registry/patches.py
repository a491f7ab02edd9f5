"""A chunk as its difference from another of the same size, its base. docs/storage.md has the format."""

import math
import struct
from collections.abc import Sequence
from typing import NamedTuple

import cramjam
import numpy as np
from xxhash import xxh3_64_intdigest

from weightsvc._base.errors import CorruptionError
from weightsvc._base.limits import MIB
from weightsvc._checkpoint.boxes import Shape
from weightsvc._checkpoint.dtypes import Array

Bytes = bytes | memoryview

# Smaller chunks would save less than their patches cost to keep track of.
MIN_PATCHED_BYTES, MAX_PATCHED_BYTES = 16 * 1024 + 1, MIB
MIN_ROW_BYTES, MAX_ROW_BYTES = 16, 16 * 1024
SKETCH_BYTES = 32
# The size of a row, or 0 for scattered bytes; and how many of those follow.
HEADER = struct.Struct("<II")
ROW_NUMBER = np.dtype("<u2")

_PACKED_SIZE = struct.Struct("<I")
_MAX_GAP = 255
# Beyond these shares of a chunk, reading a patch takes longer than it is worth.
_MAX_ROWS, _MAX_SCATTERED = 1 / 2, 1 / 6
# Rows are quicker to read, so they may take this many times the bytes that changed.
_ROW_PREFERENCE = 8
_HASH = np.dtype("<u4")
_MIN_HASHED_BYTES = 256
# 2**64 over the golden ratio. Its multiples spread evenly, and a product's top byte depends on all bits.
_MIXER = np.uint64(0x9E3779B97F4A7C15)
_SAMPLED = (np.arange(1, SKETCH_BYTES + 1, dtype=np.uint64) * _MIXER) / 2.0**64


class Offer(NamedTuple):
    """What is told of a chunk, to find a base that it is near to."""

    bases: Sequence[bytes]
    # 0 for that of any base.
    size: int
    row_bytes: int
    sketch: bytes


class Change(NamedTuple):
    """From a chunk that a reader holds to one that it wants."""

    base: bytes
    digest: bytes
    row_bytes: int


def is_patchable(size: int) -> bool:
    return MIN_PATCHED_BYTES <= size <= MAX_PATCHED_BYTES


def row_bytes_of(shape: Shape, itemsize: int) -> int:
    """Return the unit in which a chunk of this shape is likely to change, or 0 if it has none."""
    size = math.prod(shape) * itemsize
    row = size // next((length for length in shape if length > 1), 1)
    return next((n for n in (row, math.gcd(size, 512)) if is_row_size(n, size)), 0)


def is_row_size(row_bytes: int, size: int) -> bool:
    return MIN_ROW_BYTES <= row_bytes <= MAX_ROW_BYTES and size % row_bytes == 0


def make_patch(base: Bytes, new: Bytes, row_bytes: int) -> bytes | None:
    """Return None if they differ too much."""
    before, after = np.frombuffer(base, np.uint8), np.frombuffer(new, np.uint8)
    differs = before != after
    changed = np.count_nonzero(differs)
    is_sparse = changed <= _MAX_SCATTERED * len(after)
    if is_row_size(row_bytes, len(after)):
        rows = np.flatnonzero(differs.reshape(-1, row_bytes).any(1))
        is_thrifty = len(rows) * row_bytes <= _ROW_PREFERENCE * changed
        if (is_thrifty or not is_sparse) and (patch := _of_rows(new, rows, row_bytes)):
            return patch
    return _of_bytes(before, after, np.flatnonzero(differs)) if is_sparse else None


def apply_patch(patch: Bytes, chunk: Array) -> None:
    """Turn the base, given as writable bytes, into the new chunk. A patch may come from a stranger."""
    try:
        row_bytes, count = HEADER.unpack_from(patch)
        if row_bytes:
            row = f"V{row_bytes}"
            values = np.frombuffer(patch, row, count, head_size(count))
            chunk.view(row).put(np.frombuffer(patch, ROW_NUMBER, count, HEADER.size), values)
        else:
            start = HEADER.size + _PACKED_SIZE.size
            middle = start + _PACKED_SIZE.unpack_from(patch, HEADER.size)[0]
            gaps, steps = (
                _unpacked(at, min(count, len(chunk))) for at in (patch[start:middle], patch[middle:])
            )
            np.add.at(chunk, gaps.astype(np.intp).cumsum(), steps)
    except (IndexError, TypeError, ValueError, struct.error, cramjam.DecompressionError) as error:
        raise CorruptionError(f"A patch is malformed: {error}.") from None


def head_size(rows: int) -> int:
    """Where the values start in a patch of so many rows."""
    return HEADER.size + ROW_NUMBER.itemsize * rows


def sketch_of(data: Bytes) -> bytes:
    """A sample of a chunk, which tells without any read that another has changed all over."""
    words = np.frombuffer(data, "<u8", len(data) // 8)
    sampled = words[(_SAMPLED * len(words)).astype(np.intp)]
    return bytes((sampled * _MIXER >> np.uint64(56)).astype(np.uint8))


def may_be_near(sketch: bytes | None, other: bytes | None) -> bool:
    return not (sketch and other) or 2 * sum(map(int.__eq__, sketch, other)) >= SKETCH_BYTES


def signature_of(data: Bytes, row_bytes: int) -> bytes:
    """A hash of every few rows, by which a sender finds the changes without having the base."""
    view, step = memoryview(data), _hashed_rows(row_bytes) * row_bytes
    hashes = [xxh3_64_intdigest(view[start : start + step]) for start in range(0, len(view), step)]
    return np.array(hashes, np.uint64).astype(_HASH).tobytes()


def patch_by_signature(signature: bytes, new: Bytes, row_bytes: int) -> bytes | None:
    """The hashes are short, so the receiver must check the result against the chunk's digest."""
    if len(ours := signature_of(new, row_bytes)) != len(signature):
        return None
    differs = np.frombuffer(ours, _HASH) != np.frombuffer(signature, _HASH)
    rows = np.flatnonzero(differs.repeat(_hashed_rows(row_bytes))[: len(new) // row_bytes])
    return _of_rows(new, rows, row_bytes)


def _hashed_rows(row_bytes: int) -> int:
    return -(-_MIN_HASHED_BYTES // row_bytes)


def _of_rows(new: Bytes, rows: Array, row_bytes: int) -> bytes | None:
    if len(rows) * row_bytes > _MAX_ROWS * len(new):
        return None
    values = np.frombuffer(new, f"V{row_bytes}").take(rows)
    return b"".join([HEADER.pack(row_bytes, len(rows)), rows.astype(ROW_NUMBER).tobytes(), values.tobytes()])


def _of_bytes(before: Array, after: Array, places: Array) -> bytes:
    """A step of one in a number is a step of one in its lowest byte, which packs into a bit."""
    strides, rests = np.divmod(np.diff(places, prepend=0), _MAX_GAP)
    # A long gap is crossed in strides that change nothing.
    ends = np.cumsum(strides + 1) - 1
    count = len(places) + int(strides.sum())
    gaps, steps = np.full(count, _MAX_GAP, np.uint8), np.zeros(count, np.uint8)
    gaps[ends], steps[ends] = rests, after[places] - before[places]
    first, second = (bytes(cramjam.zstd.compress(each.tobytes(), 1)) for each in (gaps, steps))
    return b"".join([HEADER.pack(0, count), _PACKED_SIZE.pack(len(first)), first, second])


def _unpacked(packed: Bytes, count: int) -> Array:
    values = np.empty(count, np.uint8)
    if cramjam.zstd.decompress_into(packed, values.data) != count:
        raise ValueError("it ends early")
    return values
