"""Storing and loading manifests with their indexes, and keeping the recent ones parsed."""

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
from weightsvc._checkpoint.reader import spellings_of
from weightsvc._registry.chunking import digest_of
from weightsvc._registry.lazy_manifest import LAZY_FROM_VARIABLES, LazyManifest, NoExcerptError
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

# A manifest's index: where in it each name's variable lies. docs/storage.md describes the format.


_MAGIC = b"WSVCIDX1"
_HEADER = struct.Struct("<8s32sQQQQQ")
_SUM = struct.Struct("<Q")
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


def encode_index(manifest: Manifest, data: bytes, digest: str) -> bytes | None:
    """Return None for a manifest that needs no index, or cannot have one."""
    if len(manifest.lookup.listed) < LAZY_FROM_VARIABLES or (lengths := lengths_in(data)) is None:
        return None
    (head_size, sizes), seed, view = lengths, _seed_of(digest), memoryview(data)
    places, offset = {}, head_size
    for entry, size in zip(manifest.entries, sizes, strict=True):
        places[entry] = offset, size, xxh3_64_intdigest(view[offset : offset + size], seed)
        offset += size + len(",")
    claims = manifest.lookup.claims()
    rows = np.array([(_hash_of(name, seed), *places[entry]) for name, entry in claims.items()], _ROW)
    if len(np.unique(rows["name"])) < len(rows):
        return None

    count = -(-len(rows) // _NAMES_PER_PAGE)
    page_of = (rows["name"] % np.uint64(count)).astype(np.int64)
    order, filled = np.argsort(page_of, kind="stable"), np.bincount(page_of, minlength=count)
    pages = np.zeros((count, filled.max()), _ROW)
    pages[np.arange(pages.shape[1]) < filled[:, None]] = rows[order]
    head_sum = xxh3_64_intdigest(view[:head_size], seed)
    header = _HEADER.pack(_MAGIC, bytes.fromhex(digest), len(data), head_size, head_sum, *pages.shape)
    pieces = enumerate([header, *(page.tobytes() for page in pages)])
    return b"".join(piece + _SUM.pack(xxh3_64_intdigest(piece, seed + number)) for number, piece in pieces)


class Index:
    """Whatever is absent or damaged, in the index or in the manifest, raises NoExcerptError."""

    def __init__(self, blobs: Blobs, manifest_key: str, digest: str) -> None:
        self._blobs, self._manifest_key, self._seed = blobs, manifest_key, _seed_of(digest)
        self._header = _Header(*_HEADER.unpack(self._piece(0, 0, _HEADER.size)))
        if self._header[:2] != (_MAGIC, bytes.fromhex(digest)):
            raise NoExcerptError
        self.manifest_size, self.head_size = self._header.manifest_size, self._header.head_size

    def variable(self, name: str) -> bytes | None:
        size = self._header.rows_per_page * _ROW.itemsize
        for spelling in spellings_of(name):
            hashed = _hash_of(spelling, self._seed)
            page = hashed % self._header.pages
            start = _HEADER.size + _SUM.size + page * (size + _SUM.size)
            rows = np.frombuffer(self._piece(page + 1, start, size), _ROW)
            for _, *place in rows[rows["name"] == np.uint64(hashed)].tolist():
                return self._excerpt(*place)
        return None

    def head(self) -> bytes:
        return self._excerpt(0, self.head_size, self._header.head_sum)

    def _piece(self, number: int, offset: int, size: int) -> bytes:
        data = self._read(layout.index_key(self._manifest_key), offset, size + _SUM.size)
        if _SUM.pack(xxh3_64_intdigest(data[:size], self._seed + number)) != data[size:]:
            raise NoExcerptError
        return data[:size]

    def _excerpt(self, offset: int, size: int, expected: int) -> bytes:
        data = self._read(self._manifest_key, offset, size)
        if xxh3_64_intdigest(data, self._seed) != expected:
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
    """With it, intact bytes of another index fail, and nobody can choose names that share a page."""
    return int(digest[:14], 16)


def _hash_of(name: str, seed: int) -> int:
    return xxh3_64_intdigest(name.encode(errors="surrogatepass"), seed)


# Given a digest, it returns the blob that holds that manifest now, if a version still has it.
KeyOf = Callable[[str], str | None]


@dataclass
class Loaded:
    manifest: Manifest
    stored_size: int
    # Where its chunks were last seen. A stale place fails verification, and is then looked up again.
    locations: dict[bytes, Chain] = field(default_factory=dict)
    lookups: int = 0


class Manifests:
    """A label is MODEL:NUMBER."""

    def __init__(self, blobs: Blobs, key_of: KeyOf) -> None:
        self._blobs, self._key_of = blobs, key_of
        self._parsed: ManifestCache[Loaded] = ManifestCache()

    def write(self, key: str, digest: str, manifest: Manifest, data: bytes) -> None:
        self._blobs.put(key, [data])
        if index := encode_index(manifest, data, digest):
            self._blobs.put(layout.index_key(key), [index])

    def read(self, key: str, digest: str, label: str) -> bytes:
        return _read(self._blobs, key, digest, label)

    def load(self, key: str, digest: str, label: str, variables: int = 0) -> Loaded:
        """One that is known to have many variables is read only as far as it is used."""

        def load() -> tuple[Loaded, int]:
            if variables >= LAZY_FROM_VARIABLES:
                with contextlib.suppress(NoExcerptError):
                    index = Index(self._blobs, key, digest)
                    source = _Indexed(self._blobs, index, key, digest, label, self._key_of)
                    lazy = Loaded(LazyManifest(source, variables), index.manifest_size)
                    return lazy, footprint(index.manifest_size, index.head_size)
            manifest = decode_manifest(data := self.read(key, digest, label))
            return Loaded(manifest, len(data)), footprint(len(data), head_size_of(data))

        return self._parsed.get(_cache_key(digest, label), load)

    def recall(self, digest: str, label: str) -> Loaded | None:
        return self._parsed.peek(_cache_key(digest, label))

    def mend_index(self, key: str, digest: str, label: str, manifest: Manifest) -> None:
        """Write it anew if it is absent or damaged. Where that cannot be done, the version is only slower."""
        if len(manifest.lookup.listed) < LAZY_FROM_VARIABLES:
            return
        with contextlib.suppress(AccessError, CorruptionError, DiskFullError, UnavailableError):
            if index := encode_index(manifest, self.read(key, digest, label), digest):
                with contextlib.suppress(NotFoundError):
                    if self._blobs.get(layout.index_key(key)) == index:
                        return
                self._blobs.put(layout.index_key(key), [index])


@dataclass
class _Indexed:
    """A `Source`."""

    blobs: Blobs
    index: Index
    key: str
    digest: str
    label: str
    key_of: KeyOf

    def __post_init__(self) -> None:
        self.lookup_seconds = 50e-6 if self.blobs.is_local else 5e-3
        self.seconds_per_variable = 5e-6 if self.blobs.is_local else 7e-6

    def variable(self, name: str) -> bytes | None:
        return self.index.variable(name)

    def head(self) -> Manifest:
        return decode_head(self.index.head())

    def whole(self) -> Manifest:
        while True:
            try:
                return decode_manifest(_read(self.blobs, self.key, self.digest, self.label))
            except CorruptionError:
                # Since the version was opened, it may have been healed, or deleted and freed.
                if (key := self.key_of(self.digest)) == self.key:
                    raise
                if key is None:
                    raise NotFoundError(
                        f"The manifest of {self.label} is no longer stored. Was the version deleted?"
                    ) from None
                self.key = key


def _cache_key(digest: str, label: str) -> tuple[str, str]:
    # Models share nothing, since a lazy manifest's errors name its model, which another token may not see.
    return label.partition(":")[0], digest


def _read(blobs: Blobs, key: str, digest: str, label: str) -> bytes:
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
