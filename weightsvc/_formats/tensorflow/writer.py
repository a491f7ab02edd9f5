"""Writing a V2 checkpoint: an index and one data file."""

from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

import google_crc32c
import numpy as np

from weightsvc._base.names import RESERVED_SCOPE, relative_to
from weightsvc._checkpoint.boxes import Box, Shape, whole
from weightsvc._checkpoint.checkpoint import (
    Checkpoint,
    Variable,
    boxes_of,
    dtype_of,
    hidden_variables,
)
from weightsvc._checkpoint.dtypes import STRING, Array
from weightsvc._checkpoint.selection import select_box
from weightsvc._checkpoint.streaming import Progress, Stream
from weightsvc._formats.exporting import cannot_hold, is_from, keyed
from weightsvc._formats.runs import as_bytes
from weightsvc._formats.tensorflow import messages, paths
from weightsvc._formats.tensorflow.bundle import ORIGIN
from weightsvc._formats.tensorflow.dtypes import DTYPES_BY_NUMBER, SLICEABLE_DTYPES
from weightsvc._formats.tensorflow.encoding import mask, slice_key, varint
from weightsvc._formats.tensorflow.index import BUNDLE_VERSION
from weightsvc._formats.tensorflow.table_writer import encode_table
from weightsvc._io.files import split_suffix
from weightsvc._io.local import Output

# The quantized types come later in that table, and must not win.
_NUMBERS = {name: number for number, name in reversed(DTYPES_BY_NUMBER.items())}


def write_bundle(checkpoint: Checkpoint, output: Output, on_progress: Progress | None) -> None:
    index_name = (
        split_suffix(output.name)[0] if paths.is_index(output.name) else output.name
    ) + paths.INDEX_SUFFIX
    variables = keyed(checkpoint, ORIGIN)
    if is_from(checkpoint, ORIGIN):
        variables |= {
            v.key: v for v in hidden_variables(checkpoint) if not relative_to(v.name, RESERVED_SCOPE)
        }
    plan = [(key.encode(), variable, _parts(variable)) for key, variable in variables.items()]
    stream = Stream(
        [(variable, select_box(box)) for _, variable, parts in plan for box in parts], on_progress
    )

    header = messages.BundleHeader(num_shards=1, version={"producer": BUNDLE_VERSION})
    records = {b"": header.SerializeToString()}
    with output.files(paths.data_name(index_name, 0, 1), index_name) as [data, index]:
        for key, variable, parts in plan:
            records.update(_write_variable(data, key, variable, parts, stream))
        index.write(encode_table(records))


def _parts(variable: Variable) -> Sequence[Box]:
    dtype, shape = dtype_of(variable), variable.shape
    if dtype not in _NUMBERS:
        raise cannot_hold("a TensorFlow checkpoint", variable, f"it has no dtype {dtype}")
    # TensorFlow could not join the parts of other dtypes again.
    keeps_parts = dtype in SLICEABLE_DTYPES and 0 not in shape
    return [part for part in boxes_of(variable) if 0 not in part.shape] if keeps_parts else [whole(shape)]


def _write_variable(
    data: BinaryIO, key: bytes, variable: Variable, parts: Sequence[Box], stream: Stream
) -> Iterator[tuple[bytes, bytes]]:
    def record(shape: Shape, **fields: Any) -> bytes:
        dims = {"dim": [{"size": size} for size in shape]}
        entry = messages.BundleEntry(dtype=_NUMBERS[dtype_of(variable)], shape=dims, **fields)
        return bytes(entry.SerializeToString())

    slices = []
    for part in parts:
        offset, crc = data.tell(), 0
        is_strings = dtype_of(variable) == STRING
        if is_strings:
            crc = _write_lengths(data, variable)
        for _, array in stream.take():
            raw: Array = np.frombuffer(b"".join(array.flat), np.uint8) if is_strings else as_bytes(array)
            data.write(raw.data)
            crc = google_crc32c.extend(crc, raw)
        extents = list(zip(*part, strict=True))
        slices.append({"extent": [{"start": start, "length": length} for start, length in extents]})
        stored = record(part.shape, offset=offset, size=data.tell() - offset, crc32c=mask(crc))
        yield slice_key(key, extents) if len(parts) > 1 else key, stored
    if len(parts) > 1:
        yield key, record(variable.shape, slices=slices)


def _write_lengths(data: BinaryIO, variable: Variable) -> int:
    """Write what precedes the strings (see values.py), and return the checksum so far."""
    crc = 0
    for _, strings in Stream([(variable, select_box(whole(variable.shape)))]).take():
        lengths = list(map(len, strings.flat))
        data.write(b"".join(map(varint, lengths)))
        crc = google_crc32c.extend(crc, np.array(lengths, "<u4").tobytes())
    of_lengths = mask(crc).to_bytes(4, "little")
    data.write(of_lengths)
    return int(google_crc32c.extend(crc, of_lengths))
