"""safetensors, as one file or as several shards."""

import json
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from weightsvc._base.errors import CorruptionError, LimitError, NotFoundError
from weightsvc._base.limits import MAX_PARTS, MAX_VARIABLES
from weightsvc._checkpoint.boxes import Box, Shape, tiling_fault, whole
from weightsvc._checkpoint.checkpoint import (
    Checkpoint,
    Variable,
    boxes_of,
    dtype_of,
    full_name_of,
    itemsize_of,
    nbytes_of,
    scope_of,
)
from weightsvc._checkpoint.dtypes import ITEMSIZES, VARIANT, Array, byte_view
from weightsvc._checkpoint.reader import Entry, PartReader, Reader, check_size
from weightsvc._checkpoint.selection import Selection, select_all, shifted
from weightsvc._checkpoint.streaming import Progress, Stream, Wanted
from weightsvc._formats import unreadable
from weightsvc._formats.exporting import cannot_hold, is_from, keyed
from weightsvc._formats.format import Format
from weightsvc._formats.json_text import parse_object, read_header
from weightsvc._formats.naming import settle_names
from weightsvc._formats.pytorch.reader import ORIGIN as PYTORCH
from weightsvc._formats.runs import read_plain
from weightsvc._formats.shard_index import SAFETENSORS_SHARD
from weightsvc._io.files import File
from weightsvc._io.local import Output

# The header of a safetensors file, as plain, validated data.


ORIGIN = "safetensors"
LENGTH_BYTES = 8
METADATA_KEY = "__metadata__"
# Within the metadata: JSON with the names, parts and metadata of a file that we wrote.
OUR_KEY = "weightsvc"
# transformers 4 refuses a file whose metadata lacks this. "pt" makes it take the tensors as they are.
FORMAT_KEY, USUAL_FORMAT = "format", "pt"

DTYPE_CODES = {
    "bool": "BOOL", "bfloat16": "BF16", "float16": "F16", "float32": "F32", "float64": "F64",
    "complex64": "C64", "float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2", "float8_e8m0fnu": "F8_E8M0",
    "float8_e4m3fnuz": "F8_E4M3FNUZ", "float8_e5m2fnuz": "F8_E5M2FNUZ",
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}  # fmt: skip
_DTYPES = {code: name for name, code in DTYPE_CODES.items()}


class Tensor(NamedTuple):
    key: str
    name: str
    dtype: str
    shape: Shape
    parts: tuple[Box, ...]
    file: File
    begin: int
    end: int
    why_unreadable: str | None = None


def read_tensors(file: File) -> tuple[list[Tensor], dict[str, Any]]:
    """Return the tensors, and the file's metadata."""
    what = f"The header of {file}"
    start = LENGTH_BYTES + int.from_bytes(file.peek(0, LENGTH_BYTES), "little")
    if start > file.size:
        raise CorruptionError(
            f"{what} claims {start} bytes, but the file has {file.size}. It is cut short: fetch it again."
        )
    text = read_header(file, LENGTH_BYTES, start - LENGTH_BYTES, what)
    if text.count(b'"data_offsets"') > MAX_VARIABLES:
        raise LimitError(f"{file} holds more than the limit of {MAX_VARIABLES} variables.")
    header = parse_object(text, what)
    key = METADATA_KEY
    try:
        metadata = {**(header.pop(METADATA_KEY, None) or {})}
        ours = parse_object(metadata.pop(OUR_KEY), what) if OUR_KEY in metadata else None
        if ours:
            if metadata.get(FORMAT_KEY) == USUAL_FORMAT and not isinstance(
                ours["metadata"].get(FORMAT_KEY), str
            ):
                del metadata[FORMAT_KEY]
            # Texts also stand where other tools see them, and may have been edited there.
            unseen = {k: v for k, v in ours["metadata"].items() if k == OUR_KEY or not isinstance(v, str)}
            metadata = unseen | metadata
        tensors = []
        for key, fields in header.items():
            tensors.append(_tensor(key, fields, ours, file, start))
    except (AttributeError, KeyError, TypeError, ValueError):
        raise CorruptionError(f"{what} is malformed at {key!r:.200}. Copy the file again.") from None
    _check_layout(tensors, file, start)
    return tensors, metadata


def _tensor(key: str, fields: Any, ours: Any, file: File, start: int) -> Tensor:
    shape, (begin, end) = _naturals(fields["shape"]), _naturals(fields["data_offsets"])
    dtype = _DTYPES.get(fields["dtype"] + "", VARIANT)
    check_size(key, dtype, shape, file)
    name, parts = key.replace(".", "/"), [whole(shape)]
    if dtype == VARIANT and begin <= end:
        why = f"its dtype {fields['dtype']!r:.40} has no array form"
        return Tensor(key, name, dtype, shape, tuple(parts), file, start + begin, start + end, why)
    if end - begin != math.prod(shape) * ITEMSIZES[dtype]:
        raise CorruptionError(
            f"{key!r} in {file}, {dtype} of shape {shape}, cannot take {end - begin} bytes."
        )
    if ours:
        name = ours["names"].get(key, key) + ""
        boxes = [Box(_naturals(offset), _naturals(size)) for offset, size in ours["parts"].get(key, ())]
        # Another tool may have reshaped the tensor and kept our metadata.
        parts = boxes if len(boxes) <= MAX_PARTS and not tiling_fault(shape, boxes) else parts
    return Tensor(key, name, dtype, shape, tuple(parts), file, start + begin, start + end)


def _naturals(values: Any) -> Shape:
    if not isinstance(values, list) or not all(type(value) is int and value >= 0 for value in values):
        raise TypeError
    return tuple(values)


def _check_layout(tensors: list[Tensor], file: File, start: int) -> None:
    """The format allows no gap and no overlap."""
    for tensor in sorted(tensors, key=lambda tensor: (tensor.begin, tensor.end)):
        if tensor.end > file.size:
            raise CorruptionError(
                f"{file} has {file.size} bytes, but {tensor.key!r} reaches to byte {tensor.end}. "
                "It is cut short: fetch it again."
            )
        if tensor.begin != start:
            raise CorruptionError(f"{tensor.key!r} in {file} starts at byte {tensor.begin}, not {start}.")
        start = tensor.end
    if start != file.size:
        raise CorruptionError(f"{file} has {file.size - start} bytes after its last tensor. Fetch it again.")


# Reading safetensors files. The library's own reader has no bfloat16 for NumPy, and maps the file.


class SafetensorsReader(PartReader):
    def __init__(self, label: str, shards: Mapping[File, Sequence[str]]) -> None:
        """`shards` gives the keys that each file must hold."""
        tensors: dict[str, Tensor] = {}
        metadata: dict[str, Any] = {}
        for file, promised in shards.items():
            held, of_shard = read_tensors(file)
            metadata |= of_shard
            if absent := set(promised).difference(tensor.key for tensor in held):
                raise CorruptionError(
                    f"{label} places {min(absent)!r} in {file}, which lacks it. "
                    "They are from different saves."
                )
            for tensor in held:
                if tensors.setdefault(tensor.key, tensor) is not tensor:
                    raise CorruptionError(
                        f"{tensor.key!r} is both in {tensors[tensor.key].file} and in {file}."
                    )
        names = settle_names(list(tensors), [tensor.name for tensor in tensors.values()])
        self._tensors = {
            Entry(name, t.key, t.dtype, t.shape, t.parts, why_unreadable=t.why_unreadable): t
            for name, t in zip(names, tensors.values(), strict=True)
        }
        super().__init__(label, list(self._tensors), metadata, ORIGIN)

    def read_part(self, entry: Entry, part: int, selection: Selection, out: Array) -> None:
        tensor = self._tensors[entry]
        with tensor.file.reading(entry.name) as file:
            read_plain(file, tensor.begin, entry.shape, shifted(selection, entry.parts[part].offset), out)


# Writing a safetensors file from start to end, so that it can be streamed too.


# What the format's own reader accepts.
_MAX_HEADER_BYTES = 100_000_000


def plan_safetensors(checkpoint: Checkpoint) -> tuple[bytes, list[Wanted]]:
    """Return the header, and the values that follow it."""
    # Widest first, so that every tensor is aligned.
    variables = sorted(_keyed(checkpoint).items(), key=lambda item: -itemsize_of(item[1]))
    header: dict[str, Any] = {}
    ours: dict[str, Any] = {"names": {}, "parts": {}, "metadata": checkpoint.metadata}
    position = 0
    for key, variable in variables:
        dtype, parts = dtype_of(variable), boxes_of(variable)
        if dtype not in DTYPE_CODES or key == METADATA_KEY:
            reason = "that key is reserved" if key == METADATA_KEY else f"it has no dtype {dtype}"
            raise cannot_hold("safetensors", variable, reason)
        span = [position, position := position + nbytes_of(variable)]
        header[key] = {"dtype": DTYPE_CODES[dtype], "shape": variable.shape, "data_offsets": span}
        if variable.name != key:
            ours["names"][key] = variable.name
        if len(parts) > 1:
            ours["parts"][key] = parts
    texts = {key: value for key, value in checkpoint.metadata.items() if isinstance(value, str)}
    header[METADATA_KEY] = (
        {FORMAT_KEY: USUAL_FORMAT} | texts | {OUR_KEY: json.dumps(ours, separators=(",", ":"))}
    )
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % LENGTH_BYTES)
    if len(text) > _MAX_HEADER_BYTES:
        raise LimitError(f"The header would have {len(text)} bytes; safetensors allows {_MAX_HEADER_BYTES}.")
    wanted = [(variable, select_all(variable.shape)) for _, variable in variables]
    return len(text).to_bytes(LENGTH_BYTES, "little") + text, wanted


def _keyed(checkpoint: Checkpoint) -> dict[str, Variable]:
    """In a scope, keys that had dots keep them: PyTorch finds a submodule's weights by those."""
    if not scope_of(checkpoint):
        return keyed(checkpoint, PYTORCH if is_from(checkpoint, PYTORCH) else ORIGIN)
    variables = {
        v.key[-len(name) :] if v.key.replace(".", "/") == full_name_of(v) else name: v
        for name, v in checkpoint.items()
    }
    return variables if len(variables) == len(checkpoint) else dict(checkpoint)


def write_safetensors(checkpoint: Checkpoint, output: Output, on_progress: Progress | None) -> None:
    header, wanted = plan_safetensors(checkpoint)

    def values() -> Iterator[memoryview]:
        stream = Stream(wanted, on_progress)
        return (byte_view(array) for _ in wanted for _, array in stream.take())

    with output.files(output.name) as [file]:
        file.write(header)
        file.writelines(values())


_HEAD_BYTES = 512


class _Safetensors(Format):
    def recognises(self, file: File) -> bool:
        # The header's length, whose highest bytes are zero, and then its JSON.
        return re.match(rb'(?s).{6}\0\0\s*\{\s*(["}]|\Z)', file.peek(0, _HEAD_BYTES)) is not None

    def main_file(self, file: File) -> File:
        return _shards_of(file)[0]

    def open(self, file: File) -> Reader:
        shards = _shards_of(file)
        if odd := [shard for shard in shards if not self.recognises(shard)]:
            raise unreadable.error_for(odd[0])
        return self.open_shards(str(file), {shard: [] for shard in shards})

    def open_shards(self, label: str, shards: Mapping[File, Sequence[str]]) -> Reader:
        return SafetensorsReader(label, shards)

    def write(self, checkpoint: Checkpoint, output: Output, on_progress: Progress | None) -> None:
        write_safetensors(checkpoint, output, on_progress)


def _shards_of(file: File) -> list[File]:
    """Find every file of the set by their names, for want of an index."""
    match = SAFETENSORS_SHARD.fullmatch(file.name)
    if match is None or int(match[2]) > int(match[3]):
        return [file]
    stem, number, count, suffix = match.groups()

    def name_of(place: int) -> str:
        return f"{stem}-{place:0{len(number) if len(number) == len(count) else 1}}-of-{count}{suffix}"

    # Some writers count from 0, and then either up to the last number in the names or short of it.
    first = 0 if file.folder.file(name_of(0)) else 1
    last = int(count) if first or file.folder.file(name_of(int(count))) else int(count) - 1
    shards = []
    for name in map(name_of, range(first, last + 1)):
        if (shard := file.folder.file(name)) is None:
            raise NotFoundError(
                f"{file} is one shard of several, and {name} is missing. "
                "Copy every shard, or rename this one to read it alone."
            )
        shards.append(shard)
    return shards or [file]


FORMAT = _Safetensors()
