"""A manifest that fetches single variables, so that reading one of 100,000 does not parse them all.

A `Source` gives excerpts of a stored manifest: from its index in the embedded store, or from a server.
`LazyManifest` allows itself a number of look-ups that grows with the number of variables. After those, and
for anything that needs all variables, it fetches the whole manifest once.
"""

import contextlib
from collections.abc import ItemsView, Iterator, Mapping, ValuesView
from typing import Any, Protocol

from weightsvc._base.errors import CorruptionError
from weightsvc._base.threads import ProcessLock
from weightsvc._checkpoint.reader import Entry, Lookup
from weightsvc._registry.manifest import Digests, Manifest, decode_variable, encode_variable

# With fewer variables, the whole manifest costs no more than a look-up does.
LAZY_FROM_VARIABLES = 512
# One look-up costs about as much as this many variables of the whole manifest do.
_VARIABLES_PER_LOCAL_LOOKUP = 20
_VARIABLES_PER_REMOTE_LOOKUP = 500


class NoExcerptError(Exception):
    """The source cannot give this excerpt of the manifest, so the whole is needed."""


class Source(Protocol):
    """Where a lazy manifest comes from. All that it returns has been verified."""

    def variable(self, name: str) -> bytes | None:
        """Return the JSON of the variable that `Lookup.find` would find."""

    def head(self) -> Manifest:
        """Return the manifest without its variables."""

    def whole(self) -> Manifest: ...


def lookups_worth_making(variables: int, *, is_local: bool) -> int:
    """Return how many look-ups together cost about as much as fetching the whole manifest."""
    return variables // (_VARIABLES_PER_LOCAL_LOOKUP if is_local else _VARIABLES_PER_REMOTE_LOOKUP)


class LazyManifest(Manifest):
    """Fetches only what is asked for when finding a variable, its chunks or the metadata."""

    def __init__(self, source: Source, max_lookups: int) -> None:
        self._excerpts = _Excerpts(source, max_lookups)
        self.chunks = _LazyChunks(self._excerpts)
        self.lookup = _LazyLookup(self._excerpts)

    @property
    def entries(self) -> list[Entry]:
        return self._excerpts.whole().entries

    @property
    def metadata(self) -> Mapping[str, Any]:  # type: ignore[override]
        return self._excerpts.head().metadata

    @property
    def origin(self) -> str | None:  # type: ignore[override]
        return self._excerpts.head().origin

    def peek(self, name: str) -> Entry | None:
        return self._excerpts.peek(name)

    def digests_from(self, entry: Entry) -> Iterator[bytes]:
        parts = self.chunks[entry]
        if self._excerpts.has_whole:
            return self._excerpts.whole().digests_from(entry)
        return (digest for part in parts for digest in part)

    def fetch_whole(self) -> None:
        self._excerpts.whole()


class _Excerpts:
    """What has been fetched of a manifest so far.

    Variables are compared by the identity of their Entry. So a variable keeps the Entry of its first look-up,
    also once the whole manifest has arrived.
    """

    def __init__(self, source: Source, max_lookups: int) -> None:
        self._source = source
        self._lookups_left = max_lookups
        self._lock = ProcessLock()
        # Held while the whole manifest is fetched, so that threads share that work.
        self._fetching = ProcessLock()
        self._whole: Manifest | None = None
        self._head: Manifest | None = None
        # By the name that was asked for, which may be a key or an alias, and by the variable's own name.
        self._by_request: dict[str, Entry] = {}
        self._by_name: dict[str, Entry] = {}
        self._chunks: dict[Entry, Digests] = {}

    @property
    def has_whole(self) -> bool:
        return self._whole is not None

    def find(self, name: str) -> Entry | None:
        if self._whole is None:
            if entry := self._by_request.get(name):
                return entry
            if self._lookups_left > 0:
                self._lookups_left -= 1
                with contextlib.suppress(NoExcerptError):
                    return self._look_up(name)
        return self.whole().lookup.find(name)

    def peek(self, name: str) -> Entry | None:
        if self._whole is None:
            return self._by_request.get(name)
        return self._whole.peek(name)

    def expect(self, lookups: int) -> None:
        """Go straight to the whole manifest if the coming look-ups would end there anyway."""
        if lookups > max(self._lookups_left, 1):
            self._lookups_left = 0

    def digests_of(self, entry: Entry) -> Digests:
        chunks = self._chunks if self._whole is None else self._whole.chunks
        try:
            return chunks[entry]
        except KeyError:
            raise CorruptionError(
                f"What was looked up for {entry.name!r} is not what the version's manifest says. "
                "Open the version again."
            ) from None

    def head(self) -> Manifest:
        """Return a manifest that has at least the metadata and the origin."""
        if self._whole is None and self._head is None:
            with contextlib.suppress(NoExcerptError):
                self._head = self._source.head()
        return self._head or self.whole()

    def whole(self) -> Manifest:
        if self._whole is None:
            with self._fetching:
                if self._whole is None:
                    fetched = self._source.whole()
                    with self._lock:
                        self._whole = self._with_known_entries(fetched)
                        self._head = None
        return self._whole

    def _look_up(self, name: str) -> Entry | None:
        data = self._source.variable(name)
        if data is None:
            return None
        entry, digests = decode_variable(data)
        with self._lock:
            if self._whole is not None:
                return self._whole.lookup.find(name)
            entry = self._by_name.setdefault(entry.name, entry)
            self._chunks.setdefault(entry, digests)
            self._by_request[name] = entry
        return entry

    def _with_known_entries(self, whole: Manifest) -> Manifest:
        """Return the manifest with the entries of earlier look-ups in it, where those agree with it."""
        if not self._by_name:
            return whole
        chunks = {}
        for entry, digests in whole.chunks.items():
            known = self._by_name.get(entry.name)
            if known and encode_variable(known, self._chunks[known]) == encode_variable(entry, digests):
                chunks[known] = digests
            else:
                chunks[entry] = digests
        return Manifest(chunks, whole.metadata, whole.origin)


class _LazyChunks(Mapping[Entry, Digests]):
    def __init__(self, excerpts: _Excerpts) -> None:
        self._excerpts = excerpts

    def __getitem__(self, entry: Entry) -> Digests:
        return self._excerpts.digests_of(entry)

    def __contains__(self, entry: object) -> bool:
        return entry in self._excerpts.whole().chunks

    def __iter__(self) -> Iterator[Entry]:
        return iter(self._excerpts.whole().chunks)

    def __len__(self) -> int:
        return len(self._excerpts.whole().chunks)

    def items(self) -> ItemsView[Entry, Digests]:
        return self._excerpts.whole().chunks.items()

    def values(self) -> ValuesView[Digests]:
        return self._excerpts.whole().chunks.values()


class _LazyLookup(Lookup):
    def __init__(self, excerpts: _Excerpts) -> None:
        self._excerpts = excerpts

    @property
    def listed(self) -> dict[str, Entry]:  # type: ignore[override]
        return self._excerpts.whole().lookup.listed

    @property
    def hidden(self) -> dict[str, Entry]:  # type: ignore[override]
        return self._excerpts.whole().lookup.hidden

    def find(self, name: str) -> Entry | None:
        return self._excerpts.find(name)

    def expect(self, lookups: int) -> None:
        self._excerpts.expect(lookups)
