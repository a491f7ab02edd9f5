"""A Checkpoint over values that are already at hand, which is how anything gets saved."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from weightsvc._base.errors import FormatError
from weightsvc._base.names import check_name, check_unreserved, relative_to
from weightsvc._checkpoint.boxes import whole
from weightsvc._checkpoint.checkpoint import (
    Checkpoint,
    Variable,
    boxes_of,
    checkpoint_of,
    dtype_of,
    full_name_of,
    hidden_variables,
    label_of,
    marks_of,
    origin_of,
    read_selections,
    reader_of,
    sources_of,
    standalone_entry,
    why_unreadable,
    with_sources,
)
from weightsvc._checkpoint.dtypes import STRING, Array, allocate, dtype_name
from weightsvc._checkpoint.reader import Entry, Reader, Request, check_size
from weightsvc._checkpoint.remote import RemoteArray
from weightsvc._checkpoint.selection import Selection, gather, shape_of

# It stands in for an array that would have to be copied, as from a GPU, and copies only what is selected.
Fetch = Callable[[Selection], Array]
# An entry's values are another checkpoint's variable, or an array for each of its parts.
Values = Variable | Sequence[Array | RemoteArray | Fetch]


def checkpoint_from_values(
    values: Mapping[str, Any], *, hidden: Mapping[str, Any] | None = None
) -> Checkpoint:
    """Wrap array-likes and other checkpoints' variables, without copying or reading them."""
    return checkpoint_from_entries(
        "the values given", entries_for(values) | entries_for(hidden or {}, hidden=True)
    )


def checkpoint_from_entries(
    label: str, values_by_entry: Mapping[Entry, Values], origin: str | None = None
) -> Checkpoint:
    """Return a Checkpoint of these entries. Its parents are those of the checkpoints that it draws on."""
    parents: list[str] = []
    for values in values_by_entry.values():
        if isinstance(values, Variable):
            parents += sources_of(checkpoint_of(values))
    return with_sources(Checkpoint(_MemoryReader(label, values_by_entry, origin)), parents)


def with_hidden(checkpoint: Checkpoint, scope: str, values: Mapping[str, Any]) -> Checkpoint:
    """Return the checkpoint with these hidden variables in place of any that it has under `scope`."""
    kept = list(checkpoint.values())
    kept += [hidden for hidden in hidden_variables(checkpoint) if not relative_to(hidden.name, scope)]
    values_by_entry: dict[Entry, Values] = {standalone_entry(variable): variable for variable in kept}
    return with_entries(checkpoint, values_by_entry | entries_for(values, hidden=True), origin_of(checkpoint))


def with_entries(
    checkpoint: Checkpoint, values_by_entry: Mapping[Entry, Values], origin: str | None
) -> Checkpoint:
    """Return a Checkpoint of these entries, which has the label, the metadata and the parents of another."""
    reader = _MemoryReader(label_of(checkpoint), values_by_entry, origin)
    reader.metadata = checkpoint.metadata
    return with_sources(Checkpoint(reader), sources_of(checkpoint))


def original_of(variable: Variable) -> Variable:
    """Return the variable of a file or a version that this one only renames, or else this one itself."""
    reader = reader_of(checkpoint_of(variable))
    if isinstance(reader, _MemoryReader):
        entry = reader.lookup.find(full_name_of(variable))
        if entry and isinstance(source := reader.values[entry], Variable):
            return original_of(source)
    return variable


def entries_for(values: Mapping[str, Any], *, hidden: bool = False) -> dict[Entry, Values]:
    """Check the names and the values, and return an entry for each."""
    values_by_entry: dict[Entry, Values] = {}
    for name, value in values.items():
        check_name(name)
        if not hidden:
            check_unreserved(name)
        if isinstance(value, Variable):
            parts, marks, why = boxes_of(value), marks_of(value), why_unreadable(value)
            entry = Entry(name, name, dtype_of(value), value.shape, parts, marks, hidden, why)
            values_by_entry[entry] = value
        elif isinstance(value, RemoteArray):
            entry = Entry(name, name, value.dtype, value.shape, (whole(value.shape),), hidden=hidden)
            values_by_entry[entry] = [value]
        else:
            array = as_array(name, value)
            dtype = dtype_name(array.dtype)
            check_size(name, dtype, array.shape)
            entry = Entry(name, name, dtype, array.shape, (whole(array.shape),), hidden=hidden)
            values_by_entry[entry] = [array]
    return values_by_entry


def pinned(values: Values) -> Values:
    """Return values that later training does not change. Only those in another process would."""
    if isinstance(values, Variable):
        return values
    return [part.pinned() if isinstance(part, RemoteArray) else part for part in values]


def as_array(name: str, value: Any) -> Array:
    """Return `value` as a numeric array, or as an object array of bytes. Text becomes UTF-8."""
    try:
        if np.ma.is_masked(value):
            raise FormatError("masked values would be lost; fill them first")
        array = np.asarray(value)
        if dtype_name(array.dtype) != STRING:
            return array
        # The value is converted anew, since NumPy's fixed-width strings drop trailing zero bytes, and turn
        # numbers into text.
        encode: Callable[..., Array] = np.frompyfunc(_as_bytes, 1, 1)
        return encode(np.asarray(value, object), out=np.empty(array.shape, object))
    except (FormatError, TypeError, ValueError) as error:
        raise FormatError(f"Cannot save {name!r}: {str(error).rstrip('.')}.") from None


def as_numbers(values: Sequence[Any]) -> Array | None:
    """Return nested lists as an array, or None unless they hold only numbers and have a regular shape."""
    try:
        array = np.asarray(values)
    except (TypeError, ValueError):
        return None
    return array if array.dtype.kind in "biufc" else None


def _as_bytes(item: object) -> bytes:
    if isinstance(item, str):
        return item.encode()
    if isinstance(item, bytes):
        return bytes(item)
    raise FormatError(f"expected an array of numbers or of strings, but found a {type(item).__name__}")


class _MemoryReader(Reader):
    def __init__(self, label: str, values_by_entry: Mapping[Entry, Values], origin: str | None) -> None:
        super().__init__(label, list(values_by_entry), origin=origin)
        self.values = values_by_entry

    def read(self, requests: Sequence[Request]) -> list[Array]:
        wanted = [(entry, self.values[entry], selection) for entry, selection in requests]
        of_variables = [
            (source, selection) for _, source, selection in wanted if isinstance(source, Variable)
        ]
        from_variables = iter(read_selections(of_variables))
        results = []
        for entry, source, selection in wanted:
            if isinstance(source, Variable):
                results.append(next(from_variables))
                continue
            results.append(allocate(shape_of(selection), entry.dtype))
            for part, found in entry.overlaps(selection):
                results[-1][found.within_result] = _read_part(source[part], found.within_box)
        return results


def _read_part(part: Array | RemoteArray | Fetch, selection: Selection) -> Array:
    if isinstance(part, RemoteArray):
        return part.read(selection)
    if callable(part):
        return part(selection)
    return gather(part, selection)
