"""safetensors, as one file or as several shards.

A file is the length of its header, the header as JSON, and then the tensors without gaps. The library's own
reader is not used, since it has no bfloat16 for NumPy and maps the whole file. Its writer cannot stream.

The format has no place for a variable's parts, for a name that differs from the key, for the mark of
quantised values, or for metadata other than text. Files that weightsvc writes keep those as JSON in one more
entry of the metadata, the extension.
"""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from weightsvc._base.errors import CorruptionError, LimitError
from weightsvc._base.limits import MAX_PARTS, MAX_VARIABLES
from weightsvc._checkpoint.boxes import Box, Shape, tiling_fault, whole
from weightsvc._checkpoint.checkpoint import (
    Checkpoint,
    Variable,
    boxes_of,
    digests_of,
    dtype_of,
    itemsize_of,
    marks_of,
    read_selections,
)
from weightsvc._checkpoint.dtypes import VARIANT, Array
from weightsvc._checkpoint.memory import original_of
from weightsvc._checkpoint.partial import Losses
from weightsvc._checkpoint.reader import Entry, Reader, Request, check_size
from weightsvc._checkpoint.selection import Selection, shifted
from weightsvc._checkpoint.streaming import Progress
from weightsvc._formats import rank_shards
from weightsvc._formats.format import Format
from weightsvc._formats.headers import parse_object, read_header
from weightsvc._formats.pytorch.state_dicts import variables_by_torch_key
from weightsvc._formats.shards import check_shard, in_two_shards, shards_by_name, shards_of_format
from weightsvc._formats.tensors import (
    PACKED_BITS,
    Packed,
    Plain,
    Tensor,
    TensorReader,
    Values,
    stored_bytes,
    variant,
)
from weightsvc._formats.virtual_files import VirtualFile, write_files
from weightsvc._io.files import File
from weightsvc._io.local import Output

ORIGIN = "safetensors"
# The header's length, whose highest bytes are zero, and then the start of its JSON.
_START = re.compile(rb'(?s).{6}\0\0\s*\{\s*(["}]|\Z)')
_HEAD_BYTES = 512
_LENGTH_BYTES = 8
# The largest header that the library's own reader accepts.
_MAX_WRITTEN_HEADER_BYTES = 100_000_000

_METADATA_KEY = "__metadata__"
# The key of the extension within the metadata.
_EXTENSION_KEY = "weightsvc"
# The key under which torch.distributed.checkpoint records the offsets of a rank's shards.
_SHARDING_KEY = "DCP_SHARDING_INFO"
# transformers 4 refuses a file whose metadata lacks this key. With "pt" it takes the tensors as they are.
_FORMAT_KEY, _DEFAULT_FORMAT = "format", "pt"

_DTYPE_CODES = {
    "bool": "BOOL", "bfloat16": "BF16", "float16": "F16", "float32": "F32", "float64": "F64",
    "complex64": "C64", "float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2", "float8_e8m0fnu": "F8_E8M0",
    "float8_e4m3fnuz": "F8_E4M3FNUZ", "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "int8": "I8", "int16": "I16", "int32": "I32", "int64": "I64",
    "uint8": "U8", "uint16": "U16", "uint32": "U32", "uint64": "U64", "float4_e2m1fn": "F4",
}  # fmt: skip
_DTYPES = {code: name for name, code in _DTYPE_CODES.items()}


class _Safetensors(Format):
    joins_numbered_shards = True

    def recognises(self, file: File) -> bool:
        return _START.match(file.peek(0, _HEAD_BYTES)) is not None or rank_shards.follows_plain_values(file)

    def main_file(self, file: File) -> File:
        return rank_shards.first_file(file) or shards_by_name(file)[0]

    def open(self, file: File) -> Reader:
        if files := rank_shards.all_files(file):
            tensors = rank_shards.joined_tensors({each: _shards_in(each) for each in files})
            return TensorReader(str(file.folder), ORIGIN, tensors, storage=None)
        return self.open_shards(str(file), {shard: [] for shard in shards_of_format(self, file)})

    def open_shards(self, label: str, shards: Mapping[File, Sequence[str]]) -> Reader:
        tensors: list[Tensor] = []
        metadata: dict[str, Any] = {}
        shard_of_key: dict[str, File] = {}
        is_from_dcp = False
        for shard, promised in shards.items():
            held, shard_metadata, offsets, _ = read_tensors(shard)
            rank_shards.check_at_origin(shard, offsets)
            is_from_dcp = is_from_dcp or bool(offsets)
            check_shard(label, shard, promised, held)
            if repeated := shard_of_key.keys() & held.keys():
                key = min(repeated)
                raise in_two_shards(key, shard_of_key[key], shard)
            shard_of_key |= dict.fromkeys(held, shard)
            tensors += held.values()
            metadata |= shard_metadata
        if is_from_dcp:
            rank_shards.check_total_size(next(iter(shards)), tensors)
        return TensorReader(label, ORIGIN, tensors, storage=None, metadata=metadata)

    def cannot_hold(self, checkpoint: Checkpoint) -> Losses:
        losses = {}
        for key, variable in variables_by_torch_key(checkpoint, ORIGIN).items():
            if key == _METADATA_KEY:
                losses[variable] = "that key is reserved in safetensors"
            elif dtype_of(variable) not in _DTYPE_CODES:
                losses[variable] = f"safetensors has no dtype {dtype_of(variable)}"
            elif dtype_of(variable) in PACKED_BITS and (not variable.shape or variable.shape[-1] % 2):
                losses[variable] = "its rows do not fill whole bytes"
        return losses

    def write(self, checkpoint: Checkpoint, output: Output, on_progress: Progress | None) -> None:
        write_files({output: as_one_file(checkpoint)}, on_progress)


FORMAT = _Safetensors()


# Reading.


class _Part(NamedTuple):
    """A box within a tensor that is stored whole."""

    whole: Values
    whole_shape: Shape
    offset: Shape

    def read(self, name: str, shape: Shape, selection: Selection, out: Array) -> None:
        self.whole.read(name, self.whole_shape, shifted(selection, self.offset), out)


class Header(NamedTuple):
    """What one file holds. All but the metadata is by the tensors' keys."""

    tensors: dict[str, Tensor]
    metadata: dict[str, Any]
    # If torch.distributed.checkpoint wrote the file, where each tensor lies within the one that was sharded.
    offsets: dict[str, Shape]
    # The first byte of each tensor, and the byte after its last.
    spans: dict[str, tuple[int, int]]


def read_tensors(file: File) -> Header:
    """Parse the header of one file, whatever other files belong with it."""
    rank_shards.refuse_plain_values(file)
    label = str(file)
    what = f"The header of {label}"
    data_start = _LENGTH_BYTES + int.from_bytes(file.peek(0, _LENGTH_BYTES), "little")
    if data_start > file.size:
        raise CorruptionError(
            f"{what} claims {data_start} bytes, but the file has {file.size}. "
            "It is cut short: fetch it again."
        )
    text = read_header(file, _LENGTH_BYTES, data_start - _LENGTH_BYTES, what)
    if text.count(b'"data_offsets"') > MAX_VARIABLES:
        raise LimitError(f"{file} holds more than the limit of {MAX_VARIABLES} variables.")
    header = parse_object(text, what)

    tensors, spans = {}, {}
    key = _METADATA_KEY
    try:
        metadata, extension = _split_metadata(header.pop(_METADATA_KEY, None) or {}, what)
        offsets = _offsets_in(metadata.pop(_SHARDING_KEY, "{}"), what)
        for key, fields in header.items():
            begin, end = _naturals(fields["data_offsets"])
            tensor = _tensor(key, fields, Plain(file, data_start + begin), end - begin, label)
            if extension and tensor.dtype != VARIANT:
                tensor = _as_extended(tensor, extension)
            tensors[key] = tensor
            spans[key] = data_start + begin, data_start + end
    # Any value in the JSON may have another type than the format says.
    except (AttributeError, KeyError, TypeError, ValueError):
        raise CorruptionError(f"{what} is malformed at {key!r:.200}. Copy the file again.") from None
    _check_layout(spans, file, data_start)
    # A file that weightsvc wrote holds whole tensors, so any offsets of shards that it inherited are ignored.
    return Header(tensors, metadata, {} if extension else offsets, spans)


def _shards_in(file: File) -> list[tuple[Tensor, Shape]]:
    """Return the tensors of one rank's file, each with its offset."""
    tensors, _, offsets, _ = read_tensors(file)
    return [(tensor, offsets.get(key, (0,) * len(tensor.shape))) for key, tensor in tensors.items()]


def _offsets_in(sharding: str, what: str) -> dict[str, Shape]:
    return {key: _naturals(fields["saved_offsets"]) for key, fields in parse_object(sharding, what).items()}


def _split_metadata(stored: Any, what: str) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the checkpoint's metadata, and the extension, which is empty if another tool wrote the file."""
    texts = {**stored}
    extension = parse_object(texts.pop(_EXTENSION_KEY, "{}"), what)
    if not extension:
        return texts, {}
    original = extension["metadata"]
    # The writer adds a default format, which was not in the checkpoint's metadata.
    if texts.get(_FORMAT_KEY) == _DEFAULT_FORMAT and not isinstance(original.get(_FORMAT_KEY), str):
        del texts[_FORMAT_KEY]
    # Texts are taken from where other tools see them, since those tools may have edited them.
    others = {
        key: value for key, value in original.items() if key == _EXTENSION_KEY or not isinstance(value, str)
    }
    return others | texts, extension


def _tensor(key: str, fields: Any, values: Plain, size: int, label: str) -> Tensor:
    """Return the tensor that an entry of the header describes. Raise unless it takes `size` bytes."""
    code, shape = _text(fields["dtype"]), _naturals(fields["shape"])
    name, dtype = key.replace(".", "/"), _DTYPES.get(code, VARIANT)
    check_size(key, dtype, shape, label)
    if dtype == VARIANT and size >= 0:
        return variant(key, shape, f"its dtype {code!r:.40} has no array form", name)
    if size != stored_bytes(dtype, shape):
        raise CorruptionError(f"{key!r} in {label}, {dtype} of shape {shape}, cannot take {size} bytes.")
    if dtype in PACKED_BITS:
        return Tensor(key, dtype, shape, Packed(*values, PACKED_BITS[dtype]), name)
    return Tensor(key, dtype, shape, values, name)


def _as_extended(tensor: Tensor, extension: dict[str, Any]) -> Tensor:
    """Give a tensor the name, the mark and the parts that the extension records for it."""
    key, _, shape, stored, *_ = tensor
    assert isinstance(stored, Plain | Packed)
    name = _text(extension["names"].get(key, key))
    tensor = tensor._replace(name=name, is_quantised=extension.get("quantised", {}).get(key) is True)
    boxes = [Box(_naturals(offset), _naturals(sizes)) for offset, sizes in extension["parts"].get(key, ())]
    # The parts no longer fit if another tool has reshaped the tensor and kept the metadata.
    if not boxes or len(boxes) > MAX_PARTS or tiling_fault(shape, boxes):
        return tensor
    return tensor._replace(values={box: _Part(stored, shape, box.offset) for box in boxes})


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError
    return value


def _naturals(values: Any) -> Shape:
    if not isinstance(values, list) or not all(type(value) is int and value >= 0 for value in values):
        raise TypeError
    return tuple(values)


def _check_layout(spans: Mapping[str, tuple[int, int]], file: File, data_start: int) -> None:
    """Raise unless the tensors fill the rest of the file, with no gap and no overlap."""
    position = data_start
    for key, (begin, end) in sorted(spans.items(), key=lambda item: item[1]):
        if end > file.size:
            raise CorruptionError(
                f"{file} has {file.size} bytes, but {key!r} reaches to byte {end}. "
                "It is cut short: fetch it again."
            )
        if begin != position:
            raise CorruptionError(f"{key!r} in {file} starts at byte {begin}, not {position}.")
        position = end
    if position != file.size:
        raise CorruptionError(
            f"{file} has {file.size - position} bytes after its last tensor. Fetch it again."
        )


# Writing. The header is known before any value is read, so the server can send a file as a stream.


def as_one_file(checkpoint: Checkpoint) -> VirtualFile:
    """Return the file that holds a checkpoint's variables and its metadata."""
    return file_of(keyed_variables(checkpoint), checkpoint.metadata)


def keyed_variables(checkpoint: Checkpoint) -> dict[str, Variable]:
    """Return the variables by their keys in a file. Each has the name by which the checkpoint lists it."""
    listed = {variable: variable for variable in checkpoint.values()}
    by_key = variables_by_torch_key(checkpoint, ORIGIN)
    return {key: listed.get(variable, variable) for key, variable in by_key.items()}


def file_of(by_key: Mapping[str, Variable], metadata: Mapping[str, Any]) -> VirtualFile:
    """Return the file that holds these variables under these keys."""
    unused_names = {variable: variable.name for variable in by_key.values()}
    # The widest dtypes come first, so that every tensor is aligned.
    variables = sorted(by_key.items(), key=lambda item: -itemsize_of(item[1]))
    header: dict[str, Any] = {}
    extension: dict[str, Any] = {"names": {}, "parts": {}, "metadata": metadata}
    begin = 0
    for key, variable in variables:
        dtype, parts = dtype_of(variable), boxes_of(variable)
        end = begin + stored_bytes(dtype, variable.shape)
        header[key] = {"dtype": _DTYPE_CODES[dtype], "shape": variable.shape, "data_offsets": [begin, end]}
        begin = end
        # Of a tied tensor's keys, only the first can have its name.
        name = unused_names.pop(variable, key.replace(".", "/"))
        if name != key:
            extension["names"][key] = name
        if len(parts) > 1:
            extension["parts"][key] = parts
        if marks_of(variable):
            extension.setdefault("quantised", {})[key] = True
    texts = {key: value for key, value in metadata.items() if isinstance(value, str)}
    header[_METADATA_KEY] = {_FORMAT_KEY: _DEFAULT_FORMAT, **texts, _EXTENSION_KEY: _compact_json(extension)}

    text = _compact_json(header).encode()
    text += b" " * (-len(text) % _LENGTH_BYTES)
    if len(text) > _MAX_WRITTEN_HEADER_BYTES:
        raise LimitError(
            f"The header would have {len(text)} bytes; safetensors allows {_MAX_WRITTEN_HEADER_BYTES}."
        )
    head = len(text).to_bytes(_LENGTH_BYTES, "little") + text
    return VirtualFile(head, [_as_stored(original_of(variable)) for _, variable in variables])


def _as_stored(variable: Variable) -> Variable:
    """Return the variable itself, or for elements of 4 bits a variable of the bytes that they fill."""
    if dtype_of(variable) not in PACKED_BITS:
        return variable
    return Checkpoint(_PairsReader(variable))[variable.name]


class _PairsReader(Reader):
    """Reads a variable with two neighbours of its last axis in each byte, the first in the lowest bits."""

    def __init__(self, variable: Variable) -> None:
        shape = (*variable.shape[:-1], variable.shape[-1] // 2)
        super().__init__(variable.name, [Entry(variable.name, variable.key, "uint8", shape, (whole(shape),))])
        self._variable = variable

    def read(self, requests: Sequence[Request]) -> list[Array]:
        wanted = []
        for _, (*rows, pairs) in requests:
            # A stream asks only for ranges without gaps.
            columns = range(2 * pairs[0], 2 * pairs[-1] + 2)
            wanted.append((self._variable, (*rows, columns)))
        elements = [array.view("uint8") & 0xF for array in read_selections(wanted)]
        return [array[..., 0::2] | array[..., 1::2] << 4 for array in elements]

    def digests_of(self, entry: Entry) -> Sequence[Sequence[bytes]] | None:
        return digests_of(self._variable)


def _compact_json(document: Any) -> str:
    return json.dumps(document, separators=(",", ":"))
