"""The layout of a pack, and the sums that verify reads from it. docs/storage.md describes the format."""

import math
import struct
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_digest

from weightsvc._base.errors import CorruptionError, NotFoundError
from weightsvc._checkpoint.boxes import Shape
from weightsvc._checkpoint.dtypes import ALIGNMENT
from weightsvc._checkpoint.selection import Selection
from weightsvc._registry import patches
from weightsvc._registry.chunking import DIGEST_BYTES
from weightsvc._store.blobs import Blobs

BLOCK_BYTES = 16 * 1024
SUM_BYTES = 8
# In place of a block's number.
WHOLE_CHUNK = -1

_MAGIC = b"WSVCPACK"
_FORMAT = 1
_HEADER = struct.pack("<8sI", _MAGIC, _FORMAT).ljust(ALIGNMENT, b"\0")
_INDEX_ROW = struct.Struct(f"<{DIGEST_BYTES}sQQ")
# A pack that holds patches ends in this word, and its index has wider rows.
_MAGIC_WITH_PATCHES = b"WSVCPTCH"
_WIDE_INDEX_ROW = struct.Struct(f"<{DIGEST_BYTES}sQQ{DIGEST_BYTES}sQ")
_FOOTER = struct.Struct("<Q8s8s")
EMPTY_PACK_BYTES = len(_HEADER) + _FOOTER.size


class Piece(NamedTuple):
    """Bytes in a pack, which their sums follow: a plain chunk, or a patch."""

    pack: str
    offset: int
    size: int
    # The chunk that it is, or that it makes.
    digest: bytes
    # What seeds its sums.
    seed: bytes


# A plain chunk, and the patches to apply to it in turn.
Chain = tuple[Piece, ...]


class Placement(NamedTuple):
    digest: bytes
    offset: int
    # Of the chunk, even if it is stored as a patch.
    size: int
    base: bytes | None = None
    patch_size: int | None = None


class Stored(NamedTuple):
    """What is to go into a pack."""

    digest: bytes
    data: bytes | memoryview
    size: int
    base: bytes | None = None


def plain(digest: bytes, data: bytes | memoryview) -> Stored:
    return Stored(digest, data, len(data))


def patched(digest: bytes, patch: bytes, size: int, base: bytes) -> Stored:
    """The sum of its head comes first, so that a row can be found without reading all of the patch."""
    row_bytes, count = patches.HEADER.unpack_from(patch)
    head = memoryview(patch)[: patches.head_size(count if row_bytes else 0)]
    return Stored(digest, sum_of(seed_of(digest, base), head) + patch, size, base)


def seed_of(digest: bytes, base: bytes | None) -> bytes:
    """A patch's sums fail if it is taken for one of another base."""
    return digest if base is None else xxh3_64_digest(digest + base)


def piece_in(pack: str, row: Any) -> Piece:
    """`row` is a Placement, or the catalog's row, which has the same fields."""
    if row.base is None:
        return Piece(pack, row.offset, row.size, row.digest, row.digest)
    return Piece(pack, row.offset, row.patch_size or 0, row.digest, seed_of(row.digest, row.base))


class PackEncoder:
    """Iterates over a pack's bytes, and afterwards knows where each chunk went."""

    def __init__(self, items: Iterable[Stored]) -> None:
        self._items = items
        self.placements: dict[bytes, Placement] = {}
        self.size = 0

    def __iter__(self) -> Iterator[bytes | memoryview]:
        for piece in self._pieces():
            self.size += len(piece)
            yield piece

    def _pieces(self) -> Iterator[bytes | memoryview]:
        yield _HEADER
        for digest, data, size, base in self._items:
            if digest not in self.placements:
                self.placements[digest] = Placement(
                    digest, self.size, size, base, len(data) if base else None
                )
                yield data
                sums = all_sums(seed_of(digest, base), memoryview(data))
                yield sums + bytes(-(self.size + len(sums)) % ALIGNMENT)
        rows = self.placements.values()
        if has_patches := any(row.base for row in rows):
            index = b"".join(_WIDE_INDEX_ROW.pack(*r[:3], r.base or b"", r.patch_size or 0) for r in rows)
        else:
            index = b"".join(_INDEX_ROW.pack(*row[:3]) for row in rows)
        yield index + _FOOTER.pack(
            len(rows), xxh3_64_digest(index), _MAGIC_WITH_PATCHES if has_patches else _MAGIC
        )


def read_index(blobs: Blobs, pack: str, size: int) -> list[Placement] | None:
    """Return what a pack says that it holds, or None if that is damaged or gone."""

    def read(start: int, count: int) -> bytes:
        if start < len(_HEADER):
            raise CorruptionError
        if data := bytearray(count):
            blobs.read_into(pack, [(start, memoryview(data))])
        return bytes(data)

    try:
        count, expected, magic = _FOOTER.unpack(read(end := size - _FOOTER.size, _FOOTER.size))
        row = _WIDE_INDEX_ROW if magic == _MAGIC_WITH_PATCHES else _INDEX_ROW
        index = read(end - count * row.size, count * row.size)
    except (CorruptionError, NotFoundError):
        return None
    if xxh3_64_digest(index) != expected:
        return None
    return [Placement(*(each if any(each[4:]) else each[:3])) for each in row.iter_unpack(index)]


def sum_of(seed: bytes, data: memoryview, block: int = WHOLE_CHUNK) -> bytes:
    # Seeded by the address, so that intact bytes of another chunk or block fail too.
    return xxh3_64_digest(data, as_integer(seed) + 1 + block)


def as_integer(seed: bytes) -> int:
    return int.from_bytes(seed[:7], "little")


def block_sums(seed: bytes, data: memoryview, blocks: range) -> bytes:
    """Sum the given blocks of a chunk. Only those blocks of `data` need to have been read."""
    return b"".join([sum_of(seed, data[n * BLOCK_BYTES : (n + 1) * BLOCK_BYTES], n) for n in blocks])


def block_count(size: int) -> int:
    return -(-size // BLOCK_BYTES)


def block_sum_offset(size: int, block: int) -> int:
    """Where a block's sum lies, from the start of its chunk. The whole chunk's sum lies at `size`."""
    return size + SUM_BYTES * (1 + block)


def size_with_sums(size: int) -> int:
    return block_sum_offset(size, block_count(size) if size > BLOCK_BYTES else 0)


def footprint(size: int) -> int:
    """How much a chunk adds to its pack."""
    return -(-size_with_sums(size) // ALIGNMENT) * ALIGNMENT + _INDEX_ROW.size


def all_sums(seed: bytes, data: memoryview) -> bytes:
    blocks = block_count(len(data))
    return sum_of(seed, data) + (block_sums(seed, data, range(blocks)) if blocks > 1 else b"")


def touched_blocks(shape: Shape, itemsize: int, selection: Selection) -> list[range]:
    """Return the runs of a chunk's blocks that hold the elements of a non-empty selection."""
    strides = [math.prod(shape[axis + 1 :]) * itemsize for axis in range(len(shape))]
    # The selection is `starts` copies of a stretch of bytes that skips no whole block.
    starts = np.zeros(1, np.int64)
    stretch = itemsize
    for positions, stride in zip(reversed(selection), reversed(strides), strict=True):
        first, byte_range = int(positions[0]) * stride, int(positions[-1] - positions[0]) * stride
        is_dense = isinstance(positions, range) and positions.step * stride - stretch < BLOCK_BYTES
        if byte_range < BLOCK_BYTES or (is_dense and len(starts) == 1):
            starts += first
            stretch += byte_range
        else:
            starts = np.add.outer(np.asarray(positions) * stride, starts).reshape(-1)
    if len(starts) == 1:
        return [range(int(starts[0]) // BLOCK_BYTES, block_count(int(starts[0]) + stretch))]
    firsts, ends = starts // BLOCK_BYTES, -(-(starts + stretch) // BLOCK_BYTES)
    opens_run = np.append(True, firsts[1:] > ends[:-1])
    closes_run = np.append(opens_run[1:], True)
    return list(map(range, firsts[opens_run].tolist(), ends[closes_run].tolist()))
