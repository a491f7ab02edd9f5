"""The manifest: everything about a version except its values.

It is stored as canonical JSON, whose digest is the version's. docs/storage.md describes the format. A
manifest is checked in full once, by `accept_manifest`, before it is stored, and its readers rely on that.
"""

import json
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from functools import cache, cached_property
from typing import Any, Generic, TypeVar
from weakref import WeakValueDictionary

import msgspec
from cachetools import LRUCache

from weightsvc._base.errors import FormatError, LimitError
from weightsvc._base.limits import MAX_MANIFEST_BYTES, MAX_PARTS, MIB
from weightsvc._base.names import check_name
from weightsvc._base.threads import ProcessLock
from weightsvc._checkpoint.attachments import check_metadata
from weightsvc._checkpoint.boxes import Box, Shape, tiling_fault, whole
from weightsvc._checkpoint.dtypes import DTYPES, STRING, VARIANT
from weightsvc._checkpoint.reader import Entry, Lookup, check_count, check_size
from weightsvc._registry.chunking import DIGEST_BYTES, ChunkGrid

FORMAT = 1
ENCODING = "raw"

# For each of a variable's parts, the digests of that part's chunks.
Digests = Sequence[Sequence[bytes]]

# The variables come last in a manifest, between these two. What comes before them is its head.
_VARIABLES, _END = b'"variables":[', b"]}"
# What decoding raises for JSON of the wrong structure.
_MALFORMED = (AttributeError, KeyError, RecursionError, TypeError, ValueError)


class _Variable(msgspec.Struct, gc=False):
    name: str
    dtype: str
    shape: Shape
    chunks: tuple[tuple[str, ...], ...]
    # It is empty for a variable of one part.
    parts: msgspec.Raw = msgspec.Raw()
    key: str | msgspec.UnsetType = msgspec.UNSET
    aliases: tuple[str, ...] = ()
    hidden: bool = False


class _Document(msgspec.Struct):
    format: int
    encoding: str
    origin: str | None
    metadata: msgspec.Raw
    variables: list[_Variable]


class _RawVariables(msgspec.Struct):
    variables: list[msgspec.Raw]


_DOCUMENT = msgspec.json.Decoder(_Document)
_PARTS = msgspec.json.Decoder(tuple[Box, ...])
_RAW_VARIABLES = msgspec.json.Decoder(_RawVariables)


class Manifest:
    """A decoded manifest, which never changes. `chunks` has the variables in order, with their digests."""

    def __init__(
        self, chunks: Mapping[Entry, Digests], metadata: Mapping[str, Any], origin: str | None
    ) -> None:
        self.chunks = chunks
        self.metadata = metadata
        self.origin = origin
        self.lookup = Lookup(chunks)
        self._entries = list(chunks)

    @property
    def entries(self) -> list[Entry]:
        return self._entries

    def peek(self, name: str) -> Entry | None:
        """Return the variable with this name if it can be found at once, with no search and no fetch."""
        return self.lookup.listed.get(name)

    def digests(self) -> Iterator[bytes]:
        return (digest for parts in self.chunks.values() for part in parts for digest in part)

    def digests_from(self, entry: Entry) -> Iterator[bytes]:
        """Yield the digests of a variable, and then of those after it that are known without a fetch."""
        for place in range(self._places[entry], len(self._entries)):
            for part in self.chunks[self._entries[place]]:
                yield from part

    @cached_property
    def _places(self) -> dict[Entry, int]:
        return {entry: place for place, entry in enumerate(self._entries)}

    def chunk_sizes(self) -> Iterator[tuple[Entry, bytes, int | None]]:
        """Yield every use of a chunk, with the size that it must have. That of strings is not known."""
        for entry, parts in self.chunks.items():
            itemsize = entry.itemsize
            for part, digests in zip(entry.parts, parts, strict=True):
                boxes = [part] if len(digests) == 1 else ChunkGrid(part.shape, itemsize).runs()
                for box, digest in zip(boxes, digests, strict=True):
                    size = math.prod(box.shape) * itemsize
                    yield entry, digest, None if entry.dtype == STRING else size


def encode_manifest(manifest: Manifest) -> bytes:
    document = {
        "format": FORMAT,
        "encoding": ENCODING,
        "origin": manifest.origin,
        "metadata": manifest.metadata,
        "variables": [_fields_of(entry, chunks) for entry, chunks in manifest.chunks.items()],
    }
    data = _canonical(document)
    if len(data) > MAX_MANIFEST_BYTES:
        raise LimitError(f"The manifest takes {len(data)} bytes; the limit is {MAX_MANIFEST_BYTES}.")
    return data


def decode_manifest(data: bytes) -> Manifest:
    """Decode a manifest that passed `accept_manifest` when it was stored."""
    try:
        document = _DOCUMENT.decode(data)
        if (document.format, document.encoding) == (FORMAT, ENCODING):
            # The metadata is left to `json`, since msgspec rounds integers beyond 64 bits.
            metadata = json.loads(bytes(document.metadata))
            return Manifest(_chunks_in(document.variables), metadata, document.origin)
    except (msgspec.DecodeError, RecursionError, ValueError):
        pass
    return _decode_leniently(data)


def encode_variable(entry: Entry, chunks: Digests) -> bytes:
    return _canonical(_fields_of(entry, chunks))


def decode_variable(data: bytes) -> tuple[Entry, Digests]:
    try:
        return _decode_variable(json.loads(data))
    except _MALFORMED as error:
        raise _malformed(error) from None


def head_size_of(data: bytes) -> int:
    """Return where the variables begin. The search runs from the end, since metadata may look like them."""
    return data.rfind(_VARIABLES) + len(_VARIABLES)


def decode_head(head: bytes) -> Manifest:
    """Decode the bytes before a manifest's variables, as a manifest that has none."""
    return decode_manifest(head + _END)


def lengths_in(data: bytes) -> tuple[int, list[int]] | None:
    """Return the lengths of the head and of each variable, or None if they cannot be told."""
    try:
        sizes = list(map(len, _RAW_VARIABLES.decode(data).variables))
    except msgspec.DecodeError:
        return None
    head = head_size_of(data)
    commas = len(sizes) - 1
    if head + sum(sizes) + commas + len(_END) != len(data):
        return None
    return head, sizes


def _chunks_in(variables: Sequence[_Variable]) -> dict[Entry, Digests]:
    # Variables share equal shapes, parts and dtypes. That, and tuples for lists, spare the garbage collector.
    shared_shape = cache(lambda shape: (shape, (whole(shape),)))
    shared_parts = cache(_PARTS.decode)
    shared_dtype = cache(str)
    from_hex = bytes.fromhex
    chunks: dict[Entry, Digests] = {}
    for found in variables:
        shape, single_part = shared_shape(found.shape)
        key = found.name if found.key is msgspec.UNSET else found.key
        parts = shared_parts(bytes(found.parts)) if found.parts else single_part
        entry = Entry(found.name, key, shared_dtype(found.dtype), shape, parts, found.aliases, found.hidden)
        if len(found.chunks) == 1 and len(found.chunks[0]) == 1:
            chunks[entry] = ((from_hex(found.chunks[0][0]),),)
        else:
            chunks[entry] = tuple(tuple(map(from_hex, part)) for part in found.chunks)
    return chunks


def _decode_leniently(data: bytes) -> Manifest:
    """Decode a manifest that msgspec refuses.

    This is slower. But it takes lone surrogates, and leaves wrong types to checks that can name the variable.
    """
    try:
        document = json.loads(data)
        if (document["format"], document["encoding"]) != (FORMAT, ENCODING):
            raise FormatError(
                f"The manifest has format {document['format']!r:.40} and encoding "
                f"{document['encoding']!r:.40}, but this weightsvc knows only format {FORMAT} "
                f"and encoding {ENCODING!r}. Upgrade weightsvc."
            )
        chunks = dict(map(_decode_variable, document["variables"]))
        return Manifest(chunks, document["metadata"], document["origin"])
    except _MALFORMED as error:
        raise _malformed(error) from None


def _malformed(error: Exception) -> FormatError:
    return FormatError(f"The manifest is malformed: {type(error).__name__}: {error}.")


def accept_manifest(data: bytes) -> Manifest:
    """Decode a manifest that is about to be stored, and check all that its readers will rely on."""
    manifest = decode_manifest(data)
    check_count(len(manifest.chunks))
    if not isinstance(manifest.origin, str | None):
        raise FormatError("The manifest's origin must be a string or null.")
    if check_metadata(manifest.metadata) != manifest.metadata:
        raise FormatError("The manifest's metadata has a number that is not finite. Store it as text.")
    names: set[str] = set()
    for entry, chunks in manifest.chunks.items():
        if check_name(entry.name) in names:
            raise FormatError(f"The manifest lists {entry.name!r} twice.")
        names.add(entry.name)
        check_variable(entry, chunks)
    # This catches unknown fields too, which would otherwise be stored and then ignored.
    if encode_manifest(manifest) != data:
        raise FormatError("The manifest is not in canonical form, or has fields that are not known.")
    return manifest


def check_variable(entry: Entry, chunks: Digests) -> None:
    """Raise unless a variable can be stored, and has as many digests as its parts have chunks."""
    _check_entry(entry)
    _check_chunks(entry, chunks)


def _canonical(document: Mapping[str, Any]) -> bytes:
    return json.dumps(document, separators=(",", ":"), sort_keys=True, allow_nan=False).encode()


def _fields_of(entry: Entry, chunks: Digests) -> dict[str, Any]:
    fields: dict[str, Any] = {"name": entry.name, "dtype": entry.dtype, "shape": entry.shape}
    fields["chunks"] = [[digest.hex() for digest in part] for part in chunks]
    if entry.parts != (whole(entry.shape),):
        fields["parts"] = entry.parts
    if entry.key != entry.name:
        fields["key"] = entry.key
    if entry.aliases:
        fields["aliases"] = entry.aliases
    if entry.hidden:
        fields["hidden"] = True
    return fields


def _decode_variable(fields: dict[str, Any]) -> tuple[Entry, Digests]:
    name, shape = fields["name"], tuple(fields["shape"])
    if "parts" in fields:
        parts = tuple(Box(tuple(offset), tuple(size)) for offset, size in fields["parts"])
    else:
        parts = (whole(shape),)
    aliases = tuple(fields.get("aliases", ()))
    entry = Entry(name, fields.get("key", name), fields["dtype"], shape, parts, aliases, "hidden" in fields)
    return entry, tuple(tuple(map(bytes.fromhex, part)) for part in fields["chunks"])


def _check_entry(entry: Entry) -> None:
    if not all(isinstance(text, str) for text in (entry.key, entry.dtype, *entry.aliases)):
        raise FormatError(f"The key, dtype and aliases of {entry.name!r} must be strings.")
    if entry.dtype not in DTYPES or entry.dtype == VARIANT:
        raise FormatError(f"{entry.name!r} has the dtype {entry.dtype!r:.40}, which cannot be stored.")
    if len(entry.parts) > MAX_PARTS:
        raise LimitError(f"{entry.name!r} has {len(entry.parts)} parts; the limit is {MAX_PARTS}.")
    if not _are_sizes([*entry.shape, *(number for part in entry.parts for side in part for number in side)]):
        raise FormatError(f"The shape and parts of {entry.name!r} must be non-negative integers.")
    check_size(entry.name, entry.dtype, entry.shape)
    if fault := tiling_fault(entry.shape, entry.parts):
        raise FormatError(f"The parts of {entry.name!r} do not tile it: {fault}.")


def _check_chunks(entry: Entry, chunks: Digests) -> None:
    shapes = [part.shape for part in entry.parts]
    counts = {shape: ChunkGrid(shape, entry.itemsize).count for shape in set(shapes)}
    expected = [counts[shape] for shape in shapes]
    if list(map(len, chunks)) != expected:
        raise FormatError(f"The chunks of {entry.name!r} do not match its parts, which need {sum(expected)}.")
    if any(len(digest) != DIGEST_BYTES for part in chunks for digest in part):
        raise FormatError(f"A chunk digest of {entry.name!r} is not {DIGEST_BYTES} bytes long.")


def _are_sizes(values: Sequence[Any]) -> bool:
    return set(map(type, values)) <= {int} and min(values, default=0) >= 0


# Keeping manifests in memory.

T = TypeVar("T")

_CACHE_BYTES = 320 * MIB
# No manifest counts as more than this share of the cache. So any two fit beside some small ones, and reading
# two large ones in turn does not parse each again and again.
_MAX_SHARE = 0.4
# The most memory that a stored byte takes once it is parsed. That includes where a variable's chunks lie.
_MEMORY_PER_VARIABLE_BYTE = 9
_MEMORY_PER_METADATA_BYTE = 24
_MEMORY_PER_MANIFEST = 2048


def footprint(stored_size: int, head_size: int) -> int:
    """Return the memory that a manifest may come to take. Its head is what precedes its variables."""
    for_variables = _MEMORY_PER_VARIABLE_BYTE * (stored_size - head_size)
    return _MEMORY_PER_MANIFEST + for_variables + _MEMORY_PER_METADATA_BYTE * head_size


class ManifestCache(Generic[T]):
    """Keeps the most recently used manifests parsed, within _CACHE_BYTES. Threads may share it."""

    def __init__(self) -> None:
        self._lock = ProcessLock()
        self._recent: LRUCache[Hashable, tuple[T, int]] = LRUCache(_CACHE_BYTES, lambda item: item[1])
        self._loading_locks: WeakValueDictionary[Hashable, ProcessLock] = WeakValueDictionary()

    def peek(self, key: Hashable) -> T | None:
        with self._lock:
            try:
                return self._recent[key][0]
            except KeyError:
                return None

    def get(self, key: Hashable, load: Callable[[], tuple[T, int]]) -> T:
        """Return the value for a key. If it is absent, `load` gives it, with its footprint.

        Threads that ask for one key at the same time share one call of `load`.
        """
        if (value := self.peek(key)) is not None:
            return value
        with self._lock:
            loading = self._loading_locks.setdefault(key, ProcessLock())
        with loading:
            value = self.peek(key)
            if value is None:
                value, size = load()
                with self._lock:
                    self._recent[key] = value, min(size, int(self._recent.maxsize * _MAX_SHARE))
        return value

    def clear(self) -> None:
        with self._lock:
            self._recent.clear()
