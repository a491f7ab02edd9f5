"""Initializers ask for one variable at a time. Small ones are far cheaper to read many at once."""

import contextlib
import threading
from collections.abc import Iterator

from weightsvc._core.boxes import Box
from weightsvc._core.checkpoint import Checkpoint, Variable, entry_of, read_selections
from weightsvc._core.dtypes import Array
from weightsvc._core.entry import Entry
from weightsvc._core.errors import WeightsvcError
from weightsvc._core.limits import MIB
from weightsvc._core.selection import select_all, select_box

_SMALL_BYTES = 32 * 1024
_MAX_BATCH_BYTES = 1 * MIB
_MAX_WAITING_BYTES = 32 * MIB
# A model that takes only a few variables reads only those.
_READS_BEFORE_READING_AHEAD = 16


class ReadAhead:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._lock = threading.Lock()
        self._small: list[Variable] = []
        self._places: dict[Entry, int] = {}
        self._fetched: set[Entry] = set()
        self._waiting: dict[Entry, Array] = {}
        self._waiting_bytes = self._reads = 0

    def read(self, stored: Variable, box: Box) -> Array:
        entry = entry_of(stored)
        if box.shape == entry.shape and _is_small(entry):
            with self._lock:
                self._reads += 1
                if entry not in self._fetched and self._reads > _READS_BEFORE_READING_AHEAD:
                    self._fetch_from(entry)
                self._fetched.add(entry)
                if (array := self._waiting.pop(entry, None)) is not None:
                    self._waiting_bytes -= array.nbytes
                    return array
        return read_selections([(stored, select_box(box))])[0]

    def _fetch_from(self, entry: Entry) -> None:
        batch = list(self._following(entry))
        self._fetched.update(map(entry_of, batch))
        # Damage to a variable that nobody asked for is not this one's problem.
        with contextlib.suppress(WeightsvcError):
            arrays = read_selections([(variable, select_all(variable.shape)) for variable in batch])
            self._waiting.update(zip(map(entry_of, batch), arrays, strict=True))
            self._waiting_bytes += sum(array.nbytes for array in arrays)

    def _following(self, entry: Entry) -> Iterator[Variable]:
        """Yield no more than have been asked for so far, so that at most half the work is wasted."""
        if not self._places:
            self._small = [
                variable for variable in self._checkpoint.values() if _is_small(entry_of(variable))
            ]
            self._places = {entry_of(variable): place for place, variable in enumerate(self._small)}
        room = min(_MAX_BATCH_BYTES, _MAX_WAITING_BYTES - self._waiting_bytes)
        start = self._places.get(entry, len(self._small))
        for variable in self._small[start : start + self._reads - len(self._waiting)]:
            if entry_of(variable) in self._fetched or (room := room - (entry_of(variable).nbytes or 0)) < 0:
                return
            yield variable


def _is_small(entry: Entry) -> bool:
    return 0 < (entry.nbytes or 0) <= _SMALL_BYTES
