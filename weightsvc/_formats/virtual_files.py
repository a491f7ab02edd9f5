"""A file that is stored nowhere: some bytes, and then the values of variables.

A safetensors file is one, and so is each file of a version. Its size and its ETag take no read of a value.
"""

import bisect
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence

from blake3 import blake3

from weightsvc._base.limits import MIB
from weightsvc._checkpoint.boxes import Shape
from weightsvc._checkpoint.checkpoint import Variable, boxes_of, digests_of, itemsize_of, nbytes_of
from weightsvc._checkpoint.dtypes import byte_view
from weightsvc._checkpoint.selection import Selection, select_all
from weightsvc._checkpoint.streaming import Progress, Stream, Wanted, plan_batches, read_batch
from weightsvc._io.local import Output

# The Hub's clients take 64 hex digits for the SHA-256 of a file, and 40 for the hash that git gives it.
_ETAG_BYTES = 16


class VirtualFile:
    """The bytes of `head`, and then all values of each variable in C order. Threads may share it."""

    def __init__(self, head: bytes = b"", variables: Sequence[Variable] = ()) -> None:
        self.head = head
        self.variables = variables
        # Where each variable starts, and then where the file ends.
        self._starts = list(itertools.accumulate(map(nbytes_of, variables), initial=len(head)))
        self.size = self._starts[-1]

    @functools.cached_property
    def etag(self) -> str:
        """Hex digits that only files with the same bytes share. The variables must lie in a registry."""
        hasher = blake3(len(self.head).to_bytes(8))
        hasher.update(self.head)
        for variable in self.variables:
            digests = digests_of(variable)
            assert digests is not None
            # These decide how many chunks there are, and where the bytes of each go.
            boxes = [tuple(box) for box in boxes_of(variable)]
            hasher.update(repr((itemsize_of(variable), variable.shape, boxes)).encode())
            hasher.update(b"".join(itertools.chain.from_iterable(digests)))
        return hasher.hexdigest(_ETAG_BYTES)

    def selections(self, first: int, end: int) -> tuple[list[Wanted], int]:
        """Return the values that hold a range of the file, and how many of their bytes come before it."""
        wanted: list[Wanted] = []
        first, surplus = max(first, len(self.head)), 0
        for number in range(bisect.bisect_right(self._starts, first) - 1, len(self.variables)):
            variable, start = self.variables[number], self._starts[number]
            low, high = max(first - start, 0), min(end - start, nbytes_of(variable))
            if start >= end:
                break
            if low < high:
                itemsize = itemsize_of(variable)
                surplus += low % itemsize
                elements = _elements(variable.shape, low // itemsize, -(-high // itemsize))
                wanted += [(variable, selection) for selection in elements]
        return wanted, surplus

    def read(self, first: int, end: int, batch_bytes: int = 2 * MIB) -> Iterator[list[bytes | memoryview]]:
        """Yield the verified bytes from `first` to `end`, in batches of about `batch_bytes`."""
        # The head goes out with the first values, so that a server can still report damage to those.
        unsent: list[bytes | memoryview] = [self.head[first:end]] if first < len(self.head) else []
        wanted, surplus = self.selections(first, end)
        remaining = end - max(first, len(self.head))
        for batch in plan_batches(wanted, batch_bytes):
            for array in read_batch(batch):
                unsent.append(byte_view(array)[surplus : surplus + remaining])
                surplus, remaining = 0, remaining - len(unsent[-1])
            yield unsent
            unsent = []
        if unsent:
            yield unsent


def write_files(files: Mapping[Output, VirtualFile], on_progress: Progress | None) -> None:
    """Write each file to its output, in bounded memory."""
    variables = [variable for file in files.values() for variable in file.variables]
    stream = Stream([(variable, select_all(variable.shape)) for variable in variables], on_progress)
    for output, file in files.items():
        with output.files(output.name) as [written]:
            written.write(file.head)
            for _ in file.variables:
                written.writelines(byte_view(array) for _, array in stream.take())


def _elements(shape: Shape, first: int, end: int) -> Iterator[Selection]:
    """Yield the few selections that hold the elements from `first` to `end`, counted in C order."""
    if not shape:
        yield ()
        return
    row_size = math.prod(shape[1:])
    while first < end:
        row, within = divmod(first, row_size)
        whole_rows = 0 if within else (end - first) // row_size
        if whole_rows:
            yield (range(row, row + whole_rows), *select_all(shape[1:]))
            first += whole_rows * row_size
            continue
        count = min(row_size - within, end - first)
        for selection in _elements(shape[1:], within, within + count):
            yield (range(row, row + 1), *selection)
        first += count
