"""Packs: the blobs that hold chunks, and the checksums that verify a read from one.

A pack is a header, the chunks, an index and a footer. A chunk is stored plain or as a patch of another. It is
followed by a checksum ("sum") of all its bytes and, if it is large, by a sum for each block, so that a slice
can be verified without the rest. docs/storage.md has the exact format.
"""

import math
import operator
import struct
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_digest

from weightsvc._base.errors import CorruptionError, NotFoundError
from weightsvc._checkpoint.boxes import Shape
from weightsvc._checkpoint.dtypes import ALIGNMENT
from weightsvc._checkpoint.selection import Selection
from weightsvc._registry import patches
from weightsvc._registry.chunking import DIGEST_BYTES, digest_of
from weightsvc._store.blobs import Blobs

BLOCK_BYTES = 16 * 1024
SUM_BYTES = 8
# Stands for the whole chunk where a block's number is expected. Its sum lies before that of block 0.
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
_PARALLEL_READS = 16
# `salvage_index` gives up after this many rows, which is more than a disk's sector of 4 KiB holds.
_MAX_DAMAGED_ROWS = 100


class Piece(NamedTuple):
    """The place in a pack of a plain chunk or of a patch. Its sums follow it there."""

    pack: str
    offset: int
    size: int
    # The digest of the chunk that it is, or that the patch gives.
    digest: bytes
    # The seed of its sums.
    seed: bytes


# A plain chunk, and the patches to apply to it in turn.
Chain = tuple[Piece, ...]


class Placement(NamedTuple):
    """A row of a pack's index: where a chunk lies, and for a patch, what it applies to."""

    digest: bytes
    offset: int
    # The size of the plain chunk, even if it is stored as a patch.
    size: int
    base: bytes | None = None
    patch_size: int | None = None


class Copy(NamedTuple):
    """One stored copy of a chunk. Several packs may hold the same chunk."""

    pack: str
    placement: Placement


class PackItem(NamedTuple):
    """A chunk in the form in which it goes into a pack. `data` is a patch if there is a `base`."""

    digest: bytes
    data: bytes | memoryview
    size: int
    base: bytes | None = None


def plain(digest: bytes, data: bytes | memoryview) -> PackItem:
    return PackItem(digest, data, len(data))


def patched(digest: bytes, patch: bytes, size: int, base: bytes) -> PackItem:
    """Return a patch in its stored form, which starts with a sum of the patch's head.

    The head lists the changed rows. With a sum of its own, it lets one row be found without the rest.
    """
    row_bytes, count = patches.HEADER.unpack_from(patch)
    # A patch of scattered bytes has no size of a row, and its head lists no rows.
    listed_rows = count if row_bytes else 0
    head = memoryview(patch)[: patches.head_size(listed_rows)]
    return PackItem(digest, sum_of(seed_of(digest, base), head) + patch, size, base)


def seed_of(digest: bytes, base: bytes | None) -> bytes:
    """Return what seeds a piece's sums. A patch's seed covers its base, so it fails on any other base."""
    return digest if base is None else xxh3_64_digest(digest + base)


def piece_in(pack: str, row: Any) -> Piece:
    """Return the piece for a Placement, or for a row of the catalog's chunks, which has the same fields."""
    if row.base is None:
        return Piece(pack, row.offset, row.size, row.digest, row.digest)
    return Piece(pack, row.offset, row.patch_size or 0, row.digest, seed_of(row.digest, row.base))


class PackEncoder:
    """Yields the bytes of a pack. Afterwards, `placements` and `size` describe what it wrote.

    For a copy of a pack, `offsets` says where each chunk must lie. Zeros stand in for any that is left out.
    """

    def __init__(self, items: Iterable[PackItem], offsets: Mapping[bytes, int] | None = None) -> None:
        self._items, self._offsets = items, offsets
        self.placements: dict[bytes, Placement] = {}
        self.size = 0

    def __iter__(self) -> Iterator[bytes | memoryview]:
        for data in self._encode():
            self.size += len(data)
            yield data

    def _encode(self) -> Iterator[bytes | memoryview]:
        yield _HEADER
        for digest, data, size, base in self._items:
            if digest in self.placements:
                continue
            while self._offsets and self.size < self._offsets[digest]:
                yield bytes(min(self._offsets[digest] - self.size, BLOCK_BYTES))
            patch_size = len(data) if base else None
            self.placements[digest] = Placement(digest, self.size, size, base, patch_size)
            yield data
            sums = all_sums(seed_of(digest, base), memoryview(data))
            padding = -(self.size + len(sums)) % ALIGNMENT
            yield sums + bytes(padding)
        yield self._index_and_footer()

    def _index_and_footer(self) -> bytes:
        placements = self.placements.values()
        if any(placement.base for placement in placements):
            magic = _MAGIC_WITH_PATCHES
            index = b"".join(
                _WIDE_INDEX_ROW.pack(digest, offset, size, base or b"", patch_size or 0)
                for digest, offset, size, base, patch_size in placements
            )
        else:
            magic = _MAGIC
            index = b"".join(
                _INDEX_ROW.pack(digest, offset, size) for digest, offset, size, _, _ in placements
            )
        return index + _FOOTER.pack(len(placements), xxh3_64_digest(index), magic)


def read_index(blobs: Blobs, pack: str, size: int) -> list[Placement] | None:
    """Return the index of a pack of `size` bytes, or None if the index is damaged or the pack is gone."""

    def read(start: int, count: int) -> bytes:
        if start < len(_HEADER):
            raise CorruptionError
        data = bytearray(count)
        if count:
            blobs.read_into(pack, [(start, memoryview(data))])
        return bytes(data)

    index_end = size - _FOOTER.size
    try:
        count, expected_sum, magic = _FOOTER.unpack(read(index_end, _FOOTER.size))
        row = _WIDE_INDEX_ROW if magic == _MAGIC_WITH_PATCHES else _INDEX_ROW
        index = read(index_end - count * row.size, count * row.size)
    except (CorruptionError, NotFoundError):
        return None
    if xxh3_64_digest(index) != expected_sum:
        return None
    return [_placement_in(*fields) for fields in row.iter_unpack(index)]


def _placement_in(digest: bytes, offset: int, size: int, base: bytes = b"", patch_size: int = 0) -> Placement:
    """Decode a row of an index. In a wide row, a plain chunk has zeros for its base and its patch's size."""
    if patch_size:
        return Placement(digest, offset, size, base, patch_size)
    return Placement(digest, offset, size)


def read_indexes(blobs: Blobs, sizes: Mapping[str, int]) -> Iterator[tuple[str, list[Placement] | None]]:
    """Yield the key of each of these packs with what `read_index` gives for it."""
    with ThreadPoolExecutor(1 if blobs.is_local else _PARALLEL_READS, "weightsvc-index") as pool:
        indexes = pool.map(lambda pack: read_index(blobs, pack, sizes[pack]), sizes)
        yield from zip(sizes, indexes, strict=True)


def salvage_index(blobs: Blobs, pack: str) -> list[Placement]:
    """Return the rows of a damaged index that the pack's own bytes confirm, also after one flipped bit."""
    try:
        data = memoryview(blobs.get(pack))
    except NotFoundError:
        return []
    # The magic may be what is damaged, so the one that it resembles more decides.
    magic = data[-len(_MAGIC) :]
    is_wide = sum(map(operator.eq, magic, _MAGIC_WITH_PATCHES)) > sum(map(operator.eq, magic, _MAGIC))
    row = _WIDE_INDEX_ROW if is_wide else _INDEX_ROW
    found, failures = [], 0
    # The count may be damaged too, so the rows are read from the last back to the end of the pieces.
    start, end_of_pieces = len(data) - _FOOTER.size - row.size, len(_HEADER)
    while start >= end_of_pieces and failures < _MAX_DAMAGED_ROWS:
        for candidate in _with_one_bit_flipped(bytes(data[start : start + row.size])):
            placement = _placement_in(*row.unpack(candidate))
            piece = piece_in(pack, placement)
            if _lies_in(data, piece, is_patch=placement.base is not None):
                found.append(placement)
                end_of_pieces = max(end_of_pieces, piece.offset + size_with_sums(piece.size))
                break
        else:
            failures += 1
        start -= row.size
    return found


def _with_one_bit_flipped(data: bytes) -> Iterator[bytes]:
    """Yield the bytes as they are, and then with each of their bits flipped in turn."""
    yield data
    number = int.from_bytes(data)
    for bit in range(8 * len(data)):
        yield (number ^ (1 << bit)).to_bytes(len(data))


def _lies_in(pack: memoryview, piece: Piece, *, is_patch: bool) -> bool:
    """Return whether the bytes of a pack have this piece at its offset."""
    end = piece.offset + piece.size
    if piece.size == 0 or piece.offset % ALIGNMENT or end + SUM_BYTES > len(pack):
        return False
    data = pack[piece.offset : end]
    if sum_of(piece.seed, data) != pack[end : end + SUM_BYTES]:
        return False
    # The sum of a plain chunk covers only the start of its digest.
    return is_patch or digest_of(data) == piece.digest


def sum_of(seed: bytes, data: memoryview, block: int = WHOLE_CHUNK) -> bytes:
    """Return the sum of a whole piece, or of the block with this number.

    The seed depends on the chunk and the block, so intact bytes from another place fail too.
    """
    return xxh3_64_digest(data, seed_as_integer(seed) + 1 + block)


def seed_as_integer(seed: bytes) -> int:
    """Return a seed as the number that XXH3 takes. Seven bytes leave room to add a block's number."""
    return int.from_bytes(seed[:7], "little")


def block_count(size: int) -> int:
    return -(-size // BLOCK_BYTES)


def block_sum_offset(size: int, block: int) -> int:
    """Return where a block's sum lies, from the start of a piece of `size` bytes."""
    return size + SUM_BYTES * (1 + block)


def block_sum_count(size: int) -> int:
    """Return how many blocks have a sum of their own. A piece of one block has only the sum of the whole."""
    return block_count(size) if size > BLOCK_BYTES else 0


def size_with_sums(size: int) -> int:
    return block_sum_offset(size, block_sum_count(size))


def footprint(size: int) -> int:
    """Return how many bytes a piece of this size adds to its pack."""
    stored = size_with_sums(size)
    padding = -stored % ALIGNMENT
    return stored + padding + _INDEX_ROW.size


def all_sums(seed: bytes, data: memoryview) -> bytes:
    """Return the sums that follow a piece in its pack."""
    sums = [sum_of(seed, data)]
    if len(data) > BLOCK_BYTES:
        for block, start in enumerate(range(0, len(data), BLOCK_BYTES)):
            sums.append(sum_of(seed, data[start : start + BLOCK_BYTES], block))
    return b"".join(sums)


def touched_blocks(shape: Shape, itemsize: int, selection: Selection) -> list[range]:
    """Return the runs of a chunk's blocks that hold the elements of a non-empty selection."""
    strides = [math.prod(shape[axis + 1 :]) * itemsize for axis in range(len(shape))]
    # The selection is covered by a stretch of bytes at each of `starts`. A stretch skips no whole block.
    # From the last axis to the first, each axis either lengthens the stretch or multiplies the starts.
    starts = np.zeros(1, np.int64)
    stretch = itemsize
    for positions, stride in zip(reversed(selection), reversed(strides), strict=True):
        first = int(positions[0]) * stride
        extent = int(positions[-1] - positions[0]) * stride
        is_dense = isinstance(positions, range) and positions.step * stride - stretch < BLOCK_BYTES
        if extent < BLOCK_BYTES or (is_dense and len(starts) == 1):
            starts += first
            stretch += extent
        else:
            starts = np.add.outer(np.asarray(positions) * stride, starts).reshape(-1)
    if len(starts) == 1:
        return [range(int(starts[0]) // BLOCK_BYTES, block_count(int(starts[0]) + stretch))]
    # Stretches whose blocks touch or overlap make one run.
    firsts, ends = starts // BLOCK_BYTES, -(-(starts + stretch) // BLOCK_BYTES)
    opens_run = np.append(True, firsts[1:] > ends[:-1])
    closes_run = np.append(opens_run[1:], True)
    return list(map(range, firsts[opens_run].tolist(), ends[closes_run].tolist()))
