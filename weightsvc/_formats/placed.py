"""The reader of every format that comes down to a list of tensors and where their values lie."""

import contextlib
import math
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from weightsvc._base.errors import CorruptionError, LimitError
from weightsvc._base.limits import FREE_EXPANSION_BYTES, MAX_EXPANSION, MAX_HEADER_BYTES, MAX_VARIABLES
from weightsvc._base.names import QUANTISED, abridge
from weightsvc._checkpoint.boxes import Box, Shape, whole
from weightsvc._checkpoint.dtypes import ITEMSIZES, VARIANT, Array
from weightsvc._checkpoint.reader import Entry, PartReader, check_size
from weightsvc._checkpoint.selection import Selection
from weightsvc._formats.naming import settle_names
from weightsvc._formats.runs import Run, as_bytes, read_plain, read_selection
from weightsvc._io.checksums import MalformedError
from weightsvc._io.files import File, Stretch

# These take less than a byte in files, and a whole one in memory.
PACKED_BITS = {"int4": 4, "uint4": 4, "float4_e2m1fn": 4, "int2": 2, "uint2": 2}
# A constant of so many elements is hardly a shape or an axis.
_LIKELY_WEIGHT = 1024


class Values(Protocol):
    def read(self, name: str, shape: Shape, selection: Selection, out: Array) -> None:
        """Fill `out` with a non-empty selection of a part of that shape. May raise MalformedError."""


class Plain(NamedTuple):
    """Elements in C order, as in memory."""

    file: File
    offset: int

    def read(self, name: str, shape: Shape, selection: Selection, out: Array) -> None:
        with self.file.reading(name) as file:
            read_plain(file, self.offset, shape, selection, out)


class Packed(NamedTuple):
    """Several elements in each byte, the first in its lowest bits."""

    file: File
    offset: int
    bits: int

    def read(self, name: str, shape: Shape, selection: Selection, out: Array) -> None:
        per_byte = 8 // self.bits
        with self.file.reading(name) as file:

            def read_run(run: Run, target: Array) -> None:
                start, skipped = divmod(run.first, per_byte)
                packed = file.read(self.offset + start, -(-(skipped + target.size) // per_byte))
                as_bytes(target)[:] = unpack(packed, self.bits)[skipped : skipped + target.size]

            read_selection(shape, 1, selection, out, read_run)


class Encoded(NamedTuple):
    """Elements of varying length, which only decoding all of them can find."""

    stretch: Stretch
    # Returns them flat. If they are too few the last one repeats, so a format without that rule checks.
    decode: Callable[[bytes], Array]
    # The bytes of strings that it repeats, or may share with other tensors.
    string_bytes: int = 0

    def read(self, name: str, shape: Shape, selection: Selection, out: Array) -> None:
        file, offset, size = self.stretch
        if size > MAX_HEADER_BYTES:
            raise LimitError(
                f"{name!r} in {file} lists {size} bytes of values; the limit is {MAX_HEADER_BYTES}."
            )
        with file.reading(name) as source:
            flat = self.decode(source.read(offset, size).tobytes())

        def read_run(run: Run, target: Array) -> None:
            given = flat[run.first : run.first + target.size]
            target.reshape(-1)[: given.size], target.reshape(-1)[given.size :] = given, flat[-1:]

        read_selection(shape, out.itemsize, selection, out, read_run)


class Tensor(NamedTuple):
    key: str
    dtype: str
    shape: Shape
    # Those of the whole, or of each part.
    values: Values | Mapping[Box, Values] | None = None
    # The name that it wants, if that is not its key.
    name: str | None = None
    is_quantised: bool = False
    why_unreadable: str | None = None


def unreadable(key: str, shape: Shape, why: str, name: str | None = None) -> Tensor:
    return Tensor(key, VARIANT, shape, name=name, why_unreadable=why)


class PlacedReader(PartReader):
    def __init__(
        self,
        label: str,
        origin: str,
        tensors: Iterable[Tensor],
        files: Iterable[File | Stretch],
        metadata: Mapping[str, Any] | None = None,
        hidden: Iterable[Tensor] = (),
    ) -> None:
        """`files` are all that hold values, and bound how many the tensors may claim."""
        listed = _checked(label, tensors)
        names = settle_names([t.key for t in listed], [t.name or t.key for t in listed])
        self._values: dict[Entry, Sequence[Values | None]] = {}
        for name, tensor in zip(names, listed, strict=True):
            self._add(name, tensor, is_hidden=False)
        for tensor in _checked(label, hidden):
            self._add(tensor.key, tensor, is_hidden=True)
        super().__init__(label, list(self._values), metadata, origin)
        claimed = sum(math.prod(entry.shape) * entry.itemsize for entry in self.entries)
        claimed += sum(t.values.string_bytes for t in listed if isinstance(t.values, Encoded))
        _check_claim(label, files, claimed)

    def read_part(self, entry: Entry, part: int, selection: Selection, out: Array) -> None:
        values = self._values[entry][part]
        assert values is not None
        try:
            values.read(entry.name, entry.parts[part].shape, selection, out)
        except MalformedError as fault:
            raise CorruptionError(
                f"{entry.name!r} in {self.label} is damaged: {fault}. Copy it again."
            ) from None

    def _add(self, name: str, tensor: Tensor, *, is_hidden: bool) -> None:
        key, dtype, shape, values, *_ = tensor
        parts = values if isinstance(values, Mapping) else {whole(shape): values}
        marks = (QUANTISED,) if tensor.is_quantised else ()
        entry = Entry(name, key, dtype, shape, tuple(parts), marks, is_hidden, tensor.why_unreadable)
        self._values[entry] = list(parts.values())


def _checked(label: str, tensors: Iterable[Tensor]) -> list[Tensor]:
    by_key: dict[str, Tensor] = {}
    for tensor in tensors:
        if min(tensor.shape, default=0) < 0:
            raise CorruptionError(f"{tensor.key!r:.200} in {label} has a negative size. Copy the file again.")
        check_size(tensor.key, tensor.dtype, tensor.shape, label)
        if by_key.setdefault(tensor.key, tensor) is not tensor:
            raise CorruptionError(f"Two tensors in {label} have the key {tensor.key!r:.200}.")
        if len(by_key) > MAX_VARIABLES:
            raise LimitError(f"{label} holds more than the limit of {MAX_VARIABLES} variables.")
    return list(by_key.values())


def _check_claim(label: str, files: Iterable[File | Stretch], claimed: int) -> None:
    """Where values are shared or repeated, a few bytes could stand for any number of them."""
    if claimed <= FREE_EXPANSION_BYTES:
        return
    if claimed > MAX_EXPANSION * (stored := sum(file.size for file in set(files))):
        raise LimitError(
            f"The tensors in {label} expand from {stored} to {claimed} bytes; the limit is {MAX_EXPANSION} "
            "times."
        )


def warn_of_weights(what: str, left_out: Iterable[Tensor]) -> None:
    if large := [tensor.key for tensor in left_out if math.prod(tensor.shape) >= _LIKELY_WEIGHT]:
        warnings.warn(f"{what} are left out: {abridge(large)}.", stacklevel=2)


def unpack(packed: Array, bits: int) -> Array:
    return ((packed[:, None] >> np.arange(0, 8, bits, dtype=np.uint8)) & (1 << bits) - 1).reshape(-1)


def stored_at(stretch: Stretch, key: str, dtype: str, shape: Shape) -> Values:
    """Return the values of numbers that fill a stretch exactly. Raises MalformedError if they do not."""
    file, offset, size = stretch
    check_size(key, dtype, shape, file)
    bits = PACKED_BITS.get(dtype, 8 * ITEMSIZES[dtype])
    if offset + size > file.size:
        raise MalformedError(f"it is cut short, before the end of {key!r:.200}")
    if size != -(-math.prod(shape) * bits // 8):
        raise MalformedError(f"{key!r:.200}, {dtype} of shape {shape}, cannot take {size} bytes")
    return Packed(file, offset, bits) if bits < 8 else Plain(file, offset)


@contextlib.contextmanager
def parsing(place: object, kind: str) -> Iterator[None]:
    """Report a MalformedError as damage to a file of that kind."""
    try:
        yield
    except MalformedError as fault:
        raise CorruptionError(f"{place} is a damaged {kind}: {fault}. Copy it again.") from None
