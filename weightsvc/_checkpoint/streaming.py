"""Reading any amount of data in bounded memory.

Large selections are cut into slices, and small ones are grouped, so that each batch that is read has about
the same size. Stream does all of that. A caller that schedules the reads itself uses `plan_batches` and
`read_batch`.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from weightsvc._base.limits import MIB
from weightsvc._base.threads import batches
from weightsvc._checkpoint.checkpoint import Variable, itemsize_of, read_selections
from weightsvc._checkpoint.dtypes import Array
from weightsvc._checkpoint.selection import Selection, size_of, split

Wanted = tuple[Variable, Selection]
# A function that is called with how much is done, and the total.
Progress = Callable[[int, int], None]

_BATCH_BYTES = 32 * MIB
_BATCH_SLICES = 10_000


class Slice(NamedTuple):
    """All or a piece of a wanted selection, small enough for one batch."""

    # The position of that selection among the wanted ones.
    number: int
    variable: Variable
    selection: Selection

    @property
    def nominal_bytes(self) -> int:
        """The size of its values. For strings, this is an estimate."""
        return size_of(self.selection) * itemsize_of(self.variable)


class Stream:
    """Reads a list of selections in order, one batch at a time.

    Call `take` once for each selection, and consume all that it yields before the next call:

        stream = Stream([(variable, select_all(variable.shape)) for variable in variables])
        for variable in variables:
            for selection, array in stream.take():
                ...
    """

    def __init__(
        self, wanted: list[Wanted], on_progress: Progress | None = None, max_bytes: int = _BATCH_BYTES
    ) -> None:
        self._sizes = iter([size_of(selection) for _, selection in wanted])
        self._slices = _read_slices(wanted, on_progress, max_bytes)

    def take(self) -> Iterator[tuple[Selection, Array]]:
        """Yield the slices of the next selection with their values, in C order. An empty one has none."""
        remaining = next(self._sizes)
        while remaining:
            selection, array = next(self._slices)
            remaining -= array.size
            yield selection, array


def _read_slices(
    wanted: list[Wanted], on_progress: Progress | None, max_bytes: int
) -> Iterator[tuple[Selection, Array]]:
    done = 0
    total = sum(size_of(selection) * itemsize_of(variable) for variable, selection in wanted)
    for batch in plan_batches(wanted, max_bytes):
        arrays = read_batch(batch)
        done += sum(piece.nominal_bytes for piece in batch)
        if on_progress:
            on_progress(done, total)
        # Each array leaves the list as it is yielded, so that it is freed once the caller is done with it.
        arrays.reverse()
        for piece in batch:
            yield piece.selection, arrays.pop()


def plan_batches(wanted: Iterable[Wanted], max_bytes: int) -> Iterator[list[Slice]]:
    """Cut the selections into slices, and yield those in order, in batches of about `max_bytes`."""
    slices = _cut_into_slices(wanted, max_bytes)
    return batches(slices, lambda piece: piece.nominal_bytes, max_bytes, _BATCH_SLICES)


def _cut_into_slices(wanted: Iterable[Wanted], max_bytes: int) -> Iterator[Slice]:
    for number, (variable, selection) in enumerate(wanted):
        if size_of(selection) > 0:
            max_elements = max_bytes // max(itemsize_of(variable), 1)
            for piece in split(selection, max_elements):
                yield Slice(number, variable, piece)


def read_batch(batch: list[Slice]) -> list[Array]:
    return read_selections([(piece.variable, piece.selection) for piece in batch])
