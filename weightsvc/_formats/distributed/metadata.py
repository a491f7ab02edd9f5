"""Parsing the metadata, which lists the tensors with their chunks' boxes, and where each chunk lies."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from weightsvc._base.errors import FormatError, LimitError
from weightsvc._base.limits import (
    MAX_DISTRIBUTED_CHUNKS,
    MAX_MANIFEST_BYTES,
    MAX_PICKLE_OPCODES,
    MAX_SCOPE_DEPTH,
)
from weightsvc._base.names import abridge
from weightsvc._checkpoint.boxes import Box, Shape
from weightsvc._checkpoint.flattened import Path
from weightsvc._formats.distributed.records import Record, count_objects, read_with_records
from weightsvc._formats.headers import parsing
from weightsvc._formats.pytorch.calls import dtype_named_by
from weightsvc._formats.pytorch.pickles import PickledObject, name_of, naturals
from weightsvc._formats.shards import file_named_by
from weightsvc._io.checksums import MalformedError
from weightsvc._io.files import File, Stretch

KIND = "distributed checkpoint"
# None of the metadata's dataclasses has more attributes than this.
_MAX_ATTRIBUTES = 16
# A chunk has an object for its box, its key and its place. Its tensor may have no other chunk.
_MAX_OBJECTS_PER_CHUNK = 4

# Where the chunks of one key lie, by their offsets. A value that is no tensor has no offset.
_Places = dict[Shape | None, Stretch]


class Chunked(NamedTuple):
    """A tensor, or as much of it as one rank's metadata lists."""

    dtype: str
    shape: Shape
    # Empty chunks are left out. The last ranks save such chunks if there are more ranks than rows.
    chunks: dict[Box, Stretch]


class Item(NamedTuple):
    """A value of the saved nest."""

    path: Path
    # Any value but a tensor is one stretch. Mostly it is a number, but it may be a tuple of tensors.
    stored: Chunked | Stretch


def read_metadata(files: Sequence[File]) -> list[dict[str, Item]]:
    """Return what each file of one checkpoint's metadata lists, by key."""
    folder, size = files[0].folder, sum(file.size for file in files)
    if size > MAX_MANIFEST_BYTES:
        raise LimitError(f"The metadata in {folder} has {size} bytes; the limit is {MAX_MANIFEST_BYTES}.")
    parser = _Parser()
    return [parser.parse(file) for file in files]


class _Parser:
    """Parses the files of one checkpoint, and holds all of them together to the limit on chunks."""

    def __init__(self) -> None:
        self._chunks_left = MAX_DISTRIBUTED_CHUNKS
        # Tensors of one shape are split alike. This has their boxes by the ids of the file's pickled chunks.
        self._boxes: dict[int, Box] = {}

    def parse(self, file: File) -> dict[str, Item]:
        self._boxes.clear()
        with parsing(file, KIND):
            metadata = _attributes(self._unpickle(file))
            places = _places_by_key(file, metadata.get("storage_data"))
            paths = _paths_by_key(metadata.get("planner_data"))
            items = {}
            for key, description in _as_object(metadata.get("state_dict_metadata")).pairs:
                if not isinstance(key, str) or not key.isprintable():
                    raise MalformedError("a key is no text")
                if key in items:
                    raise MalformedError(f"it lists {key!r:.200} twice")
                path = paths[key] if _is_path_of(key, paths.get(key)) else (key,)
                items[key] = Item(path, self._stored(file, key, description, places.pop(key, {})))
            return items

    def _unpickle(self, file: File) -> Any:
        with file.reading() as source:
            data = source.read(0, file.size).tobytes()
        if count_objects(data) > _MAX_OBJECTS_PER_CHUNK * (self._chunks_left + 1):
            raise _too_many_chunks(file)
        return read_with_records(data, file)

    def _stored(self, file: File, key: str, description: Any, places: _Places) -> Chunked | Stretch:
        if name_of(_as_object(description).factory).endswith(".BytesStorageMetadata"):
            return _place_of(places, key, None)
        attributes = _attributes(description)
        listed = _as_object(attributes.get("chunks")).items
        self._chunks_left -= len(listed)
        if self._chunks_left < 0:
            raise _too_many_chunks(file)
        chunks = {}
        for chunk in listed:
            if (box := self._boxes.get(id(chunk))) is None:
                fields = _attributes(chunk)
                box = Box(naturals(fields.get("offsets")), naturals(fields.get("sizes")))
                self._boxes[id(chunk)] = box
            if 0 not in box.shape:
                chunks[box] = _place_of(places, key, box.offset)
        return Chunked(_dtype_in(attributes.get("properties")), naturals(attributes.get("size")), chunks)


def _too_many_chunks(file: File) -> LimitError:
    return LimitError(
        f"{file.folder} has more than the limit of {MAX_DISTRIBUTED_CHUNKS} chunks. Save the model and the "
        "optimizer in separate folders, or load the checkpoint on fewer ranks and save it again."
    )


def _places_by_key(metadata: File, storage_data: Any) -> dict[str, _Places]:
    @functools.cache
    def data_file(name: str) -> File:
        file = file_named_by(metadata, name, "chunks")
        files.add(file)
        return file

    files: set[File] = set()
    places: dict[str, _Places] = defaultdict(dict)
    total_size = 0
    for pickled_index, pickled_place in _as_object(storage_data).pairs:
        index, place = _attributes(pickled_index), _attributes(pickled_place)
        if transforms := place.get("transform_descriptors"):
            _refuse_transforms(metadata, transforms)
        key, name = index.get("fqn"), place.get("relative_path")
        start, size = place.get("offset"), place.get("length")
        if not (isinstance(key, str) and isinstance(name, str) and type(start) is type(size) is int):
            raise MalformedError("a chunk has no place")
        file = data_file(name)
        if not 0 <= start <= start + size <= file.size:
            raise MalformedError(f"{file} is cut short")
        offset = None if index.get("offset") is None else naturals(index["offset"])
        places[key][offset] = Stretch(file, start, size)
        total_size += size

    # If chunks could overlap, a small file could have one large pickle parsed any number of times.
    if total_size > sum(file.size for file in files):
        raise MalformedError("its chunks overlap")
    return places


def _refuse_transforms(metadata: File, transforms: Any) -> None:
    if listed := _as_object(transforms).items:
        names = [name[:100] for name in listed if isinstance(name, str)]
        raise FormatError(
            f"{metadata} has chunks that an extension of PyTorch compressed or encoded: {abridge(names)}. "
            "Load the checkpoint in PyTorch, and save it again without `_extensions`."
        )


def _place_of(places: _Places, key: str, offset: Shape | None) -> Stretch:
    if offset not in places:
        raise MalformedError(f"a chunk of {key!r:.200} has no place")
    return places[offset]


def _paths_by_key(planner_data: Any) -> dict[str, Any]:
    pairs = planner_data.pairs if isinstance(planner_data, PickledObject) else []
    return {key: path for key, path in pairs if isinstance(key, str)}


def _is_path_of(key: str, path: Any) -> bool:
    """Tell whether `path` is a tuple of dict keys and list positions that, joined with dots, give `key`."""
    if not (isinstance(path, tuple) and 0 < len(path) <= MAX_SCOPE_DEPTH):
        return False
    for step in path:
        is_position = type(step) is int and 0 <= step < MAX_PICKLE_OPCODES
        if not (is_position or (isinstance(step, str) and len(step) <= len(key))):
            return False
    return ".".join(map(str, path)) == key


def _dtype_in(properties: Any) -> str:
    """Return the dtype in a tensor's properties, whose state is a tuple that starts with it, or a dict."""
    if isinstance(properties, PickledObject) and isinstance(properties.state, tuple) and properties.state:
        return dtype_named_by(properties.state[0])
    return dtype_named_by(_attributes(properties).get("dtype"))


def _as_object(node: Any) -> PickledObject:
    if not isinstance(node, PickledObject):
        raise MalformedError("it lacks a part of its description")
    return node


def _attributes(node: Any) -> dict[str, Any]:
    """Return the attributes of a pickled dataclass."""
    if isinstance(node, Record):
        return dict(node)
    pairs = _as_object(_as_object(node).state).pairs[:_MAX_ATTRIBUTES]
    return {name: value for name, value in pairs if isinstance(name, str)}
