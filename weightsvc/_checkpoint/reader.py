"""What a file format, the store or the client implements to stand behind a Checkpoint."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from weightsvc._base.errors import LimitError
from weightsvc._base.limits import MAX_RANK, MAX_VARIABLE_BYTES, MAX_VARIABLES
from weightsvc._base.names import relative_to
from weightsvc._base.threads import run_all
from weightsvc._base.waiting import about_to_wait
from weightsvc._checkpoint.boxes import Box, Shape
from weightsvc._checkpoint.dtypes import ITEMSIZES, STRING, Array, allocate
from weightsvc._checkpoint.selection import Overlap, Selection, overlap, shape_of, size_of

# What is known about a variable without reading it.


# Where work is cut by size before strings are read, each counts as this many bytes.
_NOMINAL_STRING_BYTES = 64
_FEW_PARTS = 8


@dataclass(frozen=True, eq=False)
class Entry:
    name: str
    # The variable's name in the file that it came from.
    key: str
    dtype: str
    shape: Shape
    # These tile the shape exactly.
    parts: tuple[Box, ...]
    # Further names that find the variable, where no other variable claims them.
    aliases: tuple[str, ...] = ()
    # Bookkeeping, such as a model's config: stored and found by name, but never listed.
    hidden: bool = False
    # For a variant that is not TensorFlow's: a clause such as "it is a sparse tensor".
    why_unreadable: str | None = None

    @property
    def itemsize(self) -> int:
        return _NOMINAL_STRING_BYTES if self.dtype == STRING else ITEMSIZES[self.dtype]

    @cached_property
    def nbytes(self) -> int | None:
        """The size of the values, or None for strings, whose size only a read reveals."""
        return None if self.dtype == STRING else math.prod(self.shape) * self.itemsize

    def overlaps(self, selection: Selection) -> Iterator[tuple[int, Overlap]]:
        """Yield the number of each part that the selection touches, and what that part contributes."""
        if size_of(selection) == 0:
            return
        for number in self._nearby_parts(selection):
            if found := overlap(selection, self.parts[number]):
                yield number, found

    def _nearby_parts(self, selection: Selection) -> range | list[int]:
        if len(self.parts) <= _FEW_PARTS:
            return range(len(self.parts))
        starts, ends = self._part_bounds
        near = np.ones(len(self.parts), bool)
        for axis, positions in enumerate(selection):
            near &= (starts[axis] <= positions[-1]) & (ends[axis] > positions[0])
        return np.flatnonzero(near).tolist()

    @cached_property
    def _part_bounds(self) -> tuple[Array, Array]:
        offsets, shapes = np.array(self.parts, np.int64).transpose(1, 2, 0).copy()
        return offsets, offsets + shapes


def check_size(name: str, dtype: str, shape: Shape, file: object = None) -> None:
    """Refuse a shape that NumPy could not hold, even if it is empty."""
    what = f"{name!r} in {file}" if file else repr(name)
    if len(shape) > MAX_RANK:
        raise LimitError(f"{what} has {len(shape)} axes; the limit is {MAX_RANK}.")
    if math.prod(size or 1 for size in shape) * max(ITEMSIZES[dtype], 1) > MAX_VARIABLE_BYTES:
        raise LimitError(f"{what}, of shape {shape}, is beyond the limit of {MAX_VARIABLE_BYTES} bytes.")


def check_count(variables: int) -> None:
    if variables > MAX_VARIABLES:
        raise LimitError(f"A version may hold {MAX_VARIABLES} variables, not {variables}.")


# Finding a variable by its name, its key or an alias.


class Lookup:
    """The variables under one scope, named relative to it."""

    def __init__(self, entries: Iterable[Entry], scope: str = "") -> None:
        self._scope = scope
        self.listed: dict[str, Entry] = {}
        self.hidden: dict[str, Entry] = {}
        self._others: dict[str, Entry | None] | None = None
        for entry in entries:
            if (name := relative_to(entry.name, scope)) is not None:
                (self.hidden if entry.hidden else self.listed)[name] = entry

    def find(self, name: str) -> Entry | None:
        if entry := self._find_exactly(name):
            return entry
        return self._find_exactly(spellings_of(name)[1])

    def expect(self, lookups: int) -> None:
        """Announce so many calls of `find`, for a lookup that fetches what it is asked for."""

    def claims(self) -> dict[str, Entry]:
        """Return every name that finds a variable as it is spelled."""
        return {name: entry for name, entry in self._other_names.items() if entry} | self.hidden | self.listed

    def _find_exactly(self, name: str) -> Entry | None:
        return self.listed.get(name) or self.hidden.get(name) or self._other_names.get(name)

    @property
    def _other_names(self) -> dict[str, Entry | None]:
        if self._others is None:
            about_to_wait()
            entries = [*self.listed.values(), *self.hidden.values()]
            aliases = ((relative_to(a, self._scope), entry) for entry in entries for a in entry.aliases)
            self._others = _unique(aliases) | _unique((entry.key, entry) for entry in entries)
        return self._others


def spellings_of(name: str) -> tuple[str, str]:
    """Return what `find` tries, in order."""
    return name, name.removesuffix(":0") if name.endswith(":0") else name + ":0"


def _unique(claims: Iterable[tuple[str | None, Entry]]) -> dict[str, Entry | None]:
    """Map each name to its entry, or to None where several claim it."""
    owners: dict[str, Entry | None] = {}
    for name, entry in claims:
        if name is not None:
            owners[name] = entry if owners.get(name, entry) is entry else None
    return owners


class Request(NamedTuple):
    entry: Entry
    selection: Selection


class Reader(ABC):
    """A fixed set of variables. Several threads may read at once, and forgetting `close` leaks nothing."""

    # What a push of it names as parents: paths, and versions as REGISTRY/MODEL:NUMBER.
    sources: tuple[str, ...] = ()
    # What lies beside it, and was not taken as one of its files.
    files_left: Sequence[str] = ()

    def __init__(
        self,
        label: str,
        entries: Sequence[Entry],
        metadata: Mapping[str, Any] | None = None,
        origin: str | None = None,
    ) -> None:
        # The path or ref that error messages show.
        self.label = label
        # Their names are valid and distinct.
        self.entries = entries
        self.metadata = metadata or {}
        # The file format that the entries' keys belong to.
        self.origin = origin

    @abstractmethod
    def read(self, requests: Sequence[Request]) -> list[Array]:
        """Return for each request a fresh array from `allocate`, verified where there are checksums."""

    def chunks_of(self, entry: Entry) -> Iterable[tuple[Box, bytes]] | None:
        """Return boxes that tile the variable, each with a digest of its values, if those cost no read."""
        return None

    def close(self) -> None:  # noqa: B027
        """Release files and connections."""

    @cached_property
    def lookup(self) -> Lookup:
        return Lookup(self.entries)


class PartReader(Reader):
    """A reader that fetches one saved part at a time, and leaves it to this class to join them."""

    @abstractmethod
    def read_part(self, entry: Entry, part: int, selection: Selection, out: Array) -> None:
        """Fill `out` with a non-empty selection, given relative to the part. `out` may be strided."""

    def read(self, requests: Sequence[Request]) -> list[Array]:
        results = [allocate(shape_of(selection), entry.dtype) for entry, selection in requests]
        jobs = [
            (entry, part, found.within_box, result[found.within_result])
            for (entry, selection), result in zip(requests, results, strict=True)
            for part, found in entry.overlaps(selection)
        ]
        run_all(lambda job: self.read_part(*job), jobs, sum(result.nbytes for result in results))
        return results
