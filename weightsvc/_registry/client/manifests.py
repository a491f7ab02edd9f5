"""Getting a version's manifest, or single variables of it: from memory, the disk cache or the server."""

from collections.abc import Hashable
from dataclasses import dataclass
from weakref import WeakValueDictionary

from urllib3 import BaseHTTPResponse

from weightsvc._base.errors import CorruptionError, NotFoundError, UnavailableError
from weightsvc._base.limits import MAX_NAME_BYTES
from weightsvc._base.names import FORBIDDEN_CHARACTER
from weightsvc._base.threads import ProcessLock
from weightsvc._registry import protocol
from weightsvc._registry.chunking import digest_of
from weightsvc._registry.client.cache import Cache
from weightsvc._registry.client.records import field_of
from weightsvc._registry.client.transport import BrokenAnswerError, Transport
from weightsvc._registry.lazy_manifest import LAZY_FROM_VARIABLES, LazyManifest, NoExcerptError
from weightsvc._registry.manifest import Manifest, ManifestCache, decode_manifest, footprint, head_size_of

# Whole manifests that match their digests, whichever server they came from.
_parsed: ManifestCache[Manifest] = ManifestCache()
# Those in use, so that a version that is opened twice has equal Variables. Each holds a token and sockets.
_lazy: WeakValueDictionary[Hashable, LazyManifest] = WeakValueDictionary()
_lock = ProcessLock()
# After a digest in the disk cache's keys: alone, it marks a version of which single variables are kept.
_LOOKED_UP = "#"


def fetch_manifest(
    http: Transport, cache: Cache | None, model: str, selector: str
) -> tuple[int, str, Manifest]:
    """Return a version's number, digest and manifest. Only a digest is believed without asking the server."""
    prefix = selector[1:] if selector.startswith("@") else ""
    if prefix and (hit := _cached(http, cache, model, prefix)):
        source = _Served(http, cache, model, hit[0], digest_of(hit[1]).hex())
        return source.number, source.digest, source.verified(hit[1])

    try:
        version = http.call("GET", f"/v1/models/{model}/versions/{selector}")
    except UnavailableError:
        if not (prefix and (mark := _cached(http, cache, model, prefix + _LOOKED_UP))):
            raise
        return mark[0], prefix, LazyManifest(_Remembered(http, cache, model, mark[0], prefix), 1)
    number, digest = int(field_of(http, version, "number")), str(field_of(http, version, "digest"))
    if not (digest.isalnum() and digest.startswith(prefix)):
        raise CorruptionError(f"{http.server} answered with another version than {model}{selector}.")
    source, variables = _Served(http, cache, model, number, digest), int(field_of(http, version, "variables"))
    # Only the whole can be held against the digest that the caller has named.
    if prefix or variables < LAZY_FROM_VARIABLES:
        return number, digest, source.verified(source.stored(prefix) if cache else None)
    with _lock:
        manifest = _lazy.get(source.identity) or (None if cache else _parsed.peek(digest))
        if manifest is None:
            manifest = _lazy[source.identity] = LazyManifest(source, variables)
    if isinstance(manifest, LazyManifest) and _parsed.peek(digest):
        manifest.fetch_whole()
    return number, digest, manifest


@dataclass
class _Served:
    """A `Source`."""

    http: Transport
    cache: Cache | None
    model: str
    number: int
    digest: str

    lookup_seconds = 2e-3
    seconds_per_variable = 10e-6

    @property
    def identity(self) -> Hashable:
        return self.http.identity, self.model, self.digest, self.cache is None

    def variable(self, name: str) -> bytes | None:
        # Only a key or an alias can be such a name, and a URL cannot hold it.
        if len(name) > MAX_NAME_BYTES or FORBIDDEN_CHARACTER.search(name):
            raise NoExcerptError
        data = self._excerpt(name)
        return None if data == b"null" else data

    def head(self) -> Manifest:
        return decode_manifest(self._excerpt(None))

    def whole(self) -> Manifest:
        if self.cache and _parsed.peek(self.digest):
            # For a ref by digest, later and offline.
            self.stored()
        return self._parse(None)

    def verified(self, data: bytes | None) -> Manifest:
        """Return the whole manifest. `data` is that, if the caller has it."""
        parsed = self._parse(data)
        with _lock:
            lazy = _lazy.get(self.identity)
        if lazy:
            lazy.fetch_whole()
        return lazy or parsed

    def stored(self, prefix: str = "") -> bytes:
        """Return the manifest's bytes, which the disk cache then has under the digest and the prefix."""

        def receive(response: BaseHTTPResponse) -> bytes:
            if digest_of(data := response.read()).hex() != self.digest:
                raise BrokenAnswerError("the manifest does not match its digest")
            return data

        hit = _cached(self.http, self.cache, self.model, self.digest)
        data = hit[1] if hit else self.http.send("GET", f"{self._path}/manifest", receive)
        if self.cache and (prefix or hit is None):
            keys = (_key(self.http, self.model, name) for name in {self.digest, prefix or self.digest})
            self.cache.put((key, self.number.to_bytes(8) + data) for key in keys)
        return data

    @property
    def _path(self) -> str:
        return f"/v1/models/{self.model}/versions/@{self.digest}"

    def _parse(self, known: bytes | None) -> Manifest:
        def load() -> tuple[Manifest, int]:
            data = known or self.stored()
            return decode_manifest(data), footprint(len(data), head_size_of(data))

        return _parsed.get(self.digest, load)

    def _excerpt(self, name: str | None) -> bytes:
        def receive(response: BaseHTTPResponse) -> bytes:
            data = response.read()
            if response.headers.get(protocol.EXCERPT_HEADER) != protocol.excerpt_sum(self.digest, name, data):
                raise NoExcerptError
            return data

        try:
            data = self.http.send("GET", f"{self._path}/lookup", receive, {"name": name})
        except NotFoundError:
            # An older server lacks the route. If it is the version that is gone, the next request says so.
            raise NoExcerptError from None
        if self.cache:
            kept = {_LOOKED_UP: b"", _LOOKED_UP + repr(name): data}
            self.cache.put(
                (_key(self.http, self.model, self.digest + suffix), self.number.to_bytes(8) + value)
                for suffix, value in kept.items()
            )
        return data


class _Remembered(_Served):
    """For a ref by digest while the server is away: what it answered to earlier look-ups."""

    seconds_per_variable = float("inf")

    def _excerpt(self, name: str | None) -> bytes:
        if hit := _cached(self.http, self.cache, self.model, self.digest + _LOOKED_UP + repr(name)):
            return hit[1]
        raise NoExcerptError


def _key(http: Transport, model: str, digest: str) -> bytes:
    return f"{http.server}/{model}@{digest}".encode()


def _cached(http: Transport, cache: Cache | None, model: str, digest: str) -> tuple[int, bytes] | None:
    found = dict(cache.get([_key(http, model, digest)])).get(0) if cache else None
    return None if found is None else (int.from_bytes(found[:8]), found[8:])
