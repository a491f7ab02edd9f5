"""torch.distributed.checkpoint: a pickled `.metadata`, and a data file of chunks from each rank.

A chunk here is PyTorch's word for a box of one tensor, written by `torch.save`. Each becomes a part. The
metadata lists the tensors with the boxes of their chunks, and where in the data files each chunk lies.
"""

import functools
import io
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from weightsvc._base.errors import FormatError, LimitError, NotFoundError
from weightsvc._base.limits import MAX_PARTS
from weightsvc._checkpoint.boxes import Box, Shape, tiling_fault
from weightsvc._checkpoint.dtypes import Array
from weightsvc._checkpoint.reader import Reader
from weightsvc._checkpoint.selection import Selection
from weightsvc._formats.format import Format
from weightsvc._formats.headers import parsing, read_whole
from weightsvc._formats.pytorch.calls import dtype_named_by
from weightsvc._formats.pytorch.pickles import PickledObject, name_of, naturals, read_pickle
from weightsvc._formats.pytorch.reader import (
    ORIGIN,
    Saved,
    View,
    is_from_torch_save,
    read_saved,
    tensors_of,
    warn_of_objects,
)
from weightsvc._formats.shards import file_named_by
from weightsvc._formats.tensors import Tensor, TensorReader, Values, is_numeric, variant
from weightsvc._io.checksums import MalformedError
from weightsvc._io.files import File, Joined, Stretch, split_suffix

_METADATA = ".metadata"
_DATA_SUFFIX = ".distcp"
# The module of the class that the metadata's pickle starts with.
_METADATA_MODULE = b"torch.distributed.checkpoint.metadata"
_HEAD_BYTES = 128
# None of the metadata's dataclasses has more attributes than this.
_MAX_ATTRIBUTES = 16

# Where each chunk lies, by its tensor's key and its offset. A value that is no tensor has no offset.
_ChunkPlaces = dict[tuple[str, Shape | None], Stretch]


class _Distributed(Format):
    def recognises(self, file: File) -> bool:
        # A data file starts like a PyTorch file of its own, so only its name tells the two apart.
        return split_suffix(file.name)[1] == _DATA_SUFFIX or _is_metadata(file)

    def main_file(self, file: File) -> File:
        if _is_metadata(file):
            return file
        return file.folder.file(_METADATA) or file

    def open(self, file: File) -> Reader:
        if not _is_metadata(file):
            raise NotFoundError(
                f"{file} is part of a distributed checkpoint whose {_METADATA} is missing or damaged. Its "
                "save did not finish, or that hidden file was not copied."
            )
        label = str(file.folder)
        with parsing(file, "distributed checkpoint"):
            metadata = _attributes(read_pickle(io.BytesIO(read_whole(file)), file))
            places = _chunk_places(file, metadata.get("storage_data"))
            tensors = _tensors(label, metadata.get("state_dict_metadata"), places)
            return TensorReader(label, ORIGIN, tensors, (stretch.file for stretch in places.values()))


FORMAT = _Distributed()


def _is_metadata(file: File) -> bool:
    head = file.peek(0, _HEAD_BYTES)
    return head.startswith(b"\x80") and _METADATA_MODULE in head


def _chunk_places(metadata: File, storage_data: Any) -> _ChunkPlaces:
    @functools.cache
    def data_file(name: str) -> File:
        return file_named_by(metadata, name, "chunks")

    places: _ChunkPlaces = {}
    for pickled_index, pickled_place in _as_object(storage_data).pairs:
        index, place = _attributes(pickled_index), _attributes(pickled_place)
        transforms = place.get("transform_descriptors")
        if isinstance(transforms, PickledObject) and transforms.items:
            raise FormatError(f"{metadata} has chunks that an extension encoded. Save it without one.")
        key, name = index.get("fqn"), place.get("relative_path")
        if not (isinstance(key, str) and isinstance(name, str) and "offset" in place and "length" in place):
            raise MalformedError("a chunk has no place")
        stretch = Stretch(data_file(name), *naturals((place["offset"], place["length"])))
        if stretch.offset + stretch.size > stretch.file.size:
            raise MalformedError(f"{stretch.file} is cut short")
        offset = None if index.get("offset") is None else naturals(index["offset"])
        places[key, offset] = stretch

    # If chunks could overlap, a small file could have one large pickle parsed any number of times.
    files = {stretch.file for stretch in places.values()}
    if sum(stretch.size for stretch in places.values()) > sum(file.size for file in files):
        raise MalformedError("its chunks overlap")
    return places


def _tensors(label: str, state_dict_metadata: Any, places: _ChunkPlaces) -> Iterator[Tensor]:
    chunk_count = 0
    other_classes = []
    for key, description in _as_object(state_dict_metadata).pairs:
        if not isinstance(key, str) or not key.isprintable():
            raise MalformedError("a key is no text")
        if name_of(_as_object(description).factory).endswith(".BytesStorageMetadata"):
            # Any value but a tensor is saved whole. Mostly it is a number, but it may be a tuple of tensors.
            saved = _read_chunk(_place_of(places, key, None))
            other_classes += saved.contents.other_classes
            for tensor in tensors_of(saved):
                full_key = f"{key}.{tensor.key}"
                yield tensor._replace(key=full_key, name=full_key.replace(".", "/"))
            continue
        attributes = _attributes(description)
        chunk_count += len(_as_object(attributes.get("chunks")).items)
        if chunk_count > MAX_PARTS:
            raise LimitError(f"{label} has more than the limit of {MAX_PARTS} chunks.")
        yield _chunked_tensor(key, attributes, places)
    warn_of_objects(label, other_classes)


def _chunked_tensor(key: str, attributes: dict[str, Any], places: _ChunkPlaces) -> Tensor:
    name, shape = key.replace(".", "/"), naturals(attributes.get("size"))
    dtype = _dtype_in(attributes.get("properties"))
    if not is_numeric(dtype):
        return variant(key, shape, f"its dtype {dtype:.40} has no array form", name)
    if 0 in shape:
        return Tensor(key, dtype, shape, name=name)
    boxes = set()
    for chunk in map(_attributes, _as_object(attributes["chunks"]).items):
        box = Box(naturals(chunk.get("offsets")), naturals(chunk.get("sizes")))
        # If there are more ranks than rows, the last ranks save empty chunks.
        if 0 not in box.shape:
            boxes.add(box)
    parts = sorted(boxes)
    if fault := tiling_fault(shape, parts):
        raise MalformedError(f"the chunks of {key!r:.200} do not make up its shape {shape}: {fault}")
    values: dict[Box, Values] = {box: _Chunk(_place_of(places, key, box.offset), dtype) for box in parts}
    return Tensor(key, dtype, shape, values, name)


def _dtype_in(properties: Any) -> str:
    """Return the dtype in a tensor's properties, whose state is a tuple that starts with it, or a dict."""
    state = _as_object(properties).state
    if isinstance(state, tuple) and state:
        return dtype_named_by(state[0])
    return dtype_named_by(_attributes(properties).get("dtype"))


def _place_of(places: _ChunkPlaces, key: str, offset: Shape | None) -> Stretch:
    if (key, offset) not in places:
        raise MalformedError(f"a chunk of {key!r:.200} has no place")
    return places[key, offset]


def _as_object(node: Any) -> PickledObject:
    if not isinstance(node, PickledObject):
        raise MalformedError("it lacks a part of its description")
    return node


def _attributes(node: Any) -> dict[str, Any]:
    """Return the attributes of a pickled dataclass."""
    pairs = _as_object(_as_object(node).state).pairs[:_MAX_ATTRIBUTES]
    return {name: value for name, value in pairs if isinstance(name, str)}


@dataclass
class _Chunk:
    """The values of one chunk. Its own pickle is parsed at the first read, since there may be a million."""

    stretch: Stretch
    dtype: str

    def read(self, name: str, shape: Shape, selection: Selection, out: Array) -> None:
        tensor = self._tensor
        if (tensor.dtype, tensor.shape) != (self.dtype, shape):
            raise MalformedError(f"a chunk is not what {_METADATA} says, so they are from different saves")
        assert isinstance(tensor.values, View)
        tensor.values.read(name, shape, selection, out)

    @functools.cached_property
    def _tensor(self) -> Tensor:
        tensors = list(tensors_of(_read_chunk(self.stretch)))
        if len(tensors) != 1:
            raise MalformedError("a chunk is not one tensor")
        return tensors[0]


def _read_chunk(stretch: Stretch) -> Saved:
    file = Joined(stretch.file.folder, stretch.file.name, [stretch])
    if not is_from_torch_save(file):
        raise MalformedError(f"what lies at byte {stretch.offset} of {file} is not from `torch.save`")
    return read_saved(file)
