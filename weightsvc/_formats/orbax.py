"""Orbax's checkpoints: a tree of arrays, or a manager's step that holds one such tree for each of its items.

A tree's `_METADATA` is JSON that lists the arrays. Their values are read through TensorStore, which wrote
them, and each shard of an array becomes a part. TensorStore does not notice a new save in the same place, so
the files behind each read are checked here. locate.py chooses among the steps of a manager.
"""

import contextlib
import functools
import itertools
import math
import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec
import numpy as np

from weightsvc._base.environment import missing_extra
from weightsvc._base.errors import AccessError, FormatError, LimitError, NotFoundError, UnavailableError
from weightsvc._base.limits import MAX_PARTS, MIB
from weightsvc._base.names import abridge, join, name_fault
from weightsvc._checkpoint.boxes import Box, Shape
from weightsvc._checkpoint.dtypes import Array
from weightsvc._checkpoint.reader import Reader, check_size
from weightsvc._checkpoint.selection import Selection, shifted
from weightsvc._formats.format import Format
from weightsvc._formats.headers import parse_object, parsing, read_whole
from weightsvc._formats.tensors import Tensor, TensorReader, Values, in_memory, is_numeric, variant
from weightsvc._io.checksums import MalformedError
from weightsvc._io.files import File, Folder
from weightsvc._io.local import temporary_copy

ORIGIN = "orbax"
_TREE_METADATA = "_METADATA"
_STEP_METADATA = "_CHECKPOINT_METADATA"
# The root of OCDBT, the key-value store in which newer releases keep all arrays of a tree.
_OCDBT_MANIFEST = "manifest.ocdbt"
_NOT_COMMITTED = re.compile(rb'"commit_timestamp_nsecs":\s*null')
_CHUNK_PATH = re.compile(r"c?[0-9./]*")
_HEAD_BYTES = 64 * 1024
# Leaves that hold nothing: empty containers and placeholders.
_EMPTY_LEAVES = ("None", "Dict", "List", "Tuple", "NamedTuple", "placeholder")
# The JSON file that holds those leaves of a tree that are Python's strings.
_STRINGS = "_strings.json"
# TensorStore decodes a chunk whole, and a push reads one in many slices.
_CACHE_BYTES = 2560 * MIB


class _Orbax(Format):
    def recognises(self, file: File) -> bool:
        return file.name in (_TREE_METADATA, _STEP_METADATA) and self.recognises_folder(file.folder)

    def main_file(self, file: File) -> File:
        return file.folder.file(_TREE_METADATA) or file

    def open(self, file: File) -> Reader:
        return self.open_folder(file.folder)

    def recognises_folder(self, folder: Folder) -> bool:
        # A damaged step must be recognised too, or an older step would be read in its place.
        if folder.file(_STEP_METADATA):
            return True
        metadata = folder.file(_TREE_METADATA)
        return metadata is not None and b'"tree_metadata"' in metadata.peek(0, _HEAD_BYTES)

    def open_folder(self, folder: Folder) -> Reader:
        if not folder.can_list:
            raise FormatError(
                f"{folder} is an Orbax checkpoint, whose files cannot be found without a listing. Serve an "
                "archive of it, or copy it."
            )
        if absent := folder.not_fetched():
            raise NotFoundError(f"The Hub's cache lacks {abridge(absent)} of {folder}. Run `hf download`.")
        trees = _trees_in(folder)
        tensors: list[Tensor] = []
        for scope, metadata in trees.items():
            with parsing(metadata.folder, "Orbax checkpoint"):
                tensors += _tensors(scope, metadata)
        # The trees and their arrays were looked at one after another, and must be of one save.
        for metadata in trees.values():
            metadata.check_unchanged()
        storage = (file for metadata in trees.values() for file in metadata.folder.files().values())
        return TensorReader(str(folder), ORIGIN, tensors, storage)


FORMAT = _Orbax()


def is_being_saved(name: str, step: Folder) -> bool:
    """Tell whether Orbax has not finished the step in the folder of that name."""
    if "orbax-checkpoint-tmp" in name:
        return True
    # In a bucket a step has its final name from the start, and only its metadata tells.
    metadata = step.file(_STEP_METADATA)
    return metadata is not None and _NOT_COMMITTED.search(metadata.peek(0, _HEAD_BYTES)) is not None


def is_bare_tree(directory: Folder, name: str) -> bool:
    """Tell whether the folder of that name is itself a tree, which no manager's step is."""
    folder = directory.folder(name)
    return folder is not None and folder.file(_TREE_METADATA) is not None


def _trees_in(step: Folder) -> dict[str, File]:
    """Return the `_METADATA` of each tree in a step, by the scope that its variables get."""
    if metadata := step.file(_TREE_METADATA):
        return {"": metadata}
    trees: dict[str, File] = {}
    undescribed: list[Folder] = []
    for name in step.names():
        item = step.folder(name)
        if item is None:
            continue
        if metadata := item.file(_TREE_METADATA):
            trees[name] = metadata
        elif item.file(_OCDBT_MANIFEST):
            undescribed.append(item)
    if not trees:
        raise _lacks_metadata(step)
    if undescribed:
        raise _lacks_metadata(undescribed[0])
    # A manager calls its only item "default".
    if list(trees) == ["default"]:
        return {"": trees["default"]}
    return trees


def _lacks_metadata(folder: Folder) -> FormatError:
    return FormatError(
        f"{folder} is from Orbax, but has no {_TREE_METADATA} that describes arrays. "
        "Copy all of it, or give the path of another step."
    )


# A tree's arrays. The structs are the fields that weightsvc uses of `_METADATA`.


class _Key(msgspec.Struct):
    key: str | int


class _Value(msgspec.Struct):
    value_type: str
    skip_deserialize: bool = False
    # The shape of a shard.
    write_shape: tuple[int, ...] | None = None


class _Leaf(msgspec.Struct):
    key_metadata: list[_Key]
    value_metadata: _Value


class _Tree(msgspec.Struct):
    tree_metadata: dict[str, _Leaf]
    use_zarr3: bool = False
    store_array_data_equal_to_fill_value: bool = False


def _tensors(scope: str, metadata: File) -> Iterator[Tensor]:
    folder = metadata.folder
    try:
        tree = msgspec.convert(parse_object(read_whole(metadata), str(metadata)), _Tree)
    except msgspec.ValidationError as error:
        raise MalformedError(f"{error!s:.200}") from None
    leaves = _stored_leaves(tree, folder)
    strings = {name: path for name, (path, value) in leaves.items() if value.value_type == "string"}
    yield from _strings(scope, strings, folder)
    leaves = {name: leaf for name, leaf in leaves.items() if name not in strings}
    store = _Store(metadata, tree.use_zarr3, tree.store_array_data_equal_to_fill_value)
    arrays = store.open_all(list(leaves))

    pieces = 0
    for (stored_name, (path, value)), array in zip(leaves.items(), arrays, strict=True):
        key, dtype, shape = join(scope, path), array.dtype.name, tuple(array.shape)
        if not is_numeric(dtype):
            yield variant(key, shape, f"its dtype {dtype:.40} has no array form")
            continue
        check_size(key, dtype, shape, folder)
        write_chunk = tuple(array.chunk_layout.write_chunk.shape or shape)
        read_chunk = tuple(array.chunk_layout.read_chunk.shape or write_chunk)
        # TensorStore allocates a whole chunk, and ends the process if it cannot.
        if math.prod(write_chunk) > max(math.prod(shape), MIB):
            raise MalformedError(f"the chunks of {key!r:.200} are larger than it is")
        shard_shape = _usable_shard_shape(value.write_shape or write_chunk, shape)
        pieces += max(_count_tiles(shape, shard_shape), _count_tiles(shape, read_chunk))
        if pieces > MAX_PARTS:
            raise LimitError(f"{folder} has more than the limit of {MAX_PARTS} shards or chunks.")
        parts: dict[Box, Values] = {
            box: _Shard(store, stored_name, box.offset) for box in _tiles(shape, shard_shape)
        }
        yield Tensor(key, dtype, shape, parts)


def _strings(scope: str, paths: dict[str, str], folder: Folder) -> Iterator[Tensor]:
    """Yield the leaves that are strings. `paths` maps the name under which each is stored to its path."""
    if not paths:
        return
    file = folder.file(_STRINGS)
    texts = {} if file is None else parse_object(read_whole(file), str(file))
    for stored_name, path in paths.items():
        # Orbax writes each text at a JSON pointer, so a slash in its name leads one level down.
        text: Any = texts
        for key in stored_name.split("/"):
            text = text.get(key) if isinstance(text, dict) else None
        if not isinstance(text, str):
            raise MalformedError(f"it has no text for {path!r:.200} in {_STRINGS}")
        yield in_memory(join(scope, path), np.array(text.encode(), object))


def _stored_leaves(tree: _Tree, folder: Folder) -> dict[str, tuple[str, _Value]]:
    """Map the name under which each leaf is stored to its path in the tree and its description."""
    leaves = {}
    for leaf in tree.tree_metadata.values():
        keys = [str(key.key) for key in leaf.key_metadata]
        path, value = "/".join(keys), leaf.value_metadata
        if value.value_type in _EMPTY_LEAVES:
            continue
        if value.skip_deserialize:
            raise FormatError(
                f"{folder} keeps {path!r:.200} in Orbax's old layout, which weightsvc does not read. "
                "Restore it with Orbax, and save it again."
            )
        leaves[".".join(keys)] = path, value
    return leaves


def _usable_shard_shape(recorded: Shape, shape: Shape) -> Shape:
    """Return the recorded shape of a shard if such shards can tile the array, or else one for all of it."""
    if 0 in shape or len(recorded) != len(shape) or min(recorded, default=1) < 1:
        return tuple(size or 1 for size in shape)
    return recorded


def _tile_starts(shape: Shape, tile: Shape) -> list[range]:
    """Return the positions on each axis at which a tile starts. An empty axis has one."""
    return [range(0, size or 1, step or 1) for size, step in zip(shape, tile, strict=True)]


def _count_tiles(shape: Shape, tile: Shape) -> int:
    return math.prod(map(len, _tile_starts(shape, tile)))


def _tiles(shape: Shape, tile: Shape) -> Iterator[Box]:
    for offset in itertools.product(*_tile_starts(shape, tile)):
        sizes = (min(step, size - start) for start, step, size in zip(offset, tile, shape, strict=True))
        yield Box(offset, tuple(sizes))


# The values, through TensorStore.


class _Shard(NamedTuple):
    store: "_Store"
    stored_name: str
    offset: Shape

    def read(self, name: str, shape: Shape, selection: Selection, out: Array) -> None:
        out[...] = self.store.read(self.stored_name, shifted(selection, self.offset))


class _Store:
    """The arrays of one tree, each of which is opened once."""

    def __init__(self, metadata: File, is_zarr3: bool, has_every_chunk: bool) -> None:
        self._metadata = metadata
        self._folder = folder = metadata.folder
        self._url = folder.url()
        self._driver = "zarr3" if is_zarr3 else "zarr"
        self._has_every_chunk = has_every_chunk
        self._manifest = folder.file(_OCDBT_MANIFEST)
        # Without OCDBT, each array is a folder with a file for each chunk. These are by the chunks' numbers.
        self._chunk_files: dict[str, dict[tuple[int, ...], File]] = {}
        self._opened: dict[str, Any] = {}

    def __getstate__(self) -> dict[str, Any]:
        # TensorStore's objects and the temporary copy belong to this process, so another makes its own.
        state = {name: value for name, value in vars(self).items() if name not in ("_root", "_context")}
        state["_opened"] = {}
        return state

    def open_all(self, names: list[str]) -> list[Any]:
        """Return TensorStore's object for each array. Those not open yet are opened concurrently."""
        if self._url and not self._manifest:
            for name in names:
                if name not in self._chunk_files:
                    self._chunk_files[name] = _chunk_files(self._folder, name)
        with self._translating_errors():
            futures = {name: self._start_opening(name) for name in names if name not in self._opened}
            self._opened |= {name: future.result() for name, future in futures.items()}
        return [self._opened[name] for name in names]

    def read(self, name: str, selection: Selection) -> Array:
        index: list[Any] = []
        for positions in selection:
            if isinstance(positions, range):
                index.append(slice(positions.start, positions[-1] + 1, positions.step))
            else:
                index.append(positions)
        [array] = self.open_all([name])
        try:
            with self._translating_errors():
                return np.asarray(array.oindex[tuple(index)].read().result())
        finally:
            # This also runs after a failed read, since a change is the better explanation.
            for file in self._files_behind(name, array, selection):
                file.check_unchanged()

    def _files_behind(self, name: str, array: Any, selection: Selection) -> set[File]:
        """Return the files of which at least one changes if a selection of an array gets other values."""
        # A temporary copy was checked as it was made.
        if not self._url:
            return set()
        # OCDBT never changes a file of data, but only its manifest.
        if self._manifest:
            return {self._manifest}
        chunk_shape = array.chunk_layout.write_chunk.shape or array.shape
        numbers = [
            range(positions[0] // size, positions[-1] // size + 1)
            for positions, size in zip(selection, chunk_shape, strict=True)
        ]
        # A chunk of zeros may have no file. Then only the tree's metadata can tell of a new save.
        return {self._chunk_files[name].get(chunk, self._metadata) for chunk in itertools.product(*numbers)}

    def _start_opening(self, name: str) -> Any:
        if self._manifest:
            kvstore = {"driver": "ocdbt", "base": self._root, "path": f"{name}/"}
        elif name_fault(name):
            # Here the name becomes a path, which must not lead out of the folder.
            raise MalformedError(f"an array is called {name!r:.200}")
        else:
            kvstore = self._root | {"path": f"{self._root['path']}{name}/"}
        spec = {
            "driver": self._driver,
            "kvstore": kvstore,
            "recheck_cached_data": False,
            "recheck_cached_metadata": False,
            # A lost chunk must not read as zeros. But old releases of Orbax left out the chunks of zeros.
            "fill_missing_data_reads": not self._has_every_chunk,
        }
        return self._tensorstore().open(spec, read=True, context=self._context)

    @functools.cached_property
    def _context(self) -> Any:
        return self._tensorstore().Context({"cache_pool": {"total_bytes_limit": _CACHE_BYTES}})

    @functools.cached_property
    def _root(self) -> dict[str, Any]:
        """TensorStore's spec of the tree's folder."""
        # TensorStore reaches only directories and buckets, so anything else is copied to a directory.
        url = self._url or temporary_copy(self._folder, self)
        if "://" not in url:
            # TensorStore refuses a path with "..".
            return {"driver": "file", "path": f"{os.path.realpath(url)}/"}
        scheme, _, rest = url.partition("://")
        bucket, _, path = rest.partition("/")
        root = {
            "driver": "gcs" if scheme == "gs" else scheme,
            "bucket": bucket,
            "path": f"{path.rstrip('/')}/" if path else "",
        }
        if scheme == "s3" and (endpoint := os.environ.get("AWS_ENDPOINT_URL")):
            root |= {"endpoint": endpoint, "aws_region": os.environ.get("AWS_REGION", "us-east-1")}
        return root

    def _tensorstore(self) -> Any:
        try:
            import tensorstore
        except ImportError:
            need = f"{self._folder} is an Orbax checkpoint, which needs TensorStore"
            raise missing_extra(need, "orbax") from None
        return tensorstore

    @contextlib.contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except (ValueError, IndexError, RuntimeError) as error:
            # TensorStore gives its status code only as the start of the text, and its source lines after it.
            message = str(error).partition(" [")[0][:400]
            status = message.partition(":")[0]
            if status in ("PERMISSION_DENIED", "UNAUTHENTICATED"):
                raise AccessError(f"Cannot read {self._folder}: {message}") from None
            if status in ("UNAVAILABLE", "ABORTED", "DEADLINE_EXCEEDED", "RESOURCE_EXHAUSTED"):
                raise UnavailableError(f"Cannot read {self._folder}: {message}") from None
            raise MalformedError(message) from None


def _chunk_files(tree: Folder, name: str) -> dict[tuple[int, ...], File]:
    """Return the files of an array by the numbers of their chunks. Zarr calls them "1.0" or "c/1/0"."""
    array = None if name_fault(name) else tree.folder(name)
    files = array.files() if array else {}
    chunks = {
        tuple(map(int, re.findall(r"[0-9]+", path))): file
        for path, file in files.items()
        if _CHUNK_PATH.fullmatch(path)
    }
    # Zarr 2 calls the only chunk of a scalar "0".
    if list(chunks) == [(0,)]:
        chunks[()] = chunks[0,]
    return chunks
