"""An array as the bytes of an answer: .npy, raw or JSON."""

import base64
import functools
import json
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from weightsvc import FormatError, LimitError
from weightsvc._base.limits import MIB
from weightsvc._checkpoint.checkpoint import dtype_of, itemsize_of
from weightsvc._checkpoint.dtypes import STRING, Array, byte_view
from weightsvc._formats import npz
from weightsvc_api._requested_slice import RequestedSlice
from weightsvc_api._streaming import Buffers

BINARY_TYPE = "application/octet-stream"
BATCH_BYTES = 2 * MIB
MAX_JSON_VALUES = 1_000_000

npy_header = functools.lru_cache(1024)(npz.header)


class Representation(NamedTuple):
    media_type: str
    size: int
    # Yields the bytes from a first to an end.
    read: Callable[[int, int], Iterator[Buffers]]


def as_binary(requested: RequestedSlice, *, with_header: bool) -> Representation:
    variable = requested.variable
    if dtype_of(variable) == STRING:
        raise FormatError(f"{variable.name!r} holds strings, which have no fixed size. Ask for ?format=json.")
    header = npy_header(variable.dtype, requested.shape) if with_header else b""
    itemsize = itemsize_of(variable)

    def read(first: int, end: int) -> Iterator[Buffers]:
        lead: Buffers = [header[first:end]] if first < len(header) else []
        first, end = max(first - len(header), 0), max(end - len(header), 0)
        for position, values in requested.batches(
            BATCH_BYTES // itemsize, first // itemsize, -(-end // itemsize)
        ):
            start = position * itemsize
            yield [*lead, byte_view(values)[max(first - start, 0) : end - start]]
            lead = []
        if lead:
            yield lead

    return Representation(BINARY_TYPE, len(header) + requested.size * itemsize, read)


def as_json(requested: RequestedSlice) -> Representation:
    variable = requested.variable
    # An empty axis still leaves a list for every position before it.
    if (count := math.prod(size or 1 for size in requested.shape)) > MAX_JSON_VALUES:
        raise LimitError(
            f"That is {count} values of {variable.name!r}; the limit for JSON is {MAX_JSON_VALUES}. "
            "Ask for a slice, or for ?format=npy."
        )
    document = {"name": variable.name, "dtype": dtype_of(variable), "shape": requested.shape}
    document |= (
        _strings(requested.read())
        if dtype_of(variable) == STRING
        else {"values": json_numbers(requested.read())}
    )
    data = json.dumps(document, separators=(",", ":"), allow_nan=False).encode() + b"\n"
    return Representation("application/json", len(data), lambda first, end: iter([[data[first:end]]]))


def json_numbers(array: Array) -> Any:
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


def _strings(array: Array) -> dict[str, Any]:
    try:
        encoding, texts = "utf-8", [item.decode() for item in array.flat]
    except UnicodeDecodeError:
        encoding, texts = "base64", [base64.b64encode(item).decode() for item in array.flat]
    return {"encoding": encoding, "values": np.array(texts, object).reshape(array.shape).tolist()}
