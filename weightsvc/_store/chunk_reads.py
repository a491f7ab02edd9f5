"""Reading chunks from their packs, and verifying them.

`read_spans` is the only function that reads values from a pack into memory. It reads spans of stored pieces
together with their checksums, and reports each piece whose bytes do not match. (The server may also send a
whole chunk unread, for the client to verify.) The rest of this module decides which spans to ask for:

- `read_pieces`, `unpatched` and `verified_chunks` want whole chunks, for patching, `check` and gc.
- `fetch_chunks` wants the blocks that a selection touches.
- `read_rows` wants one or two blocks for each of many scattered rows.
"""

import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from weightsvc._base.errors import CorruptionError, NotFoundError
from weightsvc._base.limits import MAX_CHUNK_BYTES, MIB
from weightsvc._base.threads import MAX_THREADS, run_on_threads
from weightsvc._checkpoint.dtypes import STRING, Array, allocate, byte_view, strings_from_bytes
from weightsvc._checkpoint.reader import Entry, Request
from weightsvc._checkpoint.selection import gather
from weightsvc._registry import patches
from weightsvc._registry.chunking import CHUNK_BYTES, ChunkGrid, digest_of
from weightsvc._registry.reading import ChunkRead
from weightsvc._store.blobs import Blobs, ByteRange
from weightsvc._store.packs import (
    BLOCK_BYTES,
    SUM_BYTES,
    WHOLE_CHUNK,
    Chain,
    Piece,
    block_count,
    block_sum_count,
    block_sum_offset,
    sum_of,
    touched_blocks,
)

_ONLY_WHOLE_SUM = range(WHOLE_CHUNK, 0)


class PackSource(Protocol):
    """The part of `Blobs` that reading a pack needs."""

    is_local: bool

    def read_into(self, key: str, ranges: Sequence[ByteRange]) -> None: ...


class Span(NamedTuple):
    """Bytes of a piece that its checksums cover exactly, and the buffer to read them into."""

    piece: Piece
    data: memoryview
    # Where the bytes and their checksums start, counted from the start of the piece.
    start: int
    sums_start: int
    # What each checksum covers: the block of that number, or for WHOLE_CHUNK all of `data`.
    blocks: range


def whole_span(piece: Piece, data: memoryview) -> Span:
    return Span(piece, data, 0, piece.size, _ONLY_WHOLE_SUM)


def block_span(piece: Piece, blocks: range, data: memoryview) -> Span:
    """Return the span of consecutive blocks. A piece of only one block has just the sum of the whole."""
    if piece.size <= BLOCK_BYTES:
        return whole_span(piece, data)
    return Span(piece, data, blocks.start * BLOCK_BYTES, block_sum_offset(piece.size, blocks.start), blocks)


def read_spans(source: PackSource, spans: Iterable[Span]) -> dict[Piece, str]:
    """Fill each span's buffer. Return the damaged pieces, whose buffers must not be used, and why."""
    damaged: dict[Piece, str] = {}
    by_pack: dict[str, list[Span]] = defaultdict(list)
    for span in spans:
        if _is_plausible(span.piece):
            by_pack[span.piece.pack].append(span)
        else:
            damaged[span.piece] = _misplaced(span.piece)

    def read_pack(in_pack: Sequence[Span]) -> None:
        damaged.update(_read_from_pack(source, in_pack))

    if source.is_local:
        for in_pack in by_pack.values():
            read_pack(in_pack)
    else:
        run_on_threads(read_pack, list(by_pack.values()), MAX_THREADS)
    return damaged


def _read_from_pack(source: PackSource, spans: Sequence[Span]) -> dict[Piece, str]:
    pack = spans[0].piece.pack
    ranges: list[ByteRange] = []
    stored_sums = []
    for piece, data, start, sums_start, blocks in spans:
        sums = bytearray(SUM_BYTES * len(blocks))
        stored_sums.append(sums)
        ranges += (piece.offset + start, data), (piece.offset + sums_start, memoryview(sums))
    # Ranges that nearly touch are read at once, if they come in order.
    ranges.sort(key=operator.itemgetter(0))
    try:
        source.read_into(pack, ranges)
    except NotFoundError as error:
        return {span.piece: str(error) for span in spans}
    except CorruptionError as error:
        if len(spans) == 1:
            return {spans[0].piece: str(error)}
        # The pack is cut short. What lies before the cut is still good.
        middle = len(spans) // 2
        return _read_from_pack(source, spans[:middle]) | _read_from_pack(source, spans[middle:])
    return {
        span.piece: f"Its bytes in {pack} fail their checksum."
        for span, sums in zip(spans, stored_sums, strict=True)
        if _sums_of(span) != sums
    }


def _sums_of(span: Span) -> bytes:
    piece, data, start, _, blocks = span
    if blocks == _ONLY_WHOLE_SUM:
        return sum_of(piece.seed, data)
    sums = []
    for block in blocks:
        if block == WHOLE_CHUNK:
            sums.append(sum_of(piece.seed, data))
        else:
            first = block * BLOCK_BYTES - start
            sums.append(sum_of(piece.seed, data[first : first + BLOCK_BYTES], block))
    return b"".join(sums)


def _is_plausible(piece: Piece) -> bool:
    """Return whether a piece can be read at all. A damaged catalog may give any offset and any size."""
    return piece.offset >= 0 and 0 < piece.size <= MAX_CHUNK_BYTES


def _misplaced(piece: Piece) -> str:
    return f"It is not where the catalog places it, in {piece.pack}."


def _new_buffer(size: int) -> memoryview:
    return np.empty(size, np.uint8).data


def _apply_stored_patch(patch: memoryview, chunk: memoryview) -> None:
    # A stored patch begins with the checksum of its head.
    patches.apply_patch(patch[SUM_BYTES:], np.asarray(chunk))


# Whole chunks.

# `verified_chunks` holds about this many stored bytes at a time.
_BATCH_BYTES = 16 * MIB


def read_pieces(blobs: Blobs, pieces: Iterable[Piece]) -> dict[Piece, memoryview | None]:
    """Return each piece as it is stored, or None if its checksum or that of any of its blocks fails."""
    stored: dict[Piece, memoryview | None] = dict.fromkeys(pieces)
    spans = []
    for piece in filter(_is_plausible, stored):
        block_sums = block_sum_count(piece.size)
        spans.append(Span(piece, _new_buffer(piece.size), 0, piece.size, range(WHOLE_CHUNK, block_sums)))
    damaged = read_spans(blobs, spans)
    return stored | {span.piece: span.data for span in spans if span.piece not in damaged}


def unpatched(blobs: Blobs, chain: Chain) -> memoryview | None:
    """Return a chunk with its patches applied, or None if a checksum fails. Its digest is not computed."""
    stored = read_pieces(blobs, chain)
    data = stored[chain[0]]
    if data is None:
        return None
    for piece in chain[1:]:
        patch = stored[piece]
        if patch is None:
            return None
        _apply_stored_patch(patch, data)
    return data


def verified_chunks(blobs: Blobs, chains: Iterable[Chain]) -> Iterator[tuple[Chain, memoryview | None]]:
    """Yield each chain with its chunk, or with None if a checksum or the chunk's digest does not match."""
    # The pieces of the last chain, each with the chunk that it gave. Sorting puts chains that begin alike
    # side by side, so the patches that they share are applied only once.
    built: list[tuple[Piece, memoryview | None]] = []
    for batch in _batches_of_chains(sorted(chains)):
        stored = read_pieces(blobs, {piece for chain in batch for piece in chain})
        for chain in batch:
            for depth, piece in enumerate(chain):
                if depth < len(built) and built[depth][0] == piece:
                    continue
                data = stored[piece]
                if depth > 0:
                    data = _patched_copy(built[depth - 1][1], data)
                built[depth:] = [(piece, data)]
            chunk = built[len(chain) - 1][1]
            if chunk is not None and digest_of(chunk) != chain[-1].digest:
                chunk = None
            yield chain, chunk


def intact_among(blobs: Blobs, chains: Iterable[Chain]) -> set[bytes]:
    """Return the digests of the chunks that pass `verified_chunks`."""
    return {chain[-1].digest for chain, data in verified_chunks(blobs, chains) if data is not None}


def _patched_copy(base: memoryview | None, patch: memoryview | None) -> memoryview | None:
    if base is None or patch is None:
        return None
    chunk = np.array(base).data
    try:
        _apply_stored_patch(patch, chunk)
    except CorruptionError:
        return None
    return chunk


def _batches_of_chains(chains: Sequence[Chain]) -> Iterator[list[Chain]]:
    """Group chains by their size. A piece that several chains of a batch share counts once."""
    batch: list[Chain] = []
    pieces: set[Piece] = set()
    size = 0
    for chain in chains:
        if size > _BATCH_BYTES:
            yield batch
            batch, pieces, size = [], set(), 0
        size += sum(piece.size for piece in chain if piece not in pieces)
        pieces.update(chain)
        batch.append(chain)
    yield batch


# The blocks that a selection touches.

# What to take from a chunk, and where that chunk is stored.
LocatedRead = tuple[ChunkRead, Chain]


class DamagedChunksError(Exception):
    def __init__(self, located: Sequence[LocatedRead], reason: str) -> None:
        super().__init__(reason)
        self.located = located


def fetch_chunks(blobs: Blobs, located: Sequence[LocatedRead]) -> None:
    """Fill each read's `out`, or raise DamagedChunksError."""
    if misplaced := [(read, chain) for read, chain in located if not _fits(read, chain)]:
        _, chain = misplaced[0]
        raise DamagedChunksError(misplaced, _misplaced(chain[-1]))
    patch_buffers = _buffers_for([piece for _, chain in located for piece in chain[1:]])
    fetches = [_Fetch(read, chain, patch_buffers) for read, chain in located]
    if damaged := read_spans(blobs, [span for fetch in fetches for span in fetch.spans]):
        touched = [(read, chain) for read, chain in located if any(piece in damaged for piece in chain)]
        _, chain = touched[0]
        raise DamagedChunksError(touched, next(damaged[piece] for piece in chain if piece in damaged))
    for fetch in fetches:
        fetch.deliver()


def _fits(read: ChunkRead, chain: Chain) -> bool:
    """Return whether the catalog's chain can be the chunk that the manifest describes."""
    if not all(map(_is_plausible, chain)):
        return False
    return read.entry.dtype == STRING or chain[0].size == math.prod(read.chunk_shape) * read.out.itemsize


def _buffers_for(pieces: Sequence[Piece]) -> Iterator[memoryview]:
    """Yield a buffer for each piece, all cut from one allocation.

    The allocator keeps one large block for the next call, where it would return many to the system.
    """
    rest = _new_buffer(sum(piece.size for piece in pieces))
    for piece in pieces:
        yield rest[: piece.size]
        rest = rest[piece.size :]


class _Fetch:
    """The spans that one ChunkRead needs, and the way from them to its result.

    Patches are read whole. What they do to blocks that were not read does not matter.
    """

    def __init__(self, read: ChunkRead, chain: Chain, patch_buffers: Iterator[memoryview]) -> None:
        plain = chain[0]
        is_numeric = read.entry.dtype != STRING
        wants_all = is_numeric and read.out.nbytes == plain.size
        self._read = read
        self._is_read_in_place = wants_all and read.out.flags.c_contiguous
        self._chunk = byte_view(read.out if self._is_read_in_place else allocate((plain.size,), "uint8"))
        self._patches = [whole_span(piece, next(patch_buffers)) for piece in chain[1:]]
        if is_numeric and not wants_all and plain.size > BLOCK_BYTES:
            self.spans = self._touched_spans(plain) + self._patches
        else:
            self.spans = [whole_span(plain, self._chunk), *self._patches]

    def _touched_spans(self, plain: Piece) -> list[Span]:
        runs = touched_blocks(self._read.chunk_shape, self._read.out.itemsize, self._read.within_chunk)
        if len(runs[0]) == block_count(plain.size):
            return [whole_span(plain, self._chunk)]
        return [
            block_span(plain, blocks, self._chunk[blocks.start * BLOCK_BYTES : blocks.stop * BLOCK_BYTES])
            for blocks in runs
        ]

    def deliver(self) -> None:
        """Apply the patches, and copy the selected values into the result."""
        for patch in self._patches:
            _apply_stored_patch(patch.data, self._chunk)
        if self._is_read_in_place:
            return
        read = self._read
        if read.entry.dtype == STRING:
            values = strings_from_bytes(self._chunk, read.chunk_shape)
        else:
            values = np.ndarray(read.chunk_shape, read.out.dtype, self._chunk)
        read.out[...] = gather(values, read.within_chunk)


# Scattered rows, as an embedding lookup asks for them. They are planned for all chunks at once in NumPy, and
# of a patch only the wanted rows are read.

_MIN_SCATTERED_ROWS = 8
# On average, rows must lie this far apart to count as scattered.
_MIN_DISTANCE_BYTES = 4 * BLOCK_BYTES
# How many rows are read at once. From a directory, their blocks should fit in the processor's cache.
_LOCAL_ROWS, _REMOTE_ROWS = 128, 1024
# A piece's number times one of these, plus the number of a row or a block in it, makes one sortable key.
_MAX_ROWS_IN_PIECE = CHUNK_BYTES
_MAX_BLOCKS_IN_PIECE = CHUNK_BYTES // BLOCK_BYTES

# It returns the chains of some of a variable's chunks, by digest.
Locate = Callable[[Entry, Sequence[bytes]], Mapping[bytes, Chain]]


class _UnreadableRowsError(Exception):
    """A piece is damaged, or is a patch of single bytes and not of rows."""


def are_scattered_rows(request: Request) -> bool:
    """Return whether a request asks for many short rows that lie far apart."""
    entry, selection = request
    if not selection or len(selection[0]) < _MIN_SCATTERED_ROWS or entry.dtype == STRING:
        return False
    rows = selection[0]
    row_bytes = math.prod(entry.shape[1:]) * entry.itemsize
    return 0 < row_bytes <= BLOCK_BYTES and (rows[-1] - rows[0]) * row_bytes > _MIN_DISTANCE_BYTES * len(rows)


def read_rows(
    blobs: Blobs, request: Request, digests: Sequence[Sequence[bytes]], locate: Locate, result: Array
) -> bool:
    """Fill `result` with scattered rows.

    Return False where that cannot be done. `fetch_chunks` then reads the rows, or names the damage.
    """
    entry, selection = request
    rows_at_once = _LOCAL_ROWS if blobs.is_local else _REMOTE_ROWS
    for part, (within_part, within_result) in entry.overlaps(selection):
        shape = entry.parts[part].shape
        row_bytes = math.prod(shape[1:]) * entry.itemsize
        rows_per_chunk = ChunkGrid(shape, entry.itemsize).max_elements * entry.itemsize // row_bytes
        chunk_of_row, rows = np.divmod(np.asarray(within_part[0]), rows_per_chunk)
        touched, chain_of_row = np.unique(chunk_of_row, return_inverse=True)
        wanted = [digests[part][chunk] for chunk in touched.tolist()]
        located = locate(entry, wanted)
        chains = [located[digest] for digest in wanted]
        sizes = np.minimum(rows_per_chunk, shape[0] - touched * rows_per_chunk) * row_bytes
        if [chain[0].size for chain in chains] != sizes.tolist():
            return False
        try:
            pieces, piece_of_row, offsets = _find_rows(blobs, chains, chain_of_row, rows, row_bytes)
            for start in range(0, len(rows), rows_at_once):
                batch = slice(start, start + rows_at_once)
                data = _read_rows_at(blobs, pieces, piece_of_row[batch], offsets[batch], row_bytes)
                values = data.view(result.dtype).reshape(-1, *shape[1:])
                result[within_result][batch] = gather(values, (range(len(values)), *within_part[1:]))
        except _UnreadableRowsError:
            return False
    return True


def _find_rows(
    blobs: Blobs, chains: Sequence[Chain], chain_of_row: Array, rows: Array, row_bytes: int
) -> tuple[list[Piece], Array, Array]:
    """Find each row's value: in the last patch of its chain that has the row, or else in the plain chunk.

    Return the pieces, and for each row the number of its piece and its offset in that piece.
    """
    pieces = [chain[0] for chain in chains]
    piece_of_row, offsets = chain_of_row.copy(), rows * row_bytes
    wanted_keys = chain_of_row * _MAX_ROWS_IN_PIECE + rows
    for depth in range(1, max(map(len, chains))):
        deep_chains = [number for number, chain in enumerate(chains) if len(chain) > depth]
        layer = [chains[number][depth] for number in deep_chains]
        counts, patched_rows = _read_row_numbers(blobs, layer, row_bytes)
        patched_keys = np.repeat(np.array(deep_chains) * _MAX_ROWS_IN_PIECE, counts) + patched_rows

        nearest = np.minimum(np.searchsorted(patched_keys, wanted_keys), len(patched_keys) - 1)
        is_patched = patched_keys[nearest] == wanted_keys
        position = nearest[is_patched]
        ends = np.cumsum(counts)
        patch = np.searchsorted(ends, position, "right")
        position_in_patch = position - (ends - counts)[patch]
        values_start = SUM_BYTES + patches.HEADER.size + patches.ROW_NUMBER.itemsize * counts[patch]

        offsets[is_patched] = values_start + position_in_patch * row_bytes
        piece_of_row[is_patched] = len(pieces) + patch
        pieces += layer
    return pieces, piece_of_row, offsets


def _read_row_numbers(blobs: Blobs, layer: Sequence[Piece], row_bytes: int) -> tuple[Array, Array]:
    """Read the heads of patches. Return how many rows each patch has, and the numbers of all those rows."""
    bytes_per_row = row_bytes + patches.ROW_NUMBER.itemsize
    counts = [(piece.size - SUM_BYTES - patches.HEADER.size) // bytes_per_row for piece in layer]
    if not 0 < min(counts) <= max(counts) <= _MAX_ROWS_IN_PIECE:
        raise _UnreadableRowsError
    # A head follows its checksum. A patch of single bytes has a shorter head, and so fails here.
    heads = [
        Span(piece, memoryview(bytearray(patches.head_size(count))), SUM_BYTES, 0, _ONLY_WHOLE_SUM)
        for piece, count in zip(layer, counts, strict=True)
    ]
    if read_spans(blobs, heads):
        raise _UnreadableRowsError
    for head, count in zip(heads, counts, strict=True):
        if patches.HEADER.unpack_from(head.data) != (row_bytes, count):
            raise _UnreadableRowsError
    numbers = b"".join([head.data[patches.HEADER.size :] for head in heads])
    return np.array(counts), np.frombuffer(numbers, patches.ROW_NUMBER)


def _read_rows_at(
    blobs: Blobs, pieces: Sequence[Piece], piece_of_row: Array, offsets: Array, row_bytes: int
) -> Array:
    """Return the bytes of each row, given its piece and its offset there."""
    first_blocks = piece_of_row * _MAX_BLOCKS_IN_PIECE + offsets // BLOCK_BYTES
    last_blocks = piece_of_row * _MAX_BLOCKS_IN_PIECE + (offsets + row_bytes - 1) // BLOCK_BYTES
    blocks = np.union1d(first_blocks, last_blocks)
    buffer = _read_blocks(blobs, pieces, blocks.tolist())
    # A row that crosses two blocks finds them side by side.
    starts = np.searchsorted(blocks, first_blocks) * BLOCK_BYTES + offsets % BLOCK_BYTES
    return np.asarray(sliding_window_view(buffer, row_bytes)[starts])


def _read_blocks(blobs: Blobs, pieces: Sequence[Piece], keys: Sequence[int]) -> Array:
    """Return the blocks that the keys name, each in BLOCK_BYTES of one buffer."""
    buffer = _new_buffer(len(keys) * BLOCK_BYTES)
    spans = []
    for start, key in zip(itertools.count(0, BLOCK_BYTES), keys):
        number, block = divmod(key, _MAX_BLOCKS_IN_PIECE)
        piece = pieces[number]
        size = min(BLOCK_BYTES, piece.size - block * BLOCK_BYTES)
        spans.append(block_span(piece, range(block, block + 1), buffer[start : start + size]))
    if read_spans(blobs, spans):
        raise _UnreadableRowsError
    return np.asarray(buffer)
