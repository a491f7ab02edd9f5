"""Initializers ask for one variable at a time. Reading the next ones meanwhile is far cheaper."""

import os
import threading
from concurrent.futures import Future

from weightsvc._core.boxes import Box
from weightsvc._core.checkpoint import Checkpoint, Variable, entry_of, read_selections
from weightsvc._core.dtypes import Array
from weightsvc._core.entry import Entry
from weightsvc._core.errors import WeightsvcError
from weightsvc._core.limits import MIB
from weightsvc._core.selection import select_all, select_box

# What has been read but not asked for stays within a tenth of what has, and this much more.
_FREE_BYTES = 512 * 1024
_MAX_WAITING_BYTES = 64 * MIB
# A smaller batch is mostly Python's work, which a thread would not speed up.
_BACKGROUND_BYTES = 1 * MIB
# A model that takes only a few variables reads only those.
_READS_BEFORE_READING_AHEAD = 8

_Batch = Future[dict[Entry, Array]]


class ReadAhead:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._lock = threading.Lock()
        self._process = os.getpid()
        self._variables: list[Variable] = []
        self._places: dict[Entry, int] = {}
        # For each place that has been read, a later one to look at instead.
        self._taken: dict[int, int] = {}
        self._waiting: dict[Entry, _Batch] = {}
        self._asked: list[Entry] = []
        self._newest: _Batch | None = None
        self._waiting_bytes = self._used_bytes = self._reads = 0

    def read(self, stored: Variable, box: Box) -> Array:
        entry = entry_of(stored)
        # A forked process has none of the threads that it would wait for.
        if box.shape == entry.shape and (size := entry.nbytes) and self._process == os.getpid():
            with self._lock:
                self._reads, self._used_bytes = self._reads + 1, self._used_bytes + size
                if batch := self._waiting.pop(entry, None):
                    self._waiting_bytes -= size
                else:
                    self._asked.append(entry)
                if self._reads > _READS_BEFORE_READING_AHEAD and batch in (None, self._newest):
                    self._read_after(entry)
            if batch and (array := batch.result().pop(entry, None)) is not None:
                return array
        return read_selections([(stored, select_box(box))])[0]

    def _read_after(self, entry: Entry) -> None:
        if not self._places:
            self._variables = [
                variable for variable in self._checkpoint.values() if entry_of(variable).nbytes
            ]
            self._places = {entry_of(variable): place for place, variable in enumerate(self._variables)}
        for place in (self._places[asked] for asked in self._asked if asked in self._places):
            self._taken.setdefault(place, place + 1)
        self._asked.clear()

        allowed = min(_FREE_BYTES + self._used_bytes // 10, _MAX_WAITING_BYTES)
        # Half at a time, so that one batch is on its way while the other is used.
        room, count = min(allowed - self._waiting_bytes, allowed // 2), self._reads - len(self._waiting)
        wanted: list[Variable] = []
        place, size = self._places.get(entry, len(self._variables)), 0
        while len(wanted) < count and (place := self._first_free(place)) < len(self._variables):
            more = entry_of(self._variables[place]).nbytes or 0
            if size + more > (room if wanted else allowed - self._waiting_bytes):
                break
            wanted.append(self._variables[place])
            self._taken[place], size = place + 1, size + more
        if wanted:
            self._newest = batch = Future()
            self._waiting.update(dict.fromkeys(map(entry_of, wanted), batch))
            self._waiting_bytes += size
            if size < _BACKGROUND_BYTES:
                _fetch(wanted, batch)
            else:
                threading.Thread(target=_fetch, args=(wanted, batch), name="weightsvc-read-ahead").start()

    def _first_free(self, place: int) -> int:
        passed = []
        while place in self._taken:
            passed.append(place)
            place = self._taken[place]
        self._taken.update(dict.fromkeys(passed, place))
        return place


def _fetch(variables: list[Variable], batch: _Batch) -> None:
    arrays: dict[Entry, Array] = {}
    try:
        read = read_selections([(variable, select_all(variable.shape)) for variable in variables])
        arrays = dict(zip(map(entry_of, variables), read, strict=True))
    except WeightsvcError:
        pass  # Each is then read by itself, and only one that is asked for can fail.
    finally:
        batch.set_result(arrays)
