"""The sorted table of keys and values in which TensorFlow keeps an index. The layout is LevelDB's:

data blocks | meta-index block | index block, which locates the data blocks | footer, which locates that
"""

from collections.abc import Iterator

import google_crc32c

from weightsvc._core.errors import CorruptionError, FormatError, LimitError
from weightsvc._core.limits import MAX_HEADER_BYTES
from weightsvc._formats import signatures
from weightsvc._formats.files import DataFile
from weightsvc._formats.tensorflow import snappy
from weightsvc._formats.tensorflow.encoding import MalformedError, read_varint, unmask

_FOOTER_BYTES = 48
# A block is followed by a byte that names its compression, and a checksum of both.
_TRAILER_BYTES = 5
_UNCOMPRESSED, _SNAPPY = 0, 1
# Compression and shared key prefixes let a table grow as it is read.
_MAX_DECODED_BYTES = 4 * MAX_HEADER_BYTES


def read_table(file: DataFile) -> Iterator[tuple[bytes, bytes]]:
    """Yield the keys in rising order, with their values. Raises MalformedError for damage within."""
    if file.size < _FOOTER_BYTES or not signatures.is_table(file):
        if verdict := signatures.stand_in(file):
            raise FormatError(f"{file.path} {verdict}")
        raise CorruptionError(
            f"{file.path} does not end as a TensorFlow index does. It is cut short at {file.size} bytes, "
            "or is another kind of file: copy it again."
        )
    if file.size > MAX_HEADER_BYTES:
        raise LimitError(f"The index {file.path} has {file.size} bytes; the limit is {MAX_HEADER_BYTES}.")
    with file.reading() as source:
        data = source.read(0, file.size).tobytes()
    return _Table(file, data).items()


class _Table:
    def __init__(self, file: DataFile, data: bytes) -> None:
        self._file = file
        self._data = data
        self._decoded_bytes = 0

    def items(self) -> Iterator[tuple[bytes, bytes]]:
        footer = self._data[-_FOOTER_BYTES:]
        *_, position = _read_handle(footer, 0)
        index_offset, index_size, _ = _read_handle(footer, position)
        previous_key, previous_end = None, 0
        for _, handle in self._entries(self._block(index_offset, index_size)):
            offset, size, _ = _read_handle(handle, 0)
            if offset < previous_end:
                raise MalformedError("its blocks overlap")
            previous_end = offset + size + _TRAILER_BYTES
            for key, value in self._entries(self._block(offset, size)):
                if previous_key is not None and key <= previous_key:
                    raise MalformedError("its keys are out of order")
                previous_key = key
                yield key, value

    def _block(self, offset: int, size: int) -> bytes:
        end = offset + size
        if end + _TRAILER_BYTES > len(self._data) - _FOOTER_BYTES:
            raise MalformedError(f"the block at byte {offset} reaches beyond the file")
        stored = int.from_bytes(self._data[end + 1 : end + _TRAILER_BYTES], "little")
        if google_crc32c.value(self._data[offset : end + 1]) != unmask(stored):
            raise MalformedError(f"the block at byte {offset} fails its checksum")
        block, compression = self._data[offset:end], self._data[end]
        if compression == _SNAPPY:
            self._count_decoded(snappy.decompressed_size(block))
            return snappy.decompress(block)
        if compression != _UNCOMPRESSED:
            raise MalformedError(f"the block at byte {offset} has the unknown compression {compression}")
        return block

    def _entries(self, block: bytes) -> Iterator[tuple[bytes, bytes]]:
        # A block ends in 32-bit offsets for binary search, and their count. A scan needs neither.
        end = len(block) - 4 * (int.from_bytes(block[-4:], "little") + 1)
        if end < 0:
            raise MalformedError("a block is shorter than its own index")
        key, position = b"", 0
        while position < end:
            shared, position = read_varint(block, position)
            unshared, position = read_varint(block, position)
            value_size, position = read_varint(block, position)
            value_start = position + unshared
            if shared > len(key) or value_start + value_size > end:
                raise MalformedError("an entry reaches beyond its block")
            self._count_decoded(shared)
            key = key[:shared] + block[position:value_start]
            position = value_start + value_size
            yield key, block[value_start:position]

    def _count_decoded(self, size: int) -> None:
        self._decoded_bytes += size
        if self._decoded_bytes > _MAX_DECODED_BYTES:
            raise LimitError(f"The index {self._file.path} unpacks to over {_MAX_DECODED_BYTES} bytes.")


def _read_handle(data: bytes, position: int) -> tuple[int, int, int]:
    """Return a block's offset and size, and the position after them."""
    offset, position = read_varint(data, position)
    size, position = read_varint(data, position)
    return offset, size, position
