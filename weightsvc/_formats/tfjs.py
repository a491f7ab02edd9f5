"""TensorFlow.js: a JSON manifest, whose groups of weights each run through several files."""

import contextlib
import math
import re
from collections.abc import Iterator
from typing import Literal, NamedTuple

import msgspec
import numpy as np

from weightsvc._base.errors import FormatError
from weightsvc._base.names import abridge
from weightsvc._checkpoint.boxes import Shape
from weightsvc._checkpoint.dtypes import ITEMSIZES, STRING, Array
from weightsvc._checkpoint.reader import Reader, check_size
from weightsvc._checkpoint.selection import Selection
from weightsvc._formats import placed, unreadable
from weightsvc._formats.cursor import Cursor, cursor_in
from weightsvc._formats.format import Format
from weightsvc._formats.json_text import parse_json, read_header
from weightsvc._formats.neighbours import named_by
from weightsvc._formats.runs import RUN_BYTES, Run, read_selection
from weightsvc._io.checksums import MalformedError
from weightsvc._io.files import File, Joined, Stretch

ORIGIN = "tfjs"
# A model's signature comes before its topology.
_HEAD_BYTES = 64 * 1024
_START = re.compile(
    rb'(?s)(\xef\xbb\xbf)?\s*(\{.*"(modelTopology|weightsManifest)"\s*:|\[\s*\{\s*"(weights"\s*:\s*\[\s*\{|paths"))'
)


class _Quantisation(msgspec.Struct):
    dtype: Literal["uint8", "uint16", "float16"]
    scale: float | None = None
    min: float | None = None


class _Weight(msgspec.Struct):
    name: str
    shape: tuple[int, ...]
    dtype: Literal["float32", "int32", "bool", "complex64", "string"]
    quantization: _Quantisation | None = None


class _Group(msgspec.Struct):
    paths: list[str]
    weights: list[_Weight]


class _Model(msgspec.Struct, rename="camel"):
    weights_manifest: list[_Group] = []


class _Dequantised(NamedTuple):
    file: File
    offset: int
    how: _Quantisation

    def read(self, name: str, shape: Shape, selection: Selection, out: Array) -> None:
        itemsize = ITEMSIZES[self.how.dtype]
        with self.file.reading(name) as file, np.errstate(all="ignore"):

            def read_run(run: Run, target: Array) -> None:
                flat = target.reshape(-1)
                for start in range(0, flat.size, RUN_BYTES):
                    piece = flat[start : start + RUN_BYTES]
                    raw = file.read(self.offset + (run.first + start) * itemsize, piece.size * itemsize)
                    piece[:] = self._convert(raw.view(self.how.dtype), piece.dtype.kind == "i")

            read_selection(shape, out.itemsize, selection, out, read_run)

    def _convert(self, stored: Array, is_integer: bool) -> Array:
        if self.how.dtype == "float16" or self.how.scale is None or self.how.min is None:
            return stored
        # JavaScript computes in float64, and rounds halves upwards.
        exact: Array = stored.astype(np.float64) * self.how.scale + self.how.min
        return np.floor(exact + 0.5) if is_integer else exact


class _TensorFlowJs(Format):
    def recognises(self, file: File) -> bool:
        return _START.match(file.peek(0, _HEAD_BYTES)) is not None

    def open(self, file: File) -> Reader:
        tensors: list[placed.Tensor] = []
        files: list[File] = []
        with placed.parsing(file, "TensorFlow.js model"):
            for group in _groups(file):
                shards = [named_by(file, path, "weights") for path in group.paths]
                tensors += _tensors(file, shards, group.weights)
                files += shards
        if not tensors:
            raise FormatError(f"{file} is a TensorFlow.js model that lists no weights.")
        return placed.PlacedReader(str(file), ORIGIN, tensors, files)


FORMAT = _TensorFlowJs()


def _groups(file: File) -> list[_Group]:
    # Python's converter writes NaN and Infinity into a model's topology, which msgspec cannot parse.
    document = parse_json(read_header(file, 0, file.size, str(file)), str(file))
    try:
        listing = msgspec.convert(document, _Model | list[_Group])
    except (ValueError, msgspec.ValidationError) as error:
        raise MalformedError(f"{error!s:.200}") from None
    return listing.weights_manifest if isinstance(listing, _Model) else list(listing)


def _tensors(manifest: File, shards: list[File], weights: list[_Weight]) -> Iterator[placed.Tensor]:
    joined = Joined(manifest.folder, manifest.name, [Stretch(shard, 0, shard.size) for shard in shards])
    with contextlib.suppress(MalformedError), cursor_in(joined) as cursor:
        for weight in weights:
            check_size(weight.name, weight.dtype, weight.shape, manifest)
            yield placed.Tensor(weight.name, weight.dtype, weight.shape, _values(cursor, weight))
        if cursor.position == joined.size:
            return
    if odd := [shard for shard in shards if unreadable.stand_in(shard)]:
        raise unreadable.error_for(odd[0])
    names = abridge([shard.name for shard in shards])
    raise MalformedError(f"{names} are cut short, or are not the files that it describes")


def _values(cursor: Cursor, weight: _Weight) -> placed.Values:
    file, start, count = cursor.file, cursor.position, math.prod(weight.shape)
    if how := weight.quantization:
        is_half, is_scaled = how.dtype == "float16", None not in (how.scale, how.min)
        if not (weight.dtype == "float32" if is_half else is_scaled and weight.dtype in ("float32", "int32")):
            raise FormatError(
                f"{weight.name!r:.200} in {file} has a quantization that does not fit its dtype."
            )
        return _Dequantised(file, cursor.skip(count * ITEMSIZES[how.dtype]).offset, how)
    if weight.dtype != STRING:
        return placed.Plain(file, cursor.skip(count * ITEMSIZES[weight.dtype]).offset)
    for _ in range(count):
        cursor.skip(cursor.number("<I"))
    return placed.Encoded(Stretch(file, start, cursor.position - start), _strings)


def _strings(data: bytes) -> Array:
    """Each follows its length."""
    strings, at = [], 0
    while at < len(data):
        start = at + 4
        at = start + int.from_bytes(data[at:start], "little")
        strings.append(data[start:at])
    return np.array(strings, object)
