"""Reading V2 checkpoints, which TensorFlow 1 and 2 both write, and which hold a SavedModel's variables.

The index gives each part of a tensor a range in a data file, and a checksum of that range. Every read is
verified, even one of a slice. A failed checksum may mean a flipped bit, or an index that was copied with the
data of another step, so the error tries to tell which.
"""

import functools
import itertools
import math
from collections.abc import Iterator

import google_crc32c
import numpy as np
from google.protobuf.message import DecodeError

from weightsvc._base.errors import CorruptionError, FormatError, LimitError, NotFoundError
from weightsvc._base.limits import MAX_HEADER_BYTES, MIB
from weightsvc._base.names import QUANTISED, SAVED_MODEL_METADATA, SERIALISED, abridge
from weightsvc._checkpoint.boxes import whole
from weightsvc._checkpoint.dtypes import STRING, VARIANT, Array, as_bytes
from weightsvc._checkpoint.reader import Entry, PartReader
from weightsvc._checkpoint.selection import Selection
from weightsvc._formats import unreadable
from weightsvc._formats.headers import read_whole
from weightsvc._formats.protobuf import read_varint
from weightsvc._formats.runs import RUN_BYTES, Run, read_selection
from weightsvc._formats.tensorflow import messages, paths
from weightsvc._formats.tensorflow.index import Index, IndexedTensor, Stored, read_index
from weightsvc._formats.tensorflow.object_graph import OBJECT_GRAPH_KEY, Naming, name_keys, own_names_in
from weightsvc._formats.tensorflow.state import serialised_entry
from weightsvc._formats.tensorflow.table import mask, unmask
from weightsvc._io.checksums import BLOCK_BYTES, CheckedBytes, MalformedError
from weightsvc._io.files import File, OpenFile

ORIGIN = "tensorflow"
_CHECKSUM_BYTES = 4
# The lengths of strings are checksummed as 32-bit numbers, whose varints are at most this long.
_MAX_LENGTH_BYTES = 5
# How much else is read to tell a flipped bit from the data of another step.
_DIAGNOSIS_BYTES = 64 * MIB
_DIAGNOSIS_PARTS = 100


class BundleReader(PartReader):
    def __init__(self, index_file: File) -> None:
        prefix = str(index_file)[: -len(paths.INDEX_SUFFIX)]
        super().__init__(prefix, (), origin=ORIGIN)
        index = read_index(index_file)
        self._data_files = _DataFiles(index_file, index)
        self._stored: dict[Entry, tuple[Stored, ...]] = {}
        # The first read of a large part verifies all of it. Keeping the result makes the next slice cheap.
        self._large_parts: dict[tuple[Entry, int], _Numbers | _Strings | _Variants] = {}

        graph = next((tensor for tensor in index.tensors if tensor.key == OBJECT_GRAPH_KEY), None)
        own_names = self._read_own_names(graph) if graph else {}
        namings = name_keys([tensor.key for tensor in index.tensors], own_names)
        self.entries = [
            self._add(tensor, naming) for tensor, naming in zip(index.tensors, namings, strict=True)
        ]
        for tensor in index.tensors:
            if tensor.dtype == VARIANT and len(tensor.parts) == 1:
                serialised = serialised_entry(tensor.key, tensor.shape)
                self._stored[serialised] = tensor.stored
                self.entries.append(serialised)

        self._keras_metadata = _keras_metadata_beside(index_file) if graph else None
        if self._keras_metadata:
            name = SAVED_MODEL_METADATA
            self.entries.append(Entry(name, name, STRING, (), (whole(()),), hidden=True))

    def read_part(self, entry: Entry, part: int, selection: Selection, out: Array) -> None:
        if entry.name == SAVED_MODEL_METADATA:
            out[()] = self._keras_metadata
            return
        stored = self._stored[entry][part]
        with self._data_files[stored.shard].reading(entry.name) as file:
            try:
                read_run = functools.partial(self._values_of(file, entry, part).read_run, file)
                read_selection(entry.parts[part].shape, entry.itemsize, selection, out, read_run)
            except MalformedError as fault:
                raise self._data_files.diagnose(file, stored, fault) from None

    def _add(self, tensor: IndexedTensor, naming: Naming) -> Entry:
        name, aliases, is_hidden = naming
        if tensor.is_quantised:
            aliases += (QUANTISED,)
        entry = Entry(name, tensor.key, tensor.dtype, tensor.shape, tensor.parts, aliases, is_hidden)
        self._stored[entry] = tensor.stored
        return entry

    def _values_of(self, file: OpenFile, entry: Entry, part: int) -> "_Numbers | _Strings | _Variants":
        if known := self._large_parts.get((entry, part)):
            return known
        stored, count = self._stored[entry][part], math.prod(entry.parts[part].shape)
        values: _Numbers | _Strings | _Variants
        if SERIALISED in entry.aliases:
            values = _Variants(file, stored, count)
        elif entry.dtype == STRING:
            values = _Strings(file, stored, count)
        else:
            values = _Numbers(stored)
        if stored.size > BLOCK_BYTES:
            return self._large_parts.setdefault((entry, part), values)
        return values

    def _read_own_names(self, graph: IndexedTensor) -> dict[str, str]:
        """Read the object graph, and return the names that it records for the variables, by their keys."""
        damaged = CorruptionError(f"The object graph of {self.label} cannot be parsed. Save it again.")
        if graph.dtype != STRING or graph.parts != (whole(()),):
            raise damaged
        size = graph.stored[0].size
        if size > MAX_HEADER_BYTES:
            raise LimitError(
                f"The object graph of {self.label} has {size} bytes; the limit is {MAX_HEADER_BYTES}."
            )
        entry = self._add(graph, Naming(graph.key, aliases=(), is_hidden=True))
        serialised = np.empty((), object)
        self.read_part(entry, 0, (), serialised)
        try:
            return own_names_in(serialised.item())
        except DecodeError:
            raise damaged from None


def _keras_metadata_beside(index: File) -> bytes | None:
    """Return the JSON in which Keras 2 describes the model of a SavedModel, or None if there is none.

    The weights can be read without it, so damage here is no error.
    """
    saved_model = index.folder.parent()
    if index.name != "variables.index" or saved_model is None:
        return None
    # TensorFlow 2.5 moved it out of the graph, into a file of its own.
    own_file = saved_model.file("keras_metadata.pb")
    file = own_file or saved_model.file("saved_model.pb")
    if file is None or file.size > MAX_HEADER_BYTES:
        return None
    try:
        if own_file:
            nodes = messages.KerasMetadata.FromString(read_whole(file)).nodes
            of_roots = [node.metadata for node in nodes if node.id == 0]
        else:
            graphs = messages.SavedModel.FromString(read_whole(file)).meta_graphs
            of_roots = [
                graph.objects.nodes[0].user_object.metadata for graph in graphs if graph.objects.nodes
            ]
    except DecodeError:
        return None
    return next(filter(None, of_roots), None)


# The data files.


class _DataFiles:
    """The data files by number. Each exists, and is long enough for all that the index places in it."""

    def __init__(self, index_file: File, index: Index) -> None:
        self._index_file = index_file
        self._index = index
        self._files: dict[int, File] = {}
        for tensor in index.tensors:
            for stored in tensor.stored:
                if stored.size:
                    self._check_holds(tensor.key, stored)

    def __getitem__(self, shard: int) -> File:
        return self._files[shard]

    def diagnose(self, file: OpenFile, stored: Stored, fault: MalformedError) -> CorruptionError:
        """Return the error for a part whose bytes are wrong, with the likeliest cause."""
        if failed_download := unreadable.failed_download(self._files[stored.shard]):
            return CorruptionError(f"Cannot {file.doing}: the file {failed_download}")
        failed, checked = self._verify_others(file, stored)
        if failed:
            return CorruptionError(
                f"Cannot {file.doing}: it fails verification ({fault}). So do {failed} of {checked} other "
                f"tensors tried: {self._index_file.name} is probably from another step than its data. "
                "Copy all files of one save again."
            )
        cause = "damaged" if checked else "damaged, or from another step than its index"
        return CorruptionError(f"Cannot {file.doing}: {fault}. The file is {cause}. Copy it again.")

    def _check_holds(self, key: str, stored: Stored) -> None:
        if stored.shard not in self._files:
            self._files[stored.shard] = self._find(key, stored.shard)
        file, end = self._files[stored.shard], stored.offset + stored.size
        if end <= file.size:
            return
        if failed_download := unreadable.failed_download(file):
            error_type = FormatError if file.size else CorruptionError
            raise error_type(f"{file}, which should hold {key!r}, {failed_download}")
        raise CorruptionError(
            f"{file} has {file.size} bytes, but {key!r} reaches to byte {end}. "
            f"It is cut short, or {self._index_file.name} is from another checkpoint: copy both again."
        )

    def _find(self, key: str, shard: int) -> File:
        folder = self._index_file.folder
        name = paths.data_name(self._index_file.name, shard, self._index.shard_count)
        file = folder.open(name)
        if isinstance(file, File):
            return file
        present = paths.data_names_beside(self._index_file)
        beside = f" Beside the index there is only {abridge(present)}." if present else ""
        raise NotFoundError(
            f"{folder.label_of(name)}, which holds {key!r}, is missing.{beside} Copy every file of the save."
        )

    def _verify_others(self, file: OpenFile, suspect: Stored) -> tuple[int, int]:
        """Verify some other parts in the suspect's file. Return how many failed, and how many were tried."""
        failed = checked = bytes_read = 0
        for stored in self._numeric_parts_in(suspect.shard):
            if checked == _DIAGNOSIS_PARTS:
                break
            if stored == suspect or bytes_read + stored.size > _DIAGNOSIS_BYTES:
                continue
            checked += 1
            bytes_read += stored.size
            try:
                CheckedBytes(stored.offset, stored.size, stored.crc).verify(file)
            except MalformedError:
                failed += 1
        return failed, checked

    def _numeric_parts_in(self, shard: int) -> Iterator[Stored]:
        for tensor in self._index.tensors:
            if tensor.dtype not in (STRING, VARIANT):
                yield from (stored for stored in tensor.stored if stored.shard == shard and stored.size)


# The values of one part, as they lie in a data file.


class _Numbers:
    """The elements in C order, little-endian."""

    def __init__(self, stored: Stored) -> None:
        self._bytes = CheckedBytes(stored.offset, stored.size, stored.crc)

    def read_run(self, file: OpenFile, run: Run, out: Array) -> None:
        self._bytes.read_into(file, run.first * out.itemsize, as_bytes(out))


class _Strings:
    """Every length as a varint, a checksum of the lengths, and then the bytes of every string."""

    def __init__(self, file: OpenFile, stored: Stored, count: int) -> None:
        # Where each string starts and the last one ends, counted from the checksum of the lengths.
        self._bounds = np.empty(count + 1, np.int64)
        self._bounds[0] = _CHECKSUM_BYTES
        decoded = length_bytes = crc = 0
        while decoded < count:
            remaining = count - decoded
            size = min(RUN_BYTES, remaining * _MAX_LENGTH_BYTES, stored.size - length_bytes)
            lengths, used = _decode_lengths(file.read(stored.offset + length_bytes, size), remaining)
            crc = google_crc32c.extend(crc, lengths.astype("<u4").tobytes())
            ends = self._bounds[decoded] + np.cumsum(lengths)
            self._bounds[decoded + 1 : decoded + 1 + len(ends)] = ends
            decoded += len(lengths)
            length_bytes += used
        if length_bytes + self._bounds[-1] != stored.size:
            raise MalformedError(f"the lengths of its strings do not add up to its {stored.size} bytes")
        start = stored.offset + length_bytes
        if unmask(int.from_bytes(file.read(start, _CHECKSUM_BYTES).data, "little")) != crc:
            raise MalformedError("the lengths of its strings fail their checksum")
        # The part's own checksum goes on from that of the lengths.
        self._bytes = CheckedBytes(start, stored.size - length_bytes, stored.crc, initial_crc=crc)

    def read_run(self, file: OpenFile, run: Run, out: Array) -> None:
        bounds = self._bounds[run.first : run.first + out.size + 1]
        data = np.empty(bounds[-1] - bounds[0], np.uint8)
        self._bytes.read_into(file, int(bounds[0]), data)
        view = data.data
        spans = itertools.pairwise((bounds - bounds[0]).tolist())
        out.reshape(-1)[:] = np.fromiter((bytes(view[start:end]) for start, end in spans), object, out.size)


class _Variants:
    """For each element its length as a varint, its serialised form, and the checksum so far."""

    def __init__(self, file: OpenFile, stored: Stored, count: int) -> None:
        data = file.read(stored.offset, stored.size).tobytes()
        self._elements: list[bytes] = []
        position = crc = 0
        for _ in range(count):
            length, start = read_varint(data, position)
            end = start + length
            position = end + _CHECKSUM_BYTES
            if position > len(data):
                raise MalformedError(f"the lengths of its elements add up to more than {len(data)} bytes")
            self._elements.append(data[start:end])
            checksum, crc = checksum_of_variant(self._elements[-1], crc)
            if checksum != data[end:position]:
                raise MalformedError("one of its elements fails its checksum")
        if crc != stored.crc:
            raise MalformedError("it fails its checksum")

    def read_run(self, file: OpenFile, run: Run, out: Array) -> None:
        out.reshape(-1)[:] = np.fromiter(self._elements[run.first : run.first + out.size], object, out.size)


def checksum_of_variant(element: bytes, crc: int) -> tuple[bytes, int]:
    """Return the checksum that follows an element of a variant tensor, and the tensor's CRC after both."""
    crc = google_crc32c.extend(crc, len(element).to_bytes(8, "little"))
    crc = google_crc32c.extend(crc, element)
    checksum = mask(crc).to_bytes(_CHECKSUM_BYTES, "little")
    return checksum, google_crc32c.extend(crc, checksum)


def _decode_lengths(data: Array, wanted: int) -> tuple[Array, int]:
    """Decode up to `wanted` varints at once. Return them, and the number of bytes that they took."""
    # The last byte of a varint is the one without its top bit.
    ends = np.flatnonzero(data < 0x80)[:wanted] + 1
    widths = np.diff(ends, prepend=0)
    if not ends.size or widths.max() > _MAX_LENGTH_BYTES:
        raise MalformedError("the length of a string has no end")
    starts = ends - widths
    lengths = np.zeros(ends.size, np.int64)
    for position in range(widths.max()):
        is_that_wide = widths > position
        seven_bits = data[starts[is_that_wide] + position] & 0x7F
        lengths[is_that_wide] |= seven_bits.astype(np.int64) << (7 * position)
    return lengths, int(ends[-1])
