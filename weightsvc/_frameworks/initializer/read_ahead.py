"""Initializers ask for one variable at a time. It is far cheaper to read the next ones along with it."""

import contextlib
import threading

from weightsvc._base.errors import WeightsvcError
from weightsvc._base.limits import MIB
from weightsvc._checkpoint.boxes import Box
from weightsvc._checkpoint.checkpoint import (
    Checkpoint,
    Variable,
    nbytes_of,
    read_selections,
    read_whole,
)
from weightsvc._checkpoint.dtypes import Array
from weightsvc._checkpoint.selection import select_box

# What has been read but not asked for stays within a tenth of what has, and this much more.
_FREE_BYTES = 512 * 1024
_MAX_WAITING_BYTES = 64 * MIB
# A model that takes only a few variables reads only those.
_READS_BEFORE_READING_AHEAD = 4


class ReadAhead:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._lock = threading.Lock()
        self._variables: list[Variable] = []
        self._places: dict[Variable, int] = {}
        self._fetched: set[Variable] = set()
        self._waiting: dict[Variable, Array] = {}
        self._waiting_bytes = self._used_bytes = self._reads = 0

    def read(self, stored: Variable, box: Box) -> Array:
        if box.shape == stored.shape and (size := nbytes_of(stored)):
            with self._lock:
                self._reads, self._used_bytes = self._reads + 1, self._used_bytes + size
                if (array := self._take(stored)) is not None:
                    return array
                if stored not in self._fetched and self._reads > _READS_BEFORE_READING_AHEAD:
                    self._fetch([stored, *self._following(stored)])
                self._fetched.add(stored)
                if (array := self._take(stored)) is not None:
                    return array
        return read_selections([(stored, select_box(box))])[0]

    def _take(self, stored: Variable) -> Array | None:
        if (array := self._waiting.pop(stored, None)) is not None:
            self._waiting_bytes -= array.nbytes
        return array

    def _fetch(self, batch: list[Variable]) -> None:
        self._fetched.update(batch)
        # Each is then read by itself, so that only one that is asked for can fail.
        with contextlib.suppress(WeightsvcError):
            arrays = read_whole(batch)
            self._waiting.update(zip(batch, arrays, strict=True))
            self._waiting_bytes += sum(array.nbytes for array in arrays)

    def _following(self, stored: Variable) -> list[Variable]:
        if not self._places:
            self._variables = [variable for variable in self._checkpoint.values() if nbytes_of(variable)]
            self._places = {variable: place for place, variable in enumerate(self._variables)}
        room = min(_FREE_BYTES + self._used_bytes // 10, _MAX_WAITING_BYTES) - self._waiting_bytes
        start, following = self._places.get(stored, len(self._variables)) + 1, []
        for place in range(start, min(start + self._reads - len(self._waiting), len(self._variables))):
            other = self._variables[place]
            if other in self._fetched or (room := room - nbytes_of(other)) < 0:
                break
            following.append(self._variables[place])
        return following
