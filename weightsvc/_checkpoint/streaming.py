"""Reading any amount in bounded memory: large selections are cut, and small ones read together."""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from weightsvc._base.limits import MIB
from weightsvc._base.threads import batches
from weightsvc._checkpoint.checkpoint import (
    Variable,
    itemsize_of,
    read_selections,
)
from weightsvc._checkpoint.dtypes import Array
from weightsvc._checkpoint.selection import Selection, size_of, split

Wanted = tuple[Variable, Selection]
# Takes the bytes done, and their total.
Progress = Callable[[int, int], None]

_BATCH_BYTES = 32 * MIB
_BATCH_ITEMS = 10_000


class Slice(NamedTuple):
    # Which of the wanted selections it belongs to.
    number: int
    variable: Variable
    selection: Selection

    @property
    def nominal_bytes(self) -> int:
        return size_of(self.selection) * itemsize_of(self.variable)


def plan_batches(wanted: Iterable[Wanted], max_bytes: int) -> Iterator[list[Slice]]:
    """Cut the selections into slices, and group those into batches. An empty one gives none."""
    cuts = (
        Slice(number, variable, cut)
        for number, (variable, selection) in enumerate(wanted)
        if size_of(selection)
        for cut in split(selection, max_bytes // (itemsize_of(variable) or 1))
    )
    return batches(cuts, lambda cut: cut.nominal_bytes, max_bytes, _BATCH_ITEMS)


def read_batch(batch: list[Slice]) -> list[Array]:
    return read_selections([(cut.variable, cut.selection) for cut in batch])


class Stream:
    """Gives the values of selections in the order in which they were listed, reading ahead by a batch."""

    def __init__(
        self, wanted: list[Wanted], on_progress: Progress | None = None, max_bytes: int = _BATCH_BYTES
    ) -> None:
        self._sizes = iter([size_of(selection) for _, selection in wanted])
        self._cuts = self._read(wanted, on_progress, max_bytes)

    def take(self) -> Iterator[tuple[Selection, Array]]:
        """Yield the next selection, in slices that follow each other in C order."""
        remaining = next(self._sizes)
        while remaining:
            selection, array = next(self._cuts)
            remaining -= array.size
            yield selection, array

    @staticmethod
    def _read(
        wanted: list[Wanted], on_progress: Progress | None, max_bytes: int
    ) -> Iterator[tuple[Selection, Array]]:
        done, total = 0, sum(size_of(where) * itemsize_of(variable) for variable, where in wanted)
        for batch in plan_batches(wanted, max_bytes):
            arrays = read_batch(batch)
            done += sum(cut.nominal_bytes for cut in batch)
            if on_progress:
                on_progress(done, total)
            arrays.reverse()
            for cut in batch:
                yield cut.selection, arrays.pop()
