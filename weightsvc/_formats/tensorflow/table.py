"""Reading and writing the sorted table of keys and values that is a V2 index, or a whole V1 checkpoint.

The layout is LevelDB's. First come the data blocks, then a meta-index block that is empty, then an index
block that locates the data blocks, and last a footer that locates those two.
"""

import contextlib
import itertools
import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import cramjam
import google_crc32c

from weightsvc._base.errors import CorruptionError, FormatError, LimitError
from weightsvc._base.limits import MAX_HEADER_BYTES
from weightsvc._formats import unreadable
from weightsvc._formats.protobuf import read_varint, varint
from weightsvc._formats.tensorflow import paths
from weightsvc._io.checksums import MalformedError
from weightsvc._io.files import File, OpenFile

_FOOTER_BYTES = 48
# A block is followed by a byte that names its compression, and a checksum of both.
TRAILER_BYTES = 5
UNCOMPRESSED, _SNAPPY = 0, 1
# Compression and shared key prefixes let a table grow as it is read.
_MAX_DECODED_BYTES = 4 * MAX_HEADER_BYTES
MAX_SNAPPY_EXPANSION = 32
_ENTRIES_PER_WRITTEN_BLOCK = 1000
_MASK_DELTA = 0xA282EAD8
_UINT32 = 0xFFFFFFFF


class Handle(NamedTuple):
    """Where a block lies, without its trailer."""

    offset: int
    size: int


def mask(crc: int) -> int:
    """Return a CRC-32C as TensorFlow stores it everywhere: rotated, and with a constant added."""
    return ((crc >> 15 | crc << 17) + _MASK_DELTA) & _UINT32


def unmask(stored: int) -> int:
    rotated = (stored - _MASK_DELTA) & _UINT32
    return (rotated >> 17 | rotated << 15) & _UINT32


# Reading.


def read_table(file: File) -> Iterator[tuple[bytes, bytes]]:
    """Yield the keys in rising order, with their values. Raise MalformedError for damage inside."""
    if file.size < _FOOTER_BYTES or not paths.is_table(file):
        if failed_download := unreadable.failed_download(file):
            raise FormatError(f"{file} {failed_download}")
        raise CorruptionError(
            f"{file} does not end as a TensorFlow index does. It is cut short at {file.size} bytes, "
            "or is another kind of file: copy it again."
        )
    if file.size > MAX_HEADER_BYTES:
        raise LimitError(f"The index {file} has {file.size} bytes; the limit is {MAX_HEADER_BYTES}.")
    previous, decoded = None, 0
    with file.reading() as source:
        for _, handle in list_blocks(source):
            for key, value in entries_in(read_block(source, handle)):
                if previous is not None and key <= previous:
                    raise MalformedError("its keys are out of order")
                previous = key
                decoded += len(key) + len(value)
                if decoded > _MAX_DECODED_BYTES:
                    raise LimitError(f"The index {file} unpacks to over {_MAX_DECODED_BYTES} bytes.")
                yield key, value


def list_blocks(file: OpenFile) -> list[tuple[bytes, Handle]]:
    """Return for each data block an upper bound on its keys, and its handle."""
    if file.size < _FOOTER_BYTES:
        raise MalformedError("it is shorter than its footer")
    footer = file.read(file.size - _FOOTER_BYTES, _FOOTER_BYTES).tobytes()
    _, after_meta_index = _read_handle(footer, 0)
    index, _ = _read_handle(footer, after_meta_index)
    blocks, end = [], 0
    for bound, encoded in entries_in(read_block(file, index)):
        handle, _ = _read_handle(encoded, 0)
        if handle.offset < end:
            raise MalformedError("its blocks overlap")
        end = _end_of(file, handle)
        blocks.append((bound, handle))
    return blocks


def read_block(file: OpenFile, handle: Handle) -> bytes:
    """Return a block, verified and unpacked."""
    data = file.read(handle.offset, _end_of(file, handle) - handle.offset)
    if google_crc32c.extend(0, data[:-4]) != unmask(int.from_bytes(data[-4:], "little")):
        raise MalformedError(f"the block at byte {handle.offset} fails its checksum")
    block, compression = data[: handle.size].tobytes(), data[handle.size]
    if compression == _SNAPPY:
        with contextlib.suppress(cramjam.DecompressionError):
            if cramjam.snappy.decompress_raw_len(block) <= MAX_SNAPPY_EXPANSION * len(block):
                return bytes(cramjam.snappy.decompress_raw(block))
    if compression != UNCOMPRESSED:
        raise MalformedError(f"the block at byte {handle.offset} cannot be unpacked")
    return block


def entries_in(block: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Yield a block's keys and values. Each key is stored as what it adds to a prefix of the one before."""
    end = len(block) - restart_bytes(block[-4:])
    if end < 0:
        raise MalformedError("a block is shorter than its own index")
    key, position, shared_bytes = b"", 0, 0
    while position < end:
        shared, position = read_varint(block, position)
        unshared, position = read_varint(block, position)
        value_size, position = read_varint(block, position)
        value_start = position + unshared
        shared_bytes += shared
        if shared > len(key) or value_start + value_size > end or shared_bytes > _MAX_DECODED_BYTES:
            raise MalformedError("an entry reaches beyond its block")
        key = key[:shared] + block[position:value_start]
        position = value_start + value_size
        yield key, block[value_start:position]


def restart_bytes(last_four_bytes: bytes) -> int:
    """Return the size of what follows a block's entries: 32-bit offsets to search from, and their count."""
    return 4 * (int.from_bytes(last_four_bytes, "little") + 1)


def _end_of(file: OpenFile, handle: Handle) -> int:
    """Return where a block's trailer ends. Raise if that is not before the footer."""
    end = handle.offset + handle.size + TRAILER_BYTES
    if end > file.size - _FOOTER_BYTES:
        raise MalformedError(f"the block at byte {handle.offset} reaches beyond the file")
    return end


def _read_handle(data: bytes, position: int) -> tuple[Handle, int]:
    offset, position = read_varint(data, position)
    size, position = read_varint(data, position)
    return Handle(offset, size), position


# Writing.


def encode_table(records: Mapping[bytes, bytes]) -> bytes:
    table = bytearray()
    ordered = sorted(records.items())
    index = []
    for start in range(0, len(ordered), _ENTRIES_PER_WRITTEN_BLOCK):
        entries = ordered[start : start + _ENTRIES_PER_WRITTEN_BLOCK]
        last_key, _ = entries[-1]
        index.append((last_key, _append_block(table, entries)))
    meta_index_handle = _append_block(table, [])
    index_handle = _append_block(table, index)
    handles = (meta_index_handle + index_handle).ljust(_FOOTER_BYTES - len(paths.TABLE_MAGIC), b"\0")
    return bytes(table) + handles + paths.TABLE_MAGIC


def _append_block(table: bytearray, entries: Sequence[tuple[bytes, bytes]]) -> bytes:
    """Append an uncompressed block and its trailer to a table, and return the block's encoded handle."""
    # No key is stored as a prefix of another, so a search may start at any entry.
    encoded = [varint(0) + varint(len(key)) + varint(len(value)) + key + value for key, value in entries]
    starts = list(itertools.accumulate(map(len, encoded[:-1]), initial=0))
    block = b"".join(encoded) + struct.pack(f"<{len(starts) + 1}I", *starts, len(starts))
    handle = varint(len(table)) + varint(len(block))
    checked = block + bytes([UNCOMPRESSED])
    table.extend(checked + struct.pack("<I", mask(google_crc32c.value(checked))))
    return handle
