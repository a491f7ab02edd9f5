"""The arrays of an Orbax tree, from its description. Their shards become parts."""

import itertools
import math
from collections.abc import Iterator, Mapping

import msgspec

from weightsvc._base.errors import FormatError, LimitError
from weightsvc._base.limits import MAX_PARTS, MIB
from weightsvc._base.names import join
from weightsvc._checkpoint.boxes import Box, Shape
from weightsvc._checkpoint.dtypes import ITEMSIZES, STRING, VARIANT
from weightsvc._checkpoint.reader import Reader, check_size
from weightsvc._formats import placed
from weightsvc._formats.json_text import parse_object, read_header
from weightsvc._formats.orbax.arrays import Arrays, Shard
from weightsvc._io.checksums import MalformedError
from weightsvc._io.files import File

ORIGIN = "orbax"
_EMPTY = ("None", "Dict", "List", "Tuple", "NamedTuple")


class _Key(msgspec.Struct):
    key: str | int


class _Value(msgspec.Struct):
    value_type: str
    skip_deserialize: bool = False
    write_shape: tuple[int, ...] | None = None


class _Leaf(msgspec.Struct):
    key_metadata: list[_Key]
    value_metadata: _Value


class _Tree(msgspec.Struct):
    tree_metadata: dict[str, _Leaf]
    use_zarr3: bool = False
    store_array_data_equal_to_fill_value: bool = False


def open_trees(label: str, trees: Mapping[str, File]) -> Reader:
    tensors: list[placed.Tensor] = []
    for scope, file in trees.items():
        with placed.parsing(file.folder, "Orbax checkpoint"):
            tensors += _tensors(scope, file)
    files = (file for tree in trees.values() for file in tree.folder.files().values())
    return placed.PlacedReader(label, ORIGIN, tensors, files)


def _tensors(scope: str, file: File) -> Iterator[placed.Tensor]:
    try:
        tree = msgspec.convert(parse_object(read_header(file, 0, file.size, str(file)), str(file)), _Tree)
    except msgspec.ValidationError as error:
        raise MalformedError(f"{error!s:.200}") from None
    leaves: dict[str, tuple[str, _Value]] = {}
    for leaf in tree.tree_metadata.values():
        path, value = [str(step.key) for step in leaf.key_metadata], leaf.value_metadata
        # Python's own strings are settings, which other formats leave out too.
        if value.value_type in (*_EMPTY, "string"):
            continue
        if value.skip_deserialize:
            raise FormatError(
                f"{file.folder} keeps {'/'.join(path)!r:.200} in Orbax's old layout, which weightsvc does "
                "not read. Restore it with Orbax, and save it again."
            )
        leaves[".".join(path)] = join(scope, "/".join(path)), value
    arrays = Arrays(file.folder, tree.use_zarr3, tree.store_array_data_equal_to_fill_value)
    parts = 0
    for (stored_as, (key, value)), array in zip(leaves.items(), arrays.open_all(list(leaves)), strict=True):
        dtype, shape = array.dtype.name, tuple(array.shape)
        if dtype not in ITEMSIZES or dtype in (STRING, VARIANT):
            yield placed.unreadable(key, shape, f"its dtype {dtype:.40} has no array form")
            continue
        check_size(key, dtype, shape, file.folder)
        layout = array.chunk_layout
        written = tuple(layout.write_chunk.shape or shape)
        shard = value.write_shape or written
        if 0 in shape or len(shard) != len(shape) or min(shard, default=1) < 1:
            shard = tuple(size or 1 for size in shape)
        # TensorStore allocates a whole chunk, and ends the process if it cannot.
        if math.prod(written) > max(math.prod(shape), MIB):
            raise MalformedError(f"the chunks of {key!r:.200} are larger than it is")
        steps = shard, tuple(layout.read_chunk.shape or written)
        if (parts := parts + max(math.prod(map(len, _starts(shape, step))) for step in steps)) > MAX_PARTS:
            raise LimitError(f"{file.folder} has more than the limit of {MAX_PARTS} shards or chunks.")
        boxes = (_box(offset, shard, shape) for offset in itertools.product(*_starts(shape, shard)))
        yield placed.Tensor(key, dtype, shape, {box: Shard(arrays, stored_as, box.offset) for box in boxes})


def _starts(shape: Shape, steps: Shape) -> list[range]:
    return [range(0, size or 1, step or 1) for size, step in zip(shape, steps, strict=True)]


def _box(offset: Shape, shard: Shape, shape: Shape) -> Box:
    return Box(
        offset, tuple(min(step, size - at) for at, step, size in zip(offset, shard, shape, strict=True))
    )
