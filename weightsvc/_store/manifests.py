"""Loading stored manifests, and keeping the recent ones parsed."""

import threading

from cachetools import LRUCache

from weightsvc._core.chunking import digest_of
from weightsvc._core.errors import CorruptionError, NotFoundError
from weightsvc._core.limits import MIB
from weightsvc._core.manifest import Manifest, decode_manifest
from weightsvc._store.blobs import Blobs

# Counted in stored bytes; a parsed manifest takes about six times as many.
_CACHE_BYTES = 32 * MIB


class Manifests:
    def __init__(self, blobs: Blobs) -> None:
        self._blobs = blobs
        self._lock = threading.Lock()
        self._parsed: LRUCache[str, tuple[Manifest, int]] = LRUCache(_CACHE_BYTES, lambda item: item[1])

    def read(self, key: str, digest: str, label: str) -> bytes:
        try:
            data = self._blobs.get(key)
        except NotFoundError as error:
            raise CorruptionError(f"The manifest of {label} is missing. {error}") from None
        if digest_of(data).hex() != digest:
            raise CorruptionError(f"The manifest of {label} is damaged: {key} does not match its digest.")
        return data

    def load(self, key: str, digest: str, label: str) -> Manifest:
        with self._lock:
            cached = self._parsed.get(digest)
        if cached is None:
            data = self.read(key, digest, label)
            # One that is too large for the cache displaces all others instead.
            cached = decode_manifest(data), min(len(data), _CACHE_BYTES)
            with self._lock:
                self._parsed[digest] = cached
        return cached[0]
