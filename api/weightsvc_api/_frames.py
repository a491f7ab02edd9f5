"""The answer to our client's batch read: frames of values, each with a checksum.

Most frames hold values that the server has read and verified, with a new checksum for their way to the
client. If the client agrees, a frame that is all of a large, plain chunk is instead sent unread from its
pack, with the checksum that is stored there. The client verifies both kinds alike.

A large chunk that is stored as a patch gets the very frame that it would get if it were plain. Otherwise the
answer would tell whether another model had the chunk first.
"""

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from weightsvc import WeightsvcError
from weightsvc._base.threads import batches
from weightsvc._checkpoint.checkpoint import dtype_of
from weightsvc._checkpoint.dtypes import STRING, to_bytes
from weightsvc._checkpoint.selection import size_of
from weightsvc._checkpoint.streaming import Slice, Wanted, plan_batches, read_batch
from weightsvc._registry import protocol
from weightsvc._registry.protocol import FRAME_HEADER, Buffers
from weightsvc._store.blobs import Blobs
from weightsvc._store.packs import Piece, seed_as_integer
from weightsvc._store.version_reader import cut_at_chunks, stored_sums
from weightsvc_api._connections import FilePart, Sendable
from weightsvc_api._problems import describe
from weightsvc_api._responses import BATCH_BYTES

# Chunks that are sent unread take no memory, so a batch may hold this many times the bytes of them.
_UNREAD_FACTOR = 16


class _Frame(NamedTuple):
    slice: Slice
    # Where its bytes are stored, if they are to be sent unread.
    piece: Piece | None = None
    # The seed of its checksum. It is 0 unless the frame is all of a large chunk.
    seed: int = 0


class Frames:
    """Iterates over the answer in batches. Making it and iterating over it both need a thread."""

    def __init__(self, wanted: Sequence[Wanted], blobs: Blobs, *, may_send_unread: bool) -> None:
        self._blobs = blobs
        # The size of strings is not known before they are read.
        self._has_length = all(dtype_of(variable) != STRING for variable, _ in wanted)
        frames = []
        if may_send_unread and blobs.is_local and self._has_length:
            frames = list(_cut_at_chunks(wanted))
        self.has_file_parts = any(frame.piece for frame in frames)
        if any(frame.seed for frame in frames):
            self._batches = list(batches(frames, _share_of_batch, BATCH_BYTES))
        else:
            self._batches = [list(map(_Frame, batch)) for batch in plan_batches(wanted, BATCH_BYTES)]

    def headers(self) -> dict[str, str]:
        headers = {"Content-Type": protocol.BINARY_TYPE}
        # Without a length, uvicorn would copy every buffer for the chunked encoding.
        if self._has_length:
            sizes = (FRAME_HEADER.size + frame.slice.nominal_bytes for b in self._batches for frame in b)
            headers["Content-Length"] = str(sum(sizes) + protocol.PADDING_BYTES)
        return headers

    def __iter__(self) -> Iterator[list[Sendable]]:
        all_batches = self._batches or [[]]
        for number, batch in enumerate(all_batches, 1):
            with contextlib.ExitStack() as open_packs:
                try:
                    items = self._encode(batch, open_packs)
                except WeightsvcError as error:
                    # After the first batch, it is too late for an error status.
                    if number > 1:
                        yield [*_checksummed(protocol.PROBLEM_FRAME, _problem_document(error))]
                    raise
                if self._has_length and number == len(all_batches):
                    items.append(bytes(protocol.PADDING_BYTES))
                yield items

    def _encode(self, batch: Sequence[_Frame], open_packs: contextlib.ExitStack) -> list[Sendable]:
        # A piece that cannot be sent unread is read like any other slice. The reader then follows it to its
        # new pack, or names the damage.
        pieces = [frame.piece for frame in batch if frame.piece]
        descriptors = self._open({piece.pack for piece in pieces}, open_packs)
        sums = stored_sums(self._blobs, [piece for piece in pieces if piece.pack in descriptors])
        arrays = iter(read_batch([frame.slice for frame in batch if frame.piece not in sums]))

        items: list[Sendable] = []
        buffers: Buffers = []
        for frame in batch:
            elements, piece = size_of(frame.slice.selection), frame.piece
            if piece and piece in sums:
                buffers.append(FRAME_HEADER.pack(elements, piece.size, sums[piece], frame.seed))
                items += protocol.join_small(buffers)
                items.append(FilePart(descriptors[piece.pack], piece.offset, piece.size))
                buffers = []
            else:
                buffers += _checksummed(elements, to_bytes(next(arrays)), frame.seed)
        return [*items, *protocol.join_small(buffers)]

    def _open(self, packs: set[str], open_packs: contextlib.ExitStack) -> dict[str, int]:
        """Return a descriptor for each pack that can be opened. It stays valid if gc deletes the pack."""
        descriptors = {}
        for pack in packs:
            with contextlib.suppress(OSError):
                descriptors[pack] = os.open(f"{self._blobs.label}/{pack}", os.O_RDONLY)
                open_packs.callback(os.close, descriptors[pack])
        return descriptors


def _cut_at_chunks(wanted: Sequence[Wanted]) -> Iterator[_Frame]:
    for variable, selection in wanted:
        for cut, chain in cut_at_chunks(variable, selection):
            if chain:
                piece = chain[0] if len(chain) == 1 else None
                yield _Frame(Slice(0, variable, cut), piece, seed_as_integer(chain[-1].digest))
            else:
                for batch in plan_batches([(variable, cut)], BATCH_BYTES):
                    yield from map(_Frame, batch)


def _share_of_batch(frame: _Frame) -> int:
    if frame.piece:
        return frame.slice.nominal_bytes // _UNREAD_FACTOR
    return frame.slice.nominal_bytes


def _checksummed(elements: int, data: bytes | memoryview, seed: int = 0) -> Buffers:
    """Return a frame for bytes that the server has verified."""
    return [FRAME_HEADER.pack(elements, len(data), protocol.checksum(data, seed), seed), data]


def _problem_document(error: WeightsvcError) -> bytes:
    """Return the error as a problem document that fits in the answer's padding."""
    problem = describe(error)
    while len(problem.model_dump_json().encode()) > protocol.PADDING_BYTES:
        problem.detail = problem.detail[: len(problem.detail) // 2]
    return problem.model_dump_json().encode()
