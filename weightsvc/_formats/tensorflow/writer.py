"""Writing a V2 checkpoint as an index and one data file. bundle.py and index.py describe the layout."""

from collections.abc import Sequence
from typing import Any, BinaryIO

import google_crc32c
import numpy as np

from weightsvc._base.names import RESERVED_SCOPE, TENSORFLOW_SCOPE, relative_to
from weightsvc._checkpoint.boxes import Box, Shape, whole
from weightsvc._checkpoint.checkpoint import Checkpoint, Variable, boxes_of, dtype_of, hidden_variables
from weightsvc._checkpoint.dtypes import STRING, VARIANT, Array, as_bytes
from weightsvc._checkpoint.selection import select_all, select_box
from weightsvc._checkpoint.streaming import Progress, Stream
from weightsvc._formats.format import is_from, variables_to_write
from weightsvc._formats.protobuf import varint
from weightsvc._formats.tensorflow import messages, paths
from weightsvc._formats.tensorflow.bundle import ORIGIN, checksum_of_variant
from weightsvc._formats.tensorflow.dtypes import NUMBERS_BY_DTYPE, SLICEABLE_DTYPES
from weightsvc._formats.tensorflow.index import BUNDLE_VERSION, slice_key
from weightsvc._formats.tensorflow.state import is_serialised
from weightsvc._formats.tensorflow.table import encode_table, mask
from weightsvc._io.files import split_suffix
from weightsvc._io.local import Output


def write_bundle(checkpoint: Checkpoint, output: Output, on_progress: Progress | None) -> None:
    """Write a checkpoint. The output is named as its prefix, or as its index."""
    prefix = split_suffix(output.name)[0] if paths.is_index(output.name) else output.name
    index_name = prefix + paths.INDEX_SUFFIX
    variables = variables_to_write(checkpoint, ORIGIN) | hidden_by_key(checkpoint)
    parts = {key: _parts_to_write(variable) for key, variable in variables.items()}
    wanted = [(variable, select_box(box)) for key, variable in variables.items() for box in parts[key]]
    stream = Stream(wanted, on_progress)

    header = messages.BundleHeader(num_shards=1, version={"producer": BUNDLE_VERSION})
    records = {b"": header.SerializeToString()}
    with output.files(paths.data_name(index_name, 0, 1), index_name) as [data, index]:
        for key, variable in variables.items():
            records |= _write_variable(data, key.encode(), variable, parts[key], stream)
        index.write(encode_table(records))


def hidden_by_key(checkpoint: Checkpoint) -> dict[str, Variable]:
    """Return the hidden variables that are TensorFlow's own, such as the object graph and tables."""
    if not is_from(checkpoint, ORIGIN):
        return {}
    hidden = {}
    for variable in hidden_variables(checkpoint):
        if key := relative_to(variable.key, TENSORFLOW_SCOPE):
            hidden[key] = variable
        elif not relative_to(variable.name, RESERVED_SCOPE):
            hidden[variable.key] = variable
    return hidden


def _parts_to_write(variable: Variable) -> Sequence[Box]:
    dtype, shape = dtype_of(variable), variable.shape
    # TensorFlow could not join the parts of other dtypes again.
    if dtype not in SLICEABLE_DTYPES or 0 in shape:
        return [whole(shape)]
    return [part for part in boxes_of(variable) if 0 not in part.shape]


def _write_variable(
    data: BinaryIO, key: bytes, variable: Variable, parts: Sequence[Box], stream: Stream
) -> dict[bytes, bytes]:
    """Write a variable's parts, which come next in the stream. Return its records for the index."""
    if is_serialised(variable):
        return {key: _write_variants(data, variable, stream)}
    if len(parts) == 1:
        return {key: _write_part(data, variable, parts[0], stream)}
    records, slices = {}, []
    for part in parts:
        extents = list(zip(part.offset, part.shape, strict=True))
        records[slice_key(key, extents)] = _write_part(data, variable, part, stream)
        slices.append({"extent": [{"start": start, "length": length} for start, length in extents]})
    records[key] = _record(variable, variable.shape, slices=slices)
    return records


def _write_part(data: BinaryIO, variable: Variable, part: Box, stream: Stream) -> bytes:
    """Write the part that comes next in the stream, and return its record."""
    offset, crc = data.tell(), 0
    is_strings = dtype_of(variable) == STRING
    if is_strings:
        crc = _write_lengths(data, variable)
    for _, array in stream.take():
        raw: Array = np.frombuffer(b"".join(array.flat), np.uint8) if is_strings else as_bytes(array)
        data.write(raw.data)
        crc = google_crc32c.extend(crc, raw)
    return _record(variable, part.shape, offset=offset, size=data.tell() - offset, crc32c=mask(crc))


def _write_variants(data: BinaryIO, variable: Variable, stream: Stream) -> bytes:
    """Write the serialised elements that come next in the stream as a variant tensor. Return its record."""
    offset, crc = data.tell(), 0
    for _, elements in stream.take():
        for element in elements.flat:
            checksum, crc = checksum_of_variant(element, crc)
            data.writelines([varint(len(element)), element, checksum])
    return _record(variable, variable.shape, offset=offset, size=data.tell() - offset, crc32c=mask(crc))


def _write_lengths(data: BinaryIO, variable: Variable) -> int:
    """Write the lengths of a variable's strings and their checksum, and return the part's checksum so far."""
    crc = 0
    for _, strings in Stream([(variable, select_all(variable.shape))]).take():
        lengths = list(map(len, strings.flat))
        data.write(b"".join(map(varint, lengths)))
        crc = google_crc32c.extend(crc, np.array(lengths, "<u4").tobytes())
    checksum = mask(crc).to_bytes(4, "little")
    data.write(checksum)
    return int(google_crc32c.extend(crc, checksum))


def _record(variable: Variable, shape: Shape, **fields: Any) -> bytes:
    dimensions = {"dim": [{"size": size} for size in shape]}
    dtype = VARIANT if is_serialised(variable) else dtype_of(variable)
    entry = messages.BundleEntry(dtype=NUMBERS_BY_DTYPE[dtype], shape=dimensions, **fields)
    return bytes(entry.SerializeToString())
