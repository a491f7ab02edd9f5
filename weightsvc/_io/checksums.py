"""Verified reads of any range of a tensor, though the file has only one checksum for all of it."""

from array import array
from collections.abc import Callable
from typing import Any

import google_crc32c
import numpy as np

from weightsvc._base.limits import MIB
from weightsvc._base.threads import ProcessLock
from weightsvc._checkpoint.dtypes import Array
from weightsvc._io.files import OpenFile

BLOCK_BYTES = 16 * 1024
# A step of this size is still in the processor's cache when its CRC is computed.
_STEP_BYTES = 1 * MIB


class MalformedError(Exception):
    """Bytes break their format. The caller that knows the file's name turns this into a CorruptionError."""


class CheckedBytes:
    """A range of a file and its CRC, which is a CRC-32C unless `extend` computes another.

    The first partial read goes through the whole range once, and keeps the running CRC at the start of each
    block. Any run of blocks is then verified alone: it must lead from one running CRC to the next.
    """

    def __init__(
        self,
        offset: int,
        size: int,
        crc: int,
        initial_crc: int = 0,
        extend: Callable[[int, Any], int] = google_crc32c.extend,
    ) -> None:
        self._extend = extend
        self._offset = offset
        self._size = size
        self._crc = crc
        self._initial_crc = initial_crc
        self._running_crcs: array[int] | None = None
        self._lock = ProcessLock()

    def read_into(self, file: OpenFile, start: int, out: Array) -> None:
        """Fill a flat uint8 array with the bytes from `start` on. Raise MalformedError if they are wrong."""
        end = start + out.size
        first_block, end_block = start // BLOCK_BYTES, -(-end // BLOCK_BYTES)
        blocks_start, blocks_end = first_block * BLOCK_BYTES, min(end_block * BLOCK_BYTES, self._size)
        if (blocks_start, blocks_end) == (0, self._size):
            crc, expected = self._initial_crc, self._crc
        else:
            running = self._scan_once(file)
            crc, expected = running[first_block], running[end_block]
        # The first and the last block are read whole, since the CRCs cover whole blocks.
        crc = self._read(file, blocks_start, np.empty(start - blocks_start, np.uint8), crc)
        crc = self._read(file, start, out, crc)
        crc = self._read(file, end, np.empty(blocks_end - end, np.uint8), crc)
        check_crc(crc, expected)

    def verify(self, file: OpenFile) -> None:
        """Raise MalformedError unless the whole range fits its CRC."""
        self._scan_once(file)

    def _read(self, file: OpenFile, start: int, out: Array, crc: int) -> int:
        """Fill `out`, and return `crc` extended by its bytes."""
        for at in range(0, out.size, _STEP_BYTES):
            step = out[at : at + _STEP_BYTES]
            file.read_into(self._offset + start + at, step)
            crc = self._extend(crc, step)
        return crc

    def _scan_once(self, file: OpenFile) -> "array[int]":
        with self._lock:
            if self._running_crcs is None:
                self._running_crcs = self._scan(file)
            return self._running_crcs

    def _scan(self, file: OpenFile) -> "array[int]":
        """Verify the whole range, and return the running CRC at the start of each block and at the end."""
        running = array("I", [self._initial_crc])
        scratch = np.empty(min(_STEP_BYTES, self._size), np.uint8)
        for start in range(0, self._size, _STEP_BYTES):
            step = scratch[: self._size - start]
            file.read_into(self._offset + start, step)
            for at in range(0, step.size, BLOCK_BYTES):
                running.append(self._extend(running[-1], step[at : at + BLOCK_BYTES]))
        check_crc(running[-1], self._crc)
        return running


def check_crc(found: int, expected: int) -> None:
    if found != expected:
        raise MalformedError(f"its checksum is {found:08x} instead of {expected:08x}")
