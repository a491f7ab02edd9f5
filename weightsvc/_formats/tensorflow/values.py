"""The values of one stored part, as they lie in a data file."""

import itertools

import google_crc32c
import numpy as np

from weightsvc._checkpoint.dtypes import Array
from weightsvc._formats.runs import RUN_BYTES, Run, as_bytes
from weightsvc._formats.tensorflow.encoding import unmask
from weightsvc._formats.tensorflow.index import Stored
from weightsvc._io.checksums import CheckedBytes, MalformedError
from weightsvc._io.files import OpenFile

_CHECKSUM_BYTES = 4
# Lengths are checksummed as 32-bit numbers, whose varints are at most this long.
_MAX_LENGTH_BYTES = 5


class Numbers:
    """The elements in C order, little-endian."""

    def __init__(self, stored: Stored) -> None:
        self._bytes = CheckedBytes(stored.offset, stored.size, stored.crc)

    def read_run(self, file: OpenFile, run: Run, out: Array) -> None:
        self._bytes.read_into(file, run.first * out.itemsize, as_bytes(out))


class Strings:
    """Every length as a varint, a checksum of the lengths, and then the bytes of every string."""

    def __init__(self, file: OpenFile, stored: Stored, count: int) -> None:
        # Where each string starts, and the last one ends, counted from the checksum of the lengths.
        self._bounds = np.empty(count + 1, np.int64)
        self._bounds[0] = _CHECKSUM_BYTES
        done = used = crc = 0
        while done < count:
            size = min(RUN_BYTES, (count - done) * _MAX_LENGTH_BYTES, stored.size - used)
            lengths, consumed = _decode_lengths(file.read(stored.offset + used, size), count - done)
            crc = google_crc32c.extend(crc, lengths.astype("<u4").tobytes())
            self._bounds[done + 1 : done + 1 + len(lengths)] = self._bounds[done] + np.cumsum(lengths)
            done, used = done + len(lengths), used + consumed
        if used + self._bounds[-1] != stored.size:
            raise MalformedError(f"the lengths of its strings do not add up to its {stored.size} bytes")
        if unmask(int(file.read(stored.offset + used, _CHECKSUM_BYTES).view("<u4")[0])) != crc:
            raise MalformedError("the lengths of its strings fail their checksum")
        self._bytes = CheckedBytes(stored.offset + used, stored.size - used, stored.crc, initial_crc=crc)

    def read_run(self, file: OpenFile, run: Run, out: Array) -> None:
        bounds = self._bounds[run.first : run.first + out.size + 1]
        data = np.empty(bounds[-1] - bounds[0], np.uint8)
        self._bytes.read_into(file, int(bounds[0]), data)
        view = data.data
        spans = itertools.pairwise((bounds - bounds[0]).tolist())
        out.reshape(-1)[:] = np.fromiter((bytes(view[start:end]) for start, end in spans), object, out.size)


def _decode_lengths(data: Array, wanted: int) -> tuple[Array, int]:
    """Decode up to `wanted` varints. Returns them and the number of bytes that they took."""
    ends = np.flatnonzero(data < 0x80)[:wanted] + 1
    widths = np.diff(ends, prepend=0)
    if not ends.size or widths.max() > _MAX_LENGTH_BYTES:
        raise MalformedError("the length of a string has no end")
    lengths = np.zeros(ends.size, np.int64)
    for place in range(widths.max()):
        reach = widths > place
        lengths[reach] |= (data[(ends - widths)[reach] + place] & 0x7F).astype(np.int64) << 7 * place
    return lengths, int(ends[-1])
