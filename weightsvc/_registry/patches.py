"""Patches: a chunk as its difference from another of the same size, its base.

A patch holds either the rows that changed, or the single bytes that did. docs/storage.md has both formats.
Two summaries of a chunk spare reading it. A sketch is a sample of 32 bytes, which tells whether two chunks
can be near at all. A signature has a hash of every few rows, from which a sender that lacks the base makes a
patch.
"""

import math
import operator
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
# A patch starts with the size of its rows, or 0 if it has single bytes, and with how many of those it has.
HEADER = struct.Struct("<II")
ROW_NUMBER = np.dtype("<u2")

_PACKED_SIZE = struct.Struct("<I")
# In a patch of bytes, the distance from one change to the next is stored in one byte.
_MAX_GAP = 255
# Beyond these shares of a chunk, reading a patch takes longer than it is worth.
_MAX_SHARE_IN_ROWS = 1 / 2
_MAX_SHARE_IN_BYTES = 1 / 6
# A patch of rows is quicker to read, so it may hold this many times the bytes that changed.
_ROW_PREFERENCE = 8
_HASH = np.dtype("<u4")
_MIN_HASHED_BYTES = 256
# 2**64 over the golden ratio. Its multiples spread evenly, and a product's top byte depends on all bits.
_MIXER = np.uint64(0x9E3779B97F4A7C15)
# Where a sketch samples its chunk, as fractions of the chunk's size.
_SAMPLED = (np.arange(1, SKETCH_BYTES + 1, dtype=np.uint64) * _MIXER) / 2.0**64


class Offer(NamedTuple):
    """A description of a new chunk, from which the store picks a base that is near to it."""

    bases: Sequence[bytes]
    # 0 if a base of any size will do.
    size: int
    row_bytes: int
    sketch: bytes


class Change(NamedTuple):
    """A request for the patch from `base`, which a reader has, to the chunk `digest`, which it wants."""

    base: bytes
    digest: bytes
    row_bytes: int


def is_patchable(size: int) -> bool:
    return MIN_PATCHED_BYTES <= size <= MAX_PATCHED_BYTES


def row_bytes_of(shape: Shape, itemsize: int) -> int:
    """Return the size of the rows in which such a chunk is likely to change, or 0 if it has none."""
    size = math.prod(shape) * itemsize
    rows = next((length for length in shape if length > 1), 1)
    # Where the real rows are too short or too long, runs of up to 512 bytes stand in for them.
    for row_bytes in (size // rows, math.gcd(size, 512)):
        if is_row_size(row_bytes, size):
            return row_bytes
    return 0


def is_row_size(row_bytes: int, size: int) -> bool:
    return MIN_ROW_BYTES <= row_bytes <= MAX_ROW_BYTES and size % row_bytes == 0


def make_patch(base: Bytes, new: Bytes, row_bytes: int) -> bytes | None:
    """Return the patch from `base` to `new`, or None if they differ too much."""
    before, after = np.frombuffer(base, np.uint8), np.frombuffer(new, np.uint8)
    differs = before != after
    changed = np.count_nonzero(differs)
    is_sparse = changed <= _MAX_SHARE_IN_BYTES * len(after)
    if is_row_size(row_bytes, len(after)):
        rows = np.flatnonzero(differs.reshape(-1, row_bytes).any(1))
        wastes_little = len(rows) * row_bytes <= _ROW_PREFERENCE * changed
        if (wastes_little or not is_sparse) and (patch := _patch_of_rows(new, rows, row_bytes)):
            return patch
    if is_sparse:
        return _patch_of_bytes(before, after, np.flatnonzero(differs))
    return None


def apply_patch(patch: Bytes, chunk: Array) -> None:
    """Turn a base, given as writable bytes, into the new chunk. A malformed patch raises CorruptionError."""
    try:
        row_bytes, count = HEADER.unpack_from(patch)
        if row_bytes:
            row = f"V{row_bytes}"
            values = np.frombuffer(patch, row, count, head_size(count))
            chunk.view(row).put(np.frombuffer(patch, ROW_NUMBER, count, HEADER.size), values)
        else:
            start = HEADER.size + _PACKED_SIZE.size
            middle = start + _PACKED_SIZE.unpack_from(patch, HEADER.size)[0]
            count = min(count, len(chunk))
            gaps, steps = _decompress(patch[start:middle], count), _decompress(patch[middle:], count)
            np.add.at(chunk, gaps.astype(np.intp).cumsum(), steps)
    except (IndexError, TypeError, ValueError, struct.error, cramjam.DecompressionError) as error:
        raise CorruptionError(f"A patch is malformed: {error}.") from None


def head_size(rows: int) -> int:
    """Return where the values start in a patch of so many rows."""
    return HEADER.size + ROW_NUMBER.itemsize * rows


def sketch_of(data: Bytes) -> bytes:
    """Return a chunk's sketch: one byte of hash for each of 32 words that are spread over it."""
    words = np.frombuffer(data, "<u8", len(data) // 8)
    sampled = words[(_SAMPLED * len(words)).astype(np.intp)]
    return bytes((sampled * _MIXER >> np.uint64(56)).astype(np.uint8))


def may_be_near(sketch: bytes | None, other: bytes | None) -> bool:
    """Return False if two sketches show that their chunks differ nearly everywhere."""
    if not sketch or not other:
        return True
    equal_bytes = sum(map(operator.eq, sketch, other))
    return 2 * equal_bytes >= SKETCH_BYTES


def signature_of(data: Bytes, row_bytes: int) -> bytes:
    """Return a chunk's signature: 32 bits of hash for every few rows."""
    view, step = memoryview(data), _rows_per_hash(row_bytes) * row_bytes
    hashes = [xxh3_64_intdigest(view[start : start + step]) for start in range(0, len(view), step)]
    return np.array(hashes, np.uint64).astype(_HASH).tobytes()


def patch_by_signature(signature: bytes, new: Bytes, row_bytes: int) -> bytes | None:
    """Return a patch of the rows whose hashes differ from the base's, or None if too many do.

    The hashes are short and may miss a change, so the receiver must check the result against its digest.
    """
    ours = signature_of(new, row_bytes)
    if len(ours) != len(signature):
        return None
    differs = np.frombuffer(ours, _HASH) != np.frombuffer(signature, _HASH)
    rows = np.flatnonzero(differs.repeat(_rows_per_hash(row_bytes))[: len(new) // row_bytes])
    return _patch_of_rows(new, rows, row_bytes)


def _rows_per_hash(row_bytes: int) -> int:
    return -(-_MIN_HASHED_BYTES // row_bytes)


def _patch_of_rows(new: Bytes, rows: Array, row_bytes: int) -> bytes | None:
    if len(rows) * row_bytes > _MAX_SHARE_IN_ROWS * len(new):
        return None
    values = np.frombuffer(new, f"V{row_bytes}").take(rows)
    return b"".join([HEADER.pack(row_bytes, len(rows)), rows.astype(ROW_NUMBER).tobytes(), values.tobytes()])


def _patch_of_bytes(before: Array, after: Array, places: Array) -> bytes:
    """Return a patch that has, for each changed byte, its gap from the one before and the step to add to it.

    A number that moves to a neighbouring value moves its lowest byte by one, and such steps compress well.
    """
    # A gap that does not fit in a byte is crossed with fillers, whose step is 0.
    fillers, last_gaps = np.divmod(np.diff(places, prepend=0), _MAX_GAP)
    changes = np.cumsum(fillers + 1) - 1
    count = len(places) + int(fillers.sum())
    gaps, steps = np.full(count, _MAX_GAP, np.uint8), np.zeros(count, np.uint8)
    gaps[changes] = last_gaps
    steps[changes] = after[places] - before[places]
    packed_gaps = bytes(cramjam.zstd.compress(gaps.tobytes(), 1))
    packed_steps = bytes(cramjam.zstd.compress(steps.tobytes(), 1))
    return b"".join([HEADER.pack(0, count), _PACKED_SIZE.pack(len(packed_gaps)), packed_gaps, packed_steps])


def _decompress(packed: Bytes, count: int) -> Array:
    values = np.empty(count, np.uint8)
    if cramjam.zstd.decompress_into(packed, values.data) != count:
        raise ValueError("it ends early")
    return values
