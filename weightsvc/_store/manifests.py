"""Storing and loading manifests, and keeping the recent ones parsed.

A manifest with many variables is stored with an index, a hash table that says where in the manifest each
name's variable lies. With it, a reader fetches single variables. An index only saves time: where it is absent
or damaged, the whole manifest is read. docs/storage.md describes its format.
"""

import contextlib
import struct
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from xxhash import xxh3_64_intdigest

from weightsvc._base.errors import (
    AccessError,
    CorruptionError,
    DiskFullError,
    NotFoundError,
    UnavailableError,
)
from weightsvc._checkpoint.dtypes import Array
from weightsvc._checkpoint.reader import spellings_of
from weightsvc._registry.chunking import digest_of
from weightsvc._registry.lazy_manifest import (
    LAZY_FROM_VARIABLES,
    LazyManifest,
    NoExcerptError,
    lookups_worth_making,
)
from weightsvc._registry.manifest import (
    Manifest,
    ManifestCache,
    decode_head,
    decode_manifest,
    footprint,
    head_size_of,
    lengths_in,
)
from weightsvc._store import layout
from weightsvc._store.blobs import Blobs
from weightsvc._store.packs import Chain

# Given a digest, it returns the key of the blob that holds that manifest now, if a version still has it.
KeyOf = Callable[[str], str | None]


@dataclass
class Loaded:
    """A manifest in memory, with what its readers have learnt from the catalog."""

    manifest: Manifest
    # Where its chunks were last seen. A stale location fails verification, and is then looked up again.
    locations: dict[bytes, Chain] = field(default_factory=dict)


class Manifests:
    """The manifests of one registry. In each method, `key` names the blob, and `label` is MODEL:NUMBER."""

    def __init__(self, blobs: Blobs, key_of: KeyOf) -> None:
        self._blobs = blobs
        self._key_of = key_of
        self._parsed: ManifestCache[Loaded] = ManifestCache()

    def write(self, key: str, digest: str, manifest: Manifest, data: bytes) -> None:
        """Store a manifest, whose encoding is `data`, and its index if it needs one."""
        self._blobs.put(key, [data])
        if index := _encode_index(manifest, data, digest):
            self._blobs.put(layout.index_key(key), [index])

    def read(self, key: str, digest: str, label: str) -> bytes:
        """Return a manifest's bytes, verified against its digest."""
        return _read_verified(self._blobs, key, digest, label)

    def load(self, key: str, digest: str, label: str, variables: int = 0) -> Loaded:
        """Return a parsed manifest. If it has many `variables`, it is read only as far as it is used."""

        def load() -> tuple[Loaded, int]:
            if variables >= LAZY_FROM_VARIABLES:
                with contextlib.suppress(NoExcerptError):
                    index = _Index(self._blobs, key, digest)
                    source = _IndexedSource(self._blobs, index, key, digest, label, self._key_of)
                    lookups = lookups_worth_making(variables, is_local=self._blobs.is_local)
                    loaded = Loaded(LazyManifest(source, lookups))
                    return loaded, footprint(index.manifest_size, index.head_size)
            data = self.read(key, digest, label)
            return Loaded(decode_manifest(data)), footprint(len(data), head_size_of(data))

        return self._parsed.get(_cache_key(digest, label), load)

    def recall(self, digest: str, label: str) -> Loaded | None:
        """Return a manifest only if it is in memory."""
        return self._parsed.peek(_cache_key(digest, label))

    def mend_index(self, key: str, digest: str, label: str, manifest: Manifest) -> None:
        """Write an index again if it is absent or damaged. Where that fails, the version is only slower."""
        if len(manifest.lookup.listed) < LAZY_FROM_VARIABLES:
            return
        with contextlib.suppress(AccessError, CorruptionError, DiskFullError, UnavailableError):
            index = _encode_index(manifest, self.read(key, digest, label), digest)
            if index is None:
                return
            with contextlib.suppress(NotFoundError):
                if self._blobs.get(layout.index_key(key)) == index:
                    return
            self._blobs.put(layout.index_key(key), [index])


def _cache_key(digest: str, label: str) -> tuple[str, str]:
    # Models share no manifest: a lazy one names its model in errors, which another token may not see.
    model = label.partition(":")[0]
    return model, digest


def _read_verified(blobs: Blobs, key: str, digest: str, label: str) -> bytes:
    try:
        data = blobs.get(key)
    except NotFoundError as error:
        raise CorruptionError(f"The manifest of {label} is missing. {error}") from None
    if digest_of(data).hex() != digest:
        raise CorruptionError(
            f"The manifest of {label} is damaged: {key} does not match its digest. "
            "Push the same weights, with the same metadata, to heal it."
        )
    return data


@dataclass
class _IndexedSource:
    """The `Source` of a lazy manifest that has an index."""

    blobs: Blobs
    index: "_Index"
    key: str
    digest: str
    label: str
    key_of: KeyOf

    def variable(self, name: str) -> bytes | None:
        return self.index.variable(name)

    def head(self) -> Manifest:
        return decode_head(self.index.head())

    def whole(self) -> Manifest:
        while True:
            try:
                return decode_manifest(_read_verified(self.blobs, self.key, self.digest, self.label))
            except CorruptionError:
                # Since the version was opened, it may have been healed, or deleted and freed.
                current_key = self.key_of(self.digest)
                if current_key == self.key:
                    raise
                if current_key is None:
                    raise NotFoundError(
                        f"The manifest of {self.label} is no longer stored. Was the version deleted?"
                    ) from None
                self.key = current_key


# An index is a row of records: its header, and then pages of equal size. A checksum follows each record.

_MAGIC = b"WSVCIDX1"
_HEADER = struct.Struct("<8s32sQQQQQ")
_SUM = struct.Struct("<Q")
# The hash of a name, and the offset, size and checksum of its variable's JSON in the manifest.
_ROW = np.dtype([("name", "<u8"), ("offset", "<u4"), ("size", "<u4"), ("sum", "<u8")])
_NAMES_PER_PAGE = 64


class _Header(NamedTuple):
    magic: bytes
    digest: bytes
    manifest_size: int
    head_size: int
    head_sum: int
    pages: int
    rows_per_page: int


def _encode_index(manifest: Manifest, data: bytes, digest: str) -> bytes | None:
    """Return the index of a manifest, or None if it needs none or cannot have one."""
    if len(manifest.lookup.listed) < LAZY_FROM_VARIABLES:
        return None
    lengths = lengths_in(data)
    if lengths is None:
        return None
    head_size, sizes = lengths
    seed, view = _seed_of(digest), memoryview(data)

    excerpts = {}
    offset = head_size
    for entry, size in zip(manifest.entries, sizes, strict=True):
        excerpts[entry] = offset, size, xxh3_64_intdigest(view[offset : offset + size], seed)
        offset += size + len(",")
    names = manifest.lookup.claims()
    rows = np.array([(_hash_of(name, seed), *excerpts[entry]) for name, entry in names.items()], _ROW)
    if len(np.unique(rows["name"])) < len(rows):
        # Two names have the same hash.
        return None

    pages = _sort_into_pages(rows)
    head_sum = xxh3_64_intdigest(view[:head_size], seed)
    header = _HEADER.pack(_MAGIC, bytes.fromhex(digest), len(data), head_size, head_sum, *pages.shape)
    records = [header, *(page.tobytes() for page in pages)]
    return b"".join(record + _sum_of(record, number, seed) for number, record in enumerate(records))


def _sort_into_pages(rows: Array) -> Array:
    """Put each row on the page that its hash selects. Zeros fill each page up to the size of the fullest."""
    count = -(-len(rows) // _NAMES_PER_PAGE)
    page_of_row = (rows["name"] % np.uint64(count)).astype(np.int64)
    filled = np.bincount(page_of_row, minlength=count)
    pages = np.zeros((count, filled.max()), _ROW)
    is_used = np.arange(pages.shape[1]) < filled[:, None]
    pages[is_used] = rows[np.argsort(page_of_row, kind="stable")]
    return pages


class _Index:
    """Reads excerpts of a manifest. Anything absent or damaged, in either blob, raises NoExcerptError."""

    def __init__(self, blobs: Blobs, manifest_key: str, digest: str) -> None:
        self._blobs = blobs
        self._manifest_key = manifest_key
        self._seed = _seed_of(digest)
        self._header = _Header(*_HEADER.unpack(self._read_record(0, 0, _HEADER.size)))
        if self._header.magic != _MAGIC or self._header.digest != bytes.fromhex(digest):
            raise NoExcerptError
        self.manifest_size = self._header.manifest_size
        self.head_size = self._header.head_size

    def variable(self, name: str) -> bytes | None:
        """Return the JSON of the variable with this name, key or alias, or None if there is none."""
        page_size = self._header.rows_per_page * _ROW.itemsize
        for spelling in spellings_of(name):
            hashed = _hash_of(spelling, self._seed)
            page = hashed % self._header.pages
            start = _HEADER.size + _SUM.size + page * (page_size + _SUM.size)
            rows = np.frombuffer(self._read_record(page + 1, start, page_size), _ROW)
            if matching := rows[rows["name"] == np.uint64(hashed)].tolist():
                _, offset, size, checksum = matching[0]
                return self._read_excerpt(offset, size, checksum)
        return None

    def head(self) -> bytes:
        """Return the manifest up to its first variable."""
        return self._read_excerpt(0, self.head_size, self._header.head_sum)

    def _read_record(self, number: int, offset: int, size: int) -> bytes:
        data = self._read(layout.index_key(self._manifest_key), offset, size + _SUM.size)
        if _sum_of(data[:size], number, self._seed) != data[size:]:
            raise NoExcerptError
        return data[:size]

    def _read_excerpt(self, offset: int, size: int, checksum: int) -> bytes:
        data = self._read(self._manifest_key, offset, size)
        if xxh3_64_intdigest(data, self._seed) != checksum:
            raise NoExcerptError
        return data

    def _read(self, key: str, offset: int, size: int) -> bytes:
        buffer = bytearray(size)
        try:
            self._blobs.read_into(key, [(offset, memoryview(buffer))])
        except (CorruptionError, NotFoundError):
            raise NoExcerptError from None
        return bytes(buffer)


def _seed_of(digest: str) -> int:
    """Return the seed of an index's hashes and checksums.

    It comes from the manifest's digest. So intact bytes of another index fail their checksum, and nobody can
    choose names that all fall on one page.
    """
    return int(digest[:14], 16)


def _sum_of(record: bytes, number: int, seed: int) -> bytes:
    return _SUM.pack(xxh3_64_intdigest(record, seed + number))


def _hash_of(name: str, seed: int) -> int:
    return xxh3_64_intdigest(name.encode(errors="surrogatepass"), seed)
