"""From a request for values to the bytes of its answer.

`RequestedSlice` is the part of a variable that `?slice=` and `?rows=` ask for. `as_binary` and `as_json`
encode it in the `?format=` that was asked for.
"""

import base64
import functools
import json
import math
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from weightsvc import FormatError, LimitError, Variable
from weightsvc._checkpoint.checkpoint import dtype_of, itemsize_of
from weightsvc._checkpoint.dtypes import STRING, Array, byte_view
from weightsvc._checkpoint.selection import Positions, resolve_index, size_of, split
from weightsvc._formats import npz
from weightsvc._registry.protocol import BINARY_TYPE, JSON_TYPE, Buffers
from weightsvc_api._responses import BATCH_BYTES, Representation

MAX_ROWS = 10_000
_MAX_JSON_VALUES = 1_000_000

_NUMBER = r"\s*-?[0-9]{1,30}\s*"
_INTEGER = re.compile(_NUMBER)
_SLICE = re.compile(rf"({_NUMBER})?:({_NUMBER})?(?::({_NUMBER})?)?")

# Rows come as the text of `?rows=`, or as the list in a request's body.
GivenRows = str | list[int]

npy_header = functools.lru_cache(1024)(npz.header)


class RequestedSlice:
    """Part of a variable, in the order that was asked for."""

    def __init__(self, variable: Variable, slice_text: str | None, rows: GivenRows | None) -> None:
        index = _parse_index(slice_text, rows, len(variable.shape))
        # A selection's positions rise. `reordering` is the index that puts them in the requested order.
        selection, reordering = resolve_index(index, variable.shape, variable.name)
        # For each axis, the positions in the answer's order, in which they may fall or repeat.
        axes: list[Positions] = []
        shape = []
        for positions, order in zip(selection, reordering, strict=False):
            if isinstance(order, int):
                # An integer index drops its axis.
                axes.append(positions)
            else:
                axes.append(positions[order])
                shape.append(len(axes[-1]))
        self._axes = tuple(axes)
        self.variable = variable
        self.shape = tuple(shape)
        self.size = math.prod(shape)

    def read(self) -> Array:
        return self._read(self._axes).reshape(self.shape)

    def batches(self, max_elements: int, first: int, end: int) -> Iterator[tuple[int, Array]]:
        """Yield flat arrays that cover the elements from `first` to `end`, each after its own position."""
        position = 0
        for cut in split(self._axes, max_elements):
            if position >= end:
                return
            if position + size_of(cut) > first:
                yield position, self._read(cut).reshape(-1)
            position += size_of(cut)

    def _read(self, axes: tuple[Positions, ...]) -> Array:
        return self.variable[tuple(map(_as_index, axes))]


def _parse_index(slice_text: str | None, rows: GivenRows | None, rank: int) -> tuple[Any, ...]:
    """Return an index with an item for every axis."""
    items = [_parse_item(text.strip()) for text in slice_text.split(",")] if slice_text else []
    if items.count(...) > 1:
        raise FormatError("`slice` can hold only one '...'.")
    if ... not in items:
        items.append(...)
    ellipsis = items.index(...)
    items[ellipsis : ellipsis + 1] = [slice(None)] * (rank - len(items) + 1)
    if rows is not None:
        if items and items[0] != slice(None):
            raise FormatError(
                "`rows` selects along the first axis, so `slice` must start with ':', as in :,:16."
            )
        items[:1] = [_parse_rows(rows)]
    return tuple(items)


def _parse_item(text: str) -> Any:
    if text == "...":
        return ...
    if _INTEGER.fullmatch(text):
        return int(text)
    if match := _SLICE.fullmatch(text):
        return slice(*(None if bound is None else int(bound) for bound in match.groups()))
    raise FormatError(
        f"{text!r:.80} in `slice` is not an integer, START:STOP[:STEP] or '...'. Try 0:100,:16."
    )


def _parse_rows(given: GivenRows) -> list[int]:
    rows = given.split(",") if given and isinstance(given, str) else given
    if len(rows) > MAX_ROWS:
        raise LimitError(f"`rows` lists {len(rows)} rows; the limit is {MAX_ROWS}. Ask in several requests.")
    for row in rows:
        if isinstance(row, str) and not _INTEGER.fullmatch(row):
            raise FormatError(f"{row!r:.80} in `rows` is not an integer. Try 3,99,7.")
    return list(map(int, rows))


def _as_index(positions: Positions) -> Any:
    """Return the slice or the array that picks these positions of an axis."""
    if isinstance(positions, np.ndarray):
        return positions
    if not positions:
        return slice(0)
    stop = positions[-1] + (1 if positions.step > 0 else -1)
    return slice(positions[0], None if stop < 0 else stop, positions.step)


def as_binary(requested: RequestedSlice, *, with_npy_header: bool) -> Representation:
    variable = requested.variable
    if dtype_of(variable) == STRING:
        raise FormatError(f"{variable.name!r} holds strings, which have no fixed size. Ask for ?format=json.")
    header = npy_header(variable.dtype, requested.shape) if with_npy_header else b""
    itemsize = itemsize_of(variable)

    def read(first: int, end: int) -> Iterator[Buffers]:
        # The header goes out with the first values, so that damage to those can still be reported.
        unsent: Buffers = [header[first:end]] if first < len(header) else []
        first, end = max(first - len(header), 0), max(end - len(header), 0)
        first_element, end_element = first // itemsize, -(-end // itemsize)
        for position, values in requested.batches(BATCH_BYTES // itemsize, first_element, end_element):
            start = position * itemsize
            yield [*unsent, byte_view(values)[max(first - start, 0) : end - start]]
            unsent = []
        if unsent:
            yield unsent

    return Representation(BINARY_TYPE, len(header) + requested.size * itemsize, read)


def as_json(requested: RequestedSlice) -> Representation:
    variable = requested.variable
    # An empty axis still leaves a list for every position before it.
    count = math.prod(size or 1 for size in requested.shape)
    if count > _MAX_JSON_VALUES:
        raise LimitError(
            f"That is {count} values of {variable.name!r}; the limit for JSON is {_MAX_JSON_VALUES}. "
            "Ask for a slice, or for ?format=npy."
        )
    document: dict[str, Any] = {"name": variable.name, "dtype": dtype_of(variable), "shape": requested.shape}
    if dtype_of(variable) == STRING:
        document["encoding"], document["values"] = _json_strings(requested.read())
    else:
        document["values"] = _json_numbers(requested.read())
    data = json.dumps(document, separators=(",", ":"), allow_nan=False).encode() + b"\n"
    return Representation(JSON_TYPE, len(data), lambda first, end: iter([[data[first:end]]]))


def _json_numbers(array: Array) -> Any:
    """Return nested lists. JSON has no complex or non-finite numbers, so these become pairs and strings."""
    if array.dtype.kind == "c":
        array = np.stack([array.real, array.imag], axis=-1)
    if "float" not in array.dtype.name:
        return array.tolist()
    with np.errstate(invalid="ignore"):
        exact = array.astype(np.float64)
    values = exact.astype(object)
    for text, where in (("NaN", np.isnan), ("Infinity", np.isposinf), ("-Infinity", np.isneginf)):
        values[where(exact)] = text
    return values.tolist()


def _json_strings(array: Array) -> tuple[str, Any]:
    """Return the name of an encoding that can hold all the strings, and nested lists of them."""
    try:
        encoding, texts = "utf-8", [item.decode() for item in array.flat]
    except UnicodeDecodeError:
        encoding, texts = "base64", [base64.b64encode(item).decode() for item in array.flat]
    return encoding, np.array(texts, object).reshape(array.shape).tolist()
