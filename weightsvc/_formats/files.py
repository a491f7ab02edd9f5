"""Reading bytes from a file that someone else may replace at any time."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from weightsvc._core.dtypes import Array
from weightsvc._core.errors import CorruptionError, FormatError, from_os_error


class OpenFile:
    """A file for the length of one read."""

    def __init__(self, descriptor: int, doing: str, first_seen: os.stat_result) -> None:
        self.descriptor = descriptor
        self._first_seen = first_seen
        # Completes "Cannot ...", and names the file and the variable.
        self.doing = doing

    def read_into(self, offset: int, buffer: Array) -> None:
        """Fill a flat uint8 array."""
        while buffer.size:
            count = os.preadv(self.descriptor, [buffer.data], offset)
            if count == 0:
                raise CorruptionError(f"Cannot {self.doing}: the file ends before byte {offset}.")
            offset, buffer = offset + count, buffer[count:]

    def read(self, offset: int, size: int) -> Array:
        buffer = np.empty(size, np.uint8)
        self.read_into(offset, buffer)
        return buffer

    def check_unchanged(self) -> None:
        now, before = os.fstat(self.descriptor), self._first_seen
        if (now.st_size, now.st_mtime_ns) != (before.st_size, before.st_mtime_ns):
            raise CorruptionError(
                f"Cannot {self.doing}: the file has changed since it was opened. Open it again."
            )


class DataFile:
    """A file as it was when first seen.

    No descriptor or lock is held between reads. So a checkpoint may have any number of files, nothing
    leaks, and a training job can still overwrite its own output, which the next read then reports.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._absolute = path.absolute()
            self._status = self._absolute.stat()
        except OSError as error:
            raise from_os_error(error, f"open {path}") from None
        # Opening a pipe would block for ever.
        if not stat.S_ISREG(self._status.st_mode):
            raise FormatError(
                f"{path} is not a regular file. Weights are read out of order, so they need one."
            )
        self.size = self._status.st_size

    @contextmanager
    def reading(self, variable: str | None = None) -> Iterator[OpenFile]:
        doing = f"read {self.path}" if variable is None else f"read {variable!r} from {self.path}"
        try:
            with self._absolute.open("rb", buffering=0) as stream:
                file = OpenFile(stream.fileno(), doing, self._status)
                try:
                    yield file
                finally:
                    # Also after a failed read, for which this is the better explanation.
                    file.check_unchanged()
        except OSError as error:
            raise from_os_error(error, doing) from None

    def peek(self, offset: int, size: int) -> bytes:
        """Return up to `size` bytes, even of a file that is being written."""
        try:
            with self._absolute.open("rb", buffering=0) as file:
                return os.pread(file.fileno(), size, offset)
        except OSError as error:
            raise from_os_error(error, f"read {self.path}") from None
