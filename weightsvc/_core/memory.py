"""A Checkpoint over values that are already at hand, which is how anything gets saved."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from weightsvc._core.arrays import allocate
from weightsvc._core.boxes import whole
from weightsvc._core.checkpoint import Checkpoint, Variable, entry_of, read_selections
from weightsvc._core.dtypes import STRING, Array, dtype_name
from weightsvc._core.entry import Entry, check_size
from weightsvc._core.errors import FormatError
from weightsvc._core.names import check_name, check_unreserved
from weightsvc._core.reader import Reader, Request
from weightsvc._core.selection import gather, shape_of


def checkpoint_from_values(
    values: Mapping[str, Any], *, hidden: Mapping[str, Any] | None = None, label: str = "the values given"
) -> Checkpoint:
    """Wrap array-likes and other checkpoints' variables, without copying or reading them."""
    sources: dict[Entry, Array | Variable] = {}
    for is_hidden, group in ((False, values), (True, hidden or {})):
        for name, value in group.items():
            check_name(name)
            if not is_hidden:
                check_unreserved(name)
            if isinstance(value, Variable):
                entry = dataclasses.replace(
                    entry_of(value), name=name, key=name, aliases=(), hidden=is_hidden
                )
            else:
                value = as_array(name, value)
                dtype = dtype_name(value.dtype)
                check_size(name, dtype, value.shape)
                entry = Entry(name, name, dtype, value.shape, (whole(value.shape),), hidden=is_hidden)
            sources[entry] = value
    return Checkpoint(_MemoryReader(label, sources))


def as_array(name: str, value: Any) -> Array:
    """Return `value` as a numeric array, or as an object array of bytes. Text becomes UTF-8."""
    try:
        if np.ma.is_masked(value):
            raise FormatError("masked values would be lost; fill them first")
        array = np.asarray(value)
        if dtype_name(array.dtype) != STRING:
            return array
        # Converted anew, since NumPy's fixed-width strings drop trailing zero bytes and swallow numbers.
        encode: Callable[..., Array] = np.frompyfunc(_as_bytes, 1, 1)
        return encode(np.asarray(value, object), out=np.empty(array.shape, object))
    except (FormatError, TypeError, ValueError) as error:
        raise FormatError(f"Cannot save {name!r}: {str(error).rstrip('.')}.") from None


def _as_bytes(item: object) -> bytes:
    if isinstance(item, str):
        return item.encode()
    if isinstance(item, bytes):
        return bytes(item)
    raise FormatError(f"expected an array of numbers or of strings, but found a {type(item).__name__}")


class _MemoryReader(Reader):
    def __init__(self, label: str, sources: Mapping[Entry, Array | Variable]) -> None:
        super().__init__(label, list(sources))
        self._sources = sources

    def read(self, requests: Sequence[Request]) -> list[Array]:
        wanted = [(self._sources[entry], selection) for entry, selection in requests]
        from_variables = iter(read_selections([(v, where) for v, where in wanted if isinstance(v, Variable)]))
        results = []
        for source, selection in wanted:
            if isinstance(source, Variable):
                results.append(next(from_variables))
            else:
                results.append(allocate(shape_of(selection), dtype_name(source.dtype)))
                results[-1][...] = gather(source, selection)
        return results
