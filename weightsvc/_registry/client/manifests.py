"""Getting a version's manifest, or single variables of it: from memory, the disk cache or the server.

A number or a tag may come to mean another version, so the server is always asked about those. A digest
cannot, so a ref by digest is opened from the disk cache, and works without the server.

In the disk cache, each value starts with the version's number. Its key is SERVER/MODEL@DIGEST for a whole
manifest, and has "#" and the name after that for the answer to a look-up.
"""

import sys
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakValueDictionary

from urllib3 import BaseHTTPResponse

from weightsvc._base.errors import CorruptionError, UnavailableError
from weightsvc._base.limits import MAX_NAME_BYTES
from weightsvc._base.names import FORBIDDEN_CHARACTER
from weightsvc._base.threads import ProcessLock
from weightsvc._io.http import BrokenAnswerError
from weightsvc._registry import protocol
from weightsvc._registry.chunking import digest_of
from weightsvc._registry.client.cache import Cache
from weightsvc._registry.client.transport import Transport
from weightsvc._registry.lazy_manifest import (
    LAZY_FROM_VARIABLES,
    LazyManifest,
    NoExcerptError,
    lookups_worth_making,
)
from weightsvc._registry.manifest import Manifest, ManifestCache, decode_manifest, footprint, head_size_of

# Whole manifests by digest. They have been verified, so it does not matter which server they came from.
_parsed: ManifestCache[Manifest] = ManifestCache()
# The lazy manifests in use, so that a version that is opened twice has equal Variables. They are not kept
# longer, since each holds a token and sockets.
_lazy: WeakValueDictionary[Hashable, LazyManifest] = WeakValueDictionary()
_lazy_lock = ProcessLock()

# A key that ends in this, with no name, says that the cache has look-ups of the version.
_LOOKUP_MARK = "#"
_NUMBER_BYTES = 8


def fetch_manifest(
    http: Transport, cache: Cache | None, model: str, selector: str
) -> tuple[int, str, Manifest]:
    """Return a version's number, digest and manifest."""
    on_disk = _CachedModel(cache, f"{http.server}/{model}")
    # The digest that the caller has named, or the start of it.
    named = selector[1:] if selector.startswith("@") else ""
    if named and (cached := on_disk.get(named)):
        source = _ServerSource(http, on_disk, model, cached.number, digest_of(cached.data).hex())
        return source.number, source.digest, source.open_whole(cached.data)

    try:
        version = http.call("GET", f"/v1/models/{model}/versions/{selector}")
    except UnavailableError:
        mark = on_disk.get(named + _LOOKUP_MARK) if named else None
        if mark is None:
            raise
        offline = _OfflineSource(http, on_disk, model, mark.number, named)
        return mark.number, named, LazyManifest(offline, sys.maxsize)

    number, digest = int(http.field_of(version, "number")), str(http.field_of(version, "digest"))
    if not (digest.isalnum() and digest.startswith(named)):
        raise CorruptionError(f"{http.server} answered with another version than {model}{selector}.")
    source = _ServerSource(http, on_disk, model, number, digest)
    variables = int(http.field_of(version, "variables"))
    # Only the whole manifest can be checked against a digest that the caller has named.
    if named or variables < LAZY_FROM_VARIABLES:
        return number, digest, source.open_whole(source.download(named) if cache else None)
    return number, digest, source.open_lazily(variables)


class _Cached(NamedTuple):
    number: int
    data: bytes


class _CachedModel(NamedTuple):
    """What the disk cache, if there is one, has of one model on one server."""

    cache: Cache | None
    url: str

    def get(self, name: str) -> _Cached | None:
        if self.cache is None:
            return None
        value = dict(self.cache.get([self._key(name)])).get(0)
        if value is None:
            return None
        return _Cached(int.from_bytes(value[:_NUMBER_BYTES]), value[_NUMBER_BYTES:])

    def put(self, number: int, values: Mapping[str, bytes]) -> None:
        if self.cache:
            prefix = number.to_bytes(_NUMBER_BYTES)
            self.cache.put((self._key(name), prefix + data) for name, data in values.items())

    def _key(self, name: str) -> bytes:
        return f"{self.url}@{name}".encode()


@dataclass
class _ServerSource:
    """One version's manifest on a server. It is the `Source` of a lazy manifest."""

    http: Transport
    on_disk: _CachedModel
    model: str
    number: int
    digest: str

    def open_whole(self, data: bytes | None) -> Manifest:
        """Return the whole manifest. `data` is its bytes, if the caller has them."""
        parsed = self._parse(data)
        with _lazy_lock:
            in_use = _lazy.get(self._identity)
        if in_use is None:
            return parsed
        in_use.fetch_whole()
        return in_use

    def open_lazily(self, variables: int) -> Manifest:
        """Return a lazy manifest, unless the whole is in memory already."""
        parsed = _parsed.peek(self.digest)
        with _lazy_lock:
            lazy = _lazy.get(self._identity)
            if lazy is None:
                if parsed and self.on_disk.cache is None:
                    return parsed
                lazy = LazyManifest(self, lookups_worth_making(variables, is_local=False))
                _lazy[self._identity] = lazy
        if parsed:
            lazy.fetch_whole()
        return lazy

    def download(self, short_digest: str = "") -> bytes:
        """Return the manifest's bytes. The disk cache then has them under the digest and `short_digest`."""

        def receive(response: BaseHTTPResponse) -> bytes:
            data = response.read()
            if digest_of(data).hex() != self.digest:
                raise BrokenAnswerError("the manifest does not match its digest")
            return data

        cached = self.on_disk.get(self.digest)
        data = cached.data if cached else self.http.send("GET", f"{self._path}/manifest", receive)
        if short_digest or cached is None:
            self.on_disk.put(self.number, {self.digest: data, short_digest or self.digest: data})
        return data

    def variable(self, name: str) -> bytes | None:
        # A URL cannot hold such a name. Only a key or an alias can be one.
        if len(name) > MAX_NAME_BYTES or FORBIDDEN_CHARACTER.search(name):
            raise NoExcerptError
        data = self._look_up(name)
        return None if data == b"null" else data

    def head(self) -> Manifest:
        return decode_manifest(self._look_up(None))

    def whole(self) -> Manifest:
        if self.on_disk.cache and _parsed.peek(self.digest):
            # Memory has it, but a later process without the server needs it on the disk.
            self.download()
        return self._parse(None)

    @property
    def _identity(self) -> Hashable:
        return self.http.identity, self.model, self.digest, self.on_disk.cache is None

    @property
    def _path(self) -> str:
        return f"/v1/models/{self.model}/versions/@{self.digest}"

    def _parse(self, known: bytes | None) -> Manifest:
        def load() -> tuple[Manifest, int]:
            data = known or self.download()
            return decode_manifest(data), footprint(len(data), head_size_of(data))

        return _parsed.get(self.digest, load)

    def _look_up(self, name: str | None) -> bytes:
        """Return one variable of the manifest as JSON, or for None the manifest without its variables."""

        def receive(response: BaseHTTPResponse) -> bytes:
            data = response.read()
            if response.headers.get(protocol.EXCERPT_HEADER) != protocol.excerpt_sum(self.digest, name, data):
                # The question or the answer changed on its way.
                raise NoExcerptError
            return data

        data = self.http.send("GET", f"{self._path}/lookup", receive, {"name": name})
        self.on_disk.put(self.number, {self.digest + _LOOKUP_MARK: b"", self._lookup_key(name): data})
        return data

    def _lookup_key(self, name: str | None) -> str:
        return self.digest + _LOOKUP_MARK + repr(name)


class _OfflineSource(_ServerSource):
    """The source for a ref by digest while the server is away: its answers to earlier look-ups."""

    def _look_up(self, name: str | None) -> bytes:
        if cached := self.on_disk.get(self._lookup_key(name)):
            return cached.data
        raise NoExcerptError
