"""The reader that the formats share, and the names that it gives to their tensors.

A format parses its header into a list of `Tensor`s. Each has `Values`, which know where its elements lie and
how to read a selection of them. `TensorReader` checks the list against the limits, turns the file's keys into
valid and distinct names, and stands behind a Checkpoint.
"""

import hashlib
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from weightsvc._base.errors import CorruptionError, LimitError
from weightsvc._base.limits import (
    FREE_EXPANSION_BYTES,
    MAX_EXPANSION,
    MAX_HEADER_BYTES,
    MAX_NAME_BYTES,
    MAX_VARIABLES,
)
from weightsvc._base.names import (
    FORBIDDEN_CHARACTER,
    FORBIDDEN_SEGMENTS,
    QUANTISED,
    RESERVED_SCOPE,
    join,
    name_fault,
)
from weightsvc._checkpoint.boxes import Box, Shape, whole
from weightsvc._checkpoint.dtypes import ITEMSIZES, STRING, VARIANT, Array, as_bytes, dtype_name
from weightsvc._checkpoint.reader import Entry, PartReader, check_size
from weightsvc._checkpoint.selection import Selection, gather
from weightsvc._formats.runs import Run, read_plain, read_selection
from weightsvc._io.checksums import MalformedError
from weightsvc._io.files import File, Stretch

# The dtypes whose elements take less than a byte in most files. In memory each takes a whole byte.
PACKED_BITS = {"int4": 4, "uint4": 4, "float4_e2m1fn": 4, "int2": 2, "uint2": 2}
_DIGEST_DIGITS = 16


# Where a tensor's values lie.


class Values(Protocol):
    """The stored elements of a tensor, or of one of its parts."""

    def read(self, name: str, shape: Shape, selection: Selection, out: Array) -> None:
        """Fill `out` with a non-empty selection of the elements, which have that shape.

        `name` is the variable's, for errors. Damage may be reported as a MalformedError.
        """


class Plain(NamedTuple):
    """Elements in C order, just as they are in memory."""

    file: File
    offset: int

    def read(self, name: str, shape: Shape, selection: Selection, out: Array) -> None:
        with self.file.reading(name) as file:
            read_plain(file, self.offset, shape, selection, out)


class Packed(NamedTuple):
    """Elements in C order, several in each byte, with the first in the byte's lowest bits."""

    file: File
    offset: int
    bits: int

    def read(self, name: str, shape: Shape, selection: Selection, out: Array) -> None:
        per_byte = 8 // self.bits
        with self.file.reading(name) as file:

            def read_run(run: Run, target: Array) -> None:
                first_byte, skipped = divmod(run.first, per_byte)
                end = skipped + target.size
                packed = file.read(self.offset + first_byte, _bytes_for(end, self.bits))
                as_bytes(target)[:] = unpack(packed, self.bits)[skipped:end]

            read_selection(shape, 1, selection, out, read_run)


class Encoded(NamedTuple):
    """Elements of varying length, so that all must be decoded to find any of them."""

    stretch: Stretch
    # Turns the bytes into a flat array. If that is too short its last element is repeated, as TensorFlow
    # does. The decoder of a format without that rule must check the count itself.
    decode: Callable[[bytes], Array]
    # The bytes of strings that are repeated or shared with other tensors, for the limit on expansion.
    string_bytes: int = 0

    def read(self, name: str, shape: Shape, selection: Selection, out: Array) -> None:
        file, offset, size = self.stretch
        if size > MAX_HEADER_BYTES:
            raise LimitError(
                f"{name!r} in {file} lists {size} bytes of values; the limit is {MAX_HEADER_BYTES}."
            )
        with file.reading(name) as source:
            decoded = self.decode(source.read(offset, size).tobytes())

        def read_run(run: Run, target: Array) -> None:
            flat = target.reshape(-1)
            listed = decoded[run.first : run.first + flat.size]
            flat[: listed.size] = listed
            flat[listed.size :] = decoded[-1:]

        read_selection(shape, out.itemsize, selection, out, read_run)


class InMemory(NamedTuple):
    """Elements that were decoded with the file's header."""

    array: Array

    def read(self, name: str, shape: Shape, selection: Selection, out: Array) -> None:
        out[...] = gather(self.array, selection)


def stored_at(stretch: Stretch, key: str, dtype: str, shape: Shape, *, is_packed: bool = True) -> Values:
    """Return the values of a numeric tensor. Raise MalformedError unless they fill the stretch exactly.

    With `is_packed=False`, even the dtypes in PACKED_BITS take a byte for each element.
    """
    file, offset, size = stretch
    check_size(key, dtype, shape, file)
    bits = 8 * ITEMSIZES[dtype]
    if is_packed:
        bits = PACKED_BITS.get(dtype, bits)
    if offset + size > file.size:
        raise MalformedError(f"it is cut short, before the end of {key!r:.200}")
    if size != _bytes_for(math.prod(shape), bits):
        raise MalformedError(f"{key!r:.200}, {dtype} of shape {shape}, cannot take {size} bytes")
    return Packed(file, offset, bits) if bits < 8 else Plain(file, offset)


def stored_bytes(dtype: str, shape: Shape) -> int:
    """Return how many bytes a numeric tensor takes in a file that packs the dtypes in PACKED_BITS."""
    return _bytes_for(math.prod(shape), PACKED_BITS.get(dtype, 8 * ITEMSIZES[dtype]))


def unpack(packed: Array, bits: int) -> Array:
    """Spread bytes that hold elements of so many bits into one byte for each element."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)
    mask = (1 << bits) - 1
    return ((packed[:, None] >> shifts) & mask).reshape(-1)


def decode_prefixed_strings(length_bytes: int, data: bytes) -> Array:
    """Decode strings that each follow their length, which is little-endian and takes so many bytes."""
    strings, end = [], 0
    while end < len(data):
        start = end + length_bytes
        end = start + int.from_bytes(data[end:start], "little")
        strings.append(data[start:end])
    return np.array(strings, object)


def _bytes_for(elements: int, bits: int) -> int:
    return (elements * bits + 7) // 8


# Tensors, and their reader.


class Tensor(NamedTuple):
    """A tensor as its file describes it."""

    key: str
    dtype: str
    shape: Shape
    # The values of the whole tensor, or of each of its parts. An empty or unreadable tensor needs none.
    values: Values | dict[Box, Values] | None = None
    # The name that the variable should get, if that is not its key.
    name: str | None = None
    is_quantised: bool = False
    why_unreadable: str | None = None


def variant(key: str, shape: Shape, why: str, name: str | None = None) -> Tensor:
    """Return a tensor that is listed but cannot be read. `why` is a clause: "it is a sparse tensor"."""
    return Tensor(key, VARIANT, shape, name=name, why_unreadable=why)


def in_memory(key: str, array: Array, name: str | None = None) -> Tensor:
    """Return a tensor whose values are at hand, as numbers or as an object array of bytes."""
    return Tensor(key, dtype_name(array.dtype), array.shape, InMemory(array), name)


def is_numeric(dtype: str) -> bool:
    """Tell whether a dtype's name from a file is one of weightsvc's types of numbers or bool."""
    return dtype in ITEMSIZES and dtype not in (STRING, VARIANT)


class TensorReader(PartReader):
    """Reads a list of tensors. The `hidden` ones are bookkeeping, and their keys must be valid names.

    `storage` is all that holds the values, and its size limits how many bytes the tensors may add up to.
    It is None if the format has itself checked that, each tensor's size, and that the keys are distinct.
    """

    def __init__(
        self,
        label: str,
        origin: str,
        tensors: Iterable[Tensor],
        storage: Iterable[File | Stretch] | None,
        metadata: Mapping[str, Any] | None = None,
        hidden: Iterable[Tensor] = (),
    ) -> None:
        listed = list(tensors) if storage is None else _checked(label, tensors)
        keys = [tensor.key for tensor in listed]
        names = settle_names(keys, [tensor.name or tensor.key for tensor in listed])
        self._values: dict[Entry, Sequence[Values | None]] = {}
        for name, tensor in zip(names, listed, strict=True):
            self._add(name, tensor, is_hidden=False)
        for tensor in _checked(label, hidden):
            self._add(tensor.key, tensor, is_hidden=True)
        super().__init__(label, list(self._values), metadata, origin)

        if storage is not None:
            expanded = sum(math.prod(entry.shape) * entry.itemsize for entry in self.entries)
            expanded += sum(t.values.string_bytes for t in listed if isinstance(t.values, Encoded))
            _check_expansion(label, storage, expanded)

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
        key, dtype, shape, values, _, is_quantised, why_unreadable = tensor
        values_of_boxes: Sequence[Values | None]
        if isinstance(values, dict):
            boxes, values_of_boxes = tuple(values), list(values.values())
        else:
            boxes, values_of_boxes = (whole(shape),), [values]
        aliases = (QUANTISED,) if is_quantised else ()
        entry = Entry(name, key, dtype, shape, boxes, aliases, is_hidden, why_unreadable)
        self._values[entry] = values_of_boxes


def _checked(label: str, tensors: Iterable[Tensor]) -> list[Tensor]:
    """Return the tensors as a list. Raise at the first one that repeats a key or is beyond a limit."""
    by_key: dict[str, Tensor] = {}
    for tensor in tensors:
        if min(tensor.shape, default=0) < 0:
            raise CorruptionError(f"{tensor.key!r:.200} in {label} has a negative size. Copy the file again.")
        check_size(tensor.key, tensor.dtype, tensor.shape, label)
        if tensor.key in by_key:
            raise CorruptionError(f"Two tensors in {label} have the key {tensor.key!r:.200}.")
        by_key[tensor.key] = tensor
        if len(by_key) > MAX_VARIABLES:
            raise LimitError(f"{label} holds more than the limit of {MAX_VARIABLES} variables.")
    return list(by_key.values())


def _check_expansion(label: str, storage: Iterable[File | Stretch], expanded: int) -> None:
    """Raise if the tensors are far larger than their files, as shared or repeated values can make them."""
    # Only now is `storage` looked at, since listing the files may be slow.
    if expanded <= FREE_EXPANSION_BYTES:
        return
    stored = sum(file.size for file in set(storage))
    if expanded > MAX_EXPANSION * stored:
        raise LimitError(
            f"The tensors in {label} expand from {stored} to {expanded} bytes; the limit is {MAX_EXPANSION} "
            "times."
        )


# Names. Users' code and stored versions depend on them, so these rules must not change.


def settle_names(keys: Sequence[str], wanted: Sequence[str]) -> list[str]:
    """Return a valid and distinct name for each variable: the wanted one if it is free, or else the key.

    A name is not free if another variable wants it too, or has it as its key, since a key must always find
    its own variable.
    """
    names = [escape(name) for name in wanted]
    claims = Counter(names)
    claims.update(key for key, name in zip(keys, names, strict=True) if key != name)
    settled: dict[str, None] = {}
    for key, name in zip(keys, names, strict=True):
        if claims[name] > 1:
            name = escape(key)
            # The escaped key may be another variable's name too.
            while name in settled or (name != key and name in claims):
                name = _with_digest(name, of=name + key)
        settled[name] = None
    return list(settled)


def escape(name: str) -> str:
    """Return a valid name as it is, and mend any other with characters that need no quoting in a URL."""
    if name.partition("/")[0] == RESERVED_SCOPE:
        name = "_" + name
    if name_fault(name) is None:
        return name
    name = FORBIDDEN_CHARACTER.sub(lambda match: f"_x{ord(match[0]):02X}_", name)
    name = "/".join(
        "_" + segment if segment in FORBIDDEN_SEGMENTS else segment for segment in name.split("/")
    )
    if len(name.encode()) > MAX_NAME_BYTES:
        return _with_digest(name, of=name)
    return name


def hidden_name(scope: str, path: str, leaf: str = "") -> str:
    """Return a valid name within one of the reserved scopes, for a path and a leaf that a file gave."""
    name = join(scope, escape(join(path, leaf)))
    if len(name.encode()) > MAX_NAME_BYTES:
        return _with_digest(name, of=name)
    return name


def _with_digest(name: str, of: str) -> str:
    """Append a digest of a text to the name, which is cut to make room if need be."""
    suffix = "~" + hashlib.sha256(of.encode()).hexdigest()[:_DIGEST_DIGITS]
    return name.encode()[: MAX_NAME_BYTES - len(suffix)].decode(errors="ignore") + suffix
