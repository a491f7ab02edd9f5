"""Reading chunks. What describes a chunk is parsed at its first read, since there may be a million.

Usually each chunk is a file of `torch.save` within a data file. With `SerializationFormat.SAFETENSORS`, only
the plain values are. One safetensors file with all of the rank's tensors follows those, and the metadata
gives its start as the place of each tensor.
"""

import hashlib
from typing import NamedTuple

from weightsvc._base.errors import FormatError
from weightsvc._base.limits import MIB
from weightsvc._checkpoint.boxes import Shape
from weightsvc._checkpoint.dtypes import Array
from weightsvc._checkpoint.selection import Selection
from weightsvc._formats import safetensors
from weightsvc._formats.pytorch.reader import Saved, is_from_torch_save, read_saved, tensors_of
from weightsvc._formats.tensors import Tensor
from weightsvc._io.checksums import MalformedError
from weightsvc._io.files import File, Joined, Stretch

# A parsed chunk takes a few kilobytes.
_MAX_CACHED_CHUNKS = 16384
# The directory of a tensor's zip archive lies within so many bytes of the end.
_TAIL_BYTES = 2048
# In that directory, the entry of the pickle starts with this, and has its CRC 16 bytes further on.
_FIRST_ENTRY, _CRC_OFFSET = b"PK\x01\x02", 16


class Chunks:
    """The chunks of one checkpoint that have been parsed."""

    def __init__(self) -> None:
        self._saved: dict[Stretch, Tensor] = {}
        self._headers: dict[tuple[File, int], safetensors.Header] = {}

    def tensor_at(self, stretch: Stretch, key: str, offset: Shape) -> Tensor:
        """Return the tensor that is stored as the chunk of `key` at `offset`."""
        if tensor := self._saved.get(stretch):
            return tensor
        if header := self._header_at(stretch.file, stretch.offset):
            return _tensor_in(header, stretch.file, key, offset)
        tensors = list(tensors_of(read_chunk(stretch)))
        if len(tensors) != 1:
            raise MalformedError("a chunk is not one tensor")
        if len(self._saved) >= _MAX_CACHED_CHUNKS:
            self._saved.clear()
        self._saved[stretch] = tensors[0]
        return tensors[0]

    def fingerprint(self, stretch: Stretch, key: str, offset: Shape) -> bytes:
        """Return bytes that are equal for two chunks only if their values are."""
        if header := self._header_at(stretch.file, stretch.offset):
            _tensor_in(header, stretch.file, key, offset)
            start, end = header.spans[key]
            return digest_of(Stretch(stretch.file, stretch.offset + start, end - start))
        tail = _as_file(stretch).peek(max(stretch.size - _TAIL_BYTES, 0), _TAIL_BYTES)
        crc = tail.rfind(_FIRST_ENTRY) + _CRC_OFFSET
        # The directory has a CRC of the values, unless the writer was told to leave all CRCs zero.
        if crc >= _CRC_OFFSET and any(tail[crc : crc + 4]):
            return hashlib.sha256(tail).digest()
        return digest_of(stretch)

    def _header_at(self, file: File, start: int) -> safetensors.Header | None:
        """Return the header of the safetensors file that fills the rest of a data file, if there is one."""
        if (file, start) not in self._headers:
            rest = _as_file(Stretch(file, start, file.size - start))
            if not safetensors.FORMAT.recognises(rest):
                return None
            self._headers[file, start] = safetensors.read_tensors(rest)
        return self._headers[file, start]


def _tensor_in(header: safetensors.Header, file: File, key: str, offset: Shape) -> Tensor:
    if key not in header.tensors:
        raise MalformedError(f"{file} lacks a chunk of it")
    if header.offsets.get(key) != offset:
        raise FormatError(
            f"{file} lacks the chunk of {key!r} at {offset}. In the safetensors format, PyTorch keeps only "
            "one chunk of a tensor in each file. Save it again in the default format."
        )
    return header.tensors[key]


class Chunk(NamedTuple):
    """The values of one part."""

    chunks: Chunks
    stretch: Stretch
    key: str
    dtype: str
    offset: Shape

    def read(self, name: str, shape: Shape, selection: Selection, out: Array) -> None:
        tensor = self.chunks.tensor_at(self.stretch, self.key, self.offset)
        if (tensor.dtype, tensor.shape) != (self.dtype, shape):
            raise MalformedError("a chunk is not what the metadata says, so they are from different saves")
        assert tensor.values is not None
        assert not isinstance(tensor.values, dict)
        tensor.values.read(name, shape, selection, out)


def read_chunk(stretch: Stretch) -> Saved:
    """Parse a chunk that `torch.save` wrote."""
    file = _as_file(stretch)
    if not is_from_torch_save(file):
        raise MalformedError(f"what lies at byte {stretch.offset} of {file} is not from `torch.save`")
    return read_saved(file)


def digest_of(stretch: Stretch) -> bytes:
    digest = hashlib.sha256()
    with stretch.file.reading() as file:
        for done in range(0, stretch.size, MIB):
            digest.update(file.read(stretch.offset + done, min(MIB, stretch.size - done)).data)
    return digest.digest()


def _as_file(stretch: Stretch) -> File:
    return Joined(stretch.file.folder, stretch.file.name, [stretch])
