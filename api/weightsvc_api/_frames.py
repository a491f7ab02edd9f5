"""The answer to a batch read: frames of values, each with a checksum."""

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
from weightsvc._store.packs import Piece, as_integer
from weightsvc._store.version_reader import cut_at_chunks, stored_sum
from weightsvc_api._problems import describe
from weightsvc_api._representations import BATCH_BYTES
from weightsvc_api._sendfile import FilePart, Pieces
from weightsvc_api._streaming import Buffers, coalesced

# Chunks that are passed on take no memory, so a batch has this many times the bytes.
_UNREAD_FACTOR = 16


class _Cut(NamedTuple):
    slice: Slice
    # Its place, if it is passed on unread.
    piece: Piece | None = None


class Frames:
    def __init__(self, wanted: Sequence[Wanted], directory: str | None) -> None:
        """Given the registry's directory, it passes chunks on from there if it can."""
        self._has_length = all(dtype_of(variable) != STRING for variable, _ in wanted)
        self._directory = directory
        cuts = list(_cuts_of(wanted)) if directory and self._has_length else []
        self.is_seeded = any(cut.piece for cut in cuts)
        if self.is_seeded:
            self._batches = list(batches(cuts, _weight_of, BATCH_BYTES))
        else:
            self._batches = [list(map(_Cut, batch)) for batch in plan_batches(wanted, BATCH_BYTES)]
        self._header = protocol.SEEDED_FRAME_HEADER if self.is_seeded else protocol.FRAME_HEADER

    def headers(self) -> dict[str, str]:
        headers = {"Content-Type": "application/octet-stream"}
        # Without a length, the server would copy every buffer to frame it.
        if self._has_length:
            size = sum(
                self._header.size + cut.slice.nominal_bytes for batch in self._batches for cut in batch
            )
            headers["Content-Length"] = str(size + protocol.PADDING_BYTES)
        return headers | ({protocol.SEEDED_HEADER: "1"} if self.is_seeded else {})

    def __iter__(self) -> Iterator[Pieces]:
        for number, batch in enumerate(self._batches or [[]], 1):
            with contextlib.ExitStack() as files:
                try:
                    pieces = self._pieces(batch, files)
                except WeightsvcError as error:
                    if number > 1:
                        yield self._frame(protocol.PROBLEM_FRAME, _document_of(error))
                    raise
                is_last = number >= len(self._batches)
                yield [*pieces, bytes(protocol.PADDING_BYTES)] if self._has_length and is_last else pieces

    def _pieces(self, batch: Sequence[_Cut], files: contextlib.ExitStack) -> Pieces:
        descriptors: dict[str, int] = {}
        sums: dict[Piece | None, int] = {}
        piece: Piece | None
        for piece in (cut.piece for cut in batch if cut.piece):
            # A reader then follows it to its new place, or names the damage.
            with contextlib.suppress(OSError):
                if piece.pack not in descriptors:
                    descriptors[piece.pack] = os.open(f"{self._directory}/{piece.pack}", os.O_RDONLY)
                    files.callback(os.close, descriptors[piece.pack])
                if (found := stored_sum(descriptors[piece.pack], piece)) is not None:
                    sums[piece] = found
        arrays = iter(read_batch([cut.slice for cut in batch if cut.piece not in sums]))
        pieces: list[bytes | memoryview | FilePart] = []
        read: Buffers = []
        for cut, piece in batch:
            if piece and piece in sums:
                read.append(
                    self._header.pack(size_of(cut.selection), piece.size, sums[piece], as_integer(piece.seed))
                )
                pieces += [*coalesced(read), FilePart(descriptors[piece.pack], piece.offset, piece.size)]
                read = []
            else:
                read += self._frame(size_of(cut.selection), to_bytes(next(arrays)))
        return pieces + coalesced(read)

    def _frame(self, count: int, data: bytes | memoryview) -> Buffers:
        return [self._header.pack(count, len(data), protocol.checksum(data), *[0] * self.is_seeded), data]


def _cuts_of(wanted: Sequence[Wanted]) -> Iterator[_Cut]:
    for variable, selection in wanted:
        for cut, piece in cut_at_chunks(variable, selection):
            if piece:
                yield _Cut(Slice(0, variable, cut), piece)
            else:
                yield from (
                    _Cut(each) for batch in plan_batches([(variable, cut)], BATCH_BYTES) for each in batch
                )


def _weight_of(cut: _Cut) -> int:
    return cut.slice.nominal_bytes // (_UNREAD_FACTOR if cut.piece else 1)


def _document_of(error: WeightsvcError) -> bytes:
    problem = describe(error)
    while len(document := problem.model_dump_json().encode()) > protocol.PADDING_BYTES:
        problem.detail = problem.detail[: len(problem.detail) // 2]
    return document
