"""Reading a file that `torch.save` wrote, in either of its two layouts.

The zip layout has `NAME/data.pkl`, and each storage as `NAME/data/KEY`. The legacy layout is five pickles and
then the storages, one after another. TorchScript has the zip layout, with its classes under `NAME/code`.
"""

import contextlib
import functools
import io
import re
import warnings
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from weightsvc._base.errors import CorruptionError, FormatError, LimitError
from weightsvc._base.names import NEST, abridge
from weightsvc._checkpoint.boxes import Shape
from weightsvc._checkpoint.dtypes import ITEMSIZES, Array
from weightsvc._checkpoint.nests import ABSENT, encode_nest, has_plain_values, merge_nests
from weightsvc._checkpoint.reader import Reader
from weightsvc._checkpoint.selection import Selection
from weightsvc._formats.headers import parsing, read_whole
from weightsvc._formats.pytorch.calls import Components, PickledTensor
from weightsvc._formats.pytorch.contents import Contents, contents_of
from weightsvc._formats.pytorch.pickles import PickledObject, read_pickle
from weightsvc._formats.runs import read_strided
from weightsvc._formats.tensors import (
    PACKED_BITS,
    Packed,
    Tensor,
    TensorReader,
    Values,
    escape,
    in_memory,
    variant,
)
from weightsvc._io.archives import open_zip
from weightsvc._io.checksums import MalformedError
from weightsvc._io.files import File, Folder, Stretch

ORIGIN = "pytorch"
_PICKLE = "data.pkl"
_HEAD_BYTES = 512
# A zip archive whose first member is the pickle.
_START_OF_ZIP = re.compile(rb"(?s)PK\x03\x04.{26}[^\0/]*/data\.pkl")
# PyTorch's magic number, as a pickle of protocol 2 or later.
_START_OF_LEGACY = re.compile(
    rb"(?s)\x80[\x02-\x05](\x95.{8})?\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"
)
# In the legacy layout each storage follows its number of elements, which is always little-endian.
_COUNT_BYTES = 8


class Saved(NamedTuple):
    """What one call of `torch.save` wrote."""

    label: str
    contents: Contents
    # Where each storage lies, by its key.
    storages: dict[str, Stretch]


def is_from_torch_save(file: File) -> bool:
    head = file.peek(0, _HEAD_BYTES)
    return bool(_START_OF_ZIP.match(head) or _START_OF_LEGACY.match(head))


def pickle_among(paths: Iterable[str]) -> str | None:
    """Return the path of the pickle among those of an archive's members, or None."""
    for path in paths:
        if path.partition("/")[2] == _PICKLE:
            return path
    return None


def read_saved(place: File | Folder) -> Saved:
    """Parse a file, or an archive that is already open. No values are read."""
    with parsing(place, "PyTorch file"):
        if isinstance(place, Folder):
            return _read_zip(place)
        if _START_OF_LEGACY.match(place.peek(0, _HEAD_BYTES)):
            return _read_legacy(place)
        return _read_zip(open_zip(place))


def _read_zip(archive: Folder) -> Saved:
    members = archive.files()
    pickle_path = pickle_among(members)
    if pickle_path is None:
        raise MalformedError("it does not list its pickle")
    prefix = pickle_path.removesuffix(_PICKLE)
    byte_order = members.get(f"{prefix}byteorder")
    if byte_order and byte_order.peek(0, 6) != b"little":
        raise FormatError(
            f"{archive} was saved on a big-endian machine. Load it in PyTorch, and save it again."
        )

    pickled = read_whole(members[pickle_path], f"The pickle in {archive}")
    code = archive.folder(f"{prefix}code")
    contents = contents_of(read_pickle(io.BytesIO(pickled), archive), archive, code.files() if code else {})
    if code and not contents.tensors:
        raise FormatError(
            f"{archive} is TorchScript without parameters or buffers. If it was frozen, or traced as a "
            "function, its weights are nameless constants: save the module before that step."
        )
    storages = {}
    for key in contents.storages:
        if member := members.get(f"{prefix}data/{key}"):
            storages[key] = Stretch(member, 0, member.size)
    return Saved(str(archive), contents, storages)


def _read_legacy(file: File) -> Saved:
    with file.reading() as source, source.stream() as stream:
        # The first three pickles are the magic number, the layout's version and facts about the machine.
        *_, root, storage_keys = (read_pickle(stream, file) for _ in range(5))
        contents = contents_of(root, file, {})
        keys = storage_keys.items if isinstance(storage_keys, PickledObject) else []
        storages = {}
        offset = stream.tell()
        for key in keys:
            if not isinstance(key, str) or key not in contents.storages:
                raise MalformedError("it lists a storage that nothing uses")
            storage = contents.storages[key]
            start = offset + _COUNT_BYTES
            if start + storage.size > file.size:
                raise MalformedError("it is cut short")
            count = int.from_bytes(source.read(offset, _COUNT_BYTES).data, "little")
            if count * ITEMSIZES[storage.dtype] != storage.size:
                raise MalformedError("a storage has another size than its pickle says")
            storages[key] = Stretch(file, start, storage.size)
            offset = start + storage.size
    return Saved(str(file), contents, storages)


def reader_of(label: str, files: Sequence[Saved]) -> Reader:
    """Return the reader of a checkpoint that is one file, or several shards."""
    tensors = [tensor for saved in files for tensor in tensors_of(saved)]
    other_classes = [name for saved in files for name in saved.contents.other_classes]
    if not tensors and not all(map(_is_plain_state, files)):
        if other_classes:
            raise FormatError(
                f"{label} holds no tensors outside objects that only their own code could rebuild: "
                f"{abridge(other_classes)}. weightsvc runs no code from a file. Save a `state_dict()`."
            )
        raise FormatError(f"{label} is a PyTorch file that holds no tensors and no plain values.")
    warn_of_objects(label, other_classes)
    storage = (stretch for saved in files for stretch in saved.storages.values())
    return TensorReader(label, ORIGIN, tensors, storage, hidden=hidden_tensors(files))


def hidden_tensors(files: Sequence[Saved], *other_nests: Any) -> list[Tensor]:
    """Return one nest for the files and any other nests, and a variant for each thing that a copy loses."""
    # The losses are hidden, since the tensors themselves are whole, and so can be restored.
    losses = [
        variant(escape(key.replace(".", "/")), (), why)
        for saved in files
        for key, why in saved.contents.losses.items()
    ]
    nests = [*other_nests, *(saved.contents.nest for saved in files)]
    nest = ABSENT if any(each is ABSENT for each in nests) else functools.reduce(merge_nests, nests)
    return [*losses, _tensor_for_nest(nest)]


def _is_plain_state(saved: Saved) -> bool:
    """Tell whether a file has plain values and no tensors anywhere, as a scheduler's state does."""
    return not saved.contents.storages and has_plain_values(saved.contents.nest)


def _tensor_for_nest(nest: Any) -> Tensor:
    """Return the hidden variable that holds a nest. One that is ABSENT or too large only stops a push."""
    if nest is not ABSENT:
        with contextlib.suppress(LimitError):
            return in_memory(NEST, encode_nest(nest))
    return variant(NEST, (), "the plain values are too many, or nested too deeply")


def warn_of_objects(label: str, class_names: list[str]) -> None:
    """Warn that objects of these classes are left out, if there are any."""
    if class_names:
        listed = abridge(list(dict.fromkeys(class_names)))
        warnings.warn(f"Objects in {label} that are no tensors are left out: {listed}.", stacklevel=2)


def tensors_of(saved: Saved) -> Iterator[Tensor]:
    """Yield each tensor of the pickle, or each of its components, joined with the place of its storage."""
    for key, pickled in saved.contents.tensors.items():
        if isinstance(pickled, Components):
            for leaf, component in pickled.parts.items():
                yield _tensor(saved, f"{key}.{leaf}", component)
        else:
            yield _tensor(saved, key, pickled)


def _tensor(saved: Saved, key: str, pickled: PickledTensor | Array) -> Tensor:
    name = key.replace(".", "/")
    if not isinstance(pickled, PickledTensor):
        return in_memory(key, pickled, name)
    values: Values | None = None
    if storage := pickled.storage:
        stretch = saved.storages.get(storage.key)
        if stretch is None or stretch.size < storage.size:
            raise CorruptionError(f"{saved.label} lacks values of {key!r:.200}. Copy it again.")
        start = stretch.offset + storage.start
        if pickled.dtype in PACKED_BITS:
            values = Packed(stretch.file, start, PACKED_BITS[pickled.dtype])
        else:
            values = View(stretch.file, start, pickled)
    return Tensor(
        key, pickled.dtype, pickled.shape, values, name, pickled.is_quantised, pickled.why_unreadable
    )


class View(NamedTuple):
    """The values of a tensor, which is a view of a storage with an offset and strides of its own."""

    file: File
    storage_offset: int
    tensor: PickledTensor

    def read(self, name: str, shape: Shape, selection: Selection, out: Array) -> None:
        offset = self.storage_offset + self.tensor.offset * out.itemsize
        with self.file.reading(name) as file:
            read_strided(file, offset, shape, self.tensor.strides, selection, out)
        if self.tensor.is_conjugate and out.dtype.kind == "c":
            np.conjugate(out, out=out)
        if self.tensor.is_negative:
            np.negative(out, out=out)
