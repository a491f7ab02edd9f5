"""The two ways in which `torch.save` lays out a pickle and its storages."""

import io
from typing import NamedTuple

from weightsvc._base.errors import FormatError, LimitError
from weightsvc._base.limits import MAX_HEADER_BYTES
from weightsvc._checkpoint.dtypes import ITEMSIZES
from weightsvc._formats.pytorch.contents import contents_of
from weightsvc._formats.pytorch.pickles import Made, read_pickle
from weightsvc._formats.pytorch.tensors import Tensor
from weightsvc._io.checksums import MalformedError
from weightsvc._io.files import File, Folder, Stretch

PICKLE = "data.pkl"
_COUNT_BYTES = 8


class Saved(NamedTuple):
    tensors: dict[str, Tensor]
    # By the keys of the storages.
    places: dict[str, Stretch]
    left_out: list[str]


def read_archive(folder: Folder) -> Saved:
    files = folder.files()
    prefix = next(name for name in files if name.partition("/")[2] == PICKLE).removesuffix(PICKLE)
    if (order := files.get(f"{prefix}byteorder")) and order.peek(0, 6) != b"little":
        raise FormatError(
            f"{folder} was saved on a big-endian machine. Load it in PyTorch, and save it again."
        )
    if (pickle := files[prefix + PICKLE]).size > MAX_HEADER_BYTES:
        raise LimitError(f"The pickle in {folder} is beyond the limit of {MAX_HEADER_BYTES} bytes.")
    with pickle.reading() as source:
        contents = contents_of(read_pickle(io.BytesIO(source.read(0, pickle.size).data), folder), folder)
    stored = {key: files.get(f"{prefix}data/{key}") for key in contents.storages}
    places = {key: Stretch(file, 0, file.size) for key, file in stored.items() if file}
    return Saved(contents.tensors, places, contents.left_out)


def read_legacy(file: File) -> Saved:
    """Five pickles, and then each storage after its number of elements, always little-endian."""
    with file.reading() as source, source.stream() as stream:
        *_, root, keys = (read_pickle(stream, file) for _ in range(5))
        contents, places, offset = contents_of(root, file), {}, stream.tell()
        for key in keys.items if isinstance(keys, Made) else ():
            if not isinstance(key, str) or (storage := contents.storages.get(key)) is None:
                raise MalformedError("it lists a storage that nothing uses")
            if offset + _COUNT_BYTES + storage.size > file.size:
                raise MalformedError("it is cut short")
            if (
                int.from_bytes(source.read(offset, _COUNT_BYTES).data, "little") * ITEMSIZES[storage.dtype]
                != storage.size
            ):
                raise MalformedError("a storage has another size than its pickle says")
            places[key] = Stretch(file, offset + _COUNT_BYTES, storage.size)
            offset += _COUNT_BYTES + storage.size
    return Saved(contents.tensors, places, contents.left_out)
