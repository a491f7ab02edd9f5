"""The layout of a pack, and the sums that verify reads from it. docs/storage.md describes the format."""

import struct
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from xxhash import xxh3_64_digest

from weightsvc._core.arrays import ALIGNMENT
from weightsvc._core.chunking import DIGEST_BYTES, Chunk

BLOCK_BYTES = 16 * 1024
SUM_BYTES = 8

_MAGIC = b"WSVCPACK"
_FORMAT = 1
_HEADER = struct.pack("<8sI", _MAGIC, _FORMAT).ljust(ALIGNMENT, b"\0")
_INDEX_ROW = struct.Struct(f"<{DIGEST_BYTES}sQQ")
_FOOTER = struct.Struct("<Q8s8s")


class Placement(NamedTuple):
    digest: bytes
    offset: int
    size: int


class PackEncoder:
    """Iterates over a pack's bytes, and afterwards knows where each chunk went."""

    def __init__(self, chunks: Iterable[Chunk]) -> None:
        self._chunks = chunks
        self.placements: dict[bytes, Placement] = {}
        self.size = 0

    def __iter__(self) -> Iterator[bytes | memoryview]:
        for piece in self._pieces():
            self.size += len(piece)
            yield piece

    def _pieces(self) -> Iterator[bytes | memoryview]:
        yield _HEADER
        for digest, data in self._chunks:
            if digest not in self.placements:
                self.placements[digest] = Placement(digest, self.size, len(data))
                yield data
                sums = _all_sums(digest, memoryview(data))
                yield sums + bytes(-(self.size + len(sums)) % ALIGNMENT)
        index = b"".join(_INDEX_ROW.pack(*placement) for placement in self.placements.values())
        yield index + _FOOTER.pack(len(self.placements), xxh3_64_digest(index), _MAGIC)


def whole_sum(digest: bytes, data: memoryview) -> bytes:
    return xxh3_64_digest(data, _seed(digest))


def block_sums(digest: bytes, data: memoryview, blocks: range) -> bytes:
    """Sum the given blocks of a chunk. Only those blocks of `data` need to have been read."""
    seed = _seed(digest) + 1
    return b"".join([xxh3_64_digest(data[n * BLOCK_BYTES : (n + 1) * BLOCK_BYTES], seed + n) for n in blocks])


def block_count(size: int) -> int:
    return -(-size // BLOCK_BYTES)


def block_sum_offset(size: int, block: int) -> int:
    """Where a block's sum lies, from the start of its chunk. The whole chunk's sum lies at `size`."""
    return size + SUM_BYTES * (1 + block)


def _all_sums(digest: bytes, data: memoryview) -> bytes:
    blocks = block_count(len(data))
    return whole_sum(digest, data) + (block_sums(digest, data, range(blocks)) if blocks > 1 else b"")


def _seed(digest: bytes) -> int:
    # Seeded by the address, so that intact bytes of another chunk or block fail too.
    return int.from_bytes(digest[:7], "little")
