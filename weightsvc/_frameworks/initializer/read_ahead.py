"""Reading many small variables in few batches, although initializers ask for one at a time."""

import contextlib
import threading
from functools import cached_property

from weightsvc._base.errors import WeightsvcError
from weightsvc._base.limits import MIB
from weightsvc._checkpoint.boxes import Box
from weightsvc._checkpoint.checkpoint import Checkpoint, Variable, nbytes_of, read_selections, read_whole
from weightsvc._checkpoint.dtypes import Array
from weightsvc._checkpoint.selection import select_box

# What has been read but not asked for stays within a tenth of what has been asked for, plus this much.
_FREE_READ_AHEAD_BYTES = 512 * 1024
_MAX_READ_AHEAD_BYTES = 64 * MIB
# A model that takes only a few variables reads only those.
_READS_BEFORE_READING_AHEAD = 4


class ReadAhead:
    """Reads a variable together with those that follow it in the checkpoint.

    Initializers ask for one variable at a time, mostly in the stored order, and one read of many small
    variables is far cheaper than many reads. The batches grow with the number of variables asked for so far.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._lock = threading.Lock()
        self._requests = 0
        self._requested_bytes = 0
        # No variable is read ahead twice, or after it has been asked for.
        self._already_read: set[Variable] = set()
        # The values that have been read ahead and not yet asked for.
        self._waiting: dict[Variable, Array] = {}
        self._waiting_bytes = 0

    def read(self, stored: Variable, box: Box) -> Array:
        """Return one box of a variable. Only whole variables are read ahead."""
        if box.shape == stored.shape:
            with self._lock:
                array = self._from_batch(stored)
            if array is not None:
                return array
        return read_selections([(stored, select_box(box))])[0]

    def _from_batch(self, stored: Variable) -> Array | None:
        """Return the value from an earlier batch or from a new one, or None if it must be read alone."""
        size = nbytes_of(stored)
        if not size:
            return None
        self._requests += 1
        self._requested_bytes += size
        if stored not in self._already_read:
            self._already_read.add(stored)
            if self._requests > _READS_BEFORE_READING_AHEAD:
                self._read_batch([stored, *self._following(stored)])
        array = self._waiting.pop(stored, None)
        if array is not None:
            self._waiting_bytes -= array.nbytes
        return array

    def _read_batch(self, batch: list[Variable]) -> None:
        self._already_read.update(batch)
        # After a failure each variable is read alone, so that damage matters only to one that is asked for.
        with contextlib.suppress(WeightsvcError):
            arrays = read_whole(batch)
            self._waiting.update(zip(batch, arrays, strict=True))
            self._waiting_bytes += sum(array.nbytes for array in arrays)

    def _following(self, stored: Variable) -> list[Variable]:
        """Return the unread variables that directly follow `stored`, as many as the limits allow."""
        if stored not in self._positions:
            return []
        start = self._positions[stored] + 1
        count = self._requests - len(self._waiting)
        allowed_bytes = min(_FREE_READ_AHEAD_BYTES + self._requested_bytes // 10, _MAX_READ_AHEAD_BYTES)
        spare_bytes = allowed_bytes - self._waiting_bytes
        following = []
        for position in range(start, min(start + count, len(self._variables))):
            variable = self._variables[position]
            spare_bytes -= nbytes_of(variable)
            if variable in self._already_read or spare_bytes < 0:
                break
            following.append(variable)
        return following

    @cached_property
    def _variables(self) -> list[Variable]:
        return [variable for variable in self._checkpoint.values() if nbytes_of(variable)]

    @cached_property
    def _positions(self) -> dict[Variable, int]:
        return {variable: position for position, variable in enumerate(self._variables)}
