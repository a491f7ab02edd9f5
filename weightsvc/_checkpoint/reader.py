"""Reader: what a file format or a registry implements to produce a Checkpoint.

A producer describes each of its variables as an Entry, and subclasses Reader to fetch their values. If it
can read each saved part of a variable by itself, it subclasses PartReader, which joins the parts for it.
`Checkpoint(reader)` then adds scopes, NumPy's indexing and the messages for wrong names. Lookup is the index
by which it finds an Entry.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from weightsvc._base.errors import LimitError
from weightsvc._base.limits import MAX_RANK, MAX_VARIABLE_BYTES, MAX_VARIABLES
from weightsvc._base.names import hidden_relative_to, relative_to
from weightsvc._base.threads import run_all
from weightsvc._checkpoint.boxes import Box, Shape
from weightsvc._checkpoint.dtypes import ITEMSIZES, STRING, Array, allocate
from weightsvc._checkpoint.quantised import quantised_among
from weightsvc._checkpoint.selection import Overlap, Selection, overlap, shape_of, size_of

if TYPE_CHECKING:
    from weightsvc._formats.locate import Located

# The size of a string is unknown until it is read, so reads are batched as if each had this many bytes.
_NOMINAL_STRING_BYTES = 64
# Up to this many parts, looking at each is quicker than a search with NumPy.
_FEW_PARTS = 8


@dataclass(frozen=True, eq=False)
class Entry:
    """What is known about a variable without reading its values. An Entry equals only itself."""

    # A path of scopes with slashes, such as "encoder/dense/kernel".
    name: str
    # The variable's name in the file that it came from, such as "encoder.dense.kernel".
    key: str
    # One of the names in `dtypes.DTYPES`.
    dtype: str
    shape: Shape
    # The boxes in which the variable was saved. Each element lies in exactly one.
    parts: tuple[Box, ...]
    # Further names that find the variable, unless another variable has them too.
    aliases: tuple[str, ...] = ()
    # A hidden variable holds something other than weights, such as a model's config. It is stored and found
    # by name like any other, but never listed.
    hidden: bool = False
    # For the dtype VARIANT, a clause for the error, such as "it is a sparse tensor".
    why_unreadable: str | None = None

    @property
    def itemsize(self) -> int:
        """The bytes of one element. For a string, this is an estimate."""
        return _NOMINAL_STRING_BYTES if self.dtype == STRING else ITEMSIZES[self.dtype]

    @cached_property
    def nbytes(self) -> int | None:
        """The bytes of all values, or None for strings."""
        return None if self.dtype == STRING else math.prod(self.shape) * self.itemsize

    def overlaps(self, selection: Selection) -> Iterator[tuple[int, Overlap]]:
        """Yield the number of each part that the selection touches, and what that part contributes."""
        if size_of(selection) == 0:
            return
        for number in self._nearby_parts(selection):
            if found := overlap(selection, self.parts[number]):
                yield number, found

    def _nearby_parts(self, selection: Selection) -> range | list[int]:
        """Return the numbers of the parts that meet the bounding box of the selection, and perhaps more."""
        if len(self.parts) <= _FEW_PARTS:
            return range(len(self.parts))
        starts, ends = self._part_bounds
        near = np.ones(len(self.parts), bool)
        for axis, positions in enumerate(selection):
            near &= (starts[axis] <= positions[-1]) & (ends[axis] > positions[0])
        return np.flatnonzero(near).tolist()

    @cached_property
    def _part_bounds(self) -> tuple[Array, Array]:
        """Where the parts start and where they end, each indexed by axis and then by part."""
        offsets, shapes = np.array(self.parts, np.int64).transpose(1, 2, 0).copy()
        return offsets, offsets + shapes


def check_size(name: str, dtype: str, shape: Shape, file: object = None) -> None:
    """Raise LimitError if a variable has too many axes or bytes.

    An axis of size 0 counts as 1, because NumPy refuses a huge shape even if it has no elements.
    """
    what = f"{name!r} in {file}" if file else repr(name)
    if len(shape) > MAX_RANK:
        raise LimitError(f"{what} has {len(shape)} axes; the limit is {MAX_RANK}.")
    if math.prod(size or 1 for size in shape) * max(ITEMSIZES[dtype], 1) > MAX_VARIABLE_BYTES:
        raise LimitError(f"{what}, of shape {shape}, is beyond the limit of {MAX_VARIABLE_BYTES} bytes.")


def check_count(variables: int) -> None:
    """Raise LimitError if a version could not hold so many variables."""
    if variables > MAX_VARIABLES:
        raise LimitError(f"A version may hold {MAX_VARIABLES} variables, not {variables}.")


class Request(NamedTuple):
    """The values of one variable that a Reader is asked for."""

    entry: Entry
    selection: Selection


class Reader(ABC):
    """A fixed set of variables, and the means to fetch their values.

    A subclass must allow several threads to read at once, and must leak nothing if `close` is never called.

    Args:
        label: The path or ref by which messages call it.
        entries: The variables. The producer has checked that their names are valid and distinct.
        metadata: What `Checkpoint.metadata` returns.
        origin: The file format whose conventions the entries' keys follow.
    """

    # Where the values come from: paths, and versions as REGISTRY/MODEL:NUMBER. A push stores them as parents.
    sources: tuple[str, ...] = ()
    # The paths in its folder that were not taken as the model's files. `weightsvc push` lists them.
    files_left: Sequence[str] = ()
    # Where it was found, if its source was a folder. `push --all-files` looks there again.
    located: "Located | None" = None

    def __init__(
        self,
        label: str,
        entries: Sequence[Entry],
        metadata: Mapping[str, Any] | None = None,
        origin: str | None = None,
    ) -> None:
        self.label = label
        self.entries = entries
        self.metadata = metadata or {}
        self.origin = origin

    @abstractmethod
    def read(self, requests: Sequence[Request]) -> list[Array]:
        """Return an array for each request, verified against any checksums that the source has.

        Each array comes fresh from `dtypes.allocate`, since the caller may change it or give it away.
        """

    def fill(self, wanted: Sequence[tuple[Request, Array]]) -> None:
        """Put the verified values of each request into its array. A subclass may do so without a copy."""
        arrays = self.read([request for request, _ in wanted])
        for (_, out), array in zip(wanted, arrays, strict=True):
            out[...] = array

    def chunks_of(self, entry: Entry) -> Iterable[tuple[Box, bytes]] | None:
        """Return the box and digest of each chunk of a variable, or None if that would take a read.

        With these, `diff` and `push` skip the chunks that are equal.
        """
        return None

    def digests_of(self, entry: Entry) -> Sequence[Sequence[bytes]] | None:
        """Return the digests of each part's chunks without their boxes, or None as `chunks_of` does."""
        return None

    def close(self) -> None:  # noqa: B027
        """Release files and connections."""

    @cached_property
    def lookup(self) -> "Lookup":
        """The index of all entries."""
        return Lookup(self.entries)

    @cached_property
    def quantised_names(self) -> set[str]:
        """The names of the listed variables whose scales lie beside them."""
        return quantised_among(list(self.lookup.listed.values()))


class PartReader(Reader):
    """A Reader whose subclass fetches from one saved part at a time. This class joins the parts."""

    @abstractmethod
    def read_part(self, entry: Entry, part: int, selection: Selection, out: Array) -> None:
        """Fill `out` with a non-empty selection of one part, whose positions count from the part's offset.

        `out` is a view of the result, and so may be strided. Several threads may call this at once.
        """

    def read(self, requests: Sequence[Request]) -> list[Array]:
        results = [allocate(shape_of(selection), entry.dtype) for entry, selection in requests]
        jobs = [
            (entry, part, found.within_box, result[found.within_result])
            for (entry, selection), result in zip(requests, results, strict=True)
            for part, found in entry.overlaps(selection)
        ]
        run_all(lambda job: self.read_part(*job), jobs, sum(result.nbytes for result in results))
        return results


class Lookup:
    """An index of the entries under one scope, by their names relative to that scope.

    A variable is also found by its key or an alias, unless several variables share that. A name wins over a
    key, and a key over an alias.
    """

    def __init__(self, entries: Iterable[Entry], scope: str = "") -> None:
        self._scope = scope
        self.listed: dict[str, Entry] = {}
        self.hidden: dict[str, Entry] = {}
        self._by_key_or_alias: dict[str, Entry | None] | None = None
        for entry in entries:
            if entry.hidden:
                index, name = self.hidden, hidden_relative_to(entry.name, scope)
            else:
                index, name = self.listed, relative_to(entry.name, scope)
            if name is not None:
                index[name] = entry

    def find(self, name: str) -> Entry | None:
        """Return the entry with this name, key or alias, with or without TensorFlow's suffix ":0"."""
        if entry := self._find_exactly(name):
            return entry
        _, other_spelling = spellings_of(name)
        return self._find_exactly(other_spelling)

    def expect(self, lookups: int) -> None:
        """Announce so many calls of `find`, so that a subclass that downloads entries can get all at once."""

    def claims(self) -> dict[str, Entry]:
        """Return every name, key and alias that finds an entry, with that entry."""
        unambiguous = {name: entry for name, entry in self._keys_and_aliases().items() if entry}
        return unambiguous | self.hidden | self.listed

    def _find_exactly(self, name: str) -> Entry | None:
        return self.listed.get(name) or self.hidden.get(name) or self._keys_and_aliases().get(name)

    def _keys_and_aliases(self) -> dict[str, Entry | None]:
        """Return the entries by key and alias. Most lookups are by name, so this is built on first use."""
        if self._by_key_or_alias is None:
            entries = [*self.listed.values(), *self.hidden.values()]
            aliases = (
                (relative_to(alias, self._scope), entry) for entry in entries for alias in entry.aliases
            )
            keys = ((entry.key, entry) for entry in entries)
            self._by_key_or_alias = _index_by_name(aliases) | _index_by_name(keys)
        return self._by_key_or_alias


def spellings_of(name: str) -> tuple[str, str]:
    """Return the name as it is, and then with TensorFlow's suffix ":0" removed or added."""
    if name.endswith(":0"):
        return name, name.removesuffix(":0")
    return name, name + ":0"


def _index_by_name(named: Iterable[tuple[str | None, Entry]]) -> dict[str, Entry | None]:
    """Map each name to its entry, or to None if several entries have that name."""
    index: dict[str, Entry | None] = {}
    for name, entry in named:
        if name is not None:
            is_shared = index.get(name, entry) is not entry
            index[name] = None if is_shared else entry
    return index
