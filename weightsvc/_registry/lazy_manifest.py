"""A manifest of which single variables are fetched, until that has cost about as much as the whole."""

import time
from collections.abc import ItemsView, Iterator, Mapping, ValuesView
from typing import Any, Protocol

from weightsvc._base.errors import CorruptionError
from weightsvc._base.threads import ProcessLock
from weightsvc._base.waiting import about_to_wait
from weightsvc._checkpoint.reader import Entry, Lookup
from weightsvc._registry.manifest import Digests, Manifest, decode_variable, encode_variable

# With fewer, the whole costs no more than a look-up does.
LAZY_FROM_VARIABLES = 512


class NoExcerptError(Exception):
    """The source cannot give a part of the manifest, so the whole is needed."""


class Source(Protocol):
    """All that it returns has been verified."""

    # Guesses at what one look-up takes, and the whole for each of its variables.
    lookup_seconds: float
    seconds_per_variable: float

    def variable(self, name: str) -> bytes | None:
        """Return the JSON of the variable that `Lookup.find` would find."""

    def head(self) -> Manifest:
        """Return the manifest without its variables."""

    def whole(self) -> Manifest: ...


def _seconds_for_whole(source: Source, variables: int) -> float:
    return variables * source.seconds_per_variable


class _Excerpts:
    """What has been fetched so far. A variable has one Entry for good, since Variables compare by that."""

    def __init__(self, source: Source, variables: int) -> None:
        self._source = source
        self._seconds_left = _seconds_for_whole(source, variables)
        self._lock, self._fetching = ProcessLock(), ProcessLock()
        self._whole: Manifest | None = None
        self._head: Manifest | None = None
        self._asked: dict[str, Entry] = {}
        self._by_name: dict[str, Entry] = {}
        self._chunks: dict[Entry, Digests] = {}

    def find(self, name: str) -> Entry | None:
        if self._whole is None:
            if entry := self._asked.get(name):
                return entry
            about_to_wait()
            if self._seconds_left > 0:
                start = time.perf_counter()
                try:
                    return self._find_singly(name)
                except NoExcerptError:
                    pass
                finally:
                    self._seconds_left -= time.perf_counter() - start
        return self.whole().lookup.find(name)

    def expect(self, lookups: int) -> None:
        if lookups > 1 and lookups * self._source.lookup_seconds > self._seconds_left:
            self._seconds_left = 0

    def digests_of(self, entry: Entry) -> Digests:
        try:
            return (self._chunks if self._whole is None else self._whole.chunks)[entry]
        except KeyError:
            raise CorruptionError(
                f"What was looked up for {entry.name!r} is not what the version's manifest says. "
                "Open the version again."
            ) from None

    def head(self) -> Manifest:
        if self._whole is None and self._head is None:
            about_to_wait()
            try:
                self._head = self._source.head()
            except NoExcerptError:
                self.whole()
        return self._head or self.whole()

    def whole(self) -> Manifest:
        if self._whole is None:
            about_to_wait()
            with self._fetching:
                if self._whole is None:
                    fetched = self._source.whole()
                    with self._lock:
                        self._whole, self._head = self._with_known_entries(fetched), None
        return self._whole

    def _find_singly(self, name: str) -> Entry | None:
        if (data := self._source.variable(name)) is None:
            return None
        entry, digests = decode_variable(data)
        with self._lock:
            if self._whole is not None:
                return self._whole.lookup.find(name)
            entry = self._by_name.setdefault(entry.name, entry)
            self._chunks.setdefault(entry, digests)
            self._asked[name] = entry
        return entry

    def _with_known_entries(self, whole: Manifest) -> Manifest:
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


class LazyManifest(Manifest):
    """Finding a variable, its chunks and the metadata fetch only that. All else fetches the whole."""

    def __init__(self, source: Source, variables: int) -> None:
        self._excerpts = _Excerpts(source, variables)
        self.chunks, self.lookup = _LazyChunks(self._excerpts), _LazyLookup(self._excerpts)

    @property
    def entries(self) -> list[Entry]:
        return self._excerpts.whole().entries

    @property
    def metadata(self) -> Mapping[str, Any]:  # type: ignore[override]
        return self._excerpts.head().metadata

    @property
    def origin(self) -> str | None:  # type: ignore[override]
        return self._excerpts.head().origin

    def fetch_whole(self) -> None:
        self._excerpts.whole()
