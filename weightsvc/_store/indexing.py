"""Noticing that the catalog and the journal differ, and bringing up the one that is behind."""

import json
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, NamedTuple

import sqlalchemy as sa

from weightsvc._base.errors import CorruptionError, NotFoundError
from weightsvc._registry.chunking import digest_of
from weightsvc._registry.manifest import decode_manifest
from weightsvc._store import journal as events
from weightsvc._store import journal as lines
from weightsvc._store import layout
from weightsvc._store.blobs import Blobs
from weightsvc._store.catalog import chunk_catalog, format_1, journal_catalog, schema
from weightsvc._store.catalog.chunk_catalog import with_bases
from weightsvc._store.catalog.database import ADVICE, Database, in_batches, insert, now
from weightsvc._store.catalog.journal_catalog import Contents
from weightsvc._store.catalog.schema import chunks, deleted, leases, packs, versions
from weightsvc._store.chunk_reads import intact_among
from weightsvc._store.journal import State
from weightsvc._store.packs import Chain, Placement, piece_in, read_index

# Finding each chunk by the packs' own indexes.


# Where the catalog places a chunk that no pack holds. It counts as damaged, so a push heals it.
_NOWHERE = f"{layout.PACKS}/lost"
_PARALLEL_READS = 16
# A pack, and a chunk's place in it.
_Copy = tuple[str, Placement]


def indexes_of(blobs: Blobs, sizes: Mapping[str, int]) -> Iterator[tuple[str, list[Placement] | None]]:
    with ThreadPoolExecutor(1 if blobs.is_local else _PARALLEL_READS, "weightsvc-index") as pool:
        yield from zip(sizes, pool.map(lambda pack: read_index(blobs, pack, sizes[pack]), sizes), strict=True)


def index_chunks(blobs: Blobs, connection: sa.Connection, used: set[bytes], swept: Collection[str]) -> None:
    """Fill the tables of packs and chunks anew, for those that are used or leased, and their bases."""
    leased = connection.execute(sa.select(leases)).all()
    before = {row.digest: row for row in connection.execute(sa.select(chunks))}
    sizes = {
        key: size
        for key, size in blobs.sizes(layout.PACKS).items()
        if layout.is_finished(key) and key not in swept
    }
    copies: dict[bytes, list[_Copy]] = defaultdict(list)
    without_index = set()
    for pack, index in indexes_of(blobs, sizes):
        if index is None:
            without_index.add(pack)
        for placement in index or ():
            copies[placement.digest].append((pack, placement))
    for digest, row in before.items():
        if row.pack in without_index:
            copies[digest].append(
                (row.pack, Placement(digest, row.offset, row.size, row.base, row.patch_size))
            )

    leased = [lease for lease in leased if lease.digest in copies]
    wanted = used.union(lease.digest for lease in leased)
    chosen, intact = _choose(blobs, wanted, copies, {digest for digest, row in before.items() if row.damaged})
    rows = []
    for digest in with_bases(wanted, {digest: at.base for digest, (_, at) in chosen.items() if at.base}):
        (pack, placement), sketch = chosen[digest], before[digest].sketch if digest in before else None
        rows.append({**placement._asdict(), "pack": pack, "damaged": digest not in intact, "sketch": sketch})
    for table in (leases, chunks, packs):
        connection.execute(sa.delete(table))
    insert(
        connection, packs, [{"key": key, "size": sizes.get(str(key), 0)} for key in {r["pack"] for r in rows}]
    )
    insert(connection, chunks, rows)
    insert(connection, leases, [lease._asdict() for lease in leased])


def _choose(
    blobs: Blobs, wanted: set[bytes], copies: Mapping[bytes, list[_Copy]], suspects: Collection[bytes]
) -> tuple[dict[bytes, _Copy], set[bytes]]:
    """Return a copy of each, and which are intact. Patches are taken after their bases, so in no cycle."""
    waiting = level = set(wanted)
    while level := {at.base for digest in level for _, at in copies.get(digest, ()) if at.base} - waiting:
        waiting |= level
    chosen: dict[bytes, _Copy] = {}
    chains: dict[bytes | None, Chain] = {None: ()}

    def take(is_good: Callable[[Chain], bool]) -> None:
        bases = set(chains)
        while bases:
            for digest in waiting:
                for pack, at in (copy for copy in copies.get(digest, ()) if copy[1].base in bases):
                    if is_good(chain := (*chains[at.base], piece_in(pack, at))):
                        chosen[digest], chains[digest] = (pack, at), chain
                        break
            bases = {digest for digest in waiting if digest in chosen}
            waiting.difference_update(bases)

    def lose(digests: Iterable[bytes]) -> None:
        for digest in list(digests):
            chosen[digest], chains[digest] = (_NOWHERE, Placement(digest, 0, 0)), ()
            waiting.remove(digest)

    def is_intact(chain: Chain) -> bool:
        # A second copy may have been made to heal the first.
        is_alone = len(copies[chain[-1].digest]) == 1 and chain[-1].digest not in suspects
        return is_alone or bool(intact_among(blobs, [chain]))

    take(is_intact)
    intact = set(chosen)
    # The patches of a damaged chunk are kept, since it may be healed.
    lose(digest for digest in waiting if digest not in copies)
    take(lambda chain: True)
    lose(waiting)
    return chosen, intact


# Filling the catalog anew from the blobs. Only tokens, and uploads that are still open, stay as they are.


def forget_versions(connection: sa.Connection) -> None:
    for table in (
        schema.tags,
        schema.versions,
        schema.deleted,
        schema.uses,
        schema.models,
        schema.history,
        schema.records,
    ):
        connection.execute(sa.delete(table))


def rebuild(blobs: Blobs, connection: sa.Connection, lines: Sequence[bytes]) -> State:
    forget_versions(connection)
    state = State()
    for batch in in_batches(lines):
        read = [(record, line) for line in batch if (record := state.add(line))]
        insert(
            connection,
            schema.records,
            [{"number": r.number, "line": line, "request": r.request} for r, line in read],
        )
        insert(connection, schema.history, [row for r, _ in read for row in journal_catalog.history_of(r)])
    connection.execute(sa.update(schema.registry).values(position=state.position, head=state.head))
    if state.is_closed:
        connection.execute(sa.update(schema.registry).values(closed=True))
    for ids in in_batches(list(state.revoked)):
        connection.execute(sa.update(schema.tokens).where(schema.tokens.c.id.in_(ids)).values(revoked=True))
    for upload in state.uploads.intersection(connection.scalars(sa.select(schema.uploads.c.id))):
        chunk_catalog.end_upload(connection, upload)

    insert(connection, schema.models, [{"name": name, "last_number": n} for name, n in state.numbers.items()])
    used = _add_versions(blobs, connection, state)
    tagged = state.live_tags().items()
    insert(
        connection, schema.tags, [{"model": model, "name": tag, "number": n} for (model, tag), n in tagged]
    )
    index_chunks(blobs, connection, set().union(*used.values()), state.swept)
    for model, digests in used.items():
        chunk_catalog.add_uses(connection, model, state.numbers[model], digests)
    return state


def contents_of(blobs: Blobs, key: str, digest: str) -> Contents | None:
    """Return None unless the blob is that manifest."""
    if digest_of(data := _read(blobs, key)).hex() != digest:
        return None
    manifest = decode_manifest(data)
    return Contents(manifest.metadata, set(manifest.digests()))


def _add_versions(blobs: Blobs, connection: sa.Connection, state: State) -> dict[str, set[bytes]]:
    """Return the chunks that each model uses."""
    used: dict[str, set[bytes]] = defaultdict(set)
    keys_by_digest: Callable[[], dict[str, str]] = cache(lambda: _keys_by_digest(blobs, state.swept))
    live: list[dict[str, Any]] = []
    deleted = []
    drafts = set()
    for kept in reversed(state.versions.values()):
        key, digest, model = kept.saved.manifest, kept.saved.digest, kept.saved.model
        contents = None if key in state.swept else contents_of(blobs, key, digest)
        if contents is None:
            key = keys_by_digest().get(digest, key)
            # If it is unreadable, its digest stands in for its chunks, to tell gc that they are unknown.
            contents = contents_of(blobs, key, digest) or Contents({}, [bytes.fromhex(digest)])
        used[model].update(contents.digests)
        row = journal_catalog.row_of(kept.saved, kept.author, contents.metadata) | {"manifest": key}
        if kept.deletion:
            deleted.append(row | {"record": kept.deletion[0], "tags": json.dumps(kept.deletion[1])})
        else:
            # Two have one draft's name only if a deletion was lost.
            live.append(row | {"draft": None if (model, kept.draft) in drafts else kept.draft})
            drafts.add((model, kept.draft))
    insert(connection, schema.versions, live)
    insert(connection, schema.deleted, deleted)
    return used


def _keys_by_digest(blobs: Blobs, swept: Collection[str]) -> dict[str, str]:
    keys = (key for key in blobs.sizes(layout.MANIFESTS) if layout.is_finished(key) and key not in swept)
    return {digest_of(_read(blobs, key)).hex(): key for key in keys}


def _read(blobs: Blobs, key: str) -> bytes:
    try:
        return blobs.get(key)
    except NotFoundError:
        return b""


# For this long, remote storage is not asked again about a catalog that has not changed.
_TRUST_SECONDS = 1.0
# Beyond this many records, rebuilding is quicker than applying each.
_MAX_STEPS = 100


class Head(NamedTuple):
    """The last record that a catalog has applied."""

    position: int
    hash: str


class Follower:
    def __init__(self, blobs: Blobs, marker: layout.Marker) -> None:
        self._blobs, self._marker = blobs, marker
        self._confirmed: tuple[Head | None, float] | None = None
        self._trusted_from = 0
        # A head that is beyond the journal's end. It takes a listing to know that.
        self._ahead: Head | None = None

    def head_of(self, database: Database, connection: sa.Connection) -> Head | None:
        """Return None for format 1. Each transaction asks, since a catalog can be replaced at any time."""
        row = connection.exec_driver_sql("SELECT * FROM registry, alembic_version").first()
        values = row._asdict() if row else {}
        if database.known(values.get("version_num")) == format_1.REVISION:
            head = None
        elif isinstance(values.get("position"), int) and isinstance(values.get("head"), str):
            head = Head(values["position"], values["head"])
        else:
            raise database.damaged("it does not say how far it has come")
        # With another registry's catalog, gc would take every blob for garbage.
        if values.get("id") != self._marker.id:
            raise layout.foreign(self._blobs, database)
        return head

    def is_current(self, database: Database, head: Head | None, *, to_write: bool) -> bool:
        if to_write and (head is None or self._marker.format < layout.STORE_FORMAT):
            return False
        confirmed = self._confirmed if (head.position if head else 0) >= self._trusted_from else None
        if confirmed and confirmed[0] == head and time.monotonic() < confirmed[1]:
            return True
        if head is None:
            is_current = (layout.read_marker(self._blobs) or self._marker).format == 1
        # A writer looks one further, or it would take a lost record for the end.
        elif any(
            lines.hash_at(self._blobs, head.position + n) is not None for n in ((1, 2) if to_write else (1,))
        ):
            return False
        elif self._is_in_journal(database, head):
            is_current = True
        else:
            if head != self._ahead and max(lines.numbers_in(self._blobs), default=0) > head.position:
                return False
            self._ahead = head
            return not (to_write and head.position)
        self.confirm(head, is_current)
        return is_current

    def confirm(self, head: Head | None, is_current: bool) -> None:
        is_trusted = is_current and not self._blobs.is_local
        self._confirmed = (head, time.monotonic() + _TRUST_SECONDS) if is_trusted else None

    def distrust_before(self, position: int) -> None:
        self._trusted_from = max(self._trusted_from, position)

    def step(
        self, database: Database, connection: sa.Connection, head: Head | None, *, to_write: bool
    ) -> None:
        """Mend one difference. The caller commits, and asks again."""
        database.take_time(connection)
        if head is None:
            upgrade(self._blobs, database, connection)
        elif to_write and self._marker.format < layout.STORE_FORMAT:
            self._marker = layout.write_marker(self._blobs, self._marker._replace(format=layout.STORE_FORMAT))
        elif lines.hash_at(self._blobs, head.position + 1) is not None:
            self._roll_forward(database, connection, head)
        elif max(lines.numbers_in(self._blobs), default=0) > head.position:
            self._rebuild(database, connection, head)
        else:
            # A copy that was taken without its journal.
            held = journal_catalog.lines_after(connection, 0)
            require_whole(database, replayed(held), head)
            lines.write_whole(self._blobs, _by_number(held))

    def _is_in_journal(self, database: Database, head: Head) -> bool:
        stored = lines.hash_at(self._blobs, head.position) if head.position else None
        # A record that is only damaged does not contradict the catalog's copy. `check` reports it.
        if stored not in (None, head.hash) and head.position in lines.lines_at(self._blobs, head.position):
            raise _disagreeing(database)
        return stored is not None

    def _roll_forward(self, database: Database, connection: sa.Connection, head: Head) -> None:
        for _ in range(_MAX_STEPS):
            line = lines.lines_at(self._blobs, head.position + 1).get(head.position + 1, b"")
            if (record := lines.record_in(line)) is None or record.previous != head.hash:
                break
            if (contents := self._contents_if_indexed(connection, record)) is None:
                break
            journal_catalog.apply(connection, record, line, contents)
            head = Head(record.number, lines.hash_in(line))
            if lines.hash_at(self._blobs, head.position + 1) is None:
                return
        self._rebuild(database, connection, head)

    def _contents_if_indexed(
        self, connection: sa.Connection, record: events.Record
    ) -> dict[str, Contents] | None:
        """Return None unless the catalog knows the packs as the writer's did. After a kill it does."""
        found = {}
        for event in record.events:
            if isinstance(event, events.Saved):
                contents = contents_of(self._blobs, event.manifest, event.digest)
                if (
                    not contents
                    or set(contents.digests) - chunk_catalog.intact_leases(connection, event.upload).keys()
                ):
                    return None
                found[event.digest] = contents
            elif isinstance(event, events.Swept):
                for batch in in_batches(event.keys):
                    for column in (chunks.c.pack, versions.c.manifest, deleted.c.manifest):
                        if connection.scalar(sa.select(column).where(column.in_(batch)).limit(1)):
                            return None
            elif isinstance(event, events.Numbered | events.Resumed):
                return None
        return found

    def _rebuild(self, database: Database, connection: sa.Connection, head: Head) -> None:
        stored = lines.read_all(self._blobs, numbers := lines.numbers_in(self._blobs))
        held = _by_number(journal_catalog.lines_after(connection, 0))
        ordered = [line for _, line in sorted((held | stored).items())]
        state = replayed(ordered)
        if not state.is_whole or state.position < max(numbers, default=0):
            raise CorruptionError(
                f"The catalog {database.label} is behind its journal, in which a record is damaged or "
                f"missing. {ADVICE}"
            )
        if head.position and lines.hash_in(stored.get(head.position, head.hash.encode())) != head.hash:
            raise _disagreeing(database)
        rebuild(self._blobs, connection, ordered)


def upgrade(blobs: Blobs, database: Database, connection: sa.Connection) -> None:
    """The first record lies only in the catalog until that is committed, and older processes are shut out."""
    database.check_integrity(connection)
    database.migrate(connection)
    # If there is a journal, this is an old backup, which is then rebuilt from that.
    if lines.numbers_in(blobs):
        forget_versions(connection)
    elif first := format_1.first_events(connection):
        record = events.Record(1, "", now(), tuple(first))
        journal_catalog.note(connection, record, lines.line_of(record))


def _by_number(held: list[bytes]) -> dict[int, bytes]:
    return {record.number: line for line in held if (record := lines.record_in(line))}


def replayed(ordered: list[bytes]) -> State:
    state = State()
    for line in ordered:
        state.add(line)
    return state


def require_whole(database: Database, state: State, head: Head) -> None:
    if not state.is_whole or (state.position, state.head) != head:
        raise database.damaged("its copy of the journal fails its hashes")


def _disagreeing(database: Database) -> CorruptionError:
    return CorruptionError(f"The catalog {database.label} has another history than the journal. {ADVICE}")
