"""torch.distributed.checkpoint: a pickled `.metadata`, and files of chunks that `torch.save` wrote."""

import functools
import io
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from weightsvc._base.errors import FormatError, LimitError, NotFoundError
from weightsvc._base.limits import MAX_PARTS
from weightsvc._checkpoint.boxes import Box, Shape, tiling_fault
from weightsvc._checkpoint.dtypes import ITEMSIZES, STRING, VARIANT, Array
from weightsvc._checkpoint.reader import Reader
from weightsvc._checkpoint.selection import Selection
from weightsvc._formats import placed, pytorch
from weightsvc._formats.format import Format
from weightsvc._formats.json_text import read_header
from weightsvc._formats.neighbours import named_by
from weightsvc._formats.pytorch.containers import Saved
from weightsvc._formats.pytorch.pickles import Made, read_pickle
from weightsvc._formats.pytorch.reader import ORIGIN, View, placed_tensors, warn_of_objects
from weightsvc._formats.pytorch.tensors import name_of, naturals
from weightsvc._io.checksums import MalformedError
from weightsvc._io.files import File, Joined, Stretch, split_suffix

_METADATA, _DATA_SUFFIX = ".metadata", ".distcp"
_MODULE = b"torch.distributed.checkpoint.metadata"
_HEAD_BYTES = 128
# By key and offset. What is no tensor has no offset.
_Places = dict[tuple[str, Shape | None], Stretch]


class _Distributed(Format):
    def recognises(self, file: File) -> bool:
        # A data file starts like a PyTorch file of its own, so only its name tells the two apart.
        return split_suffix(file.name)[1] == _DATA_SUFFIX or _is_metadata(file)

    def main_file(self, file: File) -> File:
        return file if _is_metadata(file) else file.folder.file(_METADATA) or file

    def open(self, file: File) -> Reader:
        if not _is_metadata(file):
            raise NotFoundError(
                f"{file} is part of a distributed checkpoint whose {_METADATA} is missing or damaged. Its "
                "save did not finish, or that hidden file was not copied."
            )
        with placed.parsing(file, "distributed checkpoint"):
            root = _fields(read_pickle(io.BytesIO(read_header(file, 0, file.size, str(file))), file))
            places = _places(file, root.get("storage_data"))
            tensors = _tensors(str(file.folder), root.get("state_dict_metadata"), places)
            return placed.PlacedReader(str(file.folder), ORIGIN, tensors, (at.file for at in places.values()))


FORMAT = _Distributed()


@dataclass
class _Chunk:
    stretch: Stretch
    dtype: str

    @functools.cached_property
    def _tensor(self) -> placed.Tensor:
        """Looked at only when it is first read, since there may be a million."""
        match list(placed_tensors(str(self.stretch.file), _saved_in(self.stretch))):
            case [tensor]:
                return tensor
        raise MalformedError("a chunk is not one tensor")

    def read(self, name: str, shape: Shape, selection: Selection, out: Array) -> None:
        _, dtype, saved_shape, values, *_ = self._tensor
        if (dtype, saved_shape) != (self.dtype, shape):
            raise MalformedError(f"a chunk is not what {_METADATA} says, so they are from different saves")
        assert isinstance(values, View)
        values.read(name, shape, selection, out)


def _is_metadata(file: File) -> bool:
    head = file.peek(0, _HEAD_BYTES)
    return head.startswith(b"\x80") and _MODULE in head


def _saved_in(stretch: Stretch) -> Saved:
    file = Joined(stretch.file.folder, stretch.file.name, [stretch])
    if not pytorch.FORMAT.recognises(file):
        raise MalformedError(f"what lies at byte {stretch.offset} of {file} is not from `torch.save`")
    return pytorch.read_saved(file)


def _places(metadata: File, storage: Any) -> _Places:
    places: _Places = {}
    beside = functools.cache(lambda name: named_by(metadata, name, "chunks"))
    for index, info in _made(storage).pairs:
        match _fields(index), _fields(info):
            case _, {"transform_descriptors": Made(items=[_, *_])}:
                raise FormatError(f"{metadata} has chunks that an extension encoded. Save it without one.")
            case {"fqn": str(key)} as at, {"relative_path": str(name), "offset": offset, "length": length}:
                stretch = Stretch(beside(name), *naturals((offset, length)))
                if stretch.offset + stretch.size > stretch.file.size:
                    raise MalformedError(f"{stretch.file} is cut short")
                places[key, None if at.get("offset") is None else naturals(at["offset"])] = stretch
            case _:
                raise MalformedError("a chunk has no place")
    # Otherwise one pickle could be parsed any number of times.
    if sum(at.size for at in places.values()) > sum(
        file.size for file in {at.file for at in places.values()}
    ):
        raise MalformedError("its chunks overlap")
    return places


def _tensors(label: str, listing: Any, places: _Places) -> Iterator[placed.Tensor]:
    chunks, left_out = 0, []
    for key, described in _made(listing).pairs:
        if not isinstance(key, str) or not key.isprintable():
            raise MalformedError("a key is no text")
        if name_of(_made(described).maker).endswith(".BytesStorageMetadata"):
            # Mostly a number, but a tuple of tensors is saved so too.
            saved = _saved_in(_place(places, key, None))
            left_out += saved.left_out
            for tensor in placed_tensors(label, saved):
                inner = f"{key}.{tensor.key}"
                yield tensor._replace(key=inner, name=inner.replace(".", "/"))
            continue
        fields = _fields(described)
        if (chunks := chunks + len(_made(fields.get("chunks")).items)) > MAX_PARTS:
            raise LimitError(f"A distributed checkpoint may have {MAX_PARTS} chunks.")
        yield _tensor(key, fields, places)
    warn_of_objects(label, left_out)


def _tensor(key: str, fields: dict[str, Any], places: _Places) -> placed.Tensor:
    name, shape, properties = key.replace(".", "/"), naturals(fields.get("size")), fields.get("properties")
    state = _made(properties).state
    dtype = name_of(state[0] if isinstance(state, tuple) and state else _fields(properties).get("dtype"))
    if (dtype := dtype.removeprefix("torch.")) not in ITEMSIZES or dtype in (STRING, VARIANT):
        return placed.unreadable(key, shape, f"its dtype {dtype:.40} has no array form", name)
    if 0 in shape:
        return placed.Tensor(key, dtype, shape, name=name)
    chunks = map(_fields, _made(fields["chunks"]).items)
    boxes = (Box(naturals(chunk.get("offsets")), naturals(chunk.get("sizes"))) for chunk in chunks)
    # Ranks beyond the last row hold nothing.
    parts = sorted({box for box in boxes if 0 not in box.shape})
    if fault := tiling_fault(shape, parts):
        raise MalformedError(f"the chunks of {key!r:.200} do not make up its shape {shape}: {fault}")
    values = {box: _Chunk(_place(places, key, box.offset), dtype) for box in parts}
    return placed.Tensor(key, dtype, shape, values, name)


def _place(places: _Places, key: str, offset: Shape | None) -> Stretch:
    if (key, offset) not in places:
        raise MalformedError(f"a chunk of {key!r:.200} has no place")
    return places[key, offset]


def _made(node: Any) -> Made:
    if not isinstance(node, Made):
        raise MalformedError("it lacks a part of its description")
    return node


def _fields(node: Any) -> dict[str, Any]:
    """Return the attributes of a dataclass, which has few."""
    return {name: value for name, value in _made(_made(node).state).pairs[:16] if isinstance(name, str)}
