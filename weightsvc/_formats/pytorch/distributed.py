"""torch.distributed.checkpoint: a pickled `.metadata`, and a data file of chunks from each rank.

A chunk here is PyTorch's word for a box of one tensor, written by `torch.save`. Each becomes a part. The
metadata lists the tensors with the boxes of their chunks, and where in the data files each chunk lies. Any
other value is one chunk. The saved nest was flattened, and the metadata has the path of each of its keys.
"""

import dataclasses
import functools
import io
import re
from collections.abc import Mapping
from typing import Any

from weightsvc._base.errors import FormatError, LimitError, NotFoundError
from weightsvc._base.limits import MAX_PARTS, MAX_PICKLE_OPCODES, MAX_SCOPE_DEPTH
from weightsvc._checkpoint.boxes import Box, Shape, tiling_fault
from weightsvc._checkpoint.dtypes import Array
from weightsvc._checkpoint.nests import ABSENT, Foreign, Leaf, replace_leaves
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
    tensor_for_nest,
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
_NUMBER = re.compile(r"0|[1-9][0-9]{0,17}")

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
            tensors, values = _contents(label, metadata.get("state_dict_metadata"), places)
            nest = tensor_for_nest(_unflattened(values, metadata.get("planner_data")))
            files = (stretch.file for stretch in places.values())
            return TensorReader(label, ORIGIN, tensors, files, hidden=[nest])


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


def _contents(
    label: str, state_dict_metadata: Any, places: _ChunkPlaces
) -> tuple[list[Tensor], dict[str, Any]]:
    """Return the tensors, and by each key what stands for its value in the nest."""
    tensors: list[Tensor] = []
    values: dict[str, Any] = {}
    chunk_count = plain_size = 0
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
                tensors.append(tensor._replace(key=full_key, name=full_key.replace(".", "/")))
            plain_size += saved.contents.size
            values[key] = ABSENT if plain_size > MAX_PICKLE_OPCODES else _under(key, saved.contents.nest)
            continue
        attributes = _attributes(description)
        chunk_count += len(_as_object(attributes.get("chunks")).items)
        if chunk_count > MAX_PARTS:
            raise LimitError(f"{label} has more than the limit of {MAX_PARTS} chunks.")
        tensors.append(_chunked_tensor(key, attributes, places))
        values[key] = Foreign("a tensor") if tensors[-1].why_unreadable else Leaf(key)
    warn_of_objects(label, other_classes)
    return tensors, values


def _under(key: str, nest: Any) -> Any:
    """Return the nest of one chunk, with the names that its tensors have in the whole checkpoint."""

    def renamed(node: Any) -> Any:
        return dataclasses.replace(node, name=f"{key}.{node.name}") if isinstance(node, Leaf) else node

    return replace_leaves(nest, renamed)


class _Branch(dict[str | int, Any]):
    """A container that was flattened: a list's members by their positions, or a dict's by text."""


def _unflattened(values: Mapping[str, Any], planner_data: Any) -> Any:
    """Return the nest that was saved, or ABSENT if one of its values is beyond the limits."""
    if any(value is ABSENT for value in values.values()):
        return ABSENT
    pairs = planner_data.pairs if isinstance(planner_data, PickledObject) else []
    paths = {key: path for key, path in pairs if isinstance(key, str)}
    root = _Branch()
    for key, value in values.items():
        *steps, last = paths[key] if _is_path_of(key, paths.get(key)) else [key]
        branch = root
        for step in steps:
            branch = branch.setdefault(step, _Branch())
            if not isinstance(branch, _Branch):
                raise MalformedError(f"{key!r:.200} lies within another value")
        if branch.setdefault(last, value) is not value:
            raise MalformedError(f"{key!r:.200} has the place of other values")
    return _as_container(root)


def _is_path_of(key: str, path: Any) -> bool:
    """Tell whether `path` is the texts and positions that were joined with dots to give the key."""
    if not (isinstance(path, tuple) and 0 < len(path) <= MAX_SCOPE_DEPTH):
        return False
    for step in path:
        is_position = type(step) is int and 0 <= step < MAX_PICKLE_OPCODES
        if not (is_position or (isinstance(step, str) and len(step) <= len(key))):
            return False
    return ".".join(map(str, path)) == key


def _as_container(node: Any) -> Any:
    if not isinstance(node, _Branch):
        return node
    if node and node.keys() == set(range(len(node))):
        return [_as_container(node[position]) for position in range(len(node))]
    if "param_groups" in node:
        # An empty dict is not saved, and the state of an optimizer such as plain SGD is one.
        node.setdefault("state", {})
    return {_original_key(step, value): _as_container(value) for step, value in node.items()}


def _original_key(step: str | int, value: Any) -> str | int:
    """Return a key that looks like a number as one, unless it is a tensor's, as in a ParameterList.

    Saving turned all keys into text. An optimizer would pass over the state of its parameter "0", and a
    scheduler over its milestone "30".
    """
    if isinstance(step, str) and _NUMBER.fullmatch(step) and not isinstance(value, Leaf):
        return int(step)
    return step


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


@dataclasses.dataclass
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
