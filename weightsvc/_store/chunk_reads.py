"""Reading chunks, or some of their blocks, and verifying them."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from weightsvc._base.errors import CorruptionError, NotFoundError
from weightsvc._base.limits import MAX_CHUNK_BYTES, MIB
from weightsvc._checkpoint.dtypes import STRING, Array, allocate, byte_view, strings_from_bytes
from weightsvc._checkpoint.reader import Entry, Request
from weightsvc._checkpoint.selection import gather
from weightsvc._registry import patches
from weightsvc._registry.chunking import CHUNK_BYTES, ChunkGrid, digest_of
from weightsvc._registry.patches import apply_patch
from weightsvc._registry.reading import ChunkRead
from weightsvc._store import packs as pack_format
from weightsvc._store.blobs import Blobs, ByteRange, run_on
from weightsvc._store.packs import (
    BLOCK_BYTES,
    SUM_BYTES,
    Chain,
    Piece,
    touched_blocks,
)

# Reading whole chunks, and checking them against their digests and all their sums.


_READ_BYTES = 16 * MIB


def intact_among(blobs: Blobs, chains: Iterable[Chain]) -> set[bytes]:
    return {chain[-1].digest for chain, data in verified_chunks(blobs, chains) if data is not None}


def verified_chunks(blobs: Blobs, chains: Iterable[Chain]) -> Iterator[tuple[Chain, memoryview | None]]:
    """Yield each chunk with its bytes, or with None if it or a base is damaged."""
    # The chunk that was made last, after its bases. Sorting puts chains that begin alike side by side.
    made: list[tuple[Piece, memoryview | None]] = []
    for batch in _batches(sorted(chains)):
        stored = read_pieces(blobs, {piece for chain in batch for piece in chain})
        for chain in batch:
            for depth, piece in enumerate(chain):
                if depth >= len(made) or made[depth][0] != piece:
                    data = stored[piece]
                    made[depth:] = [(piece, _applied(data, made[depth - 1][1]) if depth else data)]
            data = made[len(chain) - 1][1]
            yield chain, data if data is not None and digest_of(data) == chain[-1].digest else None


def unpatched(blobs: Blobs, chain: Chain) -> memoryview | None:
    """Return a chunk by the word of its sums alone, as a read does. None if it is damaged."""
    stored = read_pieces(blobs, chain)
    if (data := stored[chain[0]]) is None:
        return None
    for piece in chain[1:]:
        if (patch := stored[piece]) is None:
            return None
        apply_stored(patch, np.asarray(data))
    return data


def read_pieces(blobs: Blobs, pieces: Iterable[Piece]) -> dict[Piece, memoryview | None]:
    """Return each as it is stored, or None if one of its sums fails."""
    by_pack = defaultdict(list)
    for piece in sorted(pieces):
        by_pack[piece.pack].append(piece)
    return {piece: data for in_pack in by_pack.values() for piece, data in _read(blobs, in_pack)}


def apply_stored(patch: memoryview, chunk: Array) -> None:
    apply_patch(patch[SUM_BYTES:], chunk)


def _applied(patch: memoryview | None, base: memoryview | None) -> memoryview | None:
    if patch is None or base is None:
        return None
    try:
        apply_stored(patch, chunk := np.frombuffer(base, np.uint8).copy())
    except CorruptionError:
        return None
    return chunk.data


def _batches(chains: Sequence[Chain]) -> Iterator[list[Chain]]:
    batch: list[Chain] = []
    pieces: set[Piece] = set()
    size = 0
    for chain in chains:
        if size > _READ_BYTES:
            yield batch
            batch, pieces, size = [], set(), 0
        size += sum(piece.size for piece in chain if piece not in pieces)
        pieces.update(chain)
        batch.append(chain)
    yield batch


def _read(blobs: Blobs, pieces: Sequence[Piece]) -> Iterator[tuple[Piece, memoryview | None]]:
    try:
        if not all(piece.offset >= 0 and 0 < piece.size <= MAX_CHUNK_BYTES for piece in pieces):
            raise CorruptionError
        spans = [(p.offset, np.empty(pack_format.size_with_sums(p.size), np.uint8).data) for p in pieces]
        blobs.read_into(pieces[0].pack, spans)
    except NotFoundError:
        yield from ((piece, None) for piece in pieces)
    except CorruptionError:
        # Those before a cut are still good.
        for piece in pieces:
            yield from _read(blobs, [piece]) if len(pieces) > 1 else [(piece, None)]
    else:
        for piece, (_, stored) in zip(pieces, spans, strict=True):
            data = stored[: piece.size]
            yield piece, data if pack_format.all_sums(piece.seed, data) == stored[piece.size :] else None


# Scattered rows, as an embedding lookup asks for them. Planned in NumPy, each costs two reads and a sum.


# Their blocks stay in the processor's cache.
_ROWS_AT_ONCE = 128
_REMOTE_ROWS = 1024
_FEWEST_ROWS = 8
# A chunk's number and that of a row or block in it make one integer.
_ROWS_PER_KEY, _BLOCKS_PER_KEY = CHUNK_BYTES, CHUNK_BYTES // BLOCK_BYTES

Locate = Callable[[Entry, Sequence[bytes]], Mapping[bytes, Chain]]


def are_scattered_rows(request: Request) -> bool:
    entry, selection = request
    if not selection or len(rows := selection[0]) < _FEWEST_ROWS or entry.dtype == STRING:
        return False
    row_bytes = math.prod(entry.shape[1:]) * entry.itemsize
    return 0 < row_bytes <= BLOCK_BYTES and (rows[-1] - rows[0]) * row_bytes > 4 * BLOCK_BYTES * len(rows)


def read_rows(
    blobs: Blobs, request: Request, digests: Sequence[Sequence[bytes]], locate: Locate, result: Array
) -> bool:
    """Return False if anything is amiss or unusual. The general way then deals with it."""
    entry, selection = request
    for number, (within, place) in entry.overlaps(selection):
        shape = entry.parts[number].shape
        row_bytes = math.prod(shape[1:]) * entry.itemsize
        per_chunk = ChunkGrid(shape, entry.itemsize).max_elements * entry.itemsize // row_bytes
        chunks, rows = np.divmod(np.asarray(within[0]), per_chunk)
        touched, owners = np.unique(chunks, return_inverse=True)
        wanted = [digests[number][chunk] for chunk in touched.tolist()]
        chains = list(map(locate(entry, wanted).__getitem__, wanted))
        sizes = np.minimum(per_chunk, shape[0] - touched * per_chunk) * row_bytes
        if [chain[0].size for chain in chains] != sizes.tolist():
            return False
        try:
            pieces, owners, offsets = _places_of(blobs, chains, owners, rows, row_bytes)
            for start in range(0, len(rows), step := _ROWS_AT_ONCE if blobs.is_local else _REMOTE_ROWS):
                at = slice(start, start + step)
                raw = _read_spans(blobs, pieces, owners[at], offsets[at], row_bytes)
                values = raw.view(result.dtype).reshape(-1, *shape[1:])
                result[place][at] = gather(values, (range(len(values)), *within[1:]))
        except (CorruptionError, NotFoundError):
            return False
    return True


def _places_of(
    blobs: Blobs, chains: Sequence[Chain], owners: Array, rows: Array, row_bytes: int
) -> tuple[list[Piece], Array, Array]:
    """Return pieces, and for each row the one that has its value, and where: the last patch that holds it."""
    pieces, offsets = [chain[0] for chain in chains], rows * row_bytes
    keys, holders = owners * _ROWS_PER_KEY + rows, owners.copy()
    for depth in range(1, max(map(len, chains))):
        patched = [number for number, chain in enumerate(chains) if len(chain) > depth]
        level = [chains[number][depth] for number in patched]
        counts, numbers = _rows_in(blobs, level, row_bytes)
        held = np.repeat(np.array(patched) * _ROWS_PER_KEY, counts) + numbers
        at = np.minimum(np.searchsorted(held, keys), len(held) - 1)
        at = at[is_held := held[at] == keys]
        which = np.searchsorted(ends := np.cumsum(counts), at, "right")
        starts = SUM_BYTES + patches.head_size(0) + patches.ROW_NUMBER.itemsize * counts[which]
        offsets[is_held] = starts + (at - (ends - counts)[which]) * row_bytes
        holders[is_held] = len(pieces) + which
        pieces += level
    return pieces, holders, offsets


def _rows_in(blobs: Blobs, level: Sequence[Piece], row_bytes: int) -> tuple[Array, Array]:
    """Return how many rows each patch has, and all their numbers. Patches of another kind fail the sum."""
    per_row = row_bytes + patches.ROW_NUMBER.itemsize
    counts = [(piece.size - SUM_BYTES - patches.HEADER.size) // per_row for piece in level]
    if not 0 < min(counts) <= max(counts) <= _ROWS_PER_KEY:
        raise CorruptionError
    heads = [memoryview(bytearray(SUM_BYTES + patches.head_size(count))) for count in counts]
    _read_all(blobs, ((piece, [(piece.offset, head)]) for piece, head in zip(level, heads, strict=True)))
    for piece, head, count in zip(level, heads, counts, strict=True):
        is_intact = pack_format.sum_of(piece.seed, head[SUM_BYTES:]) == head[:SUM_BYTES]
        if not is_intact or patches.HEADER.unpack_from(head, SUM_BYTES) != (row_bytes, count):
            raise CorruptionError
    numbers = b"".join([head[SUM_BYTES + patches.HEADER.size :] for head in heads])
    return np.array(counts), np.frombuffer(numbers, patches.ROW_NUMBER)


def _read_spans(blobs: Blobs, pieces: Sequence[Piece], owners: Array, offsets: Array, length: int) -> Array:
    """Return `length` bytes from each offset in its piece."""
    firsts, lasts = (owners * _BLOCKS_PER_KEY + at // BLOCK_BYTES for at in (offsets, offsets + length - 1))
    blocks = np.union1d(firsts, lasts)
    buffer = _read_blocks(blobs, pieces, blocks.tolist())
    # A row that crosses two blocks finds them side by side.
    starts = np.searchsorted(blocks, firsts) * BLOCK_BYTES + offsets % BLOCK_BYTES
    return np.asarray(sliding_window_view(buffer, length)[starts])


def _read_blocks(blobs: Blobs, pieces: Sequence[Piece], keys: Sequence[int]) -> Array:
    buffer, sums = np.empty(len(keys) * BLOCK_BYTES, np.uint8), memoryview(bytearray(len(keys) * SUM_BYTES))
    view, wanted, checks = buffer.data, [], []
    for slot, (owner, block) in enumerate(map(divmod, keys, itertools.repeat(_BLOCKS_PER_KEY))):
        _, offset, size, _, seed = piece = pieces[owner]
        start = block * BLOCK_BYTES
        data = view[slot * BLOCK_BYTES : slot * BLOCK_BYTES + min(BLOCK_BYTES, size - start)]
        numbered = block if size > BLOCK_BYTES else pack_format.WHOLE_CHUNK
        place_of_sum = offset + pack_format.block_sum_offset(size, numbered)
        wanted.append((piece, [(offset + start, data), (place_of_sum, sums[slot * SUM_BYTES :][:SUM_BYTES])]))
        checks.append((seed, data, numbered))
    _read_all(blobs, wanted)
    if b"".join(itertools.starmap(pack_format.sum_of, checks)) != sums:
        raise CorruptionError
    return buffer


def _read_all(blobs: Blobs, wanted: Iterable[tuple[Piece, list[ByteRange]]]) -> None:
    by_pack: dict[str, list[ByteRange]] = defaultdict(list)
    for piece, ranges in wanted:
        if piece.offset < 0:
            raise CorruptionError
        by_pack[piece.pack] += ranges
    run_on(blobs, lambda item: blobs.read_into(*item), list(by_pack.items()), 0)


Located = tuple[ChunkRead, Chain]


class DamagedChunksError(Exception):
    def __init__(self, located: Sequence[Located], reason: str) -> None:
        super().__init__(reason)
        self.located = located


def fetch_chunks(blobs: Blobs, located: Sequence[Located]) -> None:
    """Fill each read's `out`."""
    if misfits := [(read, chain) for read, chain in located if not _fits(read, chain)]:
        pack = misfits[0][1][-1].pack
        raise DamagedChunksError(misfits, f"It is not where the catalog places it, in {pack}.")
    patches = _buffers_for([piece for _, chain in located for piece in chain[1:]])
    fetches = [_Fetch(read, chain, patches) for read, chain in located]
    by_pack: dict[str, list[ByteRange]] = defaultdict(list)
    for fetch in fetches:
        fetch.add_ranges(by_pack)
    for pack, ranges in by_pack.items():
        try:
            blobs.read_into(pack, ranges)
        except (CorruptionError, NotFoundError) as error:
            touched = [(read, chain) for read, chain in located if any(p.pack == pack for p in chain)]
            raise DamagedChunksError(touched, str(error)) from error
    if damaged := {fetch: piece for fetch in fetches if (piece := fetch.damaged_piece())}:
        reason = f"Its bytes in {next(iter(damaged.values())).pack} fail their checksum."
        raise DamagedChunksError([(fetch.read, fetch.chain) for fetch in damaged], reason)
    for fetch in fetches:
        fetch.deliver()


def _buffers_for(pieces: Sequence[Piece]) -> Iterator[memoryview]:
    """In one allocation, which the allocator keeps for the next. It would hand several back to the system."""
    rest = np.empty(sum(piece.size + SUM_BYTES for piece in pieces), np.uint8).data
    for piece in pieces:
        buffer, rest = rest[: piece.size + SUM_BYTES], rest[piece.size + SUM_BYTES :]
        yield buffer


def _fits(read: ChunkRead, chain: Chain) -> bool:
    if not all(piece.offset >= 0 and 0 < piece.size <= MAX_CHUNK_BYTES for piece in chain):
        return False
    return read.entry.dtype == STRING or chain[0].size == math.prod(read.chunk_shape) * read.out.itemsize


class _Fetch:
    """The byte ranges that one ChunkRead needs. A whole chunk goes straight into the result where it can.

    Patches are read whole. What they do to blocks that were not read does not matter.
    """

    def __init__(self, read: ChunkRead, chain: Chain, buffers: Iterator[memoryview]) -> None:
        self.read, self.chain = read, chain
        size = chain[0].size
        is_numeric = read.entry.dtype != STRING
        wants_all = is_numeric and read.out.nbytes == size
        self._is_direct = wants_all and read.out.flags.c_contiguous
        self._data = byte_view(read.out if self._is_direct else allocate((size,), "uint8"))
        self._block_ranges: list[range] = []
        if is_numeric and not wants_all and size > BLOCK_BYTES:
            block_ranges = touched_blocks(read.chunk_shape, read.out.itemsize, read.within_chunk)
            self._block_ranges = [] if len(block_ranges[0]) == pack_format.block_count(size) else block_ranges
        self._sums = memoryview(
            bytearray(SUM_BYTES * (self._block_ranges[-1].stop if self._block_ranges else 1))
        )
        self._patches = [(piece, next(buffers)) for piece in chain[1:]]

    def add_ranges(self, by_pack: dict[str, list[ByteRange]]) -> None:
        pack, offset, size, *_ = self.chain[0]
        if self._block_ranges:
            for blocks in self._block_ranges:
                start, end = blocks.start * BLOCK_BYTES, blocks.stop * BLOCK_BYTES
                by_pack[pack].append((offset + start, self._data[start:end]))
            by_pack[pack].append((offset + pack_format.block_sum_offset(size, 0), self._sums))
        else:
            by_pack[pack] += (offset, self._data), (offset + size, self._sums)
        for piece, buffer in self._patches:
            by_pack[piece.pack].append((piece.offset, buffer))

    def damaged_piece(self) -> Piece | None:
        for piece, buffer in self._patches:
            if pack_format.sum_of(piece.seed, buffer[:-SUM_BYTES]) != buffer[-SUM_BYTES:]:
                return piece
        first = self.chain[0]
        if not self._block_ranges:
            return None if pack_format.sum_of(first.seed, self._data) == self._sums else first
        is_intact = all(
            pack_format.block_sums(first.seed, self._data, blocks)
            == self._sums[blocks.start * SUM_BYTES : blocks.stop * SUM_BYTES]
            for blocks in self._block_ranges
        )
        return None if is_intact else first

    def deliver(self) -> None:
        for _, buffer in self._patches:
            apply_stored(buffer[:-SUM_BYTES], np.asarray(self._data))
        if self._is_direct:
            return
        entry, _, shape, within_chunk, out, *_ = self.read
        if entry.dtype == STRING:
            chunk = strings_from_bytes(self._data, shape)
        else:
            chunk = np.ndarray(shape, out.dtype, self._data)
        out[...] = gather(chunk, within_chunk)
