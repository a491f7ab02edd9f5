"""TensorFlow.js: a `model.json`, or a bare manifest of weights.

The manifest lists groups of weights. A group's values follow each other through its files, so that a tensor
may start in one file and end in the next. Quantised weights are read as floats, as TensorFlow.js reads them.
"""

import functools
import math
import re
from typing import Literal, NamedTuple

import msgspec
import numpy as np

from weightsvc._base.errors import FormatError
from weightsvc._base.names import abridge
from weightsvc._checkpoint.boxes import Shape
from weightsvc._checkpoint.dtypes import ITEMSIZES, STRING, Array
from weightsvc._checkpoint.reader import Reader, check_size
from weightsvc._checkpoint.selection import Selection
from weightsvc._formats import unreadable
from weightsvc._formats.format import Format
from weightsvc._formats.headers import Cursor, cursor_in, parse_json, parsing, read_whole
from weightsvc._formats.runs import RUN_BYTES, Run, read_selection
from weightsvc._formats.shards import file_named_by
from weightsvc._formats.tensors import Encoded, Plain, Tensor, TensorReader, Values, decode_prefixed_strings
from weightsvc._io.checksums import MalformedError
from weightsvc._io.files import File, Joined, Stretch

ORIGIN = "tfjs"
# A model's signature may be long, and comes before the keys that tell the format.
_HEAD_BYTES = 64 * 1024
_START_OF_MODEL = re.compile(rb'(?s)(\xef\xbb\xbf)?\s*\{.*"(modelTopology|weightsManifest)"\s*:')
_START_OF_MANIFEST = re.compile(rb'(\xef\xbb\xbf)?\s*\[\s*\{\s*"(weights"\s*:\s*\[\s*\{|paths")')
_STRING_LENGTH_BYTES = 4


# The fields that weightsvc uses of the JSON.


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


class _TensorFlowJs(Format):
    def recognises(self, file: File) -> bool:
        head = file.peek(0, _HEAD_BYTES)
        return bool(_START_OF_MODEL.match(head) or _START_OF_MANIFEST.match(head))

    def open(self, file: File) -> Reader:
        tensors: list[Tensor] = []
        storage: list[File] = []
        with parsing(file, "TensorFlow.js model"):
            for group in _groups(file):
                shards = [file_named_by(file, path, "weights") for path in group.paths]
                tensors += _tensors(file, shards, group.weights)
                storage += shards
        if not tensors:
            raise FormatError(f"{file} is a TensorFlow.js model that lists no weights.")
        return TensorReader(str(file), ORIGIN, tensors, storage)


FORMAT = _TensorFlowJs()


def _groups(file: File) -> list[_Group]:
    # Python's converter writes NaN and Infinity into a model's topology, which msgspec cannot parse.
    document = parse_json(read_whole(file), str(file))
    try:
        parsed = msgspec.convert(document, _Model | list[_Group])
    except (ValueError, msgspec.ValidationError) as error:
        raise MalformedError(f"{error!s:.200}") from None
    return parsed.weights_manifest if isinstance(parsed, _Model) else list(parsed)


def _tensors(manifest: File, shards: list[File], weights: list[_Weight]) -> list[Tensor]:
    """Return the tensors of one group. Raise unless they fill its files exactly."""
    joined = Joined(manifest.folder, manifest.name, [Stretch(shard, 0, shard.size) for shard in shards])
    tensors = []
    with cursor_in(joined) as cursor:
        for weight in weights:
            check_size(weight.name, weight.dtype, weight.shape, manifest)
            try:
                values = _next_values(cursor, weight)
            except MalformedError:
                raise _wrong_size(shards) from None
            tensors.append(Tensor(weight.name, weight.dtype, weight.shape, values))
        if cursor.position != joined.size:
            raise _wrong_size(shards)
    return tensors


def _wrong_size(shards: list[File]) -> Exception:
    """Return the error for a group whose files are not as long as its weights."""
    for shard in shards:
        if unreadable.failed_download(shard):
            return unreadable.error_for(shard)
    names = abridge([shard.name for shard in shards])
    return MalformedError(f"{names} are cut short, or are not the files that it describes")


def _next_values(cursor: Cursor, weight: _Weight) -> Values:
    """Return the values that start at the cursor, and move it past them."""
    file, start, count = cursor.file, cursor.position, math.prod(weight.shape)
    if quantisation := weight.quantization:
        if not _can_dequantise(quantisation, weight.dtype):
            raise FormatError(
                f"{weight.name!r:.200} in {file} has a quantization that does not fit its dtype."
            )
        cursor.skip(count * ITEMSIZES[quantisation.dtype])
        return _Dequantised(file, start, quantisation)
    if weight.dtype == STRING:
        for _ in range(count):
            cursor.skip(cursor.number("<I"))
        decode = functools.partial(decode_prefixed_strings, _STRING_LENGTH_BYTES)
        return Encoded(Stretch(file, start, cursor.position - start), decode)
    cursor.skip(count * ITEMSIZES[weight.dtype])
    return Plain(file, start)


def _can_dequantise(quantisation: _Quantisation, dtype: str) -> bool:
    if quantisation.dtype == "float16":
        return dtype == "float32"
    return quantisation.scale is not None and quantisation.min is not None and dtype in ("float32", "int32")


class _Dequantised(NamedTuple):
    """Values that are stored as half floats, or as integers with a scale and a minimum."""

    file: File
    offset: int
    quantisation: _Quantisation

    def read(self, name: str, shape: Shape, selection: Selection, out: Array) -> None:
        stored_dtype = self.quantisation.dtype
        itemsize = ITEMSIZES[stored_dtype]
        with self.file.reading(name) as file, np.errstate(all="ignore"):

            def read_run(run: Run, target: Array) -> None:
                flat = target.reshape(-1)
                # A run may be the whole tensor, and converting it takes several times its memory.
                for start in range(0, flat.size, RUN_BYTES):
                    piece = flat[start : start + RUN_BYTES]
                    raw = file.read(self.offset + (run.first + start) * itemsize, piece.size * itemsize)
                    piece[:] = self._convert(raw.view(stored_dtype), to_integers=piece.dtype.kind == "i")

            read_selection(shape, out.itemsize, selection, out, read_run)

    def _convert(self, stored: Array, *, to_integers: bool) -> Array:
        if self.quantisation.dtype == "float16":
            return stored
        scale, minimum = self.quantisation.scale, self.quantisation.min
        assert scale is not None
        assert minimum is not None
        # JavaScript computes in float64, and rounds halves upwards.
        exact: Array = stored.astype(np.float64) * scale + minimum
        return np.floor(exact + 0.5) if to_integers else exact
